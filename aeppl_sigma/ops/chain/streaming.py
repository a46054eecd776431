"""The queries of the chain Op on the C kernel, for transitions that are never stored whole.

The fused inner graph fills a block that stays in cache, and the kernel sweeps over it. Blocks that
follow each other in time share one step.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from aeppl_sigma.backend.shapes import sum_to
from aeppl_sigma.ops.chain.native import Native
from aeppl_sigma.ops.chain.shape import batch_shape
from aeppl_sigma.ops.compiling import compile_graph

import numpy as np

BLOCK_CELLS = 1 << 18
_FEWEST_STEPS = 16


class _Block(NamedTuple):
    """Some rows of the batch, and the steps from `first` to `last` inclusive."""

    rows: slice
    first: int
    last: int
    axis: int

    @property
    def steps(self) -> int:
        return self.last - self.first + 1

    def of_rows(self, x: np.ndarray) -> np.ndarray:
        return x if len(x) == 1 else x[self.rows]

    def _cut(self, x: np.ndarray, stop: int) -> np.ndarray:
        time = slice(None) if x.shape[self.axis] == 1 else slice(self.first, stop)
        return self.of_rows(x)[(slice(None),) * self.axis + (time,)]

    def nodes(self, x: np.ndarray) -> np.ndarray:
        return self._cut(x, self.last + 1)

    def edges(self, x: np.ndarray) -> np.ndarray:
        return self._cut(x, self.last)


def _logs_of(messages: np.ndarray) -> np.ndarray:
    """The kernel's messages, which are either positive or logs, as logs."""
    return np.where(messages > 0, np.log(messages), messages)


def _add(total: np.ndarray, part: np.ndarray) -> None:
    total += sum_to(part, total.shape)


