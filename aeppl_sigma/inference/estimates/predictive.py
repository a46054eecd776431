"""Predictive draws and the log-likelihood of the observed variables, at joint draws."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

from aeppl_sigma.backend.categories import Coded, in_order
from aeppl_sigma.backend.evaluator import value_of
from aeppl_sigma.backend.gaps import is_gap
from aeppl_sigma.backend.graphs import as_float, constant, leaves
from aeppl_sigma.backend.numpy_ops import Narrow
from aeppl_sigma.backend.walks import arguments, maker, postorder
from aeppl_sigma.errors import ModelError
from aeppl_sigma.inference.density.core import is_discrete
from aeppl_sigma.inference.estimates.draws import Draws
from aeppl_sigma.inference.estimates.likelihood import FAILURES, Likelihood, Own, Part
from aeppl_sigma.inference.estimates.model_result import JointValues, ModelResult
from aeppl_sigma.inference.memory import require_room_for_draws
from aeppl_sigma.inference.results.result import Deferred, Pointwise, Values
from aeppl_sigma.model.ir import Site
from aeppl_sigma.model.laws import Noiseless
from aeppl_sigma.model.laws.categorical import coincide
from aeppl_sigma.model.laws.regression import Flat
from aeppl_sigma.model.ownership import NONE, SHARED

import aesara
import aesara.tensor as at
import numpy as np
from aesara.tensor.var import TensorVariable


class _Key(NamedTuple):
    """A key of `realized`, as an `expression`, with the input `data` and its `values`.

    Attributes
    ----------
    origins
        For each site that holds some of the data: their flat position at each entry, or else -1.
    lawless
        The entries that are a discrete function of latents, and have no site.
    """

    name: str
    expression: TensorVariable
    data: TensorVariable
    values: np.ndarray
    origins: dict[Site, np.ndarray]
    lawless: np.ndarray

    def events(self) -> np.ndarray:
        """For each flat entry, the number of its observation, or -1. A vector is one."""
        event, start = np.full(self.values.size, -1), 0
        for site, origin in self.origins.items():
            width = math.prod(origin.shape[origin.ndim - site.law.event_ndim :])
            event[origin[origin >= 0]] = start + np.flatnonzero(origin >= 0) // width
            start += origin.size
        event[self.lawless.ravel()] = start + np.flatnonzero(self.lawless)
        event[event >= 0] = np.unique(event[event >= 0], return_inverse=True)[1]
        return event


def observed_keys(result: ModelResult) -> dict[TensorVariable, int]:
    """For each key of `realized` that is not wholly missing, the position of its input."""
    source, values = result.problem.source, result.problem.values
    keys = enumerate(source.observed, len(source.free))
    return {key: position for position, key in keys if not np.isnan(values[position]).all()}


def pointwise(result: ModelResult, draws: Values, rng: np.random.Generator) -> dict[str, Pointwise]:
    """See `Result.pointwise`. A refusal comes at once, and the arrays when they are read."""
    # A question may move the result to another problem, which then needs its own `Predictive`.
    predictive = cache(lambda problem: Predictive(result, draws))
    float_type = aesara.config.floatX  # which the user may change before reading

    def ask(question: Callable[..., Any], *arguments: Any) -> Any:
        with aesara.config.change_flags(floatX=float_type):
            return result.ask(lambda: question(predictive(result.problem), *arguments))

    keys, found = ask(lambda current: current.keys), {}
    densities = cache(partial(ask, Predictive.log_likelihoods))
    if any(each.lawless.any() for each in keys.values()):
        densities()  # only an attempt shows whether such data have any
    for key, each in keys.items():
        draw = partial(ask, Predictive.predicted, key, rng.integers(1 << 62))
        predicted = Deferred(np.zeros((1, each.values.size), each.expression.dtype), draw)
        events = each.events()
        own = Deferred(np.zeros((1, events.max() + 1)), lambda key=key: densities()[key])  # type: ignore[misc]
        ndim = max((site.law.event_ndim for site in each.origins), default=0)
        found[each.name] = _by_event(Pointwise(each.values, predicted, own), events, ndim)
    return found


class Predictive:
    """What some joint `draws` of the latents say about the observed variables."""

    def __init__(self, result: ModelResult, draws: Values) -> None:
        assert isinstance(draws, JointValues) and draws.count is not None
        self.problem, self.design = result.problem, result.design
        self.draws, self.count, source = draws.draws, draws.count, result.problem.source
        self.keys: dict[TensorVariable, _Key] = {}
        unnamed = {source.names[variable] for variable in source.unnamed}
        for key, position in observed_keys(result).items():
            data, name = self.design.model.inputs[position], source.name_of(key)
            sites = [
                s
                for s in self.design.model.sites
                if s.data is not None and data in leaves([s.data])
            ]
            taken = (other.name for other in self.keys.values())
            if name in unnamed and len(sites) == 1 and sites[0].name not in taken:
                name = sites[0].name  # as for ``y[:3]``
            if any(isinstance(s.law, Noiseless) or self._is_circular(s, data) for s in sites):
                raise _no_pointwise_likelihood(name)
            values = self.problem.values[position].astype(float)
            origins = {site: self._origin(site, data) for site in sites}
            lawless = np.array(~np.isnan(values))
            for origin in origins.values():
                lawless.flat[origin[origin >= 0]] = False
            self.keys[key] = _Key(name, result.translate(key), data, values, origins, lawless)
        require_room_for_draws(self.count, 2 * sum(k.values.size for k in self.keys.values()))

    def log_likelihoods(self) -> dict[TensorVariable, np.ndarray]:
        """``(count, events)`` for each key, without each event's own latents where possible."""
        likelihood, own, starts = self._of_events
        return dict(zip(self.keys, np.split(self._without_most(likelihood, own), starts[1:-1], 1)))

    @cached_property
    def _of_events(self) -> tuple[Likelihood, Own, np.ndarray]:
        """The `_likelihood` with a unit for each observation, and where those of each key start."""
        events = {key: each.events() for key, each in self.keys.items()}
        starts = np.cumsum([0, *(own.max() + 1 for own in events.values())])
        units = {
            k: np.where(x < 0, NONE, x + start) for (k, x), start in zip(events.items(), starts)
        }
        return *self._likelihood(units, starts[-1]), starts

    def by_group(self, by: Any) -> tuple[str, list[Any], np.ndarray]:
        """See `Result.by_group`. The keys that `by` leaves out belong to no group."""
        sites = [s for each in self.keys.values() for s in each.origins if s.law.event_ndim]
        for site in (site for site in sites if sites.count(site) > 1):
            raise _split_vector(site)
        names = {each.name: key for key, each in self.keys.items()}
        by = by if isinstance(by, Mapping) else dict.fromkeys(self.keys, by)
        by = {names.get(key, key): labels for key, labels in by.items()}
        if not by or not by.keys() <= self.keys.keys():
            raise ModelError(f"`by` takes keys of `realized` that have data: {list(names)}.")
        found = {key: self._groups(key, labels) for key, labels in by.items()}
        labels = in_order(x for own, _ in found.values() for x in own)
        units = {
            k: np.where(np.isnan(x.values.ravel()), NONE, SHARED) for k, x in self.keys.items()
        }
        for key, (used, codes) in found.items():
            units[key] = np.where(codes < 0, NONE, Coded(codes, used, False, None).among(labels))
        likelihood, own = self._likelihood(units, len(labels))
        for name in self._lacking_noise(own):
            raise _no_pointwise_likelihood(name)
        for site in (site for site in own if isinstance(site.law, Flat)):
            raise ModelError(
                f"{site.name!r} has an improper prior for each group, so a new group has no "
                "likelihood. Give it a proper one."
            )
        try:
            return ", ".join(self.keys[key].name for key in by), labels, likelihood.without(own)
        except FAILURES as error:
            listed = ", ".join(repr(site.name) for site in own)
            raise type(error)(f"Cannot sum {listed} out of each group. {error}") from error

    def _groups(self, key: TensorVariable, by: Any) -> tuple[list[Any], np.ndarray]:
        """The labels in `by` that have data, and the position of each flat entry's, or -1."""
        name, values = self.keys[key].name, self.keys[key].values
        cells = np.asarray(by, object)
        if not cells.ndim or cells.shape != values.shape[: cells.ndim]:
            raise ModelError(f"`by` has the shape {cells.shape}, but {name!r} has {values.shape}.")
        claims = (c for c in getattr(self.problem.labels, "claims", ()) if c.variable is key)
        rows = [
            c.axis.labels for c in claims if not c.position and hasattr(c.axis.labels, "equals")
        ]
        if rows and hasattr(by, "iloc") and not by.index.equals(rows[0]):
            raise ModelError(f"The index of `by` differs from that of {name!r}. Align them.")
        is_known = ~np.isnan(values.ravel())
        cells = np.repeat(cells.ravel(), values.size // cells.size)[is_known].tolist()
        if any(is_gap(label) or label != label for label in set(cells)):
            raise ModelError(f"`by` has no label for some data of {name!r}.")
        places, codes = {x: i for i, x in enumerate(set(cells))}, np.full(values.size, -1)
        codes[is_known] = [places[label] for label in cells]
        return list(places), codes

    def _without_most(self, likelihood: Likelihood, own: Own) -> np.ndarray:
        """Given some of `own` it is still a likelihood, though one with poorer weights for LOO."""
        given = [site for site in own if isinstance(site.law, Flat)]
        # A single observation owns everything, and nothing is left to predict it from.
        while likelihood.units > 1 or self._lacking_noise({}):
            fewer = likelihood.own(given) if given else own
            if not fewer or self._lacking_noise(fewer):
                break
            with suppress(*FAILURES):
                return likelihood.without(fewer)
            if not (continuous := [site for site in fewer if not is_discrete(site)]):
                break
            given.append(continuous[0])
        for name in self._lacking_noise({}):
            raise _no_pointwise_likelihood(name)
        return likelihood.without({})

    def _lacking_noise(self, own: Own) -> list[str]:
        """The keys that, given all but the `own` latents, have a probability of 1 or a jump."""
        core, lacking = self.design.core, []
        for each in (each for each in self.keys.values() if each.lawless.any()):
            noise = [core.site_of[v] for v in core.reads(each.expression) if core.site_of[v] in own]
            lacking += [each.name] if not noise or not all(map(is_discrete, noise)) else []
        return lacking

    def _likelihood(self, units: Mapping[Any, np.ndarray], count: int) -> tuple[Likelihood, Own]:
        """That of `count` units, given the unit of each flat entry of each key."""
        core, parts = self.design.core, []
        for key, each in self.keys.items():
            for site, origin in each.origins.items():
                parts.append(self._part(site, np.where(origin < 0, NONE, units[key][origin])))
            if each.lawless.any():
                matches = coincide(each.data, as_float(each.expression))
                own = np.where(each.lawless, units[key].reshape(each.values.shape), NONE)
                parts.append(Part(at.switch(matches, as_float(0), as_float(-np.inf)), own))
        names = {self.problem.source.name_of(key) for key in self.keys}
        terms = [t.log_values for t in core.model.terms if t.name not in names]
        arguments = self.design, self.problem.values, self.draws, self.count, parts, count
        likelihood = Likelihood(*arguments, core.reads(*terms))
        return likelihood, likelihood.own()

    def _part(self, site: Site, units: np.ndarray) -> Part:
        """The density of the entries of `site` that have `units`."""
        axes, is_known = tuple(range(-site.law.event_ndim, 0)), units != NONE
        whole = units.max(axes, where=is_known, initial=SHARED, keepdims=True)
        if (is_known & (units != whole)).any():
            raise _split_vector(site)
        density = self.design.core.log_density(site)
        if axes and not is_known.all():
            density = site.law.masked_log_density(site.value, constant(is_known))
        # What is drawn into the gaps of a chain is given, and so are its parents.
        absent = NONE if site.gaps is None else SHARED
        return Part(density, np.where(is_known.any(axes), whole.squeeze(axes), absent), site)

    def predicted(self, variable: TensorVariable, seed: int) -> np.ndarray:
        """New draws ``(count, entries)``, given the latents other than a lawless entry's own."""
        key, draws, rng = self.keys[variable], self.draws, np.random.default_rng(seed)
        forward, values = self.design.forward, self.problem.values
        if key.lawless.any():
            _, own, _ = self._of_events
            given = {v: x for v, x in draws.items() if self.design.core.site_of.get(v) not in own}
            draws = forward.draw(values, given, self.count, rng, [key.expression])
        predicted = self._at(key.expression, draws).reshape(self.count, -1)
        for site, origin in key.origins.items():
            fresh = forward.fresh(site, forward.batched(values, self.draws), self.count, rng)
            if site.data is key.data:
                predicted = np.require(fresh, predicted.dtype).reshape(self.count, -1)
            else:
                predicted = np.require(predicted, requirements="O")
                predicted[:, origin[origin >= 0]] = fresh[:, origin >= 0]
        return np.require(predicted, requirements="W")

    def _is_circular(self, site: Site, data: TensorVariable) -> bool:
        """Whether its parameters descend from its own uncensored value, so that it has no law."""
        parts = (s for s in self.design.core.ancestors(*site.law.params) if not s.checked)
        return site.time_axis is None and any(data in leaves(s.law.params) for s in parts)

    def _at(self, expression: TensorVariable, changes: Draws | None = None) -> np.ndarray:
        (found,) = self.design.forward.evaluate(
            self.problem.values, self.draws | (changes or {}), [expression]
        )
        return np.broadcast_to(found, (self.count, *found.shape[1:]))

    def _origin(self, site: Site, data: TensorVariable) -> np.ndarray:
        """For each entry of `site`, the flat position in `data` that it holds, or else -1."""
        read = set(leaves([site.data])) & set(self.design.core.model.inputs)
        given = {v: np.full(v.type.shape, -1, v.dtype) for v in read}
        given[data] = np.arange(given[data].size, dtype=data.dtype).reshape(data.type.shape)
        # Positions must not be rounded, as the data of a narrow variable are.
        reached = postorder([site.data], arguments)
        given |= {v: given[arguments(v)[0]] for v in reached if isinstance(maker(v), Narrow)}
        origin = np.array(value_of(site.data, given), int)
        if site.mask is not None:
            origin[~site.mask] = -1
        elif site.gaps is not None:
            origin[site.gaps] = -1
        return origin


def _no_pointwise_likelihood(name: str) -> ModelError:
    return ModelError(
        f"The observed {name!r} combines draws that are continuous, vectors or too many to sum, "
        "so it has no pointwise log-likelihood. Use `to_arviz(predictive=False)` for the "
        "posterior alone."
    )


def _split_vector(site: Site) -> ModelError:
    return ModelError(f"Each vector of {site.name!r} must lie in one group, and in one key.")


def _by_event(flat: Pointwise, event: np.ndarray, ndim: int) -> Pointwise:
    """In the shape of the data if their last `ndim` axes are events, and else a row for each."""
    data, predicted, densities = flat
    plate = data.shape[: max(data.ndim - ndim, 0)]
    rows = event.reshape(np.prod(plate, dtype=int), -1)
    last, present = rows.max(1), np.flatnonzero(event >= 0)
    events, which = np.unique(event[present], return_inverse=True)
    if ((rows < 0) | (rows == last[:, None])).all() and (last >= 0).sum() == len(events):
        order: Any = slice(None) if np.array_equal(last, events) else last
        densities = densities.then(lambda x: x[:, order].reshape(-1, *plate))
        return Pointwise(data, predicted.then(lambda x: x.reshape(-1, *data.shape)), densities)
    sizes = np.bincount(which)
    places = np.full((len(events), sizes.max()), -1)
    places[np.arange(sizes.max()) < sizes[:, None]] = present[np.argsort(which, kind="stable")]
    predicted = predicted.then(lambda x: np.where(places < 0, np.nan, x[:, places]))
    return Pointwise(np.where(places < 0, np.nan, data.ravel()[places]), predicted, densities)
