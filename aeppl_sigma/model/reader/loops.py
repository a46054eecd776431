"""Scans, and running sums, as chains.

The step is read once. Each of its draws becomes one site with a leading time axis, and everything
else in it is vectorised over time, with the earlier states as shifted slices.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from aeppl_sigma.errors import ModelError
from aeppl_sigma.model.ir import Chain, State, StepDraw
from aeppl_sigma.model.laws import Law
from aeppl_sigma.model.reader.builder import Kind, Tensor, wide
from aeppl_sigma.model.reader.draws import CARRIED, Draw, Draws, NoDensity
from aeppl_sigma.model.reader.flat import Loop
from aeppl_sigma.model.reader.sequences import Sequences
from aeppl_sigma.model.reader.sites import in_order
from aeppl_sigma.model.reader.states import StateSolver, reach
from aeppl_sigma.model.reader.walks import arguments, maker, postorder, truncate
from aeppl_sigma.model.recurrence import recurrence_of
from aeppl_sigma.model.vectorize import vectorize

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Apply, Variable
from aesara.tensor.basic import Join
from aesara.tensor.extra_ops import CumOp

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
        sums, chained = [], False
        for part in parts:
            chain = self._running_sum(old, part, total)
            chained |= chain is not None
            if chain is None:
                own = part if builder.shape(part)[0] == 1 else builder.apply(CumOp(0), [part])[0]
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
        loop = Loop((term,), ({1: total},), (total + term,), False)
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
    ) -> "_Unrolled":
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
            taps = [self._taps(own, start, new) for own, start in zip(loop.taps, starts)]
            results = draws.specialiser.run(loop.results, new)
            states = [self._state(*parts) for parts in zip(starts, taps, results)]
            solver = StateSolver(draws, length, states, labels)
            solver.solve([(labels[i], results[i]) for i in claimed], scored, sequences)
            step_draws = in_order(draws, sequences.settle(draws.members(draws.open)))
        finally:
            draws.open, self.lookups.proving = outside[:2]
        checks = list(builder.checks.values())[outside[2] :]
        truncate(builder.checks, outside[2])
        del self.chains[outside[3] :]

        step = _Unrolled(draws, length, sequences.wholes, states, step_draws)
        step.outputs = step.over_time(results)
        for name, check in checks:
            builder.require(name, replace(check, holds=step.over_time([check.holds])[0]))
        for draw, axis, variable in sequences.innovations:
            order = [*range(1, axis + 1), 0, *range(axis + 1, len(draw.shape))]
            draws.bind(draw.variable, builder.shuffle(step.over_time([variable])[0], order))
        self.chains += step.chains
        return step

    def _taps(
        self, old: dict[int, Variable], start: Tensor, new: dict[Any, Any]
    ) -> dict[int, Tensor]:
        builder, shape = self.builder, self.builder.shape(start)
        if shape[0] != max(old):
            raise ModelError(
                f"A scan with a lag of {max(old)} needs that many initial states, not {shape[0]}."
            )
        for lag, tap in old.items():
            example = builder.examples.value(start)[-lag]
            new[tap] = builder.placeholder(shape[1:], wide(tap.dtype), Kind.LATENT, example, None)
            self.draws.masks[new[tap]] = CARRIED if "float" in tap.dtype else 0
        return {lag: new[tap] for lag, tap in old.items()}

    def _state(self, start: Tensor, taps: dict[int, Tensor], update: Tensor) -> State:
        builder, tap = self.builder, taps[max(taps)]
        if builder.shape(update) != builder.shape(tap):
            raise ModelError(
                f"A state of a scan starts with the shape {builder.shape(tap)}, but the step gives "
                f"it the shape {builder.shape(update)}."
            )
        return State(builder.cast(start, tap.dtype), taps, builder.cast(update, tap.dtype))


class _Unrolled:
    """All steps at once. Making one adds the draws with a time axis.

    Attributes
    ----------
    recurs
        Whether some state needed a `Recurrence`.
    """

    def __init__(
        self,
        draws: Draws,
        length: int,
        sequences: dict[Tensor, Tensor],
        states: list[State],
        step_draws: list[Draw],
    ) -> None:
        self.draws, self.builder, self.length = draws, draws.builder, length
        self.outputs: list[Tensor] = []
        self.recurs = False
        self._done: dict[Variable, Any] = {}
        self._paths: dict[Variable, Tensor] = dict(sequences)
        self._adopted: dict[Variable, Any] = {}
        states = [replace(state, update=self._resolved([state.update])[0]) for state in states]
        laws = {draw: draws.bindings.resolve_law(draw.law, self._done) for draw in step_draws}
        for draw in step_draws:
            self._paths[draw.variable] = self._placeholder(draw)
        self._unroll_states(states)

        cyclic = _feeding_back(states, laws)
        added = {draw: self._add(draw, law) for draw, law in laws.items()}
        for draw, new in added.items():
            if draw.group and draw in cyclic:
                raise ModelError(
                    f"{draw.name!r} feeds back through two nested scans. Write one scan, with a "
                    "vector for a state."
                )
            new.group = tuple(added[other] for other in cyclic) if draw in cyclic else draw.group
            new.time_axis = 1 + draw.time_axis if draw.group and draw.time_axis is not None else 0
        steps = [StepDraw(d.variable, laws[d], self._paths[d.variable]) for d in cyclic]
        known = {
            **sequences,
            **{d.variable: self._paths[d.variable] for d in laws if d not in cyclic},
        }
        self.chains = [Chain(length, known, states, steps)] if steps else []

    def over_time(self, expressions: Sequence[Tensor]) -> list[Tensor]:
        """The values at all steps, along a new leading axis."""
        builder = self.builder
        rows = self._rows(self._resolved(expressions))
        return [builder.broadcast(x, (self.length, *builder.shape(x)[1:])) for x in rows]

    def _resolved(self, expressions: Sequence[Tensor]) -> list[Tensor]:
        return self.draws.bindings.resolve(expressions, self._done)

    def _rows(self, expressions: Sequence[Tensor]) -> list[Tensor]:
        """As `over_time`, but with a leading axis of length 1 where nothing varies."""
        order = postorder(expressions, arguments, self._paths)
        varying = dict.fromkeys(self._paths)
        varying.update((v, None) for v in order if any(a in varying for a in arguments(v)))
        # Every intermediate is kept, so that each part of the step is vectorised once.
        fresh = [v for v in varying if v not in self._paths]
        rows = vectorize(fresh, self._paths, self.builder.shape)
        self._paths.update(zip(fresh, self.draws.specialiser.run(rows, self._adopted)))
        return [self._paths[x] if x in varying else self.builder.pad(x, 1) for x in expressions]

    def _placeholder(self, draw: Draw) -> Tensor:
        builder, step = self.builder, draw.variable
        example, shape = builder.examples.value(step), (self.length, *draw.shape)
        path = builder.placeholder(shape, step.dtype, Kind.LATENT, example, draw.name)
        if step in (ranges := self.draws.lookups.ranges.known):
            ranges[path] = ranges[step]
        return path

    def _unroll_states(self, states: list[State]) -> None:
        builder, reached = self.builder, reach(self.draws, states)
        finished: set[int] = set()
        for number in sorted(reached, key=lambda number: len(reached[number] | {number})):
            if number in finished:
                continue
            group = [other for other in sorted(reached[number]) if number in reached[other]]
            if group:
                self.recurs = True
                own = [states[other] for other in group]
                paths = self._recurrence(own)
            else:
                group, paths = [number], self.over_time([states[number].update])
            for other, path in zip(group, paths):
                state, depth = states[other], max(states[other].taps)
                whole = builder.join(0, [state.initial, path])
                self._paths.setdefault(state.update, path)
                for lag, tap in state.taps.items():
                    window = slice(depth - lag, depth - lag + self.length)
                    self._paths[tap] = self.draws.lookups.read(whole, [window])
            finished.update(group)

    def _recurrence(self, states: list[State]) -> list[Tensor]:
        builder = self.builder
        op, starts, outer = recurrence_of(states, self.length)
        rows = [builder.core(row) for row in self._rows(outer)]
        types = [(x.dtype, (self.length, *builder.shape(x))) for x in op.carries]
        inputs = [builder.reshape(s, builder.shape(c)) for s, c in zip(starts, op.carries)]
        for row, x in zip(rows, outer):
            inputs.append(builder.broadcast(row, (builder.shape(row)[0], *builder.shape(x))))
        outputs = builder.node(op, inputs, types)
        return [
            self.draws.lookups.read(path, [slice(None), np.asarray(-1)])
            if max(state.taps) > 1
            else path
            for state, path in zip(states, outputs)
        ]

    def _add(self, draw: Draw, law: Law) -> Draw:
        builder, batch_ndim = self.builder, len(draw.shape) - law.event_ndim
        params = []
        for param, row, ndim in zip(law.params, self._rows(law.params), law.param_ndims):
            missing = batch_ndim + ndim - param.ndim
            params.append(builder.pad(row, missing, after=1) if param in self._paths else param)
        path = self._paths[draw.variable]
        return self.draws.add(
            draw.name,
            law.with_params(tuple(params)),
            builder.shape(path),
            variable=path,
            named=draw.named,
            checked=[] if draw.checked == [] else None,
        )


def _feeding_back(states: list[State], laws: dict[Draw, Law]) -> list[Draw]:
    """The draws that depend on an earlier state, and that a state depends on."""
    by_variable = {draw.variable: law for draw, law in laws.items()}

    def parents(x: Variable) -> Sequence[Variable]:
        return by_variable[x].params if x in by_variable else arguments(x)

    carried = {tap for state in states for tap in state.taps.values()}
    order = postorder([state.update for state in states], parents)
    carried.update(x for x in order if any(parent in carried for parent in parents(x)))
    return [draw for draw in laws if draw.variable in carried]
