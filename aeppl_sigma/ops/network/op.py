"""The Op that runs a whole schedule, and the symbolic queries that build it."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

from aeppl_sigma.backend.graphs import as_float, constant, float_dtype, placeholder
from aeppl_sigma.backend.native import load_kernel
from aeppl_sigma.backend.numpy_ops import NodeFunction, cast_for_node
from aeppl_sigma.backend.shapes import broadcast_shapes, sum_to
from aeppl_sigma.ops.fusion.contract import cotangent
from aeppl_sigma.ops.kernel_op import KernelOp
from aeppl_sigma.ops.network.native import NativeSolver
from aeppl_sigma.ops.network.reference import NumpySolver
from aeppl_sigma.ops.network.structure import Structure, count_rows
from aeppl_sigma.ops.probabilities import largest_gradient, probabilities_of

import aesara.tensor as at
import numpy as np
from aesara.gradient import DisconnectedType
from aesara.graph.basic import Apply, Constant, Variable
from aesara.tensor.var import TensorVariable

Tensors = Sequence[TensorVariable]


class Network(Structure):
    """A planned network of tables. Its methods build graphs of one node, whatever its size.

    They take `tables`, a tensor of log values ``(rows, count, *sizes)`` for each group, in which
    any axis may have length 1; and `evidence`, states ``(rows or 1, len(columns))``. Rows are
    independent problems. One of probability zero has log Z ``-inf``, and beliefs of 0.

    Parameters
    ----------
    sizes
        The number of states of each variable.
    groups
        Int arrays ``(count, arity)``: the distinct variables of each factor. Within a group, the
        variables of a column are of one size.
    memory
        The bytes that a pass may use.
    columns
        The variables that the evidence gives states to. They are sliced out of the tables.
    optional
        Those of `columns` whose state may be -1, for not observed. They stay in the plan.
    rows
        About how many rows will come, which tells how much planning pays.

    Examples
    --------
    >>> network = Network([2, 2, 2], [np.array([[0, 1], [1, 2]])], memory=1e6)
    >>> from aeppl_sigma.backend.evaluator import value_of
    >>> np.exp(value_of(network.log_partition([np.log([[[[1, 2], [3, 4]]]])]))).round()
    array([54.])
    """

    def solver(self) -> NumpySolver | NativeSolver:
        """The fastest way to run the queries on arrays, with no graph."""
        kernel = load_kernel(NetworkOp.source)
        return NumpySolver(self) if kernel is None else NativeSolver(self, kernel)

    def log_partition(self, tables: Tensors, evidence: Any = None) -> TensorVariable:
        """log Z ``(rows,)``. Its gradient in `p` is right at zeros where a table is ``log(p)``."""
        tables = [as_float(table) for table in tables]
        found = [probabilities_of(table) for table in tables]
        linear = frozenset(group for group, p in enumerate(found) if p is not None)
        inputs = [table if p is None else p for table, p in zip(tables, found)]
        return NetworkOp(self, "log_partition", linear=linear)(self._states(evidence), *inputs)

    def marginals(self, tables: Tensors, evidence: Any = None) -> list[TensorVariable]:
        """log Z, and ``(rows, offsets[-1])`` beliefs: variable v's start at ``offsets[v]``."""
        return NetworkOp(self, "marginals")(self._states(evidence), *tables)

    def table_beliefs(
        self, tables: Tensors, wanted: Sequence[int], evidence: Any = None
    ) -> list[TensorVariable]:
        """The beliefs ``(rows, count, *sizes)`` of the factors of each group in `wanted`."""
        op = NetworkOp(self, "beliefs", wanted=tuple(wanted))
        return op(self._states(evidence), *tables, return_list=True)

    def mode(self, tables: Tensors, evidence: Any = None) -> list[TensorVariable]:
        """The log weight ``(rows,)`` and states ``(rows, variables)`` of the best joint state."""
        return NetworkOp(self, "mode")(self._states(evidence), *tables)

    def draw(
        self, tables: Tensors, rows: Any, uniforms: Any, evidence: Any = None
    ) -> TensorVariable:
        """Exact draws ``(n, variables)``, from `rows` ``(n,)`` and as many `uniforms`."""
        return NetworkOp(self, "draw")(self._states(evidence), *tables, rows, uniforms)

    def _states(self, evidence: Any) -> Variable:
        if isinstance(evidence, Variable):
            return evidence
        return constant(np.zeros((1, 0)) if evidence is None else evidence, "int64")


