"""Latent Gaussian models by Gaussian messages and weights, against quadrature."""

import pickle
from dataclasses import dataclass

import aeppl_sigma as sg
from aeppl_sigma.backend.evaluator import value_of
from aeppl_sigma.inference.density.backends import Host
from aeppl_sigma.inference.gaussian import fit_gaussian
from aeppl_sigma.inference.gaussian.approximation import approximate
from aeppl_sigma.inference.gaussian.chains import Chains
from aeppl_sigma.inference.gaussian.messages import SigmaPoints
from aeppl_sigma.inference.gaussian.skew import normal_quantiles, skewed
from aeppl_sigma.inference.method import Options
from aeppl_sigma.inference.problem.front_ends import read_problem

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, logsumexp, softmax

NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(60)
LOG_WEIGHTS = np.log(WEIGHTS / WEIGHTS.sum())
SCALES = np.linspace(0.01, 2.5, 84)


@dataclass(frozen=True)
class Messages(sg.Auto):
    def solve(self, problem, options):
        return fit_gaussian(problem, options, self.tolerance, 2e9)


def fit(realized, **arguments):
    return sg.infer(realized=realized, method=Messages(), seed=0, **arguments)


def problem_of(realized):
    return read_problem((), realized, None, ())


@pytest.fixture(params=["weighted draws", "draws of chains"])
def correction(request, monkeypatch):
    if "chains" in request.param:
        monkeypatch.setattr("aeppl_sigma.inference.gaussian.importance.MAX_ENTRIES", 0)
    return request.param


def check(post, log_joint, grids, evidence_error=0.03):
    """`log_joint` is the log of each cell's mass, and `grids` has the latents' values there."""
    total = logsumexp(log_joint)
    assert abs(post.log_evidence - total) < 4 * post.log_evidence_se < 4 * evidence_error
    weights = np.exp(log_joint - total)
    for variable, values in grids.items():
        mean = (weights * values).sum()
        sd = np.sqrt((weights * (values - mean) ** 2).sum())
        assert abs(post[variable].mean - mean) < 4 * post[variable].mcse < 0.121 * sd
        assert_allclose(post[variable].sd, sd, rtol=0.08)


def scale_masses():
    return stats.halfnorm.logpdf(SCALES) + np.log(SCALES[1] - SCALES[0])


@pytest.mark.parametrize("spelling", ["centred", "scaled", "log scale"])
def test_counts_with_many_sparse_groups(spelling):
    rng, srng = np.random.default_rng(0), at.random.RandomStream(0)
    y = rng.poisson(np.exp(0.5 + 0.7 * rng.normal(size=150)), size=(3, 150))
    mean, prior = srng.normal(0, 2), scale_masses()
    if spelling == "log scale":
        scale, prior = at.exp(srng.normal(0, 1)), stats.lognorm(1).logpdf(SCALES) + np.log(0.03)
    else:
        scale = srng.halfnormal(0, 1)
    standard = mean + scale * srng.normal(0, 1, size=150)
    effects = srng.normal(mean, scale, size=150) if spelling == "centred" else standard
    post = fit({srng.poisson(at.exp(effects[np.arange(450) % 150])): y.ravel()})

    means = np.linspace(0, 1, 34)[:, None]
    logs = means[..., None] + SCALES[:, None] * NODES
    sums, counts = np.unique(y.sum(0), return_counts=True)
    terms = logsumexp(sums[:, None, None, None] * logs - 3 * np.exp(logs) + LOG_WEIGHTS, -1)
    log_joint = np.tensordot(counts, terms, 1) + (stats.poisson.logpmf(y, 1) + 1).sum()
    log_joint += prior + stats.norm(0, 2).logpdf(means) + np.log(1 / 33)
    check(post, log_joint, {mean: means, scale: SCALES})
    assert post.diagnostics["effective_draws"] > 2000


