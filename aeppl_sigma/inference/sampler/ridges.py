"""Weighted rows for the far ridges along single coordinates, which chains visit too seldom.

A parameter that others can switch off, such as the mean of an empty component, then has the width
of its prior. So draws are probed with one coordinate moved past the range of the chains, and the
others mapped to where a climb from the first probes finds the ridge. A probe y from x gets the
weight min(R, c), for the Metropolis ratio R and a cap c. A draw out there loses the share
min(1, c / R), averaged over x. Both have the same expectation, so no estimate is biased.
"""

from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from aeppl_sigma.inference.estimates.averages import JointParticles
from aeppl_sigma.inference.estimates.weighted import WeightedRows, weigh
from aeppl_sigma.inference.estimates.weights import resample
from aeppl_sigma.inference.sampler import tuning
from aeppl_sigma.inference.sampler.sampling import Sample
from aeppl_sigma.inference.sampler.scores import as_rows
from aeppl_sigma.inference.sampler.start import finite

import numpy as np
from scipy.linalg import LinAlgError, eigh

_CAP = 16

_LEAST = 1e-5
"""Lighter rows get this weight or none, at random."""

_ZONES = -4, -2, -0.75, 0, 0.75, 2, 4
"""Between these distances past the range, in ranges, each zone has a map of its own."""

_FAR, _CLIMBERS, _CLIMBS, _AIMS = 0.25, 16, 10, 2
"""Of the probes so many ranges out, so many climb for so many steps. That is done so many times."""

_WIDER, _WIDEST = 1.3, 30
"""The least and the most by which a map widens a direction."""

_PROMISING, _SPARE = 1e-3, 8
"""A map is fitted if a probe may get this share of a variance; far off, so many nats less."""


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

    def shares(self) -> np.ndarray:
        """The share of the variance in each zone."""
        return np.bincount(np.digitize(self.offsets, _ZONES), np.exp(self.log_shares))


