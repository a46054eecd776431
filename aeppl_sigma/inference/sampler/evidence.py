"""The log evidence behind a sample, by annealing between the posterior and a normal law.

Runs in both directions bound it from both sides, and Bennett's acceptance ratio combines them.
"""

from aeppl_sigma.inference.sampler import tuning
from aeppl_sigma.inference.sampler.chains import Chains
from aeppl_sigma.inference.sampler.hmc import State, transition
from aeppl_sigma.inference.sampler.sampling import Sample

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit


def log_evidence(sample: Sample, tolerance: float, rng: np.random.Generator) -> tuple[float, float]:
    """The estimate and its error. Annealing slows until that meets `tolerance`, or costs much."""
    scores = sample.draws.scores.swapaxes(0, 1).reshape(-1, sample.draws.scores.shape[2])
    room = max(tuning.KEPT_NUMBERS[0] / 4 / scores.shape[1], tuning.RUNS)
    count, stages = int(min(len(scores), room)) // tuning.GROUPS * tuning.GROUPS, 1
    most, best = tuning.EFFORT * sample.draws.transitions, (np.nan, np.inf)
    with np.errstate(all="ignore"):
        while True:
            starts = scores[np.linspace(0, len(scores) - 1, count).astype(int)]
            found = _bennett(*_log_weights(sample.chains, starts, stages, rng))
            best = min(best, found, key=lambda estimate: estimate[1])
            if best[1] <= tolerance or (stages > 1 and 2 * count * stages > most):
                return best
            count = tuning.RUNS
            stages = int(min(max(4 * stages, 16), max(most / count, 16)))


def _log_weights(
    chains: Chains, draws: np.ndarray, stages: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The log weights of runs up from the normal law, and of runs down from `draws`."""
    # The law comes from earlier draws: one fitted to these would lower the estimate.
    centre, metric = chains.centre, chains.metric
    rising = np.repeat([True, False], len(draws))
    x = np.concatenate([centre + metric.colour(rng.standard_normal(draws.shape)), draws])

    def ends(points: np.ndarray) -> tuple[State, State]:
        white = metric.whiten(points - centre)
        normal = -(white * white).sum(1) / 2 - metric.log_volume, -metric.momentum(white)
        return State(points, *normal), State.at(points, chains.log_density)

    def mixed(normal: State, posterior: State) -> tuple[np.ndarray, np.ndarray]:
        gradients = normal.gradients + shares[:, None] * (posterior.gradients - normal.gradients)
        return normal.values + shares * (posterior.values - normal.values), gradients

    total = np.zeros(len(x))
    steps = int(np.clip(min(chains.time, np.pi / 2) / chains.step_size, 1, 32))
    for stage in range(1, stages + 1):
        normal, posterior = ends(x)
        total += np.nan_to_num(posterior.values, nan=-np.inf, neginf=-np.inf) - normal.values
        if stage < stages:
            shares = np.where(rising, stage, stages - stage) / stages
            sizes = chains.step_size * rng.uniform(0.5, 1, len(x))
            state = State(x, *mixed(normal, posterior))
            x = transition(state, lambda y: mixed(*ends(y)), metric, sizes, steps, rng)[0].points
    return total[rising] / stages, total[~rising] / stages


def _bennett(up: np.ndarray, down: np.ndarray) -> tuple[float, float]:
    """The estimate from the log weights of runs each way, and its error."""
    low, high = np.min(up, where=np.isfinite(up), initial=down.min()), max(down.max(), up.max())

    def imbalance(value: float) -> np.ndarray:
        return (expit(up - value) - expit(value - down)).reshape(tuning.GROUPS, -1).mean(1)

    value = brentq(lambda x: imbalance(x).mean(), low - 50, high + 50)
    overlap = sum((expit(x - value) * expit(value - x)).sum() for x in (up, down))
    # Where the two sets of runs hardly meet, all that is known is that the truth lies between them.
    if overlap < 2:
        return value, float(max(np.median(down) - np.median(up), 2) / 2)
    return value, float(imbalance(value).std(ddof=1) / np.sqrt(tuning.GROUPS) * len(up) / overlap)
