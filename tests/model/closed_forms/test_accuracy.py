"""Badly conditioned Gaussian models, against one big normal in high precision."""

import aeppl_sigma as sg

import aesara.tensor as at
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

T = 8


class Symbolic:
    """What a model below is written with."""

    def __init__(self):
        self.normal, self.chain, self.xp = at.random.RandomStream(0).normal, sg.markov_chain, at


class Precise:
    """The same, for one value of the standard normal noise: all zeros, but a one at `unit`."""

    xp = np

    def __init__(self, unit):
        self.unit, self.count = unit, 0

    def normal(self, mean, sd, size=()):
        shape = np.broadcast_shapes(np.shape(mean), np.shape(sd), size)
        numbers = self.count + np.arange(np.prod(shape, dtype=int)).reshape(shape)
        self.count += numbers.size
        return mean + sd * np.where(numbers == self.unit, mpmath.mpf(1), mpmath.mpf(0))

    def chain(self, step, start, length):
        several, path = isinstance(start, tuple), [start]
        for _ in range(length):
            path.append(step(*path[-1]) if several else step(path[-1]))
        return tuple(map(np.array, zip(*path[1:]))) if several else np.array(path[1:])


def truth(build, data, digits=80):
    """The log evidence, and the means and sds of all the lookups that `build` gives after y."""
    with mpmath.workdps(digits):
        first = Precise(-1)
        runs = [build(first), *(build(Precise(unit)) for unit in range(first.count))]
        table = np.array([np.concatenate([np.ravel(x) for x in run]) for run in runs])
        mean, loadings = table[0], table[1:] - table[0]
        seen = np.flatnonzero(~np.isnan(data))
        total = 0
        for position, datum in zip(seen, np.ravel(data)[seen]):
            own = loadings[:, position]
            variance, error = own @ own, mpmath.mpf(datum) - mean[position]
            total -= mpmath.log(2 * mpmath.pi * variance) / 2 + error**2 / variance / 2
            gain = own @ loadings / variance
            mean, loadings = mean + gain * error, loadings - np.outer(own, gain)
        sd = np.array([mpmath.sqrt(x @ x) for x in loadings.T])
        return total, mean[np.size(data) :].astype(float), sd[np.size(data) :].astype(float)


def assert_exact(build, data, rtol=1e-6, digits=80, **options):
    y, *lookups = build(Symbolic())
    post = sg.infer(*lookups, realized={y: data}, **options)
    evidence, mean, sd = truth(build, data, digits)
    found = [post[x] for x in lookups]
    assert post.exact
    assert_allclose(post.log_evidence, float(evidence), rtol=rtol, atol=rtol)
    floor = 1e-8 * sd[sd > 1e-30 * sd.max()].min()  # for what the data determine
    assert_allclose(np.concatenate([np.ravel(x.sd) for x in found]), sd, rtol=rtol, atol=floor)
    errors = np.concatenate([np.ravel(x.mean) for x in found]) - mean
    assert np.all(abs(errors) <= 100 * rtol * sd + 1e-13 * abs(mean) + 100 * floor)
    return post, lookups


def groups(s, vague, fine):
    g = np.arange(T) % 3
    m, u = s.normal(0, vague), s.normal(0, vague, size=3)
    return s.normal(m + u[g], fine), m, m + u, u[1] - u[0], m + u.mean()


def crossed(s, vague, fine):
    g, h = np.arange(T) % 5, np.arange(T) // 2
    m, u, v = s.normal(0, vague), s.normal(0, vague, size=5), s.normal(0, vague, size=4)
    fitted = m + u[g] + v[h]
    return s.normal(fitted, fine), fitted, u[1:] - u[:-1], fitted.sum()


def years(s, vague, fine):
    x = 2000.0 + np.arange(T + 1)
    fitted = s.xp.dot(np.stack([x**0, x, x**2], 1), s.normal(0, vague, size=3))
    return s.normal(fitted[:T], fine), fitted, s.normal(fitted[T], fine)


def timestamps(s, vague, fine):
    fitted = s.normal(0, vague) + s.normal(0, vague) * (1.7e9 + 60.0 * np.arange(T))
    return s.normal(fitted, 100 * fine), fitted, fitted[1:] - fitted[:-1]


def level_beside_a_constant(s, vague, fine):
    m, x = s.normal(0, vague), s.chain(lambda x: s.normal(x, fine), s.normal(0, vague), T)
    return s.normal(m + x, fine), x, m + x, x[1:] - x[:-1], x[-1] - x[0], (m + x).sum()


def start_near_a_vague_mean(s, vague, fine):
    m = s.normal(0, vague)
    x = s.chain(lambda x: s.normal(m + 0.5 * (x - m), fine), s.normal(m, fine), T)
    return s.normal(x, fine), m, x - m, x[2:] - x[:-2]


def smooth_trend(s, vague, fine):
    start = s.normal(0, vague), s.normal(0, vague)
    x, slope = s.chain(lambda x, slope: (x + slope, s.normal(slope, fine)), start, T)
    return s.normal(x, fine), x, x + slope, x[1:] - x[:-1], x.sum(), s.normal(x[-1], fine)


def coupled_within_a_step(s, vague, fine):
    def step(a, b):
        a = s.normal(a, vague)
        return a, s.normal(a, fine)

    a, b = s.chain(step, (s.normal(0, 1), s.normal(0, 1)), T)
    return s.normal(b - a, fine), b - a, a


MODELS = [
    groups,
    crossed,
    years,
    timestamps,
    level_beside_a_constant,
    start_near_a_vague_mean,
    smooth_trend,
    coupled_within_a_step,
]


@pytest.mark.parametrize("model", MODELS)
def test_vague_priors_beside_precise_data(model):
    rng = np.random.default_rng(MODELS.index(model))
    vague, fine = 10 ** rng.uniform(5, 6), 10 ** rng.uniform(-3, -2)
    data = fine * rng.normal(size=T)
    data[rng.integers(2)] = np.nan
    assert_exact(lambda s: model(s, vague, fine), data)
