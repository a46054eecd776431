"""What is kept of one version of a factor graph, and of one query on it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from aeppl_sigma.backend.progress import progress as progress_bar
from aeppl_sigma.graph import Factor, FactorGraph, GraphVariable
from aeppl_sigma.inference.discrete.evidence import GAP, Evidence
from aeppl_sigma.inference.discrete.tables import factor_values
from aeppl_sigma.inference.loopy.beliefs import Beliefs
from aeppl_sigma.inference.loopy.layout import Layout, Weights, Wiring
from aeppl_sigma.inference.loopy.propagation import Propagation
from aeppl_sigma.inference.loopy.rules import RulePropagation
from aeppl_sigma.inference.methods import Loopy

import numpy as np


def _wiring(factor: Factor) -> Wiring:
    values = factor.require_values()
    shape = values.shape if isinstance(values, np.ndarray) else values.type.shape
    return Wiring(factor.slots, factor.count, shape[0] == 1)


def _rows(evidence: Evidence) -> int:
    return 1 if evidence.rows is None else evidence.rows


class PreparedGraph:
    """A graph's records as they were, with its layout and its compiled sweeps.

    Attributes
    ----------
    factors
        Those with tables, in the order of the layout's wirings.
    rules
        Those that are users' nodes and send any message.
    """

    def __init__(self, graph: FactorGraph, device: str) -> None:
        self.variables = dict(graph.variables)
        self.factors = [factor for factor in graph.factors if factor.node is None]
        self.rules = [f for f in graph.factors if f.node is not None and f.count and f.slots]
        blocks = [variable.block for variable in self.variables.values()]
        self.layout = Layout(blocks, [_wiring(factor) for factor in self.factors])
        self.propagation = Propagation(self.layout, device)
        self._constant = all(isinstance(f.log_values, np.ndarray) for f in self.factors)

    @cached_property
    def _packed(self) -> tuple[list[Any], Weights]:
        return self._pack(None)

    def _pack(self, inputs: Mapping | None) -> tuple[list[Any], Weights]:
        values = factor_values(self.factors, inputs)
        return values, self.layout.pack(values)

    def query(
        self, evidence: Evidence, method: Loopy, inputs: Mapping | None, progress: bool
    ) -> "Query":
        """A query, with the present values of symbolic tables. `TooLarge` if it would not fit."""
        self.layout.check_size(method.memory_limit, self.propagation.native, _rows(evidence))
        values, weights = self._packed if self._constant else self._pack(inputs)
        propagation = self.propagation
        if self.rules:
            propagation = RulePropagation(self.layout, self.rules, inputs, propagation.device)
        return Query(self, propagation, values, weights, evidence, method, progress)


@dataclass(frozen=True)
class Query:
    """All that an answer depends on, safe from later changes to the graph or its inputs."""

    graph: PreparedGraph
    propagation: Propagation
    log_values: list[np.ndarray]
    weights: Weights
    evidence: Evidence
    method: Loopy
    progress: bool

    def observed(self, row: int) -> np.ndarray | None:
        """The state of each of the layout's variables in a row, or -1. None without evidence."""
        if not self.evidence.states:
            return None
        layout = self.graph.layout
        observed = np.full(layout.n_variables, GAP)
        for name, states in self.evidence.states.items():
            layout.entries_of(observed, self.graph.variables[name].block)[:] = states[row]
        return observed

    def propagate(self) -> Beliefs:
        """Run sum-product in each row."""
        method, rows = self.method, _rows(self.evidence)
        with progress_bar(
            "sweeps", method.sweeps and method.sweeps * rows, self.progress
        ) as advance:
            runs = [
                self.propagation.run(self.weights, self.observed(row), method, advance=advance)
                for row in range(rows)
            ]
        return Beliefs(self.graph.layout, runs)

    def numbered(self) -> tuple[FactorGraph, dict[str, np.ndarray]]:
        """The same query as a graph of constants whose states are numbered, and its `realized`."""
        graph, realized = FactorGraph(), dict[str, np.ndarray]()
        for name, variable in self.graph.variables.items():
            graph.variables[name] = GraphVariable(range(variable.size), variable.whole)
        for factor, values in zip(self.graph.factors, self.log_values):
            graph.factors.append(dataclasses.replace(factor, log_values=values))
        rows = () if self.evidence.rows is None else (self.evidence.rows,)
        for name, states in self.evidence.states.items():
            shaped = states.reshape(rows + graph.variables[name].batch_shape)
            realized[name] = np.ma.masked_equal(shaped, GAP)
        return graph, realized
