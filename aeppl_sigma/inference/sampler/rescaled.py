"""Coordinates in which each vector is stretched by powers of the model's scale parameters.

In ``scale * z`` with strong data, `z` must shrink as the scale grows: a funnel, but the other way
round. The powers are those that leave the least variance in the gradient of the scales.
"""

from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.sampler import tuning
from aeppl_sigma.inference.sampler.hmc import State
from aeppl_sigma.inference.sampler.recentred import Recentred

import numpy as np


class Rescaled:
    """A `Density` in the coordinates that the chains move, the scores. Arrays have rows."""

    def __init__(self, density: Density) -> None:
        self.density, self._inner, layout = density, Recentred(density), density.layout
        self._vectors: list[slice] = []
        self._scales: list[int] = []
        for site in layout.global_sites:
            columns = layout.columns[layout.core.coordinates(site).free]
            support = site.law.support()
            if columns.stop - columns.start >= tuning.LEAST_VECTOR:
                self._vectors += [columns] * (support.lower is None and support.kind == "real")
            elif support.lower is not None or support.kind == "simplex":
                self._scales += range(columns.start, columns.stop)
        self._sizes = np.array([own.stop - own.start for own in self._vectors])
        self._powers = np.zeros((len(self._scales), len(self._vectors)))
        self._origin = np.zeros(len(self._scales))

    def _log_factors(self, x: np.ndarray) -> np.ndarray:
        return (x[:, self._scales] - self._origin) @ self._powers

    def _stretched(self, x: np.ndarray, log_factors: np.ndarray) -> np.ndarray:
        x = x.copy()
        for columns, factor in zip(self._vectors, np.exp(log_factors.T)):
            x[:, columns] *= factor[:, None]
        return x

    def _factor_gradients(self, x: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """The derivative of the log density in the log factor of each vector."""
        sums = [(x[:, columns] * gradients[:, columns]).sum(1) for columns in self._vectors]
        return np.stack(sums, 1) + self._sizes

    def __call__(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density, and its gradient."""
        if not self._powers.any():
            return self._inner(scores)
        log_factors = self._log_factors(scores)
        x, values, inner = State.at(self._stretched(scores, log_factors), self._inner)
        gradients = self._stretched(inner, log_factors)
        gradients[:, self._scales] += self._factor_gradients(x, inner) @ self._powers.T
        return values + log_factors @ self._sizes, gradients

    def points(self, scores: np.ndarray) -> np.ndarray:
        """The density's own coordinates."""
        return self._inner.points(self._stretched(scores, self._log_factors(scores)))

    def state_at(self, points: np.ndarray) -> State:
        """The scores of `points`, with their log density and gradient."""
        x = self._inner.scores(points)
        return State.at(self._stretched(x, -self._log_factors(x)), self)

    @property
    def is_adaptive(self) -> bool:
        """Whether `refit` can change anything."""
        return self._inner.has_funnels or bool(self._powers.size)

    def refit(self, points: np.ndarray, stretch: bool) -> None:
        """Choose the coordinates for these draws; the powers only if vectors may `stretch`."""
        if self._inner.has_funnels:
            self._inner.refit(points)
        if stretch and self._powers.size:
            x, _, gradients = State.at(self._inner.scores(points), self._inner)
            factors, own = self._factor_gradients(x, gradients), gradients[:, self._scales]
            factors, own = factors - factors.mean(0), own - own.mean(0)
            if np.isfinite(factors).all():
                powers = -np.linalg.lstsq(factors, own, rcond=None)[0]
                useful = (own + factors @ powers).var(0) < (1 - tuning.LEAST_GAIN) * own.var(0)
                self._powers, self._origin = (powers * useful).T, x[:, self._scales].mean(0)
