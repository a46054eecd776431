"""The log evidence behind a sample, by annealing between the posterior and a normal law.

Runs in both directions bound it from both sides, and Bennett's acceptance ratio combines them.
"""

from typing import Any, NamedTuple

from aeppl_sigma.inference.sampler import tuning
from aeppl_sigma.inference.sampler.hmc import State, transition
from aeppl_sigma.inference.sampler.loops import Loops
from aeppl_sigma.inference.sampler.metric import Metric
from aeppl_sigma.inference.sampler.sampling import Sample
from aeppl_sigma.inference.sampler.scores import Scores, as_rows
from aeppl_sigma.inference.sampler.start import finite
from aeppl_sigma.ops.arrays import arrays_of

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit


def log_evidence(
    sample: Sample, tolerance: float, rng: np.random.Generator, effort: float = tuning.EFFORT
) -> tuple[float, float]:
    """The estimate and its error. Annealing slows until that meets `tolerance`, or costs much."""
    chains, most, stages = sample.chains, effort * sample.draws.transitions, 1
    target, scores = chains.target.within(), sample.draws.scores
    room = max(tuning.KEPT_NUMBERS[0] * 2 / target.density.dimension, tuning.RUNS)
    count = int(min(scores[..., 0].size, room)) // tuning.GROUPS * tuning.GROUPS
    steps = int(np.clip(min(chains.pace.time, np.pi / 2) / chains.pace.step_size, 1, 32))

    def estimate(path: _Path, draws: np.ndarray) -> tuple[float, float]:
        draws = as_rows(draws.swapaxes(0, 1))
        starts = draws[np.linspace(0, len(draws) - 1, count).astype(int)]
        normals = path.centre + path.metric.colour(rng.standard_normal(starts.shape))
        x = np.concatenate([normals, starts])
        total = ratio = path._replace(target=target).log_ratio(x)
        if stages > 1:
            target.simplify(np.array([x, x[::-1]]))
            target.round_force(x, path.metric)
        path = path._replace(metric=target.fixed(path.metric))
        rows, at_once = len(x) * (steps + 2), target.launch_length(len(x), steps + 2)
        for done in range(0, stages - 1, at_once):
            length = min(at_once, stages - 1 - done)
            schedule = np.array([chains.pace.step_size, steps, stages, done, length])
            runs = x, total, ratio
            x, total, ratio = target.launch(_anneal, rng, rows * length, path, runs, schedule)
        return bennett(*np.split(total / stages, 2), is_rough=target.steps_of_jump > 0)

    with np.errstate(all="ignore"):
        paths = [(_Path(chains.centre, chains.metric, np.True_), target.aligned(scores))]
        if (symmetry := target.symmetry) and target.switches(scores[:: len(scores) // 8 + 1]):
            # Labellings that overlap are better taken all together.
            images = symmetry.scattered(as_rows(target.points(scores)), rng)
            early, late = np.array_split(target.of(images).reshape(scores.shape), 2)
            early = as_rows(early[:: -(-early[..., 0].size // tuning.METRIC_DRAWS)])
            metric = chains.metric.refitted(early, finite(target.force(early)))
            paths.append((_Path(early.mean(0), metric, np.False_), late))
        best, path = min(((estimate(*own), own) for own in paths), key=lambda pair: pair[0][1])
        while best[1] > tolerance and (stages == 1 or 2 * count * stages <= most):
            count = tuning.RUNS
            stages = int(min(max(4 * stages, 16), max(most / count, 16)))
            best = min(best, estimate(*path), key=lambda found: found[1])
    return best


def _anneal(target: Scores, loops: Loops, path: "_Path", runs: Any, schedule: Any) -> Any:
    """The `runs` after some more stages: their points, their sum of log ratios, and the last one.

    The first half of them go up from the normal law, and the others down from the posterior.
    """
    step_size, steps, stages, done, length = schedule
    rising = np.arange(len(runs[0])) < len(runs[0]) // 2
    path = path._replace(target=target)

    def stage(i: Any, carry: Any) -> Any:
        (x, total, ratio), share = carry, (done + i + 1) / stages
        between = path._replace(shares=loops.xp.where(rising, share, 1 - share))
        sizes = step_size * (1 + loops.uniform(total.shape)) / 2
        state = State(x, path.log_normal(x) + between.shares * ratio, between.force(x))
        state, _ = transition(state, between, path.metric, sizes, steps, loops)
        ratio = (state.values - path.log_normal(state.points)) / between.shares
        return state.points, total + ratio, ratio

    return loops.repeat(length, stage, runs)


class _Path(NamedTuple):
    """A normal law, moved towards the posterior by one of `shares` in each row.

    The law comes from earlier draws: one fitted to the last would lower the estimate. If
    `is_folded`, a symmetric posterior has all its mass in one labelling.
    """

    centre: np.ndarray
    metric: Metric
    is_folded: np.bool_
    target: Any = None
    shares: Any = None

    @property
    def jump(self) -> Any:
        """The target's move of its finite latents, if it has any."""
        return getattr(self.target, "jump", None)

    def log_normal(self, x: np.ndarray) -> np.ndarray:
        """The log density of the normal law."""
        white = self.metric.whiten(x - self.centre)
        return -(white * white).sum(1) / 2 - self.metric.log_volume

    def log_ratio(self, x: np.ndarray) -> np.ndarray:
        """The log of the posterior over the normal law."""
        target, xp = self.target, arrays_of(x).xp
        values = xp.nan_to_num(target.value(x), nan=-np.inf, neginf=-np.inf)
        if (symmetry := target.symmetry) and (xp is not np or self.is_folded):
            is_aligned = symmetry.in_domain(target.points(x), *target.frame)
            folded = xp.where(is_aligned, values + symmetry.log_order, -np.inf)
            values = xp.where(self.is_folded, folded, values)
        return values - self.log_normal(x)

    def value(self, x: np.ndarray) -> np.ndarray:
        return self.log_normal(x) + self.shares * self.log_ratio(x)

    def force(self, x: np.ndarray) -> np.ndarray:
        normal = -self.metric.momentum(self.metric.whiten(x - self.centre))
        return normal + self.shares[:, None] * (self.target.force(x) - normal)


def bennett(up: np.ndarray, down: np.ndarray, *, is_rough: bool = False) -> tuple[float, float]:
    """The estimate from the log weights of runs each way, and its error.

    Weights that are rough, as under finite latents, get at least the error of independent runs.
    """
    if not (np.isfinite(up).any() and np.isfinite(down).all()):
        return float(np.median(down)), np.inf
    low, high = np.min(up, where=np.isfinite(up), initial=down.min()), max(down.max(), up.max())

    def imbalance(value: float) -> np.ndarray:
        return (expit(up - value) - expit(value - down)).reshape(tuning.GROUPS, -1).mean(1)

    value = brentq(lambda x: imbalance(x).mean(), low - 50, high + 50)
    overlap = sum((expit(x - value) * expit(value - x)).sum() for x in (up, down))
    # Where the two sets of runs hardly meet, all that is known is that the truth lies between them.
    if overlap < 2:
        return value, float(max(np.median(down) - np.median(up), 2) / 2)
    error = imbalance(value).std(ddof=1) / np.sqrt(tuning.GROUPS) * len(up) / overlap
    return value, float(np.sqrt(max(error**2, is_rough * (1 / overlap - 2 / len(up)))))
