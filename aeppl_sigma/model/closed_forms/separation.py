"""Weights as sums of scalars times tensors, so that the tensors can be worked on once."""

from typing import NamedTuple

from aeppl_sigma.backend.shapes import reshaped, shuffled
from aeppl_sigma.model.closed_forms import tensors as tn
from aeppl_sigma.model.closed_forms.structure import MOVES, Structure
from aeppl_sigma.model.closed_forms.tensors import Tensor
from aeppl_sigma.model.vectorize import IDENTITIES

import aesara.scalar as aes
import aesara.tensor as at
from aesara.graph.basic import Constant
from aesara.tensor.basic import Alloc
from aesara.tensor.elemwise import DimShuffle, Elemwise

# Separation only saves time, so it may give up on large expressions.
_MAX_DEPTH = 40
_MAX_PRODUCTS = 16


class Product(NamedTuple):
    """Scalars, each to the power 1 or -1, times a tensor that broadcasts."""

    scalars: tuple[tuple[Tensor, int], ...]
    tensor: Tensor


class Separator:
    """Separates expressions, and remembers the results."""

    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        self._done: dict[Tensor, list[Product]] = {}

    def __call__(self, x: Tensor, depth: int = 0) -> list[Product]:
        """Products whose sum is `x`."""
        if x not in self._done:
            whole = self.structure.sized(x)
            found = None
            if depth < _MAX_DEPTH and not isinstance(x, Constant):
                found = self._separate(x, depth + 1)
            if found is None and tn.size_of(whole) == 1 and not isinstance(x, Constant):
                found = [Product(((whole, 1),), tn.filled(1, x.ndim))]
            self._done[x] = found or [Product((), whole)]
        return self._done[x]

    def _separate(self, x: Tensor, depth: int) -> list[Product] | None:
        node = x.owner
        if node is None or x.dtype[:5] != "float":
            return None
        op = node.op
        if isinstance(op, (*IDENTITIES, Alloc)) and node.inputs[0].ndim == x.ndim:
            return self(node.inputs[0], depth)
        if isinstance(op, DimShuffle):
            parts = self(node.inputs[0], depth)
            return [Product(scalars, shuffled(t, op.new_order)) for scalars, t in parts]
        if isinstance(op, MOVES) and not self.structure.reads(*node.inputs[1:]):
            return self._move(x, self(node.inputs[0], depth))
        return self._arithmetic(x, depth) if isinstance(op, Elemwise) else None

    def _arithmetic(self, x: Tensor, depth: int) -> list[Product] | None:
        kind, operands = type(x.owner.op.scalar_op), x.owner.inputs
        is_sum = kind in (aes.Add, aes.Sub)
        if is_sum and (tn.size_of(self.structure.sized(x)) == 1 or not self.structure.reads(x)):
            return None
        if not is_sum and kind not in (aes.Neg, aes.Mul, aes.TrueDivide, aes.Reciprocal):
            return None
        *others, last = (self(operand, depth) for operand in operands)
        if kind in (aes.Sub, aes.Neg):
            last = [Product(s, tn.times(t, tn.filled(-1, x.ndim))) for s, t in last]
        if kind in (aes.TrueDivide, aes.Reciprocal):
            whole = Product((), self.structure.sized(operands[-1]))
            scalars, tensor = last[0] if len(last) == 1 else whole
            inverse = tuple((scalar, -power) for scalar, power in scalars)
            last = [Product(inverse, tn.entrywise(at.reciprocal, tensor))]
        for other in others:
            if is_sum:
                last = other + last
            else:
                last = [Product(s + r, tn.times(t, u)) for s, t in other for r, u in last]
            if len(last) > _MAX_PRODUCTS:
                return None
        return last

    def _move(self, x: Tensor, parts: list[Product]) -> list[Product] | None:
        if not any(part.scalars for part in parts) or tn.size_of(self.structure.sized(x)) == 1:
            return None
        source = self.structure.shape(x.owner.inputs[0])
        positions = self.structure.moved(x.owner, [tn.numbers(source)])
        return [
            Product(scalars, tn.at_positions(tn.stretched(tensor, source), positions))
            if tn.size_of(tensor) != 1
            else Product(scalars, reshaped(tensor, (1,) * x.ndim))
            for scalars, tensor in parts
        ]
