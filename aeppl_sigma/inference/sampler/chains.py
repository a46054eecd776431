"""Chains that adapt their coordinates, their metric, their step and their path to the posterior."""

from typing import NamedTuple

from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.sampler import tuning
from aeppl_sigma.inference.sampler.hmc import Outcome, State, transition
from aeppl_sigma.inference.sampler.rescaled import Rescaled
from aeppl_sigma.inference.sampler.start import Start, are_strays

import numpy as np


class Draws(NamedTuple):
    """The states of a run, each ``(draws, chains, ...)``, and its counts over all chains."""

    scores: np.ndarray
    values: np.ndarray
    gradients: np.ndarray
    transitions: int = 0
    divergences: int = 0


class Chains:
    """Some chains, which run in step as the rows of a density.

    Attributes
    ----------
    time
        The mean length of a trajectory, in whitened units.
    acceptance
        The mean probability of accepting that the step size aims at.
    centre
        The mean of the draws that the metric was fitted to.
    work
        The leapfrog steps so far.
    """

    def __init__(
        self, density: Density, start: Start, tolerance: float, rng: np.random.Generator
    ) -> None:
        self.log_density, self.rng = Rescaled(density), rng
        self.state, self.metric, self.step_size = start
        self.count, self.centre = len(self.state.points), self.state.points.mean(0)
        self.time, self.acceptance, self.work = np.pi / 2, tuning.ACCEPTANCE, 0
        numbers = np.clip(4 * density.dimension / tolerance**2, *tuning.KEPT_NUMBERS)
        self._room = max(numbers / self.state.points.size, 16)

    @property
    def steps(self) -> float:
        """The mean number of leapfrog steps in a trajectory."""
        return min(self.time / self.step_size, tuning.MAX_STEPS)

    def _move(self) -> Outcome:
        """Random lengths avoid cycles, and the odd short step gets a chain out of a tight place."""
        reach = self.steps * self.rng.uniform(0.5, 1.5)
        steps = int(np.ceil(reach))
        shares = np.exp(0.15 - 0.25 * self.rng.exponential(size=self.count))
        sizes = self.step_size * shares * min(1.25 * reach / steps, 1)
        sizes[self.rng.random(self.count) < 0.1] /= 4
        self.state, outcome = transition(
            self.state, self.log_density, self.metric, sizes, steps, self.rng
        )
        self.work += steps + 1
        return outcome

    def tune_step(self) -> None:
        """Bring the probability of accepting to `acceptance`, and shorten blocked trajectories."""
        for trial in range(tuning.STEP_TRIALS):
            acceptance, _, blocked = self._move()
            if ((1 - acceptance) * blocked).mean() > tuning.MAX_BLOCKED:
                self.time /= 2
            elif not blocked.all():
                ratio = (1 - self.acceptance) / max(1 - acceptance[~blocked].mean(), 1e-3)
                self.step_size *= np.clip(ratio, 0.2, 4) ** (0.5 / (1 + trial / 3))
            self.step_size = min(self.step_size, self.time, 1.2)

    def run(self, length: int, earlier: Draws | None = None) -> Draws:
        """So many transitions of every chain, after any `earlier` ones, thinned to fit memory."""
        states, (transitions, divergences) = [], earlier[3:] if earlier else (0, 0)
        before = transitions // self.count
        share = min(self._room / (before + length), 1)
        if earlier:
            count = len(earlier.scores)
            kept = np.linspace(0, count - 1, min(round(share * before), count)).astype(int)
            states = [State(*(x[i] for x in earlier[:3])) for i in kept]
        for done in range(length):
            divergences += int(self._move().diverged.sum())
            if int(share * (done + 1)) > int(share * done):
                states.append(self.state)
        scores, values, gradients = map(np.array, zip(*states))
        return Draws(scores, values, gradients, transitions + length * self.count, divergences)

    def adapt(self, draws: Draws) -> None:
        """Fit the coordinates, the metric, the length of trajectories and the step to `draws`.

        Chains that have strayed are replaced by copies of others.
        """
        stray = are_strays(State(*draws[:3]), self.log_density, self.metric.scales)
        others = self.rng.choice(np.flatnonzero(~stray), self.count)
        self.state = State(*(x[others] for x in self.state)).where(stray, self.state)
        log_density, dimension = self.log_density, draws.scores.shape[2]
        scores, gradients = (
            x[:, ~stray].reshape(-1, dimension) for x in (draws.scores, draws.gradients)
        )
        if log_density.is_adaptive:
            points, current = log_density.points(scores), log_density.points(self.state.points)
            log_density.refit(points, stretch=draws.transitions >= tuning.WARM_UP[-1] * self.count)
            self.state = log_density.state_at(current)
            scores, _, gradients = log_density.state_at(points)
        self.centre, self.metric = scores.mean(0), self.metric.refitted(scores, gradients)
        # A quarter of a period of the widest coordinate, unless that is the gap between two modes.
        white = self.metric.whiten(scores).reshape(len(draws.scores), -1, dimension)
        widths = np.minimum(white.std((0, 1)), 3 * np.sqrt(white.var(0).mean(0)))
        self.time = np.pi / 2 * max(widths.max(), 1)
        self.tune_step()
