"""Three ways to all the marginals of a graph, the choice between them, and the cached plans."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

from aeppl_sigma.backend.graphs import float_dtype
from aeppl_sigma.backend.progress import Progress
from aeppl_sigma.errors import TooLarge
from aeppl_sigma.graph import Factor
from aeppl_sigma.graph.tables import Slot
from aeppl_sigma.inference.exact.grouped import GroupedTables, Pattern
from aeppl_sigma.inference.exact.sums import CompiledSum, Evaluated
from aeppl_sigma.inference.problem import Tables
from aeppl_sigma.inference.problem.tables import at_rows

import numpy as np

Probe = tuple[tuple[str, bytes], ...]
"""Names, each with the bytes of equally many int64 entries."""

_KEPT_PLANS = 32

_TINY = 400
"""With this many cells for each variable, a pass takes less time than reading its results."""

_DEAR = 3e7
"""From this many cells on, it is worth asking whether the graph is cheaper in parts."""

_CELLS_TO_PLAN_A_VARIABLE = 5e4
_CELLS_BETWEEN_REPORTS = 3e8


class Strategy:
    """One pass each way over the whole graph."""

    def __init__(self, *sums: CompiledSum) -> None:
        self.sums = sums
        self.cells = sum(part.sum.cells for part in sums)

    def run(self, evaluated: Evaluated, evidence: Any) -> Sequence[np.ndarray]:
        """log Z ``(rows,)`` and the probabilities ``(rows, states)``."""
        return self.sums[0].marginals(evaluated, evidence)

    def run_rows(self, evaluated: Evaluated, evidence: Any) -> Sequence[np.ndarray]:
        """As `run`, with a progress bar if there are rows enough to take long."""
        step = max(int(_CELLS_BETWEEN_REPORTS // (self.cells + 1)), 1)
        if len(evidence) <= 4 * step:
            return self.run(evaluated, evidence)
        results = []
        with Progress("rows", total=len(evidence)) as progress:
            for start in range(0, len(evidence), step):
                rows = slice(start, start + step)
                results.append(self.run(at_rows(evaluated, rows), evidence[rows]))
                progress.advance(len(results[-1][0]))
        return [np.concatenate(parts) for parts in zip(*results)]


class _AnyEvidence(Strategy):
    """A plan that slices nothing out, and so serves every pattern without further planning."""

    def __init__(self, general: CompiledSum, names: Sequence[str]) -> None:
        super().__init__(general)
        self._columns = [general.tables.first[name] for name in names]

    def run(self, evaluated: Evaluated, evidence: Any) -> Sequence[np.ndarray]:
        row = [-1] * self.sums[0].tables.n_entries
        for column, state in zip(self._columns, evidence[0]):
            row[column] = state
        return self.sums[0].marginals(evaluated, [row])


class _ByAncestors(Strategy):
    """A pass for each childless variable, over its ancestors and those of the evidence.

    Children tie their parents together, so a graph can be far too wide as a whole while each of
    these parts is narrow.
    """

    def __init__(self, tables: GroupedTables, parts: Iterable[CompiledSum]) -> None:
        super().__init__(*parts)
        self._tables = tables

    def run(self, evaluated: Evaluated, evidence: Any) -> Sequence[np.ndarray]:
        probs = np.empty((len(evidence), self._tables.n_states), float_dtype())
        for part in self.sums:
            totals, found = map(np.asarray, part.marginals(evaluated, evidence))
            for name, span in part.tables.spans.items():
                probs[:, self._tables.spans[name]] = found[:, span]
        return totals, probs


class Chooser:
    """Gives the strategy for each pattern of evidence on one graph."""

    def __init__(self, tables: GroupedTables, whole: Callable[[Pattern], CompiledSum]) -> None:
        self._tables, self._whole = tables, whole
        self._budget = _TINY * tables.n_entries
        self._may_be_tiny = False

    def __call__(self, pattern: Pattern) -> Strategy:
        if self._may_be_tiny and not pattern.rows and (general := self._general(pattern)):
            return _AnyEvidence(general, pattern.names)
        try:
            whole = self._whole(pattern)
        except TooLarge:
            parts = [CompiledSum(part, pattern) for part in self._tables.parts(pattern.names)]
            if not parts:
                raise
            return _ByAncestors(self._tables, parts)
        # Most graphs only ever see one pattern, so the general plan waits for a second.
        self._may_be_tiny = whole.sum.cells <= self._budget and not self._tables.has_plates
        parts = self._cheaper_parts(pattern, whole.sum.cells)
        return _ByAncestors(self._tables, parts) if parts else Strategy(whole)

    def _cheaper_parts(self, pattern: Pattern, cells: float) -> list[CompiledSum]:
        """The plans of the parts, if they halve the work and can be made in less time than it."""
        rows, parts = max(pattern.rows, 1), []
        if cells * rows < _DEAR:
            return []
        work, planning = 0.0, 0.0
        for tables in self._tables.parts(pattern.names):
            planning += _CELLS_TO_PLAN_A_VARIABLE * len(tables.variables)
            if planning > 2 * cells * rows:
                return []
            try:
                parts.append(CompiledSum(tables, pattern))
            except TooLarge:
                return []
            work += parts[-1].sum.cells + _TINY * len(tables.variables)
            if work > cells / 2:
                return []
        return parts

    def _general(self, pattern: Pattern) -> CompiledSum | None:
        names = tuple(self._tables.variables)
        try:
            general = self._whole(pattern._replace(names=names, gaps=b"\1" * len(names)))
        except TooLarge:
            self._budget = -1
            return None
        return general if general.sum.cells <= self._budget else None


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
