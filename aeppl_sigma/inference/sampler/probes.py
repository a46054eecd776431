"""Weighted rows for the long tails of single coordinates, which chains visit too seldom.

Draws are probed with one coordinate moved past the range of the chains. A probe y from x gets the
weight min(R, c), for the Metropolis ratio R and a cap c. A draw out there loses the share
min(1, c / R), averaged over x. Both have the same expectation, so no estimate is biased.
"""

from dataclasses import replace

from aeppl_sigma.inference.estimates.averages import JointParticles
from aeppl_sigma.inference.estimates.weighted import WeightedRows, weigh
from aeppl_sigma.inference.estimates.weights import resample
from aeppl_sigma.inference.sampler import tuning
from aeppl_sigma.inference.sampler.sampling import Sample
from aeppl_sigma.inference.sampler.start import finite

import numpy as np

_CAP = 16

_LEAST = 1e-5
"""Lighter rows get this weight or none, at random."""


class _Probes:
    """Moves between an even law on each coordinate's range, and a Cauchy law beyond it."""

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

    def are_out(self, points: np.ndarray) -> np.ndarray:
        return abs((points - self.low) / self.width - 0.5) > 0.5

    def _moved(self, rows: np.ndarray, column: int, places: np.ndarray) -> tuple[np.ndarray, ...]:
        """These rows at new `places`, their log densities, and the log of the Metropolis ratio."""
        target, points = self.target, self.points[rows]
        points[:, column] = self.low[column] + places * self.width[column]
        levels = target.density.log_density(points)
        ratios = _log_proposal(self.places[rows, column]) - _log_proposal(places)
        ratios += levels - self.levels[rows]
        is_within = target.is_within(target.of(points)) if target.valleys else True
        return points, levels, np.where(is_within & (ratios < np.inf), ratios, -np.inf)

    def outward(self, column: int, count: int) -> tuple[np.ndarray, ...]:
        """So many probes of `column`: the rows they left, their points, log densities, weights."""
        chances = self.promise[:, column] * ~self.is_out[:, column]
        rows = resample(chances := chances / chances.sum(), count, self.rng)
        offsets = np.tan(np.pi * (self.rng.permutation(count) + self.rng.random()) / count) / 2
        points, levels, ratios = self._moved(rows, column, offsets + (offsets > 0))
        return rows, points, levels, np.exp(ratios.clip(max=np.log(_CAP))) / (count * chances[rows])

    def share(self, column: int) -> float:
        """About how much of its variance lies past its range, by a pilot."""
        _, points, _, weights = self.outward(column, tuning.PILOT_PROBES)
        offsets = abs((points[:, column] - self.low[column]) / self.width[column] - 0.5) - 0.5
        return weights @ (3 + offsets / self.spreads[column]) ** 2 / len(self.points)

    def staying(self, is_free: np.ndarray, column: int) -> np.ndarray:
        """For each row, the share of its weight that probes along `column` do not replace."""
        rows, found = is_free & self.is_out[:, column], np.ones(len(self.points))
        tries = np.repeat(np.flatnonzero(rows), 16)
        if len(tries):
            ratios = self._moved(tries, column, self.rng.random(len(tries)))[2]
            found[rows] -= np.exp((ratios + np.log(_CAP)).clip(max=0)).reshape(-1, 16).mean(1)
        return found


def _log_proposal(places: np.ndarray) -> np.ndarray:
    """The log density of both laws, in units of the range."""
    beyond = abs(places - 0.5) - 0.5
    return np.where(beyond > 0, -np.log(np.pi / 2 * (1 + 4 * beyond**2)), 0)


def with_tails(sample: Sample) -> WeightedRows:
    """The rows of `sample`, with probes along the coordinates in which a pilot finds a tail."""
    chains, weighted = sample.chains, sample.weighted
    (count, dimension), rng = weighted.particles.points.shape, chains.rng
    room = tuning.PROBE_SHARE * chains.work * chains.count
    is_cheap = dimension <= min(room / tuning.PILOT_PROBES, tuning.MOST_PROBED)
    columns = np.array(range(dimension) if is_cheap else sample.ridged)
    if weighted.failure or not len(columns):
        return weighted
    probes, staying = _Probes(sample), np.ones(count)
    shares, room = np.array(list(map(probes.share, columns))), room + 2 * count * len(sample.ridged)
    best = np.argsort(-shares)[: min((shares > tuning.RIDGE).sum(), int(2 * room / count))]
    if not len(best):
        return weighted
    columns, efforts = columns[best], np.sqrt(shares[best].clip(max=1e100))
    parts = [(np.arange(count), probes.points, probes.levels, staying)]
    for i, size in enumerate(np.clip(room * efforts / efforts.sum(), count / 4, 4 * count)):
        # A point that is out along two coordinates belongs to the first.
        rows, points, levels, weights = probes.outward(columns[i], int(size))
        is_free = ~probes.are_out(points)[:, columns[:i]].any(1)
        parts.append((rows, points, levels, weights * is_free))
        staying *= probes.staying(~probes.is_out[:, columns[:i]].any(1), columns[i])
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