def test_a_dispersion_that_the_messages_read():
    rng, srng = np.random.default_rng(1), at.random.RandomStream(0)
    y = rng.negative_binomial(4, 4 / (4 + np.exp(1 + 0.5 * rng.normal(size=12))), size=(8, 12))
    k, rate = srng.gamma(4, 1), at.exp(srng.normal(1, 0.5, size=12))
    post = fit({srng.nbinom(k, k / (k + rate), size=(8, 12)): y})
    ks = np.linspace(0.1, 25, 250)
    p = ks[:, None] / (ks[:, None] + np.exp(1 + 0.5 * NODES))
    terms = stats.nbinom.logpmf(y[..., None, None], ks[:, None], p).sum(0) + LOG_WEIGHTS
    check(post, logsumexp(terms, -1).sum(0) + stats.gamma(4).logpdf(ks) + np.log(0.1), {k: ks})


def test_sorted_cutpoints_beside_random_intercepts():
    rng, srng = np.random.default_rng(2), at.random.RandomStream(0)
    y = (rng.logistic(size=(10, 12)) + rng.normal(size=12) > [[[-1]], [[1]]]).sum(0)
    cuts = at.sort(srng.normal(0, 2, size=2))
    below = at.sigmoid(cuts - srng.normal(0, 1, size=12)[np.arange(120) % 12, None])
    p = at.stack([below[:, 0], below[:, 1] - below[:, 0], 1 - below[:, 1]], 1)
    post = fit({srng.categorical(p): y.ravel()})
    low, high = np.meshgrid(np.arange(-3.5, 1.2, 0.1), np.arange(-1.45, 3.5, 0.1))
    low, high = low[low < high], high[low < high]
    cdf = expit(np.stack([low, high])[..., None] - NODES)
    with np.errstate(divide="ignore"):
        logs = np.log(np.diff(cdf, axis=0, prepend=0, append=1))
    log_joint = logsumexp(logs[y].sum(0) + LOG_WEIGHTS, -1).sum(0) + np.log(2 * 0.1**2)
    log_joint += stats.norm(0, 2).logpdf([low, high]).sum(0)
    check(post, log_joint, {cuts[0]: low, cuts[1]: high})


def test_correlated_slopes():
    rng, srng, x = np.random.default_rng(3), at.random.RandomStream(0), np.linspace(-1, 1, 6)
    cov = np.array([[1, 0.5], [0.5, 1]])
    lines = rng.multivariate_normal([0, 0], cov, 20)
    y = rng.binomial(4, expit(lines[:, :1] + lines[:, 1:] * x))
    scale = srng.halfnormal(0, 1, name="scale")
    u = srng.multivariate_normal(np.zeros(2), scale**2 * cov, size=20)
    post = fit({srng.binomial(4, at.sigmoid(u[:, :1] + u[:, 1:] * x)): y})
    z = np.stack(np.meshgrid(*[np.arange(-4.5, 4.6, 0.25)] * 2), -1).reshape(-1, 2)
    logits = SCALES[:, None, None] * (z @ np.linalg.cholesky(cov).T @ [np.ones(6), x])
    terms = logits @ y.T - 4 * np.logaddexp(0, logits).sum(-1, keepdims=True)
    terms += stats.norm.logpdf(z).sum(1, keepdims=True) + np.log(0.25**2)
    constant = (stats.binom.logpmf(y, 4, 0.5) + 4 * np.log(2)).sum()
    check(post, logsumexp(terms, 1).sum(1) + constant + scale_masses(), {scale: SCALES})
    fresh = pickle.loads(pickle.dumps(post)).sample(6000, seed=0)["scale"]
    assert abs(fresh.mean() - post[scale].mean) < 0.1 * post[scale].sd


def count_series():
    rng, srng = np.random.default_rng(4), at.random.RandomStream(0)
    y, scale = (
        rng.poisson(np.exp(1 + np.cumsum(0.3 * rng.normal(size=40)))),
        srng.uniform(0.1, 0.7, name="scale"),
    )
    level = 1 + at.cumsum(scale * srng.normal(0, 1, size=40))
    return {srng.poisson(at.exp(level)): y}


