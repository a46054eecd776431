"""Scans, and running sums, as chains.

The step is read once. Each of its draws becomes one site with a leading time axis, and everything
else in it is vectorised over time, with the earlier states as shifted slices.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from aeppl_sigma.backend.walks import maker, truncate
from aeppl_sigma.errors import ModelError
from aeppl_sigma.model.ir import Chain, State
from aeppl_sigma.model.reader.all_steps import AllSteps
from aeppl_sigma.model.reader.builder import Kind, Tensor, wide
from aeppl_sigma.model.reader.draws import CARRIED, Draws, NoDensity
from aeppl_sigma.model.reader.flat import Loop
from aeppl_sigma.model.reader.sequences import Sequences
from aeppl_sigma.model.reader.sites import in_order
from aeppl_sigma.model.reader.states import StateSolver

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Apply, Variable
from aesara.tensor.basic import Join, MakeVector

_SHORT_SUM = 8
"""A running sum of so few latents is as well served by joint particles."""


class Loops:
    """The rules for `Loop` and `CumOp`.

    Parameters
    ----------
    names
        Of flat variables.
    given
        What flat variables have become, in which the outputs of a loop are only if they are given.
    scored
        The flat variables that data or potentials depend on.
    claimed
        The flat variables that are, or will be solved from, data.
    """

    def __init__(
        self,
        draws: Draws,
        names: Mapping[Variable, str],
        given: Mapping[Variable, Any],
        scored: set[Variable],
        claimed: set[Variable],
    ) -> None:
        self.draws, self.builder, self.lookups = draws, draws.builder, draws.lookups
        self.names, self.given, self.scored, self.claimed = names, given, scored, claimed
        self.chains: list[Chain] = []

    def read(self, node: Apply, inputs: Sequence[Any]) -> list[Tensor]:
        """The outputs of a `Loop`."""
        scored = any(output in self.scored for output in node.outputs)
        labels = [self.names.get(output, "state") for output in node.outputs]
        claimed = [i for i, output in enumerate(node.outputs) if output in self.claimed]
        return self._read(node, inputs, labels, claimed, scored).outputs

    def read_cumulative(self, node: Apply, inputs: Sequence[Any]) -> Sequence[Variable]:
        """The output of a `CumOp`: a chain, if it adds up latents that data depend on."""
        (x,), (old,), builder = inputs, node.outputs, self.builder
        if (
            node.op.mode != "add"
            or old not in self.scored
            or (node.op.axis is None and x.ndim != 1)
        ):
            return self.draws.specialiser.general(node, inputs)
        axis = (node.op.axis or 0) % x.ndim
        joined = isinstance(maker(x), Join) and int(x.owner.inputs[0].data) == axis
        parts = x.owner.inputs[1:] if joined else [x]
        order = [axis, *(other for other in range(x.ndim) if other != axis)]
        parts = [builder.shuffle(part, order) for part in parts]
        total = builder.constant(np.zeros((1, *builder.shape(parts[0])[1:]), wide(old.dtype)))
        sums: list[Tensor] = []
        chained = False
        for part in parts:
            chain = self._running_sum(old, part, total)
            chained |= chain is not None
            if chain is None:
                own = part if builder.shape(part)[0] == 1 else builder.accumulate(part, 0)
                chain = builder.elemwise(at.add, total, own) if sums else own
            sums.append(chain)
            total = self.lookups.read(chain, [slice(-1, None)])
        if not chained and old not in self.claimed:
            return self.draws.specialiser.general(node, inputs)
        return [builder.shuffle(builder.join(0, sums), np.argsort(order).tolist())]

    def _running_sum(self, old: Variable, terms: Tensor, start: Tensor) -> Tensor | None:
        length, *shape = self.builder.shape(terms)
        claimed = old in self.claimed
        if not self.draws.read_by(terms) or length <= (1 if claimed else _SHORT_SUM):
            return None
        term, total = (at.tensor(x.dtype, shape=shape) for x in (terms, start))
        loop = Loop((term,), ({1: total},), (total + term,), 1, False)
        inputs = [self.builder.constant(length), terms, start]
        label, count = self.names.get(old, "running sum"), len(self.chains)
        try:
            with self.draws.attempt():
                step = self._read(
                    loop.make_node(*inputs), inputs, [label], [0] * claimed, True, claimed
                )
                if step.recurs:
                    raise NoDensity
        except NoDensity:
            del self.chains[count:]
            return None
        return step.outputs[0]

    def _read(
        self,
        node: Apply,
        inputs: Sequence[Any],
        labels: list[str],
        claimed: list[int],
        scored: bool,
        takes_exposed: bool = False,
    ) -> AllSteps:
        draws, builder, loop = self.draws, self.builder, node.op
        length = int(builder.fixed(inputs[0], "The number of steps of a scan"))
        first_state = 1 + len(loop.sequences)
        wholes, starts = inputs[1:first_state], inputs[first_state : first_state + len(loop.taps)]
        rest = slice(first_state + len(loop.taps), None)
        new = dict(zip(node.inputs[rest], inputs[rest]))
        if length < 0 or any(builder.shape(whole)[0] < length for whole in wholes):
            raise ModelError(
                f"A scan cannot take {length} steps: a sequence is too short, or it is negative."
            )

        sequences = Sequences(draws, length)
        wholes = [self.lookups.read(whole, [slice(length)]) for whole in wholes]
        if scored and loop.taps:
            sequences.find_innovations(wholes, [*starts, *inputs[rest]], takes_exposed)
        outside = draws.open, self.lookups.proving, len(builder.checks), len(self.chains)
        draws.open, self.lookups.proving = 0, False
        try:
            new.update(zip(loop.sequences, map(sequences.step_of, wholes)))
            for output, result in zip(node.outputs, loop.results):
                if output in self.given and result.owner and result not in new:
                    new[result] = sequences.step_of(self.given[output])
            taps = [self._taps(*parts, new) for parts in zip(loop.taps, starts, loop.results)]
            draws.specialiser.rounding.enter(node)
            draws.specialiser.run(loop.results[: loop.returned], new, kept=loop.results)
            results = draws.specialiser.run(loop.results, new)
            groups = [self._states(*parts) for parts in zip(starts, taps, results)]
            states = [state for group in groups for state in group]
            names = [label for group, label in zip(groups, labels) for _ in group]
            solver = StateSolver(draws, length, states, names)
            solver.solve([(labels[i], results[i]) for i in claimed], scored, sequences)
            step_draws = in_order(draws, sequences.settle(draws.members(draws.open)))
        finally:
            draws.open, self.lookups.proving = outside[:2]
        checks = list(builder.checks.values())[outside[2] :]
        truncate(builder.checks, outside[2])
        del self.chains[outside[3] :]

        step = AllSteps(draws, length, sequences.wholes, states, step_draws)
        step.outputs = step.over_time(results)
        for name, check in checks:
            builder.require(name, replace(check, holds=step.over_time([check.holds])[0]))
        for draw, axis, variable in sequences.innovations:
            order = [*range(1, axis + 1), 0, *range(axis + 1, len(draw.shape))]
            draws.bind(draw.variable, builder.shuffle(step.over_time([variable])[0], order))
        self.chains += step.chains
        return step

    def _taps(
        self, old: dict[int, Variable], start: Tensor, update: Variable, new: dict[Any, Any]
    ) -> list[dict[int, Tensor]]:
        """The placeholders of a state's earlier values.

        A state that the step stacks from scalars is carried as those, since some may be drawn,
        others copied and others computed.
        """
        builder, (depth, *shape) = self.builder, self.builder.shape(start)
        if depth != max(old):
            raise ModelError(
                f"A scan with a lag of {max(old)} needs that many initial states, not {depth}."
            )
        stacked = isinstance(maker(update), MakeVector) and shape == [len(update.owner.inputs)]
        taps: list[dict[int, Tensor]] = [{} for _ in range(shape[0] if stacked else 1)]
        for lag, tap in old.items():
            example, dtype = builder.examples.value(start)[-lag], wide(tap.dtype)
            for own, value in zip(taps, example if stacked else [example]):
                own[lag] = builder.placeholder(np.shape(value), dtype, Kind.LATENT, value, None)
                self.draws.masks[own[lag]] = CARRIED if "float" in dtype else 0
            parts = [own[lag] for own in taps]
            new[tap] = builder.vector(parts, dtype) if stacked else parts[0]
        return taps

    def _states(self, start: Tensor, taps: list[dict[int, Tensor]], update: Tensor) -> list[State]:
        builder, read = self.builder, self.lookups.read
        if builder.shape(update) != builder.shape(start)[1:]:
            raise ModelError(
                f"A state of a scan starts with the shape {builder.shape(start)[1:]}, but the step "
                f"gives it the shape {builder.shape(update)}."
            )
        tap = next(iter(taps[0].values()))
        start, update = builder.cast(start, tap.dtype), builder.cast(update, tap.dtype)
        if tap.ndim == update.ndim:
            return [State(start, taps[0], update)]
        return [
            State(read(start, [slice(None), entry]), own, read(update, [entry]))
            for entry, own in zip(map(np.asarray, range(len(taps))), taps)
        ]
