import pickle

import aeppl_sigma as sg
from aeppl_sigma.backend.evaluator import value_of

import aeppl
import aesara
import aesara.tensor as at
import numpy as np
import pytest
from scipy import special, stats


@pytest.fixture
def srng():
    return at.random.RandomStream(0)


def score(rv, value):
    return value_of(aeppl.logprob(rv, at.as_tensor(value)))


def assert_near(marginal, mean, sd):
    assert np.all(abs(marginal.mean - mean) <= 5 * marginal.mcse + 1e-8)
    np.testing.assert_allclose(marginal.sd, sd, rtol=0.1, atol=1e-8)


def on_grid(grid, log_weights):
    weights = special.softmax(log_weights)
    mean = (weights * grid).sum()
    return mean, np.sqrt((weights * (grid - mean) ** 2).sum())


def grades(eta, cuts):
    below = special.expit(np.asarray(cuts) - np.asarray(eta)[..., None])
    return np.diff(below, axis=-1, prepend=0, append=1)


def laplacian(first, second, n):
    linked = np.zeros((n, n))
    linked[first, second] = linked[second, first] = 1
    return np.diag(linked.sum(1)) - linked


@pytest.mark.parametrize("cuts", [[0.3], [-1.0, 0.5, 0.6, 3.0]])
def test_ordered_logistic_scores_and_draws(srng, cuts):
    eta, states = np.array([-2.0, 0.4]), np.arange(len(cuts) + 1)
    rv = srng.gen(sg.dists.ordered_logistic, eta, cuts)
    np.testing.assert_allclose(np.exp(score(rv, states[:, None])).T, grades(eta, cuts))
    np.testing.assert_allclose(sg.infer(rv)[rv].probs, grades(eta, cuts))
    draws = value_of(srng.gen(sg.dists.ordered_logistic, eta, cuts, size=(20000, 2)))
    np.testing.assert_allclose((draws[..., None] == states).mean(0), grades(eta, cuts), atol=0.015)


def test_ordered_logistic_keeps_a_far_grade(srng):
    rv = srng.gen(sg.dists.ordered_logistic, -800.0, [0.0, 1.0])
    assert np.isclose(sg.infer(realized={rv: 1}).log_evidence, -800 + np.log1p(-np.exp(-1)))


def test_ordered_logistic_refuses_what_does_not_fit(srng):
    with pytest.raises(sg.ModelError, match="must not decrease"):
        sg.infer(realized={srng.gen(sg.dists.ordered_logistic, 0.0, [1.0, 0.0]): 1})
    with pytest.raises(sg.ModelError, match="index of a grade"):
        sg.infer(realized={srng.gen(sg.dists.ordered_logistic, 0.0, [0.0, 1.0]): 3})


def test_ordinal_regression_with_unknown_cutpoints(srng):
    data = np.array([0, 0, 1, 2, 1, 2, 2, 2, np.nan])
    cuts = at.sort(srng.normal(0, 2, size=2))
    post = sg.infer(realized={srng.gen(sg.dists.ordered_logistic, 0, cuts, size=9): data}, seed=0)
    grid = np.sort(np.stack(np.meshgrid(*[np.linspace(-8, 8, 400)] * 2), -1), -1)
    log_weights = special.xlogy([2, 2, 4], grades(0.0, grid)).sum(-1) - (grid**2).sum(-1) / 8
    assert_near(post[cuts[1]], *on_grid(grid[..., 1], log_weights))


@pytest.mark.parametrize("mean, r", [(3.0, 0.4), (0.01, 50.0), (1e5, 2.0)])
def test_negative_binomial_scores_and_draws(srng, mean, r):
    truth, counts = stats.nbinom(r, r / (r + mean)), np.array([0, 1, 7, 4000])
    rv = srng.gen(sg.dists.negative_binomial, mean, r)
    np.testing.assert_allclose(score(rv, counts), truth.logpmf(counts), rtol=1e-9)
    draws = value_of(srng.gen(sg.dists.negative_binomial, mean, r, size=20000))
    assert abs(draws.mean() - mean) < 4 * truth.std() / 140
    cut = sg.infer(realized={sg.truncated(rv, lower=1): 7}).log_evidence
    assert np.isclose(cut, truth.logpmf(7) - truth.logsf(0))


def test_negative_binomial_at_its_limits(srng):
    poisson = srng.gen(sg.dists.negative_binomial, 3.0, 1e18)
    assert np.isclose(score(poisson, 2), stats.poisson(3).logpmf(2))
    assert score(srng.gen(sg.dists.negative_binomial, 0.0, 2.0), [0, 1]).tolist() == [0, -np.inf]


