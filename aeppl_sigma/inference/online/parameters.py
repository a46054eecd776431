"""The message from the old data to the parameters: the latents that new data share with them.

Either kind keeps fixed `points`. New data add their log likelihood at each to its `totals`.
"""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from aeppl_sigma.backend.evaluator import Evaluator
from aeppl_sigma.backend.graphs import placeholder
from aeppl_sigma.inference.density.backends import Host
from aeppl_sigma.inference.density.coordinates import latent_shape
from aeppl_sigma.inference.density.core import Core
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.density.planner import Design, Planning
from aeppl_sigma.inference.estimates.averages import Estimate, JointParticles, average, averaged
from aeppl_sigma.inference.estimates.continuous import ContinuousMarginal, NormalMarginal
from aeppl_sigma.inference.estimates.drawn import is_piecewise
from aeppl_sigma.inference.estimates.draws import complete, draw_lattice
from aeppl_sigma.inference.estimates.readouts import Reading
from aeppl_sigma.inference.estimates.tails import HEAVY
from aeppl_sigma.inference.estimates.weighted import DEFAULT_TOLERANCE
from aeppl_sigma.inference.estimates.weights import effective_size, normalised
from aeppl_sigma.inference.exact import Exact
from aeppl_sigma.inference.method import Options
from aeppl_sigma.inference.online.filters import Arrays, require
from aeppl_sigma.inference.online.stream import LEAST_SHARE, MOST_REGRET, Fit, within
from aeppl_sigma.inference.problem import ModelProblem
from aeppl_sigma.inference.results.marginal import Marginal
from aeppl_sigma.model.closed_forms.conjugate import Conjugate
from aeppl_sigma.model.closed_forms.gaussian import NormalConditional
from aeppl_sigma.model.closed_forms.structure import Structure
from aeppl_sigma.model.ir import Examples, Model, Site
from aeppl_sigma.model.laws import MvNormal, Normal
from aeppl_sigma.model.laws.regression import Flat
from aeppl_sigma.model.reader.flat import is_draw

import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Variable
from scipy import linalg, special

_DRAWS, _MOST_DRAWS, _LOCAL_PARTICLES = 8192, 1 << 17, 32
_MOST_NORMALS, _MOST_CELLS = 150, 4e6
"""The most normal entries in closed form, and the most numbers in all the points."""

_SPARE_ENTRIES = 16
"""So many are kept beside those that the first new data read, as later data may read them."""

_SCOUTS, _FARTHEST = 512, 4096
"""The points that lie far out, and the most posterior sds by which they do."""

_EXACT = Exact()

_CHEAP_CELLS = 5e7
"""New data may take so much work, or else that of a pass of the fit."""


def latent_sites(model: Model, draws: Sequence[Variable]) -> dict[Variable, Site]:
    """The site of each of these flat variables that is a continuous latent as it stands."""
    sites = {s.latent: s for s in model.sites if not s.observed and s.time_axis is None}
    found = {x: sites.get(model.translate(x)) for x in draws}
    return {x: site for x, site in found.items() if site and site.kind != "integer"}


def parameters_of(fit: Fit, needed: Set[Variable], changing: Set[Variable]) -> "Parameters":
    """The message to the `needed` draws, and to other small ones that are not `changing`."""
    result, core = fit.result, fit.result.design.core
    rows, source = result.expectations.weighted, result.problem.source
    require(not result.design.sampled)
    require(result.exact == rows.exact and not (rows.exact and needed and core.sites))
    closed = [site for each in core.conditionals for site in each.sites if not rows.layout.locals]
    held = {site.latent for site in [*rows.layout.global_sites, *closed]}
    draws = [x for x in source.order if is_draw(x) and x not in changing]
    sites, room = {}, _SPARE_ENTRIES
    for x, site in latent_sites(result.problem.model, draws).items():
        size = math.prod(latent_shape(site))
        is_fit = not rows.exact or (
            not core.sites and (_conjugate(core, site) or _is_normal(core, site))
        )
        if site.latent in held and is_fit and (x in needed or size <= room):
            sites[x], room = site, room - size * (x not in needed)
    require(needed <= sites.keys())
    return (Natural if rows.exact else Reweighted)(result, sites, fit.tolerance)


