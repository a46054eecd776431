"""Dense linear algebra for the Gaussian Ops, written once for NumPy and for JAX."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg


class Arrays:
    """The operations that NumPy and JAX spell differently, as NumPy has them."""

    xp: Any = np

    def put(self, target: Any, index: Any, values: Any) -> Any:
        """`target` with `values` at `index`. The old `target` must not be used again."""
        target[index] = values
        return target

    def sum_at(self, size: int, index: Any, values: Any) -> Any:
        """`size` rows, each the sum of the rows of `values` that `index` sends there."""
        width = values.shape[1]
        flat = (index[:, None] * width + np.arange(width)).ravel()
        return np.bincount(flat, values.ravel(), size * width).astype(float).reshape(size, width)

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

    def stop_gradient(self, x: Any) -> Any:
        """A copy of `x` that counts as a constant in derivatives."""
        return x.copy()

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


def transposed(matrices: Any) -> Any:
    """The transpose of each matrix on the last two axes."""
    return matrices.swapaxes(-2, -1)


def triangularize(arrays: Arrays, block: Any, height: int) -> tuple[Any, Any]:
    """The first `height` rows of R, for each matrix of `block`: (count, rows, width, batch).

    Each Householder reflection is onto the row with the largest entry, which spares lighter rows.
    The second result holds the normals of the reflections, for `reflected`.
    """
    xp = arrays.xp
    count, load, width, batch = block.shape

    def reflect(j: Any, state: Any) -> Any:
        block, free, result, normals = state
        column = block[:, :, j]
        best = xp.argmax(xp.where(free, abs(column), -1), 1)
        top = xp.arange(load)[:, None] == best[:, None]
        largest = xp.where(top, column, 0).sum(1, keepdims=True)
        direction = xp.where(largest == 0, top, column / largest)
        length = xp.sqrt((direction**2).sum(1, keepdims=True))
        normal = (direction + length * top)[:, :, None]
        overlap = (normal * block).sum(1, keepdims=True) / (length * (length + 1))[:, :, None]
        block = block - normal * overlap
        row = xp.where(top[:, :, None], block, 0).sum(1)
        # Column j keeps only a residue of rounding, and so does any column equal to it.
        block = xp.where(top[:, :, None] | (block == block[:, :, j][:, :, None]), 0, block)
        own = slice(None), j
        result, normals = arrays.put(result, own, row), arrays.put(normals, own, normal[:, :, 0])
        return block, free & ~top, result, normals

    results = (xp.zeros((count, height, size, batch)) for size in (width, load))
    return arrays.loop(height, reflect, (block, xp.ones((count, load, batch), bool), *results))[2:]


def reflected(arrays: Arrays, normals: Any, block: Any, inverse: bool = False) -> Any:
    """``Q @ block``, or ``Q.T @ block``, for the Q whose `normals` `triangularize` gave."""
    height = normals.shape[1]

    def reflect(i: Any, block: Any) -> Any:
        normal = normals[:, i if inverse else height - 1 - i][:, :, None]
        peak = normal.max(1, keepdims=True)
        return block - normal * (normal * block).sum(1, keepdims=True) / (peak * (peak - 1))

    return arrays.loop(height, reflect, block)


def variance_of(xp: Any, squares: Any, sizes: Any) -> Any:
    """The sum of `squares`, but the least normal number where only `sizes` has not underflowed."""
    return xp.maximum(squares, xp.where(sizes > 0, np.finfo(squares.dtype).tiny, 0))
