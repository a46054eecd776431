"""Runs the products of a network's schedule in JAX, in log space.

Tracing each of a thousand small products would take XLA minutes. So small tensors share one flat
array, and their products are lists of cells that a loop works through in waves. Only the large
products are traced one by one.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

from aeppl_sigma.ops.fusion.arrays import log_sum
from aeppl_sigma.ops.network.reference import aligned
from aeppl_sigma.ops.network.structure import Product, Structure

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

WAVE = 4096
"""The most cells of a product that counts as small, and the most sums of one wave."""

TERMS = 4
"""The terms of each sum in a wave. A longer sum is a tree of such, so no wave needs atomics."""

_WAVE_COST = 20_000
"""The time that it takes to start a wave, in sums."""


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

    def __init__(self, structure: Structure, backward: bool, rows: int) -> None:
        self.structure, self.rows = structure, rows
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

    def _sums(self, levels: Sequence[Sequence[Product]]) -> Iterator[np.ndarray]:
        """Lists of independent sums: the places of each one's result, and of its terms' factors.

        After the tensors, the flat array is taken to hold a 0, a -inf and then partial sums.
        """
        one, zero = self.length, self.length + 1
        for level in levels:
            rounds, free = defaultdict(list), zero + 1
            for product in level:
                variables, volume = self._variables(product), self.volume(product.out)
                factors = [self.offsets(self.structure.scope(t), variables) for t in product[1:]]
                terms = np.stack(factors, 1) + [self.places[t] for t in product[1:]]
                terms = terms.reshape(volume, -1, 2)
                for depth in itertools.count():
                    padding = np.full((volume, -terms.shape[1] % TERMS, 2), zero)
                    terms = np.concatenate([terms, padding], 1).reshape(-1, 2 * TERMS)
                    is_last = len(terms) == volume
                    out = (self.places[product.out] if is_last else free) + np.arange(len(terms))
                    rounds[depth].append(np.column_stack([out, terms]))
                    if is_last:
                        break
                    free += len(out)
                    terms = np.stack([out, np.full_like(out, one)], 1).reshape(volume, -1, 2)
            yield from map(np.concatenate, rounds.values())

    def _run_waves(self, flat: Any, levels: Sequence[Sequence[Product]], maximise: bool) -> Any:
        lists = list(self._sums(levels))
        counts, widths = np.array([len(x) for x in lists]), 1 << np.arange(WAVE.bit_length())
        costs = (-(-counts // widths[:, None])).sum(1) * (widths * self.rows + _WAVE_COST)
        width, size = widths[costs.argmin()], max(self.length + 2, *(x.max() + 1 for x in lists))
        idle = np.zeros((width, 1 + 2 * TERMS), int)
        idle[:, 0] = size + np.arange(width)  # out of range, so not written
        waves = np.concatenate([part for x in lists for part in (x, idle[: -len(x) % width])])
        waves = waves.astype(np.int32).reshape(-1, width, 1 + 2 * TERMS).swapaxes(1, 2)

        def wave(cells: Any, places: Any) -> tuple[Any, None]:
            # Term by term, a wave is elementwise, and so one kernel.
            read = [cells.at[i].get(mode="promise_in_bounds") for i in places[1:]]
            terms = list(map(jnp.add, read[::2], read[1::2]))
            totals = reduce(jnp.maximum, terms)
            if not maximise:
                peaks = jnp.where(jnp.isfinite(totals), totals, 0)
                totals = jnp.log(sum(jnp.exp(x - peaks) for x in terms)) + peaks
            return cells.at[places[0]].set(totals, mode="drop", unique_indices=True), None

        @custom_vmap
        def run(cells: Any) -> Any:
            cells = jnp.pad(cells, [(0, size - self.length), (0, 0)])
            cells = cells.at[self.length + 1].set(-np.inf)
            return jax.lax.scan(wave, cells, waves)[0][: self.length]

        @run.def_vmap
        def with_rows_last(count: int, batched: Any, cells: Any) -> tuple[Any, bool]:
            """Neighbouring threads then read neighbouring numbers."""
            result = run(cells.swapaxes(0, 1).reshape(self.length, -1))
            return result.reshape(self.length, *cells.shape[::2]).swapaxes(0, 1), True

        return run(flat[:, None])[:, 0]
