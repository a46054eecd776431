"""The variables that a message is over: each a function of the entry that sends it."""

from collections.abc import Sequence
from itertools import combinations

from aeppl_sigma.graph.tables import Block, Slot
from aeppl_sigma.inference.elimination.segments import Segments
from aeppl_sigma.inference.elimination.steps import MAX_SLOTS, Scope

import numpy as np


class Separator:
    """The distinct slots that some tables have beside those of the blocks being summed out.

    Attributes
    ----------
    slots
        With one entry for each sender, or -1 where no factor of that sender has the slot.
    axes
        For each slot of the tables, by table and position, its place in `slots`.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.slots: list[Slot] = []
        self.axes: dict[tuple[Scope, int], int] = {}

    @classmethod
    def find(
        cls, senders: Sequence[tuple[Scope, Segments]], inner: Sequence[Block], count: int
    ) -> "Separator | None":
        """The separator, given the sender of each factor; None if senders are crossed with it."""
        separator = cls(count)
        # The tables that cover the most go first, and the others join their slots.
        for scope, segments in sorted(senders, key=lambda item: -item[0].count):
            for position, slot in enumerate(scope.slots):
                if slot.block in inner:
                    continue
                entries = segments.function(slot.entries)
                if entries is None:
                    return None
                separator.axes[scope, position] = separator._join(slot.block, entries)
                if len(separator.slots) > MAX_SLOTS:
                    return None
        return separator

    def _join(self, block: Block, entries: np.ndarray) -> int:
        if block.count == 1:
            entries = np.broadcast_to(0, self.count)
        alike = [axis for axis, slot in enumerate(self.slots) if slot.block is block]
        for axis in alike:
            known = self.slots[axis].entries
            if block.count == 1 or known is entries or np.array_equal(known, entries):
                return axis
            both = (known >= 0) & (entries >= 0)
            agree = np.array_equal(known[both], entries[both])
            if agree and (both.any() or len(alike) == 1):
                self.slots[axis] = Slot(block, np.maximum(known, entries))
                return axis
        self.slots.append(Slot(block, entries))
        return len(self.slots) - 1

    def flaws(self) -> list[np.ndarray]:
        """Masks of the senders that lack some slot, or that have one variable in two."""
        masks = [slot.entries < 0 for slot in self.slots if slot.block.count > 1]
        pairs = combinations(self.slots, 2)
        masks += [a.entries == b.entries for a, b in pairs if a.block is b.block]
        return [mask for mask in masks if mask.any()]

    def fill(self) -> bool:
        """Give senders the slots that they lack; whether that has left no flaw."""
        for axis, slot in enumerate(self.slots):
            filled = np.where(slot.entries < 0, slot.entries.max(), slot.entries)
            self.slots[axis] = Slot(slot.block, filled)
        return not self.flaws()

    def scope(self) -> Scope:
        """The scope of the message."""
        return Scope(tuple(self.slots), self.count)
