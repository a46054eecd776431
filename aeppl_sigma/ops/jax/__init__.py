"""Tracing graphs with JAX. Importing this package imports JAX."""

from aeppl_sigma.ops.jax.linking import prepare_for_linker
from aeppl_sigma.ops.jax.tracing import jax_function

__all__ = ["jax_function", "prepare_for_linker"]
