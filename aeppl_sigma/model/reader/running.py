"""Running sums of booleans: Aesara's Python code counts them, and its C code stops at 1."""

from aeppl_sigma.backend.walks import maker, twin
from aeppl_sigma.model.indexing import READS
from aeppl_sigma.model.laws.patterns import literal

import aesara.scalar as aes
import numpy as np
from aesara.graph.basic import Apply, Variable
from aesara.ifelse import IfElse
from aesara.tensor.elemwise import DimShuffle
from aesara.tensor.extra_ops import CumOp
from aesara.tensor.math import All, Any
from aesara.tensor.shape import Reshape


class RunningAny(CumOp):
    """Whether any entry so far is true."""


def with_running_any(node: Apply) -> Variable | None:
    """The output of `node`, if it only asks whether such a sum is zero, on which both agree."""
    for position, x in enumerate(node.inputs if node.nout == 1 else ()):
        found = _as_running_any(x)
        if found is not None and _tests_truth(node, position):
            inputs = [*node.inputs[:position], found, *node.inputs[position + 1 :]]
            return twin(node, inputs).outputs[0]
    return None


def _tests_truth(node: Apply, position: int) -> bool:
    op = maker(node.outputs[0])
    if not isinstance(op, aes.LogicalComparison):
        return position == 0 and isinstance(op, (aes.Switch, IfElse, All, Any))
    bounds, compare = literal(node.inputs[1 - position]), getattr(np, op.nfunc_spec[0])
    if bounds is None:
        return False
    one, many = (compare(bounds, n) if position else compare(n, bounds) for n in (1, np.inf))
    return bool(np.all((bounds <= 1) & (one == many)))


def _as_running_any(x: Variable) -> Variable | None:
    if getattr(x.type, "dtype", None) != "bool":
        return None
    op = maker(x)
    if type(op) is CumOp and op.mode == "add":
        return RunningAny(op.axis)(*x.owner.inputs)
    moves = isinstance(op, (*READS, DimShuffle, Reshape))
    found = _as_running_any(x.owner.inputs[0]) if moves else None
    return None if found is None else twin(x.owner, [found, *x.owner.inputs[1:]]).outputs[0]
