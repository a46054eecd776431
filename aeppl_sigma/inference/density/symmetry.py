"""The relabellings and flips of sign that leave a density unchanged, and how they move points.

The group is held as a stabiliser chain, so that none of its operations visits all its elements.
"""

import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from aeppl_sigma.ops.arrays import arrays_of

import numpy as np

_BALANCED_ROWS = 24
"""The longest run of rows over which the images of several levels are balanced together."""

_LENIENCE = 2
"""Labellings are as probable as under sds so many times wider, which allows for long tails."""


class Entries(NamedTuple):
    """The coordinates with the last entry of each simplex put back, so that labels only permute.

    Coordinate i is ``entries[own[i]] - entries[last[i]]``. The final entry is always 0.
    """

    own: np.ndarray
    last: np.ndarray
    simplexes: list[np.ndarray]
    size: int

    def of(self, points: np.ndarray) -> np.ndarray:
        """The entries of each row of `points`. Those of a simplex sum to 0."""
        arrays = arrays_of(points)
        entries = arrays.put(arrays.xp.zeros((len(points), self.size)), np.s_[:, self.own], points)
        for ids in self.simplexes:
            own = entries[:, ids]
            entries = arrays.put(entries, np.s_[:, ids], own - own.mean(2, keepdims=True))
        return entries

    def points(self, entries: np.ndarray) -> np.ndarray:
        """The coordinates of each row of `entries`."""
        return entries[:, self.own] - entries[:, self.last]


class Level(NamedTuple):
    """The ways to fill one place, such as the first component's, with all earlier ones kept.

    Way k turns entries x into ``x[sources[k]] * signs[k]``. Way 0 changes nothing.
    """

    sources: np.ndarray
    signs: np.ndarray

    @property
    def moved(self) -> np.ndarray:
        """Which entries any of the ways changes."""
        return ((self.sources != self.sources[0]) | (self.signs < 0)).any(0)

    def apply(self, entries: np.ndarray, ways: np.ndarray) -> np.ndarray:
        """Each row of `entries` after its own one of `ways`."""
        xp = arrays_of(entries).xp
        sources, signs = (xp.asarray(x)[ways] for x in self)
        return xp.take_along_axis(entries, sources, 1) * signs


@dataclass(frozen=True, eq=False)
class Symmetry:
    """A group of linear maps of rows of points. They keep volumes, as well as the density.

    An element is a row of integers, which names a way for each of the `levels` in turn.
    """

    entries: Entries
    levels: list[Level]

    def __eq__(self, other: object) -> bool:
        """Equal groups share the programs of a device."""
        return pickle.dumps(self) == pickle.dumps(other)

    def __hash__(self) -> int:
        return self.entries.size

    @property
    def log_order(self) -> float:
        """The log of the number of elements."""
        return sum(math.log(len(level.signs)) for level in self.levels)

    def images(self, points: np.ndarray, elements: np.ndarray) -> np.ndarray:
        """Each row of `points` moved by its own row of `elements`, or all by the only row."""
        entries = self.entries.of(points)
        for level, ways in zip(self.levels, elements.T):
            entries = level.apply(entries, ways)
        return self.entries.points(entries)

    def nearest(self, points: np.ndarray, reference: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """The element that brings each point near `reference`, whose sds are `scales`.

        Each place gets the component that fits it best, against the best fit to a later place.
        All the images of a point are brought to the same one.
        """
        return self.chosen(lambda fits: fits.argmax(1), points, reference, scales)[0]

    def chosen(
        self,
        choose: Callable[[np.ndarray], np.ndarray],
        points: np.ndarray,
        reference: np.ndarray,
        scales: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `nearest`, but `choose` picks each way from log probabilities that favour good fits.

        Also gives the log probability of each element. Those of a point's elements sum to 1.
        """
        xp, put, entries = arrays_of(points).xp, arrays_of(points).put, self.entries.of(points)
        spreads = put(xp.zeros(self.entries.size), self.entries.own, xp.maximum(scales, 1e-100))
        for ids in self.entries.simplexes:
            spreads = put(spreads, ids[:, -1], spreads[ids[:, :-1]].max(1, initial=0))
        # A reference that is its own image would leave ties.
        centre = self.entries.of(reference[None])[0] + 1e-3 * spreads * generic(len(spreads))
        moved, elements = np.array([level.moved for level in self.levels]), []
        total, rows = np.zeros(len(points)), np.arange(len(points))
        for position, level in enumerate(self.levels):
            place = moved[position] & ~moved[position + 1 :].any(0)
            sources, signs = level.sources[:, place], level.signs[:, place]
            found, wanted = (x[..., sources] * signs - centre[place] for x in (entries, centre))
            precisions = spreads[sources] ** -2
            costs = found**2 @ precisions.T - found @ (2 * wanted * precisions).T
            costs += (wanted**2 * precisions).sum(1)
            fits = (costs[..., 1:].min(2) - costs[..., 0]) / (2 * _LENIENCE**2)
            fits -= xp.logaddexp.reduce(fits, 1)[:, None]
            elements.append(choose(fits))
            total = total + fits[rows, elements[-1]]
            entries = level.apply(entries, elements[-1])
        return xp.stack(elements, 1), total

    def aligned(self, points: np.ndarray, reference: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """The image of each point that has the labels and signs of `reference`."""
        return self.images(points, self.nearest(points, reference, scales))

    def in_domain(
        self, points: np.ndarray, reference: np.ndarray, scales: np.ndarray
    ) -> np.ndarray:
        """Which points are `aligned` already. They make a fundamental domain of the group."""
        return ~self.nearest(points, reference, scales).any(1)

    def scattered(self, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A uniformly random image of each point. Successive rows take the images in turn."""
        rows, period, elements = np.arange(len(points)), 1, []
        for level in self.levels:
            count = len(level.signs)
            period = period if period * count <= _BALANCED_ROWS else 1
            offsets = rng.integers(count, size=len(rows))[rows // (period * count)]
            elements.append((rows // period + offsets) % count)
            period *= count
        return self.images(points, np.stack(elements, 1))


def generic(count: int) -> np.ndarray:
    """So many fixed numbers between 0.2 and 1, no two of which are equal."""
    return 0.2 + 0.8 * (np.arange(1, count + 1) ** 1.5 * 0.6180339887498949 % 1)
