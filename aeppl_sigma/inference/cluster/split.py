"""A model in two parts: its global latents, and what one chunk of the rows says given those."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from typing import Any

from aeppl_sigma.backend.evaluator import value_of
from aeppl_sigma.backend.graphs import constant, placeholder
from aeppl_sigma.backend.walks import arguments, forgetting, postorder
from aeppl_sigma.errors import ModelError
from aeppl_sigma.inference.cluster.outline import Outline
from aeppl_sigma.inference.cluster.separation import Plate
from aeppl_sigma.inference.online.axes import Axis
from aeppl_sigma.inference.online.growth import pose
from aeppl_sigma.inference.problem import ModelProblem
from aeppl_sigma.inference.problem.inputs import as_input, with_nan
from aeppl_sigma.model.reader import Source, as_data
from aeppl_sigma.model.reader.translate import is_random

import numpy as np
from aesara.graph.basic import Constant, Variable

_FEW_GROUPS, _MOST_GLOBAL = 16, 1000
"""So few groups are always global. And the most entries that global latents may have in all."""

_ADVICE = (
    "Given the global latents, each row, or each group within one chunk, must stand alone. "
    "Compute any such term of the data in Dask and give it as an input, or fit in memory."
)


class Split:
    """Cuts the model of an `outline` along the leading axis of the `chunked` variables.

    Attributes
    ----------
    columns
        The flat inputs, constants and observed variables that have an entry for each row.
    scored
        The flat variables behind the data and the potentials.
    groups
        The plates of latents that the rows index. After `settle`, those that are local to chunks.
    local, given
        After `settle`: the variables that are cut, and the global latents which those read.
    """

    def __init__(self, outline: Outline, values: Mapping[Any, Any], chunked: Sequence[Any]) -> None:
        self.source = source = outline.source
        self.rows = rows = Plate(outline, [Axis(x, 0) for x in chunked])
        self.keys, self.terms = source.flatten(source.observed), source.flatten(source.potentials)
        self.scored = _with_siblings(postorder([*self.keys, *self.terms], arguments))
        self.groups: list[Plate] = []
        for axis, index in outline.indexed:
            is_new = not any(axis in plate.items for plate in (rows, *self.groups))
            if is_new and axis.variable in source.uncertain and self._is_label(index):
                self.groups.append(Plate(outline, [axis]))
        self.groups = list(filter(self._may_be_local, self.groups))
        constants = {x: x.data for x in source.order if isinstance(x, Constant)}
        known = {**constants, **values}
        self.columns = [x for x in known if x in rows.axes]
        self.fixed = {x: value for x, value in known.items() if x not in chunked}
        self._new: dict[Any, Variable] = {}

    def _is_label(self, x: Variable) -> bool:
        return x in self.rows.axes and x in self.scored and x not in self.source.uncertain

    def _may_be_local(self, plate: Plate) -> bool:
        """Data or a potential on a group itself would not know their chunk."""
        others = (x for own in (self.rows, *self.groups) if own is not plate for x in own.axes)
        is_apart = plate.axes.keys().isdisjoint([*self.keys, *self.terms, *others])
        reads = [(node, i) for node, i in plate.reads if node.outputs[0] in self.scored]
        plate.reads = reads
        is_labelled = all(self._is_label(node.inputs[i]) for node, i in reads)
        is_drawn = any(map(is_random, plate.axes))
        return is_apart and is_labelled and is_drawn and plate.length > _FEW_GROUPS

    def prove(self, outline: Outline, lengths: Sequence[int]) -> None:
        """Raise `ModelError` unless chunks of these `lengths` can be taken one at a time."""
        for tie in self.rows.ties(outline, lengths, indexed=False):
            raise ModelError(f"The model ties the chunks together: {tie}. {_ADVICE}")

    def settle(self, outline: Outline, used: Sequence[Sequence[np.ndarray]]) -> list[Any]:
        """Keep the `groups` that lie within one chunk, given those `used` by each chunk.

        It gives the entries of each that no row reads.
        """
        source, kept, spare = self.source, [], []
        for plate, own in zip(self.groups, zip(*used)):
            if any(plate.ties(outline, map(len, own), indexed=True)):
                continue
            counts = np.bincount(np.concatenate(own), minlength=plate.length)
            if 0 < (shared := (counts > 1).sum()) < (counts == 1).sum():
                name = next(source.name_of(x) for x in plate.axes if is_random(x))
                raise ModelError(
                    f"The model ties the chunks together: group {(counts > 1).argmax()} of "
                    f"{name!r} has rows in several of them. Sort the rows by group, and `rechunk` "
                    "at the ends of groups."
                )
            if not shared:
                kept.append(plate)
                spare.append(np.flatnonzero(counts == 0))
        self.groups = kept
        cut = [x for plate in (self.rows, *kept) for x in plate.axes]
        self.local = _with_siblings(cut)
        # A loop along the rows may have another output, which must count only once.
        self.local -= {*self.keys, *self.terms}.difference(cut)

        def is_given(x: Variable) -> bool:
            return is_random(x) and x not in self.local

        roots = [x for x in (*self.keys, *self.terms) if x in self.local]
        self.given = [
            *filter(is_given, postorder(roots, lambda x: arguments(x) * (not is_given(x))))
        ]
        self.shapes = {x: outline.shape(x) for x in (*self.given, *cut)}
        sizes = {x: outline.values[x].size for x in self.given}
        if sum(sizes.values()) > _MOST_GLOBAL:
            raise ModelError(
                f"The model ties the chunks together: they share {sum(sizes.values())} latents, "
                f"most in {source.name_of(max(self.given, key=sizes.__getitem__))!r}, and the "
                f"limit is {_MOST_GLOBAL}. {_ADVICE}"
            )
        # The indices of groups become inputs, as each chunk numbers its own.
        for node, i in (read for plate in kept for read in plate.reads):
            self._new[node, i] = placeholder([None] * node.inputs[i].ndim, "int64")
        self.uses = [x.use for plate in (self.rows, *kept) for x in plate.sizes if x.use]
        self.fixed |= {use: outline.value(*use).astype("int64") for use in self.uses}
        return spare

    def flat(self, key: Any) -> list[Variable]:
        """The flat form of a variable or of its name, or nothing for any other key."""
        key = self.source.variables.get(key) if isinstance(key, str) else key
        with forgetting(*self.source.tables):
            return self.source.flatten([key]) if isinstance(key, Variable) else []

    def behind(self, key: Any, parents: Any = arguments) -> list[Variable]:
        """The `local` variables that a variable, or its name, follows from."""
        return [x for x in postorder(self.flat(key), parents) if x in self.local]

    def part(self, keys: Any, terms: Any, given: Any = (), reported: Any = ()) -> Source:
        """The source of these flat variables, with an input for all that differs between chunks."""
        whole = self.source
        narrow = {whole.flatten.flat.get(x, x): bits for x, bits in whole.narrow.items()}
        source = Source(reported, keys, terms, given, {**whole.narrow, **narrow}, after=whole)
        more = [x for x in source.order if isinstance(x, Constant) and x in self.local]
        data = source.inputs[len(source.free) :]
        source.free = [*source.free, *more, *self._new.values()]
        source.inputs = [*(_loose(x) if x in self.local else x for x in source.free), *data]
        return source

    def posed(self, source: Source, known: Mapping[Any, Any]) -> ModelProblem:
        """The problem of a `part`, for what `values` gave."""
        source, sizes = copy(source), {use: constant(known[use]) for use in self.uses}
        source.resized = {}
        for (node, position), x in (sizes | self._new).items():
            source.resized.setdefault(node, {})[position] = x
        return pose(source, values_for(source, known))

    def values(self, columns: Sequence[Any], spare: Any = ()) -> tuple[dict[Any, Any], list[Any]]:
        """The inputs and data of one chunk, and its entries of each of the `groups`.

        Its groups are numbered afresh. They include any `spare` ones, which no row reads.
        """
        known, used = dict(self.fixed), []
        for x, value in zip(self.columns, columns):
            value = np.moveaxis(np.asanyarray(value), 0, self.rows.axes[x])
            own = x not in self.keys
            known[x] = (
                as_input(_loose(x), with_nan(x, value, self.source)) if own else as_data(x, value)
            )
        whole = dict(known)
        for number, plate in enumerate(self.groups):
            labels = {read: value_of(read[0].inputs[read[1]], whole) for read in plate.reads}
            if any(x.min() < -plate.length or x.max() >= plate.length for x in labels.values()):
                raise ModelError(f"An index in the data is out of range for {plate.length} groups.")
            labels = {read: x.astype("int64") % plate.length for read, x in labels.items()}
            used.append(
                np.unique(np.hstack([*map(np.ravel, labels.values()), *spare[number : number + 1]]))
            )
            known |= {self._new.get(read): used[-1].searchsorted(x) for read, x in labels.items()}
            known |= {x: whole[x].take(used[-1], a) for x, a in plate.axes.items() if x in whole}
        for plate, length in zip([self.rows, *self.groups], map(len, [columns[0], *used])):
            for variable, entry, use in plate.sizes:
                if (x := use or variable) in known:
                    known[x] = np.array(known[x])
                    known[x].flat[entry] = length
        return known, used


def values_for(source: Source, known: Mapping[Any, Any]) -> list[Any]:
    """The values of the source's inputs, from those of flat variables."""
    return [known[x] for x in source.flatten([*source.free, *source.observed])]


def _with_siblings(variables: Iterable[Variable]) -> set[Variable]:
    """These and the other outputs of their nodes, such as the states of a loop."""
    return {y for x in variables for y in (x.owner.outputs if x.owner else [x])}


def _loose(x: Variable) -> Variable:
    """An input like `x`, of any shape."""
    like = placeholder([None] * x.ndim, x.dtype)
    like.name = x.name
    return like
