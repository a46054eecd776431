"""Propagation on a `TableProblem`, and its result: the beliefs that the messages stand for."""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import cached_property

from aeppl_sigma.backend.progress import Progress
from aeppl_sigma.errors import ModelError
from aeppl_sigma.graph import Factor
from aeppl_sigma.graph.tables import Block, Slot
from aeppl_sigma.inference.exact.result import solve_tables
from aeppl_sigma.inference.loopy.decoding import find_mode
from aeppl_sigma.inference.loopy.packing import Packing, Weights
from aeppl_sigma.inference.loopy.propagation import Propagation, Run, Settings, not_converged_text
from aeppl_sigma.inference.loopy.rules import RulePropagation
from aeppl_sigma.inference.method import Options
from aeppl_sigma.inference.problem import TableProblem, Tables
from aeppl_sigma.inference.results.marginal import read_only
from aeppl_sigma.inference.results.plan import Plan, Step
from aeppl_sigma.inference.results.tables import TableResult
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
    with Progress("sweeps", total) as progress:
        runs = propagation.run_rows(weights, problem.observed, settings, progress.advance)
    return Beliefs(problem, settings, options, propagation, weights, runs)


class Beliefs(TableResult):
    """Beliefs in place of marginals, and the Bethe estimate as the evidence of each row."""

    def __init__(
        self,
        problem: TableProblem,
        settings: Settings,
        options: Options,
        propagation: Propagation,
        weights: Weights,
        runs: list[Run],
    ) -> None:
        estimates = np.array([run.log_partition for run in runs])
        super().__init__(problem, estimates, all(run.exact for run in runs), settings.memory)
        self.settings, self.options, self.propagation = settings, options, propagation
        self.weights, self.runs, self.epsilon = weights, runs, settings.epsilon
        by_sweep = itertools.zip_longest(*(run.residuals for run in runs), fillvalue=0.0)
        self.residuals = read_only(np.array(list(map(max, by_sweep)), float))
        restless = [row for row, run in enumerate(runs) if not (run.converged or run.impossible)]
        self.converged = not restless
        if restless and settings.sweeps is None:
            where = f" in row {restless[0]}" if len(runs) > 1 else ""
            advice = not_converged_text(runs[restless[0]], settings)
            self.failure = f"Loopy propagation did not converge{where}. {advice}"
        if propagation.packing.rules:  # a rule says nothing about the scale of its factor
            self.log_evidence = read_only(self.log_evidence * math.nan)

    @property
    def plan(self) -> Plan:
        kind = "belief propagation on a tree" if self.is_exact_sum else "loopy belief propagation"
        assert self.residuals is not None
        sweeps = f"{len(self.residuals)} sweeps{', not converged' * (not self.converged)}"
        step = Step(tuple(self.names), f"by {kind} ({sweeps})", self.exact)
        packing, native = self.propagation.packing, self.propagation.native
        return Plan((step,), packing.cells * len(self.runs), packing.bytes(native))

    def require_joint_law(self) -> None:
        """Raise `ModelError` unless there is a distribution to draw from."""
        if not self.is_exact_sum:
            raise ModelError(
                "Loopy beliefs define a joint distribution only once they are exact, on a tree, so "
                "there is none to draw from. Use the marginals or `mode`, or Auto()."
            )

    @cached_property
    def _on_tree(self) -> TableResult:
        """On a tree, elimination gives the same distribution, and has all of its joint law."""
        self.require_joint_law()
        return solve_tables(self.problem, self.settings.memory, self.options)

    def draw_states(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return self._on_tree.draw_states(n, rng)

    def belief(self, block: Block) -> np.ndarray:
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
        if self.is_exact_sum:
            return self._on_tree.joint_belief(slots)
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
                "Until it is exact on a tree, propagation has joint beliefs only of entries that "
                f"share a factor with a table. These entries of {names} do not. Use Auto()."
            )
        return joint

    def best_states(self) -> np.ndarray:
        """The joint mode by max-product."""
        packing = self.propagation.packing
        if packing.rules:
            raise ModelError(
                "`mode` needs a table for every factor. Take each variable's most probable state "
                "from its marginal instead."
            )
        with Progress("sweeps") as progress:
            states = [
                find_mode(self.propagation, self.weights, observed, self.settings, progress.advance)
                for observed in packing.observed_rows(self.problem.observed)
            ]
        return np.array(states, np.int64).reshape(len(self.runs), packing.n_variables)

    def table_messages(self) -> Mapping[Factor, list[np.ndarray]]:
        """For the first row: the ``(count, size)`` log weights that each factor sends to a slot."""
        packing, (own, *of_rules) = self.propagation.packing, map(np.asarray, self.runs[0].memories)
        memories, sent = packing.schedule.memories(own), {}
        for factor in packing.factors:
            if factor in packing.places:
                group, rows = packing.places[factor]
                sent[factor] = packing.schedule.groups[group].by_slot(memories[group][rows])
            else:
                values = self.problem.log_values(factor) if len(factor.slots) == 1 else 0.0
                sent[factor] = [np.broadcast_to(values, (factor.count, n)) for n in factor.sizes]
        return sent | {rule: [of_rules.pop(0) for _ in rule.slots] for rule in packing.rules}


def _probabilities(log_weights: np.ndarray) -> np.ndarray:
    """Normalised over all axes after the first two; zeros where all are ``-inf``."""
    axes = tuple(range(2, log_weights.ndim))
    if math.prod(log_weights.shape[2:]) <= 8:  # NumPy is slow along a short last axis
        log_weights = np.asfortranarray(log_weights)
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
