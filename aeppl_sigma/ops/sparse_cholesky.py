"""An Op for normal laws with a sparse precision, whose terms may have either sign.

The least squares of `ops.gaussian` lose fewer digits, but take only sums of squares.
"""

from typing import Any, NamedTuple

from aeppl_sigma.backend.graphs import placeholder
from aeppl_sigma.errors import TooLarge
from aeppl_sigma.ops.arrays import Arrays
from aeppl_sigma.ops.dense import DenseOp
from aeppl_sigma.ops.gaussian.plan import runs

import numpy as np
from aesara.graph.basic import Apply
from scipy import sparse
from scipy.sparse import csgraph

_SMALL, _FILLED = 16, 0.2
"""A connected part is factored densely if it is this small, or has this share of its cells."""

_FEW, _MOST_NEIGHBOURS = 64, 48
"""All parts are, if they have so few variables together. A cheap pivot has so many neighbours."""


def cell_of(rows: np.ndarray, columns: np.ndarray, size: int) -> np.ndarray:
    """The flat position of a symmetric matrix's cell in the lower triangle."""
    return np.maximum(rows, columns) * size + np.minimum(rows, columns)


def _inverse(arrays: Arrays, lower: Any) -> Any:
    """That of each triangular matrix. On a processor it goes by halves, which skips the zeros."""
    if (half := lower.shape[1] // 2) < _FEW or arrays.xp is not np:
        return arrays.solve_triangular(lower, arrays.xp.eye(lower.shape[1]))
    found, a, b = np.zeros_like(lower), slice(half), slice(half, None)
    found[:, a, a], found[:, b, b] = (_inverse(arrays, lower[:, x, x]) for x in (a, b))
    found[:, b, a] = -found[:, b, b] @ (lower[:, b, a] @ found[:, a, a])
    return found


class _Level(NamedTuple):
    """Pivots that are not neighbours, and so are eliminated together. All are positions."""

    pivots: np.ndarray
    diagonal: np.ndarray
    edges: np.ndarray
    owners: np.ndarray
    ends: np.ndarray
    pairs: tuple[np.ndarray, np.ndarray]
    kept: np.ndarray
    targets: np.ndarray


class SparseCholesky(DenseOp):
    """Solves a symmetric matrix that is zero but for the sorted `cells` and their mirrors.

    From its values there, and from `shifts` and standard normal `noise` ``(size, n)``, it gives
    draws of the laws with this precision and the means ``inv(matrix) @ shifts``; the covariance
    at the cells; and the log determinant. That is NaN unless the matrix is positive definite.

    Variables with few neighbours go first, many at a time. Dense blocks are what remains.

    Raises
    ------
    TooLarge
        If it would store more than `limit` numbers; or, if `widest` is given, when the cheap
        pivots leave a block wider than that.
    """

    __props__ = ("identity",)

    def __init__(self, cells: np.ndarray, size: int, limit: float, widest: int = 0) -> None:
        self._size, self._levels, self.stored = size, list[_Level](), 0.0
        self.identity, self._limit, rng = object(), limit, np.random.default_rng(0)
        while True:
            rows, columns = np.divmod(cells, size)
            starts = rows.searchsorted(np.arange(size + 1))
            graph = sparse.csr_matrix((np.ones(len(cells)), columns, starts), (size, size))
            parts = csgraph.connected_components(graph, directed=False)[1]
            sizes, filled = np.bincount(parts), np.bincount(parts[rows], minlength=parts.max() + 1)
            is_open = (sizes > _SMALL) & (2 * filled < _FILLED * sizes**2.0)
            if (count := sizes[is_open].sum()) <= _FEW:
                break
            apart = rows != columns
            a, b = rows[apart], columns[apart]
            rank = np.bincount(np.r_[a, b], minlength=size) + rng.random(size)
            chosen = is_open[parts] & (rank < (_MOST_NEIGHBOURS + 1 if widest else np.inf))
            chosen[np.where(rank[a] > rank[b], a, b)] = False
            if widest and 16 * chosen.sum() < count:
                break
            cells = self._eliminate(cells, rows, columns, chosen)
        left = rows[rows == columns]
        left = left[np.argsort(parts[left], kind="stable")]
        self._blocks, self._left = [], len(cells)
        for length in np.unique(own := sizes[parts[left]]):
            block, position = left[own == length].reshape(-1, length), np.zeros(size, np.int64)
            cost = block.size * length * (1 + length / 100)
            self._charge(np.inf if 0 < widest < length else cost)
            position[block.ravel()] = np.arange(block.size)
            (found,) = np.nonzero(sizes[parts[rows]] == length)
            places = position[rows[found]] * length + position[columns[found]] % length
            self._blocks.append((block, found, places))

    def _charge(self, numbers: float) -> None:
        self.stored += numbers
        if self.stored > self._limit:
            raise TooLarge("The joint covariance of the normal latents does not fit in memory.")

    def _eliminate(self, cells: Any, rows: Any, columns: Any, chosen: Any) -> np.ndarray:
        """Add a level with the `chosen` pivots, and return the cells that are left or filled in."""
        pivots, touched = np.flatnonzero(chosen), chosen[rows] | chosen[columns]
        edges = np.flatnonzero(touched & (rows != columns))
        owners = np.where(chosen[rows], rows, columns)[edges]
        edges, owners = edges[order := owners.argsort(kind="stable")], owners[order]
        ends, owners = rows[edges] + columns[edges] - owners, np.searchsorted(pivots, owners)
        counts = np.arange(len(edges)) - (firsts := owners.searchsorted(owners)) + 1
        self._charge(len(cells) + counts.sum())
        pairs = np.repeat(np.arange(len(edges)), counts), runs(firsts, counts)
        filled = cell_of(ends[pairs[0]], ends[pairs[1]], self._size)
        new, targets = np.unique(np.r_[cells[~touched], filled], return_inverse=True)
        diagonal, kept = np.flatnonzero(touched & (rows == columns)), np.flatnonzero(~touched)
        self._levels.append(_Level(pivots, diagonal, edges, owners, ends, pairs, kept, targets))
        return new

    def make_node(self, values: Any, shifts: Any, noise: Any) -> Apply:
        outputs = [noise.type(), values.type(), placeholder((), values.dtype)]
        return Apply(self, [values, shifts, noise], outputs)

    def evaluate(self, arrays: Arrays, values: Any, x: Any, noise: Any) -> tuple[Any, Any, Any]:
        xp, put, sum_at, steps, log = arrays.xp, arrays.put, arrays.sum_at, [], 0.0
        values, x = xp.asarray(values, float), xp.array(x, float)
        for level in self._levels:
            pivot, edge = values[level.diagonal], values[level.edges]
            weight, (first, second) = -edge / pivot[level.owners], level.pairs
            steps.append((level, pivot, weight, len(values)))
            log += xp.log(pivot).sum()
            x += sum_at(len(x), level.ends, weight[:, None] * x[level.pivots][level.owners])
            parts = xp.concatenate([values[level.kept], weight[first] * edge[second]])
            values = sum_at(level.targets.max() + 1, level.targets, parts)
        covariance = xp.zeros(self._left)
        for block, found, places in self._blocks:
            shape = (*block.shape, block.shape[1])
            matrices = put(xp.zeros(np.prod(shape)), places, values[found])
            root = arrays.cholesky(matrices.reshape(shape))
            log += 2 * xp.log(xp.diagonal(root, 0, 1, 2)).sum()
            upper = (lower := _inverse(arrays, root)).swapaxes(1, 2)
            x = put(x, block, upper @ (lower @ x[block] + noise[block]))
            covariance = put(covariance, found, (upper @ lower).ravel()[places])
        for level, pivot, weight, count in steps[::-1]:  # Takahashi's recursion
            (first, second), owners, scale = level.pairs, level.owners, pivot[:, None] ** -0.5
            own = scale * (scale * x[level.pivots] + noise[level.pivots])
            own += sum_at(len(pivot), owners, weight[:, None] * x[level.ends])
            x, known = put(x, level.pivots, own), covariance[level.targets]
            kept, pair = known[: len(level.kept)], known[len(level.kept) :]
            edge = sum_at(len(owners), first, weight[second] * pair)
            edge += sum_at(len(owners), second, weight[first] * pair * (first != second))
            covariance = put(put(xp.zeros(count), level.kept, kept), level.edges, edge)
            diagonal = 1 / pivot + sum_at(len(pivot), owners, weight * edge)
            covariance = put(covariance, level.diagonal, diagonal)
        return x, covariance, xp.where(xp.isfinite(log), log, np.nan)
