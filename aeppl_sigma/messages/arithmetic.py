"""Messages as a vector space, and the distances between them."""

import math
from typing import Any

from aeppl_sigma.backend.graphs import as_float, float_dtype
from aeppl_sigma.backend.shapes import padded
from aeppl_sigma.errors import MessageError
from aeppl_sigma.messages.booleans import Truth, all_of, equal, guards
from aeppl_sigma.messages.contents import PARAMETER_FIELDS, PARTICLE_FIELDS, Contents
from aeppl_sigma.messages.families import family_name
from aeppl_sigma.messages.message_type import MessageType
from aeppl_sigma.messages.sizes import Sizes, conform, merge, shape_guards
from aeppl_sigma.messages.tensors import as_tensor, fold
from aeppl_sigma.messages.weights import LogWeights, log_count, power

import aesara.tensor as at
from aesara.tensor.var import TensorVariable
from typing_extensions import Self

_OTHER_PARTICLES = (
    "Expected messages with the same particles and log densities, got different ones. "
    "Reweight one message's particles with the other's density first."
)


def require_message(value: Any, method: str) -> None:
    """Raise unless `value` is a message."""
    if not isinstance(value, Contents):
        raise MessageError(f"Expected a Message for {method}, got {type(value).__name__}.")


class Arithmetic(Contents):
    """The part of `Message` that combines and compares messages."""

    # NumPy then leaves ``array * message`` to us.
    __array_ufunc__ = None

    def __add__(self, other: Self) -> Self:
        """Add the parameters, and multiply the unnormalised weights.

        The result has the components that both messages have. An identity gives the other message.
        Weights are ratios Q/P, so the result encodes Q1·Q2/P: `product` gives Q1·Q2.
        """
        require_message(other, "+")
        if MessageType.Undefined in (self.type, other.type):
            raise MessageError("Expected messages with contents for +, got an Undefined one.")
        attr = {**self.attr, **other.attr}
        if self.isid and other.isid:
            fuller = max(self, other, key=lambda m: (m.type.value, m.num_rvs, len(m._batch)))
            return fuller._replace(type=self.type | other.type, attr=attr)
        if self.isid or other.isid:
            kept = other if self.isid else self
            return kept._replace(attr=attr) if self.attr or other.attr else kept
        msg_type = self.type & other.type
        if msg_type is MessageType.Undefined:
            raise MessageError(
                "Expected messages with a component in common for +, "
                f"got {self.type.name} and {other.type.name}."
            )
        batch, checks = self._common_batch(other)
        fields: dict[str, Any] = {}
        if MessageType.Parameter in msg_type:
            fields |= self._parameter_sum(other)
        if MessageType.Particles in msg_type:
            fields |= self._weight_product(other, checks)
        return self._replace(type=msg_type, attr=attr, _batch=batch, **fields)

    def __radd__(self, other: Any) -> Self:
        """Let `sum` start from 0."""
        return self if isinstance(other, int) and other == 0 else self + other

    def _common_batch(self, other: Self) -> tuple[Sizes, list[TensorVariable]]:
        checks = shape_guards(other._batch, self._batch, "the other batch", float_dtype())
        return merge(self._batch, other._batch), checks

    def _other_parameter(self, other: Self) -> tuple[TensorVariable, Sizes]:
        return conform(other._parameter, self._batch + self._param, "the other parameter")

    def _parameter_sum(self, other: Self) -> dict[str, Any]:
        if self._parameter is None or other._parameter is None:
            return (other if self._parameter is None else self)._fields(PARAMETER_FIELDS)
        families = [family_name(message.attr) for message in (self, other)]
        if all(families) and families[0] != families[1]:
            raise MessageError(f"Expected parameters of one family for +, got {families}.")
        addend, sizes = self._other_parameter(other)
        return {"_parameter": self._parameter + addend, "_param": sizes[-1:]}

    def _weight_product(self, other: Self, checks: list[TensorVariable]) -> dict[str, Any]:
        if not (self._weights and other._weights):
            fuller = max(self, other, key=lambda m: (bool(m._weights), m.num_rvs))
            return fuller._fields(PARTICLE_FIELDS)
        checks = checks + guards(self.same_particles_as(other), _OTHER_PARTICLES)
        return {
            **self._fields(PARTICLE_FIELDS),
            "_sample": merge(self._sample, other._sample),
            "_weights": self._weights + (other._weights + LogWeights(tuple(checks))),
        }

    def product(self, other: Self) -> Self:
        """The product of the densities, Q1·Q2: as ``+``, with 1/P counted once.

        If each `log_scale` estimates the log of its own density's integral, as after
        `event_reweight`, the result's estimates that of Q1·Q2. An identity gives the other message.
        """
        total = self + other
        if not (total._weights and self._weights and other._weights):
            return total
        terms = tuple(total._on_lattice(d, j) for j, d in enumerate(total._densities))
        return total._replace(_weights=total._weights + LogWeights(terms, log_count(total._sample)))

    def __mul__(self, other: Any) -> Self:
        """Scale the parameters, and raise the unnormalised weights to a power.

        `other` is one number, or a tensor of the batch shape.
        """
        if self.type is MessageType.Undefined:
            raise MessageError("Expected a message with contents for *, got an Undefined one.")
        scalar = as_tensor(other, "the scalar of *")
        if self.isid:
            return self
        if all(size == 1 for size in scalar.type.shape):
            scalar = scalar.dimshuffle(())
        else:
            scalar, _ = conform(scalar, self._batch, "the scalars of *")
        parameter, weights = self._parameter, self._weights
        if parameter is not None:
            # Natural parameters may be -inf, as the logs of zero probabilities.
            factor = padded(scalar, 0, parameter.ndim - scalar.ndim)
            vanishes = at.isinf(parameter) & at.eq(factor, 0)
            parameter = factor * at.switch(vanishes, as_float(0), parameter)
        if weights:
            term = power(weights.relative, fold(padded(scalar, 0, weights.ndim - scalar.ndim)))
            offset = None if weights.offset is None else scalar * weights.offset
            weights = LogWeights((term,), offset)
        return self._replace(_parameter=parameter, _weights=weights)

    def __iadd__(self, other: Self) -> Self:
        """``self + other``, as a new message."""
        return self + other

    __rmul__ = __imul__ = __mul__

    def same_particles_as(self, other: Self) -> Truth:
        """Whether both have particles, with equal values and log densities or identity weights.

        Returns
        -------
        bool or symbolic boolean
            The latter where the answer depends on symbolic or shared inputs.
        """
        require_message(other, "same_particles_as")
        if MessageType.Particles not in self.type & other.type:
            return False
        if not (self._weights and other._weights):
            return True
        if self.num_rvs != other.num_rvs:
            return False
        pairs = zip(self._particles + self._densities, other._particles + other._densities)
        return all_of(equal(mine, theirs) for mine, theirs in pairs)

    def _parameter_change(self, other: Self) -> TensorVariable | None:
        """The difference of the parameters, up to its sign. None if both are the identity."""
        if self._parameter is None or other._parameter is None:
            return other._parameter if self._parameter is None else self._parameter
        return difference(self._parameter, self._other_parameter(other)[0])

    def diff_param(self, other: Self) -> Any:
        """The batch average of the L2 distance between the parameters; 0 for two identities."""
        require_message(other, "diff_param")
        for message in (self, other):
            message._require(MessageType.Parameter, "diff_param")
        change = self._parameter_change(other)
        if change is None:
            return 0
        square = at.sum(change * change, -1)
        # The root has no derivative at 0, where the distance's smallest subgradient is 0.
        zero = at.eq(square, 0)
        distance = at.switch(zero, as_float(0), at.sqrt(at.switch(zero, as_float(1), square)))
        return fold(average(distance))

    def _weight_pair(self, other: Self, log: bool) -> tuple[TensorVariable, TensorVariable]:
        """Both normalised weights, where an identity is uniform over the other's particles."""
        if not other._weights:
            return other._weight_pair(self, log)[::-1]
        theirs = other.log_weight if log else other.weight
        if not self._weights:
            uniform = -log_count(other._sample)
            return at.zeros_like(theirs) + (uniform if log else at.exp(uniform)), theirs
        theirs, _ = conform(theirs, self._batch + self._sample, "the other weights")
        return self.log_weight if log else self.weight, theirs

    def diff_weight(self, other: Self) -> Any:
        """The mean absolute difference of the weights; 0 for two identities."""
        require_message(other, "diff_weight")
        for message in (self, other):
            message._require(MessageType.Particles, "diff_weight")
        checks = guards(self.same_particles_as(other), _OTHER_PARTICLES)
        if not (self._weights or other._weights):
            return 0
        mine, theirs = self._weight_pair(other, log=False)
        return fold(sum(checks, average(at.abs(mine - theirs))))


def average(tensor: TensorVariable) -> TensorVariable:
    """The mean of all entries, which is 0 if there are none."""
    count = math.prod((as_float(size) for size in tensor.shape), start=as_float(1))
    return tensor.sum() / at.maximum(count, 1)


def difference(first: TensorVariable, second: TensorVariable) -> TensorVariable:
    """``first - second``, which is 0 between equal infinities."""
    return at.switch(at.eq(first, second) & at.isinf(first), as_float(0), first - second)
