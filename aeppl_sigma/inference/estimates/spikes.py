"""Finds where the variance of a closed form spikes, in a slice that the rows all but miss.

In ``normal(b * (x - m), 1)``, ``m`` has the width of its prior while ``b`` is nearly zero. That
slice may hold most of its variance and a millionth of the mass.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.estimates.averages import Estimate
from aeppl_sigma.inference.estimates.expectations import Expectations
from aeppl_sigma.inference.estimates.lines import values_at
from aeppl_sigma.inference.estimates.moments import Moments
from aeppl_sigma.inference.estimates.weights import normalised, resample

import numpy as np
from aesara.tensor.var import TensorVariable
from scipy.special import softmax

_ROWS, _ENTRIES, _LEAST_CORRELATION = 128, 4, 0.3
"""So many rows show in which direction a variance grows, for the entries where it varies most."""

_STEPS, _ZOOMS = np.arange(-4, 12.1, 0.5), 8
"""Where a line is scanned, in sds; and how often the scan then closes in on a peak."""

_MISSED = 30
"""The rows have missed a spike if it gives a line so many times their kurtosis."""

_SMALL = 4096
"""After chains, so few entries are checked even if they read only latents of one sign."""


def with_spikes(
    expectations: Expectations, expression: TensorVariable, estimate: Estimate
) -> Estimate:
    """With twice what a spike would add to each sd as an error of it, as a line shows a part."""
    if estimate.sd_error is None or not expectations.weighted.layout.dimension:
        return estimate
    moments = expectations.moments(expression)
    if moments is None or not _may_spike(expectations, moments, estimate.mean.size):
        return estimate
    density = expectations.density((weighted := expectations.weighted).layout)
    read = partial(_read, expectations, density, moments, estimate)
    rows = resample(normalised(np, weighted.log_weights), _ROWS, np.random.default_rng(0))
    points = weighted.particles.points[rows]
    centre = points[(weighted.log_weights + weighted.particles.log_proposal)[rows].argmax()]
    excess = np.zeros(estimate.mean.size)
    with np.errstate(all="ignore"):
        logs = np.log(read(points)[0])
        spreads = np.nan_to_num(logs.std(0))
        for entry in np.argsort(-spreads)[: min(_ENTRIES, (spreads > 0.05).sum())]:
            for direction in _directions(points, logs[:, entry]):
                if (steps := _around_peak(read, centre, direction, entry)) is None:
                    continue
                line = centre + steps[:, None] * direction
                levels = density.log_density(line)
                excess = np.fmax(excess, _excess(steps, levels, read(line)[1], estimate))
        error = estimate.sd * (np.sqrt(1 + excess.reshape(estimate.sd.shape)) - 1)
        return replace(estimate, sd_error=np.asarray(np.hypot(estimate.sd_error, 2 * error)))


def _may_spike(expectations: Expectations, moments: Moments, size: int) -> bool:
    """Whether the variance reads global latents that may switch the data off, and only those."""
    core, weighted = expectations.core, expectations.weighted
    if moments.variance is None or not size:
        return False
    known = {site.latent for site in weighted.layout.global_sites if not site.sampled}
    if not core.reads(*moments.parts) <= known:
        return False
    is_cheap = weighted.efficiency < 1 and size <= _SMALL
    laws = [core.site_of[latent].law for latent in core.reads(moments.variance)]
    return any(is_cheap or law.support().lower is None for law in laws)


def _read(
    own: Expectations, density: Density, moments: Moments, estimate: Estimate, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """At each of `points`, each entry's variance, and its mean square about the overall mean."""
    mean, variance = (
        np.broadcast_to(x, (len(points), *estimate.mean.shape)).reshape(len(points), -1)
        for x in values_at(own, density, points, moments.parts)
    )
    return variance, variance + (mean - estimate.mean.ravel()) ** 2


def _directions(points: np.ndarray, heights: np.ndarray) -> list[np.ndarray]:
    """Steps of about an sd, as the `points` move with one coordinate, or with their `heights`.

    That coordinate is the one that the heights follow most. The noise scale may grow with it.
    """
    sds = points.std(0)
    scores = np.nan_to_num((points - points.mean(0)) / sds)

    def correlations(x: np.ndarray) -> np.ndarray:
        found = (x - x.mean()) @ scores / (len(x) * x.std())
        return np.where(abs(found) > _LEAST_CORRELATION, found, 0)

    rising = correlations(heights)
    found = [rising * sds]
    for column in np.argsort(-abs(rising))[: min(2, np.count_nonzero(rising))]:
        own = correlations(scores[:, column]) * np.sign(rising[column]) * sds
        found += [own, (own + found[0]) / 2]
    return found[: 1 if np.count_nonzero(rising) < 2 else None]


def _around_peak(
    read: Callable, centre: np.ndarray, direction: np.ndarray, entry: int
) -> np.ndarray | None:
    """Steps along a line that crowd around the peak of an entry's variance, if it has one."""
    steps, found = _STEPS, [_STEPS]
    for zoom in range(_ZOOMS):
        variances = read(centre + steps[:, None] * direction)[0][:, entry]
        peaks = np.flatnonzero(np.diff(np.sign(np.diff(variances))) == -2) + 1
        if not len(peaks) or variances[peaks].max() < 1.02 * np.nanmin(variances):
            return np.unique(np.concatenate(found)) if zoom else None
        peak = peaks[variances[peaks].argmax()]
        found.append(steps := steps[peak] + (steps[1] - steps[0]) * np.linspace(-2, 2, 25))
    return np.unique(np.concatenate(found))


def _excess(
    steps: np.ndarray, levels: np.ndarray, squares: np.ndarray, estimate: Estimate
) -> np.ndarray:
    """What the peak of a line adds to each variance, as a share, unless the rows have reached it.

    The line has the log densities `levels` and the mean `squares`. Its steps crowd at the peak.
    """
    widths, ratios = np.gradient(steps), np.nan_to_num(squares / estimate.sd.ravel() ** 2, posinf=0)
    weights = softmax(np.where(levels < np.inf, levels, -np.inf) + np.log(widths))
    at_peak = weights * (widths < (_STEPS[1] - _STEPS[0]) / 2)
    is_missed = at_peak @ ratios**2 > _MISSED * np.ravel(estimate.kurtosis)
    return is_missed * np.clip(weights @ ratios - 1, 0, at_peak @ ratios)
