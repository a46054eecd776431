"""What can be known about a model before any shape is: its inputs, variables and names."""

import math
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from aeppl_sigma.backend.graphs import placeholder
from aeppl_sigma.backend.walks import arguments, forgetting, is_rng, maker, postorder
from aeppl_sigma.errors import ModelError
from aeppl_sigma.graph.records import suggestion
from aeppl_sigma.model.converter import Converter, is_pytensor
from aeppl_sigma.model.laws.regression import FlatRV
from aeppl_sigma.model.reader.flat import Flattener, Loop, is_draw, per_step
from aeppl_sigma.model.reader.interventions import flat_roots
from aeppl_sigma.model.reader.lengths import Length, lengths_in

import aesara.tensor as at
from aesara.graph.basic import Apply, Constant, Variable
from aesara.tensor.elemwise import DimShuffle, Elemwise
from aesara.tensor.extra_ops import BroadcastTo
from aesara.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from aesara.tensor.type import DenseTensorType, TensorType


class Names:
    """Hands out names that differ from all earlier ones."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._reserved, self._used = set(reserved), set[str]()
        self._counts: Counter[str] = Counter()

    def claim(self, name: str) -> str:
        """`name`, with a suffix from 1 if it is taken."""
        if name not in self._used:
            self._used.add(name)
            return name
        self._counts[name] = max(self._counts[name], 1)
        return self.generate(name)

    def generate(self, stem: str) -> str:
        """`stem` with the next free number."""
        while True:
            name = f"{stem}_{self._counts[stem]}"
            self._counts[stem] += 1
            if name not in self._used and name not in self._reserved:
                return self.claim(name)


class Source:
    """A model as the user wrote it.

    Parameters
    ----------
    reported
        Further variables to include, such as predictions.
    observed
        The variables that have data.
    potentials
        Further log terms.
    given
        Random variables to treat as plain inputs.
    narrow
        The bits of the floats given for observed variables and inputs, if fewer than 64.
    after
        A source that this one adds to. Its constants and sizes keep the values that it has.

    Attributes
    ----------
    free : list of Variable
        `given`, and then the symbolic inputs and shared variables that the model reads.
    inputs : list of Variable
        `free`, and then a placeholder for the data of each observed variable.
    variables : dict of str to Variable
        Each random, observed, reported or named variable, under a name of its own.
    random : list of str
        The names among those that a summary lists.
    hidden : set of str
        The names of the draws that only serve to build a converted model's variables.
    improper : str or None
        The name of a variable with a flat prior, if there is one.
    roots, order : list of Variable
        The flat graph: what was asked for, and all of it, parents first.
    labelled : list of Constant
        Those among them that were made of pandas' objects, or of text.
    resized : dict
        For nodes of the flat graph, the leaves that take the place of some inputs, by position.
        They hold the sizes of a model that has grown.
    outgrown : dict or None
        For each literal length that no longer holds, the name of a variable that had it. None if
        the model stands for the first steps of a longer one, whose lengths it is meant to read.
    """

    def __init__(
        self,
        reported: Sequence[Variable] = (),
        observed: Sequence[Variable] = (),
        potentials: Sequence[Any] = (),
        given: Sequence[Variable] = (),
        narrow: Mapping[Any, int] | None = None,
        after: "Source | None" = None,
    ) -> None:
        self.flatten = Flattener()  # first, so that pickling meets parents before children
        for table, known in zip(self.tables, after.tables if after else ()):
            table.update(known)
        self.resized: dict[Apply, dict[int, Variable]] = after.resized if after else {}
        self.outgrown: dict[Length, str] | None = after.outgrown if after else {}
        # What lookups have converted from PyMC, so that their new draws are the same ones here.
        self._converted: dict[Any, Any] = dict(after._converted) if after else {}
        self.reported, self.observed, self.given = map(_tensors, (reported, observed, given))
        self.potentials = [_potential(term) for term in potentials]
        self.narrow = narrow or {}
        self.boundary = dict(zip(self.flatten(self.given), self.given))
        self.roots = flat_roots(self.flatten, [*self.observed, *self.reported, *self.potentials])
        reached = postorder(self.roots, arguments, self.boundary)
        # A loop is read as a whole, so all that it makes belongs to the model.
        whole = (v.owner.outputs if isinstance(maker(v), Loop) else [v] for v in reached)
        self.order = [*dict.fromkeys(v for group in whole for v in group if v not in self.boundary)]

        leaves = [v for v in self.order if v.owner is None and not isinstance(v, Constant)]
        self.free = [*self.given, *leaves]
        for leaf in leaves:
            if not isinstance(leaf.type, DenseTensorType):
                raise ModelError(f"The input {leaf} must be a dense tensor, not {leaf.type}.")
        self.inputs = [*self.free, *(placeholder([None] * key.ndim) for key in self.observed)]

        self.labelled = [v for v in self.order if hasattr(v.tag, "numbering")]
        self.uncertain = self._uncertain()
        self.uses = Counter(parent for v in self.order for parent in arguments(v))
        self.variables: dict[str, Variable] = {}
        self.random: list[str] = []
        self.names: dict[Variable, str] = {}
        self.unnamed: set[Variable] = set()
        self.hidden: set[str] = set()
        self._name_variables()
        flat = (v for v in self.order if is_draw(v) and isinstance(maker(v), FlatRV))
        self.improper = next((self.names[v] for v in flat), None)
        self._check_keys()
        self._check_generators()
        self.require_no_old_length(self.roots)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_converted": {}}

    def own(self, key: Any) -> Any:
        """`key`, or the keys of a mapping, with PyMC's variables replaced by those of that name."""
        if isinstance(key, Mapping) and any(map(is_pytensor, key)):
            return {self.own(inner): value for inner, value in key.items()}
        if not is_pytensor(key):
            return key
        named = {v.name: v for v in self.free if v.name} | self.variables
        return Converter(named, self._converted)(key)

    def name_of(self, variable: Variable) -> str:
        """The name under which `variables` lists this variable, or else a description."""
        if (flat := self.flatten.flat.get(variable)) is None:
            with forgetting(*self.tables):
                (flat,) = self.flatten([variable])
        return self.names.get(flat) or variable.name or str(variable)

    def find(self, name: str) -> Variable:
        """The variable of this name."""
        if name not in self.variables:
            hint = suggestion(name, self.variables)
            raise ModelError(f"The model has no variable named {name!r}. {hint}".rstrip())
        return self.variables[name]

    def require_no_old_length(self, roots: Sequence[Variable]) -> None:
        """Raise `ModelError` if flat variables read an `outgrown` length other than as a size."""

        def read(x: Variable) -> list[Variable]:
            if not x.owner or isinstance(x.owner.op, (BroadcastTo, Reshape, SpecifyShape)):
                return arguments(x)[:1]  # a wrong size for these would not fit
            sizes = self.resized.get(x.owner, ())
            return [v for i, v in enumerate(x.owner.inputs) if i not in sizes and not is_rng(v)]

        if not self.outgrown:
            return
        for x in postorder(roots, read, self.boundary):
            for shape, axis in lengths_in(x) & self.outgrown.keys():
                raise ModelError(
                    f"{self.outgrown[shape, axis]!r} grows with the data, but its literal size "
                    f"{shape[axis]} is read as a number, as its `shape` does. Take that size from "
                    "an input, or write a plain number for one that is to stay."
                )

    @property
    def tables(self) -> list[dict[Any, Any]]:
        """What grows when a new variable is flattened."""
        return [self.flatten.flat, self.flatten.nodes, self.flatten.labels, self.flatten.replaced]

    def exposed(self, surely: bool) -> set[Variable]:
        """The flat variables from which an observed one follows with no further draw between.

        With `surely`, only those to which no other random variable of full rank is added.
        """

        def parents(variable: Variable) -> list[Variable]:
            if is_draw(variable) or isinstance(maker(variable), Loop):
                return []
            random = [v for v in arguments(variable) if v in self.uncertain]
            full = {v for v in random if not isinstance(maker(v), DimShuffle)}
            mixes = isinstance(variable.owner.op, Elemwise) and len(full) > 1
            return [] if surely and mixes else random

        return set(postorder(self.flatten(self.observed), parents))

    def may_pair(self, first: Any, second: Any, length: int) -> bool:
        """False if only arrays of fewer entries link two observed variables or inputs."""
        import networkx as nx  # slow to import

        def is_long(v: Variable) -> bool:
            return _is_tensor(v) and math.prod(n or length for n in v.type.shape) >= length

        links = nx.Graph()
        for v in filter(is_long, self.order):
            links.add_edges_from((v.owner or v, x) for x in [v, *arguments(v)] if is_long(x))
        flat = {v.name: v for v in self.free} | self.flatten.flat
        ends = [flat.get(key, key) for key in (first, second)]
        return not all(end in links for end in ends) or nx.has_path(links, *ends)

    def _uncertain(self) -> set[Variable]:
        found: set[Variable] = set()
        for variable in self.order:
            op = maker(variable)
            draws = is_draw(variable) or (isinstance(op, Loop) and op.random)
            inherits = any(parent in found for parent in arguments(variable))
            if draws or (inherits and not isinstance(op, (Shape, Shape_i))):
                found.add(variable)
        return found

    def _name_variables(self) -> None:
        flat, present = self.flatten.flat, set(self.order)
        asked = dict(
            zip(self.flatten(self.observed + self.reported), self.observed + self.reported)
        )
        roots = [*self.observed, *self.reported, *self.potentials]
        written = postorder(roots, arguments, set(self.given))
        labels = [(flat.get(v, v), v.name, v) for v in written if v.name and v.owner]
        # Aesara makes up a name for each transpose.
        labels = [(x, name, v) for x, name, v in labels if x in asked or not name.endswith(".T")]
        labels += [(v, name, v) for v, name in self.flatten.labels.items()]
        labels = [label for label in labels if label[0] in present and _is_tensor(label[0])]
        originals = {flat.get(v, v): v for v in reversed(written)} | asked

        converted = any(hasattr(v.tag, "listed") for v in written)
        names = Names(name for _, name, _ in labels)
        seen: set[tuple[Variable, str]] = set()
        aliases: dict[Variable, list[str]] = {}  # a converted model's other names for one value
        for variable, name, original in labels:
            if (variable, name) not in seen and (variable in self.uncertain or variable in asked):
                seen.add((variable, name))
                unique = names.claim(name)
                self.variables[unique] = original
                self.names.setdefault(variable, unique)
                if getattr(original.tag, "listed", False) and self.names[variable] != unique:
                    aliases.setdefault(variable, []).append(unique)
        for variable in [*self.order, *(v for v in asked if v in self.boundary)]:
            draws, loop = is_draw(per_step(variable)), maker(variable)
            looped = isinstance(loop, Loop)
            state = looped and variable.index < len(loop.taps) and variable in self.uncertain
            if not (draws or state or variable in asked):
                continue
            if variable not in self.names:
                stem = getattr(maker(per_step(variable)), "name", None) or "value"
                stem = "state" if state and not draws else stem
                self.names[variable] = names.generate(stem)
                self.variables[self.names[variable]] = originals.get(variable, variable)
                self.unnamed.add(variable)
            inner = looped and variable.index >= loop.returned
            listed = getattr(originals.get(variable, variable).tag, "listed", None)
            unlisted = listed is False or (converted and variable in self.unnamed)
            if unlisted and variable not in asked:
                self.hidden.add(self.names[variable])
            elif not (inner and variable in self.unnamed):  # the states tell of a step's noise
                self.random += self.names[variable], *aliases.get(variable, ())

    def _check_keys(self) -> None:
        keys = self.flatten(self.observed)
        for key, count in Counter(keys).items():
            if key not in self.uncertain:
                raise ModelError(
                    f"{self.names[key]!r} is not random, so it cannot be a key of `realized`. "
                    "Give values to symbolic inputs through `inputs`."
                )
            if count > 1:
                raise ModelError(f"Two keys of `realized` are the same draw, {self.names[key]!r}.")

    def _check_generators(self) -> None:
        first: dict[Variable, Variable] = {}
        loops = [op for x in self.order if isinstance(op := maker(x), Loop)]
        for loop in loops:
            loops += {op for x in loop.results if isinstance(op := maker(x), Loop)} - {*loops}
        for x in [*self.order, *(x for loop in loops for x in loop.results)]:
            for rng in filter(is_rng, x.owner.inputs if x.owner else ()):
                if (other := first.setdefault(rng, x)).owner is not x.owner:
                    names = " and ".join(repr(self.name_of(v)) for v in (other, x))
                    raise ModelError(
                        f"{names} use the same random numbers, as they share a generator, "
                        "so they are not independent. Draw them from a `RandomStream`."
                    )


def _is_tensor(variable: Any) -> bool:
    return isinstance(variable, Variable) and isinstance(variable.type, TensorType)


def _tensors(variables: Iterable[Any]) -> list[Variable]:
    variables = list(variables)
    for variable in variables:
        if not _is_tensor(variable):
            hints = {
                str: "Names stand for variables only in a FactorGraph.",
                dict: "Pass data as `realized=`.",
                tuple: "Pass each variable on its own; a scan returns (outputs, updates).",
            }
            hint = next((text for kind, text in hints.items() if isinstance(variable, kind)), "")
            raise ModelError(
                "Expected one of the model's random variables, but got "
                f"{reprlib.repr(variable)}. {hint}".rstrip()
            )
    return variables


def _potential(term: Any) -> Variable:
    try:
        return at.as_tensor_variable(term)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise ModelError(f"A potential must be a tensor of log values, not {term!r}.") from error
