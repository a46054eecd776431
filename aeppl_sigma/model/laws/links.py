"""The logs of a probability and of its complement, from the expression that the user wrote.

It is read as a polynomial, whose atoms are links such as ``sigmoid(t)`` or ``r / (r + mu)``.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, reduce
from typing import Any

from aeppl_sigma.backend.evaluator import value_of
from aeppl_sigma.backend.graphs import as_float, leaves, replace
from aeppl_sigma.backend.shapes import pinned
from aeppl_sigma.backend.walks import maker, postorder
from aeppl_sigma.model.indexing import READS, WRITES
from aeppl_sigma.model.laws import polynomials as pl
from aeppl_sigma.model.laws import scaled as sc
from aeppl_sigma.model.laws.patterns import (
    COMPARISONS,
    Originals,
    unshuffled,
)
from aeppl_sigma.model.laws.polynomials import ONE, Polynomial
from aeppl_sigma.model.laws.scaled import Scaled
from aeppl_sigma.model.laws.special import is_finite, log0, log_sigmoid, precision
from aeppl_sigma.model.laws.spellings import (
    ARITHMETIC,
    CLASSES,
    ORDERING,
    cuts_of,
    denominator,
    entries_of,
    followed,
    remade,
    respelled,
    share_axes,
    shares_of,
    spread_like,
)
from aeppl_sigma.ops.fusion.speculation import rarely

import aesara.scalar as aes
import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Constant
from aesara.tensor.basic import Alloc, Join, MakeVector
from aesara.tensor.elemwise import DimShuffle
from aesara.tensor.extra_ops import CumOp
from aesara.tensor.math import Dot, Prod, Sum
from aesara.tensor.shape import Reshape, SpecifyShape
from aesara.tensor.special import LogSoftmax, Softmax
from aesara.tensor.subtensor import Subtensor
from aesara.tensor.var import TensorVariable as Tensor

_MAX_DEPTH = 40
SHALLOW = 5  # the risk of a difference of two complements; a recurrence soon has more

# Each of these Ops of t is ``offset + scale * cdf(stretch * t)``, for the law with this tail.
_LINKS: dict[type, tuple[float, float, Callable[[Tensor], Scaled], float]] = {
    aes.Sigmoid: (0, 1, sc.logistic_tail, 1),
    aes.Tanh: (-1, 2, sc.logistic_tail, 2),
    aes.Erf: (-1, 2, sc.normal_tail, 1),
    aes.Erfc: (0, 2, sc.normal_tail, -1),
    aes.ArcTan: (-math.pi / 2, math.pi, sc.cauchy_tail, 1),
}
_COMPLEMENTS: dict[type, Callable[..., Tensor]] = {
    aes.GammaInc: at.gammaincc,
    aes.GammaIncC: at.gammainc,
    aes.BetaInc: lambda a, b, x: at.betainc(b, a, 1 - x),
}
SATURATING = (*_LINKS, *_COMPLEMENTS, aes.Exp, aes.Exp2, aes.Expm1, Softmax)
_SUBTRACTING = (aes.Sub, aes.Neg, aes.Pow, aes.Tanh, aes.Erf, aes.ArcTan, aes.Expm1, Prod)
_MOVES = (*READS, *WRITES, Join, MakeVector, Reshape, aes.Switch)


class PolynomialReader:
    """Reads expressions as polynomials.

    Attributes
    ----------
    cancelling
        The quotients read so far whose complements subtract the numerator from something else.
    """

    def __init__(self) -> None:
        self.cancelling: set[Tensor] = set()
        self._risks: dict[Tensor, int] = {}
        self._known: dict[Any, Polynomial] = {}
        self.original = Originals()
        self._depth = 0
        self._wholes: dict[Any, Callable[[], list[Polynomial]]] = {}

    def risk(self, x: Tensor, depth: int = 0) -> int:
        """From 2 on, `x` may lose digits: a subtraction follows another, or there is a link."""
        if x not in self._risks and x.owner and depth < _MAX_DEPTH:
            op = maker(x)
            risk = max((self.risk(v, depth + 1) for v in followed(x)), default=0)
            saturates = isinstance(op, SATURATING) or denominator(x) is not None
            self._risks[x] = risk + 2 * saturates + isinstance(op, _SUBTRACTING)
        return self._risks.get(x, 0)

    def side(self, x: Tensor, side: bool) -> Scaled:
        """`x` for True, and ``1 - x`` for False. It may lack axes along which it repeats."""
        if self.risk(x) < 1 + side:
            return Scaled(as_float(x) if side else 1 - as_float(x))
        if side and isinstance(maker(x), aes.Add) and self._is_positive(x):
            return sc.total(*(self.side(term, True) for term in x.owner.inputs))
        return pl.evaluate(self.read(x) if side else self._rest(self.read(x)))

    def _rest(self, p: Polynomial) -> Polynomial:
        """``1 - p``. If `p` adds up shares, 1 is the sum of all of them, so that those cancel."""
        for u in filter(self._wholes.__contains__, atoms := pl.atoms_of(p)):
            if len(set(pl.atoms_of(*(shares := self._wholes[u]()))).intersection(atoms)) > 1:
                scale: Polynomial = {(): 1 - p.get((), 0)}
                return pl.minus(pl.plus({(): p.get((), 0)}, pl.times(scale, pl.plus(*shares))), p)
        return pl.minus(ONE, p)

    def _is_positive(self, x: Tensor) -> bool:
        """Whether `x` is written as sums and products of atoms and their complements."""
        if isinstance(maker(x), (aes.Add, aes.Mul)) and self.risk(x):
            return all(map(self._is_positive, x.owner.inputs))
        rest = pl.minus(ONE, self.read(x))
        return -1 not in pl.signs_of(self.read(x)) or (len(rest) == 1 and bool(pl.atoms_of(rest)))

    def _sign(self, a: Tensor, b: Tensor) -> Tensor:
        """The sign of ``a - b``, also where both have been rounded to the same number."""
        return at.sgn(pl.evaluate(pl.minus(self.read(a), self.read(b))).factor)

    def in_logs(self, x: Tensor) -> Scaled:
        """`x` in full shape, with a factor of 1 where it is positive. Near 1, by its complement."""
        value, gap = self.side(x, True), self.side(x, False).plain()
        near = abs(gap) < 0.5
        exact = sc.exponential(at.log1p(-at.switch(near, gap, 0)))
        result = sc.choose(near, exact, sc.rescaled(value, value.factor > 0))
        return sc.moved(partial(spread_like, like=x), result)

    def read(self, x: Tensor, order: tuple[Any, ...] | None = None) -> Polynomial:
        """``x.dimshuffle(order)``. The shuffle goes to the atoms, so that equal ones meet."""
        x, order = self.original(x), tuple(range(x.ndim)) if order is None else order
        if (x, order) not in self._known:
            self._depth += 1
            self._known[x, order] = self._expand(x, order)
            self._depth -= 1
        return self._known[x, order]

    def _expand(self, x: Tensor, order: tuple[Any, ...]) -> Polynomial:
        def shuffled(y: Tensor) -> Tensor:
            if order == tuple(range(x.ndim)) or not y.ndim:
                return y
            ones = [None if axis in order else 1 for axis in range(x.ndim)]
            return pinned(at.shape_padleft(y, x.ndim - y.ndim), ones).dimshuffle(order)

        if isinstance(x, Constant) and x.data.size and np.isfinite(x.data).all():
            first = x.data.flat[0]
            data = as_float(first if (x.data == first).all() else x.data)
            return pl.plus({(): value_of(shuffled(data))})
        op = maker(x) if self._depth < _MAX_DEPTH and "float" in x.dtype else None
        inputs = x.owner.inputs if op else []
        whole: Any = None
        if isinstance(op, (Sum, Subtensor, DimShuffle)) and self.risk(x) > 1:
            y, cuts = inputs[0], cuts_of(x)
            kept = tuple(a for a in range(y.ndim) if a not in cuts_of(y))
            if isinstance(op, Sum) and isinstance(maker(y), (Join, MakeVector, aes.Sub)):
                cuts = {op.axis[0] if op.axis else 0: slice(None)}  # an ordinal's classes telescope
            elif isinstance(op, DimShuffle) and op.new_order == kept:
                cuts = dict.fromkeys(cuts_of(y), 0)
            if len(cuts) == 1 == y.ndim - x.ndim and y.type.shape[axis := min(cuts)] in CLASSES:
                terms = list(map(as_float, entries_of(y, axis)))
                new = reduce(at.add, terms) if isinstance(op, Sum) else terms[cuts[axis]]
                if self.original(new) is not x and len(pl.atoms_of(self.read(new, order))) <= 2:
                    return self.read(new, order)
                whole = terms if share_axes(y) == [axis] and isinstance(op, Subtensor) else None
        if isinstance(op, DimShuffle):
            return self.read(inputs[0], tuple(a if a == "x" else op.new_order[a] for a in order))
        if isinstance(op, (Alloc, SpecifyShape)) and inputs[0].ndim == x.ndim:
            return self.read(inputs[0], order)
        if op and self.risk(x) > 1 and (other := respelled(x, op)) is not None:
            return self.read(other, order)
        test = maker(inputs[0]) if isinstance(op, aes.Switch) and self.risk(x) > 1 else None
        if isinstance(test, COMPARISONS) and min(map(self.risk, inputs[0].owner.inputs)) > 1:
            exact = inputs[0].owner.op(self._sign(*inputs[0].owner.inputs), 0)
            return self.read(at.switch(exact, *inputs[1:]), order)
        total = denominator(x) if op else None
        if total is not None and isinstance(maker(inputs[0]), READS):
            top, whole = inputs[0], inputs[0].owner.inputs[0]
            axes, bottom = (list(cuts_of(top)), inputs[-1]) if total.ndim else (None, total)
            own = whole.sum(axes, keepdims=bool(axes) and top.ndim == whole.ndim)
            if self.original(own) is self.original(bottom):  # entries over their sum are shares
                return self.read(remade(top, whole / whole.sum(axes, keepdims=True)), order)
        if isinstance(op, ORDERING) and self.risk(x) > 1:
            return self._ordered(x, shuffled)
        if type(op) in ARITHMETIC and shares_of(x) is None:
            parts = [self.read(v, order) for v in inputs]
            if isinstance(op, aes.TrueDivide) and pl.minus(*parts).keys() & parts[0].keys() - {()}:
                self.cancelling.add(x)
            return ARITHMETIC[type(op)](*parts)
        if type(op) in _LINKS:
            offset, scale, link, stretch = _LINKS[type(op)]
            t = shuffled(as_float(inputs[0]) if stretch == 1 else stretch * as_float(inputs[0]))
            return pl.plus({(): offset}, pl.times({(): scale}, pl.linked(link, t)))
        if isinstance(op, aes.Expm1):
            return pl.minus(self.read(at.exp(inputs[0]), order), ONE)
        if isinstance(op, _MOVES) and (linked := self._moved_link(x)):
            return pl.linked(linked[0], shuffled(linked[1]))
        rule = cache(partial(self._side_of_atom, x, op if self.risk(x) else None))
        atom = pl.atom(*(lambda s=side: sc.moved(shuffled, rule(s)) for side in (True, False)))
        if whole:
            self._wholes[pl.atoms_of(atom)[0]] = lambda: [self.read(v, order) for v in whole]
        return atom

    def _ordered(self, x: Tensor, shuffled: Callable[[Tensor], Tensor]) -> Polynomial:
        """A maximum or a sorting, which commutes with every rising function."""
        y = x.owner.inputs[0]
        # Aesara writes a minimum as -max(-y).
        sign, y = (-1, y.owner.inputs[0]) if isinstance(maker(y), aes.Neg) else (1, y)

        def side(side: bool) -> Scaled:
            direction = sign if side else -sign
            log = direction * remade(x, direction * self.side(y, side).log())
            plain = Scaled(sign * x if side else 1 - sign * x)
            return sc.moved(shuffled, sc.choose(is_finite(log), sc.exponential(log), plain))

        link, t = pl.link_of(self.read(y))
        if link:
            return pl.times({(): sign}, pl.linked(link, shuffled(sign * remade(x, sign * t))))
        return pl.times({(): sign}, pl.atom(partial(side, True), partial(side, False)))

    def _moved_link(self, x: Tensor) -> tuple[Any, Tensor] | None:
        """A link and its argument, if `x` only rearranges values of that link, zeros and ones."""
        parts = [self.read(v) for v in followed(x) if self.risk(x) > 1]
        links, arguments = set(), []
        for part in parts:
            if not pl.atoms_of(part) and np.isin(weight := part.get((), 0), (0, 1)).all():
                arguments.append(as_float(np.where(weight, np.inf, -np.inf)))
            else:
                link, argument = pl.link_of(part)
                links.add(link)
                arguments.append(argument)
        return (links.pop(), remade(x, *arguments)) if len(links) == 1 and all(links) else None

    def _side_of_atom(self, x: Tensor, op: Any, side: bool) -> Scaled:
        plain = Scaled(as_float(x) if side else 1 - as_float(x))
        y = x.owner.inputs[0] if op else x
        if isinstance(op, _MOVES) and (parts := followed(x)):
            return sc.moved(partial(remade, x), *(self.side(v, side) for v in parts))
        if isinstance(op, aes.Exp):
            return sc.exponential(as_float(y)) if side else self._one_minus_exp(y)
        if isinstance(op, Softmax):
            return _side_of_share(x, sc.exponential(LogSoftmax(op.axis)(y)), op.axis, side)
        if op and (adding := shares_of(x)):
            terms = sc.moved(partial(spread_like, like=y), self.side(y, True))
            shares = sc.quotient(terms, sc.summed(terms, adding.axis, True))
            return _side_of_share(x, shares, adding.axis, side)
        if isinstance(op, Sum):
            return self._side_of_sum(y, op.axis, side)
        if isinstance(op, (Prod, aes.Pow)) or (isinstance(op, CumOp) and op.mode == "mul"):
            return self._side_of_product(x, op, side)
        if side and isinstance(op, aes.Abs):
            return (value := self.side(y, True))._replace(factor=abs(value.factor))
        if side:
            return plain
        if isinstance(op, CumOp) and x.ndim == y.ndim:
            return _rest_of_cumsum(x, op.axis or 0)
        if isinstance(op, Dot):
            return self._side_of_sum(y[..., None] * x.owner.inputs[1], y.ndim - 1, side)
        rule = _COMPLEMENTS.get(type(op))
        return Scaled(rule(*x.owner.inputs)) if rule else plain

    def _side_of_product(self, x: Tensor, op: Any, side: bool) -> Scaled:
        factor, log = self.in_logs(x.owner.inputs[0])
        if isinstance(op, aes.Pow):
            power = x.owner.inputs[1]
            log = power * at.switch(at.eq(power, 0) & at.isinf(log), 0, log)
        else:
            log = (at.sum if isinstance(op, Prod) else at.cumsum)(log, op.axis)
        value = Scaled(remade(x, factor), log)
        return value if side else Scaled((1 - value.factor) - value.factor * at.expm1(log))

    def _one_minus_exp(self, t: Tensor) -> Scaled:
        direct = Scaled(-at.expm1(as_float(t)))
        if not 2 <= self.risk(t) <= SHALLOW or len(self.read(t)) != 1:
            return direct
        tiny = rarely(abs(t) < math.sqrt(precision().tiny))
        return sc.choose(tiny, pl.evaluate(pl.minus({}, self.read(t))), direct)

    def _side_of_sum(self, x: Tensor, axis: Any, side: bool) -> Scaled:
        def summed(y: Scaled) -> Scaled:
            return sc.summed(sc.moved(partial(spread_like, like=x), y), axis)

        if side:
            return summed(self.side(x, True))
        is_product = isinstance(maker(x), aes.Mul) and x.owner.nin == 2
        factors = x.owner.inputs if is_product else [x, as_float(1)]
        for shares, values in zip(factors, factors[::-1]):
            if share_axes(unshuffled(shares)):  # a mixture, whose complement mixes complements
                own = self.side(shares, True)
                left = pl.without_rounding(1 - summed(Scaled(shares)).plain())
                return sc.total(left, summed(sc.product(own, self.side(values, False))))
        weights = pl.weights_of(self.read(x))
        left = 1 - summed(pl.evaluate(weights)).plain()
        if not (shortfall := pl.minus(weights, self.read(x))):
            return Scaled(left)
        return sc.total(pl.without_rounding(left), summed(pl.evaluate(shortfall)))


def _side_of_share(x: Tensor, shares: Scaled, axis: Any, side: bool) -> Scaled:
    """`x` holds `shares` that add up to 1, so the complement of a large one is the others' sum."""
    large = x > 0.75
    others = sc.summed(sc.choose(large, Scaled(as_float(0)), shares), axis, True)
    alone = at.eq(large.sum(axis, keepdims=True), 1)  # negative shares allow more
    return shares if side else sc.choose(large & alone, others, Scaled(1 - x))


