from decimal import Decimal, localcontext
from fractions import Fraction

from aeppl_sigma.ops.kalman.op import (
    KalmanBoundary,
    KalmanDraws,
    KalmanGradient,
    KalmanLikelihood,
    KalmanMoments,
)
from aeppl_sigma.ops.kalman.reference import StateSpace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag

from tests.ops.gaussian_forms import run


def random_chain(rng, steps, d, k, varying, rank=None):
    def covariance(count, size, rank=None):
        root = rng.normal(size=(count, size, size + 2 if rank is None else rank))
        return root @ root.swapaxes(1, 2) / size

    moves, looks = (steps - 1, steps) if varying else (1, 1)
    return StateSpace(
        rng.normal(size=d),
        covariance(1, d, rank)[0],
        rng.normal(size=(moves, d, d)) * 0.5 / np.sqrt(d),
        rng.normal(size=(steps - 1, d)),
        covariance(moves, d, rank),
        rng.normal(size=(looks, k, d)),
        rng.normal(size=(steps, k)),
        covariance(looks, k),
        np.eye(d) + np.tril(rng.normal(size=(d, d)), -1) / d,
        np.eye(d) + np.tril(rng.normal(size=(moves, d, d)), -1) / d,
    )


def dense_posterior(chain, mask):
    """The log likelihood, and the mean and covariance of all states, by one big normal."""
    steps, d = len(chain.data), len(chain.start_mean)

    def spelled(x, count):
        return np.broadcast_to(x, (count, *x.shape[1:]))

    shift = np.zeros((steps * d,) * 2, chain.transition.dtype)
    shift[d:, :-d] = block_diag(*spelled(chain.transition, steps - 1))
    spread = np.linalg.inv(np.eye(steps * d) - shift)
    mean = spread @ np.concatenate([chain.start_mean, chain.drift.ravel()])
    loaded = spread @ block_diag(chain.start_loading, *spelled(chain.loading, steps - 1))
    prior = loaded @ block_diag(chain.start_covariance, *spelled(chain.noise, steps - 1)) @ loaded.T
    seen = np.broadcast_to(mask, chain.data.shape).ravel()
    design = block_diag(*spelled(chain.design, steps))[seen]
    total = design @ prior @ design.T + block_diag(*spelled(chain.data_noise, steps))[seen][:, seen]
    residual, inverse = chain.data.ravel()[seen] - design @ mean, np.linalg.inv(total)
    sign, log_size = np.linalg.slogdet(2 * np.pi * total)
    gain = prior @ design.T @ inverse
    value = -(np.log(sign) + log_size + residual @ inverse @ residual) / 2
    return value, (mean + gain @ residual).reshape(steps, d), prior - gain @ design @ prior


CHAINS = [
    (2, 1, 1, False, None),
    (90, 1, 1, False, None),
    (120, 2, 3, False, None),
    (7, 3, 2, True, None),
    (9, 4, 2, False, 1),
    (5, 3, 1, True, 0),
    (6, 11, 9, True, None),
]
CASES = [(form, *chain) for form in ("native", "numpy") for chain in CHAINS]


