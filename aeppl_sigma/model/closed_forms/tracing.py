"""Reading an Aesara expression as an `Affine` function of some latents."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.backend.graphs import as_float, constant, replace
from aeppl_sigma.backend.shapes import Shape, reshaped, shuffled
from aeppl_sigma.model import indexing
from aeppl_sigma.model.closed_forms import tensors as tn
from aeppl_sigma.model.closed_forms.affine import ABSENT, Affine, Piece, joined
from aeppl_sigma.model.closed_forms.structure import MOVES, Structure, union
from aeppl_sigma.model.closed_forms.tensors import Tensor
from aeppl_sigma.model.vectorize import IDENTITIES

import aesara.scalar as aes
import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Apply, Variable
from aesara.raise_op import CheckAndRaise
from aesara.tensor.basic import Alloc, Join, MakeVector
from aesara.tensor.blas import BatchedDot
from aesara.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from aesara.tensor.extra_ops import BroadcastTo, CumOp, Repeat
from aesara.tensor.math import Dot, MatMul
from aesara.tensor.shape import Reshape

MAX_CELLS = 1 << 26
"""The most terms that are spelled out for one expression."""

_PRODUCTS = (Dot, BatchedDot, MatMul)
_KEEPS = (*IDENTITIES, CheckAndRaise)
_SHAPES = (*_KEEPS, Reshape, Alloc, BroadcastTo, DimShuffle)


class NotAffine(Exception):
    """An expression is not affine in the unknowns, or is too large to write out."""


def affine_operands(node: Apply) -> tuple[Sequence[int], bool]:
    """The inputs in which `node` is affine, and whether it is so in all of them at once."""
    op, every = node.op, range(node.nin)
    kind = type(getattr(op, "scalar_op", None))
    if getattr(node.outputs[0], "dtype", "")[:5] != "float":
        return (), True
    if isinstance(op, _PRODUCTS) or (isinstance(op, Elemwise) and kind is aes.Mul):
        return every, False
    if isinstance(op, Elemwise):
        if kind in (aes.Add, aes.Sub, aes.Neg, aes.Identity, aes.Cast, aes.Second):
            return every, True
        return {aes.TrueDivide: (0,), aes.Switch: (1, 2)}.get(kind, ()), True
    sums = (isinstance(op, CAReduce) and kind is aes.Add) or getattr(op, "mode", "") == "add"
    if isinstance(op, (*_SHAPES, *MOVES, Repeat)) or (isinstance(op, (CAReduce, CumOp)) and sums):
        return (0,), True
    if isinstance(op, (Join, MakeVector)):
        return every, True
    return (0, 1) if isinstance(op, indexing.WRITES) else (), True


def obstacles(structure: Structure, node: Apply, unknown: int, products: bool = True) -> int:
    """Some of the `unknown` latents, without which `node` is affine in the others.

    Unless `products` is set, a product of unknown factors passes.
    """
    reads = [structure.reads(x) & unknown for x in node.inputs]
    if not structure.reads(*node.outputs) & unknown:
        return 0
    positions, jointly = affine_operands(node)
    others = [x for position, x in enumerate(node.inputs) if position not in positions]
    if isinstance(node.op, indexing.WRITES) and structure.reads(*others):
        return union(reads)
    if isinstance(node.op, (*indexing.READS, Repeat)) and structure.reads(*others):
        return 0 if _is_lookup(structure, node) else union(reads)
    found = 0 if isinstance(node.op, _SHAPES) and positions else structure.reads(*others) & unknown
    if found or jointly or not products or sum(map(bool, reads)) < 2:
        return found
    # Of the factors of a product, the largest stays unknown.
    reads.remove(max(reads, key=structure.size))
    return union(reads)


def _is_lookup(structure: Structure, node: Apply) -> bool:
    """Whether `node` picks from a short first axis by one finite latent, or a few."""
    if (
        isinstance(node.op, Repeat)
        or node.nin != 2
        or "int" not in getattr(node.inputs[1], "dtype", "")
    ):
        return False
    index = structure.reads(node.inputs[1])
    along_first = len(getattr(node.op, "idx_list", [0])) == 1
    return along_first and structure.finite(index) == index and not structure.plates(index)


class Tracer:
    """Writes expressions in terms of the entries of the `unknown` latents.

    A running sum of a latent would make every term depend on all those before it. So while the
    tracer is `open`, it changes variables: the sums take over the columns of their summands.

    Attributes
    ----------
    columns
        The numbers of each latent's entries.
    log_jacobian
        Of that change of variables, as tensors to add up.
    """

    def __init__(self, structure: Structure, unknown: int) -> None:
        self.structure, self.unknown, self.open = structure, unknown, True
        self.columns: dict[Variable, np.ndarray] = {}
        self.n = 0
        for site in structure.sites_in(unknown):
            self.columns[site.latent] = self.n + tn.numbers(structure.shape(site.latent))
            self.n += self.columns[site.latent].size
        self._traced = {latent: Affine.of_columns(ids) for latent, ids in self.columns.items()}
        for old, new in structure.aliases.items():
            if new in self._traced:
                self._traced[old] = self._traced[new]
        self.log_jacobian: list[Tensor] = []

    def __call__(self, expression: Variable) -> Affine:
        """`expression`, in terms of the columns as they are now."""
        if self.structure.reads(expression) & self.unknown:
            for node in toposort([expression], self):
                if obstacles(self.structure, node, self.unknown):
                    raise NotAffine
                self._traced[node.outputs[0]] = self._rule(node)
        return self._get(expression)

    def __contains__(self, variable: Variable) -> bool:
        """Whether there is nothing left to trace behind `variable`."""
        return variable in self._traced or not self.structure.reads(variable) & self.unknown

    def _get(self, variable: Variable) -> Affine:
        return self._traced.get(variable) or Affine.known(self.structure.sized(variable))

    def _rule(self, node: Apply) -> Affine:
        op, shape = node.op, self.structure.shape(node.outputs[0])
        if isinstance(op, Elemwise):
            return self._elemwise(type(op.scalar_op), node.inputs).broadcast(shape)
        if isinstance(op, MakeVector):
            return joined([self._get(x).broadcast((1,)) for x in node.inputs], 0)
        if isinstance(op, Join):
            axis = int(self.structure.concrete(node.inputs[0])) % len(shape)
            return joined([self._get(x) for x in node.inputs[1:]], axis)
        if isinstance(op, _PRODUCTS):
            return self._dot(node)
        x = self._get(node.inputs[0])
        if isinstance(op, DimShuffle):
            return x.shuffled(op.new_order)
        if isinstance(op, (*_KEEPS, Alloc, BroadcastTo)):
            return x.broadcast(shape)
        if isinstance(op, CAReduce):
            axes = range(x.ndim) if op.axis is None else [axis % x.ndim for axis in op.axis]
            return reduce(Affine.summed, sorted(axes, reverse=True), x)
        if isinstance(op, CumOp):
            x = x.taken(np.arange(math.prod(x.shape))) if op.axis is None and x.ndim != 1 else x
            return self._running_sum(x, (op.axis or 0) % x.ndim)
        if isinstance(op, indexing.WRITES):
            return self._write(node, x)
        if not isinstance(op, Reshape) and self.structure.reads(*node.inputs[1:]):
            return self._lookup(x, self.structure.sized(node.inputs[1]))
        return x.taken(self.structure.moved(node, [tn.numbers(x.shape)]))

    def _elemwise(self, kind: type, inputs: Sequence[Variable]) -> Affine:
        parts = [self._get(x) for x in inputs]
        if kind is aes.Add:
            return reduce(Affine.__add__, parts)
        if kind is aes.Sub:
            return parts[0] - parts[1]
        if kind is aes.Neg:
            return -parts[0]
        if kind is aes.TrueDivide:
            return parts[0] / parts[1].offset
        if kind is aes.Mul:
            parts.sort(key=lambda part: not part.pieces)
            return reduce(lambda x, factor: x * factor.offset, parts)
        if kind is aes.Switch:
            zero, test = tn.filled(0, 0), parts[0].offset
            then = parts[1].mapped(lambda x, c: tn.entrywise(at.switch, c, x, zero), test)
            other = parts[2].mapped(lambda x, c: tn.entrywise(at.switch, c, zero, x), test)
            return then + other
        return parts[-1]

    def _dot(self, node: Apply) -> Affine:
        a, b = map(self._get, node.inputs)
        core = 1 + isinstance(node.op, BatchedDot)
        a_is_vector, b_is_vector = a.ndim == core, b.ndim == core
        a = a.with_axis(core - 1) if a_is_vector else a
        b = b.with_axis(core) if b_is_vector else b
        if max(a.ndim, b.ndim) > 2:
            a, b = a.with_axis(a.ndim), b.with_axis(b.ndim - 2)
            terms = b * a.offset if b.pieces else a * b.offset
            shape = np.broadcast_shapes(a.shape, b.shape)
            product = terms.broadcast(shape).summed(len(shape) - 2)
        elif b.pieces:
            matrix = tn.stretched(a.offset, a.shape)
            product = b.shuffled([1, 0]).dot(shuffled(matrix, [1, 0])).shuffled([1, 0])
        else:
            product = a.dot(tn.stretched(b.offset, b.shape))
        *lead, rows, columns = range(product.ndim)
        return product.shuffled(
            [*lead, *[rows] * (not a_is_vector), *[columns] * (not b_is_vector)]
        )

    def _lookup(self, x: Affine, index: Tensor) -> Affine:
        """``x[index]`` for an index that varies: a sum over all entries, with weights 0 or 1."""
        length, extra = x.shape[0], index.ndim
        index = shuffled(index, [*range(extra), *["x"] * x.ndim])
        states = reshaped(as_float(np.arange(length)), (length, *[1] * (x.ndim - 1)))
        wrapped = tn.entrywise(at.mod, index, tn.filled(length, 0))
        return (x * as_float(tn.entrywise(at.eq, wrapped, states))).summed(extra)

    def _write(self, node: Apply, x: Affine) -> Affine:
        index = [
            self.structure.concrete(i) if isinstance(i, Variable) else i
            for i in indexing.indices_of(node)
        ]
        targets = tn.numbers(x.shape)[tuple(index)].ravel()
        y = self._get(node.inputs[1]).broadcast(np.shape(tn.numbers(x.shape)[tuple(index)]))
        size = math.prod(x.shape)
        if node.op.set_instead_of_inc:
            sources = np.full(size, ABSENT)
            sources[targets] = np.arange(len(targets))
            sources = sources.reshape(x.shape)
            return x.taken(np.where(sources < 0, tn.numbers(x.shape), ABSENT)) + y.taken(sources)
        if size * np.bincount(targets).max(initial=0) > MAX_CELLS:
            raise NotAffine
        terms = tn.sources_of(targets, size)
        return x + y.taken(terms.reshape(*x.shape, terms.shape[1])).summed(x.ndim)

    def _running_sum(self, x: Affine, axis: int) -> Affine:
        offset = x.offset
        if not tn.is_all(offset, 0):
            shape = list(tn.shape_of(offset))
            shape[axis] = x.shape[axis]
            offset = tn.stretched(offset, shape)
            offset = tn.made(at.cumsum(offset, axis), [offset], shape)
        before = _shifted(x.shape, axis)
        sums = self._take_over(x.linear(), axis, lambda own: own - own.taken(before))
        if sums is None:
            length = x.shape[axis]
            if length * max(x.cells, length) > MAX_CELLS:
                raise NotAffine
            order = [*range(axis), *range(axis + 1, x.ndim), axis]
            sums = x.linear().shuffled(order).dot(as_float(np.tri(length).T))
            sums = sums.shuffled(np.argsort(order).tolist())
        return Affine(x.shape, sums.pieces, offset)

    def _take_over(self, x: Affine, axis: int, undo: Callable[[Affine], Affine]) -> Affine | None:
        """New unknowns for which `undo` gives `x`, in the columns of one of its pieces."""
        pivot = next((p for p in x.pieces if self.open and self._can_solve_for(p, x, axis)), None)
        if pivot is None:
            return None
        columns, weights = pivot.columns[..., 0], shuffled(pivot.weights, range(x.ndim))
        own = Affine.of_columns(columns)
        rest = Affine(x.shape, tuple(piece for piece in x.pieces if piece is not pivot), x.offset)
        present = columns != ABSENT
        old = ((undo(own) - rest) / weights).taken(np.flatnonzero(present))
        replaced = columns[present]
        for variable, traced in self._traced.items():
            self._traced[variable] = traced.substituted(replaced, old)
        logs = tn.entrywise(lambda w: -at.log(abs(w)), weights)
        self.log_jacobian.append(tn.times(logs, counts(present, tn.shape_of(logs))))
        return own

    def _can_solve_for(self, piece: Piece, x: Affine, axis: int) -> bool:
        """Whether `piece` gives each element, past any empty first steps, its own unknown."""
        if piece.columns.shape != (*x.shape, 1) or not piece.columns.size:
            return False
        present = piece.columns != ABSENT
        own = piece.columns[present]
        rest = Affine(x.shape, tuple(p for p in x.pieces if p is not piece), x.offset)
        if (np.diff(present.astype(int), axis=axis) < 0).any() or np.bincount(own).max() > 1:
            return False
        if np.isin(rest.columns(), own).any():
            return False
        if any(((p.columns != ABSENT) & ~present).any() for p in rest.pieces):
            return False
        # The weights must not vanish: for no state of a finite latent, and not by an input alone.
        structure = self.structure
        reads, examples = structure.reads(piece.weights), structure.model.examples
        typical = {s.latent: constant(examples.value(s.latent)) for s in structure.sites_in(reads)}
        (nonzero,) = replace([at.all(at.neq(piece.weights, 0))], typical)
        return not structure.finite(reads) and bool(structure.concrete(nonzero))


def _shifted(shape: Shape, axis: int) -> np.ndarray:
    """For each element, the position of the one before it along `axis`."""
    positions = np.roll(tn.numbers(shape), 1, axis)
    positions[(slice(None),) * axis + (slice(1),)] = ABSENT
    return positions


def counts(chosen: np.ndarray, stored: Shape) -> Tensor:
    """How many `chosen` elements share each entry of an array of the shape `stored`."""
    axes = tuple(axis for axis, size in enumerate(stored) if size == 1)
    return as_float(chosen.sum(axes, keepdims=True))
