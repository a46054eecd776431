"""The log evidence and its gradient on one lattice, whose particles the seed fixes."""

from collections.abc import Sequence
from typing import Any

from aeppl_sigma.backend.gradients import NoDerivative, gradient
from aeppl_sigma.backend.graphs import as_float, float_dtype, placeholder
from aeppl_sigma.inference.density.backends import Arrays, Backend
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.density.layout import Grids, Layout
from aeppl_sigma.inference.density.windows import Probs
from aeppl_sigma.inference.estimates.averages import JointParticles
from aeppl_sigma.inference.estimates.weighted import defined
from aeppl_sigma.inference.estimates.weights import effective_size, normalised, tempered
from aeppl_sigma.inference.method import Quadrature
from aeppl_sigma.inference.particles.modes import bfgs, scatter
from aeppl_sigma.inference.particles.proposal import component_law, quasi_random
from aeppl_sigma.inference.symbolic.jumps import moves_a_jump, steps_in
from aeppl_sigma.model.ir import Site
from aeppl_sigma.ops.zeros import completed

import aesara.tensor as at
import numpy as np
from aesara.gradient import NullTypeGradError
from aesara.tensor.var import TensorVariable

_GLOBAL_PARTICLES = (256, 1024, 4096)
"""For one global coordinate, for two, and for more."""

_GLOBAL_ROUNDS = 40

_MOVING_JUMP = (
    "The density jumps in a continuous latent (of {}) at a place that a parameter moves, and "
    "particles cannot give the gradient in that parameter. Put a sigmoid in place of the step, or "
    "move the latent's own law and keep the step fixed. The value alone is right."
)
_EMPTY_ROWS = (
    "A probability or rate of exactly zero rules out some values of a continuous latent (of {}), "
    "and the gradient depends on those. Evaluate it slightly above zero."
)


