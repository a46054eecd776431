"""Makes the states of a scan its random variables, so that each step reads only the last ones."""

from collections.abc import Sequence
from typing import Any

from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.backend.walks import postorder, twin
from aeppl_sigma.model.ir import State
from aeppl_sigma.model.laws import Check, PointMass, Support
from aeppl_sigma.model.reader.builder import Kind, Tensor
from aeppl_sigma.model.reader.changes import Changer, inverted
from aeppl_sigma.model.reader.draws import Draws, NoDensity
from aeppl_sigma.model.reader.paths import Path, laid_out
from aeppl_sigma.model.reader.ranges import Range, hull
from aeppl_sigma.model.reader.sequences import Sequences

import numpy as np

_MOST_STATES = 512


class Determined(PointMass):
    """A whole number between constant bounds, which the other variables determine."""

    def __init__(self, point: Any, low: float, high: float) -> None:
        super().__init__(point, True)
        self.low, self.high = low, high

    def checks(self) -> list[Check]:
        return []

    def support(self) -> Support:
        return Support("integer", as_float(self.low), as_float(self.high))


def reach(draws: Draws, states: Sequence[State]) -> dict[int, set[int]]:
    """For each state, those whose earlier values it is computed from with no draw between."""
    owners = {tap: number for number, state in enumerate(states) for tap in state.taps.values()}
    direct = [
        {owners[x] for x in postorder([state.update], draws.bindings.parents) if x in owners}
        for state in states
    ]
    return {number: set(postorder(own, direct.__getitem__)) for number, own in enumerate(direct)}


class StateSolver:
    """Changes the variables of one step."""

    def __init__(self, draws: Draws, length: int, states: list[State], names: list[str]) -> None:
        self.draws, self.builder = draws, draws.builder
        self.length, self.states, self.names = length, states, names
        self._taken = 0  # the draws that were solved for
        self._copied = 0  # those that are states as they stand: solved for as a last resort

    def solve(self, claimed: list[tuple[str, Tensor]], scored: bool, sequences: Sequences) -> None:
        """Solve for the outputs that have data, and then for the states that read earlier ones."""
        for name, output in claimed:
            self._lift(name, output, 0, observed=True)
        updates = [state.update for state in self.states]
        order = {x: rank for rank, x in enumerate(postorder(updates, self.draws.bindings.parents))}
        for number in sorted(range(len(updates)), key=lambda number: order[updates[number]]):
            reached = reach(self.draws, self.states)[number]
            counts = "float" not in updates[number].dtype
            if not reached or (counts and number not in reached):
                draw = self.draws.by_variable.get(self.draws.bindings.follow(updates[number]))
                self._copied |= draw.bit if draw else 0
            elif not (counts and scored and self._determine(number, reached, sequences)):
                name, update = self.names[number], updates[number]
                if not self._lift(name, update, self._copied) and self._copied:
                    self._lift(name, update, 0)

    def _lift(self, name: str, x: Tensor, barred: int, observed: bool = False) -> bool:
        """Make all of `x` draws, or leave it as it is."""
        draws, builder, changer = self.draws, self.builder, Changer(self.draws, name)
        before, parts, origins = self._taken, [], []

        def straighten(path: Path) -> Path:
            path = changer.straighten(path)
            if path.draw and path.draw.template.support.kind == "other" and not observed:
                raise NoDensity  # it could not be a latent
            return path

        try:
            with draws.attempt():
                for origin, path in changer.pieces(x, lambda: self._taken | barred, straighten):
                    if not isinstance(path, Path) or not path.draw:
                        raise NoDensity
                    if np.prod(path.layout) == builder.size(path.end):
                        self._taken |= path.draw.bit
                    part = draws.lookups.take(path.end, path.draw.shape, path.positions)
                    parts.append(builder.reshape(part, (builder.size(part),)))
                    origins.append(laid_out(origin, builder.shape(x)).ravel())
                if len(parts) > 1 and x not in draws.bindings.targets:
                    order = inverted(np.concatenate(origins), builder.shape(x))[0]
                    draws.bind(x, draws.lookups.take(builder.join(0, parts), (order.size,), order))
        except NoDensity:
            self._taken = before
            return False
        return True

    def _determine(self, number: int, reached: set[int], sequences: Sequences) -> bool:
        """Make a state with few values a draw without noise, if latents drive it."""
        draws, builder = self.draws, self.builder
        sources = [
            v for other in reached for v in (self.states[other].update, self.states[other].initial)
        ]
        leaves = [x for x in postorder(sources, draws.bindings.parents) if x.owner is None]
        driven = draws.read_by(*(sequences.wholes.get(x, x) for x in leaves)) > 1
        bounds = self._ranges()[number] if driven else Range()
        update = draws.bindings.follow(self.states[number].update)
        if not bounds.finite or update.owner is None or builder.kind(update) != Kind.LATENT:
            return False
        point = twin(update.owner, update.owner.inputs).outputs[update.index]
        law = Determined(point, bounds.low, bounds.high)
        draw = draws.add(self.names[number], law, builder.shape(update))
        draws.bind(update, draw.variable)
        self._taken |= draw.bit
        return True

    def _ranges(self) -> list[Range]:
        """The range of each state over all steps, where it is short."""
        ranges = self.draws.lookups.ranges
        updates = self.draws.bindings.resolve([state.update for state in self.states], {})
        bounds = [ranges(state.initial) for state in self.states]
        for _ in range(self.length):
            assumed = {t: r for state, r in zip(self.states, bounds) for t in state.taps.values()}
            wider = [hull(old, ranges(update, assumed)) for old, update in zip(bounds, updates)]
            wider = [r if r.high - r.low < _MOST_STATES else Range() for r in wider]
            if [r[:2] for r in wider] == [r[:2] for r in bounds]:
                break
            bounds = wider
        return bounds