def _given(problem: ModelProblem, sites: Sequence[Site], memory: int | None) -> Design:
    """The design whose density is the likelihood of the latents of `sites`, as they stand."""
    model, latents = problem.model.draft(problem.values), {site.latent for site in sites}
    flat = [replace(site, law=Flat()) if site in sites else site for site in model.sites]
    core = Core(replace(model, sites=flat), True, latents)
    planning = Planning(memory, "split", particles=_LOCAL_PARTICLES)
    return Design(core, planning, [site for site in core.sites if site.latent in latents])


class Parameters:
    """The posterior, in the fit `result`, of the latents of `sites`, which go by flat variable."""

    points: Mapping[Variable, np.ndarray]
    count = replicates = 1

    def __init__(self, result: Any, sites: Mapping[Variable, Any], tolerance: float) -> None:
        self.result, self.sites, self.tolerance = result, sites, tolerance

    def score(self, problem: ModelProblem, design: Design, step: int, is_alike: bool) -> Arrays:
        """What the data of `problem` add to the totals. Its other latents are summed out.

        Those may take particles if they are like the latents on which the fit has tried that.
        """
        read = [x for x in self.sites if x in problem.source.uncertain]
        sites = design.core.memo(("parameters", *read), partial(latent_sites, problem.model, read))
        require(len(sites) == len(read) and not problem.model.unrounded)
        own = problem.plan(
            ("given", *read), partial(_given, problem, [*sites.values()], design.planning.memory)
        )
        require(all(span.whole for span in own.spans(own.discrete).values()))
        require(not own.local or (is_alike and not own.core.chained))
        layout, fitted = own.layout(own.first_states(own.discrete, ())), self.result.plan
        require(self.count * layout.cells < max(_CHEAP_CELLS, fitted.cells))
        drawn = {site.latent: self.points[x] for x, site in sites.items()}
        points = _side_by_side([drawn[site.latent] for site in own.global_sites], self.count)
        rng = np.random.default_rng([self.result.expectations.seed, 7, step])
        density = Density(layout, problem.values, Host(), layout.new_grids(rng))
        found = average(density, JointParticles.of(points, 0, self.replicates, rng), [])[0]
        return self._terms(found, design.core, sites, problem.values)

    def _terms(self, found: np.ndarray, core: Core, sites: Any, values: Arrays) -> Arrays:
        raise NotImplementedError

    def _at_points(self, x: Any, points: Mapping[Variable, np.ndarray]) -> np.ndarray:
        draws = {self.sites[v].latent: own for v, own in points.items()}
        return self.result.expectations.evaluate(draws, [x])[0]


def _side_by_side(arrays: Arrays, count: int) -> np.ndarray:
    return np.concatenate([np.empty((count, 0)), *(x.reshape(count, -1) for x in arrays)], 1)


