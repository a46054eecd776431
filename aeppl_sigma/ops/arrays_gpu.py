"""What a GPU does otherwise than a CPU: scans in parallel, and sums as products of matrices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from aeppl_sigma.ops.arrays_jax import JaxArrays, if_needed

import jax
import jax.numpy as jnp
import numpy as np

FEWEST_STEPS = 32
"""A shorter series is left to a plain loop."""

BUSY_STEP = 1 << 17
"""With so many numbers in each step, a plain loop keeps a GPU busy."""


def by_platform(on_gpu: Callable, elsewhere: Callable) -> Callable:
    """One of two equivalent functions, chosen when the program is lowered for its device."""
    return lambda *values: jax.lax.platform_dependent(
        cuda=lambda: on_gpu(*values), default=lambda: elsewhere(*values)
    )


def by_doubling(combine: Callable, elements: Any) -> Any:
    """`Arrays.accumulate` in log2(n) rounds, which share one compiled `combine`."""
    count = len(jax.tree.leaves(elements)[0])

    def double(level: Any, later: Any) -> Any:
        earlier = jax.tree.map(lambda x: jnp.roll(x, 1 << level, 0), later)
        done = jnp.arange(count) < 1 << level
        new = jax.vmap(combine)(earlier, later)
        return jax.tree.map(lambda a, b: jnp.where(done, a.T, b.T).T, later, new)

    return jax.lax.fori_loop(0, (count - 1).bit_length(), double, elements)


class GpuArrays(JaxArrays):
    """JAX's operations, with a long and thin `accumulate` as a parallel scan."""

    block_cells = 1 << 22

    def accumulate(self, combine: Callable, elements: Any) -> Any:
        is_busy = sum(x.size / len(x) for x in elements) > BUSY_STEP
        return (super().accumulate if is_busy else by_doubling)(combine, elements)


GPU = GpuArrays()


def scaled_sum(logs: Sequence[Any], axes: Sequence[Sequence[int]], kept: Sequence[int]) -> Any:
    """An `einsum` in log space of `logs` that are at most 0, or NaN where it may have lost mass.

    A factor that is not zero is raised to a floor at which no product underflows. So a sum of zero
    is exact, and so to rounding is one that lies far enough above the floor.
    """
    limits = np.finfo(logs[0].dtype)
    floor = 2 * float(limits.tiny) ** (1 / len(logs))
    factors = [jnp.where(x == -np.inf, 0, jnp.maximum(jnp.exp(x), floor)) for x in logs]
    operands = [part for pair in zip(factors, axes) for part in pair]
    sums = jnp.einsum(*operands, kept, precision="highest")
    lengths = {a: n for x, own in zip(logs, axes) for a, n in zip(own, x.shape) if a not in kept}
    trusted = math.prod(lengths.values()) * floor / float(limits.eps)
    return jnp.where((sums > 0) & (sums < trusted), np.nan, jnp.log(sums))


def mended(result: Any, redo: Callable, *arguments: Any) -> Any:
    """The `result` of a fast path, or ``redo(*arguments)`` if it holds a NaN.

    XLA may run in any case whatever part of `redo` does not depend on the `arguments`.
    """
    lost = jnp.array([jnp.isnan(x).any() for x in jax.tree.leaves(result)]).any()
    return if_needed(lost, redo, arguments, result)
