"""The gradient sampler: its parts alone, and its answers against quadrature and calibration."""

import pickle
from contextlib import suppress
from types import SimpleNamespace

import aeppl_sigma as sg
from aeppl_sigma.inference import auto
from aeppl_sigma.inference.caches import Memo
from aeppl_sigma.inference.density.backends import Host
from aeppl_sigma.inference.estimates import tails
from aeppl_sigma.inference.particles import fit_particles
from aeppl_sigma.inference.sampler import method, ridges, tuning
from aeppl_sigma.inference.sampler.hmc import State, transition
from aeppl_sigma.inference.sampler.loops import Loops
from aeppl_sigma.inference.sampler.metric import Metric
from aeppl_sigma.inference.sampler.sampling import mixing
from aeppl_sigma.inference.sampler.start import are_strays

import aesara.tensor as at
import numpy as np
import pytest
import threadpoolctl
from scipy import stats
from scipy.special import expit, logsumexp, softmax

from tests.models import assert_mean, moments_on


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """Beside other tests, BLAS's threads would wait for each other at every small product."""
    with threadpoolctl.threadpool_limits(1):
        yield


def sampled(*model, **arguments):
    return sg.infer(*model, **arguments, method=sg.Sampler(), seed=0)


def target(value, force):
    return SimpleNamespace(value=value, force=force)


def assert_moments(marginal, mean, sd):
    assert np.mean(np.abs(marginal.mean - mean) <= 3 * marginal.mcse) >= 0.95, marginal
    assert np.max(marginal.mcse / marginal.sd) <= 0.03
    np.testing.assert_allclose(marginal.sd, np.broadcast_to(sd, np.shape(marginal.sd)), rtol=0.1)


def test_the_metric_whitens_a_normal_density_from_any_draws():
    rng = np.random.default_rng(0)
    covariance = np.outer(*[np.array([1e-3, 1.0, 1e4])] * 2) * (0.99 + 0.01 * np.eye(3))
    points = rng.random((50, 3)) * np.sqrt(np.diag(covariance))
    metric = Metric.diagonal(np.ones(3)).refitted(points, -np.linalg.solve(covariance, points.T).T)
    whitened = metric.whiten(metric.whiten(covariance).T)
    assert np.abs(np.log(np.linalg.eigvalsh(whitened))).max() < np.log(1.5)
    root = metric.colour(np.eye(3))
    for own in metric, metric.at_full_rank():
        np.testing.assert_allclose(np.diag(own.scales**2) + np.dot(*own.factors()), root.T @ root)
    np.testing.assert_allclose(metric.whiten(root), np.eye(3), atol=1e-13)
    assert metric.log_volume == pytest.approx(np.linalg.slogdet(np.sqrt(2 * np.pi) * root)[1])


def test_the_metric_finds_a_few_directions_among_a_thousand():
    """With half as many draws, only in part."""
    rng = np.random.default_rng(0)
    directions = np.linalg.qr(rng.normal(size=(1000, 2)))[0]
    truth, noise = (
        Metric(np.ones(1000), directions, np.array([400, 0.002])),
        rng.normal(size=(500, 1000)),
    )
    metric = Metric.diagonal(np.ones(1000)).refitted(truth.colour(noise), -truth.momentum(noise))
    sds = np.linalg.svd(metric.whiten(truth.colour(np.eye(1000))), compute_uv=False)
    assert sds.max() / sds.min() < np.sqrt(400 / 0.002) / 10


def moved_in_a_funnel(backend, rng, points, retries):
    xp, loops = backend.xp, Loops(rng, backend)

    def value(x):
        return -(x[:, 0] ** 2 + (x[:, 1] * xp.exp(-2 * x[:, 0])) ** 2) / 2 - 2 * x[:, 0]

    def force(x):
        slope = x[:, 1] * xp.exp(-4 * x[:, 0])
        return xp.stack([2 * slope * x[:, 1] - x[:, 0] - 2, -slope], 1)

    funnel = target(value, force)
    fixed = funnel, Metric.diagonal(np.ones(2)), xp.full(len(points), 0.5), 6, loops, None, retries
    return loops.repeat(10, lambda _, old: transition(old, *fixed)[0], State.at(points, funnel))


@pytest.mark.parametrize("device", ["cpu", "jax"])
def test_retries_keep_the_density_and_move_chains_in_the_neck_of_a_funnel(device):
    if device == "jax":
        pytest.importorskip("jax")
    backend, memo, rng, moved = Host(device), Memo(), np.random.default_rng(0), []
    v, z = rng.normal(size=(2, 40000))
    for retries in np.False_, np.True_:
        arguments = backend, rng, np.stack([v, z * np.exp(2 * v)], 1), retries
        with np.errstate(all="ignore"):
            state = backend.fetch(backend.run(memo, moved_in_a_funnel, *arguments))
        assert stats.kstest(state.points[:, 0], "norm").pvalue > 0.01
        moved.append((state.points[:, 0] != v)[(v > -1.5) & (v < -1.2)].mean())
    assert moved[0] < 0.3 and moved[1] > 0.6


