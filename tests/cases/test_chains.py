"""Discrete chains through the public API: published fits, hard edges, and each way to write one."""

import itertools

import aeppl_sigma as sg
from aeppl_sigma.ops import compile_graph

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from aeppl.dists import discrete_markov_chain
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

RandomStream = at.random.RandomStream


def hidden_chain(srng, start, transition, steps):
    """`steps` states, the first of which has the law `start`."""
    transition = at.as_tensor(transition)
    first = srng.categorical(start)
    rest = sg.markov_chain(lambda z: srng.categorical(transition[z]), first, steps - 1)
    return at.concatenate([first[None], rest])


def stationary(transition):
    size = len(transition)
    return np.linalg.solve((np.eye(size) - transition + 1).T, np.ones(size))


def switching(stay, enter):
    return np.array([[stay, 1 - stay], [enter, 1 - enter]])


def forward(start, transition, log_emissions):
    """The log-likelihood, by the textbook recursion in log space."""
    with np.errstate(divide="ignore"):
        message, logs = np.log(start) + log_emissions[0], np.log(transition)
    for row in log_emissions[1:]:
        message = np.logaddexp.reduce(message[:, None] + logs) + row
    return np.logaddexp.reduce(message)


def value_and_gradient(evidence, parameters):
    return compile_graph(parameters, [evidence, *aesara.grad(evidence, parameters)])


# Real series

QUAKE_RATES = np.array([13.14573, 19.72101, 29.71437])
QUAKE_ROWS = np.array(
    [
        [0.9546243, 0.0244426, 0.02093313],
        [0.04976679, 0.8993673, 0.05086592],
        [0, 0.196642, 0.803358],
    ]
)
QUAKE_ROWS /= QUAKE_ROWS.sum(1, keepdims=True)


def test_quakes(table):
    counts, srng = table("earthquakes")["count"], RandomStream(0)
    z = hidden_chain(srng, stationary(QUAKE_ROWS), QUAKE_ROWS, len(counts))
    post = sg.infer(realized={srng.poisson(at.as_tensor(QUAKE_RATES)[z]): counts})
    assert post.exact
    assert post.log_evidence == pytest.approx(-329.4603, abs=5e-5)


def test_lbfgs_finds_the_published_fit_of_the_quakes(table):
    counts, srng, x = table("earthquakes")["count"], RandomStream(0), at.dvector("x")
    rows = at.special.softmax(x[3:].reshape((3, 3)), axis=-1)
    start = at.slinalg.solve((np.eye(3) - rows + 1).T, np.ones(3))
    z = hidden_chain(srng, start, rows, len(counts))
    function = value_and_gradient(
        sg.log_evidence(realized={srng.poisson(at.exp(x[:3])[z]): counts}), [x]
    )
    guess = np.r_[np.log([10, 20, 30]), 3 * np.eye(3).ravel()]
    fit = optimize.minimize(
        lambda x: tuple(-part for part in function(x)),
        guess,
        jac=True,
        method="L-BFGS-B",
        tol=1e-13,
    )
    assert -fit.fun == pytest.approx(-329.4603, abs=1e-4)
    order = fit.x[:3].argsort()
    assert_allclose(np.exp(fit.x[order]), QUAKE_RATES, atol=2e-3)
    fitted = special.softmax(fit.x[3:].reshape(3, 3), 1)
    assert_allclose(fitted[np.ix_(order, order)], QUAKE_ROWS, atol=2e-4)


def test_fedfunds(table):
    data, srng, rows = table("fedfunds"), RandomStream(0), switching(0.9820939, 0.0503587)
    z = hidden_chain(srng, stationary(rows), rows, len(data))
    y = srng.normal(at.as_tensor([3.70877, 9.556793])[z], 2.107562)
    post = sg.infer(realized={y: data["fedfunds"]})
    assert post.log_evidence == pytest.approx(-508.63592, abs=5e-6)
    assert_allclose(post[z].probs[:, 0], data["smoothed_p0"], atol=1e-6)
    assert_allclose(post.filtered(z).probs[:, 0], data["filtered_p0"], atol=1e-6)


