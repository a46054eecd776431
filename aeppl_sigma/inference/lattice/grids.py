"""Stratified particles of a heavy-tailed law, and how a local proposal is refitted to them."""

from dataclasses import dataclass
from typing import Any

from aeppl_sigma.backend.graphs import float_dtype

import numpy as np


@dataclass(frozen=True)
class HeavyTails:
    """The law of ``bend * sinh(width * logit(u) / bend)``, for a uniform u.

    It is logistic in the middle, and its tails fall with the power ``bend / width``.
    """

    width: float
    bend: float

    def from_uniform(self, u: np.ndarray) -> np.ndarray:
        u = np.clip(u, 1e-15, 1 - 1e-15)
        return self.bend * np.sinh(self.width / self.bend * np.log(u / (1 - u)))

    def log_density(self, x: np.ndarray) -> np.ndarray:
        ratio = x / self.bend
        logit = np.abs(np.arcsinh(ratio)) * (self.bend / self.width)
        logistic = -logit - 2 * np.log1p(np.exp(-logit))
        return logistic - 0.5 * np.log1p(ratio * ratio) - np.log(self.width)


_LOCAL = HeavyTails(width=2.0, bend=4.0)
"""With 16 particles, this integrates a matching normal to 1e-6, and a skewed bump to 1e-4."""


def draw_grid(count: int, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and log weights ``(count, size)``. Each entry's random shift keeps sums unbiased."""
    nodes = _LOCAL.from_uniform((np.arange(size) + rng.random((count, 1))) / size)
    log_weights = -_LOCAL.log_density(nodes) - np.log(size)
    return nodes.astype(float_dtype()), log_weights.astype(float_dtype())


def refit(
    xp: Any, centre: Any, spread: Any, grid: tuple[Any, Any], log_belief: Any
) -> tuple[Any, Any, Any]:
    """The next centre and spread ``(rows, count)``, and for each row how far they moved.

    They match the moments of the belief, without trusting it below the grid's own resolution.
    """
    nodes, log_weights = grid
    top = log_belief.max(-1, keepdims=True)
    alive = xp.isfinite(top[..., 0])
    relative = xp.where(alive[..., None], log_belief - top, 0)
    weights = xp.exp(relative) + _hidden_peaks(xp, relative)
    weights /= weights.sum(-1, keepdims=True)

    move = (weights * nodes).sum(-1)
    # A weight is the width of its cell.
    blur = 0.04 * xp.exp(2 * log_weights)
    variance = (weights * ((nodes - move[..., None]) ** 2 + blur)).sum(-1)
    # Mass at an end of the grid may lie anywhere beyond it.
    variance += (weights[..., 0] + weights[..., -1]) * move**2
    move, scale = xp.where(alive, move, 0), xp.where(alive, xp.sqrt(variance), 1)
    change = (xp.abs(move) + xp.abs(xp.log(scale))).max(-1, initial=0)
    return centre + spread * move, spread * scale, change


def _hidden_peaks(xp: Any, relative: Any) -> Any:
    """Weight for local maxima so sharp that a second mode could hide between their neighbours."""
    middle = relative[..., 1:-1]
    left, right = middle - relative[..., :-2], middle - relative[..., 2:]
    # Twice the most by which a parabola through three points can exceed the middle one.
    hidden = (left + right) / 4
    peak = (left > 0) & (right > 0) & (hidden > 2) & (middle < 0) & xp.isfinite(hidden)
    weights = 0.3 * xp.exp(xp.where(peak, xp.minimum(middle + hidden - 2, 0), -np.inf))
    return xp.pad(weights, ((0, 0), (0, 0), (1, 1)))
