"""The marginals of a model's variables, from estimates on the lattice or from draws."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from aeppl_sigma.backend.graphs import constant
from aeppl_sigma.errors import TooLarge
from aeppl_sigma.inference.lattice.answers import Answers
from aeppl_sigma.inference.lattice.averages import Estimate
from aeppl_sigma.inference.lattice.continuous import continuous_marginal
from aeppl_sigma.inference.lattice.core import is_discrete
from aeppl_sigma.inference.lattice.counts import count_estimate
from aeppl_sigma.inference.lattice.solution import largest_share
from aeppl_sigma.inference.marginal import FiniteMarginal, Marginal, read_only

import aesara.tensor as at
import numpy as np
from aesara.tensor.var import TensorVariable

_TAIL = 1e-11
"""The mass that an unbounded count's states may leave out at either end."""

_MAX_PROBABILITIES = 2e7
_HEAVY = 10
"""A kurtosis past that of an exponential law."""


def marginal_of(answers: Answers, name: str, expression: TensorVariable) -> Marginal:
    """On the lattice where that meets the tolerance, and else from draws."""
    estimate = answers.estimate(expression) or count_estimate(answers, expression)
    on_lattice = estimate is not None and (
        answers.solution.exact
        or answers.core.site_of.get(expression) in answers.solution.estimates
        or largest_share(estimate.error, estimate) <= answers.tolerance
    )
    if estimate is None or not on_lattice:
        estimate = _by_draws(answers, expression)
    marginal: Marginal
    if estimate.states is None:
        marginal = continuous_marginal(answers, name, expression, estimate, on_lattice)
    else:
        unbounded = on_lattice and answers.design.is_unbounded(expression)
        marginal = finite_marginal(name, estimate, unbounded)
    marginal._has_long_tail = _has_long_tail(answers, estimate)
    return marginal


def _has_long_tail(answers: Answers, estimate: Estimate) -> bool:
    """Whether a count's variance lies in a few far rows, and that of `estimate` follows it.

    Such a tail runs along a ridge of the global latents, of which the rows see only the start.
    """
    solution = answers.solution
    if solution.layout.dimension < 2 or (estimate.states is not None and len(estimate.states) < 32):
        return False
    spans = answers.design.spans(answers.design.discrete)
    counts = [solution.estimates[site].kurtosis for site, span in spans.items() if not span.whole]
    return any(_HEAVY < kurtosis < 1.5 * estimate.kurtosis for kurtosis in counts)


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
    return FiniteMarginal(name, read_only(states), read_only(probs), estimate.error[()])


def joint_table(
    answers: Answers, expressions: Sequence[TensorVariable], states: Sequence[np.ndarray]
) -> np.ndarray:
    """The probabilities of finite `expressions`: their common shape, and an axis for each."""

    def position() -> TensorVariable:
        code = constant(0, "int64")
        for expression, own in zip(expressions, states):
            code = code * len(own) + at.ge(expression[..., None], constant(own[1:])).sum(-1)
        return code

    key = ("joint", *expressions, *(own.tobytes() for own in states))
    code, sizes = answers.solution.layout.cached(key, position), [len(own) for own in states]
    estimate = answers.estimate(code) or _by_draws(answers, code)
    if estimate.probs is None:
        raise TooLarge("The joint tables of all these entries are too large. Ask for fewer.")
    result = np.zeros((*estimate.mean.shape, math.prod(sizes)))
    result[..., estimate.states] = estimate.probs
    return result.reshape((*estimate.mean.shape, *sizes))


def _by_draws(answers: Answers, expression: TensorVariable) -> Estimate:
    draws, error_share = answers.drawn(expression)
    with np.errstate(all="ignore"):
        mean, sd = np.asarray(draws.mean(0, float)), np.asarray(draws.std(0, float))
        ratios = (((draws - mean) / sd) ** 4).mean(0) if answers.solution.proposal else 1
    kurtosis = float(np.max(ratios, initial=1, where=np.isfinite(ratios)))
    estimate = Estimate(mean, sd, np.asarray(sd * error_share), kurtosis=kurtosis)
    states = _states_among(answers, expression, draws)
    if states is None or mean.size * len(states) > _MAX_PROBABILITIES:
        return estimate
    bins = states.searchsorted(draws) + len(states) * np.arange(mean.size).reshape(mean.shape)
    counts = np.bincount(bins.ravel(), minlength=mean.size * len(states))
    probs = counts.reshape(*mean.shape, len(states)) / len(draws)
    return replace(estimate, states=states, probs=probs)


def _states_among(answers: Answers, expression: TensorVariable, draws: np.ndarray) -> Any:
    """Those that were drawn, and those that are known to be possible. None if it is continuous."""
    sites = [answers.core.site_of[latent] for latent in answers.core.reads(expression)]
    counts = all(map(is_discrete, sites))
    if draws.dtype.kind == "f" and not (counts and (draws % 1 == 0).all()):
        return None
    site = answers.core.site_of.get(expression)
    if site is not None and (whole := answers.design.spans([site])[site].whole):
        return np.asarray(whole)
    states = np.arange(2) if draws.dtype == bool else np.unique(draws).astype(int)
    if len(states) and states[-1] - states[0] < 4 * len(states):
        return np.arange(states[0], states[-1] + 1)
    return states
