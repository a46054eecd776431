"""`update` and `extend` against a fit of the same model, written for all the data."""

import pickle

import aeppl_sigma as sg

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from aeppl.dists import discrete_markov_chain
from numpy.testing import assert_allclose

MOVES = at.as_tensor([[0.8, 0.1, 0.1], [0.2, 0.7, 0.1], [0.3, 0.3, 0.4]])


@pytest.fixture
def srng():
    return at.random.RandomStream(0)


def hmm(srng, n, x):
    z = sg.markov_chain(lambda z: srng.categorical(MOVES[z]), srng.categorical([0.2, 0.3, 0.5]), n)
    return z, srng.normal(at.as_tensor([-1.0, 0, 2])[z], 1, size=n)


def first_state_emits(srng, n, x):
    first = srng.categorical([0.2, 0.3, 0.5])
    z = at.concatenate(
        [first[None], sg.markov_chain(lambda z: srng.categorical(MOVES[z]), first, n - 1)]
    )
    return z, srng.normal(z + x, np.ones(n))


def aeppl_chain(srng, n, x):
    z, _ = discrete_markov_chain(at.broadcast_to(MOVES, (n, 3, 3)), np.ones(3) / 3, srng=srng)
    return z, srng.normal(z, 1)


def timed_level(srng, n, x):
    z = sg.markov_chain(lambda z, t: srng.normal(0.9 * z + at.sin(t), 0.5), srng.normal(), n)
    return z, srng.normal(z + at.zeros(n), 1)


def driven_scan(srng, n, x):
    z, _ = aesara.scan(lambda u, z: srng.normal(z + u, 1), [x], [srng.normal()])
    return z, z + srng.normal(0, 1, size=x.shape[0])


def random_walk(srng, n, x):
    z = srng.normal(0, 1, size=n).cumsum()
    return z, srng.normal(z + 0.1 * at.arange(n), 1)


def regression(srng, n, x):
    z = srng.normal(0, 1, size=3)
    return z, srng.normal(at.stack([at.ones_like(x), x, x - x.mean()], 1) @ z, 1)


def mixture(srng, n, x):
    z = srng.bernoulli(0.3, size=n)
    return z, at.switch(z, srng.normal(x, 1, size=n), srng.normal(0, 2, size=n))


MODELS = [
    hmm,
    first_state_emits,
    aeppl_chain,
    timed_level,
    driven_scan,
    random_walk,
    regression,
    mixture,
]


def fit(build, data, covariate, **options):
    x = at.dvector("x")
    z, y = build(at.random.RandomStream(0), len(data), x)
    post = sg.infer(realized={y: data}, inputs={x: covariate}, **options)
    return post, z, y, x if x in post._call.problem.source.free else None


def assert_same(post, z, other, w):
    assert_allclose(post.log_evidence, other.log_evidence, rtol=1e-10)
    assert_allclose(post[z].mean, other[w].mean, atol=1e-9)
    assert_allclose(post[z].sd, other[w].sd, atol=1e-9)


@pytest.mark.parametrize("build", MODELS)
def test_extend_equals_a_refit(build):
    rng = np.random.default_rng(MODELS.index(build))
    data, covariate = rng.normal(size=(2, 8))
    data[[1, 7]] = np.nan
    post, z, y, x = fit(build, data[:3], covariate[:3])
    before, longer = post.log_evidence, post
    for part in slice(3, 4), slice(4, 8):
        longer = longer.extend({y: data[part]}, x and {x: covariate[part]})
    refit, w, v, _ = fit(build, data, covariate)
    assert_same(longer, z, refit, w)
    assert_same(longer, 2 * y[-1], refit, 2 * v[-1])
    assert post.log_evidence == before and post[y].mean.shape == (3,)


