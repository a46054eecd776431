import _thread
import gc
import itertools
import pickle
import threading
import weakref

import aeppl_sigma as sg
from aeppl_sigma.inference.loopy import propagation
from aeppl_sigma.ops import compile_graph

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from tests.factor_graphs import Enumerated, Pairwise, grid, grid_edges, random_tree


def loopy(graph, realized=None, inputs=None, device="cpu", **settings):
    method = sg.Loopy(**settings)
    return sg.infer(graph, realized=realized, inputs=inputs, method=method, device=device)


def random_grid(seed=0, height=3, width=3, states=2, coupling=0.5):
    rng = np.random.default_rng(seed)
    pairs = coupling * rng.normal(size=(len(grid_edges(height, width)[0]), states, states))
    return rng.normal(size=(height * width, states)), pairs


def textbook(unary, pairs, first, second, sweeps, damping):
    """Pairwise belief propagation in plain loops: the beliefs after parallel sweeps."""
    tables = dict(zip(zip(first, second), pairs)) | dict(
        zip(zip(second, first), pairs.swapaxes(1, 2))
    )
    sent = {edge: np.zeros(unary.shape[1]) for edge in tables}

    def heard(i, but=None):
        return unary[i] + sum(m for (k, j), m in sent.items() if j == i and k != but)

    for _ in range(sweeps):
        fresh = {(i, j): logsumexp(t + heard(i, j)[:, None], 0) for (i, j), t in tables.items()}
        sent = {edge: damping * sent[edge] + (1 - damping) * fresh[edge] for edge in sent}
    return softmax([heard(i) for i in range(len(unary))], 1)


def sprinkler():
    graph = sg.FactorGraph()
    for name in "csrw":
        graph.add_variable(name, ["no", "yes"])
    wet = np.array([[0, 0.9], [0.9, 0.99]])
    with np.errstate(divide="ignore"):
        graph.add_factor(["c"], np.log([0.5, 0.5]))
        graph.add_factor(["c", "s"], np.log([[0.5, 0.5], [0.9, 0.1]]))
        graph.add_factor(["c", "r"], np.log([[0.8, 0.2], [0.2, 0.8]]))
        graph.add_factor(["s", "r", "w"], np.log(np.stack([1 - wet, wet], -1)))
    return graph


def clique(n, table, unary=None):
    graph = sg.FactorGraph()
    graph.add_variable("x", len(table), (n,))
    first, second = np.triu_indices(n, 1)
    graph.add_factor([("x", first), ("x", second)], table)
    if unary is not None:
        graph.add_factor(["x"], unary)
    return graph


def frustrated():
    return clique(5, -4 * np.eye(2), [0, 0.3])


def test_sprinkler_counts_its_loop_twice():
    post = loopy(sprinkler())
    assert post["w"].probs[1] == pytest.approx(0.5985, abs=1e-5)
    assert sg.infer(sprinkler())["w"].probs[1] == pytest.approx(0.6471)
    assert post.log_evidence == pytest.approx(0, abs=1e-5)
    assert post.converged and not post.exact and "approximate" in repr(post.plan)
    assert np.isnan(post.log_evidence_se) and np.isnan(post["w"].mcse)
    assert post.residuals[-1] <= 1e-6 < post.residuals[-2]


def test_sprinkler_from_its_file(data_dir):
    graph = sg.read_network(data_dir / "bif-dialects" / "agrum-WaterSprinkler.bif")
    assert loopy(graph)["w"].probs[1] == pytest.approx(0.5985, abs=1e-5)


def test_evidence_that_cuts_the_loop_makes_it_exact():
    post, truth = (
        loopy(sprinkler(), {"c": "yes", "w": 1}),
        Enumerated(sprinkler(), {"c": 1, "w": 1}),
    )
    assert post.exact and post["r"].mcse == post.log_evidence_se == 0
    assert post.log_evidence == pytest.approx(truth.log_evidence, abs=1e-12)
    np.testing.assert_allclose(post["r"].probs, truth.marginal("r")[0], atol=1e-12)


