"""A density in the coordinates that the chains move, and how those are fitted to draws."""

import math
from collections.abc import Callable
from copy import copy
from functools import cache, partial, wraps
from typing import Any, NamedTuple, cast

from aeppl_sigma.backend.evaluator import Evaluator, toposort
from aeppl_sigma.backend.gradients import gradient
from aeppl_sigma.backend.native import load_kernel
from aeppl_sigma.inference import sharing
from aeppl_sigma.inference.density.backends import Host, Staged
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.density.symmetry import Symmetry
from aeppl_sigma.inference.sampler import tuning
from aeppl_sigma.inference.sampler.funnels import Funnel, ScoreGraphs
from aeppl_sigma.inference.sampler.loops import Loops
from aeppl_sigma.inference.sampler.metric import Metric
from aeppl_sigma.ops.arrays import arrays_of
from aeppl_sigma.ops.fusion.op import Fused
from aeppl_sigma.ops.fusion.typical import in_single_precision, typical
from aeppl_sigma.ops.tape import Loop, splits_well

import aesara.tensor as at
import numpy as np


def as_rows(x: np.ndarray) -> np.ndarray:
    """`x` with all its axes but the last joined."""
    return x.reshape(-1, x.shape[-1])


class Valley(NamedTuple):
    """Keeps the points with ``points @ normal > level``, once they are aligned with `frame`."""

    normal: np.ndarray
    level: float
    frame: tuple[np.ndarray, ...]


class _Force:
    """A simplified gradient for one of so many `groups` of rows. `program` may be its `single`."""

    def __init__(self, double: Evaluator, groups: int) -> None:
        self.program, self.double, self.groups = double, double, groups
        self.single = cache(partial(in_single_precision, double))


class _Programs:
    """The compiled functions of the model's inputs, some rows, and the messages.

    `largest` is the size of the gradient's largest constant, or of a row of its largest array.
    """

    def __init__(self, density: Density) -> None:
        self.graphs = own = density.layout.memo("scores", lambda: ScoreGraphs(density.layout))
        inputs = [*density.layout.core.model.inputs, own.scores, *own.messages]
        slopes = at.concatenate(gradient(own.value.sum(), own.parts), 1)
        self.value, self.gradient, self.points, self.funnels = (
            density.backend.compile(inputs, outputs)
            for outputs in ([own.value], [slopes], [own.points], own.funnels)
        )
        is_cpu = isinstance(self.gradient, Evaluator)
        nodes = toposort(self.gradient.outputs) if is_cpu else []
        self.is_native = is_cpu and load_kernel(Fused.source) is not None
        self.splits_well = all(splits_well(node.op) for node in nodes)
        shapes = (getattr(x.type, "shape", ()) for node in nodes for x in node.inputs)
        self.largest = max((math.prod(filter(None, shape)) for shape in shapes), default=0)


def _results(density: Density, x: np.ndarray, target: "Scores", name: str) -> list[np.ndarray]:
    density.count(len(x))
    program, rows = getattr(target._programs, name), [x.astype(target._messages.dtype, copy=False)]
    found = sharing.on_rows(program, density.values, rows, target._messages, density.layout.cells)
    return [density.backend.xp.broadcast_to(found[0], (len(x),))] if name == "value" else found


def _once(call: Callable, function: Callable, old: Any, scores: Any) -> list[Any]:
    return [function(scores)]


@cache
def _with_loops(stage: Callable) -> Callable:
    return wraps(stage)(lambda own, rng, *rest: stage(own, Loops(rng, own.density.backend), *rest))


