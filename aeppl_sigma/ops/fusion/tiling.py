"""Choose the loops of one pass over some cells: their order, the tile, and the tasks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from aeppl_sigma.ops.fusion.program import Shape

CACHE_BYTES = 96 << 10
"""The room for a tile's registers. Spilling from the first cache costs less than small tiles."""
TILE_BYTES = (4 << 10, 16 << 10)
TASK_NS = 6_000
MAX_TASKS = 128
MAX_PARTIAL_CELLS = 1 << 21


class View(NamedTuple):
    """Where values lie: in which of the kernel's arrays, and at what strides, all in bytes."""

    array: int
    offset: int
    dtype: str
    itemsize: int
    strides: Shape

    def shape(self, cells: Shape) -> Shape:
        """`cells`, with length 1 along the axes where values repeat."""
        return tuple([n if stride else 1 for n, stride in zip(cells, self.strides)])

    def scattered(self, axis: int) -> bool:
        """Whether a vector along `axis` must be moved value by value."""
        return self.strides[axis] not in (0, self.itemsize)


class Loop(NamedTuple):
    """One or more adjacent axes, walked as one. It has the stride of the last."""

    axes: tuple[int, ...]
    extent: int
    block: int = 1

    def stride(self, view: View) -> int:
        return view.strides[self.axes[-1]] if self.axes else 0

    @property
    def blocks(self) -> int:
        return -(-self.extent // self.block)


class Tiling(NamedTuple):
    """Loops, outermost first; which give a tile's rows and columns; which is split into tasks."""

    loops: list[Loop]
    row: int
    column: int
    split: int
    tasks: int


class Work(NamedTuple):
    """What a stage does to a tile: the cycles for each vector, and the passes over its rows."""

    cycles: int
    passes: int
    logsumexp: bool
    results: Sequence[View]


def merged_loops(cells: Shape, views: Sequence[View]) -> list[Loop]:
    """At least two loops over `cells`, with axes joined wherever every view allows."""
    loops: list[Loop] = []
    for axis, n in enumerate(cells):
        if n == 1:
            continue
        if loops and all(loops[-1].stride(view) == view.strides[axis] * n for view in views):
            loops[-1] = Loop((*loops[-1].axes, axis), loops[-1].extent * n)
        else:
            loops.append(Loop((axis,), n))
    return [Loop((), 1)] * (2 - len(loops)) + loops


def best_column(
    loops: Sequence[Loop],
    loads: Sequence[View],
    stores: Sequence[View],
    work: Work,
    lanes: int,
) -> Loop:
    """The loop to run vectors along. `loads` and `stores` are those whose layout is fixed."""

    def cycles_per_cell(loop: Loop) -> float:
        if not loop.axes:
            return math.inf
        length = min(loop.extent, 64 * lanes)
        across = sum(loop.stride(view) == 0 for view in work.results)
        per_row = 4 + 3 * work.passes + 14 * across
        moves = sum(
            (1 if abs(loop.stride(view)) <= 64 else 2) * weight
            for views, weight in ((loads, 0.8), (stores, 1.5))
            for view in views
            if view.scattered(loop.axes[-1])
        )
        # Across rows, a logsumexp has to keep a running maximum for each lane.
        per_vector = work.cycles + (4 if work.logsumexp and not across else 0)
        return (per_vector * -(-length // lanes) + per_row) / length + moves

    return min(reversed(loops), key=cycles_per_cell)


def tile(
    loops: list[Loop],
    column: Loop,
    views: Sequence[View],
    repeats: Sequence[Shape],
    registers: int,
    vector: tuple[int, int],
    rows: int = 1,
) -> tuple[list[Loop], int, int]:
    """The loops with their blocks, and the positions of the row and the column loop.

    `repeats` are the shapes of computed values; one that is constant along the rows of a tile is
    computed once for the tile. `vector` is the number of lanes, and the bytes in each. A tile
    takes so many `rows` even if they exceed its room.
    """
    lanes, itemsize = vector
    room = min(max(CACHE_BYTES // registers, TILE_BYTES[0]), TILE_BYTES[1]) // itemsize
    at = len(loops) - 1 - loops[::-1].index(column)
    scattered = [view for view in views if column.axes and view.scattered(column.axes[-1])]

    def gain(loop: Loop) -> int:
        if not loop.axes or not column.axes:
            return 0
        shared_lines = sum(
            abs(loop.stride(view)) < min(64, abs(column.stride(view))) for view in scattered
        )
        shared_values = sum(s[loop.axes[-1]] == 1 < s[column.axes[-1]] for s in repeats)
        return 4 * shared_lines + shared_values

    wanted = -(-room // column.extent)
    others = [position for position in range(len(loops)) if position != at]
    row = max(others, key=lambda p: (gain(loops[p]), min(loops[p].extent, wanted), p))
    least_rows = min(loops[row].extent, 8) if gain(loops[row]) else 1
    vectors = _even_block(-(-column.extent // lanes), max(1, room // least_rows // lanes))
    loops = list(loops)
    loops[at] = column._replace(block=min(vectors * lanes, column.extent))
    rows = _even_block(loops[row].extent, max(rows, room // (vectors * lanes)))
    loops[row] = loops[row]._replace(block=rows)
    return loops, row, at


def _even_block(extent: int, most: int) -> int:
    return -(-extent // -(-extent // most))


def schedule(
    loops: list[Loop], row: int, column: int, stores: Sequence[View], cells: Shape, total_ns: float
) -> Tiling:
    """Order the loops, and split one into tasks. Nothing here depends on the number of threads."""
    # Results are finished one tile at a time, which logsumexp needs.
    order = sorted(range(len(loops)), key=lambda p: all(loops[p].stride(v) == 0 for v in stores))
    loops = [loops[position] for position in order]
    wanted = min(int(total_ns // TASK_NS), MAX_TASKS)
    if wanted < 3:
        return Tiling(loops, order.index(row), order.index(column), 0, 1)
    room = min(math.prod(cells) // 16, MAX_PARTIAL_CELLS)

    def option(position: int) -> tuple[int, bool, int, int]:
        loop = loops[position]
        partial = sum(math.prod(view.shape(cells)) for view in stores if loop.stride(view) == 0)
        tasks = max(1, min(wanted, loop.blocks, room // partial if partial else wanted))
        return min(tasks, 16), not partial, -position, tasks

    *_, position, tasks = max(map(option, range(len(loops))))
    return Tiling(loops, order.index(row), order.index(column), -position, tasks)
