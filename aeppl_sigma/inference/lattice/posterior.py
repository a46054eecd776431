"""The posterior of an Aesara model."""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from aeppl_sigma.backend.progress import progress as progress_bar
from aeppl_sigma.errors import ModelError, NotConverged, TooLarge
from aeppl_sigma.inference.lattice.answers import Answers
from aeppl_sigma.inference.lattice.backends import Host
from aeppl_sigma.inference.lattice.core import Core
from aeppl_sigma.inference.lattice.filtering import filtered_marginal
from aeppl_sigma.inference.lattice.joint_mode import joint_mode
from aeppl_sigma.inference.lattice.lookups import Guarded, JointValues, SourcePosterior
from aeppl_sigma.inference.lattice.marginals import joint_table, marginal_of
from aeppl_sigma.inference.lattice.predictive import Predictive
from aeppl_sigma.inference.lattice.report import plan_of
from aeppl_sigma.inference.lattice.solver import Solver, first_resolution
from aeppl_sigma.inference.lattice.specialised import Specialised
from aeppl_sigma.inference.marginal import FiniteMarginal, Marginal
from aeppl_sigma.inference.methods import Method, fixed_seed
from aeppl_sigma.inference.plan import Plan
from aeppl_sigma.inference.posterior import Values, require_room_for_draws
from aeppl_sigma.model.reader import Source

import numpy as np
from aesara.tensor.var import TensorVariable

_MAX_JOINT = 5e7


class ModelPosterior(SourcePosterior):
    """Solves a model, and answers lookups on its lattice where it can and by draws elsewhere."""

    def __init__(
        self,
        source: Source,
        specialised: Specialised,
        values: Sequence[Any],
        method: Method,
        seed: Any,
        device: str,
        progress: bool,
    ) -> None:
        self.guarded = Guarded(source, specialised, values)
        self._method, self._device, self._progress = method, device, progress
        self._seed = fixed_seed(seed)
        self._solved: dict[Specialised, Answers] = {}
        self._marginals: dict[tuple[str, TensorVariable], Marginal] = {}
        solution = self.guarded.run(lambda: self._answers.solution)
        self.exact = solution.exact
        self.log_evidence, self.log_evidence_se = solution.evidence
        if solution.failure:
            self.converged = False
            raise NotConverged(self._advice(solution.failure), self)

    @property
    def _answers(self) -> Answers:
        """Those of the current reading."""
        specialised, values, method = self.guarded.specialised, self.guarded.values, self._method
        if specialised not in self._solved:
            design, validity = specialised.checked_plan(values, method, first_resolution(method))
            with progress_bar("particles", enabled=self._progress) as advance:
                solver = Solver(design, values, method, Host(self._device), self._seed, advance)
                solution = solver.solve()
            validity.check_solution(solver, solution)
            self._solved = {specialised: Answers(solver, solution, specialised.forward)}
        return self._solved[specialised]

    @property
    def core(self) -> Core:  # type: ignore[override]
        return self._answers.core

    def _advice(self, failure: str) -> str:
        sites = self._answers.design.shared or self.core.continuous
        names = ", ".join(repr(site.name) for site in sites[:6])
        return (
            f"The particles of {names} did not converge: {failure}. Hand `log_density` to a "
            "sampler such as NUTS, or raise the tolerance. `.posterior` holds the last estimate."
        )

    @cached_property
    def plan(self) -> Plan:  # type: ignore[override]
        return plan_of(self._answers.solution)

    def __getitem__(self, key: Any) -> Marginal:
        return self.guarded.run(partial(self._marginal, key))

    def _marginal(self, key: Any) -> Marginal:
        expression, name = self._translate(key), self._name(key)
        if (name, expression) not in self._marginals:
            marginal = marginal_of(self._answers, name, expression)
            marginal.time_axis = self._time_axis(expression)
            self._marginals[name, expression] = marginal
        return self._marginals[name, expression]

    def filtered(self, variable: Any) -> Marginal:
        def ask() -> Marginal:
            expression = self._translate(variable)
            marginal = filtered_marginal(self._answers, self._name(variable), expression)
            marginal.time_axis = self._time_axis(expression)
            return marginal

        return self.guarded.run(ask)

    def _sample(self, n: int, rng: np.random.Generator) -> Values:
        require_room_for_draws(n, self._answers.entries)
        draws, _ = self._answers.draw(max(n, 1), rng)
        return JointValues(self, {latent: x[:n] for latent, x in draws.items()}, n)

    def mode(self) -> Values:
        def ask() -> Values:
            source = self.guarded.source
            observed = {source.name_of(variable) for variable in source.observed}
            asked = {source.name_of(variable) for variable in source.reported}
            found = {name: self._translate(name) for name in self.names if name not in observed}
            # What reads more is a component of an observed mixture, which is summed out.
            unobserved = [
                x for name, x in found.items() if name in asked or len(self.core.reads(x)) == 1
            ]
            return JointValues(self, joint_mode(self._answers, unobserved), None)

        return self.guarded.run(ask)

    def joint(self, *variables: Any) -> np.ndarray:
        marginals = [self[variable] for variable in variables]
        for marginal in marginals:
            if not isinstance(marginal, FiniteMarginal):
                raise ModelError(f"{marginal.name!r} is not finite, so it has no joint table.")
        shapes = {marginal.name: np.shape(marginal.mean) for marginal in marginals}
        try:
            plate = np.broadcast_shapes(*shapes.values())
        except ValueError:
            raise ModelError(
                f"Joint tables pair entries, but the shapes {shapes} do not broadcast. Index them."
            ) from None
        states = [np.asarray(marginal.states) for marginal in marginals]  # type: ignore[attr-defined]
        if math.prod(shape := (*plate, *map(len, states))) > _MAX_JOINT:
            raise TooLarge(f"A joint table of shape {shape} is too large. Ask for fewer variables.")
        return self.guarded.run(
            lambda: joint_table(self._answers, [self._translate(v) for v in variables], states)
        )

    def _predictive(self, draws: Any, rng: np.random.Generator) -> dict[str, Any]:
        source = self.guarded.source

        def ask() -> dict[str, Any]:
            unnamed = {source.names[variable] for variable in source.unnamed}
            predictive = Predictive(self._answers, unnamed, draws.latents, draws.count, rng)
            results = {}
            for key, data in self._observed.items():
                name, sites = source.name_of(key), predictive.sites_of(data)
                if name in unnamed and len(sites) == 1 and sites[0].name not in results:
                    name = sites[0].name  # as for ``y[:3]``
                results[name] = predictive.of(name, self._translate(key), data)
            return results

        return self.guarded.run(ask)

    @property
    def _observed(self) -> dict[TensorVariable, TensorVariable]:
        """For each key of `realized` that is not wholly missing, the input that holds its data."""
        source = self.guarded.source
        given = list(zip(self.core.model.inputs, self.guarded.values))[len(source.free) :]
        return {k: v for k, (v, x) in zip(source.observed, given) if not np.isnan(x).all()}

    @property
    def _observed_names(self) -> set[str]:
        sites = {site.name for site in self.core.model.sites if site.observed}
        return sites | set(map(self._name, self._observed))
