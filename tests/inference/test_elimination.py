from aeppl_sigma.backend.evaluator import evaluate, toposort, value_of
from aeppl_sigma.backend.graphs import constant, placeholder
from aeppl_sigma.errors import TooLarge
from aeppl_sigma.graph.tables import Block, Slot, Table
from aeppl_sigma.inference.elimination import eliminate
from aeppl_sigma.ops import compile_graph, take

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

from tests import factor_problems
from tests.factor_problems import ROWS, STRUCTURES, Problem, Truth

CASES = [(structure, seed) for structure in STRUCTURES for seed in range(2)]
CASES += [(factor_problems.anything, seed) for seed in range(2, 12)]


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
    states = run(problem, list(result.mode().values()))
    best = truth.log_weights.max(1)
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
    assert len(rows)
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


def largest_intermediate(inputs, outputs, values):
    """The size of the largest array that the compiled graph makes, and its results."""
    function = compile_graph(inputs, outputs)
    known = dict(zip(inputs, values))
    results = evaluate(function.outputs, known)
    return max(np.size(value) for value in known.values()), results


@pytest.mark.parametrize("ragged", [False, True])
def test_observations_of_groups_are_not_stored_for_each_particle(ragged):
    rng = np.random.default_rng(0)
    groups = Block("groups", (20,), 16)
    owners = rng.geometric(0.15, 1000) % 19 if ragged else np.arange(1000) // 50
    inputs = particles, data = placeholder([None, 20, 16]), placeholder([1, 1000, 1])
    density = -((take(particles, owners, 1) - data) ** 2)
    table = Table((Slot(groups, owners),), 1000, density)
    total = eliminate([groups], [table], 1e9).log_partition
    values = [rng.normal(size=(3, 20, 16)), rng.normal(size=(1, 1000, 1))]
    outputs = [total, aesara.grad(total.sum(), particles)]
    largest, (found, _) = largest_intermediate(inputs, outputs, values)
    cells = -((values[0][:, owners] - values[1]) ** 2)
    sums = np.stack([cells[:, owners == group].sum(1) for group in range(20)], 1)
    assert_allclose(found, logsumexp(sums, 2).sum(1))
    assert largest < cells.size / 5


def test_a_transition_for_each_sequence_is_not_stored_for_each_step():
    rng = np.random.default_rng(0)
    z, matrices = Block("z", (200, 3), 5), placeholder([1, 1, 3, 5, 5])
    spelled_out = at.alloc(matrices, 1, 199, 3, 5, 5).reshape(constant([1, 597, 5, 5]))
    slots = (Slot(z, np.arange(597)), Slot(z, np.arange(3, 600)))
    table = Table(slots, 597, at.specify_shape(spelled_out, [1, 597, 5, 5]))
    value = np.log(rng.dirichlet(np.ones(5), (1, 1, 3, 5)) * np.array([1, 2, 3])[:, None, None])
    total = eliminate([z], [table], 1e9).log_partition
    largest, (found,) = largest_intermediate([matrices], [total], [value])
    assert_allclose(found, 199 * np.log(6) + 3 * np.log(5))
    assert largest <= 600 * 5


@pytest.mark.parametrize(
    "structure",
    [
        factor_problems.hidden_markov,
        factor_problems.time_first,
        factor_problems.coupled,
        factor_problems.third_order,
    ],
)
def test_filtering_leaves_out_later_factors(structure):
    problem = Problem(1, zeros=0)
    chains = [block for block, how in structure(problem).items() if how == "chain"]
    result, block = eliminate(problem.blocks, problem.tables, 1e9), chains[0]
    (found,) = run(problem, [result.filtered(block)])
    width = block.count // block.shape[0]
    for entry in range(block.count):

        def is_known(table, factor, entry=entry):
            touched = [slot.entries[factor] for slot in table.slots if slot.block in chains]
            return all(e <= entry or (e - entry) % width for e in touched)

        truth = Truth(problem, is_known)
        assert_allclose(found[:, entry], truth.belief(block)[:, entry])


def test_log_beliefs_of_plates_do_not_underflow():
    z = Block("z", (1,), 2)
    result = eliminate([z], [Table((Slot(z, np.arange(1)),), 1, constant([[[0, -5e3]]]))], 1e6)
    assert_allclose(value_of(result.log_belief(z)), [[[0, -5e3]]])


