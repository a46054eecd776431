"""New data as a small problem of their own, which meets the old one only in its parameters."""

import math
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

from aeppl_sigma.backend.walks import arguments, forgetting, is_rng, maker, postorder
from aeppl_sigma.inference.caches import Recent
from aeppl_sigma.inference.density.planner import Planning, plan
from aeppl_sigma.inference.estimates.weights import effective_size
from aeppl_sigma.inference.online.axes import Axes, Axis
from aeppl_sigma.inference.online.filters import Arrays, require
from aeppl_sigma.inference.online.growth import Rows, appended, extended, pose, shortened, updated
from aeppl_sigma.inference.online.window import Feeds, rows_needed
from aeppl_sigma.inference.problem import ModelProblem
from aeppl_sigma.inference.results.marginal import Marginal
from aeppl_sigma.inference.validity import check_before
from aeppl_sigma.model.reader import Source
from aeppl_sigma.model.reader.flat import Loop
from aeppl_sigma.model.reader.lengths import lengths_in
from aeppl_sigma.model.reader.naming import has_labelled_constants
from aeppl_sigma.model.reader.translate import is_random

import numpy as np
from aesara.graph.basic import Variable
from aesara.tensor.extra_ops import CumOp
from aesara.tensor.subtensor import AdvancedSubtensor, AdvancedSubtensor1

_KEPT = 128


