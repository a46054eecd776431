"""Local proposals as a regression on the global latents, which spares most rows their fit."""

from typing import Any

from aeppl_sigma.inference.density.backends import Arrays, Staged
from aeppl_sigma.ops.arrays import arrays_of

import numpy as np

_MISS, _START_MISS = 0.8, 3.0
"""How far a prediction, and the start of a fit, may be off: half the shift in spreads, plus their
log ratio."""


class Predictor(Staged):
    """Fitted to a pilot: the rows ``centre + factor @ z`` for each z in `scores`.

    It covers the ball in which each row of the pilot is predicted well by the others.

    Parameters
    ----------
    priors, fitted
        The centre and the spread of each local in the pilot's rows, before and after their fit.
    """

    def __init__(
        self,
        centre: np.ndarray,
        factor: np.ndarray,
        scores: np.ndarray,
        priors: Arrays,
        fitted: Arrays,
    ) -> None:
        self._centre, self._whitening = centre, np.linalg.inv(factor).T
        self._sds = np.linalg.norm(factor, axis=1)
        features = self._features(scores @ factor.T)
        solve = np.linalg.pinv(features)
        inflation = 1 / (1 - (features * solve.T).sum(1, keepdims=True))
        self._coefficients, misses = [], np.zeros(len(scores))
        with np.errstate(all="ignore"):
            for prior, centres, spreads in zip(priors[::2], fitted[::2], fitted[1::2]):
                for_spread = solve @ np.log(spreads)
                smooth = np.exp(features @ for_spread)
                # In these units, the shift from the prior stays smooth in the neck of a funnel.
                shifts = (centres - prior) / smooth
                for_shift = solve @ shifts
                own = abs(shifts - features @ for_shift) / 2 + abs(np.log(spreads / smooth))
                misses = np.maximum(misses, (own * inflation).max(1, initial=0))
                self._coefficients.append((for_shift, for_spread))
        radii = np.linalg.norm(scores, axis=1)
        self._radius, self._reach = (
            radii[~is_near].min(initial=radii.max()) * is_near.mean()
            for is_near in (misses < _MISS, misses < _START_MISS)
        )

    def predict(self, points: Any, priors: Arrays, others: Arrays) -> tuple[Arrays, Any]:
        """Proposals, and which rows it covers. Near ones get a start, and the rest `others`."""
        xp, offsets, found = arrays_of(points).xp, points - self._centre, []
        radii = xp.linalg.norm(offsets @ self._whitening, axis=1, keepdims=True)
        covered = radii < self._radius
        features = self._features(offsets * self._reach / (xp.maximum(radii, self._reach) + 1e-30))
        for i, (shift, spread) in enumerate(self._coefficients):
            own = xp.exp(features @ spread)
            is_good = covered | ((radii < 2 * self._reach) & (own < priors[2 * i + 1]))
            pairs = zip([priors[2 * i] + own * (features @ shift), own], others[2 * i :])
            found += [xp.where(is_good, a, b).astype(b.dtype) for a, b in pairs]
        return found, covered[:, 0]

    def _features(self, offsets: Any) -> Any:
        """They can follow a spread that grows with its prior's, and levels off where data rule."""
        xp, z = arrays_of(offsets).xp, offsets / self._sds
        return xp.concatenate([xp.ones((len(z), 1)), z, xp.hypot(z, 1), z / xp.hypot(z, 1)], 1)
