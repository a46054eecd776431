"""Rearranging an elementwise expression at its leaves, so that it stays fit to fuse."""

from collections.abc import Callable
from functools import cache, partial

from aeppl_sigma.backend.graphs import rebuild
from aeppl_sigma.backend.shapes import shuffled
from aeppl_sigma.backend.walks import postorder

from aesara.graph.basic import Variable
from aesara.raise_op import CheckAndRaise
from aesara.tensor.elemwise import DimShuffle, Elemwise
from aesara.tensor.var import TensorVariable

_View = tuple[Variable, tuple[int | str, ...]]
"""A variable, and the dimshuffle that lines it up with the root."""


def map_leaves(
    x: TensorVariable,
    function: Callable[[TensorVariable], TensorVariable],
    along: int | None = None,
) -> TensorVariable:
    """The expression `x` on ``function(leaf)`` for each of its leaves, given the axes of `x`.

    The first axis holds rows: operands that do not broadcast there are taken to be equally long.
    If `function` changes only the axis `along`, whatever does not vary there counts as a leaf.

    Examples
    --------
    >>> import aesara.tensor as at
    >>> map_leaves(at.dcol() * at.drow(), lambda leaf: leaf[:, :, None]).broadcastable
    (False, False, True)
    """
    root: _View = (x, tuple(range(x.ndim)))
    sources = cache(partial(_sources, along=along))
    done: dict[_View, Variable] = {}
    for view in postorder([root], sources):
        operands = [done[source] for source in sources(view)]
        done[view] = _again(view[0], operands) if operands else function(shuffled(*view))
    return done[root]


def _sources(view: _View, along: int | None) -> list[_View]:
    """The operands to descend to; none at a leaf."""
    variable, order = view
    node, axes = variable.owner, set(order[1:] if along is None else [order[along]]) - {"x"}
    relevant = range(variable.ndim) if along is None else axes
    if node is None or node.nout > 1 or all(variable.broadcastable[axis] for axis in relevant):
        return []
    if isinstance(node.op, DimShuffle):
        inner = node.op.new_order
        return [(node.inputs[0], tuple(axis if axis == "x" else inner[axis] for axis in order))]
    if isinstance(node.op, CheckAndRaise):
        return [(node.inputs[0], order)]
    if not isinstance(node.op, Elemwise):
        return []
    for axis in axes:
        # An operand of unknown length beside another might turn out to broadcast.
        lengths = [v.type.shape[axis] for v in node.inputs if v.type.shape[axis] != 1]
        if len(lengths) > 1 and None in lengths:
            return []
    return [(operand, order) for operand in node.inputs]


def _again(variable: Variable, operands: list[Variable]) -> Variable:
    node = variable.owner
    if isinstance(node.op, DimShuffle):
        return operands[0]
    inputs = operands + node.inputs[len(operands) :]
    same = all(new is old for new, old in zip(inputs, node.inputs))
    return variable if same else rebuild(node, inputs)[0]
