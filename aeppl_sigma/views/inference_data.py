"""A posterior as ArviZ holds one: a `DataTree`, or before ArviZ 1.0 an `InferenceData`."""

import numbers
from collections.abc import Mapping
from typing import Any

from aeppl_sigma.errors import ModelError
from aeppl_sigma.inference.memory import require_room_for_draws
from aeppl_sigma.inference.posterior import Posterior, arviz_name
from aeppl_sigma.views.extras import require

import numpy as np

_DRAWN_GROUPS = ("posterior", "posterior_predictive", "log_likelihood")
_Groups = dict[str, dict[str, np.ndarray]]


def to_arviz(posterior: Posterior, draws: int, chains: int, seed: Any, predictive: bool) -> Any:
    """See `Posterior.to_arviz`."""
    arviz = require("arviz", "arviz")
    if not all(isinstance(n, numbers.Integral) and n > 0 for n in (draws, chains)):
        raise ModelError(f"`draws` and `chains` must be positive, not {draws!r} and {chains!r}.")
    rng = np.random.default_rng(seed)
    one = _groups(posterior, 1, rng, predictive)
    entries = sum(x.size for group in _DRAWN_GROUPS for x in one[group].values())
    require_room_for_draws(int(draws) * int(chains), entries)
    groups = _groups(posterior, draws * chains, rng, predictive)
    for group in _DRAWN_GROUPS:
        groups[group] = {
            name: values.reshape(chains, draws, *values.shape[1:])
            for name, values in groups[group].items()
        }
    groups = {name: _renamed(group) for name, group in groups.items() if group}
    old = arviz.__version__.startswith("0.")
    data = arviz.from_dict(**groups) if old else arviz.from_dict(groups)
    data.attrs.update(
        inference_library="aeppl_sigma",
        log_evidence=posterior.log_evidence,
        log_evidence_se=posterior.log_evidence_se,
    )
    return data


def _groups(
    posterior: Posterior, count: int, rng: np.random.Generator, predictive: bool
) -> _Groups:
    sample = posterior.sample(count, rng)
    found = posterior._result.pointwise(sample, rng) if predictive else {}
    observed = {name: _without_gaps(*map(np.asarray, parts)) for name, parts in found.items()}
    hidden = {*observed, *posterior._result.observed_names}
    groups = {"posterior": {name: sample[name] for name in sample if name not in hidden}}
    for position, group in enumerate(("observed_data", "posterior_predictive", "log_likelihood")):
        groups[group] = {name: parts[position] for name, parts in observed.items()}
    return groups


def _without_gaps(
    data: np.ndarray, predicted: np.ndarray, log_likelihood: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The observations of which something is there, along one axis if any is missing."""
    n_batch = log_likelihood.ndim - 1
    present = ~np.isnan(data).all(tuple(range(n_batch, data.ndim)))
    if present.all() and n_batch:
        return data, predicted, log_likelihood
    return data[present], predicted[:, present], log_likelihood[:, present]


def _renamed(group: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    renamed = {arviz_name(name): x for name, x in group.items()}
    if len(renamed) < len(group):
        raise ModelError(f"ArviZ would spell two of {list(group)} alike. Rename one.")
    return renamed
