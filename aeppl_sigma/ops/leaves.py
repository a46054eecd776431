"""Rearranging an elementwise expression at its leaves, so that it stays fit to fuse."""

from collections.abc import Callable

from aeppl_sigma.backend.graphs import rebuild

from aesara.graph.basic import Variable
from aesara.raise_op import CheckAndRaise
from aesara.tensor.elemwise import DimShuffle, Elemwise
from aesara.tensor.var import TensorVariable

_View = tuple[Variable, tuple[int | str, ...]]
"""A variable, and the dimshuffle that lines it up with the root."""


def map_leaves(
    x: TensorVariable, function: Callable[[TensorVariable], TensorVariable]
) -> TensorVariable:
    """The expression `x` on ``function(leaf)`` for each of its leaves, given the axes of `x`.

    The first axis holds rows: operands that do not broadcast there are taken to be equally long.

    Examples
    --------
    >>> import aesara.tensor as at
    >>> map_leaves(at.dcol() * at.drow(), lambda leaf: leaf[:, :, None]).broadcastable
    (False, False, True)
    """
    root: _View = (x, tuple(range(x.ndim)))
    done: dict[_View, Variable] = {}
    stack = [root]
    while stack:
        view = stack.pop()
        if view in done:
            continue
        sources = _sources(view)
        missing = [source for source in sources if source not in done]
        if missing:
            stack += [view, *missing]
        elif sources:
            done[view] = _again(view[0], [done[source] for source in sources])
        else:
            variable, order = view
            aligned = order == tuple(range(variable.ndim))
            done[view] = function(variable if aligned else variable.dimshuffle(order))
    return done[root]


def _sources(view: _View) -> list[_View]:
    """The operands to descend to; none at a leaf."""
    variable, order = view
    node = variable.owner
    if node is None or node.nout > 1 or all(variable.broadcastable):
        return []
    if isinstance(node.op, DimShuffle):
        inner = node.op.new_order
        return [(node.inputs[0], tuple(axis if axis == "x" else inner[axis] for axis in order))]
    if isinstance(node.op, CheckAndRaise):
        return [(node.inputs[0], order)]
    if not isinstance(node.op, Elemwise):
        return []
    for axis in set(order[1:]) - {"x"}:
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
