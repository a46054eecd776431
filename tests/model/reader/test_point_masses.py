"""Data on a limit that a latent chooses."""

import aeppl_sigma as sg

import aesara.tensor as at
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

srng = at.random.RandomStream(0)
LIMITS = at.as_tensor([0.3, 1.1, 1.4])


def evidence(key, data):
    return np.exp(sg.infer(realized={key: data}).log_evidence)


def test_a_point_mass_outweighs_the_density_of_another_state():
    z = srng.bernoulli(0.25, size=4)
    post = sg.infer(realized={at.maximum(srng.normal(size=4), LIMITS[z]): [0.3, 1.1, 2, np.nan]})
    expected = 0.75 * norm.cdf(0.3) * 0.25 * norm.cdf(1.1) * norm.pdf(2)
    assert_allclose(np.exp(post.log_evidence), expected)
    assert_allclose(post[z].mean, [0, 1, 0.25, 0.25])


def test_a_shift_moves_the_point_mass():
    key = at.maximum(srng.normal(size=2), 0) + LIMITS[srng.bernoulli(0.25, size=2)]
    expected = 0.25 * 0.5 * (0.75 * norm.pdf(1.7) + 0.25 * norm.pdf(0.9))
    assert_allclose(evidence(key, [1.1, 2]), expected)


def test_a_state_that_other_data_rule_out_claims_nothing():
    key = at.maximum(srng.normal(size=2), LIMITS[srng.bernoulli(0.25)])
    assert_allclose(evidence(key, [0.3, 1.1]), 0.75 * norm.cdf(0.3) * norm.pdf(1.1))
    assert_allclose(evidence(key, [2, 1.1]), 0.25 * norm.pdf(2) * norm.cdf(1.1))


def test_a_limit_that_reads_several_entries_is_refused():
    key = at.maximum(srng.normal(), LIMITS[srng.bernoulli(0.5, size=2).sum()])
    with pytest.raises(sg.ModelError, match="one entry of each latent"):
        evidence(key, 1.1)
