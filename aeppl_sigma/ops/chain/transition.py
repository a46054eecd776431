"""A table of transitions that is too large to store, as an expression of smaller tensors."""

from collections.abc import Sequence

from aeppl_sigma.backend.gradients import gradient
from aeppl_sigma.backend.graphs import leaves, placeholder
from aeppl_sigma.ops.fusion.contract import cotangent, log_contract
from aeppl_sigma.ops.leaves import map_leaves

from aesara.graph.basic import Constant
from aesara.tensor.var import TensorVariable


class Transition:
    """An inner graph that gives the log table on any stretch of rows and time.

    Attributes
    ----------
    leaves
        Placeholders with the axes of the table.
    cells, table
        Its log values: as an expression, and computed in one fused loop.
    """

    def __init__(self, leaves: Sequence[TensorVariable], table: TensorVariable) -> None:
        self.leaves, self.cells, self.table = list(leaves), table, log_contract([table], ())

    @classmethod
    def of(cls, table: TensorVariable) -> "tuple[Transition, list[TensorVariable]] | None":
        """The transition and the values of its leaves; None if `table` is no expression."""
        detached: dict[TensorVariable, TensorVariable] = {}

        def detach(leaf: TensorVariable) -> TensorVariable:
            # Literals stay inside, where the fusion rewrite can simplify with them.
            if all(leaf.broadcastable) and all(isinstance(x, Constant) for x in leaves([leaf])):
                return leaf
            shape = list(leaf.type.shape)
            for axis in (0, -3):
                shape[axis] = 1 if shape[axis] == 1 else None
            return detached.setdefault(leaf, placeholder(shape, leaf.dtype))

        inner = map_leaves(table, detach)
        inputs = list(detached.values())
        return None if inner in inputs else (cls(inputs, inner), list(detached))

    def pullback(self, wanted: Sequence[int]) -> tuple[list[TensorVariable], list[TensorVariable]]:
        """The graph from the leaves and the table's cotangent to the gradients of some leaves."""
        seed = self.table.type()
        gradients = gradient({self.cells: cotangent(seed)}, [self.leaves[i] for i in wanted])
        return [*self.leaves, seed], gradients
