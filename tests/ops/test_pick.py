from aeppl_sigma.backend.evaluator import Evaluator
from aeppl_sigma.backend.graphs import placeholder
from aeppl_sigma.ops.pick import pick

import aesara
import numpy as np
import pytest


@pytest.mark.parametrize("device", ["cpu", "jax"])
def test_values_and_gradients_broadcast(device):
    build = Evaluator
    if device == "jax":
        pytest.importorskip("jax")
        from aeppl_sigma.ops.jax import jax_function as build
    table, index = placeholder((2, 1, 3)), placeholder((4,), "int64")
    picked = pick(table, index)
    run = build([table, index], [picked, aesara.grad(picked.sum(), table)])
    result, gradient = run(np.arange(6.0).reshape(2, 1, 3), np.array([2, 2, 0, -1]))
    np.testing.assert_array_equal(result, [[2, 2, 0, -np.inf], [5, 5, 3, -np.inf]])
    np.testing.assert_array_equal(gradient, [[[1, 0, 2]]] * 2)
