"""Gathering along the second axis by concrete indices, in the cheapest way that they allow."""

import math

from aeppl_sigma import ops
from aeppl_sigma.backend.shapes import compact
from aeppl_sigma.inference.elimination import lazy
from aeppl_sigma.model.indexing import DynamicShape, indices_of
from aeppl_sigma.ops.gather import Take
from aeppl_sigma.ops.leaves import map_leaves

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Apply, Constant
from aesara.tensor.basic import Alloc
from aesara.tensor.elemwise import DimShuffle
from aesara.tensor.shape import Reshape, SpecifyShape
from aesara.tensor.subtensor import Subtensor
from aesara.tensor.var import TensorVariable

_DEEPEST = 12


def is_constant(index: np.ndarray) -> bool:
    """Whether all items of a non-empty vector are equal."""
    return bool(index[0] == index[-1] and (index.strides == (0,) or (index == index[0]).all()))


def gather(x: TensorVariable, index: np.ndarray, length: int) -> TensorVariable:
    """`x` at `index` along its second axis, which has `length` items or is broadcast."""
    if x.broadcastable[1]:
        return x
    first, last = int(index[0]), int(index[-1])
    if is_constant(index):
        return ops.take(x, index[:1], 1)
    step = int(index[1]) - first
    if step > 0 and last == first + step * (len(index) - 1) and (np.diff(index) == step).all():
        return x if len(index) == length else ops.take(x, slice(first, last + 1, step), 1)
    return ops.take(x, index, 1)


def lay_out(
    x: TensorVariable, grid: lazy.Sizes, sizes: lazy.Sizes, index: np.ndarray | None = None
) -> TensorVariable:
    """``(rows, count, *sizes)`` as ``(rows, *grid, *sizes)``, gathered first by a flat `index`.

    A leaf that was spelled out from a smaller tensor becomes broadcast again along those axes of
    the grid where it only repeats itself.
    """

    def at_leaf(leaf: TensorVariable) -> TensorVariable:
        shape, positions = tuple(grid), index
        if not leaf.broadcastable[1]:
            leaf, known = _source(leaf, 1, _DEEPEST)
            if known is not None:
                distinct = compact((known if index is None else known[index]).reshape(grid))
                shape, positions = distinct.shape, distinct.ravel()
            if positions is not None:
                leaf = gather(leaf, positions, leaf.type.shape[1] or -1)
        return lazy.regroup(leaf, [((math.prod(shape),), shape), *lazy.kept(sizes)])

    return map_leaves(x, at_leaf)


def _source(x: TensorVariable, axis: int, depth: int) -> tuple[TensorVariable, np.ndarray | None]:
    """A smaller tensor, and the index along `axis` at which it gives `x`; or `x` and None."""
    node = x.owner
    if node is None or depth == 0:
        return x, None
    op, index = node.op, None
    if isinstance(op, DimShuffle) and op.new_order[axis] != "x":
        source, index = _source(node.inputs[0], op.new_order[axis], depth - 1)
        source = source.dimshuffle(op.new_order)
    elif isinstance(op, SpecifyShape):
        source, index = _source(node.inputs[0], axis, depth - 1)
        shape = list(x.type.shape)
        shape[axis] = source.type.shape[axis]
        source = at.specify_shape(source, shape)
    elif isinstance(op, Take) and op.axis == axis and isinstance(node.inputs[1], Constant):
        source, index = node.inputs[0], node.inputs[1].data
        index = index if index.min() >= 0 else None
    elif isinstance(op, Subtensor) and (part := _only_slice(node, axis)):
        source, index = _source(node.inputs[0], axis, depth - 1)
        index = None if index is None else index[part]
    elif isinstance(op, Reshape) and axis == 1:
        return _before_flattening(x)
    return (x, None) if index is None else (source, index)


def _only_slice(node: Apply, axis: int) -> slice | None:
    """The constant slice that a node takes along `axis`, if it leaves the other axes whole."""
    try:
        *earlier, part = indices_of(node)
    except DynamicShape:
        return None
    whole = all(isinstance(index, slice) and index == slice(None) for index in earlier)
    return part if whole and len(earlier) == axis and isinstance(part, slice) else None


def _before_flattening(x: TensorVariable) -> tuple[TensorVariable, np.ndarray | None]:
    """As `_source`, for a tensor that was broadcast and then had its middle axes made one."""
    full, target = x.owner.inputs
    if not (full.owner and isinstance(full.owner.op, Alloc) and isinstance(target, Constant)):
        return x, None
    small, _, *lengths = full.owner.inputs
    try:
        shape = [int(at.get_scalar_constant_value(length)) for length in lengths]
    except at.NotScalarConstantError:
        return x, None
    count, *rest = target.data[1:].tolist()
    merged = shape[: len(shape) - len(rest)]
    if small.ndim != full.ndim or merged + rest != shape or math.prod(merged) != count:
        return x, None
    if small.broadcastable[0] != full.broadcastable[0]:
        return x, None
    own = [1 if flat else n for flat, n in zip(small.broadcastable[1:], merged)]
    index = np.broadcast_to(np.arange(math.prod(own)).reshape(own), merged).ravel()
    return lazy.regroup(small, [(own, (math.prod(own),)), *lazy.kept(rest)]), index
