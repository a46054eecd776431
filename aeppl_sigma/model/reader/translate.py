"""The user's variables, also those made after the model was read, in the model's terms."""

from collections.abc import Sequence
from copy import copy
from typing import Any

from aeppl_sigma.backend.gaps import require_no_gaps
from aeppl_sigma.backend.numpy_ops import MATRIX_OPS
from aeppl_sigma.backend.walks import arguments, forgetting, maker, postorder
from aeppl_sigma.errors import ModelError
from aeppl_sigma.model.ir import Examples, Model
from aeppl_sigma.model.reader.builder import Builder, Kind, Tensor
from aeppl_sigma.model.reader.draws import Draws
from aeppl_sigma.model.reader.dtypes import data_resolve_float32
from aeppl_sigma.model.reader.flat import Loop, is_draw
from aeppl_sigma.model.reader.loops import Loops
from aeppl_sigma.model.reader.snapshot import Snapshot
from aeppl_sigma.model.reader.source import Source
from aeppl_sigma.model.reader.specialise import Specialiser

from aesara.compile.sharedvalue import SharedVariable
from aesara.graph.basic import Constant, Variable
from aesara.tensor.type import TensorType
from cachetools import FIFOCache

_REMEMBERED = 64


class Translator:
    """The callable behind `Model.translate`."""

    def __init__(
        self,
        source: Source,
        model: Model,
        draws: Draws,
        new: dict[Variable, Any],
        done: dict[Variable, Any],
    ) -> None:
        self._source, self._new, self._done, self._bindings = source, new, done, draws.bindings
        self._model = copy(model)  # without this translator, so that it pickles with no cycle
        self._values = dict(model.examples.values)
        self._kinds = {leaf: draws.builder.kinds[leaf] for leaf in self._values}
        ranges = draws.lookups.ranges.known
        self._ranges = {leaf: ranges[leaf] for leaf in self._values if leaf in ranges}
        self._laws = {site.latent: site.law for site in model.sites if site.latent is site.value}
        self._recent: FIFOCache[Variable, tuple[Tensor, Snapshot]] = FIFOCache(_REMEMBERED)

    def __call__(self, variable: Variable | str) -> Tensor:
        source = self._source
        if isinstance(variable, str):
            variable = source.find(variable)
        if not isinstance(getattr(variable, "type", None), TensorType):
            raise ModelError(f"Expected a variable of the model or its name, but got {variable!r}.")
        if variable in self._recent and not self._recent[variable][1].is_stale:
            return self._recent[variable][0]
        snapshot = Snapshot([variable], source.flatten.flat, source.free)
        with forgetting(*source.tables):
            (flat,) = source.flatten([variable])
            result = self._known([flat])[0] if flat in self._new else self._rebuild(flat)
        self._recent[variable] = result, snapshot
        return result

    def _known(self, variables: Sequence[Variable]) -> list[Tensor]:
        return self._bindings.resolve([self._new[v] for v in variables], self._done)

    def _rebuild(self, flat: Variable, always_round: bool = False) -> Tensor:
        builder = Builder(Examples(self._values))
        builder.kinds.update(self._kinds)
        specialiser = Specialiser(builder)
        specialiser.lookups.ranges.known.update(self._ranges)
        specialiser.rounding.laws.update(self._laws)
        specialiser.rounding.always = always_round
        reached = postorder([flat], lambda v: [] if v in self._new else arguments(v))
        old = [v for v in reached if v in self._new]
        new = dict(zip(old, self._known(old)))
        for variable in reached:
            if variable not in new:
                _require_inside(variable)
                if isinstance(variable, SharedVariable):
                    require_no_gaps(variable, value := variable.get_value())
                    new[variable] = builder.constant(value)
        loops = Loops(Draws(specialiser), {}, {}, set(), set())
        # A matrix may fail at the edge of a domain. That shows as NaN, and needs no check.
        specialiser.special = {Loop: loops.read} | dict.fromkeys(
            MATRIX_OPS, lambda node, inputs: builder.apply(node.op, inputs)
        )
        (result,) = specialiser.run([flat], new)
        unrounded = specialiser.rounding.unrounded
        if unrounded and builder.examples.value(data_resolve_float32(self._model, unrounded)):
            return self._rebuild(flat, always_round=True)
        message = (
            f"{flat.name or 'This expression'} has sizes, indices or assertions that the "
            "model was not read for. Pass it to `infer`, as a variable to report."
        )
        if builder.guards:
            raise ModelError(message)
        for _, check in builder.checks.values():
            if builder.kind(check.holds) == Kind.LATENT:
                result = builder.asserted(
                    result, check.holds, f"{message} One may fail: {check.demand}."
                )
        return result


def _require_inside(variable: Variable) -> None:
    op = maker(variable)
    if is_draw(variable) or (isinstance(op, Loop) and op.random):
        name = variable.name or getattr(op, "name", str(op))
        raise ModelError(
            f"The random variable {name!r} is not part of the model. "
            "Pass it to `infer`, as a variable to report."
        )
    if op is None and not isinstance(variable, (Constant, SharedVariable)):
        raise ModelError(f"The model has no input {variable}, so its value is unknown.")
