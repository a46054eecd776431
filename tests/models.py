"""Models and assertions that several test files share."""

import aeppl_sigma  # noqa: F401

import aesara.tensor as at
import numpy as np
from scipy.special import softmax

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
SIGMA = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def schools(centred):
    srng = at.random.RandomStream(0)
    mu, tau = srng.normal(0, 5, name="mu"), srng.halfcauchy(0, 5, name="tau")
    theta = srng.normal(mu, tau, size=8) if centred else mu + tau * srng.normal(0, 1, size=8)
    return srng.normal(theta, SIGMA, name="y"), theta


def radon(data):
    srng = at.random.RandomStream(0)
    mu, beta = srng.normal(0, 10, name="mu"), srng.normal(0, 10, name="beta")
    tau, sigma = srng.halfnormal(0, 1, name="tau"), srng.halfnormal(0, 1, name="sigma")
    alpha = srng.normal(mu, tau, size=85, name="alpha")
    return srng.normal(
        alpha[data["county_idx"] - 1] + beta * data["floor_measure"], sigma, name="y"
    )


def moments_on(grid, log_weights):
    weights = softmax(log_weights, -1)
    mean = (weights * grid).sum(-1)
    return mean, np.sqrt((weights * grid**2).sum(-1) - mean**2)


def assert_evidence(posterior, truth):
    """Within three stated errors, which are within the default tolerance."""
    assert abs(posterior.log_evidence - truth) <= 3 * posterior.log_evidence_se <= 0.09


def assert_mean(marginal, truth):
    """As `assert_evidence`, for every entry."""
    assert np.all(np.abs(marginal.mean - truth) <= 3 * marginal.mcse), (marginal, marginal.mcse)
    assert np.all(marginal.mcse <= 0.03 * marginal.sd)
