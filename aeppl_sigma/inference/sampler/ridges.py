"""Weighted rows for the far ridges along single coordinates, which chains visit too seldom.

A parameter that others can switch off, such as the mean of an empty component, then has the width
of its prior. So draws are probed with one coordinate moved past the range of the chains, and the
others shifted to where a climb from the first probes finds the ridge. A probe y from x gets the
weight min(R, c), for the Metropolis ratio R and a cap c. A draw out there loses the share
min(1, c / R), averaged over x. Both have the same expectation, so no estimate is biased.
"""

from dataclasses import replace
from typing import NamedTuple

from aeppl_sigma.inference.estimates.averages import JointParticles
from aeppl_sigma.inference.estimates.weighted import WeightedRows, weigh
from aeppl_sigma.inference.estimates.weights import resample
from aeppl_sigma.inference.sampler import tuning
from aeppl_sigma.inference.sampler.sampling import Sample
from aeppl_sigma.inference.sampler.scores import as_rows
from aeppl_sigma.inference.sampler.start import finite

import numpy as np

_CAP = 16

_LEAST = 1e-5
"""Lighter rows get this weight or none, at random."""

_FAR, _CLIMBERS, _CLIMBS, _AIMS = 0.25, 16, 8, 3
"""Of the probes so many ranges out, so many climb for so many steps. That is done so many times."""

_PROMISING = 1e-3
"""A shift is kept if it may give a single probe this share of the variance."""


class _Probed(NamedTuple):
    """The rows that probes left from, their points, log densities and weights.

    `offsets` are their distances past the range, and `log_shares` their parts of the variance.
    """

    rows: np.ndarray
    points: np.ndarray
    levels: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray
    log_shares: np.ndarray


