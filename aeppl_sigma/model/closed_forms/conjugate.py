"""Conjugate pairs: beta, gamma and Dirichlet latents whose children only add to their parameters.

Each child is scored at the best value of the latent, and the latent's own term is the ratio of the
evidence to that best likelihood. All are then moderate, however large the counts or the shapes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from aeppl_sigma.backend.graphs import as_float, sum_of_others
from aeppl_sigma.model.closed_forms import tensors as tn
from aeppl_sigma.model.closed_forms.links import Link, keeps_plates_apart, scattered
from aeppl_sigma.model.closed_forms.powers import Power, coefficient, power_of
from aeppl_sigma.model.closed_forms.structure import Structure
from aeppl_sigma.model.closed_forms.tensors import Tensor
from aeppl_sigma.model.ir import Batched, Conditional, Site
from aeppl_sigma.model.laws import Beta, Dirichlet, Gamma, InverseGamma, Law
from aeppl_sigma.model.laws.gammas import log_negative_binomial, log_peak, log_polya
from aeppl_sigma.model.laws.special import or_impossible, xlogy

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Variable

Formula = Callable[..., Tensor]


@dataclass(frozen=True)
class _Likelihood:
    """A child's density as a function of the latent: a kernel with the two `statistics`.

    The kernel is ``p**s * (1 - p)**t`` for a beta latent and ``x**s * exp(-t * x)`` for a gamma
    one. The child's parameter at `position` is a multiple of the latent to the power `exponent`.
    Each formula takes the value and the parameters, with the latent set to 1.
    """

    position: int
    exponent: float
    statistics: tuple[Formula, Formula]


def _value(y: Tensor, *_: Tensor) -> Tensor:
    return at.maximum(y, 0)


def _constant(number: float) -> Formula:
    return lambda *_: tn.filled(number, 0)


def _only_if(condition: Tensor, log_value: Tensor | float = 0.0) -> Tensor:
    return or_impossible(as_float(log_value), condition)


_OF_BETA = {
    "bernoulli": _Likelihood(0, 1, (_value, lambda y, p: _value(1 - y))),
    "binomial": _Likelihood(1, 1, (_value, lambda y, n, p: _value(n - y))),
    "geometric": _Likelihood(0, 1, (_constant(1), lambda y, p: _value(y - 1))),
    "nbinom": _Likelihood(1, 1, (lambda y, n, p: n, _value)),
}
_OF_GAMMA = {
    "poisson": _Likelihood(0, 1, (_value, lambda y, rate: rate)),
    "exponential": _Likelihood(0, -1, (_constant(1), lambda y, scale: _value(y) / scale)),
    "gamma": _Likelihood(1, -1, (lambda y, k, scale: k, lambda y, k, scale: _value(y) / scale)),
    "normal": _Likelihood(
        1, -0.5, (_constant(0.5), lambda y, mean, sd: 0.5 * at.square((y - mean) / sd))
    ),
}


class Conjugate(Conditional):
    """A latent whose law given the rest is `posterior`, with parameters in its own shape."""

    how = "conjugate update"

    def __init__(
        self, structure: Structure, site: Site, posterior: Law, log_terms: list[Tensor]
    ) -> None:
        self.sites, self.log_terms = (site,), log_terms
        self._structure, self._latent, self._posterior = structure, site.latent, posterior

    def _entry_law(self, power: Power) -> Law:
        law = self._posterior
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


def conjugate(structure: Structure, site: Site) -> Conjugate | None:
    """The closed form of the latent of `site`, if it is conjugate to all its children."""
    if site.observed or structure.reads(*site.law.params) & structure.bit[site.latent]:
        return None
    if site.law.family == "dirichlet":
        return _dirichlet(structure, site)
    params = [structure.sized(x) for x in site.law.params]
    one, family = tn.filled(1, 0), site.law.family
    if family == "uniform" and tn.is_all(params[0], 0) and tn.is_all(params[1], 1):
        family, params = "beta", [one, one]
    if family == "exponential":
        family, params = "gamma", [one, *params]
    if family not in ("beta", "gamma", "invgamma"):
        return None
    found = _statistics(structure, site, _OF_BETA if family == "beta" else _OF_GAMMA)
    if found is None:
        return None
    (s, t), children = found
    a, b = params
    shape = structure.shape(site.latent)

    def entrywise(formula: Formula, *operands: Tensor) -> Tensor:
        return tn.stretched(tn.with_ndim(tn.entrywise(formula, *operands), len(shape)), shape)

    b = tn.entrywise(at.reciprocal, b) if family == "gamma" else b
    first, second = entrywise(at.add, a, s), entrywise(at.add, b, t)
    if family == "gamma":
        posterior: Law = Gamma(first, entrywise(at.reciprocal, second))
    else:
        posterior = (Beta if family == "beta" else InverseGamma)(first, second)
    term = entrywise(_beta_term if family == "beta" else _gamma_term, a, b, s, t)
    best = entrywise(_best_probability if family == "beta" else _best_rate, s, t)
    return Conjugate(structure, site, posterior, [term, *(child(best) for child in children)])


def _best_probability(s: Tensor, t: Tensor) -> Tensor:
    s = at.switch(s + t > 0, s, 1)
    return s / (s + t)


def _best_rate(s: Tensor, t: Tensor) -> Tensor:
    return s / at.switch(t > 0, t, 1)


def _beta_term(a: Tensor, b: Tensor, s: Tensor, t: Tensor) -> Tensor:
    return _only_if((a > 0) & (b > 0), log_polya([a, b], [s, t]))


def _gamma_term(a: Tensor, rate: Tensor, s: Tensor, t: Tensor) -> Tensor:
    # Where t is 0 no rate is best, and `_best_rate` is s.
    log_q = at.switch(t > 0, -at.log1p(rate / at.switch(t > 0, t, 1)), -at.log(rate + t))
    log_mass = log_negative_binomial(s, a, -at.log1p(t / rate), log_q)
    return _only_if((a > 0) & (rate > 0), log_mass - log_peak(s) + at.switch(t > 0, 0, s * (t - 1)))


def _at_best(
    kind: _Likelihood, law: Law, link: Link, arguments: Sequence[Tensor], best: Tensor
) -> Tensor:
    """A child's log density, from its value and its parameters with the latent set to 1."""
    (value, *params), x = arguments, link.spread(best)
    if kind.exponent < 0:
        x = at.switch(x > 0, x, 1) ** as_float(kind.exponent)
    own = params[kind.position]
    params[kind.position] = x if tn.is_all(own, 1) else own * x
    return link.masked(_applied(law.with_params(tuple(params)).log_density(value), value))


