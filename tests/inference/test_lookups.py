"""Every lookup has an honest error, and a moment that does not exist cannot be read."""

import aeppl_sigma as sg
from aeppl_sigma.inference.estimates import expectations
from aeppl_sigma.inference.estimates.weighted import WeightedRows

import aesara.tensor as at
import numpy as np
import pytest
from scipy import stats

GRID = np.linspace(-12, 12, 480_001)


@pytest.fixture
def srng():
    return at.random.RandomStream(0)


def on_grid(log_density):
    weights = np.exp(log_density - log_density.max())
    return weights / weights.sum()


LAPLACE = on_grid(stats.norm.logpdf(GRID) - abs(GRID - 1))


def test_rare_events_of_closed_forms_get_their_probability(srng):
    x, rate = srng.normal(0, 1, size=3), srng.gamma(2, 1)
    post = sg.infer(realized={srng.normal(x, 1): [1, 1, -1], srng.poisson(rate): 3}, seed=0)
    law, gamma = stats.norm([0.5, 0.5, -0.5], 0.5**0.5), stats.gamma(5, scale=0.5)
    cases = [
        (x > 9, law.sf(9)),
        (at.exp(x) > 100, law.sf(np.log(100))),
        (abs(x - 0.3) < 1e-7, 2e-7 * law.pdf(0.3)),
        ((x[0] > 4) & (x[0] < 4.5), (law.sf(4) - law.sf(4.5))[0]),
        (x[2] > x[0] + 5, stats.norm.sf(6)),
        (rate < 0.01, gamma.cdf(0.01)),
        (at.exp(3 * x), np.exp(3 * law.mean() + 2.25)),
        (1 / rate, 0.5),
    ]
    for lookup, truth in cases:
        np.testing.assert_allclose(post[lookup].mean, truth, rtol=1e-5)
        assert np.all(post[lookup].mcse < 1e-3 * truth)


def test_rare_events_in_one_dimension_get_their_probability(srng):
    x = srng.normal(0, 1)
    post = sg.infer(realized={srng.laplace(x, 1): 1.0}, seed=0)
    cases = [
        (x > 6, GRID > 6),
        (abs(x - 0.3) < 0.01, abs(GRID - 0.3) < 0.01),
        (at.maximum(x - 4, 0), np.maximum(GRID - 4, 0)),
    ]
    for lookup, values in cases:
        np.testing.assert_allclose(post[lookup].mean, LAPLACE @ values, rtol=5e-3)


def test_a_rare_prediction(srng):
    x = srng.normal(0, 1)
    new = srng.normal(x, 1)
    post = sg.infer(new, realized={srng.laplace(x, 1): 1.0}, seed=0)
    np.testing.assert_allclose(post[new > 9].mean, LAPLACE @ stats.norm.sf(9, GRID), rtol=1e-4)


LOOKUPS = [
    lambda xp, x, c: x > c,
    lambda xp, x, c: abs(x - c) < 0.01,
    lambda xp, x, c: xp.maximum(x - c, 0),
    lambda xp, x, c: xp.floor(x + c),
    lambda xp, x, c: xp.sin(3 * c * x),
    lambda xp, x, c: xp.exp(-30 * (x - c) ** 2),
]


@pytest.mark.parametrize("engine", ["global", "local", "hierarchy", "chains"])
def test_random_lookups_lie_within_their_errors(srng, engine):
    rng, data = np.random.default_rng(0), np.array([1.0, -2, 0.5])
    mu = srng.normal(0, 1) if engine in ("hierarchy", "chains") else 0
    singles = [srng.normal(0, 1) for _ in data]
    x = at.stack(singles) if engine == "global" else srng.normal(mu, 1, size=3)
    method = sg.Sampler() if engine == "chains" else None
    post = sg.infer(realized={srng.laplace(x, 1): data}, method=method, seed=1)
    grid, means = (
        GRID[::20] + 5e-4,
        np.linspace(-5, 5, 41)[:, None] * (engine in ("hierarchy", "chains")),
    )
    joint = stats.norm.pdf(grid, means) * np.exp(-abs(grid - data[:, None, None]))
    masses = joint.sum(-1, keepdims=True)
    weights = (joint / masses * masses.prod(0) * stats.norm.pdf(means)).sum(1)
    weights /= weights.sum(1, keepdims=True)
    scores = []
    for function in LOOKUPS * 4:
        c = round(rng.uniform(-1, 4), 2)
        found = post[function(at, x, c)]
        assert np.all(found.mcse > 0)
        scores.extend(abs(found.mean - weights @ function(np, grid, c)) / found.mcse)
    assert np.mean(np.less(scores, 3)) >= 0.95 and max(scores) < 6


