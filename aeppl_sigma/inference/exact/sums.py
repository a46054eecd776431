"""The sum over some tables for one pattern of evidence: planned, as graphs, and compiled."""

import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from aeppl_sigma.backend.graphs import float_dtype, placeholder
from aeppl_sigma.backend.resources import memory_limit
from aeppl_sigma.errors import TooLarge
from aeppl_sigma.graph import Factor
from aeppl_sigma.inference.caches import Memo
from aeppl_sigma.inference.density.backends import Host
from aeppl_sigma.inference.exact.grouped import GroupedTables, Pattern
from aeppl_sigma.inference.exact.plated import PlatedSum
from aeppl_sigma.inference.memory import require_room
from aeppl_sigma.ops.compiling import compile_graph, when_read
from aeppl_sigma.ops.network import Network

import numpy as np
from aesara.tensor.var import TensorVariable

Tensors = Sequence[TensorVariable]
Evaluated = Mapping[Factor, np.ndarray]
"""The present log values of the symbolic factors."""


class NetworkSum:
    """The sum in which each entry is a variable of one network. `PlatedSum` has the same members.

    It takes a table for each group, and evidence ``(rows, columns)``.

    Attributes
    ----------
    cells, memory
        The cost of one row.
    n_uniforms
        How many uniforms a draw takes.
    """

    def __init__(
        self, tables: GroupedTables, pattern: Pattern, log_values: Tensors, evidence: TensorVariable
    ) -> None:
        self._log_values, self._evidence = log_values, evidence
        columns = tables.entries(pattern.names).tolist()
        optional = set(itertools.compress(columns, pattern.gaps))
        memory, rows = memory_limit(pattern.memory), max(pattern.rows, 1)
        scopes = [tables.scopes(group).astype(int) for group in tables.groups]
        self.network = Network(tables.sizes().tolist(), scopes, memory, columns, optional, rows)
        self.cells, self.memory = self.network.schedule.cells, self.network.schedule.memory
        self.n_uniforms = len(self.network.sizes)

    def how(self, name: str) -> str:
        """Whether a variable is summed out as part of a "plate", a "chain" or a "network"."""
        return "network"

    def log_partition(self) -> TensorVariable:
        """The log of the sum, ``(rows,)``."""
        return self.network.log_partition(self._log_values, self._evidence)

    def marginals(self) -> list[TensorVariable]:
        """log Z, and a row of probabilities that the tables' `spans` index."""
        return self.network.marginals(self._log_values, self._evidence)

    def last_belief(self) -> TensorVariable:
        """The belief ``(rows, count, *sizes)`` of the last group."""
        last = len(self._log_values) - 1
        return self.network.table_beliefs(self._log_values, [last], self._evidence)[0]

    def mode(self) -> TensorVariable:
        """The most probable joint state, ``(rows, entries)``."""
        return self.network.mode(self._log_values, self._evidence)[1]

    def draw(self, rows: TensorVariable, uniforms: TensorVariable) -> TensorVariable:
        """A joint draw in each of `rows`, ``(draws, entries)``."""
        return self.network.draw(self._log_values, rows, uniforms, self._evidence)


def plan_sum(
    tables: GroupedTables, pattern: Pattern, log_values: Tensors, evidence: TensorVariable
) -> NetworkSum | PlatedSum:
    """The plan that suits the graph."""
    if tables.has_plates:
        try:
            return PlatedSum(tables, pattern, log_values, evidence)
        except TooLarge:
            # Entry by entry, the observed part of a plate can be sliced out too.
            if not any(pattern.gaps):
                raise
    return NetworkSum(tables, pattern, log_values, evidence)


