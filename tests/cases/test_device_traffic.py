"""What the exact and loopy engines and EM ask of a device: few programs, and few transfers."""

import pickle
import sys

import aeppl_sigma as sg
from aeppl_sigma.ops import compile_graph

import aesara.tensor as at
import numpy as np
import pytest
from aesara.raise_op import CheckAndRaise
from numpy.testing import assert_allclose

jax = pytest.importorskip("jax")

from aeppl_sigma.ops.jax import devices  # noqa: E402
from aeppl_sigma.ops.network import jax_solver  # noqa: E402

pytestmark = pytest.mark.skipif(sys.version_info < (3, 12), reason="fetches cannot be counted")


@pytest.fixture(params=["jax", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def test_a_call_is_one_upload_one_program_and_one_fetch(count_device, device):
    x, y, scale = at.dvector(), at.dmatrix(), at.dscalar()
    checked = CheckAndRaise(sg.ModelError, "not positive")(scale, scale > 0)
    function = compile_graph([x, y, scale], [y @ x * checked, x.sum(), x[:0]], device)
    function(np.ones(3), np.ones((2, 3)), np.array(1.0))
    with count_device() as counts:
        results = function(np.arange(3.0), np.eye(3, 2).T, np.array(2.0))
    assert [x.tolist() for x in results] == [[0, 2], 3, []]
    assert (counts.compilations, counts.uploads, counts.launches, counts.fetches) == (0, 1, 1, 1)
    with pytest.raises(sg.ModelError, match="not positive"):
        function(np.ones(3), np.ones((2, 3)), np.array(-1.0))


def test_all_sweeps_are_one_launch_and_their_messages_stay(count_device, device, monkeypatch):
    monkeypatch.setattr(devices, "SMALL_SIZE", 10)
    rng, unary, graph, ring = np.random.default_rng(0), at.matrix(), sg.FactorGraph(), np.arange(30)
    graph.add_variable("x", 3, batch_shape=(30,))
    graph.add_factor(["x"], unary)
    ends = np.tile(ring, 4), np.concatenate([(ring + i) % 30 for i in range(1, 5)])
    graph.add_factor([("x", ends[0]), ("x", ends[1])], 0.2 * rng.normal(size=(3, 3)))
    query = {"inputs": {unary: rng.normal(size=(30, 3))}, "method": sg.Loopy(sweeps=100)}
    sg.infer(graph, **query, device=device)
    with count_device() as counts:
        post = sg.infer(graph, **query, device=device)
    assert (counts.compilations, counts.launches) == (0, 2)  # the other makes the first messages
    assert max(counts.uploaded_bytes, counts.fetched_bytes) < 8 * 120 * 6
    expected = sg.infer(graph, **query)
    for found in (post, pickle.loads(pickle.dumps(post))):
        assert_allclose(found["x"].probs, expected["x"].probs, rtol=1e-11)
        mine, theirs = (x._result.table_messages().values() for x in (found, expected))
        assert_allclose(list(mine)[1], list(theirs)[1], atol=1e-11)


@pytest.mark.parametrize("method", [sg.Loopy(), sg.Loopy(sweeps=3)])
def test_rows_of_evidence_are_swept_side_by_side(count_device, as_gpu, device, method):
    rng, graph = np.random.default_rng(0), sg.FactorGraph()
    for name in "abcd":
        graph.add_variable(name, 4)
    for scope in ("ab", "bc", "ca", "cd"):
        graph.add_factor(list(scope), np.where(np.eye(4), -np.inf, rng.normal(size=(4, 4))))
    # Rows with a seen "a" are trees, which take no damping and stop early.
    rows = {name: np.ma.array(rng.integers(4, size=50), mask=rng.random(50) < 0.5) for name in "ad"}
    sg.infer(graph, realized=rows, method=method, device=device)
    rows = {name: states[5:] for name, states in rows.items()}
    with count_device() as counts:
        post = sg.infer(graph, realized=rows, method=method, device=device)
    assert counts.compilations == 0 and counts.launches < 5
    expected = sg.infer(graph, realized=rows, method=method)
    for found in (post, pickle.loads(pickle.dumps(post))):
        assert_allclose(found.log_evidence, expected.log_evidence, rtol=1e-10)
        assert_allclose(found.residuals, expected.residuals, atol=1e-10)
        assert_allclose(found.joint("b", "c"), expected.joint("b", "c"), atol=1e-10)


def network(rng):
    graph = sg.FactorGraph()
    for name, parents in {"a": "", "b": "a", "c": "a", "d": "bc", "e": "d"}.items():
        graph.add_variable(name, 3)
        graph.add_factor([*parents, name], np.log(rng.dirichlet(np.ones(3), [3] * len(parents))))
    return graph


def test_of_many_rows_only_the_marginals_that_are_read_are_fetched(count_device, device):
    rng = np.random.default_rng(0)
    graph, rows = network(rng), {"e": rng.integers(3, size=20_000)}
    sg.infer(graph, realized=rows, device=device)["a"]
    assert b"jax._src" not in pickle.dumps(graph)
    with count_device() as counts:
        post = sg.infer(graph, realized=rows, device=device)
        probs = post["b"].probs
    assert counts.compilations == 0 and counts.fetched_bytes == 8 * 20_000 * (1 + 3)
    assert counts.uploaded_bytes < 8 * 20_000 + 100  # the tables are there already
    expected = sg.infer(graph, realized=rows)
    assert_allclose(probs, expected["b"].probs, rtol=1e-12)
    assert_allclose(pickle.loads(pickle.dumps(post))["d"].probs, expected["d"].probs, rtol=1e-12)


def test_the_rounds_of_em_are_one_program(count_device, device, monkeypatch):
    monkeypatch.setattr(jax_solver, "_CELLS_AT_ONCE", 200_000)
    rng = np.random.default_rng(0)
    graph = network(rng)
    draws = sg.infer(graph).sample(400, seed=0)
    cases = {name: np.ma.array(draws[name], mask=rng.random(400) < 0.4) for name in "abcde"}
    with count_device() as counts:
        fitted = graph.fit(cases, device=device)
    assert counts.compilations == 1 and counts.launches < fitted.fit_report.iterations / 2
    expected, fitted = graph.fit(cases), pickle.loads(pickle.dumps(fitted))
    assert_allclose(fitted.fit_report[2], expected.fit_report[2], rtol=1e-8)
    assert_allclose(sg.infer(fitted)["e"].probs, sg.infer(expected)["e"].probs, atol=1e-5)
