"""Small random factor graphs of each structure, and their answers by brute force."""

from aeppl_sigma.backend.graphs import placeholder
from aeppl_sigma.graph.tables import Block, Slot, Table

import numpy as np
from scipy.special import logsumexp

ROWS = 3


class Problem:
    """Blocks, and tables whose values are inputs: sums of two leaves, broadcast at random."""

    def __init__(self, seed, zeros=0.05):
        self.rng, self.zeros = np.random.default_rng(seed), zeros
        self.blocks, self.tables, self.leaves, self.values = [], [], [], {}

    def block(self, *shape, size=2):
        self.blocks.append(Block(f"b{len(self.blocks)}", shape, size))
        return self.blocks[-1]

    def table(self, *slots, count=None):
        """`slots` are ``(block, NumPy index)``, and the indices broadcast."""
        picked = [np.arange(block.count).reshape(block.shape)[index] for block, index in slots]
        entries = [e.ravel() for e in np.broadcast_arrays(*picked)]
        count = len(entries[0]) if slots else count
        full = [ROWS, count, *(block.size for block, _ in slots)]
        same_in_time = self.rng.random() < 0.4
        leaves = []
        for _ in range(2):
            shape = [n if self.rng.random() < 0.75 else 1 for n in full]
            shape[1] = 1 if same_in_time else shape[1]
            value = self.rng.normal(size=shape)
            if np.prod(shape[2:]) > 2:
                value[self.rng.random(shape) < self.zeros] = -np.inf
            leaves.append(placeholder([None if shape[0] > 1 else 1, *shape[1:]]))
            self.values[leaves[-1]] = value
        self.leaves.append(leaves)
        made = tuple(Slot(block, e) for (block, _), e in zip(slots, entries))
        self.tables.append(Table(made, count, leaves[0] + leaves[1]))


class Truth:
    """Every joint state of a problem, with its log weight in each row."""

    def __init__(self, problem, keep=lambda table, factor: True):
        sizes = [block.size for block in problem.blocks for _ in range(block.count)]
        joint = np.indices(sizes).reshape(len(sizes), -1).T
        ends = np.cumsum([block.count for block in problem.blocks])
        self.sizes = sizes
        self.states = {b: joint[:, end - b.count : end] for b, end in zip(problem.blocks, ends)}
        self.log_weights = np.zeros((ROWS, len(joint)))
        for table, leaves in zip(problem.tables, problem.leaves):
            shape = (ROWS, table.count, *(slot.block.size for slot in table.slots))
            values = np.broadcast_to(sum(problem.values[leaf] for leaf in leaves), shape)
            for factor in range(table.count):
                if keep(table, factor):
                    cells = values[:, factor][(slice(None), *self._cells(table, factor))]
                    self.log_weights += cells.reshape(ROWS, -1)
        self.log_partition = logsumexp(self.log_weights, 1)
        self.possible = self.log_partition > -np.inf
        self.probs = np.exp(self.log_weights - np.nan_to_num(self.log_partition)[:, None])

    def _cells(self, table, factor):
        return [self.states[slot.block][:, slot.entries[factor]] for slot in table.slots]

    def belief(self, block):
        marks = self.states[block][..., None] == np.arange(block.size)
        return np.einsum("rj,jes->res", self.probs, marks)

    def table_belief(self, table):
        belief = np.zeros((ROWS, table.count, *(slot.block.size for slot in table.slots)))
        for row, factor in np.ndindex(ROWS, table.count):
            cells = self._cells(table, factor) or [np.zeros(self.probs.shape[1], int)]
            np.add.at(np.atleast_1d(belief[row, factor, ...]), tuple(cells), self.probs[row])
        return belief

    def number(self, states):
        """The position of joint states that are given block by block."""
        return np.ravel_multi_index(np.concatenate(list(states), 1).T, self.sizes)


ALL, HEAD, TAIL = np.s_[...], np.s_[:-1], np.s_[1:]


def mixture(p):
    g, z = p.block(size=3), p.block(5)
    p.table((g, ALL))
    p.table((z, ALL))
    p.table((z, ALL), (g, ALL))
    p.table(count=4)
    return {g: "plate", z: "plate"}


def nested_plates(p):
    g, groups, z = p.block(), p.block(3), p.block(2, 3)
    p.zeros /= 10
    p.table((groups, ALL), (g, ALL))
    p.table((z, ALL), (groups, ALL))
    p.table(
        (g, ALL), (z, np.s_[None, :, :, None]), (groups, np.tile([[0], [1], [2]], (2, 1, 1, 2)))
    )
    p.table((groups, p.rng.integers(3, size=40)), (g, ALL))
    return {g: "plate", groups: "plate", z: "plate"}


