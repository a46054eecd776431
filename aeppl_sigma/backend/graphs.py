"""Building and editing Aesara graphs of any depth."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from aeppl_sigma.backend.evaluator import toposort

import aesara
import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Apply, Variable
from aesara.tensor.type import TensorType
from aesara.tensor.var import TensorConstant, TensorVariable


def float_dtype() -> str:
    """The dtype of all our arithmetic."""
    return "float32" if aesara.config.floatX == "float32" else "float64"


def constant(value: Any, dtype: str | None = None) -> TensorConstant:
    """A constant that keeps NumPy's dtype, where Aesara would narrow it to int8 or float32."""
    array = np.asarray(value, dtype)
    return TensorConstant(TensorType(array.dtype.name, array.shape), array)


def as_float(value: Any) -> TensorVariable:
    """`value` as a tensor of our floating dtype."""
    if isinstance(value, TensorConstant):
        value = value.data
    if isinstance(value, Variable):
        return at.cast(value, float_dtype())
    return constant(value, float_dtype())


def sum_of_others(x: TensorVariable) -> TensorVariable:
    """For positive entries, the sum of the rest of the last axis, also where one dominates it."""
    total = x.sum(-1, keepdims=True)
    dominates = x > 0.75 * total
    return at.switch(dominates, at.switch(dominates, 0, x).sum(-1, keepdims=True), total - x)


def placeholder(shape: Sequence[int | None], dtype: str | None = None) -> TensorVariable:
    """A fresh symbolic input of this static shape."""
    return TensorType(dtype or float_dtype(), tuple(shape))()


def rebuild(node: Apply, inputs: Sequence[Variable]) -> list[Variable]:
    """The outputs of `node`'s Op on other inputs, whose static shapes may differ."""
    if all(new.type == old.type for new, old in zip(inputs, node.inputs)):
        return Apply(node.op, inputs, [output.type() for output in node.outputs]).outputs
    return node.op.make_node(*inputs).outputs


def replace(outputs: Iterable[Variable], changes: Mapping[Variable, Variable]) -> list[Variable]:
    """`outputs` with `changes` made all at once. Untouched parts are shared, not copied."""
    outputs = list(outputs)
    new = dict(changes)
    for node in toposort(outputs, changes):
        if any(variable in new for variable in node.inputs):
            results = rebuild(node, [new.get(variable, variable) for variable in node.inputs])
            for old, result in zip(node.outputs, results):
                new.setdefault(old, result)
    return [new.get(variable, variable) for variable in outputs]


def leaves(outputs: Iterable[Variable], stop: Any = ()) -> list[Variable]:
    """The variables without an owner, and those in `stop`, that `outputs` depend on."""
    outputs = list(outputs)
    reached = [variable for node in toposort(outputs, stop) for variable in node.inputs]
    return [v for v in dict.fromkeys(reached + outputs) if v.owner is None or v in stop]
