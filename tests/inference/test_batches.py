"""New rows, groups and variables from the parameters' message, against refits and plain sums."""

import pickle

import aeppl_sigma as sg

import aesara.tensor as at
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

X, G = at.dvector("x"), at.lvector("g")


def exposure(rng, srng, n, groups):
    rate = srng.gamma(*rng.uniform(0.5, 3, 2))
    return rate, srng.poisson(rate * at.exp(X))


def precision(rng, srng, n, groups):
    variance = srng.invgamma(3, rng.uniform(1, 3))
    return variance, srng.normal(X, at.sqrt(variance))


def dice(rng, srng, n, groups):
    p = srng.dirichlet(rng.uniform(0.5, 2, 3))
    return p, srng.categorical(p, size=n)


def trend(rng, srng, n, groups):
    w = srng.multivariate_normal(rng.normal(size=2), [[2.0, 1], [1, 2]])
    level = srng.normal(srng.normal(), 5) + srng.normal(0, 0.5, size=n)
    return w[0] - 2 * w[1], srng.normal(level + w[0] * X + w[1] * at.arange(n), at.exp(X))


def hierarchy(rng, srng, n, groups):
    mean = srng.normal(0, 3)
    effect = mean + rng.uniform(0.5, 2) * srng.normal(0, 1, size=groups)
    return mean, srng.normal(effect[G] + srng.normal(0, 1, size=groups)[G] * X, 1)


def own_rates(rng, srng, n, groups):
    return at.as_tensor(0.0), srng.binomial(5, srng.beta(*rng.uniform(1, 3, 2), size=groups)[G])


def centred(rng, srng, n, groups):
    w = srng.normal()
    return w, srng.normal(w * (X - X.mean()), 1)


def contrasts(rng, srng, n, groups):
    mean, effect = srng.normal(), srng.normal(size=groups)
    return mean, srng.normal(mean + (effect - effect.mean())[G], 1)


def neighbours(rng, srng, n, groups):
    mean = srng.normal()
    return mean, srng.normal(srng.normal(mean, 1, size=groups).cumsum()[G], 1)


def baseline(rng, srng, n, groups):
    mean, effect = srng.normal(), srng.normal(size=groups)
    return mean, srng.normal(mean + effect[G] - effect[0], 1)


CARRIED = [exposure, precision, dice, trend, hierarchy, own_rates]


def is_fitted(post):
    return "result" in vars(post._call)


