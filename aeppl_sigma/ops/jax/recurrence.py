"""`Recurrence` as ``lax.scan``."""

from typing import Any

from aeppl_sigma.backend.numpy_ops import NodeFunction
from aeppl_sigma.ops.jax import jax_function
from aeppl_sigma.ops.recurrence import Recurrence

import jax
import jax.numpy as jnp


def recurrence(op: Recurrence) -> NodeFunction:
    """The function that JAX traces for a node of `op`."""
    step, count = jax_function([*op.carries, *op.operands], op.updates), len(op.carries)

    def run(*values: Any) -> Any:
        def advance(carries: Any, t: Any) -> Any:
            rows = [jnp.asarray(x)[t % len(x)] for x in values[count:]]
            new = [
                jnp.broadcast_to(x, c.shape).astype(c.dtype)
                for x, c in zip(step(*carries, *rows), carries)
            ]
            return new, [None if last else x for x, last in zip(new, op.last_only)]

        starts = [jnp.asarray(x, carry.dtype) for x, carry in zip(values, op.carries)]
        ends, paths = jax.lax.scan(advance, starts, jnp.arange(op.length))
        outputs = [end[None] if path is None else path for end, path in zip(ends, paths)]
        return outputs if count > 1 else outputs[0]

    return run
