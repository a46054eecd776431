"""The normal law with the log density ``shifts @ u - precisions @ u**2 / 2``, for ``u = rows @ x``.

Unlike in least squares a precision may be negative, as the message of an outlier is. Where the
total is not positive definite, a solver gives NaN.
"""

import operator
from functools import reduce
from typing import Any, NamedTuple

from aeppl_sigma.backend.graphs import placeholder
from aeppl_sigma.backend.resources import memory_limit
from aeppl_sigma.errors import TooLarge
from aeppl_sigma.inference.density.loops import Compiled, Sparse, arrays, repeat, xp
from aeppl_sigma.ops.gaussian.plan import offsets, runs
from aeppl_sigma.ops.sparse_cholesky import SparseCholesky, cell_of

import numpy as np
from scipy import sparse

_MOST_DENSE = 2000
"""The most unknowns that are solved as a dense matrix, once no cheap pivot is left."""

_BYTES_PER_CELL, _BYTES_PER_PAIR, _ROWS_AT_ONCE = 24, 72, 4096


class Solution(NamedTuple):
    """`variances` are those of the rows, `diagonal` those of the unknowns; `kept` is a solver's."""

    mean: Any
    variances: Any
    log_determinant: Any
    diagonal: Any
    kept: Any


def joint_solver(rows: Any, memory: int | None) -> "Joint | None":
    """None if it is too costly. For few unknowns only the user's own limit may decide so."""
    try:
        return Joint(rows, memory_limit(memory))
    except TooLarge as error:
        if memory is None and rows.shape[1] <= _MOST_DENSE:
            raise TooLarge(f"{error} Set EP(memory=...) to accept independent normals.") from None
        return None


def _dense_columns(rows: Any) -> np.ndarray:
    """A mask of those that most rows read; and, if they are few, of those that make many pairs."""
    (count, size), reads = rows.shape, rows.astype(bool)
    is_common = 8 * np.bincount(rows.indices, minlength=size) > count
    is_costly = is_common | (reads.T @ (reads @ (1.0 - is_common)) > count)
    return is_costly if is_costly.sum() <= _MOST_DENSE else is_common


