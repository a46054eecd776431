"""Plates whose entries each read one row of two tables of logs, as the tokens of a topic model."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from aeppl_sigma.backend.evaluator import toposort, value_of
from aeppl_sigma.backend.graphs import as_float, constant, leaves
from aeppl_sigma.backend.shapes import reshaped
from aeppl_sigma.backend.walks import dependents, maker
from aeppl_sigma.graph.tables import Table
from aeppl_sigma.inference.elimination.lookups import plain
from aeppl_sigma.inference.vmp.groups import take
from aeppl_sigma.inference.vmp.polynomials import copied_inputs
from aeppl_sigma.ops.pick import Pick
from aeppl_sigma.ops.row_pairs import RowPairs

import numpy as np
from aesara.tensor.var import TensorVariable as Tensor
from scipy import sparse

_CHUNK = 4096


class Pairs(NamedTuple):
    """The `tables` of a block, as their distinct `rows` and the `counts` of each pair of those."""

    tables: Sequence[Table]
    rows: tuple[Tensor, Tensor]
    counts: Any

    @classmethod
    def of(cls, tables: Sequence[Table], inputs: Mapping[Any, Any]) -> "Pairs | None":
        """None unless there are two tables, which only copy statistics."""
        found = [
            own
            for table in tables
            if len(tables) == 2 and table.count and (own := _rows(table, inputs))
        ]
        if len(found) != 2:
            return None
        (a, i), (b, j) = found
        return cls(tables, (a, b), sparse.csr_matrix((np.ones(len(i)), (i, j))))

    @property
    def log_partition(self) -> Tensor:
        """The log of the sum over the block."""
        indices = (constant(x, "int64") for x in self.counts.nonzero())
        return RowPairs()(*self.rows, *indices, as_float(self.counts.data))[0]


def _rows(table: Table, inputs: Mapping[Any, Any]) -> tuple[Tensor, np.ndarray] | None:
    """If a table only copies statistics for each entry: its distinct rows, and each entry's."""
    (slot, *others), values = table.slots, table.log_values
    sources = [x for x in leaves([values]) if x not in inputs and not hasattr(x, "data")]
    if others or len(sources) != 1 or not np.array_equal(slot.entries, np.arange(slot.block.count)):
        return None
    (source,), size = sources, math.prod(sources[0].type.shape)
    steps = dependents(toposort([values]), sources) - {source}
    if size > 1 << 24 or not all(copied_inputs(x) or isinstance(maker(x), Pick) for x in steps):
        return None
    # Each statistic is replaced by its position, from 1. The log of a known probability is not
    # positive, and a gap holds 0.
    probe = np.arange(1, size + 1, dtype=source.dtype).reshape(source.type.shape)
    found = value_of(plain(values), {**inputs, source: probe})[0]
    found = np.broadcast_to(found, (table.count, slot.block.size))
    last, firsts = np.full(size + 1, -1), np.maximum(found[:, 0], 0).astype(np.int64)
    last[firsts] = np.arange(table.count)
    rows, index = found[last[last >= 0]], (np.cumsum(last >= 0) - 1)[firsts]
    chunks = (slice(start, start + _CHUNK) for start in range(0, table.count, _CHUNK))
    if (rows < 0).any() or not all(
        np.array_equal(rows.take(index[x], 0), found[x]) for x in chunks
    ):
        return None
    rows = rows.astype(np.int64)
    copies = take(reshaped(source, (size,)), np.maximum(rows - 1, 0))
    return copies if rows.all() else copies * as_float(rows > 0), index
