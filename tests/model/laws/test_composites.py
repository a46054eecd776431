"""Mixtures, transforms, censoring and users' own variables against SciPy."""

from aeppl_sigma import ModelError
from aeppl_sigma.backend.evaluator import toposort, value_of
from aeppl_sigma.backend.graphs import constant
from aeppl_sigma.model.laws import (
    Categorical,
    MvNormal,
    Normal,
    PointMass,
    elementwise,
    mixture,
)

import aesara.scalar as aes
import aesara.tensor as at
import numpy as np
import pytest
from aeppl import transforms
from aeppl.logprob import CheckParameterValue, _logprob
from aesara.raise_op import CheckAndRaise
from aesara.tensor import random as r
from aesara.tensor.random.op import RandomVariable
from scipy import special, stats

from tests.model.laws import helpers
from tests.model.laws.helpers import at_values, draws, law, passes


def applied(function, rv):
    """The law of `function(rv)`, followed down the graph as a reader of models does."""
    laws = {rv: law(rv)}
    result = function(rv)
    for node in toposort([result], laws):
        for position, operand in enumerate(node.inputs):
            if operand in laws:
                others = node.inputs[:position] + node.inputs[position + 1 :]
                laws[node.out] = elementwise(node.op.scalar_op, laws[operand], position, others)
    return laws[result]


GAMMA, T, POISSON = stats.gamma(3), stats.t(4, 0.5), stats.poisson(3)
CONTINUOUS = [
    (lambda x: 2 - 3 * x, r.gamma(3, 1), lambda y: GAMMA.sf((2 - y) / 3)),
    (lambda x: x / 4 - 1, r.gamma(3, 1), lambda y: GAMMA.cdf(4 * y + 4)),
    (lambda x: 1 - 2 * x, r.t(4, 0.5), lambda y: T.sf((1 - y) / 2)),
    (lambda x: -x, r.gumbel(0), lambda y: stats.gumbel_l.cdf(y)),
    (lambda x: 2 / x, r.gamma(3, 1), stats.invgamma(3, scale=2).cdf),
    (lambda x: x**-0.5, r.gamma(3, 1), lambda y: GAMMA.sf(y**-2)),
    (lambda x: x**3, r.t(4, 0.5), lambda y: T.cdf(np.cbrt(y))),
    (lambda x: 0.5**x, r.t(4, 0.5), lambda y: T.sf(-np.log2(y))),
    (lambda x: x**2, r.t(4, 0.5), lambda y: T.cdf(y**0.5) - T.cdf(-(y**0.5))),
    (at.square, r.normal(0, 1), stats.chi2(1).cdf),
    (abs, r.normal(1, 1), stats.foldnorm(1).cdf),
    (at.exp, r.normal(0, 1), stats.lognorm(1).cdf),
    (at.exp2, r.t(4, 0.5), lambda y: T.cdf(np.log2(y))),
    (at.expm1, r.t(4, 0.5), lambda y: T.cdf(np.log1p(y))),
    (at.log, r.gamma(3, 1), stats.loggamma(3).cdf),
    (at.log2, r.gamma(3, 1), lambda y: GAMMA.cdf(2**y)),
    (at.log10, r.gamma(3, 1), lambda y: GAMMA.cdf(10**y)),
    (at.log1p, r.gamma(3, 1), lambda y: GAMMA.cdf(np.expm1(y))),
    (at.sqrt, r.gamma(3, 1), lambda y: GAMMA.cdf(y**2)),
    (at.sigmoid, r.t(4, 0.5), lambda y: T.cdf(special.logit(y))),
    (at.softplus, r.t(4, 0.5), lambda y: T.cdf(np.log(np.expm1(y)))),
    (at.tanh, r.normal(0, 1), lambda y: stats.norm.cdf(np.arctanh(y))),
    (at.arctanh, r.uniform(-1, 1), lambda y: (np.tanh(y) + 1) / 2),
    (at.sinh, r.t(4, 0.5), lambda y: T.cdf(np.arcsinh(y))),
    (at.arcsinh, r.t(4, 0.5), lambda y: T.cdf(np.sinh(y))),
    (at.arctan, r.t(4, 0.5), lambda y: T.cdf(np.tan(y))),
    (at.erf, r.normal(0, 0.5), lambda y: stats.norm.cdf(2 * special.erfinv(y))),
]


