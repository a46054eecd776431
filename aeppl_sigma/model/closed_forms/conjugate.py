"""Conjugate pairs: beta, gamma and Dirichlet latents whose children only add to their parameters.

The terms are ratios of normalisers, written with `log_rising` so that they stay accurate where the
hyperparameters are huge and the two normalisers would cancel.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.model.closed_forms import tensors as tn
from aeppl_sigma.model.closed_forms.links import Link, keeps_plates_apart, scattered
from aeppl_sigma.model.closed_forms.powers import Power, coefficient, power_of
from aeppl_sigma.model.closed_forms.structure import Structure
from aeppl_sigma.model.closed_forms.tensors import Tensor
from aeppl_sigma.model.ir import Batched, Conditional, Site
from aeppl_sigma.model.laws import Beta, Dirichlet, Gamma, InverseGamma, Law
from aeppl_sigma.model.laws.special import (
    LOG_ROOT_2PI,
    log_choose,
    log_rising,
    or_impossible,
    xlogy,
)

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Variable

Formula = Callable[..., Tensor]


@dataclass(frozen=True)
class _Likelihood:
    """A child's density as ``exp(log_base)`` times a kernel with the two `statistics`.

    The kernel is ``p**s * (1 - p)**t`` for a beta latent and ``x**s * exp(-t * x)`` for a gamma
    one. The child's parameter at `position` is a multiple of the latent to the power `exponent`.
    Each formula takes the value and the parameters, with the latent set to 1.
    """

    position: int
    exponent: float
    statistics: tuple[Formula, Formula]
    log_base: Formula


def _value(y: Tensor, *_: Tensor) -> Tensor:
    return at.maximum(y, 0)


def _constant(number: float) -> Formula:
    return lambda *_: tn.filled(number, 0)


def _only_if(condition: Tensor, log_value: Tensor | float = 0.0) -> Tensor:
    return or_impossible(as_float(log_value), condition)


_OF_BETA = {
    "bernoulli": _Likelihood(
        0, 1, (_value, lambda y, p: _value(1 - y)), lambda y, p: _only_if(at.eq(y, 0) | at.eq(y, 1))
    ),
    "binomial": _Likelihood(
        1,
        1,
        (_value, lambda y, n, p: _value(n - y)),
        lambda y, n, p: _only_if((y >= 0) & (y <= n), log_choose(n, y)),
    ),
    "geometric": _Likelihood(
        0, 1, (_constant(1), lambda y, p: _value(y - 1)), lambda y, p: _only_if(y >= 1)
    ),
    "nbinom": _Likelihood(
        1,
        1,
        (lambda y, n, p: n, _value),
        lambda y, n, p: _only_if((y >= 0) & (n > 0), log_rising(n, y) - at.gammaln(y + 1)),
    ),
}
_OF_GAMMA = {
    "poisson": _Likelihood(
        0,
        1,
        (_value, lambda y, rate: rate),
        lambda y, rate: _only_if((y >= 0) & (rate >= 0), xlogy(y, rate) - at.gammaln(y + 1)),
    ),
    "exponential": _Likelihood(
        0,
        -1,
        (_constant(1), lambda y, scale: _value(y) / scale),
        lambda y, scale: _only_if((y >= 0) & (scale > 0), -at.log(scale)),
    ),
    "gamma": _Likelihood(
        1,
        -1,
        (lambda y, k, scale: k, lambda y, k, scale: _value(y) / scale),
        lambda y, k, scale: _only_if(
            (y >= 0) & (k > 0) & (scale > 0), xlogy(k - 1, y) - at.gammaln(k) - k * at.log(scale)
        ),
    ),
    "normal": _Likelihood(
        1,
        -0.5,
        (_constant(0.5), lambda y, mean, sd: 0.5 * at.square((y - mean) / sd)),
        lambda y, mean, sd: _only_if(sd > 0, -at.log(sd) - LOG_ROOT_2PI),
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
            law = Beta(alpha, tn.entrywise(at.sub, tn.summed(alpha, [alpha.ndim - 1]), alpha))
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
    (s, t), log_bases = found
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
    return Conjugate(structure, site, posterior, [term, *log_bases])


def _beta_term(a: Tensor, b: Tensor, s: Tensor, t: Tensor) -> Tensor:
    return _only_if(
        (a > 0) & (b > 0), log_rising(a, s) + log_rising(b, t) - log_rising(a + b, s + t)
    )


def _gamma_term(a: Tensor, rate: Tensor, s: Tensor, t: Tensor) -> Tensor:
    log_ratio = log_rising(a, s) - a * at.log1p(t / rate) - s * at.log(rate + t)
    return _only_if((a > 0) & (rate > 0), log_ratio)


def _read(structure: Structure, site: Site, child: Site, position: int) -> Power | None:
    """How the parameter at `position` reads the latent, if nothing else in `child` does."""
    others = [x for i, x in enumerate(child.law.params) if i != position]
    if structure.reads(child.value, *others) & structure.bit[site.latent]:
        return None
    return power_of(structure, child.law.params[position], site.latent)


def _statistics(
    structure: Structure, site: Site, kinds: dict[str, _Likelihood]
) -> tuple[list[Tensor], list[Tensor]] | None:
    """The two statistics of each entry, and each child's log base measure."""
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
    totals, log_bases = [tn.filled(0, len(shape))] * 2, []
    for child, link in links:
        kind = kinds[child.law.family]
        params = [coefficient(structure, x, site.latent) for x in child.law.params]
        arguments = structure.sized(child.value), *params
        totals = [
            tn.plus(total, link.collect(_applied(formula, arguments)))
            for total, formula in zip(totals, kind.statistics)
        ]
        log_bases.append(link.masked(_applied(kind.log_base, arguments)))
    return totals, log_bases


