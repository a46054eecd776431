"""What a message holds, and how it is read."""

import math
from functools import cached_property
from typing import Any

from aeppl_sigma.backend.graphs import float_dtype
from aeppl_sigma.errors import MessageError
from aeppl_sigma.messages.message_type import MessageType
from aeppl_sigma.messages.sizes import Shape, Sizes, static, zeros
from aeppl_sigma.messages.tensors import fold
from aeppl_sigma.messages.weights import LogWeights, log_count
from aeppl_sigma.ops.normalize import Normalize
from aeppl_sigma.ops.zeros import one_sided

from aesara.graph.basic import Constant
from aesara.tensor.var import TensorVariable
from typing_extensions import Self

# A lattice of more cells stays a graph even if it is constant, so that it need not be stored.
_MOST_FOLDED_CELLS = 1 << 22

_NO_PARAMETER: dict[str, Any] = {"_param": (), "_parameter": None}
_NO_PARTICLES: dict[str, Any] = {
    "_sample": (),
    "_event": (),
    "_particles": (),
    "_densities": (),
    "_weights": LogWeights(),
}
PARAMETER_FIELDS, PARTICLE_FIELDS = tuple(_NO_PARAMETER), tuple(_NO_PARTICLES)
_FIELDS = ("type", "device", "attr", "_batch", *PARAMETER_FIELDS, *PARTICLE_FIELDS)


class Contents:
    """The fields of a `Message`, which never change once it is built."""

    type: MessageType
    device: str
    attr: dict[str, Any]
    _batch: Sizes
    _param: Sizes
    _sample: Sizes
    _event: Sizes
    _parameter: TensorVariable | None
    _particles: tuple[TensorVariable, ...]
    _densities: tuple[TensorVariable, ...]
    _weights: LogWeights

    def _fields(self, names: tuple[str, ...] = _FIELDS) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def _replace(self, **changes: Any) -> Self:
        result = object.__new__(type(self))
        result._assign(**{**self._fields(), **changes})
        return result

    def _assign(self, **fields: Any) -> None:
        """Take the fields that belong to the type, compute the constant ones, and check them."""
        vars(self).update({**_NO_PARAMETER, **_NO_PARTICLES, **fields}, attr=dict(fields["attr"]))
        if MessageType.Parameter not in self.type:
            vars(self).update(_NO_PARAMETER)
        if MessageType.Particles not in self.type:
            vars(self).update(_NO_PARTICLES)
        if self.device == "cpu":
            self._parameter = None if self._parameter is None else fold(self._parameter)
            self._particles = tuple(map(fold, self._particles))
            self._densities = tuple(map(fold, self._densities))
        if self._foldable:
            self._weights = self._weights.folded()
        self._weights.validate(len(self._batch))

    @property
    def _foldable(self) -> bool:
        shape: Any = self.b_shape + self.s_shape
        return self.device == "cpu" and None not in shape and math.prod(shape) <= _MOST_FOLDED_CELLS

    def _folded(self, tensor: TensorVariable) -> TensorVariable:
        """A view of the weights, as a constant if they are stored or few."""
        stored = all(isinstance(term, Constant) for term in self._weights.terms)
        folds = self._foldable or (stored and len(self._weights.terms) < 2)
        return one_sided(fold(tensor) if folds else tensor)

    def _normalized(self, log: bool) -> TensorVariable:
        weights = self._weights
        # A contraction over no axes computes a lazy table in the fused kernel.
        table = weights.contract(()) if len(weights.terms) > 1 else weights.terms[0]
        return self._folded(Normalize(len(self._batch), log)(table))

    def _require(self, msg_type: MessageType, method: str) -> None:
        if msg_type not in self.type:
            raise MessageError(
                f"Expected a {msg_type.name} or Both message for {method}, got {self.type.name}."
            )

    def _require_particles(self, method: str) -> None:
        self._require(MessageType.Particles, method)
        if not self._particles:
            raise MessageError(f"Expected particles for {method}, got an identity without any.")

    def _on_lattice(self, values: TensorVariable, j: int) -> TensorVariable:
        """One number for each particle of variable `j`, broadcastable against the weights."""
        batch = range(len(self._batch)) if values.ndim > 1 else ["x"] * len(self._batch)
        sample = [values.ndim - 1 if k == j else "x" for k in range(self.num_rvs)]
        return values.dimshuffle(*batch, *sample)

    @property
    def b_shape(self) -> Shape:
        """The batch shape."""
        return static(self._batch)

    @property
    def p_shape(self) -> Shape:
        """The parameter shape."""
        return static(self._param)

    @property
    def s_shape(self) -> Shape:
        """The number of particles of each random variable."""
        return static(self._sample)

    @property
    def e_shape(self) -> Shape:
        """The event size of each random variable."""
        return static(self._event)

    @property
    def shape(self) -> tuple[Shape, Shape, Shape, Shape]:
        """``(batch_shape, param_shape, sample_shape, event_shape)``."""
        return self.b_shape, self.p_shape, self.s_shape, self.e_shape

    def size(self) -> tuple[Shape, Shape, Shape, Shape]:
        """The same as `shape`."""
        return self.shape

    @property
    def num_rvs(self) -> int:
        """The number of random variables that have particles."""
        return len(self._particles)

    @property
    def isid(self) -> bool:
        """Whether every component is the identity: the int 0 or 1, not a tensor of them."""
        defined = self.type is not MessageType.Undefined
        return defined and self._parameter is None and not self._weights

    @property
    def parameter(self) -> Any:
        """A tensor of shape ``b_shape + p_shape``, or 0 for the identity."""
        return 0 if self._parameter is None else self._parameter

    @property
    def particles(self) -> list[TensorVariable] | None:
        """For each random variable a tensor ``(sample, event)``, perhaps after the batch axes."""
        return list(self._particles) or None

    @property
    def log_densities(self) -> list[TensorVariable] | None:
        """For each random variable, the log sampling density of its particles."""
        return list(self._densities) or None

    @cached_property
    def log_weight(self) -> Any:
        """The log of `weight`, or 0 for the identity."""
        return self._normalized(log=True) if self._weights else 0

    @cached_property
    def weight(self) -> Any:
        """Shape ``b_shape + s_shape``, summing to 1 in each batch entry; 1 for the identity."""
        return self._normalized(log=False) if self._weights else 1

    @cached_property
    def unnormalized_log_weight(self) -> Any:
        """`log_weight` plus `log_scale`, with no normaliser and no check; 0 for the identity."""
        return self._folded(self._weights.total) if self._weights else 0

    @cached_property
    def log_scale(self) -> Any:
        """For each batch entry, the log of the sum of its unnormalised weights.

        It is 0 for a message without particles.
        """
        if not self._particles:
            return 0
        if self._weights:
            log_sum = self._weights.log_sum(len(self._batch))
        else:
            log_sum = log_count(self._sample) + zeros(self._batch, float_dtype())
        offset = self._weights.offset
        return self._folded(log_sum if offset is None else log_sum + offset)
