"""One joint draw of summed-out variables for each of many draws of the parameters."""

from collections.abc import Mapping, Sequence
from typing import Any

from aeppl_sigma.backend.graphs import float_dtype
from aeppl_sigma.backend.progress import progress
from aeppl_sigma.errors import ModelError, TooLarge
from aeppl_sigma.inference.lattice.backends import Host
from aeppl_sigma.inference.lattice.core import Dependence
from aeppl_sigma.inference.lattice.draws import complete, draw_lattice
from aeppl_sigma.inference.lattice.posterior import ModelPosterior
from aeppl_sigma.inference.lattice.solver import Solver, first_resolution
from aeppl_sigma.inference.methods import Loopy, Method, as_method
from aeppl_sigma.inference.query import Query, as_input, as_mapping, input_values

import numpy as np


def draw_given(
    variables: Sequence[Any],
    realized: Mapping[Any, Any],
    given: Mapping[Any, np.ndarray],
    seed: Any = None,
    potentials: Sequence[Any] = (),
    method: Method | None = None,
    inputs: Mapping[Any, Any] | None = None,
) -> list[np.ndarray]:
    """For each of `variables`, one draw for each row of the arrays in `given`.

    Random keys of `given` count as observed, and the others as symbolic inputs.
    """
    method, rng = as_method(method), np.random.default_rng(seed)
    if isinstance(method, Loopy):
        raise ModelError("Loopy propagation defines no joint law to draw from. Use Auto().")
    random = [key for key in given if key.owner is not None]
    query = Query.of(variables, [*realized, *random], potentials)
    source = query.source
    first = {key: rows[0] for key, rows in given.items()}
    fixed = {**as_mapping(inputs, "inputs"), **{k: v for k, v in first.items() if k not in random}}
    values = input_values(source, [*realized.values(), *(first[key] for key in random)], fixed)
    keys = [*source.free, *source.observed]
    rows = {
        keys.index(key): np.stack(
            [as_input(source.inputs[keys.index(key)], row) for row in given[key]]
        )
        for key in given
        if key in keys
    }
    count = len(next(iter(given.values())))

    def values_at(draw: int) -> list[Any]:
        return [rows[i][draw, ...] if i in rows else value for i, value in enumerate(values)]

    results = _all_at_once(query, variables, values_at, rows, count, method, rng)
    if results is not None:
        return results
    found = []
    with progress("draws", total=count) as advance:
        for own in map(values_at, range(count)):
            posterior = ModelPosterior(
                source, query.specialised(own), own, method, rng, "cpu", False
            )
            draws = posterior.sample(1, rng)
            found.append([draws[variable] for variable in variables])
            advance(1)
    return [np.concatenate(parts) for parts in zip(*found)]


def _all_at_once(
    query: Query,
    variables: Sequence[Any],
    values_at: Any,
    rows: Mapping[int, np.ndarray],
    count: int,
    method: Method,
    rng: np.random.Generator,
) -> list[np.ndarray] | None:
    """With the draws as the rows of one lattice. None if each needs a lattice of its own."""
    values = values_at(0)
    specialised = query.specialised(values)
    model = specialised.model
    varying = [model.inputs[position] for position in rows]
    outputs = [model.translate(variable) for variable in variables]
    try:
        design = specialised.checked_design(values, method, first_resolution(method), varying)
    except TooLarge:
        return None
    guarded = Dependence(varying)(*(guard for guard, _ in model.guards))
    if design.shared or not varying:
        return None
    if guarded and not all(model.holds_for(values_at(draw)) for draw in range(count)):
        return None
    validity = specialised.plan(values, method, first_resolution(method), varying)[1]
    for draw in range(count):
        validity.check_states(values_at(draw))

    points = np.concatenate([x.reshape(count, -1) for x in rows.values()], 1).astype(float_dtype())
    target = Solver(design, values, method, Host(), rng).lattice_for(points)
    draws = draw_lattice(target, points, np.arange(count), rng)
    draws = complete(design.core, specialised.forward, values, draws, count, rng)
    results = specialised.forward.evaluate(values, draws, outputs)
    return [np.broadcast_to(x, (count, *x.shape[1:])).copy() for x in results]
