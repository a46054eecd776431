"""The result of every engine that ends in weighted rows: exact sums, and particles."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

from aeppl_sigma.inference.density.backends import Host
from aeppl_sigma.inference.density.planner import Design
from aeppl_sigma.inference.estimates.averages import Estimate
from aeppl_sigma.inference.estimates.drawn import estimate_by_draws
from aeppl_sigma.inference.estimates.draws import Draws
from aeppl_sigma.inference.estimates.expectations import Expectations
from aeppl_sigma.inference.estimates.filtering import filtered_marginal
from aeppl_sigma.inference.estimates.joint_mode import joint_mode, marginal_mode
from aeppl_sigma.inference.estimates.marginals import marginal_of
from aeppl_sigma.inference.estimates.model_result import JointValues, ModelResult
from aeppl_sigma.inference.estimates.predictive import Predictive, observed_keys, pointwise
from aeppl_sigma.inference.estimates.weighted import DEFAULT_TOLERANCE, WeightedRows
from aeppl_sigma.inference.memory import require_room_for_draws
from aeppl_sigma.inference.problem import ModelProblem, TableProblem
from aeppl_sigma.inference.results.marginal import Marginal
from aeppl_sigma.inference.results.plan import Plan, Step
from aeppl_sigma.inference.results.result import Pointwise, Values
from aeppl_sigma.messages import Message, MessageType

import numpy as np
from aesara.tensor.var import TensorVariable

_LOCAL_TRIALS = 32
"""Each trial draw of local latents takes a fit of their particles, so they get no more."""

_WAYS = {
    "plate": "entry by entry",
    "chain": "forward and backward",
    "network": "by a junction tree",
}


class WeightedResult(ModelResult):
    """Answers lookups on the lattice where that meets the `tolerance`, and else by draws."""

    rows = "joint particles"
    modes_found = 0
    """How many modes of the global latents the particles' search found."""
    is_annealed = False
    """Whether the evidence is estimated only when it is first read."""

    def __init__(
        self,
        problem: ModelProblem,
        design: Design,
        weighted: WeightedRows,
        backend: Host,
        seed: int,
        tolerance: float = DEFAULT_TOLERANCE,
    ) -> None:
        super().__init__(problem, design)
        self.expectations = Expectations(design, problem.values, weighted, backend, seed, tolerance)
        self.exact = weighted.exact
        self.diagnostics = (
            {"effective_draws": weighted.effective_size} if design.global_sites else {}
        )
        if weighted.failure:
            names = ", ".join(
                repr(s.name) for s in (design.global_sites or design.core.continuous)[:6]
            )
            self.converged = False
            self.failure = (
                f"The estimates of {names} did not converge: {weighted.failure}. Reparametrise, "
                "tighten the priors, or raise the tolerance. `.posterior` holds the last ones."
            )

    @cached_property
    def evidence(self) -> tuple[float, float]:
        """The log evidence and its standard error."""
        return self.expectations.weighted.evidence

    @property
    def log_evidence(self) -> float:  # type: ignore[override]
        return self.evidence[0]

    @property
    def log_evidence_se(self) -> float:  # type: ignore[override]
        return self.evidence[1]

    def roughly(self) -> Any:
        """A block within which the density need only show its form, as on a sample of the data."""
        return nullcontext()

    def move_to(self, design: Design) -> None:
        old = self.expectations
        layout = design.with_particles(old.weighted.layout.states, old.weighted.layout.particles)
        self.expectations = replace(
            old, design=design, weighted=replace(old.weighted, layout=layout)
        )

    def focus(self, fitted: Any, wanted: Sequence[TensorVariable]) -> None:
        self.expectations = replace(self.expectations, fitted=fitted.expectations, wanted=wanted)

    def trial_draws(self, count: int) -> Draws:
        weighted = self.expectations.weighted
        rows = weighted.particles.points, weighted.log_weights
        count = min(count, _LOCAL_TRIALS) if weighted.layout.locals else count
        return self.expectations.draw(count, np.random.default_rng(0), rows)[0]

    def marginal_of(self, name: str, expression: TensorVariable) -> Marginal:
        return marginal_of(self.expectations, name, expression)

    def states_of(self, expression: TensorVariable) -> Estimate:
        expectations = self.expectations
        return expectations.estimate(expression) or estimate_by_draws(expectations, expression)

    def filtered(self, key: Any) -> Marginal:
        expression, name = self.translate(key), self.name_of(key)
        marginal = self.ask(lambda: filtered_marginal(self.expectations, name, expression))
        marginal.time_axis = self.time_axis(expression)
        return marginal

    def sample(self, n: int, rng: np.random.Generator) -> Values:
        require_room_for_draws(n, self.expectations.entries)
        draws, _ = self.expectations.draw(max(n, 1), rng)
        return JointValues(self, {latent: x[:n] for latent, x in draws.items()}, n)

    def mode(self) -> Values:
        source, reads = self.problem.source, self.design.core.reads
        observed = {source.name_of(variable) for variable in source.observed}
        asked = {source.name_of(variable) for variable in source.reported}
        found = {name: self.translate(name) for name in self.names if name not in observed}
        # What reads more is a component of an observed mixture, which is summed out.
        unobserved = [x for name, x in found.items() if name in asked or len(reads(x)) == 1]
        return JointValues(self, self.ask(lambda: joint_mode(self.expectations, unobserved)), None)

    def marginal_mode(self, keys: Sequence[Any]) -> Values:
        if (other := self.holding(*keys)) is not self:
            return other.marginal_mode(keys)
        return self.ask(lambda: marginal_mode(self, self.expectations, keys))

    def pointwise(self, draws: Values, rng: np.random.Generator) -> dict[str, Pointwise]:
        return pointwise(self, draws, rng)

    def by_group(self, draws: Values, by: Any) -> tuple[str, list[Any], np.ndarray]:
        return self.ask(lambda: Predictive(self, draws).by_group(by))

    @property
    def prior_predictions(self) -> list[str] | None:
        source, core = self.problem.source, self.design.core
        if observed_keys(self) or source.potentials:
            return None
        parents = {v for x, s in core.site_of.items() for v in core.reads(*s.law.params) - {x}}
        reads = {x: core.reads(self.translate(x)) for x in source.reported}
        last = [x for x, own in reads.items() if own - parents and len(core.ancestors(*own)) > 1]
        return list(map(self.name_of, source.observed or last))

    @property
    def is_evidence_pending(self) -> bool:
        return self.is_annealed and "evidence" not in vars(self)

    @property
    def observed_names(self) -> set[str]:
        sites = {site.name for site in self.problem.model.sites if site.observed}
        return sites | set(map(self.name_of, observed_keys(self)))

    @cached_property
    def plan(self) -> Plan:
        core, weighted = self.design.core, self.expectations.weighted
        layout, groups = weighted.layout, defaultdict(list)
        steps = [Step(tuple(site.name for site in c.sites), c.how, True) for c in core.conditionals]
        for site, blocks in layout.blocks_of.items():
            if blocks:
                way, finite = _WAYS[layout.elimination.how[blocks[0]]], site in layout.states
                what = "states" if finite else f"{blocks[0].size} particles each,"
                groups[f"{what} summed {way}", finite].append(site.name)
        steps += [Step(tuple(names), *key) for key, names in groups.items()]
        rows = len(weighted.log_weights) if layout.global_sites else 1
        if layout.global_sites:
            how = f"a lattice axis of {rows} {self.rows}"
            steps.append(Step(tuple(site.name for site in layout.global_sites), how, False))
        if core.predicted:
            names = tuple(site.name for site in core.predicted)
            steps.append(Step(names, "predicted on request, as no datum depends on them", True))
        return Plan(tuple(steps), layout.cells * rows, layout.bytes_per_row)

    def tables(self) -> TableProblem | None:
        def question() -> TableProblem:
            own = self.expectations
            layout = (own.extended(own.predictions) or [own.weighted.layout])[0]
            return layout.table_problem([*own.values, np.empty((1, 0), layout.points.dtype)])

        return self.ask(question) if self.expectations.weighted.exact else None

    def proposals(self) -> dict[str, Message]:
        core, weighted = self.design.core, self.expectations.weighted
        points, count = weighted.particles.points, len(weighted.log_weights)
        return {
            site.name: Message(
                MessageType.Particles,
                batch_shape=(1,),
                sample_shape=(count,),
                event_shape=(columns.stop - columns.start,),
                particles=[points[:, columns]],
                weight=np.ones((1, count)),
                log_densities=[weighted.particles.log_proposal],
            )
            for site in self.design.global_sites
            for columns in [weighted.layout.columns[core.coordinates(site).free]]
        }
