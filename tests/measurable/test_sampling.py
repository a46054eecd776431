import pickle

import aeppl_sigma as sg
from aeppl_sigma.ops import compile_graph

import aeppl
import aesara
import aesara.tensor as at
import numpy as np
import pytest
from scipy import optimize, special, stats

from tests.measurable.helpers import DATA, WEIGHTS, hmm_log_likelihood, mixture_log_likelihood


def assert_density(target, expected, points=3):
    """`expected` takes the constrained values, and includes the log Jacobians."""
    for x in np.random.default_rng(0).normal(size=(points, target.size)):
        value, gradient = target.value_and_grad(x)
        assert value == pytest.approx(expected(**target.constrain(x))) == target(x)
        slopes = [(target(x + h) - target(x - h)) / 2e-6 for h in 1e-6 * np.eye(target.size)]
        np.testing.assert_allclose(gradient, slopes, rtol=1e-5, atol=1e-6)


def mixture_density(means, sd):
    prior = stats.norm(0, 5).logpdf(means).sum() + stats.halfnorm(0, 2).logpdf(sd) + np.log(sd)
    return mixture_log_likelihood(DATA, means, sd) + prior


def test_a_mixture(mixture):
    target = sg.log_density({mixture.y: DATA}, over=[mixture.z])
    assert_density(target, mixture_density)
    assert_density(pickle.loads(pickle.dumps(target)), mixture_density, 1)
    assert target.constrain(np.zeros((4, 5, 3)))["means"].shape == (4, 5, 2)
    assert len(set(target.constrain(target.initial_point)["means"])) == 2
    marginal = sg.marginalize(mixture.y, over=[mixture.z])
    assert_density(sg.log_density({marginal: DATA}, over=[]), mixture_density, 1)


def test_potentials_inputs_and_gaps(srng):
    strength = at.dscalar("strength")
    mean = srng.normal(name="mean")
    z = srng.categorical(WEIGHTS, size=4)
    target = sg.log_density(
        {srng.normal(mean * z): [1, np.nan, 2, np.nan]},
        over=[z],
        potentials=[-strength * mean**2],
        inputs={strength: 3},
    )
    data = np.array([1.0, 2.0])
    assert_density(
        target,
        lambda mean: (
            mixture_log_likelihood(data, [0, mean]) + stats.norm.logpdf(mean) - 3 * mean**2
        ),
    )


def test_a_remaining_latent_below_a_summed_one_and_a_moving_bound(srng):
    z = srng.categorical(WEIGHTS)
    top = srng.gamma(2 + 3 * z, 1, name="top")
    inner = srng.uniform(0, top, name="inner")

    def expected(top, inner):
        jacobian = np.log(top) + np.log(inner * (top - inner) / top)
        prior = np.log(stats.gamma([2, 5]).pdf(top) @ WEIGHTS / top)
        return prior + jacobian + stats.norm(inner).logpdf(1)

    assert_density(sg.log_density({srng.normal(inner): 1.0}, over=z), expected)


def test_a_chain_summed_out_and_a_chain_kept(srng):
    p = srng.dirichlet(np.full((2, 2), 2.0), name="p")
    zs = sg.markov_chain(lambda z: srng.categorical(p[z]), 0, 4)
    xs = sg.markov_chain(lambda x: srng.normal(0.5 * x), 0.0, 4, name="xs")

    def expected(p, xs):
        prior = stats.beta(2, 2).logpdf(p[:, 0]).sum() + np.log(p).sum()
        prior += stats.norm(0.5 * np.r_[0, xs[:-1]]).logpdf(xs).sum()
        emissions = stats.norm(xs[:, None] + [0, 2]).logpdf(DATA[:, None])
        return prior + hmm_log_likelihood(p[0], p, emissions)

    assert_density(sg.log_density({srng.normal(xs + 2 * zs): DATA}, over=[zs]), expected)


def test_gaussian_latents_are_summed_out_exactly(srng):
    tau = srng.halfcauchy(0, 5, name="tau")
    theta = tau * srng.normal(size=4)

    def expected(tau):
        prior = stats.halfcauchy(0, 5).logpdf(tau) + np.log(tau)
        return prior + stats.norm(0, np.hypot(tau, 1)).logpdf(DATA).sum()

    assert_density(sg.log_density({srng.normal(theta): DATA}, over=[theta]), expected)


def test_extreme_points_and_hard_starts(srng):
    top = srng.lognormal(0, 1, name="top")
    target = sg.log_density({srng.uniform(0, top, size=2): [3.0, 20.0]}, over=[])
    assert target.constrain(target.initial_point)["top"] > 20
    for x in (-1e4, 0, 1e4):
        value, gradient = target.value_and_grad([x])
        assert value == -np.inf and gradient == 0
    with pytest.raises(sg.ImpossibleEvidence):
        _ = sg.log_density({srng.gamma(top, 1): -1.0}, over=[]).initial_point


def test_misuse(srng, mixture):
    with pytest.raises(sg.ModelError, match="'z' is not continuous"):
        sg.log_density({mixture.y: DATA}, over=[])
    with pytest.raises(sg.ModelError, match="stranger"):
        sg.log_density({mixture.y: DATA}, over=[mixture.z, srng.normal(name="stranger")])
    with pytest.raises(sg.ModelError, match="3 coordinates"):
        sg.log_density({mixture.y: DATA}, over=[mixture.z]).value_and_grad([1.0])


