"""Fits of many continuous latents stay within `memory`, or are refused."""

import tracemalloc

import aeppl_sigma as sg

import aesara.tensor as at
import numpy as np
import pytest
from scipy import stats


def laplace_plate(count, unknown=False):
    srng, rng = at.random.RandomStream(0), np.random.default_rng(0)
    x = srng.normal(srng.normal(0, 5) if unknown else 0.5, 1.5, size=count)
    data = rng.laplace(rng.normal(0.5, 1.5, count))
    return data, {srng.laplace(x, 1): data}


def log_marginal(offsets):
    """Of a normal with an sd of 1.5 plus a standard Laplace variable."""
    halves = (s * offsets + stats.norm.logcdf(-s * offsets / 1.5 - 1.5) for s in (-1, 1))
    return np.logaddexp(*halves) + 1.5**2 / 2 - np.log(2)


def test_the_peak_of_a_large_plate_is_within_memory():
    data, realized = laplace_plate(5000)
    sg.infer(realized=laplace_plate(50)[1], seed=0)
    tracemalloc.start()
    try:
        post = sg.infer(realized=realized, method=sg.Auto(memory=70_000_000), seed=0)
        assert tracemalloc.get_traced_memory()[1] < 70e6
    finally:
        tracemalloc.stop()
    assert abs(post.log_evidence - log_marginal(data - 0.5).sum()) < 3 * post.log_evidence_se


@pytest.mark.parametrize("method", [sg.Auto, sg.Sampler])
def test_particles_and_draws_that_would_not_fit_are_refused(method):
    with pytest.raises(sg.TooLarge, match="raise `memory=`"):
        sg.infer(realized=laplace_plate(5000)[1], method=method(memory=20_000_000), seed=0)


def test_the_search_for_invalid_parameters_holds_few_copies_of_a_large_input():
    srng, x, values = at.random.RandomStream(0), at.dmatrix(), np.ones((2000, 1500))
    y = srng.poisson(srng.exponential(1) * x.mean(1), name="y")
    tracemalloc.start()
    try:
        with pytest.raises(sg.ModelError, match="'y'"):
            sg.infer(realized={y: np.ones(2000, int)}, inputs={x: -values}, seed=0)
        assert tracemalloc.get_traced_memory()[1] < 12 * values.nbytes
    finally:
        tracemalloc.stop()


def test_a_plate_with_kinks_gets_finer_particles_and_not_chains():
    data, realized = laplace_plate(1500, unknown=True)
    post, centres = sg.infer(realized=realized, seed=0), np.linspace(0, 1, 201)
    levels = log_marginal(data - centres[:, None]).sum(1) + stats.norm.logpdf(centres, 0, 5)
    assert "particles each" in str(post.plan)
    assert (
        abs(post.log_evidence - np.logaddexp.reduce(levels - np.log(200)))
        < 3 * post.log_evidence_se
    )
