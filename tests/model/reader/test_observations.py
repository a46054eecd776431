"""Observed transforms, clips, mixtures and rearrangements, against SciPy."""

from aeppl_sigma import ModelError
from aeppl_sigma.backend.evaluator import Evaluator

import aesara.tensor as at
import numpy as np
import pytest
from aeppl.dists import switching_process
from aesara.ifelse import ifelse
from numpy.testing import assert_allclose
from scipy import special, stats

from tests.model.reader.densities import latents, log_joint, read, value_at

N = stats.norm.logpdf
Y = np.array([0.3, 1.2, 0.7])


@pytest.fixture
def srng():
    return at.random.RandomStream(0)


@pytest.mark.parametrize(
    "forward, inverse",
    [
        (lambda x: 2 - 3 * x, lambda y: (2 - y) / 3),
        (lambda x: x + x, lambda y: y / 2),
        (lambda x: 3 * x - (x + 1) / 2, lambda y: (y + 0.5) / 2.5),
        (lambda x: at.exp(x) + at.exp(x) - 2, lambda y: np.log(y / 2 + 1)),
        (lambda x: x / 4, lambda y: 4 * y),
        (lambda x: 2 / x, lambda y: 2 / y),
        (lambda x: at.log(x), np.exp),
        (lambda x: at.log1p(x), np.expm1),
        (lambda x: at.sqrt(x), np.square),
        (lambda x: x * x, np.sqrt),
        (lambda x: x**3, np.cbrt),
        (lambda x: 2**x / 8, lambda y: np.log2(8 * y)),
        (lambda x: at.exp(x[::-1] * [1, 2, 3]) / 9, lambda y: (np.log(9 * y) / [1, 2, 3])[::-1]),
    ],
)
def test_transforms_of_a_variable_with_a_child(srng, forward, inverse):
    x = srng.gamma(2, 3, size=3, name="x")
    model = read({forward(x): Y, srng.normal(x, 1): Y})
    slopes = abs(inverse(Y + 1e-6) - inverse(Y - 1e-6)) / 2e-6
    own = stats.gamma.logpdf(inverse(Y), 2, scale=1 / 3) + np.log(slopes)
    assert_allclose(log_joint(model), own.sum() + N(Y, inverse(Y)).sum(), rtol=1e-7)
    assert_allclose(value_at(model, model.translate(x)), inverse(Y))


def test_other_operands_may_be_latents(srng):
    mu, sigma = srng.normal(name="mu"), srng.halfnormal(name="sigma")
    theta = srng.gamma(2, 1, size=3, name="theta")
    for y in (mu + theta + sigma * srng.normal(size=3), srng.normal(size=3) * sigma + theta + mu):
        point = {"mu": 0.2, "sigma": 1.5, "theta": Y + 1}
        prior = N(0.2) + stats.halfnorm.logpdf(1.5) + stats.gamma.logpdf(Y + 1, 2).sum()
        assert_allclose(log_joint(read({y: Y}), point), prior + 3 * N(0, 1.2, 1.5))


def test_keys_that_share_their_draws(srng):
    a, b = srng.normal(0, 1), srng.normal(0, 2)
    truth = stats.multivariate_normal([0, 0], [[5, -3], [-3, 5]]).logpdf([1, 2])
    assert_allclose(log_joint(read({a + b: 1, a - b: 2})), truth)
    assert_allclose(log_joint(read({at.stack([a + b, a - b]): [1, 2]})), truth)


def test_shifted_and_exponentiated_vectors(srng):
    cov = np.eye(3) + 0.5
    logpdf = stats.multivariate_normal(Y, cov).logpdf
    assert_allclose(log_joint(read({1 + srng.multivariate_normal(Y, cov): Y})), logpdf(Y - 1))
    model = read({at.exp(srng.multivariate_normal(Y, cov)): Y})
    assert_allclose(log_joint(model), logpdf(np.log(Y)) - np.log(Y).sum())


