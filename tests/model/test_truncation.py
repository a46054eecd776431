import pickle

import aeppl_sigma as sg
from aeppl_sigma.backend.evaluator import value_of

import aeppl
import aesara
import aesara.tensor as at
import numpy as np
import pytest
from aeppl.transforms import DEFAULT_TRANSFORM, TransformValuesRewrite
from scipy import special, stats

from tests.model.laws import helpers
from tests.model.laws.helpers import at_values, law


@pytest.fixture
def srng():
    return at.random.RandomStream(0)


@pytest.mark.parametrize(
    "lower, upper", [(0, None), (None, -3), (-1, 2), (80, None), (-101, -100), (1, 1.0001)]
)
def test_a_normal_in_any_tail(srng, lower, upper):
    x = sg.truncated(srng.normal(1, 2, size=2000), lower, upper)
    a, b = (-np.inf if lower is None else lower), (np.inf if upper is None else upper)
    truth = stats.truncnorm((a - 1) / 2, (b - 1) / 2, 1, 2)
    helpers.assert_distributed(value_of(x), truth.cdf)
    points = np.r_[truth.ppf([0.1, 0.9]), a - 1, b + 1]
    np.testing.assert_allclose(at_values(law(x).log_density, points), truth.logpdf(points))
    np.testing.assert_allclose(np.exp(at_values(law(x).log_cdf, points)), truth.cdf(points), 1e-6)
    helpers.assert_free_density_is_right(law(x), truth.logpdf)


@pytest.mark.parametrize("lower, upper", [(1, 400), (2, 4), (1.5, 3.5), (300, 400), (0, 0)])
def test_a_count_in_any_tail(srng, lower, upper):
    x = sg.truncated(srng.poisson(20, size=2000), lower, upper)
    k = np.arange(402)
    inside = (k >= lower) & (k <= upper)
    expected = special.log_softmax(np.where(inside, stats.poisson(20).logpmf(k), -np.inf))
    np.testing.assert_allclose(at_values(law(x).log_density, k), expected, atol=1e-9)
    assert helpers.bounds(law(x)) == (k[inside][0], k[inside][-1])
    helpers.assert_distributed(value_of(x), lambda x: np.exp(expected).cumsum()[x])


def test_bounds_broadcast_nest_and_may_be_infinite(srng):
    lower, upper = np.array([-np.inf, 0, -np.inf, 0]), np.array([np.inf, np.inf, 1, 1])
    x = sg.truncated(sg.truncated(srng.normal(), lower), upper=upper)
    truth = stats.truncnorm(lower, upper)
    assert value_of(x).shape == (4,)
    np.testing.assert_allclose(at_values(law(x).log_density, 0.5), truth.logpdf(0.5))
    value, score = (value_of(part) for part in law(x).from_free(at.constant(np.zeros(4))))
    np.testing.assert_allclose(value, [0, 1, 0, 0.5])
    np.testing.assert_allclose(score, truth.logpdf(value) + np.log([1, 1, 1, 0.25]))


def test_a_function_draws_afresh_and_independently(srng):
    base = srng.normal(size=500)
    pair = [sg.truncated(base, -9), sg.truncated(base, -9)]
    draw = aesara.function([], pair, mode=aesara.Mode("py", "fast_run"))
    correlations = np.corrcoef([*draw(), *pickle.loads(pickle.dumps(draw))()])
    assert np.abs(correlations - np.eye(4)).max() < 0.2


def test_stock_aeppl_scores_and_transforms_it(srng):
    x, truth = sg.truncated(srng.gamma(3, 2, name="x"), upper=1), stats.gamma(3, scale=0.5)
    logp, (value,) = aeppl.joint_logprob(x)
    expected = truth.logpdf(0.5) - truth.logcdf(1)
    assert value_of(logp, {value: np.array(0.5)}) == pytest.approx(expected)
    rewrite = TransformValuesRewrite({x: DEFAULT_TRANSFORM})
    logp, (free,) = aeppl.joint_logprob(x, extra_rewrites=rewrite)
    assert value_of(logp, {free: np.array(0.0)}) == pytest.approx(expected + np.log(0.25))


def test_what_cannot_be_truncated_is_refused(srng):
    for rv, lower, upper in [
        (srng.normal() + 1, 0, 1),
        (srng.normal(), 2, 1),
        (srng.dirichlet([1, 1]), 0, 1),
        (srng.vonmises(0, 1), 0, 1),
    ]:
        with pytest.raises(sg.ModelError):
            sg.truncated(rv, lower, upper)
    with pytest.raises(sg.ModelError, match="no probability"):
        value_of(sg.truncated(srng.gamma(1, 1), upper=-1))
