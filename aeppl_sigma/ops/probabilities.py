"""Logs of probabilities that may be zero: marking them, and recognising tables of them.

Chains and networks take such a table as probabilities, and differentiate in those. Sparse tables
are common there, and this spares them the second pass of `zeros`.
"""

from collections.abc import Container, Sequence
from typing import Any

from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.backend.graphs import as_float, float_dtype, rebuild
from aeppl_sigma.backend.walks import maker
from aeppl_sigma.ops.gather import Take
from aeppl_sigma.ops.pick import Pick, pick
from aeppl_sigma.ops.reshaping import CheckedReshape

import aesara.scalar as aes
import aesara.tensor as at
import numpy as np
from aesara.compile.ops import ViewOp
from aesara.graph.basic import Apply, Constant, Variable
from aesara.raise_op import CheckAndRaise
from aesara.tensor.basic import Alloc, Join, MakeVector
from aesara.tensor.elemwise import DimShuffle, Elemwise
from aesara.tensor.extra_ops import BroadcastTo
from aesara.tensor.shape import Reshape, SpecifyShape, Unbroadcast
from aesara.tensor.special import Softmax
from aesara.tensor.subtensor import AdvancedSubtensor, AdvancedSubtensor1, Subtensor
from aesara.tensor.var import TensorVariable

_MOVERS = (
    *(DimShuffle, Reshape, SpecifyShape, Unbroadcast, ViewOp, CheckAndRaise, CheckedReshape),
    *(Subtensor, AdvancedSubtensor, AdvancedSubtensor1, Alloc, BroadcastTo, Take),
)
_DEEPEST = 24

guarded = Elemwise(aes.Second(aes.transfer_type(1), name="guarded"))
"""``guarded(raw, safe)`` is `safe`: the formula `raw`, with guards around the log of zero.

Only the derivative at zero, which the guards hide, is taken from `raw`.
"""


def is_guarded(node: Apply) -> bool:
    """Whether `guarded` made it."""
    op = maker(node.outputs[0])
    return isinstance(op, aes.Second) and op.name == "guarded"


def is_positive(x: Variable) -> bool:
    """Whether it is plain from the graph of `x` that it is never zero."""
    x = _unmoved(x)
    if isinstance(maker(x), aes.Switch):
        test, value, filler = map(_unmoved, x.owner.inputs)
        return is_positive(filler) and _keeps_positive(test, value)
    if isinstance(x, Constant):
        return bool(np.all(x.data > 0))
    return isinstance(maker(x), (aes.Exp, aes.Sigmoid, aes.Softplus, Softmax))


def factors_of(
    products: Sequence[Variable], varying: Container, stop: Container = ()
) -> list[Variable]:
    """The `varying` tensors whose zeros reach `products`, through products, powers and choices."""
    found, seen, stack = [], set(), list(products)
    while stack:
        x = stack.pop()
        if x in seen or x not in varying:
            continue
        seen.add(x)
        op = None if x in stop else maker(x)
        if isinstance(op, (aes.Mul, MakeVector)):
            stack += x.owner.inputs
        elif isinstance(op, (aes.Switch, Join)):
            stack += x.owner.inputs[1:]
        elif isinstance(op, (aes.TrueDivide, aes.Pow, aes.Sqr, aes.Sqrt, *_MOVERS)):
            stack += x.owner.inputs[:1]
        elif getattr(op, "set_instead_of_inc", False):
            stack += x.owner.inputs[:2]
        elif not is_positive(x):
            found.append(x)
    return found


def fractional_powers(x: Variable) -> list[tuple[Variable, Variable]]:
    """The powers behind `x` that may rise from zero infinitely fast, each with its exponent."""
    found = []
    for node in () if is_positive(x) else toposort([x]):
        if isinstance(maker(node.outputs[0]), (aes.Pow, aes.Sqrt)):
            base, exponent = (*node.inputs, as_float(0.5))[:2]
            whole = isinstance(k := _unmoved(exponent), Constant) and np.all(k.data >= 1)
            if not (whole or is_positive(base) or isinstance(_unmoved(base), Constant)):
                found.append((node.outputs[0], exponent))
    return found


