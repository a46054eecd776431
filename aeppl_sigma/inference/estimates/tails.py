"""Which moments of a lookup can be read: those that exist, and that no far tail dominates."""

import math
from dataclasses import replace
from typing import Any

from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.inference.estimates.averages import Estimate
from aeppl_sigma.inference.estimates.expectations import Expectations
from aeppl_sigma.inference.estimates.lines import Axes, Entrywise, kinks_in
from aeppl_sigma.inference.estimates.moments import Moments
from aeppl_sigma.model.enclosures import Enclosures, Interval

import numpy as np
from aesara.tensor.var import TensorVariable

HEAVY = 10
"""A kurtosis past that of an exponential law."""

_MAX_SD_ERROR, _MAX_HEAVY_SD_ERROR = 0.1, 0.05
"""As shares of the sd. Under a heavy tail, an error is usually understated."""

_FEW = 4
"""How many of the most suspect entries are followed, along how many coordinates."""


def readable_orders(
    expectations: Expectations, expression: TensorVariable, estimate: Estimate, is_drawn: bool
) -> Any:
    """For each entry: 2 if its mean and sd can be read, 1 if only its mean can, and else 0."""
    core, weighted = expectations.core, expectations.weighted
    if estimate.states is not None and not is_drawn:
        if len(estimate.states) < 32 or not expectations.design.is_unbounded(expression):
            return 2
        return np.minimum(_within_window(estimate), 2 - _follows_a_ridge(expectations, estimate))
    moments = expectations.moments(expression)
    is_listed = weighted.exact and moments is not None and moments.variance is None
    if is_listed or expression.dtype == "bool" or not core.reads(expression):
        return 2
    has_mean = np.isfinite(estimate.mean)
    orders = has_mean.astype(int) + (has_mean & np.isfinite(estimate.sd))
    if weighted.exact and not is_drawn:
        return orders
    is_heavy = estimate.kurtosis > 2 * HEAVY
    if estimate.sd_error is not None and (estimate.states is None or len(estimate.states) > 8):
        limits = (
            np.where(estimate.kurtosis > 10 * HEAVY, _MAX_HEAVY_SD_ERROR, _MAX_SD_ERROR)
            * estimate.sd
        )
        is_noise = estimate.sd < 1e-9 * abs(estimate.mean)
        orders = np.minimum(orders, 2 - ((estimate.sd_error > limits) & ~is_noise))
    orders = np.array(np.minimum(orders, 2 - _follows_a_ridge(expectations, estimate)))
    if is_drawn:
        _check_draws(expectations, expression, estimate, orders.reshape(-1))
    moments = Moments(expression) if moments is None else moments
    if weighted.layout.dimension and (np.any(is_heavy) or _may_have_a_pole(expectations, moments)):
        entries = _most(np.broadcast_to(estimate.kurtosis, orders.shape))
        if len(columns := _heaviest_columns(expectations, expression)):
            own = Axes(expectations).orders(moments, columns, entries, _scales(estimate))
            if not own.all() and _is_bounded(expectations, expression):
                own = np.maximum(own, 1)
            _lower(orders.reshape(-1), entries, own, np.broadcast_to(is_heavy, orders.shape))
    return orders


def with_unseen_tail(estimate: Estimate, orders: Any) -> Estimate:
    """Where a heavy tail leaves only a mean: with the error of what lies past the last particle.

    That one is about the sd times the root of the kurtosis away, and the rest of a power law
    adds about the variance over that distance.
    """
    is_cut = (orders == 1) & (estimate.kurtosis > 10 * HEAVY) & np.isfinite(estimate.sd)
    if not np.any(is_cut):
        return estimate
    unseen = np.where(is_cut, _scales(estimate).reshape(estimate.sd.shape) / 2, 0)
    return replace(estimate, error=np.asarray(np.hypot(estimate.error, unseen)))


def _most(scores: np.ndarray) -> np.ndarray:
    return np.argsort(-np.ravel(scores))[:_FEW]


def _scales(estimate: Estimate) -> np.ndarray:
    """Each entry's spread, without what a few far draws add to its sd."""
    with np.errstate(invalid="ignore"):
        return np.ravel(estimate.sd / np.sqrt(estimate.kurtosis))


def _lower(orders: np.ndarray, entries: np.ndarray, found: np.ndarray, suspect: Any) -> None:
    """Take over what was `found` for some entries. Other `suspect` ones get the best of that."""
    orders[entries] = np.minimum(orders[entries], found)
    np.minimum(orders, found.max(initial=0), out=orders, where=np.ravel(suspect))


