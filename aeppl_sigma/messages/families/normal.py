"""The normal families."""

import importlib
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.backend.numpy_ops import NodeFunction
from aeppl_sigma.errors import MessageError
from aeppl_sigma.messages.families.base import Family, Tensor, is_finite, stack, weighted_moments
from aeppl_sigma.messages.rearrange import Diagonal, Rearrange, Regroup
from aeppl_sigma.ops.kernel_op import KernelOp

import aesara.tensor as at
import numpy as np
from aesara.gradient import DisconnectedType
from aesara.graph.basic import Apply
from aesara.tensor.type import TensorType


def _log_two_pi() -> Tensor:
    return as_float(math.log(2 * math.pi))


class Normal(Family):
    """``eta = (loc / scale², -1 / (2 scale²))`` for the statistics ``(x, x²)``."""

    name, parameter_names, parameter_ndims = "normal", ("loc", "scale"), (0, 0)

    def event_size(self, size: int | None) -> int:
        return int(size in (2, None))

    def natural(self, *parameters: Tensor) -> Tensor:
        loc, scale = parameters
        # The sign lets a negative scale show up as an improper density.
        precision = 1 / (scale * at.abs(scale))
        return stack(loc * precision, -precision / 2)

    def parameters(self, eta: Tensor) -> tuple[Tensor, Tensor]:
        variance = -0.5 / eta[..., 1]
        return eta[..., 0] * variance, at.sqrt(variance)

    def is_proper(self, eta: Tensor) -> Tensor:
        return (eta[..., 1] < 0) & at.all(is_finite(eta), -1)

    def log_normalizer(self, eta: Tensor) -> Tensor:
        loc, scale = self.parameters(eta)
        return (loc * eta[..., 0] + _log_two_pi()) / 2 + at.log(scale)

    def statistics(self, x: Tensor, size: int | None = None) -> Tensor:
        return stack(x[..., 0], at.square(x[..., 0]))

    def log_density(self, eta: Tensor, x: Tensor) -> Tensor:
        loc, scale = self.parameters(eta)
        return eta[..., 1] * at.square(x[..., 0] - loc) - (at.log(scale) + _log_two_pi() / 2)

    def moments(self, eta: Tensor) -> tuple[Tensor, Tensor]:
        loc, scale = self.parameters(eta)
        return loc[..., None], at.square(scale)[..., None]

    def match(self, x: Tensor, weight: Tensor, size: int | None = None) -> Tensor:
        mean, variance = weighted_moments(x, weight)
        return self.natural(mean[..., 0], at.sqrt(variance[..., 0]))

    def draw(self, rng: np.random.Generator, n: int, *parameters: np.ndarray) -> np.ndarray:
        loc, scale = parameters
        return rng.normal(loc, scale, (n, *loc.shape))[..., None]


def _transpose(matrix: Tensor) -> Tensor:
    return matrix.swapaxes(-1, -2)


def _apply(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix * vector[..., None, :]).sum(-1)


def _multiply(first: Tensor, second: Tensor) -> Tensor:
    return (first[..., None] * second[..., None, :, :]).sum(-2)


