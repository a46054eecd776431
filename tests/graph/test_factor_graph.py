import pickle

import aeppl_sigma as sg
from aeppl_sigma.backend.evaluator import value_of

import aesara
import aesara.tensor as at
import numpy as np
import pandas as pd
import pytest

from tests.factor_graphs import Enumerated


@pytest.fixture
def graph():
    graph = sg.FactorGraph()
    graph.add_variable("rain", states=["no", "yes"])
    graph.add_variable("pixel", states=3, batch_shape=(4,))
    graph.add_variable("image", states=2, batch_shape=(2, 3))
    return graph


@pytest.mark.parametrize("states", [0, -1, 2.5, True, None, "ab", [], ["a", "a"], [[1]], {1, 2}])
def test_bad_states(graph, states):
    with pytest.raises(sg.ModelError, match="states of 'x'"):
        graph.add_variable("x", states)


@pytest.mark.parametrize("shape", [(-1,), (2.0,), "3", None, (10**6, 10**6)])
def test_bad_batch_shape(graph, shape):
    with pytest.raises(sg.ModelError, match="'x'"):
        graph.add_variable("x", 2, shape)


@pytest.mark.parametrize("name, complaint", [("rain", "already has"), (3, "must be a string")])
def test_bad_names(graph, name, complaint):
    with pytest.raises(sg.ModelError, match=complaint):
        graph.add_variable(name, 2)


@pytest.mark.parametrize(
    "scope, values, complaint",
    [
        (["rian"], [0, 0], "Did you mean 'rain'"),
        ("rain", [0, 0], "must be a list"),
        (["rain"], [0, np.nan], "NaN or \\+inf"),
        (["rain"], [0, np.inf], "NaN or \\+inf"),
        (["rain"], [0, 0, 0], "must have shape \\(2,\\)"),
        (["rain"], [0], "must have shape"),
        (["rain"], 0.0, "must have shape"),
        (["rain"], np.zeros((2, 2)), "must have shape"),
        (["rain"], ["0", "1"], "real numbers"),
        (["rain"], [1j, 0], "real numbers"),
        (["rain"], np.ma.masked_array([0, 1], [0, 1]), "real numbers"),
        (["rain", "rain"], [[0, 1], [2]], "rectangular"),
        (["rain"], at.scalar(), "must have shape"),
        (["rain"], at.tensor("float64", shape=(3,)), "must have shape"),
        (["pixel"], np.zeros((3, 4)), "must have shape \\(4, 3\\), or \\(3,\\)"),
        ([("pixel", [4])], np.zeros(3), "Cannot index 'pixel'"),
        ([("pixel", [0.5])], np.zeros(3), "Cannot index 'pixel'"),
        ([("pixel", at.lvector())], np.zeros(3), "Cannot index 'pixel'"),
        ([("rain", [0])], np.zeros(2), "Cannot index 'rain'"),
        ([("pixel", [0, 1]), ("pixel", [1, 2, 3])], np.zeros((3, 3)), "do not broadcast"),
    ],
)
def test_a_bad_factor_leaves_the_graph_as_it_was(graph, scope, values, complaint):
    version = graph.version
    with pytest.raises(sg.ModelError, match=complaint):
        graph.add_factor(scope, values)
    assert not graph.factors and graph.version == version


@pytest.mark.parametrize(
    "item, entries",
    [
        (("pixel", 2), [2]),
        (("pixel", [-1, 0]), [3, 0]),
        (("pixel", pd.Series([1, 1], index=[5, 6], dtype="uint8")), [1, 1]),
        (("pixel", range(2)), [0, 1]),
        (("pixel", np.s_[1::2]), [1, 3]),
        (("pixel", np.array([True, False, False, True])), [0, 3]),
        (("pixel", []), []),
        (("image", np.s_[:, 1:]), [1, 2, 4, 5]),
        (("image", ([0, 1], [2, 0])), [2, 3]),
        (("image", [0, 1], [2, 0]), [2, 3]),
    ],
)
def test_indices_follow_numpy(graph, item, entries):
    graph.add_factor([item, "rain"], np.zeros((graph.variables[item[0]].size, 2)))
    (factor,) = graph.factors
    assert [slot.entries.tolist() for slot in factor.slots] == [entries, [0] * len(entries)]


