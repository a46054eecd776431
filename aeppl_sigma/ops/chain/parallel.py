"""The recursions of a chain on a GPU: chunks of time side by side, and products of matrices."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from aeppl_sigma.ops.arrays_gpu import FEWEST_STEPS, GPU, by_doubling, mended, scaled_sum
from aeppl_sigma.ops.chain.reference import Reference

import jax
import jax.numpy as jnp
import numpy as np

CHUNK_STEPS = 8
"""The least length of a chunk, and the least number of them that pays."""

CHUNK_CELLS = 1 << 26
"""The most terms that all chunks together add up at once."""

FEWEST_SCALED = 16
"""With fewer states a step is one fused loop in log space, which beats a product of matrices."""


class Parallel(Reference):
    """Takes the steps of `Reference`, in another order."""

    def _in_chunks(
        self, step: Callable, start: Any, cells: int, units: Any, carry: Callable, join: Callable
    ) -> Any:
        """`Arrays.scan` of `step`, which costs `cells`, over all the edges of the chain.

        Each chunk is first run by `carry` from each of the `units`, the states that are certain.
        Those tables are composed by `join`, in a parallel scan, and tell where each chunk starts.
        """
        count = self.shape.steps - 1
        chunks = min(count // CHUNK_STEPS, CHUNK_CELLS // max(cells * len(units), 1))
        if count < FEWEST_STEPS or chunks < CHUNK_STEPS:
            return GPU.scan(step, start, count)
        length = -(-count // chunks)
        firsts = jnp.arange(0, count, length)

        def cross(first: Any, unit: Any) -> Any:
            unit = jnp.broadcast_to(unit, start.shape).astype(start.dtype)
            return GPU.loop(length, lambda i, state: carry(first + i, state), unit)

        def fill(first: Any, state: Any) -> Any:
            # The last chunk may run past the end, where it reads the last step again.
            return GPU.scan(lambda i, x: step(jnp.minimum(first + i, count - 1), x), state, length)

        tables = jax.vmap(jax.vmap(cross, (None, 0)), (0, None))(firsts[:-1], units)
        tables = jnp.concatenate([jnp.broadcast_to(start, (1, *tables.shape[1:])), tables])
        states = jax.vmap(fill)(firsts, by_doubling(join, tables)[:, 0])[:, 1:]
        return jnp.concatenate([start[None], states.reshape(-1, *start.shape)[:count]])

    def _scan_messages(self, step: Callable, start: Any, semiring: str) -> Any:
        def join(earlier: Any, later: Any) -> Any:
            cells = earlier[..., None] + jnp.moveaxis(later, 0, -2)
            table = self._reduce(cells, -2, semiring)[..., 0, :]
            return self._less(table, table.max((0, -1), keepdims=True))

        units, cells = jnp.log(jnp.eye(self.shape.states)), start.size * self.shape.states
        carry = lambda i, message: jnp.add(*step(i, message))  # noqa: E731
        return self._in_chunks(lambda *x: step(*x)[0], start, cells, units, carry, join)

    def _scan_paths(self, step: Callable, last: Any) -> Any:
        units, cells = jnp.arange(self.shape.states), last.size * self.shape.size
        join = lambda earlier, later: jnp.take_along_axis(later, earlier, 0)  # noqa: E731
        return self._in_chunks(step, last, cells, units, step, join)

    def _is_scaled(self, pair: Sequence[Any]) -> bool:
        """Whether one large matrix serves all steps."""
        shape = self.shape
        is_large = shape.order == 1 and shape.states >= FEWEST_SCALED
        return is_large and not self.inner and pair[0].shape[-3] == 1

    def _sweep(self, semiring: str, linked: Any, logs: Sequence[Any], back: bool = False) -> Any:
        in_logs = partial(super()._sweep, semiring, linked, back=back)
        if semiring == "max" or not self._is_scaled(logs[2:]):
            return in_logs(logs)
        table, shift = self._normalised(logs[2].swapaxes(-2, -1) if back else logs[2], (-2, -1))
        *lead, i, j = range(table.ndim)

        def product(message: Any, t: Any) -> Any:
            sums = scaled_sum([message, table], [[*lead, i], [*lead, i, j]], [*lead, j])
            if isinstance(linked, np.ndarray) and linked.all():
                return sums + shift[..., 0]
            is_linked = self.at(linked, t, linked.ndim - 1)[..., None]
            return jnp.where(is_linked, sums + shift[..., 0], self._reduce(message, -1))

        return mended(self._pass(product, semiring, linked, logs, back), in_logs, logs)

    def _edges(self, linked: Any, shapes: Any, pair: Sequence[Any], *ends: Any) -> list[Any]:
        in_logs = partial(super()._edges, linked, shapes)
        if not self._is_scaled(pair) or shapes[0][-3] != 1:
            return in_logs(pair, *ends)
        behind, ahead, weights = ends
        ahead, (table, shift) = jnp.exp(ahead), self._normalised(pair[0], (-2, -1))
        # Only while these are moderate is all that underflows in `ahead` negligible.
        behind = jnp.where(linked[..., None], behind + shift[..., 0], -np.inf)
        limit = math.log(np.finfo(behind.dtype).max) / 2
        behind = jnp.where(behind > limit, np.nan, weights * jnp.exp(behind))
        *lead, i, j = range(table.ndim)
        kept = [axis for axis in lead if max(shapes[0][axis], table.shape[axis]) > 1]
        sums = jnp.einsum(behind, [*lead, i], ahead, [*lead, j], [*kept, i, j], precision="highest")
        sums = jnp.expand_dims(sums, [axis for axis in lead if axis not in kept])
        result = self._derivative(2, jnp.log(abs(sums)) - shift, pair[0], jnp.sign(sums), shapes[0])
        return mended([result], in_logs, pair, *ends)
