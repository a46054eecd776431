"""Sparse least squares in whole-array operations, for NumPy and for JAX.

Fronts of one shape that do not depend on each other form a stage, and are treated at once. All
arrays here have a last axis over the systems of a batch.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from aeppl_sigma.ops.arrays import Arrays
from aeppl_sigma.ops.gaussian.plan import Placed, Plan, offsets
from aeppl_sigma.ops.linalg import reflected, triangularize, variance_of

import numpy as np


class Goal(IntEnum):
    """What to compute from a batch of systems."""

    LOG_INTEGRAL = 0
    TRIANGLES = 1
    MOMENTS = 2
    FIXED_GRADIENT = 3
    VARYING_GRADIENT = 4
    DRAWS = 5
    ROOT = 6


@dataclass(frozen=True)
class _Stage:
    pivots: int
    columns: np.ndarray  # (fronts, width)
    inputs: np.ndarray  # (fronts, rows, width), in the store of untouched rows
    triangles: np.ndarray  # (fronts, height, width), in the store of triangles
    passed: np.ndarray  # (fronts, height - pivots, width - pivots), in the store of rows
    fronts: np.ndarray
    lifts: np.ndarray  # (fronts, 1, width - pivots), among the columns of the parents
    passed_starts: np.ndarray  # (fronts, height - pivots), where those rows begin


def _blocks(starts: np.ndarray, height: int, width: int) -> np.ndarray:
    return starts[:, None, None] + np.arange(height * width).reshape(height, width)


def _pivot_rows(normals: Any) -> Any:
    """(fronts, rows, height, batch): one where a reflection took that row for its pivot."""
    return (normals == normals.max(2, keepdims=True)).swapaxes(1, 2).astype(normals.dtype)


class Staged:
    """A plan as stages of index arrays."""

    def __init__(self, plan: Plan, arrays: Arrays) -> None:
        self.plan, self.arrays, self.xp = plan, arrays, arrays.xp
        tree, rows = plan.fronts, plan.rows
        widths = np.diff(tree.starts)
        rounds = np.repeat(np.arange(len(plan.rounds) - 1), np.diff(plan.rounds))
        loads = np.maximum(plan.loads, tree.heights)
        # Fronts whose loads are within a factor of two share a stage, and are padded to its most.
        kinds = np.stack([rounds, tree.pivots, widths, tree.heights, np.frexp(loads - 1)[1]], 1)
        kinds, labels = np.unique(kinds, axis=0, return_inverse=True)
        np.maximum.at(kinds[:, -1], labels := labels.ravel(), loads)
        starts = offsets(kinds[labels, -1] * widths)
        self.size = int(starts[-1])
        # Each row, and then each front's remainder, takes the next free rows of its front.
        targets = np.concatenate([rows.fronts, tree.parents])
        counts = np.concatenate([np.ones_like(rows.fronts), tree.heights - tree.pivots])
        order = np.argsort(targets, kind="stable")
        slots = np.empty_like(targets)
        slots[order] = offsets(counts[order])[:-1] - offsets(plan.loads)[targets[order]]
        own, passed = np.split(starts[targets] + slots * widths[targets], [len(rows.fronts)])
        self.row_starts = own
        self.entries = np.repeat(own, np.diff(rows.starts)) + rows.places

        self.stages = []
        for label, (_, pivots, width, height, load) in enumerate(kinds.tolist()):
            f = np.flatnonzero(labels == label)
            columns = tree.starts[f, None] + np.arange(width)
            lifts = tree.lifts[columns[:, None, pivots:]]
            rest = passed[f, None] + np.arange(height - pivots) * widths[tree.parents[f], None]
            stage = _Stage(
                pivots,
                tree.columns[columns],
                _blocks(starts[f], load, width),
                _blocks(tree.factor_starts[f], height, width),
                rest[:, :, None] + lifts,
                f,
                lifts,
                rest,
            )
            self.stages.append(stage)

    def solve(
        self,
        goal: Goal,
        events: np.ndarray,
        fixed: Any,
        probes: Placed,
        probe_fixed: Any,
        varying: Any,
        given: Any,
    ) -> Any:
        """As the native kernel's ``solve``, but with the batch on the last axis."""
        xp = self.xp
        factors = self.plan.rows.factors
        size, fixed = len(fixed), fixed[: len(factors), None]
        triangles, normals, value = self._factor(fixed * varying[factors])
        if goal == Goal.LOG_INTEGRAL:
            return value[None]
        if goal == Goal.DRAWS:
            return self._substitute(triangles, given)[:-1]
        if goal == Goal.MOMENTS:
            values = probe_fixed[:, None] * varying[probes.factors]
            return xp.where(value > -np.inf, self._probe(triangles, probes, values), 0)
        gradient = -self._products(triangles, normals)
        if goal == Goal.FIXED_GRADIENT:
            result = xp.pad(gradient * varying[factors], ((0, size - len(fixed)), (0, 0)))
        else:
            result = self.arrays.sum_at(len(varying), factors, gradient * fixed)
        if len(events):
            result += self.arrays.sum_at(len(result), *self._scores(triangles, normals, events))
        return xp.where((value > -np.inf) & (given != 0), given * result, 0)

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
        """The solutions for a unit vector at each pivot, and then for each row of `passed`."""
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
            rows = reflected(self.arrays, own, self._times(_pivot_rows(own), rows))
            store = self.arrays.put(store, stage.inputs, rows)
        return store[self.entries]

    def _times(self, a: Any, b: Any) -> Any:
        return self.xp.einsum("fijb,fjkb->fikb", a, b)

    def _scores(self, triangles: Any, normals: list[Any], events: np.ndarray) -> tuple[Any, Any]:
        """The positions and values of ``E[r @ r.T] - I``, for the rows r of each event.

        That matrix is zero for the pivots' rows of R, and -I for the rows that became zero. A
        block's is Q times those times Q.T, which `store` holds as ``left @ right.T - diag(free)``.
        Rows that the others barely inform become pivots, and their entries involve no difference.
        """
        xp, put, tree = self.xp, self.arrays.put, self.plan.fronts
        widths, batch = np.diff(tree.starts), triangles.shape[1]
        store = xp.zeros((self.size + 1, 6, batch))  # the last cell stays 0

        def among(starts: np.ndarray, fronts: np.ndarray) -> Any:
            places = np.arange(widths[fronts].max())
            held = places < widths[fronts, None, None]
            rows = store[np.where(held, starts[..., None] + places, -1)]
            left, right = rows[..., :3, :], rows[..., 3:, :]
            free = np.eye(starts.shape[1])[..., None] * (1 - right[..., 0, :].sum(2))[:, None]
            return xp.einsum("fiwtb,fjwtb->fijb", left, right) - free

        for stage, own in zip(self.stages[::-1], normals[::-1]):
            p, height, tops = stage.pivots, own.shape[1], _pivot_rows(own)
            if stage is self.stages[-1]:
                known = triangles[stage.triangles] ** 2 - 1
            else:
                passed = among(stage.passed_starts, tree.parents[stage.fronts])
                known = xp.pad(passed, ((0, 0), (p, 0), (p, 0), (0, 0)))
            free, q = 1 - tops.sum(2, keepdims=True), reflected(self.arrays, own, tops)
            y = reflected(self.arrays, own, tops, inverse=True)
            mixed = self._times(tops, self._times(known, self._times(tops.swapaxes(1, 2), y)))
            at_tops, q = reflected(self.arrays, own, mixed - free * y), free * q
            parts = [at_tops, tops, self._times(q, known) + q, tops, free * at_tops, q]
            store = put(store, stage.inputs[..., :height], xp.stack(parts, 3))
        positions, values = [], []
        for size in np.unique(events[:, 1]):
            first, _, position = events[events[:, 1] == size].T
            starts = self.row_starts[first[:, None] + np.arange(size)]
            values.append(among(starts, self.plan.rows.fronts[first]).reshape(-1, batch))
            positions.append(_blocks(position, size, size).ravel())
        return np.concatenate(positions), xp.concatenate(values)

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
