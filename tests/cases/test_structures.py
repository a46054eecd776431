"""Transforms, censoring, mixtures, gaps and potentials through the public API."""

import itertools

import aeppl_sigma as sg

import aesara
import aesara.tensor as at
import numpy as np
import pandas as pd
import pytest
from aeppl.dists import discrete_markov_chain
from aesara.ifelse import ifelse
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

N = stats.norm.logpdf


@pytest.fixture
def srng():
    return at.random.RandomStream(0)


def evidence(realized, **options):
    return sg.infer(realized=realized, seed=0, **options).log_evidence


def assert_matches_quadrature(post, variable, log_joint, low, high):
    def moment(power):
        return integrate.quad(lambda x: x**power * np.exp(log_joint(x)), low, high, epsabs=0)[0]

    total, marginal = moment(0), post[variable]
    assert abs(post.log_evidence - np.log(total)) < 3 * post.log_evidence_se + 1e-7
    assert abs(marginal.mean - moment(1) / total) < 3 * marginal.mcse + 1e-7


# Mixtures


@pytest.mark.parametrize("form", ["lookup", "stack", "switch", "arithmetic"])
def test_faithful(srng, table, form):
    waiting = table("faithful")["waiting"]
    n, means = len(waiting), np.array([54.6, 80.1])
    z = srng.categorical([0.36, 0.64], size=n, name="z")
    short, long = (srng.normal(mean, 5.9, size=n) for mean in means)
    y = {
        "lookup": srng.normal(at.as_tensor(means)[z], 5.9),
        "stack": at.stack([short, long])[z, at.arange(n)],
        "switch": at.switch(z, long, short),
        "arithmetic": z * long + (1 - z) * short,
    }[form]
    post = sg.infer(realized={y: waiting})
    assert post.exact
    assert_allclose(post.log_evidence, -1034.0091818, rtol=0, atol=1e-7)
    weights = np.log([0.36, 0.64]) + N(waiting[:, None], means, 5.9)
    assert_allclose(post[z].probs, special.softmax(weights, 1), atol=1e-12)


@pytest.mark.parametrize(
    "select",
    [
        lambda z, a, b: at.switch(z, b, a),
        lambda z, a, b: ifelse(z, b, a),
        lambda z, a, b: at.stack([a, b])[z],
        lambda z, a, b: at.stack([a, b])[z - 2],
    ],
)
def test_a_mixture_of_two_families_and_its_components(srng, select):
    z, a, b = srng.bernoulli(0.2), srng.normal(0, 1), srng.exponential(3)
    post = sg.infer(realized={select(z, a, b): 1.5}, seed=0)
    weights = np.array([0.8 * stats.norm.pdf(1.5), 0.2 * stats.expon.pdf(1.5, scale=3)])
    assert_allclose(post.log_evidence, np.log(weights.sum()))
    assert_allclose(post[z].probs, weights / weights.sum())
    assert abs(post[b].mean - weights @ [3, 1.5] / weights.sum()) < 4 * post[b].mcse + 1e-9


def test_a_mixture_of_mvnormals_with_a_missing_row(srng):
    data = np.array([[0.1, 0.3], [np.nan, np.nan], [2.0, 1.5]])
    laws = [([0, 0], np.eye(2)), ([2, 2], np.eye(2) + 0.5)]
    z = srng.categorical([0.4, 0.6], size=3)
    parts = at.stack([srng.multivariate_normal(*law, size=3) for law in laws])
    y = parts[z, at.arange(3)]
    post = sg.infer(realized={y: data}, seed=0)
    densities = np.array([stats.multivariate_normal(*law).pdf(data[::2]) for law in laws])
    assert_allclose(post.log_evidence, np.log([0.4, 0.6] @ densities).sum())
    assert np.all(abs(post[y].mean[1] - 1.2) < 4 * post[y].mcse[1] + 1e-9)


def test_zero_inflation_with_an_unknown_rate(srng):
    counts = np.array([0, 0, 3, 0, 2, 5, 0, 1])
    rate = srng.gamma(2, 1)
    y = srng.bernoulli(0.6, size=8) * srng.poisson(rate, size=8)

    def log_joint(x):
        mass = 0.4 * (counts == 0) + 0.6 * stats.poisson.pmf(counts, x)
        return stats.gamma.logpdf(x, 2) + np.log(mass).sum()

    assert_matches_quadrature(sg.infer(realized={y: counts}, seed=0), rate, log_joint, 0, 30)