def test_a_transition_keeps_its_density_and_takes_no_wall_for_a_divergence():
    half_normal = target(lambda x: np.where(x[:, 0] > 0, -(x**2).sum(1) / 2, -np.inf), np.negative)
    rng, metric = np.random.default_rng(0), Metric.diagonal(np.array([0.7, 1.3]))
    first = state = State.at(np.abs(rng.normal(size=(20000, 2))), half_normal)
    for _ in range(10):
        state, outcome = transition(state, half_normal, metric, np.full(20000, 0.7), 2, Loops(rng))
        assert not outcome.diverged.any()
    assert np.mean(state.points != first.points) > 0.9
    assert stats.kstest(np.abs(state.points).ravel(), stats.halfnorm.cdf).pvalue > 0.01
    with np.errstate(all="ignore"):
        _, outcome = transition(state, half_normal, metric, np.full(20000, 9.0), 4, Loops(rng))
    assert outcome.diverged.any()


def test_a_jump_blocks_a_trajectory_and_an_undefined_gradient_does_not():
    stepped = target(
        lambda x: -(x[:, 0] ** 2) / 2 - 2.0 * (x[:, 0] > 0), lambda x: np.where(x < -1, np.nan, -x)
    )
    rng, metric = np.random.default_rng(0), Metric.diagonal(np.ones(1))
    state = State.at(rng.normal(size=(5000, 1)), stepped)
    for _ in range(60):
        last, (state, outcome) = (
            state,
            transition(state, stepped, metric, np.full(5000, 0.2), 6, Loops(rng)),
        )
    assert outcome.blocked[(last.points[:, 0] < 0) & (state.points[:, 0] > 0)].mean() > 0.95
    assert np.mean(state.points > 0) == pytest.approx(expit(-2), abs=0.015)
    assert np.mean(state.points < -1) == pytest.approx(2 * stats.norm.cdf(-1) * expit(2), abs=0.02)


def test_a_mode_is_not_given_up_for_its_correlations():
    rotation = stats.ortho_group.rvs(40, random_state=0)
    covariances = np.eye(40), rotation * np.geomspace(1e-4, 1, 40) @ rotation.T, np.eye(40)
    modes = [stats.multivariate_normal(np.full(40, 50 * i), x) for i, x in enumerate(covariances)]

    def force(x):
        own = modes[round(x.mean() / 50)]
        return np.linalg.solve(own.cov, (own.mean - x).T).T

    log_density = target(
        lambda x: modes[round(x.mean() / 50)].logpdf(x) - 80 * (x.mean() > 75), force
    )
    chains = [State.at(mode.rvs(12, random_state=0), log_density) for mode in modes]
    draws = State(*(np.stack(x, 1) for x in zip(*chains)))
    assert are_strays(draws, log_density, np.full(40, 0.1)).tolist() == [False, False, True]


def test_adapted_coordinates_keep_the_density():
    srng, rng = at.random.RandomStream(0), np.random.default_rng(0)
    centred = srng.normal(srng.normal(), srng.halfnormal(), size=8)
    scaled = srng.halfnormal() * srng.normal(size=8)
    post = sampled(
        realized={srng.logistic(at.stack([centred, scaled]), 0.1): rng.normal(size=(2, 8))}
    )
    adapted = post._result.finished.chains.target
    assert (adapted._messages[0] > 0).sum() == 16
    scores, steps = post._result.finished.draws.scores[0, :1], 1e-5 * np.eye(19)
    _, (value,), (gradient,) = State.at(scores, adapted)
    jacobian = (adapted.points(scores + steps) - adapted.points(scores - steps)) / 2e-5
    (plain,) = adapted.density.log_density(adapted.points(scores))
    assert value == pytest.approx(plain + np.linalg.slogdet(jacobian)[1], abs=1e-5)
    differences = (adapted.value(scores + steps) - adapted.value(scores - steps)) / 2e-5
    np.testing.assert_allclose(gradient, differences, atol=1e-4)
    np.testing.assert_allclose(adapted.of(adapted.points(scores)), scores)


def test_an_effect_may_be_added_to_a_mask_or_a_comparison():
    """The mask rules out the second choice where `a` is negative, but not `a` itself."""
    srng, grid = at.random.RandomStream(0), np.linspace(-5, 5, 200)
    a, scale, u = srng.normal(), srng.halfnormal(), srng.normal(size=2)
    logits = scale * u - (a > 0) + at.switch(a < [-np.inf, 0], -np.inf, 0)
    post = sampled(a, realized={srng.categorical(at.exp(logits) / at.exp(logits).sum()): 0})
    joint = stats.norm.logpdf(grid) + np.log(0.5) * (grid > 0)
    assert_moments(post[a], *moments_on(grid, joint))


def test_a_symmetry_that_a_constraint_breaks_is_dropped_after_the_warm_up(monkeypatch):
    symmetries, sample = [], method.sample

    def noted(chains, tolerance):
        symmetries.append(chains.target.symmetry)
        return sample(chains, tolerance)

    monkeypatch.setattr(method, "sample", noted)
    srng = at.random.RandomStream(0)
    x = srng.normal(0, srng.halfnormal(), size=3)
    is_ordered = at.switch(at.all(x[1:] > x[:-1]), 0, -np.inf)
    data = {srng.logistic(x, 0.5): [0.3, 0, 1]}
    sg.infer(realized=data, potentials=[is_ordered], method=sg.Sampler(0.1), seed=1)
    assert symmetries == [None]


