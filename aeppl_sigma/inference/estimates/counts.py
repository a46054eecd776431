"""Predicted counts whose parameters have closed forms, and so compound laws given the lattice."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from aeppl_sigma.backend.evaluator import Evaluator
from aeppl_sigma.backend.graphs import as_float, constant, float_dtype, placeholder
from aeppl_sigma.errors import TooLarge
from aeppl_sigma.graph.tables import Table
from aeppl_sigma.inference.density.coordinates import latent_shape
from aeppl_sigma.inference.density.layout import BeliefGraphs
from aeppl_sigma.inference.density.states import bind_states
from aeppl_sigma.inference.density.windows import Windows
from aeppl_sigma.inference.estimates.averages import Estimate, exactly
from aeppl_sigma.inference.estimates.expectations import Expectations
from aeppl_sigma.inference.estimates.moments import Moments
from aeppl_sigma.inference.estimates.readouts import TooManyStates, ValueStates
from aeppl_sigma.inference.estimates.weighted import largest_share
from aeppl_sigma.model import laws
from aeppl_sigma.model.ir import Site
from aeppl_sigma.model.laws import Law
from aeppl_sigma.model.lifting import Lifter

import aesara.tensor as at
import numpy as np
from aesara.tensor.var import TensorVariable

_MAX_CELLS = 3e7


def log_masses(site: Site, law: Law, states: range) -> TensorVariable:
    """The log probability under `law` of each of `states` at each entry, ``(states, *shape)``."""
    shape = latent_shape(site)
    values = constant(np.asarray(states).reshape(-1, *[1] * len(shape)), "int64")
    return at.alloc(law.log_density(values), len(states), *shape)


def count_estimate(expectations: Expectations, expression: TensorVariable) -> Estimate | None:
    """The estimate of an entrywise function of one such count. None for anything else."""
    core, layout = expectations.core, expectations.weighted.layout
    sites = [core.site_of[latent] for latent in core.reads(expression)]
    if len(sites) != 1 or (site := sites[0]) not in core.predicted or 0 in latent_shape(site):
        return None
    law = layout.memo(("compound", site), partial(_compound_law, expectations, site))
    estimate = None if law is None else _latent_estimate(expectations, site, law)
    if estimate is None or expression is site.latent:
        return estimate
    assert estimate.probs is not None
    try:
        readout, program = layout.memo(
            ("entrywise", expression, estimate.states),
            partial(_entrywise, expectations, site, estimate.states, expression),
        )
        probs = estimate.probs.reshape(1, -1, len(estimate.states)).astype(float_dtype())
        result = exactly(readout.read(program(*expectations.values, probs)))
    except (TooLarge, TooManyStates):
        return None
    return replace(result, error=result.sd * largest_share(estimate.error, estimate))


def _compound_law(expectations: Expectations, site: Site) -> Law | None:
    """The law of each entry of `site` given the lattice."""
    law, core = site.law, expectations.core
    kinds = (laws.Bernoulli, laws.Categorical, laws.Binomial, laws.Poisson)
    if not isinstance(law, kinds) or site.latent in core.reads(*law.params):
        return None
    if (parent := expectations.moments(law.params[-1])) is None or parent.variance is None:
        return None
    if isinstance(law, (laws.Bernoulli, laws.Categorical)):
        return law.with_params((parent.mean,))
    if isinstance(law, laws.Binomial):
        known = isinstance(parent.law, laws.Beta) and not core.reads(law.params[0])
        return laws.BetaBinomial(law.params[0], *parent.law.params) if known else None  # type: ignore[union-attr]
    if not _is_gamma(expectations, law.params[0]):
        return None
    # An exposure of zero leaves no variance, and a count that is surely zero.
    mean, variance, alive = parent.mean, parent.variance, parent.variance > 0
    shape, chance = at.square(mean) / variance, mean / (mean + variance)
    return laws.NegativeBinomial(*(at.switch(alive, x, as_float(1)) for x in (shape, chance)))


def _is_gamma(expectations: Expectations, rate: TensorVariable) -> bool:
    """Given that `rate` has moments, which a conjugate latent gives only to its multiples."""
    closed = {site.latent for each in expectations.core.conditionals for site in each.sites}
    unknown = expectations.core.reads(rate) - {site.latent for site in expectations.core.sites}
    subject = next(iter(unknown)) if len(unknown) == 1 and unknown <= closed else rate
    moments = expectations.moments(subject)
    return moments is not None and isinstance(moments.law, (laws.Gamma, laws.Exponential))


def _latent_estimate(expectations: Expectations, site: Site, law: Law) -> Estimate | None:
    weighted, shape = expectations.weighted, latent_shape(site)
    layout = weighted.layout

    def moments() -> Moments:
        return Moments(*(at.alloc(x, *shape) for x in law.moments() or ()))

    def masses(states: range) -> Moments:
        # With a variance, they are averaged, and not taken for the states of a finite quantity.
        probs = at.exp(log_masses(site, law, states))
        return Moments(probs, at.alloc(as_float(0), len(states), *shape))

    if (estimate := expectations.expect(layout.memo(("count moments", site), moments))) is None:
        return None
    span = expectations.design.spans([site])[site]
    ends = (estimate.mean - 10 * estimate.sd).min(), (estimate.mean + 20 * estimate.sd).max()
    states = span.whole or (span.window(*ends) if np.isfinite(ends).all() else range(0))
    windows, rows = Windows(expectations.design, {site: states}), len(weighted.log_weights)
    while 0 < len(states := windows.states[site]) * math.prod(shape) * rows < _MAX_CELLS:
        found = expectations.expect(layout.memo(("count", site, states), partial(masses, states)))
        if found is None:
            break
        probs = np.moveaxis(found.mean, 0, -1)
        if not windows.hold({site: probs}):
            return replace(estimate, states=states, probs=probs / probs.sum(-1, keepdims=True))
    return None


def _no_joint_beliefs(tables: Sequence[Table]) -> list[TensorVariable]:
    raise TooManyStates


def _entrywise(
    expectations: Expectations, site: Site, states: range, expression: TensorVariable
) -> tuple[ValueStates, Evaluator]:
    """The states of `expression`, and its outputs from the inputs and the site's probabilities."""
    model = expectations.core.model
    lifter = Lifter(model, _MAX_CELLS)
    (block,) = bind_states(lifter, site, states)
    probs = placeholder((1, block.count, block.size))
    readout = ValueStates(lifter, expression, BeliefGraphs(lambda _: probs, _no_joint_beliefs))
    return readout, Evaluator([*model.inputs, probs], readout.outputs)
