"""The user's variables, also those made after the model was read, in the model's terms."""

from collections.abc import Mapping, Sequence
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
from aeppl_sigma.model.reader.flat import Flattener, Loop, is_draw
from aeppl_sigma.model.reader.loops import Loops
from aeppl_sigma.model.reader.snapshot import Snapshot
from aeppl_sigma.model.reader.source import Source
from aeppl_sigma.model.reader.specialise import Specialiser

from aesara.compile.sharedvalue import SharedVariable
from aesara.graph.basic import Constant, Variable
from aesara.tensor.type import TensorType
from cachetools import FIFOCache

_REMEMBERED = 64


class NotInModel(ModelError):
    """An expression reads a random variable that the model lacks."""


class Translator:
    """The callable behind `Model.translate`.

    Attributes
    ----------
    new
        What each flat variable of the model has become, before `known` resolves it.
    """

    def __init__(
        self,
        source: Source,
        model: Model,
        draws: Draws,
        new: dict[Variable, Any],
        done: dict[Variable, Any],
    ) -> None:
        self.source, self.new, self._done, self._bindings = source, new, done, draws.bindings
        self._model = copy(model)  # without this translator, so that it pickles with no cycle
        self._values = dict(model.examples.values)
        self._kinds = {leaf: draws.builder.kinds[leaf] for leaf in self._values}
        ranges = draws.lookups.ranges.known
        self._ranges = {leaf: ranges[leaf] for leaf in self._values if leaf in ranges}
        self._laws = {site.latent: site.law for site in model.sites if site.latent is site.value}
        self._recent: FIFOCache[Variable, tuple[Tensor, Snapshot]] = FIFOCache(_REMEMBERED)

    def joined(
        self, flatten: Flattener, model: Model, draws: Draws, new: dict[Variable, Any]
    ) -> "Translator":
        """The translator of a `model` that adds to this one the resolved variables `new`."""
        source = copy(self.source)
        source.flatten = flatten
        joined = Translator(source, model, draws, new | self.new, dict(self._done))
        joined._bindings = self._bindings
        return joined

    def prepare(self, specialiser: Specialiser, values: Mapping[Variable, Any]) -> None:
        """Tell a new `specialiser` of the model's inputs and latents, at these example `values`."""
        specialiser.builder.examples.values.update({x: values[x] for x in self._values})
        specialiser.builder.kinds.update(self._kinds)
        specialiser.lookups.ranges.known.update(self._ranges)
        specialiser.rounding.laws.update(self._laws)

    def __call__(self, variable: Variable | str) -> Tensor:
        source = self.source
        if isinstance(variable, str):
            variable = source.find(variable)
        if not isinstance(getattr(variable, "type", None), TensorType):
            raise ModelError(f"Expected a variable of the model or its name, but got {variable!r}.")
        if variable in self._recent and not self._recent[variable][1].is_stale:
            return self._recent[variable][0]
        snapshot = Snapshot([variable], source.flatten.flat, source.free)
        with forgetting(*source.tables):
            (flat,) = source.flatten([variable])
            source.require_no_old_length([flat])
            result = self.known([flat])[0] if flat in self.new else self._rebuild(flat)
        self._recent[variable] = result, snapshot
        return result

    def known(self, variables: Sequence[Variable]) -> list[Tensor]:
        """The expressions of flat variables of the model."""
        return self._bindings.resolve([self.new[v] for v in variables], self._done)

    def _rebuild(self, flat: Variable, always_round: bool = False) -> Tensor:
        specialiser = Specialiser(builder := Builder(Examples({})))
        self.prepare(specialiser, self._values)
        specialiser.rounding.always = always_round
        reached = postorder([flat], lambda v: [] if v in self.new else arguments(v))
        old = [v for v in reached if v in self.new]
        new = dict(zip(old, self.known(old)))
        for variable in (v for v in reached if v not in new and is_random(v)):
            name = variable.name or getattr(maker(variable), "name", str(maker(variable)))
            raise NotInModel(f"The random variable {name!r} is not part of the model.")
        for variable in reached:
            if variable not in new and not (variable.owner or isinstance(variable, Constant)):
                new[variable] = builder.constant(value_of_shared(variable))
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


def is_random(variable: Variable) -> bool:
    """Whether a flat variable is a draw, or comes from a loop that draws."""
    op = maker(variable)
    return is_draw(variable) or (isinstance(op, Loop) and op.random)


def value_of_shared(variable: Variable) -> Any:
    """A copy of the value of an input that the model lacks, which must be a shared variable."""
    if not isinstance(variable, SharedVariable):
        raise ModelError(
            f"The model has no input {variable}, so its value is unknown. Give it to `predict`."
        )
    require_no_gaps(variable, value := variable.get_value())
    return value
