"""`infer` and `log_evidence` for a factor graph."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from aeppl_sigma.backend.building import building
from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.errors import ImpossibleEvidence, ModelError
from aeppl_sigma.graph import FactorGraph
from aeppl_sigma.inference.discrete.engine import as_matrix, engine_of
from aeppl_sigma.inference.discrete.evidence import entries_of, has_rows, read_realized
from aeppl_sigma.inference.discrete.layout import Pattern
from aeppl_sigma.inference.discrete.posterior import GraphPosterior
from aeppl_sigma.inference.discrete.sums import plan_sum
from aeppl_sigma.inference.discrete.symbolic_evidence import joined_states
from aeppl_sigma.inference.discrete.tables import values_at
from aeppl_sigma.inference.methods import Method
from aeppl_sigma.inference.posterior import Posterior
from aeppl_sigma.ops.zeros import one_sided

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Constant, Variable
from aesara.tensor.var import TensorVariable


def infer_graph(
    graph: FactorGraph,
    realized: Any,
    method: Method,
    inputs: Mapping | None = None,
    device: str = "cpu",
    progress: bool = True,
    potentials: Sequence[Any] = (),
) -> Posterior:
    """The exact posterior of `graph` given `realized`.

    Examples
    --------
    >>> g = FactorGraph()
    >>> g.add_variable("rain", ["no", "yes"])
    >>> g.add_variable("wet", ["no", "yes"])
    >>> g.add_factor(["rain"], np.log([0.8, 0.2]))
    >>> g.add_factor(["rain", "wet"], np.log([[0.9, 0.1], [0.4, 0.6]]))
    >>> infer_graph(g, {"wet": "yes"}, Method())["rain"].probs.round(3)
    array([0.4, 0.6])
    """
    engine = engine_of(graph)
    names, gaps, rows, evidence = engine.observe(graph, realized, inputs)
    pattern = Pattern(names, gaps, rows, method.memory, device)
    evaluated, strategy = engine.layout.evaluate(inputs), engine.marginals(pattern)
    if rows:
        pattern.require_room("The marginals of these rows", len(evidence) * engine.layout.n_states)
        totals, probs = strategy.run_rows(evaluated, evidence, progress)
    else:
        totals, probs = strategy.run(evaluated, evidence)
    if potentials:
        totals = totals + values_at([_total_of(potentials)], inputs)[0]
    total: Any = totals if rows else totals.item()
    if not (np.isfinite(total).all() if rows else math.isfinite(total)):
        raise _refusal(totals, pattern)
    return GraphPosterior(engine, pattern, evaluated, evidence, total, probs if rows else probs[0])


def _total_of(potentials: Sequence[Any]) -> TensorVariable:
    return at.add(as_float(0.0), *(as_float(term).sum() for term in potentials))


def _refusal(totals: np.ndarray, pattern: Pattern) -> Exception:
    impossible = np.flatnonzero(totals == -np.inf)
    if not len(impossible):
        return ModelError("The log evidence is NaN or +inf. Check the tables and the potentials.")
    if not pattern.names:
        return ImpossibleEvidence(
            "Every joint state of the graph has weight zero. Check its tables."
        )
    names = ", ".join(pattern.names[:8]) + (", ..." if len(pattern.names) > 8 else "")
    if not pattern.rows:
        return ImpossibleEvidence(
            f"The evidence on {names} has probability zero. Check these states against the tables."
        )
    others = ", ".join(map(str, impossible[1:8])) + (", ..." if len(impossible) > 8 else "")
    return ImpossibleEvidence(
        f"The evidence in row {impossible[0]} has probability zero"
        + (f", as it has at positions {others}" if others else "")
        + ". Drop such rows: `log_evidence` is -inf for them."
    )


@building()
def graph_log_evidence(
    graph: FactorGraph, realized: Any, method: Method, potentials: Sequence[Any] = ()
) -> TensorVariable:
    """The log probability of `realized` as a tensor: a scalar, or a vector if it has rows.

    It is differentiable in symbolic tables, and -inf for impossible evidence. Shared and symbolic
    values in `realized` stay symbolic. Those of a floating dtype may hold NaN for a gap.
    """
    live = {
        graph.variable(name): at.as_tensor_variable(value)
        for name, value in entries_of(realized)
        if isinstance(value, Variable) and not isinstance(value, Constant)
    }
    if live:
        realized = {k: v for k, v in entries_of(realized) if graph.variable(k) not in live}
    names, gaps, rows, known = as_matrix(read_realized(graph, realized))
    gaps = gaps.ljust(known.shape[1], b"\0")
    for variable, value in live.items():
        names += (variable.name,)
        gaps += bytes([value.dtype.startswith("float")]) * variable.block.count
        rows = max(rows, has_rows(variable, value.type.shape))
    pattern, evidence = Pattern(names, gaps, rows, method.memory, "cpu"), joined_states(known, live)
    layout = engine_of(graph).layout.needed_for(pattern.names)
    totals = plan_sum(layout, pattern, layout.tensors(), evidence).log_partition()
    if potentials:
        totals = totals + _total_of(potentials)
    return one_sided(totals if rows else totals[0])
