"""The posterior of an Aesara model under loopy propagation."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from aeppl_sigma.errors import ImpossibleEvidence, ModelError, NotConverged
from aeppl_sigma.inference.lattice.averages import Estimate, exactly
from aeppl_sigma.inference.lattice.continuous import ContinuousMarginal
from aeppl_sigma.inference.lattice.core import Core
from aeppl_sigma.inference.lattice.draws import as_draws
from aeppl_sigma.inference.lattice.lookups import Guarded, JointValues, SourcePosterior
from aeppl_sigma.inference.lattice.marginals import finite_marginal
from aeppl_sigma.inference.lattice.moments import Moments
from aeppl_sigma.inference.lattice.posterior import ModelPosterior
from aeppl_sigma.inference.lattice.propagated import Propagated
from aeppl_sigma.inference.lattice.readouts import BeliefOf, OnLattice, TooManyStates, readout_for
from aeppl_sigma.inference.lattice.specialised import Specialised
from aeppl_sigma.inference.loopy import not_converged_text
from aeppl_sigma.inference.marginal import Marginal, read_only
from aeppl_sigma.inference.methods import Auto, Loopy, fixed_seed
from aeppl_sigma.inference.plan import Plan, Step
from aeppl_sigma.inference.posterior import Posterior, Values
from aeppl_sigma.model.lifting import tabulate
from aeppl_sigma.model.reader import Source

import numpy as np
from aesara.tensor.var import TensorVariable


def _particles(result: Propagated, expression: TensorVariable) -> tuple[np.ndarray, np.ndarray]:
    build = partial(OnLattice, result.layout, result.layout.lifter(expression))
    part, results = result.read(expression, build)
    values, probs = (x.reshape(*part.shape, part.width) for x in part.listed(results))
    return values, probs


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
    posterior.residuals, posterior.epsilon = read_only(np.array(run.residuals)), method.epsilon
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
            design, _ = specialised.checked_plan(values, method, (0, 0))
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
