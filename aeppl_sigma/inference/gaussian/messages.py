"""The Gaussian message of a factor in its linear predictors, by statistical linearisation.

Each event of a factor reads K predictors. Its message has the mean gradient and the mean curvature
of its log density under a normal law of those. A narrow law gives Laplace's approximation.
"""

from typing import NamedTuple

from aeppl_sigma.ops.arrays import arrays_of

import numpy as np

_STEP = 1e-5
"""The least spread of a predictor, relative to its size."""

FAR = 0.5

_LEAST_CURVATURE = 1e-12
"""Times the squared gradient. A sum of squares cannot have a gradient without any curvature."""


def _moments(points: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the covariance in each event, of `points` ``(count, events or 1, K)``."""
    xp = arrays_of(points).xp
    if points.shape[1] < weights.shape[1]:  # shared points are about 0, so no digits cancel
        own = points[:, 0]
        mean, second = (
            xp.tensordot(weights, x, (0, 0)) for x in (own, own[..., None] * own[:, None])
        )
        return mean, second - mean[..., None] * mean[:, None]
    mean = (weights[..., None] * points).sum(0)
    offsets = points - mean
    return mean, xp.einsum("nei,nej->eij", weights[..., None] * offsets, offsets)


def _root(covariance: np.ndarray) -> np.ndarray:
    xp = arrays_of(covariance).xp
    return xp.sqrt(covariance) if covariance.shape[1] < 2 else xp.linalg.cholesky(covariance)


class SigmaPoints(NamedTuple):
    """Normal laws of the predictors: `centre` is ``(events, K)``, `root` a Cholesky factor."""

    centre: np.ndarray
    root: np.ndarray

    @classmethod
    def of(cls, draws: np.ndarray) -> "SigmaPoints":
        """The laws with the moments of `draws`, ``(count, events, K)``. One draw will do."""
        centre, covariance = _moments(draws, np.full((len(draws), 1), 1 / len(draws)))
        ridge = (_STEP * (0.01 + abs(centre) + abs(draws - centre).max(0))) ** 2
        return cls(centre, _root(covariance + ridge[..., None] * np.eye(centre.shape[1])))

    def zoomed(self, white: np.ndarray, weights: np.ndarray) -> tuple["SigmaPoints", np.ndarray]:
        """The laws with the moments of weighted nodes ``centre + root @ white``, and each miss.

        That is about the square of how far a law moved, in its sds. Past `FAR`, the nodes cannot
        be trusted, and it only moves that way. An event without any weight gets a wider law.
        """
        (shift, covariance), unit = _moments(white, weights), np.eye(self.centre.shape[1])
        miss = (shift**2).sum(1) / 2 + ((covariance - unit) ** 2).sum((1, 2))
        is_found = miss < FAR
        floor = np.where(weights.any(0), 1 / 16, 16)[:, None, None] * unit
        covariance += ~is_found[:, None, None] * (floor + shift[..., None] * shift[:, None] / 4)
        centre = self.centre + np.einsum("eij,ej->ei", self.root, shift)
        return SigmaPoints(centre, np.einsum("eij,ejk->eik", self.root, _root(covariance))), miss

    @property
    def points(self) -> np.ndarray:
        """``(2 * K, events, K)``: equally weighted points with these moments."""
        offsets = self.root.transpose(2, 0, 1) * np.sqrt(self.centre.shape[1])
        return self.centre + arrays_of(offsets).xp.concatenate([offsets, -offsets])

    def matched(self, gradients: np.ndarray) -> np.ndarray:
        """The messages, from the `gradients` of the log density at the `points`.

        They are matrices ``(..., events, K, K + 1)``, with the leading axes of `gradients`. Each
        stands for the log density ``-sum((matrix @ [*predictors, 1]) ** 2) / 2``, up to a constant.
        An event whose gradient is not finite sends zeros.
        """
        xp, size = arrays_of(gradients).xp, self.centre.shape[1]
        white = xp.einsum("...nei,eij->...enj", gradients, self.root)
        white = xp.where(xp.isfinite(white).all((-1, -2), keepdims=True), white, 0)
        gradient = white.mean(-2)
        curvature = (white[..., size:, :] - white[..., :size, :]) / (2 * xp.sqrt(size))
        if size == 1:
            values, axes = curvature[..., 0], 1 / self.root
        else:
            values, vectors = xp.linalg.eigh((curvature + curvature.swapaxes(-1, -2)) / 2)
            gradient = xp.einsum("...ij,...i->...j", vectors, gradient)
            axes = vectors.swapaxes(-1, -2) @ xp.linalg.inv(self.root)
        # Where the log density is convex, the size of its curvature still gives a safe step.
        roots = xp.sqrt(xp.maximum(abs(values), _LEAST_CURVATURE * gradient**2))
        weights, targets = roots[..., None] * axes, gradient / xp.where(roots > 0, roots, 1)
        constants = -targets - xp.einsum("...eij,ej->...ei", weights, self.centre)
        return xp.concatenate([weights, constants[..., None]], -1)
