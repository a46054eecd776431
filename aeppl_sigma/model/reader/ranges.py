"""The range of an integer expression, by interval arithmetic."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from aeppl_sigma.backend.numpy_ops import Narrow
from aeppl_sigma.backend.walks import maker, postorder
from aeppl_sigma.model.indexing import READS, WRITES, copied_inputs
from aeppl_sigma.model.laws.patterns import is_integral
from aeppl_sigma.model.reader.builder import Builder, Kind

import aesara.scalar as aes
import numpy as np
from aesara.graph.basic import Constant, Variable
from aesara.tensor.basic import Join
from aesara.tensor.elemwise import DimShuffle
from aesara.tensor.extra_ops import CumOp
from aesara.tensor.math import Argmax, MaxAndArgmax, Sum
from aesara.tensor.sort import ArgSortOp


class Range(NamedTuple):
    """Bounds that are both included. If `tight`, the expression can reach them."""

    low: float = -math.inf
    high: float = math.inf
    tight: bool = False

    @property
    def finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    def within(self, low: float, high: float) -> bool:
        return low <= self.low and self.high <= high


def hull(*ranges: Range) -> Range:
    low, high = min(r.low for r in ranges), max(r.high for r in ranges)
    return Range(low, high, all(r.tight for r in ranges))


def range_of_array(array: Any) -> Range:
    array = np.asarray(array)
    return Range(float(array.min()), float(array.max()), True) if array.size else Range(0, 0)


def limits_of(dtype: str) -> tuple[int, int]:
    """The bounds between which both this dtype and ours hold every whole number."""
    if "float" in dtype:
        return -(top := 2 ** (np.finfo(dtype).nmant + 1)), top
    if dtype == "bool":
        return 0, 1
    return np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1)


def _corners(function: Callable[[float, float], float]) -> Callable[..., Range]:
    def pair(a: Range, b: Range) -> Range:
        ends = [function(x, y) for x in a[:2] for y in b[:2]]
        if any(map(math.isnan, ends)):
            return Range()
        # Two varying operands may be one variable, or differ from entry to entry.
        one_is_fixed = a.low == a.high or b.low == b.high
        return Range(min(ends), max(ends), a.tight and b.tight and one_is_fixed)

    return lambda *operands: reduce(pair, operands)


def _quotient(a: Range, b: Range) -> Range:
    return _corners(lambda x, y: x // y)(a, b) if b.low > 0 and a.finite else Range()


def _remainder(a: Range, b: Range) -> Range:
    return Range(0, b.high - 1) if b.low > 0 else Range()


def _bitwise(*operands: Range) -> Range:
    top = hull(*operands)
    return Range(0, 2 ** int(top.high).bit_length() - 1) if top.finite and top.low >= 0 else Range()


_maximum, _minimum = _corners(max), _corners(min)

_SCALAR_RULES: dict[type, Callable[..., Range]] = {
    aes.Add: _corners(lambda x, y: x + y),
    aes.Sub: _corners(lambda x, y: x - y),
    aes.Mul: _corners(lambda x, y: x * y if x and y else 0),
    aes.Neg: lambda x: Range(-x.high, -x.low, x.tight),
    aes.Abs: lambda x: Range(max(x.low, -x.high, 0), max(-x.low, x.high)),
    aes.Sgn: lambda x: Range(-1, 1),
    aes.FloorDivide: _quotient,
    aes.Mod: _remainder,
    aes.AND: _bitwise,
    aes.OR: _bitwise,
    aes.XOR: _bitwise,
    aes.ScalarMaximum: _maximum,
    aes.ScalarMinimum: _minimum,
    aes.Clip: lambda x, low, high: _minimum(_maximum(x, low), high),
    aes.Cast: lambda x: Range(float(np.trunc(x.low)), float(np.trunc(x.high)), x.tight),
    aes.Switch: lambda _, a, b: hull(a, b)._replace(tight=False),
}


def _operands(x: Variable) -> list[Variable]:
    """The inputs from whose ranges that of `x` follows."""
    op = maker(x)
    if x.dtype == "bool":
        return []
    if isinstance(op, (Sum, CumOp, Narrow)) or (isinstance(op, MaxAndArgmax) and x.index == 0):
        return x.owner.inputs
    if type(op) not in _SCALAR_RULES:
        return [x.owner.inputs[position] for position in copied_inputs(x)]
    # Rounding, and the remainder of a float, would need rules of their own.
    fractional = "float" in x.dtype and isinstance(op, (aes.Mod, aes.Cast))
    return [] if fractional else x.owner.inputs


class Ranges:
    """Remembers ranges. `known` may be given those of leaves."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.known: dict[Variable, Range] = {}

    def __call__(self, x: Variable, assumed: dict[Variable, Range] | None = None) -> Range:
        """The range of `x`, or what it would be if some variables had the `assumed` ones."""
        found = self.known if assumed is None else dict(assumed)
        for variable in postorder([x], _operands, found):
            operands = [found[v] for v in _operands(variable)]
            if operands:
                found[variable] = self._combined(variable, operands)
            else:
                found[variable] = self.known.get(variable) or self._leaf(variable)
        return found[x]

    def whole(self, x: Variable) -> Range:
        """The range of `x` if it is known to hold whole numbers, even as floats. Else all."""

        def parents(v: Variable) -> list[Variable]:
            exact = isinstance(maker(v), (aes.Add, aes.Sub, aes.Mul, aes.Neg, DimShuffle))
            return v.owner.inputs if exact and "float" in v.dtype else []

        ends = [v for v in postorder([x], parents) if not parents(v)]
        if not all(map(is_integral, ends)):
            return Range()
        casts = (v for v in ends if "float" in v.dtype and isinstance(maker(v), aes.Cast))
        return self(x, {v: self(v.owner.inputs[0]) for v in casts} or None)

    def unbounded_inputs(self, x: Variable) -> list[Variable]:
        """The largest parts of `x` that read no latent and have no known range."""

        def parents(variable: Variable) -> list[Variable]:
            return _operands(variable) if self.builder.kind(variable) == Kind.LATENT else []

        parts = [v for v in postorder([x], parents) if self.builder.kind(v) != Kind.LATENT]
        return [v for v in parts if not self(v).finite]

    def _leaf(self, x: Variable) -> Range:
        if isinstance(x, Constant):
            return range_of_array(self.builder.core(x).data)
        if x.dtype == "bool":
            return Range(0, 1)
        op = maker(x)
        if isinstance(op, Argmax) or (isinstance(op, MaxAndArgmax) and x.index == 1):
            return Range(0, self._ratio(x) - 1)
        return Range(0, self.builder.size(x) - 1) if isinstance(op, ArgSortOp) else Range()

    def _ratio(self, x: Variable) -> int:
        return self.builder.size(x.owner.inputs[0]) // max(self.builder.size(x), 1)

    def _combined(self, x: Variable, operands: list[Range]) -> Range:
        op = maker(x)
        if type(op) in _SCALAR_RULES:
            return _SCALAR_RULES[type(op)](*operands)
        whole = hull(*operands)
        if isinstance(op, Narrow):
            if "int" in op.dtype and whole.within(*limits_of(op.dtype)):
                return whole
            return Range(*limits_of(op.dtype)) if "int8" in op.dtype else Range()
        if isinstance(op, CumOp) and op.mode != "add":
            return Range()
        if isinstance(op, (Sum, CumOp)):
            count = self._ratio(x) if isinstance(op, Sum) else self.builder.size(x)
            counts = Range(count if isinstance(op, Sum) else 1, count)
            return _SCALAR_RULES[aes.Mul](whole, counts)
        # A selection may leave out the entries that reach the bounds.
        if isinstance(op, (*READS, *WRITES, MaxAndArgmax)) and not self._uniform(x.owner.inputs[0]):
            return whole._replace(tight=False)
        return whole

    def _uniform(self, x: Variable) -> bool:
        """Whether a selection from `x` keeps its range: a latent, or a chain after its start."""
        if isinstance(maker(x), Join) and len(x.owner.inputs) == 3:
            x = x.owner.inputs[-1]
        return x.owner is None and not isinstance(x, Constant)