def test_a_count_series(correction):
    realized = count_series()
    scales, levels = np.arange(0.105, 0.7, 0.01), np.arange(-5, 5, 0.05)
    moves = 0.05 * stats.norm.pdf(levels - levels[:, None], 0, scales[:, None, None])
    forward = np.tile(np.isclose(levels, 1), (len(scales), 1, 1))
    for count in next(iter(realized.values())):
        forward = forward @ moves * stats.poisson.pmf(count, np.exp(levels))
    post = pickle.loads(pickle.dumps(fit(realized)))
    check(post, np.log(forward.sum((1, 2)) / len(scales)), {"scale": scales})
    assert correction in str(post.plan)


def test_gradients_in_the_noise_pass_through_running_sums_and_dense_rows():
    rng, srng = np.random.default_rng(0), at.random.RandomStream(0)
    level = at.cumsum(srng.uniform(0.1, 0.2) * srng.normal(0, 1, size=120))
    realized = {srng.poisson(100 * at.exp(level)): rng.poisson(100, 120)}
    realized |= {srng.normal(level.sum(), 0.01): 0.5, srng.normal(level[9:].sum(), 1): -1.0}
    found = approximate(problem_of(realized), Host(), rng, 1e9)
    marginal, point, noise = found.marginal, found.mode, rng.normal(size=(1, 1, 120))
    whitening = marginal.whitening(point)
    assert len(marginal.surrogate.dense.rows) == 2
    rows = marginal.joined(point, whitening.colour(noise + 1e-4 * np.eye(121, 120, -1)))
    jacobian, levels = (rows[1:] - rows[0])[:, 1:] / 1e-4, marginal.joint.log_density(rows)
    assert_allclose(whitening.log_determinant, -np.linalg.slogdet(jacobian)[1])
    gradients = marginal.gradients(point, whitening, noise)
    assert_allclose(gradients.ravel(), (levels[1:] - levels[0]) / 1e-4, atol=1e-3)
    assert abs(gradients + noise).max() < 0.5


def test_skewed_effects_of_single_counts(correction):
    srng, y = at.random.RandomStream(0), np.arange(100) % 4
    scale = srng.halfnormal(0, 1)
    effects = srng.normal(0, scale, size=100)
    post = fit({srng.poisson(at.exp(effects)): y * (y > 1) * 2})
    scales, z = np.arange(0.5, 3, 0.02), np.linspace(-8, 8, 401)
    terms = stats.poisson.logpmf([[[0]], [[4]], [[6]]], np.exp(scales[:, None] * z))
    terms = logsumexp(terms + stats.norm.logpdf(z) + np.log(0.04), -1)
    log_joint = [50, 25, 25] @ terms + stats.halfnorm.logpdf(scales) + np.log(0.02)
    check(post, log_joint, {scale: scales}, 0.1)


def test_the_proposal_of_a_scale_allows_for_the_skew_of_thousands_of_effects():
    rng, srng = np.random.default_rng(0), at.random.RandomStream(0)
    y = rng.poisson(np.exp(rng.normal(size=3000)))
    effects = srng.normal(0, srng.lognormal(0, 1), size=3000)
    found = approximate(problem_of({srng.poisson(at.exp(effects)): y}), Host(), rng, 1e11)
    logs, z = np.linspace(-0.2, 0.2, 81), np.linspace(-7, 7, 701)
    values, counts = np.unique(y, return_counts=True)
    terms = stats.poisson.logpmf(values[:, None, None], np.exp(np.exp(logs)[:, None] * z))
    weights = softmax(counts @ logsumexp(terms - z**2 / 2, -1) - logs**2 / 2)
    mean = weights @ logs
    assert abs(found.mixture.centres[0, 0] - mean) < 0.5 * np.sqrt(weights @ (logs - mean) ** 2)


