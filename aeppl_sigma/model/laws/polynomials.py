"""Polynomials in *atoms*, such as ``sigmoid(t)``, each of which knows its own complement.

Where terms differ in sign, ``a + b * u`` is computed as ``a * (1 - u) + (a + b) * u``, its
Bernstein form, so that whatever cancels does so in the coefficients. A difference ``u - v`` thus
becomes ``u * (1 - v) - v * (1 - u)``.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, reduce
from itertools import count
from typing import Any

from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.model.laws import scaled as sc
from aeppl_sigma.model.laws.patterns import is_scalar
from aeppl_sigma.model.laws.scaled import Scaled
from aeppl_sigma.model.laws.special import precision
from aeppl_sigma.ops.fusion.speculation import rarely

import aesara.tensor as at
import numpy as np
from aesara.tensor.var import TensorVariable as Tensor

_MAX_ATOMS = 6  # a polynomial in n atoms may take 2 ** n products


@dataclass(frozen=True, eq=False)
class _Atom:
    """`side` gives the value for True, and the complement for False.

    With a `link`, the tail of a symmetric law, it is the distribution function at `argument`.
    `within` has the polynomials that begin with it and became atoms themselves.
    """

    side: Callable[[bool], Scaled]
    link: Callable[[Tensor], Scaled] | None = None
    argument: Any = None
    within: list[Any] = field(default_factory=list)
    serial: int = field(default_factory=count().__next__)


Polynomial = dict[tuple[_Atom, ...], Any]
"""A constant array for each product of atoms."""

ONE: Polynomial = {(): np.float64(1)}


def atom(value: Callable[[], Scaled], complement: Callable[[], Scaled]) -> Polynomial:
    return {(_Atom(cache(lambda side: value() if side else complement())),): ONE[()]}


def linked(link: Callable[[Tensor], Scaled], t: Tensor) -> Polynomial:
    return {
        (_Atom(cache(lambda side: sc.distribution(link, t, np.bool_(side))), link, t),): ONE[()]
    }


def atoms_of(*polynomials: Polynomial) -> list[_Atom]:
    found = {u for p in polynomials for term in p for u in term}
    return sorted(found, key=lambda u: (u.link is None, u.serial))


def link_of(p: Polynomial) -> tuple[Any, Any]:
    """The link and its argument, if `p` is just that or its complement."""
    for sign, own in ((1, p), (-1, minus(ONE, p))):
        for term, weight in own.items():
            if len(own) == len(term) == 1 and term[0].link and np.all(weight == 1):
                return term[0].link, term[0].argument if sign > 0 else -term[0].argument
    return None, None


def plus(*parts: Polynomial) -> Polynomial:
    result: Polynomial = {}
    for term, weight in (item for part in parts for item in part.items()):
        weight, size = result.get(term, 0) + weight, abs(weight)
        # 1/3 + 2/3 is meant to be 1.
        result[term] = np.where(abs(weight) < 2 * precision().eps * size, 0, weight)
    return {term: weight for term, weight in result.items() if np.any(weight)}


def minus(a: Polynomial, b: Polynomial) -> Polynomial:
    return plus(a, {term: -weight for term, weight in b.items()})


def _as_factor(p: Polynomial) -> Polynomial:
    """`p`, or if it is long one atom for it, whose complement then stands for ``1 - p``."""
    atoms, rest = atoms_of(p), minus(ONE, p)
    if len(atoms) <= _MAX_ATOMS / 3 and len(p) <= _MAX_ATOMS:
        return p
    for known, same in atoms[0].within:
        if not minus(known, p) or not minus(known, rest):
            return minus(ONE, same) if minus(known, p) else same
    new = atom(lambda: sc.rescaled(evaluate(p)), lambda: sc.rescaled(evaluate(rest)))
    atoms[0].within.append((p, new))
    return new


def times(a: Polynomial, b: Polynomial) -> Polynomial:
    if atoms_of(a) and atoms_of(b):
        a, b = _as_factor(a), _as_factor(b)
    terms = (((*s, *t), a[s] * b[t]) for s in a for t in b)
    return plus(*({tuple(sorted(term, key=lambda u: u.serial)): w} for term, w in terms))


def _term_by_term(p: Polynomial) -> Scaled:
    terms = [sc.product(Scaled(as_float(w)), *(u.side(True) for u in t)) for t, w in p.items()]
    return sc.total(*terms or [Scaled(as_float(0))])


def weights_of(p: Polynomial) -> Polynomial:
    """`p` with each link at 1. In a mixture these add up to 1, and each term falls short."""
    return plus(*({tuple(u for u in term if not u.link): w} for term, w in p.items()))


def without_rounding(x: Tensor) -> Scaled:
    """`x`, which is 1 less a sum of weights, or 0 if they are meant to add up to 1."""
    return Scaled(at.switch(abs(x) < 4 * float(precision().eps), 0, x))


def evaluate(p: Polynomial) -> Scaled:
    mixed = [{term: w} for term, w in p.items() if any(u.link for u in term)]
    if len(atoms_of(p)) > _MAX_ATOMS and mixed and all(signs_of(term) == {-1} for term in mixed):
        shortfalls = (_bernstein(minus(term, weights_of(term))) for term in mixed)
        return sc.total(without_rounding(_term_by_term(weights_of(p)).plain()), *shortfalls)
    return _bernstein(p)


def signs_of(p: Polynomial) -> set[int]:
    return {sign for weight in p.values() for sign in (1, -1) if np.any(sign * weight > 0)}


def _bernstein(p: Polynomial) -> Scaled:
    presumed: dict[_Atom, None] = {}

    def split(p: Polynomial) -> Scaled:
        if len(signs_of(p)) < 2 or not 0 < len(atoms_of(p)) <= _MAX_ATOMS:
            return _term_by_term(p)
        u = atoms_of(p)[0]
        degree, parts = max(t.count(u) for t in p), []
        for j in range(degree + 1):
            # The coefficient of u ** j * (1 - u) ** (degree - j).
            low = ((tuple(v for v in t if v is not u), t.count(u), w) for t, w in p.items())
            own = plus(*({t: w * math.comb(degree - k, j - k)} for t, k, w in low if k <= j))
            if own:
                parts.append(sc.product(split(own), *(u.side(i < j) for i in range(degree))))
        if len(parts) > 1 and not u.link:
            presumed[u] = None
        return sc.total(*parts)

    result = split(p)
    # Splitting on an atom that is far from a probability would itself cancel.
    far = [abs(u.side(True).plain()) > 2 for u in presumed]
    return sc.choose(rarely(reduce(at.or_, far)), _term_by_term(p), result) if far else result


def ratio(top: Polynomial, bottom: Polynomial) -> Polynomial:
    if bottom and not atoms_of(bottom) and np.all(bottom[()]):
        return times(top, {(): 1 / bottom[()]})
    rest = minus(bottom, top)
    part, others, whole = map(evaluate, (top, rest, bottom))
    if all(x.exponent is not None and is_scalar(x.factor, 1) for x in (part, others)):
        return linked(sc.logistic_tail, at.sub(part.exponent, others.exponent))
    return atom(lambda: sc.quotient(part, whole), lambda: sc.quotient(others, whole))
