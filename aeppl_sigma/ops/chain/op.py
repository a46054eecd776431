"""The chain Op, and the symbolic queries that build it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

from aeppl_sigma.backend import graphs
from aeppl_sigma.backend.graphs import as_float, constant, placeholder
from aeppl_sigma.backend.numpy_ops import NodeFunction, cast_for_node, for_node
from aeppl_sigma.backend.shapes import StaticShape, broadcast_shapes
from aeppl_sigma.ops.arrays import NUMPY
from aeppl_sigma.ops.chain.native import Native
from aeppl_sigma.ops.chain.reference import Reference
from aeppl_sigma.ops.chain.shape import ROLES, Form, Shape
from aeppl_sigma.ops.chain.streaming import Streaming
from aeppl_sigma.ops.chain.transition import Transition
from aeppl_sigma.ops.compiling import compile_graph
from aeppl_sigma.ops.fusion.contract import log_contract
from aeppl_sigma.ops.kernel_op import KernelOp
from aeppl_sigma.ops.probabilities import probabilities_of

import numpy as np
from aesara.gradient import DisconnectedType
from aesara.graph.basic import Apply, Constant, Variable
from aesara.tensor.var import TensorVariable

_STORED_CELLS = 32
"""Transitions that vary in time are stored up to this many cells a step, and otherwise streamed."""


class Chain:
    """A batch of chains. Its methods build graphs of one node, however long the chains are.

    Parameters
    ----------
    shape
        The length, the number of values and the order.
    initial, unary
        Log values ``(*batch, 1, states)`` and ``(*batch, steps, states)``.
    pair
        Log values ``(*batch, steps - 1, states, size)``. An elementwise expression is evaluated
        a stretch at a time, and never stored.
    linked
        Booleans ``(*batch, steps - 1)``: where false, `pair` is taken to be 0.

    Any axis may have static length 1. There is at least one batch axis.

    Examples
    --------
    >>> from aeppl_sigma.backend.evaluator import value_of
    >>> nothing, pair = np.zeros((1, 1, 1)), np.log([[[[1, 2], [3, 4]]]])
    >>> np.exp(value_of(Chain(Shape(3, 2), nothing, nothing, pair).log_partition)).round()
    array([54.])
    """

    def __init__(
        self, shape: Shape, initial: Any, unary: Any, pair: Any, linked: np.ndarray | None = None
    ) -> None:
        logs = [_full(as_float(x), shape.cells(r)) for x, r in zip((initial, unary, pair), ROLES)]
        found = [probabilities_of(x) for x in logs]
        varies = found[2] is None and not logs[2].broadcastable[-3]
        large = shape.states * shape.size > _STORED_CELLS
        if varies and large and (streamed := Transition.of(logs[2])):
            self.form = Form(shape, transition=streamed[0])
            tables = [_stored(logs[0]), _stored(logs[1]), *streamed[1]]
        else:
            self.form = Form(shape, tuple(p is not None for p in found))
            tables = [_stored(x) if p is None else p for x, p in zip(logs, found)]
        links = np.ones([1] * (logs[1].ndim - 1), bool) if linked is None else linked
        self._inputs = [constant(links), *tables]
        self._forward = ChainOp(self.form, "forward")(*self._inputs)

    @property
    def log_partition(self) -> TensorVariable:
        """log Z, ``batch``. Its gradient in `p` is right at zeros where a table is ``log(p)``."""
        return self._forward[0]

    def beliefs(
        self, weights: TensorVariable, roles: Sequence[str], summed: Sequence[int] = ()
    ) -> list[TensorVariable]:
        """The smoothed probabilities of some tables' cells, times a weight for each chain.

        They are added up along the batch axes in `summed`, which are left with length 1.
        """
        form = replace(self.form, wanted=tuple(map(ROLES.index, roles)), summed=tuple(summed))
        return ChainOp(form, "backward")(*self._inputs, *self._forward, weights, return_list=True)

    def filter(self, semiring: str = "sum") -> tuple[TensorVariable, TensorVariable]:
        """Each state's log share ``(*batch, steps, states)`` of the sum over all earlier steps.

        The second result is that sum's log, ``(*batch, steps)``. In the semiring "max", sums
        become maxima.
        """
        query = "filter" if semiring == "sum" else "viterbi"
        return tuple(ChainOp(self.form, query)(*self._inputs))

    def trace(
        self, scores: TensorVariable, indices: Sequence[TensorVariable], uniforms: Any = None
    ) -> TensorVariable:
        """Paths ``(*draws, steps)``, traced back through the `scores` that `filter` gave.

        `indices` name the chain of each draw: one array for each batch axis, and they broadcast.
        With `uniforms` ``(*draws, steps)`` the paths are random, and otherwise the best.
        """
        noise = [] if uniforms is None else [uniforms]
        return ChainOp(self.form, "trace")(*self._inputs, scores, *indices, *noise)


def streamed_table(node: Apply) -> TensorVariable:
    """The table of transitions of a "forward" node that streams it, as an expression."""
    transition = node.op.form.transition
    return graphs.replace([transition.cells], dict(zip(transition.leaves, node.inputs[3:])))[0]


def streamed_chain(node: Apply, *tables: TensorVariable) -> list[TensorVariable]:
    """The outputs of that node for other tables, of which the last is an expression."""
    transition, leaves = Transition.of(tables[3]) or (None, [tables[3]])
    return ChainOp(Form(node.op.form.shape, transition=transition), "forward")(*tables[:3], *leaves)


def _full(x: TensorVariable, cells: tuple[int, ...]) -> TensorVariable:
    """`x`, not broadcast along its states."""
    if any(x.broadcastable[-len(cells) :]):
        return x + as_float(np.zeros((1,) * (x.ndim - len(cells)) + cells))
    return x


def _stored(x: TensorVariable) -> TensorVariable:
    """`x`, computed in one fused loop if it is an expression."""
    return x if x.owner is None else log_contract([x], ())


def _static_batch(tensors: Sequence[Variable], ndim: int) -> StaticShape:
    return broadcast_shapes(x.type.shape[:ndim] for x in tensors)


class ChainOp(KernelOp):
    """One query on the tables of a `Form`, which are followed by the query's own inputs.

    ========  ================================  ================================================
    query     own inputs                        outputs
    ========  ================================  ================================================
    forward                                     log Z; messages and their middle, for "backward"
    backward  those outputs; weights            one for each position that the form wants
    filter                                      as in `Chain.filter`; "viterbi" is its "max"
    trace     scores, indices, [uniforms]       paths
    ========  ================================  ================================================
    """

    __props__ = ("form", "query")
    source = "chain.cpp"

    def __init__(self, form: Form, query: str) -> None:
        self.form, self.query = form, query

    def __str__(self) -> str:
        shape = self.form.shape
        return f"Chain{{{self.query}, {shape.steps} steps, {shape.states} states}}"

    def make_node(self, *inputs: Variable) -> Apply:
        shape, ndim = self.form.shape, inputs[0].ndim - 1
        tables, own = inputs[: self.form.n_tables], inputs[self.form.n_tables :]
        batch = _static_batch(tables, ndim)
        nodes = placeholder([*batch, shape.steps, shape.states])
        if self.query == "forward":
            messages = placeholder(nodes.type.shape, "float64")
            outputs = [placeholder(batch), messages, placeholder([], "int64")]
        elif self.query == "backward":
            batch = _static_batch([*tables, own[-1]], ndim)
            types = [x.type for x in tables[1:]]
            outputs = list(map(placeholder, self.form.result_shapes(batch, types)))
        elif self.query == "trace":
            outputs = [placeholder([*_static_batch(own[1:], own[1].ndim), shape.steps], "int64")]
        else:
            outputs = [nodes, placeholder([*batch, shape.steps])]
        return Apply(self, inputs, outputs)

    def _query(self, solver: Any) -> Any:
        is_max = self.query == "viterbi"
        return partial(solver.filter, maxima=True) if is_max else getattr(solver, self.query)

    def numpy_form(self, node: Apply) -> NodeFunction:
        return for_node(self._query(Reference(self.form, NUMPY, compile_graph)), node)

    def native_form(self, node: Apply, kernel: ModuleType) -> NodeFunction:
        kind, dtype = Streaming if self.form.transition else Native, node.inputs[2].dtype
        query = self._query(kind(kernel, self.form, dtype))
        return (for_node if dtype == "float64" else cast_for_node)(query, node)

    def jax_form(self, node: Apply) -> NodeFunction:
        from aeppl_sigma.ops.arrays_gpu import GPU, by_platform
        from aeppl_sigma.ops.arrays_jax import JAX
        from aeppl_sigma.ops.chain.parallel import Parallel
        from aeppl_sigma.ops.jax import jax_function

        solvers = Parallel(self.form, GPU, jax_function), Reference(self.form, JAX, jax_function)
        return for_node(by_platform(*map(self._query, solvers)), node)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[x.dtype.startswith("float")] * node.nout for x in node.inputs]

    def L_op(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        others = [g for g in cotangents[1:] if not isinstance(g.type, DisconnectedType)]
        if self.query != "forward" or others:
            return self.grad(inputs, cotangents)
        floats = [i for i, x in enumerate(inputs) if x.dtype.startswith("float")]
        wanted = tuple(i - 1 for i in floats if not isinstance(inputs[i], Constant))
        op = ChainOp(replace(self.form, wanted=wanted), "backward")
        found = dict(zip(wanted, op(*inputs, *outputs, cotangents[0], return_list=True)))
        return [
            found.get(i - 1, x.zeros_like()) if i in floats else DisconnectedType()()
            for i, x in enumerate(inputs)
        ]
