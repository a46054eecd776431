"""Indexing with constant slices, and with arrays that are constant or provably in range."""

import math
from collections.abc import Sequence
from typing import Any

from aeppl_sigma.backend.graphs import constant
from aeppl_sigma.backend.walks import maker, postorder
from aeppl_sigma.errors import ModelError
from aeppl_sigma.model.indexing import WRITES, Index, placed
from aeppl_sigma.model.laws import Check
from aeppl_sigma.model.reader.builder import Builder, Kind, Shape, Tensor, wide
from aeppl_sigma.model.reader.ranges import Range, Ranges, range_of_array

import aesara.scalar as aes
import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Apply, Constant, Variable
from aesara.tensor.basic import Join, MakeVector
from aesara.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    AdvancedSubtensor1,
    IncSubtensor,
    Subtensor,
    indices_from_subtensor,
)
from aesara.tensor.type_other import MakeSlice, NoneConst, NoneTypeT, SliceConstant, slicetype

Positions = np.ndarray | None
"""Positions in a flattened tensor, laid out in the shape of the result. None: all, as they are."""

_EVERYTHING = slice(None)


def is_array(index: Index) -> bool:
    """Whether `index` is neither a slice nor a new axis."""
    return index is not None and not isinstance(index, slice)


class Lookups:
    """Builds reads and writes.

    Attributes
    ----------
    proving
        Whether to make sure that indices are in range. The step of a scan is exempt, as it is
        read again for all steps at once.
    lazy
        Whether this is in a branch of `ifelse`, so that an index may be out of range elsewhere.
    """

    def __init__(self, builder: Builder) -> None:
        self.builder, self.ranges, self.proving = builder, Ranges(builder), True
        self.lazy = False

    def indices(self, node: Apply, inputs: Sequence[Variable]) -> list[Index]:
        """The index of a reading or writing `node` that has these new inputs."""
        given = inputs[2 if isinstance(node.op, WRITES) else 1 :]
        if isinstance(node.op, (Subtensor, IncSubtensor)):
            given = indices_from_subtensor(given, node.op.idx_list)
        result: list[Index] = []
        for index in given:
            if isinstance(index, SliceConstant):
                index = index.data
            elif isinstance(index, Variable) and isinstance(maker(index), MakeSlice):
                index = slice(*index.owner.inputs)
            if isinstance(index, slice):
                result.append(self._slice(index, len(given) == 1))
            elif not isinstance(index, Variable):
                result.append(np.asarray(index))
            elif isinstance(index.type, NoneTypeT):
                result.append(None)
            elif index.dtype == "bool" and index.ndim:
                result.extend(self.builder.fixed(index, "A boolean index").nonzero())
            else:
                result.append(self.index_of(index))
        return result

    def index_of(self, index: Tensor) -> Index:
        """An array of whole numbers, which stays symbolic if latents or data decide it."""
        index = self.builder.cast(index, "int64")
        fixed = self.builder.kind(index) <= Kind.INPUT
        return self.builder.fixed(index, "An index") if fixed else index

    def _slice(self, index: slice, alone: bool) -> Index:
        parts = [
            None if isinstance(getattr(part, "type", None), NoneTypeT) else part
            for part in (index.start, index.stop, index.step)
        ]
        start, stop, step = parts
        if alone and step is None and isinstance(start, Variable) and isinstance(stop, Variable):
            (base, first), (other, last) = _offset(start), _offset(stop)
            if base is other and self.builder.kind(base) == Kind.LATENT:
                return self.builder.elemwise(at.add, base, np.arange(first, last))  # a window
        fixed = [self.builder.fixed(p, "A slice") if isinstance(p, Variable) else p for p in parts]
        return slice(*(None if part is None else int(part) for part in fixed))

    def read(self, x: Tensor, indices: Sequence[Index]) -> Tensor:
        """``x[indices]``."""
        builder = self.builder
        indices, shape = self._settled(x, indices)
        scalars = all(not is_array(index) or index.ndim == 0 for index in indices)
        if scalars and all(i is not None for i in indices) and builder.core(x) is not x:
            # Along an axis that only repeats, any position will do.
            core = builder.core(x)
            own = [
                (np.asarray(0) if is_array(index) else _EVERYTHING) if size == 1 else index
                for index, size in zip(indices, builder.shape(core))
            ]
            return builder.broadcast(self.read(core, own), shape)
        if scalars and not any(index is None or isinstance(index, Variable) for index in indices):
            return self._basic_read(x, indices, shape)
        if len(indices) == 1 and is_array(indices[0]) and indices[0].ndim == 1:
            op = AdvancedSubtensor1()
        else:
            op = AdvancedSubtensor()
        (result,) = builder.node(op, [x, *map(_index_variable, indices)], [(x.dtype, shape)])
        if not self.proving and builder.size(x) and result.owner:
            # An example must not raise before the proof can explain what is wrong.
            first = [
                np.broadcast_to(0, builder.shape(i)) if isinstance(i, Variable) else i
                for i in indices
            ]
            builder.examples.values[result] = np.asarray(builder.examples.value(x)[tuple(first)])
        return result

    def _basic_read(self, x: Tensor, indices: list[Index], shape: Shape) -> Tensor:
        builder, own = self.builder, self.builder.shape(x)
        forwards = all(is_array(index) or (index.step or 1) > 0 for index in indices)
        if forwards and builder.size(x) == np.prod(shape) != 0:
            return builder.reshape(x, shape)
        if isinstance(maker(x), MakeVector) and not shape:
            return x.owner.inputs[int(indices[0])]
        if isinstance(maker(x), Join) and (axis := int(x.owner.inputs[0].data)) < len(indices):
            chosen = range(own[axis])[indices[axis]]
            span = chosen if isinstance(chosen, range) else range(chosen, chosen + 1)
            start = 0
            for part in x.owner.inputs[1:] if span and span.step > 0 else ():
                stop = start + builder.shape(part)[axis]
                if start <= span[0] and span[-1] < stop:
                    moved: Index = slice(span[0] - start, span[-1] - start + 1, span.step)
                    moved = moved if span is chosen else np.asarray(moved.start)
                    return self.read(part, [*indices[:axis], moved, *indices[axis + 1 :]])
                start = stop
        pattern, bounds = _basic_index(indices)
        return builder.node(Subtensor(pattern), [x, *bounds], [(x.dtype, shape)])[0]

    def write(self, x: Tensor, indices: Sequence[Index], y: Tensor, add: bool = False) -> Tensor:
        """`x`, with ``x[indices]`` set to `y` or increased by it."""
        builder = self.builder
        indices, shape = self._settled(x, indices)
        dtype = wide(x.dtype)
        x, y = builder.cast(x, dtype), builder.broadcast(builder.cast(y, dtype), shape)
        if all(isinstance(i, slice) or (isinstance(i, np.ndarray) and not i.ndim) for i in indices):
            pattern, inputs = _basic_index(indices)
            op = IncSubtensor(pattern, set_instead_of_inc=not add)
        else:
            inputs = [*map(_index_variable, indices)]
            op = AdvancedIncSubtensor(set_instead_of_inc=not add)
        return builder.node(op, [x, y, *inputs], [(dtype, builder.shape(x))])[0]

    def take(self, x: Tensor, shape: Shape, positions: Positions, core_ndim: int = 0) -> Tensor:
        """What broadcasts to the entries at `positions` of `x`, once that is broadcast to `shape`.

        The last `core_ndim` axes of `x` are not part of `shape`, and are kept.
        """
        if positions is None:
            return x
        builder = self.builder
        x = builder.pad(x, len(shape) + core_ndim - x.ndim)
        own, core = builder.shape(x)[: len(shape)], builder.shape(x)[len(shape) :]
        if all(size == 1 for size in own):
            return builder.reshape(x, core)
        along = np.unravel_index(positions, shape)
        indices = [index if size != 1 else np.asarray(0) for index, size in zip(along, own)]
        flat = np.ravel_multi_index(indices, own)
        if is_identity(flat, own):
            return builder.reshape(x, (*positions.shape, *core))
        if flat.size and flat.ndim == len(own) and flat.shape[1:] == own[1:]:
            first, offset = divmod(int(flat.flat[0]), math.prod(own[1:]))
            if not offset and is_identity(flat - flat.flat[0], flat.shape):
                return self.read(x, [slice(first, first + len(flat))])
        return self.read(x, [np.asarray(index) for index in indices])

    def _settled(self, x: Tensor, indices: Sequence[Index]) -> tuple[list[Index], Shape]:
        """The index without needless slices and with safe arrays, and the shape that it selects."""
        indices = list(indices)
        while indices and isinstance(indices[-1], slice) and indices[-1] == _EVERYTHING:
            indices.pop()
        shape = self.builder.shape(x)
        if sum(index is not None for index in indices) > len(shape):
            raise IndexError(f"too many indices for the shape {shape}")
        sizes = iter(shape)
        for position, index in enumerate(indices):
            size = 1 if index is None else next(sizes)
            if isinstance(index, Variable) and (self.proving or self.lazy):
                indices[position] = self._in_range(index, size, x)
            elif isinstance(index, np.ndarray) and index.size:
                found = range_of_array(index)
                if found.within(-size, size - 1):
                    continue
                if not (self.lazy and size):
                    raise _out_of_range(x, size, found, None)
                never = Check(constant(False), f"it must select one of {size} entries")
                self.builder.checks[never] = "an index", never  # to be waived with its branch
                indices[position] = np.asarray(index.clip(-size, size - 1))
        return indices, self._selected_shape(shape, indices)

    def _selected_shape(self, shape: Shape, indices: Sequence[Index]) -> Shape:
        if not any(is_array(index) and index.ndim for index in indices):
            basic = tuple(0 if is_array(index) else index for index in indices)
            return np.broadcast_to(0, shape)[(*basic, ...)].shape
        stand_ins = [
            np.broadcast_to(0, self.builder.shape(i)) if isinstance(i, Variable) else i
            for i in indices
        ]
        per_axis, ndim = placed(stand_ins, shape)
        own = [(*index.shape, *[1] * right) for index, right in per_axis]
        return np.broadcast_shapes((1,) * ndim, *own)

    def _in_range(self, index: Tensor, size: int, x: Tensor) -> Tensor:
        builder = self.builder
        found = self.ranges(index)
        if found.within(-size, size - 1) or not builder.size(index):
            return index
        inputs = self.ranges.unbounded_inputs(index)
        if builder.kind(index) != Kind.LATENT:
            inputs = [index]
        # Inputs are taken to stay in a range, as wide a one as works, and that is guarded.
        now = {v: range_of_array(builder.examples.value(v)) for v in inputs}
        roomy = {v: Range(min(r.low, 0), max(r.high, size - 1)) for v, r in now.items()}
        for assumed in (roomy, now) if inputs else ():
            found = self.ranges(index, assumed)
            if found.within(-size, size - 1):
                for v, (low, high, _) in assumed.items():
                    inside = builder.elemwise(at.eq, v, builder.elemwise(at.clip, v, low, high))
                    builder.fixed(builder.apply(at.math.All(), [inside])[0], "An index")
                return index
        # The values of latents are weighed later.
        if found.tight and not (self.lazy or builder.kind(index) == Kind.LATENT):
            raise _out_of_range(x, size, found, _culprit(builder, index))
        safe = builder.elemwise(at.clip, index, -size, size - 1)
        demand = f"as an index, it must select one of {size} entries"
        inside = builder.elemwise(at.eq, safe, index)
        builder.require(_culprit(builder, index), Check(inside, demand, clipped=True))
        return safe


