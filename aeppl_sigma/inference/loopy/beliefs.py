"""The distributions that the messages of finished runs stand for."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from aeppl_sigma.errors import NotConverged
from aeppl_sigma.graph.tables import Block
from aeppl_sigma.inference.loopy.layout import Layout
from aeppl_sigma.inference.loopy.propagation import Run, not_converged_text
from aeppl_sigma.inference.methods import Loopy
from aeppl_sigma.ops.loopy import along_slot

import numpy as np


def _probabilities(log_weights: np.ndarray) -> np.ndarray:
    """Normalised over all axes after the first two; zeros where all are ``-inf``."""
    axes = tuple(range(2, log_weights.ndim))
    top = log_weights.max(axes, keepdims=True)
    weights = np.exp(log_weights - np.where(top > -np.inf, top, 0))
    weights /= np.maximum(weights.sum(axes, keepdims=True), 1)
    return weights


@dataclass(frozen=True)
class Beliefs:
    """The outcome of propagation, with a run for each row of independent problems."""

    layout: Layout
    runs: list[Run]

    @property
    def log_partition(self) -> np.ndarray:
        """The Bethe estimate for each row; ``-inf`` where no state is possible."""
        return np.array([run.log_partition for run in self.runs])

    @property
    def converged(self) -> np.ndarray:
        """Whether each row has come to rest, or is impossible."""
        return np.array([run.converged or run.impossible for run in self.runs], bool)

    @property
    def exact(self) -> bool:
        """Whether the graph is a tree, on which the beliefs are the true marginals."""
        return all(run.exact for run in self.runs)

    def require_converged(self, method: Loopy, posterior: Any = None) -> None:
        """Raise `NotConverged` for a row that is not at rest, unless `method` fixes the sweeps."""
        if method.sweeps is None and not self.converged.all():
            row = int(self.converged.argmin())
            where = f" in row {row}" if len(self.runs) > 1 else ""
            advice = not_converged_text(self.runs[row], method)
            raise NotConverged(f"Loopy propagation did not converge{where}. {advice}", posterior)

    def belief(self, block: Block) -> np.ndarray:
        """Probabilities of shape ``(rows, count, size)``."""
        parts = [self.layout.of_block(run.totals, block) for run in self.runs]
        totals = np.array(parts, self.layout.dtype).reshape(len(parts), block.count, block.size)
        return _probabilities(totals)

    @cached_property
    def _incoming(self) -> list[list[list[np.ndarray]]]:
        return [run.incoming(self.layout.schedule) for run in self.runs]

    def table_belief(self, number: int, members: slice = slice(None)) -> np.ndarray:
        """``(rows, count, *sizes)`` probabilities for the `members` of the layout's wiring."""
        layout, wiring = self.layout, self.layout.wirings[number]
        if len(wiring.slots) == 1:
            return self.belief(wiring.slots[0].block)[:, wiring.slots[0].entries[members]]
        shape = (len(self.runs), len(range(wiring.count)[members]), *wiring.sizes)
        log_weights = np.zeros(shape, layout.dtype)
        if number in layout.places:
            group, rows = layout.places[number]
            for total, run, incoming in zip(log_weights, self.runs, self._incoming):
                table = layout.schedule.tables(run.tables)[group]
                total += table if len(table) == 1 else table[rows][members]
                for slot, message in enumerate(incoming[group]):
                    total += along_slot(message[rows][members], slot, len(wiring.slots))
        return _probabilities(log_weights)
