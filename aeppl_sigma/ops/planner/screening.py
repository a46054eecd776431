"""Array-speed tests that spare a hopeless graph the search for an order."""

import itertools
from collections.abc import Sequence

from aeppl_sigma.ops.planner.ordering import elimination_order

import numpy as np
import scipy.sparse

_FEW_FACTORS = 5000
_SAMPLE = 4000
_PEELING_ROUNDS = 30


def hopeless_cells(sizes: Sequence[int], groups: Sequence[np.ndarray], bound: float) -> float:
    """A count of at least `bound` cells that a part of the graph alone needs, or else 0."""
    if sum(map(len, groups)) < _FEW_FACTORS:
        return 0.0
    adjacency = _adjacency(len(sizes), groups)
    cells = _dense_core_cells(adjacency, np.log2(sizes), np.log2(bound))
    if cells or len(sizes) < 5 * _SAMPLE:
        return cells
    return _sample_cells(adjacency, np.asarray(sizes), bound)


def _adjacency(count: int, groups: Sequence[np.ndarray]) -> scipy.sparse.csr_array:
    columns = [pair for group in groups for pair in itertools.permutations(group.T, 2)]
    ends = np.concatenate([np.zeros((2, 0), np.int64), *columns], axis=1)
    return scipy.sparse.csr_array((np.ones(len(ends[0]), np.bool_), tuple(ends)), (count, count))


def _dense_core_cells(adjacency: scipy.sparse.csr_array, bits: np.ndarray, most: float) -> float:
    """Where every variable of a set has too many neighbours in it, the first to go has too."""
    left = np.ones(len(bits), bool)
    for _ in range(_PEELING_ROUNDS):
        cliques = adjacency @ (bits * left) + bits
        wide = left & (cliques >= most)
        if not wide.any():
            break
        if wide.sum() == left.sum():
            return 2.0 ** min(cliques[wide].min(), 1000.0)
        left = wide
    return 0.0


def _sample_cells(adjacency: scipy.sparse.csr_array, sizes: np.ndarray, bound: float) -> float:
    """Search a ball in the middle of the graph: the whole is no easier than a part."""
    from scipy.sparse.csgraph import breadth_first_order

    start = int(np.argmax(np.diff(adjacency.indptr)))
    found = breadth_first_order(adjacency, start, return_predecessors=False)
    middle = found[len(found) // 2]
    ball = breadth_first_order(adjacency, middle, return_predecessors=False)[:_SAMPLE]
    ball.sort()
    lists = adjacency[ball][:, ball].tolil().rows
    order, cells = elimination_order(
        dict(enumerate(map(set, lists))), sizes[ball].tolist(), bound, 0
    )
    return cells if order is None else 0.0
