import itertools
import os
import pickle
import signal
import threading
import tracemalloc

from aeppl_sigma.backend.graphs import placeholder
from aeppl_sigma.ops import compile_graph, take
from aeppl_sigma.ops.chain import ROLES, Chain, Shape, streaming

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal


def compiled(inputs, outputs, form):
    with aesara.config.change_flags(cxx="" if form == "numpy" else aesara.config.cxx):
        return compile_graph(inputs, outputs, "jax" if form == "jax" else "cpu")


class RandomChain:
    """Random sizes, broadcasting, strides, zeros, missing links and spreads of values."""

    def __init__(self, seed, steps=None, streamed=False, spread=None, many=False):
        self.rng = rng = np.random.default_rng(seed)
        size, order = [(2, 1), (3, 1), (5, 1), (8, 1), (11, 1), (70, 1), (2, 3), (9, 2)][seed % 8]
        if streamed:
            size, order = [(7, 1), (4, 2), (17, 1)][seed % 3]
        if many:
            size, order = 2 + seed % 3, 1
        self.shape = Shape(steps or int(rng.choice([2, 3, 40])), size, order)
        self.batch = [int(n) for n in rng.integers(1, 4, 2)] if steps is None else [1, 1]
        self.batch[1] += 17 * many
        self.values = {}
        self.spread = spread or rng.choice([1, 60, 1500], 3)
        self.zeros = rng.choice([0, 0.1, 0.5])
        tables = [self._table(role) for role in ROLES[:2]]
        tables.append(self._density() if streamed else self._table("pair"))
        linked = rng.random((1, self.batch[1], self.shape.steps - 1)) < 0.8
        self.chain = Chain(self.shape, *tables, linked if rng.random() < 0.3 else None)

    def input(self, value):
        variable = placeholder(value.shape, value.dtype.name if value.dtype.kind == "i" else None)
        value = value.astype(variable.dtype)
        self.values[variable] = np.asfortranarray(value) if self.rng.random() < 0.2 else value
        return variable

    def _table(self, role):
        rng = self.rng
        shape = [n if rng.random() < 0.6 else 1 for n in (*self.batch, self.shape.times(role))]
        spread = np.broadcast_to(self.spread, 3)[ROLES.index(role)]
        logs = spread * rng.normal(size=(*shape, *self.shape.cells(role)))
        logs[rng.random(logs.shape) < self.zeros] = -np.inf
        if self.shape.steps > 100:
            logs[..., 0] = rng.normal(size=logs.shape[:-1])
        if spread < 100 and rng.random() < 0.5:
            return at.log(self.input(np.exp(logs)))
        return self.input(logs)

    def _density(self):
        normal, (states, size), edges = (
            self.rng.normal,
            self.shape.cells("pair"),
            self.shape.steps - 1,
        )
        earlier = self.input(normal(size=(1, self.batch[1], edges, states, 1)))
        later = self.input(normal(size=(self.batch[0], 1, edges, 1, size)))
        precision = self.input(np.full((self.batch[0], 1, 1, 1, 1), self.spread[2], float))
        return at.switch(later > 1.5, -np.inf, -precision * (later - earlier) ** 2)

    def queries(self):
        chain, rng = self.chain, self.rng
        floats = list(self.values)
        weights = self.input(rng.normal(size=self.batch) * (rng.random(self.batch) < 0.9))
        total = chain.log_partition
        cost = at.switch(at.isinf(total), 0, total * weights).sum()
        outputs = [total, *aesara.grad(cost, floats), *chain.beliefs(weights, ROLES, [1])]
        outputs += [*chain.beliefs(weights, ["unary"]), *chain.filter(), *chain.filter("max")]
        indices = [self.input(rng.integers(n, size=5)) for n in self.batch]
        uniforms = self.input(rng.random((5, self.shape.steps)))
        lengths = zip(indices, total.broadcastable)
        possible = ~at.isinf(total)[tuple(i * int(not flat) for i, flat in lengths)][:, None]
        # The best path is one of several wherever a link is missing, so only draws are compared.
        return [*outputs, chain.trace(chain.filter()[0], indices, uniforms) * possible]

    def agree(self, form, **tolerances):
        outputs = self.queries()
        results = [
            compiled(list(self.values), outputs, kind)(*self.values.values())
            for kind in ("numpy", form)
        ]
        for position, (output, expected, found) in enumerate(zip(outputs, *results)):
            assert found.shape == expected.shape and found.dtype == output.dtype
            assert not np.isnan(found).any()
            # Derivatives at a probability of zero saturate, each form in its own order.
            moderate = ~(np.isfinite(expected) & (np.abs(expected) > 1e250))
            tolerances = tolerances or {"rtol": 1e-7, "atol": 1e-8}
            assert_allclose(found[moderate], expected[moderate], **tolerances, err_msg=position)


@pytest.mark.parametrize("seed", range(32))
def test_kernel_matches_numpy(seed):
    RandomChain(seed).agree("native")


