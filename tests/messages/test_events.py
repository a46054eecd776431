from aeppl_sigma.errors import MessageError
from aeppl_sigma.messages import Message, MessageType

import aeppl
import aesara
import aesara.tensor as at
import numpy as np
import pytest
from aeppl.transforms import ScaleTransform, SimplexTransform
from scipy import stats
from scipy.special import logsumexp, softmax

from tests.messages.helpers import KINDS, Feed, assert_same, contents, weighted


def lattice(*columns):
    """Unweighted scalar particles, from pairs of values and log densities."""
    return Message(
        MessageType.Particles,
        batch_shape=(1,),
        sample_shape=[len(x) for x, _ in columns],
        event_shape=[1] * len(columns),
        particles=[x[:, None] for x, _ in columns],
        log_densities=[log_density for _, log_density in columns],
    )


def stratified(law, count):
    x = law.ppf((np.arange(count) + 0.5) / count)
    return x, law.logpdf(x)


def test_marginalizing_converges_under_a_non_uniform_proposal():
    errors = []
    for count in (8, 32, 512):
        (x, _), (y, _) = columns = [stratified(stats.norm(m, 2), count) for m in (-0.5, 1.5)]
        target = stats.norm.logpdf(x)[:, None] + stats.norm.logpdf(y, 0.8 * x[:, None], 0.6) + 3
        marginal = lattice(*columns).event_reweight(target[None]).event_marginalize(1)
        found = [t.data.item() for t in (*marginal.moments(), marginal.log_scale)]
        errors.append(np.abs(np.subtract(found, [0, 1, 3])).max())
    assert errors[0] > errors[1] > errors[2] and errors[2] < 5e-3


def test_grid_is_right_for_a_listed_support():
    rng = np.random.default_rng(0)
    joint = rng.dirichlet(np.ones(12)).reshape(1, 3, 4)
    columns = [(np.arange(k), np.log(rng.dirichlet(np.ones(k)))) for k in (3, 4)]
    message = lattice(*columns).event_reweight(np.log(joint))
    marginal = message.event_marginalize(1, grid=True)
    recovered = softmax(marginal.log_weight.data + columns[0][1])
    np.testing.assert_allclose(recovered, joint.sum(2))
    np.testing.assert_allclose(marginal.log_scale.data, message.log_scale.data)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("level", [-800.0, 800.0])
def test_reweighting_far_from_zero_is_exact(kind, level):
    feed = Feed(kind)
    target = feed(level + np.log([[1, 3, 1]]) + [0, 0, -np.inf])
    result = weighted([[5.0, 1.0, 1.0]], feed).event_reweight(target).eval(feed.inputs)
    np.testing.assert_allclose(result.weight.data, [[0.25, 0.75, 0]])
    np.testing.assert_allclose(result.log_scale.data, level + np.log(4 / 3), rtol=1e-14)


@pytest.mark.parametrize("kind", KINDS)
def test_particles_of_each_entry_act_as_separate_messages(kind):
    rng, feed = np.random.default_rng(1), Feed(kind)
    arguments = contents(rng, (2,), (2, 3, 4), (1, 2, 1), own=True)
    target = rng.normal(size=(2, 2, 3, 4))

    def pipeline(message, target):
        return message.event_reweight(target).event_concatenate([2, 0], 0).event_marginalize(1)

    together = pipeline(feed.message(**arguments), feed(target))
    for i in range(2):
        alone = {name: arguments[name][[i]] for name in ("parameter", "log_weight")}
        alone |= {name: [x[i] for x in arguments[name]] for name in ("particles", "log_densities")}
        expected = pipeline(Message(**arguments | alone | {"batch_shape": (1,)}), target[[i]])
        found = together.batch_index_select(0, [i]).eval(feed.inputs)
        assert found.shape == expected.shape and found.same_particles_as(expected)
        np.testing.assert_allclose(*feed.values(found.log_scale, expected.log_scale))
        np.testing.assert_allclose(*feed.values(found.weight, expected.weight))


def test_uniform_weights_stay_the_identity_and_keep_their_scale():
    base = lattice(*[stratified(stats.norm, count) for count in (2, 3)])
    for result in (base, base.event_marginalize(0), base.event_concatenate([0, 1])):
        assert result.isid
        np.testing.assert_allclose(result.log_scale.data, [np.log(6)])


def one_variable(x):
    count, size = x.shape
    return Message(MessageType.Particles, (1,), (), (count,), (size,), 0, [x], 1, [np.zeros(count)])


def test_a_scale_for_each_coordinate_is_summed_over_the_event():
    result = one_variable(np.ones((2, 2))).event_transform(
        ScaleTransform(lambda: np.array([2, 5.0]))
    )
    np.testing.assert_allclose(result.log_densities[0].data, [-np.log(10)] * 2)


def test_a_multivariate_transform():
    x = np.random.default_rng(2).dirichlet(np.ones(3), 2)
    result = one_variable(x).event_transform(SimplexTransform())
    assert result.e_shape == (2,)
    np.testing.assert_allclose(result.log_densities[0].data, np.log(3 * x.prod(1)), rtol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_misuse_raises(kind):
    feed = Feed(kind)
    message = feed.message(**contents(np.random.default_rng(3)))
    for operation in (
        lambda: message.event_reweight(feed(np.zeros((2, 3, 4, 1)))),
        lambda: message.event_reweight(at.exp(feed(np.zeros((1, 3, 4, 3))))),
        lambda: message.event_reweight(np.zeros((4, 3))),
        lambda: message.event_marginalize(2),
        lambda: message.event_marginalize(0).event_marginalize(0),
        lambda: message.event_concatenate([0]),
        lambda: message.event_concatenate([0, 1], 1),
        lambda: message.event_transform(np.exp),
        lambda: Message.identity().event_reweight(np.zeros((1, 2))),
    ):
        with pytest.raises(MessageError, match="Expected"):
            feed.value(operation().weight)
    assert_same(message.event_marginalize(-1), message.event_marginalize(1), feed)


def test_a_density_and_its_gradient_through_aesara_function():
    (x, log_x), (y, log_y) = columns = [stratified(stats.norm(0, 2), k) for k in (30, 40)]
    scale = at.scalar("scale")
    target = aeppl.logprob(at.random.normal(x[:, None], scale), at.as_tensor(y[None, :]))
    log_scale = lattice(*columns).event_reweight(target[None]).event_marginalize(0).log_scale[0]
    f = aesara.function([scale], [log_scale, aesara.grad(log_scale, scale)])

    def exact(scale):
        ratios = stats.norm.logpdf(y, x[:, None], scale) - log_x[:, None] - log_y
        return logsumexp(ratios) - np.log(ratios.size)

    np.testing.assert_allclose(f(0.7), [exact(0.7), (exact(0.70001) - exact(0.69999)) / 2e-5], 1e-6)
