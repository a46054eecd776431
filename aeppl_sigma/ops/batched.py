"""The base of Ops that work on last axes and broadcast over all others, like a NumPy gufunc."""

from typing import Any, ClassVar

from aeppl_sigma.backend.shapes import broadcast_shapes, padded
from aeppl_sigma.ops.kernel_op import KernelOp

import aesara.tensor as at
from aesara.graph.basic import Apply
from aesara.tensor.type import TensorType


class BatchedOp(KernelOp):
    """One number for each cell of the broadcast leading axes.

    Attributes
    ----------
    core_ndims
        For each input, how many last axes the Op works on.
    dtype
        That of the output. By default it is the first input's.
    """

    core_ndims: ClassVar[tuple[int, ...]]
    dtype: ClassVar[str | None] = None

    def make_node(self, *inputs: Any) -> Apply:
        pairs = list(zip(map(at.as_tensor, inputs), self.core_ndims))
        depth = max(x.ndim - core for x, core in pairs)
        aligned = [padded(x, depth + core - x.ndim) for x, core in pairs]
        shape = broadcast_shapes(x.type.shape[:depth] for x in aligned)
        return Apply(self, aligned, [TensorType(self.dtype or aligned[0].dtype, shape)()])

    def infer_shape(self, fgraph: Any, node: Apply, shapes: Any) -> list[Any]:
        depth = node.outputs[0].ndim
        leading = [shape[:depth] for shape in shapes]
        return [at.extra_ops.broadcast_shape_iter(leading, arrays_are_shapes=True) if depth else ()]
