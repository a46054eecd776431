"""Copies of random variables that aeppl leaves alone."""

from collections.abc import Sequence
from typing import Any

from aeppl_sigma.ops.kernel_op import PassThrough

from aeppl.abstract import UnmeasurableVariable, assign_custom_measurable_outputs
from aesara.gradient import grad_undefined
from aesara.graph.basic import Apply, Variable
from aesara.tensor.random.op import RandomVariable


class Forwarding(PassThrough):
    """Passes on a draw, its first input."""

    default_output = 0
    forwards_first_input = True

    def grad(self, inputs: Sequence[Variable], gradients: Any) -> list[Any]:
        return [grad_undefined(self, i, x, "It is a random draw.") for i, x in enumerate(inputs)]


class Veil(Forwarding):
    """Stands between an unmeasurable variable and its readers.

    aeppl's rewrites would still try to make mixtures and transforms of it, and fail on some.
    """

    __props__ = ()


def unmeasurable(op: RandomVariable) -> RandomVariable:
    """`op` as an ``Unmeasurable...`` Op, which stays one when it is pickled."""
    if isinstance(op, UnmeasurableVariable):
        return op
    hidden = assign_custom_measurable_outputs(Apply(op, [], [])).op
    # The class is new and ours. Its registration with aeppl would not travel in a pickle.
    type(hidden).__reduce_ex__ = _through_factory  # type: ignore[method-assign, assignment]
    hidden.copy_of = op  # by this, reading a model finds the user's variable in its copy
    return hidden


def _through_factory(op: RandomVariable, protocol: Any) -> tuple[Any, ...]:
    # Aesara's rewrites make further instances of the class, such as one that works in place.
    plain = object.__new__(type(type(op).id_obj[0]))
    vars(plain).update((name, x) for name, x in vars(op).items() if name != "copy_of")
    return unmeasurable, (plain,)
