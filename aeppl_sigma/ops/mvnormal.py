"""The multivariate normal log density, for any leading axes and with missing entries."""

import contextlib
import math
from functools import partial
from typing import Any

from aeppl_sigma.backend.numpy_ops import NodeFunction
from aeppl_sigma.ops.batched import BatchedOp, sum_to
from aeppl_sigma.ops.kernel_op import KernelOp

import numpy as np
import scipy.linalg
from aesara.gradient import DisconnectedType
from aesara.graph.basic import Apply

ASYMMETRY = 1e-4  # of a correlation: admits rounding and finite differences


class NumPy:
    """The linear algebra that NumPy and JAX spell differently."""

    xp: Any = np

    @staticmethod
    def cholesky(matrices: Any) -> Any:
        """NaN for a matrix that is not positive definite."""
        with contextlib.suppress(np.linalg.LinAlgError):
            return np.linalg.cholesky(matrices)
        # LAPACK gives up on the whole stack, so go column by column through all of it at once.
        root = np.zeros_like(matrices)
        for j in range(matrices.shape[-1]):
            done = np.einsum("...ik,...k->...i", root[..., j:, :j], root[..., j, :j])
            column = matrices[..., j:, j] - done
            root[..., j:, j] = column / np.sqrt(column[..., :1])
        return root

    @staticmethod
    def invert_lower(roots: Any) -> Any:
        size = roots.shape[-1]
        if size <= 16 or not roots.size:
            return np.linalg.inv(roots)
        (invert,) = scipy.linalg.get_lapack_funcs(["trtri"], [roots])
        inverses = [invert(root, lower=True)[0] for root in roots.reshape(-1, size, size)]
        return np.reshape(inverses, roots.shape)

    @staticmethod
    def root_of_usable(cov: Any, usable: Any, identity: Any) -> tuple[Any, Any]:
        """Which matrices have a Cholesky factor, and those, with the identity for the others."""
        root = NumPy.cholesky(np.where(usable[..., None, None], cov, identity))
        usable = usable & np.isfinite(root).all(axis=(-2, -1))
        return usable, np.where(usable[..., None, None], root, identity)

    @staticmethod
    def times(matrices: Any, vectors: Any) -> Any:
        if matrices.size == matrices.shape[-1] ** 2:
            return vectors @ matrices.reshape(matrices.shape[-2:]).T
        return np.einsum("...ij,...j->...i", matrices, vectors)


def _factor(algebra: Any, cov: Any, identity: Any) -> tuple[Any, Any]:
    """Which matrices are symmetric and positive definite, and their Cholesky factors."""
    xp = algebra.xp
    sd = xp.sqrt(abs(xp.diagonal(cov, axis1=-2, axis2=-1)))
    flipped = xp.swapaxes(cov, -2, -1)
    symmetric = abs(cov - flipped) <= ASYMMETRY * sd[..., :, None] * sd[..., None, :]
    return algebra.root_of_usable((cov + flipped) / 2, symmetric.all((-2, -1)), identity)


def is_covariance(algebra: Any, singular: bool, cov: Any) -> Any:
    xp = algebra.xp
    if xp is np and np.array_equal(cov, cov.swapaxes(-2, -1)):
        with contextlib.suppress(np.linalg.LinAlgError):
            return np.isfinite(np.linalg.cholesky(cov)).all(axis=(-2, -1))
    identity = xp.eye(cov.shape[-1], dtype=cov.dtype)
    if singular:
        ridge = abs(cov).max(axis=(-2, -1), keepdims=True) * np.finfo(cov.dtype).eps ** 0.5
        cov = cov + identity * xp.where(ridge > 0, ridge, 1)
    return _factor(algebra, cov, identity)[0]


def _whiten(algebra: Any, residual: Any, cov: Any, mask: Any) -> tuple[Any, ...]:
    """Where all is valid, the inverse Cholesky factors, the whitened residuals and the mask."""
    xp, size = algebra.xp, cov.shape[-1]
    identity = xp.eye(size, dtype=cov.dtype)
    mask = xp.broadcast_to(mask, (*mask.shape[:-1], size))
    # A missing entry becomes an independent standard normal at zero.
    cov = xp.where(mask[..., :, None] & mask[..., None, :], cov, identity)
    usable, root = _factor(algebra, cov, identity)
    residual = xp.where(mask, residual, 0)
    finite = xp.isfinite(residual)
    inverse = algebra.invert_lower(root)
    white = algebra.times(inverse, xp.where(finite, residual, 0))
    return usable & finite.all(axis=-1), inverse, white, mask


