"""Sweeps that never lower the bound, from several starts at once."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from aeppl_sigma.backend.gradients import gradient
from aeppl_sigma.backend.graphs import float_dtype
from aeppl_sigma.backend.progress import Progress
from aeppl_sigma.inference.density import loops
from aeppl_sigma.inference.density.loops import Compiled, arrays, choose, repeat, when, xp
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

_FIRST_CUT = 16
"""After so many sweeps, and each doubling of that, the worse half of the starts is dropped."""


def messages(groups: Sequence[Group], energy: Tensor) -> list[Tensor]:
    """For each group, the product of the messages from the factors in `energy`, as its `eta`."""
    found = iter(gradient(energy, [x for group in groups for x in group.statistics]))
    return [group.product([next(found) for _ in group.statistics]) for group in groups]


class Point(NamedTuple):
    """A belief about each group, and what follows from them.

    `expected` has each colour's entropy and statistics, and `sent` the messages to the first colour
    and the log partition. `bound` is NaN if a belief is improper.
    """

    naturals: list[Any]
    expected: list[Any]
    sent: list[Any]
    bound: Any


class Schedule:
    """The compiled steps of a sweep: for each colour, from beliefs to statistics and back.

    Its methods pass on a list of what each colour is `expected` to be, with None for what is stale.
    """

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
        """A function of the `arguments`, and then of `extra`."""
        return Compiled([*self.inputs, *extra], outputs)

    @cached_property
    def _send_given_states(self) -> list[Any]:
        energy, given = self.bound.energy()
        return [self.compile(messages(colour, energy), given) for colour in self.colours]

    def arguments(self, naturals: Naturals, expected: list[Any]) -> list[Any]:
        """The values of the `inputs`. This fills in `expected`."""
        for i in (i for i, own in enumerate(expected) if own is None):
            expected[i] = self.expect[i](*(_rounded(naturals[g]) for g in self.colours[i]))
        return [*self.values, *(x for own in expected for x in own[1:])]

    def point(self, naturals: Naturals, expected: Sequence[Any] = ()) -> Point:
        """The one with these beliefs."""
        expected = list(expected or [None] * len(self.colours))
        sent = self.send[0](*self.arguments(naturals, expected))
        entropy = sum(xp.asarray(own[0], float) for own in expected)
        bound = xp.where(xp.isfinite(entropy), entropy + sent[-1], np.nan)
        return Point([_rounded(naturals[g]) for g in self.bound.groups], expected, sent, bound)

    def swept(self, point: Point, step: Any) -> tuple[Naturals, list[Any]]:
        """Each colour in turn takes this share of the step to the product of its messages."""
        naturals, expected = dict(zip(self.bound.groups, point.naturals)), list(point.expected)
        for i, colour in enumerate(self.colours):
            sent = self.send[i](*self.arguments(naturals, expected)) if i else point.sent
            for g, x in zip(colour, sent):
                naturals[g] = _rounded(choose(step < 1, step * x + (1 - step) * naturals[g], x))
            expected[i] = None
        return naturals, expected

    def start(self, number: int, rng: np.random.Generator) -> Point:
        """The beliefs that follow from a first guess at the finite latents."""
        bound = self.bound
        guesses = {
            block: first_counts(bound.pairs[block].counts, block.size, number, rng)
            if block in bound.pairs
            else [first_beliefs(block, bound.features.get(block), number, rng)]
            for block in bound.blocks
        }
        given = [_rounded(x) for own in guesses.values() for x in own]
        # Normal latents go first, as they start at a point. The sides of a product take turns.
        order = sorted(bound.normals[:: (-1) ** number], key=lambda group: group.is_multiplied)
        steps: list[list[Group]] = [[group] for group in order if len(bound.groups) > 1]
        steps += self.colours * min(len(self.colours), _WARM_UP)
        found = self._settled({group: group.first(rng) for group in bound.groups}, steps, given)
        return self.point(found | {g: np.log(guesses[g.block][0] + 0.01) for g in bound.factorised})

    def resume(self, earlier: Mapping[str, Message], rng: np.random.Generator) -> Point:
        """The `earlier` beliefs where they still fit, and others that follow from those."""
        found = {group: group.resumed(earlier) for group in self.bound.groups}
        naturals = {g: g.first(rng) if x is None else x for g, x in found.items()}
        return self.point(self._settled(naturals, [[g] for g, x in found.items() if x is None], []))

    def _settled(self, naturals: Naturals, steps: list[list[Group]], given: list[Any]) -> Naturals:
        """Update each step's groups, which have one colour. `given` may fix the finite beliefs."""
        expected: list[Any] = [None] * len(self.colours)
        for groups in filter(None, steps):
            i = next(i for i, colour in enumerate(self.colours) if groups[0] in colour)
            send = (self._send_given_states if given else self.send)[i]
            new = dict(zip(self.colours[i], send(*self.arguments(naturals, expected), *given)))
            naturals, expected[i] = naturals | {group: new[group] for group in groups}, None
        return naturals


