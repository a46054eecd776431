"""Refines the lattice of a model until its errors are small enough, and measures them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from aeppl_sigma.errors import NotConverged, TooLarge
from aeppl_sigma.inference.density.automorphisms import find_symmetry, is_symmetric
from aeppl_sigma.inference.density.backends import Host
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.density.impossible import impossible
from aeppl_sigma.inference.density.mesh import Mesh
from aeppl_sigma.inference.density.planner import Design
from aeppl_sigma.inference.density.predictor import Predictor
from aeppl_sigma.inference.density.windows import Windows
from aeppl_sigma.inference.estimates.averages import JointParticles
from aeppl_sigma.inference.estimates.weighted import (
    DEFAULT_TOLERANCE,
    WeightedRows,
    defined,
    judged,
    largest_share,
    weigh,
)
from aeppl_sigma.inference.estimates.weights import normalised, resample, tempered
from aeppl_sigma.inference.particles import tuning
from aeppl_sigma.inference.particles.adaptive import AdaptiveSampler, shortfall
from aeppl_sigma.inference.particles.budget import Budget
from aeppl_sigma.inference.particles.folded import Folded, Labelling
from aeppl_sigma.inference.particles.modes import Mode, scatter
from aeppl_sigma.inference.particles.proposal import Mixture, quasi_random
from aeppl_sigma.inference.particles.search import ModeSearch
from aeppl_sigma.inference.particles.survey import require_room_for_particles, survey

import numpy as np


class Solver:
    """One run of the particle engine on a design.

    Without a `tolerance` it keeps to the design's number of particles, and only measures errors.
    It looks for modes from `hints` too, the rows of an engine that failed. It ends with a
    failure as soon as it foresees more than `work` cells, unless it has found separate modes.
    """

    def __init__(
        self,
        design: Design,
        values: Sequence[Any],
        backend: Host,
        seed: int,
        tolerance: float | None = None,
        hints: WeightedRows | None = None,
        work: float | None = None,
    ) -> None:
        self.design, self.values, self.backend = design, values, backend
        self.refines, self.tolerance = tolerance is not None, tolerance or DEFAULT_TOLERANCE
        self.rng, self.particles = np.random.default_rng(seed), design.planning.particles
        self.windows = Windows.around_prior(design, values)
        self.modes: list[Mode] = []
        self._hints = hints
        self._kept: tuple[Mixture, Predictor | None] | None = None
        self._labelling: Labelling | None = None
        self._meshes: Sequence[Mesh] | None = None
        self._may_fold, self._may_survey, self._lacks_memory = True, self.refines, False
        self._budget = Budget(self.tolerance, work)

    def solve(self) -> WeightedRows:
        """Grow windows and grids until they hold the posterior, and the rows until they suffice."""
        while True:
            density = self._density(self.particles)
            kept, self._kept = self._kept, None
            if kept:
                proposal, density.predictor = kept
                weighted = self._sampled(density, proposal, 0)
            elif density.dimension:
                weighted = self._with_global_latents(density)
            else:
                grids = 16 if density.layout.locals else 1
                particles = JointParticles.of(np.empty((grids, 0)), 0.0, grids, self.rng)
                weighted = self._checked(density, weigh(density, particles))
            if weighted is not None:
                return self._judged(weighted)

    def needs_meshes(self) -> bool:
        """Survey the local latents before any search, at the best of a few points of the prior."""
        density, points = self._density(self.particles), np.empty((1, 0))
        if density.dimension:
            points = scatter(np, *density.prior(), 4, self.rng)
            points = points[[np.nan_to_num(density.log_density(points), nan=-np.inf).argmax()]]
        return self._survey(density, points)

    def density_for(self, points: np.ndarray) -> Density:
        """A density whose lattice is wide and fine enough in each of these rows."""
        self._may_survey = False
        while True:
            density = self._density(self.particles)
            levels = defined(density.log_density(points))
            if levels.min() == -np.inf:
                self._look_further(density, f" in draw {levels.argmin()}")
            elif not density.layout.locals and not self.windows.cut:
                return density
            elif weighted := self._checked(
                density, weigh(density, JointParticles.of(points, levels, 1, self.rng))
            ):
                if max(weighted.bias) > self.tolerance and self.refines:
                    raise NotConverged("The particles cannot resolve the continuous latents.")
                return density

    def _density(self, particles: int) -> Density:
        layout = self.design.layout(self.windows.states, particles)
        require_room_for_particles(layout)
        density = Density(layout, self.values, self.backend, meshes=self._meshes)
        density.grids = density.new_grids(self.rng)
        self._budget.charge(density)
        return density

    def _checked(self, density: Density, weighted: WeightedRows) -> WeightedRows | None:
        """`weighted` with its bias; or None, once the next lattice has been made wider or finer."""
        if weighted.log_weights.max() == -np.inf:
            self._look_further(density)
            return None
        if cut := self._bias_of_cut(weighted):
            weighted = replace(weighted, bias=cut)
        elif self.windows.grow(
            density.layout, weighted.evidence[0], weighted.state_probs, point=weighted.best_row
        ):
            return None
        if not density.layout.locals:
            return weighted
        if self._may_survey and self._survey(density, self._some_points(weighted)):
            return None
        bias = self._bias(density, weighted)
        weighted = replace(weighted, bias=(weighted.bias[0] + bias[0], weighted.bias[1] + bias[1]))
        own = [2 * max(bias)] if density.dimension else [weighted.worst()[0], weighted.sd_error()]
        if not (self.refines and max(own) > self.tolerance):
            return weighted
        # An error that outlasts a refinement of a plate comes from kinks, which slow chains too.
        is_kinked = density.layout.local_axes == 1 and not self._meshes
        is_kinked &= self.particles > self.design.planning.particles and bias[1] < tuning.SOUND
        if is_kinked and density.dimension <= tuning.KINKED_DIMENSIONS:
            self._budget.limit = np.inf
        if not self._can_refine(density):
            return weighted
        if self._meshes and density.dimension:
            self._survey(density, self._some_points(weighted))
            return None
        self.particles *= 2
        if is_kinked and len(self.modes) == 1 and isinstance(weighted.proposal, Mixture):
            self._kept = weighted.proposal, density.predictor
        return None

    def _some_points(self, weighted: WeightedRows) -> np.ndarray:
        """A few of the rows, also from their tails; and the modes, where a poor fit leaves none."""
        count = 3 if weighted.layout.dimension else 1
        weights = tempered(np, weighted.log_weights, count)
        rows = weighted.particles.points[np.unique(resample(weights, count, self.rng))]
        return np.vstack([rows, *(mode.point for mode in self.modes[: tuning.SURVEY_MODES])])

    def _survey(self, density: Density, points: np.ndarray) -> bool:
        """Take the meshes that these rows need, with more particles. True if they need any."""
        self._may_survey, meshes = False, survey(self.design, density, points, self.rng)
        if meshes:
            self.modes = self.modes if self._meshes else []
            self._meshes, self.particles = meshes, 2 * self.particles
            self._budget.limit = np.inf  # gradient chains do not cross between local modes
        return bool(meshes)

    def _bias_of_cut(self, weighted: WeightedRows) -> tuple[float, float] | None:
        """What the windows leave out, if that is little and their tails are too long to hold.

        A tail that falls as slowly as a finite variance allows holds four times the outer eighth.
        """
        layout, states, probs = weighted.layout, self.windows.states, weighted.state_probs()
        if not layout.global_sites or layout.dimension < 2 or layout.cells <= tuning.DEAR_ROW:
            return None
        needed = self.windows.needed(probs)
        growing = [len(own) for site, own in states.items() if own != needed[site]]
        if min(growing, default=0) <= tuning.LONG_WINDOW:
            return None
        lost, shift = 0.0, 0.0
        for site in self.windows.cut:
            mass = 4 * np.add(*self.windows.edge_masses(site, probs[site]))
            lost = max(lost, float(np.max(mass, initial=0)))
            shift = max(shift, largest_share(mass * len(states[site]), weighted.estimates[site]))
        return (lost, shift) if max(lost, shift) < self.tolerance / 2 else None

    def _is_outgrown(self, weighted: WeightedRows) -> bool:
        needed = self.windows.needed(weighted.state_probs())
        return needed != self.windows.states and not self._bias_of_cut(weighted)

    def _can_refine(self, density: Density) -> bool:
        if 2 * self.particles > tuning.MAX_LOCAL_PARTICLES:
            return False
        try:
            finer = self.design.layout(self.windows.states, 2 * self.particles)
            require_room_for_particles(finer)
            ratio = finer.cells / density.layout.cells
        except TooLarge:
            self._lacks_memory = True
            return False
        rows = 500 if density.dimension else 10
        if self._budget.gives_way(density, rows * ratio):
            return False
        affordable = self._budget.rows(density) > rows * ratio
        return affordable and finer.cells * rows < 2 * tuning.BUDGET_CELLS

    def _look_further(self, density: Density, where: str = "") -> None:
        """Nothing on this lattice is possible: try a wider or finer one, or else say so."""
        if self.windows.grow(density.layout, -np.inf, dict):
            return
        if not (density.layout.locals and self.particles < 1024 and self._can_refine(density)):
            raise impossible(self.design.core, self.values, where)
        self.particles *= 2

    def _bias(self, density: Density, weighted: WeightedRows) -> tuple[float, float]:
        """How much twice the local particles change, in a few typical rows."""
        count = 8 if density.dimension else 1
        weights = normalised(np, weighted.log_weights)
        chosen = np.unique(weights.cumsum().searchsorted((np.arange(count) + 0.5) / count))
        points = weighted.particles.points[chosen]
        coarse = weighted
        if density.dimension:
            coarse = weigh(density, JointParticles.of(points, 0.0, 1, self.rng))
        try:
            other = self._density(2 * self.particles)
            other.layout.cells  # noqa: B018  (plans it, which may refuse)
        except TooLarge:
            self._lacks_memory = True
            other = self._density(self.particles // 2)
        other.start_chains_from(points[0])
        other.predictor = density.predictor if self.particles > 32 else None
        levels: Any = coarse.log_weights if density.dimension else coarse.evidence[0]
        if not np.isfinite(levels).all():
            return np.inf, np.inf
        fine = weigh(other, JointParticles.of(points, levels, 1, self.rng))
        if density.dimension:
            coarse = weigh(density, replace(coarse.particles, log_proposal=levels))
        if not fine.estimates:
            return np.inf, np.inf
        shifts = [0.0]
        for site, estimate in fine.estimates.items():
            old = coarse.estimates[site]
            gap = np.maximum(abs(estimate.mean - old.mean), abs(estimate.sd - old.sd) / 3)
            if site not in self.design.global_sites or len(weighted.log_weights) > len(chosen):
                shifts.append(largest_share(gap, weighted.estimates[site]))
        return float(np.sqrt(np.mean(fine.log_weights**2))), max(shifts)

    def _with_global_latents(self, density: Density) -> WeightedRows | None:
        # On a line, the search finds a mode's mirror image anyway.
        is_first = self._may_fold and not self.modes and density.dimension > 1
        if is_first and (symmetry := find_symmetry(density)):
            self._labelling = Labelling(symmetry)
        search = ModeSearch(density, self._budget, self.rng, self._labelling)
        self.modes, missed = search.find_modes(self.modes, self._hints, scans=True)
        if self._labelling and self._labelling.is_broken:
            return self._without_symmetry(density)
        if not self.modes:
            self._look_further(density)
            return None
        if len(self.modes) > 1:  # rounding feigns modes, and no number of rows would resolve them
            latents = density.layout.global_latents(self.values, self.modes[0].point[None])
            self.design.check_rounding(self.values, latents=latents)
        density.start_chains_from(self.modes[0].point)
        alone = all(mode.log_mass < self.modes[0].log_mass - 5 for mode in self.modes[1:])
        if missed > self.tolerance / 2:
            self._budget.limit = 0  # no number of rows would mend that
        elif not alone and density.dimension <= tuning.LATTICE_DIMENSIONS:
            self._budget.limit = np.inf
        proposal = search.first_proposal(self.modes)
        if isinstance(proposal, Folded) and proposal.is_tangled and self._budget.limit:
            return self._without_symmetry(density)
        if density.layout.locals and not self._meshes:
            scores = quasi_random(12 + 12 * density.dimension, density.dimension, 1, self.rng)[0]
            density.predict_around(*proposal.moments(), scores)
        return self._sampled(density, proposal, missed)

    def _sampled(self, density: Density, proposal: Mixture, missed: float) -> WeightedRows | None:
        """Rows from `proposal`, which lacks modes with the `missed` share of the mass."""
        if density.layout.locals or self.windows.cut:
            # A lattice that is too small shows in a few rows already.
            few = JointParticles.of(*proposal.draw(16, 1, self.rng), 1, self.rng)
            trial = weigh(density, few, proposal)
            if trial.estimates and self._checked(density, trial) is None:
                return None
        rows = None if self.refines else 16 * self.particles * min(density.dimension, 8)
        outgrown = self._is_outgrown if self.windows.cut else None
        sampler = AdaptiveSampler(density, self._budget, self.rng)
        sampled = sampler.sample(proposal, self.tolerance, rows, outgrown)
        if self._labelling and sampled.estimates:
            draws = sampled.particles.points[
                resample(normalised(np, sampled.log_weights), 64, self.rng)
            ]
            if not is_symmetric(density, draws, self._labelling.symmetry):
                return self._without_symmetry(density)
        weighted = self._checked(density, sampled)
        if weighted is None or not missed:
            return weighted
        failure = "the posterior has more modes than could be found"
        bias = weighted.bias[0] + missed, weighted.bias[1] + missed
        return replace(
            weighted, bias=bias, failure=failure if missed > self.tolerance / 2 else None
        )

    def _without_symmetry(self, density: Density) -> WeightedRows | None:
        self._may_fold, self._labelling, self.modes = False, None, []
        return self._with_global_latents(density)

    def _judged(self, weighted: WeightedRows) -> WeightedRows:
        """`weighted` with the floor under its errors, and the reason if they are too large."""
        weighted = judged(weighted, self.tolerance)
        if weighted.exact or weighted.failure or not self.refines:
            return weighted
        (error, subject), failure = weighted.worst(), None
        if error > self.tolerance:
            failure = f"the error of {subject} is {error:.3g}, and the tolerance {self.tolerance}"
            failure += "; finer particles need more `memory`" * self._lacks_memory
        elif weighted.layout.dimension and shortfall(weighted, self.tolerance) > 1.5:
            failure = f"the joint particles are worth only {weighted.effective_size:.0f} draws"
        return replace(weighted, failure=failure) if failure else weighted