class Appended:
    """Rows after those of the `problem`, which are independent given the parameters.

    If the input at the position `index` numbers groups, only those are independent. Each batch is
    then scored along with the old rows of its groups, and the score of those is taken off.

    Attributes
    ----------
    changing
        The flat variables that grow. The draws among them are no parameters.
    needed
        The other draws that the rows read.
    length, size
        The number of the old rows, and of all.
    """

    def __init__(self, problem: ModelProblem, key: int, index: int | None) -> None:
        source, self._axes, self.key, self._index = problem.source, Axes(problem), key, index
        flat, axes = source.flatten([*source.free, *source.observed]), self._axes
        picked = [v for v in source.order if index is not None and flat[index] in arguments(v)]
        for x in picked:
            uses = [i for i, v in enumerate(x.owner.inputs) if v is flat[index or 0]]
            require(isinstance(maker(x), (AdvancedSubtensor, AdvancedSubtensor1)) and uses == [1])
            axes.passed.add((x.owner, Axis(x.owner.inputs[0], 0)))
        seeds = [flat[key]], [x.owner.inputs[0] for x in picked]
        rows, groups = self._growth = [axes.spread({Axis(x, 0): 1 for x in own}) for own in seeds]
        self._base, both = problem, rows | groups
        self.changing = {x.variable for x in both if not getattr(x, "use", None)}
        self.length, self._groups = (axes.shape(x[0])[0] if x else 0 for x in seeds)
        self._first_groups = self._groups
        self._moving = [[i for i, x in enumerate(flat) if Axis(x, 0) in g] for g in self._growth]
        rows_needed(axes, both)
        require(not any(axes.offsets.get(x) or isinstance(maker(x[0]), CumOp | Loop) for x in both))
        require(rows.keys().isdisjoint(groups) and 1 not in (self.length, self._groups))
        require(index is None or index in self._moving[0])
        require(all(i < len(source.free) for i in self._moving[1]))
        self._feeds = Feeds(axes, both, flat)
        roots = source.reported, source.observed, source.potentials
        self._roots = [[x for x in r if Axis(source.flatten([x])[0], 0) in rows] for r in roots]
        require(self.changing.isdisjoint(source.flatten({*roots[2]} - {*self._roots[2]})))
        self.needed = _draws(source, sum(self._roots, [])) - self.changing
        self._flat, self._readings = flat, Recent[tuple[Any, ...]](_KEPT)
        self.rows = {i: problem.values[i][:0] for own in self._moving for i in own}
        self.row_labels, self.size = np.empty(0, object), self.length

    def add(self, rows: Rows, labels: np.ndarray) -> tuple["Appended", Iterable[ModelProblem]]:
        """Itself with these `rows`; their problem, and any other whose score is to be taken off."""
        new, base, count = copy(self), self._base, len(labels)
        old, groups, done = np.zeros(0, int), np.zeros(0, int), self.length + len(self.row_labels)
        if (index := self._index) is not None:
            require(index in rows and rows[index].ndim == 1 and rows[index].min() >= 0)
            groups = np.unique(rows[index])
            new._groups += int((groups >= self._groups).sum())
            require(groups[-1] < new._groups)
            require(new._groups == self._groups or not (base.labels and base.labels._coords))
            if groups[0] < self._groups:
                parts = base.values[index], self.rows[index]
                old = np.concatenate([np.isin(x, groups) for x in parts]).nonzero()[0]
                require(base.values[index].min() >= 0)
        require(rows.keys() <= self.rows.keys() and len(old) + count <= self.length)
        new.rows, new.row_labels = {}, appended([self.row_labels, labels], 0)
        for moving, more in zip(self._moving, (count, new._groups - self._groups)):
            for i in moving:
                blank = self.rows[i][:0]
                if i >= len(base.source.free) and i not in rows:
                    blank = np.full((more, *blank.shape[1:]), np.nan)
                require(len(own := rows.get(i, blank)) == more)
                new.rows[i] = appended([self.rows[i], own], 0)
        new.size, wanted = (
            done + count,
            [np.r_[old, done : done + count], old][: 1 + bool(len(old))],
        )
        return new, (new._of(each, groups) for each in wanted)

    def _of(self, rows: np.ndarray, groups: np.ndarray) -> ModelProblem:
        """The problem on these rows alone, with their `groups` numbered anew."""
        base, given, shape = self._base, dict[Variable, Any](), (len(rows), len(groups))
        for growth, moving, at in zip(self._growth, self._moving, (rows, groups)):
            given |= {x: self._feeds.at(x, at) for x in self._feeds.inputs if Axis(x, 0) in growth}
            for i in moving:
                old, split = base.values[i], at.searchsorted(len(base.values[i]))
                own = np.concatenate([old[at[:split]], self.rows[i][at[split:] - len(old)]])
                own = groups.searchsorted(own).astype(own.dtype) if i == self._index else own
                given[self._flat[i]] = own

        def values(known: Mapping[Variable, Any]) -> list[Any]:
            return [given.get(x, value) for x, value in known.items()]

        def build() -> tuple[Any, ...]:
            sizes = zip(self._growth, (self.length, self._first_groups), shape)
            cuts = {item: whole - size for growth, whole, size in sizes for item in growth}
            source, known = self._feeds.read_by(*shortened(self._axes, cuts), *self._roots)
            return shape, known, pose(source, values(known))

        _, known, problem = self._readings(
            lambda x: x[0] == shape and x[2].model.holds_for(values(x[1])), build
        )
        return problem.at(values(known))

    def problem(self) -> ModelProblem:
        """The problem on all the data."""
        return extended(self._base, {i: x for i, x in self.rows.items() if len(x)})


class Observed:
    """Data on further variables than those of the `problem`, which share no draw but parameters."""

    needed: set[Variable]

    def __init__(self, problem: ModelProblem) -> None:
        self._base, self._source = problem, problem.source
        self._data: dict[Variable, Any] = {}
        self._inputs = dict(zip(problem.source.free, problem.values))
        self._used, self.changing = _with_generators(_draws(problem.source)), set[Variable]()
        self.length = self.size = sum(x.size for x in problem.values[len(self._inputs) :])

    def add(self, realized: Any, inputs: Any) -> tuple["Observed", Iterable[ModelProblem]]:
        """Itself with these data, and their problem. `needed` are the old draws that they read."""
        new, base = copy(self), self._base
        source, values = updated(base, realized, inputs, self._source, self._inputs, alone=True)
        draws = _draws(source)
        require(
            not (source.labelled or source.improper and source.improper != base.source.improper)
        )
        new.needed, own = draws & self._used, _with_generators(draws - self._used)
        require(own.isdisjoint(self._used) and own & draws)
        data = dict(zip(source.observed, values[len(source.free) :]))
        new._source, new._used, new._data = source, self._used | own, self._data | data
        new._inputs = self._inputs | dict(zip(source.free, values))
        new.size += sum(x.size for x in data.values())
        return new, map(pose, [source], [values])

    def problem(self) -> ModelProblem:
        """The problem on all the data."""
        return pose(*updated(self._base, self._data, None, self._source, self._inputs))


