"""Tensors that are affine in a vector of unknowns, in a form that broadcasts.

``X @ beta`` is one row of columns with a matrix of weights, and ``x[:-1] @ A`` a column for each
step with one matrix for all. Nothing is spelled out along an axis on which it does not vary.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from aeppl_sigma.backend.graphs import as_float, constant
from aeppl_sigma.backend.shapes import Shape, compact, reshaped, shuffled, with_ndim
from aeppl_sigma.model.closed_forms import tensors as tn
from aeppl_sigma.model.closed_forms.tensors import Tensor

import aesara.tensor as at
import numpy as np

ABSENT = -1
"""In place of a column: this element has no such term."""


@dataclass(frozen=True, eq=False)
class Piece:
    """``(weights * x[columns]).sum(-1)``. Both broadcast to the tensor's shape plus a last axis."""

    columns: np.ndarray
    weights: Tensor

    @property
    def terms(self) -> int:
        """The length of the last axis."""
        return self.columns.shape[-1]


@dataclass(frozen=True, eq=False)
class Affine:
    """The sum of `pieces` and an `offset`, which broadcasts to `shape` and has as many axes."""

    shape: Shape
    pieces: tuple[Piece, ...]
    offset: Tensor

    @staticmethod
    def of_columns(columns: np.ndarray) -> "Affine":
        """The unknowns with these numbers."""
        piece = Piece(columns[..., None], tn.filled(1, columns.ndim + 1))
        return Affine(columns.shape, (piece,), tn.filled(0, columns.ndim))

    @staticmethod
    def known(value: Tensor) -> "Affine":
        """A tensor that is free of the unknowns."""
        return Affine(tn.shape_of(value), (), value)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def terms(self) -> int:
        """The number of terms of each element."""
        return sum(piece.terms for piece in self.pieces)

    @property
    def cells(self) -> int:
        """The number of terms of all elements together."""
        return math.prod(self.shape) * self.terms

    def linear(self) -> "Affine":
        """The sum of the pieces alone, with a zero offset."""
        return Affine(self.shape, self.pieces, tn.filled(0, self.ndim))

    def shuffled(self, order: Sequence[int | str]) -> "Affine":
        """As ``dimshuffle``."""
        longer = [*order, self.ndim]
        return Affine(
            tuple(1 if isinstance(axis, str) else self.shape[axis] for axis in order),
            tuple(
                Piece(shuffled(p.columns, longer), shuffled(p.weights, longer)) for p in self.pieces
            ),
            shuffled(self.offset, order),
        )

    def with_axis(self, position: int) -> "Affine":
        """With a new axis of length 1."""
        return self.shuffled([*range(position), "x", *range(position, self.ndim)])

    def broadcast(self, shape: Sequence[int]) -> "Affine":
        """As ``broadcast_to``."""
        x = self.shuffled([*["x"] * (len(shape) - self.ndim), *range(self.ndim)])
        return Affine(tuple(shape), x.pieces, x.offset)

    def mapped(self, function: Callable[[Tensor, Tensor], Tensor], other: Tensor) -> "Affine":
        """``function(self, other)``, for an elementwise function that is linear in the first."""
        x = self.broadcast(np.broadcast_shapes(self.shape, tn.shape_of(other)))
        other = with_ndim(other, x.ndim)
        longer = shuffled(other, [*range(x.ndim), "x"])
        pieces = tuple(Piece(p.columns, function(p.weights, longer)) for p in x.pieces)
        offset = x.offset if tn.is_all(x.offset, 0) else function(x.offset, other)
        return Affine(x.shape, pieces, offset)

    def __mul__(self, other: Tensor) -> "Affine":
        return self.mapped(tn.times, other)

    def __truediv__(self, other: Tensor) -> "Affine":
        return self * tn.entrywise(at.reciprocal, other)

    def __neg__(self) -> "Affine":
        return self * tn.filled(-1, 0)

    def __add__(self, other: "Affine") -> "Affine":
        shape = np.broadcast_shapes(self.shape, other.shape)
        a, b = self.broadcast(shape), other.broadcast(shape)
        return Affine(shape, _collected([*a.pieces, *b.pieces]), tn.plus(a.offset, b.offset))

    def __sub__(self, other: "Affine") -> "Affine":
        return self + -other

    def taken(self, positions: np.ndarray) -> "Affine":
        """``self.ravel()[positions]``, with zeros where a position is `ABSENT`."""
        present = positions != ABSENT
        if not present.any():
            return Affine(positions.shape, (), tn.filled(0, positions.ndim))
        pieces = []
        for piece in self.pieces:
            index = self._index(piece.columns.shape[:-1], positions)
            columns = piece.columns.reshape(-1, piece.terms)[index]
            columns = np.where(compact(present)[..., None], columns, ABSENT)
            columns = _without_unused_terms(columns, piece.terms)
            *outer, terms = tn.shape_of(piece.weights)
            index = self._index(outer, positions)[..., None] * terms + np.arange(terms)
            if columns is not None:
                pieces.append(Piece(columns, tn.at_positions(piece.weights, index)))
        offset = tn.at_positions(self.offset, self._index(tn.shape_of(self.offset), positions))
        if not present.all() and not tn.is_all(offset, 0):
            offset = tn.entrywise(at.switch, constant(present), offset, tn.filled(0, 0))
        offset = tn.filled(0, positions.ndim) if tn.is_all(offset, 0) else offset
        return Affine(positions.shape, _collected(pieces), offset)

    def _index(self, stored: Sequence[int], positions: np.ndarray) -> np.ndarray:
        """Where `positions` lie in an array of the shape `stored`, which broadcasts to ours."""
        if math.prod(stored) == 1:
            return np.zeros((1,) * positions.ndim, np.int64)
        if tuple(stored) != self.shape:
            places = np.broadcast_to(tn.numbers(stored), self.shape).ravel()
            positions = np.where(positions == ABSENT, ABSENT, places[positions])
        for axis in range(positions.ndim):
            # An absent element may take its place from any other.
            top = positions.max(axis, keepdims=True)
            if ((positions == top) | (positions == ABSENT)).all():
                positions = top
        return np.maximum(positions, 0)

    def summed(self, axis: int) -> "Affine":
        """The sum over one axis."""
        x = self.shuffled([*range(axis), *range(axis + 1, self.ndim), axis])
        last, length = x.ndim - 1, x.shape[-1]
        pieces = []
        for piece in x.pieces if length else ():
            columns, weights = piece.columns, piece.weights
            if columns.shape[last] == 1:
                pieces.append(Piece(columns[..., 0, :], _total(weights, last, length)))
                continue
            outer = tn.shape_of(weights)[:last]
            if tn.shape_of(weights)[last:] != (1, 1):
                weights = tn.stretched(weights, (*outer, length, piece.terms))
            weights = reshaped(weights, (*outer, math.prod(tn.shape_of(weights)[last:])))
            pieces.append(Piece(columns.reshape(*columns.shape[:last], -1), weights))
        return Affine(x.shape[:-1], _collected(pieces), _total(x.offset, last, length))

    def dot(self, matrix: Tensor) -> "Affine":
        """``self @ matrix``, over our last axis."""
        last, (length, width) = self.ndim - 1, tn.shape_of(matrix)
        shape = (*self.shape[:-1], width)
        common = [p for p in self.pieces if p.columns.shape[last] == 1]
        rest = tuple(piece for piece in self.pieces if piece not in common)
        others = Affine(self.shape, rest, self.linear().offset)
        spread = (others.with_axis(self.ndim) * matrix).summed(last)
        swap = [*range(last), last + 1, last]
        pieces = [
            Piece(p.columns, shuffled(_times_matrix(shuffled(p.weights, swap), matrix), swap))
            for p in common
        ]
        offset = self.offset if tn.is_all(self.offset, 0) else _times_matrix(self.offset, matrix)
        offset = tn.filled(0, self.ndim) if tn.is_all(offset, 0) else offset
        return Affine(shape, _collected([*spread.pieces, *pieces]) if length else (), offset)

    def substituted(self, columns: np.ndarray, values: "Affine") -> "Affine":
        """With the unknowns `columns` replaced by `values`, which has their shape."""
        lookup = np.full(columns.max(initial=0) + 2, ABSENT)
        lookup[columns] = tn.numbers(columns.shape)
        result = Affine(self.shape, (), self.offset)
        for piece in self.pieces:
            positions = lookup[np.minimum(piece.columns, len(lookup) - 1)]
            rest = _without_unused_terms(
                np.where(positions < 0, piece.columns, ABSENT), piece.terms
            )
            if rest is not None:
                result += Affine(self.shape, (Piece(rest, piece.weights),), self.linear().offset)
            if positions.max(initial=ABSENT) != ABSENT:
                result += (values.taken(positions) * piece.weights).summed(self.ndim)
        return result

    def merged(self) -> Piece:
        """All pieces as one."""
        if not self.pieces:
            return Piece(np.full((1,) * (self.ndim + 1), ABSENT), tn.filled(1, self.ndim + 1))
        return _joined_pieces(self.pieces, [piece.terms for piece in self.pieces], self.ndim)

    def moments_from(
        self,
        means: Tensor,
        variances: Tensor,
        locate: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> tuple[Tensor, Tensor]:
        """The moments of the pieces, if the terms of each element are uncorrelated.

        `locate` gives the flat positions of columns in their `means` and `variances`.
        """
        piece = self.merged()
        present = piece.columns != ABSENT
        weights = tn.times(piece.weights, as_float(present))
        positions = np.where(present, locate(piece.columns), 0)
        mean, variance = (tn.at_positions(x, positions) for x in (means, variances))
        if not tn.is_all(weights, 1):
            mean, variance = (
                tn.times(mean, weights),
                tn.entrywise(scaled_variance, variance, weights),
            )
        return _total(mean, self.ndim, piece.terms), _total(variance, self.ndim, piece.terms)

    def columns(self) -> np.ndarray:
        """The unknowns that it reads, in ascending order."""
        parts = [piece.columns.ravel() for piece in self.pieces]
        return np.flatnonzero(np.bincount(np.concatenate([[ABSENT], *parts]) + 1)[1:])


def scaled_variance(variance: Tensor, weight: Tensor) -> Tensor:
    """``variance * weight**2``. The least normal number stands for any that has underflowed."""
    tiny = np.finfo(variance.dtype).tiny
    scaled = at.switch(variance > tiny, variance, 0) * weight * weight
    return at.maximum(scaled, tiny * ((variance > 0) & at.neq(weight, 0)))


def joined(parts: Sequence[Affine], axis: int) -> Affine:
    """As ``concatenate``."""
    parts = [part for part in parts if part.shape[axis]] or parts[:1]
    lengths = [part.shape[axis] for part in parts]
    shape = (*parts[0].shape[:axis], sum(lengths), *parts[0].shape[axis + 1 :])
    offset = _joined_tensors([part.offset for part in parts], lengths, axis)
    if not any(part.pieces for part in parts):
        return Affine(shape, (), offset)
    pieces = [part.merged() for part in parts]
    terms = max(piece.terms for piece in pieces)
    return Affine(
        shape, (_joined_pieces([_padded(p, terms) for p in pieces], lengths, axis),), offset
    )


def _total(x: Tensor, axis: int, length: int) -> Tensor:
    """The sum over an axis of this `length`, along which `x` may broadcast."""
    repeats = length if tn.shape_of(x)[axis] == 1 else 1
    x = tn.times(tn.summed(x, [axis]), tn.filled(repeats, x.ndim))
    return shuffled(x, [other for other in range(x.ndim) if other != axis])


def _times_matrix(x: Tensor, matrix: Tensor) -> Tensor:
    outer, (length, width) = tn.shape_of(x)[:-1], tn.shape_of(matrix)
    rows = reshaped(tn.stretched(x, (*outer, length)), (math.prod(outer), length))
    product = tn.made(at.dot(rows, matrix), [rows, matrix], (math.prod(outer), width))
    return reshaped(product, (*outer, width))


def _without_unused_terms(columns: np.ndarray, terms: int) -> np.ndarray | None:
    """`columns`, compact on all but the last axis. None if they are all absent."""
    if columns.max(initial=ABSENT) == ABSENT:
        return None
    columns = compact(columns)
    return np.broadcast_to(columns, (*columns.shape[:-1], terms))


def _collected(pieces: Sequence[Piece]) -> tuple[Piece, ...]:
    """With the weights of equal columns added, so that reuse does not multiply the pieces."""
    found: dict[tuple, list[Piece]] = {}
    for piece in pieces:
        columns = piece.columns
        alike = found.setdefault((columns.shape, *columns.flat[:2], *columns.flat[-1:]), [])
        for position, other in enumerate(alike):
            if np.array_equal(other.columns, columns):
                alike[position] = Piece(columns, tn.plus(other.weights, piece.weights))
                break
        else:
            alike.append(piece)
    return tuple(piece for alike in found.values() for piece in alike)


def _padded(piece: Piece, terms: int) -> Piece:
    if piece.terms == terms:
        return piece
    ndim = piece.columns.ndim
    filler = Piece(np.full((1,) * (ndim - 1) + (terms - piece.terms,), ABSENT), tn.filled(1, ndim))
    return _joined_pieces([piece, filler], [piece.terms, filler.terms], ndim - 1)


def _part_shapes(shapes: Sequence[Shape], lengths: Sequence[int], axis: int) -> list[Shape]:
    common = [max(sizes) if min(sizes) else 0 for sizes in zip(*shapes)]
    return [(*common[:axis], length, *common[axis + 1 :]) for length in lengths]


def _joined_pieces(pieces: Sequence[Piece], lengths: Sequence[int], axis: int) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    shapes = _part_shapes([piece.columns.shape for piece in pieces], lengths, axis)
    columns = np.concatenate([np.broadcast_to(p.columns, s) for p, s in zip(pieces, shapes)], axis)
    # The weights of absent terms are free to be those of a neighbour.
    present = [piece.columns.max(initial=ABSENT) != ABSENT for piece in pieces]
    model = pieces[int(np.argmax(present))].weights
    model = model if tn.shape_of(model)[axis] == 1 else tn.filled(1, model.ndim)
    weights = [piece.weights if flag else model for piece, flag in zip(pieces, present)]
    return Piece(columns, _joined_tensors(weights, lengths, axis))


def _joined_tensors(parts: Sequence[Tensor], lengths: Sequence[int], axis: int) -> Tensor:
    """`parts`, each broadcast to its length, end to end. The result may broadcast too."""
    first = parts[0]
    if tn.shape_of(first)[axis] == 1 and all(x is first for x in parts):
        return first
    for value in (0, 1, -1):
        if all(tn.is_all(x, value) for x in parts):
            return tn.filled(value, first.ndim)
    shapes = _part_shapes([tn.shape_of(x) for x in parts], lengths, axis)
    return tn.concatenated([tn.stretched(x, shape) for x, shape in zip(parts, shapes)], axis)
