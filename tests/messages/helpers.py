"""Building messages from arrays, in each of the ways that a user can."""

import importlib.util

from aeppl_sigma.backend.graphs import placeholder
from aeppl_sigma.messages import Message, MessageType
from aeppl_sigma.messages.tensors import run

import aesara
import numpy as np
import pytest
from aesara.graph.basic import Variable

needs_jax = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
KINDS = ["constant", "shared", "symbolic"]


class Feed:
    """Turns arrays into constants, shared variables or inputs of run-time size."""

    def __init__(self, kind="constant"):
        self.kind, self.inputs = kind, {}

    def __call__(self, array):
        array = np.asarray(array)
        if self.kind == "constant":
            return array
        if self.kind == "shared":
            return aesara.shared(array)
        variable = placeholder([None] * array.ndim, array.dtype.name)
        self.inputs[variable] = array
        return variable

    def shape(self, shape):
        return (None,) * len(shape) if self.kind == "symbolic" else tuple(shape)

    def message(self, msg_type, batch_shape, **contents):
        for name, value in contents.items():
            if name.endswith("_shape"):
                contents[name] = self.shape(value)
            elif name in ("particles", "log_densities") and value is not None:
                contents[name] = [self(np.array(part, float)) for part in value]
            elif name in ("parameter", "weight", "log_weight") and np.ndim(value):
                contents[name] = self(np.array(value, float))
        return Message(msg_type, self.shape(batch_shape), **contents)

    def values(self, *tensors):
        variables = [tensor for tensor in tensors if isinstance(tensor, Variable)]
        results = iter(run(variables, self.inputs))
        return [next(results) if isinstance(t, Variable) else t for t in tensors]

    def value(self, tensor):
        return self.values(tensor)[0]


def contents(rng, batch=(2, 3), sample=(4, 3), event=(2, 1), own=False):
    """Random arguments for a Both message. With `own`, each batch entry has its particles."""
    front = batch if own else ()
    return {
        "msg_type": MessageType.Both,
        "batch_shape": batch,
        "param_shape": (2,),
        "sample_shape": sample,
        "event_shape": event,
        "parameter": rng.normal(size=(*batch, 2)),
        "particles": [rng.normal(size=(*front, k, e)) for k, e in zip(sample, event)],
        "log_weight": rng.normal(size=batch + sample),
        "log_densities": [rng.normal(size=(*front, k)) for k in sample],
    }


def weighted(weight, feed=None, particles=None, **kwargs):
    """A Particles message with one batch dimension and one variable."""
    batch, count = np.shape(weight)
    return (feed or Feed()).message(
        MessageType.Particles,
        (batch,),
        sample_shape=(count,),
        event_shape=(1,),
        particles=[np.arange(count)[:, None] if particles is None else particles],
        log_densities=[np.zeros(count)],
        **({"log_weight": weight} if kwargs.pop("log", False) else {"weight": weight}),
        **kwargs,
    )


def tensors_of(message):
    parts = [*(message.particles or ()), *(message.log_densities or ())]
    return [message.parameter, message.weight, message.log_scale, *parts]


def assert_same(first, second, feed=None):
    feed = feed or Feed()
    assert first.type is second.type
    assert first.eval(feed.inputs).shape == second.eval(feed.inputs).shape
    pairs = zip(feed.values(*tensors_of(first)), feed.values(*tensors_of(second)), strict=True)
    for a, b in pairs:
        np.testing.assert_allclose(a, b, rtol=1e-10, atol=1e-12)
