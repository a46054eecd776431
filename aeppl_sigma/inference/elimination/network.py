"""Handing what is neither a plate nor a chain to the network Op, one variable for each entry."""

import itertools
from collections.abc import Sequence
from functools import cached_property

from aeppl_sigma.backend.graphs import float_dtype
from aeppl_sigma.errors import TooLarge
from aeppl_sigma.graph.tables import Block
from aeppl_sigma.inference.elimination import lazy
from aeppl_sigma.inference.elimination.segments import Segments
from aeppl_sigma.inference.elimination.steps import Applied, Beliefs, Scope, States, Step, Uniforms
from aeppl_sigma.inference.memory import format_bytes
from aeppl_sigma.ops.network import Network

import numpy as np
from aesara.tensor.var import TensorVariable


def _distinct(variables: np.ndarray) -> tuple[np.ndarray, Segments]:
    """The distinct rows of `variables`, and which of them each row is."""
    count = len(variables)
    keys = np.zeros(count, np.int64)
    if count > 1:
        for column in variables.T:
            column = column - column.min()
            if column.any():
                keys = np.unique(keys * (column.max() + 1) + column, return_inverse=True)[1]
    if keys.max() + 1 == count:
        return variables, Segments(np.arange(count), count)
    distinct = np.empty((keys.max() + 1, variables.shape[1]), np.int64)
    distinct[keys] = variables
    return distinct, Segments(keys, len(distinct))


class NetworkStep(Step):
    """Sums out all that is left. Factors over the same variables are added up first."""

    how = "network"

    def __init__(self, blocks: Sequence[Block], scopes: Sequence[Scope], memory: float) -> None:
        self.blocks, self.inputs, self.outputs = blocks, scopes, [Scope((), 1)]
        counts = [block.count for block in blocks]
        self.first = dict(zip(blocks, itertools.accumulate(counts, initial=0)))
        groups, self.segments = [], []
        for scope in scopes:
            columns = [self.first[slot.block] + slot.entries for slot in scope.slots]
            group, segments = _distinct(np.stack(columns, 1))
            groups.append(group)
            self.segments.append(segments)
        itemsize = np.dtype(float_dtype()).itemsize
        tables = sum(
            float(segments.length) * scope.width + segments.stored(scope.width)
            for scope, segments in zip(scopes, self.segments)
        )
        if tables * itemsize > memory:
            raise TooLarge(
                f"The tables that tie {blocks[0].name!r} to other variables need about "
                f"{format_bytes(tables * itemsize)}, and {format_bytes(max(memory, 0))} are left. "
                "Raise `memory=`, use fewer particles or states, or use `Loopy()`."
            )
        sizes = np.repeat([block.size for block in blocks], counts).tolist()
        self.network = Network(sizes, groups, memory - tables * itemsize)
        self.cells = self.network.schedule.cells
        self.stored = (tables + self.network.schedule.memory / itemsize) / 2

    def apply(self, values: Sequence[TensorVariable], semiring: str) -> Applied:
        return _AppliedNetwork(self, values, semiring)


class _AppliedNetwork(Applied):
    def __init__(self, step: NetworkStep, values: Sequence[TensorVariable], semiring: str) -> None:
        self.step = step
        self.tables = [
            segments.sum(x, scope.sizes)
            for x, scope, segments in zip(values, step.inputs, step.segments)
        ]
        if semiring == "sum":
            total = step.network.log_partition(self.tables)
        else:
            total, self.best = step.network.mode(self.tables)
        self.messages = [total[:, None]]

    @cached_property
    def _marginals(self) -> TensorVariable:
        return self.step.network.marginals(self.tables)[1]

    @cached_property
    def _table_beliefs(self) -> dict[Scope, tuple[Segments, TensorVariable]]:
        step = self.step
        beliefs = step.network.table_beliefs(self.tables, range(len(self.tables)))
        return dict(zip(step.inputs, zip(step.segments, beliefs)))

    def belief(self, item: Block | Scope, known: Beliefs) -> TensorVariable:
        if isinstance(item, Scope):
            segments, belief = self._table_beliefs[item]
            return segments.spread(belief)
        start, length = self.step.network.offsets[self.step.first[item]], item.count * item.size
        flat = lazy.columns(self._marginals, int(start), length)
        return lazy.regroup(flat, [((length,), (item.count, item.size))])

    def choose(self, rows: TensorVariable, known: States, uniforms: Uniforms) -> States:
        step = self.step
        if uniforms is None:
            states = lazy.pick(self.best, [rows])
        else:
            states = step.network.draw(self.tables, rows, uniforms)
        return {block: lazy.columns(states, i, block.count) for block, i in step.first.items()}
