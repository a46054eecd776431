"""Lengths that Aesara has built into a graph: ``x.shape`` is a constant if the size is literal."""

from aeppl_sigma.backend import graphs
from aeppl_sigma.backend.walks import maker, twin

import aesara.scalar as aes
import numpy as np
from aesara.graph.basic import Apply, Constant, Variable
from aesara.tensor.elemwise import DimShuffle
from aesara.tensor.math import Prod, Sum
from aesara.tensor.shape import Shape
from aesara.tensor.subtensor import Subtensor, get_constant_idx

Length = tuple[tuple[int | None, ...], int]
"""A static shape, and one of its axes."""

_MOST_AXES = 8


def lengths_in(x: Variable) -> set[Length]:
    """The lengths that the flat variable `x` reads, if it is computed from what may be a shape."""
    if not isinstance(op := maker(x), (Subtensor, Prod, aes.Cast)):
        return set()
    whole = x.owner.inputs[0]
    is_shape = whole.dtype == "int64" and whole.ndim == 1 and isinstance(whole, Constant)
    if not is_shape or len(whole.data) > _MOST_AXES:
        return set()
    axes = np.arange(len(whole.data))
    if isinstance(op, Subtensor):
        if not all(isinstance(v, Constant) for v in x.owner.inputs):
            return set()
        axes = axes[tuple(get_constant_idx(op.idx_list, x.owner.inputs))]
    return {(tuple(whole.data.tolist()), axis) for axis in np.ravel(axes).tolist()}


def with_own_length(node: Apply) -> Variable | None:
    """A mean that reads its length off what it sums, which may grow. Aesara folds a static one."""
    if not isinstance(maker(node.outputs[0]), aes.TrueDivide):
        return None
    total, *others = node.inputs
    while isinstance(maker(total), (aes.TrueDivide, DimShuffle)):
        total = total.owner.inputs[0]
    if not (others[0].owner and isinstance(maker(total), Sum)):
        return None
    (x,), read = total.owner.inputs, graphs.leaves(others)
    if not all(isinstance(v, Constant) for v in read):
        return None
    own = Shape()(x)
    changes = {v: own for v in read if v.type == own.type and (*v.data,) == x.type.shape}
    inputs = [node.inputs[0], *graphs.replace(others, changes)]
    return twin(node, inputs).outputs[0] if changes else None
