"""Joint particles of the global latents: drawn and adapted until they suffice."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from aeppl_sigma.errors import ModelError
from aeppl_sigma.inference.density.density import Density, power_of_two
from aeppl_sigma.inference.density.loops import arrays, choose, repeat, require, when, xp
from aeppl_sigma.inference.estimates.averages import JointParticles
from aeppl_sigma.inference.estimates.weighted import (
    DEFAULT_TOLERANCE,
    UNDEFINED,
    WeightedRows,
    weigh,
)
from aeppl_sigma.inference.estimates.weights import effective_size, normalised
from aeppl_sigma.inference.particles import tuning
from aeppl_sigma.inference.particles.budget import Budget
from aeppl_sigma.inference.particles.proposal import GROWTH, Mixture

import numpy as np

_STAGE_ROWS, _STAGE_ENTRIES = 1024, 1 << 27
"""A stage weighs so many points at a time, and holds at most so many whitened coordinates."""


def shortfall(weighted: WeightedRows, tolerance: float) -> float:
    """By what factor there are too few rows. Errors count only with many effective ones."""
    weights = normalised(np, weighted.log_weights)
    is_even = weighted.layout.dimension <= 2 or weights.max() < tuning.EVEN * (weights @ weights)
    needed = (0.1 if is_even else 0.5) / max(tolerance, DEFAULT_TOLERANCE) ** 2
    # The bias of local particles is still to be added.
    room = 0.85 if weighted.layout.locals else 0.99
    errors = (weighted.worst()[0] / (room * tolerance)) ** 2
    return max(errors, needed * (weights @ weights), weights.max() * np.sqrt(needed) * 3)


def towards_tails(weighted: WeightedRows) -> Mixture:
    """The rows' proposal, refitted with more weight on rows far from the mean."""
    points, weights = weighted.particles.points, normalised(np, weighted.log_weights)
    offsets = points - weights @ points
    distances = (offsets**2 / (weights @ offsets**2 + 1e-300)).mean(1)
    assert isinstance(weighted.proposal, Mixture)
    return weighted.proposal.refitted(points, weighted.log_weights + np.log1p(distances), GROWTH)


