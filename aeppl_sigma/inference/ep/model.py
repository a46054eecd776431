"""Expectation propagation on an Aesara model.

The free coordinates of all continuous latents make one normal field. Normal densities with known
scales enter it exactly. Every other density sends it messages.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from aeppl_sigma.backend import graphs
from aeppl_sigma.backend.building import building
from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.backend.graphs import as_float, constant, placeholder
from aeppl_sigma.backend.walks import maker
from aeppl_sigma.errors import ModelError
from aeppl_sigma.inference.approximate.beliefs import Belief, Independent
from aeppl_sigma.inference.approximate.result import ApproximateResult
from aeppl_sigma.inference.approximate.sweeps import Sweeping
from aeppl_sigma.inference.density.backends import Host
from aeppl_sigma.inference.density.core import Core, Dependence, is_discrete, summands
from aeppl_sigma.inference.density.guesses import prior_guess
from aeppl_sigma.inference.density.states import spans_of
from aeppl_sigma.inference.ep.events import nonlinear_parts, refusal
from aeppl_sigma.inference.ep.factors import Factors
from aeppl_sigma.inference.ep.field import Field
from aeppl_sigma.inference.ep.propagation import Propagation
from aeppl_sigma.inference.ep.variables import Plate
from aeppl_sigma.inference.method import Options
from aeppl_sigma.inference.problem import ModelProblem
from aeppl_sigma.messages import Message
from aeppl_sigma.model.closed_forms import tensors as tn
from aeppl_sigma.model.closed_forms.selection import is_gaussian
from aeppl_sigma.model.closed_forms.structure import Structure, expressions_of, union
from aeppl_sigma.model.closed_forms.tensors import Tensor
from aeppl_sigma.model.closed_forms.tracing import NotAffine
from aeppl_sigma.model.forward import Forward
from aeppl_sigma.model.ir import Model, Site, Term
from aeppl_sigma.model.laws import Law, Noiseless, Normal

import aesara.scalar as aes
import aesara.tensor as at
import numpy as np
from aesara.tensor.elemwise import DimShuffle
from scipy import special

HOW, _DRAWS, _VAGUE_SPREAD = "by expectation propagation", 1000, 5


class Reading:
    """A draft of a `model`, as EP sees it.

    Attributes
    ----------
    changes
        The latents that are not in the field, and some of their products, in terms of it.
    unknown
        For each continuous latent, what stands for it in the field.
    bounded
        The sites whose latents count by their logs or logits.
    others
        Gives the finite and the predicted latents that an expression reads.
    """

    @building()
    def __init__(self, model: Model) -> None:
        self.model, core = model, Core(model, closed_forms=False)
        self.continuous, self.forward = core.continuous, Forward(model)
        self.others = Dependence(core.site_of.keys() - {site.latent for site in core.continuous})
        spans = spans_of(core, list(filter(is_discrete, core.sites)))
        self.states = {site: span.whole for site, span in spans.items()}
        for site in core.reduced.sites:
            if isinstance(site.law, Noiseless) or self.states.get(site) == range(0):
                raise refusal(site.name, "it has no density, or too many states")
        free = {site.latent: core.coordinates(site) for site in self.continuous}
        self.changes = {x: own.value for x, own in free.items() if own.value is not own.free}
        self.unknown: dict[Any, Any] = {
            x: own.free if x in self.changes else x for x, own in free.items()
        }
        logs = {}
        for site in core.reduced.sites:
            own = free[site.latent] if site.latent in self.changes else None
            logs[site] = core.log_density(site) if own is None else own.log_density
        terms = [Term(t.name, x) for t in model.terms for x in summands(t.log_values)]
        terms += [
            Term(core.site_of[x].name, free[x].log_jacobian)
            for x in self.changes
            if free[x].log_jacobian is not None
        ]
        roots = [x for site in logs for x in site.law.params] + [t.log_values for t in terms]
        self._centre(Structure(model), roots, logs)
        sites = [replace(s, latent=self.unknown.get(s.latent, s.latent)) for s in core.sites]
        structure, normal = Structure(replace(model, sites=sites)), []
        unknown = union(structure.bit[x] for x in self.unknown.values())
        for site, log_density in logs.items():
            value, *params = self.in_field(expressions_of(site))
            nonlinear = nonlinear_parts(structure, parts := [value, *params[:1]], unknown)
            if is_gaussian(site) and nonlinear.isdisjoint(parts) and not structure.reads(params[1]):
                normal.append(replace(site, value=value, law=site.law.with_params(tuple(params))))
            else:
                terms.append(Term(site.name, log_density))
        terms = [*map(Term, (t.name for t in terms), self.in_field([t.log_values for t in terms]))]
        posed = replace(model, sites=sites, terms=terms)
        self.bounded = [
            s for s in self.continuous if free[s.latent].value is not free[s.latent].free
        ]
        self._core = core
        self.factors = Factors(posed, list(self.unknown.values()), normal)

    def in_field(self, expressions: Sequence[Tensor]) -> list[Tensor]:
        """`expressions` with the `changes` made, also within those."""
        expressions = list(expressions)
        while (new := graphs.replace(expressions, self.changes)) != expressions:
            expressions = new
        return expressions

    def _centre(self, structure: Structure, roots: Sequence[Tensor], logs: dict) -> None:
        """Where a latent is only read times an unknown scale, put their product in the field."""
        bounded = union(structure.bit[x] for x in self.changes)
        for site, products in _scaled_latents(structure, roots, bounded).items():
            z, scale = site.latent, next(iter(products.values()))[0]
            new = placeholder(z.type.shape)
            changes = {
                x: graphs.replace([y], {z: new})[0] for x, (s, y) in products.items() if s is scale
            }
            if z in self.unknown and z not in graphs.leaves(graphs.replace(roots, changes)):
                self.model.examples.values[new] = np.zeros(z.type.shape, z.dtype)
                self.unknown[z], self.changes = new, self.changes | changes | {z: new / scale}
                jacobian = at.alloc(at.log(abs(scale)), *z.type.shape)
                logs[site] -= jacobian.sum(-1) if site.law.event_ndim else jacobian

    def first_guess(self, values: Sequence[Any]) -> tuple[np.ndarray, list[int]]:
        """A start for the field, and which of its unknowns are those of `bounded` latents.

        Each of these starts where its prior is, unless that is vague. The others start at 0.
        """
        start, bounded = np.zeros(self.factors.size), []
        guesses = prior_guess(self._core, self.bounded, values, Host()) if self.bounded else []
        for site, centre, spread in zip(self.bounded, guesses[::2], guesses[1::2]):
            own = self.factors.rows_of(self.unknown[site.latent], values)[0].indices
            start[own] = np.where(spread[0] < _VAGUE_SPREAD, centre[0], 0)
            bounded += list(own)
        return start, bounded

    def is_stale(self, values: Sequence[Any]) -> bool:
        return not self.model.holds_for(values)


def _scaled_latents(structure: Structure, roots: Sequence[Tensor], bounded: int) -> dict[Any, dict]:
    """For a site, each product of a scale and a linear function of its latent, with these two."""
    found: dict[Site, dict] = {}
    for node in toposort(roots):
        product = node.outputs[0]
        is_pair = isinstance(maker(product), aes.Mul) and node.nin == 2
        for scale, x in (node.inputs, node.inputs[::-1]) if is_pair else ():
            while isinstance(maker(scale), DimShuffle) and math.prod(structure.shape(scale)) == 1:
                scale = scale.owner.inputs[0]
            own, reads = structure.reads(x), structure.reads(scale)
            is_scale = reads and (not reads & ~bounded or isinstance(maker(scale), aes.Exp))
            if not is_scale or own.bit_count() != 1 or own & (reads | bounded):
                continue
            (site,) = structure.sites_in(own)
            z: Any = site.latent
            fits = not scale.ndim or (x is z and structure.shape(z) == structure.shape(product))
            if fits and not site.observed and x not in nonlinear_parts(structure, [x], own):
                (offset,) = graphs.replace([x], {z: constant(np.zeros(z.type.shape), z.dtype)})
                if structure.concrete(at.all(at.eq(offset, 0))):
                    found.setdefault(site, {})[product] = scale, x
    return found


class FieldBelief(Belief):
    """The continuous latents, as functions of a normal `field`."""

    def __init__(self, reading: Reading, values: Sequence[Any], field: Field) -> None:
        self._field = field
        self.sites, self._reading, self._values = tuple(reading.continuous), reading, values
        self._structure = reading.factors.tracer.structure
        self._shape = reading.model.examples.shape
        self._moments: dict[Tensor, Any] = {}

    def _normal(self, expression: Tensor) -> Any:
        """The mean and the variance of what is affine in the field."""
        reading, (x,) = self._reading, self._reading.in_field([expression])
        factors, found = reading.factors, None
        if expression not in self._moments:
            with suppress(NotAffine):
                if not reading.others(x):
                    (rows, shift), shape = factors.rows_of(x, self._values), self._shape(x)
                    mean, variance = self._field.normal(rows)
                    found = (mean + shift).reshape(shape), variance.reshape(shape)
            # Tracing may have relied on inputs of the call that made the reading.
            self._moments[expression] = None if reading.is_stale(self._values) else found
        return self._moments[expression]

    def _evaluate(self, expressions: Sequence[Tensor], draws: dict) -> list[np.ndarray]:
        return self._reading.forward.evaluate(self._values, draws, expressions)

    def moments(self, expression: Tensor) -> Any:
        found, free = self._normal(expression), self._reading.unknown.get(expression)
        if found is None and free is not None and self._shape(free) == self._shape(expression):
            (value,), structure = self._reading.in_field([expression]), self._structure
            if structure.reads(value) == structure.reads(free):  # a bounded latent
                (mean, variance), (x, weights) = self._normal(free), special.roots_hermitenorm(48)
                nodes = mean + np.multiply.outer(x, np.sqrt(variance))
                (values,) = self._evaluate([value], {free: nodes})
                mean = np.average(values, 0, weights)
                found = mean, np.average((values - mean) ** 2, 0, weights)
        return found and tuple(map(as_float, found))

    def law_of(self, expression: Tensor) -> Law | None:
        found = self._normal(expression)
        return found and Normal(as_float(found[0]), as_float(np.sqrt(found[1])))

    def message(self, site: Site) -> Message:
        """The normal law with its moments, on its own scale."""
        if (found := self.moments(site.latent)) is None:
            draws = self.draw(None, _DRAWS, np.random.default_rng(0))[site.latent]
            found = as_float(draws.mean(0)), as_float(draws.var(0))
        return Message.from_family("normal", found[0].data.ravel(), np.sqrt(found[1].data.ravel()))

    def messages(self) -> dict[str, Message]:
        """Each latent's `message`, by name."""
        return {site.name: self.message(site) for site in self.sites}

    def draw(self, given: Any, n: int, rng: np.random.Generator) -> dict[Any, np.ndarray]:
        columns, draws = self._field.draw(n, rng), {}
        for x in self._reading.unknown.values():
            rows, shift = self._reading.factors.rows_of(x, self._values)
            draws[x] = ((rows @ columns).T + shift).reshape(n, *x.type.shape)
        latents = list(self._reading.unknown)
        return dict(zip(latents, self._evaluate(self._reading.in_field(latents), draws)))