def flat_table(*slots):
    shape = [1, 1, *(block.size for block, _ in slots)]
    made = tuple(Slot(block, np.asarray(entries)) for block, entries in slots)
    return Table(made, len(made[0].entries), placeholder(shape))


def test_graphs_do_not_grow_with_the_data():
    def nodes(n):
        g, groups, z = Block("g", (), 3), Block("groups", (n,), 2), Block("z", (10 * n,), 2)
        every = np.arange(10 * n)
        tables = [
            flat_table((groups, np.arange(n)), (g, np.zeros(n, int))),
            flat_table((z, every), (groups, np.random.default_rng(0).permutation(every % n))),
            flat_table((groups, np.arange(n - 1)), (groups, np.arange(1, n))),
        ]
        result = eliminate([g, groups, z], tables, 1e9)
        assert result.how == {g: "plate", groups: "chain", z: "plate"}
        return len(toposort([result.log_partition, result.belief(z)]))

    assert nodes(20_000) == nodes(20)


def test_many_blocks_go_to_the_network_after_the_large_plates():
    singles, z = [Block(f"x{i}", (), 2) for i in range(2000)], Block("z", (5000,), 2)
    tables = [flat_table((a, [0]), (b, [0])) for a, b in zip(singles, singles[1:])]
    tables.append(flat_table((z, np.arange(5000)), (singles[0], np.zeros(5000, int))))
    result = eliminate([*singles, z], tables, 1e9)
    assert result.how == {**dict.fromkeys(singles, "network"), z: "plate"}


def test_crossed_plates_are_refused_with_their_blocks():
    a, b, leaves = Block("a", (300,), 32), Block("b", (300,), 32), Block("leaves", (300,), 2)
    first, second = np.divmod(np.arange(90_000), 300)
    tables = [
        flat_table((a, first), (b, second)),
        flat_table((leaves, range(300)), (a, range(300))),
    ]
    with pytest.raises(TooLarge, match="memory=") as caught:
        eliminate([a, b, leaves], tables, 4e9)
    assert caught.value.blocks == [a, b]


def test_a_plate_that_does_not_fit_is_refused_with_its_size():
    z = Block("z", (100_000,), 1000)
    with pytest.raises(TooLarge, match="'z' needs about 1.6 GB.*limit is 1 MB"):
        eliminate([z], [flat_table((z, np.arange(100_000)))], 1e6)


@pytest.mark.parametrize("structure", [factor_problems.ragged_plates, factor_problems.time_first])
@pytest.mark.parametrize(("device", "dtype"), [("jax", "float64"), ("cpu", "float32")])
def test_other_devices_and_precisions(structure, device, dtype):
    if device == "jax":
        pytest.importorskip("jax")
    with aesara.config.change_flags(floatX=dtype):
        problem = Problem(0, zeros=0)
        structure(problem)
        result, truth = eliminate(problem.blocks, problem.tables, 1e9), Truth(problem)
        rows, uniforms = placeholder([None], "int64"), placeholder([None, result.n_uniforms])
        values = {**problem.values, rows: [2, 0], uniforms: np.zeros((2, result.n_uniforms))}
        first = problem.blocks[0]
        outputs = [result.log_partition, result.belief(first), result.draw(rows, uniforms)[first]]
        function = compile_graph(list(values), [*outputs, *result.mode().values()], device)
        total, belief, draws, *best = function(*(np.array(x, v.dtype) for v, x in values.items()))
    assert total.dtype == belief.dtype == dtype
    assert_allclose(total, truth.log_partition, rtol=1e-5)
    assert_allclose(belief, truth.belief(first), atol=1e-5)
    assert (draws == first.size - 1).all()
    assert (truth.number(best) == truth.log_weights.argmax(1)).all()


def test_many_separate_sequences_are_chains_and_their_starts_go_first():
    blocks, tables = [], []
    for _ in range(40):
        start, z = Block("start", (), 30), Block("z", (20,), 30)
        blocks += [start, z]
        tables += [
            flat_table((start, [0]), (z, [0])),
            flat_table((z, range(19)), (z, range(1, 20))),
        ]
    result = eliminate(blocks, tables, 1e9)
    assert list(result.how.values()) == ["plate", "chain"] * 40
    assert result.cells == 40 * 21 * 30**2
