"""A chain's marginal at each step, from the posteriors on ever more of the data."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any, NamedTuple

from aeppl_sigma.backend.progress import Progress
from aeppl_sigma.backend.walks import arguments, forgetting, maker, postorder
from aeppl_sigma.errors import ModelError, SigmaError
from aeppl_sigma.inference.auto import Auto
from aeppl_sigma.inference.estimates.averages import Estimate
from aeppl_sigma.inference.estimates.continuous import ContinuousMarginal, NormalMarginal, Particles
from aeppl_sigma.inference.estimates.filtering import NeedsReplay
from aeppl_sigma.inference.estimates.weighted import DEFAULT_TOLERANCE
from aeppl_sigma.inference.online.axes import Axes, Axis
from aeppl_sigma.inference.online.call import Call
from aeppl_sigma.inference.online.filters import NeedsRefit
from aeppl_sigma.inference.online.growth import (
    Rows,
    appended,
    extended,
    pose,
    shortened,
    variable_of,
)
from aeppl_sigma.inference.online.window import rows_needed
from aeppl_sigma.inference.results.marginal import FiniteMarginal, Marginal, read_only
from aeppl_sigma.inference.results.quantiles import particle_quantiles
from aeppl_sigma.model.reader.flat import Loop

import numpy as np
from aesara.graph.basic import Variable
from aesara.tensor.extra_ops import CumOp
from aesara.tensor.subtensor import Subtensor, indices_from_subtensor

_LEVELS = (np.arange(256) + 0.5) / 256
"""The quantiles that keep the shape of one step's marginal."""

_SHARES = read_only(np.full(256, 1 / 256))

_FIRST_STEPS = 8
"""A replay fits no shorter chain, as `Auto` takes one for a few scalars, which can be slow."""

_FEW_STEPS, _KEPT_TRACKS = 200, 8


class Track(NamedTuple):
    """The filtered marginal of a variable for `call`; and its `last` entry, once that is a step."""

    call: Call
    marginal: Marginal
    last: Any = None


class History:
    """The filtered marginals of a posterior, which go on from those of its ancestors."""

    def __init__(self, call: Call, parent: "History | None" = None) -> None:
        self._call, self._parent = call, parent and parent._alone()
        self._tracks: dict[Any, Track] = dict(parent._tracks) if parent else {}
        self._first: Call = parent._first if parent and call.steps else call

    def _alone(self) -> "History":
        """Itself without its parent, so that no chain of ancestors stays in memory.

        The tracks are shared, so a forecast that branches off leaves its work with the trunk.
        """
        alone = History(self._call)
        alone._tracks, alone._first = self._tracks, self._first
        return alone

    def filtered(self, key: Any) -> Marginal:
        """See `Posterior.filtered`."""
        if not isinstance(key, (str, Variable)):
            return self._call.result.filtered(key)
        return self._track(key).marginal

    def _track(self, key: Any) -> Track:
        call, known = self._call, self._tracks.get(key)
        if known and known.call is call:
            return known
        if self._parent and (known or call.steps):
            known = self._parent._track(key)
        elif call.steps and not known:
            known = History(self._first)._track(key)
        if not (track := known and _continued(known, call, key)):
            try:
                track = Track(call, call.answer.filtered(key))
            except NeedsReplay as need:
                track = Track(call, _replayed(call, key, need))
        if len(self._tracks) > _KEPT_TRACKS:
            del self._tracks[next(iter(self._tracks))]
        self._tracks[key] = track
        return track


def forecast(call: Call, key: Any) -> Marginal | None:
    """The marginal of ``x[-h:]`` from the steps of a stream, if no later one of them has data."""
    op, position = getattr(getattr(key, "owner", None), "op", None), call.steps
    if not (position and position.before and isinstance(op, Subtensor)):
        return None
    index, *others = indices_from_subtensor(key.owner.inputs[1:], op.idx_list)
    count = -int(getattr(getattr(index, "start", None), "data", 0))
    if others or not (0 < count <= len(position.before) + 1 and index.stop is index.step is None):
        return None
    last, steps = key.owner.inputs[0][-1], []
    for t, each in enumerate([*position.before, position][-count:]):
        with suppress(SigmaError), np.errstate(all="ignore"):
            found = each.marginal(last, partial(_entry, call, key, t))
            steps.append(_as_step(found, 0, found.quantile))
    return _joined(steps, call.base.source.name_of(key)) if len(steps) == count else None


def _entry(call: Call, x: Any, t: int) -> Marginal:
    return call.marginal(x[t])


def _rows_since(old: Call, new: Call) -> Rows:
    """What was appended between two calls."""
    done = old.steps.count if old.steps else 0
    if new.steps and new.base is old.base:
        return new.steps.rows(done)
    pairs = enumerate(zip(old.problem.values, new.problem.values))
    return {i: b[len(a) :] for i, (a, b) in pairs if a.shape[:1] != b.shape[:1]}


