"""Any linear-Gaussian part of a model, as one sparse least-squares system."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any

from aeppl_sigma.backend.evaluator import Evaluator
from aeppl_sigma.backend.graphs import float_dtype, placeholder
from aeppl_sigma.errors import TooLarge
from aeppl_sigma.model.closed_forms import tensors as tn
from aeppl_sigma.model.closed_forms.affine import ABSENT, Affine, Piece
from aeppl_sigma.model.closed_forms.equations import Equation
from aeppl_sigma.model.closed_forms.separation import Separator
from aeppl_sigma.model.closed_forms.tensors import Tensor
from aeppl_sigma.model.closed_forms.tracing import MAX_CELLS, Tracer
from aeppl_sigma.model.ir import Batched
from aeppl_sigma.model.vectorize import batch_rule
from aeppl_sigma.ops.gaussian import Draws, GaussianOp, LogIntegral, RowMoments, System
from aeppl_sigma.ops.gaussian_plan import Rows, offsets
from aeppl_sigma.ops.gaussian_scales import Scales

import numpy as np
from aesara.graph.basic import Apply, Constant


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

    def positions(self, key: Any, make: Any, shape: tn.Shape) -> np.ndarray:
        """Where the entries of the tensor ``make()`` lie, which is made once for each `key`."""
        if key not in self._starts:
            self._starts[key] = self._size
            self._parts.append(tn.flat(make()))
            self._size += tn.size_of(self._parts[-1])
        return self._starts[key] + tn.numbers(shape)

    def tensor(self) -> Tensor:
        return tn.concatenated(self._parts)


def _product(scalars: Sequence[tuple[Tensor, int]]) -> Tensor:
    factors = [(tn.reshaped(x, ()), power) for x, power in scalars]
    return reduce(lambda x, f: x * f[0] if f[1] > 0 else x / f[0], factors, tn.filled(1, 0))


class _Entries:
    """Turns affine tensors into `Rows`. What other latents decide goes into `varying`."""

    def __init__(self, n: int, separate: Separator, varying: _Vector) -> None:
        self.n, self.separate, self.varying = n, separate, varying
        self._fixed = _Vector()
        self.divisors: list[tuple[np.ndarray, int]] = []
        self._tables: list[list[np.ndarray]] = [[np.zeros(0, np.int64)] * 3]
        self._lengths = [np.zeros(0, np.int64)]

    def add(self, x: Affine, mask: np.ndarray | bool = True, sd: int = 0) -> None:
        """Append a row for each element of `x` in `mask`, divided by the factor at `sd`."""
        if x.cells > MAX_CELLS:
            raise TooLarge(
                f"A normal mean has {x.cells:,} terms in latents, and the limit is {MAX_CELLS:,}. "
                "Split the data, or use `log_density` with a sampler."
            )
        constant = Piece(
            np.full((1,) * (x.ndim + 1), self.n), tn.shuffled(x.offset, [*range(x.ndim), "x"])
        )
        found = [
            [np.broadcast_to(a, (*x.shape, piece.terms)) for a in self._term(piece, sd, *product)]
            for piece in (*x.pieces, constant)
            for product in self.separate(piece.weights)
        ]
        columns, fixed, varying = (np.concatenate(arrays, -1) for arrays in zip(*found))
        mask = np.broadcast_to(mask, x.shape)
        used = (columns != ABSENT) & mask[..., None]
        self._lengths.append(used.sum(-1)[mask].ravel())
        self._tables.append([array[used] for array in (columns, varying, fixed)])
        self.divisors.append((self._tables[-1][1], sd))

    def _term(self, piece: Piece, sd: int, scalars: tuple, tensor: Tensor) -> list[np.ndarray]:
        """The columns, and the positions of the fixed and of the varying factors."""
        key = (sd, frozenset(Counter(scalars).items())) if sd or scalars else "one"
        shape, columns = tn.shape_of(tensor), piece.columns
        if self.separate.structure.reads(tensor):
            scaled = self.varying.positions(
                (key, tensor), lambda: tn.sized(tensor * _product(scalars), shape), shape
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


def coefficients(tracer: Tracer, equations: Sequence[Equation]) -> tuple[Rows, Tensor]:
    """The linear parts of the residuals as rows, and the value of each entry."""
    entries = _Entries(tracer.n, Separator(tracer.structure), _Vector())
    for equation in equations:
        entries.add((equation.value - equation.mean).linear(), equation.mask)
    rows, fixed = entries.finish()
    return rows, tn.times(fixed, tn.at_positions(entries.varying.tensor(), rows.factors))


class SparseSystem:
    """The joint Gaussian that `equations` define over the columns of `tracer`."""

    def __init__(self, tracer: Tracer, equations: Sequence[Equation]) -> None:
        self.n, self._varying = tracer.n, _Vector()
        self._separate = Separator(tracer.structure)
        entries = _Entries(self.n, self._separate, self._varying)
        self._constants = []
        for equation in equations:
            sd, equation = self._split_sd(equation)
            residual, constant = equation.whitened()
            entries.add(residual, equation.mask, sd)
            self._constants.append(constant)
        rows, self.fixed = entries.finish()
        self.varying = self._varying.tensor()
        divisors, counts = np.zeros((2, tn.size_of(self.varying)), np.int64)
        for equation, (factors, sd) in zip(equations, entries.divisors):
            divisors[factors] = sd
            counts[sd] += equation.mask.sum() if sd else 0
        self.system = System(rows, Scales(divisors, counts) if counts.any() else None)

    def _split_sd(self, equation: Equation) -> tuple[int, Equation]:
        """The position of a scalar factor of the noise, or 0, and the equation without it."""
        (scalars, rest), *others = self._separate(equation.noise)
        plain = scalars and not others and isinstance(rest, Constant) and np.all(rest.data > 0)
        # A latent's sd is explored in its log, where the rounding does no harm.
        latent = self._separate.structure.reads(equation.noise)
        if not plain or latent or equation.is_vector or equation.is_noiseless:
            return 0, equation
        sd = self._varying.positions(("sd", scalars), lambda: _product(scalars), ())
        return int(sd), replace(equation, noise=rest)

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
        mean, variance = (tn.reshaped(tn.sized(both[i], (len(probes),)), x.shape) for i in (0, 1))
        return mean, variance

    def draw(self, given: Batched, n: int, rng: np.random.Generator) -> np.ndarray:
        """`n` draws of all columns."""
        fixed, varying = given([self.fixed, self.varying])
        noise = rng.standard_normal((n, self.n)).astype(float_dtype())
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
