"""The joint normal message of factors that each read several predictors.

A message to each predictor alone would lose their correlation. Where the data only determine a sum
or a product of them, all sds would then be far too small.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from aeppl_sigma.inference.density.loops import arrays, xp
from aeppl_sigma.inference.ep.field import Field
from aeppl_sigma.inference.ep.variables import VAGUE, Port

import numpy as np

_RIDGE = 1e-10
"""Added to each variance, as a share of it, so that rounding leaves a covariance definite."""


class JointPredictors:
    """The K `ports` of some events to the `field`, and a link for each of their `products`."""

    def __init__(self, field: Field, ports: Sequence[Port]) -> None:
        self._field, self._pairs = field, list(itertools.combinations(range(len(ports)), 2))
        self.products = [field.link_product(ports[i], ports[j]) for i, j in self._pairs]
        self._links = np.stack([np.r_[port.links] for port in ports], 1)
        self._unit = np.eye(len(ports))
        self._cells = self._links[..., None].repeat(len(ports), 2)  # the link of each matrix entry
        for (i, j), port in zip(self._pairs, self.products):
            self._cells[:, i, j] = self._cells[:, j, i] = np.r_[port.links]

    def hear(self) -> None:
        """Find the cavities, about the present means."""
        field, unit = self._field, self._unit
        sent = -field.memory[self._cells, 1] * (1 + unit)
        root = arrays.cholesky(field.covariance[self._cells] * (1 + _RIDGE * unit))
        inverse = arrays.solve_triangular(root, unit).swapaxes(1, 2)
        self._mean = field.mean[self._links]
        self._slope = _times(sent, self._mean) - field.memory[self._links, 0]
        self._precision = inverse @ inverse.swapaxes(1, 2) - sent
        # Quadrature needs proper cavities, so it takes a convex direction as flat.
        values, vectors = xp.linalg.eigh(xp.nan_to_num(unit - root.swapaxes(1, 2) @ sent @ root))
        self._proper = inverse @ vectors * values.clip(VAGUE)[:, None] ** 0.5
        self._log_normaliser = xp.log(np.sqrt(2 * np.pi) * root.diagonal(0, 1, 2)).sum(1)

    def weigh(self, values: np.ndarray) -> np.ndarray:
        """At `values` ``(nodes, events, K)``, the log of the cavity over the belief's integral."""
        offsets = (values - self._mean).swapaxes(0, 1)
        white = offsets @ self._proper
        logs = _times(offsets, self._slope) - xp.einsum("enk,enk->en", white, white) / 2
        return logs.T - self._log_normaliser

    def messages(self, mean: np.ndarray, covariance: np.ndarray) -> tuple[list, list]:
        """For the ports and for the products: the normal laws of these moments over cavities."""
        kept = 1 + _RIDGE * self._unit if self._field.has_products else self._unit
        precision = inverse_of(covariance * kept)
        sent = precision - self._precision
        slope = _times(precision, mean - self._mean) - self._slope
        own = xp.stack([slope + _times(sent, self._mean), -sent.diagonal(0, 1, 2) / 2], 2)
        products = sent[..., None] * np.array([0, -1])
        return list(own.swapaxes(0, 1)), [products[:, i, j] for i, j in self._pairs]


def inverse_of(matrices: Any) -> Any:
    """That of each positive definite matrix, and NaN for another."""
    lower = arrays.solve_triangular(arrays.cholesky(matrices), np.eye(matrices.shape[-1]))
    return lower.swapaxes(-1, -2) @ lower


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return xp.einsum("eij,ej->ei", matrices, vectors)
