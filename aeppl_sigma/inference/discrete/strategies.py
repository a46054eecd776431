"""Three ways to all the marginals of a graph, and the choice between them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from aeppl_sigma.errors import TooLarge
from aeppl_sigma.graph import Factor
from aeppl_sigma.inference.discrete.layout import Layout, Pattern
from aeppl_sigma.inference.discrete.sums import CompiledSum

import numpy as np

Evaluated = Mapping[Factor, np.ndarray]

_TINY = 400
"""With this many cells for each variable, a pass takes less time than reading its results."""


class Strategy:
    """One pass each way over the whole graph."""

    def __init__(self, *sums: CompiledSum) -> None:
        self.sums = sums

    def run(self, evaluated: Evaluated, evidence: Any) -> Sequence[np.ndarray]:
        """log Z ``(rows,)`` and the probabilities ``(rows, states)``."""
        whole = self.sums[0]
        return whole.marginals(whole.layout.values(evaluated), evidence)


class _AnyEvidence(Strategy):
    """A plan that slices nothing out, and so serves every pattern without further planning."""

    def __init__(self, general: CompiledSum, names: Sequence[str]) -> None:
        super().__init__(general)
        self._columns = [general.layout.first[name] for name in names]

    def run(self, evaluated: Evaluated, evidence: Any) -> Sequence[np.ndarray]:
        row = [-1] * self.sums[0].layout.n_entries
        for column, state in zip(self._columns, evidence[0]):
            row[column] = state
        return super().run(evaluated, [row])


class _ByAncestors(Strategy):
    """A pass for each childless variable, over its ancestors and those of the evidence.

    Children tie their parents together, so a graph can be far too wide as a whole while each of
    these parts is narrow.
    """

    def __init__(self, layout: Layout, pattern: Pattern, barren: Iterable[str]) -> None:
        self._layout, sums, covered = layout, [], set()
        for name in barren:
            if name not in covered:
                part = layout.needed_for({name, *pattern.names})
                covered.update(part.variables)
                sums.append(CompiledSum(part, pattern))
        super().__init__(*sums)

    def run(self, evaluated: Evaluated, evidence: Any) -> Sequence[np.ndarray]:
        probs = None
        for part in self.sums:
            totals, found = part.marginals(part.layout.values(evaluated), evidence)
            if probs is None:
                probs = np.empty((len(evidence), self._layout.n_states), found.dtype)
            for name, span in part.layout.spans.items():
                probs[:, self._layout.spans[name]] = found[:, span]
        return totals, probs


class Chooser:
    """Gives the strategy for each pattern of evidence on one layout."""

    def __init__(self, layout: Layout, whole: Callable[[Pattern], CompiledSum]) -> None:
        self._layout, self._whole = layout, whole
        self._budget = _TINY * layout.n_entries
        self._may_be_tiny = False

    def __call__(self, pattern: Pattern) -> Strategy:
        if self._may_be_tiny and not pattern.rows and (general := self._general(pattern)):
            return _AnyEvidence(general, pattern.names)
        try:
            whole = self._whole(pattern)
        except TooLarge:
            barren = self._layout.barren(pattern.names)
            if not barren:
                raise
            return _ByAncestors(self._layout, pattern, barren)
        # Most graphs only ever see one pattern, so the general plan waits for a second.
        self._may_be_tiny = whole.sum.cells <= self._budget and not self._layout.has_plates
        return Strategy(whole)

    def _general(self, pattern: Pattern) -> CompiledSum | None:
        names = tuple(self._layout.variables)
        try:
            general = self._whole(pattern._replace(names=names, gaps=b"\1" * len(names)))
        except TooLarge:
            self._budget = -1
            return None
        return general if general.sum.cells <= self._budget else None
