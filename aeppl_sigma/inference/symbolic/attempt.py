"""The log evidence on one lattice, whose particles the seed fixes."""

from collections.abc import Sequence
from typing import Any

from aeppl_sigma.inference.density.backends import Backend
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.density.layout import Grids, Layout
from aeppl_sigma.inference.density.windows import Probs
from aeppl_sigma.inference.estimates.averages import JointParticles
from aeppl_sigma.inference.estimates.weighted import defined, in_bulk
from aeppl_sigma.inference.estimates.weights import effective_size, normalised
from aeppl_sigma.inference.method import Quadrature
from aeppl_sigma.inference.symbolic.proposal import FittedProposal
from aeppl_sigma.model.ir import Site

import aesara.tensor as at
import numpy as np
from aesara.tensor.var import TensorVariable

_GLOBAL_PARTICLES = (256, 1024, 4096)
"""For one global coordinate, for two, and for more."""


class Attempt:
    """The log evidence `value` on one lattice, and the `rows` and `weights` that gave it.

    Its joint particles are `particles`, or else `effort` times the usual number from a `proposal`.

    Attributes
    ----------
    has_too_few, misses_a_mode
        Whether the joint particles are too few for the posterior, and whether they miss a mode.
    undefined
        Which rows are NaN or ``+inf``. They count as ``-inf``.
    """

    def __init__(
        self,
        layout: Layout,
        values: Sequence[Any],
        backend: Backend,
        quadrature: Quadrature,
        seed: int,
        effort: int = 1,
        particles: JointParticles | None = None,
    ) -> None:
        self.layout, self.tolerance, self.seed = layout, quadrature.tolerance, seed
        self.xp, dimension = backend.xp, layout.dimension

        def two_grids() -> list[Grids]:
            rng = np.random.default_rng(seed)
            return [layout.new_grids(rng), layout.new_grids(rng)]

        grids, self._other_grids = layout.memo(("grids", seed), two_grids)
        self.density = density = Density(layout, values, backend, grids, settled=1e-2)
        self.proposal = proposal = None
        points, self.log_proposal = np.empty((1, 0)), np.zeros(1)
        if particles is not None:
            points, self.log_proposal = particles.points, particles.log_proposal
        elif dimension:
            count = _GLOBAL_PARTICLES[min(dimension, 3) - 1] * effort
            count = quadrature.particles ** min(dimension, 2) if quadrature.particles else count
            self.proposal = proposal = FittedProposal(density, count, seed)
            points, self.log_proposal = proposal.points, proposal.log_density
        self.chunks = list(density.chunks(len(points)))
        parts = [density.with_proposals(points[chunk]) for chunk in self.chunks]
        self.rows = [self.xp.concatenate(x) for x in zip(*parts)]
        log_weights = density.each_row(density.value_program, self.rows)[0] - self.log_proposal
        self.undefined = ~(log_weights < np.inf)
        if dimension and not backend.traced:
            log_weights = defined(log_weights, self.log_proposal)
        self.log_weights, self.value = self._with_mean(log_weights)
        self.weights = self.xp.nan_to_num(normalised(self.xp, self.log_weights))
        self.has_too_few = self.misses_a_mode = np.False_
        if proposal and self.tolerance < np.inf:
            few = effective_size(self.xp, self.log_weights) < (30 if dimension < 3 else 300)
            self.misses_a_mode = proposal.misses_a_mode
            self.has_too_few = few | proposal.misses_a_mode | proposal.is_too_narrow

    def _with_mean(self, log_weights: Any) -> tuple[Any, Any]:
        """The log weights, with ``-inf`` for overflows, and the log of the mean weight."""
        xp = self.xp
        if self.layout.dimension:
            log_weights = xp.where(log_weights < np.inf, log_weights, -np.inf)
        top = log_weights.max()
        mean = top + xp.log(xp.exp(log_weights - top).mean())
        return log_weights, xp.where(xp.isfinite(top), mean, top)

    def any_in_bulk(self, rows: Any) -> Any:
        """Whether one of the rows in this mask lies within the posterior's bulk."""
        return (rows & in_bulk(self.xp, self.log_weights, self.log_proposal)).any()

    def value_at(self, values: Sequence[Any], grids: Grids) -> Any:
        """The log evidence for other inputs or grids, with the proposals left where they are."""
        density = Density(self.layout, values, self.density.backend, grids)
        levels = density.each_row(density.value_program, self.rows)[0]
        return self._with_mean(levels - self.log_proposal)[1]

    def gap(self) -> Any:
        """By how much grids with other shifts change the value, beyond a millionth of it."""
        if not self.layout.locals or self.tolerance == np.inf:
            return 0.0
        other = self.value_at(self.density.values, self._other_grids)
        return abs(other - self.value) - 1e-6 * abs(self.value)

    def window_probs(self, sites: Sequence[Site]) -> Probs:
        """The probabilities of the states of each entry of `sites`."""
        layout = self.layout

        def outputs() -> list[TensorVariable]:
            beliefs = ([layout.elimination.belief(b) for b in layout.blocks_of[s]] for s in sites)
            return [at.concatenate(own, 1) if len(own) > 1 else own[0] for own in beliefs]

        found = self.density.each_row(self.density.program("windows", outputs), self.rows)
        averages = (self.xp.tensordot(self.weights, self.xp.nan_to_num(x), 1) for x in found)
        return dict(zip(sites, averages))