def test_one_draw_is_never_scored_as_several(srng):
    y = at.stack([srng.normal(name="a"), srng.normal()])[srng.bernoulli(0.5, size=3)]
    with pytest.raises(sg.ModelError, match="one draw of 'a'"):
        evidence({y: [0.0, 1.0, 2.0]})


# Transforms, censoring, truncation and potentials


def test_noise_added_to_a_latent(srng):
    mu, data = srng.normal(0, 2), np.array([1.0, 2.5, 0.3])
    post = sg.infer(realized={at.exp(mu + 0.5 * srng.normal(size=3)): np.exp(data)})
    truth = stats.multivariate_normal(np.zeros(3), 4 + 0.25 * np.eye(3)).logpdf(data) - data.sum()
    assert abs(post.log_evidence - truth) < 3 * post.log_evidence_se + 1e-9


def test_a_value_on_a_transform_of_a_parent(srng):
    x = srng.normal(0, 1)
    child = srng.normal(x, 1)
    assert_allclose(evidence({at.exp(x): 2, child: 1}), N(np.log(2)) - np.log(2) + N(1, np.log(2)))
    assert_allclose(sg.infer(child, realized={at.exp(x): 2}, seed=0)[x].mean, np.log(2))


def test_censored_survival_times(srng):
    times, limit = np.array([0.4, 2.0, 1.1, 2.0]), 2.0
    scale = srng.lognormal(0, 1)
    exact = srng.exponential(scale, size=4)
    post = sg.infer(realized={at.minimum(exact, limit): times}, seed=0)

    def log_joint(x):
        return stats.lognorm.logpdf(x, 1) - times.sum() / x - 2 * np.log(x)

    assert_matches_quadrature(post, scale, log_joint, 1e-3, 300)
    expected = times + (times == limit) * post[scale].mean
    assert np.all(abs(post[exact].mean - expected) < 4 * (post[exact].mcse + post[scale].mcse))


def test_probit_by_a_threshold(srng):
    beta, x = srng.normal(0, 1), np.array([-1.0, 0.5, 2.0, 1.0])
    post = sg.infer(realized={beta * x + srng.normal(size=4) > 0: [0, 0, 1, 1]}, seed=0)
    signed = x * [-1, -1, 1, 1]
    assert_matches_quadrature(
        post, beta, lambda b: N(b) + stats.norm.logcdf(b * signed).sum(), -9, 9
    )


def test_truncated_data(srng):
    mu, data = srng.normal(0, 1), np.array([1.2, 1.9, 1.1])
    post = sg.infer(realized={sg.truncated(srng.normal(mu, 1, size=3), lower=1): data}, seed=0)
    assert_matches_quadrature(
        post, mu, lambda m: N(m) + (N(data, m) - stats.norm.logsf(1, m)).sum(), -9, 9
    )


def test_potentials(srng):
    z = srng.bernoulli(0.3, size=2)
    post = sg.infer(z, potentials=[at.switch(at.eq(z[0], z[1]), 0, -np.inf), 0.5 * z])
    weights = np.array([0.49, 0.09 * np.e])
    assert_allclose(post.log_evidence, np.log(weights.sum()))
    assert_allclose(post[z].probs, [weights / weights.sum()] * 2)


# Numbers that Aesara or aeppl get wrong


@pytest.mark.parametrize(
    "make, value, truth",
    [
        (lambda s: s.beta(100, 100), 0.5, stats.beta(100, 100).logpdf(0.5)),
        (lambda s: s.binomial(127, 0.5), 60, stats.binom(127, 0.5).logpmf(60)),
        (lambda s: s.t(3, 0, 20), 5, stats.t(3, 0, 20).logpdf(5)),
        (lambda s: s.laplace(0, 100), 5, stats.laplace(0, 100).logpdf(5)),
        (lambda s: s.normal(at.logsumexp(at.as_tensor([900, 900])), 1), 900, N(np.log(2))),
        (lambda s: 1 + s.multivariate_normal([0, 0], np.eye(2)), [1, 2], N([0, 1]).sum()),
        (lambda s: (x := s.normal()) + x, 1, N(1, 0, 2)),
        (lambda s: s.categorical([[0.2, 0.8], [0.6, 0.4]]), [1, 0], np.log(0.48)),
        (lambda s: s.multinomial(3, [0.7, 0.2, 0.1]), [2, 1, 0], np.log(3 * 0.49 * 0.2)),
        (lambda s: s.integers(2, 7), 3, np.log(0.2)),
        (lambda s: s.choice(np.array([2.5, 4, 4]), size=1), [4], np.log(2 / 3)),
        (
            lambda s: s.multivariate_normal(np.zeros((2, 1)), [[[1.0]], [[4.0]]]),
            [[1], [1]],
            N(1, 0, [1, 2]).sum(),
        ),
    ],
)
def test_single_densities(srng, make, value, truth):
    assert_allclose(evidence({make(srng): value}), truth, rtol=1e-11)


