"""Normalising log weights, with the check that they can be, in one node."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

from aeppl_sigma.backend.numpy_ops import NodeFunction
from aeppl_sigma.errors import MessageError
from aeppl_sigma.ops.fusion.contract import cotangent
from aeppl_sigma.ops.kernel_op import KernelOp

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Apply

INVALID_WEIGHTS = (
    "Expected finite, non-negative weights with a positive sum in every batch entry, got a "
    "negative, infinite or NaN weight (as from a negative power of zero), or only zeros."
)


class Normalize(KernelOp):
    """From log weights to weights that sum to 1 over all but `n_batch` axes, or to their `log`.

    Weights that cannot be normalised raise `MessageError`, and are NaN under JAX.
    """

    __props__ = ("n_batch", "log")
    source = "normalize.cpp"

    def __init__(self, n_batch: int, log: bool) -> None:
        self.n_batch, self.log = n_batch, log

    def compute(self, xp: Any, x: Any) -> Any:
        axes = tuple(range(self.n_batch, x.ndim))
        shifted = x - x.max(axes, keepdims=True, initial=-np.inf)
        weights = xp.exp(shifted)
        total = weights.sum(axes, keepdims=True)
        if xp is np and not (total > 0).all():
            raise MessageError(INVALID_WEIGHTS)
        return shifted - xp.log(total) if self.log else weights / total

    def native_form(self, node: Apply, kernel: ModuleType) -> NodeFunction:
        def normalize(x: np.ndarray) -> np.ndarray:
            result = kernel.normalize(self.n_batch, self.log, x)
            if result is None:
                raise MessageError(INVALID_WEIGHTS)
            return result

        return normalize

    def L_op(self, inputs: Any, outputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        (result,), (gradient,) = outputs, cotangents
        weights = at.exp(result) if self.log else result
        # A weight of zero passes on no gradient, even an infinite one.
        gradient = at.switch(at.eq(inputs[0], -np.inf), 0, gradient)
        in_logs = gradient if self.log else gradient * weights
        total = in_logs.sum(list(range(self.n_batch, result.ndim)), keepdims=True)
        return [cotangent(in_logs - weights * total)]
