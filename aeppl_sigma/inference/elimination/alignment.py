"""Finding chains: blocks whose factors touch a short window of steps along one axis."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from aeppl_sigma.graph.tables import Block
from aeppl_sigma.inference.elimination.gathers import is_constant
from aeppl_sigma.inference.elimination.steps import MAX_SLOTS, Scope

import numpy as np


@dataclass(frozen=True, eq=False)
class Window:
    """Where the factors of one table lie on a chain.

    Attributes
    ----------
    last
        For each factor, the latest entry that it touches.
    lags
        For each slot on the chain, by position, how many steps before `last` it lies.
    """

    scope: Scope
    last: np.ndarray
    lags: dict[int, int]

    @property
    def reach(self) -> int:
        """The largest lag."""
        return max(self.lags.values())


@dataclass(frozen=True, eq=False)
class Alignment:
    """Coupled `blocks`, with their entries seen as an array ``(before, steps, after)``."""

    blocks: Sequence[Block]
    windows: Sequence[Window]
    before: int
    steps: int
    after: int

    def locate(self, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sequence and the step of each entry."""
        if self.before == self.after == 1:
            return np.broadcast_to(0, entries.shape), entries
        rest, inner = np.divmod(entries, self.after)
        outer, step = np.divmod(rest, self.steps)
        return outer * self.after + inner, step


def find_alignment(seed: Block, touching: Mapping[Block, Mapping[Scope, None]]) -> Alignment | None:
    """The chain through `seed` and the blocks that it is coupled to, if there is one."""
    blocks = _coupled(seed, touching)
    if len(blocks) > MAX_SLOTS // 2:
        return None
    scopes = list(dict.fromkeys(scope for block in blocks for scope in touching[block]))
    offsets = []
    for scope in scopes:
        found = _offsets(scope, blocks)
        if found is None:
            return None
        offsets.append(found)
    distances = [distance for _, found in offsets for distance in found.values()]
    if not any(distances):
        return None
    stride = math.gcd(seed.count, *distances)
    windows = [
        Window(scope, last, {position: distance // stride for position, distance in found.items()})
        for scope, (last, found) in zip(scopes, offsets)
    ]
    steps = _steps(seed, windows, stride)
    return Alignment(blocks, windows, seed.count // (steps * stride), steps, stride)


def _coupled(seed: Block, touching: Mapping[Block, Mapping[Scope, None]]) -> list[Block]:
    """The blocks of equal length that tables tie to `seed`."""
    blocks = [seed]
    for block in blocks:
        for scope in touching[block]:
            blocks += [b for b in scope.blocks if b.count == seed.count and b not in blocks]
            if len(blocks) > MAX_SLOTS:
                return blocks
    return blocks


def _offsets(scope: Scope, blocks: Sequence[Block]) -> tuple[np.ndarray, dict[int, int]] | None:
    """The latest entries of a table's slots on `blocks`, and each slot's distance from them."""
    own = {i: slot.entries for i, slot in enumerate(scope.slots) if slot.block in blocks}
    last = max(own.values(), key=lambda entries: entries[0])
    if not all(entries is last or is_constant(last - entries) for entries in own.values()):
        return None
    return last, {i: int(last[0] - entries[0]) for i, entries in own.items()}


def _steps(block: Block, windows: Sequence[Window], stride: int) -> int:
    """The length of the shortest sequences that the block's shape suggests and no factor leaves."""
    for axis in range(len(block.shape) - 1, 0, -1):
        period = math.prod(block.shape[axis:])
        fits = stride < period < block.count and period % stride == 0
        if fits and all((w.last % period).min() >= w.reach * stride for w in windows if w.reach):
            return period // stride
    return block.count // stride