class Reweighted(Parameters):
    """The fit's weighted rows, each with several draws of the parameters that it summed out.

    The weights cannot show a mode that no draw is near. So each replicate also has scouts, which
    weigh nothing and lie far out. New data that favour one of those call for a fit.
    """

    def __init__(self, result: Any, sites: Mapping[Variable, Any], tolerance: float) -> None:
        super().__init__(result, sites, tolerance)
        own, latents = result.expectations, [site.latent for site in sites.values()]
        rows, rng = own.weighted, np.random.default_rng([own.seed, 8])
        size = len(rows.log_weights)
        wanted = min(_DRAWS * max(DEFAULT_TOLERANCE / tolerance, 1) ** 2, _MOST_DRAWS)
        is_drawn = not {*sites.values()} <= {*rows.layout.global_sites}
        chosen = np.arange(size).repeat(math.ceil(wanted / size) if is_drawn else 1)
        self.log_weights, self.count = rows.log_weights[chosen], len(chosen)
        self.replicates, parts = len(rows.particles.seeds), []
        require(self.count * sum(math.prod(x.type.shape) for x in latents) < _MOST_CELLS)
        chosen[self.log_weights == -np.inf] = rows.log_weights.argmax()
        density, forward = own.density(rows.layout), result.design.forward
        for part in np.array_split(chosen, math.ceil(self.count * own.entries / _MOST_CELLS) or 1):
            draws = draw_lattice(density, rows.particles.points, part, rng, latents)
            parts.append(complete(own.core, forward, own.values, draws, len(part), rng, latents))
        self._draws = {x: np.concatenate([d[s.latent] for d in parts]) for x, s in sites.items()}
        self._flat = Reading(_side_by_side([*self._draws.values()], self.count))
        self._weights = normalised(np, self.log_weights)
        more = math.ceil(_SCOUTS / self.replicates)
        places = np.repeat(np.arange(self.replicates) * self.count // self.replicates, more)
        self._is_scout = np.insert(np.zeros(self.count, bool), places, True)
        starts = rng.choice(self.count, (2, len(places)), p=self._weights)
        reach, shares = _FARTHEST ** rng.random(len(places)), rng.random(len(places))
        self.count, self.points = len(self._is_scout), {}
        for x, own in self._draws.items():
            a, b = own[starts]
            moves = rng.random(a.T.shape) < shares  # some scouts move only a few entries
            self.points[x] = np.insert(own, places, _beyond(sites[x], a, b, (moves * reach).T), 0)

    def _terms(self, found: np.ndarray, core: Core, sites: Any, values: Arrays) -> Arrays:
        # Where the density vanishes, a check may have failed, and that takes a fit to tell.
        own = found[~self._is_scout]
        require(self._weights @ ~np.isfinite(own) < 1e-12)
        return [np.where(np.isfinite(own), own, -np.inf), found[self._is_scout]]

    def after(self, totals: Arrays) -> tuple[float, float, Any]:
        """The gain in log evidence, its error, and the new log weights."""
        log_weights = self.log_weights + totals[0]
        require(effective_size(np, log_weights) * (self._weights**2).sum() > LEAST_SHARE)
        sums = normalised(np, log_weights).reshape(self.replicates, -1).sum(1)
        shifts = sums - self._weights.reshape(self.replicates, -1).sum(1)
        error = math.sqrt(shifts @ shifts * self.replicates / (self.replicates - 1))
        require(error < self.tolerance / math.sqrt(2))
        self._estimate(self._flat, log_weights)
        gain = np.logaddexp.reduce(log_weights) - np.logaddexp.reduce(self.log_weights)
        require(totals[1].max(initial=-np.inf, where=np.isfinite(totals[1])) < gain + MOST_REGRET)
        return float(gain), error, log_weights

    def _estimate(self, reading: Reading, log_weights: np.ndarray) -> Estimate:
        found = averaged(reading, log_weights, self.replicates)
        error = self.result.expectations.weighted.error_of(found)
        return within(replace(found, error=error), self.tolerance)

    def marginal(self, name: str, x: Any, log_weights: Any) -> Marginal:
        """The marginal of a smooth function of the parameters."""
        require("float" in x.dtype and not is_piecewise(self.result.design.core, x))
        values = self._at_points(x, self._draws)
        estimate = self._estimate(Reading(values), log_weights)
        require(np.all(estimate.kurtosis < HEAVY) and np.isfinite(estimate.sd).all())
        return ContinuousMarginal(name, estimate, partial(_weighted, values, log_weights))


def _beyond(site: Site, a: np.ndarray, b: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """The draws `a`, moved `reach` times their distance from `b`, in logs or logits if bounded."""
    support = site.law.support()
    if support.kind != "real":
        return a
    if support.lower is None or np.any(a <= 0):
        return a + reach * (a - b)
    is_share = support.upper is not None and np.all(a < 1)
    free, back = (special.logit, special.expit) if is_share else (np.log, np.exp)
    return back(free(a) + (reach * (free(a) - free(b))).clip(-20, 20))


def _weighted(values: np.ndarray, log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.moveaxis(values, 0, -1), normalised(np, log_weights)


class Natural(Parameters):
    """Closed forms, whose natural parameters add up.

    Those of conjugate latents are among the totals, and the points hold their means. The log
    likelihood of normal latents is a quadratic, which follows from its values at points one sd
    from their mean. A last point, which plays no part in that, shows what rounding has done.
    """

    def __init__(self, result: Any, sites: Mapping[Variable, Any], tolerance: float) -> None:
        super().__init__(result, sites, tolerance)
        core, values = result.design.core, result.problem.values
        self._laws = {x: law for x, site in sites.items() if (law := _conjugate(core, site))}
        self._normals = {x: site.latent for x, site in sites.items() if x not in self._laws}
        self._mean, self._root = self._moments()
        eye, self._pairs = np.eye(len(self._mean)), np.triu_indices(len(self._mean), 1)
        self._test = np.random.default_rng(0).uniform(-1, 1, len(eye)) / math.sqrt(len(eye) or 1)
        steps = [0 * self._test, eye, -eye, eye[self._pairs[0]] + eye[self._pairs[1]], self._test]
        self.points = self._unpacked(stencil := np.vstack(steps))
        self.count, self._natural = len(stencil), []
        for x, law in self._laws.items():
            mean, *natural = Evaluator(core.model.inputs, [law.moments()[0], *law.natural()])(
                *values
            )
            self.points[x] = np.broadcast_to(mean, (self.count, *mean.shape))
            self._natural += natural
        require(sum(x.size for x in self.points.values()) < _MOST_CELLS)

    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and a root of the covariance, which the variances of sums of two give away."""
        require(sum(math.prod(x.type.shape) for x in self._normals.values()) <= _MOST_NORMALS)
        if not self._normals:
            return np.zeros(0), np.eye(0)
        own, flat = self.result.expectations, [x.flatten() for x in self._normals.values()]
        require(single := self.result.ask(lambda: own.estimate(at.concatenate(flat))))
        i, j = np.triu_indices(len(single.sd), 1)
        scaled, correlations = at.concatenate(flat) / single.sd, np.eye(len(single.sd))
        if len(i):
            require(sums := self.result.ask(lambda: own.estimate(scaled[i] + scaled[j])))
            correlations[i, j] = correlations[j, i] = sums.sd**2 / 2 - 1
        require(single.sd.all() and np.linalg.eigvalsh(correlations)[0] > 1e-6)
        return single.mean, single.sd[:, None] * np.linalg.cholesky(correlations)

    def _unpacked(self, steps: np.ndarray) -> dict[Variable, np.ndarray]:
        """The normal latents at these rows of standard coordinates."""
        shapes = {x: latent.type.shape for x, latent in self._normals.items()}
        ends = np.cumsum([math.prod(shape) for shape in shapes.values()], dtype=int)
        parts = np.split(self._mean + steps @ self._root.T, ends, 1)
        return {x: part.reshape(len(part), *shapes[x]) for x, part in zip(shapes, parts)}

    def _terms(self, found: np.ndarray, core: Core, sites: Any, values: Arrays) -> Arrays:
        def build() -> Evaluator:
            require(not core.continuous and not (sites and set(core.sites)))
            used = {x: site for x, site in sites.items() if site not in core.predicted}
            require(all(_is_normal(core, used[x]) for x in used if x in self._normals))
            more = []
            for x, law in self._laws.items():
                if x not in used:
                    more += [at.as_tensor(0.0) for _ in law.natural()]
                    continue
                require(type(own := _conjugate(core, used[x])) is type(law))
                more += map(at.sub, own.natural(), used[x].law.as_conjugate_prior().natural())
            return Evaluator(core.model.inputs, more)

        return [found[0], found - found[0], *core.memo(("natural", self), build)(*values)]

    @cached_property
    def _conjugates(self) -> tuple[ModelProblem, Evaluator, float]:
        """The conjugate latents alone, with further inputs for their natural parameters."""
        problem, inputs = self.result.problem, [placeholder(x.shape) for x in self._natural]
        model, sites, densities, rest = problem.model, [], [at.as_tensor(0.0)], iter(inputs)
        for x, law in self._laws.items():
            law = law.from_natural(*(next(rest) for _ in law.natural()))
            sites.append(replace(self.sites[x], law=law))
            densities.append(law.log_density(at.as_tensor(self.points[x][0])).sum())
        examples = Examples(model.examples.values | dict(zip(inputs, self._natural)))
        alone = Model([*model.inputs, *inputs], sites, [], examples, translator=model.translator)
        program = Evaluator(inputs, [at.add(*densities)])
        return ModelProblem(problem.source, alone, ()), program, float(program(*self._natural)[0])

    def after(self, totals: Arrays) -> tuple[float, float, Any]:
        """The gain in log evidence, its error, and the parameters of the new laws."""
        (gain, found, *more), size = totals, len(self._mean)
        up, down, both = found[1 : 1 + size], found[1 + size : 1 + 2 * size], found[1 + 2 * size :]
        (i, j), slope, precision = self._pairs, (up - down) / 2, -np.diag(up + down)
        precision[i, j] = precision[j, i] = up[i] + up[j] - both[:-1]
        misfit = self._test @ (slope - precision @ self._test / 2) - both[-1]
        require(abs(misfit) < 3e-9 and abs(found).max() < 1e4 and np.isfinite(gain))
        inverse = linalg.inv(np.linalg.cholesky(precision + np.eye(size))) if size else np.eye(0)
        shift = inverse @ slope
        gain = gain + shift @ shift / 2 + np.log(inverse.diagonal()).sum()
        natural = [x + y for x, y in zip(self._natural, more)]
        if natural:  # Bayes' rule at one point
            _, program, before = self._conjugates
            gain += before - program(*natural)[0]
        require(np.isfinite(gain))
        return float(gain), 0.0, (shift @ inverse, inverse, natural)

    def marginal(self, name: str, x: Any, state: Any) -> Marginal:
        """The marginal of a function of conjugate latents, or an affine one of normal ones."""
        (shift, inverse, natural), own = state, self.result.expectations
        if own.core.reads(x).isdisjoint(self._normals.values()):
            problem = self._conjugates[0].at([*own.values, *natural])
            problem.plan(_EXACT.planning, partial(_without_data, problem))
            alone: Any = _EXACT.solve(problem, Options(own.seed))
            return alone.ask(lambda: alone.marginal_of(name, x))
        require(own.core.reads(x) <= {*self._normals.values()})
        require(isinstance(getattr(own.moments(x), "law", None), Normal))
        mean, *others = self._at_points(x, self._unpacked(np.vstack([shift, shift + inverse])))
        sd = np.sqrt(np.square(others - mean).sum(0))
        require(np.all((abs(mean) < 1e6 * sd) | (sd == 0)))
        return NormalMarginal(name, Estimate(*map(np.asarray, (mean, sd, 0 * sd))))


def _without_data(problem: ModelProblem) -> Design:
    """The design in which each latent has its own law as its closed form."""
    core = Core(model := problem.model.draft(problem.values), closed_forms=False)
    core.predicted, structure = [], Structure(model)
    sites: list[Any] = model.sites
    core.conditionals = [Conjugate(structure, site, site.law, []) for site in sites]
    return Design(core, _EXACT.planning)


def _conjugate(core: Core, site: Site) -> Any:
    """The posterior law of a latent, if it has a conjugate update."""
    found = (c for c in core.conditionals if isinstance(c, Conjugate))
    return next((c._posterior for c in found if c.sites[0].latent is site.latent), None)


def _is_normal(core: Core, site: Site) -> bool:
    parts = (each for each in core.conditionals if isinstance(each, NormalConditional))
    is_closed = any(own.latent is site.latent for each in parts for own in each.sites)
    return is_closed and type(site.law) in (Normal, MvNormal, Flat)
