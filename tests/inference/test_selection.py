"""Finite latents that are sampled, against a sum over all their joint states."""

import itertools

import aeppl_sigma as sg
from aeppl_sigma.inference.density import planner
from aeppl_sigma.inference.sampler import method
from aeppl_sigma.inference.sampler.finite import FiniteScores

import aesara.tensor as at
import numpy as np
import pytest
from scipy import special, stats

NOISES = np.linspace(0.5, 1.8, 27)


def regression(count, rows=60):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(rows, count))
    X[:, 3] = X[:, 0] + 0.15 * X[:, 3]
    return X, X[:, :3] @ [1, -0.5, 0.3] + rng.normal(size=rows)


def enumerated(X, y, slab, spike=0.0, potential=lambda xp, g: 0):
    """The inclusion probabilities, the mean of the slopes, and the log evidence."""
    states = np.array(list(itertools.product([0, 1], repeat=X.shape[1])))
    sds = np.where(states, slab, spike)
    values, vectors = np.linalg.eigh(sds[:, :, None] * (X.T @ X) * sds[:, None])
    seen, variances = np.einsum("gij,gi->gj", vectors, sds * (X.T @ y)), NOISES[:, None] ** 2
    shrunk = seen / (values + variances[..., None])
    logs = len(y) * np.log(2 * np.pi * variances) + np.log1p(values / variances[..., None]).sum(2)
    logs = -(logs + (y @ y - (seen * shrunk).sum(2)) / variances) / 2
    last = stats.multivariate_normal(cov=slab**2 * X @ X.T + NOISES[0] ** 2 * np.eye(len(y)))
    assert np.isclose(logs[0, -1], last.logpdf(y))
    logs += stats.halfnorm.logpdf(NOISES[:, None], 0, 2)
    logs += stats.bernoulli.logpmf(states, 0.3).sum(1) + potential(np, states)
    weights = special.softmax(logs)
    slopes = np.einsum("sg,gi,gij,sgj->i", weights, sds, vectors, shrunk)
    return weights.sum(0) @ states, slopes, special.logsumexp(logs) + np.log(np.diff(NOISES)[0])


def assert_near(marginal, truth):
    assert np.all(abs(marginal.mean - truth) < 5 * marginal.mcse + 1e-5)


@pytest.mark.parametrize("spelling", ["product", "spike", "potential"])
def test_spellings_agree_with_enumeration(spelling):
    (X, y), srng, spike = regression(12), at.random.RandomStream(0), 0.01 * (spelling == "spike")
    g, noise = srng.bernoulli(0.3, size=12), srng.halfnormal(0, 2)
    b = srng.normal(0, at.switch(g, 3, spike)) if spike else g * srng.normal(0, 3, size=12)
    if spelling == "potential":  # whose likelihood has no closed form
        squares = at.square(abs(y - at.dot(X, b)) / noise)
        post = sg.infer(potentials=[-squares / 2 - at.log(noise * np.sqrt(2 * np.pi))], seed=0)
    else:
        post = sg.infer(realized={srng.normal(at.dot(X, b), noise): y}, seed=0)
    included, slopes, log_evidence = enumerated(X, y, 3.0, spike)
    assert_near(post[g], included)
    assert_near(post[b], slopes)
    assert_near(post[g.sum()], included.sum())
    np.testing.assert_allclose(post[g].sd, np.sqrt(included * (1 - included)), rtol=0.25)
    assert abs(post.log_evidence - log_evidence) < 5 * post.log_evidence_se < 0.5


def test_many_indicators_of_orthogonal_covariates():
    rng, srng = np.random.default_rng(0), at.random.RandomStream(0)
    X = 8 * np.linalg.qr(rng.normal(size=(64, 50)))[0]
    y = X[:, :3] @ [1, -0.5, 0.3] + rng.normal(size=64)
    g = srng.bernoulli(0.1, size=50)
    post = sg.infer(realized={srng.normal(X @ (g * srng.normal(0, 2, size=50)), 1): y}, seed=0)
    off, on = stats.norm.logpdf(X.T @ y / 8, 0, [[1], [np.sqrt(257)]])
    assert_near(post[g], special.expit(on - off + np.log(1 / 9)))
    assert list(post.mode(g[:2])[g[:2]]) == [1, on[1] - off[1] > np.log(9)]


