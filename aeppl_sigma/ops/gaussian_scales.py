"""Standard deviations that many rows of a Gaussian system share, and the gradient in them.

The derivative in a log sd is the rows' expected sum of squares less their number. It vanishes like
the square of a small sd, and then only rounding is left of that difference. So it is taken at a
larger sd, which is still negligible beside the rest of the system, and scaled back.
"""

from collections.abc import Callable
from typing import Any

from aeppl_sigma.ops.gaussian_arrays import Arrays

import numpy as np

_STEP = 8
_MAX_GROWTH = 1e30


class Scales:
    """For each varying factor: the position of its sd (or 0), and of how many rows it is the sd."""

    def __init__(self, divisors: np.ndarray, counts: np.ndarray) -> None:
        self.divisors, self.sds = divisors, np.flatnonzero(counts)
        self.counts = counts[self.sds].astype(float)

    def divided(self, varying: Any) -> Any:
        """The factors in units of their sds. Those that probes have added have none."""
        extra = varying.shape[1] - len(self.divisors)
        return varying / varying.take(
            np.pad(self.divisors, (0, extra)) if extra else self.divisors, 1
        )

    def gradient(self, arrays: Arrays, solve: Callable, varying: Any, weights: Any) -> Any:
        """The gradient in `varying`, if `solve` gives it in the `divided` factors."""
        xp, sds, live = arrays.xp, varying.take(self.sds, 1), weights != 0
        place = slice(None), self.sds

        def at(varying: Any) -> tuple[Any, Any]:
            """The gradient in the divided factors, and for each row that in the log sds."""
            factors = self.divided(varying)
            found = solve(factors, live * 1.0)
            squares = arrays.sum_at(len(self.divisors), self.divisors, (found * factors).T)
            return found, -1 - squares.T.take(self.sds, 1) / self.counts

        def enlarge(state: Any) -> Any:
            """Try the next larger value of the first sd that is still `lost`."""
            lost, growth, logs = state
            first, growth = lost & (lost.cumsum(1) == 1), growth * _STEP
            larger = at(arrays.put(varying.copy(), place, xp.where(first, sds * growth, sds)))[1]
            faint = abs(larger) < eps**0.5
            done = first & (~faint | (growth > _MAX_GROWTH))
            back = xp.where(faint, 0, larger / growth / growth)
            # It differs by more than rounding where the derivative is small for being at a peak.
            logs = xp.where(done & (abs(back - logs) < eps**0.7), back, logs)
            return lost & ~done, xp.where(done.any(1, keepdims=True), 1, growth), logs

        found, logs = at(varying)
        eps = np.finfo(found.dtype).eps
        logs = arrays.until_none(enlarge, (abs(logs) < eps**0.5, xp.ones((len(sds), 1)), logs))[2]
        found = found / varying.take(self.divisors, 1)
        found = arrays.put(found, place, logs * self.counts / sds)
        return xp.where(live, weights * found, 0)
