"""Runs chains until their errors are small enough, and judges whether they can be trusted."""

from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

from aeppl_sigma.inference import watch
from aeppl_sigma.inference.estimates.averages import JointParticles
from aeppl_sigma.inference.estimates.weighted import DEFAULT_TOLERANCE, WeightedRows, judged, weigh
from aeppl_sigma.inference.sampler import tuning
from aeppl_sigma.inference.sampler.chains import Chains, Draws
from aeppl_sigma.inference.sampler.metric import Metric
from aeppl_sigma.inference.sampler.scores import Valley, as_rows
from aeppl_sigma.inference.sampler.start import finite

import numpy as np


@dataclass(frozen=True)
class Sample:
    """Chains that have finished, their last `draws`, and those as weighted rows.

    If there is a `valley` between the chains, they were stopped, and the rows name a failure.
    Probes are to weigh the ridges of the `ridged` columns, but fall short in the `unweighed` ones.
    If modes were joined, they are `parts`.
    """

    chains: Chains
    draws: Draws
    weighted: WeightedRows
    diagnostics: dict[str, float]
    valley: Valley | None = None
    ridged: tuple[int, ...] = ()
    unweighed: tuple[int, ...] = ()
    parts: "tuple[Sample, ...]" = ()


class _Quality(NamedTuple):
    """The largest R-hat, the least effective sizes for a mean and a spread, and errors in sds."""

    r_hat: float
    size: float
    spread_size: float
    noise: float
    bias: float

    @classmethod
    def of(cls, draws: Draws, chains: Chains) -> "_Quality":
        """Chains may disagree along a direction that no coordinate shows.

        So their first halves pick those in which they differ most, and the second ones are judged.
        """
        scores, metric = chains.target.aligned(draws.scores), chains.metric
        half, pieces = len(scores) // 2, _pieces(draws)
        along = mixing(scores[half:] @ _between_chains(scores[:half], metric).T)
        # One slow trip into the long tail of a log scale does not matter on the scale itself.
        scores = scores - scores.mean((0, 1))
        bounds = 2.5 * np.sqrt(np.einsum("ijk,ijk->k", scores, scores) / draws.values.size)
        own = mixing(scores.clip(-bounds, bounds, out=scores), pieces)
        spread_size = mixing(np.abs(scores, out=scores), pieces)[1].min()
        if np.ptp(draws.values):
            spread_size = min(spread_size, mixing(draws.values[..., None], pieces)[1].min())
        size = min(own[1].min(), 2 * along[1].min())
        # An sd takes fewer draws than a mean. Errors are noisy, so most must be well in bounds.
        noise = min(size, 2 * spread_size, np.median(own[1]) / 2) ** -0.5
        return cls(max(own[0], along[0]), size, spread_size, noise, draws.bias)


def _between_chains(scores: np.ndarray, metric: Metric) -> np.ndarray:
    """The two linear functions of `scores` in whose means the chains differ most."""
    means = metric.whiten(scores.mean(0) - scores.mean((0, 1)))
    return metric.momentum(np.linalg.svd(means, full_matrices=False)[2][:2])


