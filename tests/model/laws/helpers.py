"""What the tests of laws share."""

from aeppl_sigma.backend.evaluator import value_of
from aeppl_sigma.backend.graphs import constant
from aeppl_sigma.model.laws import law_of

import numpy as np
from scipy import stats


def law(rv):
    return law_of(rv.owner.op, rv.owner.inputs[3:])


def at_values(method, x):
    return value_of(method(constant(x)))


def draws(law, shape, seed=0):
    return law.draw(np.random.default_rng(seed), [value_of(p) for p in law.params], shape)


def passes(checks):
    return all(np.all(value_of(check.holds)) for check in checks)


def bounds(law):
    support = law.support()
    lower = -np.inf if support.lower is None else value_of(support.lower)
    return lower, np.inf if support.upper is None else value_of(support.upper)


def assert_distributed(sample, cdf):
    """A Kolmogorov bound that also holds, conservatively, for discrete laws."""
    points = np.unique(sample)[:: max(1, len(np.unique(sample)) // 100)]
    empirical = np.searchsorted(np.sort(sample), points, side="right") / len(sample)
    assert np.abs(empirical - cdf(points)).max() < stats.kstwo(len(sample)).isf(1e-4)


def assert_free_density_is_right(law, log_density):
    """`from_free` agrees with `log_density` and the slope of its own map, around its guess."""
    centre, spread = (value_of(x) for x in law.guess())
    assert np.isfinite(centre) and 0 < spread < np.inf
    free = centre + spread * np.linspace(-1.9, 2, 7)
    value, scored = (value_of(x) for x in law.from_free(constant(free)))
    above, below = (value_of(law.from_free(constant(free + h))[0]) for h in (1e-4, -1e-4))
    slope = np.abs(above - below) / 2e-4
    np.testing.assert_allclose(scored, log_density(value) + np.log(slope), atol=1e-5)
    assert scored[3] + np.log(spread) > -4, "the guess misses the mass"
