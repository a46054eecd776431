"""The log density of the global latents, with everything else summed out in each row."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from aeppl_sigma.backend.gradients import NoDerivative, gradient
from aeppl_sigma.backend.graphs import float_dtype
from aeppl_sigma.inference import sharing, watch
from aeppl_sigma.inference.density.backends import Arrays, Backend, Staged, Traced
from aeppl_sigma.inference.density.guesses import prior_guess
from aeppl_sigma.inference.density.layout import Grids, Layout
from aeppl_sigma.inference.density.mesh import Mesh
from aeppl_sigma.inference.density.predictor import Predictor

import numpy as np
from aesara.gradient import NullTypeGradError
from aesara.tensor.var import TensorVariable

_CHUNK_BYTES = 32e6
_CHUNK_CELLS = 2e8
_LEAST_ROWS = 16
_MAX_ROWS = 8192

_LAUNCH_CELLS, _LAUNCH_ROWS = 4e6, (8, 256)
"""The work that hides the cost of starting a program on a device, and the range of its rows."""

REFIT_ROUNDS, _NEARBY_ROUNDS = 60, 3
"""The most rounds in which local proposals are refitted: from the priors, and from a near fit."""

_DIFFERENCES_UP_TO, _DIFFERENCE_CELLS = 3, 2e4
"""In so few dimensions and cells, differences cost less than building the gradient's graph."""


def power_of_two(at_most: float) -> int:
    """The largest such number of rows, and at least 1. They run without padding."""
    return 1 << (int(max(at_most, 1)).bit_length() - 1)


