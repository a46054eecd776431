"""The native solver: it hands the schedule to ``c/network.cpp`` as arrays."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from types import ModuleType
from typing import Any

from aeppl_sigma.ops.network.structure import Structure, Wanted, count_rows

import numpy as np

_LANES = 32
"""The rows that the kernel can solve at once, in SIMD lanes."""


def _lowered(structure: Structure, kernel: ModuleType, lanes: bool) -> Any:
    """The kernel's program, for one row at a time or for one in each of its `lanes`."""
    schedule = structure.schedule

    def by_variable(values: Mapping[int, int]) -> list[int]:
        return [values.get(v, -1) for v in range(len(structure.sizes))]

    return kernel.lower(
        structure.sizes,
        by_variable({v: rank for rank, v in enumerate(schedule.order)}),
        by_variable(schedule.homes),
        by_variable(structure.fixed | dict(structure.indicators)),
        [v for v, _ in structure.indicators],
        [len(scope) for scope in schedule.scopes],
        [v for scope in schedule.scopes for v in scope],
        [tensor for step in schedule.steps for tensor in step],
        schedule.slots,
        schedule.stack,
        structure.n_columns,
        structure.groups,
        lanes,
    )


class NativeSolver:
    """Runs the queries in C. They are those of `NumpySolver`."""

    def __init__(self, structure: Structure, kernel: ModuleType) -> None:
        self.structure, self.kernel = structure, kernel
        self._program = cache(partial(_lowered, structure, kernel))
        schedule = structure.schedule
        # Large steps fill the vectors by themselves, and one row at a time stays in the cache.
        small_steps = schedule.cells < 400 * len(schedule.steps)
        self._lanes_pay = small_steps and _LANES * schedule.memory < min(structure.memory, 1e8)

    def _query(self, tables: Sequence[Any], evidence: Any, lanes: bool = True) -> tuple[Any, ...]:
        rows = max(len(evidence), *map(len, tables), 1)
        many = lanes and self._lanes_pay and rows >= _LANES // 2
        return self._program(many), list(tables), evidence, self.structure.memory

    def log_partition(self, tables: Sequence[Any], evidence: Any) -> np.ndarray:
        return self.kernel.log_partition(*self._query(tables, evidence))

    def marginals(self, tables: Sequence[Any], evidence: Any) -> tuple[np.ndarray, np.ndarray]:
        return self.kernel.marginals(*self._query(tables, evidence))

    def gradient(self, tables: Sequence[Any], evidence: Any, weights: Any, wanted: Wanted) -> list:
        requests = [(group, *own) for group, own in wanted.items()]
        results = self.kernel.gradient(*self._query(tables, evidence), weights, requests)
        return [
            (x if len(x) == rows else x.sum(0)).reshape(rows, count, *tables[group].shape[2:])
            for x, (group, rows, count, _) in zip(results, requests)
        ]

    def mode(self, tables: Sequence[Any], evidence: Any) -> tuple[np.ndarray, np.ndarray]:
        return self.kernel.mode(*self._query(tables, evidence, lanes=False))

    def draw(self, tables: Sequence[Any], evidence: Any, rows: Any, uniforms: Any) -> np.ndarray:
        rows = rows * (count_rows(tables, evidence) > 1)
        order = np.argsort(rows, kind="stable")
        return self.kernel.draw(*self._query(tables, evidence, lanes=False), rows, order, uniforms)