class _Probes:
    """Moves between an even law on each coordinate's range, and a Cauchy law beyond it.

    Attributes
    ----------
    shifts
        For each coordinate and each side of its range, how a probe moves the other coordinates.
    metric
        The inverse of the density's mean curvature.
    """

    def __init__(self, sample: Sample) -> None:
        self.target, self.rng = target, rng = sample.chains.target, sample.chains.rng
        self.points = points = sample.weighted.particles.points
        self.levels = target.density.log_density(points)
        self.low, high = np.quantile(points, [tuning.TAIL, 1 - tuning.TAIL], 0)
        self.width = high - self.low
        self.places = (points - self.low) / self.width
        self.is_out = self.are_out(points)
        # The spread of a coordinate is that within one labelling.
        offsets = target.symmetry.aligned(points, *target.frame) if target.symmetry else points
        offsets = offsets - np.median(offsets, 0)
        offsets = target.symmetry.scattered(offsets, rng) if target.symmetry else offsets
        self.spreads = 1.5 * np.median(abs(offsets), 0) / self.width
        # Probes get far only from rows in which the density is flat along their coordinate.
        scores = target.of(points)
        flatness = 1 / (1 + (finite(target.force(scores)) * scores.std(0) / 3) ** 2) + 1e-100
        self.promise = flatness + flatness.mean(0) / 8
        self.shifts = np.zeros((len(high), 2, len(high)))
        some = points[:: -(-len(points) // tuning.METRIC_DRAWS)]
        slopes = finite(target.density.value_and_gradient(some)[1]) * self.width
        curvature = slopes.T @ slopes / len(some) + np.eye(len(high))
        self.metric = np.linalg.pinv(curvature) * np.outer(self.width, self.width)

    def are_out(self, points: np.ndarray) -> np.ndarray:
        return abs((points - self.low) / self.width - 0.5) > 0.5

    def _moved(self, rows: np.ndarray, column: int, places: np.ndarray) -> tuple[np.ndarray, ...]:
        """These rows at new `places`, their log densities, and the log of the Metropolis ratio."""
        old, shifts = self.places[rows, column], self.shifts[column]
        points = self.points[rows] + _of_side(shifts, places) - _of_side(shifts, old)
        points[:, column] = self.low[column] + places * self.width[column]
        levels = self.target.density.log_density(points)
        ratios = levels - self.levels[rows] + _log_proposal(old) - _log_proposal(places)
        return points, levels, np.where(ratios < np.inf, ratios, -np.inf)

    def outward(self, column: int, count: int) -> _Probed:
        """So many probes past the range of `column`."""
        chances = self.promise[:, column] * ~self.is_out[:, column]
        rows = resample(chances := chances / chances.sum(), count, self.rng)
        offsets = np.tan(np.pi * (self.rng.permutation(count) + self.rng.random()) / count) / 2
        points, levels, ratios = self._moved(rows, column, offsets + (offsets > 0))
        weights = np.exp(ratios.clip(max=np.log(_CAP))) / (count * chances[rows])
        leverages = (3 + abs(offsets) / self.spreads[column]) ** 2 / len(chances)
        log_shares = ratios.clip(max=np.log(_CAP)) + np.log(leverages / (count * chances[rows]))
        return _Probed(rows, points, levels, weights, offsets, log_shares)

    def staying(self, is_free: np.ndarray, column: int) -> np.ndarray:
        """For each row, the share of its weight that probes along `column` do not replace."""
        rows, found = is_free & self.is_out[:, column], np.ones(len(self.points))
        tries = np.repeat(np.flatnonzero(rows), 16)
        if len(tries):
            ratios = self._moved(tries, column, self.rng.random(len(tries)))[2]
            found[rows] -= np.exp((ratios + np.log(_CAP)).clip(max=0)).reshape(-1, 16).mean(1)
        return found

    def aim(self, pilots: dict[int, _Probed]) -> set[int]:
        """Fit the `shifts` to the highest far probes of each side. Gives the columns that gain."""
        columns, sides = np.repeat(list(pilots), 2), np.tile([0, 1], len(pilots))
        starts, log_shares = [], []
        for column, side in zip(columns, sides):
            own = pilots[column]
            is_far = (2 * side - 1) * own.offsets > _FAR
            highest = np.argsort(np.where(is_far, -own.levels, np.inf))[:_CLIMBERS]
            starts.append(own.points[highest])
            log_shares.append(own.log_shares[highest].max())
        shifts, gains = self._climbed(np.array(starts), columns)
        # So much is gained by fitting the noise in the climbers.
        is_real = gains > 0.1 + 2 * len(self.width) / _CLIMBERS
        is_kept = is_real & (log_shares + gains > np.log(_PROMISING))
        self.shifts[columns[is_kept], sides[is_kept]] += shifts[is_kept]
        return set(columns[is_kept])

    def _climbed(self, groups: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each group of points, an uphill shift that keeps its column, and the mean gain."""

        def measure(shifts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            points = as_rows(groups + shifts[:, None])
            levels, gradients = self.target.density.value_and_gradient(points)
            gradients = finite(gradients).reshape(groups.shape)
            return levels.reshape(len(groups), -1).mean(1), gradients.mean(1)

        shifts, sizes = np.zeros_like(groups[:, 0]), np.ones(len(groups))
        held = self.metric[columns] / np.diag(self.metric)[columns, None]
        first, slopes = levels, _ = measure(shifts)
        for _ in range(_CLIMBS):
            steps = slopes @ self.metric
            steps -= held * np.take_along_axis(steps, columns[:, None], 1)
            new_levels, new_slopes = measure(trial := shifts + sizes[:, None] * steps)
            better = new_levels > levels
            levels, sizes = np.where(better, new_levels, levels), sizes * np.where(better, 1.5, 0.3)
            shifts[better], slopes[better] = trial[better], new_slopes[better]
        return shifts, levels - first


def _of_side(shifts: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The first of two `shifts` for `places` below the range, the second above it, and 0 within."""
    return np.column_stack([places < 0, places > 1]) @ shifts


def _log_proposal(places: np.ndarray) -> np.ndarray:
    """The log density of both laws, in units of the range."""
    beyond = abs(places - 0.5) - 0.5
    return np.where(beyond > 0, -np.log(np.pi / 2 * (1 + 4 * beyond**2)), 0)


def with_ridges(sample: Sample) -> WeightedRows:
    """The rows of `sample`, with probes along the coordinates in which a pilot finds a ridge."""
    chains, weighted = sample.chains, sample.weighted
    (count, dimension), rng = weighted.particles.points.shape, chains.rng
    room = tuning.PROBE_SHARE * chains.work * chains.count
    if weighted.failure or dimension > min(room / tuning.PILOT_PROBES, tuning.MOST_PROBED):
        return weighted
    probes, staying = _Probes(sample), np.ones(count)
    pilots = fresh = {c: probes.outward(c, tuning.PILOT_PROBES) for c in range(dimension)}
    for _ in range(_AIMS):
        if not (fresh := {c: probes.outward(c, tuning.PILOT_PROBES) for c in probes.aim(fresh)}):
            break
        pilots |= fresh
    shares = np.array([np.exp(own.log_shares).sum() for own in pilots.values()])
    columns = np.argsort(-shares)[: min((shares > tuning.RIDGE).sum(), int(2 * room / count))]
    if not len(columns):
        return weighted
    efforts = np.sqrt(shares[columns].clip(max=1e100))
    parts: list[tuple[np.ndarray, ...]] = [
        (np.arange(count), probes.points, probes.levels, staying)
    ]
    for i, size in enumerate(np.clip(room * efforts / efforts.sum(), count / 4, 4 * count)):
        # A point that is out along two coordinates belongs to the first.
        own, earlier = probes.outward(columns[i], int(size)), columns[:i]
        is_free = ~probes.are_out(own.points)[:, earlier].any(1)
        parts.append((own.rows, own.points, own.levels, own.weights * is_free))
        staying *= probes.staying(~probes.is_out[:, earlier].any(1), columns[i])
    parents, points, levels, weights = map(np.concatenate, zip(*parts))

    # Each replicate keeps its own draws and their probes. Rows without weight make them as long.
    replicates = len(weighted.particles.seeds)
    is_kept = weights > _LEAST * rng.random(len(weights))
    weights = np.maximum(weights, _LEAST)
    owners = np.where(is_kept, parents // (count // replicates), -1)
    members = [np.flatnonzero(owners == i) for i in range(replicates)]
    sizes = np.array(list(map(len, members)))
    rows = np.concatenate([np.resize(own, sizes.max()) for own in members])
    log_weights = np.log(weights[rows])
    log_proposal = levels[rows] - log_weights
    log_weights[(np.arange(sizes.max()) >= sizes[:, None]).ravel()] = -np.inf
    particles = JointParticles.of(points[rows], log_proposal, replicates, rng)
    found = weigh(chains.target.density, particles, log_weights=log_weights)
    return replace(found, bias=weighted.bias, efficiency=weighted.efficiency)