def test_draws_of_a_local_latent_are_continuous(srng):
    x = srng.normal(0, 1, size=2)
    draws = sg.infer(realized={srng.laplace(x, 1): [1, 1]}, seed=0).sample(50_000, seed=0)[x]
    assert len(np.unique(draws[:, 0])) == len(draws)
    assert stats.kstest(draws[:, 0], lambda v: np.interp(v, GRID, LAPLACE.cumsum())).pvalue > 0.01


def test_a_large_model_draws_in_batches_until_the_tolerance(srng, monkeypatch):
    monkeypatch.setattr(expectations, "_DRAW_CELLS", 1000)
    x = srng.normal(0, 1, size=40)
    post = sg.infer(realized={srng.normal(x, 1): np.zeros(40)}, seed=0)
    total, count = post[at.square(x).sum()], post[(x > 0).sum()]
    assert abs(total.mean - 20) < 3 * total.mcse < 3 * 0.03 * total.sd
    assert abs(count.mean - 20) < 3 * count.mcse and np.isclose(count.probs.sum(), 1)


def schools(s, groups):
    tau = s.halfcauchy(0, 5)
    theta = s.normal(s.normal(0, 5), tau, size=groups)
    return tau, {s.normal(theta, 10): [28, 8, -3, 7, -1, 1, 18, 12][:groups]}


def with_normal(s, function, size=None, datum=1.0):
    x = s.normal(0, 1, size=size)
    return function(x), {s.normal(x, 1): np.full(size or (), datum)}


def with_laplace(s, function, size=None):
    x = s.normal(0, 1, size=size)
    return function(x), {s.laplace(x, 1): np.ones(size or ())}


def with_scale(s, function, n=3):
    scale = s.halfcauchy(0, 1)
    return function(scale), {s.laplace(0, scale, size=n): np.linspace(1, 2, n)}


def logistic(s):
    x = s.cauchy(0, 2.5)
    return x, {s.bernoulli(at.sigmoid(x), size=3): [1, 1, 1]}


def one_trial(s, df):
    x = s.t(df, 0, 1)
    return x, {s.bernoulli(at.sigmoid(x)): 1}


def laplace_locals(s, function):
    x = s.laplace(0, 1, size=3)
    return function(x), {s.t(5, x, 1): [1, 0, 2]}


def ratio(s):
    a, b = s.normal(0, 3), s.normal(0, 3)
    return a / b, {s.laplace(a + b * np.arange(5), 1): [1, 2, 3.5, 4, 5]}


def inverse_gamma(s):
    variance = s.invgamma(1, 1)
    return variance, {s.normal(0, at.sqrt(variance)): 1.0}


