"""Stable elementwise pieces of densities.

No rewrite simplifies these graphs, and the gradient of a `switch` multiplies the branch not taken
by zero. So each function feeds its unused branch a harmless argument.
"""

import math
from collections.abc import Iterable
from functools import reduce
from typing import Any

from aeppl_sigma.backend.graphs import as_float, float_dtype
from aeppl_sigma.ops.probabilities import guarded

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Constant
from aesara.tensor.var import TensorVariable as Tensor

LOG_2 = math.log(2)
LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)
FRACTION_DEPTH = 8  # ample where a tail underflows, some ten standard deviations out or more


def precision() -> np.finfo:
    """The limits of our floating dtype."""
    return np.finfo(float_dtype())


def is_finite(x: Any) -> Any:
    return abs(x) < np.inf


def is_whole(x: Tensor) -> Tensor:
    return at.eq(x, at.floor(x))


def all_of(conditions: Iterable[Any]) -> Tensor | None:
    """The conjunction of those `conditions` that are not None, if there are any."""
    given = [condition for condition in conditions if condition is not None]
    return reduce(at.and_, given) if given else None


def or_impossible(log_value: Tensor, *conditions: Any) -> Tensor:
    """`log_value`, but ``-inf`` where it is NaN or ``inf`` or where a condition fails."""
    holds = all_of(conditions)
    # The conditions rarely span the whole lattice, so as a limit they cost nothing in each cell.
    limit = as_float(np.inf) if holds is None else at.switch(holds, as_float(np.inf), -np.inf)
    return at.switch(log_value < limit, log_value, -np.inf)


def log0(x: Tensor) -> Tensor:
    """``log(x)``, which is ``-inf`` unless x is positive."""
    positive = x > 0
    return guarded(at.log(x), at.switch(positive, at.log(at.switch(positive, x, 1)), -np.inf))


def log_or_nan(x: Tensor) -> Tensor:
    """``log(x)``, which is NaN for a negative x, but sends no NaN into a gradient at a zero."""
    if isinstance(x, Constant):
        with np.errstate(all="ignore"):
            return as_float(np.log(x.data))
    zero = at.eq(x, 0)
    safe = at.switch(zero, as_float(-np.inf), at.log(at.switch(zero, as_float(1), x)))
    return guarded(at.log(x), safe)


def xlogy(a: Tensor, x: Tensor) -> Tensor:
    """``a * log(x)``; at x = 0 it is 0 if a is, and else ``-inf``."""
    positive = x > 0
    safe = at.switch(positive | at.eq(a, 0), a * at.log(at.switch(positive, x, 1)), -np.inf)
    return guarded(a * at.log(x), safe)


def xlog1my(a: Tensor, x: Tensor) -> Tensor:
    """``xlogy(a, 1 - x)``, exact for small x."""
    below = x < 1
    safe = at.switch(below | at.eq(a, 0), a * at.log1p(-at.switch(below, x, 0)), -np.inf)
    return guarded(a * at.log1p(-x), safe)


def log_sigmoid(x: Tensor) -> Tensor:
    return -at.softplus(-x)


def shift_for(largest: Tensor) -> Tensor:
    """What to take from exponents whose largest is this, so that their exponentials fit."""
    return at.switch(is_finite(largest), largest, 0)


def log_add(*terms: Tensor) -> Tensor:
    """The log of the sum of the exponentials."""
    shift = shift_for(reduce(at.maximum, terms))
    return shift + log0(at.add(*(at.exp(term - shift) for term in terms)))


def log_subtract(a: Any, b: Tensor) -> Tensor:
    """``log(exp(a) - exp(b))``, or ``-inf`` where that is not positive."""
    positive = a > b
    return at.switch(positive, a + at.log(-at.expm1(at.switch(positive, b - a, -1))), -np.inf)


def log_bessel_i0_scaled(x: Tensor) -> Tensor:
    """``log(i0(x)) - x`` for x >= 0."""
    large = x > 60
    near, far = at.switch(large, 0, x), at.switch(large, x, 60)
    series: Any = 1
    for k in range(7, 0, -1):
        series = 1 + (2 * k - 1) ** 2 / (8 * k) * series / far
    asymptote = at.log(series) - 0.5 * at.log(far) - LOG_ROOT_2PI
    return at.switch(large, asymptote, at.log(at.i0(near)) - near)


def log_normal_cdf(z: Tensor) -> Tensor:
    """The log of the standard normal distribution function."""
    remote = z < -12
    near, far = at.switch(remote, 0, z), at.switch(remote, -z, 12)
    fraction = far
    for k in range(FRACTION_DEPTH, 0, -1):
        fraction = far + k / fraction
    tail = -0.5 * at.square(far) - LOG_ROOT_2PI - at.log(fraction)
    return at.switch(remote, tail, at.log(at.erfc(near * -math.sqrt(0.5))) - LOG_2)