def _applied(formula: Formula, arguments: Sequence[Tensor]) -> Tensor:
    """An elementwise `formula`, which need not use all its arguments, with its static shape."""
    result = as_float(formula(*arguments))
    shape = tn.shape_of(arguments[0])[arguments[0].ndim - result.ndim :]
    return tn.sized(
        result, [1 if own == 1 else size for own, size in zip(result.type.shape, shape)]
    )


def _dirichlet(structure: Structure, site: Site) -> Conjugate | None:
    shape = structure.shape(site.latent)
    counts, log_bases, links = tn.filled(0, len(shape)), [], []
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
    for child, link in links:
        own, log_base = _counts(structure, child, link, shape)
        counts = tn.plus(counts, own)
        log_bases.append(link.masked(tn.sized(log_base, link.entries.shape)))
    alpha = tn.stretched(tn.with_ndim(structure.sized(site.law.params[0]), len(shape)), shape)
    log_ratio = log_rising(alpha, counts).sum(-1) - log_rising(alpha.sum(-1), counts.sum(-1))
    term = _only_if(at.all(alpha > 0, -1), log_ratio)
    return Conjugate(structure, site, Dirichlet(tn.plus(alpha, counts)), [term, *log_bases])


def _counts(
    structure: Structure, child: Site, link: Link, shape: tn.Shape
) -> tuple[Tensor, Tensor]:
    """How often each entry of a Dirichlet latent was drawn, and the child's log base measure."""
    y, size = structure.sized(child.value), shape[-1]
    if child.law.event_ndim:
        n = child.law.params[0]
        valid = at.all(y >= 0, -1) & at.eq(y.sum(-1), n)
        log_base = _only_if(valid, at.gammaln(n + 1) - at.gammaln(y + 1).sum(-1))
        drawn = tn.entrywise(_value, y)
    else:
        log_base = _only_if((y >= 0) & (y < size))
        if not structure.reads(y):
            states = at.cast(at.clip(y, 0, size - 1), "int64")
            positions = tn.sized(states + link.entries * size, link.entries.shape)
            ones = link.masked(tn.filled(1, 0))
            return scattered(tn.flat(ones), tn.flat(positions), shape), log_base
        column = tn.shuffled(y, [*range(y.ndim), "x"])
        drawn = as_float(tn.entrywise(at.eq, column, as_float(np.arange(size))))
    mask = None if link.mask is None else link.mask[..., None]
    return Link(link.entries[..., None] * size + np.arange(size), shape, mask).collect(
        drawn
    ), log_base