def test_effects_that_are_correlated_by_hand_do_not_slow_their_correlation():
    """With sharp data the effects are known, so the correlation has a normal likelihood."""
    srng, rng = at.random.RandomStream(0), np.random.default_rng(0)
    data = rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], 20)
    rho, u, v = srng.uniform(-1, 1), srng.normal(size=20), srng.normal(size=20)
    second = rho * u + at.sqrt(1 - rho**2) * v
    post = sampled(
        realized={srng.logistic(u, 0.002): data[:, 0], srng.logistic(second, 0.002): data[:, 1]}
    )
    grid = np.linspace(-0.99, 0.99, 991)
    joint = stats.norm.logpdf(data[:, 1:], grid * data[:, :1], np.sqrt(1 - grid**2)).sum(0)
    assert_moments(post[rho], *moments_on(grid, joint))
    assert post._result.finished.chains.work < 3000


def test_mixing_sees_autocorrelation_and_a_chain_apart():
    noise = np.random.default_rng(0).normal(size=(400, 64, 1))
    assert np.hstack(mixing(noise)) == pytest.approx([1, 25600], rel=0.25)
    assert mixing(np.repeat(noise[:40], 10, 0))[1] == pytest.approx(2560, rel=0.25)
    assert mixing(noise + 5 * (np.arange(64) == 0)[:, None])[0] > 1.1


@pytest.mark.parametrize("noise", [0.3, 30.0], ids=["strong data", "weak data"])
def test_a_centred_hierarchy_against_quadrature(noise):
    srng, data = at.random.RandomStream(0), np.random.default_rng(0).normal(0, 2, 12)
    tau = srng.halfnormal(0, 3, name="tau")
    theta = srng.normal(0, tau, size=12, name="theta")
    # With 2500 effective draws, each of 64 half chains has 39: R-hat is near 1 + 1 / (2 * 39).
    post = sg.infer(realized={srng.logistic(theta, noise): data}, method=sg.Sampler(0.02), seed=0)
    taus, z = np.linspace(0.01, 15, 750)[:, None], np.linspace(-6, 6, 1201)
    each = [stats.logistic.logpdf(y, taus * z, noise) + stats.norm.logpdf(z) for y in data]
    joint = sum(logsumexp(x, 1) + np.log(0.01) for x in each) + stats.halfnorm.logpdf(
        taus[:, 0], 0, 3
    )
    assert_moments(post[tau], *moments_on(taus[:, 0], joint))
    assert (
        abs(post.log_evidence - logsumexp(joint) - np.log(0.02)) < 3 * post.log_evidence_se < 0.15
    )
    assert post.diagnostics["r_hat"] < 1.05 and post.diagnostics["effective_draws"] > 2500
    assert "gradient chains" in repr(post.plan) and not post.exact


def test_eight_schools_with_heavy_tailed_effects_reach_the_neck_of_their_funnel():
    data, noise = np.array([[28, 8, -3, 7, -1, 1, 18, 12.0], [15, 10, 16, 11, 9, 11, 10, 18]])
    srng = at.random.RandomStream(0)
    tau = srng.halfcauchy(0, 5)
    post = sampled(realized={srng.normal(srng.t(4, 4, tau, size=8), noise): data})
    logs, z = np.linspace(-9, 6, 150), stats.t.ppf((np.arange(1000) + 0.5) / 1000, 4)
    each = stats.norm.logpdf(data, 4 + np.outer(np.exp(logs), z)[..., None], noise)
    joint = logsumexp(each, 1).sum(1) + stats.halfcauchy.logpdf(np.exp(logs), 0, 5) + logs
    assert_moments(post[tau], *moments_on(np.exp(logs), joint))
    assert_mean(post[at.log(tau)], moments_on(logs, joint)[0])


def test_counts_and_closed_forms_are_summed_out_beneath_the_chains():
    srng, counts = at.random.RandomStream(0), np.array([[3, 0, 5], [4, 1, 5]])
    p = srng.uniform(0.05, 0.9, name="p")
    totals, level = srng.poisson(5.0, size=3, name="totals"), srng.normal(p, 1, name="level")
    realized = {srng.binomial(totals, p, size=(2, 3)): counts, srng.normal(level, 1): 2.0}
    post = pickle.loads(pickle.dumps(sampled(realized=realized)))
    grid, n = np.linspace(0.05, 0.9, 851), np.arange(80)[:, None, None]
    terms = stats.poisson.logpmf(n, 5) + stats.binom.logpmf(counts[:, None, :, None], n, grid).sum(
        0
    )
    joint = logsumexp(terms, 0).sum(0) + stats.norm.logpdf(2, grid, np.sqrt(2))
    mean, sd = moments_on(grid, joint)
    assert_moments(post["p"], mean, sd)
    assert_mean(post["level"], mean / 2 + 1)
    assert_mean(post["totals"], (softmax(terms, 0) * n).sum(0) @ softmax(joint))
    assert abs(post.log_evidence - logsumexp(joint) + np.log(850)) < 3 * post.log_evidence_se
    assert (post.sample(50, seed=0)["totals"] >= counts.max(0)).all()


def test_auto_answers_hundreds_of_tied_dimensions():
    """A rotation of independent latents, whose posterior and evidence are known by quadrature."""
    srng, rng = at.random.RandomStream(0), np.random.default_rng(0)
    rotation, data = stats.ortho_group.rvs(150, random_state=0), rng.poisson(3.0, 150)
    log_rates = at.dot(rotation, srng.normal(0, 1, size=150))
    post = sg.infer(realized={srng.poisson(at.exp(log_rates)): data}, seed=0)
    grid = np.linspace(-7, 7, 1401)
    joint = stats.norm.logpdf(grid) + stats.poisson.logpmf(data[:, None], np.exp(grid))
    assert_moments(post[log_rates], *moments_on(grid, joint))
    truth = (logsumexp(joint, 1) + np.log(0.01)).sum()
    assert abs(post.log_evidence - truth) < 3 * post.log_evidence_se < 0.6


