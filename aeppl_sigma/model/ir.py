"""A model as the engine sees it: densities of placeholders, for one set of shapes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from aeppl_sigma.backend.evaluator import evaluate
from aeppl_sigma.model.laws.base import Check, Law

import numpy as np
from aesara.graph.basic import Variable
from aesara.tensor.var import TensorVariable


class Examples:
    """One value for every expression of a model: the inputs' own, and a valid one for each latent.

    Aesara's static shapes are incomplete, so this is where shapes come from.
    """

    def __init__(self, values: Mapping[Variable, Any]) -> None:
        self.values = dict(values)

    def value(self, variable: Variable) -> Any:
        """The example value of any expression of the known variables."""
        if variable in self.values:
            return self.values[variable]
        return evaluate([variable], self.values)[0]

    def shape(self, variable: Variable) -> tuple[int, ...]:
        """Its shape."""
        static = getattr(variable.type, "shape", ())
        return static if None not in static else np.shape(self.value(variable))


@dataclass(frozen=True, eq=False)
class Site:
    """One random variable: its value has the density `law`.

    Attributes
    ----------
    name
        Unique in the model.
    law
        Its parameters are expressions of the model's inputs and latents. In a chain they also
        depend on this site's own latent, through shifted slices.
    value
        The latent; or the data; or the data with the latent set into their gaps.
    latent
        The placeholder, of static shape, for what is unknown here. None if nothing is.
    observed
        Whether there are data.
    mask
        For data with gaps that no other site depends on: true where `value` holds a datum, in
        its shape. The gaps then hold a harmless filler, and there is no latent.
    time_axis
        For a chain, the axis of `value` along which it runs.
    """

    name: str
    law: Law
    value: TensorVariable
    latent: TensorVariable | None
    observed: bool = False
    mask: np.ndarray | None = None
    time_axis: int | None = None


@dataclass(frozen=True, eq=False)
class Term:
    """A tensor whose sum is added to the log joint density."""

    name: str
    log_values: TensorVariable


@dataclass(eq=False)
class Model:
    """A joint density, in graphs that hold no random variable, no RNG and no scan over any.

    Every index and size in those graphs is a constant or depends on latents.

    Attributes
    ----------
    inputs
        The placeholders of everything that may change between calls: data, symbolic inputs and
        shared variables.
    sites
        Parents first, except within coupled chains.
    terms
        The potentials, and what closed forms leave behind.
    guards
        Expressions of `inputs` that fix the structure (indices, sizes, gaps), with the values
        that they had. The model holds for all inputs of the same shapes that reproduce these.
    checks
        What parameters and data must satisfy, each with the name of the variable concerned.
    """

    inputs: list[TensorVariable]
    sites: list[Site]
    terms: list[Term]
    examples: Examples
    guards: list[tuple[TensorVariable, np.ndarray]] = field(default_factory=list)
    checks: list[tuple[str, Check]] = field(default_factory=list)


Batched = Callable[[Sequence[TensorVariable]], list[np.ndarray]]
"""Evaluates expressions at each of n joint draws: arrays with a leading axis of n, or of 1."""


class Conditional(ABC):
    """The closed-form law of latents that were summed out, given the data and the other latents.

    Attributes
    ----------
    sites
        The sites of those latents.
    how
        For the plan, such as ``"Gaussian elimination"``.
    """

    sites: tuple[Site, ...]
    how: str

    @abstractmethod
    def moments(self, expression: TensorVariable) -> tuple[TensorVariable, TensorVariable] | None:
        """The mean and variance of each entry of `expression`, free of these latents.

        None if there is no closed form for that expression.
        """

    def law_of(self, expression: TensorVariable) -> Law | None:
        """The law of each entry of `expression`, free of these latents, if it is a known one."""
        return None

    def filtered(self, expression: TensorVariable) -> tuple[TensorVariable, TensorVariable] | None:
        """As `moments`, but at each step of a chain given the data up to that step."""
        return None

    @abstractmethod
    def draw(self, given: Batched, n: int, rng: np.random.Generator) -> dict[Variable, np.ndarray]:
        """For each latent, an array of `n` draws: one for each joint draw of the other latents."""