class Joint:
    """With all correlations, by a `SparseCholesky`. Raises `TooLarge` if that is too costly.

    Columns that most rows read, as in a regression, are a dense matrix. The others go by pairs.
    """

    how = "jointly normal"

    def __init__(self, rows: Any, memory: float) -> None:
        (count, size), self._rows, is_dense = rows.shape, Sparse(rows), _dense_columns(rows)
        if is_dense.sum() > _MOST_DENSE:
            raise TooLarge("Too many normal latents are tied together.")
        (dense,), (others,) = np.nonzero(is_dense), np.nonzero(~is_dense)
        rest, self._dense = rows[:, others], rows[:, dense].toarray()
        lengths = np.diff(rest.indptr).astype(np.int64)
        beside = np.unique(rest[self._dense.any(1)].indices)
        if lengths @ lengths / 2 + len(beside) * len(dense) > memory / _BYTES_PER_PAIR:
            raise TooLarge("The pairs of latents that the factors read do not fit in memory.")
        starts = np.repeat(rest.indptr[:-1], lengths)
        counts = np.arange(rest.nnz) - starts + 1
        first, second = np.repeat(np.arange(rest.nnz), counts), runs(starts, counts)
        pairs = cell_of(others[rest.indices[first]], others[rest.indices[second]], size)
        panel = cell_of(np.r_[dense, others[beside]][:, None], dense, size)
        wanted = np.concatenate([np.arange(size) * (size + 1), pairs, panel.ravel()])
        cells, places = np.unique(wanted, return_inverse=True)
        self._diagonal, pairs, places = np.split(places, [size, size + len(pairs)])
        self._panel, self._beside = places.reshape(panel.shape), Sparse(rest[:, beside])
        entries = rest.data[first] * rest.data[second], pairs, offsets(lengths * (lengths + 1) // 2)
        self._pairs = Sparse(sparse.csr_matrix(entries, (count, len(cells))))
        self._copies = np.where(cells % (size + 1), 2.0, 1.0)  # of each cell, in the whole matrix
        self._cholesky = SparseCholesky(cells, size, memory / _BYTES_PER_CELL, _MOST_DENSE)
        inputs = [placeholder((None,), "float64") for _ in range(2)]
        self._solve = Compiled(inputs, self._cholesky(*inputs))

    def solve(self, precisions: Any, shifts: Any, last: Any = None) -> Solution:
        """The law for these `precisions` and `shifts` of the rows."""
        dense, width, values = self._dense, self._dense.shape[1], self._pairs.T @ precisions
        if width:
            weighted = precisions[:, None] * dense
            panel = xp.concatenate([xp.asarray(dense).T @ weighted, self._beside.T @ weighted])
            values = arrays.put(values, self._panel, panel)
        mean, covariance, log = self._solve(values, self._rows.T @ shifts)
        variances = self._pairs @ (covariance * self._copies)
        if width:
            panel = covariance[self._panel]
            crossed = dense @ panel[:width] + self._beside @ (2 * panel[width:])
            variances += xp.einsum("ij,ij->i", crossed, dense)
        return Solution(mean, variances, log, covariance[self._diagonal], values)

    def variances_of(self, law: Solution, rows: Any) -> np.ndarray:
        """Those of ``rows @ x``."""
        if np.diff(rows.indptr).max(initial=0) < 2:
            return rows.power(2) @ law.diagonal
        roots, starts = self._cholesky.roots(law.kept), range(0, rows.shape[0], _ROWS_AT_ONCE)
        parts = (reduce(operator.matmul, roots, rows[i : i + _ROWS_AT_ONCE]) for i in starts)
        return np.concatenate([np.ravel(x.multiply(x).sum(1)) for x in parts])

    def draw(self, law: Solution, n: int, rng: np.random.Generator) -> np.ndarray:
        """``(n, unknowns)``."""
        return law.mean + self._cholesky.draw(law.kept, n, rng)


class Factorised:
    """Without correlations: means by conjugate gradients, and variances by belief propagation.

    Both go on from the `last` solution, and so converge together with the sweeps.
    """

    how = "independent normals"

    def __init__(self, rows: Any) -> None:
        self._rows, self._owners = Sparse(rows), rows.tocoo().row
        self._columns, self._squares = rows.indices, rows.data**2

    def solve(self, precisions: Any, shifts: Any, last: Any = None) -> Solution:
        """As `Joint.solve`."""
        rows, owners, columns, squares = self._rows, self._owners, self._columns, self._squares
        (count, size), own = rows.matrix.shape, precisions[owners]
        mean, sent = (last.mean, last.kept) if last else (np.zeros(size), squares * abs(own))
        for _ in range(2):
            totals = arrays.sum_at(size, columns, sent)[columns]
            heard = 1 / xp.where(abs(totals - sent) > 1e-9 * totals, totals - sent, 1e-9 * totals)
            spreads = arrays.sum_at(count, owners, squares * heard)
            sent = squares * own / (1 + own * (spreads[owners] - squares * heard))
        diagonal, gains = 1 / arrays.sum_at(size, columns, sent), 1 + precisions * spreads
        log = xp.log(abs(gains)).sum() - xp.log(diagonal).sum() - xp.log(abs(totals * heard)).sum()
        log = xp.where((spreads / gains).min() >= 0, log, np.nan)
        jacobi = 1 / arrays.sum_at(size, columns, squares * abs(own))
        gap = rows.T @ (shifts - precisions * (rows @ mean))
        enough = 1e-10 * (gap @ gap)

        def descend(steps: Any, mean: Any, gap: Any, way: Any, before: Any) -> Any:
            now = gap @ (jacobi * gap)
            way = jacobi * gap + now / before * way
            image = rows.T @ (precisions * (rows @ way))
            mean, gap = mean + (length := now / (way @ image)) * way, gap - length * image
            return (steps < 500) & (gap @ gap > enough), steps + 1, mean, gap, way, now

        mean = repeat(descend, 1, mean, gap, 0 * gap, 1.0, start=xp.isfinite(log) & (enough > 0))[1]
        return Solution(mean, spreads / gains, log, diagonal, sent)

    def variances_of(self, law: Solution, rows: Any) -> np.ndarray:
        """Those of ``rows @ x``."""
        return rows.power(2) @ law.diagonal

    def draw(self, law: Solution, n: int, rng: np.random.Generator) -> np.ndarray:
        """``(n, unknowns)``."""
        return law.mean + rng.standard_normal((n, len(law.mean))) * np.sqrt(law.diagonal)
