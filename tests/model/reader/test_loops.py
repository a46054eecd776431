"""Scans and running sums, against densities written by hand."""

import itertools

from aeppl_sigma import ModelError, infer
from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.model.chains import markov_chain
from aeppl_sigma.model.recurrence import as_sites
from aeppl_sigma.ops.recurrence import Recurrence

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from aeppl.dists import discrete_markov_chain
from aesara.scan.utils import until
from numpy.testing import assert_allclose
from scipy import special, stats

from tests.model.reader.densities import joint, latents, log_joint, read, value_at

N = stats.norm.logpdf
P = np.array([[0.9, 0.1], [0.3, 0.7]])
MEANS = np.array([-1.0, 2.0])
Y = np.array([0.3, 1.2, 0.7, -0.5])
X = np.array([0.1, 0.9, 1.1, 0.2])
ZERO = at.as_tensor(np.float64(0))


@pytest.fixture
def srng():
    return at.random.RandomStream(0)


def before(x, first=0.0):
    return np.r_[first, x[:-1]]


def recurs(model):
    return any(isinstance(node.op, Recurrence) for node in toposort([joint(model)]))


def forward_algorithm(start, transitions, emissions):
    belief = np.asarray(start, float)
    for transition, emission in zip(transitions, emissions):
        belief = belief @ transition * np.exp(emission)
    return np.log(belief.sum())


HMM = forward_algorithm([0.4, 0.6], [P] * 4, N(Y[:, None], MEANS))


@pytest.mark.parametrize("inside", [False, True])
def test_hidden_markov_model(srng, inside):
    def step(previous):
        z = srng.categorical(at.as_tensor(P)[previous], name="z")
        return z, srng.normal(at.as_tensor(MEANS)[z], 1)

    first = srng.categorical([0.4, 0.6], name="first")
    (z, y), _ = aesara.scan(step, outputs_info=[first, None], n_steps=4)
    model = read({y if inside else srng.normal(at.as_tensor(MEANS)[z], 1): Y})
    assert_allclose(log_joint(model), HMM)
    assert [site.time_axis for site in model.sites[:2]] == [None, 0]
    assert model.translate(z) is model.translate("z") is latents(model)["z"]


def test_the_initial_state_in_front_of_an_observed_chain_with_gaps(srng):
    first = srng.categorical([0.4, 0.6])
    z = markov_chain(lambda previous: srng.categorical(at.as_tensor(P)[previous]), first, 3)
    whole = at.concatenate([first[None], z])
    assert_allclose(log_joint(read({whole: [1, 0, 0, 1]})), np.log(0.6 * 0.3 * 0.9 * 0.1))
    assert_allclose(log_joint(read({whole: [1, 0, None, 1]})), np.log(0.6 * 0.3 * (P @ P)[0, 1]))
    assert_allclose(log_joint(read({z[-1]: 1, z[0]: 0})), np.log(0.54 * (P @ P)[0, 1]))


@pytest.mark.parametrize("stream", [True, False])
def test_closed_over_random_variables_are_not_drawn_again(srng, stream):
    source = srng if stream else at.random
    rows = source.dirichlet(source.gamma(np.full(20, 2.0), 1, name="a")[:2], size=2, name="rows")
    closed, _ = aesara.scan(lambda s: srng.categorical(rows[s]), None, np.int64(0), n_steps=3)
    passed, _ = aesara.scan(lambda s, p: srng.categorical(p[s]), None, np.int64(0), rows, 3)
    point = {"a": np.ones(20), "rows": P}
    for z in (closed, passed):
        model = read({z: [0, 1, 1]})
        assert list(latents(model)) == ["a", "rows"]
        assert model.translate(rows) is latents(model)["rows"]
        assert_allclose(log_joint(model, point), -20 + np.log(0.9 * 0.1 * 0.7))
    given = read({closed: [0, 1, 1]}, given=[rows], inputs={rows: P})
    assert_allclose(log_joint(given), np.log(0.9 * 0.1 * 0.7))


