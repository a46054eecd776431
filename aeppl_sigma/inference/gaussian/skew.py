"""A skewed law for each coordinate of the noise from which the field is drawn.

In the solver's order of elimination, a coordinate is one effect given those after it. With few data
for each effect, their skewness is most of what a Gaussian misses, and it adds up over the effects.

The noise is about ``shift + scale * (w + bend * (w**2 - 1))``, for standard normal w. A *skew* is
an array of those parameters, ``(3, ..., coordinates)``, with the scale as its log.
"""

from collections.abc import Callable

from aeppl_sigma.ops.arrays import arrays_of

import numpy as np

_MAX_CHANGE = 0.8
"""Far out the map is straight, with a derivative of 1 plus or minus this."""


def skewed(skew: np.ndarray, w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The noise for ``w`` and ``-w``, joined on the last axis but one, and its derivative."""
    xp = arrays_of(w).xp
    shift, scale, bend = skew[0], xp.exp(skew[1]), skew[2]
    change = 2 * bend * w
    root = xp.sqrt(1 + change * change / _MAX_CHANGE**2)
    even, odd = shift + scale * (w * change / (1 + root) - bend), scale * w
    change *= scale / root
    return xp.concatenate([even + odd, even - odd], -2), xp.concatenate(
        [scale + change, scale - change], -2
    )


def refitted(
    skew: np.ndarray, gradients: Callable[[np.ndarray], np.ndarray], w: np.ndarray
) -> np.ndarray:
    """One Newton step of a variational fit, to a nearly standard normal law with these `gradients`.

    `w` holds standard normal draws, ``(1, count, coordinates)``.
    """
    (noise, first), bend, xp = skewed(skew, w), skew[2], arrays_of(w).xp
    w, first = xp.concatenate([w[0], -w[0]]), first[0]
    second = xp.exp(skew[1]) * 2 * bend * (1 + (2 * bend * w / _MAX_CHANGE) ** 2) ** -1.5
    # The gradient in w of the log weight, which is zero for a perfect fit.
    error = gradients(noise)[0] * first + second / first + w
    error, squares = xp.where(xp.isfinite(error), error, 0), (w * w).mean(0)
    quadratic = (error * (w * w - squares)).mean(0) / (w * w).var(0)
    shift = xp.exp(skew[1]) * (error.mean(0) - quadratic * (squares - 1))
    step = xp.array([shift, (error * w).mean(0) / squares / 2, quadratic / 3])
    limits = np.array([[0.5], [0.25], [0.1]])
    return skew + step.clip(-limits, limits)
