"""Stratified particles of a heavy-tailed law, and how a local proposal is refitted to them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aeppl_sigma.backend.graphs import float_dtype
from aeppl_sigma.ops import log_contract

import aesara.tensor as at
import numpy as np
from aesara.tensor.var import TensorVariable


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
"""With 16 particles, this integrates a matching normal to 1e-6, and a skewed peak to 1e-4."""


def draw_grid(count: int, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and log weights ``(count, size)``. Each entry's random shift keeps sums unbiased."""
    nodes = _LOCAL.from_uniform((np.arange(size) + rng.random((count, 1))) / size)
    log_weights = -_LOCAL.log_density(nodes) - np.log(size)
    return nodes.astype(float_dtype()), log_weights.astype(float_dtype())


def refit(
    nodes: TensorVariable, log_weights: TensorVariable, log_belief: TensorVariable
) -> tuple[TensorVariable, TensorVariable]:
    """Where the next proposal lies and how wide it is, ``(rows, count)``, in units of the last.

    It matches the moments of the belief, without trusting it below the grid's own resolution.
    """
    top = log_contract([log_belief], (2,), "max")
    relative = log_belief - top[:, :, None]
    nodes, log_weights = nodes[None], log_weights[None]
    weights, extra = at.exp(relative), _hidden_peaks(relative)

    def total(term: Callable[[TensorVariable, TensorVariable], Any]) -> TensorVariable:
        inner = extra * term(nodes[:, :, 1:-1], log_weights[:, :, 1:-1])
        return (weights * term(nodes, log_weights)).sum(2) + inner.sum(2)

    mass = weights.sum(2) + extra.sum(2)
    move = total(lambda x, _: x) / mass
    # A grid's weight is the width of its cell.
    variance = total(lambda x, w: at.square(x - move[:, :, None]) + at.exp(2 * w) / 25)
    # Mass at an end of the grid may lie anywhere beyond it.
    variance += (at.exp(relative[:, :, 0]) + at.exp(relative[:, :, -1])) * at.square(move)
    alive = at.abs(top) < np.inf
    return at.switch(alive, move, 0), at.switch(alive, at.sqrt(variance / mass), 1)


def _hidden_peaks(relative: TensorVariable) -> TensorVariable:
    """Weight for inner maxima so sharp that a second mode could hide between their neighbours."""
    middle = relative[:, :, 1:-1]
    left, right = middle - relative[:, :, :-2], middle - relative[:, :, 2:]
    # Twice the most by which a parabola through three points can exceed the middle one.
    hidden = (left + right) / 4
    peak = (left > 0) & (right > 0) & (hidden > 2) & (hidden < np.inf)
    # Each factor is 0 where a peak begins or ends, so that the refit is continuous.
    height = at.exp(at.minimum(middle + hidden - 2, 0)) - at.exp(middle)
    return at.switch(peak, height * at.minimum(at.minimum(left, right), 1) / 3, 0)
