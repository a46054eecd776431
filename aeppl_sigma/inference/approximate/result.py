"""The answers that follow from an approximation. Their errors are unknown, and so NaN."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from aeppl_sigma.errors import ModelError
from aeppl_sigma.inference.approximate.beliefs import Belief
from aeppl_sigma.inference.approximate.sweeps import Sweeps
from aeppl_sigma.inference.density.backends import Host
from aeppl_sigma.inference.density.core import Core
from aeppl_sigma.inference.density.planner import Design, Planning
from aeppl_sigma.inference.estimates.averages import Estimate, JointParticles, _of_states
from aeppl_sigma.inference.estimates.expectations import Expectations
from aeppl_sigma.inference.estimates.marginals import finite_marginal
from aeppl_sigma.inference.estimates.model_result import ModelResult
from aeppl_sigma.inference.estimates.result import WeightedResult
from aeppl_sigma.inference.estimates.weighted import WeightedRows
from aeppl_sigma.inference.problem import ModelProblem
from aeppl_sigma.inference.results.marginal import Marginal
from aeppl_sigma.inference.results.plan import Plan, Step
from aeppl_sigma.inference.results.result import Result, Values
from aeppl_sigma.messages import Message
from aeppl_sigma.model.ir import Model

import numpy as np
from aesara.tensor.var import TensorVariable


class Link(NamedTuple):
    """The last messages between a variable and a factor, which are given by name.

    The product of all that reaches a variable should be its belief.
    """

    variable: str
    factor: str
    to_variable: Message
    to_factor: Message


class Report(NamedTuple):
    """What a method says of its run. `links` is called for `to_networkx`, and must pickle."""

    sweeps: Sweeps
    log_evidence: float
    links: Callable[[], Iterable[Link]]
    cells: float = 0
    memory: float = 0


class Approximate(Result):
    """A result that rests on a `Report`."""

    def take(self, report: Report) -> None:
        """Set the attributes that follow from `report`."""
        self.report, self.exact = report, False
        self.residuals, self.epsilon, self.converged, self.failure = report.sweeps

    def mode(self, *variables: Any) -> Values:
        raise ModelError(
            "An approximation by messages has no joint mode. Take each variable's most probable "
            "state from its marginal, or use Auto()."
        )

    def plan_of(self, steps: Iterable[tuple[Sequence[str], str]]) -> Plan:
        """The plan with an approximate step for each way in which some variables were fitted."""
        groups: dict[str, list[str]] = {}
        for names, how in steps:
            groups.setdefault(how, []).extend(names)
        sweeps = f"{len(self.report.sweeps.residuals)} sweeps"
        sweeps += ", not converged" * (not self.converged)
        own = (Step(tuple(names), f"{how} ({sweeps})", False) for how, names in groups.items())
        return Plan(tuple(own), self.report.cells, self.report.memory)


class _Believed(Design):
    """A design in which beliefs take the place of closed forms, and the lattice is empty."""

    @classmethod
    def of(cls, model: Model, beliefs: Sequence[Any], planning: Planning) -> "_Believed":
        core = Core(model, closed_forms=False)
        held = {site.latent for belief in beliefs for site in belief.sites}
        core.predicted = [site for latent, site in core.site_of.items() if latent not in held]
        core.sites, core.conditionals, core.terms = [], list(beliefs), []
        return cls(core, planning)

    def redrafted(self, model: Model) -> Design:
        return self.of(model, self.core.conditionals, self.planning)


class ApproximateResult(Approximate, WeightedResult):
    """The posterior of a model as a product of independent `beliefs`.

    It has all lookups, predictions and draws. A latent without a belief is a prediction: it is
    drawn from its own law, given its parents.

    Parameters
    ----------
    beliefs
        One `Belief` for each latent or block of latents that bears on the data. Their sites are
        those of ``problem.model``. `Independent` makes one from a `Message` of any family.
    """

    sites: Sequence[tuple[str, np.ndarray]] = ()
    """Under EP, each factor's name and last messages, if a later run may start from them."""

    def __init__(
        self,
        problem: ModelProblem,
        beliefs: Sequence[Belief],
        report: Report,
        seed: int,
        memory: int | None = None,
    ) -> None:
        planning = Planning(memory, "refused", closed_forms=False)
        design = _Believed.of(problem.model.draft(problem.values), beliefs, planning)
        ModelResult.__init__(self, problem, design)
        row = JointParticles(np.empty((1, 0)), np.zeros(1), np.zeros(1, int))
        rows = WeightedRows(design.layout({}), row, np.zeros(1), {})
        self.expectations = Expectations(design, problem.values, rows, Host(), seed)
        self.beliefs, self.evidence = beliefs, (float(report.log_evidence), np.nan)
        self.take(report)

    @property
    def names(self) -> list[str]:
        """Without observed functions of latents, which draws from beliefs need not reproduce."""
        source, given = self.problem.source, self.problem.values[len(self.problem.source.free) :]
        whole = {source.name_of(x) for x, y in zip(source.observed, given) if not np.isnan(y).any()}
        return [name for name in super().names if name not in whole]

    def _listed(self, expression: TensorVariable) -> Estimate | None:
        for belief in self.beliefs:
            if (found := belief.states(expression)) is not None:
                return _of_states(*found, np.zeros(found[1].shape[:-1]))
        return None

    def marginal_of(self, name: str, expression: TensorVariable) -> Marginal:
        listed = self._listed(expression)
        marginal: Any = (
            finite_marginal(name, listed, False)
            if listed
            else super().marginal_of(name, expression)
        )
        marginal._mcse = np.full(marginal._shape, np.nan)[()]
        return marginal

    def states_of(self, expression: TensorVariable) -> Estimate:
        return self._listed(expression) or super().states_of(expression)

    def message(self, name: str) -> Message:
        found = (b.message(site) for b in self.beliefs for site in b.sites if site.name == name)
        return next(found, None) or super().message(name)

    def filtered(self, key: Any) -> Marginal:
        return Result.filtered(self, key)

    @property
    def plan(self) -> Plan:  # type: ignore[override]
        plan = self.plan_of(([site.name for site in b.sites], b.how) for b in self.beliefs)
        names = tuple(site.name for site in self.design.core.predicted)
        predicted = [Step(names, "predicted from the approximation", False)] * bool(names)
        return Plan((*plan.steps, *predicted), plan.cells, plan.memory)

    def tables(self) -> None:
        return None
