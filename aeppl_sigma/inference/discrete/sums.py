"""The sum over a layout for one pattern of evidence: planned, as graphs, and compiled."""

import itertools
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Protocol

from aeppl_sigma.backend.graphs import float_dtype, placeholder
from aeppl_sigma.errors import TooLarge
from aeppl_sigma.inference.discrete.layout import Layout, Pattern
from aeppl_sigma.inference.discrete.plated import PlatedSum
from aeppl_sigma.ops import compile_graph
from aeppl_sigma.ops.network import Network

import numpy as np
from aesara.tensor.var import TensorVariable

Tensors = Sequence[TensorVariable]


class Sum(Protocol):
    """A plan and its results, given a table for each group and evidence ``(rows, columns)``.

    Attributes
    ----------
    cells, memory
        The cost of one row.
    n_uniforms
        How many uniforms a draw takes.
    """

    cells: float
    memory: float
    n_uniforms: int

    def how(self, name: str) -> str:
        """Whether a variable is summed out as part of a "plate", a "chain" or a "network"."""

    def log_partition(self) -> TensorVariable:
        """``(rows,)``."""

    def marginals(self) -> list[TensorVariable]:
        """log Z, and a row of probabilities that the layout's `spans` index."""

    def last_belief(self) -> TensorVariable:
        """The belief ``(rows, count, *sizes)`` of the last group."""

    def mode(self) -> TensorVariable:
        """``(rows, entries)``."""

    def draw(self, rows: TensorVariable, uniforms: TensorVariable) -> TensorVariable:
        """``(draws, entries)``."""


class NetworkSum:
    """The `Sum` in which each entry is a variable of one network."""

    def __init__(
        self, layout: Layout, pattern: Pattern, tables: Tensors, evidence: TensorVariable
    ) -> None:
        self._tables, self._evidence = tables, evidence
        columns = layout.entries(pattern.names).tolist()
        optional = set(itertools.compress(columns, pattern.gaps))
        memory, rows = pattern.memory_limit, max(pattern.rows, 1)
        self.network = Network(layout.sizes(), layout.scopes(), memory, columns, optional, rows)
        self.cells, self.memory = self.network.schedule.cells, self.network.schedule.memory
        self.n_uniforms = len(self.network.sizes)

    def how(self, name: str) -> str:
        return "network"

    def log_partition(self) -> TensorVariable:
        return self.network.log_partition(self._tables, self._evidence)

    def marginals(self) -> list[TensorVariable]:
        return self.network.marginals(self._tables, self._evidence)

    def last_belief(self) -> TensorVariable:
        return self.network.table_beliefs(self._tables, [len(self._tables) - 1], self._evidence)[0]

    def mode(self) -> TensorVariable:
        return self.network.mode(self._tables, self._evidence)[1]

    def draw(self, rows: TensorVariable, uniforms: TensorVariable) -> TensorVariable:
        return self.network.draw(self._tables, rows, uniforms, self._evidence)


def plan_sum(layout: Layout, pattern: Pattern, tables: Tensors, evidence: TensorVariable) -> Sum:
    """The plan that suits the layout."""
    if layout.has_plates:
        try:
            return PlatedSum(layout, pattern, tables, evidence)
        except TooLarge:
            # Entry by entry, the observed part of a plate can be sliced out too.
            if not any(pattern.gaps):
                raise
    return NetworkSum(layout, pattern, tables, evidence)


class CompiledSum:
    """A `Sum` on arrays. Each query is compiled when first asked for."""

    def __init__(self, layout: Layout, pattern: Pattern) -> None:
        self.layout, self.pattern = layout, pattern
        tables = [placeholder(shape) for shape in layout.shapes()]
        columns = sum(layout.variables[name].block.count for name in pattern.names)
        evidence = placeholder([None if pattern.rows else 1, columns], "int64")
        self.sum = plan_sum(layout, pattern, tables, evidence)
        self._inputs = [evidence, *tables]
        self._dtype = float_dtype()
        # The network Op works through rows by itself, but plates hold all of theirs at once.
        room = int(pattern.memory_limit / 2 // (self.sum.memory + 1))
        self._most_rows = sys.maxsize if isinstance(self.sum, NetworkSum) else max(room, 1)
        # The commonest query takes microseconds, so it goes around the graph.
        self._solver = None
        if isinstance(self.sum, NetworkSum) and (self.pattern.device, self._dtype) == (
            "cpu",
            "float64",
        ):
            self._solver = self.sum.network.solver()

    def _compile(self, outputs: Tensors, *own: TensorVariable) -> Callable[..., list[np.ndarray]]:
        function = compile_graph([*self._inputs, *own], outputs, self.pattern.device)

        def run(tables: Sequence[np.ndarray], evidence: Any, *values: Any) -> list[np.ndarray]:
            arrays = [table.astype(self._dtype, copy=False) for table in tables]
            results = function(np.asarray(evidence, np.int64), *arrays, *values)
            return [np.asarray(result) for result in results]

        return run

    def _by_rows(self, function: Callable, tables: Sequence, evidence: Any) -> list[np.ndarray]:
        step = self._most_rows
        if len(evidence) <= step:
            return function(tables, evidence)
        parts = [function(tables, evidence[i : i + step]) for i in range(0, len(evidence), step)]
        return [np.concatenate(results) for results in zip(*parts)]

    @cached_property
    def _marginals(self) -> Callable:
        return self._compile(self.sum.marginals())

    @cached_property
    def _mode(self) -> Callable:
        return self._compile([self.sum.mode()])

    @cached_property
    def _draw(self) -> Callable:
        rows, uniforms = placeholder([None], "int64"), placeholder([None, self.sum.n_uniforms])
        return self._compile([self.sum.draw(rows, uniforms)], rows, uniforms)

    @cached_property
    def _last_belief(self) -> Callable:
        return self._compile([self.sum.last_belief()])

    def marginals(self, tables: Sequence[np.ndarray], evidence: Any) -> Sequence[np.ndarray]:
        """log Z ``(rows,)`` and the probabilities ``(rows, states)``."""
        if self._solver:
            return self._solver.marginals(tables, evidence)
        return self._by_rows(self._marginals, tables, evidence)

    def last_belief(self, tables: Sequence[np.ndarray], evidence: Any) -> np.ndarray:
        """``(rows, count, *sizes)``."""
        return self._by_rows(self._last_belief, tables, evidence)[0]

    def mode(self, tables: Sequence[np.ndarray], evidence: Any) -> np.ndarray:
        """``(rows, entries)``."""
        return self._by_rows(self._mode, tables, evidence)[0]

    def draw(
        self, tables: Sequence[np.ndarray], evidence: Any, n: int, rng: np.random.Generator
    ) -> np.ndarray:
        """`n` draws for each row: ``(rows, n, entries)``."""
        entries = self.layout.n_entries
        self.pattern.require_room(
            "These draws", len(evidence) * n * (entries + self.sum.n_uniforms)
        )

        def draw(tables: Sequence[np.ndarray], evidence: Any) -> list[np.ndarray]:
            rows = np.repeat(np.arange(len(evidence)), n)
            uniforms = rng.random((len(rows), self.sum.n_uniforms), np.dtype(self._dtype))
            (states,) = self._draw(tables, evidence, rows, uniforms)
            return [states.reshape(len(evidence), n, entries)]

        return self._by_rows(draw, tables, evidence)[0]
