"""Weighted averages over the rows, with their errors from independent replicates."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import islice, pairwise
from typing import Any

from aeppl_sigma.inference.caches import Memo
from aeppl_sigma.inference.density.backends import Arrays, Staged
from aeppl_sigma.inference.density.density import Density, power_of_two
from aeppl_sigma.inference.density.layout import Grids, Layout
from aeppl_sigma.inference.estimates.readouts import Reading, Readout
from aeppl_sigma.ops.arrays import arrays_of

import numpy as np
from aesara.graph.basic import ancestors

_CACHED = 1 << 16
"""So many numbers stay in the cache while they are summed."""

_DEPTH = 200
"""A row whose log weight is so far below the top has none, and may hold anything."""


@dataclass(frozen=True)
class JointParticles:
    """Joint particles of the global latents: equally long, independent replicates end to end.

    Attributes
    ----------
    points, log_proposal
        Rows of unconstrained coordinates, and the log density that each was drawn from.
    seeds
        For each replicate, that of its local grids.
    resident
        If a device drew the points: its blocks of them, each after the positions of its rows.
    """

    points: np.ndarray
    log_proposal: np.ndarray
    seeds: np.ndarray
    resident: Memo = field(default_factory=Memo, init=False)

    @classmethod
    def of(
        cls, points: np.ndarray, log_proposal: Any, replicates: int, rng: np.random.Generator
    ) -> "JointParticles":
        """`points` that fall into so many `replicates`, whose spread measures the errors."""
        log_proposal = np.broadcast_to(log_proposal, len(points))
        return cls(points, log_proposal, rng.integers(1 << 62, size=replicates))

    def grids(self, density: Density, replicate: int) -> Grids:
        """The local grids of one replicate."""
        seed = self.seeds[replicate]
        return density.new_grids(np.random.default_rng(seed)) if density.layout.locals else []

    def batches(
        self, density: Density, fit: bool, copies: int = 1
    ) -> Iterator[tuple[slice, Arrays, Grids]]:
        """Ranges of rows that can run together, their proposals, `fit` or not, and their grids."""
        length = len(self.points) // (len(self.seeds) if density.layout.locals else 1)
        grids = lru_cache(1)(partial(self.grids, density))
        for chunk in density.chunks(len(self.points), copies):
            rows = (density.with_proposals if fit else density.with_priors)(self.points[chunk])
            first, last = chunk.start, chunk.start + len(rows[0])
            for start, stop in pairwise(
                [first, *range(first - first % length + length, last, length), last]
            ):
                own = [x[start - first : stop - first] for x in rows]
                yield slice(start, stop), own, grids(start // length)


@dataclass(frozen=True)
class Estimate:
    """A quantity's posterior: its mean, the mean's standard error, and its sd or probabilities.

    Attributes
    ----------
    kurtosis
        Of each entry, as far as the rows show it: the mean square of their second moments, over
        the square of the mean.
    """

    mean: np.ndarray
    sd: np.ndarray
    error: np.ndarray
    states: Any = None
    probs: np.ndarray | None = None
    sd_error: np.ndarray | None = None
    kurtosis: Any = 1

    def pooled(self, other: "Estimate", share: float) -> "Estimate":
        """With the estimate from `other` rows, which are independent and have this `share`."""

        def mixed(ours: Any, theirs: Any) -> np.ndarray:
            return np.asarray((1 - share) * ours + share * theirs)

        def error(ours: Any, theirs: Any) -> np.ndarray:
            return np.asarray(np.hypot((1 - share) * ours, share * theirs))

        between = share * (1 - share) * (self.mean - other.mean) ** 2
        return Estimate(
            mixed(self.mean, other.mean),
            np.asarray(np.sqrt(mixed(self.sd**2, other.sd**2) + between)),
            error(self.error, other.error),
            self.states,
            None if self.probs is None else mixed(self.probs, other.probs),
            None if self.sd_error is None else error(self.sd_error, other.sd_error),
            np.maximum(self.kurtosis, other.kurtosis),
        )


class _Sums(Staged):
    """A quantity's weighted sums in each replicate, about its mean in a central row.

    So no digits cancel, and a heavy tail shows in the kurtosis.
    """

    def __init__(self, replicates: int, shape: tuple[int, ...], states: Any) -> None:
        self.states, self.shape = states, shape
        self.origin = np.zeros(math.prod(shape if states is None else shape[:-1]))
        self.probs = np.zeros(0 if states is None else math.prod(shape))
        self.powers = np.zeros((3, replicates, self.origin.size))

    def centre_on(self, reading: Reading, central: Any, is_new: Any) -> None:
        """Take the origin from the `central` row, if all that was added before has no weight."""
        xp, best = arrays_of(self.origin).xp, reading.mean[central % len(reading.mean)].ravel()
        if self.states is not None:
            best = best.reshape(-1, len(self.states)) @ xp.asarray(self.states, float)
        self.origin = xp.where(is_new, xp.where(xp.isfinite(best), best, 0), self.origin)

    def add(self, reading: Reading, weights: Any, shares: slice) -> None:
        """`weights` has a row for each replicate in `shares`, and a column for each row read."""
        xp = (arrays := arrays_of(weights)).xp
        probs, terms = self._terms(reading, weights, xp is not np)
        if xp is np and not np.isfinite(terms).all():
            probs, terms = self._terms(reading, weights, True)
        own = np.s_[: len(terms), shares]
        self.probs = self.probs + probs
        self.powers = arrays.put(self.powers, own, self.powers[own] + terms)

    def _terms(self, reading: Reading, weights: Any, mends: bool) -> tuple[Any, Any]:
        """What `probs` and `powers` gain. If it `mends`, rows without weight may hold anything."""
        xp, count = arrays_of(weights).xp, weights.shape[1]

        def flat(x: Any) -> Any:
            if x.shape != (count, *self.shape):
                x = xp.broadcast_to(x, (count, *self.shape))
            x = x.reshape(count, math.prod(self.shape))
            return xp.where(weights.any(0)[:, None], x, 0) if mends else x

        values = flat(reading.mean)
        if self.states is not None:
            # Sums over rows come first: they leave far less to multiply by the states.
            offsets = xp.asarray(self.states, float) - self.origin[:, None]
            sums = (weights @ values).reshape(len(weights), *offsets.shape)
            terms = [xp.einsum("rns,ns->rn", sums, x) for x in (offsets, offsets**2)]
            if len(self.states) > 2:
                values = values.reshape(len(values), *offsets.shape)
                terms.append(weights @ xp.einsum("rns,ns->rn", values, offsets**2) ** 2)
            return sums.sum(0).ravel(), xp.asarray(terms)
        values = values - self.origin
        squares = values * values
        if reading.variance is not None:
            squares += flat(reading.variance)
        if mends:  # far in a tail, a particle rounds onto a domain's edge
            lost = ~xp.isfinite(squares) & (weights.max(0) < 1e-12 * weights.max())[:, None]
            squares = xp.where(lost | ~weights.any(0)[:, None], 0, squares)
            values = xp.where(lost, 0, values)
        terms = [weights @ values, weights @ squares]
        squares *= squares
        return 0, xp.asarray([*terms, weights @ squares])

    def estimate(self, totals: np.ndarray) -> Estimate:
        first, second, fourth = self.powers[:, : len(totals)]
        mean, error = _pooled(first, totals)
        ratios = fourth.sum(0) * totals.sum() / second.sum(0) ** 2
        kurtosis = np.where(fourth.sum(0) < np.inf, np.fmax(ratios, 1), np.inf)
        if self.states is not None:
            probs = (self.probs / totals.sum()).reshape(self.shape)
            estimate = _of_states(self.states, probs, error.reshape(self.shape[:-1]))
            return replace(estimate, kurtosis=kurtosis.reshape(self.shape[:-1]))
        centred = second - mean * (2 * first - totals[:, None] * mean)
        variance, variance_error = _pooled(centred, totals)
        sd = np.sqrt(np.maximum(variance, 0))
        parts = mean + self.origin, sd, error, variance_error / (2 * sd)
        mean, sd, error, sd_error = (x.reshape(self.shape) for x in parts)
        return Estimate(mean, sd, error, sd_error=sd_error, kurtosis=kurtosis.reshape(self.shape))


class _Averages(Staged):
    """The `sums` of some quantities, and each replicate's total weight, relative to the `top`."""

    def __init__(self, replicates: int, forms: Iterable[Any] = ()) -> None:
        self.sums = [_Sums(replicates, *form) for form in forms]
        self.totals, self.top = np.zeros(replicates), np.array(-np.inf)

    def add(
        self, readings: Iterable[Reading], log_weights: Any, log_proposal: Any, labels: Any
    ) -> None:
        """Some rows, and the replicate of each."""
        xp = (arrays := arrays_of(self.totals)).xp
        own = xp.where(log_weights < np.inf, log_weights, -np.inf)
        top = xp.maximum(self.top, own.max())
        has_weight, is_new = own > top - _DEPTH, top > self.top + _DEPTH
        shares = slice(None)
        if xp is np:
            if not has_weight.any():
                return
            shares = slice(labels[0], labels[-1] + 1)
        weights = xp.where(has_weight, xp.exp(own - top), 0)
        weights = weights * (labels == np.arange(len(self.totals))[shares, None])
        factor = xp.where(is_new, 0, xp.where(top > self.top, xp.exp(self.top - top), 1))
        totals = self.totals * factor
        self.top, self.totals = top, arrays.put(totals, shares, totals[shares] + weights.sum(1))
        # The densest row, as the heaviest often lies far in a tail.
        central = xp.where(has_weight, own + log_proposal, -np.inf).argmax()
        for position, reading in enumerate(readings):
            if position == len(self.sums):
                self.sums.append(_Sums(len(totals), reading.mean.shape[1:], reading.states))
            each = self.sums[position]
            if xp is not np or factor < 1:
                each.powers, each.probs = (
                    xp.where(is_new, 0, x * factor) for x in (each.powers, each.probs)
                )
                each.centre_on(reading, central, is_new)
            each.add(reading, weights, shares)

    def estimates(self, replicates: int) -> list[Estimate]:
        """There are none if no row had any weight."""
        return [x.estimate(self.totals[:replicates]) for x in self.sums if self.top > -np.inf]


