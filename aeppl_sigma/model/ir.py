"""A model as the engine sees it: densities of placeholders, for one set of shapes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from aeppl_sigma.backend.evaluator import Evaluator, evaluate, toposort
from aeppl_sigma.backend.graphs import leaves
from aeppl_sigma.backend.walks import dependents
from aeppl_sigma.errors import ModelError
from aeppl_sigma.model.laws.base import Check, Law

import numpy as np
from aesara.graph.basic import Constant, Variable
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
        For independent events with gaps: true where `value` holds a datum, in its shape. The gaps
        then hold a harmless filler and have no density here. They are a site of their own.
    time_axis
        For a chain, the axis of `value` along which it runs.
    gaps
        For data that have a latent: the index for which ``value[gaps]`` is that latent.
    checked
        False if it only completes a variable that another site has the density and checks of.
    data
        The data as they were given, rearranged to the shape of `value`.
    copies
        If identical entries were merged, how many each stands for, in a flat vector.
    sampled
        The states of a finite latent that is not summed. It has coordinates, like a continuous one.
    """

    name: str
    law: Law
    value: TensorVariable
    latent: TensorVariable | None
    observed: bool = False
    mask: np.ndarray | None = None
    time_axis: int | None = None
    gaps: tuple[np.ndarray, ...] | None = None
    checked: bool = True
    data: TensorVariable | None = None
    copies: TensorVariable | None = None
    sampled: range = range(0)

    @cached_property
    def kind(self) -> str:
        """The kind of its law's support, which takes building a graph to find."""
        return self.law.support().kind


@dataclass(frozen=True, eq=False)
class Term:
    """A tensor whose sum is added to the log joint density."""

    name: str
    log_values: TensorVariable


@dataclass(frozen=True, eq=False)
class State:
    """What a chain carries from step to step.

    Attributes
    ----------
    initial
        Its values before the first step, along a leading axis as long as the longest lag.
    taps
        The placeholder of its value at each lag.
    update
        Its value after a step.
    """

    initial: TensorVariable
    taps: dict[int, TensorVariable]
    update: TensorVariable


@dataclass(frozen=True, eq=False)
class StepDraw:
    """One step of a site: `variable` has `law`, and its values at all steps are `path`."""

    variable: TensorVariable
    law: Law
    path: TensorVariable


@dataclass(frozen=True, eq=False)
class Chain:
    """One step of the sites that feed back into themselves, so that they can be drawn in order.

    Attributes
    ----------
    sequences
        For the placeholder of each further quantity that varies with the step, all its values.
    draws
        Parents first.
    """

    length: int
    sequences: dict[TensorVariable, TensorVariable]
    states: list[State]
    draws: list[StepDraw]


@dataclass(frozen=True, eq=False)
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
        A `draft` starts with none, and gains those that planning relies on.
    checks
        What parameters and data must satisfy, each with the name of the variable concerned.
    chains
        The sites of each scan again, as one step.
    translator
        What `translate` calls.
    unrounded
        What the user cast to float32 and was left as it is, each with the entries that the prior
        spreads over many floats. The posterior must do so too.
    cells
        The work of a row beyond what the graphs show, such as that of an Op on a cluster.
    """

    inputs: list[TensorVariable]
    sites: list[Site]
    terms: list[Term]
    examples: Examples
    guards: list[tuple[TensorVariable, np.ndarray]] = field(default_factory=list)
    checks: list[tuple[str, Check]] = field(default_factory=list)
    chains: list[Chain] = field(default_factory=list)
    translator: Callable[[Any], TensorVariable] | None = None
    unrounded: list[tuple[TensorVariable, np.ndarray]] = field(default_factory=list)
    cells: float = 0

    def __getstate__(self) -> Any:
        # With the nodes first and in order, pickling does not recurse over the graph's depth.
        own = [v for site in self.sites for v in (*site.law.params, site.value)]
        nodes = toposort([*own, *(term.log_values for term in self.terms)])
        return nodes, {entry.name: getattr(self, entry.name) for entry in fields(self)}

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state[1])

    def translate(self, variable: Variable | str) -> TensorVariable:
        """A variable of the user's graph, or its name, as an expression of inputs and latents.

        It may be any deterministic function of the model's variables, also a new one.
        """
        if self.translator is None:
            raise ModelError(f"This model was not read from a graph, so it has no {variable}.")
        return self.translator(variable)

    def draft(self, values: Sequence[Any]) -> "Model":
        """A copy to plan on, with `values` as its example inputs and with guards of its own."""
        known = self.examples.values
        if any(known[variable] is not value for variable, value in zip(self.inputs, values)):
            known = {v: x for v, x in known.items() if v.owner is None}
        examples = Examples(known | dict(zip(self.inputs, values)))
        return replace(self, examples=examples, guards=[])

    def holds_for(self, values: Sequence[Any]) -> bool:
        """Whether these values of `inputs` have the shapes and the structure that were read."""
        if any(np.shape(value) != v.type.shape for v, value in zip(self.inputs, values)):
            return False
        if not self.guards:
            return True
        if len(self._guard_values.outputs) != len(self.guards):
            del vars(self)["_guard_values"]
        try:
            found = self._guard_values(*values)
        except (IndexError, ValueError):
            return False  # a later guard may presume an earlier one
        return all(np.array_equal(new, old) for new, (_, old) in zip(found, self.guards))

    def validate(self, values: Sequence[Any]) -> None:
        """Raise `ModelError` if these values of `inputs` fail a check, whatever the latents."""
        checks, evaluator = self._input_checks
        for (name, check), holds in zip(checks, evaluator(*values)):
            if not holds.all():
                raise invalid(name, check, holds)

    @cached_property
    def _guard_values(self) -> Evaluator:
        return Evaluator(self.inputs, [guard for guard, _ in self.guards])

    @cached_property
    def _input_checks(self) -> tuple[list[tuple[str, Check]], Evaluator]:
        tests = [check.holds for _, check in self.checks]
        free = {v for v in leaves(tests) if not isinstance(v, Constant)} - set(self.inputs)
        unknown = dependents(toposort(tests), free | {site.latent for site in self.sites})
        checks = [(name, check) for name, check in self.checks if check.holds not in unknown]
        checks = [(name, check) for name, check in checks if not check.loose]
        return checks, Evaluator(self.inputs, [check.holds for _, check in checks])


def invalid(name: str, check: Check, holds: np.ndarray) -> ModelError:
    """The error for a check of the variable `name`, which came out as `holds`."""
    first = [int(i) for i in np.argwhere(~np.asarray(holds, bool))[0]] if holds.size > 1 else None
    where = f" (the first fault is at {first})" if first else ""
    return ModelError(f"Invalid value for {name!r}: {check.demand}{where}.")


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
    is_optional
        Whether the model still has a density without it, so that a lattice could take its place.
    cells
        The work of its term in one row, beyond what the sizes of its tensors suggest.
    """

    sites: tuple[Site, ...]
    how: str
    is_optional, cells = True, 0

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
