"""The parts of the particle engine, each alone, on densities that are known in closed form."""

import aeppl_sigma as sg
from aeppl_sigma.inference.density.backends import Host
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.density.mesh import Mesh, graded
from aeppl_sigma.inference.density.planner import Planning, plan
from aeppl_sigma.inference.density.windows import Windows
from aeppl_sigma.inference.estimates.averages import JointParticles, averaged
from aeppl_sigma.inference.estimates.readouts import Reading
from aeppl_sigma.inference.estimates.weighted import weigh
from aeppl_sigma.inference.estimates.weights import effective_size, resample, tempered
from aeppl_sigma.inference.method import Options
from aeppl_sigma.inference.particles import fit_particles
from aeppl_sigma.inference.particles.budget import Budget
from aeppl_sigma.inference.particles.modes import Mode, bfgs
from aeppl_sigma.inference.particles.proposal import Mixture, component_law, quasi_random
from aeppl_sigma.inference.particles.search import ModeSearch
from aeppl_sigma.inference.problem.front_ends import read_problem

import aesara.tensor as at
import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp, softmax

from benchmarks.calibration.models import ordered_mixture
from benchmarks.calibration.ours import AesaraModel

MEAN = np.array([1.0, -2.0, 0.5, 3.0])
COVARIANCE = 0.5 * np.eye(4) + 0.4


def density_of(realized, *reported, potentials=()):
    problem = read_problem(reported, realized, None, potentials)
    design = plan(problem, Planning(closed_forms=False))
    layout = design.layout(Windows.around_prior(design, problem.values).states)
    return Density(layout, problem.values, Host())


@pytest.fixture(scope="module")
def normal():
    x = at.random.RandomStream(0).multivariate_normal(MEAN, COVARIANCE)
    return density_of({}, potentials=[0 * x])


def test_the_density_and_its_gradient_for_rows_of_points(normal):
    points = np.random.default_rng(0).normal(size=(5, 4))
    values, gradients = normal.value_and_gradient(points, np.ones((5, 4)))
    np.testing.assert_allclose(values, stats.multivariate_normal(MEAN, COVARIANCE).logpdf(points))
    np.testing.assert_allclose(gradients, np.linalg.solve(COVARIANCE, (MEAN - points).T).T)


def test_the_density_sums_out_finite_latents_and_has_its_jacobian():
    srng = at.random.RandomStream(0)
    rate = srng.exponential(1.0)
    density = density_of({srng.poisson(srng.bernoulli(0.3) * rate): 0})
    x = np.linspace(-2, 2, 5)
    expected = x - np.exp(x) + np.log(0.7 + 0.3 * np.exp(-np.exp(x)))
    np.testing.assert_allclose(density.log_density(x[:, None]), expected)


def test_bfgs_reaches_the_mode_from_every_start(normal):
    starts = np.random.default_rng(0).normal(0, 5, (8, 4))
    points, _, _ = bfgs(normal, starts, np.ones(4))
    np.testing.assert_allclose(points, np.tile(MEAN, (8, 1)), atol=0.1)


def test_each_mode_is_found_with_its_mass():
    srng = at.random.RandomStream(0)
    x = srng.normal(1, 3)
    density = density_of({srng.normal(x**2, 0.1): 4.0})
    modes, missed = ModeSearch(density, Budget(0.03), np.random.default_rng(0)).find_modes([])
    np.testing.assert_allclose([mode.point[0] for mode in modes], [2, -2], atol=0.01)
    assert modes[0].log_mass - modes[1].log_mass == pytest.approx(8 / 18, abs=0.02) and not missed


def test_a_mixture_states_the_density_of_its_draws_and_refits_to_weights():
    rng, target = np.random.default_rng(0), stats.multivariate_normal(MEAN, COVARIANCE)
    mixture = Mixture.around([Mode(np.zeros(4), 2 * np.eye(4), 0.0)], np.zeros(4), np.full(4, 5.0))
    sizes = []
    for _ in range(3):
        points, log_proposal = mixture.draw(4096, 2, rng)
        log_weights = target.logpdf(points) - log_proposal
        sizes.append(effective_size(np, log_weights))
        mixture = mixture.refitted(points, log_weights, grow=0)
    assert np.exp(log_weights).mean() == pytest.approx(1, abs=0.01)
    np.testing.assert_allclose(softmax(log_weights) @ points, MEAN, atol=0.02)
    assert sizes[-1] > 4096 > 10 * sizes[0]


