"""The covariances of one long Kalman filter as a parallel scan, for a GPU.

A stretch of steps is summed up by three square matrices. Given the state x before it and its data,
its last state is ``x @ move + u @ root`` plus a constant, for standard normal u. Its data say of x
what ``x @ look`` would if it were seen through standard normal noise.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from aeppl_sigma.ops.arrays_gpu import BUSY_STEP, FEWEST_STEPS, by_doubling, mended
from aeppl_sigma.ops.arrays_jax import JAX
from aeppl_sigma.ops.kalman.reference import Filter, blocks, recurrence
from aeppl_sigma.ops.linalg import transposed

import jax
import jax.numpy as jnp
import numpy as np

_MOST_CELLS = 1 << 28
"""A series whose steps hold more numbers in all is filtered step by step."""

_AGREEMENT = 1e-11
"""By this share of a state's sd, a root from the scan may differ from that of one plain step."""


class ParallelFilter(Filter):
    """Checks each scanned root by a step from the one before, and loops if any of them fails.

    That happens where a datum has no noise of its own given the last state, or a stretch overflows.
    """

    def _triangles(self, start: Any) -> Any:
        k, d = self.model.design.shape[-2:]
        cells = self.shared * 2 * (k + d) * (k + 2 * d)
        if self.length < FEWEST_STEPS or cells > min(BUSY_STEP, _MOST_CELLS / self.length):
            return super()._triangles(start)
        times, state = jnp.arange(self.length), slice(k, k + d)
        nothing = jnp.zeros((self.length, self.shared, d, d))
        alone = jax.vmap(self._triangle)(times, nothing)
        whiten, gain = self._whiten(alone), alone[..., :k, state]
        look = self.moves @ transposed(self.model.design) @ whiten
        square = self._upper(blocks(jnp, [[transposed(look)], [nothing]]), d)
        stretches = self.moves - look @ gain, alone[..., state, state], transposed(square)
        roots = by_doubling(self._joined, stretches)[1]

        triangles = jax.vmap(self._triangle)(times, jnp.roll(roots, 1, 0))
        # Roots are unique only up to a rotation. Turn each to the one that the next step has read.
        sd = jnp.linalg.norm(roots, axis=-2, keepdims=True)
        unit = jnp.where(sd > 0, sd, 1)
        overlap = (roots / unit) @ transposed(triangles[..., state, state] / unit)
        left, _, right = jnp.linalg.svd(jnp.nan_to_num(overlap, posinf=0, neginf=0))
        rows = left @ right @ triangles[..., state, :]
        agrees = abs(rows[..., state] - roots) <= _AGREEMENT * sd
        rows = rows.at[..., state].set(jnp.where(agrees, roots, np.nan))
        return mended(triangles.at[..., state, :].set(rows), super()._triangles, start)

    def _recurrence(self, matrices: Any, terms: Any, add: Callable) -> Any:
        # A product of many matrices may overflow although the state that it multiplies is zero.
        result = super()._recurrence(matrices, terms, add)
        in_turn = partial(recurrence, JAX, add=add)
        return mended(jnp.where(jnp.isinf(result), np.nan, result), in_turn, matrices, terms)

    def _joined(self, earlier: Any, later: Any) -> Any:
        (move, root, look), (next_move, next_root, next_look) = earlier, later
        d = move.shape[-1]
        joint = [[jnp.eye(d), jnp.zeros((d, d))], [root @ next_look, root]]
        r = self._upper(blocks(jnp, joint), 2 * d)
        seen = self.arrays.solve_triangular(transposed(r[:, :d, :d]), transposed(move @ next_look))
        return (
            (move - transposed(seen) @ r[:, :d, d:]) @ next_move,
            self._upper(blocks(jnp, [[r[:, d:, d:] @ next_move], [next_root]]), d),
            transposed(self._upper(blocks(jnp, [[transposed(look)], [seen]]), d)),
        )
