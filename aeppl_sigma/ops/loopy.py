"""Sweeps of loopy belief propagation as one Op, whose schedule is data.

A sweep gathers what the variables say to each factor, contracts it with the factor's table, and
scatters the results back. All of its arrays are flat:

- *cells* are the states of all variables, one variable after another;
- *tables* hold, group by group, ``(count or 1, *sizes)`` log values;
- *memories* hold, group by group, ``(count, sum(sizes))`` log messages from factors to variables.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from types import ModuleType
from typing import Any

from aeppl_sigma.backend.graphs import placeholder
from aeppl_sigma.backend.numpy_ops import NodeFunction
from aeppl_sigma.ops.arrays import NUMPY, Arrays
from aeppl_sigma.ops.fusion.arrays import log_sum
from aeppl_sigma.ops.kernel_op import KernelOp

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Apply

MAX_SWEEPS = 256
"""The most sweeps in one call of the Op, which fixes the shape of its residuals."""


@dataclass(frozen=True, eq=False)
class Group:
    """Factors of two or more slots whose tables have one shape.

    Attributes
    ----------
    variables
        ``(count, arity)`` numbers of variables, distinct within a row.
    has_one_table
        Whether one table serves all the factors.
    """

    sizes: tuple[int, ...]
    variables: np.ndarray
    has_one_table: bool

    @property
    def table_shape(self) -> tuple[int, ...]:
        """The shape of the group's part of the tables."""
        return (1 if self.has_one_table else len(self.variables), *self.sizes)

    @property
    def memory_shape(self) -> tuple[int, int]:
        """The shape of the group's part of the memories."""
        return len(self.variables), sum(self.sizes)

    def by_slot(self, values: Any) -> list[Any]:
        """Values that are laid out like the memories, cut along the last axis into the slots."""
        ends = np.cumsum(self.sizes)
        return [values[..., end - size : end] for size, end in zip(self.sizes, ends)]


@dataclass(frozen=True, eq=False)
class Schedule:
    """Which factor touches which variable. Variable v has the cells ``starts[v]:starts[v + 1]``."""

    starts: np.ndarray
    groups: tuple[Group, ...]

    @cached_property
    def n_memories(self) -> int:
        """The length of the memories."""
        return sum(math.prod(group.memory_shape) for group in self.groups)

    @cached_property
    def n_table_cells(self) -> int:
        """The length of the tables."""
        return sum(math.prod(group.table_shape) for group in self.groups)

    @cached_property
    def edges(self) -> np.ndarray:
        """The variable in each slot of each factor."""
        parts = [group.variables.ravel() for group in self.groups]
        return np.concatenate([np.zeros(0, np.int32), *parts]).astype(np.int32, copy=False)

    @cached_property
    def owners(self) -> np.ndarray:
        """The variable of each cell."""
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))

    @cached_property
    def memory_cells(self) -> np.ndarray:
        """The cell that each value of the memories is about."""
        sizes = np.diff(self.starts)[self.edges]
        offsets = self.starts[self.edges] - (np.cumsum(sizes) - sizes)
        return np.repeat(offsets, sizes) + np.arange(self.n_memories)

    def tables(self, flat: Any) -> list[Any]:
        """Each group's view of the tables."""
        return _views(flat, [group.table_shape for group in self.groups])

    def memories(self, flat: Any) -> list[Any]:
        """Each group's view of the memories."""
        return _views(flat, [group.memory_shape for group in self.groups])


def _views(flat: Any, shapes: Sequence[tuple[int, ...]]) -> list[Any]:
    ends = list(accumulate(map(math.prod, shapes), initial=0))
    return [flat[start:end].reshape(shape) for start, end, shape in zip(ends, ends[1:], shapes)]


def along_slot(values: Any, slot: int, arity: int) -> Any:
    """``(count, size)`` values, shaped to broadcast against ``(count, *sizes)`` tables."""
    return values[(slice(None), *(slice(None) if j == slot else None for j in range(arity)))]


def _top(xp: Any, values: Any, axes: Any) -> Any:
    top = values.max(axis=axes, keepdims=True)
    return xp.where(top > -np.inf, top, 0)


