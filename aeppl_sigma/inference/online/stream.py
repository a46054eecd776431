"""New rows, one at a time, from the message at the end of the old ones."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from aeppl_sigma.backend.building import building
from aeppl_sigma.inference.density.backends import Host
from aeppl_sigma.inference.density.density import REFIT_ROUNDS, Density
from aeppl_sigma.inference.density.grids import draw_grid
from aeppl_sigma.inference.density.layout import Layout
from aeppl_sigma.inference.density.planner import Planning, plan
from aeppl_sigma.inference.estimates.averages import (
    Estimate,
    JointParticles,
    averaged,
    evidence_of,
    exactly,
)
from aeppl_sigma.inference.estimates.continuous import ContinuousMarginal, NormalMarginal, Particles
from aeppl_sigma.inference.estimates.marginals import finite_marginal
from aeppl_sigma.inference.estimates.readouts import Reading
from aeppl_sigma.inference.estimates.tails import HEAVY
from aeppl_sigma.inference.estimates.weighted import DEFAULT_TOLERANCE, WeightedRows, largest_share
from aeppl_sigma.inference.estimates.weights import effective_size, normalised
from aeppl_sigma.inference.online.filters import Arrays, Filter, Grid, require
from aeppl_sigma.inference.online.growth import Rows
from aeppl_sigma.inference.online.readers import Mixed, Reader
from aeppl_sigma.inference.online.window import Frame, Window, filter_of
from aeppl_sigma.inference.particles.modes import Mode, square_root
from aeppl_sigma.inference.particles.proposal import Mixture
from aeppl_sigma.inference.results.marginal import Marginal
from aeppl_sigma.ops import compile_graph

import numpy as np

_REPLICATES = 16
_ROWS, _ROWS_WITH_GRIDS, _MOST_ROWS = 4096, 1024, 1 << 16
"""The joint particles at the default tolerance; and the most at any."""

LEAST_SHARE = 1 / 8
"""Particles have degenerated once they are worth a smaller share of their number."""

MOST_REGRET = 7.0
"""New data that some point explains better by so much, in log density, may favour another mode."""

_FIRST_SHARE = 0.7
"""New particles are doubled while their errors are above this share of the tolerance."""

_MISFIT = 1.5
"""A grid serves while its shift in spreads, plus the log of its scale, is off by less."""

_MOST_DIMENSIONS, _MOST_NODES = 32, 256
_SD_TOLERANCE = 0.04
_ERROR_FLOOR = 3e-3
"""No smaller error is stated, as replicates cannot see the tails that none of them reaches."""

_COUNTS = 32, 64, 128, 512, 2048
"""The numbers of states that the forecast of a count is tried on."""

_BLOCK = 256
"""New rows are kept in arrays of this many."""

_NO_LABEL = np.empty(1, object)


class Fit(NamedTuple):
    """The result that new data go on from, and what its method asks for.

    A replay reads only the last state, so the errors of the parameters do not count in it.
    """

    result: Any
    planning: Planning
    tolerance: float
    is_replay: bool


class Group(NamedTuple):
    """Joint particles that share the shifts of their grids, with the message for each.

    `rest` is the log density of the window's old rows, less the chain, while those rows stay.
    """

    points: np.ndarray
    message: Arrays
    grid: Any = None
    rest: Any = None


class _Regressed(Density):
    """A density whose grids follow the global latents linearly, if those of a pilot nearly do.

    To fit the grids of each row would take many times as long as to filter on them.
    """

    _slopes: Any = None

    def fit_to(self, pilot: np.ndarray) -> None:
        parts = (self.with_proposals(pilot[chunk])[1:] for chunk in self.chunks(len(pilot)))
        fitted = [np.concatenate(x) for x in zip(*parts)]
        self._units, spreads = (pilot.mean(0), pilot.std(0)), np.hstack(fitted[1::2])
        wanted = np.stack([np.hstack(fitted[::2]), np.log(spreads)])
        slopes = np.linalg.pinv(features := self._features(pilot)) @ wanted
        shift, scale = abs(features @ slopes - wanted)
        if np.median((shift / spreads + scale).max(1)) < _MISFIT:
            self._slopes = np.split(slopes, np.cumsum([x.shape[1] for x in fitted[::2]]), 2)[:-1]

    def _features(self, points: np.ndarray) -> np.ndarray:
        return np.c_[np.ones(len(points)), ((points - self._units[0]) / self._units[1]).clip(-3, 3)]

    def with_proposals(self, points: Any, nearby: Sequence[Any] = ()) -> Any:
        if self._slopes is None:
            return super().with_proposals(points, nearby)
        found = (self._features(points) @ slopes for slopes in self._slopes)
        rows = [points, *(x for centre, scale in found for x in (centre, np.exp(scale)))]
        return [x.astype(self.layout.points.dtype) for x in rows]


class Stream:
    """What stays the same from one fit to the next: the window, and the joint particles."""

    def __init__(self, fit: Fit, key: int) -> None:
        result, planning, tolerance, self.is_replay = fit
        problem, self.seed = result.problem, result.expectations.seed
        design = plan(problem, planning)
        self.exact, self.tolerance = not design.core.continuous, tolerance
        own = filter_of(design, problem.values, None)
        require(own.layout.dimension <= _MOST_DIMENSIONS and result.exact == self.exact)
        # A short chain has closed forms that a long one has not.
        planning = planning._replace(closed_forms=bool(design.core.conditionals))
        self.window = Window(problem, key, planning, own.has_plates)
        self.length, self._result = len(problem.values[key]), result
        self._data = slice(sum(i < len(problem.source.free) for i in self.window.moving), -1)
        self.key, self.improper = key, result.improper
        self.variable = problem.source.observed[key - len(problem.source.free)]
        self.shape = (1, *problem.values[key].shape[1:])
        self.parameters: Arrays = ()
        self.particles, self._design = planning.particles, design
        rows = _ROWS if own.path is None else _ROWS_WITH_GRIDS // (1 + self.is_replay)
        self._rows = min(rows * max(DEFAULT_TOLERANCE / tolerance, 1) ** 2, _MOST_ROWS)

    @cached_property
    def start(self) -> "Position":
        """The position at the end of the old data, on grids as fine as the tolerance needs."""
        fit, weighted, most = self._result, self._result.expectations.weighted, 4 * self._rows
        aim = self.tolerance * (1 + self.is_replay)
        while True:
            own = filter_of(self._design, fit.problem.values, self.particles)
            position = self._boundary(own, fit.problem.values, weighted)
            self.signature = own.signature
            if own.path is not None and not position.log_evidence_se < aim:
                self.particles *= 2
                require(own.layout.locals[own.path].block.size < _MOST_NODES)
            elif self._rows < most and position.error_share() > _FIRST_SHARE:
                self._rows *= 2
            else:
                break
        self._test_shift(position)
        if self.exact:  # the same sum, but for its rounding
            return replace(position, log_weights=weighted.log_weights)
        # The particles must hold all the modes that the fit found.
        error = math.hypot(position.log_evidence_se, fit.log_evidence_se)
        require(abs(position.log_evidence - fit.log_evidence) < 5 * error)
        return position.checked()

    def _boundary(self, own: Filter, values: Arrays, weighted: WeightedRows) -> "Position":
        density, rng = _Regressed(own.layout, values, Host()), np.random.default_rng([self.seed, 6])
        count, path = 1 if self.exact else _REPLICATES, own.path
        points, log_proposal = np.empty((count, 0)), np.zeros(count)
        if density.dimension:
            proposal = _proposal(density, weighted)
            points, log_proposal = proposal.draw(int(self._rows / count), count, rng)
            if not self.is_replay:
                self.parameters = [_latents(own.layout, values, points), points]
        if path is not None:
            density.grids = density.new_grids(rng)
            density.start_chains_from(np.median(points, 0))
            if density.dimension:
                density.fit_to(proposal.draw(12 + 12 * density.dimension, 1, rng)[0])
        parts: dict[int, list[Arrays]] = defaultdict(list)
        particles, log_weights = JointParticles.of(points, log_proposal, count, rng), -log_proposal
        for span, rows, grids in particles.batches(density, True):
            total, *found = own.boundary(*values, *rows, *(x for grid in grids for x in grid))
            if path is not None:
                found += [x[:, -1:] for x in rows[1 + 2 * path :][:2]] + [
                    x[-1:] for x in grids[path]
                ]
            log_weights[span] += total
            parts[span.start * count // len(points) if grids else 0].append([rows[0], *found])
        groups = []
        by_row = [True, *(x.type.shape[0] is None for x in own.message), True, True, False, False]
        for batches in parts.values():
            each = [np.concatenate(x) if on else x[0] for x, on in zip(zip(*batches), by_row)]
            grid = None if path is None else Grid(*each[2:])
            groups.append(Group(each[0], each[1 : 1 + len(own.message)], grid))
        return Position(self, groups, _defined(log_weights), self.window.start)

    def advance(self, position: "Position", row: Arrays) -> "Position":
        """The position after one more `row` of all that is moving, which its label follows."""
        short, count = position.short, position.count
        long, following = self.window.slide(short, row[:-1], count)
        frame = self.window.frame(short, long, self.particles)
        if not frame.is_tested:
            self._test(frame, short, long, position)
        groups, gains, earlier, own = [], [], frame.before, frame.after
        for number, (points, message, old, rest) in enumerate(position.groups):
            new = old and self._next_grid(own, long, position.groups[number], [count, number])
            total, *found = own.step(*own.arguments(long, points, old, new), *message)
            if rest is None or frame is not position.frame:
                (rest,) = earlier.rest(*earlier.arguments(short, points, old, old))
            gains.append(total - rest)
            stays = following is short and old is None
            groups.append(Group(points, found[: len(message)], new, rest if stays else None))
        log_weights = _defined(position.log_weights + np.concatenate(gains))
        rows, gaps = position.rows_with(row), [np.isnan(x) for x in row[self._data]]
        after = Position(self, groups, log_weights, following, *rows, frame, long)
        if count and all(x.all() for x in gaps):
            after.before = (*position.before[-_BLOCK:], replace(position, before=()))
        after.is_steady = self.exact and self.window.is_plain and not gaps[0].any()
        return after.checked()

    def repeat(self, position: "Position", value: Any) -> "Position | None":
        """As `advance` from a steady position, where only the numbers in the last row change."""
        frame, long, slot = position.frame, list(position.long), self.window.slots[0]
        row = np.array(value, long[slot].dtype, ndmin=long[slot].ndim)
        if row.shape != self.shape or np.ndim(value) < row.ndim - 1 or math.isnan(row.sum()):
            return None
        long[slot] = np.concatenate([position.short[slot], row])
        require(frame.holds_for(position.short, long, self.particles))
        frame.check(long)
        ((points, message, _, rest),) = position.groups
        total, *message = frame.after.step(*long, points, *message)
        groups, rows = [Group(points, message, None, rest)], position.rows_with([row, _NO_LABEL])
        log_weights = position.log_weights + (total - rest)
        after = Position(self, groups, log_weights, position.short, *rows, frame, long, (), True)
        return after if math.isfinite(after.log_evidence) else None

    def _next_grid(self, own: Filter, values: Arrays, group: Group, seed: list[int]) -> Grid:
        """A grid that fits the next state, with a shift that played no part in fitting it."""
        rng, (points, message, old, _) = np.random.default_rng([self.seed, *seed]), group
        new = Grid(old.centre, old.spread, *draw_grid(1, old.nodes.size, rng))
        for _ in range(REFIT_ROUNDS):
            *_, move, scale = own.step(*own.arguments(values, points, old, new), *message)
            new = new._replace(centre=new.centre + new.spread * move, spread=new.spread * scale)
            if not np.mean(abs(move) + abs(np.log(scale)) > _MISFIT) > 0.1:
                break
        return Grid(new.centre, new.spread, *draw_grid(1, old.nodes.size, rng))

    def _test_shift(self, position: "Position") -> None:
        """The last step must not depend on how many came before, as it would on a counter."""
        both, (points, message, grid, _), found = self.window.shifted(), position.groups[0], []
        frame = self.window.frame(*both, self.particles)
        require(frame.before.signature == frame.after.signature == self.signature)
        for own, values in zip((frame.before, frame.after), both):
            given = own.arguments(values, points, grid, grid)
            total, *following = own.step(*given, *message)
            found.append([total - own.rest(*given)[0], *following[: len(message)]])
        best = position.log_weights[: len(points)].argmax()
        require(np.isfinite(found[0][0][best]))
        for a, b in zip(*found):
            require(np.allclose(a[best % len(a)], b[best % len(b)], rtol=1e-9, atol=1e-9))

    def _test(self, frame: Frame, short: Arrays, long: Arrays, position: "Position") -> None:
        """A step must be all that sets the window apart from the one without its last row."""
        before, after, (points, _, grid, _) = frame.before, frame.after, position.groups[0]
        require(before.signature == after.signature == self.signature)
        require(before.readers == after.readers)
        old = before.arguments(short, points, grid, grid)
        new = after.arguments(long, points, grid, grid)
        total, *message = before.boundary(*old)
        with np.errstate(invalid="ignore"):
            found = total + after.step(*new, *message)[0] - before.rest(*old)[0]
            expected = after.boundary(*new)[0]
            agrees = abs(found - expected) < 1e-10 * (1 + abs(expected))
        weights = normalised(np, position.log_weights[: len(points)])
        require(weights @ agrees > 0.99)
        frame.is_tested = True


def within(estimate: Estimate, tolerance: float) -> Estimate:
    """`estimate`, unless its errors call for new particles."""
    require(error_share(estimate, tolerance) <= 1)
    return estimate


def error_share(estimate: Estimate, tolerance: float) -> float:
    """The largest error of a mean or an sd, as a share of what is allowed."""
    of_sd = 0 if estimate.sd_error is None else estimate.sd_error / _SD_TOLERANCE
    return largest_share(np.fmax(estimate.error / tolerance, of_sd), estimate)


def _defined(log_weights: np.ndarray) -> np.ndarray:
    return np.where(log_weights < np.inf, log_weights, -np.inf)


def _latents(layout: Layout, values: Arrays, points: np.ndarray) -> np.ndarray:
    """The global latents at these coordinates, side by side."""
    lifted = [layout.lifter(site.latent).value for site in layout.global_sites]
    found = compile_graph([*layout.core.model.inputs, layout.points], lifted)(*values, points)
    return np.concatenate([x.reshape(len(points), -1) for x in found], 1)


def _proposal(density: Density, weighted: WeightedRows) -> Any:
    """The fit's own proposal; or else one with the moments of its draws."""
    ours, theirs = (
        [site.name for site in x.global_sites] for x in (density.layout, weighted.layout)
    )
    require({*ours} <= {*theirs})
    if ours == theirs and isinstance(weighted.proposal, Mixture):
        return weighted.proposal
    points = weighted.as_starts(
        density.layout, np.zeros((len(weighted.log_weights), density.dimension))
    )
    weights = normalised(np, log_weights := np.sort(weighted.log_weights)[::-1])
    factor = square_root(np.atleast_2d(np.cov(points.T, aweights=weights)))
    first = Mixture.around([Mode(weights @ points, factor, 0.0)], *density.prior())
    return first.refitted(points, log_weights, grow=2)


