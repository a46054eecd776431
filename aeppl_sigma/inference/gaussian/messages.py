"""The Gaussian message of a factor in its linear predictors, by statistical linearisation.

Each event of a factor reads K predictors. Its message has the mean gradient and the mean curvature
of its log density under a normal law of those. A narrow law gives Laplace's approximation.
"""

from aeppl_sigma.inference.moments import NormalLaws, moments, root_of
from aeppl_sigma.ops.arrays import arrays_of

import numpy as np

_STEP = 1e-5
"""The least spread of a predictor, relative to its size."""

_LEAST_CURVATURE = 1e-12
"""Times the squared gradient. A sum of squares cannot have a gradient without any curvature."""


class SigmaPoints(NormalLaws):
    """Normal laws of the predictors, with the points at which a factor is linearised."""

    @classmethod
    def of(cls, draws: np.ndarray) -> "SigmaPoints":
        """The laws with the moments of `draws`, ``(count, events, K)``. One draw will do."""
        arrays = arrays_of(draws)
        centre, covariance = moments(arrays.xp, draws, np.full((len(draws), 1), 1 / len(draws)))
        ridge = (_STEP * (0.01 + abs(centre) + abs(draws - centre).max(0))) ** 2
        return cls(centre, root_of(arrays, covariance + ridge[..., None] * np.eye(centre.shape[1])))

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
