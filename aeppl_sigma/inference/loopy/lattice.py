"""Loopy propagation on the lattice of an Aesara model, with particles refitted to its beliefs."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from aeppl_sigma.backend.graphs import float_dtype, placeholder
from aeppl_sigma.errors import TooLarge
from aeppl_sigma.graph.tables import Block, Slot, Table
from aeppl_sigma.inference.density.layout import BeliefGraphs, Layout
from aeppl_sigma.inference.density.planner import Design
from aeppl_sigma.inference.density.windows import Probs, Windows
from aeppl_sigma.inference.loopy.beliefs import propagate, propagation_for
from aeppl_sigma.inference.loopy.propagation import Settings
from aeppl_sigma.inference.method import Options
from aeppl_sigma.ops import compile_graph

import aesara.tensor as at
import numpy as np
from aesara.tensor.var import TensorVariable

_PARTICLES, _SMALL_CELLS = (64, 48, 32, 24, 16), 2e7
"""The first of these numbers is taken with which a sweep visits no more cells than that."""

_REFITS, _SETTLED = 40, 0.1
"""At most so many refits, until none moves a proposal by more than so many spreads."""

_GROWTHS = 10
"""A count that too few sweeps have left flat fills any window, so windows grow only this often."""


class LatticeBeliefs:
    """The beliefs of a model's lattice, once its windows and particles have stopped moving.

    Attributes
    ----------
    arguments : list
        The values of the layout's inputs.
    settled : bool
        Whether the particles did stop.
    """

    def __init__(
        self, design: Design, values: Sequence[Any], settings: Settings, options: Options
    ) -> None:
        self._settings, self._options = settings, options
        windows, rng = Windows.around_prior(design, values), np.random.default_rng(options.seed)
        for growths in itertools.count():
            cells = self._choose_layout(design, windows)
            self._fit(values, rng)
            if not windows.grow(self.layout, self.beliefs.log_partition[0], self._probs, cells):
                break
            if growths >= _GROWTHS and not self.beliefs.converged:
                raise TooLarge(
                    f"The states of {windows.cut[0].name!r} keep growing, as the beliefs have not "
                    "come to rest. Allow more sweeps, or use Auto()."
                )

    def _choose_layout(self, design: Design, windows: Windows) -> int:
        """Set `layout`, and give the cells of a sweep."""
        for particles in _PARTICLES:
            last = particles == _PARTICLES[-1] or not design.local
            try:
                self.layout = design.layout(windows.states, particles)
                sweeps = propagation_for(
                    self.layout.as_tables, self._settings, self._options.device
                )
            except TooLarge:
                if last:
                    raise
            else:
                if last or sweeps.packing.cells <= _SMALL_CELLS:
                    break
        return sweeps.packing.cells

    def _fit(self, values: Sequence[Any], rng: np.random.Generator) -> None:
        layout, start = self.layout, len(values) + 1
        self.arguments = layout.first_arguments(values, rng)

        def refit(beliefs: BeliefGraphs) -> Any:
            return layout.next_proposals([at.log(beliefs.single(x.block)) for x in layout.locals])

        for left in reversed(range(_REFITS)):
            problem = layout.table_problem(self.arguments, self._options.device)
            self.beliefs = propagate(problem, self._settings, self._options)
            *proposals, change = self.read("refit", refit)[1]
            self.settled = bool(change[0] < _SETTLED)
            if self.settled or not left:
                return
            self.arguments[start : start + len(proposals)] = proposals

    def _probs(self) -> Probs:
        blocks = self.layout.blocks_of
        return {
            site: np.concatenate([self.beliefs.belief(block) for block in blocks[site]])
            for site in self.layout.states
        }

    def read(self, key: Any, build: Callable[[BeliefGraphs], Any]) -> tuple[Any, list[np.ndarray]]:
        """What `build` makes of the beliefs, a readout or tensors, and their values."""
        built, scopes, program = self.layout.memo(
            ("loopy", key), lambda: _compile(self.layout, build)
        )
        found = [self.beliefs.joint_belief(slots).astype(float_dtype()) for slots in scopes]
        return built, program(*self.arguments, *found)


def _compile(layout: Layout, build: Callable[[BeliefGraphs], Any]) -> tuple[Any, ...]:
    """What `build` gives, the slots of each belief that it reads, and its function of those."""
    scopes: dict[TensorVariable, Sequence[Slot]] = {}

    def new_input(slots: Sequence[Slot]) -> TensorVariable:
        belief = placeholder((1, len(slots[0].entries), *(slot.block.size for slot in slots)))
        scopes[belief] = slots
        return belief

    def single(block: Block) -> TensorVariable:
        return new_input([Slot(block, np.arange(block.count))])

    def joint(tables: Sequence[Table]) -> list[TensorVariable]:
        return [new_input(table.slots) for table in tables]

    built = build(BeliefGraphs(single, joint))
    outputs = getattr(built, "outputs", built)
    return built, list(scopes.values()), compile_graph([*layout.inputs, *scopes], outputs)