def is_identity(positions: np.ndarray, shape: Shape) -> bool:
    """Whether `positions` are all those of `shape`, in order."""
    if positions.size != np.prod(shape):
        return False
    flat = positions.reshape(-1)
    return not flat.size or (flat[0] == 0 and bool((flat[1:] - flat[:-1] == 1).all()))


def _offset(x: Tensor) -> tuple[Tensor, int]:
    """`x` as a variable plus a constant."""
    total = 0
    while isinstance(maker(x), (aes.Add, aes.Sub)) and len(x.owner.inputs) == 2:
        a, b = x.owner.inputs
        if isinstance(b, Constant):
            x, total = a, total + int(b.data) * (1 if isinstance(maker(x), aes.Add) else -1)
        elif isinstance(a, Constant) and isinstance(maker(x), aes.Add):
            x, total = b, total + int(a.data)
        else:
            break
    return x, total


def _index_variable(index: Index) -> Variable:
    if index is None:
        return NoneConst
    if isinstance(index, slice):
        return SliceConstant(slicetype, index)
    return index if isinstance(index, Variable) else constant(index, "int64")


def _basic_index(indices: Sequence[Index]) -> tuple[list[Any], list[Variable]]:
    """The pattern of a `Subtensor`, and the inputs that fill it."""
    bounds: list[Variable] = []

    def slot(value: Any) -> Any:
        if value is None:
            return None
        bounds.append(aes.ScalarConstant(aes.int64, int(value)))
        return aes.int64

    pattern = [
        slice(slot(i.start), slot(i.stop), slot(i.step)) if isinstance(i, slice) else slot(i)
        for i in indices
    ]
    return pattern, bounds


def _culprit(builder: Builder, index: Tensor) -> str:
    reached = postorder([index], lambda v: v.owner.inputs if v.owner and not v.name else ())
    named = [v for v in reached if v.name]
    return max(named, key=builder.kind).name if named else "an index"


def _out_of_range(x: Tensor, size: int, found: Range, name: str | None) -> ModelError:
    subject = "An index" if name is None else f"An index computed from {name!r}"
    target = f" of {x.name!r}" if x.name else ""
    return ModelError(
        f"{subject} runs from {found.low:.0f} to {found.high:.0f}, but the axis{target} that it "
        f"selects from has {size} entries. Indices count from 0; give every state an entry."
    )