def _continued(known: Track, call: Call, key: Any) -> Track | None:
    """None unless each new row is one more step, and so few that this is the quicker way."""
    is_exact, last = (call.steps or call.result).exact, known.last
    if is_exact and not call.steps:
        return None
    if last is None:
        if not _Timeline(call.base, x := variable_of(call.base.source, key)).is_aligned:
            return None
        last = x[-1]
    rows = _rows_since(known.call, call)
    counts = {len(x) for x in rows.values()}
    if len(counts) != 1 or (is_exact and max(counts) > _FEW_STEPS):
        return None
    steps = [known.marginal, *_followed(known.call, rows, last, call)]
    return Track(call, _joined(steps, known.marginal.name), last)


def _followed(call: Call, rows: Rows, last: Any, final: Call | None = None) -> list[Marginal]:
    """The marginal of `last` after each of the `rows`. `final` has them all."""
    count, steps = len(next(iter(rows.values()))), []
    with Progress("filtered", count) as progress:
        for t in range(count):
            row = {i: values[t : t + 1] for i, values in rows.items()}
            if final and t == count - 1:
                call = final
            else:
                call = call.stepped(row, is_replay=True) or call.on(extended(call.problem, row))
            if not (found := call.latest(last)):
                found = call.marginal(last)
                call = call.restarted()
            steps.append(_as_step(found, 0))
            progress.advance()
    return steps


class _Timeline:
    """The step of the chain that each entry of `x`, and of the data, belongs to.

    Attributes
    ----------
    axis, length
        Of time in `x`.
    keys
        For the position of each key that runs in time: that axis, and the entry beside ``x[0]``.
    is_aligned
        Whether `x` and those keys all run along their leading axes, to the same last step.
    """

    def __init__(self, problem: Any, x: Any) -> None:
        source, self.keys, self.fault = problem.source, {}, None
        name = source.name_of(x)
        with forgetting(*source.tables):
            (flat,) = source.flatten([x])
            self.axes = axes = Axes(problem, [flat])
            nodes = {v.owner for v in postorder([flat], arguments) if v in source.uncertain}
            chains = [v for n in nodes if isinstance(n.op, (Loop, CumOp)) for v in n.outputs]
            starts = [Axis(v, getattr(maker(v), "axis", 0) or 0) for v in chains]
            times = axes.times(starts)
            own = [axis for axis in range(flat.ndim) if Axis(flat, axis) in times]
            self.axis, shape = own[0] if own else 0, axes.shape(flat)
        self.is_aligned = False
        if not own:
            self.fault = f"{name!r} is not a chain, so it has no filtered marginal."
            return
        self.length, first = shape[self.axis], times[Axis(flat, self.axis)]
        self.growth = axes.spread(dict.fromkeys(starts, 1))
        ends = {(self.axis, self.length)}
        for position, key in enumerate(
            source.flatten([*source.observed, *source.potentials]), len(source.free)
        ):
            along = [
                Axis(key, a) for a in range(key.ndim) if Axis(key, a) in times.keys() | self.growth
            ]
            if along and position < len(source.inputs):
                size = problem.values[position].shape[along[0].axis]
                offset = first - times.get(along[0], first + self.length - size)
                self.keys[position] = along[0].axis, offset
                ends.add((along[0].axis, size - offset))
            elif along or not {*chains}.isdisjoint(postorder([key], arguments)):
                self.fault = (
                    f"{name!r} cannot be filtered by particles, as the entries of "
                    f"{source.name_of(key)!r} are not data at one step each. Give one row for "
                    "each step, with NaN in the gaps."
                )
        self.is_aligned = not self.fault and ends == {(0, self.length)} and bool(self.keys)


