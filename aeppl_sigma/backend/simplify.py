"""Merge equal nodes and fold small constants, in one pass over a graph of any depth."""

import math
from collections.abc import Sequence
from typing import Any

from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.backend.graphs import constant
from aeppl_sigma.backend.numpy_ops import numpy_function

import aesara.scalar as aes
import numpy as np
from aesara.graph.basic import Apply, Constant, Variable
from aesara.raise_op import CheckAndRaise
from aesara.tensor.basic import Join, MakeVector, ScalarFromTensor, TensorFromScalar
from aesara.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from aesara.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape, Unbroadcast
from aesara.tensor.subtensor import Subtensor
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
    return Apply(node.op, inputs, [output.type.make_variable() for output in node.outputs]).outputs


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
    if _changes_nothing(node, inputs):
        return [inputs[0]]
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


def _changes_nothing(node: Apply, inputs: list[Variable]) -> bool:
    if isinstance(node.op, CheckAndRaise):
        return all(isinstance(v, Constant) and np.all(v.data) for v in inputs[1:])
    if isinstance(node.op, SpecifyShape):
        constants = all(isinstance(v, Constant) for v in inputs[1:])
        return constants and inputs[0].type == node.outputs[0].type
    return False


def _worth_folding(node: Apply, inputs: list[Variable]) -> bool:
    """Whether the result is about as small as the inputs."""
    if isinstance(node.op, Elemwise):
        shapes = [variable.data.shape for variable in inputs]
        size = math.prod(max(lengths) for lengths in zip(*shapes))
        return size <= max(SMALL, *map(math.prod, shapes))
    return isinstance(node.op, _CHEAP)