def ragged_plates(p):
    groups, z = p.block(3, size=3), p.block(6)
    parent, seen = p.rng.integers(3, size=6), p.rng.permutation(6)[:4]
    p.table((z, ALL), (groups, parent))
    p.table((groups, parent[seen]), (z, seen))
    p.table((z, p.rng.integers(6, size=9) ** 2 // 5))
    return {groups: "plate", z: "plate"}


def partly_tied(p):
    groups, z = p.block(3), p.block(6)
    first, second = p.rng.integers(3, size=(2, 6))
    p.table((z, ALL), (groups, first))
    p.table((z, TAIL), (groups, second[1:]))
    return {}


def degenerate(p):
    one, empty, alone, z = p.block(2, size=1), p.block(0), p.block(2, size=3), p.block(3)
    p.table((z, np.s_[:, None]), (one, ALL))
    p.table((empty, ALL), (z, 0))
    p.table((one, 0), (one, 1))
    return dict.fromkeys([one, empty, alone, z], "plate")


def hidden_markov(p):
    start, z = p.block(size=3), p.block(6, size=3)
    p.table((start, ALL))
    p.table((start, ALL), (z, 0))
    p.table((z, TAIL), (z, HEAD))
    p.table((z, ALL))
    return {start: "plate", z: "chain"}


def time_first(p):
    z, kinds = p.block(4, 2), p.block(2)
    p.table((z, HEAD), (z, TAIL), (kinds, ALL))
    p.table((z, 0))
    p.table((z, ALL))
    return {z: "chain", kinds: "plate"}


def time_in_the_middle(p):
    z, g = p.block(2, 3, 2), p.block()
    p.table((z, np.s_[:, :-1]), (z, np.s_[:, 1:]))
    p.table((z, np.s_[:, 0]), (g, ALL))
    p.table((g, ALL), (z, ALL))
    return {z: "chain", g: "plate"}


def third_order(p):
    start, z = p.block(2), p.block(8)
    p.table((start, ALL))
    p.table((start, 0), (start, 1), (z, 0))
    p.table((start, 1), (z, 0), (z, 1))
    p.table((z, HEAD), (z, TAIL))
    p.table((z, np.s_[3:]), (z, np.s_[:-3]), (z, np.s_[1:-2]))
    p.table((z, ALL))
    return {z: "chain"}


def coupled(p):
    a, b = p.block(4), p.block(4, size=3)
    p.table((a, HEAD), (a, TAIL), (b, HEAD))
    p.table((b, HEAD), (b, TAIL))
    p.table((b, ALL), (a, ALL))
    p.table((b, 0))
    return {a: "chain", b: "chain"}


def alternating(p):
    a, b = p.block(5), p.block(5)
    p.table((a, ALL), (b, ALL))
    p.table((b, HEAD), (a, TAIL))
    return {}


def ragged_sequences(p):
    z, emitted = p.block(8), p.block(3)
    edges = np.array([0, 1, 3, 4, 6])
    p.table((z, edges), (z, edges + 1))
    p.table((z, [0, 3, 6]))
    p.table((z, p.rng.integers(8, size=10)))
    p.table((emitted, ALL), (z, edges[:3]), (z, edges[:3] + 1))
    return {z: "chain", emitted: "plate"}


def many_states(p):
    z = p.block(4, size=9)
    p.table((z, HEAD), (z, TAIL))
    p.table((z, ALL))
    return {z: "chain"}


def crossed(p):
    a, b = p.block(3), p.block(6)
    p.table((a, np.s_[:, None]), (b, ALL))
    p.table((a, ALL))
    return {b: "plate"}


def tangle(p):
    z, leaves = p.block(9), p.block(3)
    pairs = np.array([p.rng.choice(9, 2, replace=False) for _ in range(14)])
    p.table((z, pairs[:, 0]), (z, pairs[:, 1]))
    p.table((leaves, ALL), (z, [4, 4, 7]))
    return {z: "network", leaves: "plate"}


def anything(p):
    shapes = [(), (), (2,), (3,), (4,), (2, 2)]
    blocks = [p.block(*shapes[i]) for i in p.rng.integers(len(shapes), size=3)]
    for _ in range(p.rng.integers(1, 5)):
        count = p.rng.integers(1, 5)
        chosen = [blocks[i] for i in p.rng.integers(3, size=p.rng.integers(1, 4))]
        entries = [(p.rng.integers(2) * np.arange(count) + p.rng.integers(4)) for _ in chosen]
        variables = [[(b, e % b.count) for b, e in zip(chosen, row)] for row in zip(*entries)]
        if all(len(set(row)) == len(row) for row in variables):
            where = [np.unravel_index(e % b.count, b.shape or 1) for b, e in zip(chosen, entries)]
            p.table(*((b, w if b.shape else ALL) for b, w in zip(chosen, where)))
    return {}


STRUCTURES = [
    *(mixture, nested_plates, ragged_plates, partly_tied, degenerate, crossed, tangle, anything),
    *(hidden_markov, time_first, time_in_the_middle, third_order, coupled, alternating),
    *(ragged_sequences, many_states),
]
