"""Tells narrow dtypes that the user chose from those that Aesara gave to literals.

All values are held in 64 bits. Where a narrow dtype was chosen, they are rounded or wrapped to it.
"""

from aeppl_sigma.model.laws.patterns import literal
from aeppl_sigma.model.reader.builder import wide
from aeppl_sigma.model.reader.walks import arguments, maker, postorder

import aesara.scalar as aes
import numpy as np
from aesara.graph.basic import Variable
from aesara.tensor.basic import Join, MakeVector
from aesara.tensor.math import Prod, Sum
from aesara.tensor.random.op import RandomVariable


def _is_narrow(x: Variable) -> bool:
    dtype = getattr(x.type, "dtype", None)
    return dtype is not None and dtype != wide(dtype)


class ChosenDtypes(dict[Variable, bool]):
    """For any variable of the user's graph, whether it has a narrow dtype by choice."""

    def __missing__(self, x: Variable) -> bool:
        if not _is_narrow(x):
            return False
        for variable in postorder([x], lambda v: filter(_is_narrow, arguments(v)), self):
            self[variable] = self._decide(variable)
        return self[x]

    def _decide(self, x: Variable) -> bool:
        op, kind = maker(x), np.dtype(x.dtype).kind
        if kind == "u":
            return True  # no literal is unsigned
        if op is None or isinstance(op, RandomVariable):
            # Arrays of float32 only gain precision, but arrays of small integers wrap around.
            return kind == "i" and (literal(x) is None or x.ndim > 0)
        if isinstance(op, (Sum, Prod)) and kind == "i":
            return True  # by default their dtype is int64
        operands = [v for v in arguments(x)[isinstance(op, Join) :] if _is_narrow(v)]
        if isinstance(op, aes.Cast):  # Aesara itself casts literals to a common dtype
            return not (operands and np.can_cast(operands[0].dtype, x.dtype)) or self[operands[0]]
        if isinstance(op, aes.ScalarOp) and kind == "f":
            operands = [v for v in operands if literal(v) is None]
        if isinstance(op, (aes.ScalarOp, Join, MakeVector)):
            return bool(operands) and all(self[v] for v in operands)
        return any(self[v] for v in operands if v.dtype == x.dtype)
