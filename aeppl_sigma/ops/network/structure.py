"""What the NumPy, native and JAX solvers of a network share: everything but the numbers."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from aeppl_sigma.ops.planner import plan

import numpy as np

Wanted = dict[int, tuple[int, int, bool]]
"""For some groups: the rows and the count of the derivative, which is summed along those that are
1, and whether it is to be in the exponentials of the log values."""


class Product(NamedTuple):
    """``out = sum(a * b)``, over the variables that `out` lacks. All three are tensor numbers."""

    out: int
    a: int
    b: int


class Structure:
    """The variables, scopes, evidence pattern and schedule of a network.

    The leaves of the schedule are the factors, group by group; then an indicator for each variable
    in `optional`; then ones. The derivative of log Z in tensor t is tensor ``n_tensors + t``,
    and the marginal of variable v is tensor ``2 * n_tensors + v``.

    Attributes
    ----------
    factors
        For each factor: its group, its position there, and its variables.
    fixed
        For each variable that is sliced out of the tables, its column of the evidence.
    indicators
        For each indicator leaf, its variable and that variable's column.
    offsets
        Where each variable's states start in a row of marginals, and at the end their total.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        groups: Sequence[np.ndarray],
        memory: float,
        columns: Sequence[int] = (),
        optional: Collection[int] = (),
        rows: int = 1,
    ) -> None:
        self.sizes: list[int] = np.asarray(sizes, np.int64).tolist()
        self.groups = [np.asarray(group, np.int64) for group in groups]
        self.memory, self.n_columns = memory, len(columns)
        self.fixed = {v: column for column, v in enumerate(columns) if v not in optional}
        self.indicators = [(v, column) for column, v in enumerate(columns) if v in optional]
        left = [1 if v in self.fixed else size for v, size in enumerate(self.sizes)]
        unary = np.array([v for v, _ in self.indicators], np.int64).reshape(-1, 1)
        self.schedule = plan(left, [*self.groups, unary], memory, rows)
        self.factors = [
            (number, position, scope)
            for number, group in enumerate(self.groups)
            for position, scope in enumerate(group.tolist())
        ]
        self.offsets = [0, *itertools.accumulate(self.sizes)]
        self.n_tensors = len(self.schedule.scopes)

    def shape(self, scope: Sequence[int]) -> tuple[int, ...]:
        """The sizes of these variables."""
        return tuple([self.sizes[v] for v in scope])

    def table_shape(self, group: int) -> tuple[int, ...]:
        """The count of a group's factors, then the sizes of their variables."""
        scopes = self.groups[group]
        return (len(scopes), *(self.shape(scopes[0]) if len(scopes) else [1] * scopes.shape[1]))

    def scope(self, tensor: int) -> tuple[int, ...]:
        """The variables of a tensor, a derivative or a marginal."""
        if tensor >= 2 * self.n_tensors:
            return (tensor - 2 * self.n_tensors,)
        return self.schedule.scopes[tensor % self.n_tensors]

    def summed(self, product: Product) -> tuple[int, ...]:
        """The variables that a product sums over: those of `a` first."""
        kept = self.scope(product.out)
        both = dict.fromkeys(self.scope(product.a) + self.scope(product.b))
        return tuple([v for v in both if v not in kept])

    def forward(self) -> list[Product]:
        """The products that give Z, which is the last tensor."""
        steps = enumerate(self.schedule.steps, self.schedule.n_leaves)
        return [Product(out, a, b) for out, (a, b) in steps]

    def backward(self, leaves: Collection[int]) -> Iterator[Product]:
        """The products that give the derivatives of all steps' results, and of these leaves."""
        shift = self.n_tensors
        for out, a, b in reversed(self.forward()):
            for operand, other in ((a, b), (b, a)):
                if operand >= self.schedule.n_leaves or operand in leaves:
                    yield Product(shift + operand, shift + out, other)


def count_rows(tables: Sequence[Any], evidence: Any) -> int:
    """The length to which the leading axes broadcast."""
    lengths = {len(evidence), *map(len, tables)} - {1}
    if len(lengths) > 1:
        raise ValueError(f"The tables of a network have different numbers of rows: {lengths}.")
    return lengths.pop() if lengths else 1
