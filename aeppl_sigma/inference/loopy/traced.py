"""The Bethe estimate and its gradient under JAX: every row, to rest, in one loop on the device."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from aeppl_sigma.graph import Factor
from aeppl_sigma.inference.loopy.packing import Packing, Weights
from aeppl_sigma.inference.loopy.propagation import PROGRESS, Pace
from aeppl_sigma.ops.arrays_jax import JAX
from aeppl_sigma.ops.jax.tracing import unfolded
from aeppl_sigma.ops.loopy import ArraySweep

import jax
import jax.numpy as jnp
import numpy as np


def _positions(packing: Packing, factors: Iterable[Factor]) -> Iterator[np.ndarray]:
    """Where each factor's values lie in the prior, the tables and the constant, end to end."""
    last = packing.n_cells + packing.schedule.n_table_cells
    tables = packing.schedule.tables(np.arange(packing.n_cells, last))
    for factor in factors:
        if factor in packing.places:
            group, rows = packing.places[factor]
            yield tables[group][rows]
        elif len(factor.slots) == 1:
            yield packing.cells_of(factor.slots[0])
        else:
            yield np.full((factor.count, *factor.sizes), last)


def _settle(sweep: ArraySweep, pace: Pace, prior: Any, tables: Any) -> tuple[Any, Any]:
    """The memories at the end of a run, and whether they can be trusted."""

    def unsettled(state: tuple[Any, ...]) -> Any:
        _, number, best, _ = state
        return (number < pace.sweeps) & (best > pace.epsilon)

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        memories, number, best, before = state
        memories, residual = sweep.step(prior, tables, memories, pace.damping)
        best = jnp.minimum(best, residual)
        again = pace.to_rest & (number + 1 == pace.sweeps) & (best < PROGRESS * before)
        return memories, jnp.where(again, 0, number + 1), best, jnp.where(again, best, before)

    unknown = jnp.array(np.inf, prior.dtype)
    start = jnp.zeros(sweep.schedule.n_memories, prior.dtype), 0, unknown, unknown
    memories, _, best, _ = jax.lax.while_loop(unsettled, advance, start)
    return memories, (best <= pace.epsilon) | (not pace.to_rest)


def traced_estimate(
    packing: Packing, pace: Pace, fixed: Weights, observed: Any, tables: Mapping[Factor, Any]
) -> tuple[Any, list[Any]]:
    """The estimate for each row, and the beliefs of `tables`. NaN where there is no convergence.

    `tables` has the log values of some factors, and `fixed` those of the others.
    `observed` holds a state, or -1, for each row and variable.
    """
    sweep = ArraySweep(packing.schedule, False, JAX)
    positions = list(_positions(packing, tables))
    owners = packing.schedule.owners
    own_states = np.arange(packing.n_cells) - packing.schedule.starts[owners]
    base = np.concatenate([fixed.prior, fixed.tables, [fixed.constant]]).astype(packing.dtype)

    def one_row(observed: Any, values: Sequence[Any]) -> tuple[Any, list[Any]]:
        flat = jnp.asarray(base)
        for where, value in zip(positions, values):
            flat = flat.at[where].add(value)
        ruled_out = (observed[owners] >= 0) & (observed[owners] != own_states)
        prior = jnp.where(ruled_out, -np.inf, flat[: packing.n_cells])
        top = JAX.max_at(packing.n_variables, owners, prior)
        top = jnp.where(top > -np.inf, top, 0)
        prior, weights = prior - top[owners], flat[packing.n_cells : -1]
        memories, trusted = _settle(sweep, pace, prior, weights)

        estimate, of_tables = jax.value_and_grad(sweep.log_partition, 1)(prior, weights, memories)
        estimate += top.sum() + flat[-1]
        totals = sweep.totals(prior, memories)
        of_cells = jnp.exp(totals - sweep.log_normalisers(totals)[owners])
        beliefs = jnp.concatenate([of_cells, of_tables, jnp.ones(1, flat.dtype)])
        impossible = estimate == -np.inf
        valid = (trusted | impossible) & (flat < np.inf).all()
        beliefs = jnp.where(valid, jnp.where(impossible, 0, beliefs), np.nan)
        return jnp.where(valid, estimate, np.nan), [beliefs[where] for where in positions]

    return jax.vmap(one_row, (0, None))(unfolded(observed), list(map(unfolded, tables.values())))
