"""The engine: fit the approximation, then correct it by weights or else by chains."""

import math
from collections.abc import Callable
from functools import cached_property, partial

from aeppl_sigma.inference.density.backends import Host
from aeppl_sigma.inference.density.coordinates import latent_shape
from aeppl_sigma.inference.estimates.result import WeightedResult
from aeppl_sigma.inference.estimates.weighted import WeightedRows, judged
from aeppl_sigma.inference.gaussian.approximation import approximate, gaussian_design
from aeppl_sigma.inference.gaussian.chains import Chains, log_evidence, usual_work
from aeppl_sigma.inference.gaussian.importance import MAX_ENTRIES, importance_sample, spread_of
from aeppl_sigma.inference.memory import require_room_for_rows
from aeppl_sigma.inference.method import Options
from aeppl_sigma.inference.problem import ModelProblem

import numpy as np

_MAX_MISFIT = 0.08
"""About the variance that each effect may add to the log weights."""

_MAX_FAR_HEIGHT = 1e-3
"""A tail that stays higher holds several percent of its effect's variance beyond all draws."""


class GaussianResult(WeightedResult):
    """Weighted draws from Gaussian messages, or those of chains with an `annealed` evidence."""

    rows = "weighted draws from Gaussian messages"
    annealed: Callable[[], tuple[float, float]] | None = None

    @cached_property
    def evidence(self) -> tuple[float, float]:
        with np.errstate(all="ignore"):
            return self.annealed() if self.annealed else self.expectations.weighted.evidence


def fit_gaussian(
    problem: ModelProblem,
    options: Options,
    tolerance: float,
    work: float,
    memory: int | None = None,
) -> WeightedResult | None:
    """The posterior of a latent Gaussian model to `tolerance`, within about `work` cells.

    It is None for a model of another kind. If that work will not do, it soon has a `failure`.
    """
    backend, rng = Host(options.device), np.random.default_rng(options.seed)
    design = gaussian_design(problem, memory)
    chains: Chains | None = None
    entries = sum(math.prod(latent_shape(site)) for site in design.global_sites)
    if 2.5 * entries / tolerance**2 > MAX_ENTRIES:
        return None
    require_room_for_rows(entries, tolerance, memory)

    def result_of(rows: WeightedRows) -> WeightedResult:
        rows = judged(rows, tolerance)
        result = GaussianResult(problem, design, rows, backend, options.seed, tolerance)
        if chains and rows.efficiency < 1:
            result.rows = "draws of chains that Gaussian messages guide"
            own = chains.approximation, chains.steps, chains.moves, options.seed
            result.annealed, result.is_annealed = partial(log_evidence, *own), True
        return result

    with options.watch.stage("Gaussian messages", tolerance, result_of), np.errstate(all="ignore"):
        if not (found := approximate(problem, backend, rng, work, memory)):
            return None
        usual = usual_work(found.marginal, tolerance)
        weighted = importance_sample(found, tolerance, usual / 2, rng)
        if weighted is None or weighted.failure:
            # Many small misfits are no obstacle to the chains, but a few large ones are.
            if weighted and not spread_of(weighted) ** 2 < _MAX_MISFIT * entries:
                return None
            # Other chains lack this geometry, and need ever longer trajectories for more effects.
            work *= max(entries / 100, 1) ** 0.5
            if usual > work:
                return None
            chains = Chains(found, rng)
            chains.warm_up()
            weighted = chains.sample(tolerance, work)
        marginal = chains.marginal if chains else found.marginal
        rows = weighted.particles.points, weighted.log_weights
        if not marginal.is_resolved(*rows) or marginal.far_height(*rows) > _MAX_FAR_HEIGHT:
            return None
    return result_of(weighted)
