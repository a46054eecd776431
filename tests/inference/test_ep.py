"""Expectation propagation against quadrature, closed forms and a plain sequential EP."""

import pickle

import aeppl_sigma as sg
from aeppl_sigma.inference.ep.solvers import Factorised, Joint

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from scipy import sparse, special, stats

family = sg.Message.from_family


def fit(realized=None, *model, method=None, **options):
    return sg.infer(*model, realized=realized, method=method or sg.EP(), seed=0, **options)


def moments(x, weights):
    mean = np.average(x, weights=weights)
    return mean, np.average((x - mean) ** 2, weights=weights) ** 0.5


ONE_FACTOR = {
    "logistic": (lambda r, x: {r.bernoulli(at.sigmoid(x)): 1}, special.expit),
    "probit": (lambda r, x: {r.normal(x, 2) > 1: 0}, lambda x: stats.norm.cdf(1, x, 2)),
    "count": (
        lambda r, x: {r.poisson(at.exp(x)): 900},
        lambda x: stats.poisson.pmf(900, np.exp(x)),
    ),
    "outlier": (lambda r, x: {r.t(2, x, 0.5): 9.0}, lambda x: stats.t.pdf(9, 2, x, 0.5)),
    "window": (lambda r, x: {r.uniform(x, x + 0.5): 3.0}, lambda x: 2.0 * (abs(x - 2.75) < 0.25)),
    "draw": (
        lambda r, x: {abs(r.normal(x, 1)) < 0.5: 1},
        lambda x: stats.norm.cdf(0.5, x) - stats.norm.cdf(-0.5, x),
    ),
}


@pytest.mark.parametrize("name", ONE_FACTOR)
def test_one_factor_has_exact_moments(name):
    (build, likelihood), srng = ONE_FACTOR[name], at.random.RandomStream(0)
    x, grid = srng.normal(1, 3), np.arange(-25, 25, 1e-3) + 5e-4
    post, weights = fit(build(srng, x)), stats.norm.pdf(grid, 1, 3) * likelihood(grid)
    np.testing.assert_allclose([post[x].mean, post[x].sd], moments(grid, weights), rtol=2e-3)
    assert np.isclose(post.log_evidence, np.log(weights.sum() * 1e-3), atol=1e-3)
    assert np.isnan([post[x].mcse, post.log_evidence_se]).all() and not post.exact


def test_a_threshold_far_out_in_a_potential():
    x = at.random.normal(1e6, 1)
    post = fit(None, x, potentials=[at.switch(x > 1e6 + 30, 0, -np.inf)])
    assert np.isclose(post[x].mean - 1e6, stats.truncnorm(30, np.inf).mean(), atol=1e-4)
    assert np.isclose(post.log_evidence, stats.norm.logsf(30), atol=1e-3)


def sequential_probit(rows, noise):
    """The textbook updates, one factor at a time, for ``normal(rows @ x, noise) > 0``."""
    precisions, shifts = np.zeros((2, len(rows)))
    for i in np.tile(np.arange(len(rows)), 15):
        covariance = np.linalg.inv(np.eye(rows.shape[1]) + rows.T * precisions @ rows)
        spread, mean = rows[i] @ covariance @ rows[i], rows[i] @ covariance @ (shifts @ rows)
        v = 1 / (1 / spread - precisions[i])
        m, scale = v * (mean / spread - shifts[i]), np.sqrt(v + noise**2)
        ratio = stats.norm.pdf(m / scale) / stats.norm.cdf(m / scale)
        spread = v - v**2 * ratio * (ratio + m / scale) / scale**2
        precisions[i], shifts[i] = 1 / spread - 1 / v, (m + v * ratio / scale) / spread - m / v
    return covariance @ (shifts @ rows), covariance


def league(seed, players, count):
    rng = np.random.default_rng(seed)
    games = np.array([rng.choice(players, (2, 2), replace=False) for _ in range(count)])
    rows = np.eye(players)[games].sum(2).swapaxes(1, 2) @ [1, -1]
    won = rng.normal(rows @ rng.normal(size=players), 2) > 0
    return games, won, rows * np.where(won, 1, -1)[:, None]