@pytest.mark.parametrize("seed", range(12))
def test_kernel_matches_numpy_where_short_sequences_share_a_vector(seed):
    RandomChain(seed, spread=[1, 1, 40][seed // 4], many=True).agree("native")


@pytest.mark.parametrize("seed", range(8))
def test_kernel_matches_numpy_where_two_threads_share_a_sequence(seed):
    RandomChain(seed, steps=40 if seed % 8 in (5, 7) else 2400 // (1 + seed % 8)).agree("native")


@pytest.mark.parametrize("seed", range(9))
def test_streamed_transitions_match_numpy(seed, monkeypatch):
    monkeypatch.setattr(streaming, "BLOCK_CELLS", [1, 3000][seed % 2])
    RandomChain(seed, streamed=True).agree("native")


@pytest.mark.parametrize(("seed", "streamed"), [(1, False), (6, False), (3, True)])
def test_jax_matches_numpy(seed, streamed):
    pytest.importorskip("jax")
    RandomChain(seed, streamed=streamed).agree("jax")


def test_float32():
    with aesara.config.change_flags(floatX="float32"):
        RandomChain(1, spread=1).agree("native", rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("form", ["numpy", "native"])
def test_derivatives_in_probabilities_are_right_at_zeros(form):
    """Z is a polynomial, so a small imaginary step gives its derivatives to rounding."""
    emissions = np.random.default_rng(0).random((1, 4, 3))
    emissions[0, 2, 1] = 0
    values = [np.eye(3)[:1, None], emissions, np.array([[[[6, 4, 0], [0, 7, 3], [0, 0, 10]]]]) / 10]

    def polynomial(start, unary, pair):
        paths = np.array(list(itertools.product(range(3), repeat=4)))
        weights = start[0, 0, paths[:, 0]] * unary[0, range(4), paths].prod(1)
        return (weights * pair[0, 0, paths[:, :-1], paths[:, 1:]].prod(1)).sum()

    inputs = [placeholder(value.shape) for value in values]
    total = Chain(Shape(4, 3), *map(at.log, inputs)).log_partition[0]
    gradients = compiled(inputs, aesara.grad(total, inputs), form)(*values)
    for which, gradient in enumerate(gradients):
        for cell in np.ndindex(gradient.shape):
            moved = [value.astype(complex) for value in values]
            moved[which][cell] += 1e-30j
            assert_allclose(gradient[cell], polynomial(*moved).imag * 1e30 / polynomial(*values))


def test_invalid_values_give_nan_and_not_an_answer():
    unary = placeholder([1, 3000, 2])
    chain = Chain(Shape(3000, 2), np.zeros((1, 1, 2)), unary, np.zeros((1, 1, 2, 2)))
    function = compile_graph([unary], [chain.log_partition])
    for step, state in itertools.product([0, 7, 1500, 2999], [0, 1]):
        values = np.zeros((1, 3000, 2))
        values[0, step, state] = np.nan
        assert np.isnan(function(values)[0]).all()


def random_walk(steps, size):
    particles, scale = placeholder([1, steps, size]), placeholder([])
    later, earlier = (take(particles, part, 1) for part in np.s_[1:, :-1])
    pair = -(((later[:, :, None] - earlier[..., None]) / scale) ** 2)
    nothing = np.zeros((1, 1, 1))
    total = Chain(Shape(steps, size), nothing, nothing, pair)
    values = [np.random.default_rng(0).normal(size=(1, steps, size)), np.array(0.7)]
    return [particles, scale], total.log_partition[0], values


def test_streamed_transitions_are_never_stored():
    inputs, total, values = random_walk(600, 128)
    function = compile_graph(inputs, [total, *aesara.grad(total, inputs)])
    tracemalloc.start()
    found, _, slope = function(*values)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 600 * 128 * 128 * 8 / 4
    higher, lower = (function(values[0], values[1] + step)[0] for step in (1e-6, -1e-6))
    assert_allclose(slope, (higher - lower) / 2e-6, rtol=1e-5)


def test_a_streamed_chain_survives_pickling():
    inputs, total, values = random_walk(5, 8)
    copies = pickle.loads(pickle.dumps((inputs, [total])))
    assert_array_equal(compile_graph(*copies)(*values), compile_graph(inputs, [total])(*values))


def test_jax_differentiates_it_and_lowers_it_for_cuda():
    jax = pytest.importorskip("jax")
    from aeppl_sigma.ops.jax import jax_function

    from jax import export

    inputs, total, values = random_walk(50, 8)
    expected = compile_graph(inputs, aesara.grad(total, inputs))(*values)
    function = jax_function(inputs, [total])
    gradient = jax.jit(jax.grad(lambda *values: function(*values)[0], (0, 1)))
    for found, wanted in zip(gradient(*values), expected):
        assert_allclose(found, wanted, atol=1e-10)
    inputs, total, values = random_walk(500, 200)
    function = jax_function(inputs, [total])
    text = export.export(gradient, platforms=["cuda"])(*values).mlir_module()
    assert "callback" not in text and "x200x200" in text and "499x200x200" not in text


def test_ctrl_c_stops_a_long_pass():
    pair = placeholder([1, 1, 1500, 1500])
    nothing = np.zeros((1, 1, 1))
    total = Chain(Shape(100_000, 1500), nothing, nothing, pair).log_partition
    function = compile_graph([pair], [total])
    timer = threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        function(np.zeros((1, 1, 1500, 1500)))
