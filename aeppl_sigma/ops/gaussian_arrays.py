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


def triangularize(arrays: Arrays, block: Any, height: int) -> Any:
    """The first `height` rows of R, for each matrix of `block`: (count, rows, width, batch).

    Each Householder reflection is onto the row with the largest entry, which spares lighter rows.
    """
    xp = arrays.xp
    count, load, width, batch = block.shape

    def reflect(j: Any, state: Any) -> Any:
        block, free, result = state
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
        return block, free & ~top, arrays.put(result, (slice(None), j), row)

    state = block, xp.ones((count, load, batch), bool), xp.zeros((count, height, width, batch))
    return arrays.loop(height, reflect, state)[2]


@dataclass(frozen=True)
class _Stage:
    pivots: int
    columns: np.ndarray  # (fronts, width)
    inputs: np.ndarray  # (fronts, rows, width), in the store of untouched rows
    triangles: np.ndarray  # (fronts, height, width), in the store of triangles
    passed: np.ndarray  # (fronts, height - pivots, width - pivots), in the store of rows
    covariances: np.ndarray  # (fronts, width, width), in the store of covariances
    known: np.ndarray  # (fronts, width - pivots, width - pivots), in the same store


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
            known = tree.covariance_starts[tree.parents[f], None, None] + lifts
            stage = _Stage(
                pivots,
                tree.columns[columns],
                _blocks(starts[f], load, width),
                _blocks(tree.factor_starts[f], height, width),
                passed[f, None, None] + np.arange(height - pivots)[:, None] * above + lifts,
                _blocks(tree.covariance_starts[f], width, width),
                known + lifts.swapaxes(1, 2) * above,
            )
            self.stages.append(stage)

    def solve(
        self, goal: Goal, fixed: Any, probes: Placed, probe_fixed: Any, varying: Any, given: Any
    ) -> Any:
        """As the native kernel's ``solve``, but with the batch on the last axis."""
        xp = self.xp
        triangles, value = self._factor(fixed[:, None] * varying[self.plan.rows.factors])
        if goal == Goal.LOG_INTEGRAL:
            return value[None]
        if goal == Goal.TRIANGLES:
            return triangles
        if goal == Goal.DRAWS:
            return self._substitute(triangles, given)[:-1]
        scales = varying[probes.factors]
        values = probe_fixed[:, None] * scales
        owners = np.repeat(np.arange(len(probes.fronts)), np.diff(probes.starts))
        x, covariances = self._probe(triangles, probes, owners, values)
        means = self.arrays.sum_at(len(probes.fronts), owners, values * x)
        if goal == Goal.MOMENTS:
            variances = self.arrays.sum_at(len(means), owners, values * covariances)
            return xp.where(value > -np.inf, xp.concatenate([means, xp.maximum(variances, 0)]), 0)
        slopes = -given * (covariances + means[owners] * x)
        if goal == Goal.FIXED_GRADIENT:
            result = slopes * scales
        else:
            result = self.arrays.sum_at(len(varying), probes.factors, slopes * probe_fixed[:, None])
        return xp.where((value > -np.inf) & (given != 0), result, 0)

    def _factor(self, values: Any) -> tuple[Any, Any]:
        xp, put = self.xp, self.arrays.put
        rows = self.arrays.sum_at(self.size, self.entries, values)
        triangles = xp.zeros((int(self.plan.fronts.factor_starts[-1]), values.shape[1]))
        value = 0.0
        for stage in self.stages:
            r = triangularize(self.arrays, rows[stage.inputs], stage.triangles.shape[1])
            triangles = put(triangles, stage.triangles, r)
            if stage is self.stages[-1]:
                value -= 0.5 * r[0, 0, 0] ** 2
            else:
                diagonal = np.arange(stage.pivots)
                value -= xp.log(abs(r[:, diagonal, diagonal])).sum((0, 1))
                rows = put(rows, stage.passed, r[:, stage.pivots :, stage.pivots :])
        return triangles, xp.where(xp.isfinite(value), value, -np.inf)

    def _substitute(self, triangles: Any, noise: Any) -> Any:
        xp, put = self.xp, self.arrays.put
        x = xp.concatenate([noise, xp.ones((1, noise.shape[1]))])
        for stage in self.stages[-2::-1]:

            def step(
                i: Any, own: Any, stage: _Stage = stage, r: Any = triangles[stage.triangles]
            ) -> Any:
                j = stage.pivots - 1 - i
                later = (xp.arange(own.shape[1]) > j)[:, None]
                rest = own[:, j] - xp.where(later, r[:, j] * own, 0).sum(1)
                return put(own, (slice(None), j), rest / r[:, j, j])

            own = self.arrays.loop(stage.pivots, step, x[stage.columns])
            x = put(x, stage.columns[:, : stage.pivots], own[:, : stage.pivots])
        return x

    def _invert(self, triangles: Any) -> Any:
        xp, put, whole = self.xp, self.arrays.put, slice(None)
        batch = triangles.shape[1]
        store = xp.zeros((int(self.plan.fronts.covariance_starts[-1]), batch))
        for stage in self.stages[-2::-1]:

            def step(
                i: Any, s: Any, stage: _Stage = stage, r: Any = triangles[stage.triangles]
            ) -> Any:
                j = stage.pivots - 1 - i
                slopes = -r[:, j] / r[:, j, j][:, None]
                own = xp.einsum("fib,ficb->fcb", slopes, s)
                own = put(own, (whole, j), r[:, j, j] ** -2 + (slopes * own).sum(1))
                return put(put(s, (whole, j), own), (whole, whole, j), own)

            rest = slice(stage.pivots, None)
            s = xp.zeros((*stage.covariances.shape, batch))
            s = put(s, (whole, rest, rest), store[stage.known])
            store = put(store, stage.covariances, self.arrays.loop(stage.pivots, step, s))
        return store

    def _probe(self, triangles: Any, probes: Placed, owners: Any, values: Any) -> tuple[Any, Any]:
        """For each entry, the mean of its unknown, and the covariance of that with its row."""
        xp, tree = self.xp, self.plan.fronts
        x = self._substitute(triangles, xp.zeros((self.plan.n, triangles.shape[1])))
        store = self._invert(triangles)
        fronts = probes.fronts[owners]
        lines = tree.covariance_starts[fronts] + probes.places * np.diff(tree.starts)[fronts]
        first, last = probes.starts[owners], probes.starts[owners + 1] - 1

        def add(i: Any, total: Any) -> Any:
            other = xp.minimum(first + i, last)
            product = values[other] * store[lines + xp.asarray(probes.places)[other]]
            return total + xp.where((first + i <= last)[:, None], product, 0)

        longest = int(np.diff(probes.starts).max(initial=0))
        covariances = self.arrays.loop(longest, add, xp.zeros(values.shape))
        return x[tree.columns[tree.starts[fronts] + probes.places]], covariances
