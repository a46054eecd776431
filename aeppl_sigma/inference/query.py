"""From the arguments of a call to a model that has been read, and the values of its inputs."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from aeppl_sigma.backend.building import building
from aeppl_sigma.backend.evaluator import leaf_value, value_of
from aeppl_sigma.backend.gaps import has_gaps, require_no_gaps
from aeppl_sigma.backend.graphs import float_dtype, leaves
from aeppl_sigma.errors import ModelError
from aeppl_sigma.graph.records import suggestion
from aeppl_sigma.inference.lattice.specialised import Specialised
from aeppl_sigma.model.reader import Source, as_data, read_model
from aeppl_sigma.model.reader.data import as_floats
from aeppl_sigma.model.reader.labels import axes_of, require_same_order
from aeppl_sigma.model.reader.precision import narrow_keys
from aeppl_sigma.model.reader.snapshot import Snapshot
from aeppl_sigma.model.reader.walks import maker

import numpy as np
from aesara.compile.sharedvalue import SharedVariable
from aesara.graph.basic import Constant, Variable
from aesara.scalar import IsNan

_KEPT_MODELS = 8
_KEPT_SHAPES = 4


class Query:
    """A model with the keys of its data, and its readings for the last few shapes."""

    _recent: "OrderedDict[Any, tuple[Query, Snapshot]]" = OrderedDict()
    _lock = threading.RLock()

    def __init__(self, source: Source) -> None:
        self.source = source
        self._readings: list[Specialised] = []

    def __getstate__(self) -> dict[str, Any]:
        return {"source": self.source, "_readings": []}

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
            if signature not in cls._recent or cls._recent[signature][1].is_stale:
                with building():
                    query = cls(Source(*groups, narrow))
                cls._recent[signature] = query, Snapshot(v for group in groups for v in group)
                if len(cls._recent) > _KEPT_MODELS:
                    cls._recent.popitem(last=False)
            cls._recent.move_to_end(signature)
            return cls._recent[signature][0]

    def specialised(self, values: Sequence[Any]) -> Specialised:
        """The reading that holds for these values of the source's inputs."""
        with self._lock:
            found = next((each for each in self._readings if each.model.holds_for(values)), None)
            if found is None:
                with building():
                    found = Specialised(read_model(self.source, values))
            others = [each for each in self._readings if each is not found]
            self._readings = [found, *others][:_KEPT_SHAPES]
            return found


def as_list(given: Any) -> list[Any]:
    """A list or tuple of things, one of them, or None."""
    if isinstance(given, (list, tuple)):
        return list(given)
    return [] if given is None else [given]


def as_mapping(given: Any, argument: str) -> Mapping[Any, Any]:
    """`given`, checked."""
    if given is not None and not isinstance(given, Mapping):
        raise ModelError(
            f"`{argument}` must map variables to values, but is a {type(given).__name__}."
        )
    return given or {}


def input_values(source: Source, data: Iterable[Any], inputs: Any) -> list[np.ndarray]:
    """A private array for each of the source's inputs, given the `data` of its observed keys."""
    data = [as_data(variable, value) for variable, value in zip(source.observed, data)]
    symbolic = [value for value in data if isinstance(value, Variable)]
    free = [*source.free, *(v for v in leaves(symbolic) if not isinstance(v, Constant))]
    known = _by_variable(as_mapping(inputs, "inputs"), free, source)
    for variable in free:
        if variable not in known:
            if not isinstance(variable, SharedVariable):
                raise ModelError(f"The symbolic input {variable} needs a value in `inputs`.")
            value = leaf_value(variable)
            known[variable] = np.array(_with_nan(variable, value, source))
    found = [value_of(value, known) if isinstance(value, Variable) else value for value in data]
    return [*(known[variable] for variable in source.free), *map(np.array, found)]


def _by_variable(
    inputs: Mapping[Any, Any], free: Sequence[Variable], source: Source
) -> dict[Variable, np.ndarray]:
    known = {}
    for key, value in inputs.items():
        if isinstance(key, str):
            matches = {variable for variable in free if variable.name == key}
            if len(matches) != 1:
                hint = "" if matches else suggestion(key, [v.name for v in free if v.name])
                raise ModelError(f"The model has {len(matches)} inputs named {key!r}. {hint}")
            (key,) = matches
        elif key not in free and getattr(key, "owner", True) is not None:
            raise ModelError(
                f"{key} is not a symbolic input. Give the values of random variables in `realized`."
            )
        known[key] = as_input(key, _with_nan(key, value, source) if key in free else value)
    return known


def _with_nan(variable: Variable, value: Any, source: Source) -> Any:
    """`value` with NaN in its gaps, which means missing in data or if the model asks `isnan`."""
    if not has_gaps(value):
        return value
    asks = any(isinstance(maker(v), IsNan) for v in source.order)
    if "float" not in variable.dtype or (variable in source.free and not asks):
        require_no_gaps(variable, value)
    return as_floats(value, variable.dtype)


def as_input(variable: Any, value: Any) -> np.ndarray:
    """`value` as a new array of the variable's type."""
    try:
        array = np.asarray(value)
        converted = array.astype(variable.dtype)
        if converted.dtype.kind != "f" and not np.array_equal(array, converted):
            raise TypeError(f"it does not fit the dtype {variable.dtype}")
        unconstrained = variable.type.shape == (None,) * converted.ndim
        return converted if unconstrained else variable.type.filter(converted)
    except (TypeError, ValueError) as error:
        raise ModelError(f"Invalid value for the input {variable}: {error}.") from error
