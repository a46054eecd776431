"""Conjugate pairs: beta, gamma and Dirichlet latents whose children only add to their parameters.

Each child is scored at the best value of the latent, and the latent's own term is the ratio of the
evidence to that best likelihood. All are then moderate, however large the counts or the shapes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from aeppl_sigma.backend.graphs import as_float, leaves, sum_of_others
from aeppl_sigma.backend.shapes import Shape, with_ndim, with_shape
from aeppl_sigma.messages.message import Message, message_of
from aeppl_sigma.model.closed_forms import tensors as tn
from aeppl_sigma.model.closed_forms.links import Link, keeps_plates_apart, scattered
from aeppl_sigma.model.closed_forms.powers import Power, coefficient, power_of
from aeppl_sigma.model.closed_forms.structure import Structure
from aeppl_sigma.model.closed_forms.tensors import Tensor
from aeppl_sigma.model.ir import Batched, Conditional, Site
from aeppl_sigma.model.laws import Beta, Categorical, Dirichlet, Law
from aeppl_sigma.model.laws.exponential import ConjugatePrior
from aeppl_sigma.model.laws.family import Conjugacy, Family
from aeppl_sigma.model.laws.special import or_impossible, xlogy

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Variable


class Conjugate(Conditional):
    """A latent whose law given the rest is `posterior`, with parameters in its own shape."""

    how = "conjugate update"

    def __init__(
        self, structure: Structure, site: Site, posterior: ConjugatePrior, log_terms: list[Tensor]
    ) -> None:
        self.sites, self.log_terms = (site,), log_terms
        self._structure, self._latent, self._posterior = structure, site.latent, posterior

    @cached_property
    def message(self) -> Message:
        """The posterior in natural parameters, which are expressions of the other latents."""
        return message_of(self._posterior)

    def _entry_law(self, power: Power) -> Law:
        law: Law = self._posterior
        if isinstance(law, Dirichlet):
            (alpha,) = law.params
            law = Beta(alpha, tn.entrywise(sum_of_others, alpha))
        return law.with_params(tuple(tn.at_positions(x, power.entries) for x in law.params))

    def moments(self, expression: Tensor) -> tuple[Tensor, Tensor] | None:
        structure = self._structure
        if not structure.reads(expression) & structure.bit[self._latent]:
            return as_float(expression), as_float(np.zeros(structure.shape(expression)))
        power = power_of(structure, expression, self._latent)
        moments = self._entry_law(power).moments() if power and power.exponent == 1 else None
        if moments is None or power is None or power.plain:
            return moments
        factor = coefficient(structure, expression, self._latent)
        return factor * moments[0], at.square(factor) * moments[1]

    def law_of(self, expression: Tensor) -> Law | None:
        power = power_of(self._structure, expression, self._latent)
        return self._entry_law(power) if power and power.plain else None

    def draw(self, given: Batched, n: int, rng: np.random.Generator) -> dict[Variable, np.ndarray]:
        params = given(list(self._posterior.params))
        draws = self._posterior.draw(rng, params, (n, *self._structure.shape(self._latent)))
        return {self._latent: draws.astype(params[0].dtype)}


@dataclass(frozen=True)
class _Child:
    """A child's `value`, its `law` with the latent set to 1, and the entries that it reads."""

    value: Tensor
    law: Family
    link: Link
    conjugacy: Conjugacy

    def likelihood(self, structure: Structure) -> list[Tensor]:
        """For each entry of the latent, what the child adds to its natural parameters."""
        link = self.link
        if isinstance(self.law, Categorical) and not structure.reads(self.value):
            # Known states are counted without a row of indicators for each.
            events, size = _of_events(link), link.shape[-1]
            states = at.cast(at.clip(self.value, 0, size - 1), "int64")
            positions = with_shape(states + events.entries, events.entries.shape)
            ones = events.masked(tn.filled(1, 0))
            return [scattered(tn.flat(ones), tn.flat(positions), link.shape)]
        parts = self.law.likelihood(self.value)
        return [link.collect(_sized(part, link.entries.shape)) for part in parts]

    def log_density(self, best: Tensor) -> Tensor:
        """The log density at the value `best` of the latent; for a categorical, only 0 or -inf."""
        link, (_, position, exponent) = self.link, self.conjugacy
        events = _of_events(link) if self.law.param_ndims[position] else link
        if isinstance(self.law, Categorical):
            result = or_impossible(as_float(0), (self.value >= 0) & (self.value < link.shape[-1]))
        else:
            params, x = list(self.law.params), link.spread(best)
            if exponent != 1:
                x = (x if exponent > 0 else at.switch(x > 0, x, 1)) ** as_float(exponent)
            params[position] = x if tn.is_all(params[position], 1) else params[position] * x
            result = self.law.with_params(tuple(params)).log_density(self.value)
        return events.masked(_sized(result, events.entries.shape))