def random_mixture(rng, components, dimension):
    modes = [
        Mode(rng.normal(size=dimension), np.diag(rng.uniform(0.5, 2, dimension)), rng.normal())
        for _ in range(components)
    ]
    return Mixture.around(modes, np.zeros(dimension), np.full(dimension, 3.0))


@pytest.mark.parametrize("components, dimension", [(1, 1), (3, 2), (6, 3)])
@pytest.mark.parametrize("spread", [1, 1e4])
def test_vacant_components_change_no_refit_and_no_density(components, dimension, spread):
    rng = np.random.default_rng(components)
    first = random_mixture(rng, components, dimension)
    points, log_weights = first.draw(9000, 1, rng)[0], spread * rng.normal(size=9000)
    log_weights[::3] = -np.inf
    plain = first.refitted(points, log_weights, 2).anchored(first)
    with np.errstate(divide="ignore"):
        padded = first.padded(9, 4).refitted(points, log_weights, 2).anchored(first.padded(8, 5))
        levels = padded._log_density(points, 100)
    assert padded.trimmed().fixed == plain.fixed
    np.testing.assert_allclose(padded.trimmed().shares, plain.shares)
    np.testing.assert_allclose(levels, plain._log_density(points, 100), atol=1e-6)
    # So few points in each set are shared out far from in proportion to the shares.
    points, log_proposal = plain.draw(20, 2000, rng)
    weights = np.exp(stats.norm.logpdf(points).sum(1) - log_proposal)
    assert abs(weights.mean() - 1) < 4 * weights.std() / 200 < 0.1


def test_a_refit_to_far_points_keeps_the_digits_of_their_spread():
    rng = np.random.default_rng(0)
    mixture, noise = random_mixture(rng, 1, 2), rng.normal(size=(20_000, 2))
    factor = mixture.refitted(1e9 + noise, np.zeros(len(noise)), 0).factors[0]
    np.testing.assert_allclose(factor @ factor.T, np.cov(noise.T), atol=0.01)


def test_a_mesh_gives_unbiased_sums_with_few_nodes_on_narrow_modes():
    knots, rng = np.linspace(-8, 8, 1601)[None], np.random.default_rng(0)
    mesh = Mesh(knots, graded(knots, np.where(abs(abs(knots) - 3) < 0.02, 0.01, np.inf)))
    nodes, log_weights = np.concatenate([mesh.draw_grid(64, rng) for _ in range(200)], 1)
    sums = (stats.norm.pdf(abs(nodes), 3, 0.01) * np.exp(log_weights)).sum(1)
    assert abs(sums.mean() - 2) < 4 * sums.std() / np.sqrt(200) and sums.std() < 0.04


def test_tempering_and_resampling():
    rng = np.random.default_rng(0)
    log_weights = rng.normal(0, 30, 1000)
    weights = tempered(np, log_weights, 100)
    assert effective_size(np, log_weights) < 5 and 100 <= 1 / (weights @ weights) < 500
    counts = np.bincount(resample(weights, 5000, rng), minlength=1000)
    assert np.abs(counts - 5000 * weights).max() < 1


@pytest.mark.parametrize("states", [None, range(3)])
@pytest.mark.parametrize("junk", [7.0, 1e200, np.inf, np.nan])
def test_rows_without_weight_may_hold_anything(states, junk):
    rng = np.random.default_rng(0)
    values, log_weights = rng.dirichlet(np.ones(3), (64, 2)), rng.normal(size=64)
    log_weights[::5] = -np.inf
    expected = np.tensordot(softmax(log_weights), values, 1)
    values[::5] = junk
    with np.errstate(all="ignore"):
        found = averaged(Reading(values, None, states), log_weights, 8)
    np.testing.assert_allclose(found.probs if states else found.mean, expected)
    assert np.isfinite([found.sd, found.error, found.kurtosis]).all()


