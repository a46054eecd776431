"""The chain Op in JAX: the reference recursions, in XLA's loop."""

from collections.abc import Callable, Sequence
from typing import Any

from aeppl_sigma.backend.shapes import sum_to
from aeppl_sigma.ops.chain.reference import Reference
from aeppl_sigma.ops.jax import jax_function

import jax
import jax.numpy as jnp


class JaxSolver(Reference):
    """The chain queries in JAX. A transition is evaluated inside the loop, one step at a time."""

    xp = jnp

    def compile(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Callable[..., list[Any]]:
        return jax_function(inputs, outputs)

    def loop(self, count: int, body: Callable[[Any, Any], Any], state: Any) -> Any:
        return jax.lax.fori_loop(0, count, body, state)

    def at(self, x: Any, t: Any, axis: int) -> Any:
        return jnp.asarray(x) if x.shape[axis] == 1 else jax.lax.dynamic_slice_in_dim(x, t, 1, axis)

    def add_at(self, x: Any, part: Any, t: Any, axis: int) -> Any:
        total = (self.at(x, t, axis) + sum_to(part, x.shape)).astype(x.dtype)
        return (
            total if x.shape[axis] == 1 else jax.lax.dynamic_update_slice_in_dim(x, total, t, axis)
        )

    def predictions(self, linked: Any, logs: Sequence[Any], messages: Any, middle: Any) -> Any:
        return messages