def test_too_many_indicators_are_refused():
    srng = at.random.RandomStream(0)
    b = srng.bernoulli(0.01, size=2000, name="g") * srng.normal(0, 1, size=2000)
    with pytest.raises(sg.TooLarge, match="'g'.*horseshoe"):
        sg.infer(realized={srng.normal(at.dot(regression(2000)[0], b), 1): np.zeros(60)})


def selection(X, y, potential=None):
    """The indicators, and the arguments of `infer`."""
    srng, count = at.random.RandomStream(0), X.shape[1]
    g = srng.bernoulli(0.3, size=count, name="g")
    mean = at.dot(X, g * srng.normal(0, 3, size=count))
    realized = {srng.normal(mean, srng.halfnormal(0, 2)): y}
    potentials = [potential(at, g)] if potential else []
    return g, {"realized": realized, "potentials": potentials, "seed": 0}


@pytest.mark.parametrize(
    "potential",
    [
        lambda xp, g: xp.where(abs(g.sum(-1) - 3) < 1, 0, -np.inf),
        lambda xp, g: xp.where(g[..., 5], -40.0 * abs(g[..., 4] - g[..., 11]), -np.inf),
    ],
    ids=["fixed count", "rare pair and a forced entry"],
)
def test_states_that_single_changes_do_not_reach(potential):
    g, arguments = selection(*(data := regression(12)), potential)
    post, (included, _, log_evidence) = sg.infer(**arguments), enumerated(*data, 3.0, 0, potential)
    assert_near(post[g], included)
    assert post[g].mcse.min() > 1e-5
    assert abs(post.log_evidence - log_evidence) < 5 * post.log_evidence_se < 0.5


def test_an_effect_that_is_never_switched_on_has_an_error():
    srng, X = at.random.RandomStream(0), regression(12)[0][:, ::-1]
    y = X[:, :3] @ [3, -3, 3] + np.random.default_rng(0).normal(size=len(X))
    slopes = (g := srng.bernoulli(0.3, size=12)) * srng.normal(0, 3, size=12)
    realized = {srng.normal(at.dot(X, slopes), srng.halfnormal(0, 2)): y}
    post = sg.infer(realized=realized, potentials=[at.switch(g.sum() > 3, -np.inf, 0)], seed=0)
    assert post[g].mean[3:].max() < 1e-6 < post[slopes].mcse.min()


def test_sets_of_covariates_that_stand_in_for_each_other():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 12))
    X[:, [2, 4]] = (X[:, 0] + X[:, 1])[:, None] - X[:, [3, 5]]
    y = 3 * (X[:, 0] + X[:, 1]) + rng.normal(size=80)
    g, arguments = selection(X, y)
    assert_near(sg.infer(**arguments)[g], enumerated(X, y, 3.0)[0])


def all_equal(xp, g):
    return xp.where((g[..., 1] + g[..., 2] + g[..., 3]) % 3 < 1, 0, -np.inf)


def test_a_constraint_that_holds_the_moves_is_refused():
    X, y = regression(16)
    with pytest.raises(sg.NotConverged, match="singly"):
        sg.infer(**selection(X, y + 3 * X[:, 1], all_equal)[1])


def test_the_sum_takes_over_from_moves_that_fail(monkeypatch):
    monkeypatch.setattr(planner, "_DEAR_SUM", (0, 0))
    failures, sample = [], FiniteScores.with_rare_states

    def spy(self, found):
        failures.append((rows := sample(self, found)).failure)
        return rows

    monkeypatch.setattr(FiniteScores, "with_rare_states", spy)
    X, y = regression(7)
    g, arguments = selection(X, y := y + 3 * X[:, 1], all_equal)
    assert_near(sg.infer(**arguments)[g], enumerated(X, y, 3.0, 0, all_equal)[0])
    assert any(failures)


def test_an_evidence_that_annealing_misses_is_refused(monkeypatch):
    monkeypatch.setattr(method, "log_evidence", lambda *_: (-100.0, 1734.0))
    post = sg.infer(**selection(*regression(12))[1])
    with pytest.raises(sg.NotConverged, match="log evidence.*'g'"):
        _ = post.log_evidence
    assert repr(post)
