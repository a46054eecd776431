"""A model cut down to its last few rows, whose last step stands for each new one."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from aeppl_sigma.backend.graphs import placeholder
from aeppl_sigma.backend.walks import arguments, forgetting, maker, postorder
from aeppl_sigma.inference.caches import Recent
from aeppl_sigma.inference.density.core import Dependence
from aeppl_sigma.inference.density.planner import Design, Planning, plan
from aeppl_sigma.inference.online.axes import Axes, Axis, Size
from aeppl_sigma.inference.online.filters import Arrays, Filter, require
from aeppl_sigma.inference.online.growth import Rows, pose, shortened
from aeppl_sigma.inference.problem import ModelProblem
from aeppl_sigma.inference.validity.checks import Validity
from aeppl_sigma.model.ir import Model
from aeppl_sigma.model.reader import Source
from aeppl_sigma.model.reader.flat import Loop, is_draw
from aeppl_sigma.model.reader.naming import has_labelled_constants

import numpy as np
from aesara.graph.basic import Apply, Constant, Variable
from aesara.scalar import IsNan
from aesara.tensor.basic import ARange
from aesara.tensor.elemwise import Elemwise
from aesara.tensor.extra_ops import CumOp
from aesara.tensor.subtensor import (
    AdvancedSubtensor1,
    Subtensor,
    indices_from_subtensor,
)

_SPARE_ROWS, _RUNNING_SUM = 3, 8
"""The rows before those that a new one reads; and those that make a running sum a chain."""

_KEPT_PATTERNS = 64


def filter_of(design: Design, values: Arrays, particles: int | None) -> Filter:
    """The filter of a design whose discrete latents are finite."""
    require(not design.sampled and all(x.whole for x in design.spans(design.discrete).values()))
    require(set(design.local) <= design.core.chained)
    layout = design.layout(design.first_states(design.discrete, values), particles)
    return layout.memo("filter", partial(Filter, layout))


def rows_needed(axes: Axes, growth: Mapping[Any, int]) -> tuple[int, int]:
    """How many earlier rows a new one may read, and the length of a window that holds them.

    It raises `NeedsRefit` if the data may depend on rows further back, or on their number.
    """
    source, spare = axes.source, _SPARE_ROWS
    growing = {item.variable for item in growth if not getattr(item, "use", None)}
    roots = source.flatten([*source.observed, *source.potentials])
    scored = postorder(roots, arguments)
    for node in {x.owner for x in scored if x.owner}:
        for item in (item for item in growth if item.variable in node.inputs):
            is_unused = isinstance(item, Size) and (item.use or isinstance(node.op, Subtensor))
            require(is_unused or (node, item) in axes.passed)
        if isinstance(node.op, CumOp) and node.outputs[0] in growing:
            require(any(is_draw(x) and x in growing for x in postorder(node.inputs, arguments)))
            spare = _SPARE_ROWS + _RUNNING_SUM
        if isinstance(node.op, Subtensor) and Axis(node.outputs[0], 0) in growth:
            require(node.inputs[0] in growing)  # a longer slice of a fixed array has other values
        if isinstance(node.op, Loop) and node.outputs[0] in growing:
            require(_is_all_random(node, source))
    require(axes.positions.isdisjoint(axes.counts))
    reach = max(sum(n for axis, n in axes.offsets.items() if axis in growth), 1)
    return reach, reach + spare


def _is_all_random(node: Apply, source: Source) -> bool:
    """Whether each state of a loop follows from its noise. A counter remembers every step."""
    loop: Any = node.op
    random = {x for x, whole in zip(loop.sequences, node.inputs[1:]) if whole in source.uncertain}
    reads = [set(postorder([x], arguments, node.inputs)) - {*node.inputs} for x in loop.results]
    random.update(x for own in reads for x in own if is_draw(x))
    for _ in reads:
        for taps, own in zip(loop.taps, reads):
            random.update(taps.values() if own & random else ())
    return all(own & random for own in reads)


class Feeds:
    """Counts and constant arrays that differ from row to row. A cut model takes them as inputs."""

    def __init__(self, axes: Axes, growth: Mapping[Any, int], flat: list[Variable]) -> None:
        own = [x for x in growth if isinstance(x, Axis)]
        require(not any(x.axis for x in own if x.variable in flat or not x.variable.owner))
        fed = [x.variable for x in own if _is_feed(x.variable) and x.variable not in axes.positions]
        self.inputs = {x: placeholder([None] * x.ndim, x.dtype) for x in fed}
        self._firsts = {x: axes.value(x.owner, 0) for x in fed if x.owner}

    def at(self, x: Variable, rows: np.ndarray) -> np.ndarray:
        """These ascending rows of one of them."""
        if x.owner:
            return (self._firsts[x] + rows).astype(x.dtype)
        require(rows[-1] < len(x.data))
        return x.data[rows]

    def read_by(self, whole: Source, values: Arrays, *roots: Any) -> tuple[Source, dict[Any, Any]]:
        """The source of some `roots` of `whole`, and for each input its value, or None if fed."""
        reported, observed, potentials = roots
        source = Source(reported, observed, potentials, whole.given, whole.narrow, whole)
        for node in (x.owner for x in source.order if x.owner):
            changes = {i: self.inputs[x] for i, x in enumerate(node.inputs) if x in self.inputs}
            source.resized[node] = source.resized.get(node, {}) | changes
        own = [*source.free, *self.inputs, *source.flatten(source.observed)]
        source.inputs[len(source.free) : len(source.free)] = self.inputs.values()
        source.free = [*source.free, *self.inputs.values()]
        known = dict(zip(whole.flatten([*whole.free, *whole.observed]), values))
        return source, {x: known.get(x) for x in own}


class Window:
    """The model of `axes` at a short length, and the values that slide through it.

    Rows that a new one cannot read stay as they are, so that few patterns of gaps need a reading.

    Attributes
    ----------
    moving
        The positions of the inputs of the whole model that grow.
    slots
        The same among the window's inputs, followed by those of the `Feeds`.
    is_plain
        Whether only one key moves, and no row reads another.
    start
        The values of the window's inputs at the end of the old data.
    """

    def __init__(
        self, problem: ModelProblem, key: int, planning: Planning, has_plates: bool
    ) -> None:
        old, axes = problem.source, Axes(problem)
        flat, self.planning = old.flatten([*old.free, *old.observed]), planning
        self._growth = growth = axes.spread({Axis(flat[key], 0): 1})
        self._reach, length = rows_needed(axes, growth)
        cut = len(problem.values[key]) - length
        require(cut > 0)
        self.moving = [i for i, x in enumerate(flat) if Axis(x, 0) in growth]
        self._blanks = {
            i: problem.values[i][:1] * np.nan for i in self.moving if i >= len(old.free)
        }
        self._fed = Feeds(axes, growth, flat)
        self._feeds = {x: axes.shape(x)[0] for x in self._fed.inputs}
        (self._short, short), (self._long, self._sizes) = (
            self._cut(axes, n) for n in (cut, cut - 1)
        )

        model, count = problem.model, len(old.free)
        read = [x for s in model.sites for x in s.law.params] + [t.log_values for t in model.terms]
        self._reads_data = bool(Dependence(model.inputs[count:])(*read))
        # Neighbouring rows may also tell of each other through a latent that both read.
        self._reads_data |= has_plates and any(axes.offsets.get(x) for x in growth)
        # The rows that stay end with the last data, as without data there would be no chain.
        seen = ~np.isnan(problem.values[key]).reshape(cut + length, -1).all(1)
        skip = min(max(int(seen[::-1].argmax()) - self._reach, 0), cut)
        wholes = [problem.values[i] for i in self.moving]
        wholes += [self._fed.at(x, np.arange(n)) for x, n in self._feeds.items()]
        slots = [self._slots.get(x) for x in (*(flat[i] for i in self.moving), *self._feeds)]
        self.slots: list[Any] = slots
        for slot, whole in zip(slots, wholes):
            if slot is not None:
                short[slot] = whole[cut - skip : len(whole) - skip].copy()
                if slot < len(self._short.free) or self._reads_data:
                    short[slot][-self._reach :] = whole[-self._reach :]
        self.start, self._whole = short, old
        self._sliding = [
            s for s in slots if s is not None and (self._reads_data or s < len(self._short.free))
        ]
        self.is_plain = len(slots) == 1 and not self._sliding
        self._frames: dict[bytes, Recent[Frame]] = {}
        self._keys: Recent[tuple[Any, Any, str]] = Recent(_KEPT_PATTERNS)

    def _cut(self, axes: Axes, cut: int) -> tuple[Source, list[Any]]:
        whole, values = shortened(axes, dict.fromkeys(self._growth, cut))
        source, known = self._fed.read_by(whole, values, [], whole.observed, whole.potentials)
        self._slots = {x: slot for slot, x in enumerate(known)}
        return source, list(known.values())

    def completed(self, rows: Rows) -> list[np.ndarray]:
        """The new rows of all that is `moving`, with NaN for the keys that `rows` lacks."""
        count = len(next(iter(rows.values())))
        require(all(i in self.moving and len(x) == count for i, x in rows.items()))
        require(all(i in rows or i in self._blanks for i in self.moving))
        return [rows[i] if i in rows else self._blanks[i].repeat(count, 0) for i in self.moving]

    def slide(self, short: Any, row: Arrays, step: int) -> tuple[Any, Any]:
        """The values with the `row` of this `step` appended, and those before the next row."""
        row = [*row, *(self._fed.at(x, np.array([n + step])) for x, n in self._feeds.items())]
        long, after = list(self._sizes), list(short) if self._sliding else short
        for slot, new in zip(self.slots, row):
            if slot is not None:
                long[slot] = np.concatenate([short[slot], new])
        for slot in self._sliding:
            after[slot] = np.concatenate([short[slot][: -self._reach], long[slot][-self._reach :]])
        return long, after

    def shifted(self) -> tuple[Any, Any]:
        """The values at the `start`, without gaps; and the same rows, after one more."""
        short, long = list(self.start), list(self._sizes)
        for slot in (x for x in self.slots if x is not None):
            own = short[slot]
            if slot >= len(self._short.free):
                own = np.where(np.isnan(own), np.fmax.reduce(own, None, initial=0), own)
            short[slot], long[slot] = own, np.concatenate([own[:1], own])
        return short, long

    def frame(self, short: Arrays, long: Arrays, particles: int | None) -> "Frame":
        """The reading of the window that holds for these values, which it checks."""
        gaps = b"".join([np.isnan(x).tobytes() for x in long[len(self._long.free) :]])
        require(not (self._reads_data and any(gaps)))
        if gaps not in self._frames:
            self._frames = dict(list(self._frames.items())[-_KEPT_PATTERNS:])
            self._frames[gaps] = Recent(_KEPT_PATTERNS)
        frame = self._frames[gaps](
            lambda known: known.holds_for(short, long, particles),
            lambda: Frame(
                pose(self._short, short), pose(self._long, long), self.planning, particles
            ),
        )
        frame.check(long)
        return frame

    def latest(self, key: Any) -> tuple[Any, str]:
        """`key` as a flat variable, or None if it reads rows before the last; and its name."""

        def build() -> tuple[Any, Any, str]:
            is_name, source = isinstance(key, str), self._whole
            flat = self._latest(source.find(key) if is_name else key)
            return key, flat, key if is_name else source.name_of(key)

        return self._keys(lambda known: known[0] is key, build)[1:]

    def _latest(self, key: Variable) -> Any:
        source = self._long
        if has_labelled_constants(key, source):  # the fit numbers their text
            return None
        # The nodes are kept, so that each new ``z[-1]`` meets the first.
        with forgetting(source.flatten.flat):
            (flat,) = source.flatten([key])
        timed = {x.variable for x in self._growth if not getattr(x, "use", None)}
        for x in postorder([flat], arguments, {*source.order}):
            op, inputs = getattr(x.owner, "op", None), arguments(x)
            if is_draw(x) or isinstance(op, Loop) or not (op or isinstance(x, Constant)):
                return None
            if timed.isdisjoint(inputs):
                continue
            if isinstance(op, Subtensor) and Axis(inputs[0], 1) not in self._growth:
                first = indices_from_subtensor(inputs[1:], op.idx_list)[0]
                if getattr(first, "data", None) == -1:
                    continue
                is_timed = first == slice(None)
            elif isinstance(op, Elemwise):
                is_timed = all(v in timed or v.type.shape[0] == 1 for v in inputs)
            else:
                is_timed = isinstance(op, AdvancedSubtensor1) and inputs[0] not in timed
            if not is_timed or any(Axis(v, 1) in self._growth for v in inputs):
                return None
            timed.add(x)
        return None if flat in timed else flat


def _is_feed(x: Variable) -> bool:
    varies = isinstance(x, Constant) and x.ndim and (x.data != x.data[:1]).any()
    return bool(varies or isinstance(maker(x), ARange))


class Frame:
    """A window as it was read, without its last row and with it."""

    is_tested = False

    def __init__(
        self, short: ModelProblem, long: ModelProblem, planning: Planning, particles: Any
    ) -> None:
        self.problem, self._short, self._particles = long, short, particles
        self.designs = [plan(problem, planning) for problem in (short, long)]
        self.before = filter_of(self.designs[0], short.values, particles)
        self.after = filter_of(self.designs[1], long.values, particles)
        self._known: Any = short.values
        self.readers: dict[Any, Any] = {}
        self._guarded: dict[tuple[int, int], Model] = {}
        self._validity = Validity.of(self.designs[1])

    def holds_for(self, short: Arrays, long: Arrays, particles: Any) -> bool:
        """Whether the readings and their plans fit these values."""
        earlier = () if short is self._known else (self._short.model, self.designs[0].model)
        if particles != self._particles or not all(x.holds_for(short) for x in earlier):
            return False
        self._known = short  # the same rows often stay for many steps
        return self.fits(self.problem.model, long) and self.fits(self.designs[1].model, long)

    def fits(self, model: Model, long: Arrays) -> bool:
        """Whether the guards of one of its models hold, but for those on gaps, which chose it."""
        if (key := (id(model), len(model.guards))) not in self._guarded:
            guards = [x for x in model.guards if not _is_of_gaps(x[0], self.problem)]
            self._guarded[key] = replace(model, guards=guards)
        return not (own := self._guarded[key]).guards or own.holds_for(long)

    def check(self, long: Arrays) -> None:
        """Raise `ModelError` for invalid values, as a fit would."""
        self.designs[1].check_rounding(long)
        self._validity.check(long)


def _is_of_gaps(guard: Variable, problem: ModelProblem) -> bool:
    inputs, count = problem.model.inputs, len(problem.source.free)
    gaps = {x for x in postorder([guard], arguments) if isinstance(maker(x), IsNan)}
    gaps = {x for x in gaps if x.owner.inputs[0] in inputs[count:]}
    return set(inputs).isdisjoint(postorder([guard], arguments, gaps))
