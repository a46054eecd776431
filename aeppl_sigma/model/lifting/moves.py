"""Operations that move the elements of lifted tensors, and keep their plates apart."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from aeppl_sigma import ops
from aeppl_sigma.backend.graphs import constant
from aeppl_sigma.backend.shapes import (
    broadcast,
    common_size,
    compact,
    padded,
    pinned,
    reshaped,
    shuffled,
    typed,
)
from aeppl_sigma.model import indexing
from aeppl_sigma.model.lifting.lifted import FREE, Axis, Lifted, Limits, aligned, separate, unify

import numpy as np
from aesara.graph.basic import Constant
from aesara.tensor.basic import Join
from aesara.tensor.var import TensorVariable


def take(value: TensorVariable, index: np.ndarray, axis: int) -> TensorVariable:
    """`value` at a constant vector of positions, by a slice where that is possible."""
    if value.type.shape[axis] == 1:
        return value
    if isinstance(value, Constant):
        return constant(value.data.take(index, axis))
    steps = np.diff(index)
    if len(index) == value.type.shape[axis] and not index[:1].any() and (steps == 1).all():
        return value
    even = len(index) and index.min() >= 0 and (steps == steps[:1]).all() and (steps[:1] > 0).all()
    chosen = slice(int(index[0]), int(index[-1]) + 1, int(steps[:1].sum()) or 1) if even else index
    result = ops.take(value, chosen, axis)
    ones = [len(index) if a == axis else n for a, n in enumerate(value.type.shape)]
    return pinned(result, ones)


def gather(
    x: Lifted, indices: Sequence[np.ndarray | Lifted], shape: tuple[int, ...], limits: Limits
) -> Lifted:
    """``x[indices]``, for one index on each axis that broadcasts to the result's `shape`."""
    lookups = {axis: index for axis, index in enumerate(indices) if isinstance(index, Lifted)}
    x = separate(x, list(lookups), limits)
    zero = np.zeros((1,) * len(shape), int)
    moved = []
    for axis in x.axes:
        chosen: Any = tuple(zero if n == 1 else index for index, n in zip(indices, axis.ids.shape))
        moved.append(Axis(axis.size, compact(np.asarray(axis.ids[chosen]) + zero)))
    axes, (places, *others) = unify([moved, *(index.axes for index in lookups.values())])
    limits.check(axes, len(shape))

    ndim = 1 + len(axes) + len(shape)
    own: list[Any] = [
        np.reshape(i, (1,) * (1 + len(axes)) + np.shape(i))
        for i in (zero if isinstance(index, Lifted) else index for index in indices)
    ]
    for (position, index), where in zip(lookups.items(), others):
        value = aligned(index, where, len(axes))
        own[position] = value.data if isinstance(value, Constant) else value
    homes = [0, *(1 + place for place in places)]
    result = Lifted(_index_value(x.value, homes, own, ndim), shape, tuple(axes))
    return limits.stored(result) if lookups or result.cells > x.cells else result


def _index_value(value: TensorVariable, homes: list[int], own: list[Any], ndim: int) -> Any:
    """Move the leading axes of `value` to `homes` among `ndim`, and index the others by `own`."""
    lead, zero = len(homes), np.zeros((1,) * ndim, int)
    own = [zero if n == 1 else index for index, n in zip(own, value.type.shape[lead:])]
    if all(isinstance(index, np.ndarray) for index in own):
        sources = [(home, axis) for axis, home in enumerate(homes) if value.type.shape[axis] != 1]
        for axis, index in enumerate(own, lead):
            sources += [(home, axis) for home, n in enumerate(index.shape) if n != 1]
        # Where each axis of the result comes from one axis of `value`, a take for each will do.
        if len(dict(sources)) == len({axis for _, axis in sources}) == len(sources):
            for axis, index in enumerate(own, lead):
                value = take(value, index.ravel(), axis)
            return shuffled(value, [dict(sources).get(home, "x") for home in range(ndim)])
    kept = []
    for axis, home in enumerate(homes):
        positions = indexing.positions_along(value, axis, 1 + axis).flatten()
        kept.append(padded(positions, home, ndim - home - 1))
    if isinstance(value, Constant) and all(isinstance(index, np.ndarray) for index in own):
        return constant(value.data[(*kept, *own)])
    return indexing.index_with(value, [*kept, *own])


