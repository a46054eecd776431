import os

from aeppl_sigma.backend.graphs import placeholder
from aeppl_sigma.inference.elimination import eliminate
from aeppl_sigma.ops import compile_graph

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests import factor_problems
from tests.factor_problems import ROWS, STRUCTURES, Problem, Truth

N = int(os.environ.get("N", 2))
CASES = [(structure, seed) for structure in STRUCTURES for seed in range(N)]
CASES += [(factor_problems.anything, seed) for seed in range(N, 6 * N)]


@pytest.fixture(scope="module", params=CASES, ids=lambda case: f"{case[0].__name__}-{case[1]}")
def case(request):
    structure, seed = request.param
    problem = Problem(seed)
    expected = structure(problem)
    result = eliminate(problem.blocks, problem.tables, 1e9)
    assert {block: result.how[block] for block in expected} == expected
    return problem, result, Truth(problem)


def run(problem, outputs, extra=None):
    values = {**problem.values, **(extra or {})}
    results = compile_graph(list(values), outputs)(*values.values())
    for output, result in zip(outputs, results):
        assert output.type.is_valid_value(result)
    return results


def assert_rows_close(found, expected, rows):
    assert found.shape[1:] == expected.shape[1:]
    assert_allclose(np.broadcast_to(found, expected.shape)[rows], expected[rows], atol=1e-10)


def test_evidence_and_beliefs(case):
    problem, result, truth = case
    outputs = [*map(result.belief, problem.blocks), *map(result.table_belief, problem.tables)]
    expected = [*map(truth.belief, problem.blocks), *map(truth.table_belief, problem.tables)]
    log_partition, *beliefs = run(problem, [result.log_partition, *outputs])
    assert_rows_close(log_partition, truth.log_partition, ...)
    for found, belief in zip(beliefs, expected):
        assert np.isfinite(found).all()
        assert_rows_close(found, belief, truth.possible)


def test_gradients(case):
    problem, result, truth = case
    weights = np.array([0.7, -1.3, 2.0]) * truth.possible
    cost = at.switch(truth.possible, weights * result.log_partition, 0).sum()
    gradients = aesara.grad(cost, list(problem.values), disconnected_inputs="ignore")
    found = dict(zip(problem.values, run(problem, gradients)))
    for table, leaves in zip(problem.tables, problem.leaves):
        belief = (truth.table_belief(table).T * weights).T
        for leaf in leaves:
            axes = tuple(axis for axis, flat in enumerate(leaf.broadcastable) if flat)
            assert_allclose(found[leaf], belief.sum(axes, keepdims=True), atol=1e-10)


def test_mode(case):
    problem, result, truth = case
    log_maximum, *states = run(problem, [result.log_maximum, *result.mode().values()])
    best = truth.log_weights.max(1)
    assert_rows_close(log_maximum, best, ...)
    assert_rows_close(truth.log_weights[np.arange(ROWS), truth.number(states)], best, ...)


def test_draws_have_the_law_of_every_pair(case):
    problem, result, truth = case
    n = 4000
    rows = np.repeat(np.flatnonzero(truth.possible), n)
    order = problem.rng.permutation(len(rows))
    extra = {
        placeholder([None], "int64"): rows[order],
        placeholder([None, result.n_uniforms]): problem.rng.random((len(rows), result.n_uniforms)),
    }
    if not len(rows):
        return
    numbers = truth.number(run(problem, list(result.draw(*extra).values()), extra))
    marks = np.concatenate(
        [(s[..., None] == range(b.size)).reshape(len(s), -1) for b, s in truth.states.items()], 1
    ).astype(float)
    for row in np.flatnonzero(truth.possible):
        drawn = numbers[rows[order] == row]
        assert (truth.probs[row, drawn] > 0).all()
        expected = (marks.T * truth.probs[row]) @ marks
        found = marks[drawn].T @ marks[drawn] / n
        error = np.sqrt(np.abs(expected * (1 - expected)) / n)
        assert (np.abs(found - expected) < 5 * error + 3 / n).all()
