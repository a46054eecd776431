"""From points scattered over the prior to the typical set of the posterior."""

from typing import NamedTuple

from aeppl_sigma.backend.gradients import NoDerivative
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.estimates.weighted import WeightedRows
from aeppl_sigma.inference.particles.modes import scatter
from aeppl_sigma.inference.sampler import tuning
from aeppl_sigma.inference.sampler.hmc import LogDensity, State, transition
from aeppl_sigma.inference.sampler.metric import Metric

import numpy as np


class Start(NamedTuple):
    """Where the chains have arrived, and a first metric and step size for them all."""

    state: State
    metric: Metric
    step_size: float


def find_start(
    density: Density, hints: WeightedRows | None, rng: np.random.Generator
) -> Start | None:
    """Run scouts until their density stops rising, and keep those that are farthest apart.

    Each has scales and a step of its own, as each is somewhere else. Some leave from the heaviest
    of the `hints`. None if no point had any density.
    """
    is_cheap, (centre, spread) = density.layout.cells < tuning.CHEAP_CELLS, density.prior()
    is_small = is_cheap and density.dimension <= tuning.CHEAP_DIMENSIONS
    scouts = tuning.CHEAP_SCOUTS if is_small else tuning.SCOUTS
    if (state := _scattered(density, centre, spread, scouts, hints, rng)) is None:
        return None
    if np.isnan(density.value_and_gradient(state.points)[1]).mean() > 0.5:
        raise NoDerivative(
            "The density's gradient is NaN, as that of a root is at 0. Use Lattice()."
        )
    scales = 1 / np.sqrt(np.abs(state.gradients) + 1 / np.minimum(spread, 3) ** 2)
    sizes, noise = np.full(scouts, 0.2), np.sqrt(density.dimension) + 2
    for _ in range(tuning.SCOUT_ROUNDS):
        states, metric = [state], Metric.diagonal(scales)
        for _ in range(tuning.SCOUT_LENGTH):
            steps = int(np.clip(1.5 / np.median(sizes), 2, tuning.SCOUT_STEPS))
            arguments = density.value_and_gradient, metric, sizes, steps, rng
            state, (acceptance, *_) = transition(state, *arguments, sure_gain=2 * noise)
            sizes = sizes * np.where(acceptance > 0.01, np.exp(1.5 * (acceptance - 0.6)), 0.25)
            states.append(state)
        points, values, gradients = draws = State(*map(np.array, zip(*states)))
        change = np.log(np.sqrt(points.std(0) / gradients.std(0)) / scales)
        change = np.where(np.isfinite(change), change, 0)
        change -= np.clip(change, -0.5, 0.5)  # so much is noise
        scales = scales * np.exp(change)
        sizes = np.minimum(sizes / np.exp(change.mean(1)), 2)
        if np.quantile(values[-1] - values[0], 0.75) < noise and np.abs(change).mean() < 0.1:
            break
    scales = np.exp(np.median(np.log(scales), 0))
    kept = np.flatnonzero(~are_strays(draws, density.value_and_gradient, scales))
    count = tuning.CHEAP_CHAINS if is_cheap else tuning.CHAINS
    kept = kept[_far_apart(points.mean(0)[kept] / scales, count)]
    state = State(*(x[kept] for x in state))
    return Start(state, Metric.diagonal(scales), float(np.median(sizes[kept])))


def are_strays(draws: State, log_density: LogDensity, scales: np.ndarray) -> np.ndarray:
    """Which chains are in a mode of negligible mass, by their `draws` ``(draws, chains, ...)``."""
    # Laplace's estimate, with the mean square of the gradient for the curvature.
    curvatures = np.maximum((draws.gradients**2).mean(0), 0.1 / scales**2)
    masses = draws.values.mean(0) - np.log(curvatures).sum(1) / 2
    least = masses.max() - tuning.NEGLIGIBLE_MODE - 10 * np.sqrt(len(scales) / len(draws.values))
    order = np.argsort(-masses)
    doubtful = order[masses[order] < least][: tuning.HESSIANS]
    if len(doubtful) and len(scales) <= tuning.HESSIAN_DIMENSIONS:
        points = draws.points[-1, [order[0], *doubtful]]
        best, *others = (_mass_of_correlations(x, log_density, scales) for x in points)
        masses[doubtful] += np.array(others) - best
    return masses < least


def _mass_of_correlations(point: np.ndarray, log_density: LogDensity, scales: np.ndarray) -> float:
    """The log mass that Laplace's estimate gains from the whole Hessian, over its diagonal."""
    offsets = 0.01 * np.concatenate([np.diag(scales), -np.diag(scales)])
    above, below = np.split(State.at(point + offsets, log_density).gradients * scales / 0.02, 2)
    hessian = np.nan_to_num(below - above).clip(-1e100, 1e100)
    curvatures = np.abs([np.diag(hessian), np.linalg.eigvalsh((hessian + hessian.T) / 2)])
    diagonal, whole = np.log(np.maximum(curvatures, 1e-6)).sum(1)
    return (diagonal - whole) / 2


def _far_apart(points: np.ndarray, count: int) -> np.ndarray:
    """The positions of `count` points, each the farthest from those before. They may repeat."""
    chosen, distances = [0], np.full(len(points), np.inf)
    while len(chosen) < min(count, len(points)):
        distances = np.minimum(distances, np.abs(points - points[chosen[-1]]).max(1))
        chosen.append(int(distances.argmax()))
    return np.resize(chosen, count)


def _scattered(
    density: Density,
    centre: np.ndarray,
    spread: np.ndarray,
    count: int,
    hints: WeightedRows | None,
    rng: np.random.Generator,
) -> State | None:
    """A point for each scout, the best of a few. Under a vague prior, one near zero is saner."""
    for attempt in range(tuning.SCATTERS):
        reach, candidates = np.minimum(spread, 3) * 3.0 ** max(attempt - 2, 0), 3 << min(attempt, 3)
        points = scatter(np, centre, reach, count * candidates, rng)
        points[::3] -= np.clip(centre, -3 * spread, 3 * spread)
        if hints:
            hinted = slice(1, None, 4 * candidates)
            points[hinted] = hints.as_starts(density.layout, points[hinted])
        state = State.at(points, density.value_and_gradient)
        values = np.where(np.isfinite(state.values), state.values, -np.inf).reshape(count, -1)
        # The best candidates crowd into wide modes, so half of the scouts take any possible one.
        values[::2, 1] = np.where(values[::2, 1] > -np.inf, np.inf, -np.inf)
        best = (values.argmax(1) + np.arange(count) * candidates)[values.max(1) > -np.inf]
        if len(best) >= (count // 2 if attempt < 3 else 1):
            return State(*(x[np.resize(best, count)] for x in state))
    return None