def _pooled(sums: np.ndarray, totals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ratio of all replicates' weighted `sums` to their `totals` of weights, and its error."""
    total, replicates = totals.sum(), len(totals)
    mean = sums.sum(0) / total
    deviations = (sums - totals[:, None] * mean) / total
    return mean, np.sqrt((deviations**2).sum(0) * replicates / max(replicates - 1, 1))


def _of_states(states: Any, probs: np.ndarray, error: np.ndarray) -> Estimate:
    numbers = np.asarray(states, float)
    offsets = numbers - numbers[len(numbers) // 2]
    mean = probs @ offsets
    sd = np.sqrt(np.maximum(probs @ offsets**2 - mean**2, 0))
    return Estimate(
        np.asarray(mean + numbers[len(numbers) // 2]), np.asarray(sd), error, states, probs
    )


def exactly(reading: Reading) -> Estimate:
    """The estimate from the only row."""
    mean = reading.mean[0, ...]
    # A result may be a view of a constant. Large probabilities are always the kernels' own.
    if reading.states is None or mean.size < 1e6 or not mean.flags.writeable:
        mean = np.array(mean, mean.dtype if mean.dtype.kind == "f" else float)
    if reading.states is not None:
        return _of_states(reading.states, mean, np.zeros(mean.shape[:-1]))
    variance = 0 if reading.variance is None else reading.variance[0]
    sd: Any = np.sqrt(np.maximum(variance, 0))
    return Estimate(mean, sd if sd.shape == mean.shape else sd + 0 * mean, np.zeros(mean.shape))


def average(
    density: Density,
    rows: JointParticles,
    readouts: Sequence[Readout],
    log_weights: np.ndarray | None = None,
) -> tuple[np.ndarray, list[Estimate]]:
    """The log weight of each row, unless given, and the estimate of each readout.

    There are no estimates if no row has any weight.
    """
    key = tuple(readouts), log_weights is None
    reader = density.layout.memo(key, partial(_Reader, density.layout, *key))
    replicates, count = len(rows.seeds), len(rows.points)
    if count == 1:
        arguments = density.with_proposals(rows.points)
        level, readings = reader.read(density, arguments, rows.grids(density, 0))
        found = level - rows.log_proposal if log_weights is None else log_weights
        if not readouts or not math.isfinite(found[0]):
            return found, []
        with np.errstate(all="ignore"):
            return found, list(map(exactly, readings))

    found = np.empty(count) if log_weights is None else log_weights
    labels = np.arange(count) // (count // replicates)
    with np.errstate(all="ignore"):
        if density.backend.has_stages and all(readout.form for readout in readouts):
            averages = _on_device(density, reader, rows, labels, found)
            return found, averages.estimates(replicates)
        averages = _Averages(replicates)
        # Wide rows take longer to sum than to read, unless they stay in the cache.
        copies = (
            1 if reader.weighs else power_of_two(density.chunk_size() * density.dimension / _CACHED)
        )
        for chunk, arguments, grids in rows.batches(density, reader.fits, copies):
            level, readings = reader.read(density, arguments, grids)
            if log_weights is None:
                found[chunk] = level - rows.log_proposal[chunk]
            averages.add(readings, found[chunk], rows.log_proposal[chunk], labels[chunk])
        return found, averages.estimates(replicates)


class _Reader:
    """The graphs of some `readouts`, after that of the log density if it `weighs`."""

    def __init__(self, layout: Layout, readouts: tuple[Readout, ...], weighs: bool) -> None:
        self.layout, self.readouts, self.weighs = layout, readouts, weighs
        self.outputs = [layout.elimination.log_partition] if weighs else []
        self.outputs += [x for each in readouts for x in each.outputs]

    @cached_property
    def fits(self) -> bool:
        """Whether they read local proposals."""
        return not {x.spread for x in self.layout.locals}.isdisjoint(ancestors(self.outputs))

    def read(self, density: Density, rows: Arrays, grids: Grids) -> tuple[Any, Iterator[Reading]]:
        """The log density of the `rows`, or None; and the readings, which are made on demand."""
        results = iter(density.call(density.program(self, lambda: self.outputs), rows, grids))
        readings = (x.read([*islice(results, len(x.outputs))]) for x in self.readouts)
        return next(results) if self.weighs else None, readings


def _on_device(
    density: Density, reader: _Reader, rows: JointParticles, labels: np.ndarray, found: np.ndarray
) -> _Averages:
    """The sums of all `rows`, whose log weights go to `found` if the `reader` weighs."""
    backend = density.backend
    # Most numbers of replicates share a program.
    averages = _Averages(max(len(rows.seeds), 32), (x.form for x in reader.readouts))
    groups, parts = len(rows.seeds) if density.layout.locals else 1, []
    given = np.zeros(len(found)) if reader.weighs else found
    for replicate, group in enumerate(np.split(np.arange(len(found)), groups)):
        grids = rows.grids(density, replicate)
        blocks: Any = (
            (own, rows.points[own]) for own in map(group.take, density.batches(len(group)))
        )
        if rows.resident and groups == 1 and not reader.weighs:
            blocks = rows.resident.values()
        for own, points in blocks:
            own_weights = np.where(np.diff(own, prepend=-1) > 0, given[own], -np.inf)
            batch = points, own_weights, rows.log_proposal[own], labels[own]
            averages, log_weights = density.run(_weighed, reader, averages, grids, *batch)
            parts.append((own, log_weights))
    for own, log_weights in backend.fetch(parts) if reader.weighs else ():
        found[own[0] : own[-1] + 1] = log_weights[: own[-1] + 1 - own[0]]
    return backend.fetch(averages)


def _weighed(
    density: Density, reader: _Reader, averages: _Averages, grids: Grids, *batch: Any
) -> tuple[_Averages, Any]:
    points, log_weights, log_proposal, labels = batch
    rows = (density.with_proposals if reader.fits else density.with_priors)(
        points.reshape(len(labels), density.dimension)
    )
    level, readings = reader.read(density, rows, grids)
    log_weights = log_weights + level - log_proposal if reader.weighs else log_weights
    averages.add(readings, log_weights, log_proposal, labels)
    return averages, log_weights


def averaged(reading: Reading, log_weights: np.ndarray, replicates: int) -> Estimate:
    """The estimate from a reading of all the rows, which have these weights."""
    averages, count = _Averages(replicates), len(log_weights)
    averages.add([reading], log_weights, 0, np.arange(count) // (count // replicates))
    return averages.estimates(replicates)[0]


def evidence_of(log_weights: np.ndarray, replicates: int) -> tuple[float, float]:
    """The log of the mean weight, and its standard error."""
    if len(log_weights) == 1:
        return float(log_weights[0]), 0.0
    if (top := log_weights.max()) == -np.inf:
        return -np.inf, 0.0
    means = np.exp(log_weights - top).reshape(replicates, -1).mean(1)
    spread = means.std(ddof=1) / means.mean() if replicates > 1 else 0.0
    return float(top + np.log(means.mean())), float(spread / np.sqrt(replicates))