@pytest.mark.parametrize("function, rv, cdf", CONTINUOUS)
def test_continuous_transforms(function, rv, cdf):
    ours = applied(function, rv)
    sample = draws(ours, (2000,))
    helpers.assert_distributed(sample, cdf)
    y = np.quantile(sample, [0.1, 0.5, 0.9])
    slope = (cdf(y + 1e-6) - cdf(y - 1e-6)) / 2e-6
    np.testing.assert_allclose(np.exp(at_values(ours.log_density, y)), slope, rtol=1e-5)
    np.testing.assert_allclose(np.exp(at_values(ours.log_cdf, y)), cdf(y))
    np.testing.assert_allclose(np.exp(at_values(ours.log_survival, y)), 1 - cdf(y))
    lower, upper = helpers.bounds(ours)
    assert lower <= sample.min() and sample.max() <= upper and passes(ours.checks())
    assert np.all(at_values(ours.log_density, [lower - 1, upper + 1]) == -np.inf)
    helpers.assert_free_density_is_right(ours, lambda y: at_values(ours.log_density, y))


@pytest.mark.parametrize(
    "function, kind",
    [
        (lambda x: x + 1, "integer"),
        (lambda x: 5 - 2 * x, "integer"),
        (lambda x: x * 0.1, "other"),
        (lambda x: abs(x - 2), "integer"),
        (lambda x: (x - 2) ** 2, "integer"),
        (at.log1p, "other"),
        (lambda x: at.clip(x, 1, 4), "integer"),
        (lambda x: at.maximum(at.minimum(x, 4.5), 1.5), "other"),
    ],
)
def test_functions_of_a_count(function, kind):
    ours = applied(function, r.poisson(3))
    images = value_of(function(constant(np.arange(60))))
    y = np.r_[np.unique(images[:12]), 0.37, -1000]
    mass = POISSON.pmf(np.arange(60))
    np.testing.assert_allclose(
        np.exp(at_values(ours.log_density, y)), (y[:, None] == images) @ mass
    )
    np.testing.assert_allclose(np.exp(at_values(ours.log_cdf, y)), (y[:, None] >= images) @ mass)
    assert ours.support().kind == kind
    lower, upper = helpers.bounds(ours)
    assert lower <= images.min() and images.max() <= upper
    helpers.assert_distributed(draws(ours, (2000,)), lambda y: (y[:, None] >= images) @ mass)


def test_a_function_that_is_not_defined_everywhere_has_no_law():
    assert applied(at.log, r.normal()) is None
    assert applied(at.sin, r.normal()) is None
    assert not passes(applied(at.sqrt, r.uniform(-1, 1)).checks())


def test_censoring_puts_the_tails_on_the_bounds():
    truth = stats.norm(1, 2)
    expected = [-np.inf, truth.logcdf(0), truth.logpdf(1), truth.logsf(90), -np.inf]
    ours = applied(lambda x: at.clip(x, 0, 90), r.normal(1, 2))
    np.testing.assert_allclose(at_values(ours.log_density, [-1, 0, 1, 90, 91]), expected)
    doubled = applied(lambda x: 2 * at.maximum(x, 0), r.normal(1, 2))
    expected = [truth.logcdf(0), truth.logpdf(1) - np.log(2)]
    np.testing.assert_allclose(at_values(doubled.log_density, [0, 2]), expected)


@pytest.mark.parametrize("function, start", [(at.floor, 0), (at.round, -0.5), (at.ceil, -1)])
def test_rounding(function, start):
    ours, k = applied(function, r.gamma(3, 1)), np.arange(-1, 40)
    expected = GAMMA.sf(k + start) - GAMMA.sf(k + start + 1)
    np.testing.assert_allclose(np.exp(at_values(ours.log_density, k)), expected)
    assert helpers.bounds(ours)[0] <= k[expected > 0][0]
    helpers.assert_distributed(draws(ours, (2000,)), lambda k: GAMMA.cdf(k + start + 1))


def test_maps_of_a_normal_vector():
    cov, x = np.array([[2, 0.5], [0.5, 1]]), np.array([0.3, 2.0])
    base, factor = MvNormal([0, 1], cov), np.array([2.0, -3.0])
    scaled = elementwise(
        aes.mul, elementwise(aes.add, base, 1, [constant(1)]), 0, [constant(factor)]
    )
    truth = stats.multivariate_normal(factor * [1, 2], cov * np.outer(factor, factor))
    assert isinstance(scaled, MvNormal)
    assert at_values(scaled.log_density, x) == pytest.approx(truth.logpdf(x))
    expected = stats.multivariate_normal([0, 1], cov).logpdf(np.log(x)) - np.log(x).sum()
    assert at_values(elementwise(aes.exp, base, 0, []).log_density, x) == pytest.approx(expected)