@pytest.mark.parametrize(
    "make, value",
    [
        (lambda s: s.dirichlet([1, 1, 1]), [0.5, 0.6, 0.1]),
        (lambda s: at.exp(s.normal()), -1),
        (lambda s: at.sqrt(s.gamma(2, 1)), -1),
    ],
)
def test_values_off_the_support(srng, make, value):
    with pytest.raises((sg.ImpossibleEvidence, sg.ModelError)):
        evidence({make(srng): value})


def test_minus_infinity_does_not_cancel(srng):
    z, barrier = srng.bernoulli(0.3), at.as_tensor([0, -np.inf])
    post = sg.infer(z, potentials=[at.maximum(z + barrier[z], -np.inf)])
    assert_allclose(post[z].probs, [1, 0])


def test_a_time_varying_chain_is_not_shifted(srng):
    transitions = np.random.default_rng(0).dirichlet([1, 1], (3, 2))
    z, _ = discrete_markov_chain(transitions, [0.4, 0.6], srng=srng)
    truth = ([0.4, 0.6] @ transitions[0])[1] * transitions[1, 1, 0] * transitions[2, 0, 1]
    assert_allclose(evidence({z: [1, 0, 1]}), np.log(truth))


def test_arithmetic_in_a_scan_with_emissions_outside(srng):
    x, _ = aesara.scan(lambda x: 0.5 * x + srng.normal(), outputs_info=np.float64(0), n_steps=3)
    mixing = np.linalg.inv(np.eye(3) - 0.5 * np.eye(3, k=-1))
    truth = stats.multivariate_normal(np.zeros(3), mixing @ mixing.T + np.eye(3)).logpdf([1, 0, 2])
    assert_allclose(evidence({x + srng.normal(size=3): [1, 0, 2]}), truth)


def test_gradients_through_an_axis_of_length_one(srng):
    mean = at.vector("mean")
    y = srng.normal(mean[:, None] * np.ones((1, 3)), 1)
    gradient = aesara.grad(sg.log_evidence(realized={y: [[1.0, 2.0, 3.0]]}), mean)
    assert_allclose(gradient.eval({mean: [0.5]}), [4.5])


# Plates, names, counts and gaps


def test_occupancy_and_its_gradient(srng):
    p, seen = at.scalar("p"), np.array([[0, 1, 0], [0, 1, 1]])
    z = srng.bernoulli(0.6, size=3)
    value = sg.log_evidence(realized={srng.bernoulli(z * p, size=(2, 3)): seen})

    def truth(p):
        return np.log(0.4 * ~seen.any(0) + 0.6 * stats.bernoulli.pmf(seen, p).prod(0)).sum()

    found = aesara.function([p], [value, aesara.grad(value, p)])(0.3)
    assert_allclose(found, [truth(0.3), (truth(0.300001) - truth(0.299999)) / 2e-6], rtol=1e-7)


def test_sums_of_bernoullis(srng):
    a, b = srng.bernoulli(0.1), srng.bernoulli(0.3)
    assert_allclose(sg.infer(a, b)[a + b].probs, [0.63, 0.34, 0.03])
    post = sg.infer(realized={a + b: 1})
    assert_allclose([post.log_evidence, post[a].mean], [np.log(0.34), 0.07 / 0.34])
    with pytest.raises(sg.ImpossibleEvidence):
        evidence({a + a: 1})


def test_a_hundred_named_variables(srng):
    tables = np.random.default_rng(0).dirichlet([1, 1], (100, 2))
    x, belief = at.as_tensor(0), np.array([1.0, 0.0])
    for number, rows in enumerate(tables):
        x = srng.categorical(at.as_tensor(rows)[x], name=f"x{number}")
        belief = belief @ rows
    assert_allclose(evidence({x: 1}), np.log(belief[1]))


