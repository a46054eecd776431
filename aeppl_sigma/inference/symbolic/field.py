"""The log evidence of a latent Gaussian model, from draws that move smoothly with the inputs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from aeppl_sigma.errors import ModelError, NotConverged, TooLarge
from aeppl_sigma.inference.density.backends import Arrays, Host
from aeppl_sigma.inference.density.coordinates import latent_shape
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.density.planner import plan
from aeppl_sigma.inference.estimates.averages import JointParticles
from aeppl_sigma.inference.estimates.weights import effective_size
from aeppl_sigma.inference.gaussian.approximation import Approximation, gaussian_design, laplace
from aeppl_sigma.inference.gaussian.importance import MAX_ENTRIES, has_heavy_tail
from aeppl_sigma.inference.gaussian.marginal import Marginal
from aeppl_sigma.inference.method import Method
from aeppl_sigma.inference.particles.proposal import Mixture
from aeppl_sigma.inference.problem import ModelProblem
from aeppl_sigma.inference.symbolic.attempt import Attempt
from aeppl_sigma.inference.symbolic.gradient import Gradient
from aeppl_sigma.inference.symbolic.integral import Integral
from aeppl_sigma.inference.symbolic.proposal import FittedProposal
from aeppl_sigma.model.closed_forms.rounding import Gradients

import numpy as np

_FEW_DIMENSIONS = 8
"""Up to so many global coordinates, joint particles are the more precise."""

_SLIGHT_NOISE, _GROSS_NOISE, _MAX_SLIGHT = 0.01, 0.2, 16
"""Errors of a gradient's entry, as a share of it or of 1. Only so many slight ones are retaken."""

_GROUPS = 32
"""So many groups of draws understate an error fivefold with a chance below 1e-15."""


def integral_of(problem: ModelProblem, method: Method, seed: int, gradients: Gradients) -> Integral:
    """A `FieldIntegral` where it applies and joint particles are poor, or else a plain one."""
    planning, arguments = method.quadrature.planning, (problem, method, seed, gradients)
    if method.quadrature.tolerance < np.inf:
        try:
            sites = plan(problem, planning, validate=False).global_sites
            is_poor = sum(math.prod(latent_shape(site)) for site in sites) > _FEW_DIMENSIONS
        except TooLarge:
            is_poor = True
        if is_poor and (field := gaussian_design(problem, planning.memory)).surrogate:
            return FieldIntegral(*arguments, field)
    return Integral(*arguments)


class FieldIntegral(Integral):
    """Importance sampling from Gaussian messages. The gradient comes from the same draws."""

    def on_host(self, values: Sequence[Any]) -> list[Any]:
        if (found := self._approximation(values)) and (attempt := self._attempt(found, values)):
            value, *gradients = self.outputs(values, attempt)
            return [value, *(self._steadied(found, attempt, gradients) if gradients else [])]
        try:
            plain = Integral(self.problem.at(values), self.method, self.seed, self.gradients)
        except TooLarge as error:
            raise NotConverged(
                "Gaussian messages fit these latents too poorly to give the evidence at these "
                "inputs. Sum out fewer of them, and leave the others to a sampler."
            ) from error
        return plain.on_host(values)

    def _approximation(self, values: Sequence[Any]) -> Approximation | None:
        found = laplace(self.design, values, Host(), np.random.default_rng(self.seed), gain=1e-9)
        if not (found and (found := self._smooth(found))):
            return None
        rng = np.random.default_rng([self.seed, 1])
        return found.with_trend(rng) if found.mixture else found.with_skew(rng)

    def _drawn(self, found: Approximation, values: Sequence[Any], size: int) -> Attempt:
        """The integral at `values`, on two sets of `size` draws with fixed noise."""
        old, rng = found.marginal, np.random.default_rng([self.seed, 2])
        joint = Density(old.layout, values, Host())
        found = replace(found, marginal=Marginal(old.surrogate, joint, old.around, old.magnitude))
        rows = JointParticles.of(*found.draw(size, 2, rng), 1, rng)
        return Attempt(old.layout, values, Host(), self.quadrature, self.seed, particles=rows)

    def _attempt(self, found: Approximation, values: Sequence[Any]) -> Attempt | None:
        """The first of ever more draws whose weights meet the tolerance, if any do."""
        needed = 1 / self.quadrature.tolerance**2
        for size in (int(factor * needed) for factor in (2, 8, 32)):
            if 2 * size * found.marginal.surrogate.n > MAX_ENTRIES:
                break
            attempt = self._drawn(found, values, size)
            effective = effective_size(np, attempt.log_weights)
            if effective > 2 * needed and not has_heavy_tail(attempt.log_weights):
                unseen = found.marginal.far_height(attempt.rows[0], attempt.log_weights)
                return attempt if unseen < self.quadrature.tolerance else None
            if not effective > size / 25:
                break
        return None

    def _steadied(self, found: Approximation, attempt: Attempt, gradients: Arrays) -> Arrays:
        """With its noisy entries taken again, by differences in which the draws move along.

        At fixed draws, the noise of the gradient in the mean or the scale of some effects grows
        without bound as that scale shrinks.
        """
        pairs = np.arange(len(attempt.weights)).reshape(-1, 2, found.pairs).swapaxes(1, 2)
        groups = np.array_split(pairs.reshape(-1, 2), max(_GROUPS, 2 * len(attempt.chunks)))
        errors = Gradient(attempt, self.wrt).errors([x.ravel() for x in groups if x.size])
        gradients, noisy = list(map(np.array, gradients)), []
        for i, (whole, error) in enumerate(zip(gradients, errors)):
            noise = error / np.maximum(abs(whole), 1)
            noisy += [(noise.flat[j], i, j) for j in np.flatnonzero(noise > _SLIGHT_NOISE)]
        for rank, (noise, i, entry) in enumerate(sorted(noisy, reverse=True)):
            if rank >= _MAX_SLIGHT and noise < _GROSS_NOISE:
                break
            # An input may matter on a scale that has nothing to do with its size. Noise shows it.
            step = min(1e-3, 1e-4 / errors[i].flat[entry])
            if np.isfinite(slope := self._slope(found, attempt, self.wrt[i], entry, step)):
                gradients[i].flat[entry] = slope
        return gradients

    def _slope(
        self, found: Approximation, attempt: Attempt, position: int, entry: Any, step: float
    ) -> float:
        """A central difference in one entry of an input. NaN if the step leaves its domain."""
        ends, moved, size = [], list(attempt.density.values), len(attempt.weights) // 2
        for sign in 1, -1:
            moved[position] = np.array(attempt.density.values[position])
            moved[position].flat[entry] += sign * step
            try:
                ends.append([moved[position].flat[entry], self._drawn(found, moved, size).value])
            except ModelError:
                return np.nan
        run, rise = np.subtract(ends[0], ends[1])
        return rise / run if run else np.nan

    def _smooth(self, found: Approximation) -> Approximation | None:
        """With one component for the hyperparameters, wherever the searches have ended."""
        for _ in range(2 if found.mixture else 0):
            own = FittedProposal(found.marginal, 64 * found.marginal.dimension, self.seed)
            if own.misses_a_mode:
                return None
            mode, marginal = own.centre[None], found.marginal.at_mode(own.centre[None], 1e-9)
            mixture = Mixture(mode, own.factor[None], np.ones(1))
            found = replace(found, marginal=marginal, mode=mode, mixture=mixture)
        return found
