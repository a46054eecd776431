"""Moving values between the factors of a table and the entries that they belong to."""

import math
from functools import cached_property

from aeppl_sigma import ops
from aeppl_sigma.backend.graphs import as_float, constant
from aeppl_sigma.inference.elimination import lazy
from aeppl_sigma.inference.elimination.gathers import gather, is_constant, lay_out

import aesara.tensor as at
import numpy as np
import scipy.sparse
from aesara.tensor.var import TensorVariable

_CHUNK_PRICE = 6
"""What it costs to store a partial sum and to add it up, in evaluations of a factor."""


class Segments:
    """The entry, out of `length`, that each factor of a table belongs to."""

    def __init__(self, index: np.ndarray, length: int) -> None:
        self.index, self.length = index, length

    @cached_property
    def tiling(self) -> tuple[int, int] | None:
        """``(a, b)`` if the index is ``arange(length)`` broadcast to ``(a, length, b)``."""
        count = len(self.index)
        if self.length == 1:
            return 1, count
        if count % self.length or self.index[0] != 0 or self.index[-1] != self.length - 1:
            return None
        run = 1 if count == self.length else int(np.argmax(self.index != 0))
        if count % (run * self.length):
            return None
        tiles = self.index.reshape(-1, self.length, run)
        return (len(tiles), run) if (tiles == np.arange(self.length)[:, None]).all() else None

    @property
    def is_identity(self) -> bool:
        """Whether factor i belongs to entry i, and every entry has one."""
        return self.tiling == (1, 1)

    @cached_property
    def _counts(self) -> np.ndarray:
        return np.bincount(self.index, minlength=self.length)

    @cached_property
    def is_injective(self) -> bool:
        """Whether no entry has two factors."""
        return self.is_identity if self.tiling else bool(self._counts.max() <= 1)

    def stored(self, width: int) -> int:
        """The numbers that `sum` stores for factors of `width` cells."""
        if self.is_injective:
            return 0
        chunks = 0 if self.tiling else self._chunks(self._chunk_length).sum()
        return width * int(self.length + chunks)

    def _chunks(self, length: int) -> np.ndarray:
        return -(-self._counts // length)

    @cached_property
    def _chunk_length(self) -> int:
        """How many factors of an entry to add up in one fused loop, padding the last of them."""
        most = int(self._counts.max())
        choices = {*np.geomspace(1, most, 12).round().astype(int).tolist()}
        return min(sorted(choices), key=lambda n: self._chunks(n).sum() * (n + _CHUNK_PRICE))

    def function(self, values: np.ndarray) -> np.ndarray | None:
        """For each entry, the value that its factors share (-1 if it has none), if they all do."""
        if self.is_identity:
            return values
        if self.length == 1:
            return values[:1] if is_constant(values) else None
        result = np.full(self.length, -1)
        result[self.index] = values
        return result if np.array_equal(result[self.index], values) else None

    def sum(
        self, x: TensorVariable, sizes: lazy.Sizes, needed: np.ndarray | None = None
    ) -> TensorVariable:
        """Log values ``(rows, factors, *sizes)`` added up to ``(rows, length, *sizes)``.

        The result is arbitrary at entries that are not `needed`. It stays lazy, and broadcast,
        wherever it can.
        """
        if self.is_identity:
            return x
        if x.broadcastable[1]:
            return self._repeat(x, needed)
        if self.tiling:
            before, after = self.tiling
            return _plate_sum(
                lay_out(x, (before, self.length, after), sizes), {1: before, 3: after}
            )
        if not self.is_injective:
            return self._ragged_sum(x, sizes)
        source = np.zeros(self.length, np.int64)
        source[self.index] = np.arange(len(self.index))
        return self._repeat(gather(x, source, len(self.index)), needed)

    def _sorted(self) -> np.ndarray:
        """The factors in the order of their entries. Transposing sorts them in linear time."""
        count = len(self.index)
        parts = np.ones(count, bool), self.index, np.arange(count + 1)
        return scipy.sparse.csc_array(parts, (self.length, count)).tocsr().indices

    def _ragged_sum(self, x: TensorVariable, sizes: lazy.Sizes) -> TensorVariable:
        length = self._chunk_length
        if length == 1:
            return ops.segment_sum(x, self.index, self.length, 1)
        chunks, counts = self._chunks(length), self._counts
        owners = np.repeat(np.arange(self.length), chunks)
        ends = np.cumsum(counts)
        shifts = ends - counts - (np.cumsum(chunks) - chunks) * length
        ranks = np.arange(len(owners) * length).reshape(-1, length) + shifts[owners, None]
        last = ends[owners, None] - 1
        factors = self._sorted()[np.minimum(ranks, last)]
        x = lay_out(x, factors.shape, sizes, factors.ravel())
        real = constant((ranks <= last).reshape(1, *factors.shape, *[1] * len(sizes)))
        sums = ops.log_contract([at.switch(real, x, as_float(0))], (), plate_axes=(2,))
        return sums if (chunks == 1).all() else ops.segment_sum(sums, owners, self.length, 1)

    def _repeat(self, x: TensorVariable, needed: np.ndarray | None) -> TensorVariable:
        """`x` times each entry's number of factors."""
        if self.tiling:
            return x * as_float(len(self.index) // self.length)
        counts = self._counts if needed is None else self._counts[needed]
        if is_constant(counts):
            return x if counts[0] == 1 else x * as_float(counts[0])
        counts = self._counts.reshape(1, -1, *[1] * (x.ndim - 2))
        if not self.is_injective:
            x = x * as_float(np.maximum(counts, 1))
        return x if counts.all() else at.switch(constant(counts > 0), x, as_float(0))

    def spread(self, x: TensorVariable) -> TensorVariable:
        """For each factor, its entry's item of `x`, along the second axis."""
        return x if self.is_identity else gather(x, self.index, self.length)


def _plate_sum(x: TensorVariable, lengths: dict[int, int]) -> TensorVariable:
    """The sum over some axes of these lengths, along which `x` may be broadcast."""
    copies = math.prod(length for axis, length in lengths.items() if x.broadcastable[axis])
    total = ops.log_contract([x], (), plate_axes=tuple(lengths))
    return total if copies == 1 else total * as_float(copies)
