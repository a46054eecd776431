"""A chain's marginal at each step, given the data up to that step."""

from functools import partial
from typing import NoReturn

from aeppl_sigma.errors import ModelError
from aeppl_sigma.graph.tables import Block
from aeppl_sigma.inference.lattice.answers import Answers
from aeppl_sigma.inference.lattice.components import components
from aeppl_sigma.inference.lattice.continuous import ContinuousMarginal, NormalMarginal, Particles
from aeppl_sigma.inference.lattice.layout import Layout
from aeppl_sigma.inference.lattice.marginals import finite_marginal, marginal_of
from aeppl_sigma.inference.lattice.moments import Moments
from aeppl_sigma.inference.marginal import Marginal
from aeppl_sigma.model.lifting import tabulate

from aesara.tensor.var import TensorVariable


def filtered_marginal(answers: Answers, name: str, expression: TensorVariable) -> Marginal:
    """For a chain, or for a function of one state at a time."""
    core, layout = answers.core, answers.solution.layout
    ancestors = core.ancestors(expression)
    if any(s.time_axis is not None for s in ancestors) and set(ancestors) <= set(core.predicted):
        return marginal_of(answers, name, expression)  # no datum bears on it, early or late
    if shared := answers.design.shared:
        raise ModelError(
            f"{name!r} cannot be filtered while {shared[0].name!r} is unknown, as its particles "
            "follow all the data. Give it a value in `realized`."
        )
    moments = layout.cached(("filtered", expression), partial(_moments, layout, name, expression))
    belief_of = partial(_belief, layout, name)
    if (estimate := answers.read(layout, moments, belief_of, "filtered")) is None:
        _refuse(name)
    if estimate.states is not None:
        return finite_marginal(name, estimate, answers.design.is_unbounded(expression))
    if moments.variance is not None:
        return NormalMarginal(name, estimate)
    particles = partial(_particles, answers, name, expression, estimate.mean.shape)
    return ContinuousMarginal(name, estimate, particles, atoms=answers.solution.exact)


def _particles(
    answers: Answers, name: str, expression: TensorVariable, shape: tuple[int, ...]
) -> Particles:
    layout = answers.solution.layout
    belief_of = partial(_belief, layout, name)
    values, weights = components(answers, layout, [expression], shape, belief_of, "filtered")
    return values, weights


def _refuse(name: str) -> NoReturn:
    raise ModelError(f"{name!r} is not a chain, so it has no filtered marginal.")


def _belief(layout: Layout, name: str, block: Block) -> TensorVariable:
    found = layout.elimination.filtered(block)
    return _refuse(name) if found is None else found


def _moments(layout: Layout, name: str, expression: TensorVariable) -> Moments:
    core = layout.core
    for conditional in core.conditionals:
        if core.reads(expression) & {site.latent for site in conditional.sites}:
            found = conditional.filtered(expression)
            return _refuse(name) if found is None or core.reads(*found) else Moments(*found)
    if not core.reads(expression) <= {site.latent for site in core.sites}:
        _refuse(name)
    tables = tabulate(layout.lifter(expression), layout.lifter.numbering)
    if any(len(table.slots) > 1 for _, table in tables):
        raise ModelError(
            f"Each entry of {name!r} reads several states, and filtering gives the law of one at "
            "a time. Filter the chain itself."
        )
    return Moments(expression)
