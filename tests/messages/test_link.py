from types import SimpleNamespace

from aeppl_sigma.errors import MessageError
from aeppl_sigma.messages import LinkData, Message, MessageType

import aesara
import numpy as np
import pytest
from scipy.spatial.distance import cosine

from tests.messages.helpers import KINDS, Feed, assert_same, contents, weighted

ENDS = SimpleNamespace(name="x"), SimpleNamespace(name="f")


def link(shape=((), (), (), ()), **options):
    return LinkData(*ENDS, True, shape, **options)


def rewritten(old, new, **options):
    result = link(**options)
    result.write(old)
    assert result.new is True and result.read() is old and result.new is False
    result.write(new)
    return result


def is_new(old, new, feed, **options):
    result = rewritten(old, new, **options)
    changed = bool(feed.value(result.new))
    kept = new if changed or options.get("worst_case") else old
    assert_same(result.memory, kept, feed)
    return changed


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(2))
def test_each_threshold_is_the_stated_distance(kind, seed):
    rng, feed = np.random.default_rng(seed), Feed(kind)
    a, b = rng.dirichlet(np.ones(4), (2, 3))
    parameters = [
        feed.message(MessageType.Parameter, (3,), param_shape=(4,), parameter=x) for x in (a, b)
    ]
    weights = weighted(a, feed), weighted(b, feed)
    for pair, worst_case, distance in [
        (parameters, False, np.linalg.norm(a - b, axis=1).mean()),
        (parameters, True, np.abs(a - b).max()),
        (weights, False, np.mean(list(map(cosine, a, b)))),
        (weights, True, np.abs(np.log(a / b)).max()),
    ]:
        assert is_new(*pair, feed, epsilon=distance * 0.999, worst_case=worst_case)
        assert not is_new(*pair, feed, epsilon=distance * 1.001, worst_case=worst_case)


@pytest.mark.parametrize("kind", KINDS)
def test_what_counts_as_different_between_both_messages(kind):
    feed = Feed(kind)
    base, other = (contents(np.random.default_rng(seed)) for seed in (0, 1))
    old = feed.message(**base)
    for name in ("parameter", "particles", "log_densities", "log_weight"):
        new = feed.message(**base | {name: other[name]})
        assert is_new(old, new, feed) == (name != "log_weight")
        assert is_new(old, new, feed, worst_case=True)
    assert rewritten(old, old.reduce_type(MessageType.Parameter)).new is True


def test_undefined_messages_and_other_shapes_are_always_new():
    undefined = Message(MessageType.Undefined)
    assert rewritten(undefined, undefined).new is True
    assert rewritten(weighted([[1, 1]]), weighted([[1, 1]] * 2)).new is True
    assert rewritten(weighted([[1, 1]]), weighted([[1, 1, 1]])).new is True


@pytest.mark.parametrize("worst_case", [False, True])
def test_an_identity_counts_as_uniform(worst_case):
    identity = Message.identity(MessageType.Particles)
    for weight, expected in (([[2, 2]], False), ([[1, 2]], True)):
        assert rewritten(identity, weighted(weight), worst_case=worst_case).new is expected
        assert rewritten(weighted(weight), identity, worst_case=worst_case).new is expected
    assert rewritten(identity, identity, worst_case=worst_case).new is False
    feed = Feed("symbolic")
    assert is_new(identity, weighted([[1.0, 2.0]], feed), feed, worst_case=worst_case)


def test_worst_case_sees_one_entry_among_many_and_equates_zeros():
    old = np.tile([0.0, 1.0, 1.0], (5000, 1))
    new = old.copy()
    assert rewritten(weighted(old), weighted(new), worst_case=True).new is False
    new[17, 0] = 1e-30
    assert rewritten(weighted(old), weighted(new), worst_case=True).new is True
    assert rewritten(weighted(old), weighted(new)).new is False


def test_an_unread_message_stays_new_and_check_diff_can_be_skipped():
    data, message = link(), weighted([[1, 2]])
    data.write(message)
    data.write(message)
    assert data.new is True and data.read(clone=True) is not message
    data.write(message, check_diff=False, clone=True)
    assert data.new is True and data.memory is not message
    assert_same(data.memory, message)


def test_shapes():
    data = link(((1,), (), (None,), (1,)), colour="red")
    assert (data.memory, data.new, data.attr, data.read()) == (None, False, {"colour": "red"}, None)
    for message in (Message.identity(), Message.from_family("normal", 0, 1), weighted([[1, 2]])):
        data.write(message)
    for misuse in (weighted([[1, 2]] * 2), "message"):
        with pytest.raises(MessageError):
            data.write(misuse)
    data.reset_shape(((2,), (), (), ()))
    assert data.memory is None and data.new is False
    data.write(weighted([[1, 2]] * 2))


@pytest.mark.parametrize("mode", [aesara.Mode("py", "fast_run"), "JAX"])
def test_a_symbolic_write_compiles_and_refuses_truth_testing(mode):
    if mode == "JAX":
        pytest.importorskip("jax")
    weight = aesara.tensor.matrix("weight")
    old = weighted([[1, 3]])
    data = rewritten(old, old.event_reweight(aesara.tensor.log(weight)))
    with pytest.raises(MessageError, match="symbolic boolean"):
        bool(data.new)
    with aesara.config.change_flags(cxx=""):
        f = aesara.function([weight], [data.new, data.memory.weight], mode=mode)
    for given, changed, kept in (([1, 3.001], False, 0.25), ([1, 1.0], True, 0.5)):
        new, memory = f(np.array([given]))
        assert new == changed and memory[0, 0] == pytest.approx(kept, rel=1e-12)
