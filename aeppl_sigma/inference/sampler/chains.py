"""Chains that adapt their coordinates, their metric, their step and their path to the posterior."""

from typing import NamedTuple

from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.sampler.hmc import Outcome, State, transition
from aeppl_sigma.inference.sampler.rescaled import Rescaled
from aeppl_sigma.inference.sampler.start import Start, are_strays

import numpy as np

_STEP_TRIALS = 8
"""The transitions that find the step size for a new metric."""

_SETTLED = 32
"""Shorter rounds leave the scales too far from their posterior for powers to be fitted."""

_MAX_STEPS = 512
"""The most leapfrog steps in a trajectory."""

_MAX_NUMBERS = 1e7
"""A round keeps at most so many coordinates of draws, and thins them out to that."""


class Draws(NamedTuple):
    """What a round leaves: `scores` and `gradients` are ``(draws, chains, dimension)``."""

    scores: np.ndarray
    values: np.ndarray
    gradients: np.ndarray
    transitions: int
    divergences: int

    def followed_by(self, later: "Draws") -> "Draws":
        """These draws and `later` ones, thinned out if they are too many."""
        every = int((self.scores.size + later.scores.size) // _MAX_NUMBERS) + 1
        arrays = (np.concatenate([a[::every], b[::every]]) for a, b in zip(self[:3], later[:3]))
        return Draws(*arrays, *(a + b for a, b in zip(self[3:], later[3:])))


class Chains:
    """Some chains, which run in step as the rows of a density.

    Attributes
    ----------
    time
        The mean length of a trajectory, in whitened units.
    acceptance
        The mean probability of accepting that the step size aims at.
    """

    def __init__(self, density: Density, start: Start, rng: np.random.Generator) -> None:
        self.log_density, self.rng = Rescaled(density), rng
        self.state, self.metric, self.step_size = start
        self.count, self.time, self.acceptance = len(start.state.values), np.pi / 2, 0.8

    def _move(self) -> Outcome:
        """Random lengths avoid cycles, and the odd short step gets a chain out of a tight place."""
        steps = np.ceil(min(self.time / self.step_size, _MAX_STEPS) * self.rng.uniform(0.5, 1.5))
        shares = np.exp(0.15 - 0.25 * self.rng.exponential(size=self.count))
        shares[self.rng.random(self.count) < 0.1] /= 4
        self.state, outcome = transition(
            self.state, self.log_density, self.metric, self.step_size * shares, int(steps), self.rng
        )
        return outcome

    def tune_step(self) -> None:
        """Bring the mean probability of accepting to `acceptance`."""
        allowed = 1 - self.acceptance
        for trial in range(_STEP_TRIALS):
            outcome = self._move()
            # A trajectory that meets a constraint says nothing about the step, unless all do.
            counted = (outcome.acceptance > 0) | outcome.diverged
            rejected = 1 - outcome.acceptance[counted].mean() if counted.mean() > 0.3 else 1
            factor = np.clip(allowed / max(rejected, 1e-3), 0.2, 4) ** (0.5 / (1 + trial / 3))
            self.step_size = min(self.step_size * factor, 1.2)

    def run(self, length: int) -> Draws:
        """So many transitions of every chain."""
        every = int(length * self.state.points.size // _MAX_NUMBERS) + 1
        states, divergences = [], 0
        for _ in range(-(-length // every)):
            divergences += sum(self._move().diverged.sum() for _ in range(every))
            states.append(self.state)
        scores, values, gradients = map(np.array, zip(*states))
        return Draws(scores, values, gradients, len(states) * every * self.count, int(divergences))

    def adapt(self, draws: Draws) -> None:
        """Fit the coordinates, the metric, the length of trajectories and the step to `draws`.

        Chains that have strayed are replaced by copies of others.
        """
        stray = are_strays(draws.values, draws.gradients, self.metric.scales)
        others = self.rng.choice(np.flatnonzero(~stray), self.count)
        self.state = State(*(x[others] for x in self.state)).where(stray, self.state)
        log_density, dimension = self.log_density, draws.scores.shape[2]
        scores, gradients = (
            x[:, ~stray].reshape(-1, dimension) for x in (draws.scores, draws.gradients)
        )
        if log_density.is_adaptive:
            points, current = log_density.points(scores), log_density.points(self.state.points)
            log_density.refit(points, stretch=draws.transitions >= _SETTLED * self.count)
            self.state = log_density.state_at(current)
            scores, _, gradients = log_density.state_at(points)
        self.metric = self.metric.refitted(scores, gradients)
        # A quarter of a period of the widest coordinate that the metric leaves.
        self.time = np.pi / 2 * max(self.metric.whiten(scores).std(0).max(), 1)
        self.tune_step()
