"""Particles of any shape for local latents: nodes whose spacing follows a size function."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from aeppl_sigma.backend.graphs import float_dtype

import numpy as np

_BATCH_CELLS = 1 << 17


def batches(count: int, width: int) -> Iterator[slice]:
    """Ranges of `count` entries that fit the cache, with `width` numbers for each entry."""
    step = max(_BATCH_CELLS // width, 256)
    return (slice(start, start + step) for start in range(0, count, step))


def graded(knots: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The largest sizes within `sizes` that grow no faster than the distance between `knots`."""
    rising = np.minimum.accumulate(sizes - knots, -1) + knots
    falling = np.minimum.accumulate((sizes + knots)[..., ::-1], -1)[..., ::-1] - knots
    return np.maximum(np.minimum(rising, falling), sizes.min(-1, keepdims=True))


@dataclass(frozen=True)
class Mesh:
    """For each entry, a law whose density is one over a size, which is linear between knots.

    Both arrays are ``(count, knots)``, and the knots ascend. Only the ratios of `sizes` matter.
    """

    knots: np.ndarray
    sizes: np.ndarray

    @staticmethod
    def joined(parts: Iterable["Mesh"]) -> "Mesh":
        """The entries of all the `parts`."""
        return Mesh(*map(np.concatenate, zip(*((x.knots, x.sizes) for x in parts))))

    def __getitem__(self, entries: slice) -> "Mesh":
        is_all = not entries.start and entries.stop >= len(self.knots)
        return self if is_all else Mesh(self.knots[entries], self.sizes[entries])

    @cached_property
    def _cells(self) -> tuple[np.ndarray, np.ndarray]:
        """The log of the growth in size after each knot, and the mass before each."""
        growth = np.diff(np.log(self.sizes))
        growth[growth == 0] = 1e-20
        masses = np.diff(self.knots) / self.sizes[:, :-1] * growth / np.expm1(growth)
        return growth, np.pad(masses.cumsum(1), [(0, 0), (1, 0)])

    @property
    def density(self) -> np.ndarray:
        """The normalised density at the knots."""
        return 1 / (self.sizes * self._cells[1][:, -1:])

    def blended(self, other: "Mesh", share: float) -> "Mesh":
        """With this `share` of the mass from `other`, which has the same knots."""
        return Mesh(self.knots, 1 / ((1 - share) * self.density + share * other.density))

    def draw_grid(self, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """As `grids.draw_grid`: stratified nodes and their log weights, ``(count, size)``."""
        nodes, log_weights = np.empty((2, len(self.knots), size), float_dtype())
        for own in batches(len(nodes), size):
            nodes[own], log_weights[own] = self[own]._draw_grid(size, rng)
        return nodes, log_weights

    def _draw_grid(self, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        (growth, before), (count, length) = self._cells, self.knots.shape
        rows, totals = np.arange(count)[:, None], before[:, -1:]
        shares = (np.arange(size) + rng.random((count, 1))) / size
        # One search serves all entries, with their masses end to end.
        ends = (before / totals + 2 * rows).ravel()
        places = np.interp(shares + 2 * rows, ends, np.arange(ends.size)) - rows * length
        cells = np.minimum(places.astype(int), length - 2)
        start, stop, growth = (
            self.knots[rows, cells],
            self.knots[rows, cells + 1],
            growth[rows, cells],
        )
        grown = (places - cells) * growth
        nodes = start + (stop - start) * np.expm1(grown) / np.expm1(growth)
        return nodes, np.log(self.sizes[rows, cells] * totals / size) + grown
