"""A model read for one set of shapes, with the plans that were made for it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from aeppl_sigma.backend.building import building
from aeppl_sigma.inference.lattice.planner import Design, design_for
from aeppl_sigma.inference.lattice.validity import Validity
from aeppl_sigma.inference.methods import Auto, Loopy, Method
from aeppl_sigma.model.forward import Forward
from aeppl_sigma.model.ir import Model

from aesara.graph.basic import Variable

_KEPT_DESIGNS = 4


class Specialised:
    """Keeps what depends on the structure of `model` alone, and nothing that depends on values."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._designs: dict[Any, tuple[Design, Validity]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model, "_designs": {}}

    @cached_property
    def forward(self) -> Forward:
        return Forward(self.model)

    @property
    def example_inputs(self) -> list[Any]:
        """The values that the model was read with."""
        return [self.model.examples.value(variable) for variable in self.model.inputs]

    def plan(
        self,
        values: Sequence[Any],
        method: Method,
        resolution: tuple[int, int],
        varying: Sequence[Variable] = (),
    ) -> tuple[Design, Validity]:
        """The design for `method`, and the checks that go with it."""
        kind = (
            replace(method, memory=None) if not isinstance(method, (Auto, Loopy)) else type(method)
        )
        key = (kind, method.memory, resolution, *varying)
        if key in self._designs and not self._designs[key][0].serves(values):
            del self._designs[key]
        if key not in self._designs:
            design = design_for(self.model, values, method, resolution, varying)
            if len(self._designs) == _KEPT_DESIGNS:
                del self._designs[next(iter(self._designs))]
            with building():
                self._designs[key] = design, Validity(design, method)
        for conditional in self._designs[key][0].core.conditionals:
            conditional.check_rounding(values)
        return self._designs[key]

    def check_inputs(self, values: Sequence[Any]) -> None:
        """Invalid parameters would mislead the planner. Closed forms may allow singular ones."""
        checks = [(name, check) for name, check in self.model.checks if not check.singular]
        replace(self.model, checks=checks).validate(values)

    def checked_plan(
        self,
        values: Sequence[Any],
        method: Method,
        resolution: tuple[int, int],
        varying: Sequence[Variable] = (),
    ) -> tuple[Design, Validity]:
        """As `plan`, once `values` have passed every check."""
        if not self._designs:
            self.check_inputs(values)
        design, validity = self.plan(values, method, resolution, varying)
        validity.check(values)
        return design, validity