def test_a_robust_regression_with_shrinkage_agrees_with_blackjax():
    jax, blackjax = pytest.importorskip("jax"), pytest.importorskip("blackjax")
    srng, rng, xp = at.random.RandomStream(0), np.random.default_rng(0), jax.numpy
    design = rng.normal(size=(30, 12))
    data = design[:, :2].sum(1) + rng.standard_t(3, 30)
    scale = srng.halfnormal(0, 1)
    slopes = srng.laplace(0, scale, size=12)
    post = sampled(realized={srng.t(3, at.dot(design, slopes), 1): data})

    def log_density(x):
        misfit = data - design @ (xp.exp(x[0]) * x[1:])
        return x[0] - xp.exp(2 * x[0]) / 2 - abs(x[1:]).sum() - 2 * xp.log1p(misfit**2 / 3).sum()

    nuts = blackjax.nuts(log_density, 0.1, xp.ones(13))
    keys = jax.random.split(jax.random.key(0), 20000)
    step = lambda state, key: (new := nuts.step(key, state)[0], new.position)  # noqa: E731
    draws = np.asarray(jax.lax.scan(step, nuts.init(xp.zeros(13)), keys)[1], float)[1000:]
    for x, theirs in (scale, np.exp(draws[:, 0])), (slopes, np.exp(draws[:, :1]) * draws[:, 1:]):
        error = theirs.reshape(20, 950, -1).mean(1).std(0) / np.sqrt(19)
        assert np.all(abs(post[x].mean - theirs.mean(0)) < 3.5 * np.hypot(post[x].mcse, error))
        np.testing.assert_allclose(post[x].sd, theirs.std(0), rtol=0.1)


def test_a_posterior_finer_than_single_precision_keeps_its_force_in_double():
    srng = at.random.RandomStream(0)
    x = srng.normal(1e6, 1, size=3)
    post = sampled(realized={srng.logistic(x, 1e-3): np.full(3, 1e6)})
    assert_moments(post[x], 1e6, 1e-3 * np.pi / np.sqrt(3))


def test_recorded_steps_are_those_of_python_with_any_threads(monkeypatch):
    srng, rng, ends = at.random.RandomStream(0), np.random.default_rng(0), []
    effects = srng.normal(0, srng.halfnormal(0, 1), size=8)[rng.integers(8, size=40)]
    y = srng.poisson(at.exp(effects + at.dot(rng.normal(size=(40, 3)), srng.t(4, 0, 1, size=3))))

    def compare(chains, tolerance):
        for threads in 1, None, "python":
            if threads == "python":
                monkeypatch.setattr(chains.target, "replayed", lambda *_: None)
            with threadpoolctl.threadpool_limits(threads if threads == 1 else 2):
                loops, sizes = Loops(np.random.default_rng(0)), np.full(chains.count, 0.2)
                ends.append(transition(chains.state, chains.target, chains.metric, sizes, 9, loops))
        raise StopIteration

    monkeypatch.setattr(method, "sample", compare)
    with suppress(StopIteration):
        sampled(realized={y: rng.poisson(2, 40)})
    for one, two, python in zip(*((*state, outcome.acceptance) for state, outcome in ends)):
        np.testing.assert_array_equal(one, two)
        np.testing.assert_allclose(one, python, rtol=1e-3, atol=1e-3)
    assert len(ends) == 3 and ends[0][1].acceptance.mean() > 0.5


def test_a_posterior_keeps_no_recorded_steps():
    x = at.random.RandomStream(0).logistic(0, 1, size=3)
    assert not sampled(x, potentials=[-abs(x).sum()])._result.finished.chains.target._loops


def test_ranks_of_simulated_truths_are_uniform():
    """Simulation-based calibration, with many independent small problems in one model."""
    srng, rng = at.random.RandomStream(0), np.random.default_rng(1)
    scales = rng.lognormal(0, 0.5, (30, 1))
    effects = rng.normal(0, scales, (30, 3))
    scale = srng.lognormal(0, 0.5, size=(30, 1))
    effect = srng.normal(0, scale, size=(30, 3))
    post = sampled(realized={srng.binomial(8, at.sigmoid(effect)): rng.binomial(8, expit(effects))})
    draws = post.sample(1000, seed=0)
    for variable, truth in (scale, scales), (effect, effects):
        assert stats.kstest((draws[variable] < truth).mean(0).ravel(), "uniform").pvalue > 0.01


@pytest.mark.parametrize("size", [20, 400], ids=["exchangeable", "not fitted to its own draws"])
def test_the_evidence_of_many_dimensions(size):
    x = at.random.RandomStream(0).normal(size=size)
    post = sampled(potentials=[1e-9 * at.tanh(x.sum())])
    assert abs(post.log_evidence) < 3 * post.log_evidence_se < 0.06


