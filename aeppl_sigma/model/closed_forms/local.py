"""Normal latents whose entries are independent given the rest, and so go one by one."""

from collections.abc import Sequence
from dataclasses import dataclass

from aeppl_sigma.backend.graphs import as_float, replace
from aeppl_sigma.backend.shapes import shuffled, with_ndim, with_shape
from aeppl_sigma.model.closed_forms import tensors as tn
from aeppl_sigma.model.closed_forms.affine import ABSENT
from aeppl_sigma.model.closed_forms.gaussian import NormalConditional
from aeppl_sigma.model.closed_forms.links import Link, keeps_plates_apart
from aeppl_sigma.model.closed_forms.structure import Structure
from aeppl_sigma.model.closed_forms.tensors import Tensor
from aeppl_sigma.model.closed_forms.tracing import NotAffine, Tracer
from aeppl_sigma.model.ir import Batched, Site
from aeppl_sigma.model.laws import Noiseless, Normal
from aeppl_sigma.model.laws.special import or_impossible

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Variable


@dataclass(frozen=True, eq=False)
class _Child:
    """A normal site with the mean ``weight * latent[entries] + intercept``."""

    site: Site
    link: Link
    weight: Tensor
    intercept: Tensor


class LocalGaussian(NormalConditional):
    """A plate of normal latents, each with its own normal children."""

    how = "Gaussian elimination, entry by entry"

    def __init__(self, site: Site, tracer: Tracer, children: Sequence[_Child]) -> None:
        self.sites, self._tracer = (site,), tracer
        sized, shape = tracer.structure.sized, tracer.structure.shape(site.latent)
        precisions, sums = [tn.filled(0, len(shape))], [tn.filled(0, len(shape))]
        for child in children:
            sd = sized(child.site.law.params[1])
            gain = tn.entrywise(lambda weight, sd: weight / sd / sd, child.weight, sd)
            residual = tn.entrywise(at.sub, sized(child.site.value), child.intercept)
            precisions.append(child.link.collect(tn.entrywise(at.mul, gain, child.weight)))
            sums.append(child.link.collect(tn.entrywise(at.mul, gain, residual)))
        # The children amount to one datum of this precision, times their density at that datum.
        precision, total, tilt = tn.plus(*precisions), tn.plus(*sums), tn.filled(0, len(shape))
        if not all(tn.is_all(child.weight, 1) for child in children):
            # That datum runs off as the weights vanish. It can be zero, beside exp(tilt * latent).
            tilt = tn.entrywise(_if_near_zero, total, precision)
            total = tn.entrywise(at.sub, total, tilt)
        datum = tn.entrywise(lambda s, p: s / at.switch(p > 0, p, 1), total, precision)
        mean, sd = (with_ndim(sized(x), len(shape)) for x in site.law.params)
        tilted = tn.times(tilt, tn.entrywise(_midway_mean, mean, sd, tilt, precision))
        log_term = tn.plus(tn.entrywise(_log_term, mean, sd, datum, precision), tilted)
        self.log_terms = [tn.stretched(log_term, shape)]
        for child in children:
            fitted = child.weight * child.link.spread(datum) + child.intercept
            density = Normal(fitted, child.site.law.params[1]).log_density(child.site.value)
            self.log_terms.append(child.link.masked(with_shape(density, child.link.entries.shape)))
        self._variance = tn.stretched(tn.entrywise(_variance, sd, precision), shape)
        mean = tn.entrywise(_mean, mean, sd, datum, precision)
        self._mean = tn.stretched(tn.plus(mean, tn.times(tilt, self._variance)), shape)

    def moments(self, expression: Tensor) -> tuple[Tensor, Tensor] | None:
        try:
            x = self._tracer(expression)
        except NotAffine:
            return None
        columns = np.sort(x.merged().columns, -1)
        if ((np.diff(columns, axis=-1) == 0) & (columns[..., 1:] != ABSENT)).any():
            return None
        variance = x.moments_from(self._mean, self._variance)[1]
        (mean,) = replace([expression], {self.sites[0].latent: self._mean})
        return as_float(mean), tn.stretched(variance, x.shape)

    def draw(self, given: Batched, n: int, rng: np.random.Generator) -> dict[Variable, np.ndarray]:
        mean, variance = given([self._mean, self._variance])
        noise = rng.standard_normal((n, *mean.shape[1:])).astype(mean.dtype)
        return {self.sites[0].latent: mean + np.sqrt(variance) * noise}


def _if_near_zero(total: Tensor, precision: Tensor) -> Tensor:
    """`total` where the datum lies so few sds from zero that no digits would cancel, else zero."""
    return total * ((at.square(total) <= 1e6 * precision) | (precision <= 0))


def _midway_mean(mean: Tensor, sd: Tensor, tilt: Tensor, precision: Tensor) -> Tensor:
    """The mean under half the tilt. Times the tilt, it is what that adds to the log evidence."""
    ratio = precision * at.square(sd)
    variance = at.switch(ratio < np.inf, at.square(sd), 0) / (1 + ratio)
    return mean / (1 + ratio) + tilt * variance / 2


def _log_term(mean: Tensor, sd: Tensor, datum: Tensor, precision: Tensor) -> Tensor:
    ratio = precision * at.square(sd)
    deviance = precision * at.square(datum - mean) / (1 + ratio) + at.log1p(ratio)
    return or_impossible(-0.5 * deviance, sd > 0)


def _mean(mean: Tensor, sd: Tensor, datum: Tensor, precision: Tensor) -> Tensor:
    ratio = precision * at.square(sd)
    return mean / (1 + ratio) + datum / (1 + 1 / ratio)


def _variance(sd: Tensor, precision: Tensor) -> Tensor:
    return at.maximum(1 / (precision + 1 / at.square(sd)), np.finfo(sd.dtype).tiny)


def local_gaussian(structure: Structure, site: Site) -> LocalGaussian | None:
    """The closed form of the latent of `site`, if it is of this kind."""
    bit = structure.bit[site.latent]
    if site.law.family != "normal" or site.observed or structure.reads(*site.law.params) & bit:
        return None
    tracer = Tracer(structure, bit)
    tracer.open = False
    zeros = as_float(np.zeros(structure.shape(site.latent)))
    children = []
    for child in structure.children(site):
        if child.law.family != "normal" or child.time_axis is not None:
            return None
        mean, sd = child.law.params
        if structure.reads(child.value, sd) & bit or isinstance(child.law, Noiseless):
            return None
        try:
            piece = tracer(mean).broadcast(structure.shape(child.value)).merged()
        except NotAffine:
            return None
        if piece.terms > 1 or (piece.columns == ABSENT).any():
            return None
        entries = np.broadcast_to(piece.columns[..., 0], structure.shape(child.value))
        weight = shuffled(piece.weights, range(entries.ndim))
        intercept = with_shape(replace([mean], {site.latent: zeros})[0], structure.shape(mean))
        children.append(
            _Child(child, Link(entries, zeros.data.shape, child.mask), weight, intercept)
        )
    if not keeps_plates_apart(structure, site, [(child.site, child.link) for child in children]):
        return None
    return LocalGaussian(site, tracer, children)
