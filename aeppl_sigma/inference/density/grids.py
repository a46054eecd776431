"""Stratified particles of a heavy-tailed law, and how a local proposal is refitted to them."""

from dataclasses import dataclass

from aeppl_sigma.backend.graphs import float_dtype
from aeppl_sigma.ops import log_contract
from aeppl_sigma.ops.arrays import arrays_of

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
        xp, u = arrays_of(u).xp, u.clip(1e-15, 1 - 1e-15)
        return self.bend * xp.sinh(self.width / self.bend * xp.log(u / (1 - u)))

    def log_density(self, x: np.ndarray) -> np.ndarray:
        xp, ratio = arrays_of(x).xp, abs(x) / self.bend
        root = xp.sqrt(1 + ratio * ratio)
        logit = xp.log(ratio + root) * (-self.bend / self.width)
        return logit - xp.log((1 + xp.exp(logit)) ** 2 * root * self.width)


LOCAL_LAW = HeavyTails(width=2.0, bend=4.0)
"""With 16 particles, this integrates a matching normal to 1e-6, and a skewed peak to 1e-4."""

_SHIFTS = 2048
"""More entries than this choose among so many evenly spaced shifts."""


def draw_grid(count: int, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and log weights ``(count, size)``. Each entry's random shift keeps sums unbiased."""
    shifts, rows = rng.random((min(count, _SHIFTS), 1)), np.arange(count)
    if count > _SHIFTS:
        shifts = (np.arange(_SHIFTS)[:, None] + shifts[0]) / _SHIFTS
        rows = rng.integers(_SHIFTS, size=count)
    nodes = LOCAL_LAW.from_uniform((np.arange(size) + shifts) / size)
    log_weights = -LOCAL_LAW.log_density(nodes) - np.log(size)
    return nodes.astype(float_dtype())[rows], log_weights.astype(float_dtype())[rows]


def refit(
    nodes: TensorVariable, log_weights: TensorVariable, log_belief: TensorVariable
) -> tuple[TensorVariable, TensorVariable]:
    """Where the next proposal lies and how wide it is, ``(rows, count)``, in units of the last.

    It matches the moments of the belief, without trusting it below the grid's own resolution.
    """
    # Slices are stored, whereas the whole would be computed again for each sum.
    first, inner, last = (
        log_belief[:, :, 0, None],
        log_belief[:, :, 1:-1],
        log_belief[:, :, -1, None],
    )
    top = at.maximum(log_contract([inner], (2,), "max")[:, :, None], at.maximum(first, last))
    first, last = at.exp(first - top), at.exp(last - top)
    middle = _with_hidden_peaks(
        inner - top, inner - log_belief[:, :, :-2], inner - log_belief[:, :, 2:]
    )
    weights = at.concatenate([first, middle, last], 2)
    mass = weights.sum(2)
    move = (weights * nodes).sum(2) / mass
    # A grid's weight is the width of its cell.
    squares = at.square(nodes - move[:, :, None]) + at.exp(2 * log_weights) / 25
    # Mass at an end of the grid may lie anywhere beyond it.
    variance = (weights * squares).sum(2) + (first + last)[:, :, 0] * at.square(move)
    alive = at.abs(top[:, :, 0]) < np.inf
    return at.switch(alive, move, 0), at.switch(alive, at.sqrt(variance / mass), 1)


def _with_hidden_peaks(
    middle: TensorVariable, left: TensorVariable, right: TensorVariable
) -> TensorVariable:
    """The weights of nodes of log weight `middle`, which is `left` and `right` above those beside.

    Maxima get more if they are so sharp that a second mode could hide between their neighbours.
    """
    # Twice the most by which a parabola through three points can exceed the middle one.
    hidden = (left + right) / 4
    peak = (left > 0) & (right > 0) & (hidden > 2) & (hidden < np.inf)
    # Each factor is 0 where a peak begins or ends, so that the refit is continuous.
    height = at.exp(at.minimum(middle + hidden - 2, 0)) - at.exp(middle)
    extra = height * at.minimum(at.minimum(left, right), 1) / 3
    return at.exp(middle) + at.switch(peak, extra, 0)