def _read(structure: Structure, site: Site, child: Site, position: int) -> Power | None:
    """How the parameter at `position` reads the latent, if nothing else in `child` does."""
    others = [x for i, x in enumerate(child.law.params) if i != position]
    if structure.reads(child.value, *others) & structure.bit[site.latent]:
        return None
    return power_of(structure, child.law.params[position], site.latent)


def _statistics(
    structure: Structure, site: Site, kinds: dict[str, _Likelihood]
) -> tuple[list[Tensor], list[Formula]] | None:
    """The two statistics of each entry, and each child's log density at a value of the latent."""
    shape, sign = structure.shape(site.latent), -1 if site.law.family == "invgamma" else 1
    links = []
    for child in structure.children(site):
        kind = kinds.get(child.law.family)
        power = _read(structure, site, child, kind.position) if kind else None
        if kind is None or power is None or power.exponent != sign * kind.exponent:
            return None
        if kinds is _OF_BETA and not power.plain:
            return None
        entries = np.broadcast_to(power.entries, structure.shape(child.value))
        links.append((child, Link(entries, shape, child.mask)))
    if not keeps_plates_apart(structure, site, links):
        return None
    totals, children = [tn.filled(0, len(shape))] * 2, list[Formula]()
    for child, link in links:
        kind = kinds[child.law.family]
        params = [coefficient(structure, x, site.latent) for x in child.law.params]
        arguments = structure.sized(child.value), *params
        totals = [
            tn.plus(total, link.collect(_applied(formula(*arguments), arguments[0])))
            for total, formula in zip(totals, kind.statistics)
        ]
        children.append(partial(_at_best, kind, child.law, link, arguments))
    return totals, children


