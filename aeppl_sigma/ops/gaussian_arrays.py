"""Sparse least squares in whole-array operations, for NumPy and for JAX.

Fronts of one shape that do not depend on each other form a stage, and are treated at once. All
arrays here have a last axis over the systems of a batch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from aeppl_sigma.ops.gaussian_plan import Placed, Plan, offsets

import numpy as np


class Goal(IntEnum):
    """What to compute from a batch of systems."""

    LOG_INTEGRAL = 0
    TRIANGLES = 1
    MOMENTS = 2
    FIXED_GRADIENT = 3
    VARYING_GRADIENT = 4
    DRAWS = 5


class Arrays:
    """The few operations that NumPy and JAX spell differently, as NumPy has them."""

    xp: Any = np

    def put(self, target: Any, index: Any, values: Any) -> Any:
        """`target` with `values` at `index`. The old `target` must not be used again."""
        target[index] = values
        return target

    def sum_at(self, size: int, index: Any, values: Any) -> Any:
        """`size` rows, each the sum of the rows of `values` that `index` sends there."""
        width = values.shape[1]
        flat = (index[:, None] * width + np.arange(width)).ravel()
        return np.bincount(flat, values.ravel(), size * width).astype(float).reshape(size, width)

    def loop(self, count: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
        """`state` after ``step(i, state)`` for each i below `count`."""
        for i in range(count):
            state = step(i, state)
        return state

    def until_none(self, step: Callable[[Any], Any], state: Any) -> Any:
        """`state` after as many steps as it takes for its first array to be all false."""
        while state[0].any():
            state = step(state)
        return state


def triangularize(arrays: Arrays, block: Any, height: int) -> tuple[Any, Any]:
    """The first `height` rows of R, for each matrix of `block`: (count, rows, width, batch).

    Each Householder reflection is onto the row with the largest entry, which spares lighter rows.
    The second result holds the normals of the reflections, for `_reflect_back`.
    """
    xp = arrays.xp
    count, load, width, batch = block.shape

    def reflect(j: Any, state: Any) -> Any:
        block, free, result, normals = state
        column = block[:, :, j]
        best = xp.argmax(xp.where(free, abs(column), -1), 1)
        top = xp.arange(load)[:, None] == best[:, None]
        largest = xp.where(top, column, 0).sum(1, keepdims=True)
        direction = xp.where(largest == 0, top, column / largest)
        length = xp.sqrt((direction**2).sum(1, keepdims=True))
        normal = (direction + length * top)[:, :, None]
        overlap = (normal * block).sum(1, keepdims=True) / (length * (length + 1))[:, :, None]
        block = block - normal * overlap
        row = xp.where(top[:, :, None], block, 0).sum(1)
        block = xp.where(top[:, :, None] | (xp.arange(width) == j)[:, None], 0, block)
        own = slice(None), j
        result, normals = arrays.put(result, own, row), arrays.put(normals, own, normal[:, :, 0])
        return block, free & ~top, result, normals

    results = (xp.zeros((count, height, size, batch)) for size in (width, load))
    return arrays.loop(height, reflect, (block, xp.ones((count, load, batch), bool), *results))[2:]


def _reflect_back(arrays: Arrays, normals: Any, rows: Any) -> Any:
    """``Q @ rows``, where `triangularize` wrote a block as ``Q @ R``."""
    xp, (count, height, load, batch) = arrays.xp, normals.shape

    def reflect(i: Any, block: Any) -> Any:
        normal = normals[:, height - 1 - i][:, :, None]
        peak = normal.max(1, keepdims=True)
        block = xp.where(normal == peak, rows[:, height - 1 - i][:, None], block)
        return block - normal * (normal * block).sum(1, keepdims=True) / (peak * (peak - 1))

    return arrays.loop(height, reflect, xp.zeros((count, load, rows.shape[2], batch)))


def variance_of(xp: Any, squares: Any, sizes: Any) -> Any:
    """From the sums of the squares and of the sizes of loadings. It never underflows to zero."""
    return xp.maximum(squares, xp.where(sizes > 0, np.finfo(squares.dtype).tiny, 0))


@dataclass(frozen=True)
class _Stage:
    pivots: int
    columns: np.ndarray  # (fronts, width)
    inputs: np.ndarray  # (fronts, rows, width), in the store of untouched rows
    triangles: np.ndarray  # (fronts, height, width), in the store of triangles
    passed: np.ndarray  # (fronts, height - pivots, width - pivots), in the store of rows
    fronts: np.ndarray
    lifts: np.ndarray  # (fronts, 1, width - pivots), among the columns of the parents


def _blocks(starts: np.ndarray, height: int, width: int) -> np.ndarray:
    return starts[:, None, None] + np.arange(height * width).reshape(height, width)


class Staged:
    """A plan as stages of index arrays."""

    def __init__(self, plan: Plan, arrays: Arrays) -> None:
        self.plan, self.arrays, self.xp = plan, arrays, arrays.xp
        tree, rows = plan.fronts, plan.rows
        widths = np.diff(tree.starts)
        loads = 2 ** np.ceil(np.log2(np.maximum(plan.loads, tree.heights))).astype(np.int64)
        starts = offsets(loads * widths)
        self.size = int(starts[-1])
        # Each row, and then each front's remainder, takes the next free rows of its front.
        targets = np.concatenate([rows.fronts, tree.parents])
        counts = np.concatenate([np.ones_like(rows.fronts), tree.heights - tree.pivots])
        order = np.argsort(targets, kind="stable")
        slots = np.empty_like(targets)
        slots[order] = offsets(counts[order])[:-1] - offsets(plan.loads)[targets[order]]
        own, passed = np.split(starts[targets] + slots * widths[targets], [len(rows.fronts)])
        self.entries = np.repeat(own, np.diff(rows.starts)) + rows.places

        rounds = np.repeat(np.arange(len(plan.rounds) - 1), np.diff(plan.rounds))
        kinds = np.stack([rounds, tree.pivots, widths, tree.heights, loads], 1)
        kinds, labels = np.unique(kinds, axis=0, return_inverse=True)
        self.stages = []
        for label, (_, pivots, width, height, load) in enumerate(kinds.tolist()):
            f = np.flatnonzero(labels == label)
            columns = tree.starts[f, None] + np.arange(width)
            lifts = tree.lifts[columns[:, None, pivots:]]
            above = widths[tree.parents[f], None, None]
            stage = _Stage(
                pivots,
                tree.columns[columns],
                _blocks(starts[f], load, width),
                _blocks(tree.factor_starts[f], height, width),
                passed[f, None, None] + np.arange(height - pivots)[:, None] * above + lifts,
                f,
                lifts,
            )
            self.stages.append(stage)

    def solve(
        self, goal: Goal, fixed: Any, probes: Placed, probe_fixed: Any, varying: Any, given: Any
    ) -> Any:
        """As the native kernel's ``solve``, but with the batch on the last axis."""
        xp = self.xp
        factors = self.plan.rows.factors
        triangles, normals, value = self._factor(fixed[:, None] * varying[factors])
        if goal == Goal.LOG_INTEGRAL:
            return value[None]
        if goal == Goal.TRIANGLES:
            return triangles
        if goal == Goal.DRAWS:
            return self._substitute(triangles, given)[:-1]
        if goal == Goal.MOMENTS:
            values = probe_fixed[:, None] * varying[probes.factors]
            return xp.where(value > -np.inf, self._probe(triangles, probes, values), 0)
        gradient = -given * self._products(triangles, normals)
        if goal == Goal.FIXED_GRADIENT:
            result = gradient * varying[factors]
        else:
            result = self.arrays.sum_at(len(varying), factors, gradient * fixed[:, None])
        return xp.where((value > -np.inf) & (given != 0), result, 0)

    def _factor(self, values: Any) -> tuple[Any, list[Any], Any]:
        xp, put = self.xp, self.arrays.put
        rows = self.arrays.sum_at(self.size, self.entries, values)
        triangles = xp.zeros((int(self.plan.fronts.factor_starts[-1]), values.shape[1]))
        value, normals = 0.0, []
        for stage in self.stages:
            r, own = triangularize(self.arrays, rows[stage.inputs], stage.triangles.shape[1])
            normals.append(own)
            triangles = put(triangles, stage.triangles, r)
            if stage is self.stages[-1]:
                value -= 0.5 * r[0, 0, 0] ** 2
            else:
                diagonal = np.arange(stage.pivots)
                value -= xp.log(abs(r[:, diagonal, diagonal])).sum((0, 1))
                rows = put(rows, stage.passed, r[:, stage.pivots :, stage.pivots :])
        return triangles, normals, xp.where(xp.isfinite(value), value, -np.inf)

    def _solve_pivots(self, stage: _Stage, triangles: Any, x: Any) -> Any:
        """Back-substitution in `x`, (fronts, vectors, width): its pivots hold the right sides."""
        r = triangles[stage.triangles][:, None]

        def step(i: Any, x: Any) -> Any:
            j = stage.pivots - 1 - i
            later = (self.xp.arange(x.shape[2]) > j)[:, None]
            rest = x[:, :, j] - self.xp.where(later, r[:, :, j] * x, 0).sum(2)
            return self.arrays.put(x, (slice(None), slice(None), j), rest / r[:, :, j, j])

        return self.arrays.loop(stage.pivots, step, x)

    def _solve_block(self, stage: _Stage, triangles: Any, passed: Any) -> Any:
        """The same for a unit vector at each pivot, and then for `passed` in the other columns."""
        (count, height, width, batch), p = passed.shape, stage.pivots
        x = self.xp.zeros((count, p + height, p + width, batch))
        x = self.arrays.put(x, (slice(None), np.arange(p), np.arange(p)), 1)
        x = self.arrays.put(x, (slice(None), slice(p, None), slice(p, None)), passed)
        return self._solve_pivots(stage, triangles, x)

    def _substitute(self, triangles: Any, noise: Any) -> Any:
        x = self.xp.concatenate([noise, self.xp.ones((1, noise.shape[1]))])
        for stage in self.stages[-2::-1]:
            own = self._solve_pivots(stage, triangles, x[stage.columns[:, None]])
            x = self.arrays.put(x, stage.columns[:, : stage.pivots], own[:, 0, : stage.pivots])
        return x

    def _products(self, triangles: Any, normals: list[Any]) -> Any:
        """For each entry, the expected product of its unknown and its row."""
        store = self.xp.zeros((self.size, triangles.shape[1]))
        for stage, own in zip(self.stages[::-1], normals[::-1]):
            if stage is self.stages[-1]:
                rows = triangles[stage.triangles]
            else:
                rows = self._solve_block(stage, triangles, store[stage.passed])
            store = self.arrays.put(store, stage.inputs, _reflect_back(self.arrays, own, rows))
        return store[self.entries]

    def _roots(self, triangles: Any) -> Any:
        """For each front, a root of its covariance: (independent noises, columns)."""
        tree = self.plan.fronts
        widths, starts = np.diff(tree.starts), tree.covariance_starts
        store = self.xp.zeros((int(starts[-1]), triangles.shape[1]))
        for stage in self.stages[-2::-1]:
            parents, width = tree.parents[stage.fronts, None, None], stage.columns.shape[1]
            noises = np.arange(widths[parents].max())[:, None]
            known = starts[parents] + noises * widths[parents] + stage.lifts
            known = store[np.where(noises < widths[parents], known, -1)]  # the last cell stays 0
            passed = triangularize(self.arrays, known, width - stage.pivots)[0]
            cells = _blocks(starts[stage.fronts], width, width)
            store = self.arrays.put(store, cells, self._solve_block(stage, triangles, passed))
        return store

    def _probe(self, triangles: Any, probes: Placed, values: Any) -> Any:
        """The means of the probes, and then their variances."""
        xp, tree, count = self.xp, self.plan.fronts, len(probes.fronts)
        owners = np.repeat(np.arange(count), np.diff(probes.starts))
        fronts, store = probes.fronts[owners], self._roots(triangles)
        x = self._substitute(triangles, xp.zeros((self.plan.n, triangles.shape[1])))
        x = x[tree.columns[tree.starts[fronts] + probes.places]]
        means = self.arrays.sum_at(count, owners, values * x)
        first, widths = tree.covariance_starts[fronts] + probes.places, np.diff(tree.starts)[fronts]

        def add(k: Any, sums: Any) -> Any:
            roots = store[xp.where(k < widths, first + k * widths, -1)]
            loadings = self.arrays.sum_at(count, owners, values * roots)
            return sums[0] + loadings**2, sums[1] + abs(loadings)

        sums = self.arrays.loop(int(widths.max(initial=0)), add, (xp.zeros(means.shape),) * 2)
        return xp.concatenate([means, variance_of(xp, *sums)])
