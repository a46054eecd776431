"""Searches for all the modes of the global latents, in rounds that grow while there is doubt."""

from dataclasses import dataclass, replace

from aeppl_sigma.inference.density.density import Density, power_of_two
from aeppl_sigma.inference.estimates.weighted import WeightedRows, defined
from aeppl_sigma.inference.estimates.weights import normalised
from aeppl_sigma.inference.particles import tuning
from aeppl_sigma.inference.particles.budget import Budget
from aeppl_sigma.inference.particles.folded import Folded, Labelling
from aeppl_sigma.inference.particles.modes import (
    Mode,
    Race,
    basins,
    bfgs,
    importances,
    merge_modes,
    nearest_modes,
    plateau_components,
    ridge_components,
    scatter,
    tail_components,
)
from aeppl_sigma.inference.particles.proposal import Mixture
from aeppl_sigma.inference.particles.scans import scan_around, scan_prior

import numpy as np


@dataclass(eq=False)
class ModeSearch:
    """BFGS from scattered starts, from the peaks of scans, and from crosses of the modes found."""

    density: Density
    budget: Budget
    rng: np.random.Generator
    labelling: Labelling | None = None

    def __post_init__(self) -> None:
        self.centre, self.spread = self.density.prior()
        # The last scans' peaks, and how many searches have reached a maximum of any height.
        self._peaks, self._ends = np.empty((0, len(self.centre))), 0
        # Every point that a search passed, and its log density.
        self._trail = [(self._peaks, np.empty(0))]

    def _starts(self, count: int) -> np.ndarray:
        """Pairs on opposite sides of the prior's centre, which a change of sign or order swaps."""
        if self.labelling:  # a start's mirror image could be the same start again
            return scatter(np, self.centre, self.spread, count, self.rng)
        half = scatter(np, self.centre, self.spread, (count + 1) // 2, self.rng)
        return np.stack([half, 2 * self.centre - half], 1).reshape(-1, len(self.centre))[:count]

    def find_modes(
        self, known: list[Mode], hints: WeightedRows | None = None, scans: bool = False
    ) -> tuple[list[Mode], float]:
        """Search until every mode that matters was reached twice, also from `known` and `hints`.

        With `scans`, the peaks of those are starts too. Also gives the share of the mass that is
        probably in modes which were not found.
        """
        layout, dimension, began = self.density.layout, len(self.centre), self.density.work
        few = int(np.clip(tuning.FIRST_STARTS / np.sqrt(self.density.row_work + 100), 8, 64))
        if known:
            starts = np.vstack([m.point for m in known for _ in range(min(m.visits, 2))])
            starts = np.vstack([starts, self._starts(2)])
        else:
            # On a line, a scan sees more than searches would.
            is_line = dimension == 1 and not layout.locals
            starts = self._starts(0 if is_line else min(few, 6 * dimension) if scans else few)
            if hints:
                starts = np.concatenate([starts, hints.as_starts(layout, self._starts(few))])
        modes, scans = self._climbed([], starts), (scans and not known) or not len(starts)
        for effort in tuning.EFFORTS:
            is_cut, before = False, modes
            if scans or not modes:
                modes, is_cut = self._scanned(modes, effort, effort * few)
            matters = importances(modes) > -tuning.UNIMPORTANT_MODE
            kept = [mode for i, mode in enumerate(modes) if matters[i] or i < 4]
            missed = self._unsure(kept)
            is_alone = len(modes) == 1 and not is_cut and 3 * modes[0].visits >= self._ends
            # In few dimensions no other engine does better. A poor fit of locals may feign modes.
            if not is_alone and dimension <= tuning.LATTICE_DIMENSIONS and not layout.locals:
                self.budget.limit = np.inf
            # Where there are two modes there may be a third, and past a new best one a better.
            is_new = before and modes[0].log_mass > before[0].log_mass + 1
            is_plain = known or (not is_new and (is_alone or (effort > 1 and not is_cut)))
            is_dear = not self.budget.allows(8 * (self.density.work - began))
            if (missed < 0.005 and is_plain) or (modes and is_dear) or len(kept) > tuning.MAX_MODES:
                break
            if dimension > 1 or layout.locals:
                count = min(2 * effort * few, 512)
                modes = self._climbed(modes, np.vstack([self._starts(count), self._crossed(modes)]))
        return kept[: tuning.MAX_MODES], missed * (missed >= 0.005)

    def _crossed(self, modes: list[Mode]) -> np.ndarray:
        """Starts that combine the moves from one mode to others, as separate causes would."""
        if len(modes) < 3:
            return np.empty((0, len(self.centre)))
        points = np.array([mode.point for mode in modes])
        count, most = min(2 * len(modes) ** 2, 256), min(len(self.centre), len(modes) - 1)
        chosen = self.rng.random((count, len(modes))).argsort(1)[:, : most + 1]
        used = np.arange(most + 1) < self.rng.integers(2, most + 2, (count, 1))
        # Half of them leave from the best mode.
        origins = points[self.rng.integers(len(modes), size=count) * (np.arange(count) % 2)]
        return origins + ((points[chosen] - origins[:, None]) * used[..., None]).sum(1)

    def _climbed(self, modes: list[Mode], starts: np.ndarray) -> list[Mode]:
        """`modes`, and those that searches from `starts` end in."""
        found = starts, np.empty(0), starts
        if len(starts):
            race = Race(self.density, len(starts), modes)
            found = bfgs(self.density, starts, self.spread, race)
            self._trail += race.trail
            self._ends += np.isfinite(found[1]).sum()
            if self.labelling and len((found := self.labelling.aligned(found))[0]):
                gaps = abs(self.density.log_density(found[0]) - found[1])
                self.labelling.is_broken |= bool((gaps > 1)[found[1] > found[1].max() - 5].any())
        return merge_modes(self.density, modes, found)

    def _scanned(self, modes: list[Mode], effort: int, most: int) -> tuple[list[Mode], bool]:
        """`modes`, and those that the `most` highest peaks of scans lead to.

        Also gives whether constraints left the scans few possible points.
        """
        density, dimension = self.density, len(self.centre)
        rows = effort * tuning.SCAN_WORK / (density.row_work + 30 * dimension)
        if not density.layout.locals or not modes:
            rows = max(rows, 64 * max(dimension, 2) * np.sqrt(effort))
        count, peaks, is_cut = power_of_two(min(rows, tuning.MAX_SCAN)), [], False
        if not modes and dimension > 1:  # in many dimensions, few of a lattice's points are sane
            points = self._starts(count)
            peaks.append((points, defined(density.log_density(points))))
        if count >= 8**dimension:
            count = min(count // 2, 2048 * effort**2) if dimension == 1 else count
            # Far beyond the prior, with small values too if that is vague; then within it.
            wide = np.minimum(self.spread, 1), tuning.SCAN_REACH * self.spread
            near = [(self.spread, 3 * self.spread)] if effort > 1 and dimension > 1 else []
            for extent in [wide, *near]:
                resolved, own, is_cut = scan_prior(density, self.centre, *extent, count, self.rng)
                modes, peaks = resolved or modes, [*peaks, own]
                self._ends += len(resolved)
        if modes and dimension > 1 and count >= 64 * dimension:
            count = min(count, 512 * dimension * effort) // (around := min(effort, len(modes), 4))
            peaks += [scan_around(density, m, self.spread, count, self.rng) for m in modes[:around]]
        if not peaks:
            return modes, is_cut
        points, values = map(np.concatenate, zip(*peaks))
        best = np.argsort(-values)[: min(4 * most, np.isfinite(values).sum())]
        points, values = points[best], values[best]
        aligned = points
        if self.labelling and self.labelling.around and len(best):
            aligned = self.labelling.symmetry.aligned(points, *self.labelling.around)
        found, self._peaks = basins(density, aligned, values, modes), aligned
        visits = np.bincount(found + 1, minlength=len(modes) + 1)[1:]
        modes = [replace(mode, visits=mode.visits + n) for mode, n in zip(modes, visits)]
        return self._climbed(modes, points[found < 0][:most]), is_cut

    def _unsure(self, modes: list[Mode]) -> float:
        """The share of the mass in modes that were reached once, or that there is no room for.

        By Good and Turing's rule, as much again was never reached. It does not count where the
        proposal's other components would find it.
        """
        if not modes:
            return 1
        masses = normalised(np, np.array([mode.log_mass for mode in modes]))
        lonely = np.array([mode.visits == 1 for mode in modes])
        lonely[tuning.MAX_MODES :] = True
        if lonely.any():
            lonely &= Mixture.around(modes, self.centre, self.spread).exposure(modes) > 4
        return masses[lonely].sum()

    def first_proposal(self, modes: list[Mode]) -> Mixture:
        """A proposal around `modes`, their long tails if they are few, and far ridges."""
        own = nearest_modes(self._peaks, modes)
        tails = plateau_components(self.density, modes[0], self.centre, self.spread)
        for position, mode in enumerate(modes if len(modes) < 7 else []):
            tails += tail_components(self.density, mode, self._peaks[own == position])
        points, values = map(np.concatenate, zip(*self._trail))
        if self.labelling and self.labelling.around and len(points):
            points = self.labelling.symmetry.aligned(points, *self.labelling.around)
        tails += ridge_components(self.density, modes + tails, points, values)
        mixture = Mixture.around(modes + tails, self.centre, self.spread)
        return Folded.of(mixture, self.labelling) if self.labelling else mixture
