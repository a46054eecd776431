"""The symbolic evidence where it takes a lattice: values, gradients, sizes and JAX."""

import aeppl_sigma as sg
from aeppl_sigma.ops import compile_graph

import aesara
import aesara.tensor as at
import cloudpickle
import numpy as np
import pytest
from scipy import integrate, special, stats

COUNTS = np.array([0, 3, 1, 9, 2, 40])


def function(inputs, logp, device="cpu"):
    compiled = compile_graph(inputs, [logp, *aesara.grad(logp, inputs)], device)
    return lambda *values: np.array(compiled(*map(np.float64, values)))


def assert_gradient(f, *values, rtol=1e-6):
    steps = 1e-5 * np.eye(len(values))
    differences = [(f(*(values + h))[0] - f(*(values - h))[0]) / 2e-5 for h in steps]
    np.testing.assert_allclose(f(*values)[1:], differences, rtol=rtol, atol=1e-6)


def overdispersed(**options):
    srng, (mu, tau) = at.random.RandomStream(0), at.dscalars(2)
    y = srng.poisson(at.exp(srng.normal(mu, tau, size=len(COUNTS))))
    return [mu, tau], sg.log_evidence(realized={y: COUNTS}, **options)


def overdispersed_truth(mu, tau):
    x = np.linspace(-12, 12, 200_001)[:, None]
    x = np.unique(np.r_[x, mu + tau * x])[:, None]
    density = stats.norm.pdf(x, mu, tau) * stats.poisson.pmf(COUNTS, np.exp(np.minimum(x, 12)))
    return np.log(integrate.trapezoid(density, x[:, 0], axis=0)).sum()


@pytest.mark.parametrize("device", ["cpu", "jax"])
def test_random_effects_stay_accurate_as_the_parameters_move(device):
    f = function(*overdispersed(seed=0), device)
    for values in [(0.0, 1.0), (1.5, 0.02), (-3.0, 4.0), (6.0, 0.7)]:
        assert f(*values)[0] == pytest.approx(overdispersed_truth(*values), abs=1e-4)
        assert_gradient(f, *values, rtol=1e-4)


def test_the_seed_is_drawn_once():
    f = function(*overdispersed(method=sg.Lattice(particles=6)))
    first = f(0.5, 1.0)
    f(3.0, 0.1)
    assert np.array_equal(f(0.5, 1.0), first)


@pytest.mark.parametrize("device", ["cpu", "jax"])
@pytest.mark.parametrize("size", [1, 4])
def test_global_latents_have_the_gradient_of_their_value(size, device):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(40, size))
    data = design.sum(1) + rng.normal(size=40)
    srng, (scale, noise) = at.random.RandomStream(0), at.dscalars(2)
    y = srng.normal(at.dot(design, srng.normal(0, scale, size=size)), noise)
    logp = sg.log_evidence(realized={y: data}, method=sg.Lattice(particles=64), seed=0)
    f = function([scale, noise], logp, device)
    for s, n in [(1.0, 1.0), (300.0, 0.2)]:
        truth = stats.multivariate_normal.logpdf(
            data, None, s * s * design @ design.T + n * n * np.eye(40)
        )
        assert f(s, n)[0] == pytest.approx(truth, abs=0.02)
        assert_gradient(f, s, n, rtol=1e-4)


@pytest.mark.parametrize("kind", ["global", "local"])
def test_the_gradient_in_a_scale_that_is_almost_zero(kind):
    """The evidence is even in it, so the truth is from its expansion to second order."""
    srng, scale = at.random.RandomStream(0), at.dscalar()
    if kind == "global":
        y = srng.normal(srng.normal(0, srng.halfnormal(0, scale), size=6), 1)
    else:
        y = srng.poisson(at.exp(srng.normal(0, scale, size=6)))
    f = function([scale], sg.log_evidence(realized={y: COUNTS}, seed=0))
    curvature = ((COUNTS - (kind == "local")) ** 2 - 1).sum()
    assert f(1e-7)[1] == pytest.approx(1e-7 * curvature, rel=0.01)


def test_both_modes_count():
    srng, noise = at.random.RandomStream(0), at.dscalar()
    y = srng.normal(srng.normal(0, 3) ** 2, noise)
    f = function([noise], sg.log_evidence(realized={y: 4.0}, seed=0))
    assert f(0.5)[0] == pytest.approx(-2.924696, abs=1e-4)