def test_a_square_matrix_times_normal_noise(srng):
    root = np.array([[1.0, 0, 0], [0.5, 2, 0], [-1, 0.3, 1]])
    logpdf = stats.multivariate_normal(1 + root @ Y, 4 * root @ root.T).logpdf
    noise = srng.normal(Y, 2, name="noise")
    model = read({1 + at.dot(root, noise): -Y})
    assert_allclose(log_joint(model), logpdf(-Y))
    assert_allclose(value_at(model, model.translate(noise)), np.linalg.solve(root, -Y - 1))
    rows = 1 + (Y + 2 * srng.normal(size=(2, 3))).dot(root.T)
    assert_allclose(log_joint(read({rows: [Y, -Y]})), logpdf([Y, -Y]).sum())


def test_a_transform_with_gaps_and_off_its_support(srng):
    y = at.exp(srng.laplace(0, 1, size=3))
    model = read({y: [2, None, 1]})
    assert_allclose(log_joint(model), stats.laplace.logpdf(np.log([2, 1])).sum() - np.log(2))
    assert log_joint(read({y: [2, -1, 1]})) == -np.inf


@pytest.mark.parametrize(
    "clip", [lambda x: at.clip(x, 0.3, 1.2), lambda x: at.minimum(1.2, at.switch(x < 0.3, 0.3, x))]
)
def test_censoring(srng, clip):
    x = srng.normal(1, 2, size=3, name="x")
    law = stats.norm(1, 2)
    assert_allclose(
        log_joint(read({clip(x): Y})), law.logcdf(0.3) + law.logsf(1.2) + law.logpdf(0.7)
    )
    model = read({clip(x): Y, srng.normal(x, 1): Y})
    exact = np.array([-1, 2, 0.7])
    expected = law.logpdf(exact).sum() + N(Y, exact).sum() + law.logpdf(5)
    assert_allclose(log_joint(model, {"x (exact value)": [-1, 2, 5]}), expected)


def test_thresholds_rounding_and_folding(srng):
    x, law = srng.normal(1, 2, size=2, name="x"), stats.norm(1, 2)
    assert_allclose(log_joint(read({x > 3: [1, 0]})), law.logsf(3) + law.logcdf(3))
    assert_allclose(log_joint(read({at.floor(x): [0, 0]})), 2 * np.log(0.5 - law.cdf(0)))
    model = read({abs(x): [1, 2], srng.normal(x, 1): [0.5, 0.5]})
    both = [law.logpdf(v) + N(0.5, v) for v in (np.array([1, 2]), np.array([-1, -2]))]
    assert_allclose(log_joint(model), np.logaddexp(*both).sum())


def test_rearrangements(srng):
    means = np.arange(6.0).reshape(2, 3)
    x, w = srng.normal(means, 1, name="x"), srng.exponential(2, size=2, name="w")
    data = np.array([[0.5, 1, 4], [2, 2, 7]])
    every = N(data, means).sum()
    assert_allclose(log_joint(read({x.T: data.T})), every)
    assert_allclose(log_joint(read({x.ravel(): data.ravel()})), every)
    assert_allclose(log_joint(read({x[0]: data[0], x[1, ::-1]: data[1, ::-1]})), every)
    assert_allclose(log_joint(read({2 * x[0]: 2 * data[0], x[1]: data[1]})), every - 3 * np.log(2))
    assert_allclose(log_joint(read({x[:, 1]: data[:, 1]})), N(data, means)[:, 1].sum())
    joined = at.concatenate([w, x.ravel()]) + np.arange(8)
    model = read({joined: np.r_[1, np.nan, data.ravel()] + np.arange(8)})
    assert_allclose(log_joint(model), every + stats.expon.logpdf(1, scale=2))
    picked = at.switch(np.array([True, False]), w, x[:, 0])
    assert_allclose(log_joint(read({picked: [1, 1]})), stats.expon.logpdf(1, scale=2) + N(1, 3))


def _mixed(first, second):
    return np.logaddexp(np.log(0.7) + first, np.log(0.3) + second)


