"""Loopy propagation on blocks and symbolic tables, for the lattices of models."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from aeppl_sigma.backend.progress import progress as progress_bar
from aeppl_sigma.errors import ModelError
from aeppl_sigma.graph.tables import Block, Table
from aeppl_sigma.inference.loopy.beliefs import Beliefs
from aeppl_sigma.inference.loopy.decoding import find_mode
from aeppl_sigma.inference.loopy.layout import Layout, Weights, Wiring
from aeppl_sigma.inference.loopy.propagation import Propagation
from aeppl_sigma.inference.methods import Loopy
from aeppl_sigma.ops import compile_graph

import numpy as np
from aesara.graph.basic import Variable


def layout_of(blocks: Iterable[Block], tables: Sequence[Table]) -> Layout:
    """The layout of blocks and symbolic tables."""
    wirings = [Wiring(t.slots, t.count, t.log_values.type.shape[1] == 1) for t in tables]
    return Layout(blocks, wirings)


def weights_by_row(layout: Layout, arrays: Sequence[np.ndarray]) -> Iterator[Weights]:
    """The weights of each row, from the value of each table."""
    for wiring, array in zip(layout.wirings, arrays):
        if array.size and not array.max() < np.inf:
            names = ", ".join(repr(slot.block.name) for slot in wiring.slots) or "the data"
            raise ModelError(f"A log density over {names} is NaN or +inf. Check its parameters.")
    (rows,) = np.broadcast_shapes((1,), *(array.shape[:1] for array in arrays))
    for row in range(rows):
        yield layout.pack([array[row % len(array)] for array in arrays])


class TablePropagation:
    """Loopy propagation on `tables`, whose log values are functions of `inputs`.

    It compiles once, and each call takes one value for each input. Rows are independent problems.
    The tables of all rows of a call are stored at once, so split the rows by `bytes_per_row`.

    Raises
    ------
    TooLarge
        If even one row needs more memory than `method` allows.
    """

    def __init__(
        self,
        blocks: Iterable[Block],
        tables: Sequence[Table],
        inputs: Sequence[Variable],
        method: Loopy,
        device: str = "cpu",
    ) -> None:
        self.layout, self.method = layout_of(blocks, tables), method
        self._propagation = Propagation(self.layout, device)
        self.layout.check_size(method.memory_limit, self._propagation.native)
        self.cells, self.bytes_per_row = self.layout.cells, self._propagation.bytes
        outputs = [table.log_values for table in tables]
        self._evaluate: Callable[..., Sequence[Any]] = compile_graph(inputs, outputs, device)

    def __call__(self, values: Sequence[Any], progress: bool = False) -> Beliefs:
        """Propagate in each row."""
        with progress_bar("sweeps", enabled=progress) as advance:
            rows = self._weights(values)
            runs = [self._propagation.run(row, None, self.method, advance=advance) for row in rows]
        return Beliefs(self.layout, runs)

    def mode(self, values: Sequence[Any], progress: bool = False) -> dict[Block, np.ndarray]:
        """The ``(rows, count)`` states of each block in the joint mode, by max-product."""
        with progress_bar("sweeps", enabled=progress) as advance:
            rows = self._weights(values)
            states = np.stack(
                [find_mode(self._propagation, row, None, self.method, advance) for row in rows]
            )
        return {block: self.layout.entries_of(states, block) for block in self.layout.blocks}

    def _weights(self, values: Sequence[Any]) -> Iterator[Weights]:
        return weights_by_row(self.layout, self._evaluate(*values))