class Attempt:
    """The evidence on one lattice.

    Parameters
    ----------
    effort
        How many times the usual number of joint particles are drawn from one fitted component.
    particles
        Joint particles to take in place of those.

    Attributes
    ----------
    sparse, multimodal
        Whether the joint particles are too few for the posterior, and whether they miss a mode.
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
        self.layout, self.quadrature, self.seed = layout, quadrature, seed
        self.xp = xp = backend.xp

        def two_grids() -> list[Grids]:
            rng = np.random.default_rng(seed)
            return [layout.new_grids(rng), layout.new_grids(rng)]

        self.grids = layout.memo(("grids", seed), two_grids)
        self.density = Density(layout, values, backend, self.grids[0], settled=1e-2)
        self.sparse: Any = False
        self.multimodal: Any = False
        self._is_fitted = bool(layout.dimension) and particles is None
        self.points: Any = np.empty((1, 0)) if particles is None else particles.points
        log_proposal = 0.0 if particles is None else particles.log_proposal
        if self._is_fitted:
            log_proposal = self._fit_global(effort)
        self.chunks = list(self.density.chunks(len(self.points)))
        parts = [self.density.with_proposals(self.points[chunk]) for chunk in self.chunks]
        self.rows = [xp.concatenate(x) for x in zip(*parts)]
        self.log_weights = self._values(self.grids[0]) - log_proposal
        self._log_proposal = log_proposal
        self.value = _log_mean(xp, self.log_weights)
        with np.errstate(all="ignore"):
            self.weights = xp.nan_to_num(normalised(xp, self.log_weights))
            if self._is_fitted and quadrature.tolerance < np.inf:
                enough = 30 if layout.dimension < 3 else 300
                self.sparse |= effective_size(xp, self.log_weights) < enough

    def _values(self, grids: Any) -> Any:
        values = self.density.each_row(self.density.value_program, self.rows, grids)[0]
        if not self.layout.dimension:
            return values
        traced = self.density.backend.traced
        return self.xp.where(values < np.inf, values, -np.inf) if traced else defined(values)

    def gap(self) -> Any:
        """By how much grids with other shifts change the value, beyond a millionth of it."""
        if not self.layout.locals or self.quadrature.tolerance == np.inf:
            return 0.0
        other = _log_mean(self.xp, self._values(self.grids[1]) - self._log_proposal)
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

    def _fit_global(self, effort: int) -> Any:
        """Set `points` to the seed's particles under a fitted proposal; give their log density."""
        density, xp, dimension = self.density, self.xp, self.layout.dimension
        rng = np.random.default_rng([self.seed, 1])
        count = _GLOBAL_PARTICLES[min(dimension, 3) - 1] * effort
        if self.quadrature.particles:
            count = self.quadrature.particles ** min(dimension, 2)
        self.noise = noise = quasi_random(count, dimension, 1, rng)[0]
        log_noise = component_law(dimension).log_density(noise).sum(1)

        centre, spread = density.prior()
        starts = scatter(xp, centre, spread, min(8 + 8 * dimension, 64), rng)
        peaks, heights, inverses = bfgs(density, starts, spread)
        with np.errstate(all="ignore"):
            masses = xp.nan_to_num(heights + xp.linalg.slogdet(inverses)[1] / 2, nan=-np.inf)
            shares = normalised(xp, masses)
        mean = shares @ peaks
        covariance = xp.tensordot(shares, inverses, 1) + (shares * (peaks - mean).T) @ (
            peaks - mean
        )

        def refit(_: Arrays, state: Arrays) -> tuple[Arrays, Any]:
            (centre,), (factor,) = state
            values = density.log_density(centre + noise @ factor.T) - log_noise
            weights = tempered(
                xp, xp.where(values < np.inf, values, -np.inf), min(count / 8, 8 * dimension)
            )
            move = weights @ noise
            root = _cholesky(xp, (weights * (noise - move).T) @ (noise - move))
            change = abs(move).max() + abs(root - np.eye(dimension)).max()
            new = [centre + factor @ move, factor @ root]
            new = [xp.where(xp.isfinite(change), x[None], old) for x, old in zip(new, state)]
            return new, ~(change[None] > 4 * np.finfo(float_dtype()).eps ** 0.5)

        state = [mean[None], _cholesky(xp, covariance)[None]]
        (centre,), (self.factor,) = density.backend.iterate(refit, [], state, _GLOBAL_ROUNDS)
        self.points = centre + noise @ self.factor.T
        # A proposal that has settled on one of several modes would halve the evidence unnoticed.
        distances = (xp.linalg.solve(self.factor, (peaks - centre).T) ** 2).sum(0)
        if self.quadrature.tolerance < np.inf:
            is_far = distances > 40 + 2 * dimension
            self.multimodal = ((shares > 0.01 * shares.max()) & is_far).any()
            spacing = 4 * np.finfo(float_dtype()).eps * abs(centre)
            self.sparse = self.multimodal | (xp.diag(self.factor) < spacing).any()
        return log_noise - xp.linalg.slogdet(self.factor)[1]

    def results(self, wrt: tuple[int, ...]) -> Arrays:
        """The value, and its gradient in the inputs at the positions `wrt`."""
        xp = self.xp
        value = xp.asarray(self.value, float_dtype())
        if not wrt:
            return [value]
        steps = bool(steps_in(self.layout))
        cotangent = self.weights if self.layout.dimension else xp.ones(1)
        if self._is_fitted and not steps:
            cotangent = cotangent * (1 + self._through_proposal())
        program, totals = _gradient_program(self.density, wrt, steps), [0] * len(wrt)
        for chunk in self.chunks:
            own = cotangent[chunk].astype(float_dtype())
            # A row without weight may hold overflows, so a sound one stands in for it.
            sound = xp.where(own != 0, xp.arange(len(own)), abs(own).argmax())
            rows = [x[chunk][sound] for x in self.rows]
            gradients = self.density.call(program, rows, self.grids[0], own)
            totals = [total + xp.where(own.any(), g, 0) for total, g in zip(totals, gradients)]
        if self.layout.dimension and (self.density.backend.traced or -np.inf in self.log_weights):
            totals = self._with_empty_rows(totals, wrt)
        if steps:
            with np.errstate(all="ignore"):
                moved = moves_a_jump(self.density, self.rows, wrt, self.seed)
            totals = self._unless(moved, totals, _MOVING_JUMP)
        return [value, *(xp.asarray(total) for total in totals)]

    def _with_empty_rows(self, totals: Arrays, wrt: tuple[int, ...]) -> Arrays:
        """The gradients, with what the rows gain that a probability of zero now rules out."""
        xp, gains = self.xp, [0] * len(totals)
        empty = (self.log_weights == -np.inf) & (self.value > -np.inf)
        scales = xp.where(empty, -self._log_proposal - self.value - np.log(len(empty)), -np.inf)
        program = _empty_rows_program(self.density, wrt)
        for chunk in self.chunks:
            rows, own = [x[chunk] for x in self.rows], scales[chunk].astype(float_dtype())
            parts = self.density.call(program, rows, self.grids[0], own)
            gains = [gain + xp.nan_to_num(x) for gain, x in zip(gains, parts)]
        # The proposal was not fitted to those rows, so it cannot tell how much they gain.
        tolerance = self.quadrature.tolerance
        unsure = [abs(gain) > tolerance * (1 + abs(x)) for gain, x in zip(gains, totals)]
        return self._unless(unsure, [a + b for a, b in zip(totals, gains)], _EMPTY_ROWS)

    def _unless(self, faults: Arrays, gradients: Arrays, cause: str) -> Arrays:
        """`gradients`, if none has a fault. A trace cannot raise, and gives NaN for those."""
        if not self.density.backend.traced and any(map(np.any, faults)):
            names = ", ".join(repr(site.name) for site in self.layout.core.continuous[:6])
            raise NoDerivative(cause.format(names))
        return [self.xp.where(fault, np.nan, x) for fault, x in zip(faults, gradients)]

    def _through_proposal(self) -> Any:
        """What each row's value adds to the gradient by moving the proposal that it helped fit."""
        xp, noise, weights = self.xp, self.noise, self.weights
        scales = xp.broadcast_to(xp.sqrt((self.factor**2).sum(1)), noise.shape)
        with np.errstate(all="ignore"):
            gradients = self.density.value_and_gradient(self.points, scales)[1] @ self.factor
        gradients = xp.where((weights[:, None] > 0) & xp.isfinite(gradients), gradients, 0)
        added, own_gradients = xp.zeros(len(noise)), xp.zeros(noise.shape)
        # The fit is a fixed point, so each round adds the effect of one earlier refit.
        for _ in range(4):
            pulls = weights[:, None] * ((1 + added)[:, None] * gradients + own_gradients)
            shift, stretch = pulls.sum(0), np.eye(noise.shape[1]) + pulls.T @ noise
            stretch = xp.tril(stretch) - xp.diag(xp.diag(stretch)) / 2
            added = noise @ shift + ((noise @ stretch) * noise).sum(1) - xp.trace(stretch)
            own_gradients = shift + noise @ (stretch + stretch.T)
        return added


