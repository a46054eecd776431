"""The exact posterior of a factor graph."""

import itertools
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from aeppl_sigma.errors import ModelError
from aeppl_sigma.graph import Factor, GraphVariable, validation
from aeppl_sigma.graph.records import find_variable
from aeppl_sigma.inference.discrete.engine import Engine
from aeppl_sigma.inference.discrete.layout import Pattern
from aeppl_sigma.inference.discrete.results import marginal_of, values_of
from aeppl_sigma.inference.marginal import FiniteMarginal, Marginal, read_only
from aeppl_sigma.inference.plan import Plan, Step
from aeppl_sigma.inference.posterior import Posterior, Values

import numpy as np

_HOW = {
    "network": "by variable elimination",
    "plate": "summed out entry by entry",
    "chain": "by a forward-backward pass",
}


class GraphPosterior(Posterior):
    """All marginals are at hand. Draws, the mode and joint tables are computed when asked for.

    It holds the tables and the evidence as they were, so later changes to the graph leave it alone.
    """

    def __init__(
        self,
        engine: Engine,
        pattern: Pattern,
        evaluated: Mapping[Factor, np.ndarray],
        evidence: Any,
        log_evidence: Any,
        probs: np.ndarray,
    ) -> None:
        self._engine, self._pattern = engine, pattern
        self._evaluated, self._evidence = evaluated, evidence
        self.log_evidence, self._probs = read_only(log_evidence), read_only(probs)
        self._simple = engine.layout.simple if probs.ndim == 1 else {}
        if engine.layout.has_particles:
            self.exact, self.log_evidence_se = False, math.nan

    @property
    def names(self) -> list[str]:  # type: ignore[override]
        return list(self._engine.layout.variables)

    def _variable(self, key: Any) -> GraphVariable:
        return find_variable(self._engine.layout.variables, key)

    def __getitem__(self, key: Any) -> Marginal:
        if type(key) is str and key in self._simple:
            states, span = self._simple[key]
            return FiniteMarginal(key, states, self._probs[span])
        variable = self._variable(key)
        probs = self._probs[..., self._engine.layout.spans[variable.name]]
        shape = (*probs.shape[:-1], *variable.batch_shape, variable.size)
        return marginal_of(variable, probs.reshape(shape))

    def __contains__(self, key: object) -> bool:
        if isinstance(key, str):
            return key in self._engine.layout.variables
        return super().__contains__(key)

    @cached_property
    def plan(self) -> Plan:  # type: ignore[override]
        strategy = self._engine.marginals(self._pattern)
        groups = {("observed", True): dict.fromkeys(self._pattern.names)}
        for part in strategy.sums:
            for name, variable in part.layout.variables.items():
                if name not in groups["observed", True]:
                    exact = variable.particles is None
                    how = _HOW[part.sum.how(name)] + ("" if exact else ", on its particles")
                    groups.setdefault((how, exact), {})[name] = None
        steps = tuple(Step(tuple(names), *key) for key, names in groups.items() if names)
        memory = max(part.sum.memory for part in strategy.sums)
        return Plan(steps, len(self._evidence) * strategy.cells, memory)

    def _values(self, states: np.ndarray) -> Values:
        """From indices whose last axis is over all entries."""
        layout = self._engine.layout

        def lookup(key: Any) -> np.ndarray:
            variable = self._variable(key)
            first = layout.first[variable.name]
            own = states[..., first : first + variable.block.count]
            return values_of(variable, own.reshape(states.shape[:-1] + variable.batch_shape))

        return Values(self.names, lookup)

    def _sample(self, n: int, rng: np.random.Generator) -> Values:
        whole = self._engine.whole(self._pattern)
        states = whole.draw(whole.layout.values(self._evaluated), self._evidence, n, rng)
        return self._values(states.swapaxes(0, 1) if self._pattern.rows else states[0])

    def mode(self) -> Values:
        """The most probable joint state.

        Where the labels are text, a value is an index: its label is ``post[name].states[value]``.
        """
        if not self.exact:
            raise ModelError("A graph with particles has no mode. Use `sample` or the marginals.")
        whole = self._engine.whole(self._pattern)
        states = whole.mode(whole.layout.values(self._evaluated), self._evidence)
        return self._values(states if self._pattern.rows else states[0])

    def joint(self, *variables: Any) -> np.ndarray:
        """The joint probabilities of a few variables, with a last axis for each.

        Each is a name or ``(name, index)``, as in the scope of a factor. The entries that they
        pick are broadcast together, and their shape comes first, after any rows.
        """
        if not variables:
            raise ModelError("`joint` needs the names of one or more variables.")
        known = self._engine.layout.variables
        chosen, entries = zip(*(validation.read_position(known, item) for item in variables))
        slots, batch = validation.aligned_slots("joint", [v.block for v in chosen], entries)
        for a, b in itertools.combinations(slots, 2):
            if a.block is b.block and (a.entries == b.entries).any():
                raise ModelError(f"`joint` was given {a.block.name!r} twice. Name each entry once.")
        shape = (len(self._evidence), *batch, *(variable.size for variable in chosen))
        self._pattern.require_room("This joint table", math.prod(shape))
        probe = tuple((slot.block.name, slot.entries.astype(np.int64).tobytes()) for slot in slots)
        part = self._engine.joint(self._pattern, probe)
        table = part.last_belief(part.layout.values(self._evaluated), self._evidence).reshape(shape)
        return np.array(table if self._pattern.rows else table[0])