def test_a_latent_negative_binomial_is_summed(srng):
    total, states = srng.gen(sg.dists.negative_binomial, 20.0, 3.0), np.arange(2000)
    post = sg.infer(realized={srng.binomial(total, 0.3): 9}, seed=0)
    log_weights = stats.nbinom(3, 3 / 23).logpmf(states) + stats.binom(states, 0.3).logpmf(9)
    assert post.exact
    assert_near(post[total], *on_grid(states, log_weights))


@pytest.mark.parametrize("n, eta", [(2, 0.7), (3, 2.0), (5, 1.0)])
def test_lkj_draws_correlations_with_their_beta_law(srng, n, eta):
    factors = value_of(srng.gen(sg.dists.lkj_cholesky, n, eta, size=4000))
    matrices, shape = factors @ factors.swapaxes(1, 2), eta - 1 + n / 2
    np.testing.assert_allclose(np.einsum("nii->ni", matrices), 1)
    for i, j in zip(*np.tril_indices(n, -1)):
        assert stats.kstest(matrices[:, i, j], stats.beta(shape, shape, -1, 2).cdf).pvalue > 1e-4


def test_lkj_density_is_that_of_the_determinant(srng):
    rv = srng.gen(sg.dists.lkj_cholesky, 3, 2.5)
    below = np.tril(np.random.default_rng(0).uniform(-1, 1, (200_000, 3, 3)), -1)
    below = below[(below**2).sum(-1).max(-1) < 1]
    factors = below + np.eye(3) * np.sqrt(1 - (below**2).sum(-1, keepdims=True))
    scores = score(rv, factors)
    assert abs(8 * np.exp(scores).sum() / 200_000 - 1) < 0.01
    log_determinants = np.linalg.slogdet(factors[:9] @ factors[:9].swapaxes(1, 2))[1]
    assert np.ptp(scores[:9] - 1.5 * log_determinants - np.log(factors[:9, 1, 1])) < 1e-8
    assert score(rv, np.ones((3, 3))) == -np.inf
    assert np.isclose(sg.infer(realized={rv: factors[0]}).log_evidence, scores[0])


def test_a_latent_correlation(srng):
    data = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], 15)
    factor = srng.gen(sg.dists.lkj_cholesky, 2, 2.0, name="factor")
    y = srng.multivariate_normal(np.zeros(2), factor @ factor.T, size=15)
    post = sg.infer(realized={y: data}, seed=0)
    grid = np.linspace(-1, 1, 801)[1:-1]
    fits = [stats.multivariate_normal(cov=[[1, r], [r, 1]]).logpdf(data).sum() for r in grid]
    log_weights = fits + stats.beta(2, 2, -1, 2).logpdf(grid)
    assert_near(post[factor[1, 0]], *on_grid(grid, log_weights))
    evidence = special.logsumexp(log_weights) + np.log(grid[1] - grid[0])
    assert abs(post.log_evidence - evidence) < 5 * post.log_evidence_se
    assert list(post) == ["factor"] and post.sample(3)["factor"].shape == (3, 2, 2)
    assert "factor" in str(post.summary()) and post.to_networkx()


@pytest.mark.parametrize("seed", range(4))
def test_icar_on_random_maps_is_the_normal_law_of_the_pseudo_inverse(srng, seed):
    rng = np.random.default_rng(seed)
    first, second = rng.integers(0, 9, (2, 6 + 4 * seed))
    n = max(first.max(), second.max()) + 1
    cov = 1.7**2 * np.linalg.pinv(laplacian(first, second, n), 1e-10, hermitian=True)
    field = srng.gen(sg.dists.icar, first, second, 1.7, name="field")
    draws = value_of(srng.gen(sg.dists.icar, first, second, 1.7, size=20000))
    np.testing.assert_allclose(np.cov(draws.T), cov, atol=0.05 * cov.max())
    law = stats.multivariate_normal(cov=cov, allow_singular=True)
    np.testing.assert_allclose(score(field, draws[:3]), law.logpdf(draws[:3]))
    assert score(field, draws[0] + 1) == -np.inf

    data, total = rng.normal(size=n), cov + np.eye(n)
    post = sg.infer(realized={srng.normal(field, 1): data})
    assert post.exact
    assert np.isclose(post.log_evidence, stats.multivariate_normal(cov=total).logpdf(data))
    variances = np.diag(cov - cov @ np.linalg.solve(total, cov))
    assert_near(post[field], cov @ np.linalg.solve(total, data), np.sqrt(abs(variances).round(15)))
    np.testing.assert_allclose(post.sample(5)[field].sum(1), 0, atol=1e-12)


