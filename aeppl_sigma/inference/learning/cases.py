"""The data of `fit`, with their likelihood and expected counts under any tables.

All tables lie in one flat vector, in which each row of a table is a segment that sums to 1. The
expected counts of its cells are the gradient of the log-likelihood in their logs.
"""

import copy
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from aeppl_sigma.backend.resources import memory_limit
from aeppl_sigma.errors import TooLarge
from aeppl_sigma.inference.problem.observed import GAP
from aeppl_sigma.ops.arrays import NUMPY, Arrays
from aeppl_sigma.ops.network import Network

import numpy as np
from scipy.sparse import coo_array, csgraph

_CELLS_PER_PART = 3e4
"""The cost of one more network in each step, with a share of its planning, in cells."""


class _Part:
    """Some `rows` of the cases, and the network of the tables that hold their `unknown` variables.

    `families` lists the child of each of those tables.
    """

    def __init__(self, cases: "Cases", unknown: Sequence[int], rows: Any) -> None:
        self.rows = rows
        self.families = sorted({child for v in unknown for child in cases.touching[v]})
        scopes = [cases.scopes[child] for child in self.families]
        number = {v: i for i, v in enumerate(sorted(set().union(*scopes)))}
        states = cases.states[np.ix_(rows, list(number))]
        self.evidence, self.weights = _distinct(states)
        optional = set(np.flatnonzero((self.evidence == GAP).any(0)).tolist())
        groups = [np.array([[number[v] for v in scope]]) for scope in scopes]
        sizes, columns = [cases.sizes[v] for v in number], range(len(number))
        network = Network(sizes, groups, cases.memory, columns, optional, len(self.weights))
        self.solver: Any = network.solver()
        self.network, self.cells = network, network.schedule.cells