@pytest.mark.parametrize("device", ["cpu", "jax"])
def test_an_unbounded_count(device):
    srng, rate = at.random.RandomStream(0), at.dscalar()
    y = srng.binomial(srng.poisson(rate), 0.5, size=3)
    f = function([rate], sg.log_evidence(realized={y: [25, 27, 26]}), device)
    n = np.arange(400)[:, None]
    terms = stats.poisson.logpmf(n[:, 0], 5) + stats.binom.logpmf([25, 27, 26], n, 0.5).sum(1)
    assert f(5.0)[0] == pytest.approx(special.logsumexp(terms), abs=1e-9)
    assert_gradient(f, 5.0)


def test_sizes_indices_and_gaps_may_change_between_calls():
    srng, data, group, p = at.random.RandomStream(0), at.dvector(), at.lvector(), at.dscalar()
    z = srng.bernoulli(p, size=group.max() + 1)
    logp = sg.log_evidence(realized={srng.normal(2.0 * z[group], 1, name="y"): data})
    f = aesara.function([data, group, p], [logp, aesara.grad(logp, p)])
    assert sum(type(node.op).__name__ == "Evidence" for node in f.maker.fgraph.apply_nodes) == 1
    f = cloudpickle.loads(cloudpickle.dumps(f))
    for values, index in [
        ([0.1], [0]),
        ([0.1, 2, 3], [0, 1, 1]),
        ([0.1, 2, 3], [0, 0, 1]),
        ([0.1, np.nan, 3], [0, 0, 1]),
    ]:
        each = np.nan_to_num(stats.norm.logpdf(np.c_[values], [0, 2]))
        likely = np.exp([each[np.equal(index, j)].sum(0) for j in range(max(index) + 1)])
        totals = likely @ [0.7, 0.3]
        expected = np.log(totals).sum(), (likely @ [-1, 1] / totals).sum()
        np.testing.assert_allclose(f(values, index, 0.3), expected)
    with pytest.raises(sg.ModelError, match="between 0 and 1|in \\[0, 1\\]"):
        f([0.1, np.nan, 3], [0, 0, 1], 1.3)
    with pytest.raises(sg.ModelError, match="'y'"):
        f([0.1, 2], [0, 0, 1], 0.3)


def test_impossible_evidence_is_minus_infinity():
    srng, top = at.random.RandomStream(0), at.dscalar()
    logp = sg.log_evidence(realized={srng.uniform(0, srng.uniform(0, top)): 2.0}, seed=0)
    assert compile_graph([top], [logp])(np.array(1.0))[0] == -np.inf


def test_a_size_from_an_earlier_query_is_not_kept():
    srng, n = at.random.RandomStream(0), at.lscalar()
    realized = {srng.normal(srng.binomial(n, 0.5), 1): 4.2}
    sg.infer(realized=realized, inputs={n: 2}, method=sg.Lattice())
    f = compile_graph([n], [sg.log_evidence(realized=realized)])
    for size in (6, 3, 6):
        k = np.arange(size + 1)
        expected = np.log(stats.binom.pmf(k, size, 0.5) @ stats.norm.pdf(4.2, k))
        assert f(np.array(size))[0] == pytest.approx(expected)


def test_far_counts_are_found_behind_another_explanation():
    srng = at.random.RandomStream(0)
    n, on = srng.geometric(0.5), srng.bernoulli(0.5)
    y = srng.normal(at.switch(on, n, 0.0), at.switch(on, 1.0, 10.0))
    k = np.arange(1, 1000)
    expected = special.logsumexp((k + 1) * np.log(0.5) + stats.norm.logpdf(300, k))
    assert sg.infer(realized={y: 300.0}).log_evidence == pytest.approx(expected)
    assert compile_graph([], [sg.log_evidence(realized={y: 300.0})])()[0] == pytest.approx(expected)


def test_a_window_covers_every_joint_state_of_the_parents():
    srng = at.random.RandomStream(0)
    a, b = srng.bernoulli(0.5), srng.bernoulli(0.5)
    y = srng.normal(srng.poisson(at.switch(a > b, 900.0, 2.0)), 1000)
    n = np.arange(2000)
    far, near = stats.poisson.pmf(n, [[900], [2]]) @ stats.norm.pdf(450, n, 1000)
    assert sg.infer(realized={y: 450.0})[a].mean == pytest.approx((far + near) / (far + 3 * near))