@pytest.mark.parametrize("size, tolerance", [(1, 0.03), (1, 0.3), (150, 0.03)])
def test_separate_modes_are_weighed_by_their_mass(size, tolerance):
    """Among 150 entries, no single one shows the two signs of their sum."""
    srng = at.random.RandomStream(0)
    x = srng.normal(0.4 / size**0.5, 1, size=size, name="x")
    total = x.sum() / size**0.5
    post = sg.infer(
        realized={srng.normal(total**2, 0.2): 2.0}, method=sg.Sampler(tolerance), seed=0
    )
    grid = np.linspace(-4, 4, 4001)
    joint = stats.norm.logpdf(grid, 0.4) + stats.norm.logpdf(2, grid**2, 0.2)
    mean, sd = moments_on(grid, joint)
    assert abs(post[total].mean - mean) < 3 * post[total].mcse < 3 * tolerance * sd
    assert abs(post.log_evidence - logsumexp(joint) - np.log(0.002)) < 3 * post.log_evidence_se
    assert post.diagnostics["modes"] == 2
    assert abs((post.sample(4000, seed=0)[total] < 0).mean() - softmax(joint)[:2000].sum()) < 0.05


def test_modes_of_other_widths_and_masses_in_many_dimensions():
    x, grid = at.random.RandomStream(0).normal(0, 3, size=40, name="x"), np.linspace(-9, 9, 9001)
    places, widths, weights = np.array([[-4, 0.5, 3], [0.05, 0.2, 0.1], [1, 0.02, 1]])
    bumps = -(((x[0] - places) / widths) ** 2) / 2 + np.log(weights)
    post = sampled(potentials=[at.log(at.exp(bumps - bumps.max()).sum()) + bumps.max()])
    joint = logsumexp(-(((grid[:, None] - places) / widths) ** 2) / 2, 1, weights)
    assert_moments(post[x[0]], *moments_on(grid, joint + stats.norm.logpdf(grid, 0, 3)))
    assert_moments(post[x[1:]], 0, 3)


def test_a_narrow_mode_across_all_coordinates_is_not_given_up():
    x, grid = at.random.RandomStream(0).normal(0, 3, size=20), np.linspace(-9, 9, 18001)
    weights = np.linspace(1, 2, 20)
    total = at.dot(x, weights / np.linalg.norm(weights))

    def bumps(xp, s):
        return xp.logaddexp(-4 * xp.log1p(((s + 3) / 0.03) ** 2), -4 * xp.log1p((s - 1) ** 2) - 3)

    post = sampled(potentials=[bumps(at, total)])
    assert_moments(post[total], *moments_on(grid, bumps(np, grid) + stats.norm.logpdf(grid, 0, 3)))


def test_chains_in_too_many_modes_give_no_answer(monkeypatch):
    monkeypatch.setattr(tuning, "MAX_MODES", 3)
    srng = at.random.RandomStream(0)
    x = srng.normal(0.1, 1, size=3, name="x")
    with pytest.raises(sg.NotConverged, match="'x'.*disagree") as caught:
        sampled(realized={srng.normal(x**2, 0.2): np.full(3, 2.0)})
    assert caught.value.posterior.diagnostics["r_hat"] > 2


def test_chains_in_mirrored_modes_give_the_symmetric_posterior():
    srng = at.random.RandomStream(0)
    x = srng.normal(0, 1, size=2, name="x")
    post = sampled(realized={srng.normal(x**2, 0.2): [2.0, 3.0]})
    grid = np.linspace(-4, 4, 4001)
    joint = stats.norm.logpdf(grid) + stats.norm.logpdf([[2], [3]], grid**2, 0.2)
    assert_moments(post[x], *moments_on(grid, joint))
    assert_mean(post[x[0] * x[1]], 0)
    truth = (logsumexp(joint, 1) + np.log(0.002)).sum()
    assert abs(post.log_evidence - truth) < 3 * post.log_evidence_se < 0.1


def test_a_funnel_that_no_coordinates_undo_is_refused(monkeypatch):
    monkeypatch.setattr(tuning, "BUDGET", 2e4)
    srng = at.random.RandomStream(0)
    width, x = srng.normal(0, 3, name="width"), srng.normal(0, 100, size=9)
    funnel = -at.sqrt(1 + x**2 / at.exp(width)) * 9 - width / 2
    with pytest.raises(sg.NotConverged, match="diverged|disagree"):
        sampled(potentials=[funnel])


def test_chains_start_where_failed_particles_were(monkeypatch):
    """The particles are made to fail, with one of them in a mode that no scout would find."""
    x = at.random.RandomStream(0).normal(0, 3, size=3, name="x")
    narrow = -(((x - 6) / 0.01) ** 2).sum() / 2 + 40
    potentials = [at.logaddexp(narrow, 0.0)]

    def failed(*arguments):
        result = fit_particles(*arguments)
        rows = result.expectations.weighted
        rows.particles.points[rows.log_weights.argmax()], result.failure = 6, "they failed"
        return result

    monkeypatch.setattr(auto, "fit_particles", failed)
    assert_moments(sg.infer(potentials=potentials, seed=0)[x], 6, 0.01)


def test_particles_start_where_failed_chains_were(monkeypatch):
    x = at.random.RandomStream(0).normal(0, 3, size=40, name="x")
    potentials = [at.logaddexp(-(((x - 4) ** 2).sum()) * 2 + 140, 0.0)]
    fit = sg.Sampler.fit

    def failed(*arguments):
        result = fit(*arguments)
        typical = np.random.default_rng(0).normal(4, 0.5, (64, 40))
        result.expectations.weighted.particles.points[:64], result.failure = typical, "they failed"
        return result

    monkeypatch.setattr(sg.Sampler, "fit", failed)
    assert_moments(
        sg.infer(potentials=potentials, seed=0)[x], 16 / (4 + 1 / 9), (4 + 1 / 9) ** -0.5
    )


