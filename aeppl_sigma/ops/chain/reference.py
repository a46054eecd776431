"""The recursions in log space, one step at a time, on NumPy or a library like it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from aeppl_sigma.backend.shapes import sum_to
from aeppl_sigma.ops.arrays import Arrays
from aeppl_sigma.ops.chain.shape import Form, batch_shape
from aeppl_sigma.ops.fusion.arrays import choose, log_sum
from aeppl_sigma.ops.probabilities import largest_gradient

import numpy as np


class Reference:
    """The queries of `op.ChainOp`. A transition is computed step by step, through `compiler`."""

    def __init__(self, form: Form, arrays: Arrays, compiler: Callable[..., Any]) -> None:
        self.form, self.shape, self.arrays, self.xp = form, form.shape, arrays, arrays.xp
        self.inner, self.pullback = form.compiled(compiler)

    def at(self, x: Any, t: Any, axis: int, count: int = 1) -> Any:
        """`count` steps of `x` from step `t`, or the one that serves for all."""
        return self.xp.asarray(x) if x.shape[axis] == 1 else self.arrays.slice(x, axis, t, count)

    def _reduce(self, x: Any, axis: int, semiring: str = "sum") -> Any:
        return x.max(axis, keepdims=True) if semiring == "max" else log_sum(x, axis, self.xp, True)

    def _less(self, x: Any, total: Any) -> Any:
        """``x - total``, and -inf in an impossible sequence."""
        return self.xp.where(total == -np.inf, -np.inf, x - total)

    def _normalised(self, x: Any, axes: Any = -1) -> tuple[Any, Any]:
        """`x` with its largest value at 0, and the shift, which is 0 if all are -inf."""
        peak = x.max(axes, keepdims=True)
        peak = self.xp.where(peak == -np.inf, 0, peak)
        return x - peak, peak

    def _logs(self, tables: Sequence[Any]) -> list[Any]:
        logs = [self.xp.log(x) if linear else x for x, linear in zip(tables, self.form.linear)]
        return [*logs, *tables[3:]]

    def _pair(self, linked: Any, pair: Sequence[Any], t: Any, count: int = 1) -> Any:
        """The log table between steps `t` and ``t + 1``, and so on for `count` steps."""
        axis = linked.ndim - 1
        parts = [self.at(x, t, axis, count) for x in pair]
        table = self.inner(*parts)[0] if self.inner else parts[0]
        table = self.xp.where(self.at(linked, t, axis, count)[..., None, None], table, 0)
        return self.xp.broadcast_to(table, (*table.shape[:-2], *self.shape.cells("pair")))

    def _entering(self, message: Any) -> Any:
        """A message about the later state of an edge, at each cell of the edge's table."""
        if self.shape.order == 1:
            return message[..., None, :]
        cells = self.xp.tile(message, self.shape.size)
        return cells.reshape(*message.shape[:-1], *self.shape.cells("pair"))

    def _scan_messages(self, step: Callable, start: Any, semiring: str) -> Any:
        return self.arrays.scan(lambda *x: step(*x)[0], start, self.shape.steps - 1)

    def _scan_paths(self, step: Callable, last: Any) -> Any:
        return self.arrays.scan(step, last, self.shape.steps - 1)

    def _pass(self, product: Callable, semiring: str, linked: Any, logs: Any, back: bool) -> Any:
        """As `_sweep`, where ``product(message, t)`` takes a message across the edge `t`."""
        xp, axis, (initial, unary) = self.xp, linked.ndim - 1, logs[:2]

        def step(index: Any, message: Any) -> tuple[Any, Any]:
            t = self.shape.steps - 2 - index if back else index
            weighted, shift = self._normalised(message + self.at(unary, t + back, axis))
            return product(weighted, t), shift

        start = xp.zeros((*batch_shape(linked, *logs), 1, self.shape.states), unary.dtype)
        messages = self._scan_messages(step, start if back else start + initial, semiring)
        return xp.moveaxis((messages[::-1] if back else messages)[..., 0, :], 0, axis)

    def _sweep(self, semiring: str, linked: Any, logs: Sequence[Any], back: bool = False) -> Any:
        """The log message into each step, from the `_normalised` belief of its neighbour."""

        def product(message: Any, t: Any) -> Any:
            table = self._pair(linked, logs[2:], t)
            if back:
                return self._reduce(table + self._entering(message), -1)[..., 0]
            cells = message[..., None] + table
            cells = cells.reshape(*cells.shape[:-2], self.shape.size, self.shape.states)
            return self._reduce(cells, -2, semiring)[..., 0, :]

        return self._pass(product, semiring, linked, logs, back)

    def forward(self, linked: Any, *tables: Any) -> list[Any]:
        logs = self._logs(tables)
        messages = self._sweep("sum", linked, logs)
        weighted, shifts = self._normalised(messages + logs[1])
        total = shifts.sum(-2) + self._reduce(weighted[..., -1, :], -1)
        return [total[..., 0], self._normalised(messages)[0], self.xp.asarray(0)]

    def filter(self, linked: Any, *tables: Any, maxima: bool = False) -> list[Any]:
        logs, semiring = self._logs(tables), "max" if maxima else "sum"
        weighted, shifts = self._normalised(self._sweep(semiring, linked, logs) + logs[1])
        local = self._reduce(weighted, -1, semiring)
        (sums,) = self.arrays.accumulate(lambda a, b: (a[0] + b[0],), (shifts[..., 0].T,))
        return [self._less(weighted, local), sums.T + local[..., 0]]

    def _derivative(self, role: int, outside: Any, table: Any, weights: Any, shape: Any) -> Any:
        """The result for a table, from the log of all that lies `outside` each of its cells."""
        linear = self.form.linear[role] and self.form.summed is None
        cap = math.log(largest_gradient(outside.dtype))
        cells = self.xp.exp(self.xp.minimum(outside if linear else outside + table, cap))
        return sum_to(weights * cells, shape)

    def backward(self, linked: Any, *inputs: Any) -> list[Any]:
        *tables, _, messages, middle, weights = inputs
        initial, unary, *pair = logs = self._logs(tables)
        if self.xp is np and middle != 0:  # the kernel wrote the messages, in its own way
            messages = self._sweep("sum", linked, logs)
        wanted, batch = self.form.wanted, batch_shape(linked, *tables, weights)
        shapes = dict(zip(wanted, self.form.result_shapes(batch, tables)))
        weights, later = weights[..., None, None], self._sweep("sum", linked, logs, back=True)
        totals, results = self._reduce(messages + unary + later, -1), {}
        if 0 in wanted:
            outside = (later + unary)[..., :1, :]
            outside = self._less(outside, self._reduce(outside + initial, -1))
            results[0] = self._derivative(0, outside, initial, weights, shapes[0])
        if 1 in wanted:
            outside = self._less(messages + later, totals)
            results[1] = self._derivative(1, outside, unary, weights, shapes[1])
        if own := [position for position in wanted if position >= 2]:
            behind = self._less(messages + unary, totals)[..., :-1, :]
            ends = behind, self._normalised(later + unary)[0][..., 1:, :], weights
            results |= zip(own, self._edges(linked, [shapes[i] for i in own], pair, *ends))
        return [results[position] for position in wanted]

    def _edges(self, linked: Any, shapes: Any, pair: Sequence[Any], *ends: Any) -> list[Any]:
        """The results of these `shapes` for the inputs that make up the pair table."""
        behind, ahead, weights = ends
        axis, edges = linked.ndim - 1, self.shape.steps - 1
        cells = math.prod(batch_shape(linked, *ends)) * self.shape.states * self.shape.size
        length = max(1, self.arrays.block_cells // max(cells, 1))

        def add(index: Any, results: list[Any], count: int = length) -> list[Any]:
            t = index * length
            at = partial(self.at, t=t, axis=axis, count=count)
            outside = at(behind)[..., None] + self._entering(at(ahead))
            mask, olds = (weights * at(linked)[..., None])[..., None], list(map(at, results))
            leaves = list(map(at, pair)) if self.pullback else []
            shape = np.broadcast_shapes(*(x.shape for x in leaves or olds))
            parts = [self._derivative(2, outside, self._pair(linked, pair, t, count), mask, shape)]
            parts = self.pullback(*leaves, *parts) if self.pullback else parts
            return [
                self.arrays.insert(x, old + sum_to(part, old.shape), axis, t * (x.shape[axis] > 1))
                for x, old, part in zip(results, olds, parts)
            ]

        whole, rest = divmod(edges, length)
        results = self.arrays.loop(whole, add, [self.xp.zeros(s, behind.dtype) for s in shapes])
        return add(whole, results, rest) if rest else results

    def trace(self, linked: Any, *inputs: Any) -> list[Any]:
        xp, shape, axis = self.xp, self.shape, linked.ndim - 1
        tables, (scores, *rest) = inputs[: self.form.n_tables - 1], inputs[self.form.n_tables - 1 :]
        indices, uniforms = rest[:axis], rest[axis] if len(rest) > axis else None
        pair = self._logs(tables)[2:]
        draws = np.broadcast_shapes(*(x.shape[: indices[0].ndim] for x in rest))

        def of_draws(x: Any, *cells: Any) -> Any:
            where = [i[..., None] * (length > 1) for i, length in zip(indices, x.shape)]
            return x[(*where, 0, *cells)]

        def draw(logits: Any, t: Any) -> Any:
            logits = xp.broadcast_to(logits, (*draws, logits.shape[-1]))
            own = None if uniforms is None else 1 - self.at(uniforms, t, len(draws))[..., 0]
            return choose(logits, own, xp)[..., None]

        def step(index: Any, later: Any) -> Any:
            t, stride = shape.steps - 2 - index, shape.states // shape.size
            sources = xp.arange(shape.size) * stride + later // shape.size
            logits = of_draws(self.at(scores, t, axis), sources)
            logits = logits + of_draws(self._pair(linked, pair, t), sources, later % shape.size)
            return draw(logits, t) * stride + later // shape.size

        end = shape.steps - 1
        last = draw(of_draws(self.at(scores, end, axis), xp.arange(shape.states)), end)
        return [xp.moveaxis(self._scan_paths(step, last)[::-1, ..., 0], 0, -1) % shape.size]