@pytest.mark.parametrize("seed", range(3))
def test_ratings_are_those_of_the_textbook_however_they_are_written(seed):
    (games, results, rows), srng = league(seed, 8, 40), at.random.RandomStream(0)
    skill, (mean, covariance) = srng.normal(0, 1, size=8), sequential_probit(rows, 2)
    forms = srng.normal(skill[games], 1).sum(2)
    a, b = (srng.normal(skill[games[:, side]].sum(1), 2**0.5) for side in (0, 1))
    posed = [{"realized": {a > b: results}}, {"realized": {forms[:, 0] > forms[:, 1]: results}}]
    posed += [{"potentials": [at.log(at.eq(a > b, results))]}]
    post = fit(**posed[seed])
    np.testing.assert_allclose(post[skill].mean, mean, atol=1e-3)
    np.testing.assert_allclose(post[skill.sum()].sd, covariance.sum() ** 0.5, rtol=1e-3)
    np.testing.assert_allclose(np.cov(post.sample(4000, 0)[skill].T), covariance, atol=0.04)


def test_new_games_predictions_and_links():
    (games, results, rows), srng = league(0, 8, 40), at.random.RandomStream(0)
    skill, teams = srng.normal(0, 1, size=8, name="skill"), at.ltensor3("teams")
    won = srng.normal(skill[teams[:, 0]].sum(1) - skill[teams[:, 1]].sum(1), 2) > 0
    first = fit({won: results[:30]}, inputs={teams: games[:30]})
    post = first.extend({won: results[30:]}, inputs={teams: games[30:]})
    mean, covariance = sequential_probit(rows, 2)
    np.testing.assert_allclose(post[skill].mean, mean, atol=1e-3)
    row = np.array([1, 1, -1, -1, 0, 0, 0, 0])
    chance = stats.norm.cdf(row @ mean / np.sqrt(4 + row @ covariance @ row))
    assert np.isclose(post.predict(won, inputs={teams: [[[0, 1], [2, 3]]]}).mean, chance, atol=0.02)
    assert "approximate" in repr(post.plan) and "skill" in repr(post.summary())
    links = pickle.loads(pickle.dumps(post)).to_networkx()
    assert all(
        x.memory.type is sg.MessageType.Parameter or x.to_fn for *_, x in links.edges(data="data")
    )
    belief = next(node for node in links if node.name == "skill").belief
    np.testing.assert_allclose(belief.moments()[0].data[:, 0], post[skill].mean)
    # Other inputs of the same shape must not meet a stale plan.
    again = fit({won: results[10:]}, inputs={teams: games[10:]})
    np.testing.assert_allclose(again[skill].mean, sequential_probit(rows[10:], 2)[0], atol=1e-3)


@pytest.mark.parametrize("link", ["count", "logistic", "threshold"])
def test_new_data_start_from_the_old_sites_and_end_as_a_refit(link):
    rng, srng, group = np.random.default_rng(0), at.random.RandomStream(0), at.lvector("group")
    effects, groups = srng.normal(0, 2, size=12), rng.integers(12, size=121)
    x, data = effects[group], rng.poisson(0.2 + groups / 6)
    y = srng.bernoulli(at.sigmoid(x)) if link == "logistic" else srng.normal(x, 1) > 0
    y, data = (srng.poisson(at.exp(x)), data) if link == "count" else (y, data > 0)
    first, whole = (fit({y: data[:n]}, inputs={group: groups[:n]}) for n in (120, 121))
    post = first.extend({y: data[120:]}, inputs={group: groups[120:]})
    assert post.residuals[0] < whole.residuals[0] / 2 and len(post.residuals) < len(whole.residuals)
    gaps = fit({y: np.where(groups < 3, np.nan, data)}, inputs={group: groups})
    for found in post, gaps.update({y: data}):
        np.testing.assert_allclose(found[effects].mean, whole[effects].mean, atol=1e-4)
        assert np.isclose(found.log_evidence, whole.log_evidence)


def test_old_sites_do_not_hold_a_fit_at_an_old_mode():
    rng, srng, t = np.random.default_rng(2), at.random.RandomStream(0), at.dvector("t")
    x, times = srng.normal(0.3, 2), np.r_[np.zeros(5), rng.normal(size=10)]
    y, data = srng.normal(x * x + t * x, 0.5), rng.normal(4 - 2 * times, 0.5)
    first = fit({y: data[:5]}, inputs={t: times[:5]})
    post, whole = (
        first.extend({y: data[5:]}, inputs={t: times[5:]}),
        fit({y: data}, inputs={t: times}),
    )
    assert first[x].mean > 1 and post[x].mean == whole[x].mean < -1