def test_time_varying_discrete_markov_chain(srng):
    transitions = np.random.default_rng(0).dirichlet([1, 1], (4, 2))
    z, _ = discrete_markov_chain(transitions, [0.4, 0.6], srng=srng)
    truth = forward_algorithm([0.4, 0.6], transitions, N(Y[:, None], MEANS))
    assert_allclose(log_joint(read({srng.normal(at.as_tensor(MEANS)[z], 1): Y})), truth)


def test_a_batch_of_discrete_markov_chains(srng):
    z, _ = discrete_markov_chain(np.broadcast_to(P, (2, 2, 2)), [0.4, 0.6], size=2, srng=srng)
    data = Y.reshape(2, 2)
    truth = sum(forward_algorithm([0.4, 0.6], [P, P], N(row[:, None], MEANS)) for row in data)
    assert_allclose(log_joint(read({srng.normal(at.as_tensor(MEANS)[z], 1): data})), truth)


def test_input_driven_transitions_and_a_symbolic_start(srng):
    u, start, tables = at.lvector("u"), at.lscalar("start"), np.stack([P, P[::-1]])
    z, _ = aesara.scan(lambda k, s: srng.categorical(at.as_tensor(tables)[k, s]), u, start)
    y = srng.normal(at.as_tensor(MEANS)[z], 1)
    model = read({y: Y}, inputs={u: [0, 1, 1, 0], start: 1})
    truth = forward_algorithm([0, 1], tables[[0, 1, 1, 0]], N(Y[:, None], MEANS))
    assert_allclose(log_joint(model), truth)
    with pytest.raises(ModelError, match="2 entries"):
        infer(realized={y: Y}, inputs={u: [0, 1, 1, 0], start: 2})


def test_states_that_are_functions_of_their_noise(srng):
    phi = srng.uniform(name="phi")
    x = markov_chain(lambda x: phi * x + 2 * srng.standard_t(4), 0.0, 4, name="x")
    model = read({srng.normal(x, 1): Y})
    expected = stats.t.logpdf(X, 4, 0.5 * before(X), 2).sum() + N(Y, X).sum()
    assert_allclose(log_joint(model, {"phi": 0.5, "x": X}), expected)
    assert not recurs(model)


def test_several_taps_and_copies(srng):
    start = np.array([0.5, -0.5])
    tapped, _ = aesara.scan(
        lambda a, b: 0.2 * a + 0.6 * b + srng.normal(),
        outputs_info=[{"initial": at.as_tensor(start), "taps": [-2, -1]}],
        n_steps=4,
    )
    copied, _ = markov_chain(lambda b, a: (0.2 * a + 0.6 * b + srng.normal(), b), (-0.5, 0.5), 4)
    companion = markov_chain(
        lambda x: at.stack([0.2 * x[1] + 0.6 * x[0] + srng.normal(), x[0]]), start[::-1], 4
    )
    whole = np.r_[start, Y]
    for x in (tapped, copied, companion[:, 0]):
        model = read({x: Y})
        assert_allclose(log_joint(model), N(Y, 0.2 * whole[:-2] + 0.6 * whole[1:-1]).sum())
        assert not recurs(model)


@pytest.mark.parametrize("form", ["tuple", "stack", "entries", "sum"])
def test_local_linear_trend(srng, form):
    def pair(level, slope):
        return level + slope + srng.normal(0, 1), slope + srng.normal(0, 2)

    def entries(x):
        noise = srng.normal(0, [1, 2])
        return at.stack([x[0] + x[1] + noise[0], x[1] + noise[1]])

    def total(x):
        return at.dot(np.triu(np.ones((2, 2))), x) + at.stack([srng.normal(), srng.normal(0, 2)])

    if form == "tuple":
        x = at.stack(markov_chain(pair, (0, 0), 4), axis=1)
    else:
        step = {"stack": lambda x: at.stack(pair(x[0], x[1])), "entries": entries, "sum": total}
        x = markov_chain(step[form], np.zeros(2), 4)
    model = read({x: np.c_[Y, X]})
    assert_allclose(log_joint(model), N(Y, before(Y + X)).sum() + N(X, before(X), 2).sum())
    assert not recurs(read({srng.normal(x, 1): np.c_[Y, X]}))


