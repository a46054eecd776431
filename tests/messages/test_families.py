from aeppl_sigma.backend.evaluator import value_of
from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.errors import MessageError
from aeppl_sigma.messages import Message, MessageType

import aesara
import numpy as np
import pytest
from scipy import stats

from tests.messages.helpers import KINDS, Feed, needs_jax, weighted

COV, P = np.array([[2.0, -0.6], [-0.6, 0.5]]), np.array([0.2, 0.0, 0.8])
# Each family's usual parameters, and the same law in SciPy.
LAWS = {
    "normal": ((1.5, 0.4), stats.norm(1.5, 0.4)),
    "mvnormal": (([1.0, -2.0], COV), stats.multivariate_normal([1, -2], COV)),
    "categorical": ((P,), stats.rv_discrete(values=(range(3), P))),
    "bernoulli": ((0.3,), stats.bernoulli(0.3)),
    "gamma": ((2.5, 4.0), stats.gamma(2.5, scale=0.25)),
    "invgamma": ((12.0, 4.0), stats.invgamma(12, scale=4)),
    "beta": ((0.7, 3.0), stats.beta(0.7, 3)),
    "dirichlet": (([0.8, 2.0, 3.0],), stats.dirichlet([0.8, 2, 3])),
}
each_family = pytest.mark.parametrize("name", LAWS)


def message_of(name, feed=None):
    known = Message.from_family(name, *LAWS[name][0])
    if feed is None:
        return known
    eta = feed(known.parameter.data)
    return Message(
        MessageType.Parameter, feed.shape((1,)), known.p_shape, parameter=eta, **known.attr
    )


def true_moments(name):
    law = LAWS[name][1]
    return (law.mean, np.diag(law.cov)) if name == "mvnormal" else (law.mean(), law.var())


@each_family
@pytest.mark.parametrize("kind", KINDS)
def test_density_and_moments_match_scipy(name, kind):
    feed, (usual, law) = Feed(kind), LAWS[name]
    message = message_of(name, feed)
    x = law.rvs(size=6, random_state=0).reshape(6, -1)
    log_density = getattr(law, "logpdf", None) or law.logpmf
    expected = [np.squeeze(log_density(event)) for event in x]
    np.testing.assert_allclose(feed.value(message.log_prob(feed(x))), [expected])
    for found, moment in zip(feed.values(*message.moments()), true_moments(name)):
        np.testing.assert_allclose(found[0], moment)
    for found, value in zip(feed.values(*message.standard_parameters().values()), usual):
        np.testing.assert_allclose(found[0], value)
    statistics = feed.value(message.family.statistics(as_float(x), *message.p_shape))
    exponent = (statistics * np.nan_to_num(feed.value(message.parameter))).sum(-1)
    np.testing.assert_allclose(exponent - feed.value(message.log_normalizer()), expected)


@each_family
def test_the_gradient_of_the_log_normalizer_is_the_mean_statistic(name):
    feed = Feed("symbolic")
    message = message_of(name, feed)
    gradient = feed.value(aesara.grad(message.log_normalizer().sum(), *feed.inputs))
    draws = as_float(message.sample(20_000, 0, feed.inputs))
    statistics = feed.value(message.family.statistics(draws, *message.p_shape))
    assert (abs(statistics.mean(0) - gradient) <= 4 * statistics.std(0) / 20_000**0.5).all()


@each_family
def test_to_particles_and_back(name):
    message = message_of(name).batch_expand([2])
    both = message.to_particles(40_000, seed=1)
    assert both.type is MessageType.Both and both.b_shape == (2,)
    np.testing.assert_allclose(both.log_scale.data, 0, atol=1e-9)
    fitted = both.reduce_type(MessageType.Particles).to_parameter()
    for found, value in zip(fitted.standard_parameters().values(), LAWS[name][0]):
        np.testing.assert_allclose(found.data, [value] * 2, rtol=0.04)


@pytest.mark.parametrize("name", ["categorical", "bernoulli"])
def test_finite_families_convert_exactly(name):
    message = message_of(name)
    particles = message.to_particles().reduce_type(MessageType.Particles)
    np.testing.assert_allclose(particles.to_parameter().parameter.data, message.parameter.data)
    np.testing.assert_allclose(particles.moments()[1].data, [[true_moments(name)[1]]])