@pytest.mark.parametrize("seed", range(3))
def test_both_solvers_match_dense_algebra(seed):
    rng, size = np.random.default_rng(seed), 450
    parents = rng.integers(np.arange(1, size))  # a tree, on which propagation is exact
    rows = np.vstack([np.eye(size), np.eye(size)[1:] - 0.7 * np.eye(size)[parents]])
    precisions, shifts = (
        np.r_[np.full(size, 2), rng.uniform(-0.1, 1, size - 1)],
        rng.normal(size=len(rows)),
    )
    covariance = np.linalg.inv(rows.T * precisions @ rows)
    matrix = sparse.csr_matrix(rows)
    for solver in Joint(matrix, 1e9), Factorised(matrix):
        found = None
        for _ in range(1 if type(solver) is Joint else 10):
            found = solver.solve(precisions, shifts, found)
        np.testing.assert_allclose(found.mean, covariance @ (shifts @ rows), atol=1e-8)
        np.testing.assert_allclose(found.variances, (rows @ covariance * rows).sum(1), rtol=1e-6)
        assert np.isclose(found.log_determinant, -np.linalg.slogdet(covariance)[1])
        draws = solver.draw(found, 3000, rng)
        np.testing.assert_allclose(draws.var(0), covariance.diagonal(), rtol=0.15)


def test_without_room_for_correlations_the_means_stay():
    (games, results, _), srng = league(0, 60, 600), at.random.RandomStream(0)
    skill = srng.normal(0, 1, size=60)
    data = {srng.bernoulli(at.sigmoid(skill[games].sum(2).dot([1, -1]))): results}
    joint, apart = fit(data), fit(data, method=sg.EP(memory=100_000))
    assert "jointly" in repr(joint.plan) and "independent" in repr(apart.plan)
    np.testing.assert_allclose(apart[skill].mean, joint[skill].mean, atol=0.02)
    np.testing.assert_allclose(apart[skill].sd, joint[skill].sd, rtol=0.1)


@pytest.mark.parametrize("centred", [True, False])
def test_group_effects_with_an_unknown_scale(centred):
    rng, srng = np.random.default_rng(0), at.random.RandomStream(0)
    counts, scale = rng.poisson(np.exp(rng.normal(2, 0.6, 30))), srng.halfnormal(0, 1)
    effects = srng.normal(0, scale, size=30) if centred else scale * srng.normal(0, 1, size=30)
    post, scales, z = (
        fit({srng.poisson(at.exp(2 + effects)): counts}),
        np.arange(1, 200) / 100,
        np.linspace(-7, 7, 141),
    )
    each = (
        stats.poisson.pmf(counts[:, None, None], np.exp(2 + np.outer(scales, z)))
        @ stats.norm.pdf(z)
        / 10
    )
    weights = each.prod(0) * stats.halfnorm.pdf(scales)
    np.testing.assert_allclose(
        [post[scale].mean, post[scale].sd], moments(scales, weights), rtol=0.05
    )
    assert np.isclose(post.log_evidence, np.log(weights.sum() / 100), atol=0.1)
    belief = next(node for node in post.to_networkx() if node.name == post[scale].name).belief
    assert np.isclose(belief.moments()[0].data.item(), post[scale].mean)


def on_a_grid(log_density, *axes):
    """The means, the sds and the log integral of a density, by brute force."""
    points = np.meshgrid(*axes, indexing="ij")
    logs = log_density(*points)
    found = [moments(x.ravel(), np.exp(logs - logs.max()).ravel()) for x in points]
    return *np.transpose(found), special.logsumexp(logs) + sum(np.log(x[1] - x[0]) for x in axes)


@pytest.mark.parametrize("spelling", ["multiplied scales", "overlapping predictors"])
def test_the_predictors_of_one_factor_keep_their_correlation(spelling):
    counts, srng = np.random.default_rng(0).poisson(5, 60), at.random.RandomStream(0)
    if spelling == "multiplied scales":
        a, b = at.log(x := srng.lognormal(0, 1)), at.log(y := srng.lognormal(0, 1))
        post = fit({srng.poisson(x * y, size=60): counts})
    else:
        a, b = srng.normal(0, 1), srng.normal(0, 1)
        post = fit({srng.poisson(at.exp(2 * a + b) * at.exp(-a), size=60): counts})

    def log_density(a, b):
        data = stats.poisson.logpmf(counts, np.exp(a + b)[..., None]).sum(-1)
        return data + stats.norm.logpdf([a, b]).sum(0)

    mean, sd, evidence = on_a_grid(log_density, *[np.linspace(-3, 4.5, 150)] * 2)
    np.testing.assert_allclose([post[a].mean, post[b].mean], mean, atol=0.02)
    np.testing.assert_allclose([post[a].sd, post[b].sd], sd, rtol=0.03)
    assert np.isclose(post.log_evidence, evidence, atol=0.02)


