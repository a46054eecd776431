"""Dense linear algebra for the Gaussian Ops, written once for NumPy and for JAX."""

from typing import Any

from aeppl_sigma.ops.arrays import Arrays

import numpy as np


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
        row = xp.take_along_axis(block, best[:, None, None], 1)[:, 0]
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
        overlap = arrays.xp.einsum("frb,frwb->fwb", normal[:, :, 0], block)[:, None]
        return block - normal * (overlap / (peak * (peak - 1)))

    return arrays.loop(height, reflect, block)


def variance_of(xp: Any, squares: Any, sizes: Any) -> Any:
    """The sum of `squares`, but the least normal number where only `sizes` has not underflowed."""
    return xp.maximum(squares, xp.where(sizes > 0, np.finfo(squares.dtype).tiny, 0))
