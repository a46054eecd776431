"""Aesara's many indexing Ops as one form: an integer array for each axis."""

from collections.abc import Callable, Sequence
from typing import Any

from aeppl_sigma.backend.evaluator import value_of
from aeppl_sigma.backend.graphs import constant, leaves, placeholder

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Apply, Constant, Variable
from aesara.graph.op import Op
from aesara.tensor.shape import specify_broadcastable
from aesara.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedIncSubtensor1,
    AdvancedSubtensor,
    AdvancedSubtensor1,
    IncSubtensor,
    Subtensor,
    indices_from_subtensor,
)
from aesara.tensor.type_other import MakeSlice, NoneTypeT, SliceType
from aesara.tensor.var import TensorVariable

READS = (Subtensor, AdvancedSubtensor, AdvancedSubtensor1)
WRITES = (IncSubtensor, AdvancedIncSubtensor, AdvancedIncSubtensor1)

Index = Any
"""A slice, None, an integer ndarray, or a tensor where the index is not constant."""


class DynamicShape(Exception):
    """The shape of an indexing result depends on values."""


def _folded(variable: Any) -> Any:
    if not isinstance(variable, Variable):
        return variable
    if isinstance(variable.type, NoneTypeT):
        return None
    if all(isinstance(leaf, Constant) for leaf in leaves([variable])):
        value = value_of(variable)
        return value if isinstance(value, slice) else np.asarray(value)
    if variable.owner and isinstance(variable.owner.op, MakeSlice):
        return slice(*variable.owner.inputs)
    if variable.owner and isinstance(variable.owner.op, at.basic.ScalarFromTensor):
        return variable.owner.inputs[0]
    return variable if isinstance(variable.type, SliceType) else at.as_tensor_variable(variable)


def indices_of(node: Apply) -> list[Index]:
    """The index of a reading or writing node, with constants as NumPy values."""
    given = node.inputs[2 if isinstance(node.op, WRITES) else 1 :]
    basic = isinstance(node.op, (Subtensor, IncSubtensor))
    result: list[Index] = []
    for index in map(_folded, indices_from_subtensor(given, node.op.idx_list) if basic else given):
        if isinstance(index, slice):
            parts = [_folded(part) for part in (index.start, index.stop, index.step)]
            if any(isinstance(part, Variable) for part in parts):
                raise DynamicShape
            result.append(slice(*(None if part is None else int(part) for part in parts)))
        elif isinstance(index, Variable) and getattr(index, "dtype", "bool") == "bool":
            raise DynamicShape
        elif isinstance(index, np.ndarray) and index.dtype == bool:
            result.extend(index.nonzero())
        else:
            result.append(index)
    return result


def placed(indices: Sequence[Index], shape: Sequence[int]) -> tuple[list[tuple[Index, int]], int]:
    """An array index for each axis of `shape`, and the result's number of axes.

    Each index comes with the number of the result's axes that lie to the right of its own.
    """
    indices = [*indices, *[slice(None)] * (len(shape) - sum(i is not None for i in indices))]
    arrays = [p for p, i in enumerate(indices) if i is not None and not isinstance(i, slice)]
    width = max((indices[p].ndim for p in arrays), default=0)
    adjacent = bool(arrays) and arrays[-1] - arrays[0] == len(arrays) - 1
    # NumPy leaves the axes of adjacent array indices in place, and moves the others in front.
    start = arrays[0] if adjacent else 0
    ndim = len(indices) - len(arrays) + width
    result: list[tuple[Index, int]] = []
    axis = 0
    for position, index in enumerate(indices):
        if position in arrays:
            result.append((index, ndim - start - width))
            continue
        if index is not None:
            own = axis + (width if position >= start else 0)
            result.append((np.arange(*index.indices(shape[len(result)])), ndim - own - 1))
        axis += 1
    return result, ndim


def padded(x: Any, left: int, right: int = 0, after: int = 0) -> Any:
    """`x` with `left` new axes after its first `after`, and `right` new axes at its end."""
    if isinstance(x, np.ndarray):
        return x.reshape(x.shape[:after] + (1,) * left + x.shape[after:] + (1,) * right)
    if not left and not right:
        return x
    return x.dimshuffle([*range(after), *["x"] * left, *range(after, x.ndim), *["x"] * right])


def rearranged(array: np.ndarray, order: Sequence[int | str]) -> np.ndarray:
    """``dimshuffle`` for NumPy."""
    kept = [axis for axis in order if not isinstance(axis, str)]
    moved = array.transpose(kept + [axis for axis in range(array.ndim) if axis not in kept])
    return moved.reshape([1 if isinstance(axis, str) else array.shape[axis] for axis in order])


def compact(array: np.ndarray) -> np.ndarray:
    """`array` with length 1 along every axis on which it is constant."""
    for axis, size in enumerate(array.shape):
        if size > 1 and array.size:
            first, second = (array[(slice(None),) * axis + (slice(i, i + 1),)] for i in (0, 1))
            if (first == second).all() and (array == first).all():
                array = first
    return array


def positions_along(x: TensorVariable, axis: int, ndim: int) -> Index:
    """The index that keeps `axis` of `x` where it is, among the `ndim` axes of a result."""
    size = x.type.shape[axis]
    positions = at.arange(x.shape[axis]) if size is None else np.arange(size)
    return padded(positions, axis, ndim - axis - 1)


def index_with(x: TensorVariable, indices: Sequence[Index]) -> TensorVariable:
    """``x[indices]`` for one array index on each axis, with its static shape."""
    tensors = [constant(i, "int64") if isinstance(i, np.ndarray) else i for i in indices]
    shapes = zip(*(tensor.type.shape for tensor in tensors))
    shape = [None if None in sizes else (0 if 0 in sizes else max(sizes)) for sizes in shapes]
    return typed(AdvancedSubtensor(), [x, *tensors], shape, x.dtype)


def typed(op: Op, inputs: Sequence[Variable], shape: Sequence[Any], dtype: str) -> TensorVariable:
    """The output of `op`, with the static shape that Aesara does not infer. Fusion relies on it."""
    static = [None if size is None or isinstance(size, Variable) else int(size) for size in shape]
    return Apply(op, inputs, [placeholder(static, dtype)]).outputs[0]


def pinned(x: TensorVariable, shape: Sequence[int | None]) -> TensorVariable:
    """`x`, with a type that knows which axes have length 1: gradients rely on that."""
    ones = [axis for axis, size in enumerate(shape) if size == 1 and x.type.shape[axis] != 1]
    return specify_broadcastable(x, *ones) if ones else x


ShapeOf = Callable[[Variable], tuple[int, ...]]
