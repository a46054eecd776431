"""PySigma's recorded results, for every kind of input and under JAX."""

import json

from aeppl_sigma.errors import MessageError
from aeppl_sigma.messages import Message, MessageType

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from aeppl.transforms import ChainedTransform, ExpTransform, LocTransform, ScaleTransform
from aesara.graph.basic import Variable

from tests.messages.helpers import KINDS, Feed, needs_jax

AFFINE = ChainedTransform(
    [ScaleTransform(lambda: at.constant(-2.0, dtype="float64")), LocTransform(lambda: 1.0)], None
)


@pytest.fixture(scope="module")
def cases(data_dir):
    return json.loads((data_dir / "message_cases.json").read_text())


def argument(value, feed):
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        array = np.array(value["tensor"], value["dtype"])
        return feed(array) if array.dtype.kind == "f" else array
    if "message_type" in value:
        return MessageType[value["message_type"]]
    if "transform" in value:
        return ExpTransform() if value["transform"] == "exp" else AFFINE
    arguments = dict(value)
    return feed.message(MessageType[arguments.pop("type")], **arguments)


def call(case, feed):
    method, message = case["method"], argument(case["message"], feed)
    arguments = [argument(value, feed) for value in case["args"]]
    if method == "__init__":
        return message
    if method in ("isid", "shape"):
        return getattr(message, method)
    if method == "compose":
        return Message.compose(message, *arguments)
    return getattr(message or Message, method)(*arguments)


def pairs(case, result):
    """Each computed tensor or number, with what it should be."""
    expected = case["expected"]
    if "value" in expected:
        return [(result, expected["value"])]
    assert result.type.name == expected["type"], case["id"]
    found = [(result.parameter, expected["parameter"]), (result.weight, expected["weight"])]
    for name in ("particles", "log_densities"):
        found += zip(getattr(result, name) or (), expected[name] or (), strict=True)
    return found


def compare(case, found, expected):
    assert np.shape(found) == np.shape(expected), case["id"]
    np.testing.assert_allclose(found, np.array(expected, float), 1e-9, 1e-12, err_msg=case["id"])


@pytest.mark.parametrize("kind", KINDS)
def test_every_case(cases, kind):
    for case in cases:
        feed, expected = Feed(kind), case["expected"]
        if "raises" in expected:
            with pytest.raises(MessageError):
                result = call(case, feed)
                feed.value(result.weight if isinstance(result, Message) else result)
            continue
        result = call(case, feed)
        if case["method"] in ("shape", "size"):
            assert result == tuple(map(feed.shape, expected["value"])), case["id"]
            continue
        for tensor, value in pairs(case, result):
            compare(case, feed.value(tensor), value)
        if isinstance(result, Message):
            shape = tuple(
                tuple(expected[f"{n}_shape"]) for n in ("batch", "param", "sample", "event")
            )
            assert result.eval(feed.inputs).shape == shape, case["id"]
            assert kind == "symbolic" or result.shape == shape, case["id"]


@needs_jax
def test_every_case_under_jax(cases):
    for case in cases:
        if "raises" in case["expected"] or case["method"] in ("shape", "size"):
            continue
        feed = Feed("symbolic")
        symbolic = [p for p in pairs(case, call(case, feed)) if isinstance(p[0], Variable)]
        outputs = [tensor for tensor, _ in symbolic]
        if outputs:
            f = aesara.function(list(feed.inputs), outputs, mode="JAX", on_unused_input="ignore")
            for found, (_, expected) in zip(f(*feed.inputs.values()), symbolic):
                compare(case, found, expected)
