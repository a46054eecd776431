"""What each Aesara Op does to lazy tensors."""

import math
from collections.abc import Callable, Sequence
from functools import singledispatch

from aeppl_sigma.backend.graphs import constant
from aeppl_sigma.ops.fusion import algebra
from aeppl_sigma.ops.fusion.algebra import ZERO
from aeppl_sigma.ops.fusion.contract import Belief, LogContract, SumLike
from aeppl_sigma.ops.fusion.lazy import (
    Lazy,
    Piece,
    combined,
    linear,
    settled,
    static_axes,
    stored,
    summed,
)
from aeppl_sigma.ops.fusion.speculation import is_rare
from aeppl_sigma.ops.fusion.terms import Term, apply, leaf, number

import aesara.scalar as aes
from aesara.compile.ops import ViewOp
from aesara.graph.basic import Apply, Constant, Variable
from aesara.graph.op import Op
from aesara.raise_op import CheckAndRaise
from aesara.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from aesara.tensor.math import All, Any, Sum
from aesara.tensor.shape import SpecifyShape, Unbroadcast
from aesara.tensor.special import LogSoftmax, Softmax, SoftmaxGrad
from aesara.tensor.type import TensorType

FLOATS = ("float32", "float64")
VIEWS = (CheckAndRaise, DimShuffle, SpecifyShape, Unbroadcast, ViewOp)
"""Ops that hand on their first input."""


def is_readable(variable: Variable) -> bool:
    """Whether it is a dense tensor of real numbers."""
    kinds = (*FLOATS, "int", "uint", "bool")
    return type(variable.type) is TensorType and variable.type.dtype.startswith(kinds)


def opaque(variable: Variable, cotangent: bool = False) -> Lazy | None:
    """A variable as something to read, if it can be."""
    if not is_readable(variable):
        return None
    dtype, shape = variable.type.dtype, variable.type.shape
    if isinstance(variable, Constant) and set(shape) <= {1}:
        return Lazy((Piece(number(variable.data.item()), (None,) * len(shape), frozenset()),), "")
    piece = stored(variable, (length != 1 for length in shape))
    if isinstance(variable, Constant) and dtype == "bool" and not variable.data.any():
        piece = piece._replace(term=ZERO)  # so that the branches on it are dropped
    return Lazy((piece,), dtype if dtype in FLOATS else "", cotangent and dtype in FLOATS)


@singledispatch
def lower(op: Op, node: Apply, inputs: Sequence[Lazy]) -> Lazy | None:
    """The output of a node, given those of its inputs that are tensors; None if it must be run."""
    return None


def _dtype(node: Apply, inputs: Sequence[Lazy]) -> str:
    own = node.outputs[0].dtype
    return max([own if own in FLOATS else "", *(x.dtype for x in inputs)])


# ---- Views


@lower.register
def _dimshuffle(op: DimShuffle, node: Apply, inputs: Sequence[Lazy]) -> Lazy:
    def shuffled(piece: Piece) -> Piece:
        labels = tuple(None if axis == "x" else piece.labels[axis] for axis in op.new_order)
        return piece._replace(labels=labels)

    return inputs[0].each(shuffled)


@lower.register(Unbroadcast)
@lower.register(ViewOp)
def _same(op: Op, node: Apply, inputs: Sequence[Lazy]) -> Lazy:
    return inputs[0]


@lower.register
def _specify_shape(op: SpecifyShape, node: Apply, inputs: Sequence[Lazy]) -> Lazy | None:
    x = inputs[0]
    return x if x.computed and (x.cotangent or x.lattice) else None


@lower.register
def _check(op: CheckAndRaise, node: Apply, inputs: Sequence[Lazy]) -> Lazy | None:
    """The check moves to a scalar, which becomes an input of every kernel that has these cells."""
    if not inputs[0].computed:
        return None
    guard = leaf(op(constant(0.0), *node.inputs[1:]), ())
    return inputs[0].each(lambda piece: piece._replace(frame=piece.frame | {guard}))


# ---- Elementwise Ops