def test_pooled_replicates_give_what_they_give_together():
    srng, rng = at.random.RandomStream(0), np.random.default_rng(0)
    means = srng.normal(0, 1, size=2)
    density = density_of({srng.normal(means[srng.bernoulli(0.3, size=3)], 1): [0.5, -1.0, 2.0]})
    points = 1.5 * rng.standard_normal((2400, 2))
    levels = stats.norm.logpdf(points, 0, 1.5).sum(1)
    whole, first, second = (
        weigh(density, JointParticles.of(points[own], levels[own], copies, rng))
        for own, copies in [(np.s_[:], 120), (np.s_[:1600], 80), (np.s_[1600:], 40)]
    )
    pooled = first.pooled(second)
    assert pooled.evidence == pytest.approx(whole.evidence) and len(whole.estimates) == 2
    for site, expected in whole.estimates.items():
        found = pooled.estimates[site]
        np.testing.assert_allclose([found.mean, found.sd], [expected.mean, expected.sd])
        np.testing.assert_allclose(found.error, expected.error, rtol=0.1)
        assert found.probs is None or found.probs == pytest.approx(expected.probs)


def test_a_window_grows_towards_its_mass_alone():
    srng = at.random.RandomStream(0)
    problem = read_problem([], {srng.normal(srng.poisson(5000.0), 1): 0.0}, None, [])
    design = plan(problem, sg.Auto().planning)
    windows, (site,) = Windows.around_prior(design, problem.values), design.discrete
    first = windows.states[site]
    assert 0 < first.start < 5000 < first.stop
    assert not windows.hold({site: stats.poisson.pmf(first, 5000) ** 4})
    assert windows.hold({site: stats.poisson.pmf(first, first.stop)})
    assert windows.states[site] == range(first.start, first.stop + len(first))


def test_a_limit_on_the_work_ends_a_hard_fit_early_and_spares_an_easy_one():
    def fit(realized):
        problem = read_problem([], realized, None, [])
        return fit_particles(problem, sg.Auto().planning, Options(0), 0.03, work=2e7)

    srng = at.random.RandomStream(0)
    x = srng.logistic(0, 0.3, size=12)
    hard = fit({srng.normal(x[1:] - x[:-1] ** 2 / 2 + x.mean() / 9, 0.01): np.zeros(11)})
    assert hard.failure
    assert not fit({srng.normal(at.dot(np.eye(12) + 0.1, x), 0.5): np.ones(12)}).failure


@pytest.mark.parametrize("count", [64, 500])
def test_lattice_rules_are_unbiased_and_far_better_than_independent_points(count):
    points = quasi_random(count, 3, 200, np.random.default_rng(0))
    log_weights = (stats.norm.logpdf(points) - component_law(3).log_density(points)).sum(2)
    means = np.exp(log_weights).mean(1)
    assert abs(means.mean() - 1) < 4 * means.std() / np.sqrt(200)
    assert means.std() < np.exp(log_weights).std() / np.sqrt(count) / 3


def test_predicted_local_proposals_integrate_as_fitted_ones_do_and_spare_their_work():
    srng, rng = at.random.RandomStream(0), np.random.default_rng(0)
    counts, mean, log_scale = np.array([0, 3, 40, 900]), srng.normal(0, 3), srng.normal(0, 1)
    effects = srng.normal(0, 1, size=4)
    realized = {srng.poisson(at.exp(mean + at.exp(log_scale) * effects)): counts}
    problem = read_problem([], realized, None, [])
    layout = plan(problem, sg.Lattice(16).planning).layout({})
    density = Density(layout, problem.values, Host(), layout.new_grids(rng))
    density.predict_around(np.ones(2), 0.05 * np.eye(2), rng.normal(size=(36, 2)))
    near, far = 1 + rng.uniform(-0.03, 0.03, (16, 2)), np.array([[2.0, 0.2], [0.2, 2.0]])
    density.work = 0
    found = density.log_density(near)
    assert density.work == len(near) * layout.cells

    points, z = np.concatenate([near, far]), np.linspace(-9, 9, 20001)[:, None, None]
    means, log_scales = (
        points[:, layout.columns[layout.core.coordinates(x).free]]
        for x in sorted(layout.global_sites, key=lambda site: site.name)
    )
    rates = np.exp(means + np.exp(log_scales) * z)
    terms = stats.poisson.logpmf(counts, rates) + stats.norm.logpdf(z) + np.log(18 / 20000)
    priors = stats.norm.logpdf(means, 0, 3) + stats.norm.logpdf(log_scales)
    truth = logsumexp(terms, 0).sum(1) + priors[:, 0]
    np.testing.assert_allclose([*found, *density.log_density(far)], truth, atol=0.01)


