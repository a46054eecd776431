"""The NumPy solver: plain broadcasting in log space."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from aeppl_sigma.ops.fusion.arrays import choose, log_sum
from aeppl_sigma.ops.network.structure import Product, Structure, Wanted, count_rows
from aeppl_sigma.ops.probabilities import largest_gradient

import numpy as np

_SLAB = 1 << 22
"""The most cells of a clique that exist at once."""


def aligned(x: Any, scope: Sequence[int], variables: Sequence[int]) -> Any:
    """`x`, whose last axes are over `scope`, with one for each of `variables` instead."""
    lead = x.ndim - len(scope)
    axes = [lead + scope.index(v) for v in variables if v in scope]
    index = [slice(None) if v in scope else None for v in variables]
    return x.transpose(*range(lead), *axes)[(..., *index)] if variables else x


def _reduced(a: np.ndarray, b: np.ndarray, n_kept: int, reduce: Callable) -> np.ndarray:
    """Reduce ``a + b`` over all axes but the first `n_kept`, a slab at a time."""
    shape = np.broadcast_shapes(a.shape, b.shape)
    if math.prod(shape) <= _SLAB:
        return reduce(a + b, tuple(range(n_kept, len(shape))))
    axis = next(axis for axis, size in enumerate(shape) if size > 1)
    halves = [np.array_split(x, 2, axis) if x.shape[axis] > 1 else (x, x) for x in (a, b)]
    parts = [_reduced(x, y, n_kept, reduce) for x, y in zip(*halves)]
    return np.concatenate(parts, axis) if axis < n_kept else reduce(np.stack(parts), (0,))


class _Pass:
    """The tensors of some rows, each of shape ``(rows or 1, *sizes of its scope)``."""

    def __init__(
        self,
        structure: Structure,
        tables: Sequence[np.ndarray],
        evidence: np.ndarray,
        reduce: Callable,
    ) -> None:
        self.structure, self.evidence, self.reduce = structure, evidence, reduce
        self.rows = count_rows(tables, evidence)
        leaves = [self._factor(tables, leaf) for leaf in range(len(structure.factors))]
        leaves += [self._indicator(v, column) for v, column in structure.indicators]
        ones = structure.schedule.scopes[len(leaves) : structure.schedule.n_leaves]
        leaves += [np.zeros((1, *structure.shape(scope))) for scope in ones]
        self.tensors = dict(enumerate(leaves))
        for product in structure.forward():
            self._run(product)
        self.total = np.broadcast_to(self.tensors[structure.n_tensors - 1], self.rows).copy()
        self.total[self.total == np.inf] = np.nan

    def cells_of(self, table: np.ndarray, leaf: int) -> tuple[np.ndarray, tuple]:
        """A view of a group's array, and the index that picks from it what a leaf holds."""
        _, position, scope = self.structure.factors[leaf]
        free, fixed = self.structure.scope(leaf), self.structure.fixed
        gone = [v for v in scope if v not in free]
        view = aligned(table[:, position % table.shape[1]], scope, [*gone, *free])
        index = [self.evidence[:, fixed[v]] if v in fixed else 0 for v in gone]
        return view, (np.arange(len(table)), *index)

    def _factor(self, tables: Sequence[np.ndarray], leaf: int) -> np.ndarray:
        view, index = self.cells_of(tables[self.structure.factors[leaf][0]], leaf)
        return view[index].astype(float, copy=False)

    def _indicator(self, v: int, column: int) -> np.ndarray:
        state, size = self.evidence[:, column, None], self.structure.sizes[v]
        values = np.where((state < 0) | (state == np.arange(size)), 0.0, -np.inf)
        return values if size > 1 else values[:, 0]

    def _operands(self, product: Product) -> list[np.ndarray]:
        """With axes for the rows, the kept variables and the summed ones."""
        variables = self.structure.scope(product.out) + self.structure.summed(product)
        scope = self.structure.scope
        return [aligned(self.tensors[t], scope(t), variables) for t in product[1:]]

    def _run(self, product: Product) -> None:
        shape = self.structure.shape(self.structure.scope(product.out))
        a, b = self._operands(product)
        result = _reduced(a, b, 1 + len(shape), self.reduce)
        self.tensors[product.out] = np.broadcast_to(result, (len(result), *shape))

    def backward(self, leaves: Collection[int]) -> None:
        seed = np.where(self.total == -np.inf, -np.inf, -self.total)
        self.tensors[2 * self.structure.n_tensors - 1] = seed
        for product in self.structure.backward(leaves):
            self._run(product)

    def derivative(self, tensor: int, linear: bool = False) -> np.ndarray:
        log = self.tensors[self.structure.n_tensors + tensor]
        return np.exp(log if linear else log + self.tensors[tensor])

    def marginal(self, v: int) -> np.ndarray:
        structure = self.structure
        if v not in structure.schedule.homes:
            state = self.evidence[:, structure.fixed[v], None] if v in structure.fixed else 0
            return (np.arange(structure.sizes[v]) == state) * (self.total != -np.inf)[:, None]
        home = structure.schedule.homes[v]
        others = [axis for axis, u in enumerate(structure.scope(home), 1) if u != v]
        return self.derivative(home).sum(tuple(others))

    def trace(self, rows: np.ndarray, uniforms: np.ndarray | None) -> np.ndarray:
        """Go down the tree, choosing each step's summed variables given its kept ones."""
        structure = self.structure
        states = np.zeros((len(rows), len(structure.sizes)), np.int64)
        for v, column in structure.fixed.items():
            states[:, v] = self.evidence[rows % len(self.evidence), column]
        for product in reversed(structure.forward()):
            summed, kept = structure.summed(product), structure.scope(product.out)
            if not summed:
                continue
            shape, operands = structure.shape(summed), self._operands(product)
            for part in _slices(len(rows), _SLAB // math.prod(shape)):
                index = [rows[part], *states[part, kept].T]
                a, b = [x[tuple(i % n for i, n in zip(index, x.shape))] for x in operands]
                logs = (a + b).reshape(len(a), -1)
                choice = choose(logs, None if uniforms is None else uniforms[part, summed[0]])
                states[part, summed] = np.transpose(np.unravel_index(choice, shape))
        return states


def _slices(count: int, length: int) -> list[slice]:
    length = max(length, 1)
    return [slice(start, start + length) for start in range(0, count, length)]


def _part(array: np.ndarray, rows: slice) -> np.ndarray:
    return array if len(array) == 1 else array[rows]


class NumpySolver:
    """The oracle for the other solvers, and the one that runs where there is no compiler.

    `tables` has log values ``(rows or 1, count or 1, *sizes)`` for each group, and `evidence` has
    states ``(rows or 1, columns)``, with -1 for an optional variable that was not observed. The
    results are those of the methods of `op.Network` with the same names.
    """

    def __init__(self, structure: Structure) -> None:
        self.structure = structure

    def _passes(
        self, tables: Sequence[np.ndarray], evidence: np.ndarray, reduce: Callable = log_sum
    ) -> Iterator[tuple[slice, _Pass]]:
        at_once = int(min(self.structure.memory, 2e8) // (2 * self.structure.schedule.memory))
        with np.errstate(all="ignore"):
            for rows in _slices(count_rows(tables, evidence), at_once):
                parts = [_part(table, rows) for table in tables]
                yield rows, _Pass(self.structure, parts, _part(evidence, rows), reduce)

    def log_partition(self, tables: Sequence[Any], evidence: Any) -> np.ndarray:
        return np.concatenate([[], *(run.total for _, run in self._passes(tables, evidence))])

    def marginals(self, tables: Sequence[Any], evidence: Any) -> tuple[np.ndarray, np.ndarray]:
        offsets = self.structure.offsets
        totals = np.empty(count_rows(tables, evidence))
        probs = np.empty((len(totals), offsets[-1]))
        for rows, run in self._passes(tables, evidence):
            run.backward(set(self.structure.schedule.homes.values()))
            totals[rows] = run.total
            for v, (start, stop) in enumerate(zip(offsets, offsets[1:])):
                probs[rows, start:stop] = run.marginal(v)
        return totals, probs

    def gradient(self, tables: Sequence[Any], evidence: Any, weights: Any, wanted: Wanted) -> list:
        """The derivatives of ``weights @ log Z`` in the log values of the `wanted` groups."""
        results = {g: np.zeros(own[:2] + tables[g].shape[2:]) for g, own in wanted.items()}
        cap = largest_gradient("float64")
        leaves = {t: g for t, (g, _, _) in enumerate(self.structure.factors) if g in wanted}
        for rows, run in self._passes(tables, evidence):
            run.backward(leaves)
            for leaf, group in leaves.items():
                view, (row, *index) = run.cells_of(_part(results[group], rows), leaf)
                values = (run.derivative(leaf, wanted[group][2]).T * _part(weights, rows)).T
                np.add.at(view, (np.broadcast_to(row, run.rows), *index), values.clip(-cap, cap))
        return list(results.values())

    def mode(self, tables: Sequence[Any], evidence: Any) -> tuple[np.ndarray, np.ndarray]:
        totals = np.empty(count_rows(tables, evidence))
        states = np.empty((len(totals), len(self.structure.sizes)), np.int64)
        for rows, run in self._passes(tables, evidence, np.max):
            totals[rows], states[rows] = run.total, run.trace(np.arange(run.rows), None)
        return totals, states

    def draw(self, tables: Sequence[Any], evidence: Any, rows: Any, uniforms: Any) -> np.ndarray:
        rows = rows * (count_rows(tables, evidence) > 1)
        states = np.empty(uniforms.shape, np.int64)
        for part, run in self._passes(tables, evidence):
            mine = (rows >= part.start) & (rows < part.stop)
            states[mine] = run.trace(rows[mine] - part.start, uniforms[mine])
        return states
