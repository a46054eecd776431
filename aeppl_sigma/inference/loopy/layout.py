"""From blocks and tables to the flat arrays and the schedule of the sweeps."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from aeppl_sigma.backend.graphs import float_dtype
from aeppl_sigma.errors import TooLarge
from aeppl_sigma.graph.tables import Block, Slot
from aeppl_sigma.inference.plan import format_bytes
from aeppl_sigma.ops.loopy import Group, Schedule

import numpy as np
from scipy.sparse import coo_array, csgraph

_TILE = 16
"""The most factors that the kernel updates at once. It pads each group to a multiple."""

_MAX_INDEX = 2**31 - 1


@dataclass(frozen=True)
class Wiring:
    """A table without its values: `count` factors, which have one table if `shared`."""

    slots: tuple[Slot, ...]
    count: int
    shared: bool

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of states in each slot."""
        return tuple(slot.block.size for slot in self.slots)


@dataclass(frozen=True)
class Weights:
    """The log values of a graph, packed for the sweeps.

    Factors of one variable make up the `prior` of each cell, and those of none the `constant`.
    """

    prior: np.ndarray
    tables: np.ndarray
    constant: float


class Layout:
    """The numbering of a graph's variables and cells, and its factors in groups of one shape.

    Creating it allocates nothing that grows with the graph, so that its cost can be checked first.
    """

    def __init__(self, blocks: Iterable[Block], wirings: Sequence[Wiring]) -> None:
        self.blocks, self.wirings, self.dtype = list(blocks), wirings, float_dtype()
        self.first_variable: dict[Block, int] = {}
        self.first_cell: dict[Block, int] = {}
        self.n_variables = self.n_cells = 0
        for block in self.blocks:
            self.first_variable[block], self.first_cell[block] = self.n_variables, self.n_cells
            self.n_variables += block.count
            self.n_cells += block.count * block.size

        # Separate small factors fill the kernel's vectors together, each with its own table.
        pools: dict[Any, list[int]] = defaultdict(list)
        for number, wiring in enumerate(wirings):
            if len(wiring.slots) > 1 and wiring.count:
                alone = wiring.shared and wiring.count >= _TILE
                pools[number if alone else wiring.sizes].append(number)
        self.members = list(pools.values())
        """For each group, the positions of its wirings."""

    def _is_shared(self, members: Sequence[int]) -> bool:
        return len(members) == 1 and self.wirings[members[0]].shared

    @cached_property
    def _totals(self) -> tuple[int, int, int, int]:
        """The table cells visited and stored, and the message values without and with padding."""
        visited = stored = values = padded = 0
        for members in self.members:
            sizes = self.wirings[members[0]].sizes
            count = sum(self.wirings[number].count for number in members)
            visited += count * math.prod(sizes)
            stored += (1 if self._is_shared(members) else count + _TILE // 2) * math.prod(sizes)
            values += count * sum(sizes)
            padded += (count + _TILE) * sum(sizes)
        return visited, stored, values, padded

    @property
    def cells(self) -> int:
        """The table cells and variable states that one sweep visits."""
        return self._totals[0] + self.n_cells

    @property
    def links(self) -> int:
        """About how many values the link memories hold."""
        return self._totals[3]

    def bytes(self, native: bool, rows: int = 1) -> int:
        """The peak memory of a run for each row. Only NumPy and JAX store the visited cells."""
        visited, stored, values, _ = self._totals
        tiles = 2 * stored + self.links + (0 if native else 3 * visited)
        return (tiles + (3 + rows) * (values + 2 * self.n_cells)) * np.dtype(self.dtype).itemsize

    def check_size(self, limit: int, native: bool, rows: int = 1) -> None:
        """Raise `TooLarge` if the runs would not fit."""
        advice = "Use fewer rows, states or particles, or split the factors with most variables"
        if (needed := self.bytes(native, rows)) > limit:
            raise TooLarge(
                f"Loopy propagation needs about {format_bytes(needed)}, more than the "
                f"{format_bytes(limit)} it may use. {advice}, or pass Loopy(memory=...)."
            )
        if max(self.links, self.n_cells) > _MAX_INDEX:
            raise TooLarge(f"Loopy propagation holds at most {_MAX_INDEX} weights. {advice}.")

    @cached_property
    def schedule(self) -> Schedule:
        """The schedule of the sweeps."""
        sizes = np.array([0, *(block.size for block in self.blocks)], np.int32)
        counts = [1, *(block.count for block in self.blocks)]
        starts = np.cumsum(np.repeat(sizes, counts), dtype=np.int32)
        return Schedule(starts, tuple(map(self._group, self.members)))

    def _group(self, members: Sequence[int]) -> Group:
        wirings = [self.wirings[number] for number in members]
        counts = [wiring.count for wiring in wirings]
        variables = np.empty((sum(counts), len(wirings[0].slots)), np.int32)
        for column, slots in zip(variables.T, zip(*(wiring.slots for wiring in wirings))):
            column[:] = np.repeat([self.first_variable[slot.block] for slot in slots], counts)
            column += np.concatenate([slot.entries for slot in slots])
        return Group(wirings[0].sizes, variables, self._is_shared(members))

    @cached_property
    def places(self) -> dict[int, tuple[int, slice]]:
        """For each wiring of two or more slots, its group and its rows there."""
        places = {}
        for group, members in enumerate(self.members):
            end = 0
            for number in members:
                start, end = end, end + self.wirings[number].count
                places[number] = group, slice(start, end)
        return places

    def cells_of(self, slot: Slot) -> np.ndarray:
        """The ``(count, size)`` cells of a slot's entries."""
        size = slot.block.size
        return (self.first_cell[slot.block] + slot.entries * size)[:, None] + np.arange(size)

    def of_block(self, cells: np.ndarray, block: Block) -> np.ndarray:
        """A ``(..., count, size)`` view of the block's part of values over all cells."""
        first = self.first_cell[block]
        part = cells[..., first : first + block.count * block.size]
        return part.reshape(*cells.shape[:-1], block.count, block.size)

    def entries_of(self, variables: np.ndarray, block: Block) -> np.ndarray:
        """A ``(..., count)`` view of the block's part of values over all variables."""
        first = self.first_variable[block]
        return variables[..., first : first + block.count]

    def pack(self, log_values: Sequence[np.ndarray]) -> Weights:
        """The weights, from an array for each wiring that broadcasts to ``(count, *sizes)``."""
        prior, constant = np.zeros(self.n_cells), 0.0
        for wiring, values in zip(self.wirings, log_values):
            if not wiring.slots:
                constant += float(np.broadcast_to(values, wiring.count).sum())
            elif len(wiring.slots) == 1:
                self._add_unary(prior, wiring.slots[0], values)
        tables = np.empty(self.schedule.n_table_cells, self.dtype)
        views = self.schedule.tables(tables)
        with np.errstate(over="ignore"):  # a stand-in for -inf may become -inf in float32
            for number, (group, rows) in self.places.items():
                views[group][rows] = log_values[number]
        return Weights(prior, tables, constant)

    def _add_unary(self, prior: np.ndarray, slot: Slot, values: np.ndarray) -> None:
        entries = slot.entries
        if len(entries) == slot.block.count and (entries[1:] > entries[:-1]).all():
            self.of_block(prior, slot.block)[:] += values
        else:
            cells = self.cells_of(slot)
            np.add.at(prior, cells.ravel(), np.broadcast_to(values, cells.shape).ravel())

    def conditioned(self, prior: np.ndarray, observed: np.ndarray | None) -> np.ndarray:
        """`prior` without what `observed` (a state or -1 for each variable) rules out."""
        if observed is None:
            return prior
        starts, seen = self.schedule.starts, observed >= 0
        allowed = np.repeat(~seen, np.diff(starts))
        allowed[starts[:-1][seen] + observed[seen]] = True
        return np.where(allowed, prior, -np.inf)

    def centred(self, prior: np.ndarray) -> tuple[np.ndarray, float]:
        """`prior` with each variable's largest value at 0, and the sum of the shifts."""
        starts = self.schedule.starts
        top = np.maximum.reduceat(prior, starts[:-1])
        top[top == -np.inf] = 0
        centred = prior - np.repeat(top, np.diff(starts))
        with np.errstate(over="ignore"):
            return centred.astype(self.dtype, copy=False), float(top.sum())

    @cached_property
    def edge_factors(self) -> np.ndarray:
        """For each of the schedule's edges, the number of its factor."""
        shapes = np.array([group.variables.shape for group in self.schedule.groups], int)
        counts, arities = shapes.reshape(-1, 2).T
        return np.repeat(np.arange(counts.sum()), np.repeat(arities, counts))

    def incidence(self, chosen: np.ndarray) -> Any:
        """The edges of the `chosen` variables, as a sparse graph over variables and factors."""
        edges = self.schedule.edges
        kept = chosen[edges]
        size = self.n_variables + sum(len(group.variables) for group in self.schedule.groups)
        ends = edges[kept], (self.n_variables + self.edge_factors[kept]).astype(np.int32)
        return coo_array((np.ones(len(ends[0])), ends), (size, size)).tocsr()

    def tree_depth(self, observed: np.ndarray | None) -> int | None:
        """The undamped sweeps after which all messages are exact; None if there is a loop.

        A loop through an observed variable, or one with a single state, does not count.
        """
        free = np.diff(self.schedule.starts) > 1
        if observed is not None:
            free &= observed < 0
        n_factors = sum(len(group.variables) for group in self.schedule.groups)
        if np.count_nonzero(free.take(self.schedule.edges)) > np.count_nonzero(free) + n_factors:
            return None
        graph = self.incidence(free)
        depths, n_components = hops_from_roots(graph)
        return int(depths.max(initial=0)) + 3 if graph.nnz == len(depths) - n_components else None


def hops_from_roots(graph: Any) -> tuple[np.ndarray, int]:
    """Each node's distance from the first node of its component, and the number of components."""
    if graph.nnz == 0:
        return np.zeros(graph.shape[0]), graph.shape[0]
    n_components, labels = csgraph.connected_components(graph, directed=False)
    roots = np.unique(labels, return_index=True)[1]
    return csgraph.dijkstra(graph, directed=False, indices=roots, min_only=True), n_components