@pytest.mark.parametrize(
    ("form", "steps", "d", "k", "varying", "rank"), [*CASES, ("jax", 6, 3, 2, False, 1)]
)
def test_every_op_matches_one_big_normal(form, steps, d, k, varying, rank):
    rng = np.random.default_rng(steps)
    chain = random_chain(rng, steps, d, k, varying, rank)
    # Long chains have few gaps, so that their covariances settle in between.
    mask = rng.random((steps, k)) > (0.3 if steps < 50 else 0.007)
    value, mean, covariance = dense_posterior(chain, mask)
    assert_allclose(run(KalmanLikelihood(), form, *chain, mask), value, rtol=1e-10)

    total, last, root = run(KalmanBoundary(), form, *chain, mask)
    assert_allclose([total, *last], [value, *mean[-1]], rtol=1e-10, atol=1e-9)
    assert_allclose(root.T @ root, covariance[-d:, -d:], atol=1e-9)

    probes = rng.normal(size=(steps if varying else 1, 2, d))
    stacked = block_diag(*np.broadcast_to(probes, (steps, 2, d)))
    means, variances = run(KalmanMoments(True), form, *chain, mask, probes)
    assert_allclose(means.ravel(), stacked @ mean.ravel(), atol=1e-9)
    assert_allclose(variances.ravel(), np.diag(stacked @ covariance @ stacked.T), atol=1e-9)

    t = steps // 2
    _, early_mean, early = dense_posterior(chain, mask & (np.arange(steps) <= t)[:, None])
    means, variances = run(KalmanMoments(False), form, *chain, mask, probes)
    assert_allclose(means[t], (stacked @ early_mean.ravel())[2 * t : 2 * t + 2], atol=1e-9)
    assert_allclose(
        variances[t], np.diag(stacked @ early @ stacked.T)[2 * t : 2 * t + 2], atol=1e-9
    )

    gradients = run(KalmanGradient(), form, *chain, mask, np.array(2.0))
    for name, gradient in zip(chain._fields, gradients):
        step = rng.normal(size=gradient.shape)
        step = step + step.swapaxes(-2, -1) if "noise" in name or "cov" in name else step
        moved = chain._replace(**{name: getattr(chain, name) + 1e-20j * step})
        slope = 2e20 * dense_posterior(moved, mask)[0].imag
        assert_allclose(np.sum(gradient * step), slope, rtol=1e-7, atol=1e-9, err_msg=name)

    noise = np.eye(steps * d).reshape(-1, steps, d)
    draws = run(KalmanDraws(), form, *(x[None] for x in (*chain, mask)), noise)
    spread = (draws - mean).reshape(len(noise), -1)
    assert_allclose(spread.T @ spread, covariance, atol=1e-9)


def exact_trend(start, noise, data_noise, data):
    """A local linear trend in rational arithmetic: its deviance, and the first state's moments."""
    # The last two entries of the state are a copy of the first state.
    move = np.array([[1, 1, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]], object)
    mean, cov = np.zeros(4, object), np.tile(np.eye(2, dtype=int), (2, 2)) * Fraction(start)
    deviance = 0.0
    for datum in data:
        total, error = cov[0, 0] + Fraction(data_noise), Fraction(datum) - mean[0]
        deviance += np.log(2 * np.pi * float(total)) + float(error**2 / total)
        mean = move @ (mean + cov[0] * error / total)
        cov = move @ (cov - np.outer(cov[0], cov[0]) / total) @ move.T
        cov = cov + np.diag([0, 1, 0, 0]) * Fraction(noise)
    return deviance, mean[2:].astype(float), np.diag(cov)[2:].astype(float)


@pytest.mark.parametrize("form", ["native", "numpy"])
def test_a_vague_start_with_precise_data(form):
    start, noise, data_noise = 1e14, 1e-9, 1e-8
    data = 5 + 0.3 * np.arange(12) + 1e-4 * np.random.default_rng(0).normal(size=12)
    chain = StateSpace(
        np.zeros(2),
        start * np.eye(2),
        np.array([[[1.0, 1], [0, 1]]]),
        np.zeros((1, 2)),
        np.diag([0, noise])[None],
        np.array([[[1.0, 0]]]),
        data[:, None],
        np.full((1, 1, 1), data_noise),
        np.eye(2),
        np.eye(2)[None],
    )
    mask = np.ones((1, 1), bool)
    deviance, mean, variance = exact_trend(start, noise, data_noise, data)
    assert_allclose(run(KalmanLikelihood(), form, *chain, mask), -deviance / 2, rtol=1e-9)
    means, variances = run(KalmanMoments(True), form, *chain, mask, np.eye(2)[None])
    assert_allclose(means[0], mean, rtol=1e-10)
    assert_allclose(variances[0], variance, rtol=1e-8)


