"""Vector families and batched categoricals against SciPy."""

from aeppl_sigma.backend.evaluator import value_of
from aeppl_sigma.backend.graphs import constant
from aeppl_sigma.model.laws import Categorical, Dirichlet, Multinomial, MvNormal

import numpy as np
import pytest
from scipy import stats

from tests.model.laws.helpers import at_values, draws, passes

MEAN = np.array([1.0, -2.0, 0.5])
COV = np.array([[2, 0.6, -0.3], [0.6, 1, 0.2], [-0.3, 0.2, 0.5]])
ALPHA, P = np.array([0.5, 2, 3]), np.array([0.7, 0.2, 0.1])
MASK = np.array([True, False, True])


def masked(law, x, mask):
    return value_of(law.masked_log_density(constant(x), constant(mask)))


@pytest.mark.parametrize(
    "law, score, mean, variance",
    [
        (MvNormal(MEAN, COV), stats.multivariate_normal(MEAN, COV).logpdf, MEAN, np.diag(COV)),
        (
            Dirichlet(ALPHA),
            stats.dirichlet(ALPHA).logpdf,
            stats.dirichlet.mean(ALPHA),
            stats.dirichlet.var(ALPHA),
        ),
        (Multinomial(9, P), stats.multinomial(9, P).logpmf, 9 * P, 9 * P * (1 - P)),
    ],
)
def test_density_moments_and_draws(law, score, mean, variance):
    sample = draws(law, (20000, 3))
    assert passes(law.checks()) and passes(law.data_checks(constant(sample)))
    expected = [score(x) for x in sample[:5]]
    np.testing.assert_allclose(at_values(law.log_density, sample[:5]), expected)
    np.testing.assert_allclose(masked(law, sample[:5], [True] * 3), expected)
    np.testing.assert_allclose(masked(law, sample[:5], [False] * 3), 0, atol=1e-12)
    np.testing.assert_allclose([value_of(m) for m in law.moments()], [mean, variance])
    np.testing.assert_allclose([sample.mean(0), sample.var(0)], [mean, variance], rtol=0.06)


def test_missing_entries_are_summed_out():
    part = stats.multivariate_normal(MEAN[MASK], COV[MASK][:, MASK]).logpdf([0.3, 0.1])
    assert masked(MvNormal(MEAN, COV), [0.3, np.nan, 0.1], MASK) == pytest.approx(part)
    first = [True, False, False]
    expected = stats.beta(0.5, 5).logpdf(0.2)
    assert masked(Dirichlet(ALPHA), [0.2, 9, 9], first) == pytest.approx(expected)
    expected = stats.binom(9, 0.7).logpmf(4)
    assert masked(Multinomial(9, P), [4, 99, 99], first) == pytest.approx(expected)


def test_values_off_the_support():
    assert at_values(Dirichlet(ALPHA).log_density, [0.2, 0.2, 0.2]) == -np.inf
    assert not passes(Dirichlet(ALPHA).data_checks(constant([0.2, 0.2, 0.2])))
    counts = [[3, 0, 0], [2, 0, 0], [2, 1, 0], [4, 0, -1]]
    assert list(at_values(Multinomial(3, [1, 0, 0]).log_density, counts)) == [0] + [-np.inf] * 3


def test_free_coordinates_of_the_simplex():
    law, free = Dirichlet(ALPHA), np.array([0.3, -1.0])
    value, score = (value_of(x) for x in law.from_free(constant(free)))
    moved = value_of(law.from_free(constant(free + 1e-7 * np.eye(2)))[0])
    log_jacobian = np.linalg.slogdet((moved - value)[:, :2] / 1e-7)[1]
    assert score == pytest.approx(stats.dirichlet(ALPHA).logpdf(value) + log_jacobian, abs=1e-5)
    assert value_of(law.guess()[0]).shape == (2,)
    assert np.isfinite(value_of(law.from_free(constant([-900.0, 900.0]))[1]))


def test_a_singular_covariance_fails_only_the_check_that_a_density_needs():
    checks = MvNormal([0, 0], np.ones((2, 2))).checks()
    assert passes(c for c in checks if not c.singular) and not passes(checks)
    for cov in ([[1, 2], [2, 1]], [[1, 0.5], [0, 1]]):
        assert not passes(c for c in MvNormal([0, 0], cov).checks() if not c.singular)


def test_a_batched_categorical_broadcasts_against_its_value():
    table = np.random.default_rng(0).dirichlet(np.ones(4), size=3)
    rows, values = np.array([[2], [0]]), np.array([3, 0, -1, 4, 1])
    expected = np.where((values >= 0) & (values < 4), np.log(table[rows, values % 4]), -np.inf)
    for p in (table[rows], constant(table)[constant(rows)]):
        np.testing.assert_allclose(at_values(Categorical(p).log_density, values), expected)
    sample = draws(Categorical(table), (20000, 3))
    np.testing.assert_allclose((sample[..., None] == np.arange(4)).mean(0), table, atol=0.015)
