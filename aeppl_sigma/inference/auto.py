"""The default method: a policy over the engines."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from aeppl_sigma.backend.gradients import NoDerivative
from aeppl_sigma.errors import NotConverged, TooLarge
from aeppl_sigma.inference.density.coordinates import latent_shape
from aeppl_sigma.inference.density.impossible import UNEXPLAINED
from aeppl_sigma.inference.density.layout import Layout
from aeppl_sigma.inference.density.merging import merge
from aeppl_sigma.inference.density.planner import Design, Planning, plan
from aeppl_sigma.inference.estimates.result import WeightedResult
from aeppl_sigma.inference.estimates.weighted import DEFAULT_TOLERANCE, WeightedRows
from aeppl_sigma.inference.estimates.weights import normalised
from aeppl_sigma.inference.exact import Exact, solve_tables, sum_out
from aeppl_sigma.inference.gaussian import fit_gaussian
from aeppl_sigma.inference.method import Method, Options, Quadrature, is_positive, require
from aeppl_sigma.inference.particles import fit_if_multimodal, fit_particles
from aeppl_sigma.inference.problem import ModelProblem, Problem, TableProblem, Tables
from aeppl_sigma.inference.problem.observed import Observed
from aeppl_sigma.inference.results.result import Result
from aeppl_sigma.inference.sampler import Sampler
from aeppl_sigma.inference.sampler.funnels import find_funnels
from aeppl_sigma.inference.sampler.method import sampled_or_summed
from aeppl_sigma.inference.watch import OutOfTime
from aeppl_sigma.model.closed_forms.selection import is_gaussian
from aeppl_sigma.model.ir import Site

import numpy as np
from aesara.tensor.var import TensorVariable

_THOROUGH = 2
"""In so few dimensions particles cover the space, so chains would not mend their failure."""

_FEW, _MANY = 12, 32
"""Beyond the first so many global coordinates particles come second, and beyond the other last."""

_FEWEST_EFFECTS = 8

_BENT, _LEAST_SKEW = 8, -0.25
"""Beyond so many coordinates, a scale with less skewness is left to the chains."""

_MANY_MODES = 4
"""With more, a plate that a closed form ties together is fitted again, entry by entry."""

_PILOT_ROWS = 3000
"""Particles have a pilot if they can afford so many rows."""

_SURVEYED_CELLS = 5e6
"""Up to so much work in a row, particles could take the place of chains that miss modes."""

_CHAIN_OVERHEAD, _CHAIN_ROWS = 3e8, 2e5
"""Chains take about so many cells in Python, and so many for each entry of data or latents."""


@dataclass(frozen=True)
class Auto(Method):
    """Exact wherever possible. For the rest, particles or gradient chains, to `tolerance`.

    A short pilot shows whether particles or Gaussian messages would be quicker than `Sampler`.

    Parameters
    ----------
    tolerance : float
        The largest `mcse` as a share of each variable's sd, and the aim for `log_evidence_se`.
    seconds : float, optional
        After so long a fit stops, and raises `NotConverged` with the estimate so far.
    memory : int, optional
        The bytes that a plan, and the particles or draws of a fit, may use.
    """

    tolerance: float = 0.03
    seconds: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(is_positive(self.tolerance), "tolerance", "positive", self.tolerance)
        holds = self.seconds is None or is_positive(self.seconds)
        require(holds, "seconds", "positive", self.seconds)

    def solve(self, problem: Problem, options: Options) -> Result:
        if isinstance(problem, TableProblem):
            return solve_tables(problem, self.memory, options)
        if self.seconds:
            options.watch.deadline = min(options.watch.deadline, time.monotonic() + self.seconds)
        try:
            return sampled_or_summed(partial(self._fit, problem, options), problem, self.planning)
        except OutOfTime:
            late = f"The tolerance was not reached in {self.seconds} seconds."
        if options.watch.estimate is None:
            raise NotConverged(f"{late} There is no estimate yet.")
        result = options.watch.estimate()
        result.converged, result.failure = False, f"{late} `.posterior` holds the estimate so far."
        return result

    def _fit(self, problem: ModelProblem, options: Options, planning: Planning) -> Result:
        """The first result that meets the tolerance, or else the failure of a whole attempt."""
        if not (design := plan(problem, planning)).core.continuous:
            return sum_out(problem, self, options)
        failures: dict[tuple[str, float], WeightedResult] = {}
        errors, hints, run = [], None, partial(self._run, problem, options, planning)
        for engine, work in _attempts(design, problem, self.tolerance):
            try:
                result = run(engine, work, hints)
                if engine == "particles" and self._ties_modes(problem, result):
                    engine = "untied"
                    result = _sounder(result, run(engine, work, None))
            except (*UNEXPLAINED, NoDerivative, TooLarge) as error:
                # Particles search far more points for a possible one than chains do.
                if engine == "particles" and isinstance(error, UNEXPLAINED) and not failures:
                    raise
                errors.append(error)
                continue
            if result is None:
                continue
            if not isinstance(result, WeightedResult):
                return result
            rows = result.expectations.weighted
            if hints and "modes" in result.diagnostics and rows.misses(hints):
                result.converged = False
                result.failure = "The chains missed modes in which particles had found weight."
            if engine == "particles" and work < math.inf and _leans_to_zero(rows):
                result.converged = False
                result.failure = result.failure or "Particles miss where a scale goes to zero."
            if not result.failure:
                return result
            # The next engine starts from these rows too, so as not to overlook their modes.
            failures[engine, work], hints = result, rows
        if not failures:
            raise errors[0]
        return failures[max(failures, key=lambda attempt: attempt[1])]

    def _run(
        self,
        problem: ModelProblem,
        options: Options,
        planning: Planning,
        engine: str,
        work: float,
        hints: WeightedRows | None,
    ) -> Any:
        if engine == "gaussian":
            return fit_gaussian(problem, options, self.tolerance, work, self.memory)
        if engine == "particles":
            return fit_particles(problem, planning, options, self.tolerance, hints, work)
        if engine == "untied":
            return fit_particles(problem, self._untied, options, self.tolerance, None, work)
        if engine == "survey":
            return fit_if_multimodal(problem, planning, options, self.tolerance)
        whole = Planning(self.memory, or_sampled=planning.or_sampled)
        return Sampler(self.tolerance, memory=self.memory).fit(problem, options, hints, whole)

    def _ties_modes(self, problem: ModelProblem, result: WeightedResult) -> bool:
        """Whether a closed form made a plate global, and its entries' modes multiply.

        A joint search then misses some. Local latents do not.
        """
        design, dimension = result.design, result.expectations.weighted.layout.dimension
        if result.modes_found <= _MANY_MODES or not 0 < design.core.closed_entries <= dimension:
            return False
        return not set(design.global_sites).isdisjoint(plan(problem, self._untied).local)

    @property
    def _untied(self) -> Planning:
        return self.planning._replace(untied=True, or_sampled=False)

    @cached_property
    def planning(self) -> Planning:
        planning = Planning(self.memory, "split", particles=16, chain_factor=2, thinned=True)
        return planning._replace(or_global=True, or_sampled=True)

    @property
    def quadrature(self) -> Quadrature:
        planning = self.planning._replace(particles=32, or_global=False, or_sampled=False)
        return Quadrature(planning, self.tolerance)

    def log_partition(self, tables: Tables, observed: Observed) -> TensorVariable:
        return Exact(memory=self.memory).log_partition(tables, observed)


def _attempts(design: Design, problem: ModelProblem, tolerance: float) -> list[tuple[str, float]]:
    """The engines that could answer, likeliest first, each with the cells that it may take.

    Importance sampling is a pilot for the chains: it gives way once it foresees more work.
    """
    layout, patient = _layout(design, problem), ("particles", math.inf)
    is_split = design.planning.continuous == "split"
    if is_split and layout.dimension <= _THOROUGH and not layout.locals:
        return [patient]
    last = [("chains", math.inf), *([patient] if is_split else [])]
    # Searches for modes and importance weights both fail in a large funnel. Only a normal one has
    # Gaussian messages to take it out.
    effects = _effects(layout) if _FEW < layout.dimension <= _MANY else []
    if design.sampled or not all(map(is_gaussian, effects)):
        return last
    cells = _cells_of_chains(design, layout, problem)
    work = (_CHAIN_OVERHEAD + _CHAIN_ROWS * cells) * (DEFAULT_TOLERANCE / tolerance) ** 2
    is_small = is_split and not effects and layout.dimension <= _MANY
    has_pilot = is_small and _PILOT_ROWS * layout.cells < work
    # A normal draw of each entry is cheaper than its lattice, unless most entries were merged.
    # A few entries leave their scale a heavy tail, in which they are far from normal.
    is_many = sum(local.block.count for local in layout.locals) >= _FEWEST_EFFECTS
    # The steps of a series are too narrow for a lattice even then, as their scale goes to zero.
    is_series = layout.local_axes > 1 and any(x.site in layout.core.chained for x in layout.locals)
    has_field = (is_many or is_series) and layout.dimension and layout.core is design.core
    gaussian = "gaussian", work * min(_longest_correlated(design), _MANY)
    attempts = [gaussian] if has_field or layout.dimension > _FEW or not has_pilot else []
    # Chains would not cross between the modes of local latents, so a survey looks for those first.
    is_thin = 0 < layout.local_axes <= 2 and layout.dimension <= _THOROUGH + 2
    if has_pilot or (is_split and is_thin and layout.cells < _SURVEYED_CELLS):
        attempts += [("particles" if has_pilot else "survey", work)]
    return attempts + last


def _longest_correlated(design: Design) -> int:
    """The length of a normal vector with an unknown covariance: a funnel that slows chains so."""
    vectors = (s for s in design.core.continuous if s.law.family == "multivariate_normal")
    unknown = (s for s in vectors if design.core.reads(s.law.params[1]))
    return max((latent_shape(site)[-1] for site in unknown), default=1)


def _effects(layout: Layout) -> list[Site]:
    """The large plates among the global latents that other latents shift or scale."""
    funnels = layout.memo("effects", lambda: [s for s, x in find_funnels(layout).items() if x])
    return [site for site in funnels if math.prod(site.value.type.shape) >= _FEWEST_EFFECTS]


def _leans_to_zero(rows: WeightedRows) -> bool:
    """Whether, among many coordinates, a scale is skewed towards zero, as in a factor analysis.

    The other latents then take over its part along a bent ridge, whose start alone particles see.
    """
    layout, weights = rows.layout, normalised(np, rows.log_weights)
    for site in layout.global_sites if layout.dimension > _BENT else ():
        support = site.law.support()
        if site.kind == "real" and support.lower is not None and support.upper is None:
            logs = rows.particles.points[:, layout.columns[layout.core.coordinates(site).free]]
            x = np.exp(np.minimum(logs - weights @ logs, 30))
            x -= weights @ x
            if np.any(weights @ x**3 < _LEAST_SKEW * (weights @ x**2) ** 1.5):
                return True
    return False


def _sounder(tied: WeightedResult, untied: WeightedResult) -> WeightedResult:
    """Even a fit that falls short shows, by its evidence, whether the other missed modes."""
    first, second = tied.expectations.weighted, untied.expectations.weighted
    is_worse = untied.failure or (not tied.failure and second.misses(first))
    return tied if is_worse and not first.misses(second) else untied


def _cells_of_chains(design: Design, layout: Layout, problem: ModelProblem) -> float:
    """About the work of one row without local particles, found without a plan where possible."""
    if not layout.locals:
        return layout.cells
    if design.discrete and _PILOT_ROWS * layout.cells > _CHAIN_OVERHEAD:
        with suppress(TooLarge):
            return _layout(plan(problem, Planning(design.planning.memory)), problem).cells
    return sum(math.prod(design.model.examples.shape(s.value)) for s in design.model.sites)


def _layout(design: Design, problem: ModelProblem) -> Layout:
    """The layout that an engine would start on."""
    merged = merge(design, problem.values)
    return merged.design.layout(merged.design.first_states(merged.design.discrete, merged.values))


_DEFAULT = Auto()


def as_method(method: Method | None) -> Method:
    """`method`, checked, or the default."""
    if method is None:
        return _DEFAULT
    expected = "Auto(), Exact(), Lattice(...), Sampler(), Loopy(), EP() or VMP()"
    require(isinstance(method, Method), "method", expected, method)
    return method
