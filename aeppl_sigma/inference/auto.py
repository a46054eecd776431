"""The default method: a policy over the engines."""

from dataclasses import dataclass
from functools import cached_property

from aeppl_sigma.inference.density.planner import Planning, plan
from aeppl_sigma.inference.exact import Exact, sum_out
from aeppl_sigma.inference.method import Method, Options, Quadrature, is_positive, require
from aeppl_sigma.inference.particles import fit_particles
from aeppl_sigma.inference.problem import ModelProblem, Problem, Tables
from aeppl_sigma.inference.problem.observed import Observed
from aeppl_sigma.inference.results.result import Result

from aesara.tensor.var import TensorVariable


@dataclass(frozen=True)
class Auto(Method):
    """Exact wherever possible, and a particle lattice for the rest, refined to `tolerance`.

    Parameters
    ----------
    tolerance : float
        The largest `mcse` as a share of each variable's sd, and the largest `log_evidence_se`.
    memory : int, optional
        The bytes that a plan may use.
    """

    tolerance: float = 0.03

    def __post_init__(self) -> None:
        super().__post_init__()
        require(is_positive(self.tolerance), "tolerance", "positive", self.tolerance)

    def solve(self, problem: Problem, options: Options) -> Result:
        if isinstance(problem, ModelProblem) and plan(problem, self.planning).core.continuous:
            return fit_particles(problem, self.planning, options, self.tolerance)
        return sum_out(problem, self, options)

    @cached_property
    def planning(self) -> Planning:
        return Planning(self.memory, "split", particles=16, chain_factor=2, thinned=True)

    @property
    def quadrature(self) -> Quadrature:
        return Quadrature(self.planning._replace(particles=32), self.tolerance)

    def log_partition(self, tables: Tables, observed: Observed) -> TensorVariable:
        return Exact(memory=self.memory).log_partition(tables, observed)


_DEFAULT = Auto()


def as_method(method: Method | None) -> Method:
    """`method`, checked, or the default."""
    if method is None:
        return _DEFAULT
    expected = "Auto(), Exact(), Lattice(...) or Loopy(...)"
    require(isinstance(method, Method), "method", expected, method)
    return method