class NetworkOp(KernelOp):
    """One query on a network. The inputs are the evidence, the tables and the query's own.

    The groups in `linear` come as probabilities and not as their logs. The queries "beliefs" and
    "gradient" have an output for each group in `wanted`; the second takes a weight for each row,
    and gives the derivatives in the shapes of the tables.
    """

    __props__ = ("structure", "query", "linear", "wanted")
    source = "network.cpp"

    def __init__(
        self,
        structure: Structure,
        query: str,
        linear: frozenset[int] = frozenset(),
        wanted: tuple[int, ...] = (),
    ) -> None:
        self.structure, self.query, self.linear, self.wanted = structure, query, linear, wanted

    def __str__(self) -> str:
        return f"Network{{{self.query}, {len(self.structure.factors)} factors}}"

    def make_node(self, evidence: Any, *inputs: Any) -> Apply:
        structure, count = self.structure, len(self.structure.groups)
        tables = [as_float(table) for table in inputs[:count]]
        own = [at.as_tensor_variable(value) for value in inputs[count:]]
        if [table.ndim for table in tables] != [2 + g.shape[1] for g in structure.groups]:
            raise TypeError("A network needs a tensor (rows, count, *sizes) for each group.")
        (rows,) = broadcast_shapes(x.type.shape[:1] for x in [evidence, *tables])
        totals, variables = placeholder([rows]), len(structure.sizes)
        if self.query == "log_partition":
            outputs = [totals]
        elif self.query == "marginals":
            outputs = [totals, placeholder([rows, structure.offsets[-1]])]
        elif self.query == "mode":
            outputs = [totals, placeholder([rows, variables], "int64")]
        elif self.query == "draw":
            outputs = [placeholder([own[0].type.shape[0], variables], "int64")]
        elif self.query == "beliefs":
            outputs = [placeholder([rows, *structure.table_shape(g)]) for g in self.wanted]
        else:
            outputs = [tables[g].type() for g in self.wanted]
        return Apply(self, [evidence, *tables, *own], outputs)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        floats = [output.dtype == float_dtype() for output in node.outputs]
        return [[False] * len(floats), *[floats] * (len(node.inputs) - 1)]

    def L_op(self, inputs: Tensors, outputs: Tensors, output_grads: Tensors) -> list[Variable]:
        evidence, *tables = inputs
        if self.query != "log_partition":
            return self.grad(inputs, output_grads)
        wanted = tuple(g for g, table in enumerate(tables) if not isinstance(table, Constant))
        op = NetworkOp(self.structure, "gradient", self.linear, wanted)
        found = dict(zip(wanted, op(*inputs, *output_grads, return_list=True)))
        found |= {g: cotangent(found[g]) for g in wanted if g not in self.linear}
        grads = [found[g] if g in found else table.zeros_like() for g, table in enumerate(tables)]
        return [DisconnectedType()(), *grads]

    def numpy_form(self, node: Apply) -> NodeFunction:
        return self._form(node, NumpySolver(self.structure), np)

    def native_form(self, node: Apply, kernel: ModuleType) -> NodeFunction:
        form = self._form(node, NativeSolver(self.structure, kernel), np)
        return np.errstate(all="ignore")(form) if self.linear else form

    def jax_form(self, node: Apply) -> NodeFunction:
        from aeppl_sigma.ops.network.jax_solver import JaxSolver, jnp

        return self._form(node, JaxSolver(self.structure), jnp)

    def _form(self, node: Apply, solver: Any, xp: Any) -> NodeFunction:
        shapes = [self.structure.table_shape(g) for g in range(len(self.structure.groups))]

        def form(evidence: Any, *inputs: Any) -> Any:
            given, own = inputs[: len(shapes)], inputs[len(shapes) :]
            tables = [xp.log(x) if g in self.linear else x for g, x in enumerate(given)]
            tables = [_filled(x, shape, xp) for x, shape in zip(tables, shapes)]
            if self.query in ("beliefs", "gradient"):
                return self._derivatives(solver, given, tables, evidence, own, xp)
            results = getattr(solver, self.query)(tables, evidence, *own)
            return results if node.nout > 1 else [results]

        return cast_for_node(form, node)

    def _derivatives(
        self, solver: Any, given: Sequence, tables: Sequence, evidence: Any, own: Any, xp: Any
    ) -> list[Any]:
        if self.query == "beliefs":
            rows = count_rows(tables, evidence)
            wanted = {g: (rows, len(self.structure.groups[g]), False) for g in self.wanted}
            return solver.gradient(tables, evidence, xp.ones(1), wanted)
        wanted = {g: (len(tables[g]), tables[g].shape[1], g in self.linear) for g in self.wanted}
        results = solver.gradient(tables, evidence, own[0], wanted)
        if self.linear and (xp is not np or tables[0].dtype != np.float64):
            cap = largest_gradient(tables[0].dtype)  # the host's solvers apply that of float64
            results = [x.clip(-cap, cap) for x in results]
        return [sum_to(x, given[g].shape) for g, x in zip(self.wanted, results)]


def _filled(table: Any, shape: tuple[int, ...], xp: Any) -> Any:
    """`table` with its axes over states at their full length."""
    if table.shape[1] not in (1, shape[0]):
        raise ValueError(f"A group of {shape[0]} factors was given {table.shape[1]} tables.")
    if table.shape[2:] == shape[1:] or shape[0] == 0:
        return table
    return xp.broadcast_to(table, table.shape[:2] + shape[1:])
