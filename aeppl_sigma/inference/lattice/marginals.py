"""The marginals of a model's variables, from estimates on the lattice or from draws."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from aeppl_sigma.inference.lattice.averages import Estimate
from aeppl_sigma.inference.marginal import FiniteMarginal, Marginal

import numpy as np
from scipy.special import ndtri

_TAIL = 1e-11
"""The mass that an unbounded count's states may leave out at either end."""

_MAX_PROBABILITIES = 2e7

Particles = tuple[np.ndarray, np.ndarray]


class ContinuousMarginal(Marginal):
    """A marginal with known moments, whose particles are made when they are first needed.

    Parameters
    ----------
    make_particles
        Gives values ``(*shape, n)`` and their weights, which broadcast to them.
    exact_quantiles
        From levels to ``(levels, *shape)``, where the law is known.
    """

    def __init__(
        self,
        name: str,
        estimate: Estimate,
        make_particles: Callable[[], Particles],
        exact_quantiles: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        self.name = name
        self.mean, self.sd, self.mcse = (
            x[()] for x in (estimate.mean, estimate.sd, estimate.error)
        )
        self._make_particles, self._exact_quantiles = make_particles, exact_quantiles

    @cached_property
    def _sorted(self) -> Particles:
        values, weights = self._make_particles()
        order = np.argsort(values, -1)
        return np.take_along_axis(values, order, -1), np.take_along_axis(
            np.broadcast_to(weights, values.shape), order, -1
        )

    def particles(self) -> Particles:
        return self._sorted

    def _quantiles(self, levels: np.ndarray) -> np.ndarray:
        if self._exact_quantiles is not None:
            return self._exact_quantiles(levels)
        values, weights = self._sorted
        ranks = weights.cumsum(-1) - weights / 2
        results = np.empty((len(levels), *values.shape[:-1]))
        for position, level in enumerate(levels):
            above = (ranks < level).sum(-1, keepdims=True)
            ends = [np.clip(above + shift, 0, values.shape[-1] - 1) for shift in (-1, 0)]
            (low, high), (start, stop) = (
                [np.take_along_axis(x, e, -1)[..., 0] for e in ends] for x in (values, ranks)
            )
            share = (level - start) / np.where(stop > start, stop - start, np.inf)
            results[position] = low + share * (high - low)
        return results


def normal_quantiles(estimate: Estimate, levels: np.ndarray) -> np.ndarray:
    """Those of the normal law with the estimate's moments, ``(levels, *shape)``."""
    return estimate.mean + np.multiply.outer(ndtri(levels), estimate.sd)


def normal_particles(estimate: Estimate, count: int = 256) -> Particles:
    """Equally likely values of that law."""
    values = normal_quantiles(estimate, (np.arange(count) + 0.5) / count)
    return np.moveaxis(values, 0, -1), np.full(count, 1 / count)


def finite_marginal(name: str, estimate: Estimate, unbounded: bool) -> FiniteMarginal:
    """For an `unbounded` count, on the states that hold all but a negligible part of it."""
    assert estimate.probs is not None
    states, probs = np.asarray(estimate.states), estimate.probs
    if unbounded and probs.size:
        flat = probs.reshape(-1, len(states))
        start = (flat.cumsum(1) < _TAIL).sum(1).min()
        stop = len(states) - (flat[:, ::-1].cumsum(1) < _TAIL).sum(1).min()
        start = 0 if 0 <= states[0] <= states[start] <= 32 else start
        states, probs = states[start:stop], probs[..., start:stop]
    return FiniteMarginal(name, states, probs, estimate.error[()])


def estimate_from_draws(draws: np.ndarray, error_share: float) -> Estimate:
    """From equally weighted draws along the first axis. The error is `error_share` of the sd."""
    with np.errstate(all="ignore"):
        mean, sd = np.asarray(draws.mean(0, float)), np.asarray(draws.std(0, float))
    if draws.dtype.kind == "f":
        return Estimate(mean, sd, np.asarray(sd * error_share))
    states: Any = np.arange(2) if draws.dtype == bool else np.unique(draws)
    if len(states) and states[-1] - states[0] < 4 * len(states):
        states = np.arange(states[0], states[-1] + 1)
    if mean.size * len(states) > _MAX_PROBABILITIES:
        return Estimate(mean, sd, np.asarray(sd * error_share))
    bins = states.searchsorted(draws) + len(states) * np.arange(mean.size).reshape(mean.shape)
    counts = np.bincount(bins.ravel(), minlength=mean.size * len(states))
    probs = counts.reshape(*mean.shape, len(states)) / len(draws)
    return Estimate(mean, sd, np.asarray(sd * error_share), states, probs)
