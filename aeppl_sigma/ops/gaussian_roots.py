"""The inverse Cholesky factors of covariances, which turn correlated noise into white noise."""

from functools import partial
from typing import Any

from aeppl_sigma.backend.numpy_ops import NodeFunction
from aeppl_sigma.ops.kernel_op import KernelOp
from aeppl_sigma.ops.mvnormal import NumPy

from aesara.graph.basic import Apply


class _MatrixOp(KernelOp):
    """An Op on stacks of square matrices, all of one shape, written once for NumPy and JAX."""

    __props__ = ()

    def make_node(self, *inputs: Any) -> Apply:
        return Apply(self, list(inputs), [inputs[0].type()])

    def compute(self, algebra: Any, *values: Any) -> Any:
        raise NotImplementedError

    def numpy_form(self, node: Apply) -> NodeFunction:
        return partial(self.compute, NumPy)

    def jax_form(self, node: Apply) -> NodeFunction:
        from aeppl_sigma.ops.jax.mvnormal import Jax

        return partial(self.compute, Jax)


class InverseRoot(_MatrixOp):
    """The lower triangular W with ``W @ cov @ W.T`` the identity; zeros if there is none."""

    core_ndims = (2,)

    def compute(self, algebra: Any, *values: Any) -> Any:
        xp, (cov,) = algebra.xp, values
        symmetric = (cov + xp.swapaxes(cov, -2, -1)) / 2
        identity = xp.eye(cov.shape[-1], dtype=cov.dtype)
        usable, root = algebra.root_of_usable(symmetric, xp.isfinite(cov).all((-2, -1)), identity)
        return xp.where(usable[..., None, None], xp.tril(algebra.invert_lower(root)), 0)

    def L_op(self, inputs: Any, outputs: Any, gradients: Any) -> list[Any]:
        return [InverseRootGradient()(outputs[0], gradients[0])]


class InverseRootGradient(_MatrixOp):
    """The gradient in the covariance, from W and the gradient in W."""

    def compute(self, algebra: Any, *values: Any) -> Any:
        xp, (inverse, gradient) = algebra.xp, values
        transposed = xp.swapaxes(inverse, -2, -1)
        inner = xp.tril(xp.where(xp.isfinite(gradient), gradient, 0) @ transposed)
        inner = inner + xp.swapaxes(xp.tril(inner, -1), -2, -1)
        return -0.5 * transposed @ inner @ inverse