ORDERS = {
    "cauchy": (0, lambda s: (s.cauchy(0, 1), {})),
    "child of a cauchy": (0, lambda s: (s.normal(s.cauchy(0, 1), 1), {})),
    "size of a cauchy": (0, lambda s: (abs(s.cauchy(0, 1)), {})),
    "root of a cauchy": (1, lambda s: (at.sqrt(s.halfcauchy(0, 1)), {})),
    "bounded cauchy": (2, lambda s: (at.arctan(s.cauchy(0, 1)), {})),
    "shares": (2, lambda s: ((w := s.halfcauchy(0, 1, size=3)) / w.sum(), {})),
    "largest cauchy": (0, lambda s: (s.cauchy(0, 1, size=3).max(), {})),
    "zipf": (1, lambda s: (s.zipf(3), {})),
    "t prediction": (1, lambda s: with_laplace(s, lambda x: s.gen(at.random.t, 2, x, 1))),
    "light t prediction": (2, lambda s: with_laplace(s, lambda x: s.gen(at.random.t, 3, x, 1))),
    "exp of a t": (0, lambda s: with_laplace(s, lambda x: at.exp(s.gen(at.random.t, 9, x, 0.3)))),
    "reciprocal": (0, lambda s: with_normal(s, lambda x: 1 / x, datum=8)),
    "ratio": (0, lambda s: with_normal(s, lambda x: x[0] / x[1], 2)),
    "removable": (2, lambda s: with_normal(s, lambda x: at.sin(x) / x)),
    "log of a size": (2, lambda s: with_normal(s, lambda x: at.log(abs(x)))),
    "ratio of particles": (0, ratio),
    "reciprocal of a local": (0, lambda s: with_laplace(s, lambda x: 1 / x, 3)),
    "greater of two": (2, lambda s: with_scale(s, lambda x: at.maximum(x, 30 * s.lognormal()), 12)),
    "exp of a local": (2, lambda s: with_laplace(s, at.exp, 3)),
    "one group": (1, lambda s: schools(s, 1)),
    "eight groups": (2, lambda s: schools(s, 8)),
    "one datum": (1, lambda s: with_scale(s, lambda x: x, 1)),
    "its variance": (0, lambda s: with_scale(s, at.square, 1)),
    "its prediction": (1, lambda s: with_scale(s, lambda x: s.normal(0, x), 1)),
    "exp of a scale": (0, lambda s: with_scale(s, at.exp, 8)),
    "separation": (0, logistic),
    "a cauchy in one trial": (0, lambda s: one_trial(s, 1)),
    "a heavier tail": (0, lambda s: one_trial(s, 0.5)),
    "a tail that outlasts the floats": (0, lambda s: one_trial(s, 0.2)),
    "exp of a heavy local": (0, lambda s: laplace_locals(s, lambda x: at.exp(3 * x))),
    "inverse gamma": (1, inverse_gamma),
}


@pytest.mark.parametrize("name", ORDERS)
def test_only_moments_that_exist_can_be_read(srng, name):
    order, model = ORDERS[name]
    x, realized = model(srng)
    marginal = sg.infer(x, realized=realized, seed=0)[x]
    table = marginal.summary()
    for needed, moment in enumerate(("mean", "sd"), 1):
        assert np.isfinite(table[moment]).all() == (needed <= order)
        if needed > order:
            with pytest.raises(sg.NotConverged, match="quantile"):
                getattr(marginal, moment)
    assert np.isfinite(table["97.5%"]).all() and "nan" not in repr(table).lower()


def test_a_scale_of_two_groups_has_the_right_sd(srng):
    tau, realized = schools(srng, 2)
    grid = np.exp(np.linspace(-12, 25, 4000))
    total = grid**2 + 100
    logs = stats.norm.logpdf(20, 0, np.sqrt(2 * total)) + stats.norm.logpdf(
        18, 0, np.sqrt(total / 2 + 25)
    )
    weights = on_grid(logs + stats.cauchy.logpdf(grid, 0, 5) + np.log(grid))
    sd = np.sqrt(weights @ grid**2 - (weights @ grid) ** 2)
    for seed in range(3):
        assert abs(sg.infer(realized=realized, seed=seed)[tau].sd / sd - 1) < 0.01


def test_the_error_of_a_mean_allows_for_the_tail_past_the_last_particle(srng):
    x, realized = one_trial(srng, 1.5)
    realized[srng.normal(srng.laplace(), 1)] = 1.0
    for seed in range(3):
        found = sg.infer(realized=realized, seed=seed)[x]
        assert abs(found.mean - 1.70135) < 3 * found.mcse < 0.5


def test_the_mean_of_a_heavy_function_of_locals_has_a_useful_error(srng):
    x, realized = laplace_locals(srng, at.exp)
    found = sg.infer(realized=realized, seed=0)[x]
    truth = on_grid(stats.t.logpdf(1, 5, GRID) - abs(GRID)) @ np.exp(GRID)
    assert abs(found.mean[0] - truth) < 3 * found.mcse[0] < truth / 2


def test_a_contrast_of_two_effects_does_not_make_their_plate_a_chain():
    srng, y = at.random.RandomStream(0), np.arange(40) % 7
    rates = srng.uniform(0, 50, size=40)
    post = sg.infer(realized={srng.poisson(srng.uniform(0.99, 1.01) * rates): y}, seed=0)
    contrast = post[rates[4] - rates[0]]
    assert abs(contrast.mean - 4) < 4 * contrast.mcse and abs(contrast.sd / 6**0.5 - 1) < 0.05


