import pickle

from aeppl_sigma.errors import MessageError, SigmaError
from aeppl_sigma.messages import Message, MessageType

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from aesara.graph.basic import Constant

from tests.messages.helpers import KINDS, Feed, assert_same, contents, needs_jax, weighted

ONES = np.ones((2, 3, 4, 3))


def test_type_membership_is_the_subset_relation():
    holds = {(a.name, b.name) for a in MessageType for b in MessageType if a in b}
    subsets = {("Undefined", b.name) for b in MessageType} | {(a.name, "Both") for a in MessageType}
    assert holds == subsets | {("Parameter", "Parameter"), ("Particles", "Particles")}


@pytest.mark.parametrize(
    "change",
    [
        {"msg_type": "Both"},
        {"msg_type": MessageType.Parameter},
        {"batch_shape": ()},
        {"batch_shape": 2},
        {"batch_shape": (2, 4)},
        {"param_shape": ()},
        {"sample_shape": (4,)},
        {"event_shape": (2, 2)},
        {"parameter": "text"},
        {"parameter": 1},
        {"particles": None},
        {"log_densities": [np.zeros(4), np.zeros(4)]},
        {"weight": ONES},
        {"log_weight": ONES * np.inf},
        {"log_weight": None, "weight": -ONES},
        {"log_weight": None, "weight": ONES * np.nan},
        {"log_weight": None, "weight": ONES * np.arange(3)[:, None, None]},
    ],
)
def test_misuse_of_the_constructor_raises(change):
    with pytest.raises(MessageError, match="Expected"):
        Message(**contents(np.random.default_rng(0)) | change)


@pytest.mark.parametrize("weight", [[[1.0, -1.0]], [[0.0, 0.0]], [[np.nan, 1.0]]])
def test_bad_symbolic_weights_raise_when_the_graph_runs(weight):
    feed = Feed("symbolic")
    message = weighted(weight, feed)
    for compute in (lambda: message.eval(feed.inputs), lambda: feed.value(message.weight)):
        with pytest.raises(MessageError, match="non-negative"):
            compute()


def test_run_time_sizes_are_checked_and_do_not_broadcast():
    weight, density = at.matrix("weight"), at.vector("density")
    message = Message(
        MessageType.Particles, (None,), (), (None,), (1,), 0, [density[:, None]], weight, [density]
    )
    assert message.eval({weight: np.ones((2, 3)), density: np.zeros(3)}).shape[::2] == ((2,), (3,))
    with pytest.raises(MessageError, match=r"\(None, 3\) for weight, got \(2, 1\)"):
        message.eval({weight: np.ones((2, 1)), density: np.zeros(3)})
    with pytest.raises(MessageError, match="a value for density"):
        message.eval({weight: np.ones((2, 1))})
    with pytest.raises(MessageError, match="for the input weight"):
        message.eval({weight: np.ones(3), density: np.zeros(3)})


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("own", [False, True])
def test_eval_gives_constants_and_keeps_everything(kind, own):
    arguments, feed = contents(np.random.default_rng(1), own=own), Feed(kind)
    result = feed.message(**arguments, note=[1]).eval(feed.inputs)
    assert isinstance(result.weight, Constant) and result.attr == {"note": [1]}
    weights = np.exp(arguments["log_weight"])
    total = weights.sum((2, 3))
    np.testing.assert_allclose(result.weight.data, weights / total[..., None, None])
    np.testing.assert_allclose(result.log_scale.data, np.log(total))
    assert_same(result, Message(**arguments))


def test_eval_reads_shared_variables_anew_and_starts_no_compiler(monkeypatch):
    monkeypatch.setattr("subprocess.Popen", None)
    value = aesara.shared(np.array([[1.0, 2.0]]))
    message = Message(MessageType.Parameter, (1,), (2,), parameter=value) * 2
    before = message.eval()
    value.set_value(np.array([[3.0, 4.0]]))
    assert before.parameter.data.tolist() == [[2, 4]]
    assert message.eval().parameter.data.tolist() == [[6, 8]]


def test_arrays_are_copied_and_small_dtypes_widened():
    weight = np.array([[100, 27]], np.int8)
    message = Message(MessageType.Particles, [1], [], [2], [1], 0, [[[0], [1]]], weight, [[0, 0]])
    weight[:] = 1
    np.testing.assert_allclose(message.weight.data, [[100 / 127, 27 / 127]], rtol=1e-14)


def test_float32():
    with aesara.config.change_flags(floatX="float32"):
        message = Message(**contents(np.random.default_rng(2)))
        message = (message.product(message) * 0.5).event_reweight(ONES).event_marginalize(0)
        assert {message.weight.dtype, message.log_scale.dtype} == {"float32"}


def test_clone_and_pickle_are_deep():
    message = Message(**contents(np.random.default_rng(3)), note=[1])
    for copy in (message.clone(), pickle.loads(pickle.dumps(message))):
        assert_same(copy, message)
        assert copy.attr == message.attr and copy.attr["note"] is not message.attr["note"]
        assert not np.shares_memory(copy.parameter.data, message.parameter.data)


def test_compose_undoes_reduce_type():
    both = Message(**contents(np.random.default_rng(4)))
    parameter, particles = map(both.reduce_type, (MessageType.Parameter, MessageType.Particles))
    assert_same(Message.compose(particles, parameter), both)
    for other in (parameter, both, Message.identity(MessageType.Particles), weighted([[1, 2]])):
        with pytest.raises(MessageError):
            Message.compose(parameter, other)


def test_an_unknown_device_raises():
    with pytest.raises(SigmaError, match="abacus"):
        weighted([[1, 2]]).to_device("abacus")


@needs_jax
def test_eval_on_jax_agrees_and_raises_the_same_errors():
    feed = Feed("symbolic")
    message = feed.message(**contents(np.random.default_rng(5)))
    moved = (message.to_device("jax") * 2).event_marginalize(0).eval(feed.inputs)
    assert moved.device == "jax" and isinstance(moved.weight, Constant)
    assert_same((moved + moved).eval(), moved.to_device("cpu") * 2)
    assert_same(moved, (message * 2).event_marginalize(0), feed)
    with pytest.raises(MessageError, match="non-negative"):
        weighted([[1.0, -1.0]], feed).to_device("jax").eval(feed.inputs)
    other = weighted([[1.0, 1.0]], feed, particles=[[5.0], [6.0]])
    with pytest.raises(MessageError, match="same particles"):
        (weighted([[1.0, 1.0]], feed).to_device("jax") + other).eval(feed.inputs)


def test_an_evaluated_message_does_not_follow_its_shared_variable():
    shared = aesara.shared(np.ones((2, 2)))
    evaluated = Message(MessageType.Parameter, (2,), (2,), parameter=shared).eval()
    shared.get_value(borrow=True)[...] = 5
    assert (evaluated.parameter.data == 1).all()


def test_masked_entries_are_refused():
    with pytest.raises(MessageError, match="masked"):
        Message(MessageType.Parameter, (1,), (2,), parameter=np.ma.masked_equal([[1, 9]], 9))