def _rest_of_cumsum(x: Tensor, axis: int) -> Scaled:
    """``1 - x``, which is the sum of the later terms if all add up to 1."""
    terms = x.owner.inputs[0].swapaxes(0, axis)
    later = at.concatenate([terms[:0:-1].cumsum(0)[::-1], at.zeros_like(terms[:1])])
    whole = at.eq(pl.without_rounding(1 - terms.sum(0, keepdims=True)).factor, 0)
    return Scaled(at.switch(whole, later, 1 - x.swapaxes(0, axis)).swapaxes(0, axis))


def log_of(x: Tensor, log: Callable[[Tensor], Tensor] = log0) -> Tensor:
    """``log(x)``, in the shape of `x`, without the rounding or the underflow of `x` itself."""
    reader = PolynomialReader()
    joined = isinstance(maker(x), Join) and reader.risk(x)
    logs = [reader.side(part, True).log(log) for part in (x.owner.inputs[1:] if joined else [x])]
    return remade(x, *logs) if joined else spread_like(logs[0], x)


def log_outcome(p: Tensor, success: Tensor) -> Tensor:
    """``log(p)`` where `success`, and else ``log(1 - p)``. Invalid ones give ``-inf`` or NaN."""
    reader = PolynomialReader()
    if not reader.risk(p):
        return log0(at.switch((p >= 0) & (p <= 1), at.switch(success, p, 1 - p), -1))
    link, t = pl.link_of(reader.read(p))
    if link is sc.logistic_tail:
        return log_sigmoid(spread_like(t, p) * at.switch(success, 1, -1))
    if link:
        return sc.distribution(link, spread_like(t, p), success).log(at.log)
    value, rest = reader.side(p, True), reader.side(p, False)
    factor, exponent = sc.choose(success, value, rest)
    valid = at.minimum(value.factor, rest.factor) >= 0
    return Scaled(at.switch(valid, spread_like(factor, p + success), -1), exponent).log()


