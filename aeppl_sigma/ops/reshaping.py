"""A checked reshape as one node that needs no compiler, however many tables pass through it."""

from collections.abc import Sequence
from typing import Any

from aeppl_sigma.backend.numpy_ops import NodeFunction
from aeppl_sigma.errors import ModelError
from aeppl_sigma.ops.kernel_op import KernelOp

from aesara.graph.basic import Apply
from aesara.tensor.type import TensorType
from aesara.tensor.var import TensorVariable


class CheckedReshape(KernelOp):
    """Takes a tensor of shape `expected` to the static `shape`, or raises `ModelError`.

    Aesara's own check costs a compiler run for each distinct message, and five nodes.

    Examples
    --------
    >>> import aesara.tensor as at
    >>> CheckedReshape((2, 3), (1, 2, 3), "Expected shape (2, 3)")(at.dmatrix()).type.shape
    (1, 2, 3)
    """

    __props__ = ("expected", "shape", "demand")
    view_map = {0: [0]}

    def __init__(self, expected: Sequence[int], shape: Sequence[int], demand: str = "") -> None:
        self.expected, self.shape, self.demand = tuple(expected), tuple(shape), demand

    def make_node(self, x: TensorVariable) -> Apply:
        return Apply(self, [x], [TensorType(x.dtype, self.shape)()])

    def numpy_form(self, node: Apply) -> NodeFunction:
        def reshape(x: Any) -> Any:
            if x.shape != self.expected:
                raise ModelError(f"{self.demand}, not {x.shape}.")
            return x.reshape(self.shape)

        return reshape

    jax_form = fastest_form = numpy_form

    def grad(self, inputs: Sequence[Any], output_grads: Sequence[Any]) -> list[TensorVariable]:
        return [CheckedReshape(self.shape, self.expected)(output_grads[0])]
