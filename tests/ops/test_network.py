import pickle

from aeppl_sigma.backend.evaluator import Evaluator, value_of
from aeppl_sigma.ops.network import Network, reference
from aeppl_sigma.ops.network.reference import NumpySolver

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.networks import grid_edges, random_case

CASES = [
    *({"seed": seed} for seed in range(25)),
    *({"seed": seed, "rows": 3} for seed in range(25, 35)),
    *({"seed": seed, "rows": 70, "n_variables": 5} for seed in range(35, 45)),
    *({"seed": seed, "spread": 400.0} for seed in range(45, 55)),
    *({"seed": seed, "spread": 90.0, "rows": 40, "n_variables": 5} for seed in range(55, 60)),
    *({"seed": seed, "n_variables": 11, "n_groups": 16, "zeros": 0.03} for seed in range(60, 70)),
]


def network_of(case):
    return Network(case.sizes, case.groups, 1e9, case.columns, case.optional)


@pytest.fixture(params=["fastest", "numpy"])
def solver_of(request):
    return Network.solver if request.param == "fastest" else NumpySolver


def test_evidence_and_marginals_match_enumeration(solver_of):
    for options in CASES:
        case = random_case(**options)
        solver = solver_of(network_of(case))
        totals, probs = solver.marginals(case.tables, case.evidence)
        expected = [case.summed_to([v]) for v in range(len(case.sizes))]
        assert_allclose(totals, case.log_partition(), atol=1e-10, err_msg=str(options))
        assert_allclose(solver.log_partition(case.tables, case.evidence), totals, atol=1e-10)
        assert_allclose(probs, np.concatenate(expected, 1), atol=1e-10, err_msg=str(options))


@pytest.mark.parametrize("in_probabilities", [False, True])
def test_gradients_match_enumeration(solver_of, in_probabilities):
    for options in CASES[:60]:
        case = random_case(**options)
        weights = np.linspace(0.5, 2, case.rows)
        wanted = {g: (*table.shape[:2], in_probabilities) for g, table in enumerate(case.tables)}
        solver = solver_of(network_of(case))
        found = solver.gradient(case.tables, case.evidence, weights, wanted)
        expected = [np.zeros(table.shape) for table in case.tables]
        for number, (g, position, scope) in enumerate(case.factors()):
            rows = (case.summed_to(scope, number if in_probabilities else None).T * weights).T
            rows = np.minimum(rows, 1e300)  # where a derivative at a zero saturates
            expected[g][:, position] += rows if len(expected[g]) > 1 else rows.sum(0)
        for x, y in zip(found, expected):
            assert_allclose(x, y, rtol=1e-9, atol=1e-10, err_msg=str(options))


def test_the_mode_is_the_best_joint_state(solver_of):
    for options in CASES:
        case = random_case(**options)
        totals, states = solver_of(network_of(case)).mode(case.tables, case.evidence)
        joint = case.log_joint()
        best = joint.reshape(case.rows, -1).max(1)
        assert_allclose(totals, best, atol=1e-10)
        assert_allclose(joint[(np.arange(case.rows), *states.T)], best, atol=1e-10)


@pytest.mark.parametrize("spread", [1.0, 300.0])
def test_draws_have_the_joint_law(solver_of, spread):
    rng = np.random.default_rng(0)
    for seed in range(8):
        case = random_case(seed, n_variables=5, rows=2, spread=spread)
        rows = rng.integers(2, size=20000)
        solver = solver_of(network_of(case))
        states = solver.draw(case.tables, case.evidence, rows, rng.random((len(rows), 5)))
        for row in np.flatnonzero(case.log_partition() > -np.inf):
            counts = np.zeros(case.sizes)
            np.add.at(counts, tuple(states[rows == row].T), 1)
            expected = case.summed_to(range(5))[row] * counts.sum()
            assert not counts[expected == 0].any()
            assert np.all(np.abs(counts - expected) < 5 * np.sqrt(expected) + 3)


@pytest.mark.parametrize("spread", [1.0, 200.0])
@pytest.mark.parametrize("states, side", [((2,), 13), ((2, 3, 7), 6), ((3, 21, 40), 3)])
def test_large_cliques_agree_with_numpy(states, side, spread, monkeypatch):
    monkeypatch.setattr(reference, "_SLAB", 1 << 14)
    rng = np.random.default_rng(side)
    sizes = rng.choice(states, side * side)
    groups = list(grid_edges(side, side)[:, None])
    tables = [spread * rng.normal(size=(1, 1, *sizes[group[0]])) for group in groups]
    network, evidence = Network(sizes, groups, 1e9), np.zeros((1, 0), int)
    draws = np.zeros(300, int), rng.random((300, len(sizes)))
    wanted = dict.fromkeys(range(0, len(groups), 3), (1, 1, False))
    found, expected = [
        [
            *solver.marginals(tables, evidence),
            *solver.mode(tables, evidence),
            *solver.gradient(tables, evidence, np.ones(1), wanted),
            solver.draw(tables, evidence, *draws),
        ]
        for solver in (network.solver(), NumpySolver(network))
    ]
    for x, y in zip(found, expected):
        assert_allclose(x, y, atol=1e-9)


