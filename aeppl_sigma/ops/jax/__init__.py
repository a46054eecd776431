"""The JAX forms of our Ops. Importing this package imports JAX."""

from typing import Any

from aeppl_sigma.ops.kernel_op import KernelOp

from aesara.link.jax.dispatch import jax_funcify


@jax_funcify.register(KernelOp)
def _kernel_op(op: KernelOp, node: Any, **kwargs: Any) -> Any:
    return op.jax_form(node)


def prepare_for_linker(fgraph: Any) -> None:
    """Ready a graph for Aesara's JAX linker."""
