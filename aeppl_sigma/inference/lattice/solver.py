"""Refines the lattice of a model until its errors are small enough, and measures them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from aeppl_sigma.errors import NotConverged, TooLarge
from aeppl_sigma.inference.lattice.averages import Rows
from aeppl_sigma.inference.lattice.backends import Host
from aeppl_sigma.inference.lattice.budget import CELLS, DEFAULT_TOLERANCE, Budget
from aeppl_sigma.inference.lattice.impossible import impossible
from aeppl_sigma.inference.lattice.joint import JointParticles, shortfall, towards_tails
from aeppl_sigma.inference.lattice.modes import Mode
from aeppl_sigma.inference.lattice.planner import Design
from aeppl_sigma.inference.lattice.proposal import Proposal, effective_size, normalised
from aeppl_sigma.inference.lattice.solution import (
    Solution,
    cut_error,
    defined,
    largest_share,
    weigh,
    widened,
)
from aeppl_sigma.inference.lattice.target import Target
from aeppl_sigma.inference.methods import Auto, Lattice, Method
from aeppl_sigma.model.ir import Site

import numpy as np

_ONE_ROW = Rows(np.empty((1, 0)), np.zeros(1), np.zeros(1, int))
_MAX_PARTICLES = 4096
_DEAR_ROW, _LONG_WINDOW = 1e5, 1024
_ERROR_FLOOR = 1e-3
"""No smaller error is stated: replicates cannot see the far tails that none of them reaches."""


def first_resolution(method: Method) -> tuple[int, int]:
    """The particles of a local coordinate, and how many times as many a chain gets."""
    return (method.particles, 1) if isinstance(method, Lattice) else (16, 2)


@dataclass(eq=False)
class Solver:
    """One run of inference on a design.

    Attributes
    ----------
    target : Target
        That of the solution, once there is one.
    """

    design: Design
    values: Sequence[Any]
    method: Method
    backend: Host
    seed: int
    advance: Callable[[int], Any] | None = None

    def __post_init__(self) -> None:
        self.refines = isinstance(self.method, Auto)
        self.tolerance = (
            self.method.tolerance if isinstance(self.method, Auto) else DEFAULT_TOLERANCE
        )
        self.states = self.design.first_states(self.design.discrete, self.values)
        self.particles, self.chains = first_resolution(self.method)
        self._probed = False
        self._modes: list[Mode] = []
        self._adapted: Proposal | None = None
        self._budget = Budget(self.tolerance)

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    def solve(self) -> Solution:
        """Grow windows and grids until they hold the posterior, and the rows until they suffice."""
        while True:
            self.target = target = self._target(self.particles)
            if target.layout.dimension:
                solution = self._with_global_latents(target)
            else:
                sampled = target.layout.locals
                rows = Rows.of(np.empty((8, 0)), 0.0, 8, self.rng) if sampled else _ONE_ROW
                solution = self._checked(target, weigh(target, rows))
            if solution is not None:
                return self._judged(solution)

    def lattice_for(self, points: np.ndarray) -> Target:
        """A lattice that is wide and fine enough in each of these rows, all of equal weight."""
        while True:
            target = self._target(self.particles)
            levels = defined(target.log_density(points))
            if levels.min() == -np.inf:
                self._look_further(target, f" in draw {levels.argmin()}")
            elif not target.layout.locals and not self._has_windows:
                return target
            elif solution := self._checked(
                target, weigh(target, Rows.of(points, levels, 1, self.rng))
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
        self._budget.charge(target)
        return target

    def _checked(self, target: Target, solution: Solution) -> Solution | None:
        """`solution` with its bias; or None, once the next lattice has been made wider or finer."""
        if solution.log_weights.max() == -np.inf:
            self._look_further(target)
            return None
        solution, states = self._windows_for(solution)
        if states == self.states and self._has_windows and not self._probed:
            self._probed, states = True, self.design.probe(target.layout, solution.evidence[0])
        if states != self.states:
            self.states = states
            return None
        if not target.layout.locals:
            return solution
        bias = self._bias(target, solution)
        solution = replace(solution, bias=(solution.bias[0] + bias[0], solution.bias[1] + bias[1]))
        error = max(bias) * 2 if target.layout.dimension else solution.worst()[0]
        if self.refines and error > self.tolerance and self._can_refine(target):
            self.particles *= 2
            return None
        return solution

    def _windows_for(self, solution: Solution) -> tuple[Solution, dict[Site, range]]:
        """The windows for `solution`. A tail too long to hold is cut, which adds to its bias."""
        states = widened(self.design, self.states, solution.estimates)
        growing = [len(own) for site, own in self.states.items() if own != states[site]]
        layout = solution.layout
        dear = self.design.shared and layout.dimension > 1 and layout.cells > _DEAR_ROW
        if dear and min(growing, default=0) > _LONG_WINDOW:
            bias = cut_error(self.design, solution)
            if max(bias) < self.tolerance / 2:
                return replace(solution, bias=bias), self.states
        return solution, states

    def _is_outgrown(self, solution: Solution) -> bool:
        return self._windows_for(solution)[1] != self.states

    def _can_refine(self, target: Target) -> bool:
        if 2 * self.particles > _MAX_PARTICLES:
            return False
        try:
            finer = self.design.layout(self.states, 2 * self.particles, self.chains)
            ratio = finer.cells / target.layout.cells
        except TooLarge:
            return False
        rows = 500 if target.layout.dimension else 10
        return self._budget.rows(target) > rows * ratio and finer.cells * rows < 2 * CELLS

    def _look_further(self, target: Target, where: str = "") -> None:
        """Nothing on this lattice is possible: try a wider or finer one, or else say so."""
        spans = self.design.spans(list(self.states))
        states = {site: spans[site].widened(own) for site, own in self.states.items()}
        if states != self.states and target.layout.cells < 1e7:
            self.states = states
        elif target.layout.locals and self.particles < 1024 and self._can_refine(target):
            self.particles *= 2
        else:
            raise impossible(self.design.core, self.values, where)

    def _bias(self, target: Target, solution: Solution) -> tuple[float, float]:
        """How much twice the local particles change, in a few typical rows."""
        count = 8 if target.layout.dimension else 1
        weights = normalised(np, solution.log_weights)
        chosen = np.unique(weights.cumsum().searchsorted((np.arange(count) + 0.5) / count))
        points = solution.rows.points[chosen]
        coarse = solution
        if target.layout.dimension:
            coarse = weigh(target, Rows.of(points, 0.0, 1, self.rng))
        try:
            other = self._target(2 * self.particles)
            other.layout.cells  # noqa: B018  (plans it, which may refuse)
        except TooLarge:
            other = self._target(self.particles // 2)
        other.start_chains_from(points[0])
        levels: Any = coarse.log_weights if target.layout.dimension else coarse.evidence[0]
        if not np.isfinite(levels).all():
            return np.inf, np.inf
        fine = weigh(other, Rows.of(points, levels, 1, self.rng))
        if target.layout.dimension:
            coarse = weigh(target, replace(coarse.rows, log_proposal=levels))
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
        centre, spread = self.design.shared_prior(self.values)
        joint = JointParticles(target, centre, spread, self._budget, self.rng)
        self._modes, missed = joint.find_modes(self._modes)
        if not self._modes:
            self._look_further(target)
            return None
        target.start_chains_from(self._modes[0].point)
        # Wider windows add a tail, which is found sooner from the last fit than from the modes.
        alone = all(mode.log_mass < self._modes[0].log_mass - 5 for mode in self._modes[1:])
        proposal = (self._adapted if alone else None) or joint.first_proposal(self._modes)
        if target.layout.locals or self._has_windows:
            # A lattice that is too small shows in a few rows already.
            few = Rows.of(*proposal.draw(16, 1, self.rng), 1, self.rng)
            trial = weigh(target, few)
            if trial.estimates and self._checked(target, trial) is None:
                return None
        rows = None if self.refines else 16 * self.particles * min(len(centre), 8)
        states, outgrown = self.states, self._is_outgrown if self._has_windows else None
        sampled = joint.sample(proposal, self.tolerance, rows, outgrown)
        solution = self._checked(target, sampled)
        self._adapted = (
            towards_tails(sampled) if self.states != states and sampled.estimates else None
        )
        if solution is None or not missed:
            return solution
        failure = "the posterior has more modes than could be found"
        bias = solution.bias[0] + missed, solution.bias[1] + missed
        return replace(
            solution, bias=bias, failure=failure if missed > self.tolerance / 2 else None
        )

    def _judged(self, solution: Solution) -> Solution:
        """With the floor under its errors, and the reason if they are too large."""
        if solution.exact:
            return solution
        floor = min(_ERROR_FLOOR, self.tolerance / 10) * (4 if solution.layout.dimension > 2 else 1)
        solution = replace(
            solution, bias=(max(solution.bias[0], floor), max(solution.bias[1], floor))
        )
        (error, subject), failure = solution.worst(), solution.failure
        size = effective_size(np, solution.log_weights) if solution.layout.dimension else np.inf
        if failure:
            return solution
        if solution.is_too_narrow():
            failure = "the posterior is narrower than floating-point numbers can resolve"
        elif self.refines and error > self.tolerance:
            failure = f"the error of {subject} is {error:.3g}, and the tolerance {self.tolerance}"
        elif size < 20 or (
            self.refines and size < np.inf and shortfall(solution, self.tolerance) > 1.5
        ):
            failure = f"the joint particles are worth only {size:.0f} draws"
        elif not np.isfinite(error):
            failure = "the particles miss the posterior"
        return replace(solution, failure=failure)
