"""The static description of a chain."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from aeppl_sigma.ops.chain.transition import Transition

import numpy as np

ROLES = ("initial", "unary", "pair")
"""The three tables of a chain, in the order in which Ops take them."""


@dataclass(frozen=True)
class Shape:
    """`steps` variables of `size` values, each of which depends on the `order` before it.

    The chain's state is a window of `order` variables, numbered with the latest varying fastest.
    So state ``i`` and the next value ``b`` lead to state ``(i * size + b) % states``.
    """

    steps: int
    size: int
    order: int = 1

    @property
    def states(self) -> int:
        """The number of windows."""
        return self.size**self.order

    def times(self, role: str) -> int:
        """The length of a table's time axis."""
        return {"initial": 1, "unary": self.steps, "pair": self.steps - 1}[role]

    def cells(self, role: str) -> tuple[int, ...]:
        """The axes that follow a table's time axis."""
        return (self.states, self.size) if role == "pair" else (self.states,)


@dataclass(frozen=True)
class Form:
    """A `Shape`, how the tables come, and what a backward pass is to give.

    The Ops take ``(linked, initial, unary, *pair)``. All have the same batch axes, which
    broadcast, and then a time axis, which may have length 1.

    Attributes
    ----------
    linear
        For each role, whether its table holds probabilities and not their logs.
    transition
        If given, `pair` holds the leaves of this expression, and not the table itself.
    wanted, summed
        The positions, from `initial` on, of the inputs whose derivatives are asked for. If `summed`
        is given, the results are beliefs instead, added up along those batch axes.
    """

    shape: Shape
    linear: tuple[bool, ...] = (False, False, False)
    transition: Transition | None = None
    wanted: tuple[int, ...] = ()
    summed: tuple[int, ...] | None = None

    @property
    def n_tables(self) -> int:
        """The number of inputs that are listed above."""
        return 3 + (len(self.transition.leaves) if self.transition else 1)

    @property
    def wanted_leaves(self) -> list[int]:
        """The positions within `pair` that are wanted."""
        return [position - 2 for position in self.wanted if position >= 2]

    def result_shapes(self, batch: Sequence[Any], tables: Sequence[Any]) -> list[tuple[Any, ...]]:
        """The shapes of the results of a backward pass."""
        if self.summed is None:
            return [tables[position].shape for position in self.wanted]
        batch = [1 if axis in self.summed else length for axis, length in enumerate(batch)]
        roles = [ROLES[position] for position in self.wanted]
        return [(*batch, self.shape.times(role), *self.shape.cells(role)) for role in roles]

    def compiled(self, compiler: Callable[..., Any]) -> tuple[Any, Any]:
        """The functions for the transition's table and for its leaves' gradients, if needed."""
        if self.transition is None:
            return None, None
        table = compiler(self.transition.leaves, [self.transition.table])
        pulls = self.wanted_leaves and self.summed is None
        return table, compiler(*self.transition.pullback(self.wanted_leaves)) if pulls else None


def batch_shape(linked: Any, *arrays: Any) -> tuple[int, ...]:
    """The broadcast of the batch axes."""
    ndim = linked.ndim - 1
    return np.broadcast_shapes(*(array.shape[:ndim] for array in (linked, *arrays)))
