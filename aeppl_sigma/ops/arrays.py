"""What an Op needs beyond the common functions, to be written once for NumPy and for JAX."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special

ASYMMETRY = 1e-4  # of a correlation: admits rounding and finite differences


class Arrays:
    """The operations that NumPy and JAX spell differently, as NumPy has them."""

    xp: Any = np
    special: Any = scipy.special
    block_cells = 1 << 16
    """How many cells of a large expression to compute at once."""

    def slice(self, x: Any, axis: int, start: Any, length: int) -> Any:
        """`length` entries of `x` along `axis`, from a `start` that a loop may vary."""
        return x[(slice(None),) * axis + (slice(start, start + length),)]

    def insert(self, target: Any, part: Any, axis: int, start: Any) -> Any:
        """`target` with `part` in place of a `slice`. The old `target` must not be used again."""
        self.slice(target, axis, start, part.shape[axis])[...] = part
        return target

    def indices(self, index: np.ndarray) -> Any:
        """A long, constant `index` in the form that is quickest to use."""
        return index

    def put(self, target: Any, index: Any, values: Any) -> Any:
        """`target` with `values` at `index`. The old `target` must not be used again."""
        target[index] = values
        return target

    def sum_at(self, size: int, index: Any, values: Any) -> Any:
        """`size` entries or rows, each the sum of those of `values` that `index` sends there."""
        if values.ndim == 1:
            return np.bincount(index, values, size).astype(values.dtype)
        width = values.shape[1]
        flat = (index[:, None] * width + np.arange(width)).ravel()
        return self.sum_at(size * width, flat, values.ravel()).reshape(size, width)

    def max_at(self, size: int, index: Any, values: Any) -> Any:
        """`size` entries, each the largest of the `values` that `index` sends there, or -inf."""
        result = np.full(size, -np.inf, values.dtype)
        np.maximum.at(result, index, values)
        return result

    def loop_while(self, holds: Callable, step: Callable, state: Any) -> Any:
        """`state` after ``step(state)``, for as long as ``holds(state)``."""
        while holds(state):
            state = step(state)
        return state

    def loop(self, count: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
        """`state` after ``step(i, state)`` for each i below `count`."""
        for i in range(count):
            state = step(i, state)
        return state

    def scan(self, step: Callable[[Any, Any], Any], start: Any, count: int) -> Any:
        """The array `start` and what ``step(i, state)`` makes of it `count` times, stacked."""
        states = np.empty((count + 1, *start.shape), start.dtype)
        states[0] = start
        for i in range(count):
            states[i + 1] = step(i, states[i])
        return states

    def accumulate(self, combine: Callable, elements: tuple[Any, ...]) -> tuple[Any, ...]:
        """The running ``combine(earlier, later)``, which is associative, along the first axes."""
        return tuple(map(np.stack, zip(*itertools.accumulate(zip(*elements), combine))))

    def map_columns(self, function: Callable, a: Any, b: Any, chunk: int, summed: bool) -> Any:
        """``function(a, b)``, `chunk` columns at a time. One column of `a` may serve for all.

        If `summed`, the caller wants only the sum of the result's columns, so some may be added.
        """
        parts = []
        for start in range(0, max(b.shape[1], 1), chunk):
            these = slice(None), slice(start, start + chunk)
            part = function(a if a.shape[1] == 1 else a[these], b[these])
            parts.append(part.sum(1, keepdims=True) if summed else part)
        return np.concatenate(parts, 1)

    def cholesky(self, matrices: Any, symmetric: bool = False) -> Any:
        """The lower Cholesky factors, and all NaN for a matrix that is not positive definite.

        They are those of the lower triangles, unless the matrices must be `symmetric`.
        """
        xp, flipped = self.xp, matrices.swapaxes(-2, -1)
        if not symmetric:
            return self._factor(xp.where(np.tri(matrices.shape[-1]) > 0, matrices, flipped))
        sd = xp.sqrt(abs(xp.diagonal(matrices, axis1=-2, axis2=-1)))
        close = abs(matrices - flipped) <= ASYMMETRY * sd[..., :, None] * sd[..., None, :]
        return self._factor(xp.where(close, (matrices + flipped) / 2, np.nan))

    def _factor(self, matrices: Any) -> Any:
        try:
            root = np.linalg.cholesky(matrices)
        except np.linalg.LinAlgError:
            # LAPACK gives up on the whole stack, so go column by column through all of it at once.
            root = np.zeros_like(matrices)
            for j in range(matrices.shape[-1]):
                done = np.einsum("...ik,...k->...i", root[..., j:, :j], root[..., j, :j])
                column = matrices[..., j:, j] - done
                root[..., j:, j] = column / np.sqrt(column[..., :1])
        return np.where(np.isfinite(root).all((-2, -1), keepdims=True), root, np.nan)

    def solve_triangular(self, matrices: Any, b: Any, lower: bool = True) -> Any:
        """The matrices x with ``matrices @ x == b``. Only the one triangle is read."""
        size = b.shape[-2]
        x = np.zeros(np.broadcast_shapes(matrices.shape[:-2], b.shape[:-2]) + b.shape[-2:])
        for i in range(size) if lower else reversed(range(size)):
            known = slice(i) if lower else slice(i + 1, size)
            done = (matrices[..., i, None, known] @ x[..., known, :])[..., 0, :]
            x[..., i, :] = (b[..., i, :] - done) / matrices[..., i, i, None]
        return x


NUMPY = Arrays()


def arrays_of(x: Any) -> Arrays:
    """The operations that suit the array `x`."""
    if isinstance(x, (np.ndarray, np.generic)):
        return NUMPY
    from aeppl_sigma.ops.arrays_jax import JAX

    return JAX
