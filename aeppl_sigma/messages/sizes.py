"""Sizes that may be known only at run time, and the checks that they agree."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

from aeppl_sigma.backend.graphs import constant
from aeppl_sigma.backend.numpy_ops import NodeFunction
from aeppl_sigma.errors import MessageError
from aeppl_sigma.ops.kernel_op import KernelOp

import numpy as np
from aesara.gradient import DisconnectedType
from aesara.graph.basic import Apply
from aesara.raise_op import CheckAndRaise
from aesara.tensor.elemwise import DimShuffle, Elemwise
from aesara.tensor.type import TensorType
from aesara.tensor.var import TensorVariable

Shape = tuple[int | None, ...]
Size = int | tuple[tuple[Any, int], ...] | None
"""A number, the (tensor, axis) pairs that broadcast to it at run time, or None for any size."""
Sizes = tuple[Size, ...]

_ELEMENTWISE = (Elemwise, DimShuffle, CheckAndRaise)


def as_shape(shape: Any, what: str) -> Shape:
    """A user's shape, checked."""
    sizes = tuple(shape) if isinstance(shape, Iterable) else (-1,)
    if not all(n is None or (isinstance(n, numbers.Integral) and int(n) >= 0) for n in sizes):
        raise MessageError(f"Expected a tuple of sizes (or None) for {what}, got {shape!r}.")
    return tuple(None if n is None else int(n) for n in sizes)


def static(sizes: Iterable[Size]) -> Shape:
    """`sizes` with None for those that are known only at run time."""
    return tuple(size if isinstance(size, int) else None for size in sizes)


def may_agree(first: Shape, second: Shape) -> bool:
    """Whether two shapes can turn out equal."""
    pairs = zip(first, second)
    return len(first) == len(second) and all(a is None or b is None or a == b for a, b in pairs)


def merge(first: Sizes, second: Sizes) -> Sizes:
    """The better known of each pair of sizes that agree."""
    return tuple(b if a is None or isinstance(b, int) else a for a, b in zip(first, second))


def sizes_of(tensor: TensorVariable) -> Sizes:
    """The sizes of `tensor`, read from its leaves so that no elementwise table is stored."""
    return tuple(_size_of(tensor, axis) for axis in range(tensor.ndim))


def _size_of(tensor: TensorVariable, axis: int) -> Size:
    sources, stack, seen = [], [(tensor, axis)], set()
    while stack:
        variable, axis = source = stack.pop()
        size, node = variable.type.shape[axis], variable.owner
        if size == 1 or source in seen:
            continue
        if size is not None:
            return int(size)
        seen.add(source)
        if node is None or not isinstance(node.op, (*_ELEMENTWISE, CheckShape)):
            sources.append(source)
        elif isinstance(node.op, DimShuffle):
            stack.append((node.inputs[0], node.op.new_order[axis]))
        else:
            parents = node.inputs if isinstance(node.op, Elemwise) else node.inputs[:1]
            stack.extend((parent, axis) for parent in parents)
    return tuple(sources) or 1


def _mismatch(what: str, expected: Shape, found: Shape) -> MessageError:
    return MessageError(f"Expected shape {expected} for {what}, got {found}.")


class CheckShape(KernelOp):
    """Pass on the first input, once the sizes `found` prove to be those `expected`.

    Run-time sizes name their tensors by position among the inputs. JAX knows every shape while it
    traces, so this check raises there too.
    """

    __props__ = ("what", "found", "expected", "shape")
    view_map = {0: [0]}  # noqa: RUF012

    def __init__(self, what: str, found: Sizes, expected: Sizes, shape: Shape) -> None:
        self.what, self.found, self.expected, self.shape = what, found, expected, shape

    def __str__(self) -> str:
        return f"CheckShape{{{self.what}}}"

    def make_node(self, value: TensorVariable, *others: TensorVariable) -> Apply:
        return Apply(self, [value, *others], [TensorType(value.dtype, self.shape)()])

    def numpy_form(self, node: Apply) -> NodeFunction:
        passed = None

        def check(*values: Any) -> Any:
            nonlocal passed
            shapes = [value.shape for value in values]
            if shapes != passed:
                found, expected = _resolve(self.found, shapes), _resolve(self.expected, shapes)
                if not may_agree(found, expected):
                    raise _mismatch(self.what, expected, found)
                passed = shapes
            return values[0]

        return check

    jax_form = fastest_form = numpy_form

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[position == 0] for position in range(len(node.inputs))]

    def grad(self, inputs: Sequence[Any], output_grads: Sequence[Any]) -> list[Any]:
        return [*output_grads, *(DisconnectedType()() for _ in inputs[1:])]


def _resolve(sizes: Sizes, shapes: Sequence[tuple[int, ...]]) -> Shape:
    return tuple(
        next((shapes[i][axis] for i, axis in size if shapes[i][axis] != 1), 1)
        if isinstance(size, tuple)
        else size
        for size in sizes
    )


def _checked(
    value: TensorVariable, shape: Shape, found: Sizes, expected: Sizes, what: str
) -> TensorVariable:
    if not may_agree(static(found), static(expected)):
        raise _mismatch(what, static(expected), static(found))
    if all(b is None or a == b for a, b in zip(found, expected)):
        return value
    positions = {value: 0}

    def numbered(size: Size) -> Size:
        if not isinstance(size, tuple):
            return size
        return tuple((positions.setdefault(tensor, len(positions)), axis) for tensor, axis in size)

    op = CheckShape(what, tuple(map(numbered, found)), tuple(map(numbered, expected)), shape)
    return op(*positions)


def shape_guards(found: Sizes, expected: Sizes, what: str, dtype: str) -> list[TensorVariable]:
    """The zeros, none or one, that a result must add so as to check two shapes at run time."""
    zero = constant(0, dtype)
    checked = _checked(zero, (), found, expected, what)
    return [] if checked is zero else [checked]


def conform(tensor: TensorVariable, expected: Sizes, what: str) -> tuple[TensorVariable, Sizes]:
    """`tensor` checked to have the `expected` sizes, and the best that is known of them."""
    found = sizes_of(tensor)
    sizes = merge(expected, found)
    return _checked(tensor, static(sizes), found, expected, what), sizes


def conform_lazily(
    tensor: TensorVariable, expected: Sizes, what: str
) -> tuple[list[TensorVariable], Sizes]:
    """As `conform`, giving terms that sum to `tensor` and leave an elementwise graph fusable."""
    if tensor.owner is None or not isinstance(tensor.owner.op, _ELEMENTWISE):
        checked, sizes = conform(tensor, expected, what)
        return [checked], sizes
    found = sizes_of(tensor)
    return [tensor, *shape_guards(found, expected, what, tensor.dtype)], merge(expected, found)


def zeros(sizes: Sizes, dtype: str) -> TensorVariable:
    """Zeros of these sizes, with length 1 where a size is not static."""
    return constant(np.zeros([1 if size is None else size for size in static(sizes)], dtype))
