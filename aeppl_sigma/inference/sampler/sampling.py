"""Runs chains until their errors are small enough, and judges whether they can be trusted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from aeppl_sigma.inference.density.backends import Host
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.density.impossible import impossible
from aeppl_sigma.inference.density.planner import Design
from aeppl_sigma.inference.density.windows import Windows
from aeppl_sigma.inference.estimates.averages import JointParticles
from aeppl_sigma.inference.estimates.weighted import DEFAULT_TOLERANCE, WeightedRows, judged, weigh
from aeppl_sigma.inference.sampler import tuning
from aeppl_sigma.inference.sampler.chains import Chains, Draws
from aeppl_sigma.inference.sampler.metric import Metric
from aeppl_sigma.inference.sampler.start import find_start

import numpy as np


@dataclass(frozen=True)
class Sample:
    """Chains that have finished, their last `draws`, and those as rows of equal weight."""

    chains: Chains
    draws: Draws
    weighted: WeightedRows
    diagnostics: dict[str, float]


def sample(
    design: Design,
    values: Sequence[Any],
    backend: Host,
    seed: int,
    tolerance: float,
    advance: Any,
    hints: WeightedRows | None,
) -> Sample:
    """Draws whose errors meet `tolerance`, or else that name their `failure`."""
    windows, rng = Windows.around_prior(design, values), np.random.default_rng(seed)
    while True:
        density = Density(design.layout(windows.states), values, backend)
        density.advance, layout = advance, density.layout
        with np.errstate(all="ignore"):
            if (start := find_start(density, hints, rng)) is None:
                if windows.grow(layout, -np.inf, dict):
                    continue
                raise impossible(design.core, values)
            chains = Chains(density, start, tolerance, rng)
            chains.tune_step()
            for length in tuning.WARM_UP:
                chains.adapt(chains.run(length))
            if windows.cut and windows.hold(_rows(chains, chains.run(2)).state_probs()):
                continue
            found = _sample(chains, tolerance)
        if not windows.grow(layout, 0.0, found.weighted.state_probs):
            density.advance = None
            return found


class _Quality(NamedTuple):
    """The largest R-hat, the least effective sizes for a mean and a spread, and the bias in sds."""

    r_hat: float
    size: float
    spread_size: float
    bias: float

    @classmethod
    def of(cls, draws: Draws, metric: Metric) -> "_Quality":
        """Chains may disagree along a direction that no coordinate shows.

        So their first halves pick those in which they differ most, and the second ones are judged.
        """
        scores, half = draws.scores, len(draws.scores) // 2
        means = metric.whiten(scores[:half].mean(0) - scores[:half].mean((0, 1)))
        directions = metric.momentum(np.linalg.svd(means, full_matrices=False)[2][:2])
        own, along = mixing(scores), mixing(scores[half:] @ directions.T)
        spread_size = mixing(np.abs(scores - scores.mean((0, 1))))[1]
        if np.ptp(draws.values):
            spread_size = min(spread_size, mixing(draws.values[..., None])[1])
        bias = tuning.BIAS_OF_DIVERGENCES * draws.divergences / draws.transitions
        return cls(max(own[0], along[0]), min(own[1], 2 * along[1]), spread_size, bias)

    @property
    def noise(self) -> float:
        """The error in sds without the bias. An sd takes fewer draws than a mean."""
        return min(self.size, 3 * self.spread_size) ** -0.5


def _sample(chains: Chains, tolerance: float) -> Sample:
    """Runs get longer until they suffice. One that is far from that only serves to adapt."""
    budget = tuning.BUDGET * max((DEFAULT_TOLERANCE / tolerance) ** 2, 1)
    draws, spent = chains.run(tuning.FIRST_LENGTH), 0
    while True:
        quality, length = _Quality.of(draws, chains.metric), draws.transitions // chains.count
        runs_left = (budget - chains.work) / (length * (chains.steps + 1.5))
        is_strict = chains.acceptance >= tuning.MAX_ACCEPTANCE
        is_hopeless = (
            quality.r_hat > tuning.HOPELESS_R_HAT
            or (quality.noise / tolerance) ** 2 > 2 * runs_left + 1
            or (is_strict and quality.bias > 2 * tolerance)
        )
        is_fair = spent + length >= tuning.FAIR_LENGTH and chains.work >= tuning.FAIR_STEPS
        is_last = runs_left < 1 or (is_hopeless and is_fair)
        error = float(np.hypot(quality.noise, quality.bias))
        if is_last or error <= tolerance:
            found, error = _judged(chains, draws, quality, tolerance)
            if is_last or not found.weighted.failure or found.weighted.is_too_narrow():
                return found
        needed = 1.15 * (error / tolerance) ** 2
        if quality.bias > tolerance / 2 and not is_strict:
            chains.acceptance = min(1 - (1 - chains.acceptance) / 2.5, tuning.MAX_ACCEPTANCE)
            chains.adapt(draws)
            spent, draws = spent + length, chains.run(length)
        elif needed > 6 and runs_left > 4:
            chains.adapt(draws)
            spent, draws = spent + length, chains.run(2 * length)
        else:
            draws = chains.run(int(length * min(max(needed - 1, 0.25), runs_left)), draws)


def _judged(
    chains: Chains, draws: Draws, quality: _Quality, tolerance: float
) -> tuple[Sample, float]:
    """The sample, with its `failure` if the draws do not suffice, and its largest error."""
    (r_hat, size, spread_size, bias), weighted = quality, _rows(chains, draws)
    efficiency = min(min(size, spread_size) / len(weighted.log_weights), 1)
    weighted = judged(replace(weighted, bias=(0.0, bias), efficiency=efficiency), tolerance)
    error, subject = max((np.hypot(quality.noise, bias), "a coordinate"), weighted.worst())
    failure = weighted.failure
    if r_hat > tuning.MAX_R_HAT:
        failure = f"the chains disagree (R-hat {r_hat:.3g}), as they do between several modes"
    elif error > tolerance and bias > tolerance / 2:
        failure = f"{draws.divergences} of {draws.transitions} trajectories diverged"
    elif error > tolerance:
        failure = f"the error of {subject} is still {error:.3g} sds"
    diagnostics = {"effective_draws": size, "r_hat": r_hat, "divergences": draws.divergences}
    return Sample(chains, draws, replace(weighted, failure=failure), diagnostics), error


def mixing(scores: np.ndarray) -> tuple[float, float]:
    """The largest split R-hat of ``(draws, chains, dimension)``, and the least effective size.

    Both compare the means of half chains with the spread within them.
    """
    half = len(scores) // 2
    halves = scores[len(scores) % 2 :].reshape(2, half, *scores.shape[1:])
    within, between = halves.var(1, ddof=1).mean((0, 1)), halves.mean(1).var((0, 1), ddof=1)
    total = within * (half - 1) / half + between
    r_hat, size = np.sqrt(total / within), 2 * scores.shape[1] * total / between
    return float(np.nan_to_num(r_hat, nan=np.inf).max()), float(np.nan_to_num(size, nan=1).min())


def _rows(chains: Chains, draws: Draws) -> WeightedRows:
    """The draws as joint particles, in which each half of a chain is a replicate."""
    scores, values = (x[len(x) % 2 :].swapaxes(0, 1) for x in (draws.scores, draws.values))
    points = chains.log_density.points(scores.reshape(-1, scores.shape[2]))
    particles = JointParticles.of(points, values.ravel(), 2 * chains.count, chains.rng)
    return weigh(chains.log_density.density, particles, log_weights=np.zeros(len(points)))
