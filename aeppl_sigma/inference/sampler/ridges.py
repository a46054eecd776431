"""Weighted rows for the far ridges along single coordinates, which chains visit too seldom.

A parameter that others can switch off, such as the mean of an empty component, then has the width
of its prior. So draws are probed with one coordinate moved past the range of the chains. A probe y
from x gets the weight min(R, c), for the Metropolis ratio R and a cap c. A draw out there loses the
share min(1, c / R), averaged over x. Both have the same expectation, so no estimate is biased.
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
        self.is_out = abs(self.places - 0.5) > 0.5
        # The spread of a coordinate is that within one labelling.
        offsets = target.symmetry.aligned(points, *target.frame) if target.symmetry else points
        offsets = offsets - np.median(offsets, 0)
        offsets = target.symmetry.scattered(offsets, rng) if target.symmetry else offsets
        self.spreads = 1.5 * np.median(abs(offsets), 0) / self.width
        # Probes get far only from rows in which the density is flat along their coordinate.
        scores = target.of(points)
        flatness = 1 / (1 + (finite(target.force(scores)) * scores.std(0) / 3) ** 2) + 1e-100
        self.promise = flatness + flatness.mean(0) / 8

    def _moved(self, rows: np.ndarray, column: int, places: np.ndarray) -> tuple[np.ndarray, ...]:
        """These rows at new `places`, their log densities, and the log of the Metropolis ratio."""
        points = self.points[rows]
        points[:, column] = self.low[column] + places * self.width[column]
        levels = self.target.density.log_density(points)
        ratios = levels - self.levels[rows]
        ratios += _log_proposal(self.places[rows, column]) - _log_proposal(places)
        return points, levels, np.where(ratios < np.inf, ratios, -np.inf)

    def outward(self, is_free: np.ndarray, column: int, count: int) -> tuple[np.ndarray, ...]:
        """So many probes from the free rows: their rows, points, log densities and weights.

        Also gives their share of the coordinate's variance.
        """
        chances = self.promise[:, column] * (is_free & ~self.is_out[:, column])
        rows = resample(chances := chances / chances.sum(), count, self.rng)
        offsets = self.rng.standard_cauchy(count) / 2
        points, levels, ratios = self._moved(rows, column, offsets + (offsets > 0))
        weights = np.exp(ratios.clip(max=np.log(_CAP))) / (count * chances[rows])
        share = weights @ (3 + abs(offsets) / self.spreads[column]) ** 2 / len(chances)
        return rows, points, levels, weights, share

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


def with_ridges(sample: Sample) -> WeightedRows:
    """The rows of `sample`, with probes along the coordinates in which a pilot finds a ridge."""
    chains, weighted = sample.chains, sample.weighted
    (count, dimension), rng = weighted.particles.points.shape, chains.rng
    room = tuning.PROBE_SHARE * chains.work * chains.count
    if weighted.failure or dimension > min(room / tuning.PILOT_PROBES, tuning.MOST_PROBED):
        return weighted
    probes, is_free, staying = _Probes(sample), np.ones(count, bool), np.ones(count)
    shares = np.array(
        [probes.outward(is_free, c, tuning.PILOT_PROBES)[4] for c in range(dimension)]
    )
    columns = np.argsort(-shares)[: min((shares > tuning.RIDGE).sum(), int(2 * room / count))]
    if not len(columns):
        return weighted
    efforts = np.sqrt(shares[columns].clip(max=1e100))
    parts: list[tuple[np.ndarray, ...]] = [
        (np.arange(count), probes.points, probes.levels, staying)
    ]
    for column, size in zip(columns, np.clip(room * efforts / efforts.sum(), count / 4, 4 * count)):
        parts.append(probes.outward(is_free, column, int(size))[:4])
        staying *= probes.staying(is_free, column)
        is_free &= ~probes.is_out[:, column]  # a row that is out along two belongs to the first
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
