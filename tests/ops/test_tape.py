"""Recorded loops against the same steps in Python."""

from types import SimpleNamespace

from aeppl_sigma.backend.evaluator import Evaluator
from aeppl_sigma.backend.gradients import gradient
from aeppl_sigma.ops import compile_graph, tape
from aeppl_sigma.ops.fusion.typical import in_single_precision, typical
from aeppl_sigma.ops.gather import segment_sum, take
from aeppl_sigma.ops.tape import Loop

import aesara.tensor as at
import numpy as np
import pytest
import threadpoolctl
from aesara.raise_op import Assert

WIDTH = 21
MATRIX = np.random.default_rng(0).normal(size=(WIDTH, WIDTH)) / 4
INDEX = np.random.default_rng(0).integers(-WIDTH, WIDTH, WIDTH)
CHANGES = {
    "product": lambda x: at.dot(x, MATRIX.T),
    "vector product": lambda x: x * at.dot(x, MATRIX[0])[:, None],
    "take": lambda x: take(x, INDEX, 1),
    "index": lambda x: x[:, INDEX],
    "segments": lambda x: segment_sum(x, INDEX, WIDTH, 1),
    "join": lambda x: at.concatenate([x[:, :3:-1], at.exp(x[:, :3]), at.ones_like(x[:, :1])], 1),
    "set": lambda x: at.set_subtensor(x[:, ::2], x[:, 1][:, None]),
    "add": lambda x: at.inc_subtensor(x[:, 3:], x[:, :-3]) + x,
    "transpose": lambda x: x.reshape((-1, 3, 7)).dimshuffle(0, 2, 1).reshape((-1, WIDTH)),
    "sort": lambda x: at.sort(x, 1),
    "running sum": lambda x: at.cumsum(x, 1) / 4,
    "choice": lambda x: x * x[at.arange(x.shape[0]), x.argmax(1)][:, None],
}


def descent(function):
    return lambda call, x, rate: call(function, x, rate)


@pytest.mark.parametrize("seed", range(len(CHANGES)))
def test_random_gradient_steps_on_new_values(seed):
    x, rate, rng = (
        at.TensorType("float64", (None, WIDTH))(),
        at.dscalar(),
        np.random.default_rng(seed),
    )
    y, changes = x, list(CHANGES.values())
    for change in changes[seed], *rng.choice(changes, 2):
        y = at.tanh(at.specify_shape(change(y), (None, WIDTH)))
    exact = compile_graph([x, rate], [x + rate * gradient(at.sin(y).sum(), [x])[0] + y / 8])
    groups, rows = rng.integers(1, 4), rng.integers(2, 12)
    lean = typical(exact, [[rng.normal(size=(rows, WIDTH)), rng.random(())] for _ in range(8)])
    first, second = rng.normal(size=(2, groups * rows, WIDTH))
    for function, error in (exact, 1e-10), (lean, 1e-10), (in_single_precision(lean), 1e-3):
        loop, expected = Loop(descent(function), [first, 0.5], 1, groups), second
        for _ in range(3):
            (expected,) = exact(expected, np.array(0.01))
        np.testing.assert_allclose(loop(3, second, 0.01)[0], expected, atol=error)


def test_threads_change_no_result():
    x, rate, start = at.dmatrix(), at.dscalar(), np.random.default_rng(0).normal(size=(32, WIDTH))
    function = compile_graph([x, rate], [at.sin(at.dot(x, MATRIX) * rate + x.sum(1)[:, None])])
    loop = Loop(descent(function), [start, 3.0], 1, 4)
    with threadpoolctl.threadpool_limits(1):
        (alone,) = loop(500, start, 3.0)
    np.testing.assert_array_equal(loop(500, start, 3.0)[0], alone)


def test_threads_rest_after_they_had_to_queue(monkeypatch):
    x, rate, used = at.dmatrix(), at.dscalar(), []
    loop = Loop(descent(compile_graph([x, rate], [x * rate])), [np.ones((4, 3)), 2.0], 1, 2)
    clock = iter([1, 1.001, 2, 2.02, 2.1, 2.2, 3, 3.001])
    monkeypatch.setattr(tape, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    monkeypatch.setattr(Loop, "_busy_until", 0)
    for name in "_shared", "_alone":
        getattr(loop, name).append(lambda _, name=name: used.append(name))
    for _ in range(4):
        assert (loop(1, np.ones((4, 3)), 3.0)[0] == 3).all()
    assert used == ["_shared", "_shared", "_alone", "_shared"]


def test_entries_in_single_precision_do_not_round_the_array_that_they_join():
    x, rate, start = at.dmatrix(), at.dscalar(), np.full((2, 3), 0.1)
    function = Evaluator([x, rate], [at.inc_subtensor(x[:, :1], np.ones((1, 1), "float32"))])
    found = Loop(descent(function), [start, 1.0], 1, 1)(1, start, 1.0)[0]
    np.testing.assert_array_equal(found, start + np.array([1, 0, 0]))


def test_a_check_runs_at_every_step():
    x, rate = at.dmatrix(), at.dscalar()
    function = compile_graph([x, rate], [Assert("too large")(x, (x < 10).all()) * rate])
    loop = Loop(descent(function), [start := np.ones((4, 3)), 2.0], 1, 2)
    assert (loop(4, start, 2.0)[0] == 16).all()
    with pytest.raises(AssertionError, match="too large"):
        loop(5, start, 2.0)


def test_a_shape_that_depends_on_values_is_refused():
    x, rate = at.dmatrix(), at.dscalar()
    function = compile_graph([x, rate], [x * rate + x[x > 0].sum()])
    loop = Loop(descent(function), [np.ones((1, 3)), 1.0], 1, 1)
    with pytest.raises(NotImplementedError):
        loop(1, np.array([[1.0, -1, -1]]), 1.0)
