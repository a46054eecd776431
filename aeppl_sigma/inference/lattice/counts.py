"""Predicted counts whose parameters have closed forms, and so compound laws given the lattice."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from aeppl_sigma.backend.evaluator import Evaluator
from aeppl_sigma.backend.graphs import as_float, constant, float_dtype, placeholder
from aeppl_sigma.errors import TooLarge
from aeppl_sigma.graph.tables import Table
from aeppl_sigma.inference.lattice.answers import Answers
from aeppl_sigma.inference.lattice.averages import Estimate, exactly
from aeppl_sigma.inference.lattice.core import shape_of
from aeppl_sigma.inference.lattice.moments import Moments
from aeppl_sigma.inference.lattice.readouts import TooManyStates, ValueStates
from aeppl_sigma.inference.lattice.solution import largest_share
from aeppl_sigma.inference.lattice.states import bind_states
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
    shape = shape_of(site)
    values = constant(np.asarray(states).reshape(-1, *[1] * len(shape)), "int64")
    return at.alloc(law.log_density(values), len(states), *shape)


def count_estimate(answers: Answers, expression: TensorVariable) -> Estimate | None:
    """That of an entrywise function of one such count. None for anything else."""
    core, layout = answers.core, answers.solution.layout
    sites = [core.site_of[latent] for latent in core.reads(expression)]
    if len(sites) != 1 or (site := sites[0]) not in core.predicted or 0 in shape_of(site):
        return None
    law = layout.cached(("compound", site), partial(_compound_law, answers, site))
    estimate = law and _latent_estimate(answers, site, law)
    if estimate is None or expression is site.latent:
        return estimate
    assert estimate.probs is not None
    try:
        readout, program = layout.cached(
            ("entrywise", expression, estimate.states),
            partial(_entrywise, answers, site, estimate.states, expression),
        )
        probs = estimate.probs.reshape(1, -1, len(estimate.states)).astype(float_dtype())
        result = exactly(readout.read(program(*answers.values, probs)))
    except (TooLarge, TooManyStates):
        return None
    return replace(result, error=result.sd * largest_share(estimate.error, estimate))


def _compound_law(answers: Answers, site: Site) -> Law | None:
    """The law of each entry of `site` given the lattice."""
    law, core = site.law, answers.core
    kinds = (laws.Bernoulli, laws.Categorical, laws.Binomial, laws.Poisson)
    if not isinstance(law, kinds) or site.latent in core.reads(*law.params):
        return None
    if (parent := answers.moments(law.params[-1])) is None or parent.variance is None:
        return None
    if isinstance(law, (laws.Bernoulli, laws.Categorical)):
        return law.with_params((parent.mean,))
    if isinstance(law, laws.Binomial):
        known = isinstance(parent.law, laws.Beta) and not core.reads(law.params[0])
        return laws.BetaBinomial(law.params[0], *parent.law.params) if known else None  # type: ignore[union-attr]
    if not _is_gamma(answers, law.params[0]):
        return None
    # An exposure of zero leaves no variance, and a count that is surely zero.
    mean, variance, alive = parent.mean, parent.variance, parent.variance > 0
    shape, chance = at.square(mean) / variance, mean / (mean + variance)
    return laws.NegativeBinomial(*(at.switch(alive, x, as_float(1)) for x in (shape, chance)))


def _is_gamma(answers: Answers, rate: TensorVariable) -> bool:
    """Given that `rate` has moments, which a conjugate latent gives only to its multiples."""
    closed = {site.latent for each in answers.core.conditionals for site in each.sites}
    unknown = answers.core.reads(rate) - {site.latent for site in answers.core.sites}
    subject = next(iter(unknown)) if len(unknown) == 1 and unknown <= closed else rate
    moments = answers.moments(subject)
    return moments is not None and isinstance(moments.law, (laws.Gamma, laws.Exponential))


def _latent_estimate(answers: Answers, site: Site, law: Law) -> Estimate | None:
    layout, shape = answers.solution.layout, shape_of(site)

    def moments() -> Moments:
        return Moments(*(at.alloc(x, *shape) for x in law.moments() or ()))

    def masses(states: range) -> Moments:
        # With a variance, they are averaged, and not taken for the states of a finite quantity.
        probs = at.exp(log_masses(site, law, states))
        return Moments(probs, at.alloc(as_float(0), len(states), *shape))

    if (estimate := answers.expect(layout.cached(("count moments", site), moments))) is None:
        return None
    span = answers.design.spans([site])[site]
    ends = (estimate.mean - 10 * estimate.sd).min(), (estimate.mean + 20 * estimate.sd).max()
    states = span.whole or (span.window(*ends) if np.isfinite(ends).all() else range(0))
    while 0 < len(states) * math.prod(shape) * len(answers.solution.log_weights) < _MAX_CELLS:
        found = answers.expect(layout.cached(("count", site, states), partial(masses, states)))
        if found is None:
            break
        probs = np.moveaxis(found.mean, 0, -1)
        states, old = span.widened(states, *map(bool, span.open_ends(states, probs))), states
        if states == old:
            return replace(estimate, states=states, probs=probs / probs.sum(-1, keepdims=True))
    return None


@dataclass(frozen=True)
class _Apart:
    """A lattice on which only each entry's own belief is known."""

    lifter: Lifter

    def joint_beliefs(self, tables: Sequence[Table]) -> list[TensorVariable]:
        raise TooManyStates


def _entrywise(
    answers: Answers, site: Site, states: range, expression: TensorVariable
) -> tuple[ValueStates, Evaluator]:
    """The states of `expression`, and its outputs from the inputs and the site's probabilities."""
    model = answers.core.model
    lifter = Lifter(model, _MAX_CELLS)
    (block,) = bind_states(lifter, site, states)
    probs = placeholder((1, block.count, block.size))
    readout = ValueStates(_Apart(lifter), expression, lambda _: probs)
    return readout, Evaluator([*model.inputs, probs], readout.outputs)
