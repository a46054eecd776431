"""Normal laws with the moments of weighted points, for the messages of EP and of the proposals."""

from typing import Any, NamedTuple

from aeppl_sigma.ops.arrays import Arrays

import numpy as np

FAR = 0.5
"""Nodes that miss a law by more than this cannot be trusted."""


def moments(xp: Any, points: Any, weights: Any) -> tuple[Any, Any]:
    """The mean and the covariance in each event, of `points` ``(count, events or 1, K)``."""
    if points.shape[1] < weights.shape[1]:  # shared points are about 0, so no digits cancel
        own = points[:, 0]
        mean, second = (
            xp.tensordot(weights, x, (0, 0)) for x in (own, own[..., None] * own[:, None])
        )
        return mean, second - mean[..., None] * mean[:, None]
    mean = (weights[..., None] * points).sum(0)
    offsets = points - mean
    return mean, xp.einsum("nei,nej->eij", weights[..., None] * offsets, offsets)


def root_of(arrays: Arrays, covariance: Any) -> Any:
    """The Cholesky factor of each matrix, or NaN."""
    return arrays.xp.sqrt(covariance) if covariance.shape[1] < 2 else arrays.cholesky(covariance)


class NormalLaws(NamedTuple):
    """Those of each event's predictors: `centre` is ``(events, K)``, `root` a Cholesky factor."""

    centre: Any
    root: Any

    def zoomed(self, arrays: Arrays, white: Any, weights: Any) -> tuple["NormalLaws", Any]:
        """The laws with the moments of weighted nodes ``centre + root @ white``, and each miss.

        That is about the square of how far a law moved, in its sds. Past `FAR` it only moves that
        way. An event without any weight gets a wider law.
        """
        xp, unit = arrays.xp, np.eye(self.centre.shape[1])
        shift, covariance = moments(xp, white, weights)
        miss = (shift**2).sum(1) / 2 + ((covariance - unit) ** 2).sum((1, 2))
        floor = xp.where(weights.any(0), 1 / 16, 16)[:, None, None] * unit
        covariance += ~(miss < FAR)[:, None, None] * (floor + shift[..., None] * shift[:, None] / 4)
        centre = self.centre + xp.einsum("eij,ej->ei", self.root, shift)
        root = xp.einsum("eij,ejk->eik", self.root, root_of(arrays, covariance))
        return NormalLaws(centre, root), miss