@pytest.mark.parametrize(
    "select",
    [
        lambda z, a, b: at.stack([a, b])[z, at.arange(3)],
        lambda z, a, b: at.stack([a, b], axis=1)[at.arange(z.shape[0]), z],
        lambda z, a, b: at.stack([b, a])[-1 - z, np.arange(3)],
        lambda z, a, b: at.choose(z, at.stack([a, b])),
        lambda z, a, b: at.switch(z, b, a),
        lambda z, a, b: at.where(at.eq(z, 0), a, b),
        lambda z, a, b: z * b + (1 - z) * a,
        lambda z, a, b: at.switch(z, b - 1, a - 1) + 1,
        lambda z, a, b: switching_process([a, b], z),
        lambda z, a, b: at.take_along_axis(at.stack([a, b]), z[None], 0)[0],
    ],
)
def test_vector_mixtures(srng, select):
    z = srng.bernoulli(0.3, size=3, name="z")
    a, b = srng.normal(-1, 1, size=3, name="a"), srng.gamma(2, 1, size=3, name="b")
    model = read({select(z, a, b): Y})
    assert list(latents(model)) == ["z"]
    assert_allclose(log_joint(model), _mixed(N(Y, -1), stats.gamma.logpdf(Y, 2)).sum())


@pytest.mark.parametrize(
    "select",
    [
        lambda z, a, b: at.stack([a, b])[z],
        lambda z, a, b: ifelse(z, b, a),
        lambda z, a, b: at.switch(z, b, a),
    ],
)
@pytest.mark.parametrize("size", [(), (3,)])
def test_mixtures_with_one_index(srng, select, size):
    y = select(srng.bernoulli(0.3), srng.normal(-1, 1, size=size), srng.normal(2, 3, size=size))
    data = Y if size else 0.4
    assert_allclose(log_joint(read({y: data})), _mixed(N(data, -1).sum(), N(data, 2, 3).sum()))


def test_nested_mixtures_and_components_in_one_draw(srng):
    z = srng.categorical([0.2, 0.3, 0.5], size=3)
    a, b, c = (srng.normal(mean, 1, size=3) for mean in (0, 1, 2))
    truth = special.logsumexp(N(Y[:, None], [0, 1, 2]), b=[0.2, 0.3, 0.5], axis=1).sum()
    nested = at.switch(at.eq(z, 0), a, at.switch(at.eq(z, 1), b, c))
    table = srng.normal([0, 1, 2], 1, size=(3, 3))[np.arange(3), z]
    assert_allclose([log_joint(read({y: Y})) for y in (nested, table)], truth)


def test_mvnormal_components(srng):
    z, data = srng.bernoulli(0.3, size=3), np.c_[Y, -Y]
    laws = [([0, 0], np.eye(2)), ([1, -1], np.eye(2) + 0.5)]
    a, b = (srng.multivariate_normal(*law, size=3) for law in laws)
    truth = _mixed(*(stats.multivariate_normal(*law).logpdf(data) for law in laws)).sum()
    for y in (at.stack([a, b])[z, at.arange(3)], at.switch(z[:, None], b, a)):
        assert_allclose(log_joint(read({y: data})), truth)


def test_zero_inflation(srng):
    z, counts, data = srng.bernoulli(0.3, size=3), srng.poisson(2, size=3), np.array([0, 2, 1])
    truth = np.log(0.7 * (data == 0) + 0.3 * stats.poisson.pmf(data, 2)).sum()
    stacked = at.stack([at.zeros_like(counts), counts])[z, at.arange(3)]
    for y in (z * counts, at.switch(z, counts, 0), stacked):
        assert_allclose(log_joint(read({y: data})), truth)


def test_a_component_with_another_child(srng):
    a, b = srng.normal(0, 1, name="a"), srng.normal(3, 1)
    model = read({at.switch(srng.bernoulli(0.3), b, a): 0.4, srng.normal(a, 1): 2.0})
    grid = np.linspace(-8, 8, 81)
    total = special.logsumexp([log_joint(model, {"a (unselected)": v}) for v in grid]) + np.log(0.2)
    assert_allclose(total, _mixed(N(0.4) + N(2, 0.4), N(0.4, 3) + N(2, 0, 2**0.5)))


def test_impossible_data_do_not_reach_a_lookup(srng):
    z = srng.bernoulli(0.3)
    shifted = z + 1
    child = srng.normal(at.as_tensor([0.0, 1.0, 2.0])[shifted] + at.as_tensor([0.0, 1.0])[z], 1)
    assert_allclose(log_joint(read({shifted: 2, child: 3})), np.log(0.3) + N(0))
    assert log_joint(read({shifted: 7, child: 3})) == -np.inf


