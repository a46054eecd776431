"""One transition of Hamiltonian Monte Carlo, for many chains in step."""

from collections.abc import Callable
from typing import NamedTuple

from aeppl_sigma.inference.sampler import tuning
from aeppl_sigma.inference.sampler.metric import Metric

import numpy as np

LogDensity = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From rows of points to their log densities and gradients."""


class State(NamedTuple):
    """Each chain's point ``(chains, dimension)``, with its log density and gradient."""

    points: np.ndarray
    values: np.ndarray
    gradients: np.ndarray

    @classmethod
    def at(cls, points: np.ndarray, log_density: LogDensity) -> "State":
        """The state at `points`. Any force keeps the chains valid, so an undefined one is zero."""
        values, gradients = log_density(points)
        if not np.isfinite(gradients.sum()):
            gradients = np.where(np.isfinite(gradients), gradients, 0)
        return cls(points, values, gradients)

    def where(self, chosen: np.ndarray, other: "State") -> "State":
        """This state in the `chosen` chains, and `other` in the rest."""
        return State(*(np.where(chosen, a.T, b.T).T for a, b in zip(self, other)))


class Outcome(NamedTuple):
    """For each chain: its probability of accepting, and what went wrong with its trajectory.

    One that `diverged` needs shorter steps. One that is `blocked` met a constraint or a jump of the
    density, where they would not help.
    """

    acceptance: np.ndarray
    diverged: np.ndarray
    blocked: np.ndarray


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

    A trajectory that leaves the support is rejected. One that gains more than `sure_gain` in log
    density is always accepted, which is for leaving a bad start.
    """
    noise, size = rng.standard_normal(state.points.shape), step_sizes[:, None]
    energy = (noise * noise).sum(1) / 2 - state.values
    end, momentum = state, metric.momentum(noise)
    velocity, kick = metric.velocity(momentum), size / 2 * state.gradients
    inside, diverged = np.ones(len(noise), bool), np.zeros(len(noise), bool)
    # The energy of the hardest kick bounds the error that leapfrog makes on a smooth density.
    hardest = np.zeros(len(noise))
    for step in range(steps + 1):
        change = metric.velocity(kick)
        momentum, velocity = momentum + kick, velocity + change
        hardest = np.maximum(hardest, np.einsum("ij,ij->i", kick, change))
        if step == steps:
            break
        last, end = end, State.at(end.points + size * velocity, log_density)
        if not (finite := np.isfinite(end.values)).all():
            error = (momentum * velocity).sum(1) / 2 - last.values - energy
            diverged |= inside & ~finite & ~(error < tuning.DIVERGENCE)
            inside &= finite
            if not inside.any():
                break
            # A chain that is out waits at its start, where no kernel takes a slow path.
            end, size = end.where(inside, state), size * inside[:, None]
            velocity = np.where(inside[:, None], velocity, 0)
        kick = (size if step < steps - 1 else size / 2) * end.gradients
    error = (momentum * velocity).sum(1) / 2 - end.values - energy
    jumped = inside & (error > 4 * hardest)
    diverged |= inside & ~jumped & ~(error < tuning.DIVERGENCE)
    acceptance = np.where(inside & ~diverged, np.exp(np.minimum(-error, 0)), 0)
    acceptance[inside & (end.values > state.values + sure_gain)] = 1
    outcome = Outcome(acceptance, diverged, jumped | (~inside & ~diverged))
    return end.where(rng.random(len(noise)) < acceptance, state), outcome
