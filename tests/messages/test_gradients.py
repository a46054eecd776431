"""Gradients of every operation, against finite differences and under JAX."""

from aeppl_sigma.messages import Message
from aeppl_sigma.ops import compile_graph

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from aeppl.transforms import ExpTransform
from aesara.graph.basic import Variable

from tests.messages.helpers import Feed, contents, needs_jax, tensors_of, weighted

OPERATIONS = {
    "arithmetic": lambda m: m.product(m * m.parameter[..., 0]) + m,
    "select": lambda m: m.batch_index_select(1, [2, 0, 2]).batch_permute([1, 0]),
    "put": lambda m: m.batch_index_put(0, [3, 1]).batch_narrow(1, 2).batch_broaden(1, 3),
    "diagonal": lambda m: m.batch_diagonal().batch_diag_embed(),
    "reshape": lambda m: m.batch_flatten([1, 0]).batch_reshape([3, 1, -1]).batch_expand([3, 2, 2]),
    "summarize": lambda m: m.batch_unsqueeze(0).batch_summarize(1),
    "reweight": lambda m: m.event_reweight(at.sin(m.log_weight)).event_marginalize(0),
    "grid": lambda m: m.event_marginalize(1, grid=True),
    "concatenate": lambda m: m.event_concatenate([1, 0]).event_transform(ExpTransform()),
    "differences": lambda m: m.diff_param(m * 2) + m.diff_weight(m * 2),
    "mvnormal": lambda m: m.to_parameter("mvnormal", size=12).to_particles(m).log_scale,
}


def cost_and_gradients(name):
    feed = Feed("symbolic")
    result = OPERATIONS[name](feed.message(**contents(np.random.default_rng(0))))
    tensors = tensors_of(result) if isinstance(result, Message) else [result]
    cost = sum(at.sin(tensor).sum() for tensor in tensors if isinstance(tensor, Variable))
    gradients = aesara.grad(cost, list(feed.inputs), disconnected_inputs="ignore")
    return list(feed.inputs), [cost, *gradients], list(feed.inputs.values())


@pytest.mark.parametrize("name", OPERATIONS)
def test_gradients_match_finite_differences(name):
    inputs, outputs, values = cost_and_gradients(name)
    f, rng = compile_graph(inputs, outputs), np.random.default_rng(1)
    steps = [1e-6 * rng.normal(size=value.shape) for value in values]
    change = f(*map(np.add, values, steps))[0] - f(*map(np.subtract, values, steps))[0]
    predicted = sum((g * step).sum() for g, step in zip(f(*values)[1:], steps))
    np.testing.assert_allclose(predicted, change / 2, rtol=1e-5)


@needs_jax
@pytest.mark.parametrize("name", OPERATIONS)
def test_gradients_under_jax(name):
    inputs, outputs, values = cost_and_gradients(name)
    found = aesara.function(inputs, outputs, mode="JAX")(*values)
    for a, b in zip(found, compile_graph(inputs, outputs)(*values)):
        np.testing.assert_allclose(a, b, rtol=1e-7, atol=1e-9)


def test_gradients_are_finite_at_zero_weights_and_zero_distances():
    feed = Feed("symbolic")
    message = weighted([[0.0, 1.0, 3.0]], feed) * feed(2.0)
    normal = Message.from_family("normal", feed([1.0]), 1)
    cost = message.weight[0, 1] + message.log_scale[0] + normal.diff_param(normal * 1)
    gradients = aesara.grad(cost, list(feed.inputs), disconnected_inputs="ignore")
    assert all(np.isfinite(gradient).all() for gradient in feed.values(*gradients))
