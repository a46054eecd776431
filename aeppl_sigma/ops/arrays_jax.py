"""What the JAX forms of our Ops have in common."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from aeppl_sigma.ops.arrays import Arrays

import jax
import jax.numpy as jnp
import jax.scipy.special

try:
    from jax import enable_x64 as enable_x64
except ImportError:  # before JAX 0.8
    from jax.experimental import enable_x64 as enable_x64


def erfcx(x: Any) -> Any:
    """exp(x²) erfc(x), which JAX lacks: by its asymptotic series where erfc is about to vanish."""
    far = x > (9 if x.dtype == "float32" else 25)
    near, z = jnp.where(far, 0.0, x), jnp.where(far, x, 25.0)
    series = 1.0
    for k in range(8, 0, -1):
        series = 1 - series * (k - 0.5) / z**2
    direct = jnp.exp(near**2) * jax.scipy.special.erfc(near)
    return jnp.where(far, series / (z * math.sqrt(math.pi)), direct)


class JaxArrays(Arrays):
    """The operations of `Arrays`, as JAX has them."""

    xp = jnp
    special = SimpleNamespace(**vars(jax.scipy.special) | {"erfcx": erfcx})

    @property
    def block_cells(self) -> int:  # type: ignore[override]
        """Enough to fill an accelerator, or few enough for a processor's cache."""
        return 1 << 18 if jax.default_backend() == "cpu" else 1 << 22

    def slice(self, x: Any, axis: int, start: Any, length: int) -> Any:
        return jax.lax.dynamic_slice_in_dim(x, start, length, axis)

    def insert(self, target: Any, part: Any, axis: int, start: Any) -> Any:
        return jax.lax.dynamic_update_slice_in_dim(target, part.astype(target.dtype), start, axis)

    def indices(self, index: Any) -> Any:
        # XLA would take seconds to fold what it computes from them.
        return jax.lax.optimization_barrier(jnp.asarray(index.astype("int32")))

    def put(self, target: Any, index: Any, values: Any) -> Any:
        return target.at[index].set(values)

    def sum_at(self, size: int, index: Any, values: Any) -> Any:
        return jax.ops.segment_sum(values, index, size)

    def max_at(self, size: int, index: Any, values: Any) -> Any:
        return jax.ops.segment_max(values, index, size)

    def loop_while(self, holds: Callable, step: Callable, state: Any) -> Any:
        return jax.lax.while_loop(holds, step, state)

    def loop(self, count: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
        # Should JAX differentiate the loop, it must recompute each step and not keep them all.
        return jax.lax.fori_loop(0, count, jax.checkpoint(step), state) if count else state

    def scan(self, step: Callable[[Any, Any], Any], start: Any, count: int) -> Any:
        if not count:
            return start[None]
        states = jax.lax.scan(lambda x, i: (step(i, x),) * 2, start, jnp.arange(count))[1]
        return jnp.concatenate([start[None], states])

    def accumulate(self, combine: Callable, elements: tuple[Any, ...]) -> tuple[Any, ...]:
        first, rest = tuple(x[0] for x in elements), tuple(x[1:] for x in elements)
        later = jax.lax.scan(lambda total, x: (combine(total, x),) * 2, first, rest)[1]
        return tuple(jnp.concatenate([x[None], y]) for x, y in zip(first, later))

    def map_columns(self, function: Callable, a: Any, b: Any, chunk: int, summed: bool) -> Any:
        if a.shape[1] == 1:
            return function(a, b)
        return jax.lax.map(
            lambda pair: function(pair[0][:, None], pair[1][:, None])[:, 0],
            (a.T, b.T),
            batch_size=min(a.shape[1], chunk),
        ).T

    def _factor(self, matrices: Any) -> Any:
        # Factored twice, so that a matrix that fails sends no NaN into `jax.grad`.
        trial = jnp.linalg.cholesky(jax.lax.stop_gradient(matrices))
        usable = jnp.isfinite(trial).all((-2, -1), keepdims=True)
        root = jnp.linalg.cholesky(jnp.where(usable, matrices, jnp.eye(matrices.shape[-1])))
        return jnp.where(usable, root, jnp.nan)

    def solve_triangular(self, matrices: Any, b: Any, lower: bool = True) -> Any:
        batch = jnp.broadcast_shapes(matrices.shape[:-2], b.shape[:-2])
        matrices, b = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (matrices, b))
        return jax.scipy.linalg.solve_triangular(matrices, b, lower=lower)


JAX = JaxArrays()


def with_gradient(function: Callable, gradient: Callable) -> Callable:
    """`function`, for which ``gradient(*inputs, weights)`` lists the gradient in each input."""
    result = jax.custom_vjp(function)
    result.defvjp(
        lambda *inputs: (function(*inputs), inputs),
        lambda inputs, weights: tuple(gradient(*inputs, weights)),
    )
    return result


def if_needed(needed: Any, function: Callable, arguments: Any, otherwise: Any) -> Any:
    """``function(*arguments) if needed else otherwise``. Under `vmap` a `cond` would always run."""

    def once(state: Any) -> Any:
        # Unless the arguments depend on the state, XLA moves the work in front of the loop.
        flag, tied = jax.lax.optimization_barrier((state[0], arguments))
        return ~flag, function(*tied)

    return jax.lax.while_loop(lambda state: state[0], once, (jnp.asarray(needed), otherwise))[1]
