"""What the engine needs to know about a conditional distribution."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from aesara.tensor.var import TensorVariable


@dataclass(frozen=True, eq=False)
class Support:
    """Where a law has mass.

    Attributes
    ----------
    kind
        ``"integer"``: whole numbers between the bounds, both included. ``"real"``: a density
        between the bounds. ``"simplex"``: along the last axis. ``"other"``: it can be observed
        and drawn, but has no lattice of its own (a censored variable, say).
    lower, upper
        Expressions that broadcast to the value's shape, or None where there is no bound.
    """

    kind: Literal["integer", "real", "simplex", "other"]
    lower: TensorVariable | None = None
    upper: TensorVariable | None = None


@dataclass(frozen=True, eq=False)
class Check:
    """A boolean expression that is true everywhere for valid input, and what it demands."""

    holds: TensorVariable
    demand: str


class Law(ABC):
    """A distribution whose parameters are Aesara expressions without random variables.

    All methods but `draw` build graphs. Each works entry by entry, broadcasting the parameters
    against the value from the right, and asks for no run-time shape but that of an event axis.
    So a law stays right when its parameters gain leading axes.

    Attributes
    ----------
    family : str
        The `RandomVariable`'s name, such as ``"normal"``, or the kind of composite.
    params : tuple of TensorVariable
        Every expression that the law depends on. For a plain family, those of the Op in order.
    param_ndims : tuple of int
        For each parameter, how many of its last axes belong to one event.
    event_ndim : int
        How many last axes of a value make one event.
    """

    family: str
    params: tuple[TensorVariable, ...]
    param_ndims: tuple[int, ...]
    event_ndim: int

    @abstractmethod
    def with_params(self, params: tuple[TensorVariable, ...]) -> "Law":
        """The same law on other expressions."""

    @abstractmethod
    def log_density(self, value: TensorVariable) -> TensorVariable:
        """One log density for each event: ``-inf`` off the support or for invalid parameters."""

    @abstractmethod
    def checks(self) -> list[Check]:
        """What the parameters must satisfy."""

    @abstractmethod
    def support(self) -> Support:
        """Where the law has mass."""

    @abstractmethod
    def from_free(self, free: TensorVariable) -> tuple[TensorVariable, TensorVariable]:
        """The value for unconstrained coordinates, and their log density, Jacobian included.

        `free` has the value's shape, with a last axis one shorter for a simplex.
        """

    @abstractmethod
    def guess(self) -> tuple[TensorVariable, TensorVariable]:
        """A rough, always finite centre and spread: of the free coordinates, or of a count."""

    def moments(self) -> tuple[TensorVariable, TensorVariable] | None:
        """Each entry's mean and variance, where known: ``inf`` or NaN where they do not exist."""
        return None

    @abstractmethod
    def draw(self, rng: np.random.Generator, params: list[Any], shape: tuple[int, ...]) -> Any:
        """An array of `shape`, event axes included, for the values `params` of the parameters."""