def _applied(result: Tensor, value: Tensor) -> Tensor:
    """`result`, which broadcasts to the shape of `value`, with its static shape."""
    result = as_float(result)
    shape = tn.shape_of(value)[value.ndim - result.ndim :]
    return tn.sized(
        result, [1 if own == 1 else size for own, size in zip(result.type.shape, shape)]
    )


def _dirichlet(structure: Structure, site: Site) -> Conjugate | None:
    shape = structure.shape(site.latent)
    counts, links = tn.filled(0, len(shape)), []
    for child in structure.children(site):
        position = {"categorical": 0, "multinomial": 1}.get(child.law.family)
        power = None if position is None else _read(structure, site, child, position)
        if power is None or not power.plain or power.entries.shape[-1] != shape[-1]:
            return None
        rows = power.entries[..., 0] // shape[-1]
        if not np.all(power.entries == rows[..., None] * shape[-1] + np.arange(shape[-1])):
            return None
        batch, mask = structure.shape(child.value), child.mask
        if child.law.event_ndim:
            if mask is not None and (mask.any(-1) != mask.all(-1)).any():
                return None
            batch, mask = batch[:-1], None if mask is None else mask[..., 0]
        links.append((child, Link(np.broadcast_to(rows, batch), shape[:-1], mask)))
    if not keeps_plates_apart(structure, site, links):
        return None
    counts = tn.plus(counts, *(_counts(structure, child, link, shape) for child, link in links))
    counts = tn.stretched(counts, shape)
    alpha = tn.stretched(tn.with_ndim(structure.sized(site.law.params[0]), len(shape)), shape)
    total = partial(at.sum, axis=-1, keepdims=True)
    terms = [_only_if(at.all(alpha > 0, -1), log_polya([alpha], [counts], total)[..., 0])]
    best = tn.sized(at.switch(total(counts) > 0, counts, 1), shape)
    best = tn.sized(best / total(best), shape)
    categories = [(child, link) for child, link in links if not child.law.event_ndim]
    for child, link in links:
        y = structure.sized(child.value)
        if child.law.event_ndim:
            law = child.law.with_params((child.law.params[0], _by_entry(link, shape).spread(best)))
            log_density = law.log_density(y)
        else:
            log_density = _only_if((y >= 0) & (y < shape[-1]))
        terms.append(link.masked(tn.sized(log_density, link.entries.shape)))
    if categories:
        drawn = tn.plus(*(_counts(structure, *pair, shape) for pair in categories))
        terms[0] = terms[0] + xlogy(drawn, best).sum(-1)
    return Conjugate(structure, site, Dirichlet(tn.plus(alpha, counts)), terms)


def _by_entry(link: Link, shape: tn.Shape) -> Link:
    """The link to the entries of a Dirichlet latent, from that to its rows."""
    mask = None if link.mask is None else link.mask[..., None]
    return Link(link.entries[..., None] * shape[-1] + np.arange(shape[-1]), shape, mask)


def _counts(structure: Structure, child: Site, link: Link, shape: tn.Shape) -> Tensor:
    """How often each entry of a Dirichlet latent was drawn."""
    y, size = structure.sized(child.value), shape[-1]
    if child.law.event_ndim:
        return _by_entry(link, shape).collect(tn.entrywise(_value, y))
    if not structure.reads(y):
        states = at.cast(at.clip(y, 0, size - 1), "int64")
        positions = tn.sized(states + link.entries * size, link.entries.shape)
        return scattered(tn.flat(link.masked(tn.filled(1, 0))), tn.flat(positions), shape)
    column = tn.shuffled(y, [*range(y.ndim), "x"])
    drawn = as_float(tn.entrywise(at.eq, column, as_float(np.arange(size))))
    return _by_entry(link, shape).collect(drawn)