class DefiniteInverse(KernelOp):
    """The inverses and log determinants of a batch of matrices, after making them symmetric.

    Both are NaN for a matrix that is not positive definite.
    """

    __props__ = ()

    def make_node(self, matrix: Tensor) -> Apply:
        log_determinant = TensorType(matrix.dtype, matrix.type.shape[:-2])()
        return Apply(self, [matrix], [matrix.type(), log_determinant])

    @staticmethod
    def _invert(xp: Any, matrix: Any) -> tuple[Any, Any]:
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

    def numpy_form(self, node: Apply) -> NodeFunction:
        return partial(self._invert, np)

    def jax_form(self, node: Apply) -> NodeFunction:
        return partial(self._invert, importlib.import_module("jax.numpy"))

    def L_op(self, inputs: Any, outputs: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
        inverse, terms = outputs[0], []
        if not isinstance(grads[0].type, DisconnectedType):
            symmetric = (grads[0] + _transpose(grads[0])) / 2
            terms.append(-_multiply(_multiply(inverse, symmetric), inverse))
        if not isinstance(grads[1].type, DisconnectedType):
            terms.append(grads[1][..., None, None] * inverse)
        return [sum(terms[1:], terms[0])]


class MvNormal(Family):
    """``eta = (Λ mean, -Λ / 2)`` for the statistics ``(x, x xᵀ)``, where Λ is the precision.

    The matrix is flattened by rows, so P is E + E².
    """

    name, parameter_names, parameter_ndims = "mvnormal", ("mean", "cov"), (1, 2)

    def event_size(self, size: int | None) -> int:
        if size is None:
            raise MessageError("Expected the length of an mvnormal's parameters, got None.")
        root = math.isqrt(size)
        return root if root + root * root == size else 0

    @staticmethod
    def _join(vector: Tensor, matrix: Tensor) -> Tensor:
        ndim = max(vector.ndim + 1, matrix.ndim)
        matrix = matrix + at.zeros_like(vector)[..., None]
        rows = at.concatenate([vector[..., None, :], matrix], ndim - 2)
        size = vector.type.shape[-1] or matrix.type.shape[-1]
        return Rearrange(Regroup(ndim - 2, ndim, (size + size * size if size else -1,)))(rows)

    def _split(self, eta: Tensor) -> tuple[Tensor, Tensor]:
        """Λ mean and Λ."""
        size = self.event_size(eta.type.shape[-1])
        square = Rearrange(Regroup(eta.ndim - 1, eta.ndim, (size, size)))
        return eta[..., :size], -2 * square(eta[..., size:])

    def natural(self, *parameters: Tensor) -> Tensor:
        mean, cov = parameters
        precision, _ = DefiniteInverse()(cov)
        return self._join(_apply(precision, mean), -precision / 2)

    def parameters(self, eta: Tensor) -> tuple[Tensor, Tensor]:
        shift, precision = self._split(eta)
        cov, _ = DefiniteInverse()(precision)
        return _apply(cov, shift), cov

    def is_proper(self, eta: Tensor) -> Tensor:
        return is_finite(self.log_normalizer(eta))

    def _log_peak(self, eta: Tensor) -> Tensor:
        """The log density at the mean."""
        _, log_determinant = DefiniteInverse()(self._split(eta)[1])
        return (log_determinant - _log_two_pi() * as_float(self.event_size(eta.type.shape[-1]))) / 2

    def log_normalizer(self, eta: Tensor) -> Tensor:
        return (self._split(eta)[0] * self.parameters(eta)[0]).sum(-1) / 2 - self._log_peak(eta)

    def statistics(self, x: Tensor, size: int | None = None) -> Tensor:
        return self._join(x, x[..., :, None] * x[..., None, :])

    def log_density(self, eta: Tensor, x: Tensor) -> Tensor:
        deviation = x - self.parameters(eta)[0]
        distance = (deviation * _apply(self._split(eta)[1], deviation)).sum(-1)
        return self._log_peak(eta) - distance / 2

    def moments(self, eta: Tensor) -> tuple[Tensor, Tensor]:
        mean, cov = self.parameters(eta)
        return mean, Rearrange(Diagonal(cov.ndim - 2))(cov)

    def match(self, x: Tensor, weight: Tensor, size: int | None = None) -> Tensor:
        mean, _ = weighted_moments(x, weight)
        deviation = x - mean[..., None, :]
        return self.natural(mean, _multiply(_transpose(weight[..., None] * deviation), deviation))

    def draw(self, rng: np.random.Generator, n: int, *parameters: np.ndarray) -> np.ndarray:
        mean, cov = parameters
        noise = rng.standard_normal((n, *mean.shape, 1))
        return mean + (np.linalg.cholesky(cov) @ noise)[..., 0]
