"""Refines the lattice of a model until its errors are small enough, and measures them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from aeppl_sigma.errors import ImpossibleEvidence, ModelError, NotConverged, TooLarge
from aeppl_sigma.inference.lattice.averages import Estimate, Rows, average, evidence_of
from aeppl_sigma.inference.lattice.backends import Host
from aeppl_sigma.inference.lattice.layout import Layout
from aeppl_sigma.inference.lattice.modes import Mode, climb, merge_modes, scatter
from aeppl_sigma.inference.lattice.moments import moments_of
from aeppl_sigma.inference.lattice.planner import Design
from aeppl_sigma.inference.lattice.proposal import Proposal, effective_size, normalised
from aeppl_sigma.inference.lattice.readouts import LatentStates, MeanAndVariance, Readout
from aeppl_sigma.inference.lattice.target import Target
from aeppl_sigma.inference.methods import Auto, Lattice, Method
from aeppl_sigma.model.ir import Site

import numpy as np

_WORK = 2e10
"""The lattice cells that refinement may visit at the default tolerance, for all but huge rows."""

_ONE_ROW = Rows(np.empty((1, 0)), np.zeros(1), np.zeros(1, int))
_DEFAULT_TOLERANCE = Auto().tolerance
_MAX_ROWS = 1 << 19
_MAX_PARTICLES = 4096
_MAX_STARTS = 2048
_MAX_MODES = 128
_ERROR_FLOOR = 1e-3
"""No smaller error is stated: replicates cannot see the far tails that none of them reaches."""


def first_resolution(method: Method) -> tuple[int, int]:
    """The particles of a local coordinate, and how many times as many a chain gets."""
    return (method.particles, 1) if isinstance(method, Lattice) else (16, 2)


@dataclass(frozen=True)
class Solution:
    """Weighted rows, and what was read off them.

    Attributes
    ----------
    bias
        What a finer local lattice changes: in the log evidence, and in means as a share of the sd.
    failure
        Why the tolerance was not met, if it was not.
    """

    layout: Layout
    resolution: tuple[int, int]
    rows: Rows
    log_weights: np.ndarray
    estimates: dict[Site, Estimate]
    proposal: Proposal | None = None
    bias: tuple[float, float] = (0.0, 0.0)
    failure: str | None = None

    @property
    def exact(self) -> bool:
        return not self.layout.core.continuous

    @property
    def evidence(self) -> tuple[float, float]:
        """The log evidence and its standard error."""
        value, error = evidence_of(self.log_weights, len(self.rows.seeds))
        return value, float(np.hypot(error, self.bias[0]))

    def error_of(self, estimate: Estimate) -> np.ndarray:
        """The standard error of a mean, bias included."""
        if self.exact:
            return estimate.error
        return np.hypot(
            estimate.error, self.bias[1] * np.where(estimate.sd < np.inf, estimate.sd, 0)
        )

    def worst(self) -> tuple[float, str]:
        """The largest error, as `Auto` measures them, and what it is the error of."""
        errors = [(self.evidence[1], "the log evidence")]
        for site, estimate in self.estimates.items():
            errors.append((largest_share(self.error_of(estimate), estimate), repr(site.name)))
        return max(errors)


def largest_share(errors: np.ndarray, estimate: Estimate) -> float:
    """The largest of `errors` as a share of the sd. A state that is all but sure has none."""
    scale = np.maximum(
        estimate.sd, 1e-3 if estimate.states is not None else 1e-9 * abs(estimate.mean)
    )
    with np.errstate(all="ignore"):
        shares = errors / scale
    return float(np.max(shares, initial=0, where=np.isfinite(shares)))


def reports(layout: Layout) -> dict[Site, Readout]:
    """A readout for each latent that bears on the evidence; if exact, for those on the lattice."""

    def build() -> dict[Site, Readout]:
        core, belief = layout.core, layout.elimination.belief
        closed = [site for each in core.conditionals for site in each.sites if core.continuous]
        found: dict[Site, Readout] = {}
        for site in [*core.sites, *closed]:
            if site in layout.states:
                found[site] = LatentStates(layout, site, belief)
            elif (moments := moments_of(core, site.latent, ())) is not None:
                found[site] = MeanAndVariance(layout, moments, belief)
        return found

    return layout.cached("reports", build)


def widened(
    design: Design, states: Mapping[Site, range], estimates: Mapping[Site, Estimate]
) -> dict[Site, range]:
    """`states`, with each window grown at the ends where `estimates` show mass."""
    result = dict(states)
    for site, span in design.spans([site for site in states if site in estimates]).items():
        if not span.whole and estimates[site].mean.size:
            ends = span.open_ends(states[site], estimates[site].probs)
            result[site] = span.widened(states[site], *map(bool, ends))
    return result


@dataclass(eq=False)
class Solver:
    """One run of inference on a design."""

    design: Design
    values: Sequence[Any]
    method: Method
    backend: Host
    seed: int
    advance: Callable[[int], Any] | None = None
    _targets: list[Target] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.refines = isinstance(self.method, Auto)
        self.tolerance = (
            self.method.tolerance if isinstance(self.method, Auto) else _DEFAULT_TOLERANCE
        )
        self.states = self.design.first_states(self.design.discrete, self.values)
        self.particles, self.chains = first_resolution(self.method)
        self._modes: list[Mode] = []
        self._spent = 0.0

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    def solve(self) -> Solution:
        """Grow windows and grids until they hold the posterior, and the rows until they suffice."""
        while True:
            target = self._target(self.particles)
            if target.layout.dimension:
                solution = self._with_global_latents(target)
            else:
                sampled = target.layout.locals
                rows = Rows.of(np.empty((8, 0)), 0.0, 8, self.rng) if sampled else _ONE_ROW
                solution = self._checked(target, self._read(target, rows))
            if solution is not None:
                return self._judged(solution)

    def lattice_for(self, points: np.ndarray) -> Target:
        """A lattice that is wide and fine enough in each of these rows, all of equal weight."""
        while True:
            target = self._target(self.particles)
            levels = self._defined(target.log_density(points))
            if levels.min() == -np.inf:
                self._look_further(target, f" in draw {levels.argmin()}")
            elif not target.layout.locals and not self._has_windows:
                return target
            elif solution := self._checked(
                target, self._read(target, Rows.of(points, levels, 1, self.rng))
            ):
                if max(solution.bias) > self.tolerance and self.refines:
                    raise NotConverged("The particles cannot resolve the continuous latents.")
                return target

    @property
    def _has_windows(self) -> bool:
        return not all(span.whole for span in self.design.spans(list(self.states)).values())

    def _target(self, particles: int) -> Target:
        layout = self.design.layout(self.states, particles, self.chains)
        target = Target(
            layout, self.values, self.backend, layout.new_grids(self.rng) if layout.locals else []
        )
        target.advance = self.advance
        self._spent += sum(old.work for old in self._targets[:-1])
        self._targets[:-1] = []
        self._targets.append(target)
        return target

    def _affordable(self, target: Target) -> float:
        """The number of rows that the remaining work pays for."""
        cells = target.layout.cells * (4 if target.layout.locals else 1)
        effort = np.clip((_DEFAULT_TOLERANCE / self.tolerance) ** 2, 1, 30)
        spent = self._spent + sum(each.work for each in self._targets)
        budget = effort * max(_WORK, 6000 * cells)
        return min((budget - spent) / cells, effort * _MAX_ROWS)

    def _read(self, target: Target, rows: Rows, proposal: Proposal | None = None) -> Solution:
        readouts = reports(target.layout)
        log_weights, estimates = average(target, rows, list(readouts.values()))
        log_weights = self._defined(log_weights)
        resolution = self.particles, self.chains
        found = dict(zip(readouts, estimates))
        return Solution(target.layout, resolution, rows, log_weights, found, proposal)

    def _defined(self, log_weights: np.ndarray) -> np.ndarray:
        """The rare NaN is an overflow at a far particle. More of them are the model's fault."""
        undefined = ~(log_weights < np.inf)
        if not undefined.any():
            return log_weights
        if undefined.mean() > 0.1:
            raise ModelError(
                "The log density is NaN or +inf for values that the latents can take. Check the "
                "potentials, and every log, root, power and division between the variables."
            )
        return np.where(undefined, -np.inf, log_weights)

    def _checked(self, target: Target, solution: Solution) -> Solution | None:
        """`solution` with its bias; or None, once the next lattice has been made wider or finer."""
        if solution.log_weights.max() == -np.inf:
            self._look_further(target)
            return None
        states = widened(self.design, self.states, solution.estimates)
        if states != self.states:
            self.states = states
            return None
        if not target.layout.locals:
            return solution
        solution = replace(solution, bias=self._bias(target, solution))
        error = max(solution.bias) * 2 if target.layout.dimension else solution.worst()[0]
        if self.refines and error > self.tolerance and self._can_refine(target):
            self.particles *= 2
            return None
        return solution

    def _can_refine(self, target: Target) -> bool:
        if 2 * self.particles > _MAX_PARTICLES:
            return False
        try:
            finer = self.design.layout(self.states, 2 * self.particles, self.chains)
            ratio = finer.cells / target.layout.cells
        except TooLarge:
            return False
        rows = 500 if target.layout.dimension else 10
        return self._affordable(target) > rows * ratio and finer.cells * rows < 5 * _WORK

    def _look_further(self, target: Target, where: str = "") -> None:
        """Nothing on this lattice is possible: try a wider or finer one, or else say so."""
        spans = self.design.spans(list(self.states))
        states = {site: spans[site].widened(own) for site, own in self.states.items()}
        if states != self.states and target.layout.cells < 1e7:
            self.states = states
        elif target.layout.locals and self.particles < 1024 and self._can_refine(target):
            self.particles *= 2
        else:
            tried = " at every particle that was tried" if self.design.core.continuous else ""
            names = [repr(site.name) for site in self.design.core.model.sites if site.observed]
            raise ImpossibleEvidence(
                f"The values of {', '.join(names[:8]) or 'the potentials'} have probability zero"
                f"{where}{tried}. Check that they lie in their variables' supports, and agree."
            )

    def _bias(self, target: Target, solution: Solution) -> tuple[float, float]:
        """How much twice the local particles change, in a few typical rows."""
        count = 8 if target.layout.dimension else 1
        weights = normalised(np, solution.log_weights)
        chosen = np.unique(weights.cumsum().searchsorted((np.arange(count) + 0.5) / count))
        points = solution.rows.points[chosen]
        coarse = solution
        if target.layout.dimension:
            coarse = self._read(target, Rows.of(points, 0.0, 1, self.rng))
        try:
            other = self._target(2 * self.particles)
            other.layout.cells  # noqa: B018  (plans it, which may refuse)
        except TooLarge:
            other = self._target(self.particles // 2)
        other.start_chains_from(points[0])
        levels: Any = coarse.log_weights if target.layout.dimension else coarse.evidence[0]
        if not np.isfinite(levels).all():
            return np.inf, np.inf
        fine = self._read(other, Rows.of(points, levels, 1, self.rng))
        if target.layout.dimension:
            coarse = self._read(target, replace(coarse.rows, log_proposal=levels))
        if not fine.estimates:
            return np.inf, np.inf
        shifts = [0.0]
        for site, estimate in fine.estimates.items():
            old = coarse.estimates[site]
            gap = np.maximum(abs(estimate.mean - old.mean), abs(estimate.sd - old.sd) / 3)
            if site not in self.design.shared or len(solution.log_weights) > len(chosen):
                shifts.append(largest_share(gap, solution.estimates[site]))
        return float(np.sqrt(np.mean(fine.log_weights**2))), max(shifts)

    def _with_global_latents(self, target: Target) -> Solution | None:
        guess = self.design.prior_guess(self.design.shared, self.values)
        centre, spread = (np.concatenate(guess[i::2], 1)[0].astype(float) for i in (0, 1))
        complete = self._find_modes(target, centre, spread)
        if not self._modes:
            self._look_further(target)
            return None
        target.start_chains_from(self._modes[0].point)
        proposal = Proposal.around(self._modes, centre, spread)
        if target.layout.locals or self._has_windows:
            # A lattice that is too small shows in a few rows already.
            few = Rows.of(*proposal.draw(16, 1, self.rng), 1, self.rng)
            trial = self._read(target, few)
            if trial.estimates and self._checked(target, trial) is None:
                return None
        solution = self._checked(target, self._sample(target, proposal))
        if solution is None or complete:
            return solution
        return replace(solution, failure="the posterior has more modes than could be found")

    def _find_modes(self, target: Target, centre: np.ndarray, spread: np.ndarray) -> bool:
        """Climb until every mode that matters was reached twice. False if that did not happen."""
        dimension = len(centre)
        steps = 40 + 5 * dimension
        count = int(np.clip(self._affordable(target) / steps / 40, 4, min(8 + 8 * dimension, 64)))
        starts = scatter(np, centre, spread, count, self.rng)
        if self._modes:
            starts = np.concatenate(
                [[m.point for m in self._modes], starts[:: 4 if count > 4 else 2]]
            )
        self._modes, total = [], 0
        while True:
            self._modes = merge_modes(target, self._modes, climb(target, starts, spread))
            total += len(starts)
            if not self._modes:
                starts = self._possible_points(target, centre, spread)[:count]
                if not len(starts) or total > 2 * count:
                    return False
                continue
            masses = normalised(np, np.array([mode.log_mass for mode in self._modes]))
            unsure = sum(mass for mass, mode in zip(masses, self._modes) if mode.visits == 1)
            crowded = masses[_MAX_MODES:].sum() > 1e-3
            self._modes = self._modes[:_MAX_MODES]
            if unsure < 0.005 and not crowded:
                return True
            if crowded or 2 * total > _MAX_STARTS or total * steps > self._affordable(target) / 2:
                # In a plane, the proposal's wide components find what the climbs have missed.
                return dimension <= 2
            starts = scatter(np, centre, spread, total, self.rng)

    def _possible_points(
        self, target: Target, centre: np.ndarray, spread: np.ndarray
    ) -> np.ndarray:
        """Search widely for points of positive density."""
        count = int(np.clip(self._affordable(target) / 200, 16, 1 << 16))
        points = scatter(np, centre, spread, count, self.rng)
        points[1::2] = centre + (points[1::2] - centre) * 10 ** self.rng.uniform(
            0, 3, (count // 2, 1)
        )
        values = target.log_density(points)
        if not np.isfinite(values).any():
            self._defined(values[::2])
        return points[np.isfinite(values)]

    def _sample(self, target: Target, proposal: Proposal) -> Solution:
        """Draw rows, refit the proposal and draw more, until the errors are small enough."""
        dimension = target.layout.dimension
        replicates = 8 if target.layout.locals else 16
        if isinstance(self.method, Lattice):
            total = 16 * self.method.particles * min(dimension, 8)
        else:
            total = (512, 1024, 2048, 2048, 4096)[min(dimension, 5) - 1]
            total = int(np.clip(self._affordable(target) / 16, 256, total))
        adapted = False
        while True:
            count = max(total // replicates, 4 * len(proposal.shares))
            rows = Rows.of(*proposal.draw(count, replicates, self.rng), replicates, self.rng)
            solution = self._read(target, rows, proposal)
            if not solution.estimates:
                return solution
            shortfall = self._shortfall(solution)
            if shortfall <= 1 or (adapted and not self.refines):
                return solution
            size = effective_size(np, solution.log_weights)
            if size < 0.4 * len(rows.points):
                proposal = self._adapt(target, solution, 3 if adapted else 40)
            if self.refines and (adapted or proposal is solution.proposal):
                room = self._affordable(target)
                if room < 1.5 * total or (shortfall * total > 30 * room and total > room / 16):
                    return solution
                total = int(min(total * np.clip(1.3 * shortfall, 1.5, 6), room))
            adapted = True

    def _shortfall(self, solution: Solution) -> float:
        """By what factor there are too few rows. Errors count only with many effective ones."""
        weights = normalised(np, solution.log_weights)
        needed = (0.2 if solution.layout.dimension <= 2 else 1) / max(
            self.tolerance, _DEFAULT_TOLERANCE
        ) ** 2
        room = 0.85 if solution.layout.locals else 0.99
        errors = (solution.worst()[0] / (room * self.tolerance)) ** 2
        return max(errors, needed * (weights @ weights), weights.max() * np.sqrt(needed) * 3)

    def _adapt(self, target: Target, solution: Solution, rounds: int) -> Proposal:
        """The most efficient of up to `rounds` proposals, each fitted to the last one's draws."""
        proposal, points, log_weights = (
            solution.proposal,
            solution.rows.points,
            solution.log_weights,
        )
        assert proposal is not None
        dimension = points.shape[1]
        best, score, stale = proposal, effective_size(np, log_weights) / len(points), 0
        for _ in range(rounds):
            size = effective_size(np, log_weights)
            roomy = size > 4 * dimension and len(proposal.shares) < 24 + len(self._modes)
            proposal = proposal.refitted(points, log_weights, grow=2 if roomy and stale else 0)
            count = max(
                len(points) // 2, 256, 12 * dimension * len(proposal.shares), 3 * dimension**2
            )
            count = int(min(count, self._affordable(target) / 6))
            if count < 16 * dimension:
                break
            points, log_proposal = proposal.draw(count, 1, self.rng)
            log_weights = self._defined(target.log_density(points) - log_proposal)
            if log_weights.max() == -np.inf:
                break
            efficiency = effective_size(np, log_weights) / len(points)
            stale = 0 if efficiency > 1.25 * score else stale + 1
            # While few points carry the weight, the proposal is still on its way.
            if efficiency > score or score * len(points) < 4 * dimension:
                best, score = proposal, efficiency
            if score > 0.5 or stale >= (4 if score * len(points) > 4 * dimension else 12):
                break
        return best

    def _judged(self, solution: Solution) -> Solution:
        """With the floor under its errors, and the reason if they are too large."""
        if solution.exact:
            return solution
        floor = min(_ERROR_FLOOR, self.tolerance / 10)
        solution = replace(
            solution, bias=(max(solution.bias[0], floor), max(solution.bias[1], floor))
        )
        (error, subject), failure = solution.worst(), solution.failure
        size = effective_size(np, solution.log_weights) if solution.layout.dimension else np.inf
        if self.refines and error > self.tolerance:
            failure = f"the error of {subject} is {error:.3g}, and the tolerance {self.tolerance}"
        elif size < 20 or (self.refines and size < np.inf and self._shortfall(solution) > 1.5):
            failure = f"the joint particles are worth only {size:.0f} draws"
        elif not np.isfinite(error):
            failure = "the particles miss the posterior"
        return replace(solution, failure=failure)
