"""From points scattered over the prior to the typical set of the posterior."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from aeppl_sigma.backend.gradients import NoDerivative
from aeppl_sigma.inference.density.density import power_of_two
from aeppl_sigma.inference.estimates.weighted import WeightedRows
from aeppl_sigma.inference.particles.modes import scatter
from aeppl_sigma.inference.sampler import tuning
from aeppl_sigma.inference.sampler.hmc import State, Target, transition
from aeppl_sigma.inference.sampler.loops import Loops
from aeppl_sigma.inference.sampler.metric import Metric
from aeppl_sigma.inference.sampler.scores import Scores
from aeppl_sigma.inference.sampler.traps import escapes
from aeppl_sigma.ops.arrays import arrays_of

import numpy as np


class Start(NamedTuple):
    """Where the chains have arrived, and a first metric and step size for them all.

    `scouts` are the density's points at which any scout ended that was not given up.
    """

    state: State
    metric: Metric
    step_size: float
    scouts: np.ndarray


def find_start(
    target: Scores, hints: WeightedRows | None, rng: np.random.Generator
) -> Start | None:
    """Run scouts until their density stops rising, and keep those that are farthest apart.

    Each has scales and a step of its own, as each is somewhere else. Some leave from the heaviest
    of the `hints`. None if no point had any density.
    """
    density, (_, spread, unit) = target.density, target.prior()
    cells = density.layout.cells + tuning.CELLS_PER_COORDINATE * density.dimension
    scouts, count = next(own for most, own in tuning.SCOUTS_AND_CHAINS.items() if cells < most)
    if target.on_device:
        count = max(count, power_of_two(min(target.idle_cells / cells, tuning.DEVICE_CHAINS)))
        scouts = max(scouts, 2 * count)
    if (points := _scattered(target, scouts, hints, rng)) is None:
        return None
    if np.isnan((state := State.at(points, target)).gradients).mean() > 0.5:
        raise NoDerivative(
            "The density's gradient is NaN, as that of a root is at 0. Use Lattice()."
        )
    draws, scales, sizes = _scout(state, target, widest := np.minimum(spread, 3 * unit), rng)
    ends, order = draws.points[-1], np.argsort(draws.values[-1])
    if (others := escapes(target, ends[order[-1]], widest, scouts // 4, rng)) is not None:
        is_possible = np.isfinite(target.value(others))
        ends[order[: is_possible.sum()]] = others[is_possible]
        draws, scales, sizes = _scout(State.at(ends, target), target, widest, rng)
    points, values, _ = draws
    best = values[-1] >= np.median(values[-1])
    scales = np.exp(np.median(np.log(scales[best]), 0))
    kept = np.flatnonzero(~are_strays(draws, target, scales))
    target.choose_frame(points[:, kept], values[:, kept])
    points = target.aligned(points[:, kept])
    chosen = far_apart(points.mean(0) / scales, count)
    state, step_size = State.at(points[-1, chosen], target), np.median(sizes[kept[chosen]])
    return Start(state, Metric.diagonal(scales), min(step_size, 1.0), target.points(points[-1]))


def _scout(
    state: State, target: Scores, widest: np.ndarray, rng: np.random.Generator
) -> tuple[State, np.ndarray, np.ndarray]:
    """The last round of the scouts' draws, and the scales and the step size of each."""
    scales = np.maximum((np.abs(finite(state.gradients)) + widest**-2) ** -0.5, widest / 100)
    sizes, noise = np.full(len(scales), 0.2), np.sqrt(len(widest)) + 2
    target.simplify(np.array([state.points, state.points[::-1]]))
    for done in range(tuning.SCOUT_ROUNDS):
        rows = len(sizes) * tuning.SCOUT_LENGTH * tuning.SCOUT_STEPS[1]
        draws, sizes = target.launch(_round, rng, rows, state, scales, sizes, widest, noise)
        (points, values, gradients), state = draws, State(*(x[-1] for x in draws))
        change = finite(np.log(np.sqrt(points.std(0) / gradients.std(0)) / scales)).clip(-3, 3)
        change -= np.clip(change, -0.5, 0.5)  # so much is noise
        scales, sizes = scales * np.exp(change), sizes / np.exp(change.mean(1))
        gains = values[-1] - values[0]
        # A scout that would never reach the best at its pace goes on from where another is.
        is_lost = values[-1].max() - values[-1] > tuning.SCOUT_ROUNDS * np.maximum(gains, noise)
        if np.mean(is_lost | (gains > noise)) < 0.25 and np.abs(change).mean() < 0.15:
            break
        if not done:
            target.simplify(points[::3])
        own = np.arange(len(sizes))
        own[is_lost] = rng.choice(own[~is_lost], is_lost.sum())
        state, scales, sizes = State(*(x[own] for x in state)), scales[own], sizes[own]
    target.simplify(None)
    return draws, scales, sizes


