"""Distribution functions and quantiles of any scalar law, on arrays."""

from collections.abc import Callable, Sequence
from typing import Any

from aeppl_sigma.backend.evaluator import Evaluator
from aeppl_sigma.backend.graphs import float_dtype, placeholder
from aeppl_sigma.model.laws.base import Law

import numpy as np


class Tails:
    """The log distribution and survival functions of `law`'s kind, compiled once.

    Its methods take vectors, and parameters from `spread_out` with one row for each entry.
    """

    def __init__(self, law: Law) -> None:
        self.dtypes = [param.dtype for param in law.params]
        params = [placeholder([None] * (1 + n), t) for n, t in zip(law.param_ndims, self.dtypes)]
        x, general = placeholder([None]), law.with_params(tuple(params))
        self._sides = [Evaluator([x, *params], [general.log_tail(x, u)]) for u in (False, True)]

    def log_tail(self, x: Any, upper: bool, params: Sequence[np.ndarray]) -> np.ndarray:
        typed = [np.asarray(param, dtype) for param, dtype in zip(params, self.dtypes)]
        return self._sides[upper](np.asarray(x, float_dtype()), *typed)[0]

    def inverse(self, level: np.ndarray, upper: bool, params: Sequence[np.ndarray]) -> np.ndarray:
        """The least x whose log cdf reaches `level`, or whose log survival has fallen to it."""

        def reached(x: np.ndarray) -> np.ndarray:
            tail = self.log_tail(x, upper, params)
            return tail <= level if upper else (tail >= level) & (tail > -np.inf)

        return _first_float(reached, len(level))


def _first_float(reached: Callable[[np.ndarray], np.ndarray], count: int) -> np.ndarray:
    """Bisect the floats in their order as integers: one step for each bit, at any scale."""
    real = np.dtype(float_dtype())
    whole = np.dtype(f"i{real.itemsize}")

    def as_real(rank: np.ndarray) -> np.ndarray:
        return np.copysign(abs(rank).view(real), rank).astype(real)

    high = np.full(count, np.inf, real).view(whole)
    low = -high
    for _ in range(8 * real.itemsize):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        done = reached(as_real(middle))
        low, high = np.where(done, low, middle), np.where(done, middle, high)
    return as_real(high)


def spread_out(law: Law, params: Sequence[Any], shape: tuple[int, ...]) -> list[np.ndarray]:
    """The parameters' values with one row for each entry of an array of `shape`."""
    rows = []
    for param, ndim in zip(map(np.asarray, params), law.param_ndims):
        core = param.shape[param.ndim - ndim :]
        rows.append(np.broadcast_to(param, shape + core).reshape(-1, *core))
    return rows


def batch_shape(law: Law, params: Sequence[Any]) -> tuple[int, ...]:
    """The shape that the values `params` of the law's parameters broadcast to, events aside."""
    shapes = (np.shape(p)[: np.ndim(p) - ndim] for p, ndim in zip(params, law.param_ndims))
    return np.broadcast_shapes(*shapes)


def quantile(law: Law, q: Any, params: Sequence[Any]) -> np.ndarray:
    """The least x with P(X <= x) >= q, for the values `params` of the law's parameters."""
    shape = np.broadcast_shapes(np.shape(q), batch_shape(law, params))
    q, rows = np.broadcast_to(q, shape).ravel(), spread_out(law, params, shape)
    with np.errstate(divide="ignore"):
        return Tails(law).inverse(np.log(q), False, rows).reshape(shape)
