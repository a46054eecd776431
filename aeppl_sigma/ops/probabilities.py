"""Recognise a table that is the log of probabilities, so an Op can differentiate in those.

The derivative of log Z in a probability is finite at zero, where the chain rule through ``log``
divides a belief of 0 by 0.
"""

from aeppl_sigma.backend.graphs import as_float, float_dtype, rebuild
from aeppl_sigma.ops.gather import Take
from aeppl_sigma.ops.pick import Pick, pick
from aeppl_sigma.ops.reshaping import CheckedReshape

import aesara.scalar as aes
import aesara.tensor as at
import numpy as np
from aesara.compile.ops import ViewOp
from aesara.graph.basic import Constant, Variable
from aesara.raise_op import CheckAndRaise
from aesara.tensor.basic import Alloc, Join, MakeVector
from aesara.tensor.elemwise import DimShuffle, Elemwise
from aesara.tensor.extra_ops import BroadcastTo
from aesara.tensor.shape import Reshape, SpecifyShape, Unbroadcast
from aesara.tensor.subtensor import AdvancedSubtensor, AdvancedSubtensor1, Subtensor
from aesara.tensor.var import TensorVariable

_MOVERS = (
    *(DimShuffle, Reshape, SpecifyShape, Unbroadcast, ViewOp, CheckAndRaise, CheckedReshape),
    *(Subtensor, AdvancedSubtensor, AdvancedSubtensor1, Alloc, BroadcastTo, Take),
)
_DEEPEST = 24


def probabilities_of(log_values: Variable) -> TensorVariable | None:
    """`p` rearranged, if `log_values` is ``log(p)`` reshaped, indexed or stacked; else None.

    Examples
    --------
    >>> import aesara.tensor as at
    >>> p = at.dvector()
    >>> probabilities_of(at.log(p)) is p, probabilities_of(2 * at.log(p))
    (True, None)
    """
    return None if log_values.owner is None else _undo(log_values, _DEEPEST)


def _scalar_op(variable: Variable) -> aes.ScalarOp | None:
    op = variable.owner and variable.owner.op
    return op.scalar_op if isinstance(op, Elemwise) else None


def _undo(variable: Variable, depth: int) -> TensorVariable | None:
    if isinstance(variable, Constant):
        moderate = (np.abs(variable.data) < 80) | (variable.data == -np.inf)
        return as_float(np.exp(variable.data, dtype=float)) if moderate.all() else None
    node, scalar_op = variable.owner, _scalar_op(variable)
    if node is None or depth == 0 or not variable.dtype.startswith("float"):
        return None
    if isinstance(scalar_op, aes.Log):
        return as_float(node.inputs[0])
    if isinstance(scalar_op, aes.Cast):
        return _undo(node.inputs[0], depth - 1)
    if isinstance(scalar_op, aes.Switch):
        return _under_guard(*node.inputs)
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


def _is_constant(variable: Variable, value: float) -> bool:
    while variable.owner and isinstance(variable.owner.op, DimShuffle):
        variable = variable.owner.inputs[0]
    return isinstance(variable, Constant) and bool(np.all(variable.data == value))


def _under_guard(test: Variable, log: Variable, otherwise: Variable) -> TensorVariable | None:
    """`p` from ``switch(p > 0, log(switch(p > 0, p, 1)), -inf)``, with 0 where it is negative."""
    if not (isinstance(_scalar_op(test), aes.GT) and isinstance(_scalar_op(log), aes.Log)):
        return None
    (p, zero), inner = test.owner.inputs, log.owner.inputs[0]
    if isinstance(_scalar_op(inner), aes.Switch) and inner.owner.inputs[0] is test:
        inner = inner.owner.inputs[1]
    if inner is p and _is_constant(zero, 0) and _is_constant(otherwise, -np.inf):
        return as_float(p * (p >= 0))
    return None
