"""The log evidence as a smooth function of the inputs, on a lattice that the seed fixes."""

from collections.abc import Collection, Sequence
from typing import Any

from aeppl_sigma.backend.gradients import NoDerivative
from aeppl_sigma.backend.graphs import as_float, constant, float_dtype
from aeppl_sigma.errors import ModelError, NotConverged
from aeppl_sigma.inference.lattice.backends import Arrays, Backend
from aeppl_sigma.inference.lattice.core import Dependence
from aeppl_sigma.inference.lattice.jumps import moves_a_jump, steps_in
from aeppl_sigma.inference.lattice.layout import Grids, Layout
from aeppl_sigma.inference.lattice.modes import climb, scatter
from aeppl_sigma.inference.lattice.proposal import (
    bump,
    effective_size,
    normalised,
    quasi_random,
    tempered,
)
from aeppl_sigma.inference.lattice.solution import defined
from aeppl_sigma.inference.lattice.specialised import Specialised
from aeppl_sigma.inference.lattice.target import Target
from aeppl_sigma.inference.loopy import bethe_log_partition
from aeppl_sigma.inference.methods import Auto, Lattice, Loopy, Method
from aeppl_sigma.ops.zeros import one_sided_gradient

import aesara.tensor as at
import numpy as np
from aesara.tensor.var import TensorVariable

LOCAL_PARTICLES = (32, 2)
"""For each local coordinate, and how many times as many a chain gets."""

GLOBAL_PARTICLES = (256, 1024, 4096)
"""For one global coordinate, for two, and for more."""

_GLOBAL_ROUNDS = 40
_MAX_REFINEMENT = 16
_CHEAP_CELLS = 3e6
_MAX_CELLS = 1e9

_MOVING_JUMP = (
    "The density jumps in a continuous latent (of {}) at a place that a parameter moves, and "
    "particles cannot give the gradient in that parameter. Put a sigmoid in place of the step, or "
    "move the latent's own law and keep the step fixed. The value alone is right."
)
_EMPTY_ROWS = (
    "A probability or rate of exactly zero rules out some values of a continuous latent (of {}), "
    "and the gradient depends on those. Evaluate it slightly above zero."
)


