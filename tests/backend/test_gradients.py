from aeppl_sigma.backend.evaluator import evaluate
from aeppl_sigma.backend.gradients import gradient

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from aesara.gradient import NullTypeGradError, disconnected_grad, undefined_grad

from tests.ops.test_fusion import random_graph


@pytest.mark.parametrize("seed", range(8))
def test_it_equals_aesaras_gradient(seed):
    inputs, values, cost = random_graph(np.random.default_rng(seed))
    flat = inputs[0].flatten()
    cost += flat.max() * flat[flat.argmin()] + at.sort(flat)[0] + disconnected_grad(flat).sum()
    wrt = [*inputs, flat]
    outputs = gradient(cost, wrt) + aesara.grad(cost, wrt, disconnected_inputs="ignore")
    results = evaluate(outputs, dict(zip(inputs, values)))
    for found, expected in zip(results[: len(wrt)], results[len(wrt) :]):
        np.testing.assert_allclose(found, expected, atol=1e-12)


def test_a_deep_graph_with_cotangents_along_the_way():
    x = y = at.dscalar()
    for _ in range(1200):
        y = y + x
    one = at.constant(1.0, dtype="float64")
    assert evaluate(gradient({y: one, x: one, 2 * y: one}, [x]), {x: np.array(0.0)}) == [3604]


def test_an_undefined_gradient_raises():
    x = at.dscalar()
    with pytest.raises(NullTypeGradError):
        gradient(undefined_grad(x), [x])