def test_correlated_noise_from_the_entries_of_one_draw(srng):
    def step(x, _):
        noise = srng.normal(size=2)
        return x + noise[0], x + 0.6 * noise[0] + 0.8 * noise[1]

    x, y = markov_chain(step, (0.0, 0.0), 4)
    mean = before(X) + 0.6 * (X - before(X))
    assert_allclose(log_joint(read({x: X, y: Y})), N(X, before(X)).sum() + N(Y, mean, 0.8).sum())


def test_regime_switching_with_a_mixture_for_a_state(srng):
    def step(z, x):
        z = srng.categorical(at.as_tensor(P)[z], name="z")
        return z, at.switch(z, x + srng.laplace(), srng.normal())

    _, x = markov_chain(step, (0, 0.0), 4)
    emissions = np.c_[N(Y), stats.laplace.logpdf(Y, before(Y))]
    assert_allclose(log_joint(read({x: Y})), forward_algorithm([1, 0], [P] * 4, emissions))


def test_a_ring_is_a_chain_of_its_states(srng):
    s = markov_chain(lambda s: (s + srng.bernoulli(0.2)) % 3, 0, 3, name="s")
    model = read({srng.normal(s, 1): Y[:3]})
    ring = 0.8 * np.eye(3) + 0.2 * np.roll(np.eye(3), 1, 1)
    truth = forward_algorithm([1, 0, 0], [ring] * 3, N(Y[:3, None], range(3)))
    assert_allclose(log_joint(model), truth)
    assert not recurs(model)


def test_garch_and_arma_recur_over_their_data(srng):
    def garch(variance):
        y = at.sqrt(variance) * srng.normal()
        return 0.1 + 0.2 * y**2 + 0.7 * variance, y

    def arma(e, y):
        new = srng.normal()
        return new, 0.5 * y + new + 0.3 * e

    variance, e, expected = 1.0, 0.0, np.zeros(2)
    for y, previous in zip(Y, before(Y)):
        e = y - 0.5 * previous - 0.3 * e
        expected += N(y, 0, variance**0.5), N(e)
        variance = 0.1 + 0.2 * y**2 + 0.7 * variance
    (_, first), _ = aesara.scan(garch, outputs_info=[ZERO + 1, None], n_steps=4)
    _, second = markov_chain(arma, (0.0, 0.0), 4)
    assert_allclose([log_joint(read({y: Y})) for y in (first, second)], expected)


def test_noise_that_was_drawn_beforehand(srng):
    noise = srng.normal(size=4, name="noise")
    x, _ = aesara.scan(lambda e, x: 0.5 * x + e, 2 * noise, ZERO)
    x.name = "x"
    model = read({srng.poisson(at.exp(x)): [0, 1, 2, 3]})
    expected = N(X, 0.5 * before(X), 2).sum() + stats.poisson.logpmf(range(4), np.exp(X)).sum()
    assert_allclose(log_joint(model, {"x": X}), expected)
    assert_allclose(value_at(model, model.translate(noise), {"x": X}), (X - 0.5 * before(X)) / 2)


def test_noise_whose_first_entry_is_the_start(srng):
    noise = srng.normal(0, [3, 1, 1, 1])
    x, _ = aesara.scan(lambda e, x: 0.5 * x + e, noise[1:], noise[0])
    model = read({srng.normal(x, 1): Y[1:]})
    point = dict(zip(latents(model), [X[:1], X[1:]]))
    assert_allclose(
        log_joint(model, point), N(X, 0.5 * before(X), [3, 1, 1, 1]).sum() + N(Y, X)[1:].sum()
    )


def test_a_state_that_is_given_while_its_emissions_are_observed(srng):
    def step(previous):
        z = srng.categorical(at.as_tensor(P)[previous])
        return z, srng.normal(at.as_tensor(MEANS)[z], 1)

    (z, y), _ = aesara.scan(step, outputs_info=[np.int64(0), None], n_steps=4)
    model = read({y: Y}, given=[z], inputs={z: [0, 1, 1, 0]})
    assert_allclose(log_joint(model), N(Y, MEANS[[0, 1, 1, 0]]).sum())


def test_a_recurrence_that_is_no_chain(srng):
    x = markov_chain(lambda x: at.sin(x + srng.normal(name="e")), 0.0, 4)
    model = read({srng.normal(x, 1): Y})
    path = np.array(list(itertools.accumulate(X, lambda x, e: np.sin(x + e), initial=0))[1:])
    assert_allclose(log_joint(model, {"e": X}), N(X).sum() + N(Y, path).sum())


