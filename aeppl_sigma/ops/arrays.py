"""What an Op needs beyond the common functions, to be written once for NumPy and for JAX."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg
import scipy.special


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

    def cholesky(self, matrices: Any) -> Any:
        """The lower Cholesky factors, with NaN for a matrix that is not positive definite."""
        with contextlib.suppress(np.linalg.LinAlgError):
            return np.linalg.cholesky(matrices)
        # LAPACK gives up on the whole stack, so go column by column through all of it at once.
        root = np.zeros_like(matrices)
        for j in range(matrices.shape[-1]):
            done = np.einsum("...ik,...k->...i", root[..., j:, :j], root[..., j, :j])
            column = matrices[..., j:, j] - done
            root[..., j:, j] = column / np.sqrt(column[..., :1])
        return root

    def cholesky_where(self, cov: Any, usable: Any, identity: Any) -> tuple[Any, Any]:
        """Which `usable` matrices have a Cholesky factor, and the factors or else the identity."""
        root = self.cholesky(np.where(usable[..., None, None], cov, identity))
        usable = usable & np.isfinite(root).all(axis=(-2, -1))
        return usable, np.where(usable[..., None, None], root, identity)

    def invert_lower(self, roots: Any) -> Any:
        """The inverses of lower triangular matrices."""
        size = roots.shape[-1]
        if size <= 16 or not roots.size:
            return np.linalg.inv(roots)
        (invert,) = scipy.linalg.get_lapack_funcs(["trtri"], [roots])
        inverses = [invert(root, lower=True)[0] for root in roots.reshape(-1, size, size)]
        return np.reshape(inverses, roots.shape)


NUMPY = Arrays()
