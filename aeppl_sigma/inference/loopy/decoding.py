"""A joint state from max-product messages.

Each variable's best state alone is not enough: under ties, these may belong to different modes.
"""

import dataclasses
from bisect import bisect_right
from functools import cached_property
from itertools import accumulate

from aeppl_sigma.errors import ImpossibleEvidence, NotConverged
from aeppl_sigma.inference.loopy.packing import Packing, Weights, hops_from_roots
from aeppl_sigma.inference.loopy.propagation import (
    Advance,
    Propagation,
    Run,
    Settings,
    not_converged_text,
)
from aeppl_sigma.ops.loopy import along_slot

import numpy as np

_TIE = 1e-3
"""Log beliefs this close count as tied. A generous value costs only time."""

_MAX_STEPS, _SEARCH_CELLS = 1000, 10**6
"""The search for a possible state ends after this many steps, or cells over all its steps."""


def find_mode(
    propagation: Propagation,
    weights: Weights,
    observed: np.ndarray,
    settings: Settings,
    advance: Advance,
) -> np.ndarray:
    """A state for each variable: the joint mode on a tree, and elsewhere an estimate of it.

    The result never has probability zero. Where hard constraints defeat the decoding, a bounded
    depth-first search rules states out, and propagates again after each step.
    """
    packing = propagation.packing
    starts = packing.schedule.starts
    # Each step of the search bans some cells, and holds those to ban instead if that fails.
    steps: list[tuple[np.ndarray, np.ndarray | None]] = []
    for _ in range(min(_MAX_STEPS, 4 + _SEARCH_CELLS // max(packing.n_cells, 1))):
        prior = weights.prior.copy()
        for banned, _instead in steps:
            prior[banned] = -np.inf
        narrowed = dataclasses.replace(weights, prior=prior)
        run = propagation.run(narrowed, observed, settings, advance, maximise=True)
        if run.impossible:
            _backtrack(steps)
            continue
        if not (steps or run.converged or settings.sweeps is not None):
            raise NotConverged("Max-product did not converge. " + not_converged_text(run, settings))
        decoder = _Decoder(packing, run)
        states = decoder.decode()
        if decoder.is_possible(states):
            return states
        options = decoder.count(run.totals > -np.inf)
        if options.max() == 1:
            _backtrack(steps)
            continue
        variable = np.where(options > 1, options, options.max() + 1).argmin()
        cells = np.arange(starts[variable], starts[variable + 1])
        best = run.totals[cells].argmax()
        steps.append((np.delete(cells, best), cells[[best]]))
    raise NotConverged(
        "Max-product found no joint state of positive probability, and there may be none. "
        "An exact method can settle it."
    )


def _backtrack(steps: list[tuple[np.ndarray, np.ndarray | None]]) -> None:
    while steps:
        _, instead = steps.pop()
        if instead is not None:
            steps.append((instead, None))
            return
    raise ImpossibleEvidence(
        "The search for the mode has shown that no joint state is possible, which the marginals of "
        "loopy propagation could not. Check the tables and the evidence."
    )


class _Decoder:
    def __init__(self, packing: Packing, run: Run) -> None:
        self.packing, self.run, self.schedule = packing, run, packing.schedule
        self.tables = self.schedule.tables(run.tables)

    def count(self, cells: np.ndarray) -> np.ndarray:
        """How many of each variable's cells are true."""
        return np.add.reduceat(cells, self.schedule.starts[:-1], dtype=np.int64)

    def decode(self) -> np.ndarray:
        """Variables with one best state take it; the others choose in turn, given those before."""
        starts, totals = self.schedule.starts, self.run.totals
        top = np.repeat(np.maximum.reduceat(totals, starts[:-1]), np.diff(starts))
        near = totals >= top - _TIE - 64 * np.finfo(totals.dtype).eps * np.abs(top)
        counts = self.count(near)
        tied = counts > 1
        states = np.flatnonzero(near)[np.cumsum(counts) - counts] - starts[:-1]
        if tied.any():
            states[tied] = -1
            # Outwards from a root, so that on a tree no choice has to suit two separate others.
            hops = hops_from_roots(self.packing.incidence(tied))[0][: len(tied)]
            for variable in np.flatnonzero(tied)[np.argsort(hops[tied], kind="stable")]:
                states[variable] = self._best_state(variable, states)
        return states

    def is_possible(self, states: np.ndarray) -> bool:
        """Whether no factor is zero at `states`."""
        picked = [self.run.prior[self.schedule.starts[:-1] + states]]
        for group, table in zip(self.schedule.groups, self.tables):
            picked.append(table[(np.arange(len(table)), *states[group.variables].T)])
        return all((values > -np.inf).all() for values in picked)

    @cached_property
    def _edges(self) -> tuple[np.ndarray, np.ndarray, list[int]]:
        """The edges sorted by variable, where each variable's begin, and each group's first."""
        edges, sizes = self.schedule.edges, [group.variables.size for group in self.schedule.groups]
        firsts = np.cumsum(np.bincount(edges + 1, minlength=len(self.schedule.starts)))
        return np.argsort(edges, kind="stable"), firsts, list(accumulate(sizes, initial=0))

    @cached_property
    def _incoming(self) -> list[list[np.ndarray]]:
        return self.run.incoming(self.schedule)

    def _best_state(self, variable: int, states: np.ndarray) -> int:
        edges, firsts, offsets = self._edges
        scores = self.run.prior[self.schedule.starts[variable] : self.schedule.starts[variable + 1]]
        for edge in edges[firsts[variable] : firsts[variable + 1]].tolist():
            number = bisect_right(offsets, edge) - 1
            factor, slot = divmod(edge - offsets[number], len(self.schedule.groups[number].sizes))
            scores = scores + self._message(number, factor, slot, states)
        return int(scores.argmax())

    def _message(self, number: int, factor: int, slot: int, states: np.ndarray) -> np.ndarray:
        """A factor's max-product message to a slot, given the states that are decided."""
        group = self.schedule.groups[number]
        decided = states[group.variables[factor]].tolist()
        index = [slice(None) if state < 0 else state for state in decided]
        table = self.tables[number][(0 if group.has_one_table else factor, *index)]
        open_slots = [other for other, state in enumerate(decided) if state < 0]
        for axis, other in enumerate(open_slots):
            if other != slot:
                incoming = self._incoming[number][other][factor : factor + 1]
                table = table + along_slot(incoming, axis, len(open_slots))[0]
        return table.max(tuple(axis for axis, other in enumerate(open_slots) if other != slot))
