from aeppl_sigma.model.chains import markov_chain

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.model.closed_forms.harness import Collapsed

T = 6
MOVE, DESIGN = np.array([[0.9, 0.3], [-0.2, 0.7]]), np.array([[1.0, 0.5], [0, 2], [1, -1]])
NOISE = np.array([[1.0, 0.4], [0.4, 0.5]])
DATA_NOISE = np.array([[2.0, 0.5, -0.3], [0.5, 1, 0.2], [-0.3, 0.2, 0.7]])
INPUTS = np.linspace(-1, 2, T)


def scan(step, initial, sequences=()):
    return aesara.scan(step, [at.as_tensor(x) for x in sequences], initial, n_steps=T)[0]


def level(s, a):
    x = markov_chain(lambda x: s.normal(a * x + 0.5, 0.7), s.normal(1, 3, name="start"), T)
    return x, s.normal(2 * x - 1, a)


def with_the_start_in_front(s, a):
    start = s.normal(s.normal(0, 1, name="above"), 3, name="start")
    x = at.concatenate([start[None], markov_chain(lambda x: s.normal(x, a), start, T)])
    return x, s.normal(x, 1)


def known_start(s, a):
    x = markov_chain(lambda x: a * x + s.normal(0, 1), at.as_tensor(np.float64(2)), T)
    return x, s.normal(x[1:] - a * x[:-1] * INPUTS[1:], 1)


def vectors(s, a):
    start = s.multivariate_normal([1, 0], 4 * NOISE, name="start")
    x = markov_chain(lambda x: s.multivariate_normal(at.dot(a * MOVE, x), NOISE), start, T)
    return x[:, 0] - x[:, 1], s.multivariate_normal(at.dot(x, DESIGN.T), DATA_NOISE * a)


def varying(s, a):
    start = s.normal(0, 1, size=2, name="start")
    x = scan(lambda u, x: s.normal(at.dot(MOVE * u, x) + u, a + u**2), [start], [INPUTS])
    return x, s.normal((x * INPUTS[:, None]).sum(1), 1 + INPUTS**2)


def two_taps(s, a):
    start = {"initial": s.normal(0, [1, 2], name="start"), "taps": [-2, -1]}
    x = scan(lambda old, new: s.normal(a * new - 0.3 * old, 1), [start])
    return x[1:] + x[:-1], s.normal(x, 0.5)


def coupled(s, a):
    def step(level, slope):
        slope = s.normal(slope, a)
        return s.normal(level + slope, 0.5), slope

    x, slope = scan(step, [s.normal(0, 3, name="level"), s.normal(0, 1, name="slope")])
    return x + slope, s.normal(x, 1)


def sequences(s, a):
    x = markov_chain(lambda x: s.normal(x * [0.2, 0.5, 1], a), s.normal(0, 1, size=3), T)
    return x.T, s.normal(x.T, 1)


def static_coefficients(s, a):
    drift, slopes = s.normal(0, 1, name="drift"), s.normal(0, 2, size=2, name="slopes")
    x = markov_chain(lambda x: s.normal(x + drift, a), s.normal(drift, 1, name="start"), T)
    mean = x + at.dot(np.stack([INPUTS, INPUTS**2], 1), slopes)
    return mean, s.normal(mean, 1)


def two_layers(s, a):
    x = markov_chain(lambda x: s.normal(x, a), s.normal(0, 1, name="start"), T)
    return x, s.normal(s.normal(x, 0.5, name="middle"), 1)


def smooth_trend(s, a):
    def step(level, slope):
        return level + slope, s.normal(slope, a)

    x, _ = scan(step, [s.normal(0, 3, name="level"), s.normal(0, 1, name="slope")])
    return x, s.normal(x, 1)


def fewer_shocks_than_states(s, a):
    start = s.normal(0, 1, size=2, name="start")
    x = markov_chain(lambda x: at.dot(MOVE, x) + np.array([1, 0.4]) * s.normal(0, a), start, T)
    return x, s.normal(x[:, 0], 1)


def irregular_times(s, a):
    x, _ = smooth_trend(s, a)
    return (x + x[::-1][::-1] * INPUTS)[[4, 1, 1]], s.normal(x[[5, 0, 2, 2, 2, 3]], 1 + INPUTS**2)


def a_single_step(s, a):
    x = markov_chain(lambda x: s.normal(at.dot(MOVE, x), a), s.normal(0, 1, size=2), T)
    return x[-1].sum(), s.normal(at.dot(np.tile(DESIGN, (2, 1)), x[-1]) + x[-2, 0], 1)


def running_sum(s, a):
    x = s.normal(0, 3, name="start") + at.cumsum(a * s.normal(0, 1, size=12, name="steps"))
    return x, s.normal(x, 1)


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        level,
        with_the_start_in_front,
        known_start,
        vectors,
        varying,
        two_taps,
        coupled,
        sequences,
        static_coefficients,
        two_layers,
        smooth_trend,
        fewer_shocks_than_states,
        irregular_times,
        a_single_step,
        running_sum,
    ],
)
def test_chains_match_one_big_normal(build, gaps):
    a = at.dscalar("a")
    x, y = build(at.random.RandomStream(0), a)
    shapes = {
        with_the_start_in_front: T + 1,
        known_start: T - 1,
        vectors: (T, 3),
        sequences: (3, T),
        running_sum: 12,
    }
    data = np.random.default_rng(0).normal(size=shapes.get(build, T))
    if gaps:
        data.flat[[0, 3]] = np.nan
    found = Collapsed({y: data}, {a: 0.8})
    assert found.methods == ["Kalman filter"]
    found.assert_exact(x, x.sum())


def test_what_is_no_state_space_model_is_still_exact():
    srng, a = at.random.RandomStream(0), at.dscalar("a")
    x, y = level(srng, a)
    summary = srng.normal(x[-1], 1, name="summary")
    found = Collapsed({y: INPUTS, srng.normal(summary, 1): 2.0}, {a: 0.8})
    assert found.methods == ["Gaussian elimination"]
    found.assert_exact(x)


def test_filtered_moments_ignore_later_data():
    a, data = at.dscalar("a"), np.arange(T, dtype=float)
    x, y = level(at.random.RandomStream(0), a)
    filtered = Collapsed({y: data}, {a: 0.8}).moments(x, "filtered")
    for t in (0, 3):
        early = Collapsed({y: np.where(np.arange(T) <= t, data, np.nan)}, {a: 0.8}).moments(x)
        assert_allclose(np.array(filtered)[:, t], np.array(early)[:, t])
