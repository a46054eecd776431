"""Contractions and fused expressions under JAX."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from aeppl_sigma.ops.fusion.arrays import ArrayRunner

import jax.numpy as jnp
import jax.scipy.special
from jax import lax


def erfcx(x: Any) -> Any:
    """exp(x²) erfc(x), which JAX lacks: by its asymptotic series where erfc is about to vanish."""
    far = x > (9 if x.dtype == "float32" else 25)
    near, z = jnp.where(far, 0.0, x), jnp.where(far, x, 25.0)
    series = 1.0
    for k in range(8, 0, -1):
        series = 1 - series * (k - 0.5) / z**2
    direct = jnp.exp(near**2) * jax.scipy.special.erfc(near)
    return jnp.where(far, series / (z * math.sqrt(math.pi)), direct)


class JaxRunner(ArrayRunner):
    """XLA may store what a reduction reads twice, so large lattices still go block by block."""

    xp = jnp
    special = SimpleNamespace(**vars(jax.scipy.special) | {"erfcx": erfcx})

    @property
    def block_cells(self) -> int:  # type: ignore[override]
        """Enough to fill an accelerator, or few enough for a processor's cache."""
        return 1 << 18 if jax.default_backend() == "cpu" else 1 << 22

    def slice(self, x: Any, axis: int, start: Any, length: int) -> Any:
        return lax.dynamic_slice_in_dim(x, start, length, axis)

    def insert(self, x: Any, part: Any, axis: int, start: Any) -> Any:
        return lax.dynamic_update_slice_in_dim(x, part, start, axis)

    def loop(self, count: int, body: Callable[[Any, Any], Any], state: Any) -> Any:
        # Should JAX differentiate the loop, it must recompute each block and not keep them all.
        return lax.fori_loop(0, count, jax.checkpoint(body), state)
