"""Sweeps that never lower the bound, from several starts at once."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from aeppl_sigma.backend.gradients import gradient
from aeppl_sigma.backend.graphs import float_dtype
from aeppl_sigma.inference.approximate.loops import Compiled, arrays, choose, repeat, when, xp
from aeppl_sigma.inference.vmp.bound import Bound
from aeppl_sigma.inference.vmp.groups import Group
from aeppl_sigma.inference.vmp.starts import first_beliefs, first_counts
from aeppl_sigma.messages import Message

import aesara.tensor as at
import numpy as np
from aesara.tensor.var import TensorVariable as Tensor

Naturals = dict[Group, np.ndarray]
"""The `eta` of each group."""

_WARM_UP = 2
"""The passes over the continuous latents while a start holds the finite ones."""

_WINDOW, _SLOW = 4, 40
"""A residual is the mean gain of 4 sweeps, as one with momentum can gain little by luck.

Past 40 sweeps the window grows by half of the rest, as slow runs cross long plateaus.
"""

_HALVINGS = 12


def messages(groups: Sequence[Group], energy: Tensor) -> list[Tensor]:
    """For each group, the product of the messages from the factors in `energy`, as its `eta`."""
    found = iter(gradient(energy, [x for group in groups for x in group.statistics]))
    return [group.product([next(found) for _ in group.statistics]) for group in groups]


class Schedule:
    """The compiled steps of a sweep: for each colour, from beliefs to statistics and back."""

    def __init__(self, bound: Bound, values: Sequence[Any]) -> None:
        self.bound, self.values, self.colours = bound, values, bound.colours()
        self.inputs = [*bound.inputs, *(x for c in self.colours for g in c for x in g.statistics)]
        self.expect = list(map(self._expectations, self.colours))
        total = bound.log_partition
        self.send = [
            self.compile([*messages(c, total), *[total] * (c is self.colours[0])])
            for c in self.colours
        ]

    def _expectations(self, colour: list[Group]) -> Callable[..., list[Any]]:
        pairs = [group.expectations() for group in colour]
        entropy = at.add(at.constant(0.0), *(own for _, own in pairs))
        outputs = [entropy, *(x for statistics, _ in pairs for x in statistics)]
        return Compiled([group.eta for group in colour], outputs)

    def compile(self, outputs: Sequence[Tensor], extra: Sequence[Tensor] = ()) -> Any:
        """A function of the `arguments` of a `Point`, and then of `extra`."""
        return Compiled([*self.inputs, *extra], outputs)

    @cached_property
    def _send_given_states(self) -> list[Any]:
        energy, given = self.bound.energy()
        return [self.compile(messages(colour, energy), given) for colour in self.colours]

    def start(self, number: int, rng: np.random.Generator) -> "Point":
        """The beliefs that follow from a first guess at the finite latents."""
        bound = self.bound
        guesses = {
            block: first_counts(bound.pairs[block].counts, block.size, number, rng)
            if block in bound.pairs
            else [first_beliefs(block, bound.features.get(block), number, rng)]
            for block in bound.blocks
        }
        given = [x.astype(float_dtype()) for own in guesses.values() for x in own]
        point = Point(self, {group: group.first(rng) for group in bound.groups})
        # Normal latents go first, as they start at a point. The sides of a product take turns.
        order = sorted(bound.normals[:: (-1) ** number], key=lambda group: group.is_multiplied)
        steps: list[list[Group]] = [[group] for group in order if len(bound.groups) > 1]
        steps += self.colours * min(len(self.colours), _WARM_UP)
        point = self._settled(point, steps, given)
        return point.changed({g: np.log(guesses[g.block][0] + 0.01) for g in bound.factorised})

    def resume(self, earlier: Mapping[str, Message], rng: np.random.Generator) -> "Point":
        """The `earlier` beliefs where they still fit, and others that follow from those."""
        found = {group: group.resumed(earlier) for group in self.bound.groups}
        point = Point(self, {g: g.first(rng) if x is None else x for g, x in found.items()})
        return self._settled(point, [[g] for g, x in found.items() if x is None], [])

    def _settled(self, point: "Point", steps: list[list[Group]], given: list[Any]) -> "Point":
        """Update each step's groups, which have one colour. `given` may fix the finite beliefs."""
        for groups in filter(None, steps):
            position = next(i for i, colour in enumerate(self.colours) if groups[0] in colour)
            if given:
                sent = self._send_given_states[position](*point.arguments, *given)
            else:
                sent = point.sent(position)
            new = dict(zip(self.colours[position], sent))
            point = point.changed({group: new[group] for group in groups})
        return point


class Evaluated(NamedTuple):
    """The arrays of a `Point`, with all that its `bound` took. That is NaN if it is improper."""

    naturals: list[Any]
    expected: list[Any]
    sent: list[Any]
    bound: Any


