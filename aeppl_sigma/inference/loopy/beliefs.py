"""Propagation on a `TableProblem`, and the distributions that its messages stand for."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from aeppl_sigma.backend.progress import progress
from aeppl_sigma.errors import ModelError, NotConverged
from aeppl_sigma.graph import Factor
from aeppl_sigma.graph.tables import Block, Slot
from aeppl_sigma.inference.loopy.decoding import find_mode
from aeppl_sigma.inference.loopy.packing import Packing, Weights
from aeppl_sigma.inference.loopy.propagation import Propagation, Run, Settings, not_converged_text
from aeppl_sigma.inference.loopy.rules import RulePropagation
from aeppl_sigma.inference.method import Options
from aeppl_sigma.inference.problem import TableProblem, Tables
from aeppl_sigma.ops.loopy import along_slot

import numpy as np


def propagation_for(tables: Tables, settings: Settings, device: str, rows: int = 1) -> Propagation:
    """The compiled sweeps of `tables`. It raises `TooLarge` if so many `rows` would not fit."""
    propagation = tables.memo(("loopy", device), lambda: Propagation(Packing(tables), device))
    propagation.packing.check_size(settings.memory, propagation.native, rows)
    return propagation


def propagate(problem: TableProblem, settings: Settings, options: Options) -> "Beliefs":
    """Run sum-product in each row of evidence. A run that fails says so, and raises nothing."""
    tables, rows = problem.tables, len(problem.observed.states)
    propagation = propagation_for(tables, settings, options.device, rows)
    packing = propagation.packing

    def pack() -> Weights:
        return packing.pack([problem.log_values(factor) for factor in packing.factors])

    weights = pack() if tables.symbolic else tables.memo("packed", pack)
    if packing.rules:
        propagation = RulePropagation(packing, problem.inputs, options.device)
    total = settings.sweeps and settings.sweeps * rows
    with progress("sweeps", total, options.progress) as advance:
        runs = [
            propagation.run(weights, observed, settings, advance=advance)
            for observed in packing.observed_rows(problem.observed)
        ]
    return Beliefs(problem, settings, options, propagation, weights, runs)


@dataclass(frozen=True, eq=False)
class Beliefs:
    """The outcome of `propagate`, with a run for each row of evidence."""

    problem: TableProblem
    settings: Settings
    options: Options
    propagation: Propagation
    weights: Weights
    runs: list[Run]

    @property
    def log_partition(self) -> np.ndarray:
        """The Bethe estimate for each row; ``-inf`` where no state is possible."""
        return np.array([run.log_partition for run in self.runs])

    @property
    def converged(self) -> bool:
        """Whether each row has come to rest, or is impossible."""
        return all(run.converged or run.impossible for run in self.runs)

    @property
    def exact(self) -> bool:
        """Whether the graph is a tree, on which the beliefs are the true marginals."""
        return all(run.exact for run in self.runs)

    @property
    def failure(self) -> str | None:
        """What is wrong with a row that is not at rest, unless the sweeps were fixed."""
        if self.settings.sweeps is not None or self.converged:
            return None
        row = next(i for i, run in enumerate(self.runs) if not (run.converged or run.impossible))
        where = f" in row {row}" if len(self.runs) > 1 else ""
        advice = not_converged_text(self.runs[row], self.settings)
        return f"Loopy propagation did not converge{where}. {advice}"

    @property
    def residuals(self) -> np.ndarray:
        """For each sweep, the largest undamped change of a link in any row."""
        by_sweep = itertools.zip_longest(*(run.residuals for run in self.runs), fillvalue=0.0)
        return np.array(list(map(max, by_sweep)), float)

    def belief(self, block: Block) -> np.ndarray:
        """Probabilities of shape ``(rows, count, size)``."""
        packing = self.propagation.packing
        totals = np.array([packing.of_block(run.totals, block) for run in self.runs], packing.dtype)
        return _probabilities(totals.reshape(len(self.runs), block.count, block.size))

    @cached_property
    def _incoming(self) -> list[list[list[np.ndarray]]]:
        return [run.incoming(self.propagation.packing.schedule) for run in self.runs]

    def factor_belief(
        self, factor: Factor, members: slice | np.ndarray = slice(None)
    ) -> np.ndarray:
        """``(rows, count, *sizes)`` probabilities for some `members` of a batch of factors."""
        packing = self.propagation.packing
        if len(factor.slots) == 1:
            return self.belief(factor.slots[0].block)[:, factor.slots[0].entries[members]]
        shape = (len(self.runs), len(np.arange(factor.count)[members]), *factor.sizes)
        log_weights = np.zeros(shape, packing.dtype)
        if factor in packing.places:
            group, rows = packing.places[factor]
            for total, run, incoming in zip(log_weights, self.runs, self._incoming):
                table = packing.schedule.tables(run.tables)[group]
                total += table if len(table) == 1 else table[rows][members]
                for slot, message in enumerate(incoming[group]):
                    total += along_slot(message[rows][members], slot, len(factor.slots))
        return _probabilities(log_weights)

    def joint_belief(self, slots: Sequence[Slot]) -> np.ndarray:
        """``(rows, count, *sizes)``: for each tuple of entries, a factor's belief about them."""
        if len(slots) == 1:
            return self.belief(slots[0].block)[:, slots[0].entries]
        wanted = np.stack([slot.entries for slot in slots], 1)
        joint = np.zeros((len(self.runs), len(wanted), *(slot.block.size for slot in slots)))
        missing = np.ones(len(wanted), bool)
        for factor in self.propagation.packing.places:
            matches = (
                [i for i, own in enumerate(factor.slots) if own.block.name == slot.block.name]
                for slot in slots
            )
            for axes in itertools.product(*matches):
                members = _find(wanted, np.stack([factor.slots[i].entries for i in axes], 1))
                if (found := missing & (members >= 0)).any():
                    table = self.factor_belief(factor, members[found])
                    kept = [0, 1, *(2 + axis for axis in axes)]
                    joint[:, found] = np.einsum(table, list(range(table.ndim)), kept)
                    missing &= ~found
        if missing.any():
            names = ", ".join(dict.fromkeys(repr(slot.block.name) for slot in slots))
            raise ModelError(
                "On a graph with loops, propagation has joint beliefs only of entries that share a "
                f"factor with a table. These entries of {names} do not. Use an exact method."
            )
        return joint

    @cached_property
    def mode(self) -> np.ndarray:
        """The joint mode by max-product, ``(rows, entries)``."""
        packing = self.propagation.packing
        if packing.rules:
            raise ModelError(
                "`mode` needs a table for every factor. Take each variable's most probable state "
                "from its marginal instead."
            )
        with progress("sweeps", enabled=self.options.progress) as advance:
            states = [
                find_mode(self.propagation, self.weights, observed, self.settings, advance)
                for observed in packing.observed_rows(self.problem.observed)
            ]
        return np.array(states, np.int64).reshape(len(self.runs), packing.n_variables)

    def messages(self) -> Mapping[Factor, list[np.ndarray]]:
        """For the first row: the ``(count, size)`` log weights that each factor sends to a slot."""
        packing, (own, *of_rules) = self.propagation.packing, self.runs[0].memories
        memories, sent = packing.schedule.memories(own), {}
        for factor in packing.factors:
            if factor in packing.places:
                group, rows = packing.places[factor]
                sent[factor] = packing.schedule.groups[group].by_slot(memories[group][rows])
            else:
                values = self.problem.log_values(factor) if len(factor.slots) == 1 else 0.0
                sent[factor] = [np.broadcast_to(values, (factor.count, n)) for n in factor.sizes]
        return sent | {rule: [of_rules.pop(0) for _ in rule.slots] for rule in packing.rules}

    def require_converged(self) -> None:
        """Raise `NotConverged` if there is a `failure`."""
        if self.failure:
            raise NotConverged(self.failure)


def _probabilities(log_weights: np.ndarray) -> np.ndarray:
    """Normalised over all axes after the first two; zeros where all are ``-inf``."""
    axes = tuple(range(2, log_weights.ndim))
    top = log_weights.max(axes, keepdims=True)
    weights = np.exp(log_weights - np.where(top > -np.inf, top, 0))
    weights /= np.maximum(weights.sum(axes, keepdims=True), 1)
    return weights


def _find(wanted: np.ndarray, known: np.ndarray) -> np.ndarray:
    """For each row of `wanted`, the first equal row of `known`, or else -1."""
    both = np.concatenate([known, wanted])
    _, first, labels = np.unique(both, return_index=True, return_inverse=True, axis=0)
    found = first[labels.ravel()[len(known) :]]
    return np.where(found < len(known), found, -1)