def test_cutpoints_are_sums_of_gaps_and_never_sorted():
    srng, counts = at.random.RandomStream(0), np.array([20, 25, 15])

    def ordinal(cuts):
        ends = at.concatenate([[0.0], at.sigmoid(cuts), [1.0]])
        return fit({srng.categorical(ends[1:] - ends[:-1], size=60): np.repeat([0, 1, 2], counts)})

    def log_density(first, gap):
        low, high = special.expit([first, first + gap])
        data = np.tensordot(counts, np.log([low, high - low, 1 - high]), 1)
        return data + stats.norm.logpdf([first, gap], 0, 3).sum(0)

    first, gap = srng.normal(0, 3), srng.halfnormal(0, 3)
    post = ordinal(at.stack([first, first + gap]))
    mean, sd, _ = on_a_grid(log_density, np.linspace(-3, 2, 99), np.linspace(0.1, 5, 99))
    np.testing.assert_allclose([post[first].mean, post[gap].mean], mean, atol=0.01)
    np.testing.assert_allclose([post[first].sd, post[gap].sd], sd, rtol=0.03)
    with pytest.raises(sg.ModelError, match="sorted latents"):
        ordinal(at.sort(srng.normal(0, 3, size=2)))


@pytest.mark.parametrize("unit", [1e-3, 7, 1e4])
def test_a_robust_mean_is_the_same_in_any_unit(unit):
    srng, data = at.random.RandomStream(0), 14 + np.random.default_rng(0).standard_t(3, 60)
    x, scale, df = srng.normal(0, 15 * unit), srng.halfcauchy(0, unit), srng.gamma(2, 0.1)
    post = fit({srng.t(df, x, scale, size=60): data * unit})

    def log_density(x, scale, df):
        prior = stats.norm.logpdf(x, 0, 15) + stats.cauchy.logpdf(scale) + np.log(df) - df / 10
        return prior + stats.t.logpdf(data, *(y[..., None] for y in (df, x, scale))).sum(-1)

    axes = np.linspace(13, 15, 20), np.linspace(0.4, 2, 20), np.arange(1, 80)
    mean, sd, _ = on_a_grid(log_density, *axes)
    found = [post[x].mean / unit, post[scale].mean / unit, post[df].mean]
    assert (abs(found - mean) < 0.2 * sd).all()


def test_outlier_flags_beside_a_mean():
    rng, srng = np.random.default_rng(0), at.random.RandomStream(0)
    data, grid = np.r_[rng.normal(2, 1, 20), rng.normal(0, 6, 8)], np.linspace(-2, 6, 801)
    x, flags = srng.normal(0, 10), srng.bernoulli(0.3, size=28)
    post = fit({srng.normal(at.switch(flags, 0, x), at.switch(flags, 6, 1)): data})
    stray = 0.3 * stats.norm.pdf(data, 0, 6)
    each = stray + 0.7 * stats.norm.pdf(data, grid[:, None])
    weights = each.prod(1) * stats.norm.pdf(grid, 0, 10)
    np.testing.assert_allclose([post[x].mean, post[x].sd], moments(grid, weights), rtol=0.01)
    np.testing.assert_allclose(post[flags].mean, np.average(stray / each, 0, weights), atol=0.01)


