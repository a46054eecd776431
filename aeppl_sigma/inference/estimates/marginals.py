"""The marginals of a model's variables: from the lattice, by quadrature, or from draws."""

import math
from dataclasses import replace
from typing import Any

from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.inference.estimates.averages import Estimate
from aeppl_sigma.inference.estimates.continuous import continuous_marginal
from aeppl_sigma.inference.estimates.counts import count_estimate
from aeppl_sigma.inference.estimates.drawn import (
    estimate_by_draws,
    is_piecewise,
    is_steep,
    mean_beyond,
    rests_on_few,
)
from aeppl_sigma.inference.estimates.expectations import Expectations
from aeppl_sigma.inference.estimates.lines import Axes, Entrywise, law_of, reads_continuous
from aeppl_sigma.inference.estimates.moments import Moments
from aeppl_sigma.inference.estimates.spikes import with_spikes
from aeppl_sigma.inference.estimates.tails import HEAVY, readable_orders, with_unseen_tail
from aeppl_sigma.inference.estimates.weighted import largest_share
from aeppl_sigma.inference.results.marginal import FiniteMarginal, Marginal, read_only

import aesara.scalar as aes
import aesara.tensor as at
import numpy as np
from aesara.tensor.var import TensorVariable

_TAIL = 1e-11
"""The mass that an unbounded count's states may leave out at either end."""

_MOST_LINES, _LINE_CELLS = 16, 1e5
"""Quadrature over a global latent takes so many entries, and so much work in a row."""


def marginal_of(expectations: Expectations, name: str, expression: TensorVariable) -> Marginal:
    """The marginal by the first way that meets the tolerance."""
    estimate, orders = _on_lattice(expectations, expression), None
    on_lattice = estimate is not None
    if estimate is None or (estimate.states is None and np.any(estimate.kurtosis > 2 * HEAVY)):
        estimate, orders = _by_quadrature(expectations, expression) or (estimate, None)
    if estimate is None:
        estimate = _of_threshold(expectations, expression) or _by_draws(expectations, expression)
    if orders is None:
        estimate = with_spikes(expectations, expression, estimate)
        orders = readable_orders(expectations, expression, estimate, not on_lattice)
        estimate = with_unseen_tail(estimate, orders)
    if expectations.design.sampled:
        estimate = _with_unvisited_states(estimate, expectations.weighted.effective_size)
    marginal: Marginal
    if estimate.states is None:
        marginal = continuous_marginal(expectations, name, expression, estimate, on_lattice)
    else:
        unbounded = on_lattice and expectations.design.is_unbounded(expression)
        marginal = finite_marginal(name, estimate, unbounded)
    marginal._orders = orders
    if estimate.sd_error is not None:
        is_doubtful = (orders == 1) | on_lattice
        marginal._sd_doubt = largest_share(np.where(is_doubtful, estimate.sd_error, 0), estimate)
    return marginal


def _with_unvisited_states(estimate: Estimate, draws: float) -> Estimate:
    """With the error from joint states of sampled latents that so many `draws` may all miss."""
    # For what is nearly always zero, this is its size when it is not.
    leap = estimate.sd * np.sqrt(np.nan_to_num(estimate.kurtosis)) if estimate.states is None else 1
    leap = np.where(leap > 0, leap, np.max(leap, initial=0))  # or that of others, if it always is
    return replace(estimate, error=np.asarray(np.hypot(estimate.error, leap / draws)))


def _on_lattice(expectations: Expectations, expression: TensorVariable) -> Estimate | None:
    """None where few particles would misjudge a jump, or the error is too large."""
    core, weighted = expectations.core, expectations.weighted
    if not weighted.exact and is_piecewise(core, expression):
        return None
    estimate = expectations.estimate(expression) or count_estimate(expectations, expression)
    if estimate is None or weighted.exact or core.site_of.get(expression) in weighted.estimates:
        return estimate
    is_rare = np.any(rests_on_few(estimate.kurtosis, weighted.effective_size))
    if weighted.layout.locals and estimate.sd_error is not None:  # or on the last local particles
        is_rare |= largest_share(estimate.sd_error, estimate) > 0.2
    is_flat = not np.any(estimate.sd) and reads_continuous(core, expression)
    if estimate.states is None and expression not in core.site_of:
        if is_flat or (is_rare and not _outdoes_draws(expectations, expression, estimate)):
            return None
        if is_rare or is_steep(expectations, expression):
            near, far = mean_beyond(expectations, expression, estimate.mean)
            error = np.maximum(estimate.error, np.maximum(is_rare * near, far))
            estimate = replace(estimate, error=np.asarray(error))
    if weighted.efficiency < 1:  # draws would come from the same chains
        return estimate
    return estimate if largest_share(estimate.error, estimate) <= expectations.tolerance else None


def _by_draws(expectations: Expectations, expression: TensorVariable) -> Estimate:
    """Draws lose the light rows of a far ridge, so where they can, their rows give the moments."""
    drawn = estimate_by_draws(expectations, expression)
    if drawn.states is None and expectations.weighted.layout.dimension:
        own = _is_global(expectations, expression) and expectations.undrawn.estimate(expression)
        if own and own.sd_error is not None:
            return replace(own, error=np.asarray(np.maximum(own.error, drawn.error)))
    return drawn


