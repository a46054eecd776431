"""The method that passes expected statistics and natural parameters."""

from contextlib import suppress
from dataclasses import dataclass, replace

from aeppl_sigma.backend.building import building
from aeppl_sigma.backend.progress import Progress
from aeppl_sigma.backend.resources import memory_limit
from aeppl_sigma.errors import ImpossibleEvidence, ModelError, TooLarge
from aeppl_sigma.inference.approximate.result import ApproximateResult, Report
from aeppl_sigma.inference.approximate.sweeps import Sweeping, Sweeps
from aeppl_sigma.inference.density.backends import Host
from aeppl_sigma.inference.density.loops import mapped
from aeppl_sigma.inference.ep.graph import solve_graph
from aeppl_sigma.inference.exact import Exact
from aeppl_sigma.inference.method import Options
from aeppl_sigma.inference.problem import Problem, TableProblem
from aeppl_sigma.inference.results.result import Result
from aeppl_sigma.inference.vmp.ascent import Point, Run, Schedule, race
from aeppl_sigma.inference.vmp.beliefs import Fit
from aeppl_sigma.inference.vmp.bound import Bound

import numpy as np

_STARTS, _CELLS_OF_STARTS = 12, 4e6
"""The most starts, and the cells that one sweep of them all may visit."""

_LEAD = 100
"""A fresh start displaces an earlier fit if it wins by 1, plus so many sweeps' least gain."""

_GRAPH_STARTS, _MOST_SWEEPS = 4, 20_000


@dataclass(frozen=True)
class VMP(Sweeping):
    """Variational message passing, for conjugate-exponential models. Its error is unknown.

    It fits a product of independent beliefs to one mode of the posterior, and `log_evidence` is
    the lower bound that they reach. No sweep lowers it.

    Parameters
    ----------
    damping : float
        The share of its old natural parameters that a belief keeps in each sweep, in [0, 1).
        Convergence needs none.
    epsilon : float
        Sweeps end when they raise the bound by less than this for each natural parameter.
    sweeps : int, optional
        Run exactly this many sweeps, and do not raise `NotConverged`.
    memory : int, optional
        The bytes that a plan may use.

    Examples
    --------
    >>> import aeppl_sigma as sg, aesara.tensor as at
    >>> srng = at.random.RandomStream(0)
    >>> centre = srng.normal(0, 10, size=2, name="centre")
    >>> precision = srng.gamma(1, 1, name="precision")
    >>> label = srng.bernoulli(0.5, size=4, name="label")
    >>> y = srng.normal(centre[label], precision**-0.5)
    >>> post = sg.infer(realized={y: [-5.1, -4.9, 4.9, 5.1]}, method=VMP(), seed=0)
    >>> np.sort(post[centre].mean).round(1)
    array([-5.,  5.])
    """

    damping: float = 0.0

    def solve(self, problem: Problem, options: Options) -> Result:
        if isinstance(problem, TableProblem):
            return self._solve_graph(problem, options)
        with building():
            bound = Bound(problem.model.draft(problem.values), memory_limit(self.memory))
            schedule = Schedule(bound, problem.values)
        point, sweeps = self._best(schedule, options)
        fit = Fit(schedule, point)
        memory = max(bound.elimination.bytes_per_row, 8 * bound.cells)
        report = Report(sweeps, float(point.bound), fit.links, bound.cells, memory)
        return ApproximateResult(problem, fit.beliefs(), report, options.seed, self.memory)

    def _solve_graph(self, problem: TableProblem, options: Options) -> Result:
        """The best fit by the rules of the graph's nodes. They send at once, so need damping."""
        tables, fits = problem.tables, []
        if not tables.has_families and all(factor.node is None for factor in tables.factors):
            # Finite latents stay joint, which here leaves no approximation.
            with suppress(TooLarge):
                return Exact(memory=self.memory).solve(problem, options)
        method = replace(self, damping=self.damping or 0.5)
        has_modes = not all(variable.family for variable in tables.variables.values())
        for start in range(_GRAPH_STARTS if has_modes else 1):
            fits.append(
                solve_graph(problem, method, Options(options.seed + start, options.device), True)
            )
        return max(fits, key=lambda fit: (not fit.failure, fit.log_evidence))

    def _best(self, schedule: Schedule, options: Options) -> tuple[Point, Sweeps]:
        """The best of several runs, and how it went."""
        bound, rng = schedule.bound, np.random.default_rng(options.seed)
        has_modes = bound.groups and (bound.blocks or any(g.is_multiplied for g in bound.groups))
        fewest = 4 if bound.features.keys() - bound.pairs.keys() else 2
        count = (
            int(np.clip(_CELLS_OF_STARTS / (bound.cells + 1), fewest, _STARTS)) if has_modes else 1
        )
        size = max(sum(np.prod(group.eta.type.shape) for group in bound.groups), 1)
        least, most = self.epsilon * size, _MOST_SWEEPS if self.sweeps is None else self.sweeps
        with np.errstate(all="ignore"), Progress("sweeps") as progress:
            points = [schedule.start(number, rng) for number in range(count)]
            if has_modes and options.earlier is not None:  # components should keep their numbers
                earlier = {s.name: b.message(s) for b in options.earlier.beliefs for s in b.sites}
                points.append(schedule.resume(earlier, rng))
            leads = (np.arange(len(points)) >= count) * (1 + _LEAD * least)
            runs = (
                Run(x, np.full(most + 1, x.bound), x.naturals, 1.0 - self.damping) for x in points
            )
            stack = mapped(lambda *parts: np.stack(parts), *runs)
            limit = least if self.sweeps is None else -np.inf
            host = Host(options.device)
            best = host.run_on((), lambda: race(schedule, stack, leads, limit, progress))
        if all(point.bound == -np.inf for point in points):
            raise ImpossibleEvidence("The data have probability zero: VMP finds no possible state.")
        if not np.isfinite(best.point.bound):
            raise ModelError(
                "A belief of VMP is improper, or beyond the range of floats. Check that the priors "
                "are proper and that no concentration or shape is tiny, or use Auto()."
            )
        gains, failure = best.gain(np.arange(best.sweeps + 1)), None
        if gains[-1] > least and self.sweeps is None:
            failure = (
                f"VMP did not converge: after {_MOST_SWEEPS} sweeps, each raises the bound by "
                f"{gains[-1]:.3g}. Raise `epsilon`, or accept a fixed number with VMP(sweeps=n)."
            )
        return best.point, Sweeps(gains[1:] / size, self.epsilon, bool(gains[-1] <= least), failure)