def _replayed(call: Call, key: Any, need: NeedsReplay) -> Marginal:
    """Fits without the later data for the first steps, and from there on a step for each row."""
    problem, x = call.problem, variable_of(call.base.source, key)
    line = _Timeline(problem, x)
    if line.fault:
        raise ModelError(line.fault)
    stop = line.length if need.rough is None else int(need.rough.nonzero()[line.axis].max()) + 1
    tolerance = getattr(call.method, "tolerance", DEFAULT_TOLERANCE)
    method = (
        call.method if type(call.method) is Auto else Auto(tolerance, memory=call.method.memory)
    )
    source, values, cut = problem.source, problem.values, 0
    try:
        if line.is_aligned:
            length = min(len(values[position]) for position in line.keys)
            cut = max(length - max(rows_needed(line.axes, line.growth)[1] + 1, _FIRST_STEPS), 0)
            line.axes.source = copy(source)
            line.axes.source.outgrown = None
            source, values = shortened(line.axes, dict.fromkeys(line.growth, cut))
    except NeedsRefit:
        pass
    steps, early, first = [], call, min(line.length - cut, stop)
    with Progress("filtered", first) as progress:
        for t in range(first):
            known = list(values)
            for position, (axis, offset) in line.keys.items():
                known[position] = values[position].copy()
                np.moveaxis(known[position], axis, 0)[max(t + offset + 1, 0) :] = np.nan
            early = Call(pose(source, known), method, call.options.renewed())
            steps.append(_as_step(early.marginal(x[(*[slice(None)] * line.axis, t)]), line.axis))
            progress.advance()
    if first < stop:
        rows = {i: own[: stop - first] for i, own in _rows_since(early, call).items()}
        steps += _followed(early, rows, x[-1])
    if stop < line.length:
        steps.append(_from_step(need.marginal, stop, line.axis))
    return _joined(steps, key if isinstance(key, str) else source.name_of(key), line.axis)


def _as_step(marginal: Any, axis: int, quantiles: Any = None) -> Marginal:
    """A marginal with a time axis of length 1. Without `quantiles`, it keeps nothing of its fit."""
    widened, name = partial(np.expand_dims, axis=axis), marginal.name
    step: Marginal
    if isinstance(marginal, FiniteMarginal):
        step = FiniteMarginal(
            name, marginal.states, widened(marginal.probs), widened(marginal.mcse)
        )
    else:
        estimate = Estimate(*map(widened, (marginal._mean, marginal._sd, marginal._mcse)))
        if isinstance(marginal, NormalMarginal):
            step = NormalMarginal(name, estimate)
        else:
            if quantiles is None:
                values, weights = marginal.particles()
                strata = np.moveaxis(particle_quantiles(values, weights, _LEVELS), 0, -1)
                quantiles = partial(particle_quantiles, strata, _SHARES)
            step = _Stretches(name, estimate, [partial(_with_time, quantiles, axis)], axis)
    step._orders = widened(marginal._orders) if np.ndim(marginal._orders) else marginal._orders
    return step


def _from_step(marginal: Any, start: int, axis: int) -> Marginal:
    """`marginal` without its steps before `start`."""
    name, later = marginal.name, (*[slice(None)] * axis, slice(start, None))
    if isinstance(marginal, FiniteMarginal):
        return FiniteMarginal(name, marginal.states, marginal.probs[later], marginal.mcse[later])
    estimate = Estimate(*(x[later] for x in (marginal._mean, marginal._sd, marginal._mcse)))
    return _Stretches(name, estimate, [partial(_later_quantiles, marginal, later)], axis)


def _later_quantiles(marginal: Marginal, later: Any, levels: np.ndarray) -> np.ndarray:
    return marginal.quantile(levels)[(slice(None), *later)]


def _with_time(quantiles: Any, axis: int, levels: np.ndarray) -> np.ndarray:
    return np.expand_dims(quantiles(levels), axis + 1)


class _Stretches(ContinuousMarginal):
    """Stretches of time, each with a function from levels to its quantiles."""

    def __init__(self, name: str, estimate: Estimate, parts: list[Any], axis: int) -> None:
        super().__init__(name, estimate, self._strata)
        self.parts, self.time_axis = parts, axis

    def _strata(self) -> Particles:
        return np.moveaxis(self._quantiles(_LEVELS), 0, -1), _SHARES

    def _quantiles(self, levels: np.ndarray) -> np.ndarray:
        return np.concatenate([part(levels) for part in self.parts], (self.time_axis or 0) + 1)


def _joined(parts: Sequence[Any], name: str, axis: int = 0) -> Marginal:
    """The marginals of successive stretches of time, as one."""
    found: Marginal
    if all(isinstance(x, FiniteMarginal) for x in parts):
        states = np.unique(np.concatenate([x.states for x in parts]))
        probs = [
            x.probs if len(x.states) == len(states) else x.probs @ np.equal.outer(x.states, states)
            for x in parts
        ]
        errors = appended([x.mcse for x in parts], axis)
        found = FiniteMarginal(name, read_only(states), read_only(appended(probs, axis)), errors)
    else:
        moments = zip(*((x._mean, x._sd, x.mcse) for x in parts))
        estimate = Estimate(*(appended(x, axis) for x in moments))
        if all(isinstance(x, NormalMarginal) for x in parts):
            found = NormalMarginal(name, estimate)
        else:
            each = [y for x in parts for y in getattr(x, "parts", [x.quantile])]
            found = _Stretches(name, estimate, each, axis)
    if any(np.min(x._orders, initial=2) < 2 for x in parts):
        found._orders = np.concatenate([np.broadcast_to(x._orders, x._shape) for x in parts], axis)
    found.time_axis = axis
    return found
