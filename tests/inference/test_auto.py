"""How `Auto` changes engine, keeps to its time, and shows its progress."""

import itertools
from unittest.mock import Mock

import aeppl_sigma as sg
from aeppl_sigma.backend import progress
from aeppl_sigma.inference import auto, watch
from aeppl_sigma.inference.gaussian import approximation
from aeppl_sigma.inference.gaussian.approximation import Approximation
from aeppl_sigma.inference.sampler import modes, tuning
from aeppl_sigma.inference.sampler.chains import Chains

import aesara.tensor as at
import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax


def skewed(size):
    """Tied latents that no closed form or Gaussian message takes, and their true mean."""
    x = at.random.RandomStream(0).logistic(0, 1, size=size, name="x")
    grid = np.linspace(-20, 8, 2801)
    weights = softmax(-2 * np.logaddexp(0, grid) + grid - np.exp(grid))
    return x, [-at.exp(x), 1e-9 * at.tanh(x.sum())], weights @ grid


@pytest.fixture
def ticking(monkeypatch):
    """A clock that gains a second each time it is read."""
    clock = type("Clock", (), {"monotonic": staticmethod(itertools.count().__next__)})
    for module in "aeppl_sigma.inference.watch", "aeppl_sigma.inference.auto":
        monkeypatch.setattr(f"{module}.time", clock)


@pytest.mark.parametrize("size, seconds", [(3, 60), (40, 1500)], ids=["particles", "chains"])
def test_the_time_limit_gives_the_estimate_so_far(ticking, size, seconds):
    x, potentials, mean = skewed(size)
    with pytest.raises(sg.NotConverged, match=f"{seconds} seconds") as caught:
        sg.infer(potentials=potentials, method=sg.Auto(1e-4, seconds), seed=0)
    so_far = caught.value.posterior
    assert not so_far.converged and np.all(abs(so_far[x].mean - mean) < 5 * so_far[x].mcse + 0.01)


def test_the_time_limit_before_any_estimate(ticking):
    with pytest.raises(sg.NotConverged, match="no estimate") as caught:
        sg.infer(potentials=skewed(3)[1], method=sg.Auto(seconds=2), seed=0)
    assert caught.value.posterior is None


def test_a_limit_that_is_not_reached_changes_nothing():
    x, potentials, _ = skewed(3)
    free, timed = (
        sg.infer(potentials=potentials, method=sg.Auto(seconds=s), seed=0) for s in (None, 1e6)
    )
    np.testing.assert_array_equal(free[x].mean, timed[x].mean)
    with pytest.raises(sg.ModelError, match="seconds"):
        sg.Auto(seconds=-1)


def test_the_bar_shows_the_stage_the_error_and_the_target(monkeypatch, capsys):
    def count(rows):
        counted(rows)
        progress._draw()  # in place of its thread, which keeps its own time

    counted = watch.count
    monkeypatch.setattr(progress, "DELAY", 0)
    monkeypatch.setattr(watch, "count", count)
    sg.infer(potentials=skewed(40)[1], method=sg.Auto(0.2), seed=0)
    shown = capsys.readouterr().err
    assert "chains" in shown and "error=0." in shown and "target=0.2" in shown


def stop_after(monkeypatch, owner, name):
    """Let only chains run, and end their time when this returns once there is an estimate."""
    function = getattr(owner, name)

    def stopping(*arguments, **options):
        found, own = function(*arguments, **options), watch._current.get().watch
        own.deadline = -np.inf if own.estimate else own.deadline
        return found

    monkeypatch.setattr(owner, name, stopping)
    monkeypatch.setattr(auto, "_attempts", lambda *_: [("chains", np.inf)])


def stopped(**model):
    with pytest.raises(sg.NotConverged, match="seconds") as caught:
        sg.infer(**model, method=sg.Auto(0.01, 1e6), seed=0)
    return caught.value.posterior


def test_the_estimate_so_far_outlasts_a_change_of_coordinates(monkeypatch):
    monkeypatch.setattr(tuning, "WARM_UP", (12, 18))
    monkeypatch.setattr(tuning, "SLOW", 0.1)
    monkeypatch.setattr(tuning, "FIRST_LENGTH", 16)
    stop_after(monkeypatch, Chains, "adapt")
    srng, data = at.random.RandomStream(0), np.random.default_rng(0).normal(0, 1.5, 30)
    scale = srng.halfnormal(0, 1)
    effects = srng.normal(0, scale, size=30)
    post = stopped(realized={srng.t(3, effects, 0.7): data})
    scales, grid = np.linspace(0.1, 4, 200)[:, None, None], np.linspace(-9, 9, 901)
    joint = stats.norm.pdf(grid, 0, scales) * stats.t.pdf(data[:, None], 3, grid, 0.7)
    weights = softmax(np.log(joint.sum(2)).sum(1) - scales.ravel() ** 2 / 2)
    errors = (post[effects].mean - weights @ (joint @ grid / joint.sum(2))) / post[effects].mcse
    assert np.mean(errors**2) < 2


def test_the_estimate_so_far_is_not_that_of_one_mode(monkeypatch):
    monkeypatch.setattr(tuning, "ROUGH_TOLERANCE", 0.01)
    stop_after(monkeypatch, modes, "sample")
    srng = at.random.RandomStream(0)
    x = srng.normal(0.1, 1)
    post = stopped(realized={srng.normal(x**2, 0.2): 4.0})
    assert post[x].sd > 1 and post.diagnostics["effective_draws"] < 200