@lower.register
def _elemwise(op: Elemwise, node: Apply, inputs: Sequence[Lazy]) -> Lazy | None:
    dtypes, output = [x.dtype for x in node.inputs], node.outputs[0].dtype
    rule = algebra.rule_for(op.scalar_op, dtypes, output)
    if rule is None or op.inplace_pattern:
        return None
    dtype = _dtype(node, inputs)
    if not isinstance(op.scalar_op, (aes.Add, aes.Mul)):
        result = _step(type(op.scalar_op), rule, inputs, dtype, output in FLOATS)
    else:
        result, *others = sorted(inputs, key=lambda x: not x.cotangent)
        for other in others:
            result = _step(type(op.scalar_op), rule, [result, other], dtype, output in FLOATS)
    # Floats cannot hold every integer, so integer arithmetic is fused only to save a lattice.
    integers = {*dtypes, output}.isdisjoint(FLOATS) and set(dtypes) != {"bool"}
    literals = all(
        abs(x.pieces[0].term.value or 0) < 2**7 and not x.pieces[0].frame for x in inputs
    )
    return None if integers and not (result.lattice or literals) else result


def _step(
    kind: type, rule: Callable[..., Term], inputs: Sequence[Lazy], dtype: str, real: bool
) -> Lazy:
    result = _linear_step(kind, inputs) if real and any(x.cotangent for x in inputs) else None
    if result is None:
        pieces = [x.plain() for x in inputs[kind is aes.Second :]]
        pieces = [inputs[0].pieces[0].outline(), *pieces] if kind is aes.Second else pieces
        result = Lazy((combined(rule, pieces),), dtype)
    return result._replace(dtype=dtype).bounded()


def _never(*terms: Term) -> bool:
    return False


def _is_common(cotangent: Term, condition: Term) -> bool:
    return not is_rare(condition)


def _linear_step(kind: type, inputs: Sequence[Lazy]) -> Lazy | None:
    """The result of a scalar Op, if that is linear in a cotangent."""
    first, last = inputs[0], inputs[-1]
    if kind in (aes.Identity, aes.Cast):
        return first
    if kind is aes.Neg:
        return linear(first, algebra.negative, [])
    if kind is aes.Add:
        return summed(inputs)
    if kind is aes.Sub:
        return summed([first, linear(last, algebra.negative, [])])
    if kind is aes.Mul:
        x, factor = sorted(inputs, key=lambda x: (not x.cotangent, not x.lattice))
        return linear(x, algebra.scale, [factor.plain()], inside=_never)
    if kind is aes.TrueDivide and first.cotangent:
        return linear(first, algebra.shrink, [last.plain()], inside=_never)
    if kind is aes.Second and last.cotangent:
        return linear(last, lambda t, _: t, [first.pieces[0].outline()], inside=_never)
    if kind is aes.Switch and (inputs[1].cotangent or last.cotangent):
        condition = [first.plain()]
        # Outside a pending sum, a rare condition spares the kernels that follow their rare branch.
        then = linear(inputs[1], lambda t, c: algebra.switch(c, t, ZERO), condition, _is_common)
        other = linear(last, lambda t, c: algebra.switch(c, ZERO, t), condition, _is_common)
        return summed([then, other])
    return None


# ---- Reductions


def _dropped(piece: Piece, axes: Sequence[int], keepdims: bool = False) -> Piece:
    if keepdims:
        return piece._replace(
            labels=tuple(None if i in axes else a for i, a in enumerate(piece.labels))
        )
    return piece._replace(labels=tuple(a for i, a in enumerate(piece.labels) if i not in axes))


def _axes(axis: int | Sequence[int] | None, ndim: int) -> list[int]:
    chosen = range(ndim) if axis is None else [axis] if isinstance(axis, int) else axis
    return [a % ndim for a in chosen]


def _mapped(function: Callable[[Term], Term], piece: Piece) -> Piece:
    return piece._replace(term=function(piece.term))


@lower.register
def _sum(op: Sum, node: Apply, inputs: Sequence[Lazy]) -> Lazy | None:
    if node.outputs[0].dtype not in FLOATS:
        return None
    x, axes = inputs[0]._replace(dtype=_dtype(node, inputs)), _axes(op.axis, node.inputs[0].ndim)
    if x.cotangent:
        return x.each(lambda piece: _dropped(piece, axes))
    piece = _dropped(x.plain(), axes)
    if piece.term.name != "exp":
        return Lazy((settled(piece, x.dtype),), x.dtype)
    log_sum = settled(_mapped(algebra.log, piece), x.dtype, "logsumexp")
    return Lazy((_mapped(lambda t: apply("exp", t), log_sum),), x.dtype)


