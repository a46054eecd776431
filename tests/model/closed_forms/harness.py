"""Collapsing a user's model, and the same integral by brute force from its densities."""

from dataclasses import replace
from itertools import combinations_with_replacement

from aeppl_sigma.backend.evaluator import Evaluator, evaluate
from aeppl_sigma.backend.graphs import as_float, leaves
from aeppl_sigma.model.closed_forms import collapse
from aeppl_sigma.model.reader import Source, as_data, read_model

import aesara
import aesara.tensor as at
import numpy as np
from numpy.testing import assert_allclose


def log_joint(model):
    terms = [term.log_values for term in model.terms]
    for site in model.sites:
        law, masked = site.law, site.mask is not None
        terms.append(
            law.masked_log_density(site.value, site.mask) if masked else law.log_density(site.value)
        )
    return at.add(as_float(0), as_float(0), *(term.sum() for term in terms))


class Collapsed:
    """A model before and after `collapse`, at the values `given` of what remains."""

    def __init__(self, realized, given=None, skip=()):
        source = Source(observed=list(realized))
        given = {getattr(key, "name", key): value for key, value in (given or {}).items()}
        inputs = [np.asarray(given[x.name], x.dtype) for x in source.free]
        inputs += [as_data(variable, value) for variable, value in realized.items()]
        model = read_model(source, inputs)
        # As in inference, predictions for the gaps are no part of the evidence.
        read = leaves(param for site in model.sites for param in site.law.params)
        sites = [s for s in model.sites if "(missing)" not in s.name or s.latent in read]
        self.model = replace(model, sites=sites)
        held = {site.latent for site in self.model.sites if site.name in skip}
        self.result, self.conditionals = collapse(self.model, held)
        self.gone = [site for each in self.conditionals for site in each.sites]
        self.values = dict(zip(self.model.inputs, inputs))
        self.remaining = []
        for site in self.model.sites:
            if site.latent is not None and site not in self.gone:
                value = given.get(site.name, self.model.examples.value(site.latent))
                self.values[site.latent] = np.asarray(value, site.latent.dtype)
                self.remaining.append(site.name)

    @property
    def methods(self):
        return [each.how for each in self.conditionals]

    def evaluate(self, *expressions):
        return evaluate(expressions, dict(self.values))

    def log_evidence(self):
        return float(self.evaluate(log_joint(self.result))[0])

    def expression(self, variable):
        is_latent = any(variable is site.latent for site in self.gone)
        return variable if is_latent else self.model.translate(variable)

    def moments(self, variable, method="moments"):
        (conditional,) = self.conditionals
        return self.evaluate(*getattr(conditional, method)(self.expression(variable)))

    def draws(self, n):
        draws, rng = {}, np.random.default_rng(0)
        for each in self.conditionals:
            draws |= each.draw(lambda xs: [np.asarray(x)[None] for x in self.evaluate(*xs)], n, rng)
        return draws

    def _of_unknowns(self, expression):
        latents = [site.latent for site in self.gone]
        function = Evaluator([*self.values, *latents], [expression])
        ends = np.cumsum([np.prod(x.type.shape, dtype=int) for x in latents])

        def at_point(point):
            parts = [p.reshape(x.type.shape) for p, x in zip(np.split(point, ends), latents)]
            return function(*self.values.values(), *parts)[0]

        return at_point, np.eye(ends[-1])

    def dense(self):
        """The log integral, mean and covariance, from the log joint at a few points."""
        function, units = self._of_unknowns(log_joint(self.model))
        origin, steps = function(0 * units[0]), np.array([function(unit) for unit in units])
        precision = np.empty_like(units)
        for i, j in combinations_with_replacement(range(len(units)), 2):
            curvature = function(units[i] + units[j]) - steps[i] - steps[j] + origin
            precision[i, j] = precision[j, i] = -curvature
        covariance = np.linalg.inv(precision)
        mean = covariance @ (steps - origin + np.diag(precision) / 2)
        return function(mean) + np.linalg.slogdet(2 * np.pi * covariance)[1] / 2, mean, covariance

    def assert_exact(self, *variables):
        """Compare the evidence, its gradients, the draws and the moments of `variables`."""
        value, mean, covariance = self.dense()
        assert_allclose(self.log_evidence(), value, rtol=1e-9, atol=1e-9)
        for variable in (*variables, *(site.latent for site in self.gone)):
            function, units = self._of_unknowns(self.expression(variable))
            slopes = np.stack([function(unit) - function(0 * unit) for unit in units], -1)
            found = self.moments(variable)
            assert np.shape(found[0]) == np.shape(found[1]) == slopes.shape[:-1]
            assert_allclose(found[0], function(mean), atol=1e-8)
            assert_allclose(found[1], (slopes @ covariance * slopes).sum(-1), atol=1e-8)
        self.assert_gradients()
        draws = self.draws(4000)
        draws = np.concatenate([draws[site.latent].reshape(4000, -1) for site in self.gone], 1)
        white = np.linalg.solve(np.linalg.cholesky(covariance), (draws - mean).T)
        assert abs(white.mean(1)).max() < 0.08
        assert abs(white @ white.T / 4000 - np.eye(len(mean))).max() < 0.11

    def assert_gradients(self):
        total = log_joint(self.result)
        wrt = [x for x in self.values if x.dtype == "float64"]
        gradients = aesara.grad(total, wrt, disconnected_inputs="ignore")
        rng = np.random.default_rng(0)
        for x, gradient in zip(wrt, self.evaluate(*gradients)):
            step = 1e-6 * rng.normal(size=np.shape(gradient))
            if step.ndim > 1 and np.array_equal(self.values[x], self.values[x].swapaxes(-2, -1)):
                step = step + step.swapaxes(-2, -1)
            up, down = (
                evaluate([total], {**self.values, x: self.values[x] + sign * step})[0]
                for sign in (1, -1)
            )
            assert_allclose(np.sum(gradient * step), (up - down) / 2, rtol=1e-5, atol=1e-12)
