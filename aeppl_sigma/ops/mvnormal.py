"""Ops on stacks of covariances: validity, whitening, inverses and the normal log density."""

import contextlib
import math
from typing import Any

from aeppl_sigma.backend.graphs import placeholder
from aeppl_sigma.backend.shapes import sum_to
from aeppl_sigma.ops.arrays import NUMPY, Arrays
from aeppl_sigma.ops.batched import BatchedOp
from aeppl_sigma.ops.kernel_op import KernelOp, PassThrough
from aeppl_sigma.ops.linalg import transposed

import numpy as np
from aesara.gradient import DisconnectedType
from aesara.graph.basic import Apply
from aesara.tensor.var import TensorVariable as Tensor

ASYMMETRY = 1e-4  # of a correlation: admits rounding and finite differences


def _arrays(xp: Any) -> Arrays:
    if xp is np:
        return NUMPY
    from aeppl_sigma.ops.arrays_jax import JAX

    return JAX


def _times(xp: Any, matrices: Any, vectors: Any) -> Any:
    if xp is np and matrices.size == matrices.shape[-1] ** 2:
        return vectors @ matrices.reshape(matrices.shape[-2:]).T
    return xp.einsum("...ij,...j->...i", matrices, vectors)


def _factor(xp: Any, cov: Any, identity: Any) -> tuple[Any, Any]:
    """Which matrices are symmetric and positive definite, and their Cholesky factors."""
    sd = xp.sqrt(abs(xp.diagonal(cov, axis1=-2, axis2=-1)))
    flipped = transposed(cov)
    symmetric = abs(cov - flipped) <= ASYMMETRY * sd[..., :, None] * sd[..., None, :]
    return _arrays(xp).cholesky_where((cov + flipped) / 2, symmetric.all((-2, -1)), identity)


def _whiten(xp: Any, residual: Any, cov: Any, mask: Any) -> tuple[Any, ...]:
    """Where all is valid, the inverse Cholesky factors, the whitened residuals and the mask."""
    size = cov.shape[-1]
    identity = xp.eye(size, dtype=cov.dtype)
    mask = xp.broadcast_to(mask, (*mask.shape[:-1], size))
    # A missing entry becomes an independent standard normal at zero.
    cov = xp.where(mask[..., :, None] & mask[..., None, :], cov, identity)
    usable, root = _factor(xp, cov, identity)
    residual = xp.where(mask, residual, 0)
    finite = xp.isfinite(residual)
    inverse = _arrays(xp).invert_lower(root)
    white = _times(xp, inverse, xp.where(finite, residual, 0))
    return usable & finite.all(axis=-1), inverse, white, mask


class IsCovariance(BatchedOp):
    """Whether each matrix is symmetric and positive definite, or semi-definite if `singular`."""

    __props__ = ("singular",)
    core_ndims = (2,)
    dtype = "bool"

    def __init__(self, singular: bool) -> None:
        self.singular = singular

    def compute(self, xp: Any, cov: Any) -> Any:
        if xp is np and np.array_equal(cov, cov.swapaxes(-2, -1)):
            with contextlib.suppress(np.linalg.LinAlgError):
                return np.isfinite(np.linalg.cholesky(cov)).all(axis=(-2, -1))
        identity = xp.eye(cov.shape[-1], dtype=cov.dtype)
        if self.singular:
            ridge = abs(cov).max(axis=(-2, -1), keepdims=True) * np.finfo(cov.dtype).eps ** 0.5
            cov = cov + identity * xp.where(ridge > 0, ridge, 1)
        return _factor(xp, cov, identity)[0]


class MvNormalLogDensity(BatchedOp):
    """log N(residual; 0, cov) of the entries where `mask` is true; ``-inf`` if `cov` is invalid."""

    __props__ = ()
    disconnected = (2,)
    core_ndims = (1, 2, 1)

    def compute(self, xp: Any, residual: Any, cov: Any, mask: Any) -> Any:
        valid, inverse, white, mask = _whiten(xp, residual, cov, mask)
        constant = xp.log(xp.diagonal(inverse, axis1=-2, axis2=-1)).sum(axis=-1)
        constant = constant - 0.5 * math.log(2 * math.pi) * mask.sum(axis=-1)
        result = constant - 0.5 * xp.einsum("...i,...i->...", white, white)
        return xp.where(valid & (result < np.inf), result, -np.inf).astype(residual.dtype)

    def L_op(self, inputs: Any, outputs: Any, weights: Any) -> list[Any]:
        return [*MvNormalGradient()(*inputs, weights[0]), DisconnectedType()()]


class MvNormalGradient(KernelOp):
    """The gradients of the weighted sum of the log densities in the residual and the covariance."""

    __props__ = ()

    def make_node(self, residual: Any, cov: Any, mask: Any, weights: Any) -> Apply:
        return Apply(self, [residual, cov, mask, weights], [residual.type(), cov.type()])

    def infer_shape(self, fgraph: Any, node: Apply, shapes: Any) -> list[Any]:
        return list(shapes[:2])

    def compute(self, xp: Any, residual: Any, cov: Any, mask: Any, weights: Any) -> Any:
        valid, inverse, white, mask = _whiten(xp, residual, cov, mask)
        weights = xp.where(valid, weights, 0)[..., None]
        score = xp.where(weights != 0, _times(xp, transposed(inverse), white), 0)
        weighted = weights * score
        # The outer products are summed as they are made, over the cells that share a covariance.
        depth = weights.ndim - 1
        kept = [axis for axis in range(depth) if cov.shape[axis] != 1]
        cells, i, j = list(range(depth)), depth, depth + 1
        outer = xp.einsum(weighted, [*cells, i], score, [*cells, j], [*kept, i, j])
        seen = mask[..., :, None] & mask[..., None, :]
        precision = xp.where(seen, transposed(inverse) @ inverse, 0)
        expected = sum_to(sum_to(weights[..., None], precision.shape) * precision, cov.shape)
        results = [-sum_to(weighted, residual.shape), 0.5 * (outer.reshape(cov.shape) - expected)]
        return [result.astype(residual.dtype) for result in results]