class Scores(Staged):
    """A `Density` without its funnels. Until the first `refit`, latents are non-centred.

    Arrays have rows, or else they are ``(draws, chains, dimension)``.

    Attributes
    ----------
    frame
        With a `symmetry`: the mean and the sds of the points in the labelling that is fitted.
    valleys
        Beyond any of them the density is zero.
    is_walled
        Whether the force is zero there too, as steps that suit a ridge would diverge in a mode.
    """

    steps_of_jump: float = 0

    def __init__(self, density: Density, symmetry: Symmetry | None) -> None:
        self.density, self.symmetry, layout = density, symmetry, density.layout
        self.frame: tuple[np.ndarray, ...] = ()
        self.valleys: list[Valley] = []
        self.is_walled = False
        self._messages = np.zeros((2, layout.dimension), layout.points.dtype)
        self._forces: dict[int, _Force] = {}
        self._loops: dict[Any, Any] = {}  # or, until one is recorded, its steps so far

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_forces": {}, "_loops": {}}

    @property
    def _programs(self) -> _Programs:
        density = self.density
        return density.layout.memo(("scores", density.backend), lambda: _Programs(density))

    @property
    def on_device(self) -> bool:
        return self.density.backend.has_stages

    @property
    def idle_cells(self) -> float:
        """The work that a step of all chains can do in the time that it takes anyway."""
        platform, backend = "cpu", cast(Host, self.density.backend)
        if self.on_device:
            from aeppl_sigma.ops.jax.devices import find_device

            platform = find_device(backend.device).platform
        return tuning.IDLE_CELLS.get(platform, tuning.IDLE_CELLS["gpu"])

    def launch_length(self, rows: int, steps: float) -> int:
        """How many transitions of so many `rows` and `steps` one `launch` may take."""
        load = max(rows * self.density.layout.cells / self.idle_cells, 1)
        return max(int(tuning.LAUNCH_STEPS / (steps * load)), 1)

    def launch(self, stage: Callable, rng: np.random.Generator, rows: int, *arguments: Any) -> Any:
        """``stage(self, loops, *arguments)``, which takes about so many `rows` of the force."""
        density, backend = self.density, self.density.backend
        density.count(rows * self.on_device)
        run = _with_loops(stage)
        return backend.fetch(backend.run(density.layout.memo, run, self, rng, *arguments))

    def _arguments(self, x: np.ndarray) -> list[Any]:
        return [*self.density.values, x.astype(self._messages.dtype, copy=False), *self._messages]

    def _run(self, name: str, x: np.ndarray) -> list[np.ndarray]:
        """The results of the program of this `name`."""
        density, layout = self.density, self.density.layout
        if density.backend.traced and len(x) > max(layout.memory / layout.bytes_per_row, 1):
            halves = (self._run(name, own) for own in (x[: len(x) // 2], x[len(x) // 2 :]))
            return list(map(density.backend.xp.concatenate, zip(*halves)))
        return density.by_rows(_results, [x], self, name)

    def prior(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Before any `refit`: the prior's centre and spread, and the scores of a unit of points."""
        centre, spread = self.density.prior()
        unit = np.ones_like(spread)
        for columns in self._programs.graphs.columns:
            centre[columns], unit[columns] = 0, 1 / spread[columns]
        return centre, spread * unit, unit

    def value(self, scores: np.ndarray) -> np.ndarray:
        """The log density."""
        xp, arrays = self.density.backend.xp, [np.zeros(len(scores)), scores]
        is_split = (own := self._forces.get(len(scores))) and own.groups > 1
        found = is_split and self.replayed(self._programs.value, _once, 1, arrays, 2)
        (values,) = found or self._run("value", scores)
        return xp.where(self.is_within(scores), values, -np.inf) if self.valleys else values

    def is_within(self, scores: np.ndarray) -> np.ndarray:
        """Which rows lie on the near side of all the `valleys`."""
        points, found = self.points(scores), np.ones(len(scores), bool)
        own, last = points, None
        for normal, level, frame in self.valleys:
            if self.symmetry and frame is not last:
                own, last = self.symmetry.aligned(points, *frame), frame
            found = found & (own @ normal > level)
        return found

    def within(self, *valleys: Valley) -> "Scores":
        """A copy that adapts on its own, and whose density ends at any further `valleys`."""
        other = copy(self)
        other.valleys = [*self.valleys, *valleys]
        return other

    def force(self, scores: np.ndarray) -> np.ndarray:
        """The gradient of the log density; or for the rows that `simplify` was shown, nearly so."""
        if (own := self._forces.get(len(scores))) is None:
            found = self._run("gradient", scores)[0]
        else:
            self.density.count(len(scores))
            groups = map(self._arguments, scores.reshape(own.groups, -1, scores.shape[1]))
            found = np.concatenate([own.program(*x)[0] for x in groups], dtype=float)
        return found * self.is_within(scores)[:, None] if self.is_walled else found

    def _may_replay(self, rows: int) -> bool:
        """Whether steps of so many `rows` are small enough to gain by a `Loop`."""
        density, programs = self.density, self._programs
        is_plain = self._messages.dtype == "float64" and not self.is_walled
        if not (programs.is_native and is_plain and sharing.fan_out() == 1):
            return False
        largest = max([programs.largest, *map(np.size, density.values)])
        work = max(rows * density.layout.cells, 8 * largest)
        return work < tuning.REPLAYED_CELLS and rows <= density.chunk_size()

    def replayed(self, program: Any, step: Callable, count: Any, arrays: list, by_row: int) -> Any:
        """The state of a `Loop` of ``step(call, function, *arrays)``, or None if none would pay.

        The function is that of `program`, or else the `force`.
        """
        if not self._may_replay(rows := len(arrays[0])):
            return None
        own, values = self._forces.get(rows), self.density.values
        program = program or (own.program if own else self._programs.gradient)

        def recorded(call: Callable, *arrays: Any) -> Any:
            return step(call, lambda x: call(program, *values, x, *arrays[-2:])[0], *arrays[:-2])

        key, arrays = (program, *(x.shape for x in arrays)), [*arrays, *self._messages]
        try:
            if not isinstance(loop := self._loops.get(key, 0), Loop):
                self._loops[key] = loop + count
                if loop + count < (0 if own else tuning.RECORDING_STEPS):
                    return None
                self._loops[key] = loop = Loop(recorded, arrays, by_row, own.groups if own else 1)
            self.density.count(int(count) * rows)
            return loop(int(count), *arrays)
        except NotImplementedError:
            self._loops[key] = -np.inf
            return None

    def simplify(self, samples: np.ndarray | None) -> None:
        """Make the `force` cheap near `samples` ``(batches, rows, dimension)``, or exact again."""
        if samples is not None and (own := self._forces.get(samples.shape[1])):
            own.program, exact = own.double, self._run("gradient", as_rows(samples))[0]
            exact, found = np.nan_to_num([exact, np.concatenate(list(map(self.force, samples)))])
            if (abs(found - exact) <= 1e-6 * (abs(exact) + np.median(abs(exact), 0))).all():
                return
        self._forces, self._loops, program = {}, {}, self._programs.gradient
        # A coordinate that never moved would become a constant.
        if samples is None or not np.ptp(samples, (0, 1)).all():
            return
        _, rows, dimension = samples.shape
        if (
            not isinstance(program, Evaluator)
            or sharing.pieces(rows, self.density.layout.cells) > 1
        ):
            return  # a simplified force takes all the chains at once
        is_split = self._programs.splits_well and self._may_replay(rows)
        groups = max(rows // tuning.GROUP_ROWS, 2) if is_split else 1
        if self.density.chunk_size() >= rows:
            first, *others = map(self._arguments, samples.reshape(-1, rows // groups, dimension))
            first[-2:] = self._messages * 1.001 + 1e-9  # so that they stay arguments
            self._forces[rows] = _Force(typical(program, [first, *others]), groups)

    def round_force(self, scores: np.ndarray, metric: Metric) -> None:
        """Take the simplified `force` in single precision, if that hardly turns it at `scores`."""
        if own := self._forces.get(len(scores)):
            force, own.program = self.force(scores), own.single()
            error = metric.whiten_gradients(self.force(scores) - force)
            if not np.abs(error).max() < tuning.FORCE_ERROR:
                own.program = own.double

    def fixed(self, metric: Metric) -> Metric:
        """`metric`, in the shapes that a device's programs have."""
        return metric.at_full_rank() if self.on_device else metric

    def points(self, scores: np.ndarray) -> np.ndarray:
        """The density's own coordinates."""
        if not self.has_funnels:
            return scores
        return self._run("points", as_rows(scores))[0].reshape(scores.shape)

    def of(self, points: np.ndarray) -> np.ndarray:
        """The scores of `points`."""
        scores, put = as_rows(points).copy(), arrays_of(points).put
        for columns, funnel in self._funnels(as_rows(points)):
            centre, scale = funnel.given(*self._messages[:, columns])
            scores = put(scores, np.s_[:, columns], (scores[:, columns] - centre) / scale)
        return scores.reshape(points.shape)

    def aligned(self, scores: np.ndarray) -> np.ndarray:
        """The images of `scores` that have the labels and signs of the `frame`."""
        if not self.symmetry:
            return scores
        points = self.symmetry.aligned(as_rows(self.points(scores)), *self.frame)
        return self.of(points.reshape(scores.shape))

    def switches(self, scores: np.ndarray) -> float:
        """The share of the chains' transitions that changed their labelling."""
        if not self.symmetry:
            return 0
        elements = self.symmetry.nearest(as_rows(self.points(scores)), *self.frame)
        return np.diff(elements.reshape(*scores.shape[:2], -1), axis=0).any(2).mean()

    def log_labelling(self, scores: np.ndarray) -> np.ndarray:
        """The log probability that `relabelled` leaves each row as it is."""
        assert self.symmetry is not None
        ways = np.zeros(len(scores), int)
        return self.symmetry.chosen(lambda _: ways, self.points(scores), *self.frame)[1]

    def relabelled(self, scores: np.ndarray, loops: Loops) -> np.ndarray:
        """Random images of `scores`, the likelier the nearer they are to the `frame`."""
        assert self.symmetry is not None
        points = self.points(scores)
        elements, _ = self.symmetry.chosen(
            lambda fits: (fits - loops.xp.log(loops.exponential(fits.shape))).argmax(1),
            points,
            *self.frame,
        )
        images = self.symmetry.images
        return loops.only_if(elements.any(), lambda _: self.of(images(points, elements)), scores)

    def choose_frame(self, scores: np.ndarray, values: np.ndarray) -> None:
        """Take the labelling of the chain whose draws have the highest density."""
        if self.symmetry:
            points = self.points(scores)
            self.frame = points[:, values.mean(0).argmax()].mean(0), points.std(0).mean(0)
            for _ in range(2):
                images = self.symmetry.aligned(as_rows(points), *self.frame)
                self.frame = images.mean(0), images.std(0)

    @property
    def has_funnels(self) -> bool:
        return bool(self._programs.graphs.columns)

    def refit(self, scores: np.ndarray) -> np.ndarray:
        """Estimate the children's messages from the chains' draws. Gives their new scores."""
        every = -(-scores[..., 0].size // tuning.MESSAGE_DRAWS)
        some = as_rows(scores[::every].swapaxes(0, 1))  # so that its halves share no chain
        points, gradients, x = self.points(scores), self.force(some), self.points(some)
        messages = self._messages.copy()  # a device keeps the array that it was shown
        for columns, funnel in self._funnels(x):
            own = gradients[:, columns] / funnel.given(*self._messages[:, columns])[1]
            messages[:, columns] = funnel.message(x[:, columns], own)
        self._messages = messages
        return self.of(points)

    def _funnels(self, points: np.ndarray) -> list[tuple[slice, Funnel]]:
        found = self._run("funnels", points) if self.has_funnels else []
        funnels = map(Funnel, *(found[i::4] for i in range(4)))
        return list(zip(self._programs.graphs.columns, funnels))
