"""`infer` with `Loopy` on a factor graph."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from aeppl_sigma.backend.graphs import as_float, float_dtype
from aeppl_sigma.errors import ImpossibleEvidence, ModelError
from aeppl_sigma.graph import FactorGraph
from aeppl_sigma.inference.discrete.evidence import read_realized
from aeppl_sigma.inference.discrete.tables import values_at
from aeppl_sigma.inference.loopy.posterior import LoopyPosterior
from aeppl_sigma.inference.loopy.prepared import PreparedGraph
from aeppl_sigma.inference.methods import Loopy
from aeppl_sigma.inference.posterior import Posterior

import numpy as np

_prepared: weakref.WeakKeyDictionary[FactorGraph, tuple[Any, PreparedGraph]]
_prepared = weakref.WeakKeyDictionary()


def prepare(graph: FactorGraph, device: str) -> PreparedGraph:
    """The graph as it is now, laid out and compiled once for each of its versions."""
    stamp = graph.version, float_dtype(), device
    known, prepared = _prepared.get(graph, (None, None))
    if prepared is None or known != stamp:
        prepared = PreparedGraph(graph, device)
        # A user's node may refer to its graph, which the cache would then keep alive.
        if not prepared.rules:
            _prepared[graph] = stamp, prepared
    return prepared


def infer_loopy(
    graph: FactorGraph,
    realized: Any,
    method: Loopy,
    inputs: Mapping | None = None,
    device: str = "cpu",
    progress: bool = True,
    potentials: Sequence[Any] = (),
) -> Posterior:
    """The posterior of `graph` given `realized`, by loopy belief propagation.

    Raises
    ------
    NotConverged
        If the links do not come to rest, unless `method` fixes the number of sweeps.
    ImpossibleEvidence
        If propagation shows that no state is possible. On a graph with loops it may not.

    Examples
    --------
    >>> g = FactorGraph()
    >>> g.add_variable("spin", 2, batch_shape=(3,))
    >>> g.add_factor([("spin", [0, 1, 2]), ("spin", [1, 2, 0])], np.eye(2))
    >>> post = infer_loopy(g, {"spin": [1, None, None]}, Loopy())
    >>> post["spin"].mean.round(3), post.exact
    (array([1.   , 0.807, 0.807]), True)
    """
    evidence = read_realized(graph, realized, inputs)
    query = prepare(graph, device).query(evidence, method, inputs, progress)
    beliefs = query.propagate()
    extra = sum(value.sum() for value in values_at(list(map(as_float, potentials)), inputs))
    if not extra < np.inf:
        raise ModelError("The potentials add up to NaN or +inf. Check their inputs.")
    for row in np.flatnonzero(beliefs.log_partition + extra == -np.inf):
        raise _impossible(list(evidence.states), None if evidence.rows is None else int(row))
    posterior = LoopyPosterior(query, beliefs, extra)
    beliefs.require_converged(method, posterior)
    return posterior


def _impossible(names: Sequence[str], row: int | None) -> ImpossibleEvidence:
    if not names:
        return ImpossibleEvidence("Propagation rules out every joint state. Check the tables.")
    shown = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
    where = f"on {shown}" if row is None else f"in row {row}"
    return ImpossibleEvidence(
        f"The evidence {where} has probability zero: propagation rules out every joint state. "
        "Check the observed states against the tables."
    )
