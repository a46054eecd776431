"""The JAX solver of a network. It is written for one row, and mapped over the rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from aeppl_sigma.backend.graphs import float_dtype
from aeppl_sigma.ops.fusion.arrays import choose
from aeppl_sigma.ops.network.jax_waves import WAVE, Arena, Store
from aeppl_sigma.ops.network.structure import Product, Structure, Wanted, count_rows

import jax
import jax.numpy as jnp
import numpy as np

_CELLS_AT_ONCE = 1 << 24


def _at_once(cells: float) -> int:
    """How many rows of so many `cells` run together. It takes more to fill a GPU."""
    return max(1, int(_CELLS_AT_ONCE * (1 if jax.default_backend() == "cpu" else 8) // cells))


def _mapped(function: Callable, arguments: Any, count: int, cells: float) -> Any:
    """`function` along the leading axis, for as many at once as is lean with `cells` in each."""
    at_once = _at_once(cells)
    if count <= at_once:
        return jax.vmap(function)(arguments)
    return jax.lax.map(function, arguments, batch_size=at_once)


def _padded(lists: Sequence[Sequence[int]], fill: int) -> np.ndarray:
    width = max(map(len, lists), default=0)
    rows = [[*values, *[fill] * (width - len(values))] for values in lists]
    return np.array(rows, np.int64).reshape(len(lists), width)


class _Leaves:
    """Gathers one row's leaves from its tables, flattened and joined."""

    def __init__(self, arena: Arena, tables: Sequence[Any], evidence: Any) -> None:
        structure = self.structure = arena.structure
        self.arena, self.rows = arena, count_rows(tables, evidence)
        self._tables = [jnp.reshape(x, (len(x), math.prod(x.shape[1:]))) for x in tables]
        self._evidence = jnp.asarray(evidence)
        self.starts = np.cumsum([0, *(x.shape[1] for x in self._tables)])
        cells, columns, strides = [np.zeros(0, np.int64)], [], []
        for leaf, (group, position, scope) in enumerate(structure.factors):
            origin = position % tables[group].shape[1] * math.prod(structure.shape(scope))
            cells.append(self.starts[group] + origin + arena.offsets(scope, structure.scope(leaf)))
            fixed = [v for v in scope if v in structure.fixed]
            columns.append([structure.fixed[v] for v in fixed])
            strides.append(arena.strides(scope, fixed))
        self._cells = np.concatenate(cells)
        self.owners = np.repeat(np.arange(len(columns)), [len(part) for part in cells[1:]])
        self._columns, self._strides = _padded(columns, 0), _padded(strides, 0)

    def states(self, row: Any) -> Any:
        """The row's evidence."""
        return self._evidence[row % len(self._evidence)]

    def sources(self, row: Any) -> Any:
        """Where each cell of the factors' leaves is in the joined tables."""
        if not self._columns.size:
            return self._cells
        return self._cells + (self.states(row)[self._columns] * self._strides).sum(1)[self.owners]

    def load(self, row: Any) -> Store:
        """A store that holds the leaves, and zeros."""
        empty = jnp.zeros(0, float_dtype())
        joined = jnp.concatenate([empty, *(table[row % len(table)] for table in self._tables)])
        parts = [joined[self.sources(row)] if len(self._cells) else empty]
        if self.structure.indicators:
            variables, columns = zip(*self.structure.indicators)
            sizes = self.structure.shape(variables)
            given = self.states(row)[np.repeat(columns, sizes)]
            allowed = (given < 0) | (given == np.concatenate([np.arange(n) for n in sizes]))
            parts.append(jnp.where(allowed, 0, -jnp.inf).astype(empty.dtype))
        cells = jnp.concatenate(parts)
        return Store(jnp.pad(cells, (0, self.arena.length - len(cells))), {})

    def known_states(self, row: Any) -> Any:
        """A state for each variable: the given one where it is fixed, and else 0."""
        states = jnp.zeros(len(self.structure.sizes), int)
        fixed = np.array(list(self.structure.fixed.items()), np.int64).reshape(-1, 2)
        return states.at[fixed[:, 0]].set(self.states(row)[fixed[:, 1]]) if len(fixed) else states


