"""One transition of microcanonical Hamiltonian Monte Carlo, for many chains in step.

A chain moves at a fixed speed, and the gradient only turns it, so no steep place can fling it away
(Robnik, Cohn-Gordon and Seljak, arXiv 2503.01707). A Metropolis test of the exact density at the
end of a trajectory keeps the chains valid under any force.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

from aeppl_sigma.inference.density.backends import Backend
from aeppl_sigma.inference.sampler import tuning
from aeppl_sigma.inference.sampler.loops import Loops
from aeppl_sigma.inference.sampler.metric import Metric
from aeppl_sigma.inference.sampler.scores import Scores
from aeppl_sigma.ops.arrays import arrays_of

import aesara.tensor as at
import numpy as np

_IDLE_DIMENSIONS = 8
"""The velocity has so many further entries that feel no force: on a line, it could not turn."""


class Target(Protocol):
    """A density on rows of points."""

    def value(self, points: np.ndarray, /) -> np.ndarray:
        """Its log."""

    def force(self, points: np.ndarray, /) -> np.ndarray:
        """The gradient of its log, or something near that."""


class State(NamedTuple):
    """Each chain's point ``(chains, dimension)``, with its log density and the force there."""

    points: np.ndarray
    values: np.ndarray
    gradients: np.ndarray

    @classmethod
    def at(cls, points: np.ndarray, target: Target) -> "State":
        return cls(points, target.value(points), target.force(points))

    def where(self, chosen: np.ndarray, other: "State") -> "State":
        """This state in the `chosen` chains, and `other` in the rest."""
        where = arrays_of(chosen).xp.where
        return State(*(where(chosen, a.T, b.T).T for a, b in zip(self, other)))


class Outcome(NamedTuple):
    """For each chain: its probability of accepting, and what went wrong with its trajectory.

    One that `diverged` needs shorter steps. One that is `blocked` met a constraint or a jump of the
    density, where they would not help. One that was `retried` diverged at its first try.
    """

    acceptance: np.ndarray
    diverged: np.ndarray
    blocked: np.ndarray
    retried: Any = False


@cache
def _leapfrog(backend: Backend, is_diagonal: bool) -> Any:
    """The program that turns the velocity for one time, and then moves the point for another.

    It also keeps up the energy that the turns took, and the largest square of their strengths:
    of all, and of the first, which takes half the time.
    """
    x, velocity, force, variances, *factors = (at.dmatrix() for _ in range(6 - 2 * is_diagonal))
    (turning, moving, spent, hardest, first), size = (at.dvector() for _ in range(5)), at.dscalar()
    pull = variances * force + (force.dot(factors[0]).dot(factors[1]) if factors else 0)
    length = at.sqrt((force * pull).sum(1) * size)
    is_felt = (length > 0) & (length < np.inf)
    strength, cosine = turning * length / (size - 1), (force * velocity).sum(1) / length
    decay, rest = at.exp(-strength), -at.expm1(-strength)
    norm = 1 + cosine + (1 - cosine) * decay**2
    kept, added = 2 * decay / norm, rest * (1 + decay + cosine * rest) * size / (norm * length)
    turned = kept[:, None] * velocity + added[:, None] * pull
    turned = at.switch(is_felt[:, None], turned, velocity)
    energy = (size - 1) * (strength + at.log(norm / 2))
    energy, kick = (at.switch(is_felt, y, 0) for y in (energy, size * strength**2))
    inputs = [x, velocity, spent, hardest, first, force, turning, moving, variances, size, *factors]
    outputs = [x + moving[:, None] * turned, turned, spent + energy, at.maximum(hardest, kick)]
    return backend.compile(inputs, [*outputs, at.switch(turning < moving, kick, first)])


