"""Loopy propagation on the lattice of an Aesara model, with particles refitted to its beliefs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from aeppl_sigma.backend.graphs import float_dtype, placeholder
from aeppl_sigma.errors import TooLarge
from aeppl_sigma.graph.tables import Block
from aeppl_sigma.inference.lattice.layout import Layout
from aeppl_sigma.inference.lattice.planner import Design
from aeppl_sigma.inference.lattice.readouts import BeliefOf
from aeppl_sigma.inference.loopy import TablePropagation
from aeppl_sigma.inference.methods import Loopy
from aeppl_sigma.ops import compile_graph

import aesara.tensor as at
import numpy as np
from aesara.tensor.var import TensorVariable

_PARTICLES = (64, 48, 32, 24, 16)
"""The first of these whose tables stay small is taken."""

_SMALL_CELLS = 2e7
_REFITS = 40
_SETTLED = 0.1


class Propagated:
    """The beliefs of a model's lattice, once its windows and particles have stopped moving.

    Attributes
    ----------
    arguments : list
        The values of the layout's inputs.
    """

    def __init__(
        self,
        design: Design,
        values: Sequence[Any],
        method: Loopy,
        rng: np.random.Generator,
        device: str = "cpu",
        progress: bool = False,
    ) -> None:
        self.design, self.method, self.device, self.progress = design, method, device, progress
        states = design.first_states(design.discrete, values)
        spans = design.spans(design.discrete)
        while True:
            self._choose_layout(states)
            self._fit(values, rng)
            impossible = self.beliefs.log_partition[0] == -np.inf
            wider = dict(states)
            for site in (site for site in states if not spans[site].whole):
                probs = np.concatenate(
                    [self.beliefs.belief(b) for b in self.layout.blocks_of[site]]
                )
                retry = impossible and self.propagation.cells < 1e6
                ends = (True, True) if retry else spans[site].open_ends(states[site], probs)
                wider[site] = spans[site].widened(states[site], *map(bool, ends))
            if wider == states:
                return
            states = wider

    def _choose_layout(self, states: Any) -> None:
        for particles in _PARTICLES:
            last = particles == _PARTICLES[-1] or not self.design.local
            try:
                self.layout = layout = self.design.layout(states, particles)
                build = partial(TablePropagation, layout.blocks, layout.tables, layout.inputs)
                key = ("loopy", self.method, self.device)
                self.propagation = layout.cached(key, partial(build, self.method, self.device))
            except TooLarge:
                if last:
                    raise
            else:
                if last or self.propagation.cells <= _SMALL_CELLS:
                    return

    def _fit(self, values: Sequence[Any], rng: np.random.Generator) -> None:
        layout = self.layout
        self.arguments = first_arguments(layout, values, rng)
        start = len(values) + 1

        def build() -> Any:
            beliefs = [placeholder((1, x.block.count, x.block.size)) for x in layout.locals]
            outputs = layout.next_proposals([at.log(belief) for belief in beliefs])
            return compile_graph([*layout.inputs, *beliefs], outputs)

        for _ in range(_REFITS):
            self.beliefs = self.propagation(self.arguments, progress=self.progress)
            found = [self.beliefs.belief(x.block).astype(float_dtype()) for x in layout.locals]
            *proposals, change = layout.cached("loopy refit", build)(*self.arguments, *found)
            self.settled = bool(change[0] < _SETTLED)
            if self.settled:
                return
            self.arguments[start : start + len(proposals)] = proposals

    def read(self, key: Any, build: Callable[[BeliefOf], Any]) -> tuple[Any, list[np.ndarray]]:
        """What `build` makes of the beliefs, kept under `key`, and the values of its `outputs`."""

        def compiled() -> Any:
            beliefs: dict[Block, TensorVariable] = {}
            part = build(lambda b: beliefs.setdefault(b, placeholder((1, b.count, b.size))))
            inputs = [*self.layout.inputs, *beliefs.values()]
            return part, list(beliefs), compile_graph(inputs, part.outputs)

        part, blocks, program = self.layout.cached(("loopy", key), compiled)
        found = [self.beliefs.belief(block).astype(float_dtype()) for block in blocks]
        return part, program(*self.arguments, *found)


def first_arguments(layout: Layout, values: Sequence[Any], rng: np.random.Generator) -> list[Any]:
    """The values of the layout's inputs, with each local's particles on its prior."""
    rows, grids = [*values, np.empty((1, 0), float_dtype())], layout.new_grids(rng)
    inputs = [*layout.core.model.inputs, layout.points]
    start = layout.cached("priors", lambda: compile_graph(inputs, layout.first_proposals()))
    return [*rows, *start(*rows), *(x for grid in grids for x in grid)]