def _round(
    target: Scores, loops: Loops, first: State, scales: Any, sizes: Any, widest: Any, noise: Any
) -> tuple[State, np.ndarray]:
    """The scouts' states in one round from the `first`, and their step `sizes` after it."""
    xp, put, metric = loops.xp, arrays_of(sizes).put, Metric.diagonal(scales)

    def is_progress(old: State, new: State) -> np.ndarray:
        # A longer leap could land on a plateau far beyond the posterior, such as a scale of zero.
        is_near = (abs(new.points - old.points) < widest + abs(old.points) / 2).all(1)
        return is_near & (new.values > old.values + 2 * noise)

    def move(i: Any, carry: Any) -> Any:
        draws, sizes = carry
        steps = xp.floor(xp.clip(1.5 / xp.median(sizes), *tuning.SCOUT_STEPS))
        state = State(*(x[i] for x in draws))
        state, outcome = transition(state, target, metric, sizes, steps, loops, is_progress)
        growth = xp.where(outcome.acceptance > 0.01, xp.exp(1.5 * (outcome.acceptance - 0.6)), 0.25)
        return State(*(put(x, i + 1, own) for x, own in zip(draws, state))), sizes * growth

    draws = State(*(xp.stack([x] * (tuning.SCOUT_LENGTH + 1)) for x in first))
    return loops.repeat(tuning.SCOUT_LENGTH, move, (draws, sizes))


def finite(gradients: np.ndarray) -> np.ndarray:
    """`gradients`, with zero where they are undefined."""
    return np.where(np.isfinite(gradients), gradients, 0)


def are_strays(draws: State, target: Target, scales: np.ndarray) -> np.ndarray:
    """Which chains are in a mode of negligible mass, by their `draws` ``(draws, chains, ...)``."""
    # Laplace's estimate, with each coordinate's width from how fast its gradient changes.
    widths = np.sqrt(draws.points.std(0) / finite(draws.gradients).std(0))
    widths = np.minimum(np.where(widths > 0, widths, scales), 30 * scales)
    heights, dimension = draws.values.mean(0), len(scales)
    masses = heights + np.log(widths).sum(1)
    order = np.argsort(-masses)
    gaps = masses[order[0]] - masses
    # Widths are rough, so they alone condemn no chain unless they differ in every coordinate.
    noise = 10 * np.sqrt(dimension / len(draws.values))
    is_high = heights > heights[order[0]] - tuning.NEGLIGIBLE_MODE
    margins = tuning.NEGLIGIBLE_MODE + noise + dimension * is_high
    doubtful = order[(gaps > margins)[order]]
    if len(doubtful) and dimension <= tuning.HESSIAN_DIMENSIONS:
        # One stiff direction narrows every coordinate. So the best go first, and some high ones.
        high, count = doubtful[is_high[doubtful]], 2 * tuning.HESSIAN_DIMENSIONS // dimension
        doubtful = np.union1d(doubtful[: tuning.HESSIANS], high[:: len(high) // count + 1])
        best, *others = (
            heights[i] + _log_volume(draws.points[-1, i], target, widths[i])
            for i in (order[0], *doubtful)
        )
        gaps[doubtful] = best - np.array(others)
    return gaps > margins


def _log_volume(point: np.ndarray, target: Target, scales: np.ndarray) -> float:
    """The log of the product of the sds along the axes of the Hessian at `point`."""
    offsets = 0.01 * np.concatenate([np.diag(scales), -np.diag(scales)])
    above, below = np.split(finite(target.force(point + offsets)) * scales / 0.02, 2)
    hessian = np.nan_to_num(below - above).clip(-1e100, 1e100)
    curvatures = np.abs(np.linalg.eigvalsh((hessian + hessian.T) / 2))
    return np.log(scales).sum() - np.log(np.maximum(curvatures, 1e-6)).sum() / 2


def far_apart(points: np.ndarray, count: int, first: Iterable[int] = (0,)) -> np.ndarray:
    """The positions of `count` points: the `first`, and then each the farthest from those before.

    They may repeat.
    """
    chosen, distances = list(first), np.full(len(points), np.inf)
    for i in range(min(count, len(points)) - 1):
        distances = np.minimum(distances, ((points - points[chosen[i]]) ** 2).sum(1))
        if i == len(chosen) - 1:
            chosen.append(int(distances.argmax()))
    return np.resize(chosen, count)


def _scattered(
    target: Scores, count: int, hints: WeightedRows | None, rng: np.random.Generator
) -> np.ndarray | None:
    """A point for each scout, the best of a few. Under a vague prior, one near zero is saner."""
    centre, spread, unit = target.prior()
    for attempt in range(tuning.SCATTERS):
        reach = np.minimum(spread, 3 * unit) * 3.0 ** max(attempt - 2, 0)
        candidates = 3 << min(attempt, 3)
        scores = scatter(np, centre, reach, count * candidates, rng)
        scores[::3] -= np.clip(centre, -3 * spread, 3 * spread)
        if hints:
            hinted = scores[1 :: 4 * candidates]
            hinted[:] = target.of(hints.as_starts(target.density.layout, target.points(hinted)))
        values = target.value(scores)
        values = np.where(np.isfinite(values), values, -np.inf).reshape(count, -1)
        # The best candidates crowd into wide modes, so half of the scouts take any possible one.
        values[::2, 1] = np.where(values[::2, 1] > -np.inf, np.inf, -np.inf)
        best = (values.argmax(1) + np.arange(count) * candidates)[values.max(1) > -np.inf]
        if len(best) >= (count // 2 if attempt < 3 else 1):
            return scores[np.resize(best, count)]
    return None
