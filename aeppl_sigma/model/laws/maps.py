"""The monotone elementwise maps that carry a density."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aeppl_sigma.model.laws.special import LOG_2, log0

import aesara.scalar as aes
import aesara.tensor as at
import numpy as np

LOG_10 = math.log(10)


@dataclass(frozen=True)
class Map:
    """y = forward(x), or forward(x, c) for a map with an operand.

    Attributes
    ----------
    inverse, log_jacobian
        Functions of y, and of any c: x, and log |dx/dy|.
    image
        The open interval that y lies in.
    rising
        Whether y grows with x: a bool, or a function of c.
    least
        The least x that the map is meant for, if there is one.
    valid
        What c must satisfy, and in words.
    """

    forward: Callable[..., Any]
    inverse: Callable[..., Any]
    log_jacobian: Callable[..., Any]
    image: tuple[float, float] = (-np.inf, np.inf)
    rising: bool | Callable[..., Any] = True
    least: float | None = None
    valid: tuple[Callable[..., Any], str] | None = None


def _signed_power(x: Any, c: Any) -> Any:
    return at.sgn(x) * abs(x) ** c


_NOT_ZERO = (lambda c: at.neq(c, 0), "it cannot be scaled by, or raised to, zero")
_POSITIVE = (0.0, np.inf)

SHIFT = Map(lambda x, c: x + c, lambda y, c: y - c, lambda y, c: 0)
SCALE = Map(
    lambda x, c: x * c,
    lambda y, c: y / c,
    lambda y, c: -log0(abs(c)),
    rising=lambda c: c > 0,
    valid=_NOT_ZERO,
)
POWER = Map(
    lambda x, c: x**c,
    lambda y, c: y ** (1 / c),
    lambda y, c: (1 / c - 1) * at.log(y) - log0(abs(c)),
    _POSITIVE,
    rising=lambda c: c > 0,
    least=0,
    valid=_NOT_ZERO,
)
ODD_POWER = Map(
    _signed_power,
    lambda y, c: _signed_power(y, 1 / c),
    lambda y, c: (1 / c - 1) * at.log(abs(y)) - at.log(abs(c)),
)
EXP = Map(at.exp, at.log, lambda y: -at.log(y), _POSITIVE)
LOG = Map(at.log, at.exp, lambda y: y, least=0)

UNARY: dict[type, Map] = {
    aes.Exp: EXP,
    aes.Log: LOG,
    aes.Expm1: Map(at.expm1, at.log1p, lambda y: -at.log1p(y), (-1, np.inf)),
    aes.Log1p: Map(at.log1p, at.expm1, lambda y: y, least=-1),
    aes.Exp2: Map(at.exp2, at.log2, lambda y: -at.log(y * LOG_2), _POSITIVE),
    aes.Log2: Map(at.log2, at.exp2, lambda y: y * LOG_2 + math.log(LOG_2), least=0),
    aes.Log10: Map(
        at.log10, lambda y: at.exp(y * LOG_10), lambda y: y * LOG_10 + math.log(LOG_10), least=0
    ),
    aes.Sqrt: Map(at.sqrt, at.square, lambda y: at.log(2 * y), _POSITIVE, least=0),
    aes.Sigmoid: Map(
        at.sigmoid, lambda y: at.log(y) - at.log1p(-y), lambda y: -at.log(y) - at.log1p(-y), (0, 1)
    ),
    aes.Softplus: Map(
        at.softplus,
        lambda y: y + at.log(-at.expm1(-y)),
        lambda y: -at.log(-at.expm1(-y)),
        _POSITIVE,
    ),
    aes.Tanh: Map(at.tanh, at.arctanh, lambda y: -at.log1p(-at.square(y)), (-1, 1)),
    aes.ArcTanh: Map(at.arctanh, at.tanh, lambda y: -2 * at.log(at.cosh(y)), least=-1),
    aes.Sinh: Map(at.sinh, at.arcsinh, lambda y: -0.5 * at.log1p(at.square(y))),
    aes.ArcSinh: Map(at.arcsinh, at.sinh, lambda y: at.log(at.cosh(y))),
    aes.ArcTan: Map(
        at.arctan, at.tan, lambda y: -2 * at.log(at.cos(y)), (-math.pi / 2, math.pi / 2)
    ),
    aes.Erf: Map(
        at.erf, at.erfinv, lambda y: at.square(at.erfinv(y)) + math.log(math.pi / 4) / 2, (-1, 1)
    ),
}
# The reciprocal of a variable of either sign is invertible, but not monotone.
RECIPROCAL = Map(at.reciprocal, at.reciprocal, lambda y: -2 * at.log(abs(y)), rising=False)
