"""Evaluates a model's joint density by brute force, for comparison with SciPy."""

import itertools

from aeppl_sigma.backend.evaluator import evaluate
from aeppl_sigma.backend.graphs import leaves
from aeppl_sigma.model.reader import Source, as_data, read_model

import aesara.tensor as at
import numpy as np
from scipy.special import logsumexp


def read(realized, *reported, inputs=None, **options):
    source = Source(reported, list(realized), **options)
    free = [inputs[v] if v in (inputs or {}) else v.get_value() for v in source.free]
    values = [np.asarray(value, v.dtype) for value, v in zip(free, source.free)]
    model = read_model(source, values + [as_data(key, value) for key, value in realized.items()])
    model.validate(values_of(model))
    return model


def values_of(model):
    return [model.examples.value(x) for x in model.inputs]


def scored(model):
    """The observed sites, and those that they or the terms depend on."""
    sites = {site.latent: site for site in model.sites if site.latent is not None}
    kept = [site for site in model.sites if site.observed]
    pending = [*(t.log_values for t in model.terms), *(p for s in kept for p in s.law.params)]
    while new := [sites[x] for x in leaves(pending) if x in sites and sites[x] not in kept]:
        kept += new
        pending = [param for site in new for param in site.law.params]
    return [site for site in model.sites if site in kept]


def latents(model):
    return {site.name: site.latent for site in scored(model) if site.latent is not None}


def joint(model):
    total = sum(term.log_values.sum() for term in model.terms)
    for site in scored(model):
        if site.mask is None:
            total += site.law.log_density(site.value).sum()
        else:
            total += site.law.masked_log_density(site.value, at.as_tensor(site.mask)).sum()
    return at.as_tensor(total)


def value_at(model, expression, at_latents=None):
    by_name = {site.name: site.latent for site in model.sites}
    values = dict(zip(model.inputs, values_of(model)))
    for name, value in (at_latents or {}).items():
        values[by_name[name]] = np.asarray(value, by_name[name].dtype)
    return evaluate([expression], values)[0]


def log_joint(model, at_latents=None):
    """The joint density at these latents, with the other ones, which are finite, summed out."""
    at_latents, expression = at_latents or {}, joint(model)
    choices = {}
    for site in scored(model):
        if site.latent is not None and site.name not in at_latents:
            support, shape = site.law.support(), site.latent.type.shape
            assert support.kind == "integer", f"{site.name} needs a value"
            low, high = (model.examples.value(x) for x in (support.lower, support.upper))
            states = range(int(np.min(low)), int(np.max(high)) + 1)
            every = itertools.product(states, repeat=int(np.prod(shape)))
            choices[site.name] = [np.reshape(entries, shape) for entries in every]
    terms = [
        value_at(model, expression, {**at_latents, **dict(zip(choices, choice))})
        for choice in itertools.product(*choices.values())
    ]
    return logsumexp(terms)
