"""Forms that do not overflow, for expressions that rely on Aesara's stabilising rewrites.

None of those rewrites runs on our graphs, and constants are folded before any could.
"""

from collections.abc import Callable
from typing import TypeAlias

from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.model.laws.patterns import is_scalar
from aeppl_sigma.model.reader.walks import maker

import aesara.scalar as aes
import aesara.tensor as at
from aesara.tensor.elemwise import DimShuffle
from aesara.tensor.math import Sum
from aesara.tensor.special import LogSoftmax, Softmax
from aesara.tensor.var import TensorVariable

Tensor: TypeAlias = TensorVariable


def stable_form(x: Tensor) -> Tensor | None:
    """A better expression for `x`, if its last operation has one."""
    rule = _RULES.get(type(maker(x)))
    better = rule(*x.owner.inputs) if rule else None
    return better if better is not None and better.ndim == x.ndim else None


def _operands(x: Tensor, kind: type) -> list[Tensor]:
    return x.owner.inputs if isinstance(maker(x), kind) else []


def _exponent(x: Tensor) -> Tensor | None:
    """t, if `x` is ``exp(t)``, possibly with new axes."""
    if isinstance(maker(x), DimShuffle) and _operands(x.owner.inputs[0], aes.Exp):
        return x.owner.inputs[0].owner.inputs[0].dimshuffle(x.owner.op.new_order)
    return next(iter(_operands(x, aes.Exp)), None)


def _beside_one(x: Tensor) -> Tensor | None:
    """t, if `x` is ``1 + t``."""
    terms = _operands(x, aes.Add)
    others = [term for term in terms if not is_scalar(term, 1)]
    return others[0] if len(terms) == 2 and len(others) == 1 else None


def _floating(x: Tensor) -> Tensor:
    return x if "float" in x.dtype else as_float(x)


def _shift(largest: Tensor) -> Tensor:
    return at.switch(at.isinf(largest), 0, largest)


def _log(x: Tensor) -> Tensor | None:
    op = maker(x)
    if (exponent := _exponent(x)) is not None:
        return _floating(exponent)
    if isinstance(op, aes.Sigmoid):
        return -at.softplus(-x.owner.inputs[0])
    if isinstance(op, Softmax):
        return LogSoftmax(op.axis)(x.owner.inputs[0])
    if (rest := _beside_one(x)) is not None:
        return _log1p(rest)
    if isinstance(op, aes.Sub) and is_scalar(x.owner.inputs[0], 1):
        return _log_one_minus(x.owner.inputs[1])
    if isinstance(op, aes.Add):
        return _log_add(x)
    if isinstance(op, DimShuffle) and isinstance(maker(x.owner.inputs[0]), Sum):
        inner = _log(x.owner.inputs[0])
        return None if inner is None else inner.dimshuffle(op.new_order)
    if isinstance(op, Sum) and (exponent := _exponent(x.owner.inputs[0])) is not None:
        shift = _shift(exponent.max(op.axis, keepdims=True))
        return at.log(at.exp(exponent - shift).sum(op.axis)) + shift.sum(op.axis)
    return None


def _log_add(x: Tensor) -> Tensor | None:
    exponents, pending = [], [x]
    while pending:
        term = pending.pop()
        if isinstance(maker(term), aes.Add):
            pending.extend(term.owner.inputs)
        elif (exponent := _exponent(term)) is None:
            return None
        else:
            exponents.append(exponent)
    largest = exponents[0]
    for exponent in exponents[1:]:
        largest = at.maximum(largest, exponent)
    shift = _shift(largest)
    return at.log(at.add(*(at.exp(exponent - shift) for exponent in exponents))) + shift


def _log_one_minus(x: Tensor) -> Tensor | None:
    if isinstance(maker(x), aes.Sigmoid):
        return -at.softplus(x.owner.inputs[0])
    exponent = _exponent(x)
    return None if exponent is None else at.log1mexp(exponent)


def _log1p(x: Tensor) -> Tensor | None:
    if isinstance(maker(x), aes.Neg):
        return _log_one_minus(x.owner.inputs[0])
    exponent = _exponent(x)
    return None if exponent is None else at.softplus(exponent)


def _ratio(top: Tensor, bottom: Tensor) -> Tensor | None:
    if (rest := _beside_one(bottom)) is not None and (exponent := _exponent(rest)) is not None:
        if is_scalar(top, 1):
            negated = _operands(exponent, aes.Neg)
            return at.sigmoid(negated[0] if negated else -exponent)
        return at.sigmoid(exponent) if top is rest else None
    shuffled = isinstance(maker(bottom), DimShuffle)
    total = bottom.owner.inputs[0] if shuffled else bottom
    if not shuffled or _operands(total, Sum) != [top] or (exponent := _exponent(top)) is None:
        return None
    summed = total.owner.op.axis
    axes = list(range(top.ndim)) if summed is None else [axis % top.ndim for axis in summed]
    kept = iter(range(total.ndim))
    restored = tuple("x" if axis in axes else next(kept) for axis in range(top.ndim))
    if len(axes) == 1 and tuple(bottom.owner.op.new_order) == restored:
        return Softmax(axes[0])(_floating(exponent))
    return None


_RULES: dict[type, Callable[..., Tensor | None]] = {
    aes.Log: _log,
    aes.Log1p: _log1p,
    aes.TrueDivide: _ratio,
}
