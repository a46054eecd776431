"""From points scattered over the prior to the typical set of the posterior."""

from typing import NamedTuple

from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.particles.modes import scatter
from aeppl_sigma.inference.sampler.hmc import State, transition
from aeppl_sigma.inference.sampler.metric import Metric

import numpy as np

_SCOUTS, _CANDIDATES = 64, 3
"""So many chains look for modes, each from the best of so many points."""

_SEARCHES = 8
"""How often points are scattered, ever wider, before the density is taken to be zero."""

_ROUNDS, _LENGTH, _MAX_STEPS = 50, 6, 8
"""At most so many rounds of so many transitions, each of at most so many leapfrog steps."""

_NEGLIGIBLE = 12
"""A mode is given up if its log mass is this much below the best, beyond that estimate's noise."""


class Start(NamedTuple):
    """Where the chains have arrived, and a first metric and step size for them all."""

    state: State
    metric: Metric
    step_size: float


def find_start(density: Density, count: int, rng: np.random.Generator) -> Start | None:
    """Run scouts until their density stops rising, and keep the `count` that are farthest apart.

    Each has scales and a step of its own, as each is somewhere else. None if no point had any
    density.
    """
    centre, spread = density.prior()
    if (state := _scattered(density, centre, spread, _SCOUTS, rng)) is None:
        return None
    scales = 1 / np.sqrt(np.abs(state.gradients) + 1 / np.minimum(spread, 3) ** 2)
    sizes, noise = np.full(_SCOUTS, 0.2), np.sqrt(density.dimension) + 2
    for _ in range(_ROUNDS):
        states, metric = [state], Metric.diagonal(scales)
        for _ in range(_LENGTH):
            steps = int(np.clip(1.5 / np.median(sizes), 2, _MAX_STEPS))
            arguments = density.value_and_gradient, metric, sizes, steps, rng
            state, (acceptance, _) = transition(state, *arguments, sure_gain=2 * noise)
            sizes = sizes * np.where(acceptance > 0.01, np.exp(1.5 * (acceptance - 0.6)), 0.25)
            states.append(state)
        points, values, gradients = map(np.array, zip(*states))
        change = np.log(np.sqrt(points.std(0) / gradients.std(0)) / scales)
        change = np.where(np.isfinite(change), change, 0)
        change -= np.clip(change, -0.5, 0.5)  # so much is noise
        scales = scales * np.exp(change)
        sizes = np.minimum(sizes / np.exp(change.mean(1)), 2)
        if np.quantile(values[-1] - values[0], 0.75) < noise and np.abs(change).mean() < 0.1:
            break
    scales = np.exp(np.median(np.log(scales), 0))
    kept = np.flatnonzero(~are_strays(values, gradients, scales))
    kept = kept[_far_apart(points.mean(0)[kept] / scales, count)]
    state = State(*(x[kept] for x in state))
    return Start(state, Metric.diagonal(scales), float(np.median(sizes[kept])))


def are_strays(values: np.ndarray, gradients: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Which chains are in a mode of negligible mass, by their draws ``(draws, chains, ...)``."""
    # Laplace's estimate, with the mean square of the gradient for the curvature.
    curvatures = np.maximum((gradients**2).mean(0), 0.1 / scales**2)
    masses = values.mean(0) - np.log(curvatures).sum(1) / 2
    return masses < masses.max() - _NEGLIGIBLE - 10 * np.sqrt(len(scales) / len(values))


def _far_apart(points: np.ndarray, count: int) -> np.ndarray:
    """The positions of `count` points, each the farthest from those before. They may repeat."""
    chosen, distances = [0], np.full(len(points), np.inf)
    while len(chosen) < min(count, len(points)):
        distances = np.minimum(distances, np.abs(points - points[chosen[-1]]).max(1))
        chosen.append(int(distances.argmax()))
    return np.resize(chosen, count)


def _scattered(
    density: Density, centre: np.ndarray, spread: np.ndarray, count: int, rng: np.random.Generator
) -> State | None:
    """A point for each chain. Under a vague prior, one near zero is often the saner."""
    for attempt in range(_SEARCHES):
        reach = np.minimum(spread, 3) * 3.0 ** max(attempt - 2, 0)
        total = count * _CANDIDATES << min(attempt, 3)
        points = scatter(np, centre, reach, total, rng)
        points[::3] -= np.clip(centre, -3 * spread, 3 * spread)
        state = State.at(points, density.value_and_gradient)
        values = np.where(np.isfinite(state.values + state.gradients.sum(1)), state.values, -np.inf)
        best = values.reshape(count, -1).argmax(1) + np.arange(count) * (total // count)
        best = best[values[best] > -np.inf]
        if len(best) >= (count // 2 if attempt < 3 else 1):
            return State(*(x[np.resize(best, count)] for x in state))
    return None
