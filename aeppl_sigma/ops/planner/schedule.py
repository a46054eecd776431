"""From an elimination order to a tree of pairwise contractions."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass

from aeppl_sigma.errors import TooLarge
from aeppl_sigma.ops.planner.ordering import elimination_order, neighbours_of
from aeppl_sigma.ops.planner.screening import hopeless_cells

import numpy as np

_PARTNERS = 12
"""Among how many of the smallest tensors of a bucket a partner is sought."""

_LINE = 8
"""Slots start on cache lines of this many cells."""

_CELLS_PER_BYTE = 64
"""Cliques are never stored, so a plan may visit this many cells for each byte that it may use."""


@dataclass(frozen=True, eq=False)
class Schedule:
    """How to sum a product of factors, two tensors at a time.

    Tensors are numbered: first the factors, then tensors of ones, and from `n_leaves` on the
    result of each step. Each is used by one step, but for the last, which is the scalar sum. A step
    multiplies two tensors and sums over the variables that its result lacks.

    Attributes
    ----------
    order
        The variables of more than one state, as they are eliminated.
    scopes, volumes
        The variables and the number of cells of each tensor. All scopes list their variables in
        the order of elimination, so no step transposes.
    steps
        The two operands of each step, in the post-order of the tree.
    slots, stack
        An offset for each step's result in a space of `stack` cells, where it is safe for as long
        as one pass, in either direction, needs it.
    homes
        For each variable in use, the tensor that gives its marginal most cheaply.
    cells
        The products of one forward pass.
    """

    order: list[int]
    scopes: list[tuple[int, ...]]
    volumes: list[int]
    n_leaves: int
    steps: list[tuple[int, int]]
    slots: list[int]
    stack: int
    homes: dict[int, int]
    cells: float

    @property
    def memory(self) -> float:
        """The bytes that a pass each way needs for one row."""
        return 8.0 * (sum(self.volumes) + sum(self.volumes[: self.n_leaves]) + self.stack)

    def __repr__(self) -> str:
        return f"Schedule({len(self.steps)} steps, {self.cells:.3g} cells, {self.memory:.3g} bytes)"


def plan(
    sizes: Sequence[int], groups: Sequence[np.ndarray], memory: float, rows: int = 1
) -> Schedule:
    """The cheapest schedule found in a time that the work ahead justifies.

    Parameters
    ----------
    sizes
        The number of states of each variable. Variables of one state are left out of the schedule.
    groups
        Int arrays ``(count, arity)``: the variables of each factor.
    memory
        The bytes that one row may use.
    rows
        About how many problems each run will solve.

    Raises
    ------
    TooLarge
        If no schedule was found that fits.

    Examples
    --------
    >>> plan([2, 3, 2], [np.array([[0, 1], [1, 2]])], memory=1e6)
    Schedule(2 steps, 12 cells, 368 bytes)
    """
    bound = max(memory, 1e6) * _CELLS_PER_BYTE
    cells = hopeless_cells(sizes, groups, bound)
    if not cells:
        scopes = [[v for v in scope if sizes[v] > 1] for g in groups for scope in g.tolist()]
        variables = [v for v, size in enumerate(sizes) if size > 1]
        order, cells = elimination_order(neighbours_of(variables, scopes), sizes, bound, rows)
        if order is not None:
            schedule = _Tree(sizes, order, scopes).schedule()
            if schedule.memory <= memory:
                return schedule
            raise _too_large(f"{schedule.memory:.3g} bytes", memory)
    raise _too_large(f"tables of {cells:.2g} cells or more", memory)


def _too_large(need: str, memory: float) -> TooLarge:
    return TooLarge(
        f"The best exact plan that was found needs {need}, and may use {memory:.3g} bytes. Give a "
        "larger `memory=`, observe more variables, or use `method=Loopy()` for an approximation."
    )


class _Tree:
    """Bucket elimination, with each bucket multiplied out in pairs.

    Here a variable goes by its rank in the order, and a tensor by the order of its making.
    """

    def __init__(
        self, sizes: Sequence[int], order: list[int], scopes: Sequence[Sequence[int]]
    ) -> None:
        rank = {v: position for position, v in enumerate(order)}
        self.order = order
        self.sizes = [sizes[v] for v in order]
        self.scopes: list[frozenset[int]] = []
        self.volumes: list[int] = []
        self.operands: dict[int, tuple[int, int]] = {}
        self.step_cells: dict[int, int] = {}
        self.uses = [0] * len(order)
        self.buckets: list[list[int]] = [[] for _ in range(len(order) + 1)]
        for scope in scopes:
            self._file(self._leaf(frozenset([rank[v] for v in scope])))
        for v, bucket in enumerate(self.buckets[:-1]):
            if bucket:
                self._file(self._multiply(bucket))
            elif self.uses[v] == 0:
                self._file(self._multiply([self._leaf(frozenset([v]))]))
        self.root = self._multiply(self.buckets[-1] or [self._leaf(frozenset())])

    def _volume(self, scope: frozenset[int]) -> int:
        return math.prod(map(self.sizes.__getitem__, scope))

    def _add(self, scope: frozenset[int]) -> int:
        self.scopes.append(scope)
        self.volumes.append(self._volume(scope))
        return len(self.scopes) - 1

    def _leaf(self, scope: frozenset[int]) -> int:
        for v in scope:
            self.uses[v] += 1
        return self._add(scope)

    def _file(self, tensor: int) -> None:
        self.buckets[min(self.scopes[tensor], default=-1)].append(tensor)

    def _contract(self, a: int, b: int) -> int:
        """Multiply two tensors, and sum over the variables that no other tensor has."""
        uses, union = self.uses, self.scopes[a] | self.scopes[b]
        for v in self.scopes[a] & self.scopes[b]:
            uses[v] -= 1
        # A summed variable keeps its count of 1, which tells it from one that no factor has.
        result = self._add(frozenset([v for v in union if uses[v] > 1]))
        self.operands[result] = (a, b) if self.volumes[a] >= self.volumes[b] else (b, a)
        self.step_cells[a] = self.step_cells[b] = self._volume(union)
        return result

    def _multiply(self, tensors: list[int]) -> int:
        """One tensor for a bucket: the smallest joins whichever it enlarges least, repeatedly."""
        if len(tensors) == 2:
            return self._contract(*tensors)
        if len(tensors) == 1 and tensors[0] in self.operands:
            return tensors[0]
        if len(tensors) == 1:
            return self._contract(tensors[0], self._leaf(frozenset()))
        scopes, volumes = self.scopes, self.volumes
        alike: dict[frozenset[int], int] = {}
        for tensor in tensors:
            scope = scopes[tensor]
            alike[scope] = self._contract(alike[scope], tensor) if scope in alike else tensor
        heap = sorted([(volumes[tensor], tensor) for tensor in alike.values()])
        while len(heap) > 1:
            _, a = heapq.heappop(heap)
            near = [heapq.heappop(heap) for _ in range(min(len(heap), _PARTNERS))]
            joined = [volume * self._volume(scopes[a] - scopes[b]) for volume, b in near]
            _, b = near.pop(joined.index(min(joined)))
            result = self._contract(a, b)
            for item in [*near, (volumes[result], result)]:
                heapq.heappush(heap, item)
        return heap[0][1]

    def _post_order(self) -> list[int]:
        results, pending = [], [self.root]
        while pending:
            tensor = pending.pop()
            if tensor in self.operands:
                results.append(tensor)
                pending += self.operands[tensor]
        return results[::-1]

    def _slots(self, results: list[int]) -> tuple[list[int], int]:
        """Two stacks, for odd and even depths: operands take the place of their grandparent."""
        place = {self.root: (0, 0, 0)}  # the stack, the offset in it, and the operands' offset
        heights = [_LINE, 0]
        for result in reversed(results):
            stack, offset, top = place[result]
            for operand in self.operands[result]:
                if operand in self.operands:
                    place[operand] = (1 - stack, top, offset)
                    top += -(-self.volumes[operand] // _LINE) * _LINE
            heights[1 - stack] = max(heights[1 - stack], top)
        return [place[r][0] * heights[0] + place[r][1] for r in results], sum(heights)

    def _homes(self) -> dict[int, int]:
        # The backward pass reaches a leaf only if someone asks, so that is part of its price.
        prices = [
            volume if tensor in self.operands else volume + self.step_cells[tensor]
            for tensor, volume in enumerate(self.volumes)
        ]
        dearest_first = sorted(range(len(prices)), key=prices.__getitem__, reverse=True)
        return {v: tensor for tensor in dearest_first for v in self.scopes[tensor]}

    def schedule(self) -> Schedule:
        results = self._post_order()
        tensors = [t for t in range(len(self.scopes)) if t not in self.operands] + results
        number = {tensor: position for position, tensor in enumerate(tensors)}
        order, operands = self.order, [self.operands[result] for result in results]
        slots, stack = self._slots(results)
        return Schedule(
            order=order,
            scopes=[tuple([order[v] for v in sorted(self.scopes[t])]) for t in tensors],
            volumes=[self.volumes[t] for t in tensors],
            n_leaves=len(tensors) - len(results),
            steps=[(number[a], number[b]) for a, b in operands],
            slots=slots,
            stack=stack,
            homes={order[v]: number[tensor] for v, tensor in self._homes().items()},
            cells=float(sum(self.step_cells[a] for a, _ in operands)),
        )