def test_the_message_of_a_normal_factor_is_the_factor():
    rng = np.random.default_rng(0)
    around, rows = SigmaPoints.of(rng.normal(size=(9, 5, 3))), rng.normal(size=(5, 3, 4))
    square = rows.swapaxes(1, 2) @ rows
    gradients = -np.einsum("eij,nej->nei", square[:, :3, :3], around.points) - square[:, :3, 3]
    found = around.matched(gradients)
    assert_allclose(found.swapaxes(1, 2) @ found, square, atol=1e-8)


@pytest.mark.parametrize("kind", ["square", "step", "gap"])
def test_a_field_that_may_have_two_modes_is_declined(kind):
    srng = at.random.RandomStream(0)
    x = srng.normal(0.3, 1)
    realized = {
        "square": {srng.normal(x**2, 0.1): 9.0},
        "step": {srng.binomial(90, at.switch(x > 6, 0.9, 0.5)): 85},
        "gap": {srng.uniform(0, abs(x)): 0.5},
    }
    assert fit_gaussian(problem_of(realized[kind]), Options(0), 0.03, 1e9) is None


def test_effects_that_are_far_from_normal_are_left_to_other_engines():
    srng = at.random.RandomStream(0)
    realized = {srng.bernoulli(at.sigmoid(srng.normal(0, 100, size=60))): np.ones(60, int)}
    assert fit_gaussian(problem_of(realized), Options(0), 0.03, 1e9) is None
    found = approximate(problem_of(realized), Host(), rng := np.random.default_rng(0), 1e9)
    assert "still" in Chains(found, rng).sample(0.03, work=1e6).failure


@pytest.mark.parametrize("seed", range(4))
def test_an_effect_that_only_a_zero_count_holds_keeps_the_tail_of_its_prior(seed):
    rng, srng, widths = np.random.default_rng(21), at.random.RandomStream(0), np.r_[8, np.ones(19)]
    counts = rng.poisson(np.exp(3 + rng.normal(size=20))) * (widths == 1)
    effects = srng.normal(3, srng.halfnormal(0, 1) * widths)
    post = sg.infer(realized={srng.poisson(at.exp(effects)): counts}, seed=seed)
    line, scales = np.arange(-90, 8, 0.02), SCALES[10:, None, None]
    cells = stats.norm.logpdf(line, 3, scales * widths[:, None])
    cells += counts[:, None] * line - np.exp(line)
    masses = softmax(scale_masses()[10:] + logsumexp(cells, -1).sum(1)) @ softmax(cells[:, 0], -1)
    mean = masses @ line
    assert abs(post[effects].mean[0] - mean) < 4 * post[effects].mcse[0]
    assert_allclose(post[effects].sd[0], np.sqrt(masses @ (line - mean) ** 2), rtol=0.05)


def test_a_flat_tail_shows_along_a_predictor_that_sums_two_effects():
    srng, widths = at.random.RandomStream(0), np.r_[10, np.ones(15)]
    rates = at.exp(srng.normal(0, 1, size=16) + srng.normal(0, widths))
    heights = []
    for first in 0, 20:
        problem = problem_of({srng.poisson(20 * rates): np.r_[first, [20] * 15]})
        found = approximate(problem, Host(), rng := np.random.default_rng(0), 1e9)
        heights.append(found.marginal.far_height(found.draw(64, 1, rng)[0], np.zeros(64)))
    assert heights[0] > 0.01 > 1e-4 > heights[1]


def test_scales_at_which_effects_round_to_their_mean_do_not_gain_weight():
    srng, y = at.random.RandomStream(0), np.random.default_rng(2).poisson(3, 200)
    mean, log_scale = srng.normal(0, 3), srng.normal(-3, 1)
    realized = {srng.poisson(at.exp(srng.normal(mean, at.exp(log_scale), size=200))): y}
    found = approximate(problem_of(realized), Host(), np.random.default_rng(0), 1e9)
    assert found.marginal.whitening(np.array([[-45.0]])).log_determinant == np.inf
    vague = at.exp(srng.normal(-10, 20))
    realized = {srng.poisson(at.exp(srng.normal(mean, vague, size=200))): y}
    assert fit_gaussian(problem_of(realized), Options(0), 0.03, 1e9) is None


