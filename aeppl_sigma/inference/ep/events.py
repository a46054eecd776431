"""Reads a log term as a batch of like factors: its *events*, each a function of a few numbers.

Those are its *atoms*: the entries of its largest subexpressions that are affine in the field, and
of the other latents. Atoms that are multiples of one another share a predictor.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from aeppl_sigma.backend import graphs
from aeppl_sigma.backend.evaluator import Evaluator, toposort, value_of
from aeppl_sigma.backend.graphs import as_float, placeholder
from aeppl_sigma.backend.shapes import broadcast
from aeppl_sigma.backend.walks import maker
from aeppl_sigma.errors import ModelError
from aeppl_sigma.inference.density.loops import Compiled
from aeppl_sigma.model.closed_forms import tensors as tn
from aeppl_sigma.model.closed_forms.affine import Affine
from aeppl_sigma.model.closed_forms.sparse import as_rows
from aeppl_sigma.model.closed_forms.structure import Structure
from aeppl_sigma.model.closed_forms.tensors import Tensor
from aeppl_sigma.model.closed_forms.tracing import Tracer, obstacles
from aeppl_sigma.model.entries import Entries, Picker, recipe
from aeppl_sigma.model.ir import Term
from aeppl_sigma.model.vectorize import vectorize

import aesara.scalar as aes
import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Constant
from aesara.tensor.basic import Join, MakeVector
from aesara.tensor.sort import SortOp
from scipy import sparse

_MOST_ATOMS = 128
_SORTED = (
    "sorted latents have a mode for each order, which one normal law would blur. As a first value "
    "plus sums of positive gaps they have one"
)
_COMPARISONS = aes.GT, aes.GE, aes.LT, aes.LE, aes.EQ


def refusal(name: str, reason: str, method: str = "EP") -> ModelError:
    """The error for a factor that EP cannot take."""
    return ModelError(f"{method} cannot handle the factor {name!r}: {reason}. Use Auto().")


def nonlinear_parts(structure: Structure, roots: Sequence[Tensor], unknown: int) -> set[Any]:
    """The subexpressions that read latents, and are not affine in the `unknown` ones alone."""
    found = {site.latent for site in structure.sites if not structure.bit[site.latent] & unknown}
    for node in toposort(roots):
        is_spoilt = obstacles(structure, node, unknown) or not found.isdisjoint(node.inputs)
        found.update(node.outputs if is_spoilt and structure.reads(*node.outputs) else ())
    return found


class Matrix:
    """Affine tensors as sparse rows, with their constants in the last column."""

    def __init__(self, tracer: Tracer, parts: Sequence[tuple[Affine, Any]], width: int) -> None:
        self.rows, fixed, varying = as_rows(tracer, parts)
        self._values = Evaluator(tracer.structure.model.inputs, [fixed, varying])
        self._columns = np.where(self.rows.columns == tracer.n, width, self.rows.columns)
        self._shape = len(self.rows), width + 1

    def __call__(self, values: Sequence[Any]) -> Any:
        fixed, varying = self._values(*values)
        entries = np.asarray(fixed * varying[self.rows.factors], float), self._columns
        matrix = sparse.csr_matrix((*entries, self.rows.starts), self._shape, copy=True)
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        return matrix


class _ByEvent(Entries):
    """Entries with a full first axis, as each event has its own values even of a shared latent."""

    def __init__(self, compact: Entries, count: int) -> None:
        vars(self).update(vars(compact), compact=compact, shape=(count, *compact.shape[1:]))
        self.index = tuple(np.broadcast_to(i, (count, *i.shape[1:])) for i in compact.index)

    def of(self, *arguments: Any, **keywords: Any) -> Entries:
        return _ByEvent(super().of(*arguments, **keywords), self.shape[0])

    def among(self, array: Any) -> np.ndarray:
        return np.broadcast_to(self.compact.among(array), self.shape)  # type: ignore[attr-defined]

    def gathered(self) -> Tensor:
        return broadcast(self.compact.gathered(), self.shape)  # type: ignore[attr-defined]


class Atom(NamedTuple):
    """The flat `positions` ``(events, any)`` of `x`, and their placeholder."""

    x: Tensor
    positions: np.ndarray
    stand_in: Tensor


@dataclass(frozen=True)
class Events:
    """`count` like factors. Both functions take the model's inputs, and each atom at some nodes.

    Attributes
    ----------
    density
        Gives the log densities, ``(nodes, events)``.
    gaps
        Gives the differences at whose zeros those may jump, each ``(nodes, events, ...)``.
    """

    name: str
    count: int
    atoms: list[Atom]
    density: Callable[..., list[Any]]
    gaps: Callable[..., list[Any]]


class _Unlike(Exception):
    """The events come from several parts of a concatenation. Its argument numbers each one's."""


