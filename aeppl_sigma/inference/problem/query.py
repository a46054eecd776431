"""The front end for Aesara models: from random variables and data to a `ModelProblem`."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from aeppl_sigma.backend.building import building
from aeppl_sigma.backend.graphs import float_dtype
from aeppl_sigma.errors import ModelError
from aeppl_sigma.inference.caches import Recent
from aeppl_sigma.inference.problem.inputs import as_list, as_mapping
from aeppl_sigma.inference.problem.problem import ModelProblem
from aeppl_sigma.model.reader import Source, read_model
from aeppl_sigma.model.reader.labels import axes_of, require_same_order
from aeppl_sigma.model.reader.precision import narrow_keys
from aeppl_sigma.model.reader.snapshot import Snapshot

import numpy as np
from aesara.graph.basic import Variable
from cachetools import LRUCache

_KEPT_MODELS = 8
_KEPT_SHAPES = 4


class Query:
    """A model with the keys of its data, and its readings for the last few shapes."""

    _recent: "LRUCache[Any, tuple[Query, Snapshot]]" = LRUCache(_KEPT_MODELS)
    _lock = threading.RLock()

    def __init__(self, source: Source) -> None:
        self.source = source
        self._readings = Recent[ModelProblem](_KEPT_SHAPES)

    @classmethod
    def of(
        cls,
        reported: Iterable[Any],
        observed: Mapping[Any, Any],
        potentials: Any,
        given: Iterable[Any] = (),
        inputs: Any = None,
    ) -> "Query":
        """The same object for the same variables, while they are unchanged and among the last few.

        Of the values in `observed` and `inputs`, only the labels and the precision count here.
        """
        groups = (
            [v for x in reported for v in (x if isinstance(x, (list, tuple)) else [x])],
            list(observed),
            as_list(potentials),
            list(given),
        )
        if not any(groups):
            raise ModelError(
                "There is no model: give random variables, or data for them in `realized`."
            )
        values = {**as_mapping(inputs, "inputs"), **observed}
        values = {k: x for k, x in values.items() if type(x) is not np.ndarray or x.itemsize < 8}
        query = cls._cached(groups, narrow_keys(values) if values else {})
        if len(values) > 1:
            axes = [axis for item in values.items() for axis in axes_of(*item)]
            require_same_order(axes, query.source.may_pair)
        return query

    @classmethod
    def _cached(cls, groups: tuple[list, list, list, list], narrow: Mapping[Any, int]) -> "Query":
        if not all(isinstance(v, Variable) for group in groups for v in group):
            return cls(Source(*groups, narrow))
        signature = (*map(tuple, groups), float_dtype(), *narrow.items())
        with cls._lock:
            found = cls._recent.get(signature)
            if found is None or found[1].is_stale:
                with building():
                    query = cls(Source(*groups, narrow))
                found = query, Snapshot(v for group in groups for v in group)
                cls._recent[signature] = found
            return found[0]

    def problem(self, values: Sequence[Any]) -> ModelProblem:
        """The problem for these values of the source's inputs, read anew only for new shapes."""
        with self._lock:
            reading = self._readings(
                lambda known: known.model.holds_for(values),
                lambda: ModelProblem(self.source, read_model(self.source, values), values),
            )
        return reading.at(values)