class Streaming(Native):
    """The native queries for a form with a transition, in which no table is linear."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.table, self.pullback = self.form.compiled(compile_graph)
        self.leaves = self.form.wanted_leaves

    def _runs(self, batch: Sequence[int]) -> Iterator[list[_Block]]:
        """For each run of rows, its blocks in the order of time."""
        cells = math.prod([*batch[1:], *self.form.shape.cells("pair")])
        # Two rows at least, so that two threads have work.
        rows = max(2, BLOCK_CELLS // (cells * min(_FEWEST_STEPS, self.steps)) // 2 * 2)
        edges = max(1, BLOCK_CELLS // (cells * max(1, min(rows, batch[0]))))
        for row in range(0, batch[0], rows):
            yield [
                _Block(slice(row, row + rows), t, min(t + edges, self.steps - 1), len(batch))
                for t in range(0, self.steps - 1, edges)
            ]

    def _head(self, block: _Block, linked: Any, initial: Any, unary: Any, leaves: Any) -> tuple:
        """The arguments with which each of the kernel's functions starts."""
        (pair,) = self.table(*map(block.edges, leaves))
        return block.steps, 0, block.edges(linked), initial, unary, pair

    def _unary(self, block: _Block, unary: Any, batch: Sequence[int]) -> np.ndarray:
        """A copy of the block's unary table, with every axis in full."""
        rows = len(range(batch[0])[block.rows])
        result = np.empty((rows, *batch[1:], block.steps, self.form.shape.states))
        result[...] = block.nodes(unary)
        return result

    @np.errstate(all="ignore")
    def forward(self, *tables: Any) -> Sequence[Any]:
        linked, initial, unary, *leaves = tables
        batch = batch_shape(*tables)
        totals = np.zeros(batch)
        messages = np.empty((*batch, self.steps, self.form.shape.states))
        for blocks in self._runs(batch):
            start = blocks[0].of_rows(initial)
            for block in blocks:
                local = self._unary(block, unary, batch)
                if block is not blocks[-1]:
                    local[..., -1, :] = 0
                head = self._head(block, linked, start, local, leaves)
                total, block.nodes(messages)[...], _ = self.kernel.forward(*head, False)
                totals[block.rows] += total
                start = _logs_of(block.nodes(messages)[..., -1:, :])
                start -= np.logaddexp.reduce(start, -1, keepdims=True)
                # The kernel writes no messages for an impossible sequence.
                start[~np.isfinite(total)] = -np.inf
        return totals, messages, np.asarray(self.steps)

    @np.errstate(all="ignore")
    def backward(self, linked: Any, *inputs: Any) -> Sequence[Any]:
        *tables, totals, messages, middle, weights = inputs
        _, unary, *leaves = tables
        batch = batch_shape(linked, *tables, weights)
        results = dict(zip(self.wanted, map(np.zeros, self._shapes(linked, tables, weights))))
        for blocks in self._runs(batch):
            total, weight = blocks[0].of_rows(totals), blocks[0].of_rows(weights)
            if not weight.any():
                continue
            ahead = None
            for block in reversed(blocks):
                local, stored = self._unary(block, unary, batch), block.nodes(messages)
                if ahead is not None:
                    local[..., -1:, :] = ahead
                start = _logs_of(stored[..., :1, :])
                head = self._head(block, linked, start, local, leaves)
                edges = head[-1] if self.summed is None else block.edges(results.get(2, head[-1]))
                options = 0, self.cap, None, local.shape, edges.shape if self.leaves else None
                _, nodes, pairs = self.kernel.backward(*head, total, stored, 0, weight, *options)
                self._collect(block, results, nodes, pairs, leaves)
                # All that lies ahead of a step, its unary too, is its belief over its message.
                belief = np.abs(nodes[..., :1, :])
                ahead = np.where(belief > 0, np.log(belief) - start, -np.inf)
            if 0 in results:
                _add(blocks[0].of_rows(results[0]), nodes[..., :1, :])
        return [results[position] for position in self.wanted]

    def _collect(
        self, block: _Block, results: dict[int, Any], nodes: Any, pairs: Any, leaves: Sequence[Any]
    ) -> None:
        if 1 in results and block.last == self.steps - 1:
            _add(block.nodes(results[1]), nodes)
        elif 1 in results:
            _add(block.edges(results[1]), nodes[..., :-1, :])
        parts = [pairs]
        if self.pullback is not None:
            parts = self.pullback(*map(block.edges, leaves), pairs.astype(self.dtype, copy=False))
        for leaf, part in zip(self.leaves, parts):
            _add(block.edges(results[2 + leaf]), part)

    def filter(self, *tables: Any, maxima: bool = False) -> Sequence[Any]:
        linked, initial, unary, *leaves = tables
        batch = batch_shape(*tables)
        totals = np.zeros((*batch, self.steps))
        scores = np.empty((*batch, self.steps, self.form.shape.states))
        for blocks in self._runs(batch):
            start = blocks[0].of_rows(initial)
            for block in blocks:
                local = self._unary(block, unary, batch)
                if block.first:
                    local[..., 0, :] = 0
                head = self._head(block, linked, start, local, leaves)
                block.nodes(scores)[...], added = self.kernel.filter(*head, maxima)
                block.nodes(totals)[...] = block.nodes(totals)[..., :1] + added
                start = block.nodes(scores)[..., -1:, :]
        return scores, totals

    def paths(self, tables: Sequence[Any], scores: Any, sequences: Any, uniforms: Any) -> Any:
        linked, _, _, *leaves = tables
        batch = scores.shape[:-2]
        paths = np.empty((len(sequences), self.steps), np.int64)
        order, per_row = np.argsort(sequences, kind="stable"), math.prod(batch[1:])
        rows = sequences[order] // per_row
        for blocks in self._runs(batch):
            span = blocks[0].rows
            draws = order[slice(*np.searchsorted(rows, [span.start, span.stop]))]
            chosen = sequences[draws] - span.start * per_row, np.arange(len(draws))
            last = None
            for block in reversed(blocks if len(draws) else []):
                where, local = (draws, slice(block.first, block.last + 1)), block.nodes(scores)
                head = self._head(block, linked, local[..., :1, :], local, leaves)
                noise = None if uniforms is None else uniforms[where]
                paths[where] = self.kernel.trace(*head, local, *chosen, noise, last)
                last = paths[draws, block.first]
        return paths
