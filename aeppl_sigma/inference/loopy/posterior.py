"""The posterior that loopy propagation gives for a factor graph."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from aeppl_sigma.backend.progress import progress as progress_bar
from aeppl_sigma.errors import ModelError, NotConverged
from aeppl_sigma.graph import GraphVariable, validation
from aeppl_sigma.graph.records import find_variable
from aeppl_sigma.inference.discrete import infer_graph
from aeppl_sigma.inference.discrete.results import marginal_of, values_of
from aeppl_sigma.inference.loopy.beliefs import Beliefs
from aeppl_sigma.inference.loopy.decoding import find_mode
from aeppl_sigma.inference.loopy.links import links_of
from aeppl_sigma.inference.loopy.prepared import Query
from aeppl_sigma.inference.marginal import Marginal, read_only
from aeppl_sigma.inference.methods import Exact
from aeppl_sigma.inference.plan import Plan, Step
from aeppl_sigma.inference.posterior import Posterior, Values

import numpy as np

if TYPE_CHECKING:
    import networkx as nx


class LoopyPosterior(Posterior):
    """Beliefs in place of marginals, and the Bethe estimate as `log_evidence`.

    Unless `exact`, their errors are unknown, so `mcse` and `log_evidence_se` are NaN.

    Attributes
    ----------
    residuals : ndarray
        For each sweep, the largest undamped change of a link; over all rows, if there are rows.
    epsilon : float
        The residual that counts as converged.
    """

    def __init__(self, query: Query, beliefs: Beliefs, log_potential: float = 0.0) -> None:
        self._query, self._beliefs, self._variables = query, beliefs, query.graph.variables
        self._finite = all(v.particles is None for v in self._variables.values())
        self.epsilon = query.method.epsilon
        self.converged = bool(beliefs.converged.all())
        self.exact = beliefs.exact and self._finite
        self.log_evidence_se = 0.0 if self.exact else math.nan
        # A rule says nothing about the scale of its factor.
        estimate = beliefs.log_partition + (math.nan if query.graph.rules else log_potential)
        self.log_evidence = estimate.item() if query.evidence.rows is None else read_only(estimate)
        self.residuals = np.zeros(max((len(run.residuals) for run in beliefs.runs), default=0))
        for run in beliefs.runs:
            own = self.residuals[: len(run.residuals)]
            np.maximum(own, run.residuals, out=own)
        read_only(self.residuals)

    @property
    def names(self) -> list[str]:  # type: ignore[override]
        return list(self._variables)

    def _by_row(self, values: np.ndarray) -> np.ndarray:
        """`values` without their leading axis, unless the evidence has rows."""
        return values[0, ...] if self._query.evidence.rows is None else values

    def __getitem__(self, key: Any) -> Marginal:
        variable = find_variable(self._variables, key)
        probs = self._beliefs.belief(variable.block)
        probs = self._by_row(probs.reshape(len(probs), *variable.batch_shape, variable.size))
        marginal = marginal_of(variable, probs)
        if not self.exact and variable.particles is None:
            marginal.mcse = read_only(np.full(probs.shape[:-1], np.nan)[()])
        return marginal

    @cached_property
    def plan(self) -> Plan:  # type: ignore[override]
        kind = "belief propagation on a tree" if self._beliefs.exact else "loopy belief propagation"
        rest = "" if self.converged else ", not converged"
        step = Step(
            tuple(self.names), f"by {kind} ({len(self.residuals)} sweeps{rest})", self.exact
        )
        cells = self._beliefs.layout.cells * len(self._beliefs.runs)
        return Plan((step,), cells, self._query.propagation.bytes)

    def _values(self, states_of: Callable[[GraphVariable], np.ndarray]) -> Values:
        def lookup(key: Any) -> np.ndarray:
            variable = find_variable(self._variables, key)
            return values_of(variable, np.asarray(states_of(variable)))

        return Values(self.names, lookup)

    def mode(self) -> Values:
        """The most probable joint state by max-product: exact on trees, and elsewhere an estimate.

        Where the labels are text, a value is an index: its label is ``post[name].states[value]``.

        Raises
        ------
        NotConverged
            If max-product oscillates, or finds no state of positive probability.
        """
        if self._query.graph.rules or not self._finite:
            raise ModelError(
                "`mode` needs finite states for every variable and a table for every factor. "
                "Take each variable's most probable state from its marginal instead."
            )
        states, layout = self._mode, self._beliefs.layout

        def states_of(variable: GraphVariable) -> np.ndarray:
            own = layout.entries_of(states, variable.block)
            return self._by_row(own.reshape(len(own), *variable.batch_shape))

        return self._values(states_of)

    @cached_property
    def _mode(self) -> np.ndarray:
        query = self._query
        states = np.empty((len(self._beliefs.runs), self._beliefs.layout.n_variables), np.int64)
        with progress_bar("sweeps", enabled=query.progress) as advance:
            for row in range(len(states)):
                problem = query.weights, query.observed(row), query.method
                try:
                    states[row] = find_mode(query.propagation, *problem, advance)
                except NotConverged as error:
                    error.posterior = self
                    raise
        return states

    @cached_property
    def _on_tree(self) -> Posterior:
        """On a tree, elimination gives the same distribution, and can draw from it."""
        method = Exact(memory=self._query.method.memory)
        return infer_graph(*self._query.numbered(), method, device=self._query.propagation.device)

    def _sample(self, n: int, rng: np.random.Generator) -> Values:
        if not self._beliefs.exact:
            raise ModelError(
                "Loopy beliefs define a joint distribution only once they are exact, on a tree, so "
                "there is none to draw from. Use the marginals or `mode`, or an exact method."
            )
        draws = self._on_tree.sample(n, rng)
        return self._values(lambda variable: draws[variable.name])

    def joint(self, *variables: Any) -> np.ndarray:
        """The joint probabilities of a few variables, each a name or ``(name, index)``.

        On a graph with loops they must be single entries of one factor, whose belief this is.
        """
        if self._beliefs.exact:
            return self._on_tree.joint(*variables)
        wanted = [validation.read_position(self._variables, item) for item in variables]
        if wanted and not any(entry.ndim for _, entry in wanted):
            if len(wanted) == 1:
                ((variable, entry),) = wanted
                return self._by_row(self._beliefs.belief(variable.block)[:, entry])
            for number in self._beliefs.layout.places:
                if (table := self._joint_in(number, wanted)) is not None:
                    return self._by_row(table)
        raise ModelError(
            "On a graph with loops, `joint` takes distinct single entries that share a factor with "
            "a table, since propagation has no other joint beliefs. Use an exact method."
        )

    def _joint_in(
        self, number: int, wanted: Sequence[tuple[GraphVariable, np.ndarray]]
    ) -> np.ndarray | None:
        """The belief about `wanted` of a wiring's first factor that touches all of them."""
        slots = self._beliefs.layout.wirings[number].slots
        hits = np.array(
            [[(s.entries == entry) & (s.block is v.block) for s in slots] for v, entry in wanted]
        )
        found = np.flatnonzero(hits.any(0).sum(0) == len(wanted))
        if not len(found):
            return None
        table = self._beliefs.table_belief(number, slice(found[0], found[0] + 1))[:, 0]
        kept = hits[:, :, found[0]].argmax(1) + 1
        return np.einsum(table, list(range(table.ndim)), [0, *kept.tolist()])

    def to_networkx(self) -> "nx.DiGraph":
        """New nodes for the graph, whose links hold the messages that propagation ended with."""
        if self._query.evidence.rows is not None:
            raise ModelError("Each row of evidence has its own messages. Infer on one row alone.")
        return links_of(self._query, self._beliefs.runs[0])
