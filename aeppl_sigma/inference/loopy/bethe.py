"""The Bethe estimate of the log evidence as a tensor, whose gradient is the factors' beliefs."""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from aeppl_sigma.backend.graphs import as_float, placeholder
from aeppl_sigma.backend.numpy_ops import NodeFunction
from aeppl_sigma.errors import ModelError
from aeppl_sigma.graph import FactorGraph
from aeppl_sigma.graph.tables import Block, Table
from aeppl_sigma.inference.discrete.evidence import entries_of, has_rows, read_realized
from aeppl_sigma.inference.loopy.beliefs import Beliefs
from aeppl_sigma.inference.loopy.prepared import PreparedGraph
from aeppl_sigma.inference.loopy.propagation import Propagation
from aeppl_sigma.inference.loopy.queries import prepare
from aeppl_sigma.inference.loopy.tables import layout_of, weights_by_row
from aeppl_sigma.inference.methods import Loopy
from aeppl_sigma.ops import cotangent
from aeppl_sigma.ops.contract import SumLike
from aeppl_sigma.ops.kernel_op import KernelOp

import aesara.tensor as at
import numpy as np
from aesara.gradient import DisconnectedType
from aesara.graph.basic import Apply, Variable
from aesara.tensor.var import TensorVariable


class BetheEstimate(KernelOp):
    """The estimate for each row, or with `gradient` the beliefs of the tables.

    The first inputs are the ``(rows, count, *sizes)`` tables of the wirings `numbers`. `solve`
    takes the values of all inputs. The estimate is stationary in messages that are at rest,
    so its gradient needs no pass back through the sweeps.
    """

    __props__ = ("solve", "numbers", "method", "gradient")

    def __init__(
        self,
        solve: Callable[..., Beliefs],
        numbers: tuple[int, ...],
        method: Loopy,
        gradient: bool = False,
    ) -> None:
        self.solve, self.numbers, self.method, self.gradient = solve, numbers, method, gradient

    def __str__(self) -> str:
        return "BetheBeliefs" if self.gradient else "BetheEstimate"

    def make_node(self, *inputs: Variable) -> Apply:
        ndims = [table.ndim for table in inputs[: len(self.numbers)]] if self.gradient else [1]
        return Apply(self, inputs, [placeholder((None,) * ndim) for ndim in ndims])

    def do_constant_folding(self, fgraph: Any, node: Apply) -> bool:
        return False

    def numpy_form(self, node: Apply) -> NodeFunction:
        def run(*values: np.ndarray) -> Any:
            beliefs = self.solve(*values)
            beliefs.require_converged(self.method)
            if not self.gradient:
                return beliefs.log_partition
            results = [beliefs.table_belief(number) for number in self.numbers]
            for result in results:
                result[beliefs.log_partition == -np.inf] = 0
            return results if len(results) > 1 else results[0]

        return run

    def jax_form(self, node: Apply) -> NodeFunction:
        raise ModelError(
            "`log_evidence` with Loopy cannot be compiled for JAX. Use Aesara's default mode, or "
            "`infer(..., device=...)` and its `log_evidence`."
        )

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[i < len(self.numbers)] * node.nout for i in range(node.nin)]

    def L_op(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        if self.gradient:
            raise ModelError("The Bethe estimate has no second derivative. Use an exact method.")
        beliefs = BetheEstimate(self.solve, self.numbers, self.method, True).make_node(*inputs)
        gradients = [
            cotangent(SumLike()(belief * at.shape_padright(cotangents[0], belief.ndim - 1), table))
            for belief, table in zip(beliefs.outputs, inputs)
        ]
        return gradients + [DisconnectedType()() for _ in inputs[len(gradients) :]]


def _solve_tables(propagation: Propagation, method: Loopy, *tables: np.ndarray) -> Beliefs:
    rows = weights_by_row(propagation.layout, tables)
    return Beliefs(propagation.layout, [propagation.run(row, None, method) for row in rows])


def bethe_log_partition(
    blocks: Iterable[Block], tables: Sequence[Table], method: Loopy
) -> TensorVariable:
    """The Bethe estimate of the log of the sum over `blocks`, for each row of `tables`."""
    propagation = Propagation(layout_of(blocks, tables))
    propagation.layout.check_size(method.memory_limit, propagation.native)
    op = BetheEstimate(
        partial(_solve_tables, propagation, method), tuple(range(len(tables))), method
    )
    return op(*(table.log_values for table in tables))


def _solve_graph(
    graph: PreparedGraph, realized: Any, method: Loopy, symbols: Sequence[Variable], *values: Any
) -> Beliefs:
    # Tables come with a leading axis of one row, which their symbols lack.
    inputs = {s: value[0] if value.ndim > s.ndim else value for s, value in zip(symbols, values)}
    evidence = read_realized(graph.without_factors(), realized, inputs)
    return graph.query(evidence, method, inputs, progress=False).propagate()


def loopy_log_evidence(
    graph: FactorGraph, realized: Any, method: Loopy, potentials: Sequence[Any] = ()
) -> TensorVariable:
    """The Bethe estimate of the log probability of `realized`: a scalar, or one for each row.

    It is exact on trees, and differentiable once in symbolic tables. The gradient is that of the
    value only where propagation has converged, which ``Loopy(sweeps=n)`` does not ensure.
    """
    prepared = prepare(graph, "cpu")
    for rule in prepared.rules:
        raise ModelError(
            f"Factor {rule.name!r} has an update rule and no table, so the graph has no evidence. "
            "Give its log values."
        )
    tables = {
        number: factor.log_values
        for number, factor in enumerate(prepared.factors)
        if isinstance(factor.log_values, Variable)
    }
    live = {name: value for name, value in entries_of(realized) if isinstance(value, Variable)}
    fixed = {name: value for name, value in entries_of(realized) if name not in live}
    rows = [has_rows(graph.variable(name), value.type.shape) for name, value in live.items()]
    rows.append(read_realized(graph, fixed if live else realized).rows is not None)
    realized = copy.deepcopy(fixed) | live if live else copy.deepcopy(realized)

    solve = partial(_solve_graph, prepared, realized, method, [*tables.values(), *live.values()])
    inputs = [*(at.shape_padleft(as_float(table)) for table in tables.values()), *live.values()]
    totals = BetheEstimate(solve, tuple(tables), method)(*inputs)
    totals = sum((as_float(term).sum() for term in potentials), totals)
    return totals if any(rows) else totals[0]