def test_the_time_limit_ends_a_long_draw_from_gaussian_messages(monkeypatch):
    given, draw, late = approximation._field, Approximation.weighed, []

    def drawing(self, count, copies, rng):
        if copies > 1:
            watch._current.get().watch.deadline = -np.inf
            monkeypatch.setattr(approximation, "_field", lambda *x: late.append(x) or given(*x))
        return draw(self, count, copies, rng)

    monkeypatch.setattr(Approximation, "weighed", drawing)
    monkeypatch.setattr(auto, "_attempts", lambda *_: [("gaussian", np.inf)])
    srng = at.random.RandomStream(0)
    levels = at.cumsum(srng.normal(0, 0.1, size=50))
    post = stopped(realized={srng.poisson(at.exp(levels)): np.ones(50)})
    assert not late and not post.converged


def test_a_few_effects_keep_the_heavy_tail_of_their_scale():
    srng, counts = at.random.RandomStream(0), np.array([1, 0, 20])
    scale = srng.halfcauchy(0, 1)
    post = sg.infer(realized={srng.poisson(at.exp(srng.normal(0, scale, size=3))): counts}, seed=0)
    scales, x = np.geomspace(0.05, 1e5, 400), np.linspace(-40, 8, 4801)[:, None]
    cells = stats.norm.pdf(x, 0, scales) * 0.01
    each = stats.poisson.pmf(counts, np.exp(x)).T @ cells
    each[1] += stats.norm.cdf(-40, 0, scales)
    weights = each.prod(0) * scales / (1 + scales**2)
    mean, square = (weights @ scales**power / weights.sum() for power in (1, 2))
    assert abs(post[scale].mean - mean) < 3 * post[scale].mcse
    assert post[scale].sd == pytest.approx(np.sqrt(square - mean**2), rel=0.04)


@pytest.mark.parametrize("centred", [True, False])
def test_a_large_funnel_of_heavy_tailed_effects_goes_straight_to_chains(monkeypatch, centred):
    for pilot in "fit_gaussian", "fit_particles":
        monkeypatch.delattr(auto, pilot)
    srng, data = at.random.RandomStream(0), np.random.default_rng(0).poisson(2, 14)
    scale = srng.halfnormal(0, 1)
    x = srng.logistic(0, scale, size=14) if centred else scale * srng.logistic(0, 1, size=14)
    tie = 1e-9 * at.tanh(x.sum())
    post = sg.infer(realized={srng.poisson(at.exp(x)): data}, potentials=[tie], seed=0)
    scales, z = np.linspace(0.005, 2, 200), np.linspace(-15, 15, 601)
    each = stats.poisson.pmf(data[:, None, None], np.exp(scales[:, None] * z))
    weights = softmax(np.log(each @ stats.logistic.pdf(z)).sum(0) - scales**2 / 2)
    assert abs(post[scale].mean - weights @ scales) < 4 * post[scale].mcse


def test_a_short_series_gets_gaussian_messages():
    srng, data = at.random.RandomStream(0), np.array([0.4, 1.1, 0.4, -1.7, 1.2])
    scale = srng.halfnormal(0, 0.5)
    h = sg.markov_chain(lambda h: srng.normal(0.9 * h, scale), srng.normal(0, 1), 5)
    post = sg.infer(realized={srng.normal(0, at.exp(h / 2)): data}, seed=0)
    assert "Gaussian messages" in str(post.plan)

    noise = np.random.default_rng(0).normal(size=(7, 400_000))
    scales, level, weights = abs(noise[0]) / 2, noise[1], 1
    for datum, step in zip(data, noise[2:]):
        level = 0.9 * level + scales * step
        weights = weights * np.exp(-(level + datum**2 * np.exp(-level)) / 2)
    assert abs(post[scale].mean - np.average(scales, weights=weights)) < 4 * post[scale].mcse + 2e-3


def test_a_noise_that_a_factor_can_take_over_is_left_to_chains(monkeypatch):
    rng, srng = np.random.default_rng(1), at.random.RandomStream(0)
    loadings = rng.normal(size=(6, 2))
    data = rng.normal(size=(200, 2)) @ loadings.T + 0.5 * rng.normal(size=(200, 6))
    W, noise = srng.normal(0, 1, size=(6, 2)) * np.tri(6, 2), srng.halfnormal(0, 1, size=6)
    y = srng.normal(at.dot(srng.normal(0, 1, size=(200, 2)), W.T), noise)
    # NUTS gives the third noise a mean of 0.459 and an sd of 0.096. Particles find 0.476 and 0.08.
    monkeypatch.setattr(sg.Sampler, "fit", Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        sg.infer(realized={y: data}, seed=0)


def test_a_gaussian_process_classifies_by_gaussian_messages():
    rng, srng, x = np.random.default_rng(0), at.random.RandomStream(0), np.linspace(0, 3, 16)
    labels, scale = (np.sin(2 * x) + rng.logistic(size=16) > 0) * 1, srng.lognormal(0, 0.5)
    shape = np.exp(-(np.subtract.outer(x, x) ** 2)) + 0.01 * np.eye(16)
    f = srng.multivariate_normal(np.zeros(16), scale**2 * shape)
    post = sg.infer(realized={srng.bernoulli(at.sigmoid(f)): labels}, seed=0)
    assert "Gaussian messages" in str(post.plan)

    fields = rng.multivariate_normal(np.zeros(16), shape, 200_000)
    fields *= rng.lognormal(0, 0.5, (len(fields), 1))
    weights = softmax(-np.logaddexp(0, (1 - 2 * labels) * fields).sum(1))
    assert np.all(abs(post[f].mean - weights @ fields) < 4 * post[f].mcse + 0.015)
