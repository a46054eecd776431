"""Bringing a table into the form that the contraction and the chain Op make the most of."""

from aeppl_sigma import ops
from aeppl_sigma.backend.graphs import constant, replace
from aeppl_sigma.ops.gather import Take
from aeppl_sigma.ops.leaves import map_leaves
from aeppl_sigma.ops.pick import pick
from aeppl_sigma.ops.probabilities import probabilities_of

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Constant
from aesara.tensor.elemwise import DimShuffle
from aesara.tensor.shape import SpecifyShape
from aesara.tensor.subtensor import Subtensor
from aesara.tensor.var import TensorVariable


def plain(log_values: TensorVariable) -> TensorVariable:
    """The same values, with gathers or views for lookups, and as ``log(p)`` if they can be.

    That form has the true derivative where `p` is zero.
    """
    log_values = map_leaves(log_values, _without_pick)
    probabilities = probabilities_of(log_values)
    return log_values if probabilities is None else at.log(probabilities)


def _without_pick(leaf: TensorVariable) -> TensorVariable:
    core = leaf
    while core.owner and isinstance(core.owner.op, (DimShuffle, SpecifyShape, Subtensor, Take)):
        core = core.owner.inputs[0]
    gathered = _as_gather(*core.owner.inputs) if core.owner and core.owner.op == pick else None
    return leaf if gathered is None else replace([leaf], {core: gathered})[0]


def _as_gather(table: TensorVariable, index: TensorVariable) -> TensorVariable | None:
    """``pick(table, index)``, if the index varies along one axis, and the table does not."""
    size, last = table.type.shape[-1], table.ndim - 1
    axes = [axis for axis, flat in enumerate(index.broadcastable) if not flat]
    if size in (None, 1) or len(axes) > 1 or not all(table.broadcastable[axis] for axis in axes):
        return None
    known = index.data.ravel() if isinstance(index, Constant) else None
    order = [last if axis in axes else axis for axis in range(last)]
    if known is not None and np.array_equal(known, np.arange(size)):
        return table.dimshuffle(order)
    if known is not None and known.size and known.min() >= 0 and known.max() < size:
        return ops.take(table, known, last).dimshuffle(order)
    if not axes or axes == [0] or None in table.type.shape[1:]:
        return None
    # Whole rows are gathered, and one more, of -inf, serves the indices that are out of range.
    others = [axis for axis in range(1, last) if axis not in axes]
    rows, *sizes = (table.type.shape[axis] for axis in (0, *others))
    nothing = at.alloc(constant(-np.inf, table.dtype), rows or table.shape[0], 1, *sizes)
    padded = at.concatenate([table.dimshuffle([0, last, *others]), nothing], 1)
    states = index.dimshuffle(axes)
    states = at.switch((states >= 0) & (states < size), states, size)
    taken = Take(1)(at.specify_shape(padded, [rows, size + 1, *sizes]), states)
    return taken.dimshuffle(np.argsort([0, *axes, *others]).tolist())