def test_functions_of_finite_latents(srng):
    a, b = srng.bernoulli(0.1, name="a"), srng.bernoulli(0.3, name="b")
    assert_allclose([np.exp(log_joint(read({a + b: k}))) for k in range(4)], [0.63, 0.34, 0.03, 0])
    assert_allclose([np.exp(log_joint(read({a + a: k}))) for k in range(3)], [0.9, 0, 0.1])
    assert_allclose(np.exp(log_joint(read({a | b: 1}))), 0.37)
    assert_allclose(np.exp(log_joint(read({srng.bernoulli(0.5, size=3).sum(): 1}))), 3 / 8)
    assert_allclose(np.exp(log_joint(read({at.as_tensor([0.5, 2.5])[a]: 2.5}))), 0.1)
    assert_allclose(np.exp(log_joint(read({at.stack([a + b, a * b]): [None, 1]}))), 0.03)
    count = a + srng.poisson(2)
    assert_allclose(np.exp(log_joint(read({count: 2}))), stats.poisson.pmf([2, 1], 2) @ [0.9, 0.1])


@pytest.mark.parametrize("seed", range(24))
def test_functions_beside_their_observed_arguments(srng, seed):
    rng = np.random.default_rng(seed)
    a, b = srng.bernoulli([0.1, 0.6]), srng.binomial(2, [0.3, 0.8])
    keys = [a, b, a | b, a + b, a < b, 0.5 * b, a[::-1], at.stack([a[0], b[1] / 4]), b.cumsum()]
    keys += [at.switch(a, b, 1), 1 - a, a * b]
    keys = [keys[i] for i in rng.permutation(len(keys))[:4]]
    states = np.reshape(list(np.ndindex(2, 2, 3, 3)), (-1, 2, 2))
    weights = stats.binom.pmf(states, [[1], [2]], [[0.1, 0.6], [0.3, 0.8]]).prod((1, 2))
    outcomes = np.array([*map(Evaluator([a, b], keys), *states.swapaxes(0, 1))], float)
    data = outcomes[rng.integers(len(states))].copy()
    data[0, 0] += seed % 4 == 0  # which usually contradicts the others
    data[rng.random(data.shape) < 0.25 * (seed % 2)] = np.nan
    matches = ((outcomes == data) | np.isnan(data)).all((1, 2))
    assert_allclose(np.exp(log_joint(read(dict(zip(keys, data))))), matches @ weights)


def test_a_continuous_draw_beside_its_discrete_functions(srng):
    x = srng.normal(size=3)
    assert_allclose(log_joint(read({x > 0.5: Y > 0.5, x: Y, at.floor(x): Y // 1})), N(Y).sum())
    assert log_joint(read({x > 0.5: Y < 0.5, x: Y})) == -np.inf
    with pytest.raises(ModelError, match="no joint density"):
        read({x: Y, 2 * x: 2 * Y})


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda s: at.sin(s.normal(size=3)), "sin"),
        (lambda s: at.sort(s.normal(size=3)), "Sort"),
        (lambda s: s.normal(name="x") + np.arange(3), "one draw of 'x'"),
        (lambda s: s.normal(size=2, name="x")[[0, 1, 0]], "one draw of 'x'"),
        (lambda s: at.stack([s.normal(), s.normal()])[s.bernoulli(0.5, size=3)], "one draw"),
        (lambda s: at.switch(s.bernoulli(0.5, size=3), s.normal(), s.normal(size=3)), "one draw"),
        (lambda s: at.switch(s.bernoulli(0.5, size=3), (x := s.normal(size=3)), x[::-1]), "same"),
        (lambda s: at.switch((x := s.normal(size=3)) > 0, x, s.normal(size=3)), "index"),
        (lambda s: s.poisson(2, size=3) + s.normal(), "one draw"),
        (lambda s: at.maximum(s.normal(size=3), s.normal(size=3)), "`maximum`"),
        (lambda s: (x := s.normal(size=3)) + at.exp(x), "twice"),
        (lambda s: at.stack([(x := s.normal()), x, s.normal()]), "same draw"),
    ],
)
def test_expressions_without_a_density(srng, make, message):
    with pytest.raises(ModelError, match=message):
        read({make(srng): Y})
