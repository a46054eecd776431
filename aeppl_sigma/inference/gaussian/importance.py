"""Corrects the Gaussian approximation by importance weights, or finds that they cannot."""

from dataclasses import replace
from typing import Any

from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.estimates.averages import JointParticles
from aeppl_sigma.inference.estimates.tails import HEAVY
from aeppl_sigma.inference.estimates.weighted import WeightedRows, weigh
from aeppl_sigma.inference.gaussian.approximation import Approximation

import numpy as np

MAX_ENTRIES = 6e7
"""The most numbers in all the rows."""

_USUAL_ROWS = 8
"""Over the squared tolerance. If more are needed, it pays to adapt the approximation first."""

_HEAVY_ROWS = 40
"""Over the squared tolerance: the most that are drawn for the sake of a heavy tail."""

_FEW_EFFECTS = 32
"""Over so few, a change in the skew adds up to little. Adapting brings it in where it counts."""

_REPLICATES, _PILOT_ROWS, _HOPELESS_SPREAD, _MAX_TAIL_INDEX = 32, 256, 2.5, 0.7


def importance_sample(
    approximation: Approximation, tolerance: float, work: float, rng: np.random.Generator
) -> WeightedRows | None:
    """Rows that meet the `tolerance` within `work`, or have a `failure`. None if few fit memory."""
    joint, usual = approximation.marginal.joint, _USUAL_ROWS / min(tolerance, 0.06) ** 2
    if usual / 2 > (room := MAX_ENTRIES / joint.dimension):
        return None
    if approximation.marginal.dimension <= 2 and joint.dimension > _FEW_EFFECTS:
        approximation = approximation.with_trend(rng)
    for _ in range(2 if approximation.mixture else 0):
        weighted = _sampled(approximation, tolerance, usual, room, rng)
        if not (weighted.failure and spread_of(weighted) < _HOPELESS_SPREAD):
            return weighted
        approximation = approximation.adapted(weighted.particles.points, weighted.log_weights, rng)
    most = max(2 * usual, work / (approximation.cost + joint.row_work))
    return _sampled(approximation, tolerance, most, room, rng)


def spread_of(weighted: WeightedRows) -> float:
    """From the median log weight to the last decile. Unlike an effective size, a pilot shows it."""
    return np.subtract(*np.quantile(weighted.log_weights, [0.9, 0.5]))


def _sampled(
    approximation: Approximation,
    tolerance: float,
    most: float,
    room: float,
    rng: np.random.Generator,
) -> WeightedRows:
    """A pilot and then ever more rows, until they suffice or show that `most` rows will not.

    Under a heavy tail, as of the scale of a few groups, the error of an sd is skewed and mostly
    understated. It is then halved, as far as `_HEAVY_ROWS` and the `room` for rows allow.
    """
    density, longest = approximation.marginal.joint, min(_HEAVY_ROWS / tolerance**2, room / 2)
    batches: list[Any] = []
    weighted = _joined(density, [approximation.weighed(_PILOT_ROWS, 1, rng)], 2, None, rng)
    while weighted.estimates:
        # The two draws of a pair tell no more about an sd than one does.
        count, lack = len(weighted.log_weights), 2 / (weighted.effective_size * tolerance**2)
        if batches:
            lack = max(lack, (max(weighted.worst()[0], weighted.sd_error()) / tolerance) ** 2)
            if has_heavy_tail(weighted.log_weights):
                break
        if batches and lack <= 1:
            lack = min((2 * weighted.sd_error(HEAVY) / tolerance) ** 2, longest / count)
            if lack <= 1.2:
                return weighted
        elif not count * max(lack, 1.25) < min(most, room):
            break
        more = np.clip(1.2 * lack - 1, 0.25, 2) if batches else max(1.1 * lack, 4)
        batches.append(approximation.weighed(int(count * more / _REPLICATES), _REPLICATES, rng))
        weighted = _joined(density, batches, _REPLICATES, approximation, rng)
        weighted = replace(weighted, bias=(tolerance / 10,) * 2)  # for tails that no row reaches
    return replace(weighted, failure="the importance weights are too uneven")


def _joined(
    density: Density, batches: list[Any], copies: int, proposal: Any, rng: Any
) -> WeightedRows:
    """The rows of some results of `Approximation.weighed`, with the `copies` of each together."""
    *columns, blocks = zip(*batches)
    points, log_proposal, log_weights = (
        np.hstack([x.reshape(copies, -1, *x.shape[1:]) for x in own]).reshape(-1, *own[0].shape[1:])
        if len(own) > 1
        else own[0]
        for own in columns
    )
    particles = JointParticles.of(points, log_proposal, copies, rng)
    ends = np.cumsum([len(x) // copies for x in columns[0]])
    for places, own in zip(np.hsplit(np.arange(len(points)).reshape(copies, -1), ends), blocks):
        particles.resident.update({id(x): (places.flat[rows], x) for rows, x in own})
    return weigh(density, particles, proposal, log_weights)


def has_heavy_tail(log_weights: np.ndarray) -> bool:
    """Whether Hill's estimate of the weights' Pareto shape is too high for their error to hold."""
    top = np.sort(log_weights)[-int(2 * np.sqrt(len(log_weights))) :]
    return not top[1:].mean() - top[0] < _MAX_TAIL_INDEX