def test_icar_under_counts_with_an_unknown_scale(srng):
    first, second, data = [0, 1, 2, 0], [1, 2, 3, 2], np.array([9, 4, 1, 0])
    scale = srng.halfnormal(0, 1)
    field = srng.gen(sg.dists.icar, first, second, scale)
    post = sg.infer(realized={srng.poisson(3 * at.exp(field)): data}, seed=0)
    rng, cov = np.random.default_rng(0), np.linalg.pinv(laplacian(first, second, 4))
    scales = abs(rng.normal(size=400_000))
    fields = scales[:, None] * rng.multivariate_normal(np.zeros(4), cov, len(scales))
    log_weights = stats.poisson(3 * np.exp(fields)).logpmf(data).sum(1)
    assert_near(post[scale], *on_grid(scales, log_weights))
    assert_near(post[field[3]], *on_grid(fields[:, 3], log_weights))
    evidence = special.logsumexp(log_weights) - np.log(len(scales))
    assert abs(post.log_evidence - evidence) < 5 * post.log_evidence_se + 0.02


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e9])
def test_flat_priors_give_least_squares(srng, unit):
    rng = np.random.default_rng(0)
    design, data = np.column_stack([np.ones(12), rng.normal(size=12)]), unit * rng.normal(50, 1, 12)
    beta, sd = srng.gen(sg.dists.flat, size=2), srng.gen(sg.dists.half_flat)
    fitted, (squares,), *_ = np.linalg.lstsq(design, data, rcond=None)
    spread = np.sqrt(np.diag(np.linalg.inv(design.T @ design)))
    known = sg.infer(realized={srng.normal(at.dot(design, beta), unit): data})
    assert known.exact
    np.testing.assert_allclose([known[beta].mean, known[beta].sd], [fitted, unit * spread])
    post = sg.infer(realized={srng.normal(at.dot(design, beta), sd): data}, seed=0)
    assert_near(post[beta / unit], fitted / unit, spread * np.sqrt(squares / 7) / unit)


@pytest.mark.parametrize("method", [sg.Auto(), sg.Sampler()])
def test_a_flat_logit(srng, method):
    logit = srng.gen(sg.dists.flat)
    post = sg.infer(realized={srng.binomial(12, at.sigmoid(logit)): 9}, method=method, seed=0)
    variance = special.polygamma(1, [9, 3]).sum()
    assert_near(post[logit], special.digamma(9) - special.digamma(3), np.sqrt(variance))


def test_a_flat_prior_has_no_evidence_and_no_draws(srng):
    mu = srng.gen(sg.dists.flat, name="mu")
    realized = {srng.normal(mu, 1): 2.0}
    post = sg.infer(realized=realized)
    for read in (lambda: post.log_evidence, lambda: sg.log_evidence(realized=realized)):
        with pytest.raises(sg.ModelError, match="'mu' has an improper prior"):
            read()
    assert "mu" in str(post.summary())
    with pytest.raises(sg.ModelError, match="no draws"):
        value_of(mu)
    assert score(mu, 3.0) == 0 and score(srng.gen(sg.dists.half_flat), -1.0) == -np.inf


@pytest.mark.parametrize("case", ["unseen", "summed", "separated", "scale"])
def test_an_improper_posterior_is_refused(srng, case):
    x = srng.gen(sg.dists.half_flat if case == "scale" else sg.dists.flat, size=2, name="x")
    realized = {
        "unseen": {srng.normal(x[:1], 1): [0.5]},
        "summed": {srng.normal(x.sum(), 1): 0.5},
        "separated": {srng.binomial(5, at.sigmoid(x)): [2, 5]},
        "scale": {srng.normal(0, x): [1.0, 2.0]},
    }[case]
    with pytest.raises((sg.ModelError, sg.NotConverged)):
        sg.infer(realized=realized, seed=0)[x].quantile(0.5)


@pytest.mark.parametrize("case", ["dummies", "groups", "unused", "twice"])
def test_collinear_flat_coefficients_are_refused_before_a_fit(srng, case):
    rng = np.random.default_rng(0)
    group, x = rng.integers(3, size=40), rng.normal(2000, 5, 40)
    a, b = srng.gen(sg.dists.flat, name="a"), srng.gen(sg.dists.flat, size=3, name="b")
    predictor = {
        "dummies": a + at.dot(np.eye(3)[group], b),
        "groups": a + b[group] + srng.normal(0, srng.halfnormal(), size=40),
        "unused": b[group % 2],
        "twice": at.dot(np.stack([x, x / 7 + 3, x**0], 1), b),
    }[case]
    with pytest.raises(sg.ModelError, match="improper.*collinear"):
        sg.infer(realized={srng.poisson(at.exp(predictor)): rng.poisson(3, 40)}, seed=0)