def test_data_that_press_a_latent_against_a_bound():
    srng = at.random.RandomStream(0)
    top = srng.gamma(2, 1, name="top")
    post = sampled(realized={srng.uniform(0, top, size=30): np.linspace(0.1, 3, 30)})
    grid = np.linspace(3, 9, 6001) + 5e-4
    joint = stats.gamma.logpdf(grid, 2) - 30 * np.log(grid)
    assert_moments(post[top], *moments_on(grid, joint))
    assert abs(post.log_evidence - logsumexp(joint) - np.log(1e-3)) < 3 * post.log_evidence_se < 0.3


def test_particles_take_over_where_the_gradient_is_undefined():
    x = at.random.RandomStream(0).normal(size=34, name="x")
    potentials = [-at.sqrt((at.maximum(x - 9, 0) ** 2).sum())]
    with pytest.raises(sg.SigmaError, match="gradient is NaN"):
        sampled(potentials=potentials)
    assert_moments(sg.infer(potentials=potentials, seed=0)[x], 0, 1)


def test_a_mode_without_mass_is_given_up():
    srng = at.random.RandomStream(0)
    x = srng.normal(0, 3, name="x")
    post = sampled(realized={srng.normal(x**2, 0.1): 4.0, srng.normal(x, 0.3): 2.0})
    grid = np.linspace(1, 3, 2001)
    joint = sum(map(stats.norm.logpdf, [grid, 4, 2], [0, grid**2, grid], [3, 0.1, 0.3]))
    assert_moments(post[x], *moments_on(grid, joint))


def test_a_constraint_and_impossible_data():
    srng = at.random.RandomStream(0)
    x = srng.normal(0, 1, size=2, name="x")
    post = sampled(x, potentials=[at.switch(x[0] < x[1], 0.0, -np.inf)])
    assert_moments(post[x], np.array([-1, 1]) / np.sqrt(np.pi), np.sqrt(1 - 1 / np.pi))
    assert abs(post.log_evidence - np.log(0.5)) < 3 * post.log_evidence_se
    with pytest.raises(sg.ImpossibleEvidence, match="'y'"):
        sampled(realized={srng.uniform(0, srng.uniform(0, 1), name="y"): 2.0})


def test_an_sd_that_rests_on_a_far_tail_is_refused(monkeypatch):
    monkeypatch.setattr(method.SampledResult, "extensions", 1)
    srng = at.random.RandomStream(0)
    heavy, light = srng.lognormal(0, 2, size=20), srng.exponential(1.0, size=20)
    post = sampled(realized={srng.cauchy(1e-9 * (heavy + light).sum(), 1.0): 0.0})
    np.testing.assert_allclose(post[light].sd, 1, rtol=0.1)
    np.testing.assert_allclose(np.log(post[heavy].quantile(0.5)), 0, atol=0.2)
    with pytest.raises(sg.NotConverged, match="long tail"):
        post[heavy].sd  # noqa: B018
    assert "nan" in repr(post[heavy]).lower()


@pytest.mark.parametrize("seed", [1, 2, 5])
def test_the_ridge_of_an_empty_component_counts_in_the_sd_of_its_mean(seed):
    srng = at.random.RandomStream(0)
    data = np.r_[stats.norm.ppf(np.arange(0.5, 40) / 40), 3, 3.5, 2.6, 3.2]
    share, mean = srng.beta(1, 1), srng.normal(0, 30)
    y = srng.normal(mean * srng.bernoulli(share, size=len(data)), 1)
    post = sg.infer(realized={y: data}, method=sg.Sampler(), seed=seed)
    shares, means = expit(np.linspace(-14, 6, 200))[:, None], np.linspace(-150, 150, 3001)
    joint = np.log(shares * (1 - shares)) + stats.norm.logpdf(means, 0, 30)
    for x in data:
        joint += np.log((1 - shares) * stats.norm.pdf(x) + shares * stats.norm.pdf(x, means))
    centre, sd = moments_on(means, logsumexp(joint, 0))
    assert abs(post[mean].mean - centre) < 3 * post[mean].mcse
    assert post[mean].sd == pytest.approx(sd, rel=0.08)


@pytest.mark.parametrize("seed", [0, 3])
def test_the_ridge_of_a_step_that_leaves_the_data_counts_in_the_sd_of_its_place(seed):
    """Out there the two levels are not told apart, so the ridge is far wider than the mode."""
    srng, x = at.random.RandomStream(0), np.linspace(0, 10, 30)
    data = 2.15 * expit(3 * (x - 5)) + stats.norm.ppf((np.arange(30) * 7 % 30 + 0.5) / 30)
    base, rise, place = srng.normal(0, 3), srng.normal(0, 3), srng.normal(5, 100)
    y = srng.normal(base + rise * at.sigmoid(3 * (x - place)), 1)
    grid = 5 + np.sinh(np.linspace(-7, 7, 401))
    covariances = (np.eye(30) + 9 + 9 * np.outer(f, f) for f in expit(3 * (x - grid[:, None])))
    joint = [stats.multivariate_normal.logpdf(data, cov=own) for own in covariances]
    _, sd = moments_on(grid, joint + stats.norm.logpdf(grid, 5, 100) + np.log(np.gradient(grid)))
    # The potential is negligible, but leaves the levels to the chains.
    potentials = [-1e-9 * (base**4 + rise**4)]
    post = sg.infer(realized={y: data}, potentials=potentials, method=sg.Sampler(), seed=seed)
    assert post[place].sd == pytest.approx(sd, rel=0.1)


