"""A loop over the leading axis: the slow but right way to batch any graph."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from aeppl_sigma.backend.evaluator import Evaluator

import aesara
import numpy as np
from aesara.gradient import DisconnectedType, grad_undefined
from aesara.graph.basic import Apply, Variable
from aesara.graph.null_type import NullType
from aesara.graph.op import Op
from aesara.tensor.type import TensorType


class MapRows(Op):
    """Runs an inner graph once for each row of its batched inputs, and stacks the results.

    A batched input with one row serves all rows.
    """

    def __init__(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], batched: Sequence[bool]
    ) -> None:
        self.inputs, self.outputs, self.batched = list(inputs), list(outputs), list(batched)

    def __getstate__(self) -> dict[str, Any]:
        return {"inputs": self.inputs, "outputs": self.outputs, "batched": self.batched}

    def make_node(self, *inputs: Variable) -> Apply:
        rows = {x.type.shape[0] for x, batched in zip(inputs, self.batched) if batched}
        size = 1 if rows == {1} else None
        outputs = [TensorType(v.dtype, (size, *v.type.shape))() for v in self.outputs]
        return Apply(self, inputs, outputs)

    @cached_property
    def _inner(self) -> Evaluator:
        return Evaluator(self.inputs, self.outputs)

    def perform(self, node: Apply, inputs: Sequence[Any], storage: list[list[Any]]) -> None:
        pairs = list(zip(inputs, self.batched))
        (rows,) = np.broadcast_shapes(*(x.shape[:1] for x, batched in pairs if batched))
        results = [
            self._inner(*(x[row % len(x), ...] if batched else x for x, batched in pairs))
            for row in range(rows)
        ]
        for cell, output, values in zip(storage, node.outputs, zip(*results)):
            cell[0] = np.array(values, output.dtype)

    def L_op(self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Any) -> list[Any]:
        live = [
            (inner, cotangent)
            for inner, cotangent in zip(self.outputs, cotangents)
            if not isinstance(cotangent.type, DisconnectedType) and "float" in inner.dtype
        ]
        seeds = {inner: inner.type() for inner, _ in live}
        floats = [i for i, x in enumerate(self.inputs) if "float" in getattr(x.type, "dtype", "")]
        gradients = aesara.grad(
            None,
            [self.inputs[i] for i in floats],
            known_grads=seeds,
            disconnected_inputs="ignore",
            null_gradients="return",
        )
        defined = {i: g for i, g in zip(floats, gradients) if not isinstance(g.type, NullType)}
        backward = MapRows(
            [*self.inputs, *seeds.values()], [*defined.values()], self.batched + [True] * len(live)
        )
        rows = backward(*inputs, *(cotangent for _, cotangent in live), return_list=True)
        result = [grad_undefined(self, i, x) for i, x in enumerate(inputs)]
        for i, gradient in zip(defined, rows):
            single = not self.batched[i] or inputs[i].type.shape[0] == 1
            result[i] = gradient.sum(0, keepdims=self.batched[i]) if single else gradient
        return result
