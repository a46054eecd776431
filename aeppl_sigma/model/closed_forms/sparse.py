"""Any linear-Gaussian part of a model, as one sparse least-squares system."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any

from aeppl_sigma.backend.evaluator import Evaluator
from aeppl_sigma.backend.graphs import float_dtype, placeholder
from aeppl_sigma.backend.resources import memory_limit
from aeppl_sigma.backend.shapes import (
    Shape,
    padded,
    reshaped,
    shuffled,
    with_ndim,
    with_shape,
)
from aeppl_sigma.errors import TooLarge
from aeppl_sigma.model.closed_forms import tensors as tn
from aeppl_sigma.model.closed_forms.affine import ABSENT, Affine, Piece
from aeppl_sigma.model.closed_forms.equations import Equation
from aeppl_sigma.model.closed_forms.separation import Separator
from aeppl_sigma.model.closed_forms.tensors import Tensor
from aeppl_sigma.model.closed_forms.tracing import Tracer
from aeppl_sigma.model.ir import Batched
from aeppl_sigma.model.vectorize import batch_rule
from aeppl_sigma.ops.gaussian import (
    Draws,
    GaussianOp,
    LogIntegral,
    RowMoments,
    Rows,
    System,
    offsets,
)
from aeppl_sigma.ops.mvnormal import Congruence, StopGradient

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Apply, Constant

_BYTES_PER_TERM, _FEW_TERMS = 170, 100_000


@batch_rule.register
def _gaussian(op: GaussianOp, node: Apply, inputs: Any, batched: Any, shape_of: Any) -> Any:
    if all(position in op.batched_inputs for position in np.flatnonzero(batched)):
        return op.make_node(*inputs).outputs
    return batch_rule.dispatch(object)(op, node, inputs, batched, shape_of)


class _Vector:
    """Tensors laid end to end, each once."""

    def __init__(self) -> None:
        self._starts: dict[Any, int] = {"one": 0}
        self._parts = [tn.filled(1, 1)]
        self._size = 1

    def copy(self) -> "_Vector":
        other = copy.copy(self)
        other._starts, other._parts = dict(self._starts), list(self._parts)
        return other

    def positions(self, key: Any, make: Any, shape: Shape) -> np.ndarray:
        """Where the entries of the tensor ``make()`` lie, which is made once for each `key`."""
        if key not in self._starts:
            self._starts[key] = self._size
            self._parts.append(tn.flat(make()))
            self._size += tn.size_of(self._parts[-1])
        return self._starts[key] + tn.numbers(shape)

    def tensor(self) -> Tensor:
        return tn.concatenated(self._parts)


def _product(scalars: Sequence[tuple[Tensor, int]]) -> Tensor:
    factors = [(reshaped(x, ()), power) for x, power in scalars]
    return reduce(lambda x, f: x * f[0] if f[1] > 0 else x / f[0], factors, tn.filled(1, 0))


class _Entries:
    """Turns affine tensors into `Rows`. What other latents decide goes into `varying`."""

    def __init__(self, n: int, separate: Separator, varying: _Vector) -> None:
        self.n, self.separate, self.varying = n, separate, varying
        self._fixed, self._cells = _Vector(), 0
        self._tables: list[list[np.ndarray]] = [[np.zeros(0, np.int64)] * 3]
        self._lengths = [np.zeros(0, np.int64)]

    def add(self, x: Affine, mask: np.ndarray | bool = True) -> None:
        """Append a row for each element of `x` in `mask`."""
        self._cells += x.cells + math.prod(x.shape)
        if self._cells > _FEW_TERMS and self._cells > (most := memory_limit() // _BYTES_PER_TERM):
            raise TooLarge(
                f"Normal means have {self._cells:,} terms, and {most:,} fit in memory. Raise "
                "`memory=`, split the data, or use `log_density` with a sampler."
            )
        constant = Piece(
            np.full((1,) * (x.ndim + 1), self.n), shuffled(x.offset, [*range(x.ndim), "x"])
        )
        found = [
            [np.broadcast_to(a, (*x.shape, piece.terms)) for a in self._term(piece, *product)]
            for piece in (*x.pieces, constant)
            for product in self.separate(piece.weights)
        ]
        columns, fixed, varying = (np.concatenate(arrays, -1) for arrays in zip(*found))
        mask = np.broadcast_to(mask, x.shape)
        used = (columns != ABSENT) & mask[..., None]
        self._lengths.append(used.sum(-1)[mask].ravel())
        self._tables.append([array[used] for array in (columns, varying, fixed)])

    def _term(self, piece: Piece, scalars: tuple, tensor: Tensor) -> list[np.ndarray]:
        """The columns, and the positions of the fixed and of the varying factors."""
        key = frozenset(Counter(scalars).items()) if scalars else "one"
        shape, columns = tn.shape_of(tensor), piece.columns
        if self.separate.structure.reads(tensor):
            scaled = self.varying.positions(
                (key, tensor), lambda: with_shape(tensor * _product(scalars), shape), shape
            )
            return [columns, np.zeros((), np.int64), scaled]
        if isinstance(tensor, Constant):
            columns = np.where(tensor.data == 0, ABSENT, columns)
        factor = self.varying.positions(key, lambda: _product(scalars), ())
        return [columns, self._fixed.positions(tensor, lambda: tensor, shape), factor]

    def finish(self) -> tuple[Rows, Tensor]:
        """The rows, and their fixed values."""
        columns, factors, positions = map(np.concatenate, zip(*self._tables))
        rows = Rows(self.n, offsets(np.concatenate(self._lengths)), columns, factors)
        return rows, tn.at_positions(self._fixed.tensor(), positions)


def as_rows(
    tracer: Tracer, parts: Iterable[tuple[Affine, np.ndarray | bool]]
) -> tuple[Rows, Tensor, Tensor]:
    """A row for each element of each tensor that its mask keeps; then `fixed` and `varying`."""
    entries = _Entries(tracer.n, Separator(tracer.structure), _Vector())
    for x, mask in parts:
        entries.add(x, mask)
    return *entries.finish(), entries.varying.tensor()


def coefficients(tracer: Tracer, equations: Sequence[Equation]) -> tuple[Rows, Tensor]:
    """The linear parts of the residuals as rows, and the value of each entry."""
    residuals = [((each.value - each.mean).linear(), each.mask) for each in equations]
    rows, fixed, varying = as_rows(tracer, residuals)
    return rows, tn.times(fixed, tn.at_positions(varying, rows.factors))


def _may_lose_digits(equation: Equation, shape: Shape) -> bool:
    """Whether the derivative in a factor of the noise, of this `shape`, may vanish with the noise.

    It does not if each of its entries has more rows than unknowns, as some then keep a residual.
    """
    mask = equation.event_mask
    summed = tuple(axis for axis in range(mask.ndim) if shape[axis] == 1)
    pieces, rows = (*equation.value.pieces, *equation.mean.pieces), mask.sum(summed)
    terms = sum(math.prod(p.columns.shape[axis] for axis in (*summed, mask.ndim)) for p in pieces)
    terms *= shape[-1] if equation.is_vector else 1
    unknowns = len(equation.value.columns()) + len(equation.mean.columns())
    return bool(np.any((rows > 0) & (rows <= min(terms, unknowns))))


def _detached(equation: Equation, separate: Separator) -> tuple[Equation, list[Tensor]]:
    """The equation with no gradient through small noises, and the log scales that carry it instead.

    Each is a tensor of blocks for the events of a `System`.
    """
    noise = equation.noise
    if isinstance(noise, Constant) or equation.is_noiseless:
        return equation, []
    if equation.is_vector:
        if not _may_lose_digits(equation, tn.shape_of(noise)):
            return equation, []
        equation = replace(equation, noise=StopGradient()(noise))
        return equation, [Congruence()(noise, equation.inverse_root) / 2]
    (scalars, tensor), *others = separate(noise)
    factors = [noise]
    if scalars and not others and not separate.structure.reads(tensor):
        factors = [with_ndim(_product(scalars), noise.ndim), tensor]
    small = [x for x in factors if not isinstance(x, Constant)]
    small = [x for x in small if _may_lose_digits(equation, tn.shape_of(x))]
    if small:
        factors = [StopGradient()(x) if x in small else x for x in factors]
        equation = replace(equation, noise=reduce(tn.times, factors))
    return equation, [padded(tn.entrywise(at.log, x), 0, 2) for x in small]


def _events(equation: Equation, first: int, blocks: np.ndarray) -> np.ndarray:
    """The events of an equation whose rows start at `first`, for these positions of its blocks."""
    mask = equation.event_mask
    positions, size = np.broadcast_to(blocks[..., 0, 0], mask.shape)[mask], blocks.shape[-1]
    starts = first + size * np.arange(len(positions))
    return np.stack([starts, np.full_like(starts, size), positions], 1)


class SparseSystem:
    """The joint Gaussian that `equations` define over the columns of `tracer`."""

    def __init__(self, tracer: Tracer, equations: Sequence[Equation]) -> None:
        self.n, self._varying = tracer.n, _Vector()
        self._separate = Separator(tracer.structure)
        entries = _Entries(self.n, self._separate, self._varying)
        self._constants, first, fixed_scales = [], 0, _Vector()
        events = {x: [np.zeros((0, 3), np.int64)] for x in (fixed_scales, self._varying)}
        for equation in equations:
            equation, log_scales = _detached(equation, self._separate)
            for x in log_scales:
                varies = tn.size_of(x) == 1 or tracer.structure.reads(x)
                vector = self._varying if varies else fixed_scales
                blocks = vector.positions(x, lambda x=x: x, tn.shape_of(x))
                events[vector].append(_events(equation, first, blocks))
            residual, constant = equation.whitened()
            entries.add(residual, equation.mask)
            self._constants.append(constant)
            first += int(equation.mask.sum())
        rows, self.fixed = entries.finish()
        self.varying = self._varying.tensor()
        fixed_events, varying_events = map(np.concatenate, events.values())
        if len(fixed_events):
            self.fixed = tn.concatenated([self.fixed, fixed_scales.tensor()])
            fixed_events[:, 2] += len(rows.columns)
        self.system = System(rows, fixed_events, varying_events)

    def log_terms(self) -> list[Tensor]:
        """Tensors whose entries add up to the log of the integral over the unknowns."""
        return [LogIntegral(self.system)(self.fixed, self.varying), *self._constants]

    def moments(self, x: Affine) -> tuple[Tensor, Tensor]:
        """The mean and the variance of each element of `x`, which has no offset."""
        # Questions about single unknowns share one node, so many named scalars are solved once.
        return self._row_moments(x) if x.terms > 1 else x.moments_from(*self._marginals)

    @cached_property
    def _marginals(self) -> tuple[Tensor, Tensor]:
        return self._row_moments(Affine.of_columns(np.arange(self.n)))

    def _row_moments(self, x: Affine) -> tuple[Tensor, Tensor]:
        entries = _Entries(self.n, self._separate, self._varying.copy())
        entries.add(x)
        probes, fixed = entries.finish()
        both = RowMoments(self.system, probes)(self.fixed, entries.varying.tensor(), fixed)
        mean, variance = (reshaped(with_shape(both[i], (len(probes),)), x.shape) for i in (0, 1))
        return mean, variance

    def draw(self, given: Batched, n: int, rng: np.random.Generator) -> np.ndarray:
        """`n` draws of all columns."""
        fixed, varying = given([self.fixed, self.varying])
        noise = rng.standard_normal((n, self.n)).astype(float_dtype(), copy=False)
        if len(fixed) == 1:
            return self._draws(fixed[0], varying, noise)[0]
        varying = np.broadcast_to(varying, (n, varying.shape[1]))
        return np.concatenate(
            [self._draws(f, v[None], z[None])[0] for f, v, z in zip(fixed, varying, noise)]
        )

    @cached_property
    def _draws(self) -> Evaluator:
        inputs = [placeholder((None,) * ndim) for ndim in (1, 2, 2)]
        return Evaluator(inputs, [Draws(self.system)(*inputs)])
