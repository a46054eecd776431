"""What a method is asked to solve: variables, factors, and the values of their inputs."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeVar

from aeppl_sigma.errors import ModelError, SigmaError
from aeppl_sigma.graph import Factor
from aeppl_sigma.inference.caches import Recent
from aeppl_sigma.inference.problem.observed import Observed
from aeppl_sigma.inference.problem.tables import Tables, at_rows, varies_by_row
from aeppl_sigma.model.ir import Model
from aeppl_sigma.model.reader import Source

import numpy as np

T = TypeVar("T")

_KEPT_PLANS = 8


class RowsDiffer(ModelError):
    """An engine asked for one table of a factor that has rows. `infer` then gives it each row."""

    def __init__(
        self, message: str = "This method takes one row of likelihoods. Use Auto()."
    ) -> None:
        super().__init__(message)


class TableProblem(NamedTuple):
    """A problem whose variables are finite and whose factors are tables.

    Attributes
    ----------
    tables
        The variables and factors, which all calls on one version of a graph share.
    values
        The present log values of each symbolic factor, ``(count or 1, *sizes)``.
    log_potential
        The sum of the potentials.
    inputs
        The user's, for the rules of their own nodes.
    """

    tables: Tables
    values: Mapping[Factor, np.ndarray]
    observed: Observed
    log_potential: float = 0.0
    inputs: Mapping[Any, Any] | None = None
    labels: Any = None

    def log_values(self, factor: Factor) -> np.ndarray:
        """The table ``(count or 1, *sizes)`` of a factor, at the present inputs."""
        given = factor.require_values()
        values = given if isinstance(given, np.ndarray) else self.values[factor]
        if varies_by_row(factor) and len(values) != 1:
            raise RowsDiffer
        return values[0] if varies_by_row(factor) else values

    def row(self, row: int) -> "TableProblem":
        """The problem with only this row of the evidence."""
        return self.rows(slice(row, row + 1))

    def rows(self, part: slice) -> "TableProblem":
        """The problem with only this `part` of the rows."""
        states = self.observed.states[part]
        observed = self.observed._replace(rows=len(states), states=states)
        return self._replace(values=at_rows(self.values, part), observed=observed)


class Planned(Protocol):
    """A plan, such as a `Design`, on a draft of a model (see `Model.draft`). Calls share it."""

    model: Model

    def is_stale(self, values: Sequence[Any]) -> bool:
        """True if the plan does not fit these values of the inputs."""


@dataclass(frozen=True, eq=False)
class ModelProblem:
    """A problem whose factors are the densities of an Aesara model.

    Attributes
    ----------
    source
        The user's variables and their names.
    model
        Their densities, for inputs of these shapes. Planning works on drafts, and never changes it.
    values
        An array for each of the model's inputs, which nobody else holds.
    labels
        The `Labels` of the variables' entries, if the call gave any. No engine reads them.
    """

    source: Source
    model: Model
    values: Sequence[Any]
    _cache: Recent[tuple[Hashable, Any]] = field(default_factory=lambda: Recent(_KEPT_PLANS))
    _plans: dict[Hashable, Planned] = field(default_factory=dict)
    _checked: dict[Hashable, int] = field(default_factory=dict)
    labels: Any = None

    def at(self, values: Sequence[Any]) -> "ModelProblem":
        """The problem for other values that `model` holds for. It shares the cached plans."""
        return ModelProblem(self.source, self.model, values, self._cache, labels=self.labels)

    def plan(self, key: Hashable, build: Callable[[], Planned]) -> Any:
        """The plan of this kind: a cached one that fits `values`, or else what `build` gives."""
        if key not in self._plans:
            _, plan = self._cache(
                lambda entry: entry[0] == key and not entry[1].is_stale(self.values),
                lambda: (key, build()),
            )
            self._plans[key], self._checked[key] = plan, len(plan.model.guards)
        return self._plans[key]

    def attempt(self, work: Callable[["ModelProblem"], T]) -> T:
        """The result of ``work(self)``; or of a second run on new plans, if a guard has failed.

        A cached plan gains guards when a new lookup is compiled on it. They hold for the values of
        the call that made the plan, and need not hold for `values`.
        """
        try:
            found = work(self)
        except (SigmaError, IndexError):
            if self._plans_fit():
                raise
        else:
            if self._plans_fit():
                return found
        return work(ModelProblem(self.source, self.model, self.values, labels=self.labels))

    def _plans_fit(self) -> bool:
        for key, plan in self._plans.items():
            if (count := len(plan.model.guards)) != self._checked[key]:
                if not plan.model.holds_for(self.values):
                    return False
                self._checked[key] = count
        return True

    def check_inputs(self) -> None:
        """Raise `ModelError` for inputs that are invalid whatever the latents and closed forms."""
        checks = [(name, check) for name, check in self.model.checks if not check.singular]
        replace(self.model, checks=checks).validate(self.values)


Problem = TableProblem | ModelProblem
