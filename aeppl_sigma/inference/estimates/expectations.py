"""What follows from a solved lattice without refining it: expectations, particles and draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from aeppl_sigma.errors import TooLarge
from aeppl_sigma.inference.density.backends import Host
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.density.impossible import require_range
from aeppl_sigma.inference.density.layout import BeliefGraphs, Layout
from aeppl_sigma.inference.density.merging import Merged, UnmergedDensity
from aeppl_sigma.inference.density.planner import Design
from aeppl_sigma.inference.density.windows import Windows
from aeppl_sigma.inference.estimates.averages import Estimate, JointParticles, average
from aeppl_sigma.inference.estimates.draws import Draws, complete, draw_lattice
from aeppl_sigma.inference.estimates.moments import Moments, discrete_predictions, moments_of
from aeppl_sigma.inference.estimates.readouts import (
    LatentStates,
    Readout,
    TooManyStates,
    readout_for,
)
from aeppl_sigma.inference.estimates.rearranged import UnmergedRows, at_entries, rearranged
from aeppl_sigma.inference.estimates.weighted import DEFAULT_TOLERANCE, WeightedRows, largest_share
from aeppl_sigma.inference.estimates.weights import capped, effective_size, normalised, resample
from aeppl_sigma.model.ir import Site

import numpy as np
from aesara.tensor.var import TensorVariable

Extension = tuple[Layout, dict[Site, Estimate]]
"""A lattice with discrete predictions, and their estimates."""

_PREDICTION_CELLS = 2e8
"""The work past which predictions are drawn rather than summed."""

_BYTES_PER_STATE = 128
"""What a window of a count takes for each state, with its probabilities and their moments."""

_JOINT_CELLS = 3e7
"""The work past which a function of several entries at once is drawn rather than summed."""

_FRESH_CELLS = 1e9
"""The work that `sample` may spend on new rows, so that its draws do not repeat old ones."""

_TAIL_CELLS, _TAIL_ROWS = 5e7, 8000
"""The work that quantiles may spend on new rows, and how many effective ones they could use."""

_CLOSED_CELLS = 100
"""The work of one entry of a closed form."""

_REPEATS = 8
"""How many draws of a large closed form may share a row."""

_DRAW_CELLS = 1e7
_LEAST_SD = 1e-152


@dataclass(eq=False)
class Expectations:
    """Averages and draws under `weighted` rows, for the input `values`.

    Attributes
    ----------
    tolerance
        The error, in sds, that an answer from draws should stay within.
    fitted, wanted
        After the fit: its expectations, which lend their new rows, and all that draws must serve.
    """

    design: Design
    values: Sequence[Any]
    weighted: WeightedRows
    backend: Host
    seed: int
    tolerance: float = DEFAULT_TOLERANCE
    fitted: "Expectations | None" = None
    wanted: Sequence[TensorVariable] | None = None

    def __post_init__(self) -> None:
        self.core, self._forward = self.design.core, self.design.forward
        self._extended: dict[tuple[Site, ...], Extension | None] = {}

    @cached_property
    def _on_merged(self) -> "tuple[Merged, Expectations] | None":
        """If the fit merged identical entries: how, and the expectations on its own design."""
        if not isinstance(rows := self.weighted, UnmergedRows):
            return None
        design, values = rows.merged.design, rows.merged.values
        return rows.merged, replace(self, design=design, values=values, weighted=rows.as_fitted())

    def thinned(self, expression: TensorVariable) -> "Expectations | None":
        """These expectations on the `thinned` rows, if `expression` reads a large closed form."""
        closed = (site for each in self.core.conditionals for site in each.sites)
        if not self.weighted.thinned or set(self.core.ancestors(expression)).isdisjoint(closed):
            return None
        return replace(self, weighted=self.weighted.thinned)

    def density(self, layout: Layout) -> Density:
        """The density of another layout of the design, for the same inputs."""
        density: Density
        if self._on_merged:
            merged, own = self._on_merged
            inner = own.density(own.weighted.layout)
            density = UnmergedDensity(inner, merged.sources, layout, self.values, self.backend)
        else:
            density = Density(layout, self.values, self.backend, meshes=self.weighted.meshes)
        if layout.locals:
            density.grids = density.new_grids(np.random.default_rng(self.seed))
        if not self._on_merged:
            density.start_chains_from(self.weighted.best_row[0])
            density.predictor = self.weighted.predictor
        return density

    def evaluate(self, draws: Draws, expressions: Sequence[TensorVariable]) -> list[np.ndarray]:
        """`expressions` at each joint draw, or along an axis of length 1 if they read no latent."""
        return self._forward.evaluate(self.values, draws, expressions)

    @cached_property
    def heaviest_latents(self) -> dict[Any, np.ndarray]:
        """The values of the global latents at which the rounding of closed forms is judged."""
        point = self.weighted.best_row.astype(self.weighted.layout.points.dtype)
        return self.weighted.layout.global_latents(self.values, point)

    @cached_property
    def _in_one_row(self) -> "Expectations":
        """Which is all that an expression of the data needs."""
        particles, weighted = self.weighted.particles, self.weighted
        first = JointParticles(self.weighted.best_row, np.zeros(1), particles.seeds[:1])
        return replace(self, weighted=replace(weighted, particles=first, log_weights=np.zeros(1)))

    def _average(self, layout: Layout, readouts: Sequence[Readout]) -> list[Estimate]:
        weighted = self.weighted
        return average(self.density(layout), weighted.particles, readouts, weighted.log_weights)[1]

    @cached_property
    def predictions(self) -> list[Site]:
        """The predicted latents that can join the lattice."""
        return self.weighted.layout.memo("predictions", lambda: discrete_predictions(self.core))

    def extended(self, sites: Sequence[Site]) -> Extension | None:
        """The lattice with these `predictions` on it. None if that is too large."""
        key = tuple(sites)
        if key not in self._extended:
            try:
                self._extended[key] = self._extend(sites)
            except TooLarge:
                self._extended[key] = None
        return self._extended[key]

    def _extend(self, sites: Sequence[Site]) -> Extension | None:
        base = self.weighted.layout
        if not sites:
            return base, {}
        windows = Windows(self.design, self.design.first_states(sites, self.values))
        while True:
            layout = self.design.with_particles({**base.states, **windows.states}, base.particles)
            if (layout.cells - 4 * base.cells) * len(self.weighted.log_weights) > _PREDICTION_CELLS:
                return None
            if _BYTES_PER_STATE * max(map(len, windows.states.values())) > layout.memory:
                return None
            readouts = layout.memo(("predicted", *sites), partial(_states_of, layout, sites))
            estimates = dict(zip(sites, self._average(layout, readouts)))
            if windows.hold({site: estimate.probs for site, estimate in estimates.items()}):
                continue
            if not (windows.cut and self._loses_mass(layout) and windows.widen()):
                return layout, estimates

    def _loses_mass(self, layout: Layout) -> bool:
        """Predictions leave the evidence as it is, unless a window misses one of their modes."""
        (before,), (after,) = (
            self.density(each).log_density(self.weighted.best_row)
            for each in (self.weighted.layout, layout)
        )
        rounding = 1e3 * np.finfo(after.dtype).eps * (1 + abs(before))
        return bool(before - after > rounding + (1e-3 if layout.locals else 1e-10))

    def lattice_for(self, *expressions: TensorVariable) -> Extension | None:
        """A lattice that holds the discrete predictions which `expressions` need."""
        known = set(self.predictions)
        if not known or not self.core.reads(*expressions) & {s.latent for s in self.core.predicted}:
            return self.extended(())
        needed = [site for site in self.core.ancestors(*expressions) if site in known]
        spans = self.design.spans(self.predictions)
        # One lattice for all finite predictions saves planning one for each.
        if needed and all(spans[site].whole for site in needed):
            finite = [s for s in self.predictions if spans[s].whole]
            if set(self.core.ancestors(*(s.latent for s in finite))) & known == set(finite):
                return self.extended(finite) or self.extended(needed)
        return self.extended(needed)

    def moments(self, expression: TensorVariable) -> Moments | None:
        """The moments of `expression` given the lattice and its discrete predictions."""
        return self.weighted.layout.memo(
            ("moments", expression), lambda: moments_of(self.core, expression, self.predictions)
        )

    def estimate(self, expression: TensorVariable) -> Estimate | None:
        """The estimate of `expression` on the lattice, with its error. None if it takes draws."""
        if (site := self.core.site_of.get(expression)) in self.weighted.estimates:
            return self._with_bias(self.weighted.estimates[site])
        if (found := rearranged(self.weighted, expression)) is not None:
            return self._with_bias(found)
        moments = self.moments(expression)
        if moments is None:
            return None
        fewer, count = self.thinned(expression), len(self.weighted.log_weights)
        while fewer and (found := fewer.expect(moments)):
            errors = np.maximum(found.error, 0 if found.sd_error is None else found.sd_error)
            excess = 2 * largest_share(errors, found) / self.tolerance
            if excess <= 1 or (step := count / len(fewer.weighted.log_weights)) == 1:
                return found
            fewer = replace(self, weighted=self.weighted.thinned_by(step / max(excess * excess, 2)))
        return self.expect(moments)

    def expect(self, moments: Moments) -> Estimate | None:
        """The estimate of a quantity of which only these `moments` are known, or None."""
        if (extension := self.lattice_for(*moments.parts)) is None:
            return None
        layout, estimates = extension
        if moments.variance is None and (site := self.core.site_of.get(moments.mean)) in estimates:
            return self._with_bias(estimates[site])
        return self.read(layout, moments, layout.beliefs, "belief")

    def read(
        self, layout: Layout, moments: Moments, beliefs: BeliefGraphs, kind: str
    ) -> Estimate | None:
        """The estimate of `moments` under some `kind` of belief, or None if it is too large."""
        if not self.affords(layout, moments.parts):
            return None
        self.design.check_rounding(self.values, moments.parts, self.heaviest_latents)
        if self._on_merged and layout is self.weighted.layout and kind == "belief":
            (merged, own), parts = self._on_merged, tuple(moments.parts)
            if merged.serves(layout, parts):
                distinct, places = merged.memo(parts, lambda: merged.distinct(parts))
                small = own.weighted.layout
                if found := own._read(small, Moments(*distinct), small.beliefs, kind):
                    return at_entries(found, places)
        return self._read(layout, moments, beliefs, kind)

    def _read(
        self, layout: Layout, moments: Moments, beliefs: BeliefGraphs, kind: str
    ) -> Estimate | None:
        for finite in (True, False):
            build = partial(readout_for, layout, moments, beliefs, finite)
            try:
                readout = layout.memo((kind, *moments.parts, finite), build)
                if readout is None:
                    return None
                rows = self if self.core.reads(*moments.parts) else self._in_one_row
                return self._in_range(moments, rows._average(layout, [readout])[0])
            except TooManyStates:
                continue
            except TooLarge:
                break
        return None

    def affords(self, layout: Layout, expressions: Sequence[TensorVariable]) -> bool:
        """Whether the joint beliefs of the entries that `expressions` read are cheap enough."""
        room = max(_JOINT_CELLS / len(self.weighted.log_weights), 8 * layout.cells)
        key = ("joint cells", *expressions)
        return layout.memo(key, partial(_joint_cells, layout, expressions)) <= room

    def _in_range(self, moments: Moments, estimate: Estimate) -> Estimate:
        """`estimate` with its bias, unless the model's units put a variance out of range."""
        sd = estimate.sd
        if estimate.states is None and (((sd > 0) & (sd < _LEAST_SD)) | (sd == np.inf)).any():
            require_range(self.core, self.values, moments.parts)
        return self._with_bias(estimate)

    def _with_bias(self, estimate: Estimate) -> Estimate:
        return replace(estimate, error=self.weighted.error_of(estimate))

    def _rows(
        self, size: float, work: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rows and their log weights: new ones of this effective `size`, as far as `work` pays."""
        if self._on_merged:
            return self._on_merged[1]._rows(size, work, rng)
        weighted, layout = self.weighted, self.weighted.layout
        points, log_weights = weighted.particles.points, weighted.log_weights
        if weighted.proposal is None:
            if layout.dimension:
                return points, log_weights
            # Each row has its own local particles.
            count = max(min(size, _TAIL_CELLS / layout.cells), 64) if layout.locals else 1
            return np.empty((int(count), 0)), np.zeros(int(count))
        efficiency = effective_size(np, log_weights) / len(points)
        cost = layout.cells * (4 if layout.locals else 1) + _CLOSED_CELLS * self.core.closed_entries
        cost += weighted.proposal.cost
        if (wanted := min(2 * size / efficiency, work / cost, 1 << 20)) > 2 * len(points):
            points, log_proposal = weighted.proposal.draw(int(wanted), 1, rng)
            fresh = self.density(layout).log_density(points) - log_proposal
            # Nothing checks these rows, and one stray weight would move a quantile.
            most = max(normalised(np, log_weights).max(), 0.25 / math.sqrt(len(points)))
            log_weights = capped(np.where(fresh < np.inf, fresh, -np.inf), most)
        return points, np.where(log_weights < np.inf, log_weights, -np.inf)

    @cached_property
    def tail_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Rows and their log weights for quantiles, which need more of them than means do."""
        if self.fitted and self.fitted.weighted.particles is self.weighted.particles:
            return self.fitted.tail_rows
        return self._rows(_TAIL_ROWS, _TAIL_CELLS, np.random.default_rng([self.seed, 2]))

    def draw(
        self, count: int, rng: np.random.Generator, rows: tuple[np.ndarray, ...] | None = None
    ) -> tuple[Draws, float]:
        """Joint draws of every latent, and the effective number of the rows behind them."""
        repeats = _REPEATS if self.weighted.thinned else 1
        points, log_weights = rows or self._rows(count / repeats, _FRESH_CELLS, rng)
        chosen = rng.permutation(resample(normalised(np, log_weights), count, rng))
        if repeats > 1:  # a filter is reused by the draws of one row that follow each other
            chosen = np.sort(chosen)
        draws = draw_lattice(self.density(self.weighted.layout), points, chosen, rng, self.wanted)
        size = effective_size(np, log_weights) if self.weighted.layout.dimension else np.inf
        if self.weighted.layout.locals and size == np.inf and len(points) < count:
            size = self.design.planning.particles * len(points)
        size *= self.weighted.efficiency
        draws = complete(self.core, self._forward, self.values, draws, count, rng, self.wanted)
        if repeats > 1:
            order = rng.permutation(count)
            draws = {v: x[order] if len(x) == count else x for v, x in draws.items()}
        return draws, size

    @cached_property
    def entries(self) -> int:
        """The size of one joint draw."""
        return sum(math.prod(latent.type.shape) for latent in self.core.site_of)

    @property
    def enough_draws(self) -> float:
        """So many meet the tolerance, from rows that are worth twice as many."""
        return 1.5 / self.tolerance**2

    @cached_property
    def _rows_of_draws(self) -> tuple[np.ndarray, np.ndarray]:
        if self.fitted and self.fitted.weighted.particles is self.weighted.particles:
            return self.fitted._rows_of_draws
        rows, size = self.tail_rows, 2 * self.enough_draws
        if self.weighted.layout.dimension and effective_size(np, rows[1]) < size:
            return self._rows(size, math.inf, np.random.default_rng([self.seed, 3]))
        return rows

    @cached_property
    def undrawn(self) -> "Expectations":
        """These expectations on the weighted rows from which all of `drawn` comes."""
        (points, log_weights), weighted = self._rows_of_draws, self.weighted
        if points is weighted.particles.points or self._on_merged:
            return self
        # They are dealt out to 16 replicates, and rows without weight make those equally long.
        rows = np.arange(len(points) + -len(points) % 16).reshape(-1, 16).T.ravel()
        log_weights = np.append(log_weights, np.full(15, -np.inf))[rows]
        rng = np.random.default_rng(self.seed)
        particles = JointParticles.of(points[rows % len(points)], 0.0, 16, rng)
        return replace(
            self, weighted=replace(weighted, particles=particles, log_weights=log_weights)
        )

    def _batch(self, after: int, width: int = 1) -> tuple[Draws, int, float]:
        """As many joint draws as are cheap to hold, their number, and the worth of their rows."""
        affordable = _DRAW_CELLS / max(self.entries, width)
        first = 40000 if self.weighted.exact or self.entries < 25 else _TAIL_ROWS
        usual = min(affordable, 3 * after or first)
        count = math.ceil(min(max(usual, min(self.enough_draws, 4 * affordable), 8), 1 << 21))
        rng = np.random.default_rng([self.seed, 1, after])
        draws, size = self.draw(count, rng, self._rows_of_draws)
        return draws, count, size

    @cached_property
    def _first_batch(self) -> tuple[Draws, int, float]:
        return self._batch(0)

    @property
    def rows_behind_draws(self) -> float:
        """The effective number of the rows from which all of `drawn` comes."""
        return self._first_batch[2]

    @property
    def one_draw(self) -> Draws:
        """A fixed joint draw."""
        return self.first_draws(1)

    def first_draws(self, count: int) -> Draws:
        """The first `count` of the fixed joint draws."""
        return {latent: x[:count] for latent, x in self._first_batch[0].items()}

    def drawn(self, expression: TensorVariable, after: int = 0, whole: bool = False) -> np.ndarray:
        """The values of `expression` at the fixed batch of draws that comes `after` so many.

        A large expression takes only as many of them as are cheap to hold, unless `whole`.
        """
        width = 1 if whole else max(math.prod(self.core.model.examples.shape(expression)), 1)
        draws, count, _ = self._batch(after, width) if after else self._first_batch
        count = min(count, max(math.ceil(4 * _DRAW_CELLS / width), 8))
        (values,) = self.evaluate({x: own[:count] for x, own in draws.items()}, [expression])
        return np.broadcast_to(values, (count, *values.shape[1:]))


def _joint_cells(layout: Layout, expressions: Sequence[TensorVariable]) -> float:
    try:
        lifted = [layout.lifter(expression) for expression in expressions]
    except TooLarge:
        return math.inf
    return max((math.prod(x.shape) * x.points for x in lifted if len(x.axes) > 1), default=0)


def _states_of(layout: Layout, sites: Sequence[Site]) -> list[LatentStates]:
    return [LatentStates(layout, site, layout.beliefs) for site in sites]