def test_chains_are_exact_where_no_moment_is_matched():
    srng, moves = at.random.RandomStream(0), at.as_tensor([[0.9, 0.1], [0, 1.0]])
    z = sg.markov_chain(lambda z: srng.categorical(moves[z]), srng.bernoulli(0.2), 6)
    walk = at.cumsum(srng.normal(0, 1, size=4))
    data = {srng.normal(2 * z, 1): [0, 1, 0, 2, 3, 1.0], srng.normal(walk, 1): [1, np.nan, 2, 0]}
    post, exact = fit(data), sg.infer(realized=data)
    for x in z, walk:
        np.testing.assert_allclose(
            [post[x].mean, post[x].sd], [exact[x].mean, exact[x].sd], atol=1e-4
        )
    assert np.isclose(post.log_evidence, exact.log_evidence)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_vague_prior_on_correlated_coefficients(dtype):
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(2000), rng.normal(5, 1, 2000)]
    y = rng.logistic(x @ [-4, 0.8]) > 0
    with aesara.config.change_flags(floatX=dtype):
        beta = at.random.normal(0, 1e4, size=2)
        post = fit({at.random.bernoulli(at.sigmoid(at.dot(x.astype(dtype), beta))): y})
        chance = special.expit(x @ post[beta].mean)
    covariance = np.linalg.inv(x.T * chance * (1 - chance) @ x)
    assert (abs(covariance @ ((y - chance) @ x)) < 0.1 * post[beta].sd).all()
    np.testing.assert_allclose(post[beta].sd, covariance.diagonal() ** 0.5, rtol=0.02)


def test_refusals_name_the_factor():
    srng = at.random.RandomStream(0)
    product = at.dot(srng.normal(0, 1, size=(4, 3)), srng.normal(0, 1, size=(3, 5)))
    with pytest.raises(sg.ModelError, match="factor 'ratings'"):
        fit({srng.normal(product, 1, name="ratings"): np.ones((4, 5))})
    with pytest.raises(sg.ModelError, match="factor 'visitors'"):
        fit({srng.binomial(srng.poisson(3, name="visitors"), srng.beta(2, 2)): 2})
    x = srng.normal(0, 1, size=3)
    for key, value, reason in [
        (srng.normal(x[0] * x[1] + at.exp(x[0] + x[1]), 1), 1, "combination of the others"),
        ((x[0] > 0) | (x[1] > 0), 1, "thresholds on several"),
        (srng.poisson(at.exp(x[0])), -1, "may be impossible"),
    ]:
        with pytest.raises(sg.ModelError, match=reason):
            fit({key: value})
    x = srng.normal(0, 1, size=200)
    with pytest.raises(sg.ModelError, match="share latents"):
        fit({srng.poisson(at.exp(x[0] + x[1]) + at.exp(x[0])): 3}, method=sg.EP(memory=4000))
    with pytest.raises(sg.ModelError, match="damping"):
        sg.EP(damping=1)


def test_contradicting_thresholds_do_not_converge():
    x = at.random.normal(0, 1)
    posed = {"potentials": [at.log(x > 1), at.log(x < 0)]}
    with pytest.raises(sg.NotConverged, match="EP did not converge") as error:
        fit(**posed, method=sg.EP(damping=0))
    assert not error.value.posterior.converged
    post = fit(**posed, method=sg.EP(sweeps=3))
    assert len(post.residuals) == 3 and "not converged" in repr(post.plan)


class Positive(sg.FactorNode):
    """Moment matching by hand, for the factor ``x > 0``."""

    hears_target = True

    def message_to(self, target, incoming):
        mean, variance = (x[:, 0] for x in incoming[target].moments())
        z = mean / at.sqrt(variance)
        ratio = at.exp(-z * z / 2) / at.erfc(-z / 2**0.5) * (2 / np.pi) ** 0.5
        sd = at.sqrt(variance * (1 - ratio * (ratio + z)))
        return family("normal", mean + at.sqrt(variance) * ratio, sd) + -1 * incoming[target]


@pytest.mark.parametrize("own_rule", [True, False])
def test_a_graph_by_hand_gives_the_same_ratings(own_rule):
    pairs, graph = np.array([[0, 1], [1, 2], [0, 2], [2, 0]]), sg.FactorGraph()
    graph.add_variable("skill", family="normal", batch_shape=3)
    graph.add_variable("lead", family="normal", batch_shape=4)
    graph.add_factor(["skill"], family("normal", 0, 1))
    scope = [("skill", pairs[:, 0]), ("skill", pairs[:, 1]), "lead"]
    graph.add_factor(scope, lambda a, b, lead: -((lead - a + b) ** 2) / 2)
    graph.add_factor(["lead"], Positive("won") if own_rule else lambda lead: at.log(lead > 0))
    post = sg.infer(graph, method=sg.EP())
    mean, covariance = sequential_probit(np.eye(3)[pairs].swapaxes(1, 2) @ [1, -1], 1)
    np.testing.assert_allclose(post["skill"].mean, mean, atol=1e-4)
    np.testing.assert_allclose(post["skill"].sd, covariance.diagonal() ** 0.5, atol=1e-4)
    assert np.isnan(post.log_evidence) == own_rule and post.sample(2)["lead"].shape == (2, 4)


