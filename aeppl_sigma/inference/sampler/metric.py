"""The normal law that preconditions the chains: a diagonal scale, and a few stretched directions.

It minimises the Fisher divergence to draws and their gradients (Seyboldt, Carlson and Carpenter,
arXiv 2603.18845). So it is exact for a normal density long before the draws have spread out.
"""

from typing import NamedTuple

from aeppl_sigma.inference.sampler import tuning
from aeppl_sigma.ops.arrays import arrays_of

import numpy as np


class Metric(NamedTuple):
    """The covariance ``S (I + U (stretch - 1) U') S``, for `scales` S and `directions` U.

    Its methods take and give arrays ``(rows, dimension)``.
    """

    scales: np.ndarray
    directions: np.ndarray
    stretch: np.ndarray

    @classmethod
    def diagonal(cls, scales: np.ndarray) -> "Metric":
        """The metric with these standard deviations, which may differ by row."""
        return cls(scales, np.zeros((0, 0)), np.zeros(0))

    def _stretched(self, x: np.ndarray, power: float) -> np.ndarray:
        if not self.stretch.size:
            return x
        return x + (x @ self.directions * (self.stretch**power - 1)) @ self.directions.T

    def colour(self, noise: np.ndarray) -> np.ndarray:
        """Offsets with this covariance, from standard normal `noise`."""
        return self.scales * self._stretched(noise, 0.5)

    def whiten(self, offsets: np.ndarray) -> np.ndarray:
        """The inverse of `colour`."""
        return self._stretched(offsets / self.scales, -0.5)

    def whiten_gradients(self, gradients: np.ndarray) -> np.ndarray:
        """The gradients in the coordinates that `whiten` gives."""
        return self._stretched(gradients * self.scales, 0.5)

    def momentum(self, noise: np.ndarray) -> np.ndarray:
        """Momenta with the inverse covariance, from standard normal `noise`."""
        return self._stretched(noise, -0.5) / self.scales

    def factors(self) -> tuple[np.ndarray, np.ndarray]:
        """Two matrices whose product is the covariance less the diagonal ``S S``."""
        scaled = self.scales[:, None] * self.directions
        return scaled, (scaled * (self.stretch - 1)).T.copy()

    def at_full_rank(self) -> "Metric":
        """The same covariance, in arrays whose shapes are those of every other fit."""
        size, rank = len(self.scales), len(self.stretch)
        missing = (0, min(size, tuning.MAX_RANK) - rank)
        directions = np.pad(self.directions.reshape(size, rank), [(0, 0), missing])
        return Metric(self.scales, directions, np.pad(self.stretch, missing, constant_values=1))

    @property
    def log_volume(self) -> float:
        """The log of the normal law's normalising constant."""
        log = arrays_of(self.scales).xp.log
        return log(self.scales * np.sqrt(2 * np.pi)).sum() + log(self.stretch).sum() / 2

    def refitted(self, points: np.ndarray, gradients: np.ndarray) -> "Metric":
        """The fit to draws and their gradients, each ``(draws, dimension)``."""
        points, gradients = points - points.mean(0), gradients - gradients.mean(0)
        with np.errstate(all="ignore"):
            scales = np.sqrt(points.std(0) / gradients.std(0))
        # A flat density has no gradient to go by.
        scales = np.where(np.isfinite(scales), np.minimum(scales, 3 * points.std(0)), points.std(0))
        scales = np.where(scales > 0, scales, self.scales)
        x, g, dimension = points / scales, gradients * scales, points.shape[1]
        basis = _stretched_subspace(x, g) if dimension > 2 * tuning.MAX_RANK else np.eye(dimension)
        x, g = x @ basis, g @ basis
        # With fewer draws than dimensions, the ridge keeps unseen directions at their scale.
        ridge = np.eye(x.shape[1]) * (1e-9 if len(x) > 2 * dimension else dimension / len(x))
        values, vectors = np.linalg.eigh(g.T @ g / len(g) + ridge)
        roots = np.sqrt(np.maximum(values, 1e-15 * values.max()))
        middle = _root((vectors * roots).T @ (x.T @ x / len(x) + ridge) @ (vectors * roots))
        stretch, turns = np.linalg.eigh(middle / roots / roots[:, None])
        sizes = np.abs(np.log(np.maximum(stretch, 1e-12)))
        rank = min((sizes > np.log(tuning.LEAST_STRETCH)).sum(), tuning.MAX_RANK)
        kept = np.argsort(-sizes)[:rank]
        directions = basis @ (vectors @ turns[:, kept])
        return Metric(scales, directions, np.maximum(stretch[kept], 1e-12))


def _stretched_subspace(points: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """A basis that holds the widest directions of both, by a few rounds of power iteration."""
    spans = []
    for x in points, gradients:
        span = x[:: max(len(x) // tuning.MAX_RANK, 1)][: tuning.MAX_RANK].T
        for _ in range(2):
            span = x.T @ (x @ np.linalg.qr(span)[0])
        spans.append(span)
    return np.linalg.qr(np.concatenate(spans, 1))[0]


def _root(matrix: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.sqrt(np.maximum(values, 1e-15 * values.max())) @ vectors.T
