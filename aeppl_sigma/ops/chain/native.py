"""The queries of the chain Op on the C kernel, for tables that are stored."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

from aeppl_sigma.ops.chain.shape import Form, batch_shape
from aeppl_sigma.ops.probabilities import largest_gradient

import numpy as np


class Native:
    """Calls the kernel, which works in float64."""

    def __init__(self, kernel: ModuleType, form: Form, dtype: str) -> None:
        self.kernel, self.form, self.wanted, self.summed = kernel, form, form.wanted, form.summed
        self.steps, self.dtype, self.cap = form.shape.steps, dtype, largest_gradient(dtype)
        self.linear = sum(linear << role for role, linear in enumerate(form.linear))

    def forward(self, *tables: Any) -> Sequence[Any]:
        return self.kernel.forward(self.steps, self.linear, *tables, True)

    def backward(self, linked: Any, *inputs: Any) -> Sequence[Any]:
        shapes: list[Any] = [None] * 3
        for role, shape in zip(self.wanted, self._shapes(linked, inputs[:3], inputs[-1])):
            shapes[role] = shape
        options = (self.linear if self.summed is None else 0, self.cap, *shapes)
        results = self.kernel.backward(self.steps, self.linear, linked, *inputs, *options)
        return [results[role] for role in self.wanted]

    def _shapes(self, linked: Any, tables: Sequence[Any], weights: Any) -> list[tuple[int, ...]]:
        batch = () if self.summed is None else batch_shape(linked, *tables, weights)
        return self.form.result_shapes(batch, tables)

    def filter(self, *tables: Any, maxima: bool = False) -> Sequence[Any]:
        return self.kernel.filter(self.steps, self.linear, *tables, maxima)

    def trace(self, *inputs: Any) -> Sequence[Any]:
        tables, (scores, *rest) = inputs[: self.form.n_tables], inputs[self.form.n_tables :]
        ndim = scores.ndim - 2
        draws = np.broadcast_shapes(*(x.shape[: rest[0].ndim] for x in rest))
        indices = [index * (length > 1) for index, length in zip(rest[:ndim], scores.shape)]
        sequences = np.broadcast_to(np.ravel_multi_index(indices, scores.shape[:ndim]), draws)
        uniforms = None
        if len(rest) > ndim:
            uniforms = np.broadcast_to(rest[ndim], (*draws, self.steps)).reshape(-1, self.steps)
        paths = self.paths(tables, scores, sequences.ravel(), uniforms)
        if self.form.shape.order > 1:
            paths %= self.form.shape.size
        return [paths.reshape(*draws, self.steps)]

    def paths(self, tables: Sequence[Any], scores: Any, sequences: Any, uniforms: Any) -> Any:
        """States ``(draws, steps)``, given each draw's position in the flattened batch."""
        draws = sequences, np.argsort(sequences, kind="stable"), uniforms, None
        return self.kernel.trace(self.steps, self.linear, *tables, scores, *draws)