@dataclass(eq=False)
class Position:
    """A stream after `count` new rows. It never changes, and shares its rows with later ones.

    Attributes
    ----------
    short, long
        The window's values before the next row, and those of the `frame` of the last row.
    blocks, tail
        The new rows: in full blocks, and then one by one.
    before
        The positions since the last data, which the rows after them tell nothing about.
    is_steady
        Whether the stream is exact, the data are all that moves, and the last row has no gap.
    """

    stream: Stream
    groups: Sequence[Group]
    log_weights: np.ndarray
    short: Arrays
    count: int = 0
    blocks: tuple[Arrays, ...] = ()
    tail: tuple[Arrays, ...] = ()
    frame: Any = None
    long: Arrays = ()
    before: tuple["Position", ...] = ()
    is_steady: bool = False

    def rows_with(self, row: Arrays) -> tuple[int, Any, Any]:
        """The `count`, the `blocks` and the `tail` with one more row."""
        if len(tail := (*self.tail, row)) < _BLOCK:
            return self.count + 1, self.blocks, tail
        return self.count + 1, (*self.blocks, list(map(np.concatenate, zip(*tail)))), ()

    def columns(self, first: int = 0) -> Arrays:
        """The new rows from the `first` on, and then their labels."""
        parts = zip(*self.blocks[first // _BLOCK :], *self.tail)
        return [np.concatenate(x)[first % _BLOCK :] for x in parts]

    def rows(self, first: int = 0) -> Rows:
        """The same by input."""
        return dict(zip(self.stream.window.moving, self.columns(first)))

    def __post_init__(self) -> None:
        self.log_evidence, error = evidence_of(self.log_weights, _REPLICATES)
        self.exact, self.improper = self.stream.exact, self.stream.improper
        self.log_evidence_se = 0.0 if self.exact else math.hypot(error, _ERROR_FLOOR)

    converged = True

    @property
    def diagnostics(self) -> dict[str, float]:
        """As those of a `Result`."""
        is_weighted = self.groups[0].points.size
        return {"effective_draws": effective_size(np, self.log_weights)} if is_weighted else {}

    def checked(self) -> "Position":
        """Itself, unless the data are impossible or the particles must move."""
        stream = self.stream
        require(math.isfinite(self.log_evidence))
        require(self.log_evidence_se <= stream.tolerance * (3 if self.groups[1:] else 1))
        if self.groups[0].points.size:
            # A mode that no particle is near cannot show in their weights, so a fit looks anew.
            require(self.count <= stream.length)
            require(effective_size(np, self.log_weights) > LEAST_SHARE * len(self.log_weights))
            require(self.error_share() <= 1)
            if self.count:
                first = stream.start
                gains = (self.log_weights - first.log_weights)[first.log_weights > -np.inf]
                require(gains.max() < self.log_evidence - first.log_evidence + MOST_REGRET)
        return self

    def error_share(self) -> float:
        """The largest error of the parameters, as a share of what a lookup of them allows.

        One with a heavy tail is judged by its coordinates.
        """
        stream, shares = self.stream, []
        for x in stream.parameters:
            found = averaged(Reading(x), self.log_weights, _REPLICATES)
            shares.append(error_share(found, stream.tolerance))
            if np.all(found.kurtosis < HEAVY):
                break
        return min(shares, default=0)

    def _estimate(self, reading: Reading) -> Estimate:
        if self.stream.exact:
            return exactly(reading)
        found = averaged(reading, self.log_weights, _REPLICATES)
        found = replace(found, error=np.asarray(np.hypot(found.error, _ERROR_FLOOR * found.sd)))
        return within(found, self.stream.tolerance)

    def _read(self, program: Any) -> list[Arrays]:
        own, groups = self.frame.after, self.groups
        return [
            program(*own.arguments(self.long, x, grid, grid), *message)
            for x, message, grid, _ in groups
        ]

    def marginal(self, key: Any, refit: Callable[[], Marginal]) -> Marginal:
        """The marginal of what reads only the global latents and the last row.

        Its quantiles are those of the `refit`, unless it is a mixture of points or of normals.
        """
        flat, name = self.stream.window.latest(key)
        require(flat is not None)
        for most in _COUNTS:
            reader, estimate = self._estimated(flat, most)
            if not reader.is_cut:
                break
            beyond = estimate.probs[..., estimate.states >= most - 2].sum()
            if beyond < (1e-13 if self.exact else 1e-5):
                break
            require(most < _COUNTS[-1])
        if estimate.states is not None:
            return finite_marginal(name, estimate, reader.is_cut)
        require(self.exact or np.all(estimate.kurtosis < HEAVY))
        if reader.is_normal and self.stream.exact and not reader.layout.blocks:
            return NormalMarginal(name, estimate)
        if reader.is_normal or reader.moments.variance is None:
            return Mixed(name, estimate, partial(self._components, reader), self.stream.exact)
        return ContinuousMarginal(name, estimate, partial(_particles_of, refit))

    def _estimated(self, flat: Any, most: int) -> tuple[Reader, Any]:
        readers = self.frame.readers
        if (flat, most) not in readers:
            readers[flat, most] = None  # a failure is remembered too
            with building():
                readers[flat, most] = Reader(self.frame, flat, most)
        require(reader := readers[flat, most])
        # A reader that was built at other values may have relied on them.
        require(self.frame.fits(reader.layout.core.model, self.long))
        first, *_ = readings = list(map(reader.readout.read, self._read(reader.program)))
        if len(readings) > 1:
            means, variances = zip(*((x.mean, x.variance) for x in readings))
            variance = None if first.variance is None else np.concatenate(variances)
            first = Reading(np.concatenate(means), variance, first.states)
        estimate = self._estimate(first)
        require(np.isfinite(estimate.mean + estimate.sd).all())
        return reader, estimate

    def _components(self, reader: Reader) -> list[np.ndarray]:
        parts, program = reader.components
        size, lists = len(parts[0].outputs), []
        for results, group in zip(self._read(program), self.groups):
            listed = [part.listed(results[i * size :][:size]) for i, part in enumerate(parts)]
            values = [listed[0][0], np.sqrt(listed[1][0]) if listed[1:] else 0, listed[0][1]]
            lists.append(np.broadcast_arrays(*values, np.empty((len(group.points), 1)))[:3])
        means, sds, probs = np.concatenate(lists, 2)
        weights = np.nan_to_num(probs) * normalised(np, self.log_weights)[:, None]
        return [
            np.where(weights > 0, x, 0).reshape(*parts[0].shape, -1) for x in (means, sds, weights)
        ]


def _particles_of(refit: Callable[[], Marginal]) -> Particles:
    return refit().particles()
