"""The Bethe estimate of the log evidence as a tensor, whose gradient is the factors' beliefs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from aeppl_sigma.backend.graphs import as_float, constant, placeholder
from aeppl_sigma.backend.numpy_ops import NodeFunction, for_node
from aeppl_sigma.errors import ModelError
from aeppl_sigma.graph import FactorGraph
from aeppl_sigma.graph.tables import Block, Table
from aeppl_sigma.inference.discrete.engine import as_matrix
from aeppl_sigma.inference.discrete.evidence import GAP, entries_of, has_rows, read_realized
from aeppl_sigma.inference.discrete.symbolic_evidence import joined_states
from aeppl_sigma.inference.loopy.beliefs import Beliefs
from aeppl_sigma.inference.loopy.propagation import Propagation
from aeppl_sigma.inference.loopy.queries import prepare
from aeppl_sigma.inference.loopy.tables import layout_of, weights_by_row
from aeppl_sigma.inference.methods import Loopy
from aeppl_sigma.ops import cotangent
from aeppl_sigma.ops.contract import SumLike
from aeppl_sigma.ops.kernel_op import KernelOp
from aeppl_sigma.ops.zeros import one_sided

import aesara.tensor as at
import numpy as np
from aesara.gradient import DisconnectedType
from aesara.graph.basic import Apply, Variable
from aesara.tensor.var import TensorVariable


@dataclass(frozen=True, eq=False)
class _Problem:
    """All that is known before the graph runs.

    Attributes
    ----------
    tables
        For each wiring its log values, or None if they are an input of the node.
    columns
        The variable that each column of the observed states is about.
    """

    propagation: Propagation
    method: Loopy
    tables: list[np.ndarray | None]
    columns: np.ndarray

    @property
    def symbolic(self) -> list[int]:
        """The wirings whose tables are inputs."""
        return [number for number, table in enumerate(self.tables) if table is None]

    def observed(self, states: Any) -> Any:
        """From the ``(rows, columns)`` states, those of all variables."""
        sources = np.full(self.propagation.layout.n_variables, len(self.columns))
        sources[self.columns] = np.arange(len(self.columns))
        xp = np if isinstance(states, np.ndarray) else states.__array_namespace__()
        return xp.concatenate([states, xp.full((len(states), 1), GAP)], 1)[:, sources]

    def solve(self, states: np.ndarray, *tables: np.ndarray) -> Beliefs:
        """Propagate in each row. Either the states or the tables have rows, but not both."""
        propagation, layout, given = self.propagation, self.propagation.layout, iter(tables)
        layout.check_size(self.method.memory_limit, propagation.native, len(states))
        arrays = [next(given) if table is None else table[None] for table in self.tables]
        evidence = self.observed(states) if len(self.columns) else [None] * len(states)
        runs = [
            propagation.run(weights, observed, self.method)
            for weights in weights_by_row(layout, arrays)
            for observed in evidence
        ]
        return Beliefs(layout, runs)


class BetheEstimate(KernelOp):
    """The estimate for each row, or with `gradient` the beliefs of the tables.

    The inputs are the observed states, and the ``(rows, count, *sizes)`` symbolic tables. The
    estimate is stationary in messages that are at rest, so its gradient needs no pass back through
    the sweeps.
    """

    __props__ = ("problem", "gradient")

    def __init__(self, problem: _Problem, gradient: bool = False) -> None:
        self.problem, self.gradient = problem, gradient

    def __str__(self) -> str:
        return "BetheBeliefs" if self.gradient else "BetheEstimate"

    def make_node(self, states: Variable, *tables: Variable) -> Apply:
        ndims = [table.ndim for table in tables] if self.gradient else [1]
        return Apply(self, [states, *tables], [placeholder((None,) * ndim) for ndim in ndims])

    def do_constant_folding(self, fgraph: Any, node: Apply) -> bool:
        return False

    def numpy_form(self, node: Apply) -> NodeFunction:
        def run(*values: np.ndarray) -> Any:
            beliefs = self.problem.solve(*values)
            beliefs.require_converged(self.problem.method)
            if not self.gradient:
                return [beliefs.log_partition]
            results = [beliefs.table_belief(number) for number in self.problem.symbolic]
            for result in results:
                result[beliefs.log_partition == -np.inf] = 0
            return results

        return for_node(run, node)

    def jax_form(self, node: Apply) -> NodeFunction:
        from aeppl_sigma.inference.loopy.traced import traced_estimate

        problem, layout = self.problem, self.problem.propagation.layout
        fixed = layout.pack([np.zeros(()) if table is None else table for table in problem.tables])

        def run(states: Any, *tables: Any) -> Any:
            layout.check_size(problem.method.memory_limit, False, len(states))
            observed = problem.observed(states)
            # Only what every row is known to observe can cut a loop.
            known = observed.min(0) if isinstance(states, np.ndarray) and len(states) else None
            pace = problem.propagation.pace(problem.method, known)
            given = dict(zip(problem.symbolic, tables))
            estimate, beliefs = traced_estimate(layout, pace, fixed, observed, given)
            return beliefs if self.gradient else [estimate]

        return for_node(run, node)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[i > 0] * node.nout for i in range(node.nin)]

    def L_op(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        if self.gradient:
            return self.grad(inputs, cotangents)
        beliefs = BetheEstimate(self.problem, True).make_node(*inputs).outputs
        gradients = [
            cotangent(SumLike()(belief * at.shape_padright(cotangents[0], belief.ndim - 1), table))
            for belief, table in zip(beliefs, inputs[1:])
        ]
        return [DisconnectedType()(), *gradients]


def bethe_log_partition(
    blocks: Iterable[Block], tables: Sequence[Table], method: Loopy
) -> TensorVariable:
    """The Bethe estimate of the log of the sum over `blocks`, for each row of `tables`."""
    propagation = Propagation(layout_of(blocks, tables))
    propagation.layout.check_size(method.memory_limit, propagation.native)
    problem = _Problem(propagation, method, [None] * len(tables), np.zeros(0, np.intp))
    nothing = constant(np.zeros((1, 0), np.int64))
    return BetheEstimate(problem)(nothing, *(table.log_values for table in tables))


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
    live = {graph.variable(k): v for k, v in entries_of(realized) if isinstance(v, Variable)}
    if live:
        realized = {k: v for k, v in entries_of(realized) if not isinstance(v, Variable)}
    names, _, rows, known = as_matrix(read_realized(graph, realized))
    by_row = rows or any(has_rows(variable, x.type.shape) for variable, x in live.items())

    layout, tables = prepared.layout, [factor.log_values for factor in prepared.factors]
    numbers = np.arange(layout.n_variables)
    columns = [layout.entries_of(numbers, v.block) for v in (*map(graph.variable, names), *live)]
    fixed = [table if isinstance(table, np.ndarray) else None for table in tables]
    problem = _Problem(prepared.propagation, method, fixed, np.concatenate([numbers[:0], *columns]))
    symbolic = [at.shape_padleft(as_float(tables[number])) for number in problem.symbolic]
    totals = BetheEstimate(problem)(joined_states(known, live), *symbolic)
    totals = sum((as_float(term).sum() for term in potentials), totals)
    return one_sided(totals if by_row else totals[0])
