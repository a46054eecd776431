"""What follows from a solved lattice without refining it: expectations, particles and draws."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

from aeppl_sigma.errors import TooLarge
from aeppl_sigma.inference.lattice.averages import Estimate, average
from aeppl_sigma.inference.lattice.draws import Draws, complete, draw_lattice, resample
from aeppl_sigma.inference.lattice.impossible import require_range
from aeppl_sigma.inference.lattice.layout import Layout
from aeppl_sigma.inference.lattice.moments import Moments, discrete_predictions, moments_of
from aeppl_sigma.inference.lattice.proposal import effective_size, normalised
from aeppl_sigma.inference.lattice.readouts import (
    BeliefOf,
    LatentStates,
    Readout,
    TooManyStates,
    readout_for,
)
from aeppl_sigma.inference.lattice.rearranged import rearranged
from aeppl_sigma.inference.lattice.solution import Solution, widened
from aeppl_sigma.inference.lattice.solver import Solver
from aeppl_sigma.inference.lattice.target import Target
from aeppl_sigma.model.forward import Forward
from aeppl_sigma.model.ir import Site

import numpy as np
from aesara.tensor.var import TensorVariable

Extension = tuple[Layout, dict[Site, Estimate]]
"""A lattice with discrete predictions, and their estimates."""

_PREDICTION_CELLS = 2e8
"""The work past which predictions are drawn rather than summed."""

_JOINT_CELLS = 3e7
"""The same for a function that reads several entries at once."""

_FRESH_CELLS = 1e9
"""The work that `sample` may spend on new rows, so that its draws do not repeat old ones."""

_TAIL_CELLS, _TAIL_ROWS = 5e7, 8000
"""The work that quantiles may spend on new rows, and how many effective ones they could use."""

_DRAW_CELLS = 1e7
_LEAST_SD = 1e-152


class Answers:
    """Questions that are put to the `solution` which `solver` found."""

    def __init__(self, solver: Solver, solution: Solution, forward: Forward) -> None:
        self.design, self.values, self.backend = solver.design, solver.values, solver.backend
        self.core, self.seed, self.tolerance = solver.design.core, solver.seed, solver.tolerance
        self.solution, self._forward = solution, forward
        self._extended: dict[tuple[Site, ...], Extension | None] = {}

    def target(self, layout: Layout) -> Target:
        """On the solution's values."""
        grids = layout.new_grids(np.random.default_rng(self.seed)) if layout.locals else []
        target = Target(layout, self.values, self.backend, grids)
        target.start_chains_from(self._best_row[0])
        return target

    def evaluate(self, draws: Draws, expressions: Sequence[TensorVariable]) -> list[np.ndarray]:
        """At each joint draw, or along an axis of length 1 where they read no latent."""
        return self._forward.evaluate(self.values, draws, expressions)

    @property
    def _best_row(self) -> np.ndarray:
        return self.solution.rows.points[[self.solution.log_weights.argmax()]]

    def _average(self, layout: Layout, readouts: Sequence[Readout]) -> list[Estimate]:
        solution = self.solution
        return average(self.target(layout), solution.rows, readouts, solution.log_weights)[1]

    @cached_property
    def predictions(self) -> list[Site]:
        """The predicted latents that can join the lattice."""
        return self.solution.layout.cached("predictions", lambda: discrete_predictions(self.core))

    def extended(self, sites: Sequence[Site]) -> Extension | None:
        """With these `predictions`. None if that is too large."""
        key = tuple(sites)
        if key not in self._extended:
            try:
                self._extended[key] = self._extend(sites)
            except TooLarge:
                self._extended[key] = None
        return self._extended[key]

    def _extend(self, sites: Sequence[Site]) -> Extension | None:
        base = self.solution.layout
        if not sites:
            return base, {}
        states: Mapping[Site, range] = {
            **base.states,
            **self.design.first_states(sites, self.values),
        }
        cut = {site: span for site, span in self.design.spans(sites).items() if not span.whole}
        while True:
            layout = self.design.with_particles(states, base.particles)
            if (layout.cells - 4 * base.cells) * len(self.solution.log_weights) > _PREDICTION_CELLS:
                return None
            readouts = layout.cached(("predicted", *sites), partial(_states_of, layout, sites))
            estimates = dict(zip(sites, self._average(layout, readouts)))
            states, old = widened(self.design, states, estimates), states
            if states == old and cut and self._loses_mass(layout):
                states = {**old, **{site: span.widened(old[site]) for site, span in cut.items()}}
            if states == old:
                return layout, estimates

    def _loses_mass(self, layout: Layout) -> bool:
        """Predictions leave the evidence as it is, unless a window misses one of their modes."""
        (before,), (after,) = (
            self.target(each).log_density(self._best_row) for each in (self.solution.layout, layout)
        )
        rounding = 1e3 * np.finfo(after.dtype).eps * (1 + abs(before))
        return bool(before - after > rounding + (1e-3 if layout.locals else 1e-10))

    def lattice_for(self, *expressions: TensorVariable) -> Extension | None:
        """One that holds the discrete predictions which `expressions` need."""
        known = set(self.predictions)
        if not known or not self.core.reads(*expressions) & {s.latent for s in self.core.predicted}:
            return self.extended(())
        needed = [site for site in self.core.ancestors(*expressions) if site in known]
        spans = self.design.spans(self.predictions)
        # One lattice for all finite predictions saves planning one for each.
        if needed and all(spans[site].whole for site in needed):
            finite = [s for s in self.predictions if spans[s].whole]
            if set(self.core.ancestors(*(s.latent for s in finite))) & known == set(finite):
                return self.extended(finite) or self.extended(needed)
        return self.extended(needed)

    def moments(self, expression: TensorVariable) -> Moments | None:
        """Given the lattice and its discrete predictions."""
        return self.solution.layout.cached(
            ("moments", expression), lambda: moments_of(self.core, expression, self.predictions)
        )

    def estimate(self, expression: TensorVariable) -> Estimate | None:
        """On the lattice, with its error. None if it takes draws."""
        if (site := self.core.site_of.get(expression)) in self.solution.estimates:
            return self._with_bias(self.solution.estimates[site])
        if (found := rearranged(self.solution, expression)) is not None:
            return self._with_bias(found)
        moments = self.moments(expression)
        return None if moments is None else self.expect(moments)

    def expect(self, moments: Moments) -> Estimate | None:
        """The same for a quantity of which only these `moments` are known."""
        if (extension := self.lattice_for(*moments.parts)) is None:
            return None
        layout, estimates = extension
        if moments.variance is None and (site := self.core.site_of.get(moments.mean)) in estimates:
            return self._with_bias(estimates[site])
        return self.read(layout, moments, layout.elimination.belief, "belief")

    def read(
        self, layout: Layout, moments: Moments, belief_of: BeliefOf, kind: str
    ) -> Estimate | None:
        """The estimate of `moments` under some `kind` of belief, or None if it is too large."""
        if not self.affords(layout, moments.parts):
            return None
        for conditional in self.core.conditionals:
            conditional.check_rounding(self.values, moments.parts)
        for finite in (True, False):
            build = partial(readout_for, layout, moments, belief_of, finite)
            try:
                readout = layout.cached((kind, *moments.parts, finite), build)
                return readout and self._in_range(moments, self._average(layout, [readout])[0])
            except TooManyStates:
                continue
            except TooLarge:
                break
        return None

    def affords(self, layout: Layout, expressions: Sequence[TensorVariable]) -> bool:
        """Whether the joint beliefs of the entries that `expressions` read are cheap enough."""
        room = max(_JOINT_CELLS / len(self.solution.log_weights), 8 * layout.cells)
        key = ("joint cells", *expressions)
        return layout.cached(key, partial(_joint_cells, layout, expressions)) <= room

    def _in_range(self, moments: Moments, estimate: Estimate) -> Estimate:
        """With its bias, unless a variance has overflowed or underflowed for the model's units."""
        sd = estimate.sd
        if estimate.states is None and (((sd > 0) & (sd < _LEAST_SD)) | (sd == np.inf)).any():
            require_range(self.core, self.values, moments.parts)
        return self._with_bias(estimate)

    def _with_bias(self, estimate: Estimate) -> Estimate:
        return replace(estimate, error=self.solution.error_of(estimate))

    def _rows(
        self, size: float, work: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rows and their log weights: new ones of this effective `size`, as far as `work` pays."""
        solution, layout = self.solution, self.solution.layout
        points, log_weights = solution.rows.points, solution.log_weights
        if solution.proposal is None:
            return points[:1], np.zeros(1)
        efficiency = effective_size(np, log_weights) / len(points)
        cost = layout.cells * (4 if layout.locals else 1)
        if (wanted := min(2 * size / efficiency, work / cost, 1 << 20)) > 2 * len(points):
            points, log_proposal = solution.proposal.draw(int(wanted), 1, rng)
            log_weights = self.target(layout).log_density(points) - log_proposal
        return points, np.where(log_weights < np.inf, log_weights, -np.inf)

    @cached_property
    def tail_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Rows and their log weights for quantiles, which need more of them than means do."""
        return self._rows(_TAIL_ROWS, _TAIL_CELLS, np.random.default_rng([self.seed, 2]))

    def draw(
        self, count: int, rng: np.random.Generator, rows: tuple[np.ndarray, ...] | None = None
    ) -> tuple[Draws, float]:
        """Joint draws of every latent, and the effective number of the rows behind them."""
        points, log_weights = rows or self._rows(count, _FRESH_CELLS, rng)
        chosen = rng.permutation(resample(normalised(np, log_weights), count, rng))
        draws = draw_lattice(self.target(self.solution.layout), points, chosen, rng)
        size = effective_size(np, log_weights) if self.solution.layout.dimension else np.inf
        return complete(self.core, self._forward, self.values, draws, count, rng), size

    @cached_property
    def entries(self) -> int:
        """The size of one joint draw."""
        return sum(math.prod(latent.type.shape) for latent in self.core.site_of)

    @cached_property
    def _kept_draws(self) -> tuple[Draws, int, float]:
        affordable, enough = _DRAW_CELLS / max(self.entries, 1), 1.5 / self.tolerance**2
        usual = min(affordable, 40000 if self.solution.exact else _TAIL_ROWS)
        count = int(min(max(usual, min(enough, 4 * affordable), 8), 1 << 21))
        rows = self.tail_rows
        if self.solution.layout.dimension and effective_size(np, rows[1]) < 2 * enough:
            rows = self._rows(2 * enough, _FRESH_CELLS, np.random.default_rng([self.seed, 3]))
        draws, size = self.draw(count, np.random.default_rng([self.seed, 1]), rows)
        return draws, count, math.sqrt(1 / count + 1 / size + self.solution.bias[1] ** 2)

    def drawn(self, expression: TensorVariable) -> tuple[np.ndarray, float]:
        """Its values at one fixed set of joint draws, and the error of their mean in sds."""
        draws, count, share = self._kept_draws
        (values,) = self.evaluate(draws, [expression])
        return np.broadcast_to(values, (count, *values.shape[1:])), share


def _joint_cells(layout: Layout, expressions: Sequence[TensorVariable]) -> float:
    try:
        lifted = [layout.lifter(expression) for expression in expressions]
    except TooLarge:
        return math.inf
    return max((math.prod(x.shape) * x.points for x in lifted if len(x.axes) > 1), default=0)


def _states_of(layout: Layout, sites: Sequence[Site]) -> list[LatentStates]:
    return [LatentStates(layout, site, layout.elimination.belief) for site in sites]
