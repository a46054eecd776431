"""Contraction in log space, and its gradient."""

from collections.abc import Iterable, Sequence
from typing import Any

from aeppl_sigma.backend.graphs import as_float, float_dtype
from aeppl_sigma.backend.shapes import broadcast_shapes
from aeppl_sigma.ops.fusion.op import ProgramOp
from aeppl_sigma.ops.fusion.program import Labels, Output, Program
from aeppl_sigma.ops.kernel_op import KernelOp

import aesara.tensor as at
import numpy as np
from aesara.gradient import DisconnectedType
from aesara.graph.basic import Apply, Variable
from aesara.tensor.type import TensorType
from aesara.tensor.var import TensorVariable


def log_contract(
    operands: Sequence[Any],
    axes: Iterable[int],
    semiring: str = "sum",
    plate_axes: Iterable[int] = (),
) -> TensorVariable:
    """Multiply factors and sum axes out, in log space.

    Elementwise expressions among the operands are fused into the loop when the graph is compiled,
    so their broadcast is never stored. -inf plus anything but NaN is -inf, and a cell that is
    -inf adds nothing to any gradient.

    Parameters
    ----------
    operands : sequence of tensors
        Log factors with equally many axes. They are broadcast and added.
    axes : ints
        The axes to sum out (or, in the semiring "max", to maximise over). They are dropped.
    semiring : {"sum", "max"}
    plate_axes : ints
        Axes over which the log values are added up first. They are dropped too. An operand that
        is broadcast along one counts once for each entry.

    Examples
    --------
    >>> table = np.log([[0.5, 0.25], [0.125, 0.125]])
    >>> from aeppl_sigma.backend.evaluator import value_of
    >>> np.exp(value_of(log_contract([table], axes=[1]))).round(6)
    array([0.75, 0.25])
    """
    if semiring not in ("sum", "max"):
        raise ValueError(f"The semiring must be 'sum' or 'max', not {semiring!r}.")
    tensors = [x if isinstance(x, Variable) else as_float(x) for x in operands]
    if len({x.ndim for x in tensors}) != 1:
        raise ValueError(f"Operands need equally many axes, not {[x.ndim for x in tensors]}.")
    ndim = tensors[0].ndim
    axes, plates = (_normalized(chosen, ndim) for chosen in (axes, plate_axes))
    if set(axes) & set(plates):
        raise ValueError(f"The axes {axes} and the plate axes {plates} overlap.")
    if plates or not axes:
        tensors = [LogContract("logadd", plates)(*tensors)]
        axes = tuple(axis - sum(plate < axis for plate in plates) for axis in axes)
    if not axes:
        return tensors[0]
    return LogContract("logsumexp" if semiring == "sum" else "max", axes)(*tensors)


def _normalized(axes: Iterable[int], ndim: int) -> tuple[int, ...]:
    axes = [int(axis) for axis in axes]
    if not all(-ndim <= axis < ndim for axis in axes):
        raise ValueError(f"The axes {axes} are out of range for operands with {ndim} axes.")
    return tuple(sorted({axis % ndim for axis in axes}))


def _dtype(tensors: Sequence[Variable]) -> str:
    floats = {x.dtype for x in tensors} & {"float32", "float64"}
    return max(floats) if floats else float_dtype()


def _inputs(node: Apply) -> list[tuple[Any, ...]]:
    return [("input", i, tuple(range(x.ndim))) for i, x in enumerate(node.inputs)]


def _add_up(code: list[tuple[Any, ...]], positions: range) -> int:
    total = positions[0]
    for position in positions[1:]:
        code.append(("logadd", total, position))
        total = len(code) - 1
    return total


def _program(node: Apply, code: list, value: int, reduction: str, labels: Labels) -> Program:
    output = Output(value, reduction, labels, tuple(range(node.nin)))
    return Program(tuple(code), (output,), node.inputs[0].ndim, node.outputs[0].dtype)


