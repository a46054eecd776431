"""A skewed law for each coordinate of the noise from which the field is drawn.

In the solver's order of elimination, a coordinate is one effect given those after it. With few data
for each effect, their skewness is most of what a Gaussian misses, and it adds up over the effects.

The noise is about ``shift + scale * (w + bend * (w**2 - 1))``, for standard normal w. A *skew* is
an array of those parameters, ``(3, ..., coordinates)``, with the scale as its log.
"""

from collections.abc import Callable
from functools import cache, reduce

from aeppl_sigma.backend.building import building
from aeppl_sigma.backend.graphs import as_float, placeholder
from aeppl_sigma.inference.density.loops import Compiled
from aeppl_sigma.ops.arrays import arrays_of

import aesara.tensor as at
import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import ndtri

_MAX_CHANGE = 0.8
"""Far out the map is straight, with a derivative of 1 plus or minus this."""


@cache
@building()
def normal_quantiles() -> Compiled:
    """Those of an array of three axes, to 1e-8. Fused, a polynomial is far quicker than `ndtri`."""

    def ratio(x: np.ndarray) -> np.ndarray:
        """A quantile over ``2 * u - 1``. It is smooth in ``x = log(5 - log(4 * u * (1 - u)))``."""
        side = np.sqrt(1 - (product := np.exp(5 - np.exp(x))))
        return -ndtri(product / (2 + 2 * side)) / side

    u, ends = placeholder((None, None, None)), np.log([5, 42])
    fit = Chebyshev.interpolate(ratio, 22, ends).convert(ends, Polynomial)
    offset, scale = map(as_float, fit.mapparms())
    x = offset + scale * at.log(5 - at.log(at.maximum(4 * u * (1 - u), as_float(1e-16))))
    total = reduce(lambda total, c: total * x + c, map(as_float, fit.coef[::-1]))
    return Compiled([u], [(2 * u - 1) * total])


@cache
@building()
def _programs() -> tuple[Compiled, Compiled]:
    """The noise with its log density; and from the gradients there, the sums for a refit."""
    inputs = [placeholder((None, None)) for _ in range(3)] + [placeholder((None, None, None))]
    shift, log_scale, bend = (x.dimshuffle(0, "x", "x", 1) for x in inputs[:3])
    pair, scale = inputs[3].dimshuffle(0, "x", 1, 2), at.exp(log_scale)
    w = as_float([1, -1]).dimshuffle("x", 0, "x", "x") * pair
    root = at.sqrt(1 + at.square(bend * pair * as_float(2 / _MAX_CHANGE)))
    noise = shift + scale * bend * (2 * pair * pair / (1 + root) - 1) + scale * w
    ratio = 1 + 2 * bend / root * w
    log_density = -(at.log(ratio) + (log_scale + (pair * pair + as_float(np.log(2 * np.pi))) / 2))
    # The gradient in w of the log weight, which is zero for a perfect fit.
    error = (given := placeholder((None, 2, None, None))) * scale * ratio
    error += 2 * bend / (root * root * root) / ratio + w
    error = at.switch(at.abs(error) < np.inf, error, 0)
    sums = [x.sum([0, 1, 2]) for x in (error, error * w, error * w * w)]
    return Compiled(inputs, [noise, log_density.sum(3)]), Compiled([*inputs, given], sums)


def skewed(skew: np.ndarray, w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The noise for ``w`` and ``-w``, joined on the middle axis, and its log density."""
    noise, log_density = _programs()[0](*skew, w)
    return noise.reshape(len(w), -1, w.shape[2]), log_density.reshape(len(w), -1)


def refitted(
    skew: np.ndarray, gradients: Callable[[np.ndarray], np.ndarray], w: np.ndarray
) -> np.ndarray:
    """One Newton step of a variational fit, to a nearly standard normal law with these `gradients`.

    `w` holds standard normal draws, ``(1, count, coordinates)``.
    """
    given = gradients(skewed(skew[:, None], w)[0]).reshape(1, 2, *w.shape[1:])
    mean, linear, second = (x / (2 * w.shape[1]) for x in _programs()[1](*skew[:, None], w, given))
    xp, squares = arrays_of(w).xp, (w * w).mean((0, 1))
    quadratic = (second - mean * squares) / (w * w).var((0, 1))
    shift = xp.exp(skew[1]) * (mean - quadratic * (squares - 1))
    step = xp.array([shift, linear / squares / 2, quadratic / 3])
    limits = np.array([[0.5], [0.25], [0.1]])
    return skew + step.clip(-limits, limits)
