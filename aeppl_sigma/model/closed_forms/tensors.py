"""Tensor operations that keep static shapes complete, and constants constant."""

import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any, TypeAlias

from aeppl_sigma.backend.evaluator import value_of
from aeppl_sigma.backend.graphs import constant, float_dtype
from aeppl_sigma.backend.shapes import Shape, broadcast, reshaped, with_shape

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Constant
from aesara.tensor.var import TensorVariable

Tensor: TypeAlias = TensorVariable

# Building a node only to evaluate it would be most of the cost in a model of many scalars.
_UFUNCS: dict[Any, np.ufunc] = {
    at.add: np.add,
    at.mul: np.multiply,
    at.reciprocal: np.reciprocal,
    at.log: np.log,
}


def shape_of(x: Tensor) -> Shape:
    """The static shape, which every tensor here has."""
    return x.type.shape


def made(result: Tensor, operands: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """`result`, of this `shape`, evaluated now if its `operands` are all constants."""
    if all(isinstance(x, Constant) for x in operands):
        return constant(value_of(result))
    return with_shape(result, shape)


def entrywise(function: Any, *operands: Tensor) -> Tensor:
    """An elementwise Aesara `function` of tensors that broadcast."""
    if function in _UFUNCS and all(isinstance(x, Constant) for x in operands):
        with np.errstate(all="ignore"):
            return constant(_UFUNCS[function](*(x.data for x in operands)))
    return made(function(*operands), operands, np.broadcast_shapes(*map(shape_of, operands)))


def filled(value: float, ndim: int) -> Tensor:
    """A constant that broadcasts."""
    return _filled(value, ndim, float_dtype())


@lru_cache(maxsize=256)
def _filled(value: float, ndim: int, dtype: str) -> Tensor:
    return constant(np.full((1,) * ndim, value), dtype)


def is_all(x: Tensor, value: float) -> bool:
    """Whether `x` is a constant with this value everywhere."""
    return isinstance(x, Constant) and bool(np.all(x.data == value))


def times(a: Tensor, b: Tensor) -> Tensor:
    """``a * b``, for tensors of one ndim. A factor of ones is dropped, along with its shape."""
    if is_all(a, 0) or is_all(b, 1):
        return a
    return b if is_all(b, 0) or is_all(a, 1) else entrywise(at.mul, a, b)


def plus(*terms: Tensor) -> Tensor:
    """The sum of tensors of one ndim. Zeros are dropped, along with their shapes."""
    kept = [x for x in terms if not is_all(x, 0)] or [filled(0, terms[0].ndim)]
    return reduce(lambda a, b: entrywise(at.add, a, b), kept)


def stretched(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x` broadcast to `shape`. A constant stays one."""
    if isinstance(x, Constant) and shape_of(x) != tuple(shape):
        return constant(np.broadcast_to(x.data, shape).copy())
    return broadcast(x, shape)


def size_of(x: Tensor) -> int:
    """The number of entries."""
    return math.prod(shape_of(x))


def flat(x: Tensor) -> Tensor:
    """`x` as a vector."""
    return reshaped(x, (size_of(x),))


def summed(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The sum over `axes`, which stay with length 1."""
    long = [axis for axis in axes if shape_of(x)[axis] != 1]
    if not long:
        return x
    rest = [size for axis, size in enumerate(shape_of(x)) if axis not in long]
    kept = [1 if axis in long else size for axis, size in enumerate(shape_of(x))]
    return reshaped(made(x.sum(long), [x], rest), kept)


def concatenated(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """``concatenate``, for parts that agree on their other axes."""
    parts = [x for x in parts if shape_of(x)[axis]] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    if all(isinstance(x, Constant) for x in parts):
        return constant(np.concatenate([x.data for x in parts], axis))
    shape = list(shape_of(parts[0]))
    shape[axis] = sum(shape_of(x)[axis] for x in parts)
    return with_shape(at.join(axis % len(shape), *parts), shape)


def numbers(shape: Sequence[int]) -> np.ndarray:
    """The flat position of each entry of an array of `shape`."""
    return np.arange(math.prod(shape)).reshape(shape)


def at_positions(x: Tensor, positions: np.ndarray) -> Tensor:
    """``x.ravel()[positions]``, by a slice where that will do."""
    if isinstance(x, Constant):
        return constant(x.data.ravel()[positions])
    index = positions.ravel()
    first = int(index[0]) if len(index) else 0
    if not np.array_equal(index, np.arange(first, first + len(index))):
        x = with_shape(flat(x)[constant(index, "int64")], index.shape)
    elif len(index) != size_of(x):
        x = with_shape(flat(x)[first : first + len(index)], index.shape)
    return reshaped(x, positions.shape)


def ranks_within(groups: np.ndarray) -> np.ndarray:
    """For each entry of a vector, how many before it are equal to it."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return ranks


def sources_of(targets: np.ndarray, size: int) -> np.ndarray:
    """For each of `size` places, a row of the positions in `targets` that name it, then -1."""
    named = np.flatnonzero(targets >= 0)
    ranks = ranks_within(targets[named])
    sources = np.full((size, int(ranks.max(initial=-1)) + 1), -1)
    sources[targets[named], ranks] = named
    return sources
