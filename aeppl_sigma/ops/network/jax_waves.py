"""Runs the products of a network's schedule in JAX, in log space.

Tracing each of a thousand small products would take XLA minutes. So small tensors share one flat
array, and their products are lists of cells that a loop works through in waves. Only the large
products are traced one by one.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from aeppl_sigma.ops.fusion.arrays import log_sum
from aeppl_sigma.ops.network.reference import aligned
from aeppl_sigma.ops.network.structure import Product, Structure

import jax
import jax.numpy as jnp
import numpy as np

WAVE = 4096
"""The most cells of a product that counts as small, and of one wave."""


class Store(NamedTuple):
    """The tensors of one row: `flat` has the small ones, and `large` the others by number."""

    flat: Any
    large: dict[int, Any]


class Stage(NamedTuple):
    """Small products in levels that are independent within, and then large ones."""

    levels: list[list[Product]]
    large: list[Product]


class Arena:
    """Where each tensor lives. Leaves are in the flat array whatever their size, and come first.

    Attributes
    ----------
    places
        The offset of each tensor that is in the flat array.
    """

    def __init__(self, structure: Structure, backward: bool) -> None:
        self.structure = structure
        count, leaves = structure.n_tensors, structure.schedule.n_leaves
        tensors = range(2 * count + len(structure.sizes) if backward else count)
        small = [
            t for t in tensors if t >= 2 * count or t % count < leaves or self.volume(t) <= WAVE
        ]
        *starts, self.length = itertools.accumulate(map(self.volume, small), initial=0)
        self.places = dict(zip(small, starts))

    def volume(self, tensor: int) -> int:
        """The number of its cells."""
        return math.prod(self.structure.shape(self.structure.scope(tensor)))

    def strides(self, scope: Sequence[int], variables: Iterable[int]) -> list[int]:
        """The stride of each of `variables` in a C array over `scope`, or 0 where it has none."""
        shape = self.structure.shape(scope)
        return [math.prod(shape[scope.index(v) + 1 :]) if v in scope else 0 for v in variables]

    def offsets(self, scope: Sequence[int], variables: Sequence[int]) -> np.ndarray:
        """The offset in a C array over `scope` of each joint state of `variables`."""
        offsets = np.zeros(1, np.int64)
        for v, stride in zip(variables, self.strides(scope, variables)):
            offsets = (offsets[:, None] + stride * np.arange(self.structure.sizes[v])).ravel()
        return offsets

    def _variables(self, product: Product) -> tuple[int, ...]:
        return self.structure.scope(product.out) + self.structure.summed(product)

    def _cells(self, product: Product) -> int:
        return math.prod(self.structure.shape(self._variables(product)))

    def stages(self, products: Iterable[Product]) -> list[Stage]:
        """The products, with as few large ones between the runs of small ones as may be."""
        ready: dict[int, tuple[int, int]] = {}  # the stage and level from which a tensor exists
        stages: list[Stage] = []
        for product in products:
            stage, level = max(ready.get(product.a, (0, 0)), ready.get(product.b, (0, 0)))
            if stage == len(stages):
                stages.append(Stage([], []))
            levels, large = stages[stage]
            if self._cells(product) > WAVE:
                large.append(product)
                ready[product.out] = stage + 1, 0
                continue
            if level == len(levels):
                levels.append([])
            levels[level].append(product)
            ready[product.out] = stage, level + 1
        return stages

    def run(self, store: Store, stages: Sequence[Stage], maximise: bool = False) -> Store:
        """`store` with the results of the products."""
        for levels, large in stages:
            if levels:
                store = store._replace(flat=self._run_waves(store.flat, levels, maximise))
            for product in large:
                store = self._run_large(store, product, maximise)
        return store

    def _run_large(self, store: Store, product: Product, maximise: bool) -> Store:
        structure, variables = self.structure, self._variables(product)
        terms = 0
        for tensor in product[1:]:
            scope, start = structure.scope(tensor), self.places.get(tensor)
            cells = (
                store.large[tensor] if start is None else store.flat[start:][: self.volume(tensor)]
            )
            terms = terms + aligned(cells.reshape(structure.shape(scope)), scope, variables)
        full = jnp.broadcast_to(terms, structure.shape(variables))
        axes = tuple(range(len(structure.scope(product.out)), len(variables)))
        result = (full.max(axes) if maximise else log_sum(full, axes, jnp)).ravel()
        if product.out not in self.places:
            return store._replace(large=store.large | {product.out: result})
        flat = jax.lax.dynamic_update_slice(store.flat, result, [self.places[product.out]])
        return store._replace(flat=flat)

    def _pack(self, levels: Sequence[Sequence[Product]]) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's places in a, b and out, and its sum within its wave; and the waves' ends."""
        cells, bounds, end = [], [], 0
        for level in levels:
            room = 0
            for product in level:
                variables, volume = self._variables(product), self.volume(product.out)
                out, a, b = [
                    self.places[t] + self.offsets(self.structure.scope(t), variables)
                    for t in product
                ]
                if len(out) > room:
                    bounds.append(end)
                    room, sums = WAVE, 0
                cells.append([a, b, out, out - out[0] + sums])
                end, room, sums = end + len(out), room - len(out), sums + volume
        return np.concatenate(cells, 1), np.array([*bounds, end])

    def _run_waves(self, flat: Any, levels: Sequence[Sequence[Product]], maximise: bool) -> Any:
        packed, bounds = self._pack(levels)
        width = int(np.diff(bounds).max())
        cells = jnp.asarray(np.pad(packed, [(0, 0), (0, width)]), jnp.int32)

        def wave(flat: Any, span: Any) -> tuple[Any, None]:
            a, b, out, sums = jax.lax.dynamic_slice_in_dim(cells, span[0], width, 1)
            live = jnp.arange(width) < span[1] - span[0]
            terms = jnp.where(live, flat[a] + flat[b], -jnp.inf)
            totals = jax.ops.segment_max(terms, sums, width)
            if not maximise:
                peaks = jnp.where(jnp.isfinite(totals), totals, 0)
                weights = jax.ops.segment_sum(jnp.exp(terms - peaks[sums]), sums, width)
                totals = jnp.log(weights) + peaks
            return flat.at[jnp.where(live, out, self.length)].set(totals[sums], mode="drop"), None

        return jax.lax.scan(wave, flat, np.stack([bounds[:-1], bounds[1:]], 1))[0]
