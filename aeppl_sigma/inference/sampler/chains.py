"""Chains that adapt their coordinates, their metric, their step and their path to the posterior."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from aeppl_sigma.inference.sampler import tuning
from aeppl_sigma.inference.sampler.hmc import State
from aeppl_sigma.inference.sampler.moves import Pace, advance
from aeppl_sigma.inference.sampler.scores import Scores, Valley, as_rows
from aeppl_sigma.inference.sampler.start import Start, are_strays, far_apart, finite

import numpy as np


class Draws(NamedTuple):
    """The states of a run, each ``(draws, chains, ...)``, and its counts over all chains.

    `repeats` are the `divergences` that followed another. A trajectory that was `retried` with
    success is none of them.
    """

    scores: np.ndarray
    values: np.ndarray
    transitions: int = 0
    divergences: int = 0
    repeats: int = 0
    retried: int = 0

    @property
    def bias(self) -> float:
        """The error in sds from what the chains cannot reach.

        At the mouth of a funnel they diverge again and again. At a wall they do so only once.
        """
        return max(self.divergences / 2, tuning.BIAS_OF_REPEATS * self.repeats) / self.transitions

    def since(self, earlier: "Draws | None") -> "Draws":
        """With the counts of only those transitions that followed `earlier`."""
        return Draws(*self[:2], *np.subtract(self[2:], earlier[2:])) if earlier else self


class Chains:
    """Some chains, which run in step as the rows of a density. They warm up when made.

    Attributes
    ----------
    pace
        Their step and the length of their trajectories.
    centre
        The mean of the draws that the metric was fitted to.
    work
        The leapfrog steps so far.
    """

    def __init__(
        self, target: Scores, start: Start, tolerance: float, rng: np.random.Generator
    ) -> None:
        self.target, self.tolerance, self.rng = target, tolerance, rng
        self.state, self.metric, step_size, self._scouts = start
        self.count, self.centre = len(self.state.points), self.state.points.mean(0)
        self.pace = Pace(step_size, np.pi / 2, tuning.WARM_UP[0], tuning.ACCEPTANCE, False)
        self.work = 0
        numbers = np.clip(4 * target.density.dimension / tolerance**2, *tuning.KEPT_NUMBERS)
        self._room = max(numbers / self.state.points.size, 16)
        self._warm_up()

    @property
    def steps(self) -> float:
        """The mean number of leapfrog steps in a trajectory."""
        return min(self.pace.time / self.pace.step_size, self.pace.most_steps)

    def change(self, **fields: Any) -> None:
        """Set these fields of the `pace`."""
        self.pace = self.pace._replace(**fields)

    def _advance(self, length: int, tunes: bool = False) -> list[np.ndarray]:
        """The records of `advance`, for `length` transitions or, unless it `tunes`, fewer."""
        target, rows = self.target, int(self.count * (self.steps + 1))
        slots = int(min(tuning.LAUNCH_LENGTH, self._room))
        if not tunes:
            length = min(length, slots, target.launch_length(self.count, self.steps + 1))
        # NumPy's numbers are arguments of a device's program, and Python's integers are not.
        pace, schedule = Pace._make(map(np.array, self.pace)), map(np.array, (tunes, length))
        arguments = self.state, target.fixed(self.metric), pace, *schedule, slots
        state, pace, work, records = target.launch(advance, self.rng, rows * length, *arguments)
        self.state, self.pace = state, Pace(*(np.asarray(x).item() for x in pace))
        self.work += int(work + length * target.steps_of_jump)
        return [x[:length] for x in records]

    def _warm_up(self) -> None:
        """Adapt to ever longer runs. Trajectories stay short while the metric is poor."""
        scouts = self.target.aligned(self.target.of(self._scouts))
        self.target.simplify(self.rng.choice(scouts, (4, self.count)))
        self._tune_step()
        for length, steps in zip(tuning.WARM_UP, (*tuning.WARM_UP[1:], tuning.MAX_STEPS)):
            draws = self.run(length)
            self.change(most_steps=steps)
            self.adapt(draws)
            if length == tuning.WARM_UP[0]:
                self._recall_scouts()

    def _recall_scouts(self) -> None:
        """Give a quarter of the chains to the scouts that the fitted metric shows to be far off."""
        scouts = self.target.aligned(self.target.of(self._scouts))
        pool = np.concatenate([self.state.points, scouts[np.isfinite(self.target.value(scouts))]])
        white = self.metric.whiten(pool)
        kept = far_apart(white[: self.count], 3 * self.count // 4)
        self.state = State.at(pool[far_apart(white, self.count, kept)], self.target)

    def split(self, valley: Valley) -> Iterator["Chains"]:
        """As many chains for each side of `valley`, which start from those that are there."""
        for sign in 1, -1:
            target = self.target.within(
                Valley(sign * valley.normal, sign * valley.level, valley.frame)
            )
            points = self.state.points[target.is_within(self.state.points)]
            state = State.at(np.resize(points, self.state.points.shape), target)
            yield Chains(
                target,
                Start(state, self.metric, self.pace.step_size, self._scouts),
                self.tolerance,
                self.rng,
            )

    def run(self, length: int, earlier: Draws | None = None) -> Draws:
        """So many transitions of every chain, after any `earlier` ones, thinned to fit memory."""
        transitions, divergences, repeats, retried = earlier[2:] if earlier else (0, 0, 0, 0)
        before, diverged = transitions // self.count, [np.zeros(self.count, bool)]
        share, parts = min(self._room / (before + length), 1), []
        if earlier:
            count = len(earlier.scores)
            kept = np.linspace(0, count - 1, min(round(share * before), count)).astype(int)
            parts.append((earlier.scores[kept], earlier.values[kept]))
        is_kept = np.diff((share * np.arange(length + 1)).astype(int)) > 0
        while (done := len(diverged) - 1) < length:
            scores, values, flags, retries = self._advance(length - done)
            own = is_kept[done : done + len(flags)]
            parts.append((scores[own], values[own]))
            diverged, retried = [*diverged, *flags], retried + int(retries.sum())
        scores, values, flags = *map(np.concatenate, zip(*parts)), np.array(diverged)
        counts = divergences + int(flags.sum()), repeats + int((flags[1:] & flags[:-1]).sum())
        return Draws(scores, values, transitions + length * self.count, *counts, retried)

    def adapt(self, draws: Draws) -> None:
        """Fit the coordinates, the metric, the step and the length of trajectories to `draws`.

        Chains that have strayed are replaced by copies of others.
        """
        target, dimension = self.target, draws.scores.shape[2]
        if draws.transitions >= tuning.WARM_UP[-1] * self.count and self.diverge_in(draws):
            self.shorten_steps()
        wanted = max(tuning.METRIC_DRAWS, 4 * dimension * (dimension < 1000), 12 * self.count)
        every = -(-draws.values.size // wanted)
        scores, values = (x[(len(x) - 1) % every :: every] for x in draws[:2])
        stray = are_strays(State(scores, values, self._forces(scores)), target, self.metric.scales)
        others = self.rng.choice(np.flatnonzero(~stray), self.count)
        chosen = np.where(stray, others, np.arange(self.count))
        target.choose_frame(scores[:, chosen], values[:, chosen])
        scores = target.aligned(scores[:, chosen])
        if target.has_funnels:
            scores = target.refit(scores)
        # A force that lacks a rare branch would make chains diverge at any step size.
        is_exact = self.pace.acceptance >= tuning.MAX_ACCEPTANCE or len(scores) < 2
        target.simplify(None if is_exact else scores[:: max(len(scores) // 4, 1)])
        self.state, self.centre = State.at(scores[-1], target), scores.mean((0, 1))
        forces = self._forces(scores)
        if target.is_walled:  # no force shows how a wall narrows the density
            forces = forces - finite((scores - self.centre) / (3 * scores.var((0, 1))))
        self.metric = self.metric.refitted(as_rows(scores), as_rows(forces))
        # A quarter of a period of the widest coordinate, unless that is the gap between two modes.
        white = self.metric.whiten(scores - self.centre)
        widths = np.minimum(white.std((0, 1)), 3 * np.sqrt(white.var(0).mean(0)))
        self.change(time=np.pi / 2 * max(widths.max(), 1))
        target.round_force(self.state.points, self.metric)
        self._tune_step()

    def diverge_in(self, draws: Draws) -> bool:
        """Whether `draws` diverged too often, and shorter steps are still to be tried."""
        is_biased = draws.bias > tuning.MAX_BIAS * self.tolerance
        # All chains wait for the retry of one.
        is_costly = draws.retried * self.count > tuning.MAX_RETRIED * draws.transitions
        if is_costly and self.pace.acceptance == tuning.ACCEPTANCE:
            return True
        return is_biased and self.pace.acceptance < tuning.MAX_ACCEPTANCE

    def shorten_steps(self) -> None:
        """The remedy for divergences. Rejections go with step²."""
        acceptance = min(1 - (1 - self.pace.acceptance) / 2.5, tuning.MAX_ACCEPTANCE)
        self.change(acceptance=acceptance, step_size=self.pace.step_size / 2.5**0.5)

    def _forces(self, scores: np.ndarray) -> np.ndarray:
        batches = [as_rows(scores)] if self.target.on_device else scores
        return finite(np.array([self.target.force(x) for x in batches]).reshape(scores.shape))

    def _tune_step(self) -> None:
        self.change(holds_labels=False)
        visited = [self.state.points, *self._advance(tuning.STEP_TRIALS, tunes=True)[0]]
        # Components that lie apart keep their labels, and to overlapping ones they matter little.
        least, most = tuning.SWITCHES
        self.change(holds_labels=bool(least < self.target.switches(np.array(visited)) < most))