class Integral:
    """The evidence of one specialised model, and its gradient in the inputs at positions `wrt`.

    Nothing here depends on earlier calls, so the same inputs always give the same value.
    """

    def __init__(
        self,
        specialised: Specialised,
        values: Sequence[Any],
        method: Method,
        seed: int,
        wrt: tuple[int, ...],
    ) -> None:
        self.specialised, self.method, self.seed, self.wrt = specialised, method, seed, wrt
        self.resolution = (method.particles, 1) if isinstance(method, Lattice) else LOCAL_PARTICLES
        self.design, self.validity = specialised.plan(values, method, self.resolution)
        self.spans = self.design.spans(self.design.discrete)
        self.windows = [site for site, span in self.spans.items() if not span.whole]
        self.example = values
        self.tolerance = method.tolerance if isinstance(method, Auto) else np.inf
        if isinstance(method, Loopy) and not self.direct:
            name = (self.design.core.continuous or self.windows)[0].name
            raise ModelError(
                f"A symbolic evidence under Loopy needs finite latents, and {name!r} is not. "
                "Use Auto(), or `infer` with Loopy()."
            )

    @property
    def direct(self) -> bool:
        """Whether the lattice is the same for all inputs, so that one graph gives the answer."""
        return not self.design.core.continuous and not self.windows

    def graph(self) -> list[TensorVariable]:
        """The value and the gradients, if `direct`."""
        layout = self.design.layout(self.design.first_states(self.design.discrete, self.example), 0)
        if isinstance(self.method, Loopy):
            value = bethe_log_partition(layout.blocks, layout.tables, self.method)
        else:
            value = layout.elimination.log_partition
        wrt = [self.specialised.model.inputs[position] for position in self.wrt]
        value = value.dimshuffle(()) if value.broadcastable[0] else value.sum()
        return [value, *one_sided_gradient(value, wrt)]

    def validity_graph(self, fixed: Collection[int]) -> TensorVariable:
        """Whether the inputs pass the checks and fit the plan, if those at `fixed` did before."""
        model = self.specialised.model
        reads = Dependence(v for position, v in enumerate(model.inputs) if position not in fixed)
        conditions = [holds for _, holds in self.validity.screen.exhaustive]
        for guard, expected in model.guards:
            if reads(guard):
                plain = guard.dtype == "bool" and not expected.any()
                conditions.append(~guard if plain else at.eq(guard, constant(expected)))
        # As a count in floating point, it fuses into the loops that compute the densities.
        faults = [at.switch(x, as_float(0), as_float(1)).sum() for x in conditions if reads(x)]
        return at.eq(sum(faults[1:], faults[0]), 0) if faults else constant(True)

    def __call__(self, values: Sequence[Any], backend: Backend) -> Arrays:
        """The value and the gradients. The lattice is enlarged while it shows itself too small.

        A trace cannot do that, and gives NaN instead.
        """
        states = self.design.first_states(
            self.design.discrete, self.example if backend.traced else values
        )
        if backend.traced:
            for _ in range(3):
                states = {site: self.spans[site].widened(own) for site, own in states.items()}
        local, shared, probed = 1, 1, not self.windows
        while True:
            layout = self.design.layout(states, self.resolution[0] * local, self.resolution[1])
            attempt = _Attempt(self, layout, values, backend, shared)
            ends = {
                site: self.design.open_ends(site, states[site], probs)
                for site, probs in zip(self.windows, attempt.window_probs())
            }
            if backend.traced:
                faults = [
                    attempt.gap() > self.tolerance,
                    attempt.sparse,
                    *(x for pair in ends.values() for x in pair),
                ]
                failed = backend.xp.array(faults).any() & (attempt.value > -np.inf)
                return [backend.xp.where(failed, np.nan, x) for x in attempt.results()]
            if not attempt.value > -np.inf:
                ends = dict.fromkeys(self.windows if layout.cells < 1e6 else (), (True, True))
            wider = states | {
                s: self.spans[s].widened(states[s], *map(bool, e)) for s, e in ends.items()
            }
            if wider == states and not probed:
                probed, wider = True, self.design.probe(layout, attempt.value)
            if wider != states:
                states = wider
            elif attempt.value > -np.inf and attempt.gap() > self._allowed_gap(local, layout):
                local = self._refined(local, 2, layout)
            elif attempt.value > -np.inf and attempt.sparse:
                shared = self._refined(shared, 4, layout)
            else:
                failing = self.validity.faults_on(attempt.target, attempt.rows)
                self.validity.check_faults(values, failing)
                return attempt.results()

    def _allowed_gap(self, factor: int, layout: Layout) -> float:
        """Far below the tolerance while that is cheap, as a gradient needs more than a value."""
        if factor >= _MAX_REFINEMENT or layout.cells > _CHEAP_CELLS:
            return self.tolerance
        entries = sum(local.block.count for local in layout.locals)
        return self.tolerance * min(max(entries / 10, 1) ** 0.5 / 300, 1)

    def _refined(self, factor: int, step: int, layout: Layout) -> int:
        if factor < _MAX_REFINEMENT and layout.cells < _MAX_CELLS:
            return factor * step
        names = ", ".join(repr(site.name) for site in self.design.core.continuous[:6])
        raise NotConverged(
            f"The particles of {names} cannot resolve the evidence at these inputs. Sum out fewer "
            "continuous latents, and leave the others to a sampler; or use `infer`, which adapts."
        )


