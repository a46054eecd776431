"""Runs chains until their errors are small enough, and judges whether they can be trusted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from aeppl_sigma.inference.density.backends import Host
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.density.impossible import impossible
from aeppl_sigma.inference.density.planner import Design
from aeppl_sigma.inference.density.windows import Windows
from aeppl_sigma.inference.estimates.averages import JointParticles
from aeppl_sigma.inference.estimates.weighted import WeightedRows, judged, weigh
from aeppl_sigma.inference.sampler.chains import Chains, Draws
from aeppl_sigma.inference.sampler.start import find_start

import numpy as np

_CHAINS, _CHEAP_CHAINS, _CHEAP_CELLS = 16, 32, 3e3
"""Where a row is less work than that, Python's share of a step pays for more chains."""

_WARM_UP = (12, 24, 40)
"""The transitions before each adaptation."""

_FIRST_LENGTH, _MAX_LENGTH = 64, 4096
"""The transitions of a chain after warm-up: at first, and at most, at the default tolerance."""

_BIAS_OF_DIVERGENCES = 10
"""The error in sds that is stated, over the share of trajectories that diverged."""

_STRICTEST = 0.99
"""Divergences raise the probability of accepting up to this."""


@dataclass(frozen=True)
class Sample:
    """Chains that have finished, their last `draws`, and those as rows of equal weight."""

    chains: Chains
    draws: Draws
    weighted: WeightedRows
    r_hat: float


def sample(
    design: Design, values: Sequence[Any], backend: Host, seed: int, tolerance: float, advance: Any
) -> Sample:
    """Draws whose errors meet `tolerance`, or else that name their `failure`."""
    windows, rng = Windows.around_prior(design, values), np.random.default_rng(seed)
    while True:
        density = Density(design.layout(windows.states), values, backend)
        density.advance, layout = advance, density.layout
        count = _CHEAP_CHAINS if layout.cells < _CHEAP_CELLS else _CHAINS
        with np.errstate(all="ignore"):
            if (start := find_start(density, count, rng)) is None:
                if windows.grow(layout, -np.inf, dict):
                    continue
                raise impossible(design.core, values)
            chains = Chains(density, start, rng)
            draws = _warm_up(chains)
            if windows.cut and windows.hold(_rows(chains, draws).state_probs()):
                continue
            found = _sample(chains, tolerance)
        if not windows.grow(layout, 0.0, found.weighted.state_probs):
            density.advance = None
            return found


def _warm_up(chains: Chains) -> Draws:
    chains.tune_step()
    for length in _WARM_UP:
        chains.adapt(chains.run(length))
    return chains.run(1)


def _sample(chains: Chains, tolerance: float) -> Sample:
    """Runs get longer until they suffice. One that is far from that only serves to adapt."""
    most = _MAX_LENGTH * max((0.03 / tolerance) ** 2, 1)
    draws, spent = chains.run(_FIRST_LENGTH), 0
    while True:
        length = draws.transitions // chains.count
        bias = _BIAS_OF_DIVERGENCES * draws.divergences / draws.transitions
        r_hat, size = mixing(draws.scores)
        # An sd takes fewer draws than a mean, but chains that swing to and fro may give none.
        size = min(size, 3 * mixing(np.abs(draws.scores - draws.scores.mean((0, 1))))[1])
        error, subject = np.hypot(size**-0.5, bias), None
        hopeless = spent + 2 * length > most or (spent >= most / 16 and r_hat > 1.5)
        if error <= tolerance or hopeless:
            weighted = replace(_rows(chains, draws), bias=(0.0, bias))
            weighted = replace(weighted, efficiency=min(size / len(weighted.log_weights), 1))
            weighted = judged(weighted, tolerance)
            error, subject = max((error, "a coordinate"), weighted.worst())
            if error <= tolerance or hopeless or weighted.failure:
                failure = weighted.failure
                if error > tolerance:
                    failure = _failure(draws, r_hat, bias > tolerance / 2, subject, error)
                return Sample(chains, draws, replace(weighted, failure=failure), r_hat)
        needed = int(1.15 * length * (error / tolerance) ** 2)
        diverges = bias > tolerance / 2 and chains.acceptance < _STRICTEST
        if diverges or needed > 6 * length:
            if diverges:
                chains.acceptance = min(1 - (1 - chains.acceptance) / 2.5, _STRICTEST)
            chains.adapt(draws)
            spent, draws = spent + length, chains.run(length if diverges else 2 * length)
        else:
            draws = draws.followed_by(chains.run(max(needed - length, length // 4)))


def mixing(scores: np.ndarray) -> tuple[float, float]:
    """The largest split R-hat of ``(draws, chains, dimension)``, and the least effective size.

    Both compare the means of half chains with the spread within them.
    """
    half = len(scores) // 2
    halves = np.concatenate([scores[:half], scores[len(scores) - half :]], 1)
    within, between = halves.var(0, ddof=1).mean(0), halves.mean(0).var(0, ddof=1)
    total = within * (half - 1) / half + between
    r_hat, size = np.sqrt(total / within), halves.shape[1] * total / between
    return float(np.nan_to_num(r_hat, nan=np.inf).max()), float(np.nan_to_num(size, nan=1).min())


def _rows(chains: Chains, draws: Draws) -> WeightedRows:
    """The draws as joint particles, in which each half of a chain is a replicate."""
    halves = min(len(draws.scores), 2)
    scores = draws.scores[len(draws.scores) % halves :].swapaxes(0, 1)
    points = chains.log_density.points(scores.reshape(-1, scores.shape[2]))
    particles = JointParticles.of(points, 0.0, halves * chains.count, chains.rng)
    return weigh(chains.log_density.density, particles, log_weights=np.zeros(len(points)))


def _failure(draws: Draws, r_hat: float, diverges: bool, subject: Any, error: float) -> str:
    if r_hat > 1.1:
        return f"the chains disagree (R-hat {r_hat:.3g}), as they do where there are several modes"
    if diverges:
        return f"{draws.divergences} of {draws.transitions} trajectories diverged"
    return f"the error of {subject} is still {error:.3g} sds"
