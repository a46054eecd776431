"""Joint particles of the global latents: drawn and adapted until they suffice."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from aeppl_sigma.inference.density.density import Density, power_of_two
from aeppl_sigma.inference.estimates.averages import JointParticles
from aeppl_sigma.inference.estimates.weighted import DEFAULT_TOLERANCE, WeightedRows, defined, weigh
from aeppl_sigma.inference.estimates.weights import effective_size, normalised
from aeppl_sigma.inference.particles import tuning
from aeppl_sigma.inference.particles.budget import Budget
from aeppl_sigma.inference.particles.proposal import Mixture

import numpy as np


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
    return weighted.proposal.refitted(points, weighted.log_weights + np.log1p(distances), grow=2)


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

    def _draw(self, proposal: Mixture, count: int, copies: int) -> tuple[np.ndarray, np.ndarray]:
        self._overhead = proposal.cost
        self.density.work += count * copies * proposal.cost
        return proposal.draw(count, copies, self.rng)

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
        usual = np.clip(tuning.FIRST_WORK / cost, least, max(least, 2048 if dimension > 1 else 512))
        total = fixed_rows or power_of_two(np.clip(self._affordable / 16, 256, usual))
        adapted = False
        while True:
            replicates = 8 if total <= 512 and not layout.locals else 16
            count = max(total // replicates, 4 * len(proposal.shares))
            rows = JointParticles.of(*self._draw(proposal, count, replicates), replicates, self.rng)
            weighted, total = weigh(self.density, rows, proposal), count * replicates
            if not weighted.estimates:
                return weighted
            # Even replicates can all lack the one row that a wide component seldom lands well.
            largest = normalised(np, weighted.log_weights).max()
            weighted = replace(weighted, bias=(0.7 * largest, 0.7 * largest))
            if adapted and (fixed_rows or (outgrown and outgrown(weighted))):
                return weighted
            lack = shortfall(weighted, tolerance)
            # An sd depends on farther tails than a mean, and may not even exist: so try a while.
            most = min(tuning.SD_ROWS, tuning.SD_CELLS / (layout.cells + proposal.cost))
            if lack <= 1 and not fixed_rows and 4 * total <= most:
                lack = (weighted.sd_error() / tuning.SD_ERROR) ** 2
            projected = max(lack * adapted, 2) * total
            if lack <= 1 or self.budget.gives_way(self.density, projected, proposal.cost):
                return weighted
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
        proposal, log_weights = weighted.proposal, weighted.log_weights
        assert isinstance(proposal, Mixture)
        points, dimension = weighted.particles.points, self.density.dimension
        few = 4 * dimension
        best, score, stale = proposal, effective_size(np, log_weights) / len(points), 0
        for _ in range(rounds):
            grows = stale and effective_size(np, log_weights) > few and _has_room(proposal, first)
            proposal = proposal.refitted(points, log_weights, 2 if grows else 0).anchored(first)
            self.density.work += 2 * len(points) * proposal.cost
            free = len(proposal.shares) - proposal.fixed
            wanted = max(len(points), 512, 24 * dimension * (free + 2), 6 * dimension**2)
            count = power_of_two(min(wanted, self._affordable / 6))
            if count < 4 * few or self.budget.gives_way(self.density, 4 * count, 3 * proposal.cost):
                break
            points, log_proposal = self._draw(proposal, count, 1)
            log_weights = defined(self.density.log_density(points) - log_proposal)
            if log_weights.max() == -np.inf:
                break
            efficiency = effective_size(np, log_weights) / len(points)
            stale = 0 if efficiency > 1.25 * score else stale + 1
            # While few points carry the weight, the proposal is still on its way.
            if efficiency > score or score * len(points) < few:
                best, score = proposal, efficiency
            if score > 0.5 or (stale >= 4 and score * len(points) > few):
                break
        return best


def _has_room(proposal: Mixture, first: Mixture) -> bool:
    """Whether `proposal` may get more components."""
    return len(proposal.shares) - proposal.fixed < len(first.shares) + tuning.MORE_COMPONENTS
