"""Links that users write around a parameter, whose logs have a better form than log(link)."""

from typing import Any

import aesara.scalar as aes
import numpy as np
from aesara.graph.basic import Constant
from aesara.tensor.elemwise import DimShuffle, Elemwise
from aesara.tensor.var import TensorVariable


def _maker(x: TensorVariable) -> Any:
    op = x.owner.op if x.owner else None
    return op.scalar_op if isinstance(op, Elemwise) else op


def literal(x: TensorVariable) -> np.ndarray | None:
    """The entries of `x`, in no particular shape, if it is a constant."""
    while isinstance(_maker(x), DimShuffle):
        x = x.owner.inputs[0]
    return np.asarray(x.data) if isinstance(x, Constant) else None


def is_scalar(x: TensorVariable, number: float) -> bool:
    """Whether `x` is a constant with the one entry `number`."""
    entries = literal(x)
    return entries is not None and entries.size == 1 and entries.item() == number


def is_integral(x: TensorVariable) -> bool:
    """Whether `x` is known to hold whole numbers."""
    if isinstance(_maker(x), aes.Cast) and is_integral(x.owner.inputs[0]):
        return True
    entries = literal(x)
    return np.dtype(x.dtype).kind != "f" or (entries is not None and not np.any(entries % 1))


def log_argument(x: TensorVariable) -> TensorVariable | None:
    """t, if `x` is ``exp(t)``."""
    return x.owner.inputs[0] if isinstance(_maker(x), aes.Exp) else None


def log_odds(p: TensorVariable) -> TensorVariable | None:
    """t, if `p` is ``sigmoid(t)`` or ``1 / (1 + exp(-t))``."""
    maker = _maker(p)
    if isinstance(maker, aes.Sigmoid):
        return p.owner.inputs[0]
    if not isinstance(maker, aes.TrueDivide) or not is_scalar(p.owner.inputs[0], 1):
        return None
    total = p.owner.inputs[1]
    if isinstance(_maker(total), aes.Add) and len(total.owner.inputs) == 2:
        for one, odds in (total.owner.inputs, total.owner.inputs[::-1]):
            if is_scalar(one, 1) and (negated := log_argument(odds)) is not None:
                return -negated
    return None