def test_other_models_are_declined():
    srng = at.random.RandomStream(0)
    for realized in (
        {srng.poisson(srng.lognormal(0, 1)): 2},
        {srng.poisson(at.exp(srng.normal(0, 1) + srng.normal(0, 1, size=0))): np.zeros(0, int)},
        {srng.normal(srng.normal(0, 1), srng.halfnormal(0, 1)): 2.0},
        {srng.poisson(at.exp(srng.normal(0, 1)) * srng.bernoulli(0.5)): 0},
    ):
        assert fit_gaussian(problem_of(realized), Options(0), 0.03, 1e9) is None


def test_a_symbolic_evidence_of_many_coupled_effects():
    # The rotation ties all 120 effects together, but leaves them independent and so checkable.
    rng, srng, inputs = np.random.default_rng(5), at.random.RandomStream(0), at.dvector()
    y, rotation = rng.poisson(30 * np.exp(0.4 * rng.normal(size=120))), stats.ortho_group(120, 0)
    logs = inputs[0] + at.dot(rotation.rvs(), srng.normal(0, inputs[1], size=120))
    value = sg.log_evidence(realized={srng.poisson(at.exp(logs)): y}, seed=0)
    function = aesara.function([inputs], [value, aesara.grad(value, inputs)], "FAST_COMPILE")

    def truth(x):
        z = np.arange(-7, 7, 0.05)[:, None]
        terms = stats.poisson.logpmf(y, np.exp(x[0] + x[1] * z)) + stats.norm.logpdf(z)
        return (logsumexp(terms, 0) + np.log(0.05)).sum()

    x, steps = np.array([3.3, 0.5]), 1e-5 * np.eye(2)
    found, gradient = function(x)
    assert abs(found - truth(x)) < 0.03 and function(x)[0] == found
    # The root of the information is about 20 in each input, so this is a twentieth of an sd.
    assert_allclose(gradient, [(truth(x + h) - truth(x - h)) / 2e-5 for h in steps], atol=1)
    assert abs((function(x + steps[1])[0] - found) / 1e-5 - gradient[1]) < 0.5


def test_the_gradient_in_a_scale_of_coupled_effects_vanishes_with_it():
    rng, srng, sd = np.random.default_rng(0), at.random.RandomStream(0), at.dscalar()
    i, j = np.indices((12, 10)).reshape(2, -1)
    y = rng.poisson(np.exp(rng.normal(0, 0.5, 12)[i]))
    u, v = srng.normal(0, sd, size=12), srng.normal(0, 0.3, size=10)
    value = sg.log_evidence(realized={srng.poisson(at.exp(u[i] + v[j])): y})
    function = aesara.function([sd], [value, aesara.grad(value, sd)])
    curvature = 2 * (function(0.002)[0] - function(0.001)[0]) / (0.002**2 - 0.001**2)
    for x in 1e-3, 1e-5:
        assert function(x)[1] == pytest.approx(curvature * x, abs=0.005)


def test_the_gradient_in_many_tiny_scales_and_in_a_mean_of_zero():
    srng, mean, sds = at.random.RandomStream(0), at.dscalar(), at.dvector()
    i, j = np.indices((20, 10)).reshape(2, -1)
    y = np.random.default_rng(0).poisson(1.2, 200)
    u, v = srng.normal(mean, sds, size=20), srng.normal(0, 0.3, size=10)
    value = sg.log_evidence(realized={srng.poisson(at.exp(u[i] + v[j])): y}, seed=0)
    function = aesara.function([mean, sds], aesara.grad(value, [mean, sds]), "FAST_COMPILE")
    in_mean, in_sds = function(0, np.full(20, 1e-6))
    # Without those scales, each column is an integral over its own effect.
    totals, logs = np.bincount(j, y)[:, None], 0.3 * NODES
    weights = softmax(totals * logs - 20 * np.exp(logs) + LOG_WEIGHTS, 1)
    assert in_mean == pytest.approx((weights * (totals - 20 * np.exp(logs))).sum(), abs=0.1)
    assert_allclose(in_sds, 0, atol=0.005)