def conjugate(structure: Structure, site: Site) -> Conjugate | None:
    """The closed form of the latent of `site`, if it is conjugate to all its children."""
    prior = site.law.as_conjugate_prior() if isinstance(site.law, Family) else None
    if not isinstance(prior, ConjugatePrior) or site.observed:
        return None
    if structure.reads(*prior.params) & structure.bit[site.latent]:
        return None
    links = []
    for child in structure.children(site):
        if (link := _link(structure, site, prior, child)) is None:
            return None
        links.append((child, link))
    events = [(child, _of_events(link) if prior.event_ndim else link) for child, link in links]
    if not keeps_plates_apart(structure, site, events):
        return None
    children = [_child(structure, site, child, link) for child, link in links]
    shape = structure.shape(site.latent)
    zeros = [tn.filled(0, len(shape))] * len(prior.statistic_ndims)

    def full(x: Tensor, shape: Shape = shape) -> Tensor:
        return tn.stretched(with_ndim(_sized(x, shape), len(shape)), shape)

    def total(likelihoods: Sequence[list[Tensor]]) -> list[Tensor]:
        return [tn.plus(*parts) for parts in zip(zeros, *likelihoods)]

    params = [structure.sized(x) if x in site.law.params else x for x in prior.params]
    prior = type(prior)(*(map(full, params) if prior.event_ndim else params))
    likelihoods = [child.likelihood(structure) for child in children]
    likelihood = [full(x) if prior.event_ndim else x for x in total(likelihoods)]
    posterior = prior.from_natural(*map(at.add, prior.natural(), likelihood))
    best = full(prior.maximizer(*likelihood))
    term = prior.log_relative_evidence(*likelihood)
    if drawn := [
        x for x, child in zip(likelihoods, children) if isinstance(child.law, Categorical)
    ]:
        term += xlogy(total(drawn)[0], best).sum(-1)
    terms = [full(term, shape[: len(shape) - prior.event_ndim])]
    terms += [child.log_density(best) for child in children]
    return Conjugate(structure, site, type(prior)(*map(full, posterior.params)), terms)


def _link(structure: Structure, site: Site, prior: ConjugatePrior, child: Site) -> Link | None:
    """The entries of the latent that `child` reads, if `prior` is conjugate to it."""
    conjugacy = child.law.conjugacy if isinstance(child.law, Family) else None
    if conjugacy is None or conjugacy.kernel != prior.kernel:
        return None
    others = [x for i, x in enumerate(child.law.params) if i != conjugacy.position]
    if structure.reads(child.value, *others) & structure.bit[site.latent]:
        return None
    power = power_of(structure, child.law.params[conjugacy.position], site.latent)
    if power is None or power.exponent != prior.power * conjugacy.exponent:
        return None
    if prior.kernel != "gamma" and not power.plain:  # only a rate may be scaled
        return None
    shape, extent, mask = structure.shape(site.latent), structure.shape(child.value), child.mask
    if prior.event_ndim:
        starts = power.entries[..., :1] // shape[-1] * shape[-1]
        if not np.array_equal(power.entries, starts + np.arange(shape[-1])):
            return None
        if not child.law.event_ndim:
            extent, mask = (*extent, shape[-1]), None if mask is None else mask[..., None]
        elif mask is not None and (mask.any(-1) != mask.all(-1)).any():
            return None
    return Link(np.broadcast_to(power.entries, extent), shape, mask)


def _child(structure: Structure, site: Site, child: Site, link: Link) -> _Child:
    law: Any = child.law
    params = [
        tn.stretched(tn.filled(1, 1), link.shape[-1:])
        if ndim
        else coefficient(structure, x, site.latent)
        for x, ndim in zip(law.params, law.param_ndims)
    ]
    return _Child(structure.sized(child.value), law.with_params(params), link, law.conjugacy)


def _of_events(link: Link) -> Link:
    """The link from each event of a child to the first entry of the Dirichlet row that it reads."""
    return Link(link.entries[..., 0], link.shape, None if link.mask is None else link.mask[..., 0])


def _sized(x: Any, shape: Shape) -> Tensor:
    """`x`, which broadcasts to `shape`, with its static shape; a constant if its leaves are."""
    x = as_float(x)
    sizes = [
        1 if own == 1 else size for own, size in zip(x.type.shape, shape[len(shape) - x.ndim :])
    ]
    return tn.made(x, leaves([x]), sizes) if x.owner else x
