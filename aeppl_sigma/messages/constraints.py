"""The ranges that a random variable's values may have.

Constraints are compared and hashed by value. A continuous one selects the `transform` onto the
real line, and a finite one its `states`.

Examples
--------
>>> integer_interval(1, 3).states
range(1, 4)
>>> unit_interval == interval(0, 1), positive.check([-1.0, 2.0]).tolist()
(True, [False, True])
"""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.errors import MessageError

import numpy as np
from aeppl.transforms import IntervalTransform, RVTransform, SimplexTransform

__all__ = [
    "Constraint",
    "boolean",
    "greater_than",
    "integer_interval",
    "intersection",
    "interval",
    "less_than",
    "nonnegative",
    "nonnegative_integer",
    "positive",
    "positive_integer",
    "real",
    "simplex",
    "unit_interval",
]


class Constraint(ABC):
    """A range of values."""

    @abstractmethod
    def check(self, value: Any) -> np.ndarray:
        """Whether each event in `value` is in the range."""

    @property
    def states(self) -> range | None:
        """Every value, if they are finitely many."""
        return None

    @property
    def transform(self) -> RVTransform | None:
        """The map of a bounded continuous range onto unconstrained values."""
        return None


@dataclass(frozen=True)
class Interval(Constraint):
    """The finite real numbers between two bounds, which are themselves excluded if `open`."""

    lower: float
    upper: float
    open: bool = False

    def __post_init__(self) -> None:
        real_bounds = isinstance(self.lower, numbers.Real) and isinstance(self.upper, numbers.Real)
        if not (real_bounds and self.lower < self.upper):
            raise MessageError(
                f"Expected two numbers with lower < upper, got {self.lower!r} and {self.upper!r}."
            )

    def check(self, value: Any) -> np.ndarray:
        value = np.asarray(value)
        below = np.less if self.open else np.less_equal
        return np.isfinite(value) & below(self.lower, value) & below(value, self.upper)

    @property
    def transform(self) -> RVTransform | None:
        bounds = [as_float(b) if math.isfinite(b) else None for b in (self.lower, self.upper)]
        if all(bound is None for bound in bounds):
            return None
        return IntervalTransform(lambda *inputs: bounds)


@dataclass(frozen=True)
class IntegerInterval(Constraint):
    """The whole numbers between two bounds, both included."""

    lower: float
    upper: float

    def __post_init__(self) -> None:
        whole = all(
            isinstance(bound, numbers.Real) and np.floor(bound) == bound
            for bound in (self.lower, self.upper)
        )
        if not (whole and self.lower <= self.upper):
            raise MessageError(
                "Expected two whole numbers with lower <= upper, "
                f"got {self.lower!r} and {self.upper!r}."
            )

    def check(self, value: Any) -> np.ndarray:
        value = np.asarray(value, float)
        whole = np.isfinite(value) & (np.floor(value) == value)
        return whole & (self.lower <= value) & (value <= self.upper)

    @property
    def states(self) -> range | None:
        if math.isfinite(self.upper - self.lower):
            return range(int(self.lower), int(self.upper) + 1)
        return None


@dataclass(frozen=True)
class Simplex(Constraint):
    """Vectors of non-negative numbers that sum to 1."""

    def check(self, value: Any) -> np.ndarray:
        value = np.asarray(value)
        return (value >= 0).all(-1) & (np.abs(value.sum(-1) - 1) < 1e-6)

    @property
    def transform(self) -> RVTransform:
        return SimplexTransform()


def interval(lower: float, upper: float) -> Constraint:
    """The real numbers from `lower` to `upper`, both included."""
    return Interval(lower, upper)


def greater_than(lower: float) -> Constraint:
    """The real numbers above `lower`."""
    return Interval(lower, math.inf, open=True)


def less_than(upper: float) -> Constraint:
    """The real numbers below `upper`."""
    return Interval(-math.inf, upper, open=True)


def integer_interval(lower: int, upper: int) -> Constraint:
    """The whole numbers from `lower` to `upper`, both included."""
    return IntegerInterval(lower, upper)


real = interval(-math.inf, math.inf)
positive = greater_than(0)
nonnegative = interval(0, math.inf)
unit_interval = interval(0, 1)
simplex = Simplex()
boolean = integer_interval(0, 1)
nonnegative_integer = IntegerInterval(0, math.inf)
positive_integer = IntegerInterval(1, math.inf)


def intersection(constraints: Iterable[Constraint]) -> Constraint:
    """The one constraint with the states or the transform of all of `constraints` together."""
    parts = set(constraints)
    if len(parts) == 1:
        return parts.pop()
    ranges = [part for part in parts if isinstance(part, Interval | IntegerInterval)]
    lower = max((part.lower for part in ranges), default=-math.inf)
    upper = min((part.upper for part in ranges), default=math.inf)
    whole = any(isinstance(part, IntegerInterval) for part in ranges)
    if len(ranges) < len(parts):
        others = parts.difference(ranges)
        if others == {simplex} and lower <= 0 and upper >= 1 and not whole:
            return simplex
        raise MessageError(f"Expected constraints that can be combined, got {parts}.")
    if not whole:
        return Interval(lower, upper, any(not p.check([lower, upper]).all() for p in ranges))
    lower, upper = float(np.ceil(lower)), float(np.floor(upper))
    lower += not all(part.check(lower) for part in ranges)
    upper -= not all(part.check(upper) for part in ranges)
    return IntegerInterval(lower, upper)
