"""Numbers of either sign that neither underflow nor overflow."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.model.laws.patterns import is_scalar
from aeppl_sigma.model.laws.special import is_finite, log0, precision

import aesara.tensor as at
import numpy as np
from aesara.gradient import disconnected_grad
from aesara.tensor.var import TensorVariable as Tensor


class Scaled(NamedTuple):
    """``factor * exp(exponent)``. An exponent of None is 0."""

    factor: Tensor
    exponent: Tensor | None = None

    def plain(self) -> Tensor:
        return self.factor if self.exponent is None else self.factor * at.exp(self.exponent)

    def log(self, log: Callable[[Tensor], Tensor] = log0) -> Tensor:
        return log(self.factor) if self.exponent is None else log(self.factor) + self.exponent


def exponential(exponent: Tensor) -> Scaled:
    return Scaled(as_float(1), exponent)


def product(*parts: Scaled) -> Scaled:
    factors = [x.factor for x in parts if not is_scalar(x.factor, 1)] or [as_float(1)]
    exponents = [x.exponent for x in parts if x.exponent is not None]
    return Scaled(reduce(at.mul, factors), reduce(at.add, exponents) if exponents else None)


def quotient(a: Scaled, b: Scaled) -> Scaled:
    exponent = None if b.exponent is None else -b.exponent
    ratio = a.factor if is_scalar(b.factor, 1) else a.factor / b.factor
    return product(Scaled(ratio, a.exponent), Scaled(as_float(1), exponent))


def moved(move: Callable[..., Tensor], *parts: Scaled) -> Scaled:
    """The result of a function that only selects or rearranges entries."""
    factors = [x.factor for x in parts]
    if all(x.exponent is None for x in parts):
        return Scaled(move(*factors))
    ones = all(is_scalar(factor, 1) for factor in factors)
    return Scaled(as_float(1) if ones else move(*factors), move(*map(_exponent, parts)))


def choose(condition: Tensor, then: Scaled, otherwise: Scaled) -> Scaled:
    return moved(lambda a, b: at.switch(condition, a, b), then, otherwise)


def _exponent(x: Scaled) -> Tensor:
    return as_float(0) if x.exponent is None else x.exponent


def _size(x: Scaled) -> Tensor:
    return at.switch(at.eq(x.factor, 0), -np.inf, _exponent(x))


def _shift(largest: Tensor) -> Tensor:
    return disconnected_grad(at.switch(is_finite(largest), largest, 0))


def _over(x: Scaled, shift: Tensor) -> Tensor:
    # Only a term whose factor is 0 can have an exponent above the shift.
    limit = as_float(math.log(precision().max) - 1)
    return x.factor * at.exp(at.minimum(_exponent(x) - shift, limit))


def total(*parts: Scaled) -> Scaled:
    if len(parts) == 1:
        return parts[0]
    if all(x.exponent is None for x in parts):
        return Scaled(at.add(*(x.factor for x in parts)))
    shift = _shift(reduce(at.maximum, map(_size, parts)))
    return Scaled(at.add(*(_over(x, shift) for x in parts)), shift)


def summed(x: Scaled, axis: Any, keepdims: bool = False) -> Scaled:
    """The sum along an axis, on which `x` has its full length."""
    if x.exponent is None:
        return Scaled(x.factor.sum(axis, keepdims=keepdims))
    shift = _shift(_size(x).max(axis, keepdims=True))
    return Scaled(*(y.sum(axis, keepdims=keepdims) for y in (_over(x, shift), shift)))


def logistic_cdf(t: Tensor) -> Scaled:
    return Scaled(at.sigmoid(at.switch(t < 0, -t, t)), at.switch(t < 0, t, 0))


def half_erfc(t: Tensor) -> Scaled:
    """``erfc(-t) / 2``: the normal distribution function at ``sqrt(2) * t``."""
    infinite = at.isinf(t)
    size = at.switch(infinite, 0, at.switch(t < 0, -t, t))
    tail = Scaled(0.5 * at.erfcx(size), at.switch(infinite, -np.inf, -at.square(size)))
    return choose(t < 0, tail, Scaled(1 - tail.plain()))


def cauchy_cdf(t: Tensor) -> Scaled:
    far = abs(t) > 1
    angle = at.arctan(at.switch(far, -1 / at.switch(far, t, 1), t)) / math.pi
    return Scaled(angle + at.switch(far, t > 0, as_float(0.5)))