class _Run:
    """The passes over one set of tables."""

    def __init__(
        self, structure: Structure, tables: Sequence[Any], evidence: Any, backward: bool = False
    ) -> None:
        self.structure, self.cells = structure, structure.schedule.memory / 4 + WAVE
        rows = min(count_rows(tables, evidence), _at_once(self.cells))
        self.arena = Arena(structure, backward, rows)
        self.leaves = _Leaves(self.arena, tables, evidence)
        self.stages = self.arena.stages(structure.forward())

    def each_row(self, function: Callable) -> Any:
        """The results of ``function(row)``, stacked."""
        rows = self.leaves.rows
        return _mapped(function, jnp.arange(rows), rows, self.cells)

    def forward(self, row: Any, maximise: bool = False) -> tuple[Any, Store]:
        """The log total, and the tensors."""
        store = self.arena.run(self.leaves.load(row), self.stages, maximise)
        total = store.flat[self.arena.places[self.structure.n_tensors - 1]]
        return jnp.where(total == jnp.inf, jnp.nan, total), store

    def both_ways(self, row: Any, products: Sequence[Product]) -> tuple[Any, Any]:
        """The log total, and the flat array after `products` too."""
        total, store = self.forward(row)
        root = self.arena.places[2 * self.structure.n_tensors - 1]
        seeded = store.flat.at[root].set(jnp.where(total == -jnp.inf, total, -total))
        return total, self.arena.run(store._replace(flat=seeded), self.arena.stages(products)).flat

    def trace(self, stores: Store, rows: Any, uniforms: Any) -> Any:
        """Go down the tree, choosing each step's summed variables given its kept ones."""
        structure, runs = self.structure, []
        for levels, large in reversed(self.stages):
            runs += [[product] for product in large]
            runs.append([product for level in reversed(levels) for product in level])
        runs = [steps for run in runs if (steps := list(filter(structure.summed, run)))]
        summed = [math.prod(structure.shape(structure.summed(p))) for run in runs for p in run]

        def one_draw(arguments: tuple[Any, Any]) -> Any:
            row, uniforms = arguments
            # The extra state takes what padding reads and writes.
            states = jnp.append(self.leaves.known_states(row), 0)
            for run in runs:
                states = self._choose(stores, run, row, uniforms, states)
            return states[:-1]

        return _mapped(one_draw, (rows, uniforms), len(rows), max(summed, default=1))

    def _choose(
        self, stores: Store, run: Sequence[Product], row: Any, uniforms: Any, states: Any
    ) -> Any:
        structure, arena = self.structure, self.arena
        kept, summed = [structure.scope(p.out) for p in run], list(map(structure.summed, run))
        cells = np.arange(max(math.prod(structure.shape(variables)) for variables in summed))
        sources = [stores.large.get(tensor, stores.flat) for tensor in run[0][1:]]

        def operand(tensors: Sequence[int]) -> list[np.ndarray]:
            scopes = list(map(structure.scope, tensors))
            strides = [_padded(list(map(arena.strides, scopes, v)), 0) for v in (kept, summed)]
            return [np.array([arena.places.get(tensor, 0) for tensor in tensors]), *strides]

        def step(states: Any, described: Any) -> tuple[Any, None]:
            kept, summed, sizes, divisors, operands = described
            digits = cells[:, None] // divisors % sizes
            logs = jnp.where(cells < sizes.prod(), 0, -jnp.inf).astype(stores.flat.dtype)
            for source, (place, by_kept, by_summed) in zip(sources, operands):
                logs += source[row, place + states[kept] @ by_kept + digits @ by_summed]
            choice = choose(logs, None if uniforms is None else uniforms[summed[0]], jnp)
            return states.at[summed].set(digits[choice]), None

        described = (
            _padded(kept, -1),
            _padded(summed, -1),
            _padded(list(map(structure.shape, summed)), 1),
            _padded(list(map(arena.strides, summed, summed)), 1),
            [operand([p.a for p in run]), operand([p.b for p in run])],
        )
        return jax.lax.scan(step, states, described)[0]