def _distinct(states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows, and how often each occurs."""
    small = np.ascontiguousarray(states, np.int32)
    keys = small.view(f"V{4 * small.shape[1]}").ravel()
    _, first, counts = np.unique(keys, return_index=True, return_counts=True)
    return states[first], counts.astype(float)


class Cases:
    """The `states` ``(rows, variables)`` of a network whose variables come parents first.

    Attributes
    ----------
    complete, known
        The counts where a variable and its parents are all observed; and those among them that no
        part counts again.
    hidden
        Whether some variable that bears on the data is never observed.
    """

    arrays: Arrays = NUMPY

    def __init__(self, sizes: list[int], scopes: list, states: np.ndarray, device: str) -> None:
        self.device = device
        self.sizes, self.scopes, self.states, self.memory = sizes, scopes, states, memory_limit()
        self.shapes = [tuple(sizes[v] for v in scope) for scope in scopes]
        self.ends = np.cumsum([math.prod(shape) for shape in self.shapes], dtype=int)
        widths = np.repeat(sizes, [math.prod(shape[:-1]) for shape in self.shapes]).astype(int)
        self._segments = np.repeat(np.arange(len(widths)), widths)
        gaps = states == GAP
        # A variable with no observed descendant sums out to 1, and nothing is learned of it.
        self.touching: dict[int, list[int]] = defaultdict(list)
        for child in reversed(range(len(sizes))):
            if child in self.touching or not gaps[:, child].all():
                for v in scopes[child]:
                    self.touching[v].append(child)
        unknown = [v for v in sorted(self.touching) if gaps[:, v].any()]
        self.hidden = any(gaps[:, v].all() for v in unknown)
        self.parts = self._parts(unknown, gaps) if unknown else []
        covered = np.zeros(states.shape, bool)
        for part in self.parts:
            covered[np.ix_(part.rows, part.families)] = True
        self.complete, self.known = np.zeros((2, len(self._segments)))
        for scope, *tables in zip(scopes, self.tables(self.complete), self.tables(self.known)):
            whole = ~gaps[:, scope].any(1)
            cells = np.ravel_multi_index(states[:, scope][whole].T, tables[0].shape)
            for table, chosen in zip(tables, (cells, cells[~covered[whole, scope[-1]]])):
                table.flat = np.bincount(chosen, minlength=table.size)

    def _parts(self, unknown: list[int], gaps: np.ndarray) -> list[_Part]:
        """One network for all gaps; or, if that is dearer, one for each set of adjacent gaps."""
        whole, cells = [], math.inf
        with suppress(TooLarge):
            whole = [_Part(self, unknown, np.flatnonzero(gaps[:, unknown].any(1)))]
            cells = whole[0].cells * len(whole[0].weights)
        clusters = self._clusters(gaps & np.isin(np.arange(len(self.sizes)), unknown))
        # For JAX, each part is also more code to compile.
        if cells < _CELLS_PER_PART * len(clusters) * (1 if self.device == "cpu" else 1e4):
            return whole
        try:
            return [_Part(self, *cluster) for cluster in clusters.items()]
        except TooLarge as error:
            raise TooLarge(
                "The unknown variables of some case are tied too closely for exact EM in "
                f"{self.memory:.3g} bytes. Drop the cases with most gaps, or some arrows."
            ) from error

    def _clusters(self, gaps: np.ndarray) -> dict[tuple[int, ...], list[int]]:
        """The rows that have each set of gaps which its known neighbours cut off from the rest."""
        rows, variables = np.nonzero(gaps)
        ids = np.cumsum(gaps).reshape(gaps.shape) - 1
        pairs = {p for v in self.touching for p in itertools.combinations(self.scopes[v], 2)}
        edges = [ids[:, [u, v]][gaps[:, u] & gaps[:, v]] for u, v in pairs]
        ends = np.concatenate([np.zeros((0, 2), int), *edges]).T
        adjacency = coo_array((np.ones(ends.shape[1]), tuple(ends)), (len(rows), len(rows)))
        labels = csgraph.connected_components(adjacency.tocsr(), directed=False)[1]
        members, clusters = defaultdict(list), defaultdict(list)
        for label, row, v in zip(labels.tolist(), rows.tolist(), variables.tolist()):
            members[label, row].append(v)
        for (_, row), cluster in members.items():
            clusters[tuple(cluster)].append(row)
        return clusters

    def on_device(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """``function(cases, *values)`` as a function of the values. For JAX it is one program."""
        if self.device == "cpu":
            return partial(function, self)
        from aeppl_sigma.ops.arrays_jax import JAX
        from aeppl_sigma.ops.jax.devices import jit_on, put_on
        from aeppl_sigma.ops.network.jax_solver import JaxSolver

        def traced(data: Any, *values: Any) -> Any:
            cases = copy.copy(self)
            cases.arrays, cases.parts = JAX, list(map(copy.copy, self.parts))
            for part, own in zip(cases.parts, data):
                part.solver, (part.evidence, part.weights) = JaxSolver(part.network), own
            return function(cases, *values)

        data = put_on(self.device, [(part.evidence, part.weights) for part in self.parts])
        return partial(jit_on(self.device, traced), data)

    def tables(self, cells: Any) -> list[Any]:
        """A view of each variable's table."""
        return [x.reshape(s) for x, s in zip(self.arrays.xp.split(cells, self.ends), self.shapes)]

    def totals(self, cells: Any) -> Any:
        """For each cell, the sum of its row."""
        count = int(self._segments.max(initial=0)) + 1
        return self.arrays.sum_at(count, self._segments, cells)[self._segments]

    def normalised(self, counts: Any) -> Any:
        """The probabilities, which are uniform in a row without counts."""
        counts = counts + (self.totals(counts) == 0)
        return counts / self.totals(counts)

    def _with_logs(self, probs: Any) -> Iterator[tuple[_Part, list[Any]]]:
        with np.errstate(divide="ignore"):
            logs = [table[None, None] for table in self.tables(self.arrays.xp.log(probs))]
        return ((part, [logs[child] for child in part.families]) for part in self.parts)

    def expected_counts(self, probs: Any) -> Any:
        """The E-step."""
        tables = self.tables(self.known)
        for part, logs in self._with_logs(probs):
            wanted = dict.fromkeys(range(len(logs)), (1, 1, False))
            found = part.solver.gradient(logs, part.evidence, part.weights, wanted)
            for child, own in zip(part.families, found):
                tables[child] = tables[child] + own[0, 0]
        return self.arrays.xp.concatenate([table.ravel() for table in tables])

    def objective(self, probs: Any, prior: float) -> Any:
        """The log-likelihood, with `prior` more cases in each cell. EM never lowers it."""
        parts, xp, counts = self._with_logs(probs), self.arrays.xp, self.known + prior
        total = sum(dot(p.weights, p.solver.log_partition(logs, p.evidence)) for p, logs in parts)
        with np.errstate(divide="ignore"):
            return total + dot(counts, xp.log(xp.where(counts > 0, probs, 1)))


def dot(a: Any, b: Any) -> Any:
    """The inner product, without BLAS, which would wake threads that compete with the kernel's."""
    return (a * b).sum()