def test_hamilton(table):
    data, srng, rows = table("hamilton_gnp"), RandomStream(0), switching(0.754673, 0.095915)
    z = hidden_chain(srng, stationary(rows), rows, len(data))
    means = at.as_tensor([-0.358811, 1.163516])[z]
    deviations = data["growth"] - means
    lags = enumerate([0.013486, -0.057521, -0.246983, -0.212923], 1)
    expected = means[4:] + sum(weight * deviations[4 - lag : -lag] for lag, weight in lags)
    post = sg.infer(realized={srng.normal(expected, np.exp(-0.262658)): data["growth"][4:]})
    assert post.log_evidence == pytest.approx(-181.26339, abs=5e-6)
    assert_allclose(post[z].probs[4:, 1], data["ar4_smoothed_p1"][4:], atol=1e-5)
    filtered = post.filtered(z).probs[:, 1]
    assert_allclose(filtered[4:], data["ar4_filtered_p1"][4:], atol=1e-5)
    assert_allclose(filtered[:4], stationary(rows)[1])


# Edges


def test_sharp_emissions_leave_the_gradient_finite_and_right():
    rng, srng, rows = np.random.default_rng(0), RandomStream(0), switching(0.9, 0.2)
    data = rng.normal(rng.integers(2, size=(10_000, 1)), 0.05, (10_000, 6))
    means, stay = at.dvector(), at.dscalar()
    z = hidden_chain(srng, [0.5, 0.5], at.stack([at.stack([stay, 1 - stay]), rows[1]]), len(data))
    y = srng.normal(means[z][:, None], 0.05, size=data.shape)
    function = value_and_gradient(sg.log_evidence(realized={y: data}), [means, stay])
    point = np.array([0.01, 0.98, 0.9])
    value, *gradients = function(point[:2], point[2, ...])
    emissions = stats.norm.logpdf(data[..., None], point[:2], 0.05).sum(1)
    assert_allclose(value, forward([0.5, 0.5], rows, emissions), rtol=1e-12)
    for slope, step in zip(np.hstack(gradients), 1e-6 * np.eye(3)):
        higher, lower = (function(x[:2], x[2, ...])[0] for x in (point + step, point - step))
        assert_allclose(slope, (higher - lower) / 2e-6, rtol=1e-6)


LEFT_TO_RIGHT = np.array([[0.9, 0.1, 0], [0, 0.8, 0.2], [0, 0, 1]])
RING = 0.8 * np.eye(6) + 0.2 * np.roll(np.eye(6), 1, axis=1)


def normal_hmm(data, start_emits=False):
    srng, parameters = RandomStream(0), [at.dvector(), at.dmatrix(), at.dvector()]
    start, rows, means = parameters
    z = sg.markov_chain(lambda z: srng.categorical(rows[z]), srng.categorical(start), len(data))
    y = srng.normal(means[hidden_chain(srng, start, rows, len(data)) if start_emits else z], 1)
    return value_and_gradient(sg.log_evidence(realized={y: data}), parameters)


@pytest.mark.parametrize("rows", [LEFT_TO_RIGHT, RING])
def test_sparse_chains_have_true_derivatives_at_their_zeros(rows):
    start, means = np.eye(len(rows))[0], np.arange(len(rows), dtype=float)
    data = np.random.default_rng(0).normal(np.linspace(0, means[-1], 30))
    emissions = stats.norm.logpdf(data[:, None], means)
    value, *gradients = normal_hmm(data)(start, rows, means)
    assert_allclose(value, forward(start @ rows, rows, emissions))
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    for cell in np.ndindex(rows.shape):
        moved = rows.copy()
        moved[cell] += 1e-8
        slope = (forward(start @ moved, moved, emissions) - value) / 1e-8
        assert_allclose(gradients[1][cell], slope, rtol=1e-4, atol=1e-4)
    alone = [np.exp(forward(first, rows, emissions) - value) for first in rows]
    assert_allclose(gradients[0], alone)