def test_a_symbolic_evidence_with_a_hyperparameter_or_a_poor_fit():
    srng, y = at.random.RandomStream(0), np.random.default_rng(6).poisson(20, 110)
    rotation, scale = stats.ortho_group(110, 0).rvs(), srng.uniform(0.01, 0.2)
    logs = 3 + at.dot(rotation, scale * srng.normal(0, 1, size=110))
    value = sg.log_evidence(realized={srng.poisson(at.exp(logs)): y}, seed=0)
    rates = np.exp(3 + np.arange(0.011, 0.2, 0.002)[:, None, None] * NODES)
    terms = logsumexp(stats.poisson.logpmf(y[:, None], rates) + LOG_WEIGHTS, -1).sum(1)
    assert abs(value_of(value) - logsumexp(terms) + np.log(95)) < 0.03
    vague = at.sigmoid(at.dot(rotation, srng.normal(0, 100, size=110)))
    with pytest.raises(sg.NotConverged, match="Gaussian messages"):
        value_of(sg.log_evidence(realized={srng.bernoulli(vague): np.ones(110, int)}, seed=0))


FIRST, SECOND = np.array([0, 1, 2, 3, 0]), np.array([1, 2, 3, 4, 4])
SQUARES = {
    "entrywise": lambda d, tau: -0.5 * tau * d**2,
    "summed": lambda d, tau: -(tau * at.sum(d * d)) / 2,
    "inner product": lambda d, tau: 1 - 0.5 * at.dot(d, d) * tau - 1,
    "scaled": lambda d, tau: -at.square(d / (2 / tau) ** 0.5).sum(),
}


def smoothed(y, tau):
    """The log evidence and the mean, for a prior sd of 2, unit noise, and those squares."""
    differences = np.eye(5)[FIRST] - np.eye(5)[SECOND]
    precision = 1.25 * np.eye(5) + tau * differences.T @ differences
    mean = np.linalg.solve(precision, y)
    log_determinant = np.linalg.slogdet(8 * np.pi * precision)[1]
    return (y @ mean - y @ y - log_determinant) / 2, mean


@pytest.mark.parametrize("spelling", SQUARES)
def test_quadratic_potentials_are_gaussian(spelling):
    srng, y = at.random.RandomStream(0), np.array([1.0, 2, 0, -1, 3])
    x, tau = srng.normal(0, 2, size=5), srng.gamma(3, 1)
    realized, differences = {srng.normal(x, 1): y}, x[FIRST] - x[SECOND]
    post = sg.infer(realized=realized, potentials=[SQUARES[spelling](differences, 3.0)])
    assert post.exact
    assert_allclose([post.log_evidence, *post[x].mean], np.hstack(smoothed(y, 3.0)))
    post = sg.infer(realized=realized, potentials=[SQUARES[spelling](differences, tau)], seed=0)
    taus = np.arange(0.025, 25, 0.05)
    log_joint = [smoothed(y, t)[0] for t in taus] + stats.gamma(3).logpdf(taus) + np.log(0.05)
    check(post, log_joint, {tau: taus})
    assert "Gaussian" in str(post.plan)


def test_normal_data_beside_squares_that_are_too_dense_for_a_closed_form():
    srng, y = at.random.RandomStream(0), np.random.default_rng(0).normal(1, 2, 310)
    x, noise = srng.normal(0, 1, size=310), srng.uniform(1, 3)
    post = fit({srng.normal(x, noise): y}, potentials=[-0.5 * (100 * x.sum()) ** 2])
    noises, along = np.arange(1.005, 3, 0.01), y.sum() / np.sqrt(310)
    sds, own = np.sqrt(1 + noises**2), np.sqrt(1 / (1 + 310e4) + noises**2)
    log_joint = stats.norm.logpdf(y[:, None], 0, sds).sum(0) - stats.norm.logpdf(along, 0, sds)
    log_joint += stats.norm.logpdf(along, 0, own) - np.log1p(310e4) / 2 + np.log(0.005)
    check(post, log_joint, {noise: noises})


