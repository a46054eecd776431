"""Running one form of a kernel Op on arrays."""

from aeppl_sigma.backend.graphs import placeholder

import numpy as np
import pytest


def run(op, form, *values):
    """The result of the "native", "numpy" or "jax" form of `op`."""
    node = op.make_node(*(placeholder(value.shape, value.dtype.name) for value in values))
    if form == "jax":
        jax = pytest.importorskip("jax")
        from aeppl_sigma.ops.jax.devices import enable_x64

        with enable_x64(True):
            return jax.tree.map(np.asarray, jax.jit(op.jax_form(node))(*values))
    with np.errstate(all="ignore"):
        return (op.numpy_form if form == "numpy" else op.fastest_form)(node)(*values)
