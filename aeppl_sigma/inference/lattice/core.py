"""What is left for the lattice once predictions are set aside and closed forms are used."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from aeppl_sigma.backend import graphs
from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.backend.graphs import as_float, constant, placeholder
from aeppl_sigma.errors import ModelError
from aeppl_sigma.model.closed_forms import collapse
from aeppl_sigma.model.ir import Conditional, Model, Site
from aeppl_sigma.model.laws.free import constrain
from aeppl_sigma.model.laws.special import or_impossible

import aesara.scalar as aes
import aesara.tensor as at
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


def density_of(site: Site) -> TensorVariable:
    """The log density of each event of `site`, in the shape of its plate."""
    if site.mask is None:
        return site.law.log_density(site.value)
    return site.law.masked_log_density(site.value, constant(site.mask))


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


@dataclass(frozen=True, eq=False)
class Coordinates:
    """A continuous latent as a function of unconstrained coordinates.

    Attributes
    ----------
    free, value
        The placeholder of the coordinates, and the latent in terms of it.
    log_jacobian
        Of `value`. None where it is part of `log_density`.
    log_density
        The site's.
    centre, spread
        A guess at the prior of `free`.
    """

    free: TensorVariable
    value: TensorVariable
    log_jacobian: TensorVariable | None
    log_density: TensorVariable
    centre: TensorVariable
    spread: TensorVariable


class Core:
    """The part of a model that bears on its evidence.

    Parameters
    ----------
    closed_forms
        Whether to use them, for all latents but those in `skip`.
    whole
        Whether predictions stay too.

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
        self.site_of = {site.latent: site for site in model.sites if site.latent is not None}
        self.reads = Dependence(self.site_of)
        self._order = {site: position for position, site in enumerate(model.sites)}
        self._coordinates: dict[Site, Coordinates] = {}

        observed = [site for site in model.sites if site.observed or whole]
        roots = [x for site in observed for x in (site.value, *site.law.params)]
        needed = {*observed, *self.ancestors(*roots, *(term.log_values for term in model.terms))}
        self.predicted = [s for s in model.sites if s not in needed and s.latent is not None]
        self.reduced = replace(model, sites=[site for site in model.sites if site in needed])
        self.conditionals: list[Conditional] = []
        if closed_forms:
            self.reduced, self.conditionals = collapse(self.reduced, self.skip)
        closed = {site.latent for each in self.conditionals for site in each.sites}
        self.sites = [
            site for site in self.site_of.values() if site in needed and site.latent not in closed
        ]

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
        for site in self.reduced.sites:
            own = continuous.get(site.latent)
            terms.append(self.density(site) if own is None else own.log_density)
        for term in self.reduced.terms:
            # A potential is undefined only where nothing has weight, which its checks see to.
            potential = term in self.model.terms
            terms += [or_impossible(x) if potential else x for x in summands(term.log_values)]
        return terms

    def density(self, site: Site) -> TensorVariable:
        """As `density_of`, stretched to the site's whole plate."""
        return self._stretched(density_of(site), site)

    def _stretched(self, density: TensorVariable, site: Site) -> TensorVariable:
        shape = self.model.examples.shape(site.value)
        plate = shape[: len(shape) - site.law.event_ndim]
        if self.model.examples.shape(density) == plate:
            return density
        return at.alloc(density, *plate)

    def coordinates(self, site: Site) -> Coordinates:
        """Those of a continuous latent."""
        if site not in self._coordinates:
            self._coordinates[site] = self._new_coordinates(site)
        return self._coordinates[site]

    def _new_coordinates(self, site: Site) -> Coordinates:
        law, support, shape = site.law, site.law.support(), shape_of(site)
        if support.kind == "simplex" and not site.observed:
            shape = (*shape[:-1], shape[-1] - 1)
        elif support.kind != "real":
            raise ModelError(
                f"The unknown entries of {site.name!r} have no density on a lattice, as its law "
                f"is {law.family}. Observe all of it, or leave all of it out."
            )
        free = placeholder(shape)
        self.model.examples.values[free] = np.zeros(shape, free.dtype)
        bounds, guess = [support.lower, support.upper], list(law.guess())
        if site.observed:
            bounds, guess = self._in_gaps(site, bounds), self._in_gaps(site, guess)
        later = self.reads(*(bound for bound in bounds if bound is not None))
        if any(self._order[self.site_of[v]] >= self._order[site] for v in later):
            # A chain whose bounds move with its own past: the density enforces them.
            guess = [constrain(guess[0], *bounds)[0], guess[1]]
            return Coordinates(free, free, None, self.density(site), *guess)
        if site.observed:
            return Coordinates(free, *constrain(free, *bounds), self.density(site), *guess)
        value, log_density = law.from_free(free)
        return Coordinates(free, value, None, self._stretched(log_density, site), *guess)

    def _in_gaps(self, site: Site, tensors: Sequence) -> list:
        shape = self.model.examples.shape(site.value)
        return [x if x is None or not x.ndim else at.alloc(x, *shape)[site.gaps] for x in tensors]

    @cached_property
    def continuous_values(self) -> list[TensorVariable]:
        """The `continuous` latents in terms of their coordinates."""
        values: dict[Variable, Variable] = {}
        for site in self.continuous:
            (values[site.latent],) = graphs.replace([self.coordinates(site).value], values)
        return list(values.values())


def is_discrete(site: Site) -> bool:
    """Whether the site's latent takes whole numbers."""
    return site.law.support().kind == "integer"


def shape_of(site: Site) -> tuple[int, ...]:
    """The shape of the site's latent."""
    assert site.latent is not None
    return site.latent.type.shape


def plate_of(site: Site) -> tuple[int, ...]:
    """The same without its event axes."""
    shape = shape_of(site)
    return shape if site.observed else shape[: len(shape) - site.law.event_ndim]