def test_conjugate_factors_on_other_families_are_exact():
    graph, counts = sg.FactorGraph(), np.array([3, 5])
    graph.add_variable("rate", family="gamma", batch_shape=2)
    graph.add_variable("shares", family="dirichlet", event_shape=3)
    graph.add_variable("colour", ["red", "green", "blue"], 2)
    graph.add_variable("chance", family="beta")
    graph.add_factor(["rate"], family("gamma", 2, 1))
    graph.add_factor(["rate"], lambda rate: counts * at.log(rate) - rate)
    graph.add_factor(["shares"], family("dirichlet", [1, 2, 3]))
    graph.add_factor(["shares", "colour"], lambda shares, z: at.log(shares[np.arange(2), z]))
    graph.add_factor(["chance"], lambda p: 3 * at.log(p) + at.log1p(-p))
    counts[:] = 0
    post = sg.infer(graph, realized={"colour": ["red", None]}, method=sg.EP())
    np.testing.assert_allclose(
        post["rate"].quantile(0.9), stats.gamma([5, 7], scale=0.5).ppf(0.9), 1e-3
    )
    np.testing.assert_allclose(
        post["colour"].probs, [[1, 0, 0], np.array([2, 2, 3]) / 7], atol=1e-3
    )
    assert np.isclose(post["chance"].sd, stats.beta(4, 2).std(), 1e-3)
    parts = special.gammaln([5, 7]) - np.log(2) * np.array([5, 7]), -np.log([6, 20])
    assert np.isclose(post.log_evidence, np.sum(parts), atol=1e-3)
    beliefs = {node.name: node for node in post.to_networkx()}
    np.testing.assert_allclose(beliefs["shares"].belief.moments()[0].data[0], post["shares"].mean)


def test_variational_messages_leave_a_vague_prior():
    data, graph = np.random.default_rng(0).normal(1e4, 300, 40), sg.FactorGraph()
    graph.add_variable("mean", family="normal")
    graph.add_variable("precision", family="gamma")
    graph.add_factor(["mean"], family("normal", 0, 1e7))
    graph.add_factor(["precision"], family("gamma", 1e-3, 1e-9))
    graph.add_factor(
        ["mean", "precision"], lambda m, p: 20 * at.log(p) - p * ((data - m) ** 2).sum() / 2
    )
    post = sg.infer(graph, method=sg.VMP())
    found = post["mean"].mean, post["mean"].sd, post["precision"].mean
    np.testing.assert_allclose(found, [data.mean(), stats.sem(data), 1 / data.var(ddof=1)], 1e-3)


def test_the_bound_on_a_graph_never_falls():
    graph = sg.FactorGraph()  # parallel steps on these spins overshoot
    graph.add_variable("spin", 2, 12)
    graph.add_variable("x", family="normal")
    graph.add_factor(["x"], family("normal", 0, 1))
    graph.add_factor([("spin", i) for i in np.triu_indices(12, 1)], -3 * np.eye(2))
    posts = [sg.infer(graph, method=sg.VMP(sweeps=n), seed=0) for n in range(5)]
    assert (np.diff([post.log_evidence for post in posts]) > -1e-9).all()


def test_mistakes_in_a_graph_are_named():
    graph = sg.FactorGraph()
    graph.add_variable("x", family="gamma")
    for mistake, text in [
        (lambda: graph.add_variable("y", family="gaussian"), "must be one of"),
        (lambda: graph.add_variable("y", family="dirichlet"), "event_shape"),
        (lambda: graph.add_variable("y", 2, family="normal"), "not several"),
        (lambda: graph.add_factor(["x"], [0, 1]), "no table"),
        (lambda: graph.add_factor(["x"], family("normal", 0, 1)), "its family"),
        (lambda: graph.add_factor(["x"], lambda x: 1.0), "must return a tensor"),
        (lambda: sg.infer(graph), "Use EP"),
        (lambda: sg.infer(graph, method=sg.EP()), "Give it a prior"),
        (lambda: sg.infer(graph, realized={"x": 1.5}, method=sg.EP()), "continuous"),
    ]:
        with pytest.raises(sg.SigmaError, match=text):
            mistake()
    assert not graph.factors