class _Probes:
    """Moves between an even law on each coordinate's range, and a Cauchy law beyond it.

    Attributes
    ----------
    matrices, shifts
        For each coordinate and each zone beyond its range, how a probe maps the other coordinates.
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
        self.shifts = np.zeros((len(high), len(_ZONES) + 1, len(high)))
        self.matrices = np.tile(np.eye(len(high)), (*self.shifts.shape[:2], 1, 1))
        some = points[:: -(-len(points) // tuning.METRIC_DRAWS)]
        slopes = finite(target.density.value_and_gradient(some)[1]) * self.width
        curvature = slopes.T @ slopes / len(some) + np.eye(len(high))
        self.metric = np.linalg.pinv(curvature) * np.outer(self.width, self.width)

    def are_out(self, points: np.ndarray) -> np.ndarray:
        return abs((points - self.low) / self.width - 0.5) > 0.5

    def _moved(self, rows: np.ndarray, column: int, places: np.ndarray) -> tuple[np.ndarray, ...]:
        """These rows at new `places`, their log densities, and the log of the Metropolis ratio."""
        old, points = self.places[rows, column], self.points[rows]
        ratios = _log_proposal(old) - _log_proposal(places) - self.levels[rows]
        # A move leads out of the range or into it, so only one of its ends has an offset.
        outward, inward = (x - x.clip(0, 1) for x in (places, old))
        zones = np.digitize(outward + inward, _ZONES)
        for zone, (matrix, shift) in enumerate(zip(self.matrices[column], self.shifts[column])):
            leaves, returns = ((zones == zone) & (x != 0) for x in (outward, inward))
            points[leaves] = points[leaves] @ matrix + shift
            points[returns] = (points[returns] - shift) @ np.linalg.inv(matrix)
            ratios += (1.0 * leaves - returns) * np.linalg.slogdet(matrix)[1]
        points[:, column] = self.low[column] + places * self.width[column]
        ratios += (levels := self.target.density.log_density(points))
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

    def aim(self, pilots: dict[int, _Probed]) -> dict[int, _Probed]:
        """Fit the maps to the highest far probes of each zone. Gives pilots of the new maps."""
        columns, zones = np.array(list(product(pilots, range(len(_ZONES) + 1)))).T
        starts, ends, needed = [], [], []
        for column, zone in zip(columns, zones):
            own = pilots[column]
            is_far = (np.digitize(own.offsets, _ZONES) == zone) & (abs(own.offsets) > _FAR)
            highest = np.argsort(np.where(is_far, -own.levels, np.inf))[:_CLIMBERS]
            starts.append(self.points[own.rows[highest]])
            ends.append(own.points[highest])
            # A ridge that lies far off may be far wider than the draws, which no height shows.
            spare = _SPARE * (abs(own.offsets[highest]).min() > 2 * _FAR)
            needed.append(np.log(_PROMISING) - spare - own.log_shares[highest].max())
        # A little is gained by fitting the noise in the climbers.
        least = np.maximum(needed, 0.1 + 2 * len(self.width) / _CLIMBERS)
        ridges, is_found = self._climbed(np.array(ends), columns, least)
        if not is_found.any():
            return {}
        ridges, moved = ridges[is_found], (columns[is_found], zones[is_found])
        # The highest probes left from one flank of the draws, so their starts climb too.
        tops = self._climbed(np.array(starts)[is_found], moved[0], -np.inf)[0]
        old_matrices, old_shifts, found = self.matrices.copy(), self.shifts.copy(), {}
        self.matrices[moved] = matrices = list(map(self._widening, tops, ridges, *moved))
        self.shifts[moved] = (ridges - tops @ matrices).mean(1)
        for column in np.unique(moved[0]):
            before, after = pilots[column], self.outward(column, tuning.PILOT_PROBES)
            worse = column, after.shares() < before.shares() / 2
            self.matrices[worse], self.shifts[worse] = old_matrices[worse], old_shifts[worse]
            found[column] = after
        return found

    def _measured(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean log density of each group of points, and all their gradients."""
        levels, slopes = self.target.density.value_and_gradient(as_rows(groups))
        return levels.reshape(len(groups), -1).mean(1), finite(slopes).reshape(groups.shape)

    def _climbed(self, groups: np.ndarray, columns: np.ndarray, least: Any) -> tuple[Any, Any]:
        """Each group of points, shifted uphill but for its column; and which gain the `least`."""
        held = self.metric[columns] / np.diag(self.metric)[columns, None]
        shifts, steps = np.zeros((2, *held.shape))
        levels, live = np.full(len(groups), -np.inf), np.arange(len(groups))
        sizes, hopes = np.ones((2, len(groups)))
        for done in range(_CLIMBS):
            trial = shifts[live] + sizes[live, None] * steps[live]
            found, slopes = self._measured(groups[live] + trial[:, None])
            slopes = slopes.mean(1)
            if not done:
                goals = found + least
            newton = slopes @ self.metric
            newton -= held[live] * newton[np.arange(len(live)), columns[live], None]
            is_better = found > levels[live]
            sizes[live] *= np.where(is_better, 1.5 if done else 1, 0.3)
            own = live[is_better]
            shifts[own], steps[own], levels[own] = (x[is_better] for x in (trial, newton, found))
            hopes[own] = (newton * slopes).sum(1)[is_better]
            if not len(live := live[(levels + hopes + 3 > goals)[live]]):
                break
        return groups + shifts[:, None], levels > goals

    def _widening(self, top: np.ndarray, ridge: np.ndarray, column: int, zone: int) -> np.ndarray:
        """The matrix that gives points like those of `top` the spread of the `ridge`."""
        matrix, own = np.eye(len(self.width)), np.arange(len(self.width)) != column
        if self.target.symmetry:  # the points differ in their labels, so they share no curvature
            here, there = self._measured(np.array([top, ridge]))[1].std(1)
            scales = np.sqrt(np.diag(self.matrices[column, zone]) * here / there).clip(max=_WIDEST)
            return np.diag(np.where(own & (scales > _WIDER), scales, 1))
        sds = np.sqrt(np.diag(self.metric))
        steps = np.vstack([0 * sds, np.diag(sds / 10)[own]])
        slopes = self._measured(np.array([top.mean(0) + steps, ridge.mean(0) + steps]))[1]
        here, there = (x + x.T for x in (slopes[:, :1] - slopes[:, 1:])[..., own] * sds[own])
        with suppress(LinAlgError, ValueError):
            ratios, axes = eigh(there, here)
            scales = np.minimum(abs(ratios) ** -0.5, _WIDEST)
            white = np.linalg.solve(axes.T, np.where(scales > _WIDER, scales, 1)[:, None] * axes.T)
            matrix[np.ix_(own, own)] = white * sds[own] / sds[own, None]
        return matrix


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
    fresh = {c: probes.outward(c, tuning.PILOT_PROBES) for c in range(dimension)}
    by_zone = np.array([own.shares() for own in fresh.values()])
    for _ in range(_AIMS):
        fresh = fresh and probes.aim(fresh)
        for column, own in fresh.items():
            by_zone[column] = np.maximum(by_zone[column], own.shares())
    shares, middle = by_zone.sum(1), len(_ZONES) // 2
    columns = np.argsort(-shares)[: min((shares > tuning.RIDGE).sum(), int(2 * room / count))]
    if not len(columns):
        return weighted
    # A ridge is out along several coordinates, and must belong to the one that leads far along it.
    far = np.delete(by_zone, [middle, middle + 1], 1).sum(1)
    columns = columns[np.argsort(-(far + shares / 100)[columns])]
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