def without_own(xp: Any, totals: Any, own: Any) -> Any:
    """What a variable says to a factor: its log belief less the factor's own message.

    0/0 is taken as 0, which changes only the weights of states that are already ruled out.
    """
    return xp.where(totals > -np.inf, totals - own, -np.inf)


def write_link(xp: Any, old: Any, fresh: Any, damping: Any) -> tuple[Any, Any]:
    """``(count, size)`` log messages damped into a link's memory, and the undamped change.

    The change is measured by its largest spread over the states, which bounds the change of every
    normalised log weight. What is only rounding does not count. `xp` is NumPy, JAX's NumPy or
    ``aesara.tensor``.
    """
    limits = np.finfo(old.dtype)
    fresh = fresh - _top(xp, fresh, 1)
    # Loops can drive a log weight down without end. It must not overflow into a hard zero.
    fresh = xp.where(
        fresh > -np.inf, xp.maximum(fresh, limits.min / limits.dtype.type(2**24)), fresh
    )
    change = xp.where(abs(fresh - old) > limits.eps * old * -16, fresh - old, 0)
    spread = xp.maximum(change, 0).max(axis=1) + xp.maximum(-change, 0).max(axis=1)
    return xp.where(old > -np.inf, damping * old + (1 - damping) * fresh, old), spread.max()


def _is_matrix_product(shape: Sequence[int]) -> bool:
    """Whether a table serves all factors of its group, and is large enough for a GPU to gain."""
    return shape[0] == 1 and math.prod(shape) >= 16


class ArraySweep:
    """One sweep, written once for NumPy and JAX."""

    def __init__(self, schedule: Schedule, maximise: bool = False, arrays: Arrays = NUMPY) -> None:
        self.schedule, self.maximise, self.arrays, self.xp = schedule, maximise, arrays, arrays.xp
        self.cells = arrays.indices(schedule.memory_cells)

    def totals(self, prior: Any, memories: Any) -> Any:
        """The unnormalised log belief of each cell."""
        return prior + self.arrays.sum_at(len(prior), self.cells, memories)

    def step(self, prior: Any, tables: Any, memories: Any, damping: Any) -> tuple[Any, Any]:
        """The next memories, and the largest spread of a link's undamped change."""
        in_logs, values = partial(self._step, self._contract), (prior, tables, memories, damping)
        shapes = [group.table_shape for group in self.schedule.groups]
        if self.xp is np or self.maximise or not any(map(_is_matrix_product, shapes)):
            return in_logs(*values)
        from aeppl_sigma.ops.arrays_gpu import by_platform, mended, scaled_sum

        def scaled(table: Any, incoming: Sequence[Any], kept: int) -> Any:
            if not _is_matrix_product(table.shape):
                return self._contract(table, incoming, kept)
            *slots, factor = range(table.ndim)
            others = [slot for slot in slots if slot != kept]
            logs, axes = [incoming[i] for i in others], [[factor, i] for i in others]
            return scaled_sum([table[0], *logs], [slots, *axes], [factor, kept])

        guarded = lambda *values: mended(self._step(scaled, *values), in_logs, *values)  # noqa: E731
        return by_platform(guarded, in_logs)(*values)

    def _step(self, contract: Callable, *values: Any) -> tuple[Any, Any]:
        prior, tables, memories, damping = values
        xp, dtype = self.xp, memories.dtype
        parts, residual = [memories[:0]], xp.zeros((), dtype)
        for group, table, olds, incoming in self._groups(prior, tables, memories):
            table = table - _top(xp, table, tuple(range(1, table.ndim)))
            incoming = [values - _top(xp, values, 1) for values in incoming]
            written = []
            for slot, old in enumerate(group.by_slot(olds)):
                memory, spread = write_link(xp, old, contract(table, incoming, slot), damping)
                written.append(memory)
                residual = xp.maximum(residual, spread)
            parts.append(xp.concatenate(written, 1).ravel())
        return xp.concatenate(parts).astype(dtype), residual.astype(dtype)

    def log_normalisers(self, totals: Any) -> Any:
        """For each variable, the log of the sum (or the maximum) of its beliefs."""
        xp, count = self.xp, len(self.schedule.starts) - 1
        owners = self.arrays.indices(self.schedule.owners)
        peaks = self.arrays.max_at(count, owners, totals)
        if self.maximise:
            return peaks
        top = xp.where(peaks > -np.inf, peaks, 0)
        return top + xp.log(self.arrays.sum_at(count, owners, xp.exp(totals - top[owners])))

    def log_partition(self, prior: Any, tables: Any, memories: Any) -> Any:
        """The factors' normalisers, less what they count twice of the variables'."""
        xp, own = self.xp, self.log_normalisers(self.totals(prior, memories))
        degrees = np.bincount(self.schedule.edges, minlength=len(own))
        result = xp.where(own > -np.inf, (1 - degrees) * own, own).sum()
        for _, table, _, incoming in self._groups(prior, tables, memories):
            result = result + self._contract(table, incoming, None).sum()
        return result.astype(prior.dtype)

    def incoming(self, totals: Any, memories: Any) -> Any:
        """What the variables say to the factors, laid out like the memories."""
        return without_own(self.xp, totals[self.cells], memories)

    def _groups(self, prior: Any, tables: Any, memories: Any) -> Iterator[tuple[Any, ...]]:
        schedule = self.schedule
        incoming = schedule.memories(self.incoming(self.totals(prior, memories), memories))
        slots = [group.by_slot(part) for group, part in zip(schedule.groups, incoming)]
        return zip(schedule.groups, schedule.tables(tables), schedule.memories(memories), slots)

    def _contract(self, table: Any, incoming: Sequence[Any], kept: int | None) -> Any:
        others = [slot for slot in range(len(incoming)) if slot != kept]
        for slot in others:
            table = table + along_slot(incoming[slot], slot, len(incoming))
        axes = tuple(slot + 1 for slot in others)
        return table.max(axes) if self.maximise else log_sum(table, axes, self.xp)


