"""What is left for the lattice once predictions are set aside and closed forms are used."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from aeppl_sigma.backend import graphs
from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.inference.caches import Memo
from aeppl_sigma.inference.density.change_points import by_regime
from aeppl_sigma.inference.density.coordinates import Coordinates, coordinates_of, log_density_of
from aeppl_sigma.inference.density.tallies import tallied
from aeppl_sigma.model.closed_forms import collapse
from aeppl_sigma.model.ir import Conditional, Model, Site
from aeppl_sigma.model.laws.special import or_impossible
from aeppl_sigma.model.pooling import pooled_terms

import aesara.scalar as aes
import numpy as np
from aesara.graph.basic import Variable
from aesara.tensor.elemwise import DimShuffle, Elemwise
from aesara.tensor.math import Sum
from aesara.tensor.var import TensorVariable


class Dependence:
    """Which of some variables an expression reads."""

    def __init__(self, variables: Iterable[Variable]) -> None:
        self._reads = {variable: frozenset([variable]) for variable in variables}

    def __call__(self, *expressions: Variable) -> frozenset[Variable]:
        for node in toposort(expressions, self._reads):
            found = self._union(node.inputs)
            self._reads.update({v: found for v in node.outputs if v not in self._reads})
        return self._union(expressions)

    def _union(self, variables: Iterable[Variable]) -> frozenset[Variable]:
        parts = {self._reads[v] for v in variables if self._reads.get(v)}
        return parts.pop() if len(parts) == 1 else frozenset().union(*parts)


def summands(total: TensorVariable) -> Iterator[TensorVariable]:
    """Tensors whose sums add up to that of `total`, so that a summed potential keeps its plates."""
    stack = [(total, as_float(1))]
    while stack:
        x, factor = stack.pop()
        op, inputs = (x.owner.op, x.owner.inputs) if x.owner else (None, [])
        scalar_op = op.scalar_op if isinstance(op, Elemwise) and x.ndim == 0 else None
        fixed = [v for v in inputs if v.owner is None and hasattr(v, "data")]
        if isinstance(op, (Sum, DimShuffle)) or isinstance(scalar_op, aes.Add):
            stack.extend((v, factor) for v in inputs)
        elif isinstance(scalar_op, (aes.Sub, aes.Neg)):
            stack.extend((v, factor) for v in inputs[:-1])
            stack.append((inputs[-1], as_float(-factor.data)))
        elif isinstance(scalar_op, aes.Mul) and len(fixed) == len(inputs) - 1:
            (rest,) = (v for v in inputs if v not in fixed)
            stack.append((rest, as_float(factor.data * math.prod(v.data for v in fixed))))
        else:
            yield x if factor.data == 1 else factor * x


class Core:
    """The simplified model: the part that bears on the evidence and has no closed form.

    Parameters
    ----------
    model
        A draft, which gains the guards that closed forms rely on.
    closed_forms
        Whether to use them, for all latents but those in `skip`.
    whole
        Whether predictions stay too, and each observation keeps a factor of its own.

    Attributes
    ----------
    sites : list of Site
        Those of the latents on the lattice.
    conditionals : list of Conditional
        The latents with closed forms, in the order in which they were summed out.
    predicted : list of Site
        The latents that no datum and no potential depends on.
    """

    def __init__(
        self, model: Model, closed_forms: bool, skip: Collection[Variable] = (), whole: bool = False
    ) -> None:
        self.model, self.closed_forms, self.skip = model, closed_forms, frozenset(skip)
        self.whole = whole
        self.site_of = {site.latent: site for site in model.sites if site.latent is not None}
        self.reads = Dependence(self.site_of)
        self._order = {site: position for position, site in enumerate(model.sites)}
        self._coordinates: dict[Site, Coordinates] = {}
        self.memo = Memo()

        observed = [site for site in model.sites if site.observed or whole]
        roots = [x for site in observed for x in (site.value, *site.law.params)]
        needed = {*observed, *self.ancestors(*roots, *(term.log_values for term in model.terms))}
        self.predicted = [s for s in model.sites if s not in needed and s.latent is not None]
        self.reduced = replace(model, sites=[site for site in model.sites if site in needed])
        self.conditionals: list[Conditional] = []
        if closed_forms:
            self.reduced, self.conditionals = self._collapsed(self.reduced)
        closed = {site.latent for each in self.conditionals for site in each.sites}
        self.sites = [
            site for site in self.site_of.values() if site in needed and site.latent not in closed
        ]

    def _collapsed(self, model: Model) -> tuple[Model, list[Conditional]]:
        """The closed forms of `model`; or of its tallies, if those leave no continuous latent."""
        priors = (self.log_density(s) for s in model.sites if not s.observed and is_discrete(s))
        potentials = (x for term in model.terms for x in summands(term.log_values))
        if not self.whole and (totals := tallied(self, model, itertools.chain(priors, potentials))):
            reduced, conditionals = collapse(totals, self.skip)
            if conditionals and all(is_discrete(s) for s in reduced.sites if s.latent is not None):
                return reduced, conditionals
        return collapse(model, self.skip)

    def with_sites(self, model: Model, changes: Mapping[Site, Site]) -> "Core":
        """The same choices for a `model` with further sites, which replace some on the lattice."""
        new = Core(model, closed_forms=False)
        new.reduced, new.conditionals, new.predicted = (
            self.reduced,
            self.conditionals,
            self.predicted,
        )
        new.sites = [changes.get(site, site) for site in self.sites]
        new.chained = {changes.get(site, site) for site in self.chained}
        new._coordinates |= self._coordinates
        return new

    def ancestors(self, *expressions: Variable) -> list[Site]:
        """The sites of the latents that `expressions` depend on, directly or not, parents first."""
        found: set[Variable] = set()
        frontier = self.reads(*expressions)
        while frontier:
            found |= frontier
            params = [param for v in frontier for param in self.site_of[v].law.params]
            frontier = self.reads(*params) - found
        return sorted((self.site_of[latent] for latent in found), key=self._order.__getitem__)

    @cached_property
    def continuous(self) -> list[Site]:
        """The sites on the lattice that need particles."""
        return [site for site in self.sites if not is_discrete(site)]

    @cached_property
    def closed_entries(self) -> int:
        """The number of entries of the latents that have a closed form."""
        latents: list[Any] = [site.latent for each in self.conditionals for site in each.sites]
        return sum(math.prod(latent.type.shape) for latent in latents)

    @cached_property
    def chained(self) -> set[Site]:
        """The sites of chains, and those that do nothing but start one."""
        found = {site for site in self.sites if site.time_axis is not None}
        for chain in self.model.chains:
            steps = [param for draw in chain.draws for param in draw.law.params]
            throughout = self.reads(*steps, *chain.sequences.values())
            for state in chain.states:
                starts = [self.site_of[v] for v in self.reads(state.initial) - throughout]
                lags = len(self.model.examples.value(state.initial))
                if len(starts) <= lags:
                    found.update(site for site in starts if not site.law.event_ndim)
        return found

    @cached_property
    def terms(self) -> list[TensorVariable]:
        """Tensors whose sums add up to the log joint density of the states and coordinates."""
        continuous = {site.latent: self.coordinates(site) for site in self.continuous}
        terms = [c.log_jacobian for c in continuous.values() if c.log_jacobian is not None]
        # An exact sum takes one pass, which the statistics of the data would take too.
        may_pool, inputs = continuous and not self.whole, Dependence(self.model.inputs)
        for site in self.reduced.sites:
            own = continuous.get(site.latent)
            pooled = may_pool and pooled_terms(self.model, site, self.reads, inputs)
            terms += pooled or [self.log_density(site) if own is None else own.log_density]
        for term in self.reduced.terms:
            # A potential is undefined only where nothing has weight, which its checks see to.
            potential = term in self.model.terms
            terms += [or_impossible(x) if potential else x for x in summands(term.log_values)]
        return terms if self.whole else [y for x in terms for y in by_regime(self, x, terms)]

    def log_density(self, site: Site) -> TensorVariable:
        """The log density of each event of `site`, in the shape of its plate."""
        return self.memo(("log density", site), lambda: log_density_of(self.model, site))

    def in_state(self, expression: TensorVariable, site: Site, state: int) -> Any:
        """The example value of `expression`, with every entry of the site's latent in `state`."""
        states = graphs.constant(np.full(site.value.type.shape, state))
        return self.model.examples.value(graphs.replace([expression], {site.latent: states})[0])

    def coordinates(self, site: Site) -> Coordinates:
        """The unconstrained coordinates of a continuous latent."""
        if site not in self._coordinates:
            support = site.law.support()
            read = self.reads(*(x for x in (support.lower, support.upper) if x is not None))
            # A chain whose bounds move with its own past cannot take its coordinates from them.
            circular = any(self._order[self.site_of[v]] >= self._order[site] for v in read)
            bounds = [None, None] if circular else None
            self._coordinates[site] = coordinates_of(self.model, site, bounds)
        return self._coordinates[site]

    @cached_property
    def continuous_values(self) -> list[TensorVariable]:
        """The `continuous` latents in terms of their coordinates."""
        values: dict[Variable, Variable] = {}
        for site in self.continuous:
            (values[site.latent],) = graphs.replace([self.coordinates(site).value], values)
        return list(values.values())


def is_discrete(site: Site) -> bool:
    """Whether the site's latent takes whole numbers, and is summed over them."""
    return site.kind == "integer" and not site.sampled
