"""Moving values between the factors of a table and the entries that they belong to."""

from functools import cached_property

from aeppl_sigma import ops
from aeppl_sigma.backend.graphs import as_float, constant
from aeppl_sigma.inference.elimination import lazy

import aesara.tensor as at
import numpy as np
from aesara.tensor.var import TensorVariable


def is_constant(index: np.ndarray) -> bool:
    """Whether all items of a non-empty vector are equal."""
    return bool(index[0] == index[-1] and (index.strides == (0,) or (index == index[0]).all()))


def gather(x: TensorVariable, index: np.ndarray, length: int) -> TensorVariable:
    """`x` at `index` along its second axis, which has `length` items or is broadcast."""
    if x.broadcastable[1]:
        return x
    first, last = int(index[0]), int(index[-1])
    if is_constant(index):
        return ops.take(x, index[:1], 1)
    step = int(index[1]) - first
    if step > 0 and last == first + step * (len(index) - 1) and (np.diff(index) == step).all():
        return x if len(index) == length else ops.take(x, slice(first, last + 1, step), 1)
    return ops.take(x, index, 1)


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
        return width * (self.length if self.tiling else self.length + len(self.index))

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
            groups = [((len(self.index),), (before, self.length, after)), *lazy.kept(sizes)]
            return ops.log_contract([lazy.regroup(x, groups)], (), plate_axes=(1, 3))
        if not self.is_injective:
            return ops.segment_sum(x, self.index, self.length, 1)
        source = np.zeros(self.length, np.int64)
        source[self.index] = np.arange(len(self.index))
        return self._repeat(gather(x, source, len(self.index)), needed)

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
