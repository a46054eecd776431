"""Loopy propagation on the lattice of an Aesara model, with particles refitted to its beliefs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from aeppl_sigma.backend.graphs import float_dtype, placeholder
from aeppl_sigma.errors import ImpossibleEvidence, ModelError, NotConverged, TooLarge
from aeppl_sigma.graph.tables import Block
from aeppl_sigma.inference.lattice.averages import Estimate, exactly
from aeppl_sigma.inference.lattice.continuous import ContinuousMarginal
from aeppl_sigma.inference.lattice.core import Core
from aeppl_sigma.inference.lattice.draws import as_draws
from aeppl_sigma.inference.lattice.layout import Layout
from aeppl_sigma.inference.lattice.lookups import Guarded, JointValues, SourcePosterior
from aeppl_sigma.inference.lattice.marginals import finite_marginal
from aeppl_sigma.inference.lattice.moments import Moments
from aeppl_sigma.inference.lattice.planner import Design
from aeppl_sigma.inference.lattice.posterior import ModelPosterior
from aeppl_sigma.inference.lattice.readouts import BeliefOf, OnLattice, TooManyStates, readout_for
from aeppl_sigma.inference.lattice.specialised import Specialised
from aeppl_sigma.inference.loopy import TablePropagation, not_converged_text
from aeppl_sigma.inference.marginal import Marginal
from aeppl_sigma.inference.methods import Auto, Loopy, fixed_seed
from aeppl_sigma.inference.plan import Plan, Step
from aeppl_sigma.inference.posterior import Posterior, Values
from aeppl_sigma.model.lifting import tabulate
from aeppl_sigma.model.reader import Source
from aeppl_sigma.ops import compile_graph

import aesara.tensor as at
import numpy as np
from aesara.tensor.var import TensorVariable

_PARTICLES = (64, 48, 32, 24, 16)
"""The first of these whose tables stay small is taken."""

_SMALL_CELLS = 2e7
_REFITS = 40
_SETTLED = 0.1


class Propagated:
    """The beliefs of a model's lattice, once its windows and particles have stopped moving.

    Attributes
    ----------
    arguments : list
        The values of the layout's inputs.
    """

    def __init__(
        self,
        design: Design,
        values: Sequence[Any],
        method: Loopy,
        rng: np.random.Generator,
        device: str = "cpu",
        progress: bool = False,
    ) -> None:
        self.design, self.method, self.device, self.progress = design, method, device, progress
        states = design.first_states(design.discrete, values)
        spans = design.spans(design.discrete)
        while True:
            self._choose_layout(states)
            self._fit(values, rng)
            impossible = self.beliefs.log_partition[0] == -np.inf
            wider = dict(states)
            for site in (site for site in states if not spans[site].whole):
                probs = np.concatenate(
                    [self.beliefs.belief(b) for b in self.layout.blocks_of[site]]
                )
                retry = impossible and self.propagation.cells < 1e6
                ends = (True, True) if retry else spans[site].open_ends(states[site], probs)
                wider[site] = spans[site].widened(states[site], *map(bool, ends))
            if wider == states:
                return
            states = wider

    def _choose_layout(self, states: Any) -> None:
        for particles in _PARTICLES:
            last = particles == _PARTICLES[-1] or not self.design.local
            try:
                self.layout = layout = self.design.layout(states, particles)
                build = partial(TablePropagation, layout.blocks, layout.tables, layout.inputs)
                key = ("loopy", self.method, self.device)
                self.propagation = layout.cached(key, partial(build, self.method, self.device))
            except TooLarge:
                if last:
                    raise
            else:
                if last or self.propagation.cells <= _SMALL_CELLS:
                    return

    def _fit(self, values: Sequence[Any], rng: np.random.Generator) -> None:
        layout = self.layout
        self.arguments = first_arguments(layout, values, rng)
        start = len(values) + 1

        def build() -> Any:
            beliefs = [placeholder((1, x.block.count, x.block.size)) for x in layout.locals]
            outputs = layout.next_proposals([at.log(belief) for belief in beliefs])
            return compile_graph([*layout.inputs, *beliefs], outputs)

        for _ in range(_REFITS):
            self.beliefs = self.propagation(self.arguments, progress=self.progress)
            found = [self.beliefs.belief(x.block).astype(float_dtype()) for x in layout.locals]
            *proposals, change = layout.cached("loopy refit", build)(*self.arguments, *found)
            self.settled = bool(change[0] < _SETTLED)
            if self.settled:
                return
            self.arguments[start : start + len(proposals)] = proposals

    def read(self, key: Any, build: Callable[[BeliefOf], Any]) -> tuple[Any, list[np.ndarray]]:
        """What `build` makes of the beliefs, kept under `key`, and the values of its `outputs`."""

        def compiled() -> Any:
            beliefs: dict[Block, TensorVariable] = {}
            part = build(lambda b: beliefs.setdefault(b, placeholder((1, b.count, b.size))))
            inputs = [*self.layout.inputs, *beliefs.values()]
            return part, list(beliefs), compile_graph(inputs, part.outputs)

        part, blocks, program = self.layout.cached(("loopy", key), compiled)
        found = [self.beliefs.belief(block).astype(float_dtype()) for block in blocks]
        return part, program(*self.arguments, *found)


def _particles(result: Propagated, expression: TensorVariable) -> tuple[np.ndarray, np.ndarray]:
    build = partial(OnLattice, result.layout, result.layout.lifter(expression))
    part, results = result.read(expression, build)
    values, probs = (x.reshape(*part.shape, part.width) for x in part.listed(results))
    return values, probs


def first_arguments(layout: Layout, values: Sequence[Any], rng: np.random.Generator) -> list[Any]:
    """The values of the layout's inputs, with each local's particles on its prior."""
    rows, grids = [*values, np.empty((1, 0), float_dtype())], layout.new_grids(rng)
    inputs = [*layout.core.model.inputs, layout.points]
    start = layout.cached("priors", lambda: compile_graph(inputs, layout.first_proposals()))
    return [*rows, *start(*rows), *(x for grid in grids for x in grid)]


def loopy_posterior(
    source: Source,
    specialised: Specialised,
    values: Sequence[Any],
    method: Loopy,
    seed: Any,
    device: str,
    progress: bool,
) -> Posterior:
    """The posterior of a model under `Loopy`."""
    seed, guarded = fixed_seed(seed), Guarded(source, specialised, values)
    posterior: Any = LoopyPosterior(guarded, method, seed, device, progress)
    beliefs = posterior.propagated.beliefs
    (run,) = beliefs.runs
    if beliefs.exact and method.sweeps is None:
        # On a tree the fixed point is the exact sum, which also has draws and measured errors.
        exact = Auto(memory=method.memory)
        posterior = ModelPosterior(
            source, guarded.specialised, values, exact, seed, device, progress
        )
    posterior.residuals, posterior.epsilon = run.residuals, method.epsilon
    if not posterior.converged and method.sweeps is None:
        drifting = "The particles keep moving under loopy propagation. Try Auto()."
        raise NotConverged(
            drifting if run.converged else not_converged_text(run, method), posterior
        )
    return posterior


class LoopyPosterior(SourcePosterior):
    """Beliefs of single variables, and the Bethe evidence. Their errors are unknown, so NaN."""

    def __init__(
        self, guarded: Guarded, method: Loopy, seed: int, device: str, progress: bool
    ) -> None:
        self.guarded, self._method, self._seed = guarded, method, seed
        self._device, self._progress = device, progress
        self._runs: dict[Specialised, Propagated] = {}
        result = guarded.run(lambda: self.propagated)
        self.log_evidence = float(result.beliefs.log_partition[0])
        self.exact = result.beliefs.exact and not self.core.continuous
        self.log_evidence_se = 0.0 if self.exact else np.nan
        self.converged = bool(result.beliefs.converged[0]) and result.settled

    @property
    def propagated(self) -> Propagated:
        """The beliefs, for the current reading."""
        specialised, values, method = self.guarded.specialised, self.guarded.values, self._method
        if specialised not in self._runs:
            design = specialised.checked_design(values, method, (0, 0))
            rng = np.random.default_rng(self._seed)
            result = Propagated(design, values, method, rng, self._device, self._progress)
            if result.beliefs.log_partition[0] == -np.inf:
                raise ImpossibleEvidence(
                    "The data have probability zero: propagation leaves no state."
                )
            self._runs = {specialised: result}
        return self._runs[specialised]

    @property
    def core(self) -> Core:  # type: ignore[override]
        return self.propagated.design.core

    @cached_property
    def plan(self) -> Plan:  # type: ignore[override]
        step = Step(tuple(site.name for site in self.core.sites), "loopy propagation", self.exact)
        propagation = self.propagated.propagation
        return Plan((step,), propagation.cells, propagation.bytes_per_row)

    def __getitem__(self, key: Any) -> Marginal:
        return self.guarded.run(partial(self._marginal, key))

    def _marginal(self, key: Any) -> Marginal:
        expression, name, result = self._translate(key), self._name(key), self.propagated
        layout = result.layout
        groups = tabulate(layout.lifter(expression), layout.lifter.numbering)
        if expression not in self.core.site_of and any(len(t.slots) > 1 for _, t in groups):
            raise ModelError(
                f"{name!r} reads several latents at once, whose joint law Loopy lacks."
            )
        try:
            estimate = self._estimate(expression, finite=True)
        except TooManyStates:
            estimate = self._estimate(expression, finite=False)
        marginal: Marginal
        if estimate.states is not None:
            marginal = finite_marginal(name, estimate, result.design.is_unbounded(expression))
        else:
            particles = partial(_particles, result, expression)
            marginal = ContinuousMarginal(name, estimate, particles, not self.core.continuous)
        marginal.time_axis = self._time_axis(expression)
        return marginal

    def _estimate(self, expression: TensorVariable, finite: bool) -> Estimate:
        def build(belief_of: BeliefOf) -> Any:
            arguments = self.propagated.layout, Moments(expression), belief_of
            return readout_for(*arguments, finite) or readout_for(*arguments, False)

        readout, results = self.propagated.read((expression, finite), build)
        estimate = exactly(readout.read(results))
        return replace(estimate, error=np.full(estimate.mean.shape, self.log_evidence_se))

    def mode(self) -> Values:
        if self.core.continuous:
            name = self.core.continuous[0].name
            raise ModelError(f"A joint mode needs an all-discrete posterior, and {name!r} is not.")
        result = self.propagated
        return JointValues(
            self, as_draws(result.layout, result.propagation.mode(result.arguments)), None
        )

    def _sample(self, n: int, rng: np.random.Generator) -> Values:
        raise ModelError(
            "Beliefs on a graph with loops define no joint law to draw from. Use Auto()."
        )

    def joint(self, *variables: Any) -> np.ndarray:
        raise ModelError("Loopy keeps the beliefs of single variables only. Use Auto().")
