"""How a probability is written: the Ops that lead to it, its shares, and its other spellings."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from aeppl_sigma.backend.graphs import as_float, rebuild
from aeppl_sigma.backend.walks import maker
from aeppl_sigma.model.indexing import READS, WRITES
from aeppl_sigma.model.laws import polynomials as pl
from aeppl_sigma.model.laws.patterns import (
    CLIPS,
    is_scalar,
    literal,
    unshuffled,
)
from aeppl_sigma.model.laws.polynomials import ONE, Polynomial
from aeppl_sigma.model.laws.special import LOG_2

import aesara.scalar as aes
import aesara.tensor as at
import numpy as np
from aesara.gradient import DisconnectedGrad
from aesara.graph.basic import Constant
from aesara.tensor.basic import Alloc, Join, MakeVector
from aesara.tensor.elemwise import DimShuffle
from aesara.tensor.extra_ops import CumOp
from aesara.tensor.math import Dot, MaxAndArgmax, Prod, Sum
from aesara.tensor.shape import Reshape, SpecifyShape
from aesara.tensor.sort import SortOp
from aesara.tensor.special import Softmax
from aesara.tensor.subtensor import Subtensor, get_idx_list
from aesara.tensor.var import TensorVariable as Tensor

CLASSES = range(1, 101)  # the lengths of an axis that is read entry by entry
ORDERING = (MaxAndArgmax, SortOp)

ARITHMETIC: dict[type, Callable[..., Polynomial]] = {
    aes.Add: pl.plus,
    aes.Sub: pl.minus,
    aes.Neg: partial(pl.minus, {}),
    aes.Mul: lambda *factors: reduce(pl.times, factors),
    aes.Sqr: lambda x: pl.times(x, x),
    aes.TrueDivide: pl.ratio,
    aes.Reciprocal: partial(pl.ratio, ONE),
}


def followed_inputs(x: Tensor) -> slice:
    """The inputs through which the rules follow `x`."""
    op = maker(x) if "float" in x.dtype else None
    if isinstance(op, (*ARITHMETIC, *CLIPS, Dot, MakeVector)):
        return slice(None)
    if isinstance(op, (aes.Switch, Join)):
        return slice(1, None)
    if isinstance(op, WRITES):
        return slice(2 * op.set_instead_of_inc)
    shaping = (*READS, Alloc, DimShuffle, Reshape, SpecifyShape, *ORDERING)
    return slice(int(isinstance(op, (*shaping, Sum, Prod, CumOp, aes.Pow, aes.Sqrt, aes.Abs))))


def followed(x: Tensor) -> list[Tensor]:
    return x.owner.inputs[followed_inputs(x)] if x.owner else []


def denominator(x: Tensor) -> Tensor | None:
    """If `x` is a ratio to a sum, that sum."""
    if not isinstance(maker(x), (aes.TrueDivide, aes.Reciprocal)):
        return None
    bottom = unshuffled(x.owner.inputs[-1])
    return bottom if isinstance(maker(bottom), (aes.Add, Sum)) else None


def shares_of(x: Tensor) -> Sum | None:
    """The Op that adds up w, if `x` is ``w / w.sum(axis, keepdims=True)``."""
    total = denominator(x)
    if total is None or not isinstance(total.owner.op, Sum) or x.owner.nin == 1:
        return None
    top, bottom = x.owner.inputs
    kept = top.sum(total.owner.op.axis, keepdims=True) if total.owner.inputs[0] is top else None
    return total.owner.op if kept is not None and kept.owner.op == maker(bottom) else None


def share_axes(x: Tensor) -> list[int]:
    """The axes along which `x` adds up to 1, if it is a softmax or ``w / w.sum()``."""
    if (op := maker(x) if isinstance(maker(x), Softmax) else shares_of(x)) is None:
        return []
    return [a % x.ndim for a in (range(x.ndim) if op.axis is None else np.ravel(op.axis).tolist())]


def cuts_of(x: Tensor) -> dict[int, Any]:
    if not isinstance(maker(x), Subtensor) or None in map(literal, x.owner.inputs[1:]):
        return {}
    index = get_idx_list(list(map(literal, x.owner.inputs)), x.owner.op.idx_list)
    return {axis: i for axis, i in enumerate(index) if i != slice(None)}


def entries_of(x: Tensor, axis: int, depth: int = 5) -> list[Tensor]:
    """`x` along `axis`, from the arrays that were cut, joined or subtracted, so that they meet."""
    op, length = maker(x), x.type.shape[axis]
    if isinstance(x, Constant) or isinstance(op, MakeVector):
        return x.owner.inputs if op else list(map(as_float, np.moveaxis(x.data, axis, 0)))
    parts = followed(x) if isinstance(op, (Join, aes.Sub, Subtensor)) else []
    if depth and parts and all(v.ndim == x.ndim and v.type.shape[axis] in CLASSES for v in parts):
        below = [entries_of(v, axis, depth - 1) for v in parts]
        if isinstance(op, Join) and sum(map(len, below)) == length:
            return [entry for part in below for entry in part]
        if isinstance(op, aes.Sub) and len(below[0]) == len(below[1]):
            return list(map(at.sub, *below))
        if list(cuts_of(x)) == [axis]:
            return below[0][cuts_of(x)[axis]]
    cut = (x[(slice(None),) * axis + (k,)] for k in range(length))
    return list(cut) if length > 1 else [x.dimshuffle([a for a in range(x.ndim) if a != axis])]


def respelled(x: Tensor, op: Any) -> Tensor | None:
    """`x` in terms of Ops that have rules."""
    first, last = x.owner.inputs[0], x.owner.inputs[-1]
    if isinstance(op, aes.Clip):
        low = x.owner.inputs[1]
        return at.switch(first < low, low, at.switch(first > last, last, first))
    if isinstance(op, CLIPS):
        # A tie may come from rounding, so it goes against a constant bound.
        y, bound = (last, first) if literal(first) is not None else (first, last)
        return at.switch(y < bound if isinstance(op, aes.ScalarMaximum) else y > bound, bound, y)
    if isinstance(op, aes.Switch) and isinstance(maker(x.owner.inputs[1]), DisconnectedGrad):
        # The gate of an `ifelse`. The arguments of the links have their own.
        return last if x.owner.inputs[1].owner.inputs[0] is last else None
    if isinstance(op, aes.Pow) and is_scalar(last, 2):
        return at.square(first)
    if isinstance(op, aes.Exp2):
        return at.exp(first * as_float(LOG_2))
    if isinstance(op, aes.Sqrt):
        return first**0.5
    if isinstance(op, Dot) and last.ndim == 1:
        return (first * last).sum(-1)
    if isinstance(op, Sum) and denominator(first) is not None and first.owner.nin == 2:
        top, bottom = first.owner.inputs
        kept = [a for a in range(first.ndim) if op.axis is not None and a not in op.axis]
        common = all(length == 1 or a in kept for a, length in enumerate(bottom.type.shape))
        return op(top) / bottom.dimshuffle(kept) if common and not shares_of(first) else None
    count = literal(last) if isinstance(op, aes.TrueDivide) else None
    if count is not None and count.size == 1 and isinstance(maker(first), Sum):  # a mean
        return first.owner.op(first.owner.inputs[0] / as_float(count.item()))
    return None


def spread_like(x: Tensor, like: Tensor) -> Tensor:
    return x if x.type == like.type and None not in x.type.shape else at.second(like, x)


def remade(x: Tensor, *parts: Tensor) -> Tensor:
    """The Op that makes `x`, on `parts` in place of the inputs that are followed."""
    inputs = list(x.owner.inputs)
    inputs[followed_inputs(x)] = map(spread_like, parts, followed(x))
    return rebuild(x.owner, inputs)[0]