def test_components_lone_variables_single_states_and_empty_plates(srng):
    a, b, lone = (srng.bernoulli(p) for p in (0.2, 0.5, 0.9))
    single, none = srng.categorical([1.0]), srng.bernoulli(0.5, size=0)
    realized = {srng.normal(a + single, 1): 1, srng.normal(b, 1): 0, srng.normal(none, 1): []}
    post = sg.infer(lone, realized=realized)
    truth = special.logsumexp([N([1, 0]), N([0, 1])], b=[[0.8, 0.2], [0.5, 0.5]], axis=1).sum()
    assert_allclose([post.log_evidence, post[lone].mean], [truth, 0.9])
    assert_allclose(post[single].probs, [1])
    assert post[none].probs.shape == (0, 2)


def test_unnamed_and_like_named_variables_stay_apart(srng):
    chances, names = [0.1, 0.2, 0.3, 0.4], [None, None, "x", "x"]
    variables = [srng.bernoulli(p, name=name) for p, name in zip(chances, names)]
    post = sg.infer(*variables)
    assert_allclose([post[variable].mean for variable in variables], chances)
    assert_allclose([post[name].mean for name in post.sample(1)], chances)


def test_an_unbounded_count_far_in_its_prior_tail(srng):
    n, counts, states = srng.poisson(5), np.array([25, 27, 26]), np.arange(200)
    post = sg.infer(realized={srng.binomial(n, 0.5, size=3): counts})
    weights = stats.poisson.logpmf(states, 5) + stats.binom.logpmf(
        counts[:, None], states, 0.5
    ).sum(0)
    assert_allclose(post.log_evidence, special.logsumexp(weights))
    assert_allclose(post[n].mean, special.softmax(weights) @ states)


def test_everything_missing_gives_the_prior(srng):
    z = srng.bernoulli(0.3)
    y = srng.poisson(1 + z, size=2)
    post = sg.infer(realized={y: np.ma.array([-7.5, 3], mask=True)}, seed=0)
    assert_allclose([post.log_evidence, post[z].mean], [0, 0.3], atol=1e-12)
    assert np.all(abs(post[y].mean - 1.3) < 4 * post[y].mcse + 1e-9)


def test_a_missing_parent_is_summed_out(srng):
    x = srng.bernoulli(0.3, size=3)
    y, data = srng.normal(x, 1), np.array([0.2, 0.9, 1.4])
    post = sg.infer(realized={x: [1, None, 0], y: data})
    rows = np.array([[1, k, 0] for k in (0, 1)])
    weights = (stats.bernoulli.logpmf(rows, 0.3) + N(data, rows)).sum(1)
    assert_allclose(post.log_evidence, special.logsumexp(weights))
    assert_allclose(post[x].mean, special.softmax(weights) @ rows)


def test_forms_of_counts_agree(srng):
    y = srng.poisson(1 + srng.bernoulli(0.5), size=3, name="y")
    forms = [
        np.array([1, 0, 1]),
        [1.0, 0.0, 1.0],
        np.array([True, False, True]),
        pd.Series([1, 0, 1]),
    ]
    truth = special.logsumexp(stats.poisson.logpmf([[1], [0], [1]], [1, 2]).sum(0), b=0.5)
    assert_allclose([evidence({y: form}) for form in forms], truth)
    for wrong in ([1, 2.5, 0], [1, 0]):
        with pytest.raises(sg.ModelError, match="'y'"):
            evidence({y: wrong})


def test_invalid_parameters_name_their_variable(srng):
    sd, p = at.scalar(), at.vector()
    z = srng.categorical(p, name="z")
    y = srng.normal(z, sd, name="y")
    for name, values in [("y", (-1.0, [0.5, 0.5])), ("z", (1.0, [0.5, 0.6]))]:
        with pytest.raises(sg.ModelError, match=f"'{name}'"):
            evidence({y: 0.0}, inputs=dict(zip((sd, p), values)))


def test_a_ring_written_as_arithmetic(srng):
    data = np.array([0.2, 1.1, 0.8, 2.3, 0.1])
    s = sg.markov_chain(lambda s: (s + srng.bernoulli(0.4)) % 3, 0, 5)
    post = sg.infer(realized={srng.normal(s, 0.7): data})
    moves = np.array(list(itertools.product((0, 1), repeat=5)))
    paths = moves.cumsum(1) % 3
    weights = (stats.bernoulli.logpmf(moves, 0.4) + N(data, paths, 0.7)).sum(1)
    assert_allclose(post.log_evidence, special.logsumexp(weights))
    assert_allclose(post[s].mean, special.softmax(weights) @ paths)
