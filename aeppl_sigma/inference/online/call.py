"""What a posterior remembers of the call that made it."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from aeppl_sigma.backend.building import building
from aeppl_sigma.backend.categories import coded
from aeppl_sigma.errors import ModelError, NotConverged, SigmaError
from aeppl_sigma.inference.auto import Auto
from aeppl_sigma.inference.estimates.result import WeightedResult
from aeppl_sigma.inference.estimates.weighted import DEFAULT_TOLERANCE
from aeppl_sigma.inference.exact import Exact
from aeppl_sigma.inference.method import Method, Options
from aeppl_sigma.inference.online.batches import Appended, Carried, Observed
from aeppl_sigma.inference.online.filters import require
from aeppl_sigma.inference.online.growth import (
    Rows,
    extended,
    new_rows,
    pose,
    updated,
    updated_tables,
)
from aeppl_sigma.inference.online.parameters import parameters_of
from aeppl_sigma.inference.online.stream import Fit, Position, Stream
from aeppl_sigma.inference.problem import ModelProblem, TableProblem
from aeppl_sigma.inference.problem.inputs import Renumbered, as_mapping, has_labels
from aeppl_sigma.inference.results.marginal import Marginal
from aeppl_sigma.inference.results.result import Result
from aeppl_sigma.inference.solving import solve
from aeppl_sigma.model.reader.labels import are_positions

import numpy as np
from aesara.graph.basic import Variable

_FEW_ROWS = 200
"""So many rows, and one for each so many old ones, are quicker one by one than a refit is."""

_NUMBERS = {float, int, np.float64, np.int64}

_ROOM = 0.6
"""Chains stop at their tolerance. In a stream they aim at this share, to leave room for data."""

_FEW_GROUPS = 16
"""So few groups count as parameters, until new ones come."""


class Call:
    """A problem, which owns its data, with the method and the options that solve it.

    Attributes
    ----------
    base, position
        The problem that was last solved; and, if data have come since, the message after them.
    steps
        The `position`, if it is that of a `Stream`.
    """

    _finer: Method | None = None

    def __init__(self, base: Any, method: Method, options: Options, position: Any = None) -> None:
        self.base, self.method, self.options = base, method, options
        self.position: Any = position
        self.steps: Any = position if type(position) is Position else None
        self._built: dict[Any, Any] = {}

    @cached_property
    def problem(self) -> Any:
        """The problem on all the data."""
        base, position = self.base, self.position
        if not position:
            return base
        whole = extended(base, position.rows()) if self.steps else position.data.problem()
        if self.steps or isinstance(position.data, Appended):
            return replace(whole, labels=self.labels)
        return Renumbered.of(base, None, None, new_rows=False).onto(whole, base)

    @cached_property
    def labels(self) -> Any:
        """Those of the `problem`."""
        base, position = self.base, self.position
        if not (position and base.labels):
            return base.labels
        own = position.stream if self.steps else position.data
        if isinstance(own, Observed):
            return self.problem.labels
        key = base.source.observed[own.key - len(base.source.free)]
        added = position.columns()[-1] if self.steps else own.row_labels
        return base.labels.appended(key, own.length, added)

    @cached_property
    def result(self) -> Result:
        """The answer to it."""
        options = self.options.renewed() if self.position else self.options
        try:
            if (
                self._finer
                and not (found := solve(self.base, self._finer, options.renewed())).failure
            ):
                return found
            return solve(self.problem if self.position else self.base, self.method, options)
        finally:
            vars(options).pop("watch", None)  # it holds an engine's work, and cannot be pickled
            options.earlier = None

    def on(self, problem: Any) -> "Call":
        """The same call on another problem."""
        options = self.options.renewed()
        options.earlier = vars(self).get("result")
        call, method = Call(problem, self.method, options), self.method
        if (
            isinstance(self.position, Carried)
            and isinstance(method, Auto)
            and self.position.is_tight
        ):
            call._finer = replace(method, tolerance=_ROOM * method.tolerance)
        return call

    def restarted(self) -> "Call":
        """The same call, but with the fit on all the data as its base."""
        call = Call(self.problem, self.method, self.options)
        call.result = self.result
        return call

    def update(self, realized: Any, inputs: Any) -> "Call":
        """See `Posterior.update`."""
        if not isinstance(self.base, TableProblem):
            realized, inputs = as_mapping(realized, "realized"), as_mapping(inputs, "inputs")
            given = *realized.values(), *inputs.values()
            if not any(map(has_labels, given)) and (found := self._observed(realized, inputs)):
                return found
            new = Renumbered.of(old := self.problem, realized, inputs, new_rows=False)
            return self.on(new.onto(pose(*updated(old, new.realized, new.inputs)), old))
        if inputs:
            raise ModelError("A FactorGraph keeps the `inputs` of its first call.")
        return self.on(updated_tables(self.base, realized))

    def extend(self, realized: Any, inputs: Any) -> "Call":
        """See `Posterior.extend`."""
        if not isinstance(self.base, ModelProblem):
            raise ModelError(
                "A FactorGraph has a fixed set of variables, so it cannot be extended. Observe "
                "more of them with `update`."
            )
        data, inputs = as_mapping(realized, "realized"), as_mapping(inputs, "inputs")
        plain: Any = data, inputs
        index, is_known = None, True
        if labelled := [x for x in (*data.values(), *inputs.values()) if has_labels(x)]:
            labels, *plain, keys = Renumbered.of(self.base, data, inputs)
            index = next((x.index for x in labelled if hasattr(x, "iloc")), None)
            if any(map(coded, inputs.values())):  # only a refit keeps the label of a new group
                is_known = self.base.labels and all(
                    labels.at(x, [])[1] == self.base.labels.at(x, [])[1] for x in keys if x.ndim
                )
        rows = new_rows(self.base, *plain)
        if is_known and (new := self.stepped(rows, index) or self._appended(rows, index)):
            return new
        new = Renumbered.of(old := self.problem, data, inputs)
        return self.on(new.onto(extended(old, rows), old))

    def repeated(self, realized: Any) -> "Call | None":
        """A short way through `extend`, for one more row of plain numbers in a steady stream."""
        steps = self.steps
        if not (steps and steps.is_steady and type(realized) is dict and len(realized) == 1):
            return None
        stream, ((key, x),) = steps.stream, realized.items()
        is_plain = type(x) in _NUMBERS or (type(x) is np.ndarray and x.dtype.kind in "biuf")
        try:
            position = key is stream.variable and is_plain and stream.repeat(steps, x)
        except SigmaError:
            return None
        return Call(self.base, self.method, self.options, position) if position else None

    def stepped(self, rows: Rows, index: Any = None, is_replay: bool = False) -> "Call | None":
        """The call after a step of a stream for each of the `rows`; None if they need a refit."""
        with suppress(SigmaError), np.errstate(all="ignore"):  # the refit names what is wrong
            key = max(rows, default=-1)
            require(key >= len(self.base.source.free) and all(x.ndim for x in rows.values()))
            count, length = len(rows[key]), len(self.base.values[key])
            require(0 < count <= _FEW_ROWS + length // _FEW_ROWS)
            require(self.steps or not self.position)
            stream = (
                self.steps.stream if self.steps else self._once(Stream, self._fit(is_replay), key)
            )
            require(stream.exact or count <= length // 2)
            position, parts = self.position or stream.start, stream.window.completed(rows)
            parts.append(_row_labels(index, count))
            for i in range(count):
                row = parts if count == 1 else [x[i : i + 1] for x in parts]
                position = stream.advance(position, row)
            return Call(self.base, self.method, self.options, position)
        return None

    def _appended(self, rows: Rows, index: Any) -> "Call | None":
        """The call after `rows` that share only parameters with the old ones, or a group's rows."""
        base, key = self.base, max(rows, default=-1)
        if key < len(base.source.free) or not all(x.size * x.ndim for x in rows.values()):
            return None
        tried: list[Any] = [None]
        for i, own in rows.items() if not self.position else ():
            if own.dtype.kind in "iu" and own.ndim == 1 and base.values[i].size:
                is_first = own.max() > (last := base.values[i].max()) or last >= _FEW_GROUPS
                tried.insert(0 if is_first else len(tried), i)
        for groups in tried:
            with suppress(SigmaError), np.errstate(all="ignore"):
                data = self._data(Appended, key, groups)
                return self._carried(*data.add(rows, _row_labels(index, len(rows[key]))))
        return None

    def _observed(self, realized: Any, inputs: Any) -> "Call | None":
        """The call after data on new variables that share only parameters with the old ones."""
        with suppress(SigmaError), np.errstate(all="ignore"):
            return self._carried(*self._data(Observed).add(realized, inputs))
        return None

    def _data(self, kind: type, *arguments: Any) -> Any:
        """The data since the `base`, which must be of this `kind`."""
        require(not self.steps and (self.position or self._fit()))
        data = self.position.data if self.position else self._once(kind, self.base, *arguments)
        require(isinstance(data, kind))
        return data

    def _carried(self, data: Any, problems: Iterable[ModelProblem]) -> "Call":
        given = frozenset(data.needed), frozenset(data.changing)
        start = self.position or Carried(self._once(parameters_of, self._fit(), *given), None)
        position = start.after(data, problems, self.method.planning)
        return Call(self.base, self.method, self.options, position)

    def _fit(self, is_replay: bool = False) -> Fit:
        result, method = self.result, self.method
        require(type(method) in (Auto, Exact) and isinstance(result, WeightedResult))
        require(not result.failure)
        tolerance = getattr(method, "tolerance", DEFAULT_TOLERANCE)
        return Fit(result, method.planning, tolerance, is_replay)

    def _once(self, build: Any, *arguments: Any) -> Any:
        """What the `base` needs for one kind of new data. A failure is remembered too."""
        if (key := (build, *arguments)) not in self._built:
            try:
                with building():
                    self._built[key] = build(*arguments)
            except SigmaError:
                self._built[key] = None
        require(self._built[key])
        return self._built[key]

    @property
    def answer(self) -> Any:
        """The `result`, unless it has failed."""
        if self.result.failure:
            raise NotConverged(self.result.failure)
        return self.result

    def marginal(self, key: Any) -> Marginal:
        """The marginal of `key` in the whole fit."""
        return self.answer.marginal(key)

    def latest(self, key: Any) -> Marginal | None:
        """The marginal of `key`, if the message at the end of the data holds it."""
        if self.position and isinstance(key, (str, Variable)):
            with suppress(SigmaError), np.errstate(all="ignore"):
                return self.position.marginal(key, partial(self.marginal, key))
        return None


def _row_labels(index: Any, count: int) -> np.ndarray:
    labels = np.empty(count, object)
    if index is not None and len(index) == count and not are_positions(index):
        labels[:] = list(index)
    return labels
