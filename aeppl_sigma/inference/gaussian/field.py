"""Splits a model into a Gaussian field, its hyperparameters, and the factors that read the field.

Given the hyperparameters, the field is jointly normal. Any other density that reads it is a
*factor*, and does so through *predictors*: its largest subexpressions that are affine in the field.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from aeppl_sigma.backend import graphs
from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.inference.density.coordinates import log_density_of
from aeppl_sigma.inference.density.core import Dependence, summands
from aeppl_sigma.model.closed_forms import tensors as tn
from aeppl_sigma.model.closed_forms.selection import is_gaussian
from aeppl_sigma.model.closed_forms.squares import with_squares_observed
from aeppl_sigma.model.closed_forms.structure import Structure, expressions_of, union
from aeppl_sigma.model.closed_forms.tensors import Tensor
from aeppl_sigma.model.closed_forms.tracing import affine_operands, obstacles
from aeppl_sigma.model.ir import Model, Site, Term
from aeppl_sigma.model.pooling import pooled_terms

import numpy as np
from aesara.graph.basic import Variable
from aesara.tensor.elemwise import Elemwise

_MAX_HYPERPARAMETERS = 32

_MAX_PREDICTORS = 16
"""The most that one event may read."""


@dataclass(frozen=True)
class Factor:
    """An observed site or a potential, and its predictors.

    `elements` has, for each predictor, the flat positions ``(events, any)`` that each event reads.
    """

    source: Site | Term
    predictors: list[Tensor]
    elements: list[np.ndarray]

    def log_density(self, model: Model, changes: Mapping[Variable, Variable]) -> Tensor:
        """That of each event, with `changes` made to the predictors."""
        source = self.source
        if isinstance(source, Term):
            return graphs.replace([source.log_values], changes)[0]
        value, *params = graphs.replace(expressions_of(source), changes)
        law = source.law.with_params(tuple(params))
        return log_density_of(model, replace(source, law=law, value=value))


@dataclass(frozen=True)
class Field:
    """The `unknown` latents of `structure`, their normal `sites`, and the other `factors`."""

    structure: Structure
    unknown: int
    sites: list[Site]
    factors: list[Factor]

    @property
    def hyperparameters(self) -> int:
        """The other latents."""
        return union(self.structure.bit.values()) & ~self.unknown


def find_field(model: Model) -> Field | None:
    """The largest field of `model`, or None if no factor reads it or it leaves too much."""
    structure = Structure(model)
    normal = (structure.bit[site.latent] for site in structure.sites if is_gaussian(site))
    unknown = union(filter(structure.size, normal))
    data = [site for site in model.sites if site.observed]
    model = with_squares_observed(structure, unknown)
    # Squares may be too dense for a closed form. Normal data are then factors, with exact messages.
    is_linear = len(model.sites) > len(structure.model.sites) and all(map(is_gaussian, data))
    exact = [site for site in data if is_linear and site.latent is None]
    sources: list[Site | Term] = []
    inputs = Dependence(model.inputs)
    for site in model.sites if unknown else ():
        pooled = None if is_gaussian(site) else pooled_terms(model, site, structure.reads, inputs)
        sources += [Term(site.name, x) for x in pooled] if pooled else [site]
    sources += [Term(term.name, x) for term in model.terms for x in summands(term.log_values)]
    while unknown:
        sites, factors, unfit = [], [], 0
        for source in sources:
            roots = [source.log_values] if isinstance(source, Term) else expressions_of(source)
            if not (reads := structure.reads(*roots) & unknown):
                continue
            predictors, in_products = predictors_of(structure, roots, unknown)
            lost = _not_normal_in(structure, source, unknown) if isinstance(source, Site) else reads
            if isinstance(source, Site) and not (lost or source in exact):
                sites.append(source)
            elif isinstance(source, Site) and source.latent is not None:
                unfit |= lost
            elif in_products:
                unfit |= in_products
            elif elements := _by_event(structure, source, predictors):
                factors += [Factor(source, predictors, elements)] if elements[0].size else []
            else:  # such as a log scale, or cutpoints that are sorted
                smallest = min(predictors, key=lambda x: math.prod(structure.shape(x)))
                unfit |= structure.reads(smallest) & reads
        if not unfit:
            field = Field(structure, unknown, sites, factors)
            is_small = structure.size(field.hyperparameters) <= _MAX_HYPERPARAMETERS
            return field if factors and is_small else None
        unknown &= ~unfit
    return None


def _not_normal_in(structure: Structure, site: Site, unknown: int) -> int:
    """Some of the `unknown` latents, without which the site may be an equation in the others."""
    if not is_gaussian(site):
        return structure.reads(*expressions_of(site)) & unknown
    (mean, noise), found = site.law.params, 0
    for node in toposort([site.value, mean]):
        found = found or obstacles(structure, node, unknown)
    return structure.reads(noise) & unknown or found


def predictors_of(
    structure: Structure, roots: Sequence[Tensor], unknown: int
) -> tuple[list[Tensor], int]:
    """The predictors of `roots`, and the latents of the first product but its largest."""
    nonlinear: set[Variable] = set()
    read, in_products = list(roots), 0
    for node in toposort(roots):
        if not structure.reads(*node.outputs) & unknown:
            continue
        blocked = obstacles(structure, node, unknown)
        if not affine_operands(node)[1] and blocked != structure.reads(*node.inputs) & unknown:
            in_products = in_products or blocked
        if blocked or not nonlinear.isdisjoint(node.inputs):
            nonlinear.update(node.outputs)
            read += node.inputs
    found = (x for x in read if x not in nonlinear and structure.reads(x) & unknown)
    return list(dict.fromkeys(_unscaled(structure, x) for x in found)), in_products


def _unscaled(structure: Structure, x: Tensor) -> Tensor:
    """`x` before any entrywise arithmetic with data, so that ``y * x`` and ``-x`` are one."""
    while x.owner and isinstance(x.owner.op, Elemwise):
        first, *others = (v for v in x.owner.inputs if structure.reads(v))
        if others or structure.shape(first) != structure.shape(x):
            break
        x = first
    return x


def _by_event(
    structure: Structure, source: Site | Term, predictors: Sequence[Tensor]
) -> list[np.ndarray] | None:
    """The `elements` of a factor, as the shapes suggest them. Any guess gives a valid proposal."""
    if isinstance(source, Term):
        plate = structure.shape(source.log_values)
    else:
        plate = structure.shape(source.value)[: source.value.ndim - source.law.event_ndim]
    numbers, events = [tn.numbers(structure.shape(x)) for x in predictors], math.prod(plate)
    if all(x.shape[: len(plate)] == plate for x in numbers):
        elements = [x.reshape(events, x.size // max(events, 1)) for x in numbers]
    elif plate and all(x.shape[-len(plate) :] == plate for x in numbers):
        elements = [x.reshape(x.size // max(events, 1), events).T for x in numbers]
    elif all(x.size == numbers[0].size <= events for x in numbers):
        elements = [x.reshape(x.size, 1) for x in numbers]
    else:
        return None
    return elements if sum(x.shape[1] for x in elements) <= _MAX_PREDICTORS else None
