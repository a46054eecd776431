"""The recursions in log space, one step at a time, on NumPy or a library like it."""

import math
from collections.abc import Callable, Sequence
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

    def at(self, x: Any, t: Any, axis: int) -> Any:
        """Step `t` of `x`, with its time axis kept."""
        return self.xp.asarray(x) if x.shape[axis] == 1 else self.arrays.slice(x, axis, t, 1)

    def add_at(self, x: Any, part: Any, t: Any, axis: int) -> Any:
        """`x` with `part`, summed to its shape, added to step `t`."""
        total = self.at(x, t, axis) + sum_to(part, x.shape)
        return self.arrays.insert(x, total, axis, 0 if x.shape[axis] == 1 else t)

    def _reduce(self, x: Any, axis: int, semiring: str = "sum") -> Any:
        return x.max(axis, keepdims=True) if semiring == "max" else log_sum(x, axis, self.xp, True)

    def _less(self, x: Any, total: Any) -> Any:
        """``x - total``, and -inf in an impossible sequence."""
        return self.xp.where(total == -np.inf, -np.inf, x - total)

    def _logs(self, tables: Sequence[Any]) -> list[Any]:
        logs = [self.xp.log(x) if linear else x for x, linear in zip(tables, self.form.linear)]
        return [*logs, *tables[3:]]

    def _pair(self, linked: Any, pair: Sequence[Any], t: Any) -> Any:
        """The log table between steps `t` and ``t + 1``."""
        axis = linked.ndim - 1
        parts = [self.at(x, t, axis) for x in pair]
        table = self.inner(*parts)[0] if self.inner else parts[0]
        table = self.xp.where(self.at(linked, t, axis)[..., None, None], table, 0)
        return self.xp.broadcast_to(table, (*table.shape[:-2], *self.shape.cells("pair")))

    def _sweep(self, semiring: str, linked: Any, tables: Sequence[Any]) -> tuple[Any, Any]:
        """The normalised log message into each step, and the logs of the normalisers."""
        xp, shape, axis = self.xp, self.shape, linked.ndim - 1
        initial, unary, *pair = tables
        batch = batch_shape(linked, *tables)

        def record(message: Any, t: Any, messages: Any, scales: Any) -> tuple[Any, ...]:
            scale = self._reduce(message, -1, semiring)
            message = self._less(message, scale)
            stored = self.add_at(messages, message, t, axis)
            return message, stored, self.add_at(scales, scale, t, axis)

        def step(t: Any, state: Any) -> Any:
            weighted = state[0] + self.at(unary, t, axis)
            cells = weighted[..., None] + self._pair(linked, pair, t)
            cells = cells.reshape(*batch, 1, shape.size, shape.states)
            return record(self._reduce(cells, -2, semiring)[..., 0, :], t + 1, *state[1:])

        messages = xp.zeros((*batch, shape.steps, shape.states), unary.dtype)
        scales = xp.zeros((*batch, shape.steps, 1), unary.dtype)
        start = record(xp.broadcast_to(initial, (*batch, 1, shape.states)), 0, messages, scales)
        return self.arrays.loop(shape.steps - 1, step, start)[1:]

    def forward(self, linked: Any, *tables: Any) -> list[Any]:
        logs = self._logs(tables)
        messages, scales = self._sweep("sum", linked, logs)
        last = self._reduce(messages[..., -1, :] + logs[1][..., -1, :], -1)
        total = (scales.sum(-2) + last)[..., 0]
        return [total, messages, self.xp.asarray(0)]

    def filter(self, linked: Any, *tables: Any, maxima: bool = False) -> list[Any]:
        logs, semiring = self._logs(tables), "max" if maxima else "sum"
        messages, scales = self._sweep(semiring, linked, logs)
        weighted = messages + logs[1]
        local = self._reduce(weighted, -1, semiring)
        return [self._less(weighted, local), (self.xp.cumsum(scales, -2) + local)[..., 0]]

    def backward(self, linked: Any, *inputs: Any) -> list[Any]:
        xp, shape, axis = self.xp, self.shape, linked.ndim - 1
        *tables, _, messages, middle, weights = inputs
        initial, unary, *pair = logs = self._logs(tables)
        if xp is np and middle != 0:  # the kernel wrote the messages, in its own way
            messages = self._sweep("sum", linked, logs)[0]
        batch = batch_shape(linked, *tables, weights)
        weights = weights[..., None, None]
        cap = math.log(largest_gradient(unary.dtype))

        def derivative(role: int, outside: Any, table: Any, weights: Any) -> Any:
            linear = self.form.linear[role] and self.form.summed is None
            return weights * xp.exp(xp.minimum(outside if linear else outside + table, cap))

        def node(t: Any, beta: Any, results: dict[int, Any]) -> None:
            if 1 in results:
                own, outside = self.at(unary, t, axis), self.at(messages, t, axis) + beta
                outside = self._less(outside, self._reduce(outside + own, -1))
                results[1] = self.add_at(results[1], derivative(1, outside, own, weights), t, axis)

        def step(index: Any, state: Any) -> Any:
            beta, results = state[0], dict(state[1])
            t = shape.steps - 2 - index
            node(t + 1, beta, results)
            ahead = xp.tile(beta + self.at(unary, t + 1, axis), shape.size)
            ahead = ahead.reshape(*batch, 1, shape.states, shape.size)
            table = self._pair(linked, pair, t)
            beta = self._reduce(table + ahead, -1)[..., 0]
            behind = self.at(messages, t, axis) + self.at(unary, t, axis)
            total = self._reduce(behind + beta, -1)[..., None]
            outside = self._less(behind[..., None] + ahead, total)
            mask = (weights * self.at(linked, t, axis)[..., None])[..., None]
            if leaves := self.form.wanted_leaves:
                parts = self._through(derivative(2, outside, table, mask), pair, t, axis)
                for leaf, part in zip(leaves, parts):
                    results[2 + leaf] = self.add_at(results[2 + leaf], part, t, axis)
            return self._less(beta, beta.max(-1, keepdims=True)), results

        shapes = self.form.result_shapes(batch, tables)
        results = {i: xp.zeros(s, unary.dtype) for i, s in zip(self.form.wanted, shapes)}
        state = xp.zeros((*batch, 1, shape.states), unary.dtype), results
        beta, results = self.arrays.loop(shape.steps - 1, step, state)
        node(0, beta, results)
        if 0 in results:
            outside = beta + self.at(unary, 0, axis)
            outside = self._less(outside, self._reduce(outside + initial, -1))
            results[0] = self.add_at(results[0], derivative(0, outside, initial, weights), 0, axis)
        return [results[position] for position in self.form.wanted]

    def _through(self, cotangent: Any, pair: Sequence[Any], t: Any, axis: int) -> list[Any]:
        """The gradients in the inputs that make up the pair table."""
        if self.pullback is None:
            return [cotangent]
        leaves = [self.at(x, t, axis) for x in pair]
        shape = np.broadcast_shapes(*(x.shape for x in leaves))
        return self.pullback(*leaves, sum_to(cotangent, shape))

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

        def step(index: Any, state: Any) -> Any:
            t, (later, path) = shape.steps - 2 - index, state
            stride = shape.states // shape.size
            sources = xp.arange(shape.size) * stride + later // shape.size
            logits = of_draws(self.at(scores, t, axis), sources)
            logits = logits + of_draws(self._pair(linked, pair, t), sources, later % shape.size)
            earlier = draw(logits, t) * stride + later // shape.size
            return earlier, self.add_at(path, earlier, t, len(draws))

        end = shape.steps - 1
        last = draw(of_draws(self.at(scores, end, axis), xp.arange(shape.states)), end)
        path = self.add_at(xp.zeros((*draws, shape.steps), last.dtype), last, end, len(draws))
        return [self.arrays.loop(end, step, (last, path))[1] % shape.size]