class Point:
    """A belief about each group, and what has been computed from them."""

    def __init__(self, schedule: Schedule, naturals: Naturals) -> None:
        self.schedule = schedule
        self.naturals = {g: xp.asarray(x, float_dtype()) for g, x in naturals.items()}
        self._expected: dict[int, list[Any]] = {}
        self._sent: dict[int, list[Any]] = {}

    @classmethod
    def of(cls, schedule: Schedule, known: Evaluated) -> "Point":
        """The point that was `evaluated` so."""
        point = cls(schedule, dict(zip(schedule.bound.groups, known.naturals)))
        point._expected, point._sent = dict(enumerate(known.expected)), {0: known.sent}
        return point

    def changed(self, naturals: Naturals) -> "Point":
        """The point with other beliefs about some groups."""
        new, colours = Point(self.schedule, self.naturals | naturals), self.schedule.colours
        new._expected = {
            i: x for i, x in self._expected.items() if naturals.keys().isdisjoint(colours[i])
        }
        return new

    def expected(self, position: int) -> list[Any]:
        """The entropy of a colour, and its statistics."""
        if position not in self._expected:
            own = (self.naturals[group] for group in self.schedule.colours[position])
            self._expected[position] = self.schedule.expect[position](*own)
        return self._expected[position]

    @property
    def arguments(self) -> list[Any]:
        """The values of the schedule's `inputs`."""
        colours = range(len(self.schedule.colours))
        return [*self.schedule.values, *(x for i in colours for x in self.expected(i)[1:])]

    def sent(self, position: int) -> list[Any]:
        """The products of the messages to a colour. For the first, the log partition follows."""
        if position not in self._sent:
            self._sent[position] = self.schedule.send[position](*self.arguments)
        return self._sent[position]

    def evaluated(self) -> Evaluated:
        """With the lower bound on the log evidence."""
        expected = [self.expected(i) for i in range(len(self.schedule.colours))]
        entropy = sum(xp.asarray(own[0], float) for own in expected)
        bound = xp.where(xp.isfinite(entropy), entropy + self.sent(0)[-1], np.nan)
        return Evaluated(list(self.naturals.values()), expected, self.sent(0), bound)

    def swept(self, step: Any) -> "Point":
        """Each colour in turn takes this share of the step to the product of its messages."""
        point = self
        for position, colour in enumerate(self.schedule.colours):
            pairs = zip(colour, point.sent(position))
            point = point.changed(
                {g: choose(step < 1, step * x + (1 - step) * self.naturals[g], x) for g, x in pairs}
            )
        return point

    def beyond(self, before: Sequence[Any], share: Any) -> "Point":
        """The point that continues the move from the naturals `before` by this share of it."""
        new = {}
        for (group, now), old in zip(self.naturals.items(), before):
            if (origin := group.origin) is None:
                new[group] = xp.where(xp.isfinite(now - old), now + share * (now - old), now)
            else:
                new[group] = origin + (now - origin) * ((now - origin) / (old - origin)) ** share
        return self.changed(new)


class Run(NamedTuple):
    """The ascent from one start. Without damping it gathers momentum, for as long as that pays.

    `bounds` has room for all its sweeps, and `last` is where the last one led without momentum.
    """

    point: Evaluated
    bounds: Any
    last: list[Any]
    step: Any
    sweeps: Any = np.int64(0)
    streak: Any = np.int64(0)
    is_stuck: Any = np.False_

    def gain(self, sweeps: Any) -> Any:
        """The mean rise of the bound in the last few of so many `sweeps`."""
        first = xp.maximum(sweeps - _WINDOW - xp.maximum(sweeps - _SLOW, 0) // 2, 0)
        rise = self.bounds[sweeps] - self.bounds[first]
        return xp.where(sweeps > 0, rise / xp.maximum(sweeps - first, 1), np.inf)

    def is_open(self, least: float) -> Any:
        """Whether it gains more than this, or is too new to tell a maximum from a saddle."""
        return (self.gain(self.sweeps) > least) | (self.sweeps < _WINDOW) & ~self.is_stuck

    def swept(self, schedule: Schedule) -> "Run":
        """After every belief has been updated once."""
        new = when(~self.is_stuck, lambda: self._higher(schedule), self)
        bounds = arrays.put(self.bounds, self.sweeps + 1, new.point.bound)
        return new._replace(bounds=bounds, sweeps=self.sweeps + 1)

    def _higher(self, schedule: Schedule) -> "Run":
        point, floor, step = Point.of(schedule, self.point), self.point.bound, self.step
        plain, has_momentum = point.swept(step), (self.streak > 0) & (step == 1)
        share = self.streak / (self.streak + 3)
        far = when(has_momentum, lambda: plain.beyond(self.last, share).evaluated(), self.point)
        streak = choose(has_momentum & ~(far.bound > floor), 1, self.streak + 1)
        new = when(~(far.bound > floor), plain.evaluated, far)

        def halve(count: Any, step: Any, _: Any) -> tuple[Any, ...]:
            new = point.swept(step / 2).evaluated()
            return ~(new.bound >= floor) & (count < _HALVINGS), count + 1, step / 2, new

        # Only factorised entries that share a factor can overshoot. Other falls are rounding.
        if schedule.bound.factorised:
            _, step, new = repeat(halve, 1, step, new, start=~(new.bound >= floor))
        last, is_stuck = list(plain.naturals.values()), new.bound <= floor
        new = choose(is_stuck, self.point, new)
        return self._replace(point=new, last=last, step=step, streak=streak, is_stuck=is_stuck)