@pytest.mark.parametrize("start_emits", [False, True])
def test_an_outlier_does_not_reach_an_unreachable_state(start_emits):
    data = np.random.default_rng(0).normal(size=5000)
    data[[0, 100, 2500, 4999]] = 45
    rows = np.array([[0.9, 0.1, 0], [0.2, 0.8, 0], [0.3, 0.3, 0.4]])
    function = normal_hmm(data, start_emits)
    value, *gradients = function(np.array([0.5, 0.5, 0]), rows, np.array([0.0, 0.2, 45.0]))
    without, *expected = function(np.array([0.5, 0.5]), rows[:2, :2], np.array([0.0, 0.2]))
    assert_allclose(value, without, rtol=1e-13)
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    assert_allclose(gradients[1][:2, :2], expected[1])
    assert_allclose(gradients[2], [*expected[2], 0])


def test_late_evidence_overturns_early_evidence_beyond_underflow():
    srng, data = RandomStream(0), np.r_[np.full(9, -50.0), np.full(10, 50.0)]
    z = hidden_chain(srng, [0.5, 0.5], np.eye(2), len(data))
    post = sg.infer(realized={srng.normal(2.0 * z - 1, 1): data})
    assert_allclose(post[z].probs[:, 1], 1)
    assert_allclose(post.log_evidence, stats.norm.logpdf(data, 1).sum() + np.log(0.5))
    assert_array_equal(post.mode()[z], 1)
    assert_array_equal(post.sample(20, seed=0)[z], 1)


def test_a_random_transition_matrix_may_be_closed_over_or_passed():
    data, results = np.array([0, 0, 0, 1, 1, 1, 1, 0, 0, 0.0]), []
    for passed in (False, True):
        srng = RandomStream(0)
        stay = srng.beta(2, 2, size=2)
        rows = at.stack([at.stack([stay[0], 1 - stay[0]]), at.stack([1 - stay[1], stay[1]])])
        z, _ = aesara.scan(
            lambda z, *given, srng=srng, rows=rows: srng.categorical([*given, rows][0][z]),
            outputs_info=[at.constant(0, dtype="int64")],
            non_sequences=[rows] * passed,
            n_steps=len(data),
        )
        results.append(sg.infer(realized={srng.normal(z, 0.1): data}, seed=0)[stay])
    for found in results:
        assert (np.abs(found.mean - [7 / 10, 5 / 8]) <= 4 * found.mcse + 1e-9).all()
    assert_allclose(results[0].mean, results[1].mean)


def test_draws_have_the_law_of_neighbouring_pairs():
    srng, rows, data = RandomStream(0), switching(0.2, 0.9), np.array([0.3, 0.6, np.nan, 0.4, 1.2])
    z = hidden_chain(srng, [0.5, 0.5], rows, len(data))
    draws = sg.infer(realized={srng.normal(z, 1): data}).sample(20_000, seed=1)[z]
    paths = np.array(list(itertools.product(range(2), repeat=len(data))))
    weights = rows[paths[:, :-1], paths[:, 1:]].prod(1) * np.nanprod(stats.norm.pdf(data, paths), 1)
    for t in range(len(data) - 1):
        expected = np.bincount(2 * paths[:, t] + paths[:, t + 1], weights) / weights.sum()
        assert_allclose(
            np.bincount(2 * draws[:, t] + draws[:, t + 1]) / 20_000, expected, atol=0.015
        )


def test_gaps_in_an_observed_chain_give_powers_of_the_matrix():
    srng, rows = RandomStream(0), np.random.default_rng(0).dirichlet(np.ones(3), 3)
    z = sg.markov_chain(lambda z: srng.categorical(at.as_tensor(rows)[z]), 0, 9)
    post = sg.infer(realized={z: [1, np.nan, 2, np.nan, np.nan, np.nan, 0, 0, np.nan]})
    squared = rows @ rows
    expected = rows[0, 1] * squared[1, 2] * (squared @ squared)[2, 0] * rows[0, 0]
    assert_allclose(post.log_evidence, np.log(expected))
    assert_allclose(post[z].probs[1], rows[1] * rows[:, 2] / squared[1, 2])


