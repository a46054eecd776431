"""Questions that are put to a solved lattice afterwards: expectations, draws and the mode."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from aeppl_sigma.errors import ModelError, TooLarge
from aeppl_sigma.inference.lattice.averages import Estimate, average
from aeppl_sigma.inference.lattice.backends import Host
from aeppl_sigma.inference.lattice.core import is_discrete
from aeppl_sigma.inference.lattice.draws import Draws, as_draws, complete, draw_lattice, resample
from aeppl_sigma.inference.lattice.layout import Layout
from aeppl_sigma.inference.lattice.moments import Moments, discrete_predictions, moments_of
from aeppl_sigma.inference.lattice.planner import Design
from aeppl_sigma.inference.lattice.proposal import effective_size, normalised
from aeppl_sigma.inference.lattice.readouts import (
    BeliefOf,
    LatentStates,
    OnLattice,
    Readout,
    TooManyStates,
    readout_for,
)
from aeppl_sigma.inference.lattice.solution import Solution, widened
from aeppl_sigma.inference.lattice.target import Target
from aeppl_sigma.model.forward import Forward
from aeppl_sigma.model.ir import Site

import numpy as np
from aesara.tensor.var import TensorVariable

_PREDICTION_CELLS = 2e8
"""The work past which predictions are drawn rather than summed."""

_FRESH_CELLS = 1e9
"""The work that one call may spend on new rows, so that its draws do not repeat old ones."""


class Answers:
    """Everything that follows from `solution` without refining it."""

    def __init__(
        self, design: Design, solution: Solution, values: Sequence[Any], backend: Host, seed: int
    ) -> None:
        self.design, self.solution, self.values = design, solution, values
        self.core, self.backend, self.seed = design.core, backend, seed
        self._extended: dict[tuple[Site, ...], tuple[Layout, dict[Site, Estimate]] | None] = {}

    def target(self, layout: Layout) -> Target:
        """On the solution's values."""
        grids = layout.new_grids(np.random.default_rng(self.seed)) if layout.locals else []
        target = Target(layout, self.values, self.backend, grids)
        target.start_chains_from(self.solution.rows.points[self.solution.log_weights.argmax()])
        return target

    def _average(self, layout: Layout, readouts: Sequence[Readout]) -> list[Estimate]:
        solution = self.solution
        return average(self.target(layout), solution.rows, readouts, solution.log_weights)[1]

    @cached_property
    def _predictions(self) -> list[Site]:
        return self.solution.layout.cached("predictions", lambda: discrete_predictions(self.core))

    def _with(self, sites: Sequence[Site]) -> tuple[Layout, dict[Site, Estimate]] | None:
        """The lattice with these discrete predictions, and their estimates; None if too large."""
        key = tuple(sites)
        if key not in self._extended:
            try:
                self._extended[key] = self._extend(sites)
            except TooLarge:
                self._extended[key] = None
        return self._extended[key]

    def _extend(self, sites: Sequence[Site]) -> tuple[Layout, dict[Site, Estimate]] | None:
        base = self.solution.layout
        if not sites:
            return base, {}
        states: Mapping[Site, range] = {
            **base.states,
            **self.design.first_states(sites, self.values),
        }
        while True:
            layout = self.design.with_particles(states, base.particles)
            if (layout.cells - 4 * base.cells) * len(self.solution.log_weights) > _PREDICTION_CELLS:
                return None
            readouts = layout.cached(
                "predicted",
                lambda own=layout: [LatentStates(own, s, own.elimination.belief) for s in sites],  # type: ignore[misc]
            )
            estimates = dict(zip(sites, self._average(layout, readouts)))
            states, old = widened(self.design, states, estimates), states
            if states == old:
                return layout, estimates

    def _lattice_for(
        self, *expressions: TensorVariable
    ) -> tuple[Layout, dict[Site, Estimate]] | None:
        """One that holds the discrete predictions which `expressions` need."""
        known = set(self._predictions)
        if not known or not self.core.reads(*expressions) & {s.latent for s in self.core.predicted}:
            return self._with(())
        needed = [site for site in self.core.ancestors(*expressions) if site in known]
        spans = self.design.spans(self._predictions)
        # One lattice for all finite predictions saves planning one for each.
        if needed and all(spans[site].whole for site in needed):
            finite = [s for s in self._predictions if spans[s].whole]
            if set(self.core.ancestors(*(s.latent for s in finite))) & known == set(finite):
                return self._with(finite) or self._with(needed)
        return self._with(needed)

    def moments(self, expression: TensorVariable) -> Moments | None:
        """Given the lattice and its discrete predictions."""
        return self.solution.layout.cached(
            ("moments", expression), lambda: moments_of(self.core, expression, self._predictions)
        )

    def estimate(self, expression: TensorVariable) -> Estimate | None:
        """On the lattice, with its error. None if it takes draws."""
        site: Any = self.core.site_of.get(expression)
        found = self.solution.estimates.get(site)
        if found is None:
            if (moments := self.moments(expression)) is None:
                return None
            parts = [x for x in (moments.mean, moments.variance) if x is not None]
            if (extended := self._lattice_for(*parts)) is None:
                return None
            layout, estimates = extended
            found = estimates.get(site) or self.read(
                layout, moments, layout.elimination.belief, "belief"
            )
        return found and replace(found, error=self.solution.error_of(found))

    def read(
        self, layout: Layout, moments: Moments, belief_of: BeliefOf, kind: str
    ) -> Estimate | None:
        """The estimate of `moments` under some `kind` of belief, or None if it is too large."""
        for finite in (True, False):
            build: Callable[[], Any] = lambda f=finite: readout_for(layout, moments, belief_of, f)  # type: ignore[misc]  # noqa: E731
            try:
                readout = layout.cached((kind, moments, finite), build)
                return readout and self._average(layout, [readout])[0]
            except TooManyStates:
                continue
            except TooLarge:
                break
        return None

    def particles(self, moments: Moments, belief_of: BeliefOf) -> tuple[np.ndarray, np.ndarray]:
        """Without global latents: each entry's values on every replicate's lattice, and weights."""
        layout, rows = self.solution.layout, self.solution.rows
        part, target = OnLattice(layout, moments.mean, belief_of), self.target(layout)
        program = self.backend.compile(layout.inputs, part.outputs)
        found = []
        for chunk, grids in rows.batches(target):
            results = target.call(program, target.with_proposals(rows.points[chunk]), grids)
            found.append(part.listed(results))
        values, weights = (np.concatenate(arrays, -1) for arrays in zip(*found))
        return values, weights / len(found)

    def draw(self, forward: Forward, count: int, rng: np.random.Generator) -> tuple[Draws, float]:
        """Joint draws of every latent, and the effective number of the rows behind them."""
        solution = self.solution
        target, points, log_weights = (
            self.target(solution.layout),
            solution.rows.points,
            solution.log_weights,
        )
        size = np.inf
        if solution.proposal is not None:
            size = effective_size(np, log_weights)
            wanted = min(
                2 * count * len(points) / size, _FRESH_CELLS / solution.layout.cells, 1 << 20
            )
            if wanted > 2 * len(points):
                points, log_proposal = solution.proposal.draw(int(wanted), 1, rng)
                log_weights = target.log_density(points) - log_proposal
                log_weights[~np.isfinite(log_weights)] = -np.inf
                size = effective_size(np, log_weights)
            chosen = rng.permutation(resample(normalised(np, log_weights), count, rng))
        else:
            chosen = np.zeros(count, int)
        draws = draw_lattice(target, points, chosen, rng)
        return complete(self.core, forward, self.values, draws, count, rng), size

    def mode(self) -> Draws:
        """The jointly most probable states of all discrete latents, as one draw."""
        closed = [site for each in self.core.conditionals for site in each.sites]
        known = set(self._predictions)
        stranded = [s for s in self.core.predicted if is_discrete(s) and s not in known]
        if others := [*self.core.continuous, *closed, *stranded]:
            raise ModelError(
                f"A joint mode needs an all-discrete posterior, but {others[0].name!r} is "
                "continuous or depends on something that is. Use the marginals or `sample`."
            )
        if (extended := self._with(self._predictions)) is None:
            raise TooLarge("The joint mode of all predictions does not fit. Report fewer of them.")
        layout = extended[0]
        target = self.target(layout)
        program = target.program("mode", lambda: list(layout.elimination.mode().values()))
        results = target.call(program, target.with_proposals(np.empty((1, 0))), [])
        return as_draws(layout, dict(zip(layout.blocks, results)))
