import aeppl_sigma as sg
from aeppl_sigma.backend.evaluator import value_of

import aesara.tensor as at
import networkx as nx
import numpy as np
import pytest

from tests.factor_graphs import Enumerated, Pairwise, grid, random_tree, step_to_rest


def test_like_factors_share_one_node_and_one_link():
    graph = grid(30, 30, np.zeros(2), np.eye(2))
    drawn = graph.to_networkx()
    assert isinstance(drawn, nx.DiGraph)
    assert (len(drawn), len(drawn.edges)) == (3, 4)
    for source, target, link in drawn.edges(data="data"):
        assert isinstance(link, sg.LinkData)
        assert (source, target) == ((link.vn, link.fn) if link.to_fn else (link.fn, link.vn))
        assert isinstance(link.vn, sg.VariableNode) and isinstance(link.fn, sg.FactorNode)
        assert link in source.out_links and link in target.in_links


def test_nodes_and_links_persist_as_the_graph_grows():
    graph = grid(2, 2, np.zeros(2), np.eye(2))
    before = list(graph.to_networkx().edges(data="data"))
    graph.add_factor([("pixel", 0)], [0, 1])
    after = list(graph.to_networkx().edges(data="data"))
    assert set(before) < set(after)


@pytest.mark.parametrize("seed", [0, 3])
def test_stepping_a_tree_gives_its_marginals(seed):
    graph = random_tree(seed, zeros=0.1)
    truth = Enumerated(graph)
    for name, node in step_to_rest(graph).items():
        np.testing.assert_allclose(node.belief.weight.data, truth.marginal(name), atol=1e-6)


def test_stepping_a_rule_with_one_variable_in_both_positions():
    unary, table = np.random.default_rng(0).normal(size=(4, 3)), np.eye(3) * 2
    unary[1, 0] = -np.inf
    truth = Enumerated(grid(1, 4, unary, table)).marginal("pixel")
    for pairs in table, Pairwise("smooth", table):
        belief = step_to_rest(grid(1, 4, unary, pairs))["pixel"].belief
        np.testing.assert_allclose(belief.weight.data, truth, atol=1e-6)


def test_nodes_wired_by_hand():
    class Double(sg.FactorNode):
        def message_to(self, target, incoming):
            assert list(incoming) == [first]
            return incoming[first] * 2

    source, double = sg.FactorNode("source"), Double("double")
    first, second = sg.VariableNode("first"), sg.VariableNode("second")
    ends = [(first, source, False), (first, double, True), (second, double, False)]
    links = [sg.LinkData(*end, ((1,), (2,), (), ())) for end in ends]
    for link in links:
        link.vn.add_link(link)
        link.fn.add_link(link)
    assert first.quiescent
    links[0].write(sg.Message(sg.MessageType.Parameter, (1,), (2,), parameter=[[1.0, 3.0]]))
    assert not first.quiescent and double.quiescent
    first.compute()
    assert first.quiescent and not double.quiescent
    double.compute()
    assert second.belief.parameter.data.tolist() == [[2, 6]]
    with pytest.raises(sg.MessageError, match="Expected a link of"):
        second.add_link(links[0])


def test_symbolic_tables_give_symbolic_messages():
    graph, weight = sg.FactorGraph(), at.scalar()
    graph.add_variable("a", 2)
    graph.add_factor(["a"], [0, weight])
    variable, factor = graph.to_networkx()
    factor.compute()
    weights = value_of(variable.belief.weight, {weight: np.log(np.array(3.0))})
    np.testing.assert_allclose(weights, [[0.25, 0.75]])


def test_messages_carry_the_particles_of_their_entries():
    graph, particles = sg.FactorGraph(), np.arange(6.0).reshape(2, 3)
    graph.add_variable("x", batch_shape=(2,), particles=particles)
    graph.add_factor([("x", 1), ("x", 0)], np.eye(3))
    node = step_to_rest(graph)["x"]
    np.testing.assert_array_equal(
        node.out_links[0].memory.particles[0].data[..., 0], particles[::-1]
    )


@pytest.mark.parametrize(
    "rule, error, complaint",
    [
        (sg.FactorNode.message_to, sg.ModelError, "override `message_to`"),
        (lambda *_: np.zeros(2), sg.MessageError, "Expected a Message from"),
        (lambda _, __, incoming: sum(incoming.values()), sg.MessageError, "sample shape \\(2,\\)"),
    ],
)
def test_bad_rules(rule, error, complaint):
    graph, node = sg.FactorGraph(), type("Rule", (sg.FactorNode,), {"message_to": rule})("rule")
    graph.add_variable("a", 2)
    graph.add_variable("b", 3)
    graph.add_factor(["a", "b"], node)
    with pytest.raises(error, match=complaint):
        node.compute()


def test_a_rule_joins_once_and_has_no_table():
    node = Pairwise("smooth", np.eye(2))
    graph = grid(1, 3, np.zeros(2), node)
    with pytest.raises(sg.ModelError, match="already has links"):
        graph.add_factor([("pixel", 0), ("pixel", 2)], node)
    with pytest.raises(sg.ModelError, match="two positions"):
        graph.add_factor([("pixel", 0), ("pixel", 0)], Pairwise("loop", np.eye(2)))
    with pytest.raises(sg.ModelError, match="'smooth' has an update rule.*Loopy"):
        graph.tables()
