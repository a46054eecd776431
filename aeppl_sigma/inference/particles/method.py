"""The method with a fixed number of particles, and the fit that `Auto` shares with it."""

import numbers
from dataclasses import dataclass
from functools import cached_property

from aeppl_sigma.inference.density.backends import Host
from aeppl_sigma.inference.density.merging import Merged, merge
from aeppl_sigma.inference.density.planner import Planning, plan
from aeppl_sigma.inference.estimates.rearranged import unmerged
from aeppl_sigma.inference.estimates.result import WeightedResult
from aeppl_sigma.inference.estimates.weighted import WeightedRows
from aeppl_sigma.inference.exact import Exact, sum_out
from aeppl_sigma.inference.method import Method, Options, Quadrature, require
from aeppl_sigma.inference.particles.solver import Solver
from aeppl_sigma.inference.problem import ModelProblem, Problem, Tables
from aeppl_sigma.inference.problem.observed import Observed
from aeppl_sigma.inference.results.result import Result

from aesara.tensor.var import TensorVariable


@dataclass(frozen=True)
class Lattice(Method):
    """A fixed number of particles for every continuous latent, with no closed forms.

    Parameters
    ----------
    particles : int
        The number of particles, at least 4.
    memory : int, optional
        The bytes that a plan may use.
    """

    particles: int = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        holds = isinstance(self.particles, numbers.Integral) and self.particles >= 4
        require(holds, "particles", "an integer of at least 4", self.particles)

    def solve(self, problem: Problem, options: Options) -> Result:
        if isinstance(problem, ModelProblem):
            return fit_particles(problem, self.planning, options)
        return sum_out(problem, self, options)

    @cached_property
    def planning(self) -> Planning:
        return Planning(self.memory, "split", closed_forms=False, particles=self.particles)

    @property
    def quadrature(self) -> Quadrature:
        return Quadrature(self.planning, particles=self.particles)

    def log_partition(self, tables: Tables, observed: Observed) -> TensorVariable:
        return Exact(memory=self.memory).log_partition(tables, observed)


def fit_particles(
    problem: ModelProblem,
    planning: Planning,
    options: Options,
    tolerance: float | None = None,
    hints: WeightedRows | None = None,
    work: float | None = None,
) -> WeightedResult:
    """Particles that are refined to `tolerance`; without one, as many as `planning` says.

    The result has a `failure` as soon as the tolerance is seen to take more than `work` cells.
    """
    merged, backend = merge(plan(problem, planning), problem.values), Host(options.device)
    solver = Solver(merged.design, merged.values, backend, options.seed, tolerance, hints, work)
    return _solved(problem, merged, solver, options)


def fit_if_multimodal(
    problem: ModelProblem, planning: Planning, options: Options, tolerance: float
) -> WeightedResult | None:
    """As `fit_particles`; or None, at little cost, unless local latents have several modes."""
    merged, backend = merge(plan(problem, planning), problem.values), Host(options.device)
    solver = Solver(merged.design, merged.values, backend, options.seed, tolerance)
    return _solved(problem, merged, solver, options) if solver.needs_meshes() else None


def _solved(
    problem: ModelProblem, merged: Merged, solver: Solver, options: Options
) -> WeightedResult:
    def result_of(rows: WeightedRows) -> WeightedResult:
        arguments = unmerged(merged, rows), solver.backend, options.seed, solver.tolerance
        return WeightedResult(problem, merged.original, *arguments)

    with options.watch.stage("particles", solver.tolerance, result_of):
        result = result_of(solver.solve())
    result.modes_found = len(solver.modes)
    return result
