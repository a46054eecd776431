from aeppl_sigma.errors import MessageError
from aeppl_sigma.messages import Message, MessageType

import numpy as np
import pytest
from scipy.special import logsumexp

from tests.messages.helpers import KINDS, Feed, assert_same, contents

# Each method, with what it does to an array that has the batch shape (2, 3, 1) in front.
MOVES = [
    ("batch_permute", [(2, 0, -2)], lambda x: np.moveaxis(x, 2, 0)),
    ("batch_unsqueeze", [-1], lambda x: x[:, :, :, None]),
    ("batch_index_select", [1, [2, 0, 2]], lambda x: x[:, [2, 0, 2]]),
    ("batch_index_put", [1, [2, 0, 1]], lambda x: x[:, [1, 2, 0]]),
    ("batch_diagonal", [1, 0], lambda x: np.stack([x[0, 0], x[1, 1]], 1)),
    ("batch_narrow", [1, 2], lambda x: x[:, :2]),
    ("batch_flatten", [(1, 0)], lambda x: x.swapaxes(0, 1).reshape(1, 6, *x.shape[3:])),
    ("batch_reshape", [(-1, 2)], lambda x: x.reshape(3, 2, *x.shape[3:])),
    ("batch_expand", [(-1, 3, 4)], lambda x: x.repeat(4, 2)),
]
FILLS = [
    ("batch_index_put", [0, [3, 1]]),
    ("batch_broaden", [0, 4]),
    ("batch_diag_embed", [0, 1, 2]),
    ("batch_summarize", [0]),
]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("method", "args", "move"), MOVES)
def test_particles_of_each_entry_are_carried_along(kind, method, args, move):
    arguments, feed = contents(np.random.default_rng(0), (2, 3, 1), own=True), Feed(kind)
    moved = {name: move(arguments[name]) for name in ("parameter", "log_weight")}
    moved |= {name: list(map(move, arguments[name])) for name in ("particles", "log_densities")}
    expected = Message(**arguments | moved | {"batch_shape": moved["parameter"].shape[:-1]})
    result = getattr(feed.message(**arguments, note=1), method)(*args)
    assert result.attr == {"note": 1}
    assert_same(result, expected, feed)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("method", "args"), FILLS)
def test_merging_and_filling_need_equal_particles(kind, method, args):
    arguments, feed = contents(np.random.default_rng(1), own=True), Feed(kind)
    with pytest.raises(MessageError, match="same particles"):
        feed.value(getattr(feed.message(**arguments), method)(*args).weight)
    for name in ("particles", "log_densities"):
        arguments[name] = [x[[0, 0]] for x in arguments[name]]
    result = getattr(feed.message(**arguments), method)(*args).eval(feed.inputs)
    column = arguments["particles"][0][0]
    column = column[:, None, None] if method == "batch_diag_embed" else column
    expected = np.broadcast_to(column, (*result.b_shape, 4, 2))
    np.testing.assert_array_equal(result.particles[0].data, expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(4))
def test_inverse_pairs(kind, seed):
    rng, feed = np.random.default_rng(seed), Feed(kind)
    batch = tuple(rng.integers(1, 4, rng.integers(1, 4)))
    message, n = feed.message(**contents(rng, batch)), len(batch)
    dim = int(rng.integers(-n, n))
    index, order = feed(rng.permutation(6)[: batch[dim]]), rng.permutation(n)
    targets = rng.permutation(n + 1)[:2]
    for result in (
        message.batch_index_put(dim, index).batch_index_select(dim, index),
        message.batch_broaden(dim, 5).batch_narrow(dim, batch[dim]),
        message.batch_diag_embed(-1, *targets).batch_diagonal(*targets),
        message.batch_permute(order).batch_permute(np.argsort(order)),
        message.batch_flatten().batch_reshape(batch),
        message.batch_unsqueeze(dim).batch_summarize(dim),
    ):
        assert_same(result, message, feed)


def test_fills_and_summaries_act_on_unnormalised_weights():
    arguments = contents(np.random.default_rng(2))
    message = Message(**arguments)
    np.testing.assert_allclose(message.batch_broaden(0, 3).log_scale.data[2], np.log(12))
    for source in (message, message.batch_broaden(0, 5)):
        summary = source.batch_summarize(0, reduce="sum")
        np.testing.assert_allclose(summary.parameter.data, arguments["parameter"].sum(0))
        expected = logsumexp(arguments["log_weight"].sum(0), (1, 2))
        np.testing.assert_allclose(summary.log_scale.data, expected)


def test_an_identity_stays_one():
    result = Message(MessageType.Both, (2, 3)).batch_diag_embed().batch_summarize(0).batch_flatten()
    assert result.isid and result.b_shape == (9,)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("method", "args"),
    [
        ("batch_permute", [(0, 0)]),
        ("batch_permute", [(0,)]),
        ("batch_unsqueeze", [3]),
        ("batch_index_select", [0, [2]]),
        ("batch_index_select", [0, [-1]]),
        ("batch_index_select", [0, [0.5]]),
        ("batch_index_put", [0, [1, 1]]),
        ("batch_index_put", [0, [1]]),
        ("batch_diagonal", [0, -2]),
        ("batch_diag_embed", [0, 2, -1]),
        ("batch_narrow", [0, 3]),
        ("batch_broaden", [0, 2]),
        ("batch_summarize", [0, "max"]),
        ("batch_flatten", [()]),
        ("batch_reshape", [(4, -1)]),
        ("batch_reshape", [(-1, -1)]),
        ("batch_expand", [(4, 3)]),
    ],
)
def test_misuse_raises(kind, method, args):
    feed = Feed(kind)
    message = feed.message(**contents(np.random.default_rng(3)))
    with pytest.raises(MessageError, match="Expected"):
        getattr(message, method)(*args).eval(feed.inputs)
