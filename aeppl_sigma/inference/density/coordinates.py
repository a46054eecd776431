"""Continuous latents as functions of unconstrained coordinates."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from aeppl_sigma.backend.graphs import as_float, constant, placeholder
from aeppl_sigma.errors import ModelError
from aeppl_sigma.model.ir import Model, Site
from aeppl_sigma.model.laws import Support

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Variable
from aesara.tensor.var import TensorVariable

Bounds = Sequence[TensorVariable | None]


@dataclass(frozen=True, eq=False)
class Coordinates:
    """A positive latent is held as its log, a bounded one as its logit, a simplex as log ratios.

    The floor of a sampled finite latent's coordinate numbers its state.

    Attributes
    ----------
    free, value
        The placeholder of the coordinates, and the latent in terms of it.
    log_jacobian
        Of `value`. None where it is part of `log_density`.
    log_density
        The site's.
    centre, spread
        A guess at the prior of `free`.
    """

    free: TensorVariable
    value: TensorVariable
    log_jacobian: TensorVariable | None
    log_density: TensorVariable
    centre: TensorVariable
    spread: TensorVariable


def coordinates_of(model: Model, site: Site, bounds: Bounds | None = None) -> Coordinates:
    """The coordinates of a continuous latent, with an example value among the `model`'s.

    With `bounds`, only those shape the coordinates, and the site's density enforces any others.
    """
    law, support, shape = site.law, site.law.support(), latent_shape(site)
    if states := site.sampled:
        free, half = placeholder(shape), as_float(len(states) / 2)
        model.examples.values[free] = np.zeros(shape, free.dtype)
        value = (states.start + at.floor(free).clip(0, len(states) - 1)).astype("int64")
        within = at.switch(abs(free - half) <= half, as_float(0), as_float(-np.inf))
        return Coordinates(free, value, within, log_density_of(model, site), half, half)
    if support.kind == "simplex" and not site.observed:
        shape = (*shape[:-1], shape[-1] - 1)
    elif support.kind == "definite" and not site.observed:
        shape = (*shape[:-2], math.comb(shape[-1] + 1, 2))
    elif support.kind != "real":
        raise ModelError(
            f"The unknown entries of {site.name!r} have no density on a lattice, as its law "
            f"is {law.family}. Observe all of it, or leave all of it out."
        )
    free = placeholder(shape)
    model.examples.values[free] = np.zeros(shape, free.dtype)
    centre, spread = _in_gaps(model, site, law.guess())
    if bounds is None and not site.observed:
        value, log_density = law.from_free(free)
        return Coordinates(free, value, None, _on_plate(model, site, log_density), centre, spread)
    own = bounds_of(model, site)
    kept = own if bounds is None else _in_gaps(model, site, bounds)
    log_density = log_density_of(model, site)
    if support.kind == "real" and all(bound is None for bound in kept):
        centre = Support("real", *own).constrain(centre)[0]
        return Coordinates(free, free, as_float(0), log_density, centre, spread)
    value, log_jacobian = Support(support.kind, *kept).constrain(free)
    return Coordinates(free, value, log_jacobian, log_density, centre, spread)


def bounds_of(model: Model, site: Site) -> Bounds:
    """The lower and the upper bound of the site's latent, each None if it has none."""
    support = site.law.support()
    return _in_gaps(model, site, [support.lower, support.upper])


def columns_of(variables: Sequence[Variable]) -> dict[Variable, slice]:
    """Where each of `variables` lies, flattened, in one vector of them all."""
    ends = itertools.accumulate((math.prod(v.type.shape) for v in variables), initial=0)
    return dict(zip(variables, itertools.starmap(slice, itertools.pairwise(ends))))


def log_density_of(model: Model, site: Site) -> TensorVariable:
    """The log density of each event of `site`, in the shape of its plate."""
    if site.mask is None:
        return _on_plate(model, site, site.law.log_density(site.value))
    return _on_plate(model, site, site.law.masked_log_density(site.value, constant(site.mask)))


def _on_plate(model: Model, site: Site, log_density: TensorVariable) -> TensorVariable:
    shape = model.examples.shape(site.value)
    plate = shape[: len(shape) - site.law.event_ndim]
    fits = model.examples.shape(log_density) == plate
    return log_density if fits else at.alloc(log_density, *plate)


def _in_gaps(model: Model, site: Site, tensors: Sequence) -> list:
    """For data with gaps, the entries of `tensors` that belong to those."""
    if not site.observed:
        return list(tensors)
    shape = model.examples.shape(site.value)
    return [x if x is None or not x.ndim else at.alloc(x, *shape)[site.gaps] for x in tensors]


def latent_shape(site: Site) -> tuple[int, ...]:
    """The shape of the site's latent."""
    assert site.latent is not None
    return site.latent.type.shape


def batch_shape(site: Site) -> tuple[int, ...]:
    """The shape of the site's latent, without its event axes."""
    shape = latent_shape(site)
    return shape if site.observed else shape[: len(shape) - site.law.event_ndim]
