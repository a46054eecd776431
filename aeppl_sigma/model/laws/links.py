"""The logs of a probability and of its complement, from the expression that the user wrote.

The expression is read as a polynomial in *atoms*, such as ``sigmoid(t)`` or ``r / (r + mu)``, each
of which knows its own complement. Where terms differ in sign, ``a + b * u`` is computed as
``a * (1 - u) + (a + b) * u``, its Bernstein form, so that whatever cancels does so in the
coefficients. A difference ``u - v`` thus becomes ``u * (1 - v) - v * (1 - u)``.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, partial, reduce
from itertools import count
from typing import Any

from aeppl_sigma.backend.evaluator import toposort, value_of
from aeppl_sigma.backend.graphs import as_float, rebuild
from aeppl_sigma.model.indexing import READS, WRITES
from aeppl_sigma.model.laws import scaled as sc
from aeppl_sigma.model.laws.patterns import is_scalar, scalar_maker
from aeppl_sigma.model.laws.scaled import Scaled
from aeppl_sigma.model.laws.special import log0, log_sigmoid, precision

import aesara.scalar as aes
import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Constant
from aesara.tensor.basic import Alloc, Join, MakeVector
from aesara.tensor.elemwise import DimShuffle
from aesara.tensor.math import Dot, Prod, Sum
from aesara.tensor.shape import Reshape, SpecifyShape
from aesara.tensor.special import LogSoftmax, Softmax
from aesara.tensor.var import TensorConstant
from aesara.tensor.var import TensorVariable as Tensor

_MAX_DEPTH = 40
_MAX_ATOMS = 6  # a polynomial in n atoms may take 2 ** n products


@dataclass(frozen=True, eq=False)
class _Atom:
    """`side` gives the value for True, and the complement for False.

    A `link` is a symmetric distribution function, whose value at `argument` the atom is. `within`
    has the polynomials that begin with it and became atoms themselves.
    """

    side: Callable[[bool], Scaled]
    link: Callable[[Tensor], Scaled] | None = None
    argument: Any = None
    within: list[Any] = field(default_factory=list)
    serial: int = field(default_factory=count().__next__)


Polynomial = dict[tuple[_Atom, ...], Any]
"""A constant array for each product of atoms."""

_ONE: Polynomial = {(): np.float64(1)}

# Each of these Ops of t is ``offset + scale * link(stretch * t)``.
_LINKS: dict[type, tuple[float, float, Callable[[Tensor], Scaled], float]] = {
    aes.Sigmoid: (0, 1, sc.logistic_cdf, 1),
    aes.Tanh: (-1, 2, sc.logistic_cdf, 2),
    aes.Erf: (-1, 2, sc.half_erfc, 1),
    aes.Erfc: (0, 2, sc.half_erfc, -1),
    aes.ArcTan: (-math.pi / 2, math.pi, sc.cauchy_cdf, 1),
}
_SATURATING = (*_LINKS, aes.Exp, aes.Expm1, Softmax)
_MOVES = (*READS, *WRITES, Join, MakeVector, Reshape, aes.Switch)


def _atom(value: Callable[[], Scaled], complement: Callable[[], Scaled]) -> Polynomial:
    return {(_Atom(cache(lambda side: value() if side else complement())),): _ONE[()]}


def _linked(link: Callable[[Tensor], Scaled], t: Tensor) -> Polynomial:
    return {(_Atom(cache(lambda side: link(t if side else -t)), link, t),): _ONE[()]}


def _atoms(*polynomials: Polynomial) -> list[_Atom]:
    found = {atom for polynomial in polynomials for term in polynomial for atom in term}
    return sorted(found, key=lambda atom: (atom.link is None, atom.serial))


def _link_of(p: Polynomial) -> tuple[Any, Any]:
    """The link and its argument, if `p` is just that or its complement."""
    for sign, own in ((1, p), (-1, _minus(_ONE, p))):
        for term, weight in own.items():
            if len(own) == len(term) == 1 and term[0].link and np.all(weight == 1):
                return term[0].link, term[0].argument if sign > 0 else -term[0].argument
    return None, None


def _plus(*parts: Polynomial) -> Polynomial:
    result: Polynomial = {}
    for term, weight in (item for part in parts for item in part.items()):
        weight, size = result.get(term, 0) + weight, abs(weight)
        # 1/3 + 2/3 is meant to be 1.
        result[term] = np.where(abs(weight) < 2 * precision().eps * size, 0, weight)
    return {term: weight for term, weight in result.items() if np.any(weight)}


def _minus(a: Polynomial, b: Polynomial) -> Polynomial:
    return _plus(a, {term: -weight for term, weight in b.items()})


def _as_factor(p: Polynomial) -> Polynomial:
    """`p`, or if it is long one atom for it, whose complement then stands for ``1 - p``."""
    atoms, rest = _atoms(p), _minus(_ONE, p)
    if len(atoms) <= _MAX_ATOMS / 3 and len(p) <= _MAX_ATOMS:
        return p
    for known, atom in atoms[0].within:
        if not _minus(known, p) or not _minus(known, rest):
            return _minus(_ONE, atom) if _minus(known, p) else atom
    atom = _atom(partial(_value, p), partial(_value, rest))
    atoms[0].within.append((p, atom))
    return atom


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    if _atoms(a) and _atoms(b):
        a, b = _as_factor(a), _as_factor(b)
    terms = (((*s, *t), a[s] * b[t]) for s in a for t in b)
    return _plus(*({tuple(sorted(term, key=lambda u: u.serial)): w} for term, w in terms))


def _term_by_term(p: Polynomial) -> Scaled:
    terms = [sc.product(Scaled(as_float(w)), *(u.side(True) for u in t)) for t, w in p.items()]
    return sc.total(*terms or [Scaled(as_float(0))])


def _value(p: Polynomial) -> Scaled:
    presumed: dict[_Atom, None] = {}

    def split(p: Polynomial) -> Scaled:
        signs = {sign for weight in p.values() for sign in (1, -1) if np.any(sign * weight > 0)}
        if len(signs) < 2 or not 0 < len(_atoms(p)) <= _MAX_ATOMS:
            return _term_by_term(p)
        u = _atoms(p)[0]
        degree, parts = max(t.count(u) for t in p), []
        for j in range(degree + 1):
            # The coefficient of u ** j * (1 - u) ** (degree - j).
            low = ((tuple(v for v in t if v is not u), t.count(u), w) for t, w in p.items())
            own = _plus(*({t: w * math.comb(degree - k, j - k)} for t, k, w in low if k <= j))
            if own:
                parts.append(sc.product(split(own), *(u.side(i < j) for i in range(degree))))
        if len(parts) > 1 and not u.link:
            presumed[u] = None
        return sc.total(*parts)

    result = split(p)
    # Splitting on an atom that is far from a probability would itself cancel.
    moderate = [abs(u.side(True).plain()) <= 2 for u in presumed]
    return sc.choose(reduce(at.and_, moderate), result, _term_by_term(p)) if moderate else result


def _ratio(top: Polynomial, bottom: Polynomial) -> Polynomial:
    if bottom and not _atoms(bottom) and np.all(bottom[()]):
        return _times(top, {(): 1 / bottom[()]})
    rest = _minus(bottom, top)
    part, others, whole = map(_value, (top, rest, bottom))
    if all(x.exponent is not None and is_scalar(x.factor, 1) for x in (part, others)):
        return _linked(sc.logistic_cdf, at.sub(part.exponent, others.exponent))
    return _atom(lambda: sc.quotient(part, whole), lambda: sc.quotient(others, whole))


_ARITHMETIC: dict[type, Callable[..., Polynomial]] = {
    aes.Add: _plus,
    aes.Sub: _minus,
    aes.Neg: partial(_minus, {}),
    aes.Mul: lambda *factors: reduce(_times, factors),
    aes.Sqr: lambda x: _times(x, x),
    aes.TrueDivide: _ratio,
    aes.Reciprocal: partial(_ratio, _ONE),
}


def _followed(x: Tensor) -> slice:
    """The inputs through which the rules follow `x`."""
    op = scalar_maker(x) if "float" in x.dtype else None
    if isinstance(op, (*_ARITHMETIC, aes.Clip, Dot, MakeVector)):
        return slice(None)
    if isinstance(op, (aes.Switch, Join)):
        return slice(1, None)
    if isinstance(op, WRITES):
        return slice(2 * op.set_instead_of_inc)
    first = (*READS, Alloc, DimShuffle, Reshape, SpecifyShape, Sum, Prod, aes.Pow)
    return slice(int(isinstance(op, first)))


def _spread(x: Tensor, like: Tensor) -> Tensor:
    return x if x.type == like.type and None not in x.type.shape else at.second(like, x)


def _move(x: Tensor, *parts: Tensor) -> Tensor:
    """The Op that makes `x`, on `parts` in place of the inputs that are followed."""
    inputs, followed = list(x.owner.inputs), _followed(x)
    inputs[followed] = map(_spread, parts, inputs[followed])
    return rebuild(x.owner, inputs)[0]


class _Reader:
    """Reads expressions as polynomials."""

    def __init__(self) -> None:
        self._risks: dict[Tensor, int] = {}
        self._known: dict[Any, Polynomial] = {}
        self._first: dict[Any, Any] = {}
        self._depth = 0

    def _original(self, x: Tensor) -> Tensor:
        """The first variable that was computed as `x` is: ``r[group]`` may be written twice."""

        def key(v: Any) -> Any:
            if isinstance(v, TensorConstant):
                return v.type, v.data.tobytes()
            return repr(v.data) if isinstance(v, Constant) else self._first.get(v, v)

        for node in toposort([x], self._first):
            outputs = self._first.setdefault((node.op, *map(key, node.inputs)), node.outputs)
            self._first.update(zip(node.outputs, outputs))
        return self._first.get(x, x)

    def risk(self, x: Tensor, depth: int = 0) -> int:
        """From 2 on, `x` may lose digits: a subtraction follows another, or there is a link."""
        if x not in self._risks and x.owner and depth < _MAX_DEPTH:
            op, inputs = scalar_maker(x), x.owner.inputs
            risk = max((self.risk(v, depth + 1) for v in inputs[_followed(x)]), default=0)
            ratio = isinstance(op, (aes.TrueDivide, aes.Reciprocal))
            if isinstance(op, _SATURATING) or (
                ratio and isinstance(scalar_maker(inputs[-1]), aes.Add)
            ):
                risk += 2
            self._risks[x] = risk + isinstance(op, (aes.Sub, aes.Neg, aes.Pow, Prod))
        return self._risks.get(x, 0)

    def side(self, x: Tensor, side: bool) -> Scaled:
        """`x` for True, and ``1 - x`` for False. It may lack axes along which it repeats."""
        if self.risk(x) < 1 + side:
            return Scaled(as_float(x) if side else 1 - as_float(x))
        return _value(self.read(x) if side else _minus(_ONE, self.read(x)))

    def read(self, x: Tensor, order: tuple[Any, ...] | None = None) -> Polynomial:
        """``x.dimshuffle(order)``. The shuffle goes to the atoms, so that equal ones meet."""
        x, order = self._original(x), tuple(range(x.ndim)) if order is None else order
        if (x, order) not in self._known:
            self._depth += 1
            self._known[x, order] = self._expand(x, order)
            self._depth -= 1
        return self._known[x, order]

    def _expand(self, x: Tensor, order: tuple[Any, ...]) -> Polynomial:
        def shuffled(y: Tensor) -> Tensor:
            same = order == tuple(range(x.ndim)) or not y.ndim
            return y if same else at.shape_padleft(y, x.ndim - y.ndim).dimshuffle(order)

        if isinstance(x, Constant) and x.data.size and np.isfinite(x.data).all():
            first = x.data.flat[0]
            data = as_float(first if (x.data == first).all() else x.data)
            return _plus({(): value_of(shuffled(data))})
        op = scalar_maker(x) if self._depth < _MAX_DEPTH and "float" in x.dtype else None
        inputs = x.owner.inputs if op else []
        if isinstance(op, DimShuffle):
            return self.read(inputs[0], tuple(a if a == "x" else op.new_order[a] for a in order))
        if isinstance(op, (Alloc, SpecifyShape)) and inputs[0].ndim == x.ndim:
            return self.read(inputs[0], order)
        if type(op) in _ARITHMETIC:
            return _ARITHMETIC[type(op)](*(self.read(v, order) for v in inputs))
        if type(op) in _LINKS:
            offset, scale, link, stretch = _LINKS[type(op)]
            t = shuffled(as_float(inputs[0]) if stretch == 1 else stretch * as_float(inputs[0]))
            return _plus({(): offset}, _times({(): scale}, _linked(link, t)))
        if isinstance(op, aes.Expm1):
            return _minus(self.read(at.exp(inputs[0]), order), _ONE)
        if isinstance(op, aes.Clip):
            y, low, high = inputs
            return self.read(at.switch(y < low, low, at.switch(y > high, high, y)), order)
        if isinstance(op, Dot) and inputs[1].ndim == 1 and self.risk(x) > 1:
            return self.read(at.mul(*inputs).sum(-1), order)
        if isinstance(op, _MOVES) and (linked := self._moved_link(x)):
            return _linked(linked[0], shuffled(linked[1]))
        rule = cache(partial(self._side_of_atom, x, op if self.risk(x) else None))
        return _atom(*(lambda s=side: sc.moved(shuffled, rule(s)) for side in (True, False)))

    def _moved_link(self, x: Tensor) -> tuple[Any, Tensor] | None:
        """A link and its argument, if `x` only rearranges values of that link, zeros and ones."""
        parts = [self.read(v) for v in x.owner.inputs[_followed(x)] if self.risk(x) > 1]
        links, arguments = set(), []
        for part in parts:
            if not _atoms(part) and np.isin(weight := part.get((), 0), (0, 1)).all():
                arguments.append(as_float(np.where(weight, np.inf, -np.inf)))
            else:
                link, argument = _link_of(part)
                links.add(link)
                arguments.append(argument)
        return (links.pop(), _move(x, *arguments)) if len(links) == 1 and all(links) else None

    def _side_of_atom(self, x: Tensor, op: Any, side: bool) -> Scaled:
        plain = Scaled(as_float(x) if side else 1 - as_float(x))
        y = x.owner.inputs[0] if op else x
        if isinstance(op, _MOVES) and (parts := x.owner.inputs[_followed(x)]):
            return sc.moved(partial(_move, x), *(self.side(v, side) for v in parts))
        if isinstance(op, aes.Exp):
            return sc.exponential(as_float(y)) if side else self._one_minus_exp(y)
        if isinstance(op, Softmax):
            shares = sc.exponential(LogSoftmax(op.axis)(y))
            others = sc.summed(sc.choose(x > 0.5, Scaled(as_float(0)), shares), op.axis, True)
            return shares if side else sc.choose(x > 0.5, others, plain)
        if isinstance(op, Sum):
            return self._side_of_sum(y, op.axis, side)
        if not isinstance(op, (Prod, aes.Pow)):
            return plain
        # Where its factors are near 1, the log of a product comes from their complements.
        gap = _spread(self.side(y, False).plain(), y)
        near = abs(gap) < 0.5
        log = at.log1p(-at.switch(near, gap, 0))
        if isinstance(op, Prod):
            log, near = log.sum(op.axis), near.all(op.axis)
        else:
            log = log * x.owner.inputs[1]
        if not side:
            return sc.choose(near, Scaled(-at.expm1(log)), plain)
        factor, exponent = sc.moved(partial(_spread, like=y), self.side(y, True))
        if exponent is not None:
            if isinstance(op, Prod):
                exponent = exponent.sum(op.axis)
            else:
                power = x.owner.inputs[1]
                exponent = power * at.switch(at.eq(power, 0) & at.isinf(exponent), 0, exponent)
        return sc.choose(near, sc.exponential(log), Scaled(_move(x, factor), exponent))

    def _one_minus_exp(self, t: Tensor) -> Scaled:
        direct = Scaled(-at.expm1(as_float(t)))
        if self.risk(t) < 2 or len(self.read(t)) != 1:
            return direct
        tiny = abs(t) < float(precision().eps)
        return sc.choose(tiny, _value(_minus({}, self.read(t))), direct)

    def _side_of_sum(self, x: Tensor, axis: Any, side: bool) -> Scaled:
        def summed(y: Scaled) -> Scaled:
            return sc.summed(sc.moved(partial(_spread, like=x), y), axis)

        if side:
            return summed(self.side(x, True))
        # In a mixture, each term falls short of its weight, and the weights add up to 1.
        terms = self.read(x)
        weights = _plus(*({tuple(u for u in t if not u.link): w} for t, w in terms.items()))
        left = 1 - summed(_value(weights)).plain()
        if not (shortfall := _minus(weights, terms)):
            return Scaled(left)
        left = at.switch(abs(left) < 4 * float(precision().eps), 0, left)
        return sc.total(Scaled(left), summed(_value(shortfall)))


def log_of(x: Tensor, log: Callable[[Tensor], Tensor] = log0) -> Tensor:
    """``log(x)``, in the shape of `x`, without the rounding or the underflow of `x` itself."""
    return _spread(_Reader().side(x, True).log(log), x)


def log_outcome(p: Tensor, success: Tensor) -> Tensor:
    """``log(p)`` where `success`, and else ``log(1 - p)``. Invalid ones give ``-inf`` or NaN."""
    reader = _Reader()
    if not reader.risk(p):
        return log0(at.switch((p >= 0) & (p <= 1), at.switch(success, p, 1 - p), -1))
    link, t = _link_of(reader.read(p))
    if link:
        t = _spread(t, p) * at.switch(success, 1, -1)
        return log_sigmoid(t) if link is sc.logistic_cdf else link(t).log(at.log)
    low, lesser = _lesser(reader, p)
    greater = Scaled(at.switch(lesser.factor >= 0, 1 - lesser.plain(), -1))
    return sc.choose(at.eq(success, low), lesser, greater).log()


def _lesser(reader: _Reader, p: Tensor) -> tuple[Tensor, Scaled]:
    value = reader.side(p, True)
    low = _spread(value.plain(), p) < 0.5
    return low, sc.choose(low, value, reader.side(p, False))


def log_pair(p: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """``log(p)`` and ``log(1 - p)``, each to full relative precision, and where `p` is valid."""
    reader = _Reader()
    link, t = _link_of(reader.read(p) if reader.risk(p) else {})
    if link:
        low = _spread(t, p) < 0
        t = at.switch(low, t, -t)
        lesser, valid = link(t), None
    else:
        low, lesser = _lesser(reader, p)
        valid = lesser.factor >= 0
    if link is sc.logistic_cdf:
        large = -at.softplus(t)
        small = t + large
    else:
        small, large = lesser.log(), at.log1p(-lesser.plain())
    return at.switch(low, small, large), at.switch(low, large, small), valid


def links_in(probabilities: Iterable[Tensor]) -> set[Tensor]:
    """The variables within these expressions that may round to the end of their range."""
    seen, stack = set[Tensor](), list(probabilities)
    while stack:
        if (x := stack.pop()) not in seen and x.owner:
            seen.add(x)
            stack += x.owner.inputs[_followed(x)]
    return {x for x in seen if isinstance(scalar_maker(x), _SATURATING)}


def with_stable_logs(x: Tensor) -> Tensor:
    """`x`, in which each log is taken without rounding its argument first."""
    new: dict[Tensor, Tensor] = {}
    for node in toposort([x]):
        inputs = [new.get(v, v) for v in node.inputs]
        op = scalar_maker(node.outputs[0])
        if isinstance(op, (aes.Log, aes.Log1p)) and _Reader().risk(inputs[0]) > 1:
            (y,) = inputs
            if isinstance(op, aes.Log):
                new[node.outputs[0]] = log_of(y, at.log)
            else:
                far = at.switch(y < -0.5, 0, y)
                new[node.outputs[0]] = at.switch(y < -0.5, log_of(1 + y, at.log), at.log1p(far))
        elif inputs != node.inputs:
            new.update(zip(node.outputs, rebuild(node, inputs)))
    return new.get(x, x)
