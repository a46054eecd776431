"""What the graph of a parameter says about it."""

from typing import Any

from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.backend.walks import maker

import aesara.scalar as aes
import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Constant
from aesara.tensor.elemwise import DimShuffle
from aesara.tensor.var import TensorConstant
from aesara.tensor.var import TensorVariable as Tensor

CLIPS = (aes.Clip, aes.ScalarMaximum, aes.ScalarMinimum)
COMPARISONS = (aes.LT, aes.LE, aes.GT, aes.GE)


class Originals(dict[Any, Any]):
    """Finds what was computed twice, as ``r[group]`` may be. Ops of the kind `passing` copy."""

    def __init__(self, passing: Any = ()) -> None:
        self._passing = passing

    def __call__(self, x: Tensor) -> Tensor:
        """The first variable that was computed as `x` is."""
        for node in toposort([x], self):
            if isinstance(node.op, self._passing):
                self[node.out] = self.get(node.inputs[0], node.inputs[0])
            else:
                first = self.setdefault((node.op, *map(self._key, node.inputs)), node.outputs)
                self.update(zip(node.outputs, first))
        return self.get(x, x)

    def _key(self, x: Any) -> Any:
        if isinstance(x := self.get(x, x), TensorConstant):
            return x.type, x.data.tobytes()
        return repr(x.data) if isinstance(x, Constant) else x


def unshuffled(x: Tensor) -> Tensor:
    """`x` before its axes were added or moved."""
    while isinstance(maker(x), DimShuffle):
        x = x.owner.inputs[0]
    return x


def literal(x: Tensor) -> np.ndarray | None:
    """The entries of `x`, in no particular shape, if it is a constant."""
    x = unshuffled(x)
    return np.asarray(x.data) if isinstance(x, Constant) else None


def is_scalar(x: Tensor, number: float) -> bool:
    """Whether `x` is a constant with the one entry `number`."""
    entries = literal(x)
    return entries is not None and entries.size == 1 and entries.item() == number


def is_same(a: Tensor, b: Tensor) -> bool:
    """Whether they are one variable, or equal constants."""
    if isinstance(a, Constant) and isinstance(b, Constant):
        return np.array_equal(a.data, b.data) or (a.data.size == 1 and is_scalar(b, a.data.item()))
    return a is b


def is_integral(x: Tensor) -> bool:
    """Whether `x` is known to hold whole numbers."""
    if isinstance(maker(x), aes.Cast) and is_integral(x.owner.inputs[0]):
        return True
    entries = literal(x)
    return np.dtype(x.dtype).kind != "f" or (entries is not None and not np.any(entries % 1))


def log_argument(x: Tensor) -> Tensor | None:
    """t, if `x` is ``exp(t)``, possibly with its axes shuffled."""
    op = maker(x)
    if isinstance(op, DimShuffle) and (t := log_argument(x.owner.inputs[0])) is not None:
        return t.dimshuffle(op.new_order)
    return x.owner.inputs[0] if isinstance(op, aes.Exp) else None


def reciprocal(x: Tensor) -> Tensor:
    """``1 / x``, without rounding if `x` is itself a reciprocal."""
    return x.owner.inputs[0] if isinstance(maker(x), aes.Reciprocal) else at.reciprocal(x)