def _check_draws(
    expectations: Expectations, expression: TensorVariable, estimate: Estimate, orders: np.ndarray
) -> None:
    """Lower the flat `orders`: by the tail index of the draws, and along each known law."""
    draws, core = expectations.drawn(expression), expectations.core
    if len(doubtful := np.flatnonzero(orders == 1)):
        own = draws.reshape(len(draws), -1)[:, doubtful].astype(float)
        sizes, count = np.sort(abs(own - np.median(own, 0)), 0), int(2 * math.sqrt(len(own)))
        # Just beside an atom, as of a hinge, every tail looks heavy.
        top, is_clear = sizes[-count:], sizes[-min(4 * count, len(own) // 2)] > 0
        with np.errstate(all="ignore"):  # Hill's estimate, which is 1 for a Cauchy law
            is_wild = is_clear & (np.log(top[1:] / top[0]).mean(0) > 0.8)
        orders[doubtful] -= is_wild.any() and not _is_bounded(expectations, expression) and is_wild
    entrywise, shape = Entrywise.of(expectations, expression), estimate.mean.shape
    is_heavy = np.broadcast_to(estimate.kurtosis > 2 * HEAVY, shape)
    for subject in list(entrywise.laws)[:_FEW]:
        # One subject may cancel another that reads the same latents, as in ``w / w.sum()``.
        others = core.reads(*(x for x in entrywise.subjects if x is not subject))
        is_alone = others.isdisjoint(core.reads(subject))
        entries = np.flatnonzero(is_heavy | is_alone)
        entries = entries[np.argsort(-np.ravel(estimate.kurtosis)[entries])[:256]]
        if len(entries):
            found = entrywise.along(expectations, subject, shape, entries, _scales(estimate)).orders
            _lower(orders, entries, found, is_heavy)


def _is_bounded(expectations: Expectations, expression: TensorVariable) -> bool:
    """Whether interval arithmetic shows it to be so, whatever the latents."""
    core = expectations.core

    def build() -> Interval:
        latents: Any = core.reads(expression)
        ends = {x: as_float(np.full(x.type.shape, np.inf)) for x in latents}
        return Enclosures({x: (-end, end) for x, end in ends.items()})(expression)

    bounds = expectations.evaluate(expectations.one_draw, core.memo(("bounds", expression), build))
    return all(np.isfinite(x).all() for x in bounds)


def _may_have_a_pole(expectations: Expectations, moments: Moments) -> bool:
    """Whether something is divided by what reads a global latent of either sign."""
    core = expectations.core
    poles = kinks_in(core, [moments.mean], poles=True) if moments.variance is None else []
    sites = {core.site_of[latent] for latent in core.reads(*poles)}
    return any(s.law.support().lower is None for s in sites & {*expectations.design.global_sites})


def _heaviest_columns(expectations: Expectations, expression: TensorVariable) -> np.ndarray:
    """Of the global coordinates that `expression` descends from, those of the greatest kurtosis."""
    core, weighted = expectations.core, expectations.weighted
    scores = np.zeros(weighted.layout.dimension)
    for site in set(core.ancestors(expression)).intersection(weighted.layout.global_sites):
        part = weighted.layout.columns[core.coordinates(site).free]
        kurtosis = weighted.estimates[site].kurtosis if site in weighted.estimates else 1
        scores[part] = 0 if site.sampled else np.resize(kurtosis, part.stop - part.start)
    columns = _most(scores)
    return columns[scores[columns] > 0]


def _within_window(estimate: Estimate) -> np.ndarray:
    """A moment of a count does not exist if its least likely states still add to it."""
    probs: Any = estimate.probs
    is_last = np.minimum(probs.cumsum(-1), probs[..., ::-1].cumsum(-1)[..., ::-1]) < 1e-11
    sizes = abs(np.asarray(estimate.states, float) - estimate.mean[..., None])
    with np.errstate(all="ignore"):
        first, second = (
            (terms * is_last).sum(-1) < 0.01 * np.maximum(terms.sum(-1), 1)
            for terms in (np.where(probs > 0, probs * sizes**power, 0) for power in (1, 2))
        )
    return first.astype(int) + (first & second)


def _follows_a_ridge(expectations: Expectations, estimate: Estimate) -> bool:
    """Whether its tail is as heavy as that of a count, which runs along a ridge of global latents.

    Particles see only the start of such a tail.
    """
    weighted = expectations.weighted
    if weighted.layout.dimension < 2:
        return False
    spans = expectations.design.spans(expectations.design.discrete)
    counts = [weighted.estimates[site].kurtosis for site, span in spans.items() if not span.whole]
    limit = 1.5 * np.max(estimate.kurtosis, initial=1)
    return any(HEAVY < np.max(kurtosis, initial=1) < limit for kurtosis in counts)