def test_faithful_in_two_dimensions_reaches_the_published_maximum(srng, table):
    rows = table("faithful")
    data = np.stack([rows["eruptions"], rows["waiting"]], 1)
    weight, means, roots = at.dscalar(), at.dmatrix(), at.dtensor3()
    covariances = (roots[:, :, None, :] * roots[:, None, :, :]).sum(-1)
    z = srng.bernoulli(at.sigmoid(weight), size=len(data))
    y = sg.marginalize(srng.multivariate_normal(means[z], covariances[z]), over=[z])
    logp, _ = aeppl.joint_logprob(realized={y: at.as_tensor(data)})
    free = [weight, means, roots]
    function = compile_graph(free, [logp, *aesara.grad(logp, free)])

    def loss(x):
        value, *slopes = function(np.array(x[0]), x[1:5].reshape(2, 2), x[5:].reshape(2, 2, 2))
        return -value, -np.concatenate([np.ravel(slope) for slope in slopes])

    start = np.r_[0, 2, 55, 4.5, 80, [0.5, 0, 0, 6] * 2]
    assert optimize.minimize(loss, start, jac=True).fun == pytest.approx(1130.264, abs=1e-3)


def run_nuts(target, start, warmup, count):
    blackjax = pytest.importorskip("blackjax")
    import jax
    from blackjax.adaptation.window_adaptation import base, build_schedule

    function, kernel = target.jax(), blackjax.nuts.build_kernel()
    begin, adapt, finish = base(is_mass_matrix_diagonal=True)

    def advance(carry, step):  # the warm-up and the draws in one loop, which is compiled once
        (state, tuning), (key, stage, warming) = carry, step
        size = jax.lax.select(warming, tuning.step_size, finish(tuning)[0])
        state, info = kernel(key, state, function, size, tuning.inverse_mass_matrix)
        tuned = adapt(tuning, stage, state.position, info.acceptance_rate)
        return (state, jax.lax.cond(warming, lambda: tuned, lambda: tuning)), state.position

    @jax.jit
    def sample(stages):
        first = blackjax.nuts.init(start, function), begin(start, 1.0)
        keys = jax.random.split(jax.random.key(0), len(stages))
        return jax.lax.scan(advance, first, (keys, stages, np.arange(len(stages)) < warmup))[1]

    return np.asarray(sample(np.pad(build_schedule(warmup), [(0, count), (0, 0)])))[warmup:]


def test_nuts_samples_a_mixture_and_the_assignments_come_back(srng):
    rng = np.random.default_rng(0)
    labels = rng.random(100) < 0.3
    data = rng.normal(np.where(labels, 4.0, 0.0))
    weight, gap = srng.beta(1, 1, name="weight"), srng.halfnormal(0, 5, name="gap")
    z = srng.bernoulli(weight, size=100, name="z")
    y = srng.normal(gap * z, 1)
    target = sg.log_density({y: data}, over=[z])
    draws = target.constrain(run_nuts(target, target.initial_point, 200, 1000))
    found = sg.recover(z, realized={y: data}, draws=draws, seed=0)

    w, g = np.meshgrid(np.linspace(0.05, 0.7, 80), np.linspace(3, 5, 80))
    on = w[..., None] * stats.norm(g[..., None]).pdf(data)
    total = on + (1 - w[..., None]) * stats.norm.pdf(data)
    posterior = special.softmax(np.log(total).sum(-1) + stats.halfnorm(0, 5).logpdf(g))
    assert draws["weight"].mean() == pytest.approx((posterior * w).sum(), abs=0.01)
    assert draws["gap"].mean() == pytest.approx((posterior * g).sum(), abs=0.04)
    np.testing.assert_allclose(found.mean(0), np.tensordot(posterior, on / total, 2), atol=0.07)


def test_nuts_solves_anesthesia(srng, table):
    rows = table("anesthesia")
    item, rater, rating = (rows[name] - 1 for name in ("item", "rater", "rating"))
    prevalence = srng.dirichlet(np.full(4, 3.0), name="prevalence")
    confusion = srng.dirichlet(np.ones((5, 4, 4)) + 1.5 * np.eye(4), name="confusion")
    truth = srng.categorical(prevalence, size=45)
    realized = {srng.categorical(confusion[rater, truth[item]]): rating}
    target = sg.log_density(realized, over=[truth])
    assert target.size == 63
    draws = target.constrain(run_nuts(target, target.initial_point, 100, 400))
    found = sg.recover(truth, realized=realized, draws=draws, seed=0)

    rng, shares = np.random.default_rng(0), []
    state = np.array([np.bincount(rating[item == i]).argmax() for i in range(45)])
    for _ in range(2000):  # Gibbs sampling, as an independent answer
        counts = np.ones((5, 4, 4)) + 1.5 * np.eye(4)
        np.add.at(counts, (rater, state[item], rating), 1)
        tables = rng.gamma(counts)
        scores = np.tile(np.log(rng.dirichlet(3 + np.bincount(state, minlength=4))), (45, 1))
        np.add.at(scores, item, np.log(tables / tables.sum(-1, keepdims=True))[rater, :, rating])
        state = (scores + rng.gumbel(size=scores.shape)).argmax(1)
        shares.append(special.softmax(scores, 1))
    ours = (found[..., None] == np.arange(4)).mean(0)
    np.testing.assert_allclose(ours, np.mean(shares, 0), atol=0.15)


def test_the_jax_function_takes_jit_grad_and_vmap(mixture):
    jax = pytest.importorskip("jax")
    target = sg.log_density({mixture.y: DATA}, over=[mixture.z])
    points = np.random.default_rng(0).normal(size=(2, 3))
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(target.jax())))(points)
    for x, value, gradient in zip(points, values, gradients):
        np.testing.assert_allclose(np.r_[value, gradient], np.r_[target.value_and_grad(x)])
