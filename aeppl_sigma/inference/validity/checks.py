"""The checks that are made before a model is solved, and after."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from aeppl_sigma.backend import graphs
from aeppl_sigma.backend.building import building
from aeppl_sigma.backend.graphs import as_float, constant
from aeppl_sigma.errors import TooLarge
from aeppl_sigma.inference.density.backends import Arrays
from aeppl_sigma.inference.density.core import Dependence
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.density.layout import Layout
from aeppl_sigma.inference.density.planner import Design, Planning, plan
from aeppl_sigma.inference.estimates.expectations import Expectations
from aeppl_sigma.inference.estimates.result import WeightedResult
from aeppl_sigma.inference.problem import ModelProblem
from aeppl_sigma.inference.results.result import Result
from aeppl_sigma.inference.validity.screening import (
    Named,
    Screen,
    all_checks,
    has_moving_support,
    potential_checks,
)
from aeppl_sigma.inference.validity.weighing import FaultWeigher, params_of
from aeppl_sigma.model.ir import Site, Term
from aeppl_sigma.model.laws import Check

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Variable
from aesara.tensor.var import TensorVariable

_WATCHED_ROWS = 64


def check_before(problem: ModelProblem, planning: Planning) -> None:
    """Raise `ModelError` for invalid inputs, and for checks that a search finds to fail."""
    design = plan(problem, planning)
    design.check_rounding(problem.values)
    Validity.of(design).check(problem.values)


def check_after(result: Result) -> None:
    """Raise `ModelError` for checks that fail at the particles of `result`."""
    if isinstance(result, WeightedResult):
        Validity.of(result.design).check_rows(result.expectations)


class Validity:
    """The checks of a design's model, as far as closed forms have not relaxed them."""

    def __init__(self, design: Design) -> None:
        self.screen, self._design = Screen(design, all_checks(design.core)), design
        self._weigher: FaultWeigher | None = None

    @classmethod
    def of(cls, design: Design) -> "Validity":
        """The one that is kept with `design`."""
        return design.core.memo(cls, lambda: cls(design))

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
        self._weigh(values, suspects)

    def faults_on(self, density: Density, rows: Arrays) -> dict[Check, np.ndarray]:
        """The checks that fail at some of the density's particles, and in which of these `rows`."""
        if not (counts := self._fault_counts(density.layout)):
            return {}
        program = density.program("faults", lambda: list(counts.values()))
        found = zip(counts, density.each_row(program, rows))
        return {check: x > 0 for check, x in found if x.any()}

    def check_faults(self, values: Sequence[Any], faults: Collection[Check]) -> None:
        """As `check`, for `faults` that the screen may have missed."""
        self._weigh(values, [(self._owners[check].name, check) for check in faults])

    def check_rows(self, expectations: Expectations) -> None:
        """As `check`, for new faults at a few rows within the posterior's bulk."""
        weighted, values = expectations.weighted, expectations.values
        if not self._fault_counts(weighted.layout):
            return
        density = expectations.density(weighted.layout)
        rows, log_weights = weighted.particles, weighted.log_weights
        chosen = np.zeros(1, int)
        if density.layout.dimension:
            bulk = rows.log_proposal[log_weights > log_weights.max() - 10].min()
            within, empty = rows.log_proposal >= bulk, log_weights == -np.inf
            parts = np.flatnonzero(within & empty), np.flatnonzero(within & ~empty)
            chosen = np.concatenate([x[:: 1 + len(x) // _WATCHED_ROWS] for x in parts])
        faults: dict[Check, Any] = {}
        for chunk in density.chunks(len(chosen)):
            faults |= self.faults_on(density, density.with_proposals(rows.points[chosen[chunk]]))
        found = self.screen.suspects(values) if faults else []
        weighed = {(name, check.demand) for name, check in found}
        missed = [c for c in faults if (self._owners[c].name, c.demand) not in weighed]
        self.check_faults(values, missed)

    @cached_property
    def _owners(self) -> dict[Check, Site | Term]:
        """The checks of each density, whether or not it has a closed form."""
        core = self._design.core
        sites = [s for s in core.model.sites if s.checked or s not in core.predicted]
        owners: dict[Check, Site | Term] = {c: site for site in sites for c in site.law.checks()}
        return owners | {c: term for term in core.model.terms for c in potential_checks(term)}

    def _weigh(self, values: Sequence[Any], suspects: Sequence[Named]) -> None:
        if not suspects:
            return
        with building():
            if self._weigher is None or not self._weigher.model.holds_for(values):
                self._weigher = FaultWeigher(self._design, values, self._owners)
            self._weigher.check(values, suspects)

    def _fault_counts(self, layout: Layout) -> dict[Check, TensorVariable]:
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
                    holds = layout.lifter(*graphs.replace([check.holds], examples)).value
                    faults = at.switch(holds, as_float(0), as_float(1))
                    counts[check] = faults.sum(list(range(1, holds.ndim)))
        return counts
