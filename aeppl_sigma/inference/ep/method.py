"""The method that replaces each factor by messages with the same effect on the moments."""

from dataclasses import dataclass

from aeppl_sigma.inference.approximate.sweeps import Sweeping
from aeppl_sigma.inference.density.core import Core
from aeppl_sigma.inference.ep.graph import solve_graph
from aeppl_sigma.inference.ep.model import solve_model
from aeppl_sigma.inference.loopy import Loopy
from aeppl_sigma.inference.method import Options
from aeppl_sigma.inference.problem import Problem, TableProblem
from aeppl_sigma.inference.results.result import Result


@dataclass(frozen=True)
class EP(Sweeping):
    """Expectation propagation: a fast approximation of unknown error, for very large models.

    It takes continuous latents under factors of a linear predictor, beside finite latents and
    unknown scales. Errors are NaN, and `log_evidence` is its estimate.

    Parameters
    ----------
    damping : float
        The share of its old message that a link keeps in each sweep, in [0, 1).
    epsilon : float
        A link is new while it would move a belief by more than so many sds.
    sweeps : int, optional
        Run exactly this many sweeps, and do not raise `NotConverged`.
    memory : int, optional
        The bytes that a plan may use.

    Examples
    --------
    >>> import aeppl_sigma as sg, aesara.tensor as at
    >>> srng = at.random.RandomStream(0)
    >>> skill = srng.normal(0, 1, size=3, name="skill")
    >>> won = srng.normal(skill[[0, 0, 1]], 1) > srng.normal(skill[[1, 2, 2]], 1)
    >>> sg.infer(realized={won: [1, 1, 1]}, method=sg.EP())[skill].mean.round(1) + 0
    array([ 0.7,  0. , -0.7])
    """

    def solve(self, problem: Problem, options: Options) -> Result:
        if isinstance(problem, TableProblem):
            if problem.tables.has_families:
                return solve_graph(problem, self, options)
        elif Core(problem.model, closed_forms=False).continuous:
            return solve_model(problem, self, options)
        # On finite variables alone, moment matching loses nothing: EP is belief propagation.
        loopy = Loopy(self.damping, self.epsilon, self.sweeps, memory=self.memory)
        return loopy.solve(problem, options)