def test_a_heavy_scale_beside_local_latents_can_be_looked_up(srng):
    tau = srng.halfcauchy(0, 1)
    trials = srng.bernoulli(at.sigmoid(srng.normal(0, tau, size=2)))
    found = sg.infer(realized={trials: [1, 0]}, seed=0)[tau]  # by symmetry, its prior
    assert abs(found.quantile(0.5) - 1) < 0.05
    with pytest.raises(sg.NotConverged, match="quantile"):
        found.mean  # noqa: B018


def test_lookups_of_a_latent_whose_bound_is_discrete(srng):
    x = srng.uniform(-1, srng.bernoulli(0.5) + 1.0)
    post = sg.infer(realized={srng.laplace(x, 1): 0.3}, seed=0)
    prior = (abs(GRID) < 1) / 2 + (abs(GRID - 0.5) < 1.5) / 3
    weights = prior * np.exp(-abs(GRID - 0.3))
    found = post[x > 1.5]
    assert abs(found.mean - weights @ (GRID > 1.5) / weights.sum()) < 4 * found.mcse < 0.01
    with pytest.raises(sg.NotConverged, match="quantile"):
        post[1 / x].mean  # noqa: B018


def test_the_error_of_a_rare_loss_allows_for_its_size(srng):
    x = srng.normal(0, 1, size=2)
    post = sg.infer(realized={srng.laplace(x, 1): [1, 1]}, seed=0)
    chance = LAPLACE @ (GRID > 4.5)
    cases = [
        (1e6 * (x[0] > 4.5), 1e6 * chance),
        (1e6 * (x > 4.5).sum(), 2e6 * chance),
        (at.switch(x[0] > 4.5, 1e6, x[0]), LAPLACE @ np.where(GRID > 4.5, 1e6, GRID)),
        (1e6 * at.maximum(x[0] - 4.5, 0), 1e6 * LAPLACE @ np.maximum(GRID - 4.5, 0)),
        (1e6 * at.floor(abs(x[0]) / 4.5), 1e6 * LAPLACE @ np.floor(abs(GRID) / 4.5)),
    ]
    for lookup, truth in cases:
        assert abs(post[lookup].mean - truth) < 3 * post[lookup].mcse < 1000
    for common in (x > 0).sum(), at.switch(x[0] > 0, at.log(x[0]), 0), x[1 * (x[0] > 0)]:
        assert post[common].mcse < 0.03 * post[common].sd


def test_a_stray_weight_among_new_rows_does_not_move_a_quantile(srng):
    tau, counts = srng.halfcauchy(0, 1), np.array([1, 0, 20])
    realized = {srng.poisson(at.exp(srng.normal(0, tau, size=3))): counts}
    scales, effects = np.exp(np.linspace(-3, 7, 1001)), np.sinh(np.linspace(-8, 3, 2001))
    priors = stats.norm.pdf(effects, 0, scales[:, None]) * np.gradient(effects)
    likelihood = (priors @ stats.poisson.pmf(counts, np.exp(effects)[:, None])).prod(1)
    weights = likelihood * scales / (1 + scales**2)
    truth = np.interp(0.975, weights.cumsum() / weights.sum(), scales)
    for seed in range(3):
        assert abs(sg.infer(realized=realized, seed=seed)[tau].quantile(0.975) / truth - 1) < 0.06


def test_a_spike_that_no_particle_meets_has_an_error():
    srng = at.random.RandomStream(0)
    z = srng.normal(0, 1, size=2)
    post = sg.infer(realized={srng.laplace(z, 1): [1.0, 1.0]}, seed=0)
    spike = post[at.exp(-(((z[0] - 0.3) / 1e-6) ** 2))]
    assert abs(spike.mean - 8e-7) < spike.mcse < 0.01


def test_the_error_of_a_steep_function_allows_for_its_rise_past_the_draws(srng):
    counts, grid = np.array([0, 3, 1, 9, 4, 2] * 3), np.linspace(-9, 9, 4000)
    effects = srng.normal(srng.normal(0, 2), 1, size=len(counts))
    post = sg.infer(realized={srng.poisson(at.exp(effects)): counts}, seed=0)
    means = np.linspace(-4, 5, 400)[:, None]
    prior, likelihood = (
        stats.norm(means).pdf(grid),
        stats.poisson(np.exp(grid)).pmf(counts[:, None]),
    )
    others = np.delete(prior @ likelihood.T, 1, 1).prod(1) * stats.norm(0, 2).pdf(means[:, 0])
    weights = others @ prior * likelihood[1]
    loss = post[1e6 * at.sigmoid(60 * (effects[1] - 3))]
    truth = weights @ (1e6 * stats.logistic.cdf(60 * (grid - 3))) / weights.sum()
    assert abs(loss.mean - truth) < 3 * loss.mcse < post[1e6 * (effects[1] > 3)].mcse