def test_the_joint_mode_is_not_the_marginal_modes():
    graph = sg.FactorGraph()
    graph.add_variable("a", 2)
    graph.add_variable("b", 2)
    graph.add_factor(["a", "b"], [[-np.inf, np.log(3)], [np.log(2), np.log(2)]])
    post = loopy(graph)
    assert dict(post.mode()) == {"a": 0, "b": 1}
    assert [post[name].probs.argmax() for name in "ab"] == [1, 1]


@pytest.mark.parametrize(
    "options", [{}, {"zeros": 0.25}, {"scale": 900}, {"whole": True, "zeros": 0.1}], ids=str
)
def test_exact_on_trees(options):
    for seed in range(25):
        graph, realized = random_tree(seed, **options), {"v2": 0} if seed % 2 else {}
        truth = Enumerated(graph, realized)
        if truth.log_evidence == -np.inf:
            with pytest.raises(sg.ImpossibleEvidence):
                loopy(graph, realized)
            continue
        post = loopy(graph, realized)
        assert post.exact and post.converged
        assert post.log_evidence == pytest.approx(truth.log_evidence, abs=1e-9)
        for name in post:
            np.testing.assert_allclose(post[name].probs, truth.marginal(name)[0], atol=1e-10)
        assert truth.score(post.mode()) == pytest.approx(truth.log_weights.max())


def test_news_crosses_a_long_rigid_chain():
    unary = np.zeros((1500, 2))
    unary[0, 0], unary[-1, 1] = 900, 1000
    post = loopy(grid(1, 1500, unary, np.where(np.eye(2), 0, -np.inf)))
    assert post.exact and post.log_evidence == pytest.approx(1000)
    np.testing.assert_allclose(np.log(post["pixel"].probs[:, 0]), -100)


@pytest.mark.parametrize(
    "states, damping, sweeps", [(2, 0.5, 3), (2, 0, 4), (5, 0.3, 2), (2, 0, 0)]
)
def test_exactly_n_sweeps(states, damping, sweeps):
    unary, pairs = random_grid(states=states, coupling=1)
    post = loopy(grid(3, 3, unary, pairs), damping=damping, sweeps=sweeps)
    assert len(post.residuals) == sweeps and not post.converged
    expected = textbook(unary, pairs, *grid_edges(3, 3), sweeps, damping)
    np.testing.assert_allclose(post["pixel"].probs, expected, atol=1e-12)


def test_sweeps_go_on_past_convergence():
    post = loopy(grid(3, 3, *random_grid()), sweeps=600)
    assert len(post.residuals) == 600 and post.converged


def test_a_tree_is_not_called_exact_too_early():
    assert not loopy(grid(1, 9, *random_grid(0, 1, 9)), sweeps=3).exact


def test_heavy_damping_does_not_stop_short():
    graph = grid(3, 3, *random_grid())
    slow, sharp = loopy(graph, damping=0.99), loopy(graph, damping=0, epsilon=1e-300)
    np.testing.assert_allclose(slow["pixel"].probs, sharp["pixel"].probs, atol=2e-6)


def test_bethe_evidence_is_the_free_energy_of_the_beliefs():
    unary, pairs = random_grid(states=3)
    post = loopy(grid(3, 3, unary, pairs), epsilon=1e-12)
    beliefs, edges = post["pixel"].probs, grid_edges(3, 3)
    degrees = np.bincount(np.concatenate(edges))[:, None]
    expected = (beliefs * (unary + (degrees - 1) * np.log(beliefs))).sum()
    for i, j, table in zip(*edges, pairs):
        joint = post.joint(("pixel", j), ("pixel", i)).T
        np.testing.assert_allclose(joint.sum(1), beliefs[i], atol=1e-10)
        expected += (joint * (table - np.log(joint))).sum()
    assert post.log_evidence == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("stand_in", [-1e9, -1e30, np.finfo(float).min])
