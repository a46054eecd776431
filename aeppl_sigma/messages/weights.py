"""Unnormalised log weights, kept as a sum that a contraction can fuse."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.backend.shapes import padded
from aeppl_sigma.errors import MessageError
from aeppl_sigma.messages.sizes import Sizes
from aeppl_sigma.messages.tensors import fold
from aeppl_sigma.ops import log_contract
from aeppl_sigma.ops.normalize import INVALID_WEIGHTS

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Constant
from aesara.raise_op import CheckAndRaise
from aesara.tensor.var import TensorVariable

_MOST_TERMS = 8


@dataclass(frozen=True)
class LogWeights:
    """The sum of `terms` and `offset`. Without terms, the identity.

    Attributes
    ----------
    terms : tuple of tensors
        Each has every batch and sample axis, or none. Together they broadcast to the full shape.
    offset : tensor or None
        A scalar, or one number for each batch entry. Normalised weights never compute it.
    """

    terms: tuple[TensorVariable, ...] = ()
    offset: TensorVariable | None = None

    def __bool__(self) -> bool:
        return bool(self.terms)

    def __add__(self, other: "LogWeights") -> "LogWeights":
        total = LogWeights(self.terms + other.terms, self.offset).shifted(other.offset)
        return total.map(lambda x: x) if len(total.terms) > _MOST_TERMS else total

    def shifted(self, offset: TensorVariable | None) -> "LogWeights":
        """With `offset` added."""
        if offset is None:
            return self
        return LogWeights(self.terms, offset if self.offset is None else self.offset + offset)

    @property
    def ndim(self) -> int:
        """The number of batch and sample axes."""
        return max(term.ndim for term in self.terms)

    @property
    def relative(self) -> TensorVariable:
        """The log weights without their offset."""
        return at.add(*self.terms) if len(self.terms) > 1 else self.terms[0]

    @property
    def total(self) -> TensorVariable:
        """The log weights."""
        if self.offset is None:
            return self.relative
        return self.relative + padded(self.offset, 0, self.ndim - self.offset.ndim)

    def map(self, function: Callable[[TensorVariable], TensorVariable]) -> "LogWeights":
        """`function` of the log weights, which must commute with adding the offset."""
        return LogWeights((function(self.relative),), self.offset) if self else self

    def contract(self, axes: Sequence[int], plate_axes: Sequence[int] = ()) -> TensorVariable:
        """Without the offset: multiplied along `plate_axes`, and summed along `axes`."""
        operands = [padded(term, 0, self.ndim - term.ndim) for term in self.terms]
        return log_contract(operands, tuple(axes), plate_axes=tuple(plate_axes))

    def sum_out(self, axis: int) -> "LogWeights":
        """The weights summed along `axis`."""
        return LogWeights((self.contract([axis]),), self.offset)

    def log_sum(self, n_batch: int) -> TensorVariable:
        """The log of each batch entry's sum without the offset, checked to be finite."""
        log_sum = self.contract(range(n_batch, self.ndim))
        finite = at.all(at.lt(at.abs(log_sum), np.inf))
        return CheckAndRaise(MessageError, INVALID_WEIGHTS)(log_sum, finite)

    def folded(self) -> "LogWeights":
        """With everything computed that depends on constants alone."""
        terms = tuple(map(fold, self.terms))
        if len(terms) > 1 and all(isinstance(term, Constant) for term in terms):
            terms = (fold(at.add(*terms)),)
        return LogWeights(terms, None if self.offset is None else fold(self.offset))

    def validate(self, n_batch: int) -> None:
        """Raise now if the weights are one constant that cannot be normalised."""
        if len(self.terms) == 1 and isinstance(self.terms[0], Constant):
            values = self.terms[0].data
            if values.size and np.isfinite([values.min(), values.max()]).all():
                return
            largest = values.max(tuple(range(n_batch, values.ndim)), initial=-np.inf)
            if not np.isfinite(largest).all():
                raise MessageError(INVALID_WEIGHTS)


def power(log_weight: TensorVariable, exponent: TensorVariable) -> TensorVariable:
    """``exponent * log_weight``, where 0 to the power 0 is 1 and to a negative power NaN."""
    zero = at.eq(log_weight, -np.inf)
    otherwise = at.switch(at.eq(exponent, 0), as_float(0), as_float(np.nan))
    of_zero = at.switch(exponent > 0, as_float(-np.inf), otherwise)
    return at.switch(zero, of_zero, exponent * at.switch(zero, as_float(0), log_weight))


def log_count(sizes: Sizes) -> TensorVariable:
    """The log of the number of cells along axes of these sizes."""
    count = as_float(math.prod(size for size in sizes if isinstance(size, int)))
    for size in sizes:
        if isinstance(size, tuple):
            lengths = (as_float(tensor.shape[axis]) for tensor, axis in size)
            count = count * reduce(at.maximum, lengths)
    return fold(at.log(count))
