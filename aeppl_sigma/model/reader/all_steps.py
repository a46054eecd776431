"""The step of a scan, vectorised over time: earlier states become shifted slices."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from aeppl_sigma.backend.walks import arguments, postorder
from aeppl_sigma.errors import ModelError
from aeppl_sigma.model.ir import Chain, State, StepDraw
from aeppl_sigma.model.laws import Law
from aeppl_sigma.model.reader.builder import Kind, Tensor
from aeppl_sigma.model.reader.draws import Draw, Draws
from aeppl_sigma.model.reader.states import reach
from aeppl_sigma.model.recurrence import recurrence_of
from aeppl_sigma.model.vectorize import vectorize

import numpy as np
from aesara.graph.basic import Variable


class AllSteps:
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
        known = sequences | {d.variable: self._paths[d.variable] for d in laws if d not in cyclic}
        self.chains = [Chain(length, known, states, steps)] if steps else []

    def over_time(self, expressions: Sequence[Tensor]) -> list[Tensor]:
        """The values at all steps, along a new leading axis."""
        builder = self.builder
        rows = self._rows(self._resolved(expressions))
        return [builder.broadcast(x, (self.length, *builder.shape(x)[1:])) for x in rows]

    def _resolved(self, expressions: Sequence[Tensor]) -> list[Tensor]:
        return self.draws.bindings.resolve(expressions, self._done)

    def _rows(self, expressions: Sequence[Tensor]) -> list[Tensor]:
        """The values at all steps, along a leading axis that has length 1 where nothing varies."""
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
        op, outer = recurrence_of(states, self.length)
        rows = [builder.core(row) for row in self._rows(outer)]
        types = [(x.dtype, (self.length, *builder.shape(x))) for x in op.carries]
        inputs = [builder.reshape(s.initial, builder.shape(c)) for s, c in zip(states, op.carries)]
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