def test_huge_negative_values_act_as_zeros(stand_in):
    for seed in range(5):
        unary, pairs = random_grid(seed, states=3)
        banned = np.random.default_rng(seed).random(pairs.shape) < 0.35
        banned[:, 0, 0] = False
        hard = loopy(grid(3, 3, unary, np.where(banned, -np.inf, pairs)), sweeps=3000)
        soft = loopy(grid(3, 3, unary, np.where(banned, stand_in, pairs)), sweeps=3000)
        np.testing.assert_allclose(soft["pixel"].probs, hard["pixel"].probs, atol=1e-5)
        assert soft.log_evidence == pytest.approx(hard.log_evidence, abs=1e-4)


def test_oscillation_is_no_answer():
    with pytest.raises(sg.NotConverged, match="more damping") as caught:
        loopy(frustrated(), damping=0)
    last = caught.value.posterior
    assert not last.converged and last.residuals[-1] > 1
    np.testing.assert_allclose(last["x"].probs.sum(1), 1)
    with pytest.raises(sg.NotConverged, match="Max-product"):
        last.mode()
    assert loopy(frustrated(), damping=0.8).converged


def test_runaway_messages_do_not_become_impossible_evidence():
    graph = clique(5, np.where(np.eye(2), 0, -np.inf), [0, 1])
    post = loopy(graph, damping=0, sweeps=1000)
    assert (post["x"].probs[:, 1] == 1).all() and post.log_evidence == pytest.approx(5)


def test_impossible_evidence():
    with pytest.raises(sg.ImpossibleEvidence, match="on s, r, w"):
        loopy(sprinkler(), {"s": "no", "r": "no", "w": "yes"})
    with pytest.raises(sg.ImpossibleEvidence, match="row 1"):
        loopy(sprinkler(), {"s": "no", "r": ["yes", "no"], "w": "yes"})


def test_rows_are_separate_queries():
    rows = {"c": ["yes", None, "no"], "w": [None, "yes", "yes"]}
    post = loopy(sprinkler(), rows)
    for row in range(3):
        single = loopy(sprinkler(), {name: column[row] for name, column in rows.items()})
        assert post.log_evidence[row] == single.log_evidence
        np.testing.assert_array_equal(post["r"].probs[row], single["r"].probs)
        assert post.mode()["s"][row] == single.mode()["s"]


def test_mode_breaks_ties_consistently():
    board = loopy(grid(6, 7, np.zeros(2), -np.eye(2))).mode()["pixel"]
    first, second = grid_edges(6, 7)
    assert (board[first] != board[second]).all()
    different = np.where(np.eye(4), -np.inf, 0)
    assert sorted(loopy(clique(4, different)).mode()["x"]) == [0, 1, 2, 3]
    with pytest.raises(sg.ImpossibleEvidence, match="search"):
        loopy(clique(5, different)).mode()
    with pytest.raises(sg.NotConverged, match="positive probability"):
        loopy(clique(9, np.where(np.eye(8), -np.inf, 0))).mode()


def test_mode_fills_a_latin_square():
    graph, cells = sg.FactorGraph(), np.arange(25).reshape(5, 5)
    graph.add_variable("x", 5, (25,))
    pairs = [pair for line in [*cells, *cells.T] for pair in itertools.combinations(line, 2)]
    graph.add_factor([("x", side) for side in np.array(pairs).T], np.where(np.eye(5), -np.inf, 0))
    square = loopy(graph).mode()["x"].reshape(5, 5)
    assert all(len(set(line)) == 5 for line in [*square, *square.T])


def test_draws_and_joint_tables_on_a_tree():
    graph, realized = sprinkler(), {"c": "no"}
    post, truth = loopy(graph, realized), Enumerated(graph, {"c": 0}).probs.sum((0, 2))
    graph.add_factor(["s"], [0, 9])
    np.testing.assert_allclose(post.joint("s", "w"), truth, atol=1e-12)
    draws = post.sample(20000, seed=0)
    counts = np.bincount(2 * draws["s"] + draws["w"]).reshape(2, 2)
    np.testing.assert_allclose(counts / 20000, truth, atol=0.015)


def test_a_count_that_no_message_has_reached_is_refused():
    srng = at.random.RandomStream(0)
    count = srng.poisson(1 + srng.bernoulli(0.3), name="n")
    with pytest.raises(sg.TooLarge, match="'n' keep growing"):
        sg.infer(count, method=sg.Loopy(sweeps=0))


