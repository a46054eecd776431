"""Our Ops under ``aesara.function(..., mode="JAX")``."""

from collections.abc import Sequence
from typing import Any

from aeppl_sigma.backend.evaluator import Evaluator
from aeppl_sigma.backend.graphs import leaves
from aeppl_sigma.backend.jax_linker import jax_funcify, match_precision
from aeppl_sigma.backend.numpy_ops import NodeFunction, for_node
from aeppl_sigma.ops.fusion.rewrite import fuse
from aeppl_sigma.ops.jax.tracing import in_any_mode, jax_function
from aeppl_sigma.ops.kernel_op import KernelOp

from aesara.graph.basic import Apply, Constant, Variable
from aesara.graph.fg import FunctionGraph
from aesara.graph.op import HasInnerGraph
from aesara.tensor.type import TensorType


@jax_funcify.register(KernelOp)
def _kernel_op(op: KernelOp, node: Apply, **kwargs: Any) -> NodeFunction:
    return op.jax_form(node)


class TracedGraph(KernelOp):
    """A whole graph as one node, so that it is traced with our forms of Aesara's Ops."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        self.graph = (list(inputs), list(outputs))

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [output.type() for output in self.graph[1]])

    def numpy_form(self, node: Apply) -> NodeFunction:
        return for_node(Evaluator(self.graph[0], fuse(*self.graph)), node)

    def jax_form(self, node: Apply) -> NodeFunction:
        function = jax_function(*self.graph)
        # The Jacobian of a scalar costs no more than its gradient.
        scalar = [output.ndim for output in node.outputs] == [0]
        return for_node(in_any_mode(function) if scalar else function, node)


def _has_kernel_op(fgraph: FunctionGraph) -> bool:
    return any(
        isinstance(node.op, KernelOp)
        or (isinstance(node.op, HasInnerGraph) and _has_kernel_op(node.op.fgraph))
        for node in fgraph.apply_nodes
    )


def prepare_for_linker(fgraph: FunctionGraph) -> None:
    """Take over a graph that has one of our Ops. Others, and those that draw, stay Aesara's."""
    match_precision()
    if not _has_kernel_op(fgraph):
        return
    outputs = list(fgraph.outputs)
    inputs = [variable for variable in leaves(outputs) if not isinstance(variable, Constant)]
    if all(isinstance(variable.type, TensorType) for variable in inputs):
        for index, new in enumerate(TracedGraph(inputs, outputs).make_node(*inputs).outputs):
            fgraph.change_node_input("output", index, new, reason="aeppl_sigma_jax")