def test_one_family_collapses():
    index = constant([0, 1, -1, 2, -3])
    ours = mixture(index, [Normal(0, 1), Normal(5, 1), Normal(9, 2)])
    assert isinstance(ours, Normal)
    expected = stats.norm([0, 5, 9, 9, 0], [1, 1, 2, 2, 1]).logpdf(1)
    np.testing.assert_allclose(at_values(ours.log_density, 1), expected)
    vectors = mixture(
        constant([1, 0]), [MvNormal([0, 0], np.eye(2)), MvNormal([1, 2], 4 * np.eye(2))]
    )
    expected = [stats.norm([1, 2], 2).logpdf(0).sum(), 2 * stats.norm.logpdf(0)]
    np.testing.assert_allclose(at_values(vectors.log_density, [0, 0]), expected)


def test_different_families():
    ours = mixture(constant([True, False]), [law(r.t(4, 0.5)), law(r.gamma(3, 1))])
    np.testing.assert_allclose(at_values(ours.log_density, 2), [GAMMA.logpdf(2), T.logpdf(2)])
    np.testing.assert_allclose(value_of(ours.moments()[0]), [3, 0.5])
    again = ours.with_params(ours.params)
    for sample, truth in zip(draws(again, (2000, 2)).T, (GAMMA, T)):
        helpers.assert_distributed(sample, truth.cdf)
    uneven = mixture(constant([0, 1]), [Categorical([0.5, 0.5]), Categorical([0.1, 0.2, 0.7])])
    np.testing.assert_allclose(np.exp(at_values(uneven.log_density, 2)), [0, 0.7])
    with pytest.raises(ModelError):
        mixture(constant(0), [Normal(0, 1), MvNormal([0], [[1]])])


def test_a_point_mass_outweighs_a_density_but_not_a_count():
    index, y = constant([0, 1]), [[0.0], [1.0]]
    slab = np.exp(at_values(mixture(index, [PointMass(0), Normal(0, 1)]).log_density, y))
    np.testing.assert_allclose(slab, [[1, 0], [0, stats.norm.pdf(1)]])
    inflated = mixture(index, [PointMass(0), law(r.poisson(3))])
    expected = [[1, POISSON.pmf(0)], [0, POISSON.pmf(1)]]
    np.testing.assert_allclose(np.exp(at_values(inflated.log_density, y)), expected)
    assert inflated.support().kind == "integer"


class MaxwellRV(RandomVariable):
    name, ndim_supp, ndims_params, dtype = "maxwell", 0, [0], "floatX"

    def rng_fn(self, rng, scale, size):
        return stats.maxwell.rvs(scale=scale, size=size, random_state=rng)


@_logprob.register
def _maxwell_logprob(op: MaxwellRV, values, rng, size, dtype, scale, **kwargs):
    (x,) = values
    score = at.log(np.sqrt(2 / np.pi) * x**2 / scale**3) - x**2 / (2 * scale**2)
    return CheckParameterValue("scale > 0")(at.switch(x > 0, score, -np.inf), at.all(scale > 0))


transforms.create_default_transformed_rv_op(MaxwellRV(), transforms.LogTransform())


def test_a_users_own_variable():
    ours, truth = law(MaxwellRV()(10)), stats.maxwell(scale=10)
    assert at_values(ours.log_density, 3.0) == pytest.approx(truth.logpdf(3))
    assert helpers.bounds(ours) == (0, np.inf)
    helpers.assert_distributed(draws(ours, (2000,)), truth.cdf)
    value, score = (value_of(x) for x in ours.from_free(constant(2.0)))
    assert score == pytest.approx(truth.logpdf(value) + 2)
    bad = law(MaxwellRV()([10, -1]))
    graph = bad.log_density(constant(3.0))
    assert not any(isinstance(node.op, CheckAndRaise) for node in toposort([graph]))
    assert value_of(graph) == pytest.approx([truth.logpdf(3), -np.inf])
    assert passes(ours.checks()) and not passes(bad.checks())
