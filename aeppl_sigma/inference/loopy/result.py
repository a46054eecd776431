"""The answer that loopy propagation gives to a `TableProblem`."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

from aeppl_sigma.errors import ModelError
from aeppl_sigma.graph import Factor, GraphVariable
from aeppl_sigma.graph.tables import Slot
from aeppl_sigma.inference.exact.result import solve_tables
from aeppl_sigma.inference.loopy.beliefs import Beliefs
from aeppl_sigma.inference.results.marginal import read_only
from aeppl_sigma.inference.results.plan import Plan, Step
from aeppl_sigma.inference.results.tables import TableResult

import numpy as np


class LoopyTables(TableResult):
    """Beliefs in place of marginals, and the Bethe estimate as the evidence."""

    def __init__(self, beliefs: Beliefs) -> None:
        super().__init__(beliefs.problem, beliefs.log_partition, beliefs.settings.memory)
        self._beliefs, self.is_exact_sum = beliefs, beliefs.exact
        self.converged, self.failure = beliefs.converged, beliefs.failure
        self.residuals, self.epsilon = read_only(beliefs.residuals), beliefs.settings.epsilon
        if not beliefs.exact:
            self.exact, self.log_evidence_se = False, math.nan
        if beliefs.propagation.packing.rules:  # a rule says nothing about the scale of its factor
            self.log_evidence = read_only(self.log_evidence * math.nan)

    @property
    def plan(self) -> Plan:
        return plan_of(self._beliefs, self.names, self.exact)

    @cached_property
    def _on_tree(self) -> TableResult:
        """On a tree, elimination gives the same distribution, and has all of its joint law."""
        return solve_tables(self.problem, self._memory, self._beliefs.options)

    def belief(self, variable: GraphVariable) -> np.ndarray:
        return self._beliefs.belief(variable.block)

    def joint_belief(self, slots: Sequence[Slot]) -> np.ndarray:
        return (self._on_tree if self.is_exact_sum else self._beliefs).joint_belief(slots)

    def best_states(self) -> np.ndarray:
        return self._beliefs.mode

    def draw_states(self, n: int, rng: np.random.Generator) -> np.ndarray:
        require_joint_law(self._beliefs)
        return self._on_tree.draw_states(n, rng)

    def table_messages(self) -> Mapping[Factor, Sequence[np.ndarray]]:
        return self._beliefs.messages()


def plan_of(beliefs: Beliefs, names: Sequence[str], exact: bool) -> Plan:
    """The account of a propagation over the variables with these `names`."""
    kind = "belief propagation on a tree" if beliefs.exact else "loopy belief propagation"
    sweeps = f"{len(beliefs.residuals)} sweeps{', not converged' * (not beliefs.converged)}"
    cells = beliefs.propagation.packing.cells * len(beliefs.runs)
    step = Step(tuple(names), f"by {kind} ({sweeps})", exact)
    return Plan((step,), cells, beliefs.propagation.bytes)


def require_joint_law(beliefs: Beliefs) -> None:
    """Raise `ModelError` unless there is a distribution to draw from."""
    if not beliefs.exact:
        raise ModelError(
            "Loopy beliefs define a joint distribution only once they are exact, on a tree, so "
            "there is none to draw from. Use the marginals or `mode`, or Auto()."
        )