def test_flat_coefficients_that_a_potential_or_a_prior_holds_are_fitted(srng):
    a, b = srng.gen(sg.dists.flat), srng.gen(sg.dists.flat, size=2)
    realized = {srng.poisson(at.exp(a + b)): [20, 30]}
    for more, potentials in ({}, [-(b.sum() ** 2) / 2]), ({srng.logistic(a, 1): 0.0}, []):
        post = sg.infer(realized=realized | more, potentials=potentials, seed=0)
        assert_near(post[a + b[0]], special.digamma(20), special.polygamma(1, 20) ** 0.5)


def test_the_ops_compile_and_pickle(srng):
    rvs = [
        srng.gen(sg.dists.lkj_cholesky, 3, [1.0, 2.0]),
        srng.gen(sg.dists.icar, [0, 1], [1, 2], 1.0),
        srng.gen(sg.dists.ordered_logistic, 0.0, np.zeros((4, 2))),
    ]
    draws = aesara.function([], pickle.loads(pickle.dumps(rvs)), mode=aesara.Mode("py"))()
    assert [x.shape for x in draws] == [(2, 3, 3), (3,), (4,)]


def test_a_flat_scale_needs_two_data_that_differ_from_the_mean(srng):
    scale = srng.gen(sg.dists.half_flat, name="scale")
    for data in [1.0], [0.0, 0.0]:
        with pytest.raises(sg.ModelError, match="improper"):
            sg.infer(realized={srng.normal(0, scale, size=len(data)): data}, seed=0)
    post = sg.infer(realized={srng.normal(0, scale, size=2): [1.0, 2.0]}, seed=0)
    median = np.sqrt(5 / stats.chi2.median(1))
    np.testing.assert_allclose(post[scale].quantile(0.5), median, rtol=0.05)


def test_structured_latents_come_back_from_a_vector(srng):
    scale = srng.halfnormal(name="scale")
    field = srng.gen(sg.dists.icar, [0, 1], [1, 2], scale, name="field")
    factor = srng.gen(sg.dists.lkj_cholesky, 3, 2.0, name="factor")
    realized = {srng.normal(factor @ field): [1.0, 0.0, 2.0]}
    target = sg.log_density(realized)
    found = target.constrain(np.random.default_rng(0).normal(size=(4, target.size)))
    assert found["field"].shape == (4, 3) and found["factor"].shape == (4, 3, 3)
    np.testing.assert_allclose(found["field"].sum(1), 0, atol=1e-12)
    np.testing.assert_allclose((found["factor"] ** 2).sum(2), 1)
    again = sg.recover(factor @ field, realized=realized, draws=found)
    np.testing.assert_allclose(again, np.einsum("nij,nj->ni", found["factor"], found["field"]))
    with pytest.raises(sg.ModelError, match="'field' has no value"):
        sg.log_density(realized, over=[scale]).constrain(np.zeros(5))


def test_icar_has_a_gradient_in_aesara(srng):
    field = srng.gen(sg.dists.icar, [0, 1], [1, 2], 1.0)
    value, point = field.type(), np.array([1.0, 2.0, -3.0])
    gradient = aesara.grad(aeppl.logprob(field, value), value)
    found = aesara.function([value], gradient, mode=aesara.Mode("py", "fast_run"))(point)
    np.testing.assert_allclose(found, -laplacian([0, 1], [1, 2], 3) @ point)


def test_icar_after_the_fit_and_over_time(srng):
    def field(scale=1.0, **options):
        return srng.gen(sg.dists.icar, [0, 1], [1, 2], scale, **options)

    covariance, scale = np.linalg.pinv(laplacian([0, 1], [1, 2], 3)), srng.uniform(1, 2)
    post = sg.infer(realized={srng.normal(0, scale): 1.0}, seed=0)
    assert_near(post[field(scale)], 0, np.sqrt(post[scale**2].mean * np.diag(covariance)))
    with pytest.raises(sg.ModelError, match="as a sequence"):
        sg.infer(sg.markov_chain(lambda x: x / 2 + field(), np.zeros(3), 2))
    path, _ = aesara.scan(lambda step, x: x / 2 + step, field(size=2), at.zeros(3))
    prior, data = np.kron([[1, 0.5], [0.5, 1.25]], covariance), np.eye(3)[:2]
    found = sg.infer(realized={srng.normal(path): data})[path].mean.ravel()
    np.testing.assert_allclose(found, prior @ np.linalg.solve(prior + np.eye(6), data.ravel()))


def test_a_transpose_is_not_listed(srng):
    factor = srng.gen(sg.dists.lkj_cholesky, 2, 2.0, name="factor")
    y = srng.multivariate_normal(np.zeros(2), factor @ factor.T)
    assert sg.infer(realized={y: [1.0, 2.0]}, seed=0).names == ["factor"]