@pytest.mark.parametrize("size, beside", [(1, "coordinates"), (1, "modes"), (6, "coordinates")])
def test_a_ridge_counts_beside_many_coordinates_or_another_mode(size, beside):
    """It has 1e-4 of the mass, and half of the variance."""
    srng = at.random.RandomStream(0)
    x = srng.normal(0, 100, size=size)
    others = srng.normal(0, 3, size=1 if beside == "modes" else 40)
    rest = at.logaddexp(-8 * (others - 4) ** 2, -4 * (others + 3) ** 2)
    rest = rest if beside == "modes" else others - at.exp(others)
    ridge = at.logaddexp(-((x - 1) ** 2) / 2, np.log(1e-6))
    post = sampled(x, potentials=[ridge.sum() + rest.sum()])
    assert post[x].sd == pytest.approx(2**0.5, rel=0.1)


def test_a_shoulder_on_which_a_closed_form_soars_counts_in_its_sd():
    """As its rate nears 0, a saturating curve becomes a line, whose limit is anywhere."""
    srng, x = at.random.RandomStream(0), np.linspace(0.5, 10, 20)
    data = -np.expm1(-0.25 * x) + 0.08 * stats.norm.ppf((np.arange(20) * 7 % 20 + 0.5) / 20)
    limit, rate = srng.normal(0, 1000), srng.exponential(1.0)
    post = sampled(realized={srng.normal(-limit * at.expm1(-rate * x), 0.08): data})
    rates = np.geomspace(1e-8, 20, 3000)
    curves = -np.expm1(-np.outer(rates, x)) / 0.08
    precision = (curves**2).sum(1) + 1e-6
    means = curves @ data / 0.08 / precision
    weights = softmax(means**2 * precision / 2 - np.log(precision) / 2 - rates + np.log(rates))
    variance = weights @ (1 / precision + (means - weights @ means) ** 2)
    assert post[limit].sd == pytest.approx(variance**0.5, rel=0.15)


@pytest.mark.parametrize("sds, method", [(5, sg.Sampler()), (8, sg.Sampler()), (5, sg.Auto())])
def test_a_spike_in_the_variance_of_a_closed_form_counts_or_is_refused(sds, method):
    """The root of a line is anywhere while its slope, so many `sds` from zero, is nearly zero."""
    srng, x = at.random.RandomStream(0), np.linspace(-1, 1, 30)
    data = sds / np.linalg.norm(x) * (x - 0.1)
    slope, root = srng.t(30, 0, 5), srng.normal(0, 1000)
    post = sg.infer(realized={srng.normal(slope * (x - root), 1): data}, method=method, seed=0)
    slopes = 3e-6 * np.sinh(np.linspace(-15, 15, 6001))
    residuals, precision = data - np.outer(slopes, x), 30 * slopes**2 + 1e-6
    means = -slopes * residuals.sum(1) / precision
    joint = (means**2 * precision - (residuals**2).sum(1) - np.log(precision)) / 2
    weights = softmax(joint + stats.t.logpdf(slopes, 30, 0, 5) + np.log(np.gradient(slopes)))
    variance = weights @ (1 / precision + (means - weights @ means) ** 2)
    may_refuse = [sg.NotConverged] * (sds == 5 and isinstance(method, sg.Sampler))
    with suppress(*may_refuse):
        assert post[root].sd == pytest.approx(variance**0.5, rel=0.1)


def test_more_ridges_than_chains_can_take_leave_only_their_own_sds_unread(monkeypatch):
    monkeypatch.setattr(tuning, "MAX_RIDGES", 1)
    srng = at.random.RandomStream(0)
    x, other = srng.normal(0, 100, size=2), srng.normal(0, 1, size=2)
    post = sampled(x, potentials=[at.logaddexp(-((x - 1) ** 2) / 2, np.log(1e-6)).sum()])
    assert "modes" not in post.diagnostics
    assert post[x].sd == pytest.approx(2**0.5, rel=0.1)  # probes suffice for plain ones
    moved = at.logaddexp(-((x - 1) ** 2) / 2, np.log(1e-6) + 3 * other - 4.5)
    unrelated = srng.logistic(0, 1)
    post = sampled(x, potentials=[moved.sum() - unrelated**2 / 1e9])
    assert post[unrelated].sd == pytest.approx(np.pi / 3**0.5, rel=0.1)
    with pytest.raises(sg.NotConverged, match="sd"):
        post[x].sd  # noqa: B018


def test_a_rough_ridge_takes_few_steps(monkeypatch):
    """As rounding makes that of a factor analysis, where a noise scale is nearly zero."""
    srng, works = at.random.RandomStream(0), []

    def counted(chains, *arguments, **options):
        found = sample(chains, *arguments, **options)
        works.append(chains.work)
        return found

    sample = ridges.sample
    monkeypatch.setattr(ridges, "sample", counted)
    x = srng.normal(0, 100)
    rough = np.log(1e-6) + at.sin(1e4 * x) / 3
    with suppress(sg.NotConverged):
        sampled(x, potentials=[at.logaddexp(-((x - 1) ** 2) / 2, rough)])
    assert works and max(works) < 2 * tuning.RIDGE_WORK


def test_an_sd_that_is_readable_but_shaky_is_read_from_a_longer_run(monkeypatch):
    monkeypatch.setattr(tuning, "SHAKY", 0)
    x = at.random.RandomStream(0).normal(0, 1, size=3)
    marginal = sampled(x, potentials=[-abs(x).sum()])[x]
    grid = np.linspace(-8, 8, 4001)
    assert (marginal.sd != marginal.summary()["sd"]).all()
    assert marginal.sd == pytest.approx(moments_on(grid, -(grid**2) / 2 - abs(grid))[1], rel=0.04)


