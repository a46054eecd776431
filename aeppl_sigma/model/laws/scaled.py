"""Numbers of either sign that neither underflow nor overflow."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.model.laws.patterns import is_scalar
from aeppl_sigma.model.laws.special import is_finite, log0, precision, shift_for
from aeppl_sigma.ops.fusion.speculation import rarely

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


def _size(x: Scaled, floor: Any = -np.inf) -> Tensor:
    return at.switch(at.eq(x.factor, 0), floor, _exponent(x))


def _over(x: Scaled, shift: Tensor) -> Tensor:
    # Only a term whose factor is 0 can have an exponent above the shift.
    limit = as_float(math.log(precision().max) - 1)
    return x.factor * at.exp(at.minimum(_exponent(x) - shift, limit))


def total(*parts: Scaled) -> Scaled:
    if len(parts) == 1:
        return parts[0]
    if all(x.exponent is None for x in parts):
        return Scaled(at.add(*(x.factor for x in parts)))
    # With this floor, the shift is a constant if the exponents are.
    floor = reduce(at.minimum, map(_exponent, parts))
    shift = disconnected_grad(shift_for(reduce(at.maximum, (_size(x, floor) for x in parts))))
    return Scaled(at.add(*(_over(x, shift) for x in parts)), shift)


def summed(x: Scaled, axis: Any, keepdims: bool = False) -> Scaled:
    """The sum along an axis, on which `x` has its full length."""
    if x.exponent is None:
        return Scaled(x.factor.sum(axis, keepdims=keepdims))
    shift = disconnected_grad(shift_for(_size(x).max(axis, keepdims=True)))
    return Scaled(*(y.sum(axis, keepdims=keepdims) for y in (_over(x, shift), shift)))


def _remote_exponent() -> float:
    """About -100 in float64. Seven factors above its exponential do not underflow."""
    return math.log(precision().tiny) / 7


def rescaled(x: Scaled, where: Tensor | None = None) -> Scaled:
    """`x`, with its factor moved into the exponent `where` that is positive, or else if tiny."""
    if where is None:
        where = rarely((x.factor > 0) & (x.factor < math.exp(_remote_exponent())))
    log = at.log(at.switch(where, x.factor, 1))
    return Scaled(at.switch(where, 1, x.factor), _exponent(x) + log)


def logistic_tail(t: Tensor, lower: bool = False) -> Scaled:
    """The logistic tail above t, or the `lower` one. It is accurate for a t of either sign."""
    extreme = rarely((abs(t) > -_remote_exponent()) & is_finite(t))  # one test for both tails
    log_odds = t if lower else -t
    remote = at.switch(extreme, log_odds < 0, np.False_)
    return Scaled(at.switch(remote, 1, at.sigmoid(log_odds)), at.switch(remote, log_odds, 0))


def normal_tail(size: Tensor) -> Scaled:
    """``erfc(size) / 2``: the normal tail beyond ``sqrt(2) * size``."""
    finite = at.switch(at.isinf(size), 0, size)
    return Scaled(0.5 * at.erfcx(finite), at.switch(at.isinf(size), -np.inf, -at.square(finite)))


def cauchy_tail(size: Tensor) -> Scaled:
    far = size > 1
    angle = at.arctan(at.switch(far, 1 / at.switch(far, size, 1), size)) / math.pi
    return Scaled(at.switch(far, angle, 0.5 - angle))


def distribution(tail: Callable[[Tensor], Scaled], t: Tensor, below: Any) -> Scaled:
    """The probability `below` t, or else above it, of a symmetric law with this `tail`."""
    if tail is logistic_tail and isinstance(below, np.bool_):
        return logistic_tail(t, bool(below))
    lesser = tail(at.switch(t < 0, -t, t))
    return choose(at.eq(t < 0, below), lesser, Scaled(1 - lesser.plain()))
