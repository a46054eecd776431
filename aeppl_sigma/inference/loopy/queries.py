"""`infer` with `Loopy` on a factor graph."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from aeppl_sigma.backend.graphs import as_float, float_dtype
from aeppl_sigma.backend.progress import progress as progress_bar
from aeppl_sigma.errors import ImpossibleEvidence, NotConverged
from aeppl_sigma.graph import FactorGraph
from aeppl_sigma.inference.discrete.evidence import read_realized
from aeppl_sigma.inference.discrete.tables import values_at
from aeppl_sigma.inference.loopy.beliefs import Beliefs
from aeppl_sigma.inference.loopy.posterior import LoopyPosterior
from aeppl_sigma.inference.loopy.prepared import PreparedGraph
from aeppl_sigma.inference.loopy.propagation import not_converged_text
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
    prepared = prepare(graph, device)
    evidence = read_realized(graph, realized, inputs)
    rows = 1 if evidence.rows is None else evidence.rows
    prepared.layout.check_size(method.memory_limit, prepared.propagation.native, rows)
    query = prepared.query(evidence, method, inputs, progress)
    runs = []
    with progress_bar("sweeps", method.sweeps and method.sweeps * rows, progress) as advance:
        for row in range(rows):
            observed = query.observed(row)
            runs.append(query.propagation.run(query.weights, observed, method, advance=advance))
            if runs[-1].impossible:
                raise _impossible(list(evidence.states), None if evidence.rows is None else row)
    extra = sum(value.sum() for value in values_at(list(map(as_float, potentials)), inputs))
    if extra == -np.inf:
        raise ImpossibleEvidence("A potential is -inf, so no state is possible.")
    posterior = LoopyPosterior(query, Beliefs(prepared.layout, runs), extra)
    for row, run in enumerate(runs):
        if not run.converged and method.sweeps is None:
            where = "" if evidence.rows is None else f" in row {row}"
            text = f"Loopy propagation did not converge{where}. {not_converged_text(run, method)}"
            raise NotConverged(text, posterior)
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
