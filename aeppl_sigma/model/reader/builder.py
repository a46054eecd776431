"""Builds the graphs of a model: static shapes, 64-bit numbers, and constants folded."""

import math
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from typing import Any, TypeAlias

from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.backend.graphs import constant, float_dtype
from aeppl_sigma.backend.numpy_ops import numpy_function
from aeppl_sigma.backend.shapes import Shape, compact, padding, squeezing, without_repeats
from aeppl_sigma.backend.walks import maker
from aeppl_sigma.errors import ModelError
from aeppl_sigma.model.ir import Examples, invalid
from aeppl_sigma.model.laws import Check

import aesara.scalar as aes
import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Apply, Constant, Variable
from aesara.graph.op import Op
from aesara.raise_op import CheckAndRaise
from aesara.tensor.basic import Alloc, Join, MakeVector
from aesara.tensor.elemwise import DimShuffle, Elemwise
from aesara.tensor.extra_ops import CumOp
from aesara.tensor.shape import Reshape
from aesara.tensor.type import TensorType
from aesara.tensor.var import TensorVariable

Tensor: TypeAlias = TensorVariable

_WORTH_NARROWING = 1024


class Kind(IntEnum):
    """The least predictable thing that an expression depends on."""

    CONSTANT = 0
    INPUT = 1
    DATA = 2
    """Observed or given values: they change more often than other inputs do."""
    LATENT = 3
    """Also what varies with the step of a scan."""


def wide(dtype: Any) -> str:
    """The dtype in which we hold values of `dtype`."""
    kinds = {"b": "bool", "i": "int64", "u": "int64", "f": float_dtype()}
    return kinds.get(np.dtype(dtype).kind, np.dtype(dtype).name)


@lru_cache(maxsize=1024)
def tensor_type(dtype: str, shape: Shape) -> TensorType:
    return TensorType(dtype, shape)


@lru_cache(maxsize=1024)
def _result_dtypes(op: aes.ScalarOp, dtypes: tuple[str, ...]) -> list[str]:
    node = op.make_node(*(aes.get_scalar_type(dtype).make_variable() for dtype in dtypes))
    return [output.type.dtype for output in node.outputs]


@lru_cache(maxsize=1024)
def _shuffler(ones: tuple[bool, ...], order: tuple[Any, ...]) -> DimShuffle:
    return DimShuffle(ones, order)


_elementwise = lru_cache(maxsize=1024)(Elemwise)


