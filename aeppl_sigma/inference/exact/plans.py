"""The plans that were last used on one version of a factor graph."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from aeppl_sigma.graph import Factor
from aeppl_sigma.graph.tables import Slot
from aeppl_sigma.inference.exact.grouped import GroupedTables, Pattern
from aeppl_sigma.inference.exact.strategies import Chooser, Strategy
from aeppl_sigma.inference.exact.sums import CompiledSum
from aeppl_sigma.inference.problem import Tables

import numpy as np

Probe = tuple[tuple[str, bytes], ...]
"""Names, each with the bytes of equally many int64 entries."""

_KEPT_PLANS = 32


class Plans:
    """For each pattern of evidence: the `whole` sum, the way to all `marginals`, and `joint` sums.

    Attributes
    ----------
    scalars
        The states and the span of each variable that is finite and no plate.
    """

    def __init__(self, tables: Tables) -> None:
        self._tables = grouped = GroupedTables(tables.variables, tables.factors)
        cached = lru_cache(_KEPT_PLANS)
        self.whole: Callable[[Pattern], CompiledSum] = cached(partial(CompiledSum, grouped))
        self.marginals: Callable[[Pattern], Strategy] = cached(Chooser(grouped, self.whole))
        self.joint: Callable[[Pattern, Probe], CompiledSum] = cached(partial(_joint, grouped))
        self.scalars = {
            name: (variable.states, tables.spans[name])
            for name, variable in tables.variables.items()
            if variable.particles is None and not variable.batch_shape
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._tables,)


def _joint(tables: GroupedTables, pattern: Pattern, probe: Probe) -> CompiledSum:
    """A factor of ones changes nothing, and its belief is the joint marginal of its scope."""
    slots = [
        Slot(tables.variables[name].block, np.frombuffer(raw, np.int64)) for name, raw in probe
    ]
    zeros = np.zeros((1, *(slot.block.size for slot in slots)))
    factor = Factor("joint", tuple(slots), len(slots[0].entries), zeros)
    return CompiledSum(tables.needed_for({*pattern.names, *factor.scope}, factor), pattern)