def test_the_latent_shape_of_weibull_effects_has_honest_errors():
    """Under a large shape the effects crowd together, as in the neck of any funnel."""
    srng, data = at.random.RandomStream(0), 0.9 + 0.55 * stats.norm.ppf(np.arange(0.5, 12) / 12)
    shape = srng.lognormal(0.7, 0.6)
    y = srng.t(30, srng.weibull(shape, size=12), 0.5)
    scores, logs = np.linspace(-6, 6, 121), np.linspace(-20, 4, 400)[:, None, None]
    shapes = np.exp(0.7 + 0.6 * scores)
    terms = logs - np.exp(logs) + stats.t.logpdf(data[:, None], 30, np.exp(logs / shapes), 0.5)
    mean, sd = moments_on(shapes, logsumexp(terms, 0).sum(0) - scores**2 / 2)
    found = [sg.infer(realized={y: data}, method=sg.Sampler(), seed=i)[shape] for i in range(6)]
    assert np.mean([((x.mean - mean) / x.mcse) ** 2 for x in found]) < 5
    assert [x.sd for x in found] == pytest.approx([sd] * 6, rel=0.15)


def test_probes_weigh_a_tail_that_no_draw_reaches(monkeypatch):
    monkeypatch.setattr(tuning, "RIDGE", 0)
    monkeypatch.setattr(tuning, "PROBE_SHARE", 10)
    srng = at.random.RandomStream(0)
    x = srng.t(5, 0, 1, size=2)
    # Probes are as many as four times the draws. At this tolerance they err by about 4%.
    post = sg.infer(x, potentials=[-((x / 100) ** 4).sum()], method=sg.Sampler(0.01), seed=0)
    values, weights = post[x].particles()
    for far in 15, 25:
        share = (weights * (abs(values) > far)).sum(-1)
        assert share == pytest.approx(2 * stats.t.sf(far, 5), rel=0.2)


def test_an_sd_that_is_a_little_too_uncertain_is_read_from_a_longer_run(monkeypatch):
    monkeypatch.setattr(tails, "_MAX_SD_ERROR", 0.012)
    x = at.random.RandomStream(0).normal(0, 1, size=3)
    marginal = sampled(x, potentials=[-abs(x).sum()])[x]
    assert np.isnan(marginal.summary()["sd"]).any()
    grid = np.linspace(-8, 8, 4001)
    _, sd = moments_on(grid, -(grid**2) / 2 - abs(grid))
    assert pickle.loads(pickle.dumps(marginal)).sd == pytest.approx(marginal.sd)
    assert marginal.sd == pytest.approx(sd, rel=0.03)


def test_a_longer_run_keeps_a_mode_that_only_an_earlier_engine_found(monkeypatch):
    monkeypatch.setattr(tails, "_MAX_SD_ERROR", 0.012)
    x = at.random.RandomStream(0).normal(0, 1)
    far = at.switch(abs(x - 40) < 3, x**2 / 2 - (x - 40) ** 2 / 2 + 400, -abs(x))

    def failing(*arguments):
        result = fit_particles(*arguments)
        result.failure = "for this test"
        return result

    monkeypatch.setattr(auto, "fit_particles", failing)
    monkeypatch.setattr(auto, "_attempts", lambda *_: [("particles", np.inf), ("chains", np.inf)])
    marginal = sg.infer(x, potentials=[far], seed=0)[x]
    assert np.isnan(marginal.summary()["sd"]).all()
    assert marginal.sd == pytest.approx(stats.truncnorm(-3, 3).std(), rel=0.04)


def test_chains_that_failed_are_not_run_again_to_read_an_sd(monkeypatch):
    monkeypatch.setattr(tails, "_MAX_SD_ERROR", 0.001)
    monkeypatch.setattr(tuning, "MAX_R_HAT", 0)
    monkeypatch.setattr(tuning, "BUDGET", 500)
    x = at.random.RandomStream(0).normal(0, 1, size=3)
    with pytest.raises(sg.NotConverged) as caught:
        sampled(x, potentials=[-abs(x).sum()])
    monkeypatch.setattr(sg.Sampler, "fit", lambda *_: pytest.fail("The chains ran again."))
    with pytest.raises(sg.NotConverged, match="sd"):
        caught.value.posterior[x].sd  # noqa: B018


def test_item_response_with_signed_slopes_has_negligible_modes_beside_its_own():
    """The evidence is by Gauss-Hermite over abilities, and importance sampling over items."""
    rng, srng = np.random.default_rng(33), at.random.RandomStream(0)
    uniforms, slopes = rng.random((200, 8)), rng.lognormal(0.2, 0.3, 8)
    answers = uniforms < expit(slopes * (rng.normal(size=(200, 1)) - rng.normal(size=8)))
    a, b, ability = (srng.normal(0, 1, size=size) for size in (8, 8, (200, 1)))
    y = srng.bernoulli(at.sigmoid(a * (ability - b)))
    post = sg.infer(realized={y: answers.astype(int)}, method=sg.Sampler(), seed=0)
    assert abs(post.log_evidence + 946.56) < 4 * post.log_evidence_se < 0.3
    assert post[a].sd[1] == pytest.approx(2.255, rel=0.05)
