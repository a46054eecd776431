"""What the Gaussian and Kalman Ops need in their JAX forms."""

from collections.abc import Callable
from typing import Any

from aeppl_sigma.ops.linalg import Arrays

import jax
import jax.numpy as jnp


class JaxArrays(Arrays):
    """The operations of `Arrays`, as JAX has them."""

    xp = jnp

    def put(self, target: Any, index: Any, values: Any) -> Any:
        return target.at[index].set(values)

    def sum_at(self, size: int, index: Any, values: Any) -> Any:
        return jax.ops.segment_sum(values, index, size)

    def loop(self, count: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
        return jax.lax.fori_loop(0, count, step, state) if count else state

    def map_columns(self, function: Callable, a: Any, b: Any, chunk: int, summed: bool) -> Any:
        if a.shape[1] == 1:
            return function(a, b)
        return jax.lax.map(
            lambda pair: function(pair[0][:, None], pair[1][:, None])[:, 0],
            (a.T, b.T),
            batch_size=min(a.shape[1], chunk),
        ).T

    def stop_gradient(self, x: Any) -> Any:
        return jax.lax.stop_gradient(x)

    def cholesky_where(self, cov: Any, usable: Any, identity: Any) -> tuple[Any, Any]:
        # Factored twice, so that a matrix that fails sends no NaN into `jax.grad`.
        trial = jnp.linalg.cholesky(jax.lax.stop_gradient(cov))
        usable = usable & jnp.isfinite(trial).all(axis=(-2, -1))
        return usable, jnp.linalg.cholesky(jnp.where(usable[..., None, None], cov, identity))

    def invert_lower(self, roots: Any) -> Any:
        identity = jnp.broadcast_to(jnp.eye(roots.shape[-1], dtype=roots.dtype), roots.shape)
        return jax.scipy.linalg.solve_triangular(roots, identity, lower=True)


JAX = JaxArrays()


def with_gradient(function: Callable, gradient: Callable) -> Callable:
    """`function`, for which ``gradient(*inputs, weights)`` lists the gradient in each input."""
    result = jax.custom_vjp(function)
    result.defvjp(
        lambda *inputs: (function(*inputs), inputs),
        lambda inputs, weights: tuple(gradient(*inputs, weights)),
    )
    return result
