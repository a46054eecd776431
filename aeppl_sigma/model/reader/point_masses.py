"""Data on a point mass that moves with a discrete latent, as in ``maximum(x, limits[z])``.

A probability outweighs any density. So where some state puts a point mass on a datum, the states
that only have a density there are ruled out.
"""

import itertools
import math
from collections.abc import Iterator
from functools import reduce

from aeppl_sigma.backend.graphs import as_float, constant, leaves, replace
from aeppl_sigma.model.ir import Model, Site, Term
from aeppl_sigma.model.laws import Check, Law
from aeppl_sigma.model.laws.categorical import coincide
from aeppl_sigma.model.laws.composite import Composite
from aeppl_sigma.model.laws.mixtures import Mixture
from aeppl_sigma.model.laws.special import all_of
from aeppl_sigma.model.reader.builder import Builder, Tensor
from aeppl_sigma.model.reader.steps import has_atoms
from aeppl_sigma.model.reader.templates import range_of, template_of

import aesara.tensor as at
import numpy as np

_MOST_STATES = 64
_DEMAND = (
    f"a limit or a point mass may move with at most {_MOST_STATES} states, and with one entry of "
    "each latent"
)


def prefer_point_masses(model: Model, builder: Builder) -> None:
    """Add a term for each such site, and checks that the states which it tries stand for all."""
    laws = {site.latent: site.law for site in model.sites if site.latent is not None}
    for site in model.sites:
        locations = _locations(site.law) if site.observed and not site.law.discrete else []
        if not (latents := [v for v in leaves(locations) if v in laws and laws[v].discrete]):
            continue
        count = int(_MOST_STATES ** (1 / len(latents)))
        states = itertools.product(*(_states(builder, v, laws[v], count) for v in latents))
        changes = [dict(zip(latents, state)) for state in states]

        claim = is_atom = all_of([site.law.is_atom(site.value), site.mask])
        if all(math.prod(v.type.shape) == 1 for v in latents):
            claim &= _is_within_bounds(site, laws.keys() - latents)
        claimed = reduce(at.or_, (replace([claim], change)[0] for change in changes))
        model.terms.append(Term(site.name, at.switch(is_atom | ~claimed, as_float(0), -np.inf)))
        for x in map(as_float, locations):
            tried = reduce(at.or_, (coincide(x, replace([x], change)[0]) for change in changes))
            model.checks.append((site.name, Check(tried, _DEMAND)))


def _locations(law: Law) -> list[Tensor]:
    """The parameters that decide where `law` has point masses. A mixture covers its own index."""
    if law.discrete:
        return list(law.params)
    if not isinstance(law, Composite) or not has_atoms(law):
        return []
    own = () if isinstance(law, Mixture) else law.operands
    return [*own, *(x for part in law.parts for x in _locations(part))]


def _is_within_bounds(site: Site, unknown: set[Tensor]) -> Tensor:
    """Whether the data are inside the support. A state that one rules out claims no other."""
    support, outside = site.law.support(), at.zeros_like(site.value, "bool")
    for bound, beyond in (support.lower, at.lt), (support.upper, at.gt):
        if bound is not None and unknown.isdisjoint(leaves([bound, site.value])):
            outside |= beyond(site.value, bound) & ~coincide(site.value, bound)
    return ~at.any(outside if site.mask is None else outside & site.mask)


def _states(builder: Builder, latent: Tensor, law: Law, count: int) -> Iterator[Tensor]:
    """Arrays that hold one state in every entry, for up to `count` states around zero."""
    low, high, _ = range_of(builder, law, template_of(law))
    low = int(max(low, min(-(count // 2), high - count + 1)))
    for state in range(low, int(min(high + 1, low + count))):
        yield constant(np.full(latent.type.shape, state), latent.dtype)
