"""What a worker computes on one chunk, given rows of values of the global latents."""

import math
import threading
from collections.abc import Callable
from typing import Any

from aeppl_sigma.backend.building import building
from aeppl_sigma.backend.gradients import NoDerivative
from aeppl_sigma.backend.graphs import float_dtype
from aeppl_sigma.errors import ImpossibleEvidence, ModelError
from aeppl_sigma.inference.caches import Memo, Recent
from aeppl_sigma.inference.cluster.split import Split, values_for
from aeppl_sigma.inference.density.backends import Host
from aeppl_sigma.inference.density.core import Core, Dependence
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.density.impossible import impossible
from aeppl_sigma.inference.density.planner import Design, Planning
from aeppl_sigma.inference.estimates.averages import JointParticles, average
from aeppl_sigma.inference.estimates.moments import moments_of
from aeppl_sigma.inference.estimates.readouts import readout_for
from aeppl_sigma.inference.particles.survey import survey
from aeppl_sigma.inference.problem import ModelProblem
from aeppl_sigma.inference.validity import Validity

import numpy as np

_MEMORY = 1 << 29
"""For the plan of a chunk, unless the method says. It is fixed, so that no result depends on it."""

_KEPT_BYTES, _KEPT_PLANS = 2e7, 64
"""A plan holds its chunk. A thread keeps plans for so many bytes of those, and at least one."""

_reading = threading.RLock()


def with_few_states(design: Design) -> Design:
    """`design`, unless it would have to search for the states of a count, in pass after pass."""
    for site, span in design.spans(design.discrete).items():
        if not span.whole:
            raise ModelError(
                f"{site.name!r} has too many states to be summed out on data in Dask arrays. Give "
                "it a prior on a few states, or fit in memory."
            )
    return design


