"""A fresh draw of a model's variable at other inputs: which latents stay, and which are new."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from aeppl_sigma.backend.evaluator import value_of
from aeppl_sigma.backend.graphs import constant, leaves
from aeppl_sigma.backend.walks import arguments, maker, postorder
from aeppl_sigma.errors import ModelError
from aeppl_sigma.model.ir import Model
from aeppl_sigma.model.ownership import Parameters, owners
from aeppl_sigma.model.reader.builder import Tensor
from aeppl_sigma.model.reader.extension import (
    Extender,
    Inputs,
    extended,
    translator_of,
    values_read,
)
from aeppl_sigma.model.reader.flat import Loop, is_draw, per_step
from aeppl_sigma.model.reader.source import Source
from aeppl_sigma.model.reader.translate import is_random

import numpy as np
from aesara.graph.basic import Constant, Variable
from aesara.tensor.basic import ARange

_SPARE_ROWS = 9
"""A trial has so many more rows than the fit, as a latent along the rows may have a few too."""


def replicated(model: Model, key: Variable, inputs: Inputs) -> tuple[Model, Tensor]:
    """`model` with the sites of a fresh draw of `key` at `inputs`, and that draw."""
    return _Replica(model, key, inputs).read()


class _Rows(NamedTuple):
    """The draws that an expression reads, sorted by how its rows read them.

    Attributes
    ----------
    new
        Each of their entries belongs to one row, and the inputs replace those rows.
    leading
        Each of their entries belongs to one row along the first axis, be that new or old.
    shared
        Along every axis, several rows read one of their entries.
    """

    new: set[Variable]
    leading: set[Variable]
    shared: set[Variable]


class _Replica:
    """Decides which draws of a prediction are new, and reads it at the new inputs.

    It works on the flat graph, as that tells an index among the inputs from a fixed one.

    Attributes
    ----------
    fresh
        The random variables that are drawn again. The others keep their posterior.
    row_axes
        For the axes of fresh draws with a literal size: the entries to a row, and the rows gained.
    """

    def __init__(self, model: Model, key: Variable, inputs: Inputs) -> None:
        self.model, self.key, self.inputs, self.old = model, key, inputs, translator_of(model)
        self.before = dict(zip(self.old.source.free, map(model.examples.value, model.inputs)))
        self.given = {v: x for v, x in inputs.items() if v in self.before}
        self.changed = {v for v, x in self.given.items() if not np.array_equal(x, self.before[v])}
        self.as_fitted = extended(model, key, inputs)
        self.now = translator_of(self.as_fitted)
        (self.flat,) = self.now.source.flatten([key])
        self.order = postorder([self.flat], arguments)
        self.random = list(filter(is_random, self.order))
        self.fresh = {v for v in self.random if v not in self.old.new}
        self.row_axes: dict[Variable, dict[int, tuple[int, int]]] = {}

    def read(self) -> tuple[Model, Tensor]:
        source = self.old.source
        data = dict(zip(source.flatten(source.observed), self.model.inputs[len(source.free) :]))
        outer = _up_to_draws(self.flat)
        has_no_parents = self.random == [self.flat] and self.inputs.keys().isdisjoint(self.order)
        if has_no_parents and not any(self.flat in _up_to_draws(key) for key in data):
            raise ModelError(
                f"A fresh draw of {source.name_of(self.flat)!r} would come from its prior. Look it "
                "up to get its posterior."
            )
        keys = [self.flat] if self.flat in data else [v for v in outer if v in data]
        if self.flat in self.old.new or not self.fresh:
            self._add_noise(outer, [data[self.flat]] if self.flat in data else data.values())
        for root in keys:
            self._add_rows(root, is_key=self.flat in data or not self.fresh)
        if self.given and self.flat not in data:
            self._add_rows_of_data(list(data))
        kept = [v for v in self.random if v not in self.fresh]
        self._require_same_laws(kept)
        self._require_no_old_length()
        if rows := max((len(self.before[v]) for v in self.changed if v.ndim), default=0):
            self._try_more_rows(kept, rows)
        return self._read(kept, self.inputs, None)

    def _read(self, kept: list[Any], inputs: Inputs, gain: int | None) -> tuple[Model, Tensor]:
        """At `inputs` that `gain` so many rows, which literal sizes then do too."""
        known = [*kept, *(v for v in self.before if v not in inputs)]
        source = Source([self.key], given=known, after=self.now.source)
        source.resized = dict(source.resized)
        for x, axes in self.row_axes.items():
            size = list(self._shape(x))[: self._shape(_size_of(x))[0]]
            if size and x in self.fresh:
                for axis, (width, own) in axes.items():
                    size[axis] += width * (own if gain is None else gain)
                source.resized[x.owner] = {**source.resized.get(x.owner, {}), 1: constant(size)}
        reader = Extender(self.model, source, inputs)
        return reader.read(), reader.result

    def _shape(self, x: Any) -> tuple[int, ...]:
        if x in self.now.new:
            return self.as_fitted.examples.shape(self.now.known([x])[0])
        is_fixed = isinstance(x, Constant) or not getattr(x.type, "ndim", 0)
        return x.type.shape if is_fixed else self.as_fitted.examples.shape(self.now(x))

    def _add_noise(self, outer: list[Variable], data: Collection[Variable]) -> None:
        """Add the variable itself, or else the draws that its data were given to."""

        def has_data(x: Variable) -> bool:
            return not set(data).isdisjoint(leaves(self.old.known([x])))

        for x in filter(is_random, outer):
            if x is self.flat or has_data(x):
                self.fresh.update(x.owner.outputs)
                steps = x.owner.outputs if isinstance(maker(x), Loop) and has_data(x) else []
                if latent := [v for v in steps if is_draw(per_step(v)) and not has_data(v)]:
                    raise self._ambiguous(latent[0], "is drawn in the same scan as the data")

    def _add_rows(self, root: Variable, is_key: bool) -> None:
        """Add the draws that belong to one row of the observed `root`, if the rows are new."""
        rows = self._rows(root)
        self.fresh |= rows.new
        # A function of draws with no law of its own has only its rows' draws as its noise.
        if is_key and self.fresh.isdisjoint(_up_to_draws(root)):
            self.fresh |= rows.leading
            if self.fresh.isdisjoint(_up_to_draws(root)):
                name = self.old.source.name_of(root)
                raise ModelError(
                    f"The entries of {name!r} share their noise, so it has no fresh draw."
                )

    def _add_rows_of_data(self, keys: list[Variable]) -> None:
        """The data say what a row is, as what is asked for may sum or select the rows."""
        found = [self._rows(key) for key in keys]
        shared = {v for rows in found for v in rows.shared}
        found.append(self._rows(self.flat))
        self.fresh |= {v for rows in found for v in rows.new} - shared

    def _rows(self, root: Variable) -> _Rows:
        """Sort the draws that `root` and the prediction both read. Note how the new ones grow."""
        ranges = (v for v in postorder([root], arguments) if isinstance(maker(v), ARange))
        fixed = {v: constant(self.as_fitted.examples.value(self.now(v))) for v in ranges}
        draws = set(filter(is_draw, postorder([root], _parents))).intersection(self.random)
        rows = _Rows(set(), set(), set())
        for axis, length in enumerate(shape := self._shape(root)):
            if length < 2 or not draws:
                continue
            units = np.arange(length).reshape(-1, *[1] * (len(shape) - axis - 1))
            roots = [(root, np.broadcast_to(units, shape))]
            found = owners(roots, _parents, _parameters, self._shape, fixed)
            own = {v for v in draws if v in found and found[v].size and found[v].min() >= 0}
            growth = list(self._growth(found))
            if not axis:
                rows.leading.update(own)
                rows.shared.update(draws)
            rows.shared.difference_update(own)
            if growth or (not axis and any(_is_sized_by(v, self.given) for v in own)):
                rows.new.update(own)
            for x in own if growth else ():
                if self.given.keys().isdisjoint(leaves([_size_of(x)])):
                    sizes = {a: found[x].shape[a] // length for a in _varying_axes(found[x])}
                    self.row_axes.setdefault(x, {}).update(
                        {a: (n, growth[0]) for a, n in sizes.items()}
                    )
        return rows

    def _growth(self, found: dict[Variable, np.ndarray]) -> Iterator[int]:
        """How many rows each given input gains, if they are the units that were `found`."""
        for v, x in self.given.items():
            if v in found and v.ndim and found[v].max(initial=-1) > 0:
                gains = np.subtract(x.shape, self.before[v].shape)
                for axis in _varying_axes(found[v]):
                    if gains[axis] or not (axis or gains.any()):
                        yield int(gains[axis])

    def _require_same_laws(self, kept: list[Variable]) -> None:
        source, moved = self.old.source, self.changed | self.fresh
        for x in self.fresh.intersection(postorder(source.flatten(source.potentials), values_read)):
            raise self._ambiguous(x, "is read by a potential, which says nothing of new rows")
        for x in self.order:
            read = x.owner.inputs[3 if is_draw(x) else 1 :] if x in kept else values_read(x)
            if x in kept and (not moved.isdisjoint(read) or _is_sized_by(x, self.changed)):
                raise self._ambiguous(x, "depends on the inputs, but belongs to no single row")
            if not moved.isdisjoint(read):
                moved.add(x)

    def _require_no_old_length(self) -> None:
        """Aesara builds a literal size into ``y.shape``, which so keeps the old one."""
        shapes = {getattr(v.type, "shape", None) for v in postorder([self.key], arguments)}
        read = (v for v in postorder([self.flat], _all_parents) if isinstance(v, Constant))
        literal = {tuple(v.data) for v in read if np.ndim(v.data) == 1 and v.dtype == "int64"}
        lengths = {n for shape in literal & shapes for n in shape}
        for x in self.fresh.intersection(self.row_axes):
            for axis, (_, gain) in self.row_axes[x].items():
                if gain and (length := self._shape(x)[axis]) in lengths:
                    raise ModelError(
                        f"The prediction reads the literal size {length} of "
                        f"{self.old.source.name_of(x)!r}, as its `shape` does. Take that "
                        "size from an input, as in `size=x.shape`, or compute from the `draws`."
                    )

    def _try_more_rows(self, kept: list[Variable], rows: int) -> None:
        """Refuse a latent that runs along the old `rows`, which shows once there are more."""
        more, cause = np.arange(rows + _SPARE_ROWS) % rows, "runs along the old rows, and ties them"
        grown = {v: x[more] if x.shape[:1] == (rows,) else x for v, x in self.before.items()}
        for x in kept:
            if not any(map(is_random, postorder([size := _size_of(x)], arguments))):
                given = self.before | {v: grown[v] for v in self.given}
                with suppress(IndexError, ValueError):  # the rows that were not given do not fit
                    if np.array_equal(value_of(size, self.before), value_of(size, given)):
                        continue
                raise self._ambiguous(x, cause)
        if long := [v for v in kept if max(self._shape(v), default=0) >= rows > 1]:
            try:
                model, result = self._read(kept, {**self.inputs, **grown}, _SPARE_ROWS)
            except ModelError:
                raise self._ambiguous(long[-1], cause) from None
            if rows in (shape := self._shape(self.flat)) and model.examples.shape(result) == shape:
                raise self._ambiguous(long[-1], cause)

    def _ambiguous(self, x: Variable, cause: str) -> ModelError:
        return ModelError(
            f"{self.old.source.name_of(x)!r} {cause}, so it is unclear whether a prediction should "
            "keep it, continue it or draw it afresh. Build the new variables on the model's own "
            "and look them up, or fit with the new rows as missing data."
        )


def _up_to_draws(x: Variable) -> list[Variable]:
    return postorder([x], lambda v: [] if is_random(v) else values_read(v))


def _size_of(x: Variable) -> Variable:
    """The `size` of a draw, or the number of steps of a loop."""
    return x.owner.inputs[1 if is_draw(x) else 0]


def _is_sized_by(x: Variable, inputs: Collection[Variable]) -> bool:
    return any(v in inputs and not v.ndim for v in leaves([_size_of(x)]))


def _varying_axes(units: np.ndarray) -> list[int]:
    return [axis for axis in range(units.ndim) if np.diff(units, axis=axis).any()]


def _all_parents(x: Variable) -> list[Variable]:
    return x.owner.inputs[3:] if is_draw(x) else values_read(x)


def _parents(x: Variable) -> list[Variable]:
    return [v for v in _all_parents(x) if not isinstance(v, Constant) and hasattr(v.type, "ndim")]


def _parameters(x: Variable) -> Parameters | None:
    if not is_draw(x):
        return None
    return Parameters(x.owner.op.ndim_supp, [*zip(x.owner.inputs[3:], x.owner.op.ndims_params)])