@pytest.mark.parametrize("nats, copies", [(800.0, 1), (100.0, 9), (1.0, 2000)])
def test_operands_that_peak_apart_lose_no_mass(nats, copies):
    tables = [np.array([[[0.0, -nats]]]), np.array([[[-nats, 0.0]]])]
    network = Network([2], [np.zeros((copies, 1), int)] * 2, 1e9)
    total, probs = map(value_of, network.marginals(tables))
    assert_allclose(total, np.log(2) - nats * copies)
    assert_allclose(probs, 0.5)


def test_a_long_chain_is_rescaled():
    n, pair = 3000, np.array([[1.0, 0.3], [0.2, 0.9]])
    network = Network([2] * n, [grid_edges(1, n)], 1e9)
    total, probs = map(value_of, network.marginals([np.log(pair)[None, None]]))
    rate = np.linalg.eigvals(pair).max()
    half = np.linalg.matrix_power(pair / rate, n // 2)
    assert_allclose(total, n * np.log(rate) + np.log((half @ half @ np.linalg.inv(pair)).sum()))
    middle = half.sum(0) * half.sum(1)
    assert_allclose(probs[0, n : n + 2], middle / middle.sum())


def test_nan_reaches_the_result_of_its_row_alone(solver_of):
    table = np.zeros((20, 1, 2, 2))
    table[3, 0, 1, 0] = np.nan
    solver = solver_of(Network([2, 2], [np.array([[0, 1]])], 1e9))
    for totals in (solver.log_partition([table], [[]]), solver.mode([table], [[]])[0]):
        assert_array_equal(np.flatnonzero(np.isnan(totals)), [3])


def test_the_gradient_in_a_zero_probability_is_right():
    p = at.dmatrix("p")
    prior = np.log([[[0.25, 0.75]]])
    network = Network([2, 2], [np.array([[0]]), np.array([[0, 1]])], 1e9, columns=[1])
    total = network.log_partition([prior, at.log(p)[None, None]], [[1], [1]]).sum()
    function = aesara.function([p], [total, aesara.grad(total, p)], mode="FAST_COMPILE")
    value, gradient = function([[1.0, 0.0], [0.6, 0.4]])
    assert_allclose(value, 2 * np.log(0.3))
    assert_allclose(gradient, 2 * np.array([[0, 0.25], [0, 0.75]]) / 0.3)


def test_tables_broadcast_along_any_axis_and_graphs_pickle():
    x = at.tensor("float64", shape=(None, 1, None, 1))
    network = Network([3, 2, 2], [np.array([[0, 1], [0, 2]]), np.zeros((0, 1), int)], 1e9)
    tables = [x, np.zeros((1, 0, 4))]
    total = network.log_partition(tables)
    outputs = [total, aesara.grad(total.sum(), x), *network.table_beliefs(tables, [0])]
    values = np.random.default_rng(0).normal(size=(5, 1, 3, 1))
    found = pickle.loads(pickle.dumps(Evaluator([x], outputs)))(values)
    weights = np.exp(2 * values)
    probs = weights / weights.sum(2, keepdims=True)
    assert_allclose(found[0], np.log(4 * weights.sum((1, 2, 3))))
    assert_allclose(found[1], 2 * probs)
    assert_allclose(found[2], np.broadcast_to(probs / 2, (5, 2, 3, 2)))


def test_float32_in_and_out():
    with aesara.config.change_flags(floatX="float32"):
        network = Network([2], [np.array([[0]])], 1e9)
        total, probs = map(value_of, network.marginals([np.log([[[1, 3]]])]))
    assert total.dtype == probs.dtype == "float32"
    assert_allclose(probs, [[0.25, 0.75]], rtol=1e-6)


def test_no_rows_and_no_variables(solver_of):
    totals, probs = solver_of(Network([2], [], 1e9, [0])).marginals([], np.zeros((0, 1), int))
    assert totals.shape == (0,) and probs.shape == (0, 2)
    assert solver_of(Network([], [], 1e9)).log_partition([], np.zeros((1, 0), int)) == 0
