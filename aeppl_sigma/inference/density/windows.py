"""Windows of counts: the states of latents that have too many, grown to hold the posterior."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from aeppl_sigma.inference.density.layout import Layout
from aeppl_sigma.inference.density.planner import Design
from aeppl_sigma.model.ir import Site

Probs = Mapping[Site, Any]
"""For some latents, the probabilities of each entry's states, along a last axis."""

_NEGLIGIBLE, _NEGLIGIBLE_BESIDE_PARTICLES = 1e-13, 1e-6
"""The posterior mass that the outer eighth of a window may hold."""

_SEARCH_CELLS = 1e7
"""While no state is possible, windows are widened up to this much work in a row."""

_SURPRISING, _PROBE_CELLS = -25, 3e5
"""Below this log evidence, wider windows are tried if they take less work than this."""


class Windows:
    """The states of some discrete latents. An engine fits them, and fits again while they `grow`.

    Attributes
    ----------
    states : dict of Site to range
        All the states of each latent, or its window. It is replaced, and never changed.
    cut : list of Site
        The latents that have a window.
    """

    def __init__(self, design: Design, states: Mapping[Site, range]) -> None:
        self.states, self._spans = states, design.spans(list(states))
        self.cut = [site for site, span in self._spans.items() if not span.whole]
        self._negligible = _NEGLIGIBLE_BESIDE_PARTICLES if design.core.continuous else _NEGLIGIBLE
        self._probed = False

    @classmethod
    def around_prior(cls, design: Design, values: Sequence[Any]) -> "Windows":
        """For the discrete latents that bear on the evidence."""
        return cls(design, design.first_states(design.discrete, values))

    def edge_masses(self, site: Site, probs: Any) -> tuple[Any, Any]:
        """Each entry's mass in the lowest and the highest eighth, where states lie beyond those."""
        states, span = self.states[site], self._spans[site]
        edge = max(len(states) // 8, 1)
        below = (states.start > span.low) * probs[..., :edge].sum(-1)
        return below, (states.stop <= span.high) * probs[..., -edge:].sum(-1)

    def open_ends(self, probs: Probs) -> dict[Site, list[Any]]:
        """For each window, whether mass may lie below it and above it."""
        return {
            site: [(x > self._negligible).any() for x in self.edge_masses(site, probs[site])]
            for site in self.cut
        }

    def needed(self, probs: Probs) -> dict[Site, range]:
        """`states`, with each window twice as long towards each end that has mass."""
        ends = self.open_ends(probs).items()
        wider = {s: self._spans[s].widened(self.states[s], *map(bool, own)) for s, own in ends}
        return {**self.states, **wider}

    def hold(self, probs: Probs) -> bool:
        """Become what is `needed`. True if that is a change."""
        return self._become(self.needed(probs))

    def widen(self) -> bool:
        """Grow each window at both ends. True if there was room."""
        return self._become({s: span.widened(self.states[s]) for s, span in self._spans.items()})

    def grow(
        self, layout: Layout, log_evidence: float, probs: Callable[[], Probs], cells: float = 0
    ) -> bool:
        """After a fit on `layout`, which took `cells` or its own: True if there must be another."""
        if not self.cut:
            return False
        cells = cells or layout.cells
        if not log_evidence > -float("inf"):
            return cells < _SEARCH_CELLS and self.widen()
        return self.hold(probs()) or self._probe(layout, log_evidence, cells)

    def _probe(self, layout: Layout, log_evidence: float, cells: float) -> bool:
        """Far states may explain very unlikely data, while another cause keeps the edges empty."""
        if self._probed:
            return False
        self._probed, before = True, self.states
        blocks = {block for site in self.cut for block in layout.blocks_of[site]}
        axes = max((sum(s.block in blocks for s in t.slots) for t in layout.tables), default=0)
        cells *= 1000 if layout.dimension else 1
        for _ in range(5 if log_evidence < _SURPRISING else 0):
            if (cells := cells * 3**axes) < _PROBE_CELLS:
                self.widen()
        return self.states != before

    def _become(self, states: Mapping[Site, range]) -> bool:
        changed, self.states = states != self.states, states
        return changed