@pytest.mark.parametrize("shape", [(2, 3, 2), (6, 2), (3, 2), (2, 1, 2), (1, 1, 2), (2,)])
@pytest.mark.parametrize("symbolic", [False, True])
def test_values_broadcast_over_a_plate(graph, shape, symbolic):
    values = np.random.default_rng(0).normal(size=shape)
    graph.add_factor(["image"], aesara.shared(values, shape=shape) if symbolic else values)
    expected = values if shape == (6, 2) else np.broadcast_to(values, (2, 3, 2)).reshape(6, 2)
    (table,) = graph.tables()[1]
    assert table.log_values.type.shape in [(1, 6, 2), (1, 1, 2)]
    np.testing.assert_array_equal(np.broadcast_to(value_of(table.log_values)[0], (6, 2)), expected)


def test_arrays_are_copied(graph):
    values, index = np.zeros((2, 3)), np.array([0, 1])
    graph.add_factor([("pixel", index)], values)
    values[:], index[:] = 1, 3
    assert not graph.factors[0].log_values.any()
    assert graph.factors[0].slots[0].entries.tolist() == [0, 1]


def test_symbolic_shapes_are_checked_when_they_run(graph):
    values = at.vector()
    graph.add_factor(["rain"], values)
    with pytest.raises(sg.ModelError, match="must have shape"):
        value_of(graph.factors[0].log_values, {values: np.zeros(3)})


def test_a_list_may_hold_symbols(graph):
    weight = at.scalar()
    graph.add_factor(["rain"], [0.1, weight])
    assert value_of(graph.factors[0].log_values, {weight: np.array(2.0)}).tolist() == [[0.1, 2.0]]


@pytest.mark.parametrize("seed", range(6))
def test_repeated_entries_take_the_diagonal(seed):
    rng = np.random.default_rng(seed)
    entries, values = rng.integers(3, size=(4, 10)), rng.normal(size=(10, 2, 2, 2, 2))
    values = values[0] if seed % 2 else values
    graphs = [sg.FactorGraph(), sg.FactorGraph()]
    for graph, given in zip(graphs, [values, aesara.shared(values)]):
        graph.add_variable("x", 2, (3,))
        graph.add_factor([("x", index) for index in entries], given)
    for factor, twin in zip(*(graph.factors for graph in graphs)):
        assert all(len(set(row)) == len(row) for row in zip(*(s.entries for s in factor.slots)))
        np.testing.assert_array_equal(value_of(twin.log_values), factor.log_values)
    every = np.broadcast_to(values, (10, 2, 2, 2, 2))
    for state in np.ndindex(2, 2, 2):
        expected = every[(np.arange(10), *np.array(state)[entries])].sum()
        assert Enumerated(graphs[0]).log_weights[state] == pytest.approx(expected)


def test_the_child_must_be_in_the_scope(graph):
    with pytest.raises(sg.ModelError, match="not in its scope"):
        graph.add_factor(["rain"], [0, 0], child="pixel")


def test_particles_bring_their_importance_weights(graph):
    graph.add_variable("x", batch_shape=(2,), particles=np.eye(2, 5), log_densities=np.ones(5))
    assert graph.variables["x"].size == 5
    np.testing.assert_allclose(graph.factors[0].log_values, np.full((1, 5), -1 - np.log(5)))
    with pytest.raises(sg.ModelError, match="particles of 'y'"):
        graph.add_variable("y", batch_shape=(3,), particles=np.eye(2, 5))


def test_pickles_with_its_nodes(graph):
    graph.add_factor(["rain", "pixel"], np.zeros((2, 3)))
    graph.to_networkx()
    copy = pickle.loads(pickle.dumps(graph))
    assert copy.factors[0].slots[0].block is copy.variables["rain"].block
    assert len(copy.to_networkx().edges) == 4