class LoopySweeps(KernelOp):
    """Damped sweeps from link memories to link memories, by sum-product or max-product.

    The inputs are ``prior`` (a log weight for each cell), ``tables``, ``memories``, ``damping``,
    ``epsilon`` and ``limit``. The Op sweeps until the residual is at most `epsilon`, or `limit`
    times. Its outputs are the new memories, the unnormalised log belief of each cell, the residual
    of each sweep (padded with NaN to `MAX_SWEEPS`), and the Bethe log partition function.
    """

    __props__ = ("schedule", "maximise")
    source = "loopy.cpp"

    def __init__(self, schedule: Schedule, maximise: bool = False) -> None:
        self.schedule, self.maximise = schedule, maximise

    def __str__(self) -> str:
        return f"LoopySweeps{{{'max' if self.maximise else 'sum'}}}"

    def make_node(self, *inputs: Any) -> Apply:
        tensors = [at.as_tensor_variable(value) for value in inputs]
        shapes = [(self.schedule.n_memories,), (int(self.schedule.starts[-1]),), (MAX_SWEEPS,), ()]
        return Apply(self, tensors, [placeholder(shape, tensors[0].dtype) for shape in shapes])

    def native_form(self, node: Apply, kernel: ModuleType) -> NodeFunction:
        schedule = self.schedule
        header = [(len(g.sizes), len(g.variables), g.has_one_table) for g in schedule.groups]
        arrays = schedule.starts.astype(np.int32), np.array(header, np.int64), schedule.edges
        return partial(kernel.run, *arrays, self.maximise, MAX_SWEEPS)

    def array_form(self, node: Apply, arrays: Arrays) -> NodeFunction:
        def run(*inputs: Any) -> tuple[Any, ...]:
            sweep, xp = ArraySweep(self.schedule, self.maximise, arrays), arrays.xp
            prior, tables, memories, damping, epsilon, limit = map(xp.asarray, inputs)

            def unsettled(state: tuple[Any, ...]) -> Any:
                number, _, residuals = state
                settled = (number > 0) & (residuals[number - 1] <= epsilon)
                return (number < xp.minimum(limit, MAX_SWEEPS)) & ~settled

            def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
                number, memories, residuals = state
                memories, residual = sweep.step(prior, tables, memories, damping)
                return number + 1, memories, arrays.put(residuals, number, residual)

            start = 0, xp.array(memories), xp.full(MAX_SWEEPS, np.nan, prior.dtype)
            _, memories, residuals = arrays.loop_while(unsettled, advance, start)
            log_partition = sweep.log_partition(prior, tables, memories)
            return memories, sweep.totals(prior, memories), residuals, log_partition

        return run