class JaxSolver:
    """Traces the queries. They are those of `NumpySolver`."""

    def __init__(self, structure: Structure) -> None:
        self.structure = structure

    def log_partition(self, tables: Sequence[Any], evidence: Any) -> Any:
        run = _Run(self.structure, tables, evidence)
        return run.each_row(lambda row: run.forward(row)[0])

    def marginals(self, tables: Sequence[Any], evidence: Any) -> tuple[Any, Any]:
        structure, run = self.structure, _Run(self.structure, tables, evidence, backward=True)
        homes, count, sizes = structure.schedule.homes, structure.n_tensors, structure.sizes
        products = list(structure.backward(set(homes.values())))
        products += [Product(2 * count + v, count + home, home) for v, home in homes.items()]
        owners = np.repeat(np.arange(len(sizes)), sizes)
        states = np.arange(len(owners)) - np.array(structure.offsets)[owners]

        def one_row(row: Any) -> tuple[Any, Any]:
            total, flat = run.both_ways(row, products)
            known = (run.leaves.known_states(row)[owners] == states) & (total != -jnp.inf)
            found = jnp.exp(flat[len(flat) - len(owners) :])
            probs = jnp.where(np.isin(owners, list(homes)), found, known)
            sums = jax.ops.segment_sum(probs, owners, len(sizes))
            return total, probs / jnp.where(sums > 0, sums, 1)[owners]

        return run.each_row(one_row)

    def gradient(self, tables: Sequence[Any], evidence: Any, weights: Any, wanted: Wanted) -> list:
        structure, linear = self.structure, [g for g, own in wanted.items() if own[2]]
        # A common table has to give each factor's belief if that is asked for.
        tables = [
            jnp.broadcast_to(x, (len(x), wanted[g][1], *x.shape[2:])) if g in wanted else x
            for g, x in enumerate(tables)
        ]
        run = _Run(structure, tables, evidence, backward=True)
        groups = np.array([group for group, _, _ in structure.factors], np.int64)
        products = list(structure.backward(set(np.flatnonzero(np.isin(groups, list(wanted))))))
        plain, starts = np.isin(groups, linear)[run.leaves.owners], run.leaves.starts

        count, at_once = run.leaves.rows, run.arena.rows

        def one_row(row: Any) -> list[Any]:
            flat = run.both_ways(row, products)[1]
            derivatives = flat[run.arena.places[structure.n_tensors] :][: len(plain)]
            cells = jnp.exp(derivatives + jnp.where(plain, 0, flat[: len(plain)]))
            cells = jnp.where(row < count, cells * jnp.asarray(weights)[row % len(weights)], 0)
            joined = jnp.zeros(starts[-1], flat.dtype).at[run.leaves.sources(row)].add(cells)
            return [joined[starts[g] : starts[g + 1]] for g in wanted]

        def add(batch: Any, totals: list[Any]) -> list[Any]:
            parts = jax.vmap(one_row)(batch * at_once + jnp.arange(at_once))
            return [total + part.sum(0, total.dtype) for total, part in zip(totals, parts)]

        if count and all(rows == 1 for rows, *_ in wanted.values()):  # so no row need be kept
            dtype = jnp.result_type(float_dtype(), *tables)
            found = [jnp.zeros((1, starts[g + 1] - starts[g]), dtype) for g in wanted]
            found = jax.lax.fori_loop(0, -(-count // at_once), add, found)
        else:
            found = run.each_row(one_row)
        return [
            (x if len(x) == rows else x.sum(0)).reshape(rows, length, *tables[g].shape[2:])
            for x, (g, (rows, length, _)) in zip(found, wanted.items())
        ]

    def mode(self, tables: Sequence[Any], evidence: Any) -> tuple[Any, Any]:
        run = _Run(self.structure, tables, evidence)
        totals, stores = run.each_row(lambda row: run.forward(row, maximise=True))
        return totals, run.trace(stores, jnp.arange(len(totals)), None)

    def draw(self, tables: Sequence[Any], evidence: Any, rows: Any, uniforms: Any) -> Any:
        run = _Run(self.structure, tables, evidence)
        stores = run.each_row(lambda row: run.forward(row)[1])
        return run.trace(stores, jnp.asarray(rows) % run.leaves.rows, jnp.asarray(uniforms))
