"""The shapes of a model whose data are too large to read it on, and which of its axes are tied."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from aeppl_sigma.backend.evaluator import evaluate, leaf_value, toposort
from aeppl_sigma.backend.graphs import constant
from aeppl_sigma.backend.walks import is_rng
from aeppl_sigma.errors import ModelError
from aeppl_sigma.inference.online.axes import Axes, Axis
from aeppl_sigma.inference.problem import ModelProblem
from aeppl_sigma.model.ir import Examples, Model
from aeppl_sigma.model.reader import Source
from aeppl_sigma.model.reader.flat import Loop, is_draw

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Apply, Variable
from aesara.tensor.elemwise import Elemwise
from aesara.tensor.shape import Shape, Shape_i
from aesara.tensor.type import TensorType

_SMALL, _LARGE = 1000, 1e6
"""Values with fewer entries are computed. Up to so many, an Op is run if that tells its shape."""


def blank(shape: Iterable[Any], dtype: Any) -> np.ndarray:
    """An array of zeros that takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), [int(n) for n in shape])


class Outline(Axes):
    """The `Axes` of a source, those within the steps of its loops too, found without reading it.

    Attributes
    ----------
    values
        Of all flat variables. Those in `blanks` have only the right shape.
    nodes
        Those of the source and of its steps, parents first.
    """

    def __init__(self, source: Source, values: Mapping[Any, Any], blanks: Iterable[Any]) -> None:
        self.values = {x: value for x, value in values.items() if x.owner is None}
        self.blanks, self.nodes = set(blanks), list[Apply]()
        self._run(source.roots)
        for x, data in values.items():
            if (shape := self.values[x].shape) != data.shape:
                name = source.name_of(x)
                raise ModelError(f"{name!r} has the shape {shape}, but its data {data.shape}.")
        model = Model([], [], [], Examples(self.values), translator=lambda x: x)
        super().__init__(
            ModelProblem(source, model, ()), [x for n in self.nodes for x in n.outputs]
        )

    def _run(self, outputs: Iterable[Variable]) -> None:
        for node in toposort(outputs, self.values):
            for x in (x for x in node.inputs if x not in self.values):
                self.values[x] = None if is_rng(x) else leaf_value(x)
            try:
                self._visit(node)
            except (ArithmeticError, AssertionError, IndexError, ValueError) as error:
                raise ModelError(f"`{node.op}` cannot take these chunked data: {error}") from error
            self.nodes.append(node)

    def _visit(self, node: Apply) -> None:
        op, shapes = node.op, self._shapes(node)
        is_known = self.blanks.isdisjoint(node.inputs) and not is_draw(node.outputs[-1])
        is_known = isinstance(op, (Shape, Shape_i)) or (is_known and not isinstance(op, Loop))
        if shapes is None or (is_known and max(map(math.prod, shapes)) < _SMALL):
            evaluate(node.outputs, self.values)
            self.blanks.update(() if is_known else node.outputs)
            return
        for x, shape in zip(node.outputs, shapes):
            self.values[x] = None if is_rng(x) else blank(shape, x.dtype)
            self.blanks.add(x)

    def _shapes(self, node: Apply) -> list[Any] | None:
        """Those of the outputs, or None if only running the node tells them."""
        op, given = node.op, [np.shape(self.values[x]) for x in node.inputs]
        if all(map(is_rng, node.outputs)):
            return [()]
        if isinstance(op, Loop):
            for inner, outer in _steps(node, op):
                self.values[inner] = blank(np.shape(self.values[outer])[1:], inner.dtype)
                self.blanks.add(inner)
            self._run(op.results)
            return [(self.values[node.inputs[0]], *np.shape(self.values[x])) for x in op.results]
        if isinstance(op, Elemwise):
            return [np.broadcast_shapes(*given)] * node.nout
        if not isinstance(node.outputs[-1].type, TensorType):
            return None
        try:
            shapes = op.infer_shape(None, node, [[constant(n, "int64") for n in x] for x in given])
        except Exception:  # Ops have no one way to say that they cannot tell
            if max(map(math.prod, given)) > _LARGE:
                raise ValueError("it is not known to take the rows one by one") from None
            return None
        found = ([at.as_tensor(n) for n in shape or ()] for shape in shapes)
        return [[int(n) for n in evaluate(shape, self.values)] for shape in found]

    def _tie_loop(self, node: Apply, loop: Loop) -> None:
        super()._tie_loop(node, loop)
        states = [(x, y) for taps, y in zip(loop.taps, node.outputs) for x in taps.values()]
        for inner, outer in *_steps(node, loop), *states, *zip(loop.results, node.outputs):
            for axis, length in enumerate(self.shape(inner)):
                if length == self.shape(outer)[axis + 1]:
                    self._tie(Axis(outer, axis + 1), Axis(inner, axis))
        # What the step closes over is judged by the nodes that read it there.
        for x in node.inputs[1 + len(loop.sequences) + len(loop.taps) :]:
            self.passed.update((node, Axis(x, axis)) for axis in range(getattr(x, "ndim", 0)))


def _steps(node: Apply, loop: Loop) -> list[tuple[Variable, Variable]]:
    """Each placeholder of a step, with the sequence or the initial states that it is a row of."""
    inner = [*([x] for x in loop.sequences), *(taps.values() for taps in loop.taps)]
    return [(x, outer) for own, outer in zip(inner, node.inputs[1:]) for x in own]