class LogContract(ProgramOp):
    """The sum of broadcast operands, reduced over `axes` by "logsumexp", "max" or "logadd"."""

    __props__ = ("reduction", "axes")

    def __init__(self, reduction: str, axes: tuple[int, ...]) -> None:
        self.reduction, self.axes = reduction, axes

    def __str__(self) -> str:
        return f"LogContract{{{self.reduction}, axes={self.axes}}}"

    def kept(self, ndim: int) -> tuple[int, ...]:
        """The axes that remain."""
        return tuple(axis for axis in range(ndim) if axis not in self.axes)

    def make_node(self, *operands: Variable) -> Apply:
        cells = broadcast_shapes(x.type.shape for x in operands)
        shape = [cells[axis] for axis in self.kept(len(cells))]
        return Apply(self, operands, [TensorType(_dtype(operands), shape)()])

    def program(self, node: Apply) -> Program:
        code = _inputs(node)
        total = _add_up(code, range(node.nin))
        return _program(node, code, total, self.reduction, self.kept(node.inputs[0].ndim))

    def L_op(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        kept = self.kept(inputs[0].ndim)
        pattern = [kept.index(axis) if axis in kept else "x" for axis in range(inputs[0].ndim)]
        weight, whole = (x.dimshuffle(pattern) for x in (cotangents[0], outputs[0]))
        if self.reduction == "max":
            # A table of its own: a recomputed cell need not equal the maximum in every bit.
            cells = log_contract(inputs, ())
            weight = weight * FirstPeak(self.axes)(cells)
        belief = Belief(self.reduction == "logsumexp")(weight, whole, *inputs)
        return [_sum_like(belief, operand, inputs) for operand in inputs]


class Belief(ProgramOp):
    """``weight`` in each cell of the operands, and 0 where their contraction ``whole`` is -inf.

    If `by_share`, it is multiplied by the cell's share of ``whole``. The fusion rewrite knows that
    what follows is a cotangent, whose zeros must survive infinite factors.
    """

    __props__ = ("by_share",)

    def __init__(self, by_share: bool) -> None:
        self.by_share = by_share

    def make_node(self, weight: Variable, whole: Variable, *operands: Variable) -> Apply:
        inputs = [weight, whole, *operands]
        shape = broadcast_shapes(x.type.shape for x in inputs)
        return Apply(self, inputs, [TensorType(whole.dtype, shape)()])

    def program(self, node: Apply) -> Program:
        code = _inputs(node)
        if self.by_share:
            total = _add_up(code, range(2, node.nin))
            code += [("constant", (0.0).hex()), ("share", total, 1, len(code))]
        else:
            code += [("constant", "-inf"), ("not_equal", 1, len(code))]
        code.append(("scale", 0, len(code) - 1))
        return _program(node, code, len(code) - 1, "sum", tuple(range(node.inputs[0].ndim)))

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True]] + [[self.by_share]] * (node.nin - 1)

    def L_op(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        weight, whole, *operands = inputs
        first = _sum_like(self(cotangents[0], whole, *operands), weight, inputs)
        if not self.by_share:
            return [first] + [DisconnectedType()() for _ in inputs[1:]]
        second = self(cotangents[0] * weight, whole, *operands)
        rest = [_sum_like(second, operand, inputs) for operand in operands]
        return [first, -_sum_like(second, whole, inputs), *rest]


def _sum_like(x: Variable, like: Variable, parts: Sequence[Variable]) -> Variable:
    """The gradient in `like`, given the gradient `x` in the broadcast of `parts`."""
    if like.dtype not in ("float32", "float64"):
        return at.zeros_like(like, x.dtype)
    same = len(parts) == 1 or (x.type.shape == like.type.shape and None not in x.type.shape)
    return at.cast(x if same else SumLike()(x, like), like.dtype)


class SumLike(ProgramOp):
    """``x`` summed along the axes on which ``like`` has length 1, if only at run time."""

    __props__ = ()
    disconnected = (1,)

    def make_node(self, x: Variable, like: Variable) -> Apply:
        return Apply(self, [x, like], [TensorType(x.dtype, like.type.shape)()])

    def program(self, node: Apply) -> Program:
        ndim = node.inputs[0].ndim
        output = Output(0, "sum", tuple(range(ndim)), frame=(0, 1), like=(1,))
        return Program(tuple(_inputs(node)), (output,), ndim, node.outputs[0].dtype)

    def L_op(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        return [at.second(inputs[0], cotangents[0]), DisconnectedType()()]


class FirstPeak(KernelOp):
    """1 at the first maximum over `axes`, and 0 elsewhere."""

    __props__ = ("axes",)

    def __init__(self, axes: tuple[int, ...]) -> None:
        self.axes = axes

    def compute(self, xp: Any, x: Any) -> Any:
        if x.size == 0:
            return xp.zeros_like(x)
        front = range(len(self.axes))
        moved = xp.moveaxis(x, self.axes, front)
        flat = moved.reshape(np.prod(moved.shape[: len(front)]), -1)
        marks = xp.arange(len(flat))[:, None] == flat.argmax(0)
        return xp.moveaxis(marks.reshape(moved.shape), front, self.axes).astype(x.dtype)

    def L_op(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        return [at.zeros_like(inputs[0])]


def cotangent(x: TensorVariable) -> TensorVariable:
    """`x`, marked for the fusion rewrite as a gradient whose zeros survive infinite factors.

    An Op whose ``L_op`` returns its beliefs through this gets 0, and not NaN, from the cells
    where a density is -inf.
    """
    whole = as_float(np.zeros((1,) * x.ndim)).astype(x.dtype)
    return Belief(False)(x, whole)
