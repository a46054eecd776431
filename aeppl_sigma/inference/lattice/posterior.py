"""The posterior of an Aesara model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from aeppl_sigma.backend.graphs import constant
from aeppl_sigma.backend.progress import progress as progress_bar
from aeppl_sigma.errors import ModelError, NotConverged, TooLarge
from aeppl_sigma.graph.tables import Block
from aeppl_sigma.inference.lattice.answers import Answers
from aeppl_sigma.inference.lattice.averages import Estimate
from aeppl_sigma.inference.lattice.backends import Host
from aeppl_sigma.inference.lattice.core import Core
from aeppl_sigma.inference.lattice.draws import Draws
from aeppl_sigma.inference.lattice.marginals import (
    ContinuousMarginal,
    Particles,
    estimate_from_draws,
    finite_marginal,
    normal_particles,
    normal_quantiles,
)
from aeppl_sigma.inference.lattice.moments import Moments
from aeppl_sigma.inference.lattice.proposal import normalised
from aeppl_sigma.inference.lattice.report import plan_of
from aeppl_sigma.inference.lattice.solution import largest_share
from aeppl_sigma.inference.lattice.solver import Solver, first_resolution
from aeppl_sigma.inference.lattice.specialised import Specialised
from aeppl_sigma.inference.marginal import FiniteMarginal, Marginal
from aeppl_sigma.inference.methods import Method, fixed_seed
from aeppl_sigma.inference.plan import Plan
from aeppl_sigma.inference.posterior import Posterior, Values
from aeppl_sigma.model.laws import numeric
from aeppl_sigma.model.laws.base import Law
from aeppl_sigma.model.reader import Source, read_model

import aesara.tensor as at
import numpy as np
from aesara.tensor.var import TensorVariable

_DRAW_CELLS = 1e7
_MAX_JOINT = 1e7


class SourcePosterior(Posterior):
    """What the posteriors of Aesara models share: names, and expressions for them."""

    source: Source
    specialised: Specialised
    values: Sequence[Any]
    core: Core

    @cached_property
    def names(self) -> list[str]:  # type: ignore[override]
        """The random and the reported variables, except those that are fully observed."""
        observed = {self.source.name_of(variable) for variable in self.source.observed}
        return [
            n
            for n in self.source.random
            if n not in observed or self.core.reads(self._translate(n))
        ]

    def _translate(self, key: Any) -> TensorVariable:
        return self.specialised.model.translate(key)

    def _name(self, key: Any) -> str:
        return key if isinstance(key, str) else self.source.name_of(key)

    def _time_axis(self, expression: TensorVariable) -> int | None:
        """That of a chain of which `expression` has one value for each step, give or take a few."""
        shape = self.core.model.examples.shape(expression)
        for latent in self.core.reads(expression):
            axis = self.core.site_of[latent].time_axis
            if (
                axis is not None
                and len(shape) > axis
                and abs(shape[axis] - latent.type.shape[axis]) < 8
            ):
                return axis
        return None

    def _values_at(self, draws: Draws, count: int | None, names: Sequence[str]) -> "JointValues":
        return JointValues(names, self, draws, count)


class JointValues(Values):
    """Any expression at joint draws of the latents; without a `count`, at the only one."""

    def __init__(
        self, names: Sequence[str], posterior: SourcePosterior, draws: Draws, count: int | None
    ) -> None:
        super().__init__(names, self._evaluate)
        self._posterior, self.draws, self.count = posterior, draws, count

    def _evaluate(self, key: Any) -> np.ndarray:
        expression = self._posterior._translate(key)
        if absent := self._posterior.core.reads(expression) - self.draws.keys():
            name = self._posterior.core.site_of[next(iter(absent))].name
            raise ModelError(f"{name!r} is continuous, so it has no value in a joint mode.")
        values = self.of([expression])[0]
        return values[0] if self.count is None else values

    def of(self, expressions: Sequence[TensorVariable]) -> list[np.ndarray]:
        """Expressions of the model, each with a leading axis of draws."""
        posterior, count = self._posterior, 1 if self.count is None else self.count
        if all(expression in self.draws for expression in expressions):
            found = [self.draws[expression] for expression in expressions]
        else:
            found = posterior.specialised.forward.evaluate(
                posterior.values, self.draws, expressions
            )
        return [np.broadcast_to(x, (count, *x.shape[1:])).copy() for x in found]


class ModelPosterior(SourcePosterior):
    """Solves a model, and answers lookups on its lattice where it can and by draws elsewhere."""

    def __init__(
        self,
        source: Source,
        specialised: Specialised,
        values: Sequence[Any],
        method: Method,
        seed: Any,
        device: str,
        progress: bool,
    ) -> None:
        self.source, self.values, self._method, self._device = source, values, method, device
        self._seed = fixed_seed(seed)
        self._solve(specialised, progress)
        if failure := self._answers.solution.failure:
            self.converged = False
            raise NotConverged(self._advice(failure), self)

    def _solve(self, specialised: Specialised, progress: bool) -> None:
        self._guards = len(specialised.model.guards)
        design = specialised.checked_design(
            self.values, self._method, first_resolution(self._method)
        )
        backend = Host(self._device)
        with progress_bar("particles", enabled=progress) as advance:
            solver = Solver(design, self.values, self._method, backend, self._seed, advance)
            solution = solver.solve()
        self.specialised, self.core, self._tolerance = specialised, design.core, solver.tolerance
        self._answers = Answers(design, solution, self.values, backend, self._seed)
        self._marginals: dict[tuple[str, TensorVariable], Marginal] = {}
        self.exact = solution.exact
        self.log_evidence, self.log_evidence_se = solution.evidence

    def _advice(self, failure: str) -> str:
        sites = self._answers.design.shared or self.core.continuous
        names = ", ".join(repr(site.name) for site in sites[:6])
        return (
            f"The particles of {names} did not converge: {failure}. Hand `log_density` to a "
            "sampler such as NUTS, or raise the tolerance. `.posterior` holds the last estimate."
        )

    @cached_property
    def plan(self) -> Plan:  # type: ignore[override]
        return plan_of(self._answers.solution)

    def _planned(self, ask: Callable[[], Any]) -> Any:
        """What `ask` gives, on plans that are sure to hold for this posterior's inputs."""
        result, model = ask(), self.specialised.model
        if len(model.guards) == self._guards or model.holds_for(self.values):
            return result
        # A plan for a later question fixed a size or an index at another call's value.
        vars(self).pop("_draws", None)
        self._solve(Specialised(read_model(self.source, self.values)), progress=False)
        return ask()

    def __getitem__(self, key: Any) -> Marginal:
        name, expression = self._name(key), self._translate(key)
        if (name, expression) not in self._marginals:
            solved = self.core.site_of.get(expression) in self._answers.solution.estimates
            ask = partial(self._marginal, name, key)
            marginal = ask() if solved else self._planned(ask)
            self._marginals[name, self._translate(key)] = marginal
            return marginal
        return self._marginals[name, expression]

    def _marginal(self, name: str, key: Any) -> Marginal:
        expression = self._translate(key)
        estimate = self._answers.estimate(expression)
        if estimate is not None and (
            self.exact
            or self.core.site_of.get(expression) in self._answers.solution.estimates
            or largest_share(estimate.error, estimate) <= self._tolerance
        ):
            return self._wrap(name, expression, estimate, on_lattice=True)
        return self._wrap(name, expression, self._by_draws(expression), on_lattice=False)

    def _wrap(self, name: str, expression: Any, estimate: Estimate, on_lattice: bool) -> Marginal:
        marginal: Marginal
        if estimate.states is not None:
            unbounded = on_lattice and self._answers.design.is_unbounded(expression)
            marginal = finite_marginal(name, estimate, unbounded)
        else:
            quantiles = self._exact_quantiles(expression) if on_lattice and self.exact else None
            marginal = ContinuousMarginal(
                name, estimate, partial(self._particles, expression), quantiles
            )
        marginal.time_axis = self._time_axis(expression)
        return marginal

    @cached_property
    def _draws(self) -> tuple[JointValues, float]:
        """The draws behind quantiles and what has no closed form, and their error in sds."""
        entries = sum(math.prod(latent.type.shape) for latent in self.core.site_of)
        least = 1.5 / self._tolerance**2 if entries < 2e4 else _DRAW_CELLS * 4 / entries
        count = int(
            max(min(_DRAW_CELLS / max(entries, 1), 40000 if self.exact else 8000), least, 8)
        )
        rng = np.random.default_rng([self._seed, 1])
        draws, rows = self._answers.draw(self.specialised.forward, min(count, 1 << 21), rng)
        count = min(count, 1 << 21)
        share = math.sqrt(1 / count + 1 / rows + self._answers.solution.bias[1] ** 2)
        return self._values_at(draws, count, self.names), share

    def _by_draws(self, expression: TensorVariable) -> Estimate:
        values, share = self._draws
        return estimate_from_draws(values.of([expression])[0], share)

    def _particles(self, expression: TensorVariable) -> Particles:
        solution = self._answers.solution
        shared = {site.latent for site in self._answers.design.shared}
        size = math.prod(self.core.model.examples.shape(expression)) * len(solution.log_weights)
        if (
            len(shared) == solution.layout.dimension == 1
            and self.core.reads(expression) == shared
            and size < _DRAW_CELLS
        ):
            # On a line, the stratified rows are finer than any draws.
            weights = normalised(np, solution.log_weights)
            ((free, _),) = solution.layout.columns.items()
            points = solution.rows.points[weights > 0].reshape(-1, *free.type.shape)
            (latent,) = self._at(
                {free: points.astype(free.dtype)},
                [self.core.coordinates(*self._answers.design.shared).value],
            )
            values, weights = (
                self._at({next(iter(shared)): latent}, [expression])[0],
                weights[weights > 0],
            )
        else:
            values = self._draws[0].of([expression])[0]
            weights = np.full(len(values), 1 / len(values))
        return np.moveaxis(values, 0, -1), weights

    def _at(self, draws: Draws, expressions: Sequence[TensorVariable]) -> list[np.ndarray]:
        return self.specialised.forward.evaluate(self.values, draws, expressions)

    def _exact_quantiles(self, expression: TensorVariable) -> Any:
        moments = self._answers.moments(expression)
        if moments is None or moments.law is None or self.core.reads(*moments.law.params):
            return None
        return partial(self._law_quantiles, moments.law, expression)

    def _law_quantiles(self, law: Law, expression: TensorVariable, levels: np.ndarray) -> Any:
        shape = self.core.model.examples.shape(expression)
        params = [param[0] for param in self._at({}, law.params)]
        q = np.broadcast_to(levels.reshape(-1, *[1] * len(shape)), (len(levels), *shape))
        try:
            return numeric.quantile(law, q, params)
        except NotImplementedError:
            return np.quantile(self._draws[0].of([expression])[0], levels, axis=0)

    def _sample(self, n: int, rng: np.random.Generator) -> Values:
        draws, _ = self._answers.draw(self.specialised.forward, max(n, 1), rng)
        return self._values_at({v: x[:n] for v, x in draws.items()}, n, self.names)

    def mode(self) -> Values:
        draws = self._planned(lambda: self._answers.mode())
        names = [
            name for name in self.names if self.core.reads(self._translate(name)) <= draws.keys()
        ]
        return self._values_at(draws, None, names)

    def joint(self, *variables: Any) -> np.ndarray:
        marginals = [self[variable] for variable in variables]
        for marginal in marginals:
            if not isinstance(marginal, FiniteMarginal):
                raise ModelError(f"{marginal.name!r} is not finite, so it has no joint table.")
        states = [np.asarray(marginal.states) for marginal in marginals]  # type: ignore[attr-defined]
        sizes = [len(own) for own in states]
        if math.prod(sizes) > _MAX_JOINT:
            raise TooLarge(
                f"A joint table of shape {tuple(sizes)} is too large. Ask for fewer variables."
            )

        def table() -> Estimate:
            code = constant(0, "int64")
            for variable, own in zip(variables, states):
                rank = at.ge(self._translate(variable)[..., None], constant(own[1:])).sum(-1)
                code = code * len(own) + rank
            found = self._answers.estimate(code)
            return self._by_draws(code) if found is None else found

        estimate = self._planned(table)
        if estimate.probs is None:
            raise TooLarge("The joint tables of all these entries are too large. Ask for fewer.")
        result = np.zeros((*estimate.mean.shape, math.prod(sizes)))
        result[..., estimate.states] = estimate.probs
        return result.reshape(*estimate.mean.shape, *sizes)

    def filtered(self, variable: Any) -> Marginal:
        name, expression = self._name(variable), self._translate(variable)
        layout, core = self._answers.solution.layout, self.core
        if self._answers.design.shared:
            raise ModelError(
                f"{name!r} cannot be filtered while {self._answers.design.shared[0].name!r} is "
                "unknown, as its particles follow all the data. Give it a value in `realized`."
            )
        moments = Moments(expression)
        for conditional in core.conditionals:
            if core.reads(expression) & {site.latent for site in conditional.sites}:
                found = conditional.filtered(expression)
                if found is None or core.reads(*found):
                    return super().filtered(name)
                moments = Moments(*found)
        if not core.reads(moments.mean) <= {site.latent for site in core.sites}:
            return super().filtered(name)

        def belief(block: Block) -> TensorVariable:
            found = layout.elimination.filtered(block)
            return super(ModelPosterior, self).filtered(name) if found is None else found

        estimate = self._answers.read(layout, moments, belief, "filtered")
        if estimate is None:
            return super().filtered(name)
        estimate = replace(estimate, error=self._answers.solution.error_of(estimate))
        if estimate.states is not None:
            return self._wrap(name, expression, estimate, on_lattice=True)
        if moments.variance is None:
            particles = partial(self._answers.particles, moments, belief)
        else:
            particles = partial(normal_particles, estimate)
        quantiles = None if moments.variance is None else partial(normal_quantiles, estimate)
        marginal = ContinuousMarginal(name, estimate, particles, quantiles)
        marginal.time_axis = self._time_axis(expression)
        return marginal

    def _predictive(self, draws: Any, rng: np.random.Generator) -> dict[str, Any]:
        results = {}
        for site in self.core.model.sites:
            if not site.observed:
                continue
            shape, law = self.core.model.examples.shape(site.value), site.law
            value, density, *params = draws.of([site.value, self.core.density(site), *law.params])
            aligned = [
                p.reshape(
                    len(p), *[1] * (len(shape) - law.event_ndim + own + 1 - p.ndim), *p.shape[1:]
                )
                for p, own in zip(params, law.param_ndims)
            ]
            data = value[0].astype(float)
            if site.mask is not None:
                data[~site.mask] = np.nan
            elif site.gaps is not None:
                data[site.gaps] = np.nan
            results[site.name] = data, law.draw(rng, aligned, value.shape), density
        return results
