from aeppl_sigma.backend.evaluator import Evaluator

import aesara.tensor as at
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from tests.model.closed_forms.harness import Collapsed, log_joint

GROUPS = np.array([0, 1, 1, 0, 1])
EXPOSURE = np.array([0.5, 1, 2, 1.5, 3])
COUNTS = np.array([1, 3, np.nan, 2, 5])
REALS = np.array([0.4, 1.3, 0.8, np.nan, 2.5])

PRIORS = {
    "beta": lambda s: s.beta([2, 3], 1.5, name="x"),
    "uniform": lambda s: s.uniform(0, 1, size=2, name="x"),
    "gamma": lambda s: s.gamma([2, 3], 1.5, name="x"),
    "exponential": lambda s: s.exponential(2, size=2, name="x"),
    "inverse gamma": lambda s: s.invgamma([5, 6], 1.5, name="x"),
}
PAIRS = {
    "bernoulli": ("beta", lambda s, x: s.bernoulli(x), COUNTS % 2),
    "binomial": ("uniform", lambda s, x: s.binomial([3, 4, 5, 6, 7], x), COUNTS),
    "geometric": ("beta", lambda s, x: s.geometric(x), COUNTS),
    "negative binomial": ("beta", lambda s, x: s.negative_binomial(2.5, x), COUNTS),
    "poisson": ("gamma", lambda s, x: s.poisson(EXPOSURE * x), COUNTS),
    "exponential": ("exponential", lambda s, x: s.exponential(EXPOSURE / x), REALS),
    "exponential scale": ("inverse gamma", lambda s, x: s.exponential(x), REALS),
    "gamma": ("gamma", lambda s, x: s.gamma(2.5, x * EXPOSURE), REALS),
    "precision": ("gamma", lambda s, x: s.normal(EXPOSURE, x**-0.5), REALS),
    "precision by root": ("gamma", lambda s, x: s.normal(1, 2 / at.sqrt(x)), REALS),
    "variance": ("inverse gamma", lambda s, x: s.normal(1, at.sqrt(x / EXPOSURE)), REALS),
}


@pytest.mark.parametrize("name", PAIRS)
def test_pairs_match_quadrature(name):
    prior, child, data = PAIRS[name]
    srng = at.random.RandomStream(0)
    x = PRIORS[prior](srng)
    found = Collapsed({child(srng, x[GROUPS]): data})
    assert found.methods == ["conjugate update"]

    density = Evaluator([*found.values, found.model.translate(x)], [log_joint(found.model)])
    free, step = np.linspace(-20, 20, 401, retstep=True)
    bounded = prior in ("beta", "uniform")
    points = special.expit(free) if bounded else np.exp(free)
    widths = step * points * (1 - points if bounded else 1)
    # The two entries are independent, so each is integrated with the other held at one half.
    total, moments = density(*found.values.values(), np.full(2, 0.5))[0], []
    for entry in np.eye(2, dtype=bool):
        logs = [density(*found.values.values(), np.where(entry, p, 0.5))[0] for p in points]
        weights = np.exp(logs - density(*found.values.values(), np.full(2, 0.5))[0]) * widths
        mean = np.average(points, weights=weights)
        moments.append([mean, np.average((points - mean) ** 2, weights=weights)])
        total = total + np.log(weights.sum())
    assert_allclose(found.log_evidence(), total, rtol=1e-9)
    assert_allclose(np.transpose(found.moments(x)), moments, rtol=1e-8)
    assert_allclose(found.moments(3 * x[1]), np.multiply(moments[1], [3, 9]), rtol=1e-8)
    (draws,) = found.draws(10_000).values()
    means, variances = np.transpose(moments)
    assert np.all(abs(draws.mean(0) - means) < 0.04 * np.sqrt(variances))


def test_the_posterior_message_is_the_prior_plus_the_likelihood():
    srng = at.random.RandomStream(0)
    found = Collapsed({srng.poisson(EXPOSURE * PRIORS["gamma"](srng)[GROUPS]): COUNTS})
    message = found.conditionals[0].message.eval(found.values)
    assert message.family.name == "gamma"
    assert_allclose(message.parameter.data, [[1 + 3, -1.5 - 2], [2 + 8, -1.5 - 4]])


def test_rows_of_a_dirichlet_matrix():
    srng, alpha = at.random.RandomStream(0), np.array([[1.0, 2, 3], [0.5, 0.5, 4]])
    p = srng.dirichlet(alpha, name="p")
    realized = {
        srng.categorical(p[GROUPS], name="draws"): [2, 0, np.nan, 2, 1],
        srng.multinomial(5, p[0], size=2, name="tallies"): [[1, 1, 3], [0, 4, 1]],
    }
    found = Collapsed(realized)
    after = alpha + [[1, 5, 6], [1, 1, 0]]
    log_beta = [special.gammaln(a).sum() - special.gammaln(a.sum(1)).sum() for a in (after, alpha)]
    assert_allclose(found.log_evidence(), log_beta[0] - log_beta[1] + np.log(20 * 5))
    expected = [[stats.dirichlet(row).mean(), stats.dirichlet(row).var()] for row in after]
    assert_allclose(found.moments(p), np.swapaxes(expected, 0, 1))


@pytest.mark.parametrize("total", [3.0, 1e15])
def test_hyperparameters_that_remain_may_be_huge(total):
    srng, trials, data = at.random.RandomStream(0), np.arange(10, 16), np.arange(6)
    weight = srng.lognormal(0, 1, name="weight")
    p = srng.beta(0.3 * weight, 0.7 * weight, size=6, name="p")
    found = Collapsed({srng.binomial(trials, p, name="y"): data}, {weight: total})
    assert found.remaining == ["weight"]
    law = stats.betabinom(trials, 0.9, 2.1) if total < 10 else stats.binom(trials, 0.3)
    terms = found.evaluate(*(term.log_values for term in found.result.terms))
    assert_allclose(sum(terms), law.logpmf(data), rtol=1e-11)


def test_the_weights_of_a_mixture_stay():
    srng = at.random.RandomStream(0)
    z = srng.categorical(srng.dirichlet([1, 1], name="w"), size=20, name="z")
    rates = srng.gamma(2, 1, size=2, name="rates")
    assert not Collapsed({srng.poisson(rates[z], name="y"): np.ones(20)}).conditionals
