"""Loopy sweeps in JAX: one loop on the device."""

from typing import Any

from aeppl_sigma.ops.loopy import MAX_SWEEPS, ArraySweep, Schedule

import jax
import jax.numpy as jnp


def loopy_sweeps(schedule: Schedule, maximise: bool, *inputs: Any) -> tuple[Any, ...]:
    """The JAX form of `LoopySweeps`."""
    prior, tables, memories, damping, epsilon, limit = map(jnp.asarray, inputs)
    sweep = ArraySweep(schedule, maximise, jnp, jax.ops.segment_sum, jax.ops.segment_max)

    def unsettled(state: tuple[Any, ...]) -> Any:
        number, _, residuals = state
        settled = (number > 0) & (residuals[number - 1] <= epsilon)
        return (number < jnp.minimum(limit, MAX_SWEEPS)) & ~settled

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        number, memories, residuals = state
        memories, residual = sweep.step(prior, tables, memories, damping)
        return number + 1, memories, residuals.at[number].set(residual)

    start = 0, memories, jnp.full(MAX_SWEEPS, jnp.nan, prior.dtype)
    _, memories, residuals = jax.lax.while_loop(unsettled, advance, start)
    log_partition = sweep.log_partition(prior, tables, memories)
    return memories, sweep.totals(prior, memories), residuals, log_partition