def _draws(source: Source, roots: Any = None) -> set[Variable]:
    flat = source.roots if roots is None else source.flatten(roots)
    return set(filter(is_random, postorder(flat, arguments, source.boundary)))


def _with_generators(draws: set[Variable]) -> set[Variable]:
    return draws | {x for draw in draws for x in draw.owner.inputs if is_rng(x)}


@dataclass(eq=False)
class Carried:
    """The posterior of the `parameters` of a fit, given the later `data`. It never changes."""

    parameters: Any
    data: Any
    totals: Arrays = ()
    count: int = 0
    _keys: Recent[tuple[Any, ...]] = field(default_factory=lambda: Recent(_KEPT))

    converged = True

    def __post_init__(self) -> None:
        fit = self._fit = self.parameters.result
        self.exact, self.improper = fit.exact, fit.improper
        self.is_tight = fit.expectations.weighted.efficiency < 1
        if self.totals:
            self._gain, self._error, self._state = self.parameters.after(self.totals)

    def after(self, data: Any, problems: Iterable[ModelProblem], planning: Planning) -> "Carried":
        """With more `data`: those of the first of `problems`, less those of any second."""
        # A mode that no particle is near cannot show in their weights, so a fit looks anew.
        require(self.exact or data.size <= 2 * data.length)
        require(data.needed <= self.parameters.sites.keys())
        totals, rows = self.totals, self._fit.expectations.weighted
        is_alike = isinstance(data, Appended) and not (self.exact or rows.meshes)

        def score(problem: ModelProblem) -> Arrays:
            check_before(problem, planning)
            return self.parameters.score(problem, plan(problem, planning), self.count, is_alike)

        for sign, problem in zip((1, -1), problems):
            terms = [sign * x for x in problem.attempt(score)]
            totals = [x + y for x, y in zip(totals, terms)] or terms
        return replace(self, data=data, totals=totals, count=self.count + 1)

    @property
    def log_evidence(self) -> float:
        return self._fit.log_evidence + self._gain

    @property
    def log_evidence_se(self) -> float:
        return math.hypot(self._fit.log_evidence_se, self._error)

    @property
    def diagnostics(self) -> dict[str, float]:
        """Those of the fit, for the new weights."""
        if "effective_draws" not in (found := self._fit.diagnostics):
            return found
        old, new = (effective_size(np, x) for x in (self.parameters.log_weights, self._state))
        return found | {"effective_draws": found["effective_draws"] * new / old}

    def marginal(self, key: Any, refit: Callable[[], Marginal]) -> Marginal:
        """The marginal of what reads only the parameters."""
        fit, source = self._fit, self._fit.problem.source

        def build() -> tuple[Any, ...]:
            variable = source.find(key) if isinstance(key, str) else key
            require(not has_labelled_constants(variable, source))
            with forgetting(*source.tables):
                read = postorder(source.flatten([variable]), arguments)
            require(all(x in source.uncertain for x in read if is_random(x)))
            require(all(x in source.free or x.owner or hasattr(x, "data") for x in read))
            shapes = {shape for x in read for shape, _ in lengths_in(x)}
            require(not any(x.type.shape in shapes for x in self.data.changing))
            return key, set(read), fit.problem.model.translate(key), fit.name_of(key)

        _, read, x, name = self._keys(lambda known: known[0] is key, build)
        latents = {site.latent for site in self.parameters.sites.values()}
        require(read.isdisjoint(self.data.changing) and set() < fit.design.core.reads(x) <= latents)
        return self.parameters.marginal(name, x, self._state)