def log_density(algebra: Any, residual: Any, cov: Any, mask: Any) -> Any:
    xp = algebra.xp
    valid, inverse, white, mask = _whiten(algebra, residual, cov, mask)
    constant = xp.log(xp.diagonal(inverse, axis1=-2, axis2=-1)).sum(axis=-1)
    constant = constant - 0.5 * math.log(2 * math.pi) * mask.sum(axis=-1)
    result = constant - 0.5 * xp.einsum("...i,...i->...", white, white)
    return xp.where(valid & (result < np.inf), result, -np.inf).astype(residual.dtype)


def gradients(algebra: Any, residual: Any, cov: Any, mask: Any, weights: Any) -> list[Any]:
    xp = algebra.xp
    valid, inverse, white, mask = _whiten(algebra, residual, cov, mask)
    weights = xp.where(valid, weights, 0)[..., None]
    transposed = xp.swapaxes(inverse, -2, -1)
    score = xp.where(weights != 0, algebra.times(transposed, white), 0)
    weighted = weights * score
    # The outer products are summed as they are made, over the cells that share a covariance.
    depth = weights.ndim - 1
    kept = [axis for axis in range(depth) if cov.shape[axis] != 1]
    cells, i, j = list(range(depth)), depth, depth + 1
    outer = xp.einsum(weighted, [*cells, i], score, [*cells, j], [*kept, i, j]).reshape(cov.shape)
    precision = xp.where(mask[..., :, None] & mask[..., None, :], transposed @ inverse, 0)
    expected = sum_to(sum_to(weights[..., None], precision.shape) * precision, cov.shape)
    results = [-sum_to(weighted, residual.shape), 0.5 * (outer - expected)]
    return [result.astype(residual.dtype) for result in results]


class IsCovariance(BatchedOp):
    """Whether each matrix is symmetric and positive definite, or semi-definite if `singular`."""

    __props__ = ("singular",)
    core_ndims = (2,)
    dtype = "bool"

    def __init__(self, singular: bool) -> None:
        self.singular = singular

    def numpy_form(self, node: Apply) -> NodeFunction:
        return partial(is_covariance, NumPy, self.singular)

    def jax_form(self, node: Apply) -> NodeFunction:
        from aeppl_sigma.ops.jax.mvnormal import Jax

        return partial(is_covariance, Jax, self.singular)


class MvNormalLogDensity(BatchedOp):
    """log N(residual; 0, cov) of the entries where `mask` is true; ``-inf`` if `cov` is invalid."""

    __props__ = ()
    core_ndims = (1, 2, 1)

    def numpy_form(self, node: Apply) -> NodeFunction:
        return partial(log_density, NumPy)

    def jax_form(self, node: Apply) -> NodeFunction:
        from aeppl_sigma.ops.jax.mvnormal import Jax

        return partial(log_density, Jax)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True], [True], [False]]

    def L_op(self, inputs: Any, outputs: Any, weights: Any) -> list[Any]:
        return [*MvNormalGradient()(*inputs, weights[0]), DisconnectedType()()]


class MvNormalGradient(KernelOp):
    """The gradients of the weighted sum of the log densities in the residual and the covariance."""

    __props__ = ()

    def make_node(self, residual: Any, cov: Any, mask: Any, weights: Any) -> Apply:
        return Apply(self, [residual, cov, mask, weights], [residual.type(), cov.type()])

    def infer_shape(self, fgraph: Any, node: Apply, shapes: Any) -> list[Any]:
        return list(shapes[:2])

    def numpy_form(self, node: Apply) -> NodeFunction:
        return partial(gradients, NumPy)

    def jax_form(self, node: Apply) -> NodeFunction:
        from aeppl_sigma.ops.jax.mvnormal import Jax

        return partial(gradients, Jax)


mvnormal_log_density = MvNormalLogDensity()
