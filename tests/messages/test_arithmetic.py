from aeppl_sigma.errors import MessageError
from aeppl_sigma.messages import Message, MessageType

import aesara.tensor as at
import numpy as np
import pytest
from scipy import stats

from tests.messages.helpers import KINDS, Feed, assert_same, contents, weighted

TYPES = [MessageType.Parameter, MessageType.Particles, MessageType.Both]


def triple(rng, feed):
    batch = tuple(rng.integers(1, 4, rng.integers(1, 4)))
    sample = tuple(rng.integers(1, 5, rng.integers(1, 4)))
    base = contents(rng, batch, sample, sample, own=rng.random() < 0.5)
    shared = {name: base[name] for name in ("particles", "log_densities")}
    return [feed.message(**contents(rng, batch, sample, sample) | shared) for _ in range(3)], batch


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_vector_space_laws(kind, seed):
    rng, feed = np.random.default_rng(seed), Feed(kind)
    (a, b, c), batch = triple(rng, feed)
    s, t = rng.normal(size=batch), rng.normal()
    for left, right in [
        (a + b, b + a),
        ((a + b) + c, sum([b, c, a])),
        (a + Message.identity(), a * 1),
        (a + b + -1 * b, a),
        ((a + b) * feed(s), s * a + b * s),
        (a * (s + t), a * s + a * feed(t)),
        ((a * s) * t, a * (s * t)),
    ]:
        assert_same(left, right, feed)


def test_an_identity_gives_the_other_message_whatever_the_types():
    both = Message(**contents(np.random.default_rng(0)))
    for message in (both, *map(both.reduce_type, TYPES[:2])):
        for identity in map(Message.identity, TYPES):
            assert identity + message is message is message + identity
    assert not (both * 0).isid
    assert (Message.identity(TYPES[0]) + Message.identity(TYPES[1])).type is MessageType.Both


def test_an_identity_in_one_component_only():
    arguments = contents(np.random.default_rng(1))
    halves = Message(**arguments | {"parameter": 0}), Message(**arguments | {"log_weight": None})
    assert not any(half.isid for half in halves)
    assert_same(halves[0] + halves[1], Message(**arguments))


def test_attributes_merge_and_operands_stay_as_they_were():
    a, b = weighted([[1, 2]], x=1), weighted([[1, 2]], y=2)
    total = a
    total += b
    total *= 2
    assert total.attr == (a + Message(MessageType.Both, y=2)).attr == {"x": 1, "y": 2}
    assert a.attr == {"x": 1}
    np.testing.assert_allclose(a.weight.data, [[1 / 3, 2 / 3]])


def test_misuse_raises():
    a, normal = weighted([[1, 2]]), Message.from_family("normal", 0, 1)
    for operation in (
        lambda: a + 1,
        lambda: a + normal,
        lambda: a + weighted([[1, 2], [3, 4]]),
        lambda: a + weighted([[1, 2, 3]]),
        lambda: a + Message(MessageType.Undefined),
        lambda: normal + Message.from_family("gamma", 1, 1),
        lambda: Message(MessageType.Undefined) * 2,
        lambda: a * a,
        lambda: a * [1, 2],
        lambda: a.diff_param(normal),
        lambda: a.diff_weight(normal),
    ):
        with pytest.raises(MessageError, match="Expected"):
            operation()


def test_batches_of_run_time_size_do_not_broadcast():
    feed = Feed("symbolic")
    total = weighted([[1.0, 2.0]], feed) + weighted([[1.0, 2.0]] * 3, feed)
    with pytest.raises(MessageError, match=r"\(1,\) for the other batch, got \(3,\)"):
        feed.value(total.weight)


@pytest.mark.parametrize("kind", KINDS)
def test_zero_weights(kind):
    feed = Feed(kind)
    a = weighted([[0.0, 1.0, 3.0]], feed)
    np.testing.assert_allclose(feed.value((a * 0).weight), [[1 / 3] * 3])
    np.testing.assert_allclose(feed.value((a * 2).weight), [[0, 0.1, 0.9]])
    for operation in (lambda: a * -1, lambda: a + weighted([[1.0, 0.0, 0.0]], feed)):
        with pytest.raises(MessageError):
            feed.value(operation().weight)


@pytest.mark.parametrize("kind", ["constant", "shared"])
def test_the_product_of_thousands_is_exact(kind):
    a = weighted([[1e-3, 2e-3]], Feed(kind))
    total = sum([a] * 2000).eval()
    np.testing.assert_allclose(total.log_weight.data, [[-2000 * np.log(2), 0]], atol=1e-8)
    np.testing.assert_allclose(total.log_scale.data, 2000 * np.log(2e-3))


def test_product_multiplies_densities_and_estimates_their_overlap():
    x = stats.norm.ppf((np.arange(4000) + 0.5) / 4000, 1, 3)
    base = Message(
        MessageType.Particles,
        (1,),
        (),
        x.shape,
        (1,),
        0,
        [x[:, None]],
        1,
        [stats.norm.logpdf(x, 1, 3)],
    )
    a, b = (base.event_reweight(stats.norm.logpdf(x, mean)[None]) for mean in (0, 2))
    product = a.product(b)
    np.testing.assert_allclose([m.data.item() for m in product.moments()], [1, 0.5], rtol=1e-5)
    np.testing.assert_allclose(product.log_scale.data, stats.norm.logpdf(2, 0, 2**0.5), rtol=1e-5)


def test_same_particles_is_a_bool_when_it_can_be_decided():
    x, y = at.vector("x"), at.vector("y")

    def on(values):
        return Message(
            MessageType.Particles, (1,), (), (2,), (1,), 0, [values[:, None]], [[1, 2]], [values]
        )

    assert on(x).same_particles_as(on(x)) is True
    assert on(x).same_particles_as(weighted([[1, 2, 3]])) is False
    undecided = on(x).same_particles_as(on(y))
    for condition in (undecided, ~undecided, undecided & True, undecided | ~undecided):
        with pytest.raises(TypeError, match="symbolic boolean"):
            bool(condition)