mvnormal_log_density = MvNormalLogDensity()


def _widest_first(xp: Any, cov: Any) -> Any:
    return xp.argsort(-xp.diagonal(cov, 0, -2, -1), -1)


def _permuted(xp: Any, matrices: Any, order: Any) -> Any:
    rows = xp.take_along_axis(matrices, order[..., :, None], -2)
    return xp.take_along_axis(rows, order[..., None, :], -1)


class InverseRoot(KernelOp):
    """A matrix W with ``W @ cov @ W.T`` the identity; zeros if there is none.

    It is lower triangular once the entries are sorted by decreasing variance. So the large weight
    of a small variance stays out of the rows of the larger ones.
    """

    __props__ = ()
    core_ndims = (2,)

    def compute(self, xp: Any, cov: Any) -> Any:
        order, identity = _widest_first(xp, cov), xp.eye(cov.shape[-1], dtype=cov.dtype)
        cov = _permuted(xp, cov + transposed(cov), order) / 2
        usable, root = _arrays(xp).cholesky_where(cov, xp.isfinite(cov).all((-2, -1)), identity)
        inverse = xp.where(usable[..., None, None], xp.tril(_arrays(xp).invert_lower(root)), 0)
        return _permuted(xp, inverse, xp.argsort(order, -1))

    def L_op(self, inputs: Any, outputs: Any, gradients: Any) -> list[Any]:
        return [InverseRootGradient()(inputs[0], outputs[0], gradients[0])]


class InverseRootGradient(KernelOp):
    """The gradient in the covariance, from the covariance, W and the gradient in W."""

    __props__ = ()

    def compute(self, xp: Any, cov: Any, inverse: Any, gradient: Any) -> Any:
        ranks = xp.argsort(_widest_first(xp, cov), -1)
        inner = xp.where(xp.isfinite(gradient), gradient, 0) @ transposed(inverse)
        inner = xp.where(ranks[..., :, None] >= ranks[..., None, :], inner, transposed(inner))
        return -0.5 * transposed(inverse) @ inner @ inverse


def matrix_product(first: Tensor, second: Tensor) -> Tensor:
    """``first @ second``, for any leading axes."""
    return (first[..., None] * second[..., None, :, :]).sum(-2)


class DefiniteInverse(KernelOp):
    """The inverses and log determinants of a batch of matrices, after making them symmetric.

    Both are NaN for a matrix that is not positive definite.
    """

    __props__ = ()

    def make_node(self, matrix: Tensor) -> Apply:
        log_determinant = placeholder(matrix.type.shape[:-2], matrix.dtype)
        return Apply(self, [matrix], [matrix.type(), log_determinant])

    def compute(self, xp: Any, matrix: Any) -> tuple[Any, Any]:
        arrays, identity = _arrays(xp), xp.eye(matrix.shape[-1], dtype=matrix.dtype)
        matrix = (matrix + transposed(matrix)) / 2
        usable, root = arrays.cholesky_where(matrix, xp.isfinite(matrix).all((-2, -1)), identity)
        white = xp.where(usable[..., None, None], arrays.invert_lower(root), np.nan)
        return transposed(white) @ white, -2 * xp.log(xp.diagonal(white, 0, -2, -1)).sum(-1)

    def L_op(self, inputs: Any, outputs: Any, grads: Any) -> list[Tensor]:
        inverse, terms = outputs[0], []
        if not isinstance(grads[0].type, DisconnectedType):
            symmetric = (grads[0] + grads[0].swapaxes(-1, -2)) / 2
            terms.append(-matrix_product(matrix_product(inverse, symmetric), inverse))
        if not isinstance(grads[1].type, DisconnectedType):
            terms.append(grads[1][..., None, None] * inverse)
        return [sum(terms[1:], terms[0])]


class Congruence(KernelOp):
    """``w @ x @ w.T`` for the inputs x and w, of one shape. Only x has a gradient."""

    __props__ = ()
    disconnected = (1,)
    core_ndims = (2, 2)

    def compute(self, xp: Any, x: Any, w: Any) -> Any:
        return w @ x @ transposed(w)

    def L_op(self, inputs: Any, outputs: Any, gradients: Any) -> list[Any]:
        return [self(gradients[0], inputs[1].swapaxes(-2, -1)), DisconnectedType()()]


class StopGradient(PassThrough):
    """The identity, with no gradient. Unlike Aesara's, no rewrite removes it before `jax.grad`."""

    __props__ = ()
    disconnected = (0,)
    core_ndims = (0,)

    def jax_form(self, node: Apply) -> Any:
        import jax

        return jax.lax.stop_gradient

    def grad(self, inputs: Any, output_grads: Any) -> list[Any]:
        return [DisconnectedType()()]