@pytest.mark.parametrize("log_edge", [-5.5, -6.5])
def test_the_error_of_a_steep_function_allows_for_its_rise_near_a_bound(srng, log_edge):
    x, logs = srng.gamma(2, 1, size=2), np.linspace(-14, 4, 20001)
    post = sg.infer(realized={srng.laplace(x, 1): [2.0, 2.0]}, seed=0)
    weights = np.exp(2 * logs - np.exp(logs) - abs(np.exp(logs) - 2))
    truth = np.average(1e6 * stats.logistic.cdf(60 * (log_edge - logs)), weights=weights)
    loss = post[1e6 * at.sigmoid(60 * (log_edge - at.log(x[0])))]
    assert abs(loss.mean - truth) < 3 * loss.mcse < 10


@pytest.mark.parametrize("method", [None, sg.Sampler()])
@pytest.mark.parametrize(
    "family, arguments, edge",
    [("norm", (), 5), ("norm", (), 12), ("t", (4,), 40), ("t", (4,), 200)],
)
def test_the_error_of_a_steep_function_allows_for_a_rise_at_any_distance(
    srng, method, family, arguments, edge
):
    x = srng.t(4, 0, 1, size=2) if arguments else srng.normal(0, 1, size=2)
    y = srng.bernoulli(0.2 + 0.6 * at.sigmoid(x))
    post = sg.infer(realized={y: [1, 1]}, method=method, seed=0)
    grid = np.sinh(np.linspace(-9, 9, 100001))
    weights = getattr(stats, family).pdf(grid, *arguments) * np.gradient(grid)
    weights *= 0.2 + 0.6 * stats.logistic.cdf(grid)
    mean, chance = (
        np.average(f, weights=weights) for f in (grid, stats.logistic.cdf(60 * (grid - edge)))
    )
    step = at.sigmoid(60 * (x[0] - edge))
    for lookup, truth in (step, chance), (x[0] + step / chance, mean + 1):
        assert abs(post[lookup].mean - truth) < 3 * post[lookup].mcse
    gentle = post[at.sigmoid(5 * x[0])]
    assert gentle.mcse < 0.03 * gentle.sd


def test_a_rise_past_draws_whose_fourth_powers_underflow_has_an_error(srng):
    x = srng.normal(0, 1, size=2)
    post = sg.infer(realized={srng.laplace(x, 1): [1, 1]}, seed=0)
    found = post[at.sigmoid(250 * (x[0] - 5))]
    assert abs(found.mean - LAPLACE @ (GRID > 5)) < 3 * found.mcse < 1e-3


def test_a_large_closed_form_on_fewer_rows_keeps_honest_errors(srng, monkeypatch):
    rng = np.random.default_rng(0)
    noise = np.exp(rng.uniform(0, 2.5, 1500))
    data = rng.normal(0, np.hypot(0.4, noise))
    effects = srng.normal(0, srng.halfnormal(0, 1), size=len(data))
    realized, doubled = {srng.normal(effects, noise): data}, 2 * effects
    scale = np.linspace(1e-4, 2, 500)[:, None]
    likelihood = stats.norm.logpdf(data, 0, np.hypot(scale, noise)).sum(1)
    weights = on_grid(likelihood + stats.norm.logpdf(scale[:, 0]))
    share = scale**2 / (scale**2 + noise**2)
    mean = weights @ (share * data)
    sd = np.sqrt(weights @ (share * noise**2 + (share * data) ** 2) - mean**2)

    thinned_by, scores, factors = WeightedRows.thinned_by, [], []
    monkeypatch.setattr(
        WeightedRows, "thinned_by", lambda rows, k: factors.append(k) or thinned_by(rows, k)
    )
    for seed in range(12):
        found = sg.infer(realized=realized, method=sg.Auto(tolerance=0.015), seed=seed)[doubled]
        scores.append(np.max(abs(found.mean - 2 * mean) / found.mcse))
        assert (found.mcse < 0.015 * found.sd).all()
        np.testing.assert_allclose(found.sd, 2 * sd, 0.03)
    assert len(factors) > len(scores), "no read went on to more rows"
    assert np.mean(np.square(scores)) < 2
