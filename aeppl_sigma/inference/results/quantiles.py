"""Quantiles of weighted particles and of mixtures, for many entries at once."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from scipy.special import ndtr, ndtri

Cdf = Callable[..., np.ndarray]
"""From points and the parameters of components, which broadcast, to probabilities."""

_CHUNK_CELLS = 1 << 19
_SECANT_STEPS = 10
_HALVINGS = 70


def normal_quantiles(mean: np.ndarray, sd: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Shape ``(levels, *shape)``. An sd of zero is a point mass."""
    with np.errstate(invalid="ignore"):
        return mean + np.where(sd == 0, 0, np.multiply.outer(ndtri(levels), sd))


def normal_cdf(x: np.ndarray, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """The normal distribution function. An sd of zero is a point mass."""
    return ndtr((x - mean) / np.maximum(sd, np.finfo(float).tiny))


def _chunks(count: int, width: int) -> Iterator[slice]:
    step = max(_CHUNK_CELLS // max(width, 1), 1)
    return (slice(start, start + step) for start in range(0, count, step))


def particle_quantiles(
    values: np.ndarray, weights: np.ndarray, levels: np.ndarray, atoms: bool = False
) -> np.ndarray:
    """From ``(*shape, n)`` to ``(levels, *shape)``: between particles, or on them if `atoms`."""
    width = values.shape[-1]
    flat = [np.broadcast_to(x, values.shape).reshape(-1, width) for x in (values, weights)]
    results = np.empty((len(levels), len(flat[0])))
    for chunk in _chunks(len(flat[0]), width):
        order = np.argsort(flat[0][chunk], -1)
        points, masses = (np.take_along_axis(x[chunk], order, -1) for x in flat)
        totals, entries = masses.cumsum(-1, float), np.arange(len(points))
        ranks = (totals if atoms else totals - masses / 2) / totals[:, -1:]
        for position, level in enumerate(levels):
            above = (ranks < max(level - 1e-12, 1e-300)).sum(-1)
            ends = [np.clip(above + shift, 0, width - 1) for shift in (0 if atoms else -1, 0)]
            (low, high), (start, stop) = ([x[entries, e] for e in ends] for x in (points, ranks))
            with np.errstate(all="ignore"):
                between = low + (level - start) / (stop - start) * (high - low.astype(float))
            results[position, chunk] = np.where(np.isfinite(between), between, high)
        results[:, chunk][:, (np.isnan(points) & (masses > 0)).any(-1)] = np.nan
    return results.reshape(len(levels), *values.shape[:-1])


def mixture_quantiles(
    cdf: Cdf,
    components: Sequence[np.ndarray],
    moments: tuple[np.ndarray, np.ndarray],
    levels: np.ndarray,
    precision: float,
) -> np.ndarray:
    """Shape ``(levels, *shape)``, to about `precision` times the sd.

    Parameters
    ----------
    components
        Their parameters, and then their weights, each ``(*shape, n)``.
    moments
        The mixture's mean and sd, which must be finite.
    """
    width = components[0].shape[-1]
    *params, weights = (x.reshape(-1, width) for x in components)
    mean, sd = (np.asarray(x, float).ravel() for x in moments)

    def probit(start: int, x: np.ndarray, members: np.ndarray) -> np.ndarray:
        own = weights[start + members]
        below = np.where(own > 0, own * cdf(x[:, None], *(p[start + members] for p in params)), 0)
        return ndtri(np.minimum(below.sum(-1) / own.sum(-1), 1))

    results = np.empty((len(levels), len(mean)))
    with np.errstate(all="ignore"):
        for chunk in _chunks(len(mean), width):
            curve = partial(probit, chunk.start)
            for position, level in enumerate(np.clip(levels, 1e-15, 1 - 1e-15)):
                results[position, chunk] = _invert(curve, mean[chunk], sd[chunk], level, precision)
    return results.reshape(len(levels), *components[0].shape[:-1])


def _invert(
    probit: Callable[[np.ndarray, np.ndarray], np.ndarray],
    mean: np.ndarray,
    sd: np.ndarray,
    level: float,
    precision: float,
) -> np.ndarray:
    """Secant steps on the probit scale, where a bell is a straight line; halvings if those fail."""
    goal, reach = ndtri(level), 2 * sd / np.sqrt(min(level, 1 - level))
    # Chebyshev's inequality brackets the root.
    low, high = mean - reach, mean + reach
    members = np.flatnonzero(sd > 0)
    last, last_gap, x = mean[members] + (goal - 1) * sd[members], None, (mean + goal * sd)[members]
    for step in range(_SECANT_STEPS + _HALVINGS):
        if not len(members):
            break
        gap = probit(x, members) - goal
        found = abs(gap) < precision
        low[members] = np.where(gap < 0, x, low[members])
        high[members] = np.where((gap >= 0) | found, x, high[members])
        new = x - gap * (x - last) / (1 if last_gap is None else gap - last_gap)
        trusted = (step < _SECANT_STEPS) & (new > low[members]) & (new < high[members])
        new = np.where(trusted, new, (low[members] + high[members]) / 2)
        members, last, last_gap, x = (a[~found] for a in (members, x, gap, new))
    return high