def test_deterministic_states_as_sites(srng):
    level, _ = markov_chain(lambda a, b: (a + b, b + srng.normal()), (0.0, 1.0), 4, ("a", "b"))
    model = read({srng.normal(level, 1): Y})
    opened, changes = as_sites(model)
    assert [site.observed for site in opened.sites] == [False, False, True]
    (site,) = [site for site in opened.sites if site.latent in changes.values()]
    path = np.cumsum(before(X, 1))
    assert_allclose(value_at(opened, site.law.params[0], {"b": X, site.name: path}), path)
    assert_allclose(value_at(model, model.translate(level), {"b": X}), path)


def test_running_sums(srng):
    first, steps = srng.normal(0, 9, name="first"), srng.laplace(0, 2, size=11)
    x = at.concatenate([first[None], steps]).cumsum()
    x.name = "x"
    path = np.random.default_rng(0).normal(size=12)
    prior = N(path[0], 0, 9) + stats.laplace.logpdf(np.diff(path), 0, 2).sum()
    model = read({srng.normal(x, 1): np.zeros(12)})
    assert_allclose(log_joint(model, {"first": path[0], "x": path[1:]}), prior + N(path).sum())
    assert_allclose(log_joint(read({x: path})), prior)
    rows = srng.normal([[1], [2]], 1, size=(2, 4)).cumsum(axis=1)
    data = np.stack([X, Y])
    assert_allclose(log_joint(read({rows: data})), N(np.diff(data, prepend=0), [[1], [2]]).sum())


def test_maps_windows_and_deterministic_scans(srng):
    data, beta = at.vector("data"), srng.normal(size=2, name="beta")
    mean, _ = aesara.scan(lambda t: data[t - 2 : t].dot(beta), at.arange(2, 4))
    count, _ = aesara.scan(lambda c: c * 2, None, ZERO + 1, n_steps=2)
    model = read({srng.normal(mean, count): X[:2]}, inputs={data: Y})
    expected = N([1, 2]).sum() + N(X[:2], Y[:2] + 2 * Y[1:3], [2, 4]).sum()
    assert_allclose(log_joint(model, {"beta": [1, 2]}), expected)


def test_a_scan_over_sequences_of_scans(srng):
    def sequence(drift):
        return aesara.scan(lambda x: srng.normal(x + drift, 1), None, ZERO, n_steps=4)

    x, _ = aesara.scan(sequence, at.as_tensor(MEANS))
    data = np.stack([X, Y])
    model = read({x: data})
    assert_allclose(log_joint(model), N(np.diff(data, prepend=0), MEANS[:, None]).sum())
    assert model.sites[0].time_axis == 1


def test_the_graph_does_not_grow_with_time(srng):
    def size(length):
        x = markov_chain(lambda x: 0.5 * x + srng.normal(), 0.0, length)
        return len(toposort([joint(read({srng.normal(x, 1): np.zeros(length)}))]))

    assert size(5) == size(5000)


def test_a_chain_of_one_step(srng):
    x = markov_chain(lambda x: 0.5 * x + srng.normal(), 1.0, 1)
    assert_allclose(log_joint(read({x: [2.0]})), N(2, 0.5))
    n = at.lscalar()
    z = markov_chain(lambda z: srng.categorical(at.as_tensor(P)[z]), 1, n)
    assert_allclose(log_joint(read({z: [0]}, inputs={n: 1})), special.xlogy(1, 0.3))
    assert log_joint(read({z: []}, inputs={n: 0})) == 0


@pytest.mark.parametrize(
    "step, message",
    [
        (lambda s: lambda x: at.random.normal(x, 1), "never advances"),
        (lambda s: lambda x: x + at.random.normal(), "never advances"),
        (lambda s: lambda x: (s.normal(x, 1), until(x > 3)), "until"),
    ],
)
def test_scans_that_are_refused(srng, step, message):
    x, _ = aesara.scan(step(srng), outputs_info=[ZERO], n_steps=4)
    with pytest.raises(ModelError, match=message):
        read({srng.normal(x, 1): Y})
