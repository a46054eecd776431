"""What every exponential family provides."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, TypeAlias

from aeppl_sigma.backend.graphs import as_float

import aesara.tensor as at
import numpy as np
from aesara.tensor.var import TensorVariable

Tensor: TypeAlias = TensorVariable


class Family(ABC):
    """Densities ``exp(eta · statistics(x) - log_normalizer(eta))``.

    Natural parameters `eta` have shape ``(..., P)`` and events `x` shape ``(..., E)``, where E is
    1 for a scalar. Leading axes broadcast. Every method but `draw` builds a differentiable graph,
    and none checks its arguments: `is_proper` says where the results mean something.
    """

    name: ClassVar[str]
    parameter_names: ClassVar[tuple[str, ...]]
    parameter_ndims: ClassVar[tuple[int, ...]]
    """For each usual parameter, the number of its axes that are not batch axes."""

    @abstractmethod
    def event_size(self, size: int | None) -> int | None:
        """E for natural parameters of length `size`, or 0 if the family has none so long."""

    @abstractmethod
    def natural(self, *parameters: Tensor) -> Tensor:
        """The natural parameters for the usual ones."""

    @abstractmethod
    def parameters(self, eta: Tensor) -> tuple[Tensor, ...]:
        """The usual parameters, in the order of `parameter_names`."""

    @abstractmethod
    def is_proper(self, eta: Tensor) -> Tensor:
        """Where the density can be normalised. Shape ``(...)``."""

    @abstractmethod
    def log_normalizer(self, eta: Tensor) -> Tensor:
        """The log integral of ``exp(eta · statistics(x))``. Shape ``(...)``."""

    @abstractmethod
    def statistics(self, x: Tensor, size: int | None = None) -> Tensor:
        """The sufficient statistics, ``(..., P)``. Only the categorical needs P as `size`."""

    @abstractmethod
    def log_density(self, eta: Tensor, x: Tensor) -> Tensor:
        """Shape ``(...)``, and ``-inf`` off the support."""

    @abstractmethod
    def moments(self, eta: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance of each coordinate, both ``(..., E)``."""

    @abstractmethod
    def match(self, x: Tensor, weight: Tensor, size: int | None = None) -> Tensor:
        """The member with the moments of particles ``(..., K, E)`` weighted by ``(..., K)``."""

    @abstractmethod
    def draw(self, rng: np.random.Generator, n: int, *parameters: np.ndarray) -> np.ndarray:
        """`n` draws for the values of the usual parameters. Shape ``(n, ..., E)``."""

    def states(self, size: int | None) -> range | None:
        """Every event, if they are finitely many, for natural parameters of length `size`."""
        return None

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(self.parameter_names)})"


def stack(*columns: Any) -> Tensor:
    """Tensors broadcast against each other, along a new last axis."""
    units = np.eye(len(columns), dtype=bool)
    terms = (at.switch(unit, c[..., None], as_float(0)) for unit, c in zip(units, columns))
    return at.add(*terms)


def weighted_moments(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance ``(..., E)`` of particles ``(..., K, E)`` with weights ``(..., K)``."""
    weight = weight[..., None]
    mean = (weight * x).sum(-2)
    return mean, (weight * at.square(x - mean[..., None, :])).sum(-2)


def is_finite(x: Tensor) -> Tensor:
    """Where `x` is neither infinite nor NaN."""
    return at.lt(at.abs(x), np.inf)