def _rounded(x: Any) -> Any:
    return xp.asarray(x, float_dtype())


def _beyond(naturals: Naturals, before: Sequence[Any], share: Any) -> Naturals:
    """The beliefs that continue the move from those `before` by this share of it."""
    new = {}
    for (group, now), old in zip(naturals.items(), before):
        if (origin := group.origin) is None:
            new[group] = xp.where(xp.isfinite(now - old), now + share * (now - old), now)
        else:
            new[group] = origin + (now - origin) * ((now - origin) / (old - origin)) ** share
    return new


class Run(NamedTuple):
    """The ascent from one start. Without damping it gathers momentum, for as long as that pays.

    `bounds` has room for all its sweeps, and `last` is where the last one led without momentum.
    """

    point: Point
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
        is_rising = (self.gain(self.sweeps) > least) | (self.sweeps < _WINDOW) & ~self.is_stuck
        return is_rising & xp.isfinite(self.point.bound) & (self.sweeps + 1 < len(self.bounds))

    def swept(self, schedule: Schedule) -> "Run":
        """After every belief has been updated once."""
        new = when(~self.is_stuck, lambda: self._higher(schedule), self)
        bounds = arrays.put(self.bounds, self.sweeps + 1, new.point.bound)
        return new._replace(bounds=bounds, sweeps=self.sweeps + 1)

    def _higher(self, schedule: Schedule) -> "Run":
        point, floor, step = self.point, self.point.bound, self.step
        (plain, expected), share = schedule.swept(point, step), self.streak / (self.streak + 3)
        has_momentum = (self.streak > 0) & (step == 1)
        far = when(has_momentum, lambda: schedule.point(_beyond(plain, self.last, share)), point)
        streak = choose(has_momentum & ~(far.bound > floor), 1, self.streak + 1)
        new = when(~(far.bound > floor), lambda: schedule.point(plain, expected), far)

        def halve(count: Any, step: Any, _: Any) -> tuple[Any, ...]:
            new = schedule.point(*schedule.swept(point, step / 2))
            return ~(new.bound >= floor) & (count < _HALVINGS), count + 1, step / 2, new

        # Only factorised entries that share a factor can overshoot. Other falls are rounding.
        if schedule.bound.factorised:
            _, step, new = repeat(halve, 1, step, new, start=~(new.bound >= floor))
        last, is_stuck = list(plain.values()), new.bound <= floor
        new = choose(is_stuck, self.point, new)
        return self._replace(point=new, last=last, step=step, streak=streak, is_stuck=is_stuck)


def race(schedule: Schedule, runs: Run, leads: Any, least: float, progress: Progress) -> Run:
    """The best of a stack of `runs`, each of which ends once it gains no more than `least`.

    In their ranking, each run's bound counts as higher by its entry of `leads`.
    """

    def ranking(runs: Run) -> Any:
        return xp.lexsort([xp.where(xp.isfinite(x := runs.point.bound), -x - leads, np.inf)])

    def heat(runs: Run, alive: Any, end: Any) -> tuple[Any, ...]:
        def sweep(run: Run) -> tuple[Any, Run]:
            run = run.swept(schedule)
            loops.advance(progress, bound=run.point.bound)
            return run.is_open(least) & (run.sweeps < end), run

        def turn(rank: Any, runs: Run, any_open: Any) -> tuple[Any, ...]:
            run = loops.mapped(lambda x: x[order[rank]].copy(), runs)
            (run,) = repeat(sweep, run, start=run.is_open(least))
            runs = loops.mapped(lambda x, own: arrays.put(x, order[rank], own), runs, run)
            return rank + 1 < alive, rank + 1, runs, any_open | run.is_open(least)

        order = ranking(runs)
        _, runs, any_open = repeat(turn, 0, runs, np.False_)
        alive = xp.minimum(alive, xp.isfinite(runs.point.bound).sum())
        return any_open, runs, (alive + 1) // 2, 2 * end

    runs = repeat(heat, runs, len(leads), _FIRST_CUT)[0]
    best = ranking(runs)[0]
    return loops.mapped(lambda x: x[best].copy(), runs)
