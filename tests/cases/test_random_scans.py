"""Random scans, against running their steps on every noise or on a basis of it."""

import itertools

import aeppl_sigma as sg

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

STEPS = 4

# Each takes NumPy or Aesara, a state, another number and a binary draw.
DISCRETE = [
    lambda m, s, o, e: e,
    lambda m, s, o, e: o,
    lambda m, s, o, e: s + e,
    lambda m, s, o, e: (s + o + e) % 3,
    lambda m, s, o, e: m.where(e, o, s),
    lambda m, s, o, e: s * e,
    lambda m, s, o, e: m.minimum(s + e, 2),
    lambda m, s, o, e: o - e,
    lambda m, s, o, e: m.where(s > 0, e, 1 - e),
]


def run(step, starts, noise):
    """The three outputs of `step`, of which the first two are states, for noise of shape (T, 2)."""
    rows, (a, b) = [], starts
    for e, f in noise:
        a, b, output = step(np, a, b, e, f)
        rows.append((a, b, output))
    return np.array(rows).T


def scanned(step, starts, draw, outside):
    def body(*arguments):
        noise = arguments[0] if outside else (draw(None), draw(None))
        return step(at, *arguments[-2:], noise[0], noise[1])

    sequences = [draw((STEPS, 2))] if outside == 1 else []
    if outside == 2:
        sequences, body = [draw(STEPS), draw(STEPS)], lambda e, f, a, b: step(at, a, b, e, f)
    return aesara.scan(body, sequences, [*map(at.as_tensor, starts), None], n_steps=STEPS)[0]


def discrete_problem(seed):
    rng, srng = np.random.default_rng(seed), at.random.RandomStream(0)
    rules, shared = rng.choice(DISCRETE, 3), rng.integers(2, size=3)

    def step(m, a, b, e, f):
        new = rules[0](m, a, b, e)
        other = rules[1](m, b, new if shared[0] else a, e if shared[1] else f)
        return new, other, rules[2](m, new, other, f)

    starts = rng.integers(2, size=2)
    outputs = scanned(step, starts, lambda size: srng.bernoulli(0.3, size=size), rng.integers(3))
    noises = np.reshape(list(itertools.product((0, 1), repeat=2 * STEPS)), (-1, STEPS, 2))
    paths = np.array([run(step, starts, noise) for noise in noises])
    seen, emitted, asked = rng.integers(3, size=3)
    data = np.where(rng.random(STEPS) < 0.3, np.nan, paths[rng.integers(len(paths)), seen])
    signal = rng.normal(size=STEPS)
    weights = stats.bernoulli.logpmf(noises, 0.3).sum((1, 2))
    weights += stats.norm.logpdf(signal, paths[:, emitted]).sum(1)
    realized = {srng.normal(outputs[emitted], 1): signal}
    if shared[2] and np.ptp(paths[:, seen], axis=0).any():
        realized[outputs[seen]] = data
        weights[~((paths[:, seen] == data) | np.isnan(data)).all(1)] = -np.inf
    mean = special.softmax(weights) @ paths[:, asked]
    return realized, outputs[asked], special.logsumexp(weights), mean


def gaussian_problem(seed):
    rng, srng = np.random.default_rng(seed), at.random.RandomStream(0)
    w = rng.uniform(0.3, 0.9, (3, 6)) * (rng.random((3, 6)) < 0.55)
    w[0, 2] = w[2, 3] = 1

    def step(m, a, b, e, f):
        values = [a, b, e, f]
        for row in w:
            values.append(
                sum((c * x for c, x in zip(row, values) if c), 0 * a if not row[:4].any() else 0)
            )
        return values[4:]

    starts = rng.normal(size=2)
    outputs = scanned(step, starts, lambda size: srng.normal(size=size), rng.integers(3))
    centre = run(step, starts, np.zeros((STEPS, 2)))
    basis = np.eye(2 * STEPS).reshape(-1, STEPS, 2)
    slopes = np.stack([run(step, starts, noise) - centre for noise in basis], -1)
    seen, asked, direct = 2 * rng.integers(2), rng.integers(3), rng.integers(2)
    known = rng.random(STEPS) < 0.8
    known[0], data = True, rng.normal(size=STEPS)
    rows = slopes[seen, known]
    cov = rows @ rows.T + (not direct) * np.eye(len(rows))
    residual = (data - centre[seen])[known]
    mean = centre[asked] + slopes[asked] @ rows.T @ np.linalg.solve(cov, residual)
    key = outputs[seen] if direct else srng.normal(outputs[seen], 1)
    truth = stats.multivariate_normal(cov=cov).logpdf(residual)
    return {key: np.where(known, data, np.nan)}, outputs[asked], truth, mean


def check(realized, variable, evidence, mean):
    post = sg.infer(realized=realized, seed=0, progress=False)
    assert abs(post.log_evidence - evidence) < 4 * post.log_evidence_se + 1e-9
    assert_allclose(post[variable].mean, mean, atol=5 * post[variable].mcse.max() + 1e-9)


@pytest.mark.parametrize("problem", [discrete_problem, gaussian_problem])
@pytest.mark.parametrize("seed", range(8))
def test_evidence_and_means(problem, seed):
    check(*problem(seed))
