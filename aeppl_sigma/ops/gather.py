"""Gathers that keep fusion possible, and the sums that undo them."""

import math
from types import ModuleType
from typing import Any

from aeppl_sigma.backend.graphs import constant
from aeppl_sigma.backend.numpy_ops import NodeFunction
from aeppl_sigma.ops.fusion.contract import SumLike
from aeppl_sigma.ops.kernel_op import KernelOp
from aeppl_sigma.ops.leaves import map_leaves

import aesara.tensor as at
import numpy as np
from aesara.gradient import DisconnectedType
from aesara.graph.basic import Apply, Constant, Variable
from aesara.tensor.type import TensorType
from aesara.tensor.var import TensorVariable


def take(x: TensorVariable, index: Any, axis: int) -> TensorVariable:
    """``x[..., index, ...]`` along `axis`, for a slice or a vector of integers.

    The gather is moved through elementwise expressions to their leaves, so that the result can
    still be fused. If `axis` has the static length 1, it is taken to broadcast, and stays.

    Examples
    --------
    >>> from aeppl_sigma.backend.evaluator import value_of
    >>> value_of(take(constant([1.0, 2.0, 3.0]) * 2, [2, 2, 0], axis=0))
    array([6., 6., 2.])
    """
    if not isinstance(index, (slice, Variable)):
        index = constant(index, "int64")
    if not isinstance(index, slice) and index.ndim != 1:
        raise ValueError(f"The index must be a slice or a vector, but has {index.ndim} axes.")
    axis = range(x.ndim)[axis]
    return map_leaves(x, lambda leaf: _gather(leaf, index, axis), axis)


def _gather(x: Variable, index: Any, axis: int) -> Variable:
    length = x.type.shape[axis]
    if length == 1:
        return x
    if not isinstance(index, slice):
        return Take(axis)(x, index)
    where = (slice(None),) * axis + (index,)
    if isinstance(x, Constant):
        return constant(x.data[where])
    if length is None:
        return x[where]
    shape = _with_length(x, axis, len(range(length)[index]))
    return at.specify_shape(x[where], shape)


def _with_length(x: Variable, axis: int, length: int | None) -> tuple[int | None, ...]:
    return (*x.type.shape[:axis], length, *x.type.shape[axis + 1 :])


def segment_sum(x: TensorVariable, segments: Any, n_segments: int, axis: int) -> TensorVariable:
    """Along `axis`, entry s of the result is the sum of the entries i with ``segments[i] == s``.

    Examples
    --------
    >>> from aeppl_sigma.backend.evaluator import value_of
    >>> value_of(segment_sum(constant([1.0, 2.0, 4.0]), [2, 0, 2], n_segments=3, axis=0))
    array([2., 0., 5.])
    """
    if not isinstance(segments, Variable):
        segments = constant(segments, "int64")
    return SegmentSum(range(x.ndim)[axis])(x, segments, constant(n_segments, "int64"))


class Take(KernelOp):
    """``np.take`` with a vector of indices. It keeps static shapes."""

    __props__ = ("axis",)
    disconnected, takes_any_precision = (1,), True

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def make_node(self, x: Variable, index: Variable) -> Apply:
        shape = _with_length(x, self.axis, index.type.shape[0])
        return Apply(self, [x, index], [TensorType(x.dtype, shape)()])

    def compute(self, xp: Any, x: Any, index: Any) -> Any:
        return xp.asarray(x).take(index, self.axis)

    def L_op(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        x, index = inputs
        known = x.type.shape[self.axis]
        length = x.shape[self.axis] if known is None else constant(known, "int64")
        return [SegmentSum(self.axis)(cotangents[0], index, length), DisconnectedType()()]


class SegmentSum(KernelOp):
    """The transpose of `Take`. An axis of length 1 is broadcast to all the segments' entries."""

    source = "interpreter.cpp"
    __props__ = ("axis",)
    disconnected, takes_any_precision = (1, 2), True

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def make_node(self, x: Variable, segments: Variable, count: Variable) -> Apply:
        length = int(count.data) if isinstance(count, Constant) else None
        output = TensorType(x.dtype, _with_length(x, self.axis, length))()
        return Apply(self, [x, segments, count], [output])

    def compute(self, xp: Any, x: Any, segments: Any, count: Any) -> Any:
        shape = (*x.shape[: self.axis], int(count), *x.shape[self.axis + 1 :])
        where = (slice(None),) * self.axis + (segments,)
        if xp is not np:
            return xp.zeros(shape, x.dtype).at[where].add(x)
        x = x.astype(float) if x.dtype == "float32" else x
        np.add.at(total := np.zeros(shape, x.dtype), where, x)
        return total

    def native_form(self, node: Apply, kernel: ModuleType) -> NodeFunction:
        if node.outputs[0].dtype not in ("float32", "float64"):
            return self._quiet_form(node)

        def add_up(x: np.ndarray, segments: np.ndarray, count: Any) -> np.ndarray:
            before, after = x.shape[: self.axis], x.shape[self.axis + 1 :]
            x = x.reshape(math.prod(before), x.shape[self.axis], math.prod(after))
            total = kernel.segment_sum(x, segments, int(count))
            return total.astype(x.dtype, copy=False).reshape(*before, count, *after)

        return add_up

    def L_op(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        gradient = Take(self.axis)(cotangents[0], inputs[1])
        if inputs[0].type.shape[self.axis] in (1, None):
            gradient = SumLike()(gradient, inputs[0])
        return [gradient, DisconnectedType()(), DisconnectedType()()]