def largest_gradient(dtype: Any) -> float:
    """Where a derivative at a probability of zero saturates, so that times 0 it is still 0."""
    return 1e36 if dtype == "float32" else 1e300


def _keeps_positive(test: Variable, x: Variable) -> bool:
    operands = [_unmoved(v) for v in test.owner.inputs] if test.owner else []
    if isinstance(maker(test), aes.AND):
        return any(_keeps_positive(part, x) for part in operands)
    if not isinstance(maker(test), (aes.GT, aes.GE)) or operands[0] is not x:
        return False
    strict = isinstance(maker(test), aes.GT)
    return is_positive(operands[1]) or (strict and _is_constant(operands[1], 0))


def _unmoved(x: Variable) -> Variable:
    while isinstance(maker(x), _MOVERS):
        x = x.owner.inputs[0]
    return x


def probabilities_of(log_values: Variable) -> TensorVariable | None:
    """`p` rearranged, if `log_values` is ``log(p)`` reshaped, indexed or stacked; else None.

    A product of roots can be of first order where each is zero, which a derivative in `p` misses.
    So a `p` with `fractional_powers` gives None too.

    Examples
    --------
    >>> import aesara.tensor as at
    >>> p = at.dvector()
    >>> probabilities_of(at.log(p)) is p, probabilities_of(2 * at.log(p))
    (True, None)
    """
    return None if log_values.owner is None else _undo(log_values, _DEEPEST)


def _undo(variable: Variable, depth: int) -> TensorVariable | None:
    if isinstance(variable, Constant):
        moderate = (np.abs(variable.data) < 80) | (variable.data == -np.inf)
        return as_float(np.exp(variable.data, dtype=float)) if moderate.all() else None
    node, scalar_op = variable.owner, maker(variable)
    if node is None or depth == 0 or not variable.dtype.startswith("float"):
        return None
    if isinstance(scalar_op, aes.Log):
        return None if fractional_powers(node.inputs[0]) else as_float(node.inputs[0])
    if isinstance(scalar_op, aes.Cast):
        return _undo(node.inputs[0], depth - 1)
    if is_guarded(node):
        return _undo(node.inputs[1], depth - 1)
    if (p := under_guard(variable)) is not None:
        return None if fractional_powers(p) else as_float(p * (p >= 0))
    if isinstance(node.op, Pick):
        table = _undo(node.inputs[0], depth - 1)
        # An index out of range picks -inf.
        return None if table is None else at.maximum(pick(table, node.inputs[1]), 0)
    if not isinstance(node.op, (*_MOVERS, Join, MakeVector)):
        return None
    first = int(isinstance(node.op, Join))
    end = 1 if isinstance(node.op, _MOVERS) else len(node.inputs)
    parts = [_undo(part, depth - 1) for part in node.inputs[first:end]]
    if any(part is None for part in parts):
        return None
    if isinstance(node.op, MakeVector):
        return MakeVector(float_dtype())(*parts)
    return rebuild(node, [*node.inputs[:first], *parts, *node.inputs[end:]])[0]


def _is_constant(x: Variable, value: float) -> bool:
    return isinstance(x := _unmoved(x), Constant) and bool(np.all(x.data == value))


def under_guard(x: Variable) -> TensorVariable | None:
    """`p`, if `x` is ``switch(p > 0, log(p), -inf)`` in one of its usual spellings."""
    if not isinstance(maker(x), aes.Switch):
        return None
    test, log, otherwise = x.owner.inputs
    if isinstance(maker(test), (aes.EQ, aes.LE)):
        log, otherwise = otherwise, log
    compares = isinstance(maker(test), (aes.GT, aes.EQ, aes.LE))
    if not (compares and isinstance(maker(log), aes.Log)):
        return None
    (p, zero), inner = test.owner.inputs, log.owner.inputs[0]
    if isinstance(maker(inner), aes.Switch) and inner is not p:
        again = inner.owner.inputs[0]
        same = maker(again) == maker(test) and again.owner.inputs[0] is p
        same = same and _is_constant(again.owner.inputs[1], 0)
        inner = inner.owner.inputs[x.owner.inputs.index(log)] if same else inner
    return p if inner is p and _is_constant(zero, 0) and _is_constant(otherwise, -np.inf) else None
