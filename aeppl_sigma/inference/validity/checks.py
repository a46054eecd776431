"""The checks that are made before a model is solved, and after."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from aeppl_sigma.backend import graphs
from aeppl_sigma.backend.building import building
from aeppl_sigma.backend.graphs import as_float, constant
from aeppl_sigma.errors import ModelError, TooLarge
from aeppl_sigma.inference.approximate.result import Approximate
from aeppl_sigma.inference.density.backends import Arrays, Host
from aeppl_sigma.inference.density.change_points import by_regime
from aeppl_sigma.inference.density.core import Core, Dependence
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.density.impossible import UNEXPLAINED
from aeppl_sigma.inference.density.layout import Layout
from aeppl_sigma.inference.density.planner import Design, Planning, design_for, plan
from aeppl_sigma.inference.estimates.model_result import ModelResult
from aeppl_sigma.inference.estimates.result import WeightedResult
from aeppl_sigma.inference.estimates.weighted import in_bulk
from aeppl_sigma.inference.loopy.model_result import LoopyModel
from aeppl_sigma.inference.particles.solver import Solver
from aeppl_sigma.inference.problem import ModelProblem
from aeppl_sigma.inference.results.result import Result
from aeppl_sigma.inference.validity.improper import check_identified, check_proper
from aeppl_sigma.inference.validity.screening import (
    NamedCheck,
    Screen,
    all_checks,
    has_moving_support,
    potential_checks,
)
from aeppl_sigma.inference.validity.weighing import FaultWeigher, params_of
from aeppl_sigma.model.ir import Model, Site, Term, invalid
from aeppl_sigma.model.laws import Check
from aeppl_sigma.model.laws.foreign import require_defined
from aeppl_sigma.model.laws.stable import rounding_check, without_rounded_zeros

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Variable
from aesara.tensor.var import TensorVariable

_WATCHED_ROWS = 64

_REACH = 5
"""Faults are looked for within so many spreads of a local proposal."""

_ROUNDED_SHARE = 0.01
"""The posterior mass within which rounding may decide a probability."""


def check_before(problem: ModelProblem, planning: Planning) -> "Validity":
    """Raise `ModelError` for invalid inputs, and for checks that a search finds to fail."""
    design = plan(problem, planning)
    design.check_rounding(problem.values)
    (validity := Validity.of(design)).check(problem.values)
    check_identified(problem, design.core)
    return validity


def check_after(result: Result) -> None:
    """Raise `ModelError` for checks that fail at the particles of `result`, or for its rounding."""
    if isinstance(result, ModelResult):
        check_proper(result)
    if isinstance(result, Approximate) or not isinstance(result, (WeightedResult, LoopyModel)):
        return
    validity, values = Validity.of(result.design), result.problem.values
    faults: dict[Any, None] = {}
    for density, rows in _watched_rows(result, validity):
        faults |= dict.fromkeys(validity.failing(density, rows))
    validity.check_faults(values, faults, after_screen=True)
    if isinstance(result, WeightedResult) and (latents := result.expectations.heaviest_latents):
        result.design.check_rounding(values, latents=latents)
    check_precision(result)


def check_precision(result: ModelResult) -> None:
    """Raise `ModelError` where rounding decides a probability, or a skipped cast would matter."""
    validity, values = Validity.of(result.design), result.problem.values
    for name, check in validity.rounding:
        if np.any(result.states_of(check.holds).mean < 1 - _ROUNDED_SHARE):
            raise invalid(name, check, np.array(False))
    if validity.rounding and validity.rounds_in_a_state(values):
        validity.check_impossible(values, result.log_evidence, result.log_evidence_se)
    for x, entries in result.problem.model.unrounded:
        found = result.states_of(x)
        with np.errstate(all="ignore"):
            floats = found.sd / np.spacing(np.float32(abs(found.mean)))
        if np.any(entries & (floats > 0) & (floats < 2)):
            raise ModelError(
                f"The posterior fixes {x.name or 'a value'!r} to within a few float32, to "
                "which the model casts it. Keep it in float64, or subtract its offset first."
            )


def require_defined_densities(problem: ModelProblem) -> None:
    """Raise `ModelError` for a density that is NaN or infinite under valid parameters."""
    model, values = problem.model.draft(problem.values), problem.values
    _require_no_nan(model)
    if own := {c.demand for s in model.sites if s.observed for c in s.law.density_checks(s.value)}:
        validity = Validity(Design(Core(model, closed_forms=False), Planning(None, "split")))
        validity.weigh(values, [x for x in validity.screen.suspects(values) if x[1].demand in own])


def _require_no_nan(model: Model) -> None:
    for site in model.sites:
        require_defined(site.name, site.law, model.examples.value, not site.observed)


def _watched_rows(
    result: WeightedResult | LoopyModel, validity: "Validity"
) -> Iterator[tuple[Density, Arrays]]:
    """Batches of a few rows in the posterior's bulk: some of density zero, and some others."""
    if isinstance(result, LoopyModel):
        layout, values = result.fit.layout, result.problem.values
        own, split = result.fit.arguments[len(values) :], 1 + 2 * len(layout.locals)
        grids = list(zip(own[split::2], own[split + 1 :: 2]))
        yield Density(layout, values, Host(), grids), own[:split]
    elif validity.fault_counts((weighted := result.expectations.weighted).layout):
        density, points = result.expectations.density(weighted.layout), weighted.particles.points
        within = in_bulk(np, weighted.log_weights, weighted.particles.log_proposal, depth=10)
        empty = weighted.log_weights == -np.inf
        groups = np.flatnonzero(within & empty), np.flatnonzero(within & ~empty)
        points = points[np.concatenate([x[:: 1 + len(x) // _WATCHED_ROWS] for x in groups])]
        for chunk in density.chunks(len(points) if density.dimension else 1):
            yield density, density.with_proposals(points[chunk if density.dimension else slice(1)])


class Validity:
    """The checks of a design's model, as far as closed forms have not relaxed them.

    Attributes
    ----------
    rounding
        That rounding does not decide the probability of a latent, or of data that read one.
    """

    def __init__(self, design: Design) -> None:
        _require_no_nan(design.model)
        self.screen, self._design = Screen(design, all_checks(design.core)), design
        core, sites = design.core, design.model.sites
        sites = [s for s in sites if s not in core.predicted and core.reads(s.value, *s.law.params)]
        self.rounding = [(s.name, c) for s in sites if (c := rounding_check(s.law, s.value))]
        self._weigher: FaultWeigher | None = None

    @classmethod
    def of(cls, design: Design) -> "Validity":
        """The one that is kept with `design`."""
        return design.core.memo("validity", lambda: cls(design))

    def check(self, values: Sequence[Any], unknown: Collection[Variable] = ()) -> None:
        """Raise `ModelError` for a check that fails with weight, unless `unknown` inputs decide."""
        suspects = self.screen.suspects(values)
        if unknown:
            reads, core = Dependence(unknown), self._design.core
            suspects = [
                (name, check)
                for name, check in suspects
                if not reads(check.holds, *params_of(core.ancestors(check.holds)))
            ]
        self.weigh(values, suspects)

    def faults_on(self, density: Density, rows: Arrays) -> dict[Check, Any]:
        """For the checks that read particles or windows, in which of these `rows` each fails."""
        if not (counts := self.fault_counts(density.layout)):
            return {}
        program = density.program("faults", lambda: list(counts.values()))
        # The outermost local particles have no weight, and often overflow.
        grids = [
            (x.clip(x[:, 3:4], x[:, -4:-3]) if density.meshes else x.clip(-_REACH, _REACH), weights)
            for x, weights in density.grids
        ]
        return {check: x > 0 for check, x in zip(counts, density.each_row(program, rows, grids))}

    def failing(self, density: Density, rows: Arrays) -> list[Check]:
        """The checks that fail in some of these `rows`."""
        return [check for check, fails in self.faults_on(density, rows).items() if fails.any()]

    def check_faults(
        self, values: Sequence[Any], faults: Collection[Check], after_screen: bool = False
    ) -> None:
        """Raise `ModelError` if one of `faults` has weight. `after_screen` skips its suspects."""
        found = self.screen.suspects(values) if faults and after_screen else []
        weighed = {(name, check.demand) for name, check in found}
        named = [(self._owners[check].name, check) for check in faults]
        self.weigh(values, [(name, c) for name, c in named if (name, c.demand) not in weighed])

    @cached_property
    def _rounding_screen(self) -> Screen:
        return Screen(self._design, self.rounding)

    def rounds_in_a_state(self, values: Sequence[Any]) -> bool:
        """Whether one of the `rounding` checks fails at some states of finite latents."""
        return bool(self._rounding_screen.failing_states(values))

    def may_round(self, values: Sequence[Any]) -> bool:
        """Whether `check_precision` could fail for these inputs. For most models it never can."""
        if self._design.model.unrounded or not self.rounding:
            return bool(self._design.model.unrounded)
        listed = {named for named, _ in self._rounding_screen.exhaustive}
        return listed != set(self.rounding) or self.rounds_in_a_state(values)

    def check_impossible(
        self, values: Sequence[Any], log_evidence: float = -np.inf, error: float = 0
    ) -> None:
        """Raise `ModelError` if what only rounding makes impossible would add to the evidence."""
        if not self.rounding:
            return
        model = self._design.model.draft(values)
        found, own_error = float(np.finfo(float).min), 0.0
        with building(), suppress(*UNEXPLAINED):
            sites = [replace(site, law=without_rounded_zeros(site.law)) for site in model.sites]
            with suppress(TooLarge):
                design = design_for(replace(model, sites=sites), values, Planning(None, "split"))
                found, own_error = Solver(design, values, Host(), 0).solve().evidence
            if found > log_evidence + _ROUNDED_SHARE + 5 * np.nansum([error, own_error]):
                raise invalid(*self.rounding[0], np.array(False))

    @cached_property
    def _owners(self) -> dict[Check, Site | Term]:
        """The checks of each density, whether or not it has a closed form."""
        core = self._design.core
        sites = [s for s in core.model.sites if s.checked or s not in core.predicted]
        owners: dict[Check, Site | Term] = {c: site for site in sites for c in site.law.checks()}
        owners |= {c: s for s in sites if s.observed for c in s.law.density_checks(s.value)}
        return owners | {c: term for term in core.model.terms for c in potential_checks(term)}

    def weigh(self, values: Sequence[Any], suspects: Sequence[NamedCheck]) -> None:
        """Raise `ModelError` for the first of `suspects` that fails with weight."""
        if not suspects:
            return
        with building():
            if self._weigher is None or not self._weigher.model.holds_for(values):
                self._weigher = FaultWeigher(self._design, values, self._owners)
            self._weigher.check(values, suspects)

    def fault_counts(self, layout: Layout) -> dict[Check, TensorVariable]:
        """For the checks that read particles or windows, at how many cells of a row each fails."""
        return layout.memo("faults", lambda: self._count_faults(layout))

    def _count_faults(self, layout: Layout) -> dict[Check, TensorVariable]:
        core, spans, counts = layout.core, self._design.spans(self._design.discrete), {}
        watched = {site for site in core.sites if site not in spans or not spans[site].whole}
        closed: list[Any] = [site.latent for each in core.conditionals for site in each.sites]
        examples = {x: constant(core.model.examples.value(x), x.dtype) for x in closed}
        for check, owner in self._owners.items() if watched else ():
            parents = {core.site_of[latent] for latent in core.reads(check.holds)}
            moving = any(has_moving_support(core, site) for site in parents)
            if parents & watched and not (moving or check.singular or owner in core.predicted):
                with suppress(TooLarge):
                    (holds,) = graphs.replace([check.holds], examples)
                    faults = by_regime(core, at.switch(holds, as_float(0), as_float(1)), core.terms)
                    parts = [layout.lifter(x).value for x in faults]
                    counts[check] = at.add(*(x.sum(list(range(1, x.ndim))) for x in parts))
        return counts