def transition(
    state: State,
    target: Target,
    metric: Metric,
    step_sizes: np.ndarray,
    steps: Any,
    loops: Loops,
    is_progress: Callable[[State, State], np.ndarray] | None = None,
    retries: Any = False,
) -> tuple[State, Outcome]:
    """So many leapfrog `steps` from fresh velocities, and a Metropolis test of where they end.

    A trajectory whose ends `is_progress` approves skips the test, which is for leaving a bad start.

    With `retries`, one that diverges is run again with shorter steps, and has diverged only if that
    does too. This is delayed rejection (Modi, Barnett and Carpenter, arXiv 2110.00610): the second
    end is taken only if the way back from it would also have needed a retry.
    """
    xp, put, (count, dimension) = loops.xp, arrays_of(state.points).put, state.points.shape
    if jump := getattr(target, "jump", None):  # it has finite latents
        state, metric = jump(state, target, metric, loops)
    follow = partial(_trajectory, target, metric, steps, loops)
    noise = loops.normal((count, dimension + _IDLE_DIMENSIONS))
    speeds = xp.sqrt(xp.einsum("ij,ij->i", noise, noise) / noise.shape[1])
    velocity = metric.colour(noise[:, :dimension] / speeds[:, None])
    end, _, (acceptance, diverged, blocked, _) = follow(state, velocity, step_sizes)
    if is_progress:
        acceptance = xp.where(xp.isfinite(end.values) & is_progress(state, end), 1, acceptance)
    found = end.where(loops.uniform((count,)) < acceptance, state)

    def retry(_: Any) -> tuple[State, np.ndarray]:
        rows = loops.rows(diverged)
        sizes, start, needed = step_sizes[rows], State(*(x[rows] for x in state)), diverged[rows]
        shorter = sizes / tuning.RETRY ** xp.floor(1 + 1.1 * loops.exponential(sizes.shape))
        end, last, second = follow(start, velocity[rows], shorter)
        taken = needed & (loops.uniform(sizes.shape) < second.acceptance)
        taken = loops.only_if(taken.any(), lambda x: x & follow(end, -last, sizes)[2][1], taken)
        end = end.where(taken, State(*(x[rows] for x in found)))
        end = State(*(put(x, rows, new) for x, new in zip(found, end)))
        return end, put(diverged, rows, needed & second.diverged)

    retried = retries & diverged
    if retries is not False:
        found, diverged = loops.only_if(retried.any(), retry, (found, diverged))
    return found, Outcome(acceptance, diverged, blocked, retried)


def _trajectory(
    target: Target,
    metric: Metric,
    steps: Any,
    loops: Loops,
    state: State,
    velocity: np.ndarray,
    step_sizes: np.ndarray,
) -> tuple[State, np.ndarray, Outcome]:
    """Where it ends, and with what velocity."""
    xp, factors = loops.xp, metric.factors() if metric.stretch.size else ()
    leapfrog, zeros = _leapfrog(loops.backend, not factors), xp.zeros(len(velocity))
    size = np.float64(velocity.shape[1] + _IDLE_DIMENSIONS)
    motion = [state.points, velocity, zeros, zeros, zeros, state.gradients, step_sizes / 2]
    fixed = [step_sizes, xp.atleast_2d(metric.scales**2), size, *factors]

    def step(call: Callable, force: Callable, *arrays: Any) -> list[Any]:
        moved = call(leapfrog, *arrays)
        return [*moved, force(moved[0]), arrays[len(motion)]]

    plain = partial(step, lambda function, *arrays: function(*arrays), target.force)
    arrays, by_row = [*motion, *fixed], len(motion) + metric.scales.ndim
    replayed = isinstance(target, Scores) and target.replayed(None, step, steps, arrays, by_row)
    motion = replayed or loops.repeat(steps, lambda _, own: plain(*own, *fixed), motion)
    end, first = State(motion[0], target.value(motion[0]), motion[5]), motion[4]
    _, velocity, energy, hardest, _ = leapfrog(*motion[:-1], step_sizes / 2, *fixed)
    error, inside = energy + state.values - end.values, xp.isfinite(end.values)
    # The hardest kick bounds the error that leapfrog makes on a smooth density.
    is_calm = hardest < 16 * first + tuning.DIVERGENCE
    blocked = xp.where(inside, error > 4 * hardest, is_calm)
    diverged = ~blocked & ~(inside & (error < tuning.DIVERGENCE))
    acceptance = xp.where(inside & ~diverged, xp.exp(xp.minimum(-error, 0)), 0)
    return end, velocity, Outcome(acceptance, diverged, blocked)
