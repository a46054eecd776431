"""Look up one entry along the last axis of a table of logs."""

import math
from typing import Any

from aeppl_sigma.ops.batched import BatchedOp
from aeppl_sigma.ops.kernel_op import KernelOp

import aesara.tensor as at
import numpy as np
from aesara.gradient import DisconnectedType
from aesara.graph.basic import Apply


def _locate(shape: tuple[int, ...], index: Any, xp: Any) -> tuple[Any, Any]:
    """Where `index` is in range, and its flat position in a table of `shape`."""
    inside = (index >= 0) & (index < shape[-1])
    starts = np.arange(0, math.prod(shape), max(shape[-1], 1)).reshape(shape[:-1])
    return inside, starts + xp.where(inside, index, 0)


class Pick(BatchedOp):
    """``table[..., index]`` cell by cell, and ``-inf`` where the index is out of range."""

    __props__ = ()
    disconnected = (1,)
    core_ndims = (1, 0)

    def compute(self, xp: Any, table: Any, index: Any) -> Any:
        inside, position = _locate(table.shape, index, xp)
        return xp.where(inside, xp.take(table.reshape(-1), position), -np.inf).astype(table.dtype)

    def L_op(self, inputs: Any, outputs: Any, gradients: Any) -> list[Any]:
        return [PickGradient()(*inputs, gradients[0]), DisconnectedType()()]


class PickGradient(KernelOp):
    """The sum of the weights of the cells that picked each entry of the table."""

    __props__ = ()
    disconnected = (0, 1)

    def infer_shape(self, fgraph: Any, node: Apply, shapes: Any) -> list[Any]:
        return [shapes[0]]

    def compute(self, xp: Any, table: Any, index: Any, weights: Any) -> Any:
        inside, position = _locate(table.shape, index, xp)
        position, weights = xp.broadcast_arrays(position, xp.where(inside, weights, 0))
        size = {"minlength" if xp is np else "length": table.size}
        sums = xp.bincount(position.reshape(-1), weights.reshape(-1), **size)
        return sums.reshape(table.shape).astype(table.dtype)

    def L_op(self, inputs: Any, outputs: Any, gradients: Any) -> list[Any]:
        table, index, weights = inputs
        picked = at.switch((index >= 0) & (index < table.shape[-1]), pick(*gradients, index), 0)
        return [DisconnectedType()(), DisconnectedType()(), at.second(weights, picked)]


pick = Pick()
