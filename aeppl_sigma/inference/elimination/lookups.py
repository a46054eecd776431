"""Bringing a table into the form that the contraction and the chain Op make the most of."""

from aeppl_sigma import ops
from aeppl_sigma.backend.graphs import replace
from aeppl_sigma.ops.leaves import map_leaves
from aeppl_sigma.ops.pick import Pick
from aeppl_sigma.ops.probabilities import probabilities_of

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Constant
from aesara.tensor.elemwise import DimShuffle
from aesara.tensor.shape import SpecifyShape
from aesara.tensor.var import TensorVariable


def plain(log_values: TensorVariable) -> TensorVariable:
    """The same values, without lookups of every state in turn, and as ``log(p)`` if they can be.

    That form has the true derivative where `p` is zero.
    """
    log_values = map_leaves(log_values, _without_pick)
    probabilities = probabilities_of(log_values)
    return log_values if probabilities is None else at.log(probabilities)


def _without_pick(leaf: TensorVariable) -> TensorVariable:
    core = leaf
    while core.owner and isinstance(core.owner.op, (DimShuffle, SpecifyShape)):
        core = core.owner.inputs[0]
    if not (core.owner and isinstance(core.owner.op, Pick)):
        return leaf
    table, index = core.owner.inputs
    size, last = table.type.shape[-1], table.ndim - 1
    if not isinstance(index, Constant) or size is None or not index.data.size:
        return leaf
    axes = [axis for axis, length in enumerate(index.data.shape) if length != 1]
    states = index.data.ravel()
    inside = size > 1 and states.min() >= 0 and states.max() < size
    if not inside or len(axes) > 1 or not all(table.broadcastable[axis] for axis in axes):
        return leaf
    if not np.array_equal(states, np.arange(size)):
        table = ops.take(table, states, last)
    moved = table.dimshuffle([last if axis in axes else axis for axis in range(last)])
    return replace([leaf], {core: moved})[0]