class _Attempt:
    """The evidence on one lattice.

    Attributes
    ----------
    sparse
        Whether the joint particles are too few for the posterior of the global latents.
    """

    def __init__(
        self,
        integral: Integral,
        layout: Layout,
        values: Sequence[Any],
        backend: Backend,
        effort: int,
    ) -> None:
        self.integral, self.layout, self.xp = integral, layout, backend.xp

        def two_grids() -> list[Grids]:
            rng = np.random.default_rng(integral.seed)
            return [layout.new_grids(rng), layout.new_grids(rng)]

        self.grids = layout.cached(("grids", integral.seed), two_grids)
        self.target = Target(layout, values, backend, self.grids[0], settled=1e-2)
        self.sparse: Any = False
        self.points, log_proposal = np.empty((1, 0)), 0.0
        if layout.dimension:
            log_proposal = self._fit_global(effort)
        xp = self.xp
        self.chunks = list(self.target.chunks(len(self.points)))
        parts = [self.target.with_proposals(self.points[chunk]) for chunk in self.chunks]
        self.rows = [xp.concatenate(x) for x in zip(*parts)]
        self.log_weights = self._values(self.grids[0]) - log_proposal
        self._log_proposal = log_proposal
        self.value = _log_mean(xp, self.log_weights)
        with np.errstate(all="ignore"):
            self.weights = xp.nan_to_num(normalised(xp, self.log_weights))
            if layout.dimension and integral.tolerance < np.inf:
                self.sparse |= effective_size(xp, self.log_weights) < (
                    30 if layout.dimension < 3 else 300
                )

    def _values(self, grids: Any) -> Any:
        values = self.target.each_row(self.target.value_program, self.rows, grids)[0]
        if not self.layout.dimension:
            return values
        traced = self.target.backend.traced
        return self.xp.where(values < np.inf, values, -np.inf) if traced else defined(values)

    def gap(self) -> Any:
        """By how much grids with other shifts change the value, beyond a millionth of it."""
        if not self.layout.locals or self.integral.tolerance == np.inf:
            return 0.0
        other = _log_mean(self.xp, self._values(self.grids[1]) - self._log_proposal)
        return abs(other - self.value) - 1e-6 * abs(self.value)

    def window_probs(self) -> Arrays:
        """For each latent with a window, the probabilities of its entries' states."""
        layout, sites = self.layout, self.integral.windows
        if not sites:
            return []

        def outputs() -> list[TensorVariable]:
            beliefs = ([layout.elimination.belief(b) for b in layout.blocks_of[s]] for s in sites)
            return [at.concatenate(own, 1) if len(own) > 1 else own[0] for own in beliefs]

        found = self.target.each_row(self.target.program("windows", outputs), self.rows)
        return [self.xp.tensordot(self.weights, self.xp.nan_to_num(x), 1) for x in found]

    def _fit_global(self, effort: int) -> Any:
        """Set `points` to the seed's particles under a fitted proposal; give their log density."""
        integral, target, xp, dimension = self.integral, self.target, self.xp, self.layout.dimension
        rng = np.random.default_rng([integral.seed, 1])
        count = GLOBAL_PARTICLES[min(dimension, 3) - 1] * effort
        if isinstance(integral.method, Lattice):
            count = integral.method.particles ** min(dimension, 2)
        self.noise = noise = quasi_random(count, dimension, 1, rng)[0]
        log_noise = bump(dimension).log_density(noise).sum(1)

        centre, spread = integral.design.shared_prior(target.values, target.backend)
        starts = scatter(xp, centre, spread, min(8 + 8 * dimension, 64), rng)
        peaks, heights, inverses = climb(target, starts, spread)
        with np.errstate(all="ignore"):
            masses = xp.nan_to_num(heights + xp.linalg.slogdet(inverses)[1] / 2, nan=-np.inf)
            shares = normalised(xp, masses)
        mean = shares @ peaks
        covariance = xp.tensordot(shares, inverses, 1) + (shares * (peaks - mean).T) @ (
            peaks - mean
        )

        def refit(_: Arrays, state: Arrays) -> tuple[Arrays, Any]:
            (centre,), (factor,) = state
            values = target.log_density(centre + noise @ factor.T) - log_noise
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
        (centre,), (self.factor,) = target.backend.iterate(refit, [], state, _GLOBAL_ROUNDS)
        self.points = centre + noise @ self.factor.T
        # A proposal that has settled on one of several modes would halve the evidence unnoticed.
        distances = (xp.linalg.solve(self.factor, (peaks - centre).T) ** 2).sum(0)
        self.sparse = ((shares > 0.01 * shares.max()) & (distances > 40 + 2 * dimension)).any()
        self.sparse |= (xp.diag(self.factor) < 4 * np.finfo(float_dtype()).eps * abs(centre)).any()
        self.sparse &= integral.tolerance < np.inf
        return log_noise - xp.linalg.slogdet(self.factor)[1]

    def results(self) -> Arrays:
        """The value and its gradients."""
        wrt, xp = self.integral.wrt, self.xp
        value = xp.asarray(self.value, float_dtype())
        if not wrt:
            return [value]
        steps = bool(steps_in(self.layout))
        cotangent = self.weights if self.layout.dimension else xp.ones(1)
        if self.layout.dimension and not steps:
            cotangent = cotangent * (1 + self._through_proposal())
        program, totals = self.target.gradient_program(wrt, steps), [0] * len(wrt)
        for chunk in self.chunks:
            own = cotangent[chunk].astype(float_dtype())
            # A row without weight may hold overflows, so a sound one stands in for it.
            sound = xp.where(own != 0, xp.arange(len(own)), abs(own).argmax())
            rows = [x[chunk][sound] for x in self.rows]
            gradients = self.target.call(program, rows, self.grids[0], own)
            totals = [total + xp.where(own.any(), g, 0) for total, g in zip(totals, gradients)]
        if self.layout.dimension and (self.target.backend.traced or -np.inf in self.log_weights):
            totals = self._with_empty_rows(totals)
        if steps:
            with np.errstate(all="ignore"):
                moved = moves_a_jump(self.target, self.rows, wrt, self.integral.seed)
            totals = self._unless(moved, totals, _MOVING_JUMP)
        return [value, *(xp.asarray(total) for total in totals)]

    def _with_empty_rows(self, totals: Arrays) -> Arrays:
        """The gradients, with what the rows gain that a probability of zero now rules out."""
        xp, gains = self.xp, [0] * len(totals)
        empty = (self.log_weights == -np.inf) & (self.value > -np.inf)
        scales = xp.where(empty, -self._log_proposal - self.value - np.log(len(empty)), -np.inf)
        program = self.target.opening_program(self.integral.wrt)
        for chunk in self.chunks:
            rows, own = [x[chunk] for x in self.rows], scales[chunk].astype(float_dtype())
            parts = self.target.call(program, rows, self.grids[0], own)
            gains = [gain + xp.nan_to_num(x) for gain, x in zip(gains, parts)]
        # The proposal was not fitted to those rows, so it cannot tell how much they gain.
        tolerance = self.integral.tolerance
        unsure = [abs(gain) > tolerance * (1 + abs(x)) for gain, x in zip(gains, totals)]
        return self._unless(unsure, [a + b for a, b in zip(totals, gains)], _EMPTY_ROWS)

    def _unless(self, faults: Arrays, gradients: Arrays, cause: str) -> Arrays:
        """`gradients`, if none has a fault. A trace cannot raise, and gives NaN for those."""
        if not self.target.backend.traced and any(map(np.any, faults)):
            names = ", ".join(repr(site.name) for site in self.layout.core.continuous[:6])
            raise NoDerivative(cause.format(names))
        return [self.xp.where(fault, np.nan, x) for fault, x in zip(faults, gradients)]

    def _through_proposal(self) -> Any:
        """What each row's value adds to the gradient by moving the proposal that it helped fit."""
        xp, noise, weights = self.xp, self.noise, self.weights
        scales = xp.broadcast_to(xp.sqrt((self.factor**2).sum(1)), noise.shape)
        with np.errstate(all="ignore"):
            slopes = self.target.value_and_slope(self.points, scales)[1] @ self.factor
        slopes = xp.where((weights[:, None] > 0) & xp.isfinite(slopes), slopes, 0)
        added, own_slopes = xp.zeros(len(noise)), xp.zeros(noise.shape)
        # The fit is a fixed point, so each round adds the effect of one earlier refit.
        for _ in range(4):
            pulls = weights[:, None] * ((1 + added)[:, None] * slopes + own_slopes)
            shift, stretch = pulls.sum(0), np.eye(noise.shape[1]) + pulls.T @ noise
            stretch = xp.tril(stretch) - xp.diag(xp.diag(stretch)) / 2
            added = noise @ shift + ((noise @ stretch) * noise).sum(1) - xp.trace(stretch)
            own_slopes = shift + noise @ (stretch + stretch.T)
        return added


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