def test_new_groups_and_a_symbolic_size(srng):
    def build(groups):
        g, n = at.lvector("g"), at.lscalar("n")
        effect = srng.normal(srng.normal(), 1, size=groups)
        return effect, srng.normal(effect[g], 1, size=n)

    (effect, y), (all_effects, all_y) = build(3), build(5)
    post = sg.infer(realized={y: [1, 2, 3]}, inputs={"g": [0, 1, 2], "n": 3})
    refit = sg.infer(realized={all_y: [1, 2, 3, 4, 5]}, inputs={"g": [0, 1, 2, 4, 3], "n": 5})
    assert_same(post.extend({y: [4, 5]}, {"g": [4, 3]}), effect, refit, all_effects)
    with pytest.raises(sg.ModelError):
        post.extend({y: [4]}, {"g": [7]})
    with pytest.raises(sg.ModelError, match="'g' grows"):
        post.extend({y: [4]})
    with pytest.raises(sg.ModelError, match="grow together"):
        post.extend({y: [4]}, {"g": [0, 0]})


def test_a_mean_grows_with_its_variable(srng):
    y = srng.normal(srng.normal(), 1, size=(2, 3))
    post = sg.infer(realized={y: np.ones((2, 3))}).extend({y: [4, 4, 4]})
    for key in y.mean(), y.mean(0, keepdims=True), y.var(), y[:, 0].sum() / 3, y.sum() / y.size:
        assert_allclose(post[key].mean, 2)


def test_update_fills_gaps_and_takes_new_variables(srng):
    weights = np.array([1.0, 2, 3])
    mu = srng.normal(0, 1, name="mu")
    y, other = srng.normal(mu * weights, 1, name="y"), srng.normal(mu, 2)
    refit = sg.infer(realized={y: [1, 2, 3], other: 4})
    post = sg.infer(realized={y: [1, np.nan, 3]})
    weights[:] = 0
    assert_same(post.update({"y": [np.nan, 2, 3]}).update({other: 4}), mu, refit, mu)
    assert_same(post.update({y[1]: 2, other: 4}), mu, refit, mu)
    with pytest.raises(sg.ModelError, match="already has other data"):
        post.update({y: [0, 2, 3]})
    with pytest.raises(sg.ModelError, match="given twice"):
        post.update({y: [1, 2, 3], "y": [1, 0, 3]})
    with pytest.raises(sg.ModelError, match="constant array"):
        post.extend({y: [1]})


def test_bad_data_leave_the_posterior_usable(srng):
    rate = srng.gamma(2, 1, name="rate")
    y = srng.poisson(rate, size=1, name="y")
    post = pickle.loads(pickle.dumps(sg.infer(realized={y: [3]})))
    for bad in [-1], [0.5], [np.inf], [[1, 2]], ["one"], at.dscalar(), srng.poisson(1):
        with pytest.raises((sg.ModelError, sg.ImpossibleEvidence)):
            post.extend({"y": bad})
    with pytest.raises(sg.ModelError, match="given twice"):
        sg.infer(realized={y: [3]}).extend({y: 1, "y": 2})
    assert_allclose(post.extend({"y": 5}).extend({"y": []})["rate"].mean, 10 / 3)


def test_a_latent_of_size_one_is_ambiguous(srng):
    y = srng.normal(srng.normal(size=1, name="mu"), 1)
    with pytest.raises(sg.ModelError, match="'mu' has the size 1"):
        sg.infer(realized={y: [0]}).extend({y: [1]})


def test_update_of_a_factor_graph():
    graph = sg.FactorGraph()
    for name, states in ("a", ["no", "yes"]), ("b", [5, 3]), ("c", 2):
        graph.add_variable(name, states)
    graph.add_factor(["a", "b", "c"], np.random.default_rng(0).uniform(size=(2, 2, 2)))
    for old in "yes", ["yes", None, "no"]:
        post = sg.infer(graph, realized={"a": old})
        assert_same(post.update({"b": 3}), "c", sg.infer(graph, realized={"a": old, "b": 3}), "c")
        with pytest.raises(sg.ModelError, match="already has other data"):
            post.update({"a": "no"})
    first, second = {"a": sg.likelihood([[1, 2], [5, 1]])}, {"c": sg.likelihood([3, 1])}
    post = sg.infer(graph, realized=first).update({}).update({"b": 5}).update(second)
    assert_same(post, "c", sg.infer(graph, realized={**first, **second, "b": 5}), "c")
