"""Particles of a symmetric posterior: fitted in one labelling, and drawn in all of them."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from aeppl_sigma.inference.density.backends import Staged
from aeppl_sigma.inference.density.loops import TRACE, repeat, xp
from aeppl_sigma.inference.density.symmetry import Symmetry
from aeppl_sigma.inference.particles import tuning
from aeppl_sigma.inference.particles.proposal import Mixture

import numpy as np


@dataclass(eq=False)
class Labelling(Staged):
    """The fundamental domain of `symmetry` around the best point of the first searches.

    It `is_broken` once the symmetry is seen to fail at a mode.
    """

    symmetry: Symmetry
    around: tuple[np.ndarray, ...] = ()
    is_broken: bool = False

    def aligned(self, found: tuple[np.ndarray, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The points, values and inverse Hessians that `bfgs` `found`, moved into the domain."""
        points, values, inverses = (x[np.isfinite(found[1])] for x in found)
        if not len(points):
            return points, values, inverses
        best = values.argmax()
        self.around = self.around or (points[best], np.sqrt(abs(np.diag(inverses[best]))))
        elements = self.symmetry.nearest(points, *self.around)
        maps = self.matrices(elements)
        return self.symmetry.images(points, elements), values, maps.swapaxes(1, 2) @ inverses @ maps

    def matrices(self, elements: np.ndarray) -> np.ndarray:
        """For each of the `elements`, the matrix by which it multiplies rows of points."""
        size = len(self.around[0])
        units = xp.tile(xp.eye(size), (len(elements), 1))
        return self.symmetry.images(units, elements.repeat(size, 0)).reshape(-1, size, size)


@dataclass(frozen=True)
class Folded(Mixture):
    """A mixture whose draws are folded into a `labelling`, and then scattered over all of them.

    A folded point has the density of all the points that fold onto it. Only the few folds that the
    fitted components reach are summed, so a draw that takes any other gets no weight.
    """

    labelling: Labelling = field(kw_only=True)

    @classmethod
    def of(cls, mixture: Mixture, labelling: Labelling) -> "Folded":
        """`mixture`, whose components have their centres in or near the `labelling`."""
        parts = mixture.centres, mixture.factors, mixture.shares, mixture.fixed
        return cls(*parts, labelling=labelling)

    @cached_property
    def folds(self) -> tuple[np.ndarray, Any, Any]:
        """The commonest elements that fold draws; how many of them count; the share left over."""
        # In a plane the wide components search for modes too.
        own = slice(None if self.centres.shape[1] <= 2 else -self.fixed)
        shares = self.shares[own] / self.shares[own].sum()
        fitted = Mixture(self.centres[own], self.factors[own], shares)
        points = fitted.draw(512, 1, np.random.default_rng(0), 512)[0]
        elements = self.labelling.symmetry.nearest(points, *self.labelling.around)
        size = {"size": len(points)} if TRACE.get() else {}
        elements, counts = xp.unique(elements, axis=0, return_counts=True, **size)
        order = xp.argsort(-counts)[: tuning.MAX_FOLDS]
        number = (counts > 1).sum().clip(1, tuning.MAX_FOLDS)
        return elements[order], number, 1 - counts[order].cumsum()[number - 1] / len(points)

    @property
    def is_tangled(self) -> bool:
        """True if so many labellings overlap that they are better fitted together."""
        (_, number, left), order = self.folds, math.exp(self.labelling.symmetry.log_order)
        return left > tuning.MOST_UNFOLDED or number > max(tuning.FEW_FOLDS, order / 2)

    @property
    def cost(self) -> float:
        return super().cost * (1 + self.folds[1])

    def draw(
        self, count: int, copies: int, rng: np.random.Generator, length: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        symmetry, (folds, number, _) = self.labelling.symmetry, self.folds
        points = self._points(count, copies, rng, length)
        elements = symmetry.nearest(points, *self.labelling.around)
        points, maps = symmetry.images(points, elements), self.labelling.matrices(folds)

        def add(i: Any, kept: Any, total: Any) -> tuple[Any, ...]:
            own = self._log_density(points @ xp.linalg.inv(maps[i]), count)
            kept = kept | (elements == folds[i]).all(1)
            return i + 1 < number, i + 1, kept, xp.logaddexp(total, own)

        with np.errstate(all="ignore"):
            _, kept, total = repeat(
                add, 0, xp.zeros(len(points), bool), xp.full(len(points), -np.inf)
            )
        points = xp.where(kept[:, None], points, self.labelling.around[0])
        # A stage only refits to its points, which would undo the scattering.
        points = points if TRACE.get() else symmetry.scattered(points, rng)
        return points, xp.where(kept, total - symmetry.log_order, np.inf)

    def refitted(self, points: np.ndarray, log_weights: np.ndarray, grow: int) -> "Folded":
        aligned = self.labelling.symmetry.aligned(points, *self.labelling.around)
        return Folded.of(super().refitted(aligned, log_weights, grow), self.labelling)