def assert_equal(found, expected):
    assert_allclose(found.mean, expected.mean, rtol=1e-9, atol=1e-10)
    assert_allclose(found.sd, expected.sd, rtol=1e-9, atol=1e-10)
    assert_allclose(found.quantile(0.3), expected.quantile(0.3), rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize(
    ("seed", "build"), list(enumerate([*CARRIED, centred, contrasts, neighbours, baseline]))
)
def test_rows_and_groups_equal_a_refit(build, seed):
    rng = np.random.default_rng(seed)
    inputs = {X: rng.normal(size=18), G: np.r_[np.arange(12) % 4, 4, 4, 1, 6, 5, 0]}
    (a, y), (b, v) = (
        build(np.random.default_rng(seed), at.random.RandomStream(0), *size)
        for size in [(12, 4), (18, 7)]
    )
    data = sg.infer(v, inputs=inputs).sample(1, seed=seed)[v][0].astype(float)
    data[[2, 13, 16]] = np.nan
    first = post = sg.infer(realized={y: data[:12]}, inputs={k: x[:12] for k, x in inputs.items()})
    before, free = first.log_evidence, first._call.base.source.free
    for part in slice(12, 13), slice(13, 14), slice(14, 18):
        given = {k: x[part] for k, x in inputs.items() if k in free}
        post.extend({y: 0 * data[part]}, given)
        with pytest.raises((sg.ModelError, sg.ImpossibleEvidence)):
            post.extend({y: np.full_like(data[part], np.inf)}, given)
        post = post.extend({y: data[part]}, given)
    refit = sg.infer(realized={v: data}, inputs=inputs)
    assert post.exact and first.log_evidence == before
    assert_allclose(post.log_evidence, refit.log_evidence, rtol=1e-11)
    if a.owner:
        assert_equal(post[a], refit[b])
    assert is_fitted(post) != (build in CARRIED)
    assert_equal(post[y[14:16].mean()], refit[v[14:16].mean()])


@pytest.mark.parametrize("seed", range(2))
def test_updates_equal_a_refit(seed):
    rng, srng = np.random.default_rng(seed), at.random.RandomStream(0)
    w, p, rate = srng.normal(0, 2, size=2, name="w"), srng.uniform(), srng.exponential(2)

    def normal():
        return srng.normal(srng.normal(w @ rng.normal(size=2), 1), 0.5), rng.normal()

    kinds = [normal, lambda: (srng.bernoulli(p), 1), lambda: (srng.poisson(rate, size=2), [0, 3])]
    data = dict(kind() for kind in kinds)
    post = sg.infer(realized=data)
    for kind in rng.permutation(kinds):
        key, value = kind()
        post.update({key: np.zeros_like(value)})
        data[key], post = value, post.update({key: value})
    for bad in {srng.bernoulli(p): 2}, {key: np.add(value, 1)}, {srng.normal(w[0], -1): 0}:
        with pytest.raises((sg.ModelError, sg.ImpossibleEvidence)):
            post.update(bad)
    post, refit = pickle.loads(pickle.dumps((post, w, p, rate))), sg.infer(realized=data)
    assert_allclose(post[0].log_evidence, refit.log_evidence, rtol=1e-11)
    for own, key in zip(post[1:], (w, p, rate)):
        assert_equal(post[0][own], refit[key])
    assert not is_fitted(post[0]) and list(post[0]) == list(refit)


def test_updates_that_share_a_new_latent_or_an_input():
    srng, weights = at.random.RandomStream(0), np.ones(2)
    mean = srng.normal()
    own = srng.normal(mean, 1)
    keys = [srng.normal(x, 1) for x in (mean, own, own, X[0] * mean, X[1] * mean, mean * weights)]
    data = dict(zip(keys, [1, 2, 3, 4, 5, [6, 7]]))
    refit, post = sg.infer(realized=data, inputs={X: [2, 3]}), sg.infer(realized={keys[0]: 1})
    for key in keys[1:]:
        post = post.update({key: data[key]}, {X: [2, 3]} if key is keys[3] else None)
    weights[:] = 0
    assert not is_fitted(post)
    with pytest.raises(sg.ModelError, match="another value"):
        post.update({srng.normal(X[0] * mean): 0}, {X: [1, 1]})
    for key in mean, own:
        assert_equal(post[key], refit[key])
    assert_allclose(post.log_evidence, refit.log_evidence)


def assert_honest(post, key, values, log_weights, log_evidence):
    weights = special.softmax(log_weights)
    mean = (weights * values).sum()
    sd = np.sqrt((weights * (values - mean) ** 2).sum())
    assert abs(post[key].mean - mean) < 4 * post[key].mcse < 0.125 * sd
    assert_allclose(post[key].sd, sd, rtol=0.1)
    assert abs(post.log_evidence - log_evidence) < 4 * post.log_evidence_se < 0.2


@pytest.mark.parametrize("how", ["extend", "update"])
def test_an_unknown_scale_over_a_long_stream(how):
    srng, steps = at.random.RandomStream(0), 600 if how == "extend" else 16
    data = np.random.default_rng(0).normal(np.linspace(0, 1, 20 + steps), 2)
    mean, sd = srng.normal(0, 3), srng.lognormal(0, 1)
    y = srng.normal(mean, sd, size=20)
    post, fits = sg.infer(realized={y: data[:20]}, seed=0), 0
    for datum in data[20:]:
        post = getattr(post, how)({y if how == "extend" else srng.normal(mean, sd): datum})
        fits += is_fitted(post)
    means, logs = np.meshgrid(np.linspace(-2, 3, 501), np.linspace(-0.5, 2, 501))
    squares = len(data) * (data.var() + (means - data.mean()) ** 2) / np.exp(2 * logs)
    found = stats.norm.logpdf(means, 0, 3) + stats.norm.logpdf(logs) - squares / 2
    found -= len(data) * (logs + np.log(2 * np.pi) / 2)
    for key, values in (mean, means), (sd, np.exp(logs)):
        assert_honest(post, key, values, found, special.logsumexp(found) + np.log(0.01 * 0.005))
    assert fits < steps / 10


def test_new_groups_whose_effects_have_no_closed_form():
    srng, rng = at.random.RandomStream(0), np.random.default_rng(0)
    groups = np.r_[np.arange(90) // 3, 30, 30, 4, 31, 30, 32, 32, 9, 33, 34]
    data, scale = rng.poisson(np.exp(rng.normal(size=35)[groups])), srng.lognormal(0, 0.5)
    y = srng.poisson(at.exp(srng.normal(0, scale, size=30)[G]))
    post = sg.infer(realized={y: data[:90]}, inputs={G: groups[:90]}, seed=0)
    for i in range(90, 100, 2):
        post = post.extend({y: data[i : i + 2]}, {G: groups[i : i + 2]})
    logs, x = np.linspace(-1.5, 1.5, 301), np.linspace(-12, 6, 1801)
    rows = stats.poisson.logpmf(data, np.exp(x)[:, None]) @ np.eye(35)[groups]
    each = 0.01 * stats.norm.pdf(x, 0, np.exp(logs)[:, None]) @ np.exp(rows)
    found = np.log(each).sum(1) + stats.norm.logpdf(logs, 0, 0.5)
    assert_honest(post, scale, np.exp(logs), found, special.logsumexp(found) + np.log(0.01))
    assert not is_fitted(post)


def test_text_names_old_groups_and_new_ones():
    pd = pytest.importorskip("pandas")
    srng, names = at.random.RandomStream(0), pd.Series(list("bcabcaaz"))
    mean = srng.normal()
    effect = srng.normal(mean, 1, size=3)
    y, data = srng.normal(effect[G], 1), np.arange(8.0)
    post = sg.infer(realized={y: data[:5]}, inputs={G: names[:5]})
    post = post.extend({y: data[5:7]}, {G: names[5:7]})
    refit = sg.infer(realized={y: data[:7]}, inputs={G: names[:7]})
    assert_equal(post[mean], refit[mean])
    assert not is_fitted(post) and list(post[effect].coords[0]) == list("abc")
    assert list(post.extend({y: data[7:]}, {G: names[7:]})[effect].coords[0]) == list("abcz")


def test_rows_keep_their_labels():
    pd = pytest.importorskip("pandas")
    srng, data = at.random.RandomStream(0), pd.Series(np.arange(8.0), list("abcdefgh"))
    w = srng.normal(0, 1, size=2, name="w")
    y = srng.normal(w[0] + w[1] * X, 1)
    post = sg.infer(realized={y: data[:6]}, inputs={X: data[:6]}, coords={w: ["level", "slope"]})
    for new in post.extend({y: data[6:]}, {X: data[6:]}), post.update({srng.normal(w[0]): 1}):
        assert list(new[w].coords[0]) == ["level", "slope"] and not is_fitted(new)
        assert list(new[y].coords[0]) == list(data.index)[: len(new[y].mean)]


@pytest.mark.parametrize("how", ["rows", "steps", "update"])
def test_outliers_that_move_the_posterior_to_another_mode(how):
    srng, rng, x = at.random.RandomStream(0), np.random.default_rng(1), at.dmatrix()
    w, rows = srng.normal(0, 5, size=3), np.c_[np.ones(40), rng.normal(size=(40, 2))]
    z = sg.markov_chain(lambda z: srng.bernoulli(0.2 + 0.5 * z), 0, 24)
    y = srng.cauchy(x @ w + (0.01 * z if how == "steps" else 0), X)
    data = np.r_[rng.normal(-4, 1, 24), rng.normal(8, 0.01, 16)]
    post = sg.infer(realized={y: data[:24]}, inputs={x: rows[:24], X: np.ones(24)}, seed=0)
    for part in slice(24, 32), slice(32, 40):
        if how == "update":
            post = post.update({srng.cauchy(rows[part] @ w, 0.02): data[part]})
        else:
            post = post.extend({y: data[part]}, {x: rows[part], X: np.full(8, 0.02)})
    assert_allclose(post[w].mean, [8, 0, 0], atol=0.05)


def test_a_literal_size_that_is_read_as_a_number_cannot_grow():
    srng = at.random.RandomStream(0)
    w = srng.normal()
    y, other = srng.normal(w, 1, size=(4, 2), name="y"), srng.normal(w, 1)
    data, row = {y: np.ones((4, 2)), other: 0}, {y: [1, 1]}
    post, refused = sg.infer(realized=data).extend(row), "'y' grows.* literal size 4"
    assert_allclose(post[w * y.shape[1]].mean, 2 * 10 / 12)
    for key in w * y.shape[0], w / y.size, y[y.shape[0] - 1]:
        with pytest.raises(sg.ModelError, match=refused):
            post[key]
    with pytest.raises(sg.ModelError, match=refused):
        post.update({srng.normal(w, y.shape[0]): 0})
    with pytest.raises(sg.ModelError, match=refused):
        sg.infer(realized=data, potentials=[-y.shape[0] * w**2]).extend(row)


def test_new_games_and_players_under_ep_equal_a_refit():
    rng, srng, teams = np.random.default_rng(0), at.random.RandomStream(0), at.lmatrix("teams")
    games = np.r_[[rng.permutation(6)[:2] for _ in range(40)], [[0, 1], [6, 2], [3, 7]]]
    wins, fits = rng.random(43) < 0.5, []
    for players, n in (6, 40), (8, 43):
        skill = srng.normal(0, 1, size=players, name="skill")
        won = srng.normal(skill[teams[:, 0]] - skill[teams[:, 1]], 1) > 0
        won.name = "won"
        fits.append(sg.infer(realized={won: wins[:n]}, inputs={teams: games[:n]}, method=sg.EP()))
    post, refit = fits
    for part in slice(40, 41), slice(41, 43):
        post.extend({"won": ~wins[part]}, {teams: games[part]})
        post = post.extend({"won": wins[part]}, {teams: games[part]})
    assert_allclose(post["skill"].mean, refit["skill"].mean, atol=1e-4)
    assert_allclose(post.log_evidence, refit.log_evidence, rtol=1e-6)
