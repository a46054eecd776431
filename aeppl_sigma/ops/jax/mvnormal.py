"""The linear algebra of the multivariate normal density, in JAX."""

from typing import Any

import jax
import jax.numpy as jnp


class Jax:
    xp = jnp

    @staticmethod
    def root_of_usable(cov: Any, usable: Any, identity: Any) -> tuple[Any, Any]:
        # Factored twice, so that a matrix that fails sends no NaN into `jax.grad`.
        trial = jnp.linalg.cholesky(jax.lax.stop_gradient(cov))
        usable = usable & jnp.isfinite(trial).all(axis=(-2, -1))
        return usable, jnp.linalg.cholesky(jnp.where(usable[..., None, None], cov, identity))

    @staticmethod
    def invert_lower(roots: Any) -> Any:
        identity = jnp.broadcast_to(jnp.eye(roots.shape[-1], dtype=roots.dtype), roots.shape)
        return jax.scipy.linalg.solve_triangular(roots, identity, lower=True)

    @staticmethod
    def times(matrices: Any, vectors: Any) -> Any:
        return jnp.einsum("...ij,...j->...i", matrices, vectors)