def test_a_square_that_is_added_stays_a_potential():
    x = at.random.RandomStream(0).normal(0, 1)
    post = sg.infer(x, potentials=[0.25 * x**2], seed=0)
    assert not post.exact and abs(post[x].sd - 2**0.5) < 0.05


def test_censored_survival_times_count_as_log_concave():
    srng, times = at.random.RandomStream(0), np.minimum(np.linspace(0.2, 5, 40), 4)
    lifetime = srng.weibull(srng.gamma(8, 4), size=40)
    lifetime *= at.exp(srng.normal(1, 1, size=10)[np.arange(40) % 10])
    problem = problem_of({at.minimum(lifetime, 4.0): times})
    assert approximate(problem, Host(), np.random.default_rng(0), 1e9)


def test_the_gradient_in_a_large_input_that_matters_on_a_fine_scale():
    rng, srng, year = np.random.default_rng(0), at.random.RandomStream(0), at.dscalar()
    i, j = np.indices((12, 10)).reshape(2, -1)
    y = rng.poisson(np.exp(rng.normal(0, 0.5, 12)[i] + 2 * np.sin(j)))
    u, v = srng.normal(0, 0.5, size=12), srng.normal(2 * at.sin(np.arange(2000, 2010) - year), 0.3)
    value = sg.log_evidence(realized={srng.poisson(at.exp(u[i] + v[j])): y}, seed=0)
    function = aesara.function([year], [value, aesara.grad(value, year)])
    slope = (function(1999.921)[0] - function(1999.919)[0]) / 0.002
    assert function(1999.92)[1] == pytest.approx(slope, abs=0.03)


def test_the_proposal_covers_a_scale_that_may_be_near_zero():
    rng, srng = np.random.default_rng(60), at.random.RandomStream(0)
    y, scale = rng.poisson(np.exp(rng.normal(-0.5, 0.6, 60))), srng.halfnormal(0, 1)
    realized = {srng.poisson(at.exp(srng.normal(srng.normal(0, 3), scale, size=60))): y}
    means, scales = np.arange(-3, 1, 0.05)[:, None], np.arange(0.01, 3, 0.02)
    rates = np.exp(means[..., None] + scales[:, None] * NODES)
    log_joint = stats.norm.logpdf(means, 0, 3) + stats.halfnorm.logpdf(scales) + np.log(0.001)
    for value, count in enumerate(np.bincount(y)):
        log_joint += count * logsumexp(stats.poisson.logpmf(value, rates) + LOG_WEIGHTS, -1)
    for seed in range(3):
        post = sg.infer(realized=realized, seed=seed)
        assert "weighted draws" in str(post.plan)
        check(post, logsumexp(log_joint, 0), {scale: scales})


def test_the_fused_normal_quantiles_hold_far_into_both_tails():
    low = np.geomspace(2e-16, 0.5, 500)
    u = np.stack([low, 1 - low])[None]
    np.testing.assert_allclose(normal_quantiles()(u)[0], stats.norm.ppf(u), rtol=0, atol=1e-8)
    assert np.isfinite(normal_quantiles()(np.array([[[0.0, 1.0]]]))[0]).all()


def test_skewed_noise_has_the_density_that_it_states():
    w = np.tile(np.linspace(-8, 8, 4001)[:, None], (3, 1, 1))
    noise, log_density = skewed(np.random.default_rng(0).normal(0, 0.3, (3, 3, 1)), w)
    np.testing.assert_allclose(noise[:, 4001:], noise[:, 4000::-1], atol=1e-12)
    slopes = np.gradient(noise[:, :4001, 0], w[0, :, 0], axis=1)
    expected = stats.norm.logpdf(w[..., 0]) - np.log(slopes)
    np.testing.assert_allclose(log_density[:, :4001], expected, atol=1e-4)