class Builder:
    """Makes nodes directly: Aesara's own constructors are slow, and lose static shapes.

    Attributes
    ----------
    guards
        The expressions of inputs whose values were built in.
    checks
        What must hold, each with the name of the variable concerned.
    """

    def __init__(self, examples: Examples) -> None:
        self.examples = examples
        self.kinds: dict[Variable, Kind] = {}
        self.guards: dict[Tensor, np.ndarray] = {}
        self.checks: dict[Any, tuple[str, Check]] = {}

    def placeholder(self, shape: Shape, dtype: str, kind: Kind, example: Any, name: Any) -> Tensor:
        """A new leaf, with a value that broadcasts to its shape."""
        variable = tensor_type(dtype, tuple(shape)).make_variable(name)
        self.kinds[variable] = kind
        self.set_example(variable, example)
        return variable

    def set_example(self, x: Tensor, value: Any) -> None:
        self.examples.values[x] = np.broadcast_to(np.asarray(value, x.dtype), x.type.shape)

    def constant(self, value: Any) -> Tensor:
        value = np.asarray(value)
        narrow = without_repeats(value) if value.size else value
        narrow = compact(narrow) if narrow.size >= _WORTH_NARROWING else narrow
        narrow = narrow.astype(wide(value.dtype), copy=False)
        return constant(
            narrow if narrow.shape == value.shape else np.broadcast_to(narrow, value.shape)
        )

    def shape(self, x: Variable) -> Shape:
        return self.examples.shape(x)

    def size(self, x: Variable) -> int:
        return math.prod(self.shape(x))

    def kind(self, x: Variable) -> Kind:
        if x not in self.kinds:
            if x.owner is None:
                return Kind.CONSTANT if isinstance(x, Constant) else Kind.INPUT
            for node in toposort([x], self.kinds):
                kind = max(map(self.kind, node.inputs), default=Kind.CONSTANT)
                self.kinds.update(dict.fromkeys(node.outputs, kind))
        return self.kinds[x]

    def fixed(self, x: Variable, what: str) -> np.ndarray:
        """The value of `x`, which decides structure. If inputs decide it, it is guarded."""
        kind = self.kind(x)
        if kind == Kind.LATENT:
            raise ModelError(
                f"{what} depends on a latent variable, or on the step of a scan, so shapes would "
                "vary. Use the largest size, and mask the rest with `at.switch(at.arange(n) < k, "
                "...)`."
            )
        if kind == Kind.CONSTANT:
            return np.asarray(self.examples.value(x))
        return self.guards.setdefault(x, np.array(self.examples.value(x)))

    def require(self, name: str, check: Check, key: Any = None) -> None:
        """Add a check, or settle it at once if it is constant."""
        if self.kind(check.holds) != Kind.CONSTANT:
            self.checks.setdefault(key or check.holds, (name, check))
        elif not (holds := np.asarray(self.examples.value(check.holds))).all():
            if not (check.singular or check.loose):
                raise invalid(name, check, holds)
            self.checks.setdefault(key or check.holds, (name, check))

    def asserted(self, x: Tensor, holds: Tensor, message: str) -> Tensor:
        """`x`, which raises `ModelError` if it is computed where not all of `holds` is true."""
        op, types = CheckAndRaise(ModelError, message), [(x.dtype, self.shape(x))]
        return self.node(op, [x, holds.all()], types)[0]

    def node(self, op: Op, inputs: Sequence[Variable], types: Sequence[Any]) -> list[Tensor]:
        """The outputs of `op`, whose dtypes and shapes are `types`."""
        outputs = [tensor_type(dtype, tuple(shape)).make_variable() for dtype, shape in types]
        node = Apply(op, inputs, outputs)
        if not all(isinstance(x, Constant) for x in inputs):
            self.kinds.update(dict.fromkeys(outputs, max(map(self.kind, inputs))))
            return outputs
        return [self.constant(value) for value in _run(node, [x.data for x in inputs])]

    def apply(self, op: Op, inputs: Sequence[Variable]) -> list[Variable]:
        """Any Op, whose shapes are found by running it."""
        node = op.make_node(*inputs)
        values = _run(node, [self.examples.value(x) for x in node.inputs])
        if not all(isinstance(output.type, TensorType) for output in node.outputs):
            return node.outputs
        if all(self.kind(x) == Kind.CONSTANT for x in inputs):
            return [self.constant(value) for value in values]
        types = [(output.dtype, np.shape(value)) for output, value in zip(node.outputs, values)]
        outputs = self.node(node.op, node.inputs, types)
        self.examples.values.update(zip(outputs, values))
        return [self.cast(output, wide(output.dtype)) for output in outputs]

    def elemwise(self, op: Any, *operands: Any) -> Tensor:
        """An elementwise Op, such as ``at.add``, of tensors or numbers that broadcast."""
        return self.scalar_op(getattr(op, "scalar_op", op), operands)[0]

    def scalar_op(self, op: aes.ScalarOp, operands: Sequence[Any]) -> list[Tensor]:
        inputs = [x if isinstance(x, Variable) else self.constant(x) for x in operands]
        shape = np.broadcast_shapes(*map(self.shape, inputs))
        # The work is done before any broadcasting, where there is less of it.
        inputs = [self.pad(self.core(x), len(shape) - x.ndim) for x in inputs]
        dtypes = _result_dtypes(op, tuple(x.dtype for x in inputs))
        if "float" in dtypes[0] and not isinstance(op, aes.Cast):
            narrow, first = dtypes[0] != float_dtype(), int(isinstance(op, aes.Switch))
            inputs[first:] = [
                self.cast(x, float_dtype()) if narrow or isinstance(x, Constant) else x
                for x in inputs[first:]
            ]
            dtypes = _result_dtypes(op, tuple(x.dtype for x in inputs))
        own = np.broadcast_shapes(*map(self.shape, inputs))
        outputs = self.node(_elementwise(op), inputs, [(dtype, own) for dtype in dtypes])
        return [self.broadcast(self.cast(x, wide(x.dtype)), shape) for x in outputs]

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        if x.dtype == dtype:
            return x
        return self.scalar_op(aes.Cast(aes.get_scalar_type(dtype)), [x])[0]

    def shuffle(self, x: Tensor, order: Sequence[Any]) -> Tensor:
        """`x` with its axes in `order`: "x" is a new one, and those of length 1 may be left out."""
        if isinstance(maker(x), DimShuffle):
            earlier = x.owner.op.new_order
            x, order = x.owner.inputs[0], [a if a == "x" else earlier[a] for a in order]
        order, shape = tuple(order), self.shape(x)
        if order == tuple(range(x.ndim)):
            return x
        result = tuple(1 if axis == "x" else shape[axis] for axis in order)
        if not isinstance(x, Constant) and (core := self.core(x)) is not x:
            return self.broadcast(self.shuffle(core, order), result)
        op = _shuffler(tuple(size == 1 for size in shape), order)
        return self.node(op, [x], [(x.dtype, result)])[0]

    def pad(self, x: Tensor, left: int, right: int = 0, after: int = 0) -> Tensor:
        """`x` with `left` new axes after its first `after`, and `right` new axes at its end."""
        if not left and not right:
            return x
        return self.shuffle(x, padding(x.ndim, left, right, after))

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        own = self.shape(x)
        if own == shape:
            return x
        if (order := squeezing(own, shape)) is not None:
            return self.shuffle(x, order)
        sizes = constant(shape, "int64")
        return self.node(Reshape(len(shape)), [x, sizes], [(x.dtype, shape)])[0]

    def broadcast(self, x: Tensor, shape: Shape) -> Tensor:
        shape = tuple(shape)
        if self.shape(x) == shape:
            return x
        if np.broadcast_shapes(self.shape(x), shape) != shape:
            raise ValueError(f"the shape {self.shape(x)} does not broadcast to {shape}")
        x = self.pad(self.core(x), len(shape) - x.ndim)
        if isinstance(x, Constant):
            return constant(np.broadcast_to(x.data, shape))
        if self.shape(x) == shape:
            return x
        lengths = [constant(size, "int64") for size in shape]
        (result,) = self.node(Alloc(), [x, *lengths], [(x.dtype, shape)])
        self.set_example(result, self.examples.value(x))
        return result

    def core(self, x: Tensor) -> Tensor:
        """`x` before it was broadcast, with length 1 on the axes along which it only repeats."""
        if isinstance(x, Constant):
            core = without_repeats(x.data) if 0 in x.data.strides else x.data
            return constant(core) if 0 < core.size < x.data.size else x
        source = x.owner.inputs[0] if isinstance(maker(x), Alloc) else x
        return source if source.ndim == x.ndim else x

    def join(self, axis: int, parts: Sequence[Tensor]) -> Tensor:
        shapes = [self.shape(part) for part in parts]
        if len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) > 1:
            raise ValueError(f"the shapes {shapes} cannot be joined along axis {axis}")
        dtype = wide(np.result_type(*(part.dtype for part in parts)))
        parts = [self.cast(part, dtype) for part in parts]
        parts = [part for part, shape in zip(parts, shapes) if shape[axis]] or parts[:1]
        shape = (*shapes[0][:axis], sum(s[axis] for s in shapes), *shapes[0][axis + 1 :])
        if len(parts) == 1:
            return parts[0]
        return self.node(Join(), [constant(axis, "int64"), *parts], [(dtype, shape)])[0]

    def vector(self, scalars: Sequence[Tensor], dtype: str) -> Tensor:
        parts = [self.cast(x, dtype) for x in scalars]
        return self.node(MakeVector(dtype), parts, [(dtype, (len(parts),))])[0]

    def accumulate(self, x: Tensor, axis: int | None, mode: str = "add") -> Tensor:
        """The running sum or product, in the dtype of `x`."""
        numbers = self.cast(x, "int64") if x.dtype == "bool" else x
        return self.cast(self.apply(CumOp(axis, mode), [numbers])[0], x.dtype)

    def switch(self, condition: Any, then: Any, otherwise: Any) -> Tensor:
        return self.elemwise(at.switch, condition, then, otherwise)


def _run(node: Apply, values: Sequence[Any]) -> Sequence[Any]:
    with np.errstate(all="ignore"):
        result = numpy_function(node.op, node)(*values)
    return result if node.nout > 1 else [result]