class Sender:
    """The model of a chunk, with the global latents as inputs that have a value in each row.

    Each method takes the `columns` of the chunk and its `number`. `points` hold the values of
    `Split.given`, flattened. `anchor` is a valid point, at which the model is read.
    """

    def __init__(self, split: Split, anchor: Any, memory: Any, seed: int, device: str) -> None:
        self.split, self.anchor, self.seed, self.backend = split, anchor, seed, Host(device)
        keys, terms = ([x for x in own if x in split.local] for own in (split.keys, split.terms))
        self.source, self.memory = split.part(keys, terms, split.given), memory or _MEMORY
        self.dtype, self._plans = float_dtype(), Memo()

    def _at(self, point: np.ndarray, known: Any) -> dict[Any, Any]:
        given = self.split.given
        shapes = [self.split.shapes[x] for x in given]
        parts = np.split(point, np.cumsum(list(map(math.prod, shapes)), dtype=int))
        own = {x: p.reshape(shape).astype(x.dtype) for x, p, shape in zip(given, parts, shapes)}
        return known | own

    def _design(self, problem: ModelProblem) -> Design:
        def build() -> Design:
            model = problem.model.draft(problem.values)
            varying = tuple(model.inputs[: len(self.split.given)])
            planning = Planning(self.memory, "split", chain_factor=2, varying=varying)
            return with_few_states(Design(Core(model, closed_forms=True), planning))

        with _reading, building():
            return problem.plan("chunk", build)

    def _run(self, work: Callable, known: Any, point: Any, number: int, particles: int) -> Any:
        """``work(problem, design, density)`` on a plan that holds for the chunk at `point`."""
        if float_dtype() != self.dtype:
            raise ModelError(f"The workers must have the client's `floatX`, {self.dtype}.")

        def attempt(problem: ModelProblem) -> Any:
            design = self._design(problem)
            layout = design.layout(design.first_states(design.discrete, values), particles)
            grids = layout.new_grids(np.random.default_rng([self.seed, number]))
            return work(problem, design, Density(layout, values, self.backend, grids))

        known = self._at(point, known)
        values, sizes = values_for(self.source, known), [known[x].tolist() for x in self.split.uses]
        room = int(np.clip(_KEPT_BYTES / (1 + sum(x.nbytes for x in values)), 1, _KEPT_PLANS))
        with _reading:
            recent: Any = self._plans((threading.get_ident(), room > 4), lambda: Recent(room))
            _, reading = recent(
                lambda old: old[0] == sizes and old[1].model.holds_for(values),
                lambda: (sizes, self.split.posed(self.source, known)),
            )
        with np.errstate(all="ignore"):
            return reading.at(values).attempt(attempt)

    def message(
        self, columns: Any, number: int, points: np.ndarray, particles: int, gradient: bool
    ) -> np.ndarray:
        """For each point, the log evidence of the chunk, and then any `gradient` of that."""
        known = self.split.values(columns)[0]
        found = np.empty((len(points), 1 + gradient * points.shape[1]))
        left = np.ones(len(points), bool)

        def work(problem: ModelProblem, design: Design, density: Density) -> np.ndarray:
            rows, models = np.flatnonzero(left), (problem.model, design.model)
            # A latent that decides an index or a size takes a plan for each of its values.
            if Dependence(design.planning.varying)(*(x for own in models for x, _ in own.guards)):
                each = (values_for(self.source, self._at(x, known)) for x in points[rows])
                rows = rows[[all(own.holds_for(values) for own in models) for values in each]]
            if len(rows):
                found[rows] = _evaluated(density, points[rows], gradient)
            return rows

        point = self.anchor
        while left.any():
            left[self._run(work, known, point, number, particles)] = False
            point = points[left.argmax()]
        return found

    def check(self, columns: Any, number: int, points: np.ndarray, particles: int) -> Any:
        """Raise for invalid values at these points. Gives what twice the `particles` change."""

        def work(_: ModelProblem, design: Design, density: Density) -> bool:
            try:
                design.check_rounding(density.values)
                Validity.of(design).check(density.values)
            except ModelError as error:
                raise ModelError(f"{error} This is in chunk {number}.") from None
            if density.log_density(points[:1])[0] == -np.inf:
                self._explain(known, number)
            rng = np.random.default_rng(self.seed)
            if design.local and survey(design, density, points[:3], rng):
                raise ModelError(
                    f"{design.local[0].name!r} is local to chunks, and has several modes given the "
                    "global latents. Fit this model in memory."
                )
            return bool(design.local)

        known = self.split.values(columns)[0]
        if not self._run(work, known, points[0], number, particles):
            return None
        coarse, fine = (self.message(columns, number, points, particles * n, False) for n in (1, 2))
        return (fine - coarse)[:, 0]

    def _explain(self, known: Any, number: int) -> None:
        """Raise `ImpossibleEvidence` if the chunk is impossible whatever the global latents."""
        split = self.split
        with _reading:
            whole = split.posed(split.part(split.keys, split.terms), known)
        core = Core(whole.model, closed_forms=False)
        error = impossible(core, whole.values, f" in chunk {number}")
        if core.continuous and isinstance(error, ImpossibleEvidence):
            raise error

    def read(
        self, columns: Any, number: int, points: Any, particles: int, place: int, spare: Any
    ) -> Any:
        """The chunk's groups; and its estimate, over `points`, of the variable at this `place`."""
        known, used = self.split.values(columns, () if number else spare)

        def work(_: ModelProblem, design: Design, density: Density) -> Any:
            core, layout = design.core, density.layout
            with _reading:
                expression = design.model.translate(self.split.source.order[place])
            moments = moments_of(core, expression, ()) if core.reads(expression) else None
            finite = set(core.ancestors(expression)) <= layout.states.keys()
            if not (readout := moments and readout_for(layout, moments, layout.beliefs, finite)):
                return None
            rows = JointParticles.of(
                points, 0.0, min(len(points), 16), np.random.default_rng(self.seed)
            )
            return average(density, rows, [readout], np.zeros(len(points)))[1][0]

        return used, self._run(work, known, points[0], number, particles)


def _evaluated(density: Density, points: np.ndarray, gradient: bool) -> np.ndarray:
    if not gradient:
        return density.log_density(points)[:, None]
    try:
        return np.column_stack(density.value_and_gradient(points))
    except NoDerivative:
        return np.column_stack(density.value_and_gradient(points, 0.01 * abs(points) + 1e-4))