@pytest.mark.parametrize(("groups", "means"), [(5, 1), (20, 1), (60, 6)])
def test_a_group_far_from_its_prior_is_not_left_in_a_negligible_mode(groups, means):
    srng, rng = at.random.RandomStream(0), np.random.default_rng(3)
    data = rng.normal(0, 0.5, (groups, 1)) + rng.normal(0, 0.3, (groups, 6))
    data[0] = rng.normal(6, 0.1, 6)
    levels = srng.normal(srng.normal(0, 1e-3, size=means).sum(), 0.5, size=groups)
    slopes, is_wild = srng.normal(0, 1e-3, size=groups), srng.bernoulli(0.001, size=data.shape)
    lines = levels[:, None] + slopes[:, None] * np.linspace(-1, 1, 6)
    y = srng.normal(at.switch(is_wild, 0, lines), at.switch(is_wild, 1000.0, 0.3))
    found, grid = sg.infer(realized={y: data}, seed=0)[levels], np.linspace(-4, 9, 2601)
    own = data[0, :, None]
    likelihood = 0.999 * stats.norm.pdf(own, grid, 0.3) + 0.001 * stats.norm.pdf(own, 0, 1000)
    truth = softmax(np.log(likelihood).sum(0) + stats.norm.logpdf(grid, 0, 0.5)) @ grid
    assert abs(found.mean[0] - truth) < 4 * found.mcse[0] + 1e-3


@pytest.mark.parametrize(
    ("method", "error"), [(sg.Auto(), 0.025), (sg.Sampler(), 0.1)], ids=["particles", "chains"]
)
def test_the_ridge_of_an_empty_component_counts_in_the_sd_of_the_highest_mean(method, error):
    """It holds 0.04% of the mass, and without it the sd is 8% lower."""
    srng, data = at.random.RandomStream(0), stats.norm.ppf(np.arange(0.5, 60) / 60)
    data, means = np.r_[data, 3, 3.5, 2.6, 3.2, 3.9], srng.normal(0, 20, size=2)
    y = srng.normal(means[srng.categorical(srng.dirichlet(np.ones(2)), size=len(data))], 1)
    # One component holds the bulk, and the other lies anywhere.
    bulk, other = np.linspace(-1, 1.2, 23)[:, None, None], np.linspace(-90, 90, 601)[:, None]
    shares = stats.logistic.cdf(np.linspace(-12, 0, 40))
    joint = np.log(shares * (1 - shares)) - (bulk**2 + other**2) / 800
    for x in data:
        joint += np.log((1 - shares) * stats.norm.pdf(x, bulk) + shares * stats.norm.pdf(x, other))
    weights, highest = softmax(joint), np.maximum(bulk, other)
    sd = np.sqrt((weights * highest**2).sum() - (weights * highest).sum() ** 2)
    posts = (sg.infer(realized={y: data}, method=method, seed=seed) for seed in range(2))
    assert [post[means.max()].sd for post in posts] == pytest.approx([sd] * 2, rel=error)


def test_the_ridge_of_an_empty_component_is_found_where_the_plateau_lies_far_below_it():
    """Without it the sd is 4% lower. The truth is by quadrature, as in the last test."""
    srng, scores = at.random.RandomStream(0), lambda n: stats.norm.ppf(np.arange(0.5, n) / n)
    data, means = np.r_[scores(200), scores(100) + 1.42], srng.normal(0, 30, size=2)
    y = srng.normal(means[srng.categorical(srng.dirichlet(np.ones(2)), size=len(data))], 1)
    sds = [sg.infer(realized={y: data}, seed=seed)[means.min()].sd for seed in range(4)]
    assert sds == pytest.approx([0.201] * 4, rel=0.025)


@pytest.mark.parametrize("device", ["cpu", "jax"])
def test_a_ridge_on_which_components_merge_counts_in_the_sd(device):
    """It holds 0.12% of the mass, and without it the sd is 6% lower. The truth is by quadrature."""
    if device == "jax":
        pytest.importorskip("jax")
    model = AesaraModel(ordered_mixture)
    posts = (sg.infer(realized=model.realized, seed=seed, device=device) for seed in range(12))
    sds = np.array([post[model.latents["gap"]].sd for post in posts])
    assert sds == pytest.approx(0.2594, rel=0.07)
    assert sds.mean() == pytest.approx(0.2594, rel=0.025)
