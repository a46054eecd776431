"""Gradient chains on a device: their answers, and what they ask of the compiler and the host."""

import pickle

import aeppl_sigma as sg
from aeppl_sigma.inference.density.backends import Host
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.sampler import tuning
from aeppl_sigma.inference.sampler.evidence import log_evidence
from aeppl_sigma.inference.sampler.hmc import State
from aeppl_sigma.inference.sampler.scores import Scores, Valley

import aesara.tensor as at
import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

from tests.inference.test_sampler import assert_moments, moments_on, sampled

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.usefixtures("quick_compiler")


def test_a_device_runs_each_stage_as_one_program_that_is_compiled_once(count_device, monkeypatch):
    """With as many chains as a GPU gets, a funnel, a sign that flips, and a constant matrix."""
    monkeypatch.setitem(tuning.IDLE_CELLS, jax.default_backend(), 4e6)
    srng, rotation = at.random.RandomStream(0), stats.ortho_group.rvs(40, random_state=0)
    scale, root = srng.halfnormal(0, 1, name="scale"), srng.normal(0, 1, name="root")
    counts = srng.poisson(at.exp(at.dot(rotation, srng.normal(0, scale, size=40))))
    square = srng.normal(root**2, 0.7)
    scales, z = np.linspace(0.05, 4, 200), np.linspace(-7, 7, 701)
    data = np.random.default_rng(0).negative_binomial(2, 0.5, 40)
    for seed, seen in enumerate([1.0, 1.2]):
        with count_device() as counts_of:
            post = sg.infer(
                realized={counts: data, square: seen}, method=sg.Sampler(), seed=seed, device="jax"
            )
        each = stats.poisson.logpmf(data[:, None, None], np.exp(np.outer(scales, z)))
        joint = logsumexp(each + stats.norm.logpdf(z), 2, 0.02).sum(0)
        joint += stats.halfnorm.logpdf(scales)
        of_root = stats.norm.logpdf(z) + stats.norm.logpdf(seen, z**2, 0.7)
        assert_moments(post[scale], *moments_on(scales, joint))
        assert_moments(post[root], *moments_on(z, of_root))
        truth = logsumexp(joint, b=scales[1] - scales[0]) + logsumexp(of_root, b=0.02)
        assert abs(post.log_evidence - truth) < 3 * post.log_evidence_se < 0.3
        chains = post._result.finished.chains
        assert chains.count == tuning.DEVICE_CHAINS
        assert counts_of.programs.count("jit(advance)") < 20 < chains.work / 25
    assert counts_of.compilations == 0
    with count_device() as one_run:
        chains.run(tuning.LAUNCH_LENGTH)
    assert (one_run.compilations, one_run.launches) == (0, 1)
    assert one_run.uploads < 20 and one_run.fetches < 15
    assert one_run.uploaded_bytes < 2 * chains.state.points.nbytes + 1.2 * 8 * 42**2 + 8000
    with count_device() as annealing:
        value, error = log_evidence(post._result.finished, 1e-3, np.random.default_rng(0))
    assert abs(value - truth) < 3 * error < 0.1
    assert 0 < annealing.programs.count("jit(_anneal)") < 5
    assert pickle.loads(pickle.dumps(post))["scale"].mean == post[scale].mean


def test_a_device_keeps_chains_within_their_mode():
    """They are taken over from the CPU, and cut off where their density is high."""
    srng, grid = at.random.RandomStream(0), np.linspace(0.3, 6, 4001)
    x = srng.normal(0.4, 1)
    chains = sampled(realized={srng.logistic(x, 1): 0.0})._result.finished.chains
    density = Density(chains.target.density.layout, chains.target.density.values, Host("jax"))
    chains.target = Scores(density, None).within(Valley(np.ones(1), 0.3, ()))
    chains.state = State.at(np.ones_like(chains.state.points), chains.target)
    draws = chains.run(400).scores[50:]
    joint = stats.norm.logpdf(grid, 0.4) + stats.logistic.logpdf(0, grid)
    assert draws.min() > 0.3
    assert (draws.mean(), draws.std()) == pytest.approx(moments_on(grid, joint), rel=0.04)