def _is_global(expectations: Expectations, expression: TensorVariable) -> bool:
    latents = {site.latent for site in expectations.weighted.layout.global_sites}
    return expectations.core.reads(expression) <= latents


def _outdoes_draws(
    expectations: Expectations, expression: TensorVariable, estimate: Estimate
) -> bool:
    """Whether weighted rows show a far tail better than draws, which lose their light ones."""
    if estimate.sd_error is None or not _is_global(expectations, expression):
        return False
    return expectations.weighted.efficiency < 1 or largest_share(estimate.sd_error, estimate) < 0.05


def _by_quadrature(
    expectations: Expectations, expression: TensorVariable
) -> tuple[Estimate, Any] | None:
    """The estimate and its readable orders, if each entry reads one dimension of known density."""
    core, layout = expectations.core, expectations.weighted.layout
    shape, is_event = core.model.examples.shape(expression), expression.dtype == "bool"
    if not (is_event or "float" in expression.dtype) or 0 in shape:
        return None
    is_line = layout.dimension == 1 and not layout.locals and layout.cells < _LINE_CELLS
    is_line = is_line and not core.reads(*core.continuous_values)  # as a discrete bound would
    if expression in core.site_of and not is_line:
        return None
    entrywise = Entrywise.of(expectations, expression)
    params = [x for law in entrywise.laws.values() for x in law.params]
    if len(entrywise.subjects) == len(entrywise.laws) == 1 and not core.reads(*params):
        expectations.design.check_rounding(
            expectations.values, params, expectations.heaviest_latents
        )
        found = entrywise.along(expectations, entrywise.subjects[0], shape)
    else:
        if not is_line or math.prod(shape) > _MOST_LINES:
            return None
        moments = _tail_mass(expectations, expression) or Moments(expression)
        if not core.reads(moments.mean) <= {site.latent for site in layout.global_sites}:
            return None
        found = Axes(expectations).moments(moments, shape)
    mean, sd, error, orders = (x.reshape(shape) for x in found)
    estimate = Estimate(mean, sd, np.asarray(error + 1e-12 * abs(mean) + 1e-100))
    estimate = _of_event(estimate) if is_event else estimate
    if largest_share(np.where(orders == 2, error, 0), estimate) > expectations.tolerance / 10:
        return None
    return estimate, 2 if is_event else orders


def _tail_mass(expectations: Expectations, expression: TensorVariable) -> Moments | None:
    """For a comparison of what has a known law given the lattice: its probability there."""

    def build() -> Moments | None:
        op = getattr(expression.owner and expression.owner.op, "scalar_op", None)
        if not isinstance(op, aes.GT | aes.GE | aes.LT | aes.LE):
            return None
        a, b = expression.owner.inputs[:: 1 if isinstance(op, aes.GT | aes.GE) else -1]
        for subject, limit, upper in (a, b, True), (b, a, False), (a - b, as_float(0), True):
            if law := law_of(expectations, subject):
                try:
                    chance = at.exp(law.log_tail(as_float(limit), upper))
                except NotImplementedError:
                    return None
                known = expectations.moments(chance)
                if known is not None and known.variance is None:
                    chance = at.alloc(chance, *expectations.core.model.examples.shape(expression))
                    return Moments(chance, chance * (1 - chance))
        return None

    return expectations.weighted.layout.memo(("tail mass", expression), build)


def _of_threshold(expectations: Expectations, expression: TensorVariable) -> Estimate | None:
    """The average of a `_tail_mass` over the lattice, if that meets the tolerance."""
    moments, weighted = _tail_mass(expectations, expression), expectations.weighted
    if moments is None or any(is_piecewise(expectations.core, x) for x in expression.owner.inputs):
        return None
    estimate = expectations.expect(moments)
    if estimate is None or largest_share(estimate.error, estimate) > expectations.tolerance:
        return None
    if not weighted.exact:
        # Unlike particles, chains do not reach the tails in which a rare event is less rare.
        is_rare = (weighted.efficiency < 1) & (estimate.error >= 0.1 * estimate.sd**2)
        floor = np.where(is_rare, 1 / weighted.effective_size, 1e-12)
        estimate = replace(estimate, error=np.asarray(np.hypot(estimate.error, floor)))
    return _of_event(estimate)


def _of_event(estimate: Estimate) -> Estimate:
    chance = np.clip(estimate.mean, 0, 1)
    probs, sd = np.stack([1 - chance, chance], -1), np.asarray(np.sqrt(chance * (1 - chance)))
    return replace(estimate, sd=sd, states=np.arange(2), probs=probs)


def finite_marginal(name: str, estimate: Estimate, unbounded: bool) -> FiniteMarginal:
    """The marginal with these probabilities, less the empty ends of an `unbounded` count."""
    assert estimate.probs is not None
    states, probs = np.asarray(estimate.states), estimate.probs
    if unbounded and probs.size:
        flat = probs.reshape(-1, len(states))
        start = int((flat.cumsum(1) < _TAIL).sum(1).min())
        stop = len(states) - (flat[:, ::-1].cumsum(1) < _TAIL).sum(1).min()
        start = 0 if 0 <= states[0] <= states[start] <= 32 else start
        states, probs = states[start:stop], probs[..., start:stop]
    return FiniteMarginal(name, read_only(states), read_only(probs), estimate.error[()])