def _valley(chains: Chains, draws: Draws) -> Valley | None:
    """The plane between the chains on which `draws` are sparsest, if it parts two modes."""
    target = chains.target
    points = target.points(target.aligned(draws.scores))
    some = points[:: -(-draws.values.size // tuning.METRIC_DRAWS)]
    gradients = finite(target.density.value_and_gradient(as_rows(some))[1]).reshape(some.shape)
    within = chains.metric.refitted(*(as_rows(x - x.mean(0)) for x in (some, gradients)))
    for normal in _between_chains(points, within):
        # A window of draws is wide where they are sparse. A mode has most of a chain at least.
        heights, size = np.sort((points @ normal).ravel()), max(len(points) // 4, 2)
        widths = heights[size:] - heights[:-size]
        peaks = np.maximum(np.minimum.accumulate(widths), np.minimum.accumulate(widths[::-1])[::-1])
        depths = widths / (peaks + 1e-300)
        if depths[start := depths.argmax()] > tuning.VALLEY:
            below = start + np.diff(heights[start : start + size + 1]).argmax()
            level = heights[below : below + 2].mean()
            if 0 < (points[-1] @ normal > level).mean() < 1:
                return Valley(normal, level, target.frame)
    return None


def sample(
    chains: Chains, tolerance: float, draws: Draws | None = None, budget: float | None = None
) -> Sample:
    """Runs get longer until they suffice. One that is far from that only serves to adapt."""
    budget = budget or tuning.BUDGET * max((DEFAULT_TOLERANCE / tolerance) ** 2, 1)
    chains.tolerance, before, spent = tolerance, draws, 0
    draws = draws or chains.run(tuning.FIRST_LENGTH)
    while True:
        quality, length = _Quality.of(draws, chains), draws.transitions // chains.count
        steps = chains.steps + 1.5 + chains.target.steps_of_jump
        runs_left = (budget - chains.work) / (length * steps)
        is_strict = chains.pace.acceptance >= tuning.MAX_ACCEPTANCE
        is_hopeless = (
            quality.r_hat > tuning.HOPELESS_R_HAT
            or (quality.noise / tolerance) ** 2 > 2 * runs_left + 1
            or (is_strict and quality.bias > 2 * tolerance)
        )
        is_fair = spent + length >= tuning.FAIR_LENGTH and chains.work >= tuning.FAIR_STEPS
        is_last = runs_left < 1 or (is_hopeless and is_fair)
        error = float(np.hypot(quality.noise, quality.bias))
        _offer(chains, draws, quality, error)
        # A chain that is only stuck gets one adaptation to come free.
        disagree = quality.r_hat > tuning.HOPELESS_R_HAT or (is_last and error > tolerance)
        if disagree and spent and (valley := _valley(chains, draws)):
            return replace(_judged(chains, draws, quality, tolerance)[0], valley=valley)
        if is_last or error <= tolerance:
            found, error = _judged(chains, draws, quality, tolerance)
            if is_last or not found.weighted.failure or found.weighted.is_too_narrow():
                return found
        needed = 1.1 * (error / tolerance) ** 2
        noise = quality.noise * max(chains.count / 32, 1) ** 0.5  # more chains mix no better
        is_slow = noise > tuning.SLOW * min(tolerance, DEFAULT_TOLERANCE) and runs_left > 4
        if is_slow or (quality.bias > tuning.SLOW * tolerance and not is_strict):
            chains.adapt(draws)
            spent, before = spent + length, None
            draws = chains.run((1 + is_slow) * length)
        else:
            if chains.diverge_in(draws.since(before)):
                chains.shorten_steps()
            if not before and quality.size < tuning.DIFFUSIVE * draws.transitions:
                chains.change(time=chains.pace.time * tuning.LONGER)
                needed = 1 + (needed - 1) / tuning.LONGER**2
            before = draws
            draws = chains.run(int(length * min(max(needed**0.8 - 1, 0.15), 1, runs_left)), draws)


def _offer(chains: Chains, draws: Draws, quality: _Quality, error: float) -> None:
    """For a fit that runs out of time, when the chains may have other coordinates than `draws`."""
    then = copy(chains)
    then.target = chains.target.within()
    watch.offer(
        draws.transitions + 1,  # to outrank the same rows without their chains' errors
        lambda: _judged(then, draws, quality, then.tolerance)[0].weighted,
        lambda: error,
    )


def _judged(
    chains: Chains, draws: Draws, quality: _Quality, tolerance: float
) -> tuple[Sample, float]:
    """The sample, with its `failure` if the draws do not suffice, and its largest error."""
    (r_hat, size, spread_size, noise, bias), weighted = quality, rows_of(chains, draws)
    efficiency = min(min(size, 2 * spread_size) / len(weighted.log_weights), 0.99)
    weighted = judged(replace(weighted, bias=(0.0, bias), efficiency=efficiency), tolerance)
    error, subject = max((np.hypot(noise, bias), "a coordinate"), weighted.worst())
    failure = weighted.failure
    if r_hat > tuning.MAX_R_HAT:
        failure = f"the chains disagree (R-hat {r_hat:.3g}), as they do between several modes"
    elif error > tolerance and bias > tolerance / 2:
        failure = f"{draws.divergences} of {draws.transitions} trajectories diverged"
    elif error > tolerance:
        failure = f"the error of {subject} is still {error:.3g} sds"
    diagnostics = {"effective_draws": float(size), "r_hat": r_hat, "divergences": draws.divergences}
    return Sample(chains, draws, replace(weighted, failure=failure), diagnostics), error


def mixing(scores: np.ndarray, pieces: int = 2) -> tuple[float, np.ndarray]:
    """The largest split R-hat of ``(draws, chains, dimension)``, and each effective size.

    R-hat compares the means of half chains with the spread within them. The size comes from so many
    `pieces` of each chain, which are less noisy, unless the halves show it to be far smaller.
    """
    length = len(scores) // pieces
    parts = scores[len(scores) % pieces :].reshape(pieces, length, *scores.shape[1:])
    offsets = parts - parts[:, :1].mean((0, 1, 2))
    means = offsets.mean(1)
    squares = np.einsum("ijkl,ijkl->l", offsets, offsets) / offsets[..., 0].size
    total, halves = (
        squares - means.mean((0, 1)) ** 2,
        means.reshape(2, -1, *means.shape[1:]).mean(1),
    )
    fine, coarse = (x.var((0, 1), ddof=1) / x[..., 0].size for x in (means, halves))
    r_hat = np.sqrt(total / (total - halves.var((0, 1))))
    size = total / np.maximum(fine, coarse / 1.5)
    return float(np.nan_to_num(r_hat, nan=np.inf).max()), np.nan_to_num(size, nan=1)


def _pieces(draws: Draws) -> int:
    """Into how many each chain is cut."""
    return max(min(tuning.BATCHES // draws.values.shape[1], len(draws.values) // 16 * 2), 2)


def rows_of(chains: Chains, draws: Draws) -> WeightedRows:
    """The draws as joint particles, in which each piece of a chain is a replicate."""
    pieces = _pieces(draws)
    scores, values = (x[len(x) % pieces :].swapaxes(0, 1) for x in (draws.scores, draws.values))
    points = chains.target.points(as_rows(scores))
    if symmetry := chains.target.symmetry:
        points = symmetry.scattered(points, chains.rng)
    particles = JointParticles.of(points, values.ravel(), pieces * chains.count, chains.rng)
    return weigh(chains.target.density, particles, log_weights=np.zeros(len(points)))
