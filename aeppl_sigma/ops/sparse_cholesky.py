"""An Op for normal laws with a sparse precision, whose terms may have either sign.

The least squares of `ops.gaussian` lose fewer digits, but take only sums of squares.
"""

from typing import Any, NamedTuple

from aeppl_sigma.backend.graphs import placeholder
from aeppl_sigma.errors import TooLarge
from aeppl_sigma.ops.arrays import NUMPY, Arrays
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

    From its values there and a vector, it gives ``inv(matrix) @ vector``, the inverse at the cells,
    and the log determinant. That is NaN unless the matrix is positive definite.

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
            cost = block.size * length * (1 + length / 100 * (not widest))  # time counts too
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

    def make_node(self, values: Any, vector: Any) -> Apply:
        outputs = [vector.type(), values.type(), placeholder((), values.dtype)]
        return Apply(self, [values, vector], outputs)

    def _factor(self, arrays: Arrays, values: Any) -> tuple[list[Any], list[Any]]:
        """Each level with its pivots and its edges' weights; and each block's inverse factor."""
        xp, steps, lowers, values = arrays.xp, [], [], arrays.xp.asarray(values, float)
        for level in self._levels:
            pivot, edge, (first, second) = values[level.diagonal], values[level.edges], level.pairs
            steps.append((level, pivot, weight := -edge / pivot[level.owners]))
            parts = xp.concatenate([values[level.kept], weight[first] * edge[second]])
            values = arrays.sum_at(level.targets.max() + 1, level.targets, parts)
        for block, found, places in self._blocks:
            matrices = arrays.put(xp.zeros(block.size * block.shape[1]), places, values[found])
            lowers.append(_inverse(arrays, arrays.cholesky(matrices.reshape(*block.shape, -1))))
        return steps, lowers

    def evaluate(self, arrays: Arrays, values: Any, x: Any) -> tuple[Any, Any, Any]:
        xp, put, sum_at, log = arrays.xp, arrays.put, arrays.sum_at, 0.0
        (steps, lowers), x = self._factor(arrays, values), xp.array(x, float)
        for level, pivot, weight in steps:
            log += xp.log(pivot).sum()
            x += sum_at(len(x), level.ends, weight * x[level.pivots][level.owners])
        inverse = xp.zeros(self._left)
        for (block, found, places), lower in zip(self._blocks, lowers):
            log -= 2 * xp.log(xp.diagonal(lower, 0, 1, 2)).sum()
            upper = lower.swapaxes(1, 2)
            x = put(x, block, (upper @ (lower @ x[block][..., None]))[..., 0])
            inverse = put(inverse, found, (upper @ lower).ravel()[places])
        for level, pivot, weight in steps[::-1]:  # Takahashi's recursion
            (first, second), owners = level.pairs, level.owners
            passed = sum_at(len(pivot), owners, weight * x[level.ends])
            x = put(x, level.pivots, x[level.pivots] / pivot + passed)
            kept, pair = xp.split(inverse[level.targets], [len(level.kept)])
            edge = sum_at(len(owners), first, weight[second] * pair)
            edge += sum_at(len(owners), second, weight[first] * pair * (first != second))
            diagonal = 1 / pivot + sum_at(len(pivot), owners, weight * edge)
            inverse = put(xp.zeros(len(kept) + len(edge) + len(pivot)), level.kept, kept)
            inverse = put(put(inverse, level.edges, edge), level.diagonal, diagonal)
        return x, inverse, xp.where(xp.isfinite(log), log, np.nan)

    def roots(self, values: np.ndarray) -> list[Any]:
        """Sparse matrices whose product R has ``R @ R.T == inv(matrix)``."""
        (steps, lowers), size = self._factor(NUMPY, values), self._size

        def root(own: Any, entries: Any, rows: Any, columns: Any) -> Any:
            rest = sparse.diags(1.0 - np.bincount(own.ravel(), minlength=size), format="csr")
            return rest + sparse.csr_matrix((entries, (rows, columns)), (size, size))

        found = []
        for (pivots, _, _, owners, ends, *_), pivot, weight in steps:
            cells = np.r_[pivots, pivots[owners]], np.r_[pivots, ends]
            found.append(root(pivots, np.r_[pivot**-0.5, weight], *cells))
        for (block, _, _), lower in zip(self._blocks, lowers):
            i, j = np.tril_indices(block.shape[1])
            found.append(root(block, *map(np.ravel, (lower[:, i, j], block[:, j], block[:, i]))))
        return found

    def draw(self, values: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
        """``(n, size)`` draws about 0, with the matrix as their precision."""
        x = rng.standard_normal((self._size, n))
        for root in self.roots(values)[::-1]:
            x = root @ x
        return x.T
