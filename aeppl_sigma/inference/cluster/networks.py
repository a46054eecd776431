"""Shares out the rows of a network's evidence."""

from functools import partial
from typing import Any

from aeppl_sigma.inference.exact.grouped import Pattern
from aeppl_sigma.inference.exact.result import ExactTables, solve_tables
from aeppl_sigma.inference.exact.strategies import Plans
from aeppl_sigma.inference.memory import require_room
from aeppl_sigma.inference.method import Options
from aeppl_sigma.inference.problem import TableProblem
from aeppl_sigma.inference.sharing import PIECES, Workers

import numpy as np


def solve_rows(problem: TableProblem, memory: Any, options: Options, workers: Workers) -> Any:
    """As `solve_tables`, with a piece of the rows in each task."""
    tables, (names, gaps, rows, states) = problem.tables, problem.observed
    require_room("The marginals of these rows", len(states) * tables.n_states, memory)
    values = {factor: problem.values[factor] for factor in tables.symbolic}
    common = problem._replace(values=values, inputs=None, labels=None), memory, options.device
    size = -(-len(states) // PIECES)
    tasks: Any = ((partial(list, [slice(i, i + size)]),) for i in range(0, len(states), size))
    totals, probs = map(np.concatenate, zip(*workers.map(_marginals, [common], tasks)))
    plans = tables.memo(Plans, lambda: Plans(tables))
    pattern = Pattern(names, gaps, rows, memory, options.device)
    (result := ExactTables(problem, plans, pattern, totals, probs)).require_possible()
    return result


def _marginals(common: Any, rows: slice) -> tuple[np.ndarray, np.ndarray]:
    problem, memory, device = common
    result = solve_tables(problem.rows(rows), memory, Options(0, device))
    return result.log_partition, result._probs
