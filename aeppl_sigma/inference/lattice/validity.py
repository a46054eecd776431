"""Parameters must be valid, and potentials defined, wherever the rest of the model has weight.

A `Screen` finds the checks that can fail at all, and the particles of the solved model show those
that it missed. For most models there are none. For each one found, the model is solved without the
densities that are undefined where it fails.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from aeppl_sigma.backend import graphs
from aeppl_sigma.backend.building import building
from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.backend.graphs import as_float, constant, placeholder
from aeppl_sigma.errors import ImpossibleEvidence, ModelError, TooLarge
from aeppl_sigma.inference.lattice.answers import Answers
from aeppl_sigma.inference.lattice.backends import Arrays, Host
from aeppl_sigma.inference.lattice.core import Core, Dependence, density_of, is_discrete, summands
from aeppl_sigma.inference.lattice.layout import Layout
from aeppl_sigma.inference.lattice.planner import Design, design_for
from aeppl_sigma.inference.lattice.propagated import Propagated
from aeppl_sigma.inference.lattice.screening import (
    Named,
    Screen,
    all_checks,
    failures,
    has_moving_support,
    potential_checks,
)
from aeppl_sigma.inference.lattice.solution import Solution
from aeppl_sigma.inference.lattice.solver import Solver, first_resolution
from aeppl_sigma.inference.lattice.target import Target
from aeppl_sigma.inference.methods import Auto, Lattice, Loopy, Method
from aeppl_sigma.model.forward import Forward
from aeppl_sigma.model.ir import Examples, Model, Site, Term
from aeppl_sigma.model.laws import Bernoulli, Check
from aeppl_sigma.model.laws.lenient import Lenient, where_valid
from aeppl_sigma.model.laws.special import all_of

import aesara.scalar as aes
import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Variable
from aesara.tensor.var import TensorVariable

_NEGLIGIBLE = 1e-4
"""The weight that invalid values may have, unless they are states of finite latents."""

_WATCHED_ROWS = 64
_DRAW_CELLS = 3e6
_ROUGH = Lattice(particles=32)


class Validity:
    """The checks of a model, as far as closed forms have not relaxed them."""

    def __init__(self, design: Design, method: Method) -> None:
        self.screen = Screen(design, all_checks(design.core))
        self._design, self._method = design, method
        self._judge: _Judge | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_judge": None}

    def check(self, values: Sequence[Any], unknown: Collection[Variable] = ()) -> None:
        """Raise `ModelError` for a check that fails with weight, unless `unknown` inputs decide."""
        suspects = self.screen.suspects(values)
        if unknown:
            reads, core = Dependence(unknown), self._design.core
            suspects = [
                (name, check)
                for name, check in suspects
                if not reads(check.holds, *_params(core.ancestors(check.holds)))
            ]
        self._weigh(values, suspects)

    def faults_on(self, target: Target, rows: Arrays) -> dict[Check, np.ndarray]:
        """The checks that fail at some of the target's particles, and in which of these `rows`."""
        layout = target.layout
        counts = layout.cached("faults", lambda: self._fault_counts(layout))
        if not counts:
            return {}
        program = target.program("faults", lambda: list(counts.values()))
        found = zip(counts, target.each_row(program, rows))
        return {check: x > 0 for check, x in found if x.any()}

    def check_faults(self, values: Sequence[Any], faults: Collection[Check]) -> None:
        """As `check`, for `faults` that the screen may have missed."""
        self._weigh(values, [(self._owners[check].name, check) for check in faults])

    def check_solution(self, solver: Solver, solution: Solution) -> None:
        """After `check`, the same for new faults at a few rows within the posterior's bulk."""
        target, rows, log_weights = solver.target, solution.rows, solution.log_weights
        if not target.layout.cached("faults", lambda: self._fault_counts(target.layout)):
            return
        chosen = np.zeros(1, int)
        if target.layout.dimension:
            bulk = rows.log_proposal[log_weights > log_weights.max() - 10].min()
            within, empty = rows.log_proposal >= bulk, log_weights == -np.inf
            parts = np.flatnonzero(within & empty), np.flatnonzero(within & ~empty)
            chosen = np.concatenate([x[:: 1 + len(x) // _WATCHED_ROWS] for x in parts])
        faults: dict[Check, Any] = {}
        for chunk in target.chunks(len(chosen)):
            faults |= self.faults_on(target, target.with_proposals(rows.points[chosen[chunk]]))
        found = self.screen.suspects(solver.values) if faults else []
        weighed = {(name, check.demand) for name, check in found}
        missed = [c for c in faults if (self._owners[c].name, c.demand) not in weighed]
        self.check_faults(solver.values, missed)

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
        # Planning fixes sizes at the values that it saw, so the judge has guards of its own.
        with building():
            if self._judge is None or not self._judge.model.holds_for(values):
                self._judge = _Judge(self._design.core.model, values, self._method, self._owners)
            self._judge.check(values, suspects)

    def _fault_counts(self, layout: Layout) -> dict[Check, TensorVariable]:
        """For the checks that read particles or windows, at how many cells of a row each fails."""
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


def _params(sites: Sequence[Site]) -> list[TensorVariable]:
    return [param for site in sites for param in site.law.params]


class _Judge:
    """Weighs the faults of suspect checks."""

    def __init__(
        self, model: Model, values: Sequence[Any], method: Method, owners: dict[Check, Site | Term]
    ) -> None:
        latents = [site.latent for site in model.sites if site.latent is not None]
        known = {v: model.examples.value(v) for v in latents} | dict(zip(model.inputs, values))
        self.model = replace(model, examples=Examples(known), guards=[])
        self._core, self._method = Core(self.model, closed_forms=False), method
        self._design = Design(self._core, [], method.memory_limit)
        self._owners = owners
        self._screen = Screen(self._design, [(x.name, c) for c, x in self._owners.items()])
        self._rests: dict[Any, _Rest] = {}

    def check(self, values: Sequence[Any], suspects: Sequence[Named]) -> None:
        """Raise `ModelError` for the first that fails with weight."""
        faulty = [c for _, c in (*self._screen.suspects(values), *suspects) if c in self._owners]
        # A loose check is settled by those of the densities that it stands for.
        loose = {(check.demand, check.singular) for _, check in suspects if check.loose}
        cases = [(name, check) for name, check in suspects if not check.loose]
        cases += [(self._owners[c].name, c) for c in faulty if (c.demand, c.singular) in loose]
        for name, check in cases:
            if not self._core.reads(check.holds):
                replace(self.model, checks=[(name, check)]).validate(values)
        solved: dict[Any, Any] = {}
        for name, check in cases:
            if self._has_weight(check, faulty, values, solved):
                raise ModelError(
                    f"Invalid value for {name!r}: {check.demand}, but the latents that it depends "
                    "on can break that. Transform them, or rule such values out by their priors "
                    "or by a potential."
                )

    def _is_finite(self, site: Site) -> bool:
        return is_discrete(site) and bool(self._design.spans([site])[site].whole)

    def _has_weight(
        self, check: Check, faulty: Sequence[Check], values: Any, solved: dict[Any, Any]
    ) -> bool:
        core, holds = self._core, check.holds
        ancestors = frozenset(core.ancestors(holds))
        finite = all(self._is_finite(core.site_of[latent]) for latent in core.reads(holds))
        # Densities that fail together must not rule each other's faults out.
        undefined = frozenset(
            self._owners[other]
            for other in faulty
            if finite or not ancestors.isdisjoint(core.ancestors(other.holds))
        )
        # Data cannot vouch for arithmetic that no density owns, but for an index they never read.
        owned = any(check.demand == own.demand for own in self._owners)
        for with_data in (True, False) if owned or check.clipped else (False,):
            key = ancestors, undefined, finite, with_data, check.clipped
            if key not in self._rests:
                self._rests[key] = _Rest(self._rest(*key), self._method)
            with suppress(TooLarge):  # then the prior has to do
                share = self._rests[key].share(holds, values, solved)
                return share > (0 if finite else _NEGLIGIBLE)
        return True

    def _rest(
        self, ancestors: frozenset[Site], undefined: Any, finite: bool, with_data: bool, clips: bool
    ) -> Model:
        """The model for a check that reads `ancestors`, without the `undefined` densities.

        Where those are defined, their zeros stay. What descends from an undefined latent is
        undefined too: it keeps its zeros if that latent's states can be listed, and else goes.
        If the model `clips` the index checked, all that may read it goes, but for the `ancestors`.
        """
        core, sites, terms = self._core, [], []
        latents = [site for site in core.site_of.values() if site in undefined]
        listed = {site for site in latents if finite and self._is_finite(site)}
        gone = set(latents) - listed - ancestors

        def descends(roots: set[Site], *expressions: TensorVariable) -> bool:
            return bool(roots) and not roots.isdisjoint(core.ancestors(*expressions))

        def vouches(*own: TensorVariable) -> bool:
            return with_data and not (clips and _may_clip([*own, *_params(core.ancestors(*own))]))

        for site in self.model.sites:
            own = [site.value, *site.law.params]
            if descends(gone, *own) or not (site in ancestors or vouches(*own)):
                continue
            if site.latent is None and (site in undefined or descends(listed, *own)):
                terms += [Term(site.name, x) for x in _zeros(site)]
            elif site in undefined:
                sites.append(replace(site, law=Lenient(site.law, flat=site in listed)))
            else:
                sites.append(site)
        for term in self.model.terms:
            for x in (x for x in summands(term.log_values) if vouches(x) and not descends(gone, x)):
                if term in undefined or descends(listed, x):
                    x = _log_indicator(at.neq(x, -np.inf))
                terms.append(Term(term.name, x))

        observed = [site for site in sites if site.observed]
        needed = ancestors.union(core.ancestors(*_params(observed), *(t.log_values for t in terms)))
        kept = {site.latent for site in [*observed, *needed]}
        sites = [site for site in sites if site.latent in kept]
        chains = [c for c in self.model.chains if core.reads(*(d.path for d in c.draws)) <= kept]
        return replace(self.model, sites=sites, terms=terms, checks=[], chains=chains)


def _may_clip(expressions: Sequence[TensorVariable]) -> bool:
    """Whether these clip whole numbers, or have a loop whose step does."""
    return any(
        (isinstance(getattr(node.op, "scalar_op", None), aes.Clip) and "int" in node.out.dtype)
        or _may_clip(getattr(node.op, "updates", ()))
        for node in toposort(expressions)
    )


def _log_indicator(allowed: TensorVariable) -> TensorVariable:
    return at.switch(allowed, as_float(0), as_float(-np.inf))


def _zeros(site: Site) -> Iterator[TensorVariable]:
    """A log weight that rules out where the data are impossible under valid parameters."""
    law, support = site.law, site.law.support()
    if law.discrete:
        possible = density_of(site) > -np.inf
    else:
        # The density would keep closed forms from the latents that it reads.
        ends = [(support.lower, at.ge), (support.upper, at.le)] * (not law.event_ndim)
        possible = all_of(within(site.value, end) for end, within in ends if end is not None)
        if possible is not None and site.mask is not None:
            possible |= constant(~site.mask)
    if possible is not None:
        yield _log_indicator(possible | ~where_valid(law))


class _Rest:
    """What is left of a model to weigh faults by. Its seeds are fixed, and so is the verdict."""

    def __init__(self, model: Model, method: Method) -> None:
        self._model, self._method, self._forward = model, method, Forward(model)
        self._designs: dict[Any, Design] = {}

    def share(self, holds: TensorVariable, values: Sequence[Any], solved: dict[Any, Any]) -> float:
        """The probability that `holds` fails. `solved` keeps solutions for these `values`."""
        try:
            if self not in solved:
                solver = Solver(self._design(None, values), values, _ROUGH, Host(), 0)
                solved[self] = Answers(solver, solver.solve(), self._forward)
        except ImpossibleEvidence:
            return 0
        except TooLarge:
            if not isinstance(self._method, Loopy):
                raise
            return self._belief(holds, values, self._method)
        answers, core = solved[self], solved[self].core
        if all(is_discrete(core.site_of[latent]) for latent in core.reads(holds)):
            estimate = answers.estimate(holds)
            if estimate is not None and estimate.probs is not None:
                return estimate.probs[..., 0].max(initial=0)
        size = answers.entries + np.prod(self._model.examples.shape(holds))
        count = int(np.clip(_DRAW_CELLS / size, 16, 2 / _NEGLIGIBLE))
        solution = answers.solution
        rows = (solution.rows.points, solution.log_weights) if solution.proposal else None
        with np.errstate(all="ignore"):
            draws, _ = answers.draw(count, np.random.default_rng(0), rows)
            (found,) = answers.evaluate(draws, [holds])
            return failures(core, self._forward, values, draws, holds, found).mean()

    def _design(self, holds: TensorVariable | None, values: Sequence[Any]) -> Design:
        """For exact sums; or for propagation, with a last latent that says if `holds` fails."""
        if holds not in self._designs:
            model = self._model
            method: Method = Auto(memory=self._method.memory)
            if holds is not None:
                fault = placeholder(model.examples.shape(holds), "int64")
                model.examples.values[fault] = np.zeros(fault.type.shape, "int64")
                sites = [*model.sites, Site("fault", Bernoulli(~holds), fault, fault)]
                model, method = replace(model, sites=sites), self._method
            elif isinstance(self._method, Loopy):
                method = Auto(memory=min(method.memory_limit, 1 << 26))
            self._designs[holds] = design_for(model, values, method, first_resolution(_ROUGH))
        return self._designs[holds]

    def _belief(self, holds: TensorVariable, values: Sequence[Any], method: Loopy) -> float:
        design = self._design(holds, values)
        result = Propagated(design, values, method, np.random.default_rng(0))
        if result.beliefs.log_partition[0] == -np.inf:
            return 0
        (block,) = result.layout.blocks_of[design.core.sites[-1]]
        return result.beliefs.belief(block)[..., 1].max(initial=0)