def solve_model(problem: ModelProblem, method: Sweeping, options: Options) -> ApproximateResult:
    """The approximation of the posterior of a model, from the `earlier` result's sites if they fit.

    Those only shorten the way to the fixed point. If they lead nowhere, the run starts afresh.
    """
    if (sites := getattr(options.earlier, "sites", None)) and method.sweeps is None:
        with suppress(ModelError):
            if not (result := _solve(problem, method, options, sites)).failure:
                return result
    return _solve(problem, method, options, [])


def _solve(problem: ModelProblem, method: Sweeping, options: Options, sites: list) -> Any:
    values = problem.values
    reading = problem.plan("ep", lambda: Reading(problem.model.draft(values)))
    plates = {
        site.latent: (Plate(site.name, "categorical", len(own), tn.size_of(site.latent)), own.start)
        for site, own in reading.states.items()
    }
    field, factors, log_constant = reading.factors.linked(values, plates, method.memory)
    # The first messages make the first law proper. Without them a vague prior would also put the
    # predictor of a count far out, where its factor has no curvature to guide a step.
    priors = {site.name for site in reading.continuous}
    counts = {site.name for site in problem.model.sites if site.observed and site.law.discrete}
    start, bounded = reading.first_guess(values)
    centres = np.concatenate([np.zeros(0), *(rows @ start for rows in field.read)])
    for factor in factors:
        for port in (port for port in factor.ports if port.variables is field):
            if factor.name in priors:
                port.memory[:, 0], port.memory[:, 1] = centres[port.links], -0.5
            elif factor.name in counts:
                port.memory[:, 1] = -0.5 * factor.steepness(port) / len(port.memory)
    ports = [(factor.name, port) for factor in factors for port in factor.ports]
    is_simple = not plates and len(ports) == len(factors)  # each factor reads one predictor
    if is_warm := is_simple and [name for name, _ in ports] == [name for name, _ in sites]:
        for (_, port), (_, old) in zip(ports, sites):  # new events come after the old ones
            port.memory[: len(old)] = old[: len(port.memory)]
    belief = FieldBelief(reading, values, field)
    propagation = Propagation(method, field, (x for x, _ in plates.values()), factors, bounded)
    report = propagation.run(options.device, belief.messages, log_constant, is_warm)
    belief.how = f"{field.solver.how} {HOW}"
    beliefs: list[Belief] = [belief] * bool(belief.sites)
    for site, (plate, first) in zip(reading.states, plates.values()):
        beliefs.append(Independent(site, plate.message(plate.totals), f"states {HOW}", first))
    result = ApproximateResult(problem, beliefs, report, options.seed, method.memory)
    result.sites = [(name, port.memory) for name, port in ports if is_simple]
    return result
