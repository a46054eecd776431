"""Truth values that are a `bool` when they can be decided, and symbolic otherwise."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any, TypeAlias

from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.errors import MessageError
from aeppl_sigma.messages.sizes import CheckShape, may_agree
from aeppl_sigma.messages.tensors import fold
from aeppl_sigma.model.laws.patterns import Originals, is_same
from aeppl_sigma.ops.kernel_op import KernelOp

import aesara.tensor as at
import numpy as np
from aesara.gradient import DisconnectedType
from aesara.graph.basic import Apply, Constant, Variable
from aesara.raise_op import CheckAndRaise
from aesara.tensor.type import TensorType
from aesara.tensor.var import TensorVariable


class UndecidedError(MessageError, TypeError):
    """A symbolic boolean was asked for its truth."""


class SymbolicBoolean(TensorVariable):
    """A boolean scalar that refuses truth-testing, where Aesara's would be silently true."""

    def __bool__(self) -> bool:
        raise UndecidedError(
            "Expected a bool, got a symbolic boolean: it depends on symbolic or shared inputs. "
            "Make it an output of aesara.function, or call eval() on the messages first."
        )

    def __and__(self, other: Any) -> Any:
        return all_of([self, other])

    def __or__(self, other: Any) -> Any:
        return any_of([self, other])

    def __invert__(self) -> Any:
        return negation(self)

    __rand__, __ror__ = __and__, __or__

    def clone(self, **kwargs: Any) -> TensorVariable:
        # Aesara's rewrites work on clones, and do test variables for truth.
        clone = super().clone(**kwargs)
        clone.__class__ = TensorVariable
        return clone


Truth: TypeAlias = bool | TensorVariable


def decide(condition: TensorVariable) -> Truth:
    """A condition that we have just built, as a `bool` or else as a `SymbolicBoolean`."""
    condition = fold(condition)
    if isinstance(condition, Constant):
        return bool(condition.data)
    condition.__class__ = SymbolicBoolean
    return condition


def _combine(conditions: Iterable[Truth], decisive: bool, op: Any) -> Truth:
    undecided = []
    for condition in conditions:
        if isinstance(condition, Variable):
            undecided.append(condition)
        elif bool(condition) is decisive:
            return decisive
    if len(undecided) > 1:
        return decide(reduce(op, undecided))
    return undecided[0] if undecided else not decisive


def all_of(conditions: Iterable[Truth]) -> Truth:
    """Whether every condition holds."""
    return _combine(conditions, False, at.bitwise_and)


def any_of(conditions: Iterable[Truth]) -> Truth:
    """Whether some condition holds."""
    return _combine(conditions, True, at.bitwise_or)


def negation(condition: Truth) -> Truth:
    """Whether `condition` fails."""
    # Without a compiler, Aesara fuses `invert` into Python's ~, which makes True -2.
    return decide(at.eq(condition, 0)) if isinstance(condition, Variable) else not condition


def guards(condition: Truth, complaint: str) -> list[TensorVariable]:
    """Raise now, or give the zeros (none or one) that a result must add to raise when it runs."""
    if condition is False:
        raise MessageError(complaint)
    if condition is True:
        return []
    # The JAX linker drops checks. There the result becomes NaN instead of a wrong number.
    zero = at.switch(condition, as_float(0), as_float(np.nan))
    return [CheckAndRaise(MessageError, complaint)(zero, condition)]


class Equal(KernelOp):
    """Whether two arrays agree in values and shape, apart from leading axes that one lacks."""

    __props__ = ()

    def make_node(self, first: TensorVariable, second: TensorVariable) -> Apply:
        return Apply(self, [first, second], [TensorType("bool", ())()])

    def compute(self, xp: Any, a: Any, b: Any) -> Any:
        return (a == b).all() if _trailing_agree(a.shape, b.shape) else np.False_

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False], [False]]

    def grad(self, inputs: Sequence[Any], output_grads: Sequence[Any]) -> list[Any]:
        return [DisconnectedType()() for _ in inputs]


def _trailing_agree(first: tuple, second: tuple) -> bool:
    count = min(len(first), len(second))
    return may_agree(first[-count:], second[-count:])


def equal(first: TensorVariable, second: TensorVariable) -> Truth:
    """Whether two tensors have equal values. One may lack the other's leading axes."""
    if not _trailing_agree(first.type.shape, second.type.shape):
        return False
    if first is second or is_same(*map(Originals(CheckShape), (first, second))):
        return True
    return decide(Equal()(first, second))