def test_adding_parameters_multiplies_densities():
    prior, likelihood = Message.from_family("beta", 2, 3), Message.from_family("beta", [8, 1], 4)
    posterior = prior.batch_expand([2]) + likelihood
    np.testing.assert_allclose(posterior.moments()[0].data, [[9 / 15], [2 / 8]])
    uniform = (message_of("categorical") * 0).standard_parameters()["p"]
    np.testing.assert_allclose(uniform.data, 1 / 3)


def test_reweighting_particles_is_differentiable_in_the_parameters():
    feed = Feed("symbolic")
    loc = feed(0.3)
    proposal = Message.from_family("normal", 0, 2).to_particles(50_000, seed=2)
    weighted = Message.from_family("normal", loc, 1).to_particles(proposal)
    mean = weighted.reduce_type(MessageType.Particles).moments()[0].sum()
    np.testing.assert_allclose(feed.values(mean, aesara.grad(mean, loc)), [0.3, 1], atol=0.02)


def test_off_the_support_the_density_is_zero():
    for name, x in [("gamma", [-1]), ("beta", [1.5]), ("categorical", [0.5]), ("bernoulli", [2])]:
        assert message_of(name).log_prob([x]).data == -np.inf
    assert message_of("dirichlet").log_prob([[0.5, 0.5, 0.5]]).data == -np.inf


def test_densities_on_the_bounds_of_the_support():
    shapes = np.array([0.5, 1, 2])
    for name, law in [("gamma", stats.gamma(shapes, scale=1 / 3)), ("beta", stats.beta(shapes, 3))]:
        found = Message.from_family(name, shapes, 3).log_prob([[0.0]])
        np.testing.assert_allclose(found.data[:, 0], law.logpdf(0))


def test_a_nearly_certain_bernoulli_keeps_its_variance():
    message = Message.from_family("bernoulli", 0.75) * 50
    np.testing.assert_allclose(message.moments()[1].data, 3.0**-50)


def test_draws_for_tiny_concentrations_keep_finite_densities():
    for message in (
        Message.from_family("dirichlet", [1e-4] * 3),
        Message.from_family("gamma", 1e-4, 1),
    ):
        assert np.isfinite(message.to_particles(200, seed=3).log_densities[0].data).all()


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: Message.from_family("cauchy", 0, 1),
        lambda: Message.from_family("normal", 0),
        lambda: Message.from_family("normal", 0, -1),
        lambda: Message.from_family("normal", [0, 1], [1, 2, 3]),
        lambda: Message.from_family("bernoulli", 1.5),
        lambda: Message.from_family("mvnormal", [0, 0], [[1, 2], [2, 1]]),
        lambda: (message_of("normal") * -1).moments(),
        lambda: message_of("normal").to_particles(),
        lambda: message_of("normal").log_prob([0.0, 1.0]),
        lambda: Message(MessageType.Parameter, (1,), (2,), parameter=[[0, -1]]).moments(),
        lambda: weighted([[1, 1, 1]]).to_parameter("bernoulli"),
        lambda: weighted([[1, 0]]).to_parameter("normal"),
    ],
)
def test_misuse_raises(misuse):
    with pytest.raises(MessageError, match="Expected"):
        misuse()


@needs_jax
@each_family
def test_under_jax(name):
    feed = Feed("symbolic")
    message = message_of(name, feed)
    refitted = message.to_particles(50, 0, feed.inputs).to_parameter()
    gradient = aesara.grad(message.log_normalizer().sum(), *feed.inputs)
    outputs = [*message.moments(), refitted.parameter, gradient]
    found = aesara.function(list(feed.inputs), outputs, mode="JAX")(*feed.inputs.values())
    for a, b in zip(found, feed.values(*outputs)):
        np.testing.assert_allclose(a, b, rtol=1e-8)


@pytest.mark.parametrize(
    "name, usual, event, variance",
    [
        ("gamma", (1e15, 1e15), [1.0], 1e-15),
        ("beta", (1e15, 3e15), [0.25], 3 / 64e15),
        ("dirichlet", ([1e15, 3e15],), [0.25, 0.75], 3 / 64e15),
    ],
)
def test_huge_shapes_reach_the_normal_limit(name, usual, event, variance):
    found = value_of(Message.from_family(name, *usual).log_prob([event]))
    np.testing.assert_allclose(found, -0.5 * np.log(2 * np.pi * variance), rtol=1e-9)
