"""The root of a sparse system and its substitutions, in a program whose size does not grow.

A ragged tree, as of a map, has hundreds of shapes of fronts, and XLA takes minutes to compile a
step for each. Here fronts are padded to a few shapes, and one loop runs through all the rounds.
"""

from collections.abc import Callable
from typing import Any

from aeppl_sigma.ops.gaussian.plan import offsets
from aeppl_sigma.ops.gaussian.reference import Staged
from aeppl_sigma.ops.linalg import triangularize

import numpy as np


def pivot_rows(staged: Staged, cells: Any, fixed: Any, varying: Any, _: Any) -> Any:
    """These `cells` of the triangles, which hold only the pivots' rows. The batch is last."""
    arrays, plan, size = staged.arrays, staged.plan, staged.size
    values = fixed[: len(plan.rows.factors), None] * varying[plan.rows.factors]
    # It holds the rows, the triangles, a zero for padding to read, and a cell for it to write.
    store = arrays.sum_at(size + int(plan.fronts.factor_starts[-1]) + 2, staged.entries, values)

    def indices(stage: Any) -> list[Any]:
        targets = size + stage.triangles
        targets[:, stage.pivots :, stage.pivots :] = stage.passed
        return [(stage.inputs, len(store) - 2), (targets, len(store) - 1)]

    def step(store: Any, inputs: Any, targets: Any) -> Any:
        return arrays.put(store, targets, triangularize(arrays, store[inputs], targets.shape[1])[0])

    return _swept(staged, indices, step, store, True)[size:][cells]


def substitute(staged: Staged, transposed: bool, roots: Any, x: Any) -> Any:
    """As the native kernel's ``substitute``."""
    arrays, xp, plan, (count, cells) = staged.arrays, staged.xp, staged.plan, roots.shape
    places = np.full(plan.fronts.factor_starts[-1], cells)
    places[plan.root[0]] = np.arange(cells)
    roots = xp.pad(roots, ((0, 0), (0, 1)))
    # After the unknowns come the constant, and a cell for padding to write.
    x = xp.pad(
        x.reshape(count, -1, plan.n).swapaxes(1, 2), ((0, 0), (0, 2), (0, 0)), constant_values=1
    )

    def indices(stage: Any) -> list[Any]:
        own, rows = stage.columns[:, : stage.pivots], places[stage.triangles[:, : stage.pivots]]
        return [(rows, cells), (stage.columns, plan.n), (own, plan.n + 1)]

    def step(x: Any, rows: Any, columns: Any, pivots: Any) -> Any:
        r, height, is_pivot = roots[:, rows], pivots.shape[1], pivots < plan.n
        square = xp.where(is_pivot[:, None], r[..., :height], np.eye(height))
        given = xp.where(is_pivot[..., None], x[:, pivots], 0)
        r = r * (columns[:, None] != pivots[..., None]).all(1, keepdims=True)
        if transposed:
            own = arrays.solve_triangular(square.swapaxes(2, 3), given)
            sent = (r.swapaxes(2, 3) @ own).reshape(count, columns.size, -1).swapaxes(0, 1)
            sent = arrays.sum_at(plan.n + 2, columns.ravel(), sent.reshape(columns.size, -1))
            x = x - sent.reshape(plan.n + 2, count, -1).swapaxes(0, 1)
        else:
            own = arrays.solve_triangular(square, given - r @ x[:, columns], lower=False)
        return arrays.put(x, np.s_[:, pivots], own)

    return _swept(staged, indices, step, x, transposed)[:, :-2].swapaxes(1, 2).reshape(-1, plan.n)


def _swept(staged: Staged, indices: Callable, step: Callable, state: Any, upwards: bool) -> Any:
    """`state` after ``step(state, *indices)`` for all fronts, a chunk of one round at a time.

    ``indices(stage)`` gives arrays with a row for each front, each with the value that pads it.
    """
    arrays, xp, rounds, kinds = staged.arrays, staged.xp, staged.plan.rounds, dict[Any, list]()
    for stage in staged.stages[:-1]:
        _, load, width = stage.inputs.shape
        kinds.setdefault(((width - 1).bit_length(), (load // width).bit_length() // 4), []).append(
            stage
        )

    def sweep_of(stages: list[Any]) -> Callable[[Any, Any], Any]:
        starts = np.searchsorted(np.sort(np.concatenate([x.fronts for x in stages])), rounds)
        chunk = np.arange(-(-starts[-1] // np.count_nonzero(np.diff(starts))))
        tables = [arrays.indices(_stacked(own)) for own in zip(*map(indices, stages))]

        def sweep(i: Any, state: Any) -> Any:
            first, end = xp.asarray(starts)[i], xp.asarray(starts)[i + 1]

            def advance(carry: Any) -> Any:
                fronts = xp.where((own := carry[0] + chunk) < end, own, starts[-1])
                return own[-1] + 1, step(carry[1], *(x[fronts] for x in tables))

            return arrays.loop_while(lambda carry: carry[0] < end, advance, (first, state))[1]

        return sweep

    def turn(i: Any, state: Any) -> Any:
        for sweep in sweeps:
            state = sweep(i if upwards else len(rounds) - 3 - i, state)
        return state

    sweeps = list(map(sweep_of, kinds.values()))
    return arrays.loop(len(rounds) - 2, turn, state)


def _stacked(parts: Any) -> np.ndarray:
    """Pairs of an array and a filler as one padded array, which ends in a row of the filler."""
    starts = offsets(np.array([len(x) for x, _ in parts]))
    found = np.full((starts[-1] + 1, *np.max([x.shape[1:] for x, _ in parts], 0)), parts[0][1])
    for start, (x, _) in zip(starts, parts):
        found[start:][tuple(map(slice, x.shape))] = x
    return found