@dataclass(eq=False)
class AdaptiveSampler:
    """Adaptive importance sampling of one density."""

    density: Density
    budget: Budget
    rng: np.random.Generator
    _overhead: float = 0

    @property
    def _affordable(self) -> float:
        return self.budget.rows(self.density, self._overhead)

    def _rows(self, proposal: Mixture, count: int, copies: int) -> WeightedRows:
        self._overhead = proposal.cost
        self.density.work += count * copies * proposal.cost
        rows = JointParticles.of(*proposal.draw(count, copies, self.rng), copies, self.rng)
        weighted = weigh(self.density, rows, proposal)
        if not weighted.estimates:
            return weighted
        # Even replicates can all lack the one row that a wide component seldom lands well.
        return replace(weighted, bias=(0.7 * normalised(np, weighted.log_weights).max(),) * 2)

    def sample(
        self,
        proposal: Mixture,
        tolerance: float,
        fixed_rows: int | None,
        outgrown: Callable[[WeightedRows], bool] | None,
    ) -> WeightedRows:
        """Draw rows, refit the proposal and draw more, until the errors are small enough.

        With windows, it ends early once the posterior has `outgrown` them.
        """
        layout, dimension, first = self.density.layout, self.density.dimension, proposal
        cost = self.density.row_work + proposal.cost
        # A count may run along a ridge of two or three latents, whose tail takes more rows to show.
        limits = [1, 1] if outgrown and dimension <= 3 else [3, 5, 8]
        least = tuning.FIRST_ROWS[np.searchsorted(limits, dimension)]
        # Where tails need components of their own, the least rows seldom suffice.
        work = tuning.FIRST_WORK * (len(proposal.shares) - proposal.fixed) ** (dimension > 3)
        usual = max(power_of_two(min(work / cost, 2048 if dimension > 1 else 512)), least)
        total = fixed_rows or min(power_of_two(max(self._affordable / 16, 256)), usual)
        adapted = False
        while True:
            replicates = 8 if total <= 512 and not layout.locals else 16
            count = max(total // replicates, 4 * len(proposal.shares))
            weighted, total = self._rows(proposal, count, replicates), count * replicates
            if not weighted.estimates:
                return weighted
            largest = normalised(np, weighted.log_weights).max()
            if adapted and (fixed_rows or (outgrown and outgrown(weighted))):
                return weighted
            lack = shortfall(weighted, tolerance)
            # An sd depends on farther tails than a mean, and may not even exist: so try a while.
            most = min(tuning.SD_ROWS, tuning.SD_CELLS / (layout.cells + proposal.cost))
            if lack <= 1 and not fixed_rows and 4 * total <= most:
                lack = (weighted.sd_error() / tuning.SD_ERROR) ** 2
            projected = max(lack * adapted, 2) * total
            if lack <= 1:
                return weighted
            if self.budget.gives_way(self.density, projected, proposal.cost):
                # After a narrow miss, more replicates cost less than another engine.
                lack = shortfall(weighted, tolerance)
                if lack > 3 or weighted.worst()[0] < 0.95 * tolerance or not self.budget.limit:
                    return weighted
                more = self._rows(proposal, count, int(replicates * max(lack - 1, 0.5)))
                return weighted.pooled(more) if more.estimates else weighted
            # Many components take many points to fit, and start out fitting well.
            enough = 0.4 if len(proposal.shares) < 48 else 0.15
            if not (is_even := weighted.effective_size >= enough * total):
                proposal = self._adapt(weighted, 3 if adapted else 12, first)
            elif (outgrown or largest * weighted.effective_size > tuning.EVEN) and (
                _has_room(proposal, first)
            ):
                # Even weights and a large error: it rests on a tail that rows miss.
                proposal = towards_tails(weighted).anchored(first)
            if not fixed_rows and (adapted or is_even):
                room = self._affordable
                if room < 2 * total or (lack * total > 30 * room and total > room / 16):
                    return weighted
                total = power_of_two(min(total * np.clip(1.4 * lack, 2, 8), room))
            adapted = True

    def _adapt(self, weighted: WeightedRows, rounds: int, first: Mixture) -> Mixture:
        """The most efficient of up to `rounds` proposals, each fitted to the last one's draws."""
        density, proposal = self.density, weighted.proposal
        assert isinstance(proposal, Mixture)
        points, log_weights = weighted.particles.points, weighted.log_weights
        count, most = len(points), self.budget.rows(density) / 6
        if is_staged := density.backend.has_stages:
            # Most proposals and numbers of points share a program.
            slots = max(power_of_two(2 * len(first.shares) - 1), 16)
            free = slots + tuning.MORE_COMPONENTS + GROWTH
            proposal, first = proposal.padded(free, slots + 2), first.padded(slots, slots + 2)
            wanted = _wanted(max(2 * count - 1, 4096), density.dimension, free)
            length = power_of_two(min(wanted, _STAGE_ENTRIES / proposal.centres.size))
            rows, most = np.resize(np.argsort(-log_weights), length), min(most, length)
            log_weights = np.where(np.arange(length) < count, log_weights[rows], -np.inf)
            points = points[rows]
        score = effective_size(np, weighted.log_weights) / count
        counts = np.int64(rounds), np.int64(count)
        start = _Round(*counts, proposal, points, log_weights, proposal, score)
        found = density.run(
            _adapted, start, first, np.r_[most, self.budget.left(density)], self.rng
        )
        best, rows, overhead = density.backend.fetch(found)
        density.work += float(overhead)
        if is_staged:
            density.count(int(rows))
            best = best.trimmed()
        self._overhead = best.cost
        return best


class _Round(NamedTuple):
    """The state of an adaptation, with so many rounds `left`.

    The first `count` of the `points` are the draws of `proposal`. The efficiency of the `best`
    proposal is its `score`, which has hardly risen for so many `stale` rounds.
    """

    left: Any
    count: Any
    proposal: Mixture
    points: Any
    log_weights: Any
    best: Mixture
    score: Any
    stale: Any = np.int64(0)
    rows: Any = np.int64(0)
    overhead: Any = 0.0


def _adapted(density: Density, start: _Round, first: Mixture, limits: Any, rng: Any) -> Any:
    """The best proposal, the rows that were weighed, and the work on proposals. It is a stage.

    The `limits` are the most points of a round, and what `Budget.left` gives.
    """
    (most, budget, limit), few, began = limits, 4 * density.dimension, density.work
    traced, row_work = density.backend.traced, density.row_work

    def step(old: _Round) -> _Round:
        grows = (old.stale > 0) & (effective_size(xp, old.log_weights) > few)
        grows &= _has_room(old.proposal, first)
        new = old.proposal.refitted(old.points, old.log_weights, GROWTH * grows).anchored(first)
        overhead = old.overhead + 2 * old.count * (cost := new.cost)
        spent = overhead + (old.rows * density.layout.cells if traced else density.work - began)
        affordable = xp.minimum((budget - spent) / (row_work + old.proposal.cost) / 6, most)
        wanted = _wanted(old.count, density.dimension, new.free.components)
        count = 1 << (xp.frexp(xp.minimum(wanted, affordable).clip(1))[1].astype(int) - 1)
        count *= (count >= 4 * few) & (spent + 4 * count * (row_work + 3 * cost) <= limit)
        draws = partial(_weighed, density, new, count, len(old.points), rng)
        points, log_weights = when(count > 0, draws, (old.points, old.log_weights - np.inf))
        is_live = log_weights.max() > -np.inf
        efficiency = when(is_live, lambda: effective_size(xp, log_weights) / count, 0.0)
        stale = choose(efficiency > 1.25 * old.score, 0, old.stale + 1)
        # While few points carry the weight, the proposal is still on its way.
        is_best = is_live & ((efficiency > old.score) | (old.score * count < few))
        score, best = choose(is_best, efficiency, old.score), new if traced or is_best else old.best
        if traced:
            best = new.mapped(partial(choose, is_best), old.best, fixed=new.fixed)
        is_done = ~is_live | (score > 0.5) | ((stale >= 4) & (score * count > few))
        left, counters = (old.left - 1) * ~is_done, (old.rows + count, overhead + count * cost)
        return _Round(left, count, new, points, log_weights, best, score, stale, *counters)

    end = density.backend.loop_while(lambda state: state.left > 0, step, start)
    return end.best, end.rows, end.overhead


def _wanted(count: Any, dimension: int, free: Any) -> Any:
    """How many points a mixture of `free` components is fitted to, and at least `count`."""
    return xp.maximum(xp.maximum(count, 24 * dimension * (free + 2)), max(512, 6 * dimension**2))


def _weighed(density: Density, proposal: Mixture, count: Any, length: int, rng: Any) -> Any:
    """`count` draws and their log weights. A stage fills them to `length` with rows of none."""
    points, log_proposal = proposal.draw(count, 1, rng, length)
    size = min(density.chunk_size(), _STAGE_ROWS, length) if density.backend.traced else len(points)
    count = xp.maximum(count, proposal.components)

    def step(start: Any, levels: Any) -> tuple[Any, ...]:
        own = density.log_density(arrays.slice(points, 0, start, size))
        return start + size < count, start + size, arrays.insert(levels, own, 0, start)

    levels = repeat(step, 0, xp.zeros(len(points)))[1]
    log_weights = xp.where(np.arange(len(points)) < count, levels - log_proposal, -np.inf)
    require((~(log_weights < np.inf)).sum() <= 0.1 * count, ModelError(UNDEFINED))
    return points, xp.where(log_weights < np.inf, log_weights, -np.inf)


def _has_room(proposal: Mixture, first: Mixture) -> Any:
    """Whether `proposal` may get more components."""
    return proposal.free.components < first.components + tuning.MORE_COMPONENTS