def reshape(x: Lifted, shape: tuple[int, ...]) -> Lifted:
    """`x` in another shape."""
    axes = tuple(
        Axis(axis.size, compact(np.broadcast_to(axis.ids, x.shape).reshape(shape)))
        for axis in x.axes
    )
    if all(size == 1 for size in x.value.type.shape[x.lead :]):
        return Lifted(shuffled(x.value, [*range(x.lead), *["x"] * len(shape)]), shape, axes)
    value = x.dense(range(len(x.shape))).value
    lattice = [1 if n == 1 else axis.size for axis, n in zip(x.axes, x.value.type.shape[1:])]
    return Lifted(reshaped(value, (None, *lattice, *shape)), shape, axes)


def as_states(known: np.ndarray, like: Lifted) -> Lifted | None:
    """Known values as fixed states of `like`, a finite latent, if they are among its states.

    A chain with a known first state then still has one transition table for all steps.
    """
    if not is_shared_table(like) or not known.size:
        return None
    matches = known[..., None] == like.value.data.ravel()
    if not matches.any(-1).all():
        return None
    return Lifted(like.value, known.shape, (Axis(like.axes[0].size, -2 - matches.argmax(-1)),))


def is_shared_table(x: Lifted) -> bool:
    """Whether each element is the same constant function of one latent entry's state."""
    if not isinstance(x.value, Constant) or len(x.axes) != 1:
        return False
    return x.cells == x.value.type.shape[1] == x.axes[0].size


def join(parts: Sequence[Lifted], axis: int, dtype: str) -> Lifted:
    """`parts` end to end. They share lattice axes, as no element belongs to two parts."""
    parts = [part for part in parts if part.shape[axis]] or parts[:1]
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    sizes, places = _share_axes(parts)
    axes = []
    for place, size in enumerate(sizes):
        pieces = []
        for part, own in zip(parts, places):
            ids = part.axes[own.index(place)].ids if place in own else FREE
            pieces.append(np.broadcast_to(ids, part.shape))
        axes.append(Axis(size, compact(np.concatenate(pieces, axis))))

    first = parts[0].value
    if all(is_shared_table(p) and np.array_equal(p.value.data, first.data) for p in parts):
        return Lifted(constant(first.data, dtype), tuple(shape), tuple(axes))
    values = [aligned(part, own, len(sizes)) for part, own in zip(parts, places)]
    target = [common_size(values), *sizes, *shape]
    for position in range(1, len(target)):
        if all(value.type.shape[position] == 1 for value in values):
            target[position] = 1
    joined = 1 + len(sizes) + axis
    values = [
        broadcast(value, [*target[:joined], part.shape[axis], *target[joined + 1 :]])
        for value, part in zip(values, parts)
    ]
    target[joined] = shape[axis]
    inputs = [constant(joined), *(value.astype(dtype) for value in values)]
    return Lifted(typed(Join(), inputs, target, dtype), tuple(shape), tuple(axes))


def _share_axes(parts: Sequence[Lifted]) -> tuple[list[int], list[list[int]]]:
    """The fewest axes that hold each part's, with a variable that all read kept on one."""
    models: list[Axis] = []
    places = []
    for part in parts:
        own: dict[int, int] = {}
        for exact in (True, False):
            for position, axis in enumerate(part.axes):
                fits = (
                    place
                    for place, model in enumerate(models)
                    if model.size == axis.size and place not in own.values()
                    if not exact or np.array_equal(model.ids, axis.ids)
                )
                if position not in own and (place := next(fits, None)) is not None:
                    own[position] = place
                elif position not in own and not exact:
                    own[position] = len(models)
                    models.append(axis)
        places.append([own[position] for position in range(len(part.axes))])
    return [model.size for model in models], places


def scatter(
    y: Lifted, index: tuple[Any, ...], shape: tuple[int, ...], limits: Limits
) -> tuple[Lifted, np.ndarray]:
    """`y` as ``x[index] = y`` places it in an `x` of `shape`, and how often each place is hit."""
    source, hits = np.zeros(shape, int), np.zeros(shape, int)
    source[index] = np.arange(math.prod(y.shape)).reshape(y.shape)
    np.add.at(hits, index, 1)
    positions = np.unravel_index(source, y.shape) if y.shape else ()
    placed = gather(y, [compact(np.asarray(position)) for position in positions], shape, limits)
    return replace(placed, shape=shape), hits
