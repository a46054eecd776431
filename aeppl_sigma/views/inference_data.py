"""A posterior as ArviZ holds one: a `DataTree`, or before ArviZ 1.0 an `InferenceData`."""

import itertools
import numbers
import threading
from collections.abc import Mapping
from typing import Any

from aeppl_sigma.errors import ModelError
from aeppl_sigma.inference.memory import require_room_for_draws
from aeppl_sigma.inference.posterior import Posterior, arviz_name
from aeppl_sigma.inference.results.result import Deferred, Pointwise, Values
from aeppl_sigma.views.extras import require
from aeppl_sigma.views.reading import shown_names
from aeppl_sigma.views.text import label_text

import numpy as np

_DRAWN_GROUPS = ("posterior", "posterior_predictive", "log_likelihood", "prior", "prior_predictive")
_Groups = dict[str, dict[str, Any]]


def to_arviz(
    posterior: Posterior, draws: int, chains: int, seed: Any, predictive: bool, by: Any
) -> Any:
    """See `Posterior.to_arviz`."""
    arviz = require("arviz", "arviz")
    from aeppl_sigma.views.deferred import DeferredArray

    if not all(isinstance(n, numbers.Integral) and n > 0 for n in (draws, chains)):
        raise ModelError(f"`draws` and `chains` must be positive, not {draws!r} and {chains!r}.")
    rng = np.random.default_rng(seed)
    require_room_for_draws(
        int(draws) * int(chains), sum(map(np.size, posterior.sample(1, rng).values()))
    )
    sample, result = posterior.sample(draws * chains, rng), posterior._result
    groups, present = _groups(posterior, sample, rng, predictive and by is None)
    deferred, lock = {}, threading.Lock()
    for group in groups.keys() & _DRAWN_GROUPS:
        for name, x in groups[group].items():
            if isinstance(x, Deferred):  # ArviZ may read what it is given, so it gets a stand-in
                deferred[group, arviz_name(name)] = x.compute
                x = np.broadcast_to(x.example, (chains * draws, *x.example.shape[1:]))
            groups[group][name] = x.reshape(chains, draws, *x.shape[1:])
    labels = _labels(posterior, groups, present)
    groups = {name: _renamed(group) for name, group in groups.items() if group}
    old = arviz.__version__.startswith("0.")
    data = arviz.from_dict(**groups, **labels) if old else arviz.from_dict(groups, **labels)
    for (group, name), compute in deferred.items():
        variable = data[group].variables[name]
        variable.data = DeferredArray(compute, variable, lock, posterior._progress)
    if by is not None:
        name, units, found = result.by_group(sample, by)
        coords = {"chain": range(chains), "draw": range(draws), "group": _storable(units)}
        values = {arviz_name(name): (list(coords), found.reshape(chains, draws, -1))}
        scores = require("xarray", "arviz").Dataset(values, coords)
        if old:
            data.add_groups(log_likelihood=scores)
        else:
            data["log_likelihood"] = scores
    data.attrs.update(inference_library="aeppl_sigma")
    if not (result.is_evidence_pending or result.improper):
        data.attrs.update(log_evidence=result.log_evidence, log_evidence_se=result.log_evidence_se)
    return data


def _groups(
    posterior: Posterior, sample: Values, rng: np.random.Generator, predictive: bool
) -> tuple[_Groups, dict[str, np.ndarray]]:
    """ArviZ's groups with a flat axis of draws, and where each observed variable has data."""
    names = shown_names(posterior)
    if (predicted := posterior._result.prior_predictions) is not None:
        prior = {name: sample[name] for name in names if name not in predicted}
        return {"prior": prior, "prior_predictive": {name: sample[name] for name in predicted}}, {}
    found = posterior._result.pointwise(sample, rng) if predictive else {}
    observed = {name: _without_gaps(parts) for name, parts in found.items()}
    hidden = {*observed, *posterior._result.observed_names}
    groups = {"posterior": {name: sample[name] for name in names if name not in hidden}}
    for position, group in enumerate(("observed_data", "posterior_predictive", "log_likelihood")):
        groups[group] = {name: parts[position] for name, parts in observed.items()}
    return groups, {name: parts[3] for name, parts in observed.items()}


def _labels(posterior: Posterior, groups: _Groups, present: Mapping[str, np.ndarray]) -> Any:
    """ArviZ's `coords` and `dims`. Axes with one name and the same labels are one dimension."""
    coords: dict[str, np.ndarray] = {}
    dims: dict[str, list[str]] = {}
    drawn = [x for name, x in groups.items() if name not in ("observed_data", "log_likelihood")]
    shapes = {name: x.shape[2:] for group in drawn for name, x in group.items()}
    taken = {"chain", "draw", "sample", *map(arviz_name, shapes)}
    for name, shape in shapes.items() if posterior._labels else ():
        own = dims[arviz_name(name)] = []
        for position, axis in enumerate(_axes(posterior._labels, name, shape, present.get(name))):
            dim = f"{arviz_name(name)}_dim_{position}"
            if axis and (values := _storable(axis.labels)) is not None:
                dim = arviz_name(f"{name}_label" if axis.name is None else label_text(axis.name))
                while dim in {*taken, *own} or not np.array_equal(coords.get(dim, values), values):
                    dim += "_"
                coords[dim] = values
            own.append(dim)
    return {"coords": coords, "dims": dims}


def _axes(labels: Any, name: str, shape: tuple[int, ...], present: Any) -> list[Any]:
    """The labels of a variable; of an observed one, those of the observations that are there."""
    if present is not None and name not in map(labels.source.name_of, labels.source.observed):
        return [None] * len(shape)  # a part of the variable that has this name
    if present is None or (present.all() and present.ndim):
        return labels.at(name, shape)[0]
    axes = labels.at(name, (*present.shape, *shape[1:]))[0]
    rows = axes[0] if present.ndim == 1 else None
    rows = rows and rows._replace(labels=list(itertools.compress(rows.labels, present)))
    return [rows, *axes[present.ndim :]]


def _storable(labels: Any) -> np.ndarray | None:
    """Labels as numbers, dates or text, which netCDF can hold. None if some are repeated."""
    index = require("pandas", "arviz").Index(labels)
    index = index.tz_localize(None) if hasattr(index, "tz") else index
    values = np.asarray(index)
    values = values if values.dtype.kind in "iufM" else np.array(list(map(label_text, labels)), str)
    return values if len(np.unique(values)) == len(values) else None


def _without_gaps(parts: Pointwise) -> tuple[Any, ...]:
    """The observations of which something is there, along one axis if any is missing.

    Last comes a flag for each of all the observations: whether it is there.
    """
    n_batch = parts.log_likelihood.example.ndim - 1
    present = ~np.isnan(parts.data).all(tuple(range(n_batch, parts.data.ndim)))
    if present.all() and n_batch:
        return *parts, present
    return parts.data[present], *(x.then(lambda x: x[:, present]) for x in parts[1:]), present


def _renamed(group: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    renamed = {arviz_name(name): x for name, x in group.items()}
    if len(renamed) < len(group):
        raise ModelError(f"ArviZ would spell two of {list(group)} alike. Rename one.")
    return renamed