class CompiledSum:
    """The result of `plan_sum`, run on arrays. Each query is compiled when first asked for."""

    def __init__(self, tables: GroupedTables, pattern: Pattern) -> None:
        self.tables, self.pattern = tables, pattern
        log_values = [placeholder(shape) for shape in tables.shapes()]
        columns = sum(tables.variables[name].block.count for name in pattern.names)
        evidence = placeholder([None if pattern.rows else 1, columns], "int64")
        self.sum = plan_sum(tables, pattern, log_values, evidence)
        self._inputs, self._dtype, self._programs = [evidence, *log_values], float_dtype(), Memo()
        # The network Op works through rows by itself, but plates hold all of theirs at once.
        room = int(memory_limit(pattern.memory) / 2 // (self.sum.memory + 1))
        self._most_rows = sys.maxsize if isinstance(self.sum, NetworkSum) else max(room, 1)
        # The commonest query takes microseconds, so it goes around the graph.
        self._solver = None
        is_plain = pattern.device == "cpu" and self._dtype == "float64"
        if isinstance(self.sum, NetworkSum) and is_plain:
            self._solver = self.sum.network.solver()

    @cached_property
    def _resident(self) -> list[Any]:
        """The constant tables, which go to the device once, and None for the others."""
        tables = [x if x is None else np.asarray(x, self._dtype) for x in self.tables.constants]
        return Host(self.pattern.device).resident(tables)

    def _program(self, key: str, outputs: Callable[[], Tensors], *own: TensorVariable) -> Callable:
        """The function of the tables, the evidence and `own` inputs that gives `outputs`."""
        # Of the marginals of many rows, often only a few are read.
        inputs, fetch = [*self._inputs, *own], key != "marginals" or not self.pattern.rows
        build = partial(compile_graph, device=self.pattern.device, fetch=fetch)
        function = self._programs(key, lambda: build(inputs, outputs()))

        def run(log_values: Sequence[np.ndarray], evidence: Any, *values: Any) -> list[np.ndarray]:
            pairs = zip(log_values, self._resident)
            arrays = [x.astype(self._dtype, copy=False) if y is None else y for x, y in pairs]
            results = function(np.asarray(evidence, np.int64), *arrays, *values)
            return [*map(np.asarray, results[:-1]), when_read(results[-1])]

        return run

    def _by_rows(self, function: Callable, values: Evaluated, evidence: Any) -> list[np.ndarray]:
        arrays = self.tables.values(values)
        step = self._most_rows
        if len(evidence) <= step:
            return function(arrays, evidence)
        chunks = (slice(i, i + step) for i in range(0, len(evidence), step))
        parts = [function([x[c] if len(x) > 1 else x for x in arrays], evidence[c]) for c in chunks]
        return [np.concatenate(results) for results in zip(*parts)]

    def marginals(self, values: Evaluated, evidence: Any) -> Sequence[np.ndarray]:
        """log Z ``(rows,)`` and the probabilities ``(rows, states)``."""
        if self._solver:
            return self._solver.marginals(self.tables.values(values), evidence)
        return self._by_rows(self._program("marginals", self.sum.marginals), values, evidence)

    def last_belief(self, values: Evaluated, evidence: Any) -> np.ndarray:
        """The belief of the last group, ``(rows, count, *sizes)``."""
        program = self._program("belief", lambda: [self.sum.last_belief()])
        return self._by_rows(program, values, evidence)[0]

    def mode(self, values: Evaluated, evidence: Any) -> np.ndarray:
        """The most probable joint state, ``(rows, entries)``."""
        return self._by_rows(self._program("mode", lambda: [self.sum.mode()]), values, evidence)[0]

    def draw(
        self, values: Evaluated, evidence: Any, n: int, rng: np.random.Generator
    ) -> np.ndarray:
        """`n` draws for each row: ``(rows, n, entries)``."""
        entries = self.tables.n_entries
        cells = len(evidence) * n * (entries + self.sum.n_uniforms)
        require_room("These draws", cells, self.pattern.memory)
        own = placeholder([None], "int64"), placeholder([None, self.sum.n_uniforms])
        program = self._program("draw", lambda: [self.sum.draw(*own)], *own)

        def draw(arrays: Sequence[np.ndarray], evidence: Any) -> list[np.ndarray]:
            rows = np.repeat(np.arange(len(evidence)), n)
            uniforms = rng.random((len(rows), self.sum.n_uniforms), np.dtype(self._dtype))
            (states,) = program(arrays, evidence, rows, uniforms)
            return [states.reshape(len(evidence), n, entries)]

        return self._by_rows(draw, values, evidence)[0]
