"""One joint draw of summed-out variables for each of many draws of the parameters."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from aeppl_sigma.backend.graphs import float_dtype
from aeppl_sigma.backend.progress import progress
from aeppl_sigma.errors import ImpossibleEvidence, ModelError, TooLarge
from aeppl_sigma.inference.lattice.backends import Host
from aeppl_sigma.inference.lattice.core import Dependence
from aeppl_sigma.inference.lattice.draws import complete, draw_lattice
from aeppl_sigma.inference.lattice.lookups import Guarded
from aeppl_sigma.inference.lattice.planner import Design
from aeppl_sigma.inference.lattice.posterior import ModelPosterior
from aeppl_sigma.inference.lattice.solver import Solver, first_resolution
from aeppl_sigma.inference.methods import Loopy, Method, as_method, fixed_seed
from aeppl_sigma.inference.posterior import require_room_for_draws
from aeppl_sigma.inference.query import Query, as_input, as_mapping, input_values
from aeppl_sigma.model.reader import Source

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

    The keys of `given` are random variables, or symbolic inputs.
    """
    method, rng = as_method(method), np.random.default_rng(seed)
    if isinstance(method, Loopy):
        raise ModelError("Loopy propagation defines no joint law to draw from. Use Auto().")
    # A draw matters to the latents above it through its density, and otherwise only as a value.
    random = [key for key in given if key.owner and _has_latent_parents(key, given)]
    plain = [key for key in given if key.owner and key not in random]
    query = Query.of(variables, {**realized, **dict.fromkeys(random)}, potentials, plain, inputs)
    source = query.source
    count = len(next(iter(given.values()), ()))
    if not count:
        raise ModelError("There are no parameter draws to recover anything for.")
    first = {key: rows[0] for key, rows in given.items()}
    fixed = {**as_mapping(inputs, "inputs"), **{k: v for k, v in first.items() if k not in random}}
    values = input_values(source, [*realized.values(), *(first[key] for key in random)], fixed)
    sites = query.specialised(values).model.sites
    latents = [site.latent for site in sites if site.latent is not None]
    entries = sum(math.prod(latent.type.shape) for latent in latents)
    require_room_for_draws(count, entries + sum(np.size(row) for row in first.values()))
    keys = [*source.free, *source.observed]
    rows = {
        keys.index(key): np.stack(
            [as_input(source.inputs[keys.index(key)], row) for row in given[key]]
        )
        for key in given
        if key in keys
    }

    def values_at(draw: int) -> list[Any]:
        return [rows[i][draw, ...] if i in rows else value for i, value in enumerate(values)]

    values, seed = values_at(0), fixed_seed(rng)
    guarded = Guarded(source, query.specialised(values), values)
    results = guarded.run(partial(_all_at_once, guarded, variables, values_at, rows, method, seed))
    if results is not None:
        return results
    found = []
    with progress("draws", total=count) as advance:
        for draw, own in enumerate(map(values_at, range(count))):
            with _in_draw(draw):
                specialised = query.specialised(own)
                posterior = ModelPosterior(source, specialised, own, method, rng, "cpu", False)
            draws = posterior.sample(1, rng)
            found.append([draws[variable] for variable in variables])
            advance(1)
    return [np.concatenate(parts) for parts in zip(*found)]


@contextmanager
def _in_draw(draw: int) -> Iterator[None]:
    try:
        yield
    except (ModelError, ImpossibleEvidence) as error:
        raise type(error)(f"{error} This is in draw {draw}, counting through all chains.") from None


def _has_latent_parents(variable: Any, given: Collection[Any]) -> bool:
    others = [key for key in given if key is not variable and key.owner]
    return len(Source([variable], given=others).random) > 1


def _all_at_once(
    guarded: Guarded,
    variables: Sequence[Any],
    values_at: Any,
    rows: Mapping[int, np.ndarray],
    method: Method,
    seed: int,
) -> list[np.ndarray] | None:
    """With the draws as the rows of one lattice. None if each needs a lattice of its own."""
    specialised, values = guarded.specialised, guarded.values
    model, rng = specialised.model, np.random.default_rng([seed, 1])
    varying = [model.inputs[position] for position in rows]
    outputs = [model.translate(variable) for variable in variables]

    def design_at(draw: int) -> Design:
        with _in_draw(draw):
            resolution = first_resolution(method)
            return specialised.checked_plan(values_at(draw), method, resolution, varying)[0]

    try:
        design = design_at(0)
    except TooLarge:
        return None
    if design.shared or not varying:
        return None
    count = len(next(iter(rows.values())))
    guards = [guard for guard, _ in model.guards]
    if Dependence(varying)(*guards) and not all(map(model.holds_for, map(values_at, range(count)))):
        return None

    points = np.concatenate([x.reshape(count, -1) for x in rows.values()], 1).astype(float_dtype())
    # A parameter that is invalid in some states only would lose those states unnoticed.
    validity = specialised.plan(values, method, first_resolution(method), varying)[1]
    for draw in range(count):
        with _in_draw(draw):
            validity.check(values_at(draw))
    try:
        target = Solver(design, values, method, Host(), seed).lattice_for(points)
    except ImpossibleEvidence:
        # Invalid parameters look like impossible data, and have the more useful message.
        for draw in range(count):
            design_at(draw)
        raise
    for chunk in target.chunks(count):
        faults = validity.faults_on(target, target.with_proposals(points[chunk]))
        for row in np.flatnonzero(np.any(list(faults.values()), 0)):
            with _in_draw(draw := chunk.start + row):
                validity.check_faults(values_at(draw), [c for c in faults if faults[c][row]])
    draws = draw_lattice(target, points, np.arange(count), rng)
    draws = complete(design.core, specialised.forward, values, draws, count, rng)
    require_room_for_draws(count, sum(math.prod(model.examples.shape(x)) for x in outputs))
    results = specialised.forward.evaluate(values, draws, outputs)
    return [np.broadcast_to(x, (count, *x.shape[1:])).copy() for x in results]