# Ways to write a chain. Each gives the states, the mean of the data, and a path's log prior.

STEPS = 5
_rng = np.random.default_rng(0)
START, ROWS, MEANS = _rng.dirichlet([2, 2]), _rng.dirichlet([2, 2], 2), np.array([-0.7, 0.9])
BY_STEP, BY_PAIR = _rng.dirichlet([2, 2], (STEPS, 2)), _rng.dirichlet([2, 2], (2, 2))
DRIVE = _rng.normal(size=STEPS)
ZERO = at.constant(0, dtype="int64")
T = at.as_tensor


def before(path, lag=1):
    return np.concatenate([np.zeros_like(path[:lag]), path[:-lag]])


def from_zero(path):
    return np.log(ROWS[before(path), path]).sum()


def plain_scan(srng):
    z, _ = aesara.scan(lambda z: srng.categorical(T(ROWS)[z]), outputs_info=[ZERO], n_steps=STEPS)
    return z, from_zero


def random_start_in_front(srng):
    z = hidden_chain(srng, START, ROWS, STEPS)
    return z, lambda path: np.log(START[path[0]] * ROWS[path[:-1], path[1:]].prod())


def random_start_left_out(srng):
    z = sg.markov_chain(lambda z: srng.categorical(T(ROWS)[z]), srng.categorical(START), STEPS)
    return z, lambda path: np.log((START @ ROWS)[path[0]] * ROWS[path[:-1], path[1:]].prod())


def aeppl_chain(srng):
    z, _ = discrete_markov_chain(np.tile(ROWS, (STEPS, 1, 1)), START, srng=srng)
    return z, lambda path: np.log((START @ ROWS)[path[0]] * ROWS[path[:-1], path[1:]].prod())


def aeppl_chain_varying_in_time(srng):
    z, _ = discrete_markov_chain(BY_STEP, START, srng=srng)
    first, later = START @ BY_STEP[0], np.arange(1, STEPS)
    return z, lambda path: np.log(first[path[0]] * BY_STEP[later, path[:-1], path[1:]].prod())


def varying_in_time(srng):
    z, _ = aesara.scan(lambda rows, z: srng.categorical(rows[z]), [T(BY_STEP)], [ZERO])
    return z, lambda path: np.log(BY_STEP[range(STEPS), before(path), path]).sum()


def driven_by_an_input(srng):
    z, _ = aesara.scan(lambda x, z: srng.bernoulli(at.sigmoid(x + 2 * z - 1)), [T(DRIVE)], [ZERO])
    return z, lambda path: stats.bernoulli.logpmf(
        path, special.expit(DRIVE + 2 * before(path) - 1)
    ).sum()


def two_taps(srng):
    taps = {"initial": at.zeros(2, "int64"), "taps": [-2, -1]}
    z, _ = aesara.scan(lambda a, b: srng.categorical(T(BY_PAIR)[a, b]), None, [taps], n_steps=STEPS)
    return z, lambda path: np.log(BY_PAIR[before(path, 2), before(path), path]).sum()


def coupled(srng):
    def step(a, b):
        new = srng.categorical(T(BY_PAIR)[a, b])
        return new, srng.categorical(T(BY_PAIR)[b, new])

    def log_prior(path):
        a, b = path.T
        return np.log(BY_PAIR[before(a), before(b), a] * BY_PAIR[before(b), a, b]).sum()

    return at.stack(sg.markov_chain(step, (0, 0), STEPS), 1), log_prior


def batch(srng):
    return sg.markov_chain(lambda z: srng.categorical(T(ROWS)[z]), [0, 0], STEPS), from_zero


def batch_with_a_matrix_each(srng):
    z = sg.markov_chain(lambda z: srng.categorical(T(BY_PAIR)[[0, 1], z]), [0, 0], STEPS)
    return z, lambda path: np.log(BY_PAIR[[0, 1], before(path), path]).sum()


