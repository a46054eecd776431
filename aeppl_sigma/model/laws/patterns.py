"""What the graph of a parameter says about it."""

from aeppl_sigma.backend.walks import maker

import aesara.scalar as aes
import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Constant
from aesara.tensor.elemwise import DimShuffle
from aesara.tensor.var import TensorVariable


def literal(x: TensorVariable) -> np.ndarray | None:
    """The entries of `x`, in no particular shape, if it is a constant."""
    while isinstance(maker(x), DimShuffle):
        x = x.owner.inputs[0]
    return np.asarray(x.data) if isinstance(x, Constant) else None


def is_scalar(x: TensorVariable, number: float) -> bool:
    """Whether `x` is a constant with the one entry `number`."""
    entries = literal(x)
    return entries is not None and entries.size == 1 and entries.item() == number


def is_integral(x: TensorVariable) -> bool:
    """Whether `x` is known to hold whole numbers."""
    if isinstance(maker(x), aes.Cast) and is_integral(x.owner.inputs[0]):
        return True
    entries = literal(x)
    return np.dtype(x.dtype).kind != "f" or (entries is not None and not np.any(entries % 1))


def log_argument(x: TensorVariable) -> TensorVariable | None:
    """t, if `x` is ``exp(t)``, possibly with its axes shuffled."""
    op = maker(x)
    if isinstance(op, DimShuffle) and (t := log_argument(x.owner.inputs[0])) is not None:
        return t.dimshuffle(op.new_order)
    return x.owner.inputs[0] if isinstance(op, aes.Exp) else None


def reciprocal(x: TensorVariable) -> TensorVariable:
    """``1 / x``, without rounding if `x` is itself a reciprocal."""
    return x.owner.inputs[0] if isinstance(maker(x), aes.Reciprocal) else at.reciprocal(x)
