"""Coordinates between centred and non-centred ones, chosen for each entry from the draws.

A latent whose location or scale is latent too forms a funnel with them. Its children send it a
message that is nearly normal. So the chains move its standard score under the product of the two.
That is centred where the message is strong, and non-centred where the prior is.
"""

from collections.abc import Sequence
from typing import Any

from aeppl_sigma.backend import graphs
from aeppl_sigma.backend.gradients import gradient
from aeppl_sigma.backend.graphs import as_float, placeholder
from aeppl_sigma.backend.shapes import broadcast, reshaped
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.density.layout import Layout
from aeppl_sigma.model.ir import Site
from aeppl_sigma.model.lifting import Lifted, Lifter

import aesara.tensor as at
import numpy as np
from aesara.tensor.var import TensorVariable

_FAMILIES = ("normal", "lognormal", "t", "cauchy", "laplace", "logistic", "gumbel")
"""Those whose coordinates have a location and a scale. Any such map keeps the density."""


class Recentred:
    """A `Density` in new coordinates, the scores. They are its own until the first `refit`."""

    def __init__(self, density: Density) -> None:
        self.density, layout = density, density.layout
        self._message = np.zeros((2, layout.dimension), layout.points.dtype)
        self.has_funnels, self._is_fitted = bool(self._programs.sites), False

    @property
    def _programs(self) -> "_Programs":
        density = self.density
        return density.layout.memo(("recentred", density.backend), lambda: _Programs(density))

    def _run(self, program: Any, x: np.ndarray) -> list[np.ndarray]:
        density, x = self.density, x.astype(self._message.dtype, copy=False)
        parts = [program(*density.values, x[c], *self._message) for c in density.chunks(len(x))]
        return parts[0] if len(parts) == 1 else [np.concatenate(own) for own in zip(*parts)]

    def __call__(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density, and its gradient."""
        if not self._is_fitted:
            return self.density.value_and_gradient(scores)
        self.density.count(len(scores))
        values, gradients = self._run(self._programs.value_and_gradient, scores)
        return values, gradients

    def points(self, scores: np.ndarray) -> np.ndarray:
        """The density's own coordinates."""
        return self._run(self._programs.points, scores)[0] if self._is_fitted else scores

    def scores(self, points: np.ndarray) -> np.ndarray:
        """The inverse of `points`."""
        scores = points.copy()
        for columns, mean, sd in self._priors(points) if self._is_fitted else ():
            centre, scale = _product(np, mean, sd, *self._message[:, columns])
            scores[:, columns] = (points[:, columns] - centre) / scale
        return scores

    def refit(self, points: np.ndarray) -> None:
        """Estimate the children's messages from draws."""
        gradients = self.density.value_and_gradient(points)[1]
        for columns, mean, sd in self._priors(points):
            x, total = points[:, columns], gradients[:, columns]
            children = total + (x - mean) / sd**2
            weights = np.minimum(sd, np.median(sd, 0)) ** 2  # a narrow prior makes `total` noisy
            weights = weights / weights.sum(0)
            # By Stein's identity, this is the mean curvature of the children's log density.
            precision = np.maximum((weights * (children - children.mean(0)) * total).sum(0), 0)
            message = np.array([precision, (precision * x + children).mean(0) * (precision > 0)])
            self._message[:, columns] = np.where(np.isfinite(message).all(0), message, 0)
        self._is_fitted = True

    def _priors(self, points: np.ndarray) -> Any:
        found = self._run(self._programs.priors, points)
        return zip(self._programs.sites.values(), found[::2], found[1::2])


def _product(xp: Any, mean: Any, sd: Any, precision: Any, shift: Any) -> tuple[Any, Any]:
    """The mean and sd of a normal law times a message with these natural parameters."""
    variance = sd * sd
    share = 1 / (1 + variance * precision)
    return (mean + variance * shift) * share, sd * xp.sqrt(share)


class _Programs:
    """The compiled functions of the model's inputs, some rows, and the messages.

    Attributes
    ----------
    sites
        The latents that are recentred, and their columns.
    """

    def __init__(self, density: Density) -> None:
        layout = density.layout
        self._layout, self._x = layout, placeholder((None, layout.dimension))
        self._message = [placeholder((layout.dimension,)) for _ in range(2)]
        self.sites = {
            site: layout.columns[layout.core.coordinates(site).free]
            for site in layout.global_sites
            if _has_funnel(layout, site)
        }

        def compiled(outputs: Sequence[TensorVariable]) -> Any:
            inputs = [*layout.core.model.inputs, self._x, *self._message]
            return density.backend.compile(inputs, outputs)

        if self.sites:
            points, log_jacobian, _ = self._walk(from_scores=True)
            (value,) = graphs.replace([layout.elimination.log_partition], {layout.points: points})
            value = value + log_jacobian
            self.value_and_gradient = compiled([value, *gradient(value.sum(), [self._x])])
            self.points, self.priors = compiled([points]), compiled(self._walk(False)[2])

    def _walk(self, from_scores: bool) -> tuple[TensorVariable, TensorVariable, list[Any]]:
        """Parents first: the points, their log Jacobian, and the mean and sd of each of `sites`."""
        layout, core = self._layout, self._layout.core
        lifter, rows = Lifter(core.model, np.inf), self._x.shape[0]
        parts, priors, log_jacobian = [], [], self._x[:, :0].sum(1)
        for site in layout.global_sites:
            own = core.coordinates(site)
            shape, columns = own.free.type.shape, layout.columns[own.free]
            x, size = self._x[:, columns], columns.stop - columns.start
            if site in self.sites:
                lifted = (lifter(p).with_ndim(len(shape)).value for p in (own.centre, own.spread))
                prior = [
                    reshaped(broadcast(as_float(p), (rows, *shape)), (None, size)) for p in lifted
                ]
                priors += prior
                if from_scores:
                    centre, scale = _product(at, *prior, *(m[None, columns] for m in self._message))
                    x, log_jacobian = centre + scale * x, log_jacobian + at.log(scale).sum(1)
            parts.append(x)
            lifter.bind(own.free, Lifted(reshaped(x, (None, *shape)), shape))
            if core.reads(own.value) <= {each.latent for each in layout.global_sites}:
                lifter.bind(site.latent, lifter(own.value))
        points = at.concatenate(parts, 1)
        return at.specify_shape(points, (None, layout.dimension)), log_jacobian, priors


def _has_funnel(layout: Layout, site: Site) -> bool:
    """Whether the location and scale of the site's coordinates read only earlier global latents."""
    if site.law.family not in _FAMILIES or site.observed:
        return False
    earlier = set(layout.global_sites[: layout.global_sites.index(site)])
    parents = [layout.core.site_of[x] for x in layout.core.reads(*site.law.params)]
    bounds = layout.core.reads(*(layout.core.coordinates(s).value for s in parents if s in earlier))
    return bool(parents) and earlier.issuperset([*parents, *map(layout.core.site_of.get, bounds)])
