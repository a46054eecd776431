"""What the laws that are built on other laws share."""

from collections.abc import Sequence
from typing import Any

from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.model.laws.base import Check, Law
from aeppl_sigma.model.laws.free import Pair, finite_guess, guess_within

from aesara.tensor.var import TensorVariable as Tensor
from typing_extensions import Self


class Composite(Law):
    """A law of `parts` and of `operands`, which are further parameters.

    `params` holds the parameters of each part in turn, and then the operands.
    """

    def __init__(
        self, parts: Sequence[Law], operands: Sequence[Any] = (), operand_ndim: int = 0
    ) -> None:
        self.parts, self.operands = tuple(parts), tuple(operands)
        self.event_ndim, self.discrete = parts[0].event_ndim, all(part.discrete for part in parts)
        self.params = (*(param for part in parts for param in part.params), *operands)
        own = [min(operand_ndim, operand.ndim) for operand in operands]
        self.param_ndims = (*(ndim for part in parts for ndim in part.param_ndims), *own)

    @property
    def base(self) -> Law:
        """The first part, which is often the only one."""
        return self.parts[0]

    def split(self, params: Sequence[Any]) -> tuple[list[list[Any]], list[Any]]:
        """Something for each of `params`, as a list for each part and a list for the operands."""
        rest = iter(params)
        return [[next(rest) for _ in part.params] for part in self.parts], list(rest)

    def with_params(self, params: tuple[Tensor, ...]) -> Self:
        groups, operands = self.split(params)
        law = super().with_params(params)
        law.operands = tuple(operands)
        law.parts = tuple(part.with_params(tuple(own)) for part, own in zip(self.parts, groups))
        return law

    def checks(self) -> list[Check]:
        return [check for part in self.parts for check in part.checks()]

    def guess(self) -> Pair:
        return rough_bump(self.base)

    def guess_from(self, centre: Tensor, spread: Tensor) -> Pair:
        """The guess for a rough centre and spread of the value."""
        support = self.support()
        if support.kind == "real":
            return guess_within(centre, spread, support.lower, support.upper)
        return finite_guess(centre, spread)


def rough_bump(law: Law) -> Pair:
    """A rough centre and spread of the value itself, not of its free coordinates."""
    centre, spread = law.guess()
    if law.support().kind != "real":
        return centre, spread
    # A local derivative: a whole wide spread would reach absurd values through an exponential.
    step = spread / (1 + spread)
    low, middle, high = (law.from_free(centre + side * step)[0] for side in (-1, 0, 1))
    return finite_guess(middle, abs(high - low) * as_float(0.5) * (1 + spread))