def unknown_regime(srng):
    rows = T(BY_PAIR)[srng.categorical(START)]
    z = sg.markov_chain(lambda z: srng.categorical(rows[z]), 0, STEPS)
    return z, lambda path: np.log(START @ BY_PAIR[:, before(path), path].prod(1))


def check_against_enumeration(z, y, log_prior, means_of=MEANS.__getitem__):
    shape = (STEPS, 2)[: z.ndim]
    data = np.random.default_rng(1).normal(size=means_of(np.zeros(shape, int)).shape)
    data[2] = np.nan
    paths = np.reshape(list(itertools.product(range(2), repeat=np.prod(shape))), (-1, *shape))
    squares = np.nansum(
        stats.norm.logpdf(data, [means_of(p) for p in paths]).reshape(len(paths), -1), 1
    )
    logs = np.array([log_prior(path) for path in paths]) + squares
    post = sg.infer(realized={y: data})
    assert post.exact
    assert_allclose(post.log_evidence, special.logsumexp(logs))
    assert_allclose(post[z].probs[..., 1], np.tensordot(special.softmax(logs), paths, 1))
    return post, paths[logs.argmax()]


@pytest.mark.parametrize(
    "form",
    [
        *(plain_scan, random_start_in_front, random_start_left_out, aeppl_chain),
        *(aeppl_chain_varying_in_time, varying_in_time, driven_by_an_input, two_taps, coupled),
        *(batch, batch_with_a_matrix_each, unknown_regime),
    ],
)
def test_forms(form):
    srng = RandomStream(0)
    z, log_prior = form(srng)
    post, _ = check_against_enumeration(z, srng.normal(T(MEANS)[z], 1), log_prior)
    assert "forward and backward" in repr(post.plan)


def test_emissions_inside_the_scan_and_the_best_path():
    srng = RandomStream(0)

    def step(z):
        new = srng.categorical(T(ROWS)[z])
        return new, srng.normal(T(MEANS)[new], 1)

    (z, y), _ = aesara.scan(step, outputs_info=[ZERO, None], n_steps=STEPS)
    post, best = check_against_enumeration(z, y, from_zero)
    assert_array_equal(post.mode()[z], best)


def test_densities_that_touch_a_window_of_states():
    srng = RandomStream(0)
    z, log_prior = plain_scan(srng)

    def means_of(path):
        return path[2:] - 0.5 * path[1:-1] + 0.25 * path[:-2]

    check_against_enumeration(z, srng.normal(means_of(z), 1), log_prior, means_of)


def test_categorical_emissions_have_true_derivatives_at_their_zeros():
    srng, emissions, data = RandomStream(0), at.dmatrix(), np.array([0, 2, 2, 1, 0, 1, 2])
    z = sg.markov_chain(lambda z: srng.categorical(T(ROWS)[z]), 0, len(data))
    evidence = sg.log_evidence(realized={srng.categorical(emissions[z]): data})
    values = np.array([[0.5, 0, 0.5], [0.2, 0.7, 0.1]])
    value, gradient = value_and_gradient(evidence, [emissions])(values)
    with np.errstate(divide="ignore"):
        for cell, step in zip(np.ndindex(2, 3), 1e-8 * np.eye(6).reshape(6, 2, 3)):
            moved = forward(ROWS[0], ROWS, np.log(values + step).T[data])
            assert_allclose(gradient[cell], (moved - value) / 1e-8, rtol=1e-5)


def test_one_function_serves_every_length():
    srng, data = RandomStream(0), at.dvector("data")
    z = sg.markov_chain(lambda z: srng.categorical(T(ROWS)[z]), 0, data.shape[0])
    function = aesara.function(
        [data], sg.log_evidence(realized={srng.normal(T(MEANS)[z], 1): data})
    )
    for steps in (1, 2, 3, 700):
        values = np.random.default_rng(steps).normal(size=steps)
        expected = forward(ROWS[0], ROWS, stats.norm.logpdf(values[:, None], MEANS))
        assert_allclose(function(values), expected)
