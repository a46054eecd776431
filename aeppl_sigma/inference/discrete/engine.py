"""What is remembered about one version of a factor graph: its layout and its plans."""

import weakref
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

from aeppl_sigma.graph import Factor, FactorGraph
from aeppl_sigma.graph.tables import Slot
from aeppl_sigma.inference.discrete.evidence import GAP, Evidence, read_realized, state_of
from aeppl_sigma.inference.discrete.layout import Layout, Pattern
from aeppl_sigma.inference.discrete.strategies import Chooser, Strategy
from aeppl_sigma.inference.discrete.sums import CompiledSum

import aesara
import numpy as np

Probe = tuple[tuple[str, bytes], ...]
"""Names, each with the bytes of equally many int64 entries."""

_PLANS = 32
_SCALARS = (str, int, np.integer, np.bool_)


class _States(dict):
    """The state for ``(name, type, value)``. The type keeps True apart from 1."""

    def __init__(self, layout: Layout) -> None:
        self.variables = layout.variables

    def __missing__(self, key: tuple[str, type, Any]) -> int:
        name, kind, value = key
        if not issubclass(kind, _SCALARS) or self.variables[name].batch_shape:
            raise KeyError(key)
        if (state := state_of(self.variables[name], value)) == GAP:
            raise KeyError(key)
        self[key] = state
        return state


def _plan_joint(layout: Layout, pattern: Pattern, probe: Probe) -> CompiledSum:
    """A factor of ones changes nothing, and its belief is the joint marginal of its scope."""
    slots = [
        Slot(layout.variables[name].block, np.frombuffer(raw, np.int64)) for name, raw in probe
    ]
    zeros = np.zeros((1, *(slot.block.size for slot in slots)))
    factor = Factor("joint", tuple(slots), len(slots[0].entries), zeros)
    return CompiledSum(layout.needed_for({*pattern.names, *factor.scope}, factor), pattern)


class Engine:
    """A layout, and the plans that were last used on it. Answers are never kept."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._states = _States(layout)
        cached = lru_cache(_PLANS)
        self.whole: Callable[[Pattern], CompiledSum] = cached(partial(CompiledSum, layout))
        self.marginals: Callable[[Pattern], Strategy] = cached(Chooser(layout, self.whole))
        self.joint: Callable[[Pattern, Probe], CompiledSum] = cached(partial(_plan_joint, layout))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.layout,)

    def observe(
        self, graph: FactorGraph, realized: Any, inputs: Mapping | None
    ) -> tuple[tuple[str, ...], bytes, int, Any]:
        """The names, gaps and rows of a `Pattern`, and the evidence ``(rows, columns)``."""
        if type(realized) is dict:
            known = self._states
            try:
                states = [known[name, type(value), value] for name, value in realized.items()]
                return tuple(realized), b"", 0, [states]
            except (KeyError, TypeError):
                pass
        return as_matrix(read_realized(graph, realized, inputs))


def as_matrix(evidence: Evidence) -> tuple[tuple[str, ...], bytes, int, np.ndarray]:
    """As `Engine.observe`, leaving out the variables that no row observes."""
    seen = {name: states for name, states in evidence.states.items() if (states != GAP).any()}
    rows = 1 if evidence.rows is None else evidence.rows
    matrix = np.concatenate([np.zeros((rows, 0), np.int64), *seen.values()], 1)
    gaps = (matrix == GAP).any(0)
    magnitude = 0 if evidence.rows is None else 10 ** (len(str(rows)) - 1)
    return tuple(seen), gaps.tobytes() if gaps.any() else b"", magnitude, matrix


_engines: weakref.WeakKeyDictionary[FactorGraph, tuple[Any, Engine]] = weakref.WeakKeyDictionary()


def engine_of(graph: FactorGraph) -> Engine:
    """The engine for the graph as it is now. It lives no longer than the graph and its answers."""
    stamp = graph.version, aesara.config.floatX
    found = _engines.get(graph)
    if found is None or found[0] != stamp:
        found = _engines[graph] = stamp, Engine(Layout(graph.variables, graph.factors))
    return found[1]
