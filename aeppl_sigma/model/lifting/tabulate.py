"""From a lifted tensor to tables, whose factors all read the same blocks."""

import math
from collections.abc import Iterator

from aeppl_sigma import ops
from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.backend.shapes import broadcast, padded, pinned, reshaped, shuffled
from aeppl_sigma.graph.tables import Slot, Table
from aeppl_sigma.model import indexing
from aeppl_sigma.model.lifting.lifted import FREE, Axis, Lifted, Numbering
from aeppl_sigma.model.lifting.moves import take

import numpy as np
from aesara.tensor.elemwise import DimShuffle, Elemwise
from aesara.tensor.var import TensorVariable

_LAZY_DEPTH = 200


def factor_tables(term: Lifted, numbering: Numbering) -> list[Table]:
    """Tables that add up to the sum of a tensor of log values."""
    if 0 in term.shape:
        return []
    ndim, lead = len(term.shape), term.lead
    alike = [a for a in range(ndim) if all(axis.ids.shape[a] == 1 for axis in term.axes)]
    value = as_float(term.value)
    static = value.type.shape
    if summed := [lead + a for a in alike if static[lead + a] != 1]:
        value = ops.log_contract([value], (), plate_axes=tuple(summed))
        kept = iter(range(value.ndim))
        value = shuffled(value, ["x" if a in summed else next(kept) for a in range(lead + ndim)])
        value = pinned(value, static)
    if (copies := math.prod(term.shape[a] for a in alike if static[lead + a] == 1)) != 1:
        value = value * as_float(copies)
    shape = tuple(1 if a in alike else size for a, size in enumerate(term.shape))
    return [table for _, table in tabulate(Lifted(value, shape, term.axes), numbering)]


def tabulate(x: Lifted, numbering: Numbering) -> Iterator[tuple[np.ndarray | slice, Table]]:
    """The elements of `x` in groups: their flat positions, and their values as a table."""
    count = math.prod(x.shape)
    if not count:
        return
    value = _flat(x)
    ids = [np.broadcast_to(axis.ids, x.shape).reshape(count) for axis in x.axes]
    kinds = [_kinds(ids, position, numbering) for position in range(len(ids))]
    for members, first in _groups(kinds, count):
        part = value if isinstance(members, slice) else take(value, members, 1)
        own = [int(kind[first] if kind.ndim else kind) for kind in kinds]
        slots = tuple(
            Slot(numbering.blocks[kind], entries[members] - numbering.starts[kind])
            for kind, entries in zip(own, ids)
            if 0 <= kind < len(numbering.blocks)
        )
        size = count if isinstance(members, slice) else len(members)
        yield members, Table(slots, size, _own_axes(part, own, x.axes, len(numbering.blocks)))


def _kinds(ids: list[np.ndarray], position: int, numbering: Numbering) -> np.ndarray:
    """What an axis is to each element: a block, a fixed state, or a repeat of an earlier axis.

    Blocks count from 0, repeats follow them, and fixed states keep their negative ids.
    """
    own, starts = ids[position], numbering.starts
    low, high = (np.searchsorted(starts, end, "right") - 1 for end in (own.min(), own.max()))
    if low == high >= 0:
        kinds = np.asarray(low)
    else:
        kinds = np.where(own < 0, own, np.searchsorted(starts, own, "right") - 1)
    for earlier in reversed(range(position)):
        if (repeats := (ids[earlier] == own) & (own >= 0)).any():
            kinds = np.where(repeats, len(numbering.blocks) + earlier, kinds)
    return kinds


def _groups(kinds: list[np.ndarray], count: int) -> Iterator[tuple[np.ndarray | slice, int]]:
    """The elements that agree in all `kinds`, and one of them."""
    varying = [kind for kind in kinds if kind.ndim]
    changes = np.zeros(count - 1, bool)
    for kind in varying:
        changes |= kind[1:] != kind[:-1]
    if not changes.any():
        yield slice(None), 0
        return
    starts = np.flatnonzero(np.r_[True, changes])
    patterns = np.stack([kind[starts] for kind in varying], 1)
    labels = np.unique(patterns, axis=0, return_inverse=True)[1].ravel()
    labels = np.repeat(labels, np.diff(starts, append=count))
    for members in np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1]):
        yield members, int(members[0])


def _own_axes(
    value: TensorVariable, kinds: list[int], axes: tuple[Axis, ...], n_blocks: int
) -> TensorVariable:
    """`value` without the axes that are fixed or repeated."""
    for position, kind in enumerate(kinds):
        if kind < 0:
            value = take(value, np.array([0 if kind == FREE else -2 - kind]), 2 + position)
    if any(kind >= n_blocks for kind in kinds):
        index = [indexing.positions_along(value, axis, value.ndim) for axis in (0, 1)]
        for position, kind in enumerate(kinds):
            home = 2 + (kind - n_blocks if kind >= n_blocks else position)
            size = 1 if value.type.shape[2 + position] == 1 else axes[position].size
            index.append(padded(np.arange(size), home, value.ndim - home - 1))
        value = indexing.index_with(value, index)
    return shuffled(value, [0, 1, *(2 + p for p, kind in enumerate(kinds) if 0 <= kind < n_blocks)])


def _flat(x: Lifted) -> TensorVariable:
    """`x.value` as ``(rows, elements, *lattice)``, still an elementwise expression if it was."""
    lattice = list(range(1, x.lead))
    long = [x.lead + axis for axis, size in enumerate(x.shape) if size != 1]
    if len(long) < 2:
        return shuffled(x.value, [0, long[0] if long else "x", *lattice])
    sizes = [x.shape[axis - x.lead] for axis in long]
    done: dict[tuple[TensorVariable, tuple], TensorVariable] = {}

    def flat(value: TensorVariable, order: tuple, depth: int) -> TensorVariable:
        """``value.dimshuffle(order)``, with the axes that follow the first made one."""
        if (value, order) in done:
            return done[value, order]
        varies = [axis != "x" and value.type.shape[axis] != 1 for axis in order]
        own, rest = varies[1 : 1 + len(long)], varies[1 + len(long) :]
        op = value.owner.op if value.owner and depth < _LAZY_DEPTH else None
        if not any(own):
            result = shuffled(value, [order[0], "x", *order[1 + len(long) :]])
        elif isinstance(op, DimShuffle):
            inner = tuple(axis if axis == "x" else op.new_order[axis] for axis in order)
            result = flat(value.owner.inputs[0], inner, depth + 1)
        elif isinstance(op, Elemwise) and any(rest):
            inputs = [flat(parent, order, depth + 1) for parent in value.owner.inputs]
            result = op.make_node(*inputs).outputs[value.index]
        else:
            full = broadcast(shuffled(value, order), [1, *sizes, *[1] * len(rest)])
            ends = [axis.size if flag else 1 for axis, flag in zip(x.axes, rest)]
            result = reshaped(full, (None, math.prod(sizes), *ends))
        return done.setdefault((value, order), result)

    return flat(x.value, (0, *long, *lattice), 0)
