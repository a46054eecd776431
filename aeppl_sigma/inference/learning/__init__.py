"""Learning the tables of a Bayesian network from cases, by counting and by EM."""

import math
import numbers
from typing import Any

from aeppl_sigma.errors import NotConverged
from aeppl_sigma.graph import FactorGraph
from aeppl_sigma.graph.conditionals import FitReport
from aeppl_sigma.inference.learning.cases import Cases
from aeppl_sigma.inference.learning.em import Run, best_run
from aeppl_sigma.inference.method import fixed_seed, is_positive, require
from aeppl_sigma.inference.problem.observed import GAP, read_realized
from aeppl_sigma.ops import check_device

import numpy as np


def fit(
    graph: FactorGraph,
    frame: Any,
    prior: float,
    tolerance: float,
    iterations: int,
    seed: Any,
    device: str,
) -> FactorGraph:
    """See `FactorGraph.fit`."""
    holds = isinstance(prior, numbers.Real) and 0 <= float(prior) < math.inf
    require(holds, "prior", "a finite number that is not negative", prior)
    require(is_positive(tolerance), "tolerance", "positive", tolerance)
    holds = isinstance(iterations, numbers.Integral) and iterations > 0
    require(holds, "iterations", "a positive whole number", iterations)
    check_device(device)
    conditionals = graph.conditionals()
    observed = read_realized(graph.variables, frame)
    number = {name: v for v, name in enumerate(conditionals)}
    states = np.full((len(observed.states), len(number)), GAP, order="F")
    states[:, [number[name] for name in observed.names]] = observed.states
    scopes = [[number[v] for v in (*c.parents, c.child)] for c in conditionals.values()]
    cases = Cases([graph.variables[name].size for name in number], scopes, states, device)

    probs = cases.normalised(cases.complete + prior)
    run = Run(probs, math.nan, 0.0)
    if cases.parts:
        own, rng = conditionals.values(), np.random.default_rng(fixed_seed(seed))
        given = [c.probs() if c.is_constant else np.ones(c.factor.sizes) for c in own]
        run = best_run(cases, given, prior, tolerance, iterations, rng)
    tables = zip(conditionals.values(), cases.tables(run.probs))
    fitted = graph.with_factors(conditional.with_probs(table) for conditional, table in tables)
    converged = run.change <= tolerance
    fitted.fit_report = FitReport(converged, run.iterations, float(cases.objective(run.probs, 0)))
    if not converged:
        raise NotConverged(
            f"EM did not converge in {iterations} iterations: the last moved the tables by "
            f"{run.change:.2g} nats, and the tolerance is {tolerance:g}. Raise `iterations`, "
            "`tolerance` or `prior`. `.posterior` holds the network so far.",
            fitted,
        )
    return fitted