def test_what_loops_leave_undefined_is_refused():
    post = loopy(sprinkler())
    with pytest.raises(sg.ModelError, match="none to draw from"):
        post.sample(1)
    for names, cause in {"cw": "share a factor", "cc": "twice", "": "one or more"}.items():
        with pytest.raises(sg.ModelError, match=cause):
            post.joint(*names)
    with pytest.raises(sg.ModelError, match="Did you mean 'w'"):
        post["W"]


def test_graphs_with_nothing_to_propagate():
    graph = sg.FactorGraph()
    assert loopy(graph).log_evidence == 0 and dict(loopy(graph).mode()) == {}
    graph.add_variable("alone", 3)
    graph.add_variable("none", 2, (0,))
    graph.add_factor(["none", "alone"], np.zeros((2, 3)))
    post = loopy(graph)
    assert post.exact and post.log_evidence == pytest.approx(np.log(3))
    assert post["none"].probs.shape == (0, 2) and post.mode()["alone"] == 0


def test_a_second_call_compiles_nothing_and_sees_new_values(monkeypatch):
    unary, pairs = random_grid()
    shared, scale = aesara.shared(np.zeros_like(unary)), at.scalar("scale")
    graph, expected = grid(3, 3, np.zeros(2), scale * pairs), loopy(grid(3, 3, unary, 2 * pairs))
    graph.add_factor(["pixel"], shared)
    loopy(graph, inputs={scale: 1.0})
    monkeypatch.setattr(propagation, "compile_graph", None)
    shared.set_value(unary)
    post = loopy(graph, inputs={scale: 2.0})
    np.testing.assert_allclose(post["pixel"].probs, expected["pixel"].probs, atol=1e-12)
    with pytest.raises(sg.ModelError, match="NaN"):
        loopy(graph, inputs={scale: np.nan})


def test_the_cache_follows_the_graph_and_dies_with_it():
    graph = sprinkler()
    post = loopy(graph)
    graph.add_factor(["w"], [0, -np.inf])
    assert loopy(graph)["w"].probs[0] == 1
    alive = weakref.ref(graph)
    del graph
    gc.collect()
    assert alive() is None
    assert dict(pickle.loads(pickle.dumps(post)).mode()) == dict(post.mode())


def test_too_large_before_allocating():
    graph = sg.FactorGraph()
    graph.add_variable("wide", 10**6, (10**5,))
    with pytest.raises(sg.TooLarge, match="TB"):
        loopy(graph)
    with pytest.raises(sg.TooLarge, match="memory="):
        loopy(sprinkler(), memory=100)