def _gradient_program(density: Density, inputs: tuple[int, ...], fixed_particles: bool) -> Any:
    """Given a weight for each row: the weighted gradient of the values in some inputs."""
    layout = density.layout
    weights = layout.memo("by row", lambda: placeholder((None,)))
    wrt = [layout.core.model.inputs[position] for position in inputs]
    moving = [] if fixed_particles else layout.locals

    def outputs() -> list[TensorVariable]:
        value = layout.elimination.log_partition
        seed = weights.sum(keepdims=True) if value.broadcastable[0] else weights
        proposals = [x for local in moving for x in (local.centre, local.spread)]
        gradients = gradient({value: seed}, [*wrt, *proposals])
        direct = completed(gradients[: len(wrt)], value, wrt, seed)
        if not proposals:
            return direct
        # The inputs also move the proposals, which sit at the fixed point of a refit.
        refitted = dict(zip(density.refitted(), gradients[len(wrt) :]))
        try:
            return [a + b for a, b in zip(direct, gradient(refitted, wrt))]
        except (NullTypeGradError, NotImplementedError):
            return direct  # a chain's beliefs have no gradient, and its finer grid needs none

    return density.program(("gradient", inputs), outputs, weights)


def _empty_rows_program(density: Density, inputs: tuple[int, ...]) -> Any:
    """Given a log scale for each row of density zero: the gradient of their scaled sum."""
    layout = density.layout
    log_scales = layout.memo("by row", lambda: placeholder((None,)))
    wrt = [layout.core.model.inputs[position] for position in inputs]

    def outputs() -> list[TensorVariable]:
        total = (layout.elimination.log_partition + log_scales).exp().sum()
        return completed([x.zeros_like() for x in wrt], total, wrt, as_float(1))

    return density.program(("empty rows", inputs), outputs, log_scales)


def _log_mean(xp: Any, log_values: Any) -> Any:
    top = log_values.max()
    with np.errstate(all="ignore"):
        return xp.where(xp.isfinite(top), top + xp.log(xp.exp(log_values - top).mean()), top)


def _cholesky(xp: Any, covariance: Any) -> Any:
    """With NaN, and no exception, for a matrix that has none."""
    try:
        return xp.linalg.cholesky(covariance + 1e-10 * xp.diag(xp.diag(covariance)))
    except np.linalg.LinAlgError:
        return covariance * np.nan