@lower.register(All)
@lower.register(Any)
def _quantifier(op: CAReduce, node: Apply, inputs: Sequence[Lazy]) -> Lazy | None:
    """Counts the exceptions, so that checking a density's parameters stores no table."""
    x = inputs[0]
    if not x.computed:
        return None
    test = "equal" if isinstance(op, All) else "not_equal"
    if not node.inputs[0].ndim:
        return Lazy((_mapped(lambda t: apply("not_equal", t, 0), x.plain()),), x.dtype)
    marks = _mapped(lambda t: apply(test, t, 0), x.plain())
    count = settled(_dropped(marks, _axes(op.axis, node.inputs[0].ndim)), x.dtype)
    return Lazy((_mapped(lambda t: apply(test, t, 0), count),), x.dtype)


@lower.register(Softmax)
@lower.register(LogSoftmax)
def _softmax(op: Softmax | LogSoftmax, node: Apply, inputs: Sequence[Lazy]) -> Lazy:
    x, dtype = inputs[0].plain(), _dtype(node, inputs)
    rest = _dropped(x, _axes(op.axis, node.inputs[0].ndim), keepdims=True)
    # Shifting by the maximum first keeps the result accurate however large the input.
    x = combined(algebra.subtract, [x, settled(rest, dtype, "max")])
    rest = _dropped(x, _axes(op.axis, node.inputs[0].ndim), keepdims=True)
    x = combined(algebra.subtract, [x, settled(rest, dtype, "logsumexp")])
    return Lazy((_mapped(lambda t: apply("exp", t), x) if isinstance(op, Softmax) else x,), dtype)


@lower.register
def _softmax_grad(op: SoftmaxGrad, node: Apply, inputs: Sequence[Lazy]) -> Lazy | None:
    if not inputs[0].cotangent:
        return None
    dtype, probabilities = _dtype(node, inputs), inputs[1].plain()
    weighted = combined(algebra.scale, [inputs[0].plain(), probabilities])
    mean = settled(_dropped(weighted, _axes(op.axis, node.inputs[0].ndim), keepdims=True), dtype)
    centred = combined(
        lambda w, m, p: algebra.subtract(w, algebra.scale(m, p)), [weighted, mean, probabilities]
    )
    return Lazy((centred,), dtype, cotangent=True)


# ---- Our own Ops


@lower.register
def _contract(op: LogContract, node: Apply, inputs: Sequence[Lazy]) -> Lazy:
    dtype = _dtype(node, inputs)
    cells = combined(lambda *terms: algebra.total(terms), [x.plain() for x in inputs])
    result = _dropped(cells, op.axes)
    return Lazy((settled(result, dtype, op.reduction) if result.pending else result,), dtype)


@lower.register
def _belief(op: Belief, node: Apply, inputs: Sequence[Lazy]) -> Lazy:
    def belief(weight: Term, whole: Term, *operands: Term) -> Term:
        if op.by_share:
            return algebra.scale(apply("share", algebra.total(operands), whole, 0), weight)
        return algebra.switch(apply("not_equal", whole, -math.inf), weight, ZERO)

    return Lazy((combined(belief, [x.plain() for x in inputs]),), _dtype(node, inputs), True)


@lower.register
def _sum_like(op: SumLike, node: Apply, inputs: Sequence[Lazy]) -> Lazy:
    x, like = inputs[0]._replace(dtype=_dtype(node, inputs[:1])), inputs[1].pieces[0].outline()

    def change(piece: Piece) -> Piece:
        piece, _ = (piece if piece.like is None else settled(piece, x.dtype)).widened([like])
        target = like.along(piece.labels)
        certain = static_axes(target.frame) >= target.spanned or target.frame >= piece.frame
        return piece._replace(labels=target.labels, like=None if certain else target.frame)

    result = x.each(change)
    return result if x.cotangent else result._replace(pieces=(result.plain(),))
