"""The inverses of positive definite matrices."""

from collections.abc import Sequence
from typing import Any

from aeppl_sigma.ops.kernel_op import KernelOp

import numpy as np
from aesara.gradient import DisconnectedType
from aesara.graph.basic import Apply
from aesara.tensor.type import TensorType
from aesara.tensor.var import TensorVariable as Tensor


def matrix_product(first: Tensor, second: Tensor) -> Tensor:
    """``first @ second``, for any leading axes."""
    return (first[..., None] * second[..., None, :, :]).sum(-2)


class DefiniteInverse(KernelOp):
    """The inverses and log determinants of a batch of matrices, after making them symmetric.

    Both are NaN for a matrix that is not positive definite.
    """

    __props__ = ()

    def make_node(self, matrix: Tensor) -> Apply:
        log_determinant = TensorType(matrix.dtype, matrix.type.shape[:-2])()
        return Apply(self, [matrix], [matrix.type(), log_determinant])

    def compute(self, xp: Any, matrix: Any) -> tuple[Any, Any]:
        identity = xp.eye(matrix.shape[-1], dtype=matrix.dtype)
        # A unit diagonal keeps coordinates of very different scales accurate.
        scales = xp.sqrt(xp.diagonal(matrix, axis1=-2, axis2=-1))
        outer = scales[..., :, None] * scales[..., None, :]
        unit = (matrix + matrix.swapaxes(-1, -2)) / (2 * outer)
        valid = xp.isfinite(unit).all((-2, -1))
        values, vectors = xp.linalg.eigh(xp.where(valid[..., None, None], unit, identity))
        values = xp.where(valid[..., None] & (values > 0), values, np.nan)
        inverse = (vectors / values[..., None, :]) @ vectors.swapaxes(-1, -2) / outer
        return inverse, (xp.log(values) + 2 * xp.log(scales)).sum(-1)

    def L_op(self, inputs: Any, outputs: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
        inverse, terms = outputs[0], []
        if not isinstance(grads[0].type, DisconnectedType):
            symmetric = (grads[0] + grads[0].swapaxes(-1, -2)) / 2
            terms.append(-matrix_product(matrix_product(inverse, symmetric), inverse))
        if not isinstance(grads[1].type, DisconnectedType):
            terms.append(grads[1][..., None, None] * inverse)
        return [sum(terms[1:], terms[0])]