def test_stops_on_ctrl_c():
    graph = grid(40, 40, *random_grid(0, 40, 40))
    loopy(graph, sweeps=1)
    threading.Timer(0.1, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        loopy(graph, sweeps=10**9)


@pytest.mark.parametrize("way", ["float32", "numpy", "jax"])
@pytest.mark.parametrize("rule", [False, True])
def test_other_arithmetic_agrees(way, rule):
    if way == "jax":
        pytest.importorskip("jax")
    unary, table = 3 * random_grid(states=3)[0], np.eye(3)
    expected = loopy(grid(3, 3, unary, table))["pixel"].probs
    flags = {"float32": {"floatX": "float32"}, "numpy": {"cxx": ""}, "jax": {}}[way]
    with aesara.config.change_flags(**flags):
        graph = grid(3, 3, unary, Pairwise("smooth", table.astype("float32")) if rule else table)
        probs = loopy(graph, device="jax" if way == "jax" else "cpu")["pixel"].probs
    assert probs.dtype == ("float32" if way == "float32" else "float64")
    np.testing.assert_allclose(probs, expected, atol=2e-5)


def test_a_device_sweeps_rules_in_few_launches_and_compiles_them_once(count_device, quick_compiler):
    for scale in 1, 2:
        graph = grid(3, 3, scale * random_grid()[0], Pairwise("smooth", np.eye(2)))
        with count_device() as counts:
            probs = loopy(graph, sweeps=200, device="jax")["pixel"].probs
        np.testing.assert_allclose(probs, loopy(graph, sweeps=200)["pixel"].probs)
    assert counts.launches < 20 and "jit(_sweeps)" in counts.programs
    assert counts.compilations <= 1  # of the first messages, which are zeros


def test_a_rule_runs_beside_tables_and_follows_its_attributes():
    (unary, pairs), rule = random_grid(), Pairwise("diagonal", np.zeros((2, 2)))
    graphs = [grid(3, 3, unary, pairs), grid(3, 3, unary, pairs)]
    for graph, factor in zip(graphs, [np.eye(2), rule]):
        graph.add_factor([("pixel", [0, 4]), ("pixel", [4, 8])], factor)
    realized = {"pixel": [1] + [None] * 8}
    loopy(graphs[1], realized)
    rule.log_table = np.eye(2)
    expected, post = (loopy(graph, realized) for graph in graphs)
    np.testing.assert_allclose(post["pixel"].probs, expected["pixel"].probs, atol=1e-5)
    assert np.isnan(post.log_evidence) and all(link.memory is None for link in rule.out_links)
    with pytest.raises(sg.ModelError, match="table for every factor"):
        post.mode()
    with pytest.raises(sg.ModelError, match="'diagonal' has an update rule"):
        sg.infer(graphs[1])


def test_a_rule_with_inputs_zeros_and_faults():
    power = at.scalar("power")

    class Tempered(sg.FactorNode):
        def message_to(self, target, incoming):
            return sum(incoming.values()) * power

    graph = sg.FactorGraph()
    graph.add_variable("a", 3)
    graph.add_variable("b", 3)
    graph.add_factor(["a"], [-np.inf, 0, np.log(3)])
    graph.add_factor(["a", "b"], Tempered("tempered"))
    np.testing.assert_allclose(loopy(graph, inputs={power: 2})["b"].probs, [0, 0.1, 0.9], atol=1e-6)
    for realized in {"a": 0}, {"b": 0}:
        with pytest.raises(sg.ImpossibleEvidence):
            loopy(graph, realized, {power: 2})
    with pytest.raises(sg.ModelError, match="sent NaN"):
        loopy(graph, inputs={power: -1})


def test_a_rule_that_needs_numbers_is_told_why_it_gets_none():
    class Eager(sg.FactorNode):
        def message_to(self, target, incoming):
            return sum(incoming.values()).eval()

    with pytest.raises(sg.MessageError, match="Eager.*symbolic messages"):
        loopy(grid(2, 2, np.zeros(2), Eager("eager")))


def test_the_links_of_a_run_are_a_fixed_point_of_the_nodes():
    graph = grid(3, 3, *random_grid())
    graph.add_factor([("pixel", 0), ("pixel", 8)], Pairwise("corner", np.eye(2)))
    post = loopy(graph, epsilon=1e-10)
    nodes = list(post.to_networkx())
    np.testing.assert_allclose(nodes[0].belief.weight.data, post["pixel"].probs)
    assert not set(nodes) & set(graph.to_networkx())
    for node in nodes:
        node.compute()
        assert all(other.quiescent for other in nodes)


def test_particles_estimate_integrals():
    graph, x = sg.FactorGraph(), np.linspace(-8, 8, 201)
    for name in "ab":
        graph.add_variable(name, particles=x, log_densities=np.full(201, -np.log(201 * 0.08)))
    graph.add_factor(["a"], -0.5 * (x - 1) ** 2)
    graph.add_factor(["a", "b"], -0.5 * (x[:, None] - x) ** 2)
    post = loopy(graph)
    assert not post.exact and post.log_evidence == pytest.approx(np.log(2 * np.pi), abs=1e-5)
    assert (post["b"].mean, post["b"].sd) == pytest.approx((1, np.sqrt(2)), abs=1e-4)


def test_symbolic_evidence_has_the_gradient_of_its_value():
    unary, table = random_grid(states=3)[0], np.array([[1, 0, -np.inf], [0, 1, 0], [0, 0, 1]])
    shift, seen = at.vector(), aesara.shared(np.full(9, np.nan))
    graph = grid(3, 3, unary, shift[1] * np.eye(3) + table)
    graph.add_factor(["pixel"], shift[0] * np.arange(3))
    estimate = sg.log_evidence(
        graph, realized={"pixel": seen}, potentials=[shift**2], method=sg.Loopy(epsilon=1e-12)
    )
    function = compile_graph([shift], [estimate, aesara.grad(estimate, shift)])
    seen.set_value(np.array([1] + [np.nan] * 8))
    point = np.array([0.3, -0.2])
    value, gradient = function(point)
    expected = loopy(graph, {"pixel": seen}, {shift: point}).log_evidence
    assert value == pytest.approx(expected + point @ point)
    slopes = [(function(point + h)[0] - function(point - h)[0]) / 2e-5 for h in 1e-5 * np.eye(2)]
    np.testing.assert_allclose(gradient, slopes, rtol=1e-6)


def test_symbolic_evidence_of_rows_and_of_oscillations():
    rows = {"s": "no", "r": ["yes", "no"], "w": "yes"}
    estimate = sg.log_evidence(sprinkler(), realized=rows, method=sg.Loopy())
    np.testing.assert_allclose(np.exp(aesara.function([], estimate)()), [0.369, 0])
    with pytest.raises(sg.NotConverged):
        compile_graph([], [sg.log_evidence(frustrated(), method=sg.Loopy(damping=0))])()


@pytest.mark.parametrize(("size", "sweeps"), [((2, 2), 3), ((4, 5), None), ((1, 4), None)])
def test_symbolic_evidence_under_jax(size, sweeps):
    pytest.importorskip("jax")
    unary, pairs = random_grid(0, *size, states=3)
    shift, seen = at.vector(), at.matrix()
    graph = grid(*size, unary, shift[1] * np.eye(3) + np.triu(np.full((3, 3), -np.inf), 2))
    if 1 not in size:
        graph.add_factor([("pixel", index) for index in grid_edges(*size)], shift[0] * pairs)
    graph.add_factor(["pixel"], shift[0] * np.arange(3))
    graph.add_factor([], shift.sum())
    method = sg.Loopy(epsilon=1e-12, sweeps=sweeps)
    estimate = sg.log_evidence(graph, realized={"pixel": seen}, method=method)
    outputs = [estimate, aesara.grad(estimate.dot([1.0, 2.0, 3.0]), shift)]
    rows = np.full((3, len(unary)), np.nan)
    rows[1, 0], rows[2, :2] = 1, (0, 2)
    values = np.array([0.3, -0.2]), rows
    expected = compile_graph([shift, seen], outputs)(*values)
    for a, b in zip(aesara.function([shift, seen], outputs, mode="JAX")(*values), expected):
        np.testing.assert_allclose(a, b, rtol=1e-9)


def test_an_oscillation_under_jax_is_nan():
    pytest.importorskip("jax")
    estimate = sg.log_evidence(frustrated(), method=sg.Loopy(damping=0))
    assert np.isnan(aesara.function([], estimate, mode="JAX")())


def test_constant_rows_of_evidence_under_jax():
    pytest.importorskip("jax")
    rows = {"s": ["no", None, "yes"], "r": ["yes", "no", None], "w": "yes"}
    estimate = sg.log_evidence(sprinkler(), realized=rows, method=sg.Loopy(epsilon=1e-12))
    expected = sg.infer(sprinkler(), realized=rows).log_evidence
    np.testing.assert_allclose(aesara.function([], estimate, mode="JAX")(), expected)


@pytest.mark.filterwarnings("error")
def test_stand_ins_for_zero_beyond_float32():
    unary, pairs = random_grid(states=3)
    unary[:, 0], pairs[:, 1, 2] = -1e300, -1e300
    expected = loopy(grid(3, 3, unary, pairs))["pixel"].probs
    with aesara.config.change_flags(floatX="float32"):
        found = loopy(grid(3, 3, unary, pairs))["pixel"].probs
    np.testing.assert_allclose(found, expected, atol=1e-4)
