"""Merge equal nodes and fold small constants, in one pass over a graph of any depth."""

import math
from collections.abc import Sequence
from typing import Any

from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.backend.graphs import constant
from aeppl_sigma.backend.numpy_ops import basic_index, numpy_function
from aeppl_sigma.backend.walks import maker, twin

import aesara.scalar as aes
import numpy as np
from aesara.graph.basic import Apply, Constant, Variable
from aesara.raise_op import CheckAndRaise
from aesara.tensor.basic import Join, MakeVector, ScalarFromTensor, TensorFromScalar
from aesara.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from aesara.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape, Unbroadcast
from aesara.tensor.subtensor import IncSubtensor, Subtensor
from aesara.tensor.type import TensorType

SMALL = 64
"""Constants of up to this many entries are compared by value."""


_CHEAP = (
    CAReduce,
    DimShuffle,
    Join,
    MakeVector,
    Reshape,
    ScalarFromTensor,
    SpecifyShape,
    Subtensor,
    TensorFromScalar,
    Unbroadcast,
)
_OFTEN_IDLE = (CheckAndRaise, IncSubtensor, Reshape, SpecifyShape, Subtensor)


def simplify(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> list[Variable]:
    """An equal graph in which `inputs` are the same variables. The given graph is left alone."""
    new: dict[Variable, Variable] = {variable: variable for variable in inputs}
    seen: dict[Any, Any] = {}

    def current(variable: Variable) -> Variable:
        if variable not in new:
            new[variable] = seen.setdefault(_identity(variable), variable)
        return new[variable]

    for node in toposort(outputs, set(inputs)):
        arguments = [current(variable) for variable in node.inputs]
        key = (_op_key(node.op), *arguments)
        if key not in seen:
            results = _folded(node, arguments)
            seen[key] = [current(v) for v in results] if results else with_inputs(node, arguments)
        for old, result in zip(node.outputs, seen[key]):
            new.setdefault(old, result)
    return [current(variable) for variable in outputs]


def with_inputs(node: Apply, inputs: Sequence[Variable]) -> list[Variable]:
    """The outputs of `node`, of the same types, on inputs that have the same values."""
    if all(new is old for new, old in zip(inputs, node.inputs)):
        return node.outputs
    return twin(node, inputs).outputs


def _op_key(op: Any) -> Any:
    # Comparing inner graphs is slow, and recursive.
    return id(op) if hasattr(op, "inner_outputs") else op


def _identity(variable: Variable) -> Any:
    if not (isinstance(variable, Constant) and isinstance(variable.type, TensorType)):
        return variable
    data = variable.data
    return variable.type, data.shape, data.tobytes() if data.size <= SMALL else id(data)


def _folded(node: Apply, inputs: list[Variable]) -> list[Variable] | None:
    """What replaces a node whose result is already known."""
    op = node.op
    if isinstance(op, Shape) and None not in getattr(inputs[0].type, "shape", [None]):
        return [constant(inputs[0].type.shape, "int64")]
    if isinstance(op, Shape_i) and inputs[0].type.shape[op.i] is not None:
        return [constant(inputs[0].type.shape[op.i], "int64")]
    if (same := _shortcut(node, inputs)) is not None:
        return [same]
    if not inputs or not all(isinstance(variable, Constant) for variable in inputs):
        return None
    if not all(isinstance(v.type, (TensorType, aes.ScalarType)) for v in node.outputs):
        return None
    if not _worth_folding(node, inputs):
        return None
    try:
        with np.errstate(all="ignore"):
            result = numpy_function(op, node)(*(variable.data for variable in inputs))
    except Exception:  # It will be raised when the graph is run.
        return None
    return [
        constant(value, old.dtype)
        if isinstance(old.type, TensorType)
        else aes.constant(value, dtype=old.dtype)
        for old, value in zip(node.outputs, result if node.nout > 1 else [result])
    ]


def _shortcut(node: Apply, inputs: list[Variable]) -> Variable | None:
    """The input that a node hands on unchanged, or the static length that it reads."""
    op, output = node.op, node.outputs[0]
    first = 2 if isinstance(op, IncSubtensor) else 1
    if not isinstance(op, _OFTEN_IDLE) or not all(isinstance(v, Constant) for v in inputs[first:]):
        return None
    x, values = inputs[0], [variable.data for variable in inputs[first:]]
    if isinstance(op, CheckAndRaise):
        return x if all(values) else None
    shape = x.type.shape
    if isinstance(op, SpecifyShape):
        return x if x.type == output.type else None
    if isinstance(op, Reshape):
        return x if shape == tuple(values[0]) else None
    index = basic_index(op, *values)[:-1]
    if isinstance(op, Subtensor) and isinstance(maker(x), Shape) and index:
        lengths = np.array(x.owner.inputs[0].type.shape, object)[(*index, ...)]
        return None if None in lengths else constant(lengths, "int64")
    if not all(map(_takes_all, index, shape)):
        return None
    if isinstance(op, Subtensor):
        return x
    replaces = op.set_instead_of_inc or _is_zero(x)
    return inputs[1] if replaces and inputs[1].type == x.type and None not in shape else None


def _takes_all(part: Any, length: int | None) -> bool:
    if not isinstance(part, slice) or length is None:
        return part == slice(None)
    return range(length)[part] == range(length)


def _is_zero(x: Variable) -> bool:
    if isinstance(maker(x), aes.Second):
        x = x.owner.inputs[1]
    return isinstance(x, Constant) and x.data.size <= SMALL and not x.data.any()


def _worth_folding(node: Apply, inputs: list[Variable]) -> bool:
    """Whether the result is about as small as the inputs."""
    if isinstance(node.op, Elemwise):
        shapes = [variable.data.shape for variable in inputs]
        size = math.prod(max(lengths) for lengths in zip(*shapes))
        return size <= max(SMALL, *map(math.prod, shapes))
    return isinstance(node.op, _CHEAP)