class Density(Staged):
    """The log density of rows of points, and its gradient, for the input `values`.

    A point holds the unconstrained coordinates of the global latents, and the density includes
    their Jacobians. Its integral is the evidence. Local proposals are fitted to each row.

    Parameters
    ----------
    grids
        Those that proposals are fitted on.
    settled
        A row's proposals are fitted once a round moves none by more than this many spreads.
    meshes
        One for each local, if its particles are to be the same in all rows, and not fitted.

    Attributes
    ----------
    dimension : int
        The length of a point.
    work : float
        The lattice cells visited so far.
    """

    def __init__(
        self,
        layout: Layout,
        values: Sequence[Any],
        backend: Backend,
        grids: Grids = (),
        settled: float = 0.7,
        meshes: Sequence[Mesh] | None = None,
    ) -> None:
        self.layout, self.backend, self.grids, self.settled = layout, backend, grids, settled
        self.values, self.dimension = backend.resident(values), layout.dimension
        self.meshes, self.work = meshes, 0.0
        self.predictor: Predictor | None = None
        self._warm: dict[int, Any] = {}
        self._fitted: Arrays | None = None
        self._takes_differences = False

    def staged(self) -> dict[str, Any]:
        return vars(self) | {"work": 0, "meshes": bool(self.meshes)}

    @property
    def row_work(self) -> float:
        """About how many cells one row takes, with the fit of its local proposals."""
        return self.layout.cells * (4 if self.layout.locals and not self.meshes else 1)

    def new_grids(self, rng: np.random.Generator) -> Grids:
        """A grid for each local, with fresh shifts."""
        if self.meshes is None:
            return self.layout.new_grids(rng)
        return [m.draw_grid(x.block.size, rng) for m, x in zip(self.meshes, self.layout.locals)]

    def prior(self) -> tuple[Any, Any]:
        """A guess at the centre and the spread of the prior, each ``(dimension,)``."""
        layout, xp = self.layout, self.backend.xp
        guess = prior_guess(layout.core, layout.global_sites, self.values, self.backend)
        centre, spread = (xp.concatenate(guess[i::2], 1)[0].astype(float) for i in (0, 1))
        return centre, spread

    def program(
        self, key: Any, outputs: Callable[[], Sequence[TensorVariable]], *extra: Any
    ) -> Any:
        """The compiled function of the layout's inputs and `extra` ones, kept under `key`."""
        layout, backend = self.layout, self.backend
        return layout.memo(
            (key, backend), lambda: backend.compile([*layout.inputs, *extra], outputs())
        )

    def count(self, rows: int) -> None:
        """Add so many `rows` to the work, and to the progress."""
        self.work += rows * self.layout.cells
        watch.count(rows)

    def call(self, program: Any, rows: Arrays, grids: Grids, *extra: Any) -> Arrays:
        """`program` on rows that have their proposals. Each result has that many rows, or one."""
        count = len(rows[0])
        self.count(count)
        nodes = [x for grid in grids for x in grid]
        size = self.backend.row_count(count, self.layout.cells) if self.dimension else count
        if extra:
            return program(*self.values, *rows, *nodes, *extra)
        if size == count:
            return sharing.on_rows(program, self.values, rows, nodes, self.layout.cells)
        repeats = np.minimum(np.arange(size), count - 1)
        rows = [x[repeats] for x in rows]
        results = sharing.on_rows(program, self.values, rows, nodes, self.layout.cells)
        return [result[:count] for result in results]

    def batches(self, count: int, passes: int = 1) -> Iterator[np.ndarray]:
        """On a device, the positions of the rows of each launch. The last row fills the last one.

        Each length takes a compilation, so there are two. Rows are counted `passes` times.
        """
        size = power_of_two(np.clip(_LAUNCH_CELLS / (passes * self.row_work), *_LAUNCH_ROWS))
        size = min(size if count <= 4 * size else 16 * size, self.chunk_size())
        for start in range(0, count, size := size if self.layout.dimension else 1):
            self.count(passes * min(size, count - start))
            yield np.arange(start, start + size).clip(max=count - 1)

    def run(self, stage: Any, *arguments: Any) -> Any:
        """``stage(self, *arguments)``. On a device it is one program, whose results stay there."""
        return self.backend.run(self.layout.memo, stage, self, *arguments)

    def by_rows(
        self,
        stage: Any,
        rows: Arrays,
        *others: Any,
        copies: int = 1,
        passes: int = 1,
        kept: Any = None,
    ) -> Arrays:
        """Each result of ``stage(self, *rows, *others)``, which takes some of the rows at a time.

        On a device the stage is one program. It makes so many `copies` of a row, in `passes`.
        The device's own copy of each launch's first result goes to the dict `kept`, by first row.
        """
        backend, count = self.backend, len(rows[0])
        found: Arrays = []
        if not backend.has_stages and (backend.traced or count <= self.chunk_size(copies)):
            return stage(self, *(x[:] for x in rows), *others)
        spans: Any = self.batches(count, copies * passes)
        for own in spans if backend.has_stages else self.chunks(count, copies):
            part = backend.fetch(results := self.run(stage, *(x[own] for x in rows), *others))
            if kept is not None and backend.has_stages:
                kept[np.r_[own][0]] = results[0]
            found = found or [np.empty((count, *x.shape[1:]), x.dtype) for x in part]
            for whole, x in zip(found, part):
                whole[own] = x
        return found

    def with_priors(self, points: Any) -> Arrays:
        """`points`, followed by the centre and the spread of each local's prior in each row."""
        layout, xp = self.layout, self.backend.xp
        rows = [xp.asarray(points, float_dtype())]
        if not layout.locals:
            return rows
        start = layout.memo(
            ("start", self.backend),
            lambda: self.backend.compile(
                [*layout.core.model.inputs, layout.points], layout.first_proposals()
            ),
        )
        return rows + [xp.repeat(x, len(points) // len(x), 0) for x in start(*self.values, *rows)]

    def with_proposals(self, points: Any, nearby: Sequence[Any] = ()) -> Arrays:
        """`points`, followed by their local proposals: predicted, or fitted from the priors.

        The proposals of `nearby` points, one for each, are a start that gets only a few refits.
        """
        xp, locals_ = self.backend.xp, self.layout.locals
        points = xp.asarray(points, float_dtype())
        if self.meshes:
            shapes = [(len(points), local.block.count) for local in locals_]
            return [points, *(xp.full(x, i, float_dtype()) for x in shapes for i in (0, 1))]
        if not locals_ or self._fitted:
            return [points, *(self._fitted or ())]
        if self.backend.has_stages:
            state = self.by_rows(Density._local_proposals, [points, *nearby], passes=3)
        else:
            state = self._local_proposals(points, *nearby)
        if not self.dimension:
            self._fitted = state
        return [points, *state]

    def _local_proposals(self, points: Any, *nearby: Any) -> Arrays:
        xp, priors, done = self.backend.xp, self.with_priors(points)[1:], None
        start = [xp.broadcast_to(self._warm.get(i, x), x.shape) for i, x in enumerate(priors)]
        for i, near in enumerate(nearby):
            start[i] = xp.where(nearby[i | 1] < priors[i | 1] / 2, near, priors[i])
        if self.predictor:
            start, done = self.predictor.predict(points, priors, start)
        rounds = _NEARBY_ROUNDS if nearby else REFIT_ROUNDS
        return self.backend.iterate(self._refit, [points], start, rounds, done)

    def predict_around(self, centre: np.ndarray, factor: np.ndarray, scores: np.ndarray) -> None:
        """Fit the rows ``centre + factor @ z`` for z in `scores`, and predict others by them."""
        points = centre + scores @ factor.T
        parts = (self.with_proposals(points[chunk])[1:] for chunk in self.chunks(len(points)))
        fitted = [np.concatenate(x) for x in zip(*parts)]
        self.predictor = Predictor(centre, factor, scores, self.with_priors(points)[1:], fitted)

    def _refit(self, rows: Arrays, state: Arrays) -> tuple[Arrays, Any]:
        *new, change = self.call(self.program("refit", self.refitted), rows + state, self.grids)
        return new, ~(change > self.settled)

    def refitted(self) -> list[TensorVariable]:
        """The graphs of the local proposals after one more refit."""
        belief = self.layout.elimination.log_belief
        return self.layout.next_proposals([belief(local.block) for local in self.layout.locals])

    def start_chains_from(self, point: np.ndarray) -> None:
        """Begin later fits of chains, whose priors say little, where they end at `point`."""
        chained = self.layout.core.chained
        chains = [i for i, each in enumerate(self.layout.locals) if each.site in chained]
        if chains and self.dimension:
            fitted = self.with_proposals(point[None])[1:]
            self._warm = {i: fitted[i] for chain in chains for i in (2 * chain, 2 * chain + 1)}

    def chunks(self, count: int, copies: int = 1) -> Iterator[slice]:
        """Ranges of rows that fit the cache, when each row is taken `copies` times."""
        size = count if self.backend.traced else self.chunk_size(copies)
        return (slice(start, start + size) for start in range(0, count, size))

    def chunk_size(self, copies: int = 1) -> int:
        """The length of those ranges."""
        layout = self.layout
        # Kernels spread rows over vector lanes and threads, so even large ones come in groups.
        grouped = min(_LEAST_ROWS * layout.bytes_per_row, layout.memory / 16)
        room = min(
            max(min(_CHUNK_BYTES, layout.memory / 8), grouped) / layout.bytes_per_row,
            _CHUNK_CELLS / layout.cells,
            _MAX_ROWS,
        )
        room = min(max(room, 1) * sharing.fan_out(), _MAX_ROWS)
        return max(power_of_two(room) // copies, 1)

    def each_row(self, program: Any, rows: Arrays, grids: Grids | None = None) -> Arrays:
        """As `call`, for any number of rows. Each result has them all."""
        xp, found = self.backend.xp, []
        for chunk in self.chunks(len(rows[0])):
            own = [x[chunk] for x in rows]
            results = self.call(program, own, grids or self.grids)
            found.append([xp.broadcast_to(x, (len(own[0]), *x.shape[1:])) for x in results])
        return [xp.concatenate(parts) for parts in zip(*found)]

    @property
    def value_program(self) -> Any:
        """The program of the log density alone."""
        return self.program("value", lambda: [self.layout.elimination.log_partition])

    def log_density(self, points: Any) -> Any:
        """One value for each row of `points`."""
        return self.by_rows(type(self)._log_density, [points])[0]

    def _log_density(self, points: Any) -> Arrays:
        return self.each_row(self.value_program, self.with_proposals(points))

    def value_and_gradient(
        self, points: Any, scales: Any = None, proposals: Any = ()
    ) -> tuple[Any, Any]:
        """The log density and its gradient in each row, with these local `proposals` if given.

        `scales` say how far it takes to change by about 1. With them, differences may be taken.
        """
        xp, dimension = self.backend.xp, self.dimension
        is_few = scales is not None and dimension <= _DIFFERENCES_UP_TO
        is_cheap = is_few and (self.layout.cells < _DIFFERENCE_CELLS or self.backend == Traced())
        is_kinked = self._takes_differences and scales is not None
        exact = None if is_cheap or is_kinked else self._point_gradient_program()
        if exact is None and scales is None:
            raise NoDerivative("The density has no gradient in its latents. Use Lattice().")
        values, gradients = [], []
        for chunk in self.chunks(len(points), 1 if exact else 2 * dimension + 1):
            rows = (
                [x[chunk] for x in (points, *proposals)]
                if proposals
                else self.with_proposals(points[chunk])
            )
            if exact:
                value, own = (
                    self.by_rows(Density._exact, rows)
                    if self.backend.has_stages
                    else self._exact(*rows)
                )
            if not exact or (scales is not None and self._is_kinked(value, own)):
                # A stage cannot turn to differences on its way, so later ones start with them.
                self._takes_differences |= bool(exact) and self.backend.has_stages
                value, own = self._differences(rows, scales[chunk])
            values.append(value)
            gradients.append(own)
        return xp.concatenate(values), xp.concatenate(gradients)

    def _exact(self, *rows: Any) -> Arrays:
        value, found = self.call(self._point_gradient_program(), list(rows), self.grids)
        return [self.backend.xp.repeat(value, len(found) // len(value)), found]

    def _is_kinked(self, values: Any, gradients: Any) -> bool:
        """Whether most rows have a density but no gradient, as under the root of a zero."""
        if self.backend.traced or not np.isnan(gradients).any():
            return False
        share = 0 if self.dimension <= _DIFFERENCES_UP_TO else 0.5
        return bool((np.isnan(gradients).any(1) & np.isfinite(values)).mean() > share)

    def _point_gradient_program(self) -> Any:
        def build() -> Any:
            value, points = self.layout.elimination.log_partition, self.layout.points
            try:
                (found,) = gradient(value.sum(), [points])
            except (NullTypeGradError, NotImplementedError):
                return None
            return self.backend.compile(self.layout.inputs, [value, found])

        return self.layout.memo(("point gradient", self.backend), build)

    def _differences(self, rows: Arrays, scales: Any) -> tuple[Any, Any]:
        xp, (count, dimension) = self.backend.xp, rows[0].shape
        precision = np.finfo(float_dtype()).eps
        steps = xp.maximum(precision**0.25 * scales, 64 * precision * xp.abs(rows[0]))
        stencil = np.concatenate([np.zeros((1, dimension)), np.eye(dimension), -np.eye(dimension)])
        points = (rows[0][:, None] + stencil * steps[:, None]).reshape(-1, dimension)
        copies = [points.astype(float_dtype()), *(xp.repeat(x, len(stencil), 0) for x in rows[1:])]
        # Without proposals, a device has the program for that already.
        values = (
            self.each_row(self.value_program, copies)[0] if rows[1:] else self.log_density(points)
        )
        values = values.reshape(count, -1)
        return values[:, 0], (values[:, 1 : dimension + 1] - values[:, dimension + 1 :]) / (
            2 * steps
        )
