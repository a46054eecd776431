"""One transition of Hamiltonian Monte Carlo, for many chains in step."""

from collections.abc import Callable
from typing import NamedTuple

from aeppl_sigma.inference.sampler.metric import Metric

import numpy as np

LogDensity = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From rows of points to their log densities and gradients."""

_DIVERGENCE = 100
"""A trajectory has diverged once its energy is off by more than this."""


class State(NamedTuple):
    """Each chain's point ``(chains, dimension)``, with its log density and gradient."""

    points: np.ndarray
    values: np.ndarray
    gradients: np.ndarray

    @classmethod
    def at(cls, points: np.ndarray, log_density: LogDensity) -> "State":
        """The state at `points`."""
        return cls(points, *log_density(points))

    def where(self, chosen: np.ndarray, other: "State") -> "State":
        """This state in the `chosen` chains, and `other` in the rest."""
        return State(*(np.where(chosen, a.T, b.T).T for a, b in zip(self, other)))


class Outcome(NamedTuple):
    """For each chain: its probability of accepting, and whether its trajectory diverged."""

    acceptance: np.ndarray
    diverged: np.ndarray


def transition(
    state: State,
    log_density: LogDensity,
    metric: Metric,
    step_sizes: np.ndarray,
    steps: int,
    rng: np.random.Generator,
    sure_gain: float = np.inf,
) -> tuple[State, Outcome]:
    """So many leapfrog `steps` from fresh momenta, and a Metropolis test of where they end.

    A trajectory that leaves the support is rejected. It counts as divergent only if its energy was
    already off, so that a plain constraint is not taken for a numerical failure. One that gains
    more than `sure_gain` in log density is always accepted, which is for leaving a bad start.
    """
    noise, size = rng.standard_normal(state.points.shape), step_sizes[:, None]
    energy = (noise * noise).sum(1) / 2 - state.values
    x, momentum = state.points, metric.momentum(noise) + size / 2 * state.gradients
    alive, diverged, last = np.ones(len(x), bool), np.zeros(len(x), bool), state.values
    for step in range(steps):
        velocity = metric.velocity(momentum)
        x = x + size * velocity
        values, gradients = log_density(x)
        if not (sound := np.isfinite(values + gradients.sum(1))).all():
            kinetic = (momentum * velocity).sum(1) / 2
            diverged |= alive & ~sound & ~(kinetic - last - energy < _DIVERGENCE)
            alive &= sound
            if not alive.any():
                return state, Outcome(np.zeros(len(x)), diverged)
            # A chain that is out waits at its start, where no kernel takes a slow path.
            size, x = size * alive[:, None], np.where(alive[:, None], x, state.points)
            momentum, gradients = (np.where(alive[:, None], y, 0) for y in (momentum, gradients))
        momentum, last = momentum + (size if step < steps - 1 else size / 2) * gradients, values
    error = (momentum * metric.velocity(momentum)).sum(1) / 2 - values - energy
    diverged |= alive & ~(error < _DIVERGENCE)
    acceptance = np.where(alive & ~diverged, np.exp(np.minimum(-error, 0)), 0)
    acceptance[alive & (values > state.values + sure_gain)] = 1
    accepted = rng.random(len(x)) < acceptance
    return State(x, values, gradients).where(accepted, state), Outcome(acceptance, diverged)
