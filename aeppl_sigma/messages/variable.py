"""The variables that a message's dimensions stand for."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from aeppl_sigma.errors import MessageError
from aeppl_sigma.messages.constraints import Constraint, intersection

from aeppl.transforms import RVTransform


class VariableMetatype(Enum):
    """What kind of dimension a `Variable` stands for."""

    Indexing = 0
    Relational = 1
    Random = 2
    Parameter = 3


@dataclass(frozen=True, init=False)
class Variable:
    """A named dimension of a message. Two are equal when all their fields are.

    Parameters
    ----------
    name : str
    metatype : VariableMetatype
    size : int
        The size of the dimension.
    value_constraints : iterable of Constraint, optional
        The range of its values. Give it if and only if `metatype` is ``Random``.

    Examples
    --------
    >>> from aeppl_sigma.messages import constraints
    >>> die = Variable("die", VariableMetatype.Random, 1, [constraints.integer_interval(1, 6)])
    >>> die.states
    range(1, 7)
    """

    name: str
    metatype: VariableMetatype
    size: int
    constraints: frozenset[Constraint] | None

    def __init__(
        self,
        name: str,
        metatype: VariableMetatype,
        size: int,
        value_constraints: Iterable[Constraint] | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise MessageError(f"Expected a string as a variable's name, got {name!r}.")
        if not isinstance(metatype, VariableMetatype):
            raise MessageError(f"Expected a VariableMetatype for {name!r}, got {metatype!r}.")
        if not isinstance(size, numbers.Integral) or size < 0:
            raise MessageError(f"Expected a whole number as the size of {name!r}, got {size!r}.")
        if (metatype is VariableMetatype.Random) != (value_constraints is not None):
            raise MessageError(
                "Expected value_constraints for Random variables and for no others, got "
                f"{value_constraints!r} for the {metatype.name} variable {name!r}."
            )
        parts: Any = () if value_constraints is None else value_constraints
        parts = list(parts) if isinstance(parts, Iterable) else [parts]
        if not all(isinstance(part, Constraint) for part in parts):
            raise MessageError(f"Expected members of `constraints` for {name!r}, got {parts!r}.")
        constraints = None if value_constraints is None else frozenset(parts)
        vars(self).update(name=name, metatype=metatype, size=int(size), constraints=constraints)

    @property
    def states(self) -> range | None:
        """The values that the constraints allow, if they are finitely many."""
        return intersection(self.constraints or ()).states

    @property
    def transform(self) -> RVTransform | None:
        """The map onto unconstrained values, if the constraints bound a continuous range."""
        return intersection(self.constraints or ()).transform

    def __str__(self) -> str:
        return self.name
