"""Random networks of tables, and their answers by enumeration."""

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp


@dataclass
class Case:
    sizes: list
    groups: list
    tables: list
    columns: list
    optional: set
    evidence: np.ndarray

    @property
    def rows(self):
        return max(len(x) for x in [self.evidence, *self.tables])

    def factors(self):
        for group, scopes in enumerate(self.groups):
            for position, scope in enumerate(scopes.tolist()):
                yield group, position % self.tables[group].shape[1], scope

    def spread(self, table, scope):
        """A table (rows, *sizes of scope), with an axis for every variable."""
        shape = [size if v in scope else 1 for v, size in enumerate(self.sizes)]
        return table.transpose(0, *1 + np.argsort(scope)).reshape(len(table), *shape)

    def log_joint(self, without=None):
        joint = np.zeros((self.rows, *self.sizes))
        for number, (group, position, scope) in enumerate(self.factors()):
            if number != without:
                joint += self.spread(self.tables[group][:, position], scope)
        for v, states in zip(self.columns, self.evidence.T[:, :, None]):
            allowed = (states < 0) | (states == np.arange(self.sizes[v]))
            joint += self.spread(np.where(allowed, 0, -np.inf), [v])
        return joint

    def log_partition(self):
        return logsumexp(self.log_joint().reshape(self.rows, -1), 1)

    def summed_to(self, scope, without=None):
        """The joint over Z, summed to (rows, *sizes of scope); 0 in an impossible row."""
        totals = self.log_partition()
        shifted = self.log_joint(without).T - np.where(totals == -np.inf, np.inf, totals)
        with np.errstate(over="ignore"):
            joint = np.exp(shifted).T
        return np.einsum(joint, range(len(self.sizes) + 1), [0, *[v + 1 for v in scope]])


def random_case(seed, n_variables=7, rows=1, spread=1.0, zeros=0.15, n_groups=7, arity=4):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([1, 2, 2, 2, 3, 3, 5], n_variables).tolist()
    groups, tables = [], []
    for _ in range(rng.integers(n_groups // 2, n_groups + 1)):
        first = rng.permutation(n_variables)[: rng.integers(arity + 1)]
        shape = [sizes[v] for v in first]
        others = [rng.permutation(n_variables)[: len(first)] for _ in range(6)]
        scopes = [first, *[scope for scope in others if [sizes[v] for v in scope] == shape]][:3]
        lead = (rng.choice([1, rows]), rng.choice([1, len(scopes)]))
        table = spread * rng.normal(size=(*lead, *shape))
        table[rng.random(table.shape) < zeros * (np.prod(shape) > 2)] = -np.inf
        groups.append(np.array(scopes))
        tables.append(table)
    columns = rng.permutation(n_variables)[: rng.integers(4)].tolist()
    optional = {v for v in columns if rng.random() < 0.5}
    states = [rng.integers(-(v in optional), sizes[v], rows) for v in columns]
    evidence = np.array(states, np.int64).reshape(len(columns), rows).T
    return Case(sizes, groups, tables, columns, optional, evidence)


def grid_edges(height, width):
    cells = np.arange(height * width).reshape(height, width)
    across = np.stack([cells[:, :-1].ravel(), cells[:, 1:].ravel()], 1)
    return np.concatenate([across, np.stack([cells[:-1].ravel(), cells[1:].ravel()], 1)])