def log_pair(p: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """``log(p)`` and ``log(1 - p)``, each to full relative precision, and where `p` is valid."""
    reader = PolynomialReader()
    link, t = pl.link_of(reader.read(p) if reader.risk(p) else {})
    if link:
        low = spread_like(t, p) < 0
        t = at.switch(low, t, -t)
        lesser, valid = link(-t), None
    else:
        value = reader.side(p, True)
        low = spread_like(value.plain(), p) < 0.5
        lesser = sc.choose(low, value, reader.side(p, False))
        valid = lesser.factor >= 0
    if link is sc.logistic_tail:
        large = -at.softplus(t)
        small = t + large
    else:
        small, large = lesser.log(), at.log1p(-lesser.plain())
    return at.switch(low, small, large), at.switch(low, large, small), valid


def complement(p: Tensor) -> Tensor:
    """``1 - p``, to full relative precision. It may lack axes along which it repeats."""
    return PolynomialReader().side(p, False).plain()


def as_mixture(p: Tensor) -> Tensor | None:
    """`p`, if it is a sum over shares, which rounding may take just past 1.

    Latent points of a simplex are written as shares too, if the sum is 1 at their centre, with
    any indicators on.
    """
    sums = [x for x in postorder([p], followed) if isinstance(maker(x), (Dot, Sum, aes.Add))]
    if any(map(share_axes, parts := postorder(sums, followed))):
        return p
    points = [x for x in parts if getattr(x.tag, "is_simplex", False)]
    others = [
        x for x in leaves([p] if points else []) if not (x in points or isinstance(x, Constant))
    ]
    if not points or any("float" in x.dtype or None in x.type.shape for x in others):
        return None
    centres = {w: np.full(w.type.shape, 1 / w.type.shape[-1], w.dtype) for w in points}
    with suppress(IndexError), np.errstate(all="ignore"):
        ones = {x: np.ones(x.type.shape, x.dtype) for x in others}
        if not np.isclose(value_of(p, centres | ones), 1).any():
            return None
    return replace([p], {w: w / w.sum(-1, keepdims=True) for w in points})[0]


def may_round(p: Tensor) -> bool:
    """Whether `p` may be exactly 0 or 1 through rounding alone."""
    return PolynomialReader().risk(p) > 1
