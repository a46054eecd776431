"""The log evidence of a latent Gaussian model, from draws that move smoothly with the inputs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from aeppl_sigma.errors import NotConverged, TooLarge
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

_MAX_NOISE, _MAX_DIFFERENCES = 0.01, 16
"""The noise allowed in a gradient's entry, as a share of it or of 1; and how many are retaken."""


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

    def _drawn(self, found: Approximation, values: Sequence[Any], size: int, sets: int) -> Attempt:
        """The integral at `values`, on one or two `sets` of `size` draws with fixed noise."""
        old, rng = found.marginal, np.random.default_rng([self.seed, 2])
        joint = Density(old.layout, values, Host())
        found = replace(found, marginal=Marginal(old.surrogate, joint, old.around, old.magnitude))
        drawn = (x[: len(x) * sets // 2] for x in found.draw(size, 2, rng))
        rows = JointParticles.of(next(drawn), next(drawn), 1, rng)
        return Attempt(old.layout, values, Host(), self.quadrature, self.seed, particles=rows)

    def _attempt(self, found: Approximation, values: Sequence[Any]) -> Attempt | None:
        """The first of ever more draws whose weights meet the tolerance, if any do."""
        needed = 1 / self.quadrature.tolerance**2
        for size in (int(factor * needed) for factor in (2, 8, 32)):
            if 2 * size * found.marginal.surrogate.n > MAX_ENTRIES:
                break
            attempt = self._drawn(found, values, size, 2)
            effective = effective_size(np, attempt.log_weights)
            if effective > 2 * needed and not has_heavy_tail(attempt.log_weights):
                return attempt
            if not effective > size / 25:
                break
        return None

    def _steadied(self, found: Approximation, attempt: Attempt, gradients: Arrays) -> Arrays:
        """With its noisiest entries taken again, by differences in which the draws move along.

        At fixed draws, the noise of the gradient in a scale grows without bound as that shrinks.
        """
        values, size = attempt.density.values, len(attempt.weights) // 2
        # Two smaller sets measure the noise, as one of them may agree with the whole by chance.
        halves, eighths = (
            Gradient(self._drawn(found, values, own, 1), self.wrt).arrays([False] * len(self.wrt))
            for own in (size, size // 4)
        )
        gradients, noisy = list(map(np.array, gradients)), []
        for i, (whole, half, eighth) in enumerate(zip(gradients, halves, eighths)):
            gaps = np.fmax(abs(half - whole), abs(eighth - whole) / 4)
            beats_rounding = abs(gaps * values[self.wrt[i]]) > 1e-11 * abs(attempt.value)
            noise = gaps / np.maximum(abs(whole), 1) * beats_rounding
            chosen = np.flatnonzero(noise > _MAX_NOISE)
            noisy += [(noise.flat[j], i, j, gaps.flat[j]) for j in chosen]
        for _, i, entry, gap in sorted(noisy)[-_MAX_DIFFERENCES:]:
            ends, moved, position = [], list(values), self.wrt[i]
            # A large input, such as a year, may matter on a far finer scale. Its noise shows which.
            step = min(1e-3 * abs(values[position].flat[entry]), 1e-4 / gap)
            for sign in 1, -1:
                moved[position] = np.array(values[position])
                moved[position].flat[entry] += sign * step
                ends.append([moved[position].flat[entry], self._drawn(found, moved, size, 2).value])
            run, rise = np.subtract(ends[0], ends[1])
            if run and np.isfinite(slope := rise / run):
                gradients[i].flat[entry] = slope
        return gradients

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