def long_likelihood(chain, mask):
    """The covariance filter for one datum at each step, in the arithmetic of the arrays."""
    mean, total = chain.start_mean, 0
    cov = chain.start_loading @ chain.start_covariance @ chain.start_loading.T
    for t, datum in enumerate(chain.data[:, 0]):
        if t:
            move, drift, noise, loading = (x[(t - 1) % len(x)] for x in (*chain[2:5], chain[9]))
            mean, cov = move @ mean + drift, move @ cov @ move.T + loading @ noise @ loading.T
        if mask[t, 0]:
            look = chain.design[t % len(chain.design), 0]
            variance = look @ cov @ look + chain.data_noise[t % len(chain.data_noise), 0, 0]
            error, gain = datum - look @ mean, cov @ look / variance
            mean, cov = mean + gain * error, cov - np.outer(gain, look @ cov)
            total -= (variance.ln() + error**2 / variance) / 2
    return total


def vague_chains(steps, sd):
    """Starts that are vague in all or some directions, and a vague jump in the middle."""
    chain = random_chain(np.random.default_rng(0), steps, 3, 1, True)
    chain = chain._replace(transition=np.eye(3) + chain.transition / 3)
    plain = chain._replace(start_covariance=np.eye(3), noise=np.tile(np.eye(3), (steps - 1, 1, 1)))
    jump = chain.loading.copy()
    jump[4, :, 0] *= sd
    return [
        chain._replace(start_covariance=sd**2 * chain.start_covariance),
        plain._replace(start_covariance=np.diag([sd**2, 1, 1])),
        plain._replace(start_loading=chain.start_loading * [sd, 1, sd]),
        plain._replace(loading=jump),
    ]


def check_relative_slopes(chain, mask, gradients):
    """As each entry changes by a share of itself, against differences of 120 digits."""
    rng, long = np.random.default_rng(0), np.vectorize(Decimal)
    with localcontext() as context:
        context.prec, exact, tiny = 120, StateSpace(*map(long, chain)), Decimal("1e-40")
        value = long_likelihood(exact, mask)
        for name, x, gradient in zip(chain._fields, chain, gradients):
            shares = rng.normal(size=x.shape)
            if "noise" in name or "cov" in name:
                shares = shares + shares.swapaxes(-2, -1)
            step = x * shares
            moved = exact._replace(**{name: long(x) + tiny * long(step)})
            slope = float((long_likelihood(moved, mask) - value) / tiny)
            assert_allclose(np.sum(gradient * step), slope, rtol=1e-5, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("sd", [1e6, 1e9])
@pytest.mark.parametrize("form", ["native", "numpy"])
def test_the_gradient_keeps_its_digits_beside_a_vague_state(form, sd):
    mask = np.arange(10)[:, None] != 1
    for chain in vague_chains(10, sd):
        check_relative_slopes(chain, mask, run(KalmanGradient(), form, *chain, mask, np.array(1.0)))


@pytest.mark.parametrize("form", ["native", "numpy"])
def test_invalid_chains_of_a_batch_are_impossible(form):
    chain = random_chain(np.random.default_rng(0), 5, 2, 1, False)
    mask = np.ones((1, 1), bool)
    batch = StateSpace(*(x[None] for x in chain))
    noises = [chain.noise[0], [[1, 2], [2, 1]], np.full((2, 2), np.inf), np.full((2, 2), np.nan)]
    batch = batch._replace(noise=np.array(noises)[:, None])
    values = run(KalmanLikelihood(), form, *batch, mask[None])
    assert_allclose(values, [dense_posterior(chain, mask)[0], -np.inf, -np.inf, -np.inf])
    gradients = run(KalmanGradient(), form, *batch, mask[None], np.ones(4))
    assert all(np.isfinite(gradient).all() for gradient in gradients)