NODES = np.linspace(-7, 7, 57)


def dense_ep(prior, factors, nodes=NODES):
    """Sequential EP with a dense covariance. Each factor is some rows, and their log density."""
    sites = [(np.eye(len(rows)) * 0.1, np.zeros(len(rows))) for rows, _ in factors]
    for i in np.tile(np.arange(len(factors)), 90):
        covariance = np.linalg.inv(
            prior + sum(a.T @ p @ a for (a, _), (p, _) in zip(factors, sites))
        )
        mean = covariance @ sum(a.T @ h for (a, _), (_, h) in zip(factors, sites))
        (rows, log_density), (p, h) = factors[i], sites[i]
        own = np.linalg.inv(rows @ covariance @ rows.T)
        grid = np.reshape(np.meshgrid(*[nodes] * len(rows)), (len(rows), -1))
        x = (rows @ mean)[:, None] + np.linalg.cholesky(np.linalg.inv(own)) @ grid
        cavity = own - p, own @ rows @ mean - h
        weights = special.softmax(
            log_density(*x) + cavity[1] @ x - (x * (cavity[0] @ x)).sum(0) / 2
        )
        tilted = np.linalg.inv(np.atleast_2d(np.cov(x, aweights=weights, bias=True)))
        sites[i] = (p + tilted - cavity[0]) / 2, (h + tilted @ x @ weights - cavity[1]) / 2
    return mean, covariance.diagonal() ** 0.5


def unknown_scale(srng):
    data, x, scale = [1, 2.5, 0.3, 2], srng.normal(0, 10), srng.halfcauchy(0, 2)
    factors = [(np.eye(2), lambda x, s, y=y: -s - ((y - x) / np.exp(s)) ** 2 / 2) for y in data]
    factors += [(np.eye(2)[1:], lambda s: s - np.log1p(np.exp(2 * s) / 4))]
    return {srng.normal(x, scale, size=4): data}, [x, at.log(scale)], np.diag([0.01, 0]), factors


def saturating_curve(srng):
    doses, a, b = np.linspace(0.1, 1, 6), srng.normal(0, 1), srng.normal(0, 1)
    data = np.random.default_rng(0).normal(2 * doses / (1.5 + doses), 0.1)
    factors = [
        (np.eye(2), lambda a, b, t=t, y=y: -50 * (y - np.exp(a) * t / (np.exp(b) + t)) ** 2)
        for t, y in zip(doses, data)
    ]
    y = srng.normal(at.exp(a) * doses / (at.exp(b) + doses), 0.1)
    return {y: data}, [a, b], np.eye(2), factors


def product_of_latents(srng):
    x, a, b = np.linspace(-2, 2, 6), srng.normal(0, 1), srng.normal(0, 1)
    factors = [(np.eye(2), lambda a, b, t=t: -((t * (4 - (a + 2) * (b + 2))) ** 2) / 2) for t in x]
    return {srng.normal((a + 2) * (b + 2) * x, 1): 4 * x}, [a, b], np.eye(2), factors


def separated_classes(srng):
    x, slope = np.array([-3, -1, 0.5, 2]), srng.normal(0, 100)
    factors = [(np.array([[abs(each)]]), special.log_expit) for each in x]
    y = srng.bernoulli(at.sigmoid(slope * x))
    return {y: x > 0}, [slope], np.array([[1e-4]]), factors, np.linspace(-14, 14, 9001)


def no_count_under_a_vague_prior(srng):
    x, factors = srng.normal(0, 1000), [(np.eye(1), lambda x: -np.exp(x.clip(max=99)))]
    return {srng.poisson(at.exp(x)): 0}, [x], np.array([[1e-6]]), factors, np.linspace(-9, 9, 30001)


@pytest.mark.parametrize(
    "model",
    [
        unknown_scale,
        saturating_curve,
        product_of_latents,
        separated_classes,
        no_count_under_a_vague_prior,
    ],
)
def test_skewed_and_curved_posteriors_get_the_fixed_point_of_a_dense_ep(model):
    realized, latents, *dense = model(at.random.RandomStream(0))
    post, (mean, sd) = fit(realized), dense_ep(*dense)
    np.testing.assert_allclose([post[x].mean for x in latents] / sd, mean / sd, atol=0.01)
    np.testing.assert_allclose([post[x].sd for x in latents], sd, rtol=0.01)