class _Reader(Picker):
    """Builds the graph of some events from stand-ins for their `atoms`."""

    def __init__(self, name: str, structure: Structure, nonlinear: set[Any]) -> None:
        self.name, self.structure, self.nonlinear = name, structure, nonlinear
        self.atoms: list[Atom] = []

    def leaf(self, entries: Any) -> Tensor | None:
        x, count = entries.x, entries.shape[0]
        if not self.structure.reads(x):
            return entries.compact.gathered()
        if is_inner := x in self.nonlinear and x.owner:
            if isinstance(x.owner.op, SortOp):
                raise refusal(self.name, _SORTED)
            if isinstance(x.owner.op, Join) and (part := self._joined(entries)) is not None:
                return part
            if recipe(entries):
                return None
        width = math.prod(entries.shape[1:]) + sum(atom.positions.shape[1] for atom in self.atoms)
        if is_inner or width > _MOST_ATOMS:
            raise refusal(self.name, "it is no function of a few linear predictors")
        positions = entries.among(tn.numbers(entries.shape_of(x))).reshape(count, -1)
        self.atoms.append(Atom(x, positions, placeholder(entries.shape, x.dtype)))
        return self.atoms[-1].stand_in

    def _joined(self, entries: Entries) -> Tensor | None:
        """Where each event reads one part of a concatenation, as the steps of a chain do."""
        axis, *parts = entries.x.owner.inputs
        axis, index = int(value_of(axis)) % entries.x.ndim, list(entries.index)
        starts = np.cumsum([0, *(entries.shape_of(part)[axis] for part in parts)])
        own = starts.searchsorted(index[axis], "right").reshape(entries.shape[0], -1) - 1
        if (own != own[:, :1]).any():
            return None
        if np.ptp(own):
            raise _Unlike(own[:, 0])
        index[axis] = index[axis] - starts[own.flat[0]]
        found = self(entries.of(parts[own.flat[0]], index))
        return broadcast(found, entries.shape).astype(entries.x.dtype)


def read_events(term: Term, structure: Structure, unknown: int) -> Iterator[Events]:
    """The factors of a term, in as few batches as it takes."""
    x = _with_joins(structure, as_float(term.log_values), unknown)
    x, gaps = _with_gaps(structure, x, unknown)
    nonlinear, shape = nonlinear_parts(structure, [x], unknown), structure.shape(x)
    batches = [np.arange(math.prod(shape))]
    for own in batches:
        reader, index = _Reader(term.name, structure, nonlinear), np.unravel_index(own, shape or 1)
        try:
            density = reader(_ByEvent(Entries(x, index, 1, structure.shape), len(own)))
        except _Unlike as unlike:
            batches += [own[unlike.args[0] == part] for part in np.unique(unlike.args[0])]
            continue
        rows = {}
        for _, _, old in reader.atoms:
            structure.model.examples.values[old] = np.zeros(old.type.shape, old.dtype)
            rows[old] = placeholder((None, *old.type.shape), old.dtype)
        picked = [density, *(y for entries, y in reader.items() if entries.x in gaps)]
        inputs, outputs = (
            [*structure.model.inputs, *rows.values()],
            vectorize(picked, rows, structure.shape),
        )
        functions = Compiled(inputs, outputs[:1]), Compiled(inputs, outputs[1:])
        yield Events(term.name, len(own), reader.atoms, *functions)


def _with_joins(structure: Structure, term: Tensor, unknown: int) -> Tensor:
    """`term` with nonlinear stacks of scalars as concatenations, whose entries can be followed."""
    nonlinear, changes = nonlinear_parts(structure, [term], unknown), dict[Any, Tensor]()
    for node in toposort([term]):
        if isinstance(node.op, MakeVector) and node.outputs[0] in nonlinear:
            parts = graphs.replace(node.inputs, changes)
            changes[node.outputs[0]] = at.join(0, *(x.dimshuffle("x") for x in parts))
    return graphs.replace([term], changes)[0]


def _comparisons(
    structure: Structure, term: Tensor, unknown: int
) -> Iterator[tuple[Any, list, list]]:
    """The comparisons; each side, or both signs of an absolute value; and which are affine."""
    nonlinear = nonlinear_parts(structure, [term], unknown)
    for node in toposort([term]):
        if (
            isinstance(maker(node.outputs[0]), _COMPARISONS)
            and structure.reads(*node.inputs) & unknown
        ):
            inner = [x.owner.inputs[0] if isinstance(maker(x), aes.Abs) else x for x in node.inputs]
            sides = [[x] if x is y else [x, -x] for x, y in zip(inner, node.inputs)]
            yield node, sides, [x for x in inner if x not in nonlinear]


def _without_guards(structure: Structure, term: Tensor, unknown: int) -> Tensor:
    """`term` with its tests for infinite predictors made at 0, so that they read no latent."""
    zeros = {x: at.zeros(x.type.shape, x.dtype) for x in list[Any](structure.bit)}
    while guards := [
        node.outputs[0]
        for node, _, affine in _comparisons(structure, term, unknown)
        if len(affine) == 2 and any(not structure.reads(x) and _is_infinite(x) for x in affine)
    ]:
        (term,) = graphs.replace([term], dict(zip(guards, graphs.replace(guards, zeros))))
    return term


def _is_infinite(x: Tensor) -> bool:
    leaves = graphs.leaves([x])
    return all(isinstance(v, Constant) for v in leaves) and not np.isfinite(value_of(x)).any()


def _with_gaps(structure: Structure, term: Tensor, unknown: int) -> tuple[Tensor, set[Tensor]]:
    """`term` with each comparison of a predictor as that of a gap with 0; and those gaps."""
    term, changes = _without_guards(structure, term, unknown), dict[Any, Tensor]()
    gaps = {x.inputs[0] for x in toposort([term]) if isinstance(maker(x.outputs[0]), aes.Sgn)}
    for node, sides, affine in _comparisons(structure, term, unknown):
        if structure.reads(*affine):
            a, b = (graphs.replace(side, changes) for side in sides)
            own = [[x - y for y in b] for x in a]
            gaps.update(*own)
            ends = [x[0] if len(x) == 1 else at.minimum(*x) for x in own]
            changes[node.outputs[0]] = node.op(ends[0] if len(a) == 1 else at.maximum(*ends), 0)
    return graphs.replace([term], changes)[0], gaps
