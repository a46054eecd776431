"""Huge counts and shapes, against mpmath."""

import aeppl_sigma as sg
from aeppl_sigma.backend.evaluator import value_of
from aeppl_sigma.backend.gradients import gradient
from aeppl_sigma.model.laws import law_of
from aeppl_sigma.ops import compile_graph

import aesara.tensor as at
import mpmath as mp
import numpy as np
import pytest
from mpmath import log, loggamma
from numpy.testing import assert_allclose
from scipy import stats


@pytest.fixture(autouse=True)
def digits():
    with mp.workdps(80):
        yield


def log_beta(*shapes):
    return sum(map(loggamma, shapes)) - loggamma(sum(shapes))


def log_ways(*counts):
    return loggamma(sum(counts) + 1) - sum(loggamma(k + 1) for k in counts)


def poisson(k, rate):
    return k * log(rate) - rate - loggamma(k + 1)


def binomial(k, n, p):
    return log_ways(k, n - k) + k * log(p) + (n - k) * log(1 - p)


def negative_binomial(k, n, p):
    return binomial(n, n + k, p) + log(n / (n + k))


def beta_binomial(k, n, a, b):
    return log_ways(k, n - k) + log_beta(a + k, b + n - k) - log_beta(a, b)


def gamma(x, a, scale):
    return poisson(a, x / scale) + log(a / x)


def beta(x, a, b):
    return (a - 1) * log(x) + (b - 1) * log(1 - x) - log_beta(a, b)


def student(x, df, *_):
    return -log_beta(df / 2, mp.mpf(0.5)) - log(df) / 2 - (df + 1) / 2 * log(1 + x * x / df)


def hypergeometric(k, good, bad, n):
    return log_ways(k, good - k) + log_ways(n - k, bad - n + k) - log_ways(n, good + bad - n)


# The log density, and its arguments for a large n and an e of about its square root.
FAMILIES = {
    "poisson": (poisson, lambda n, e: [(n + e, n), (3, n), (n, 2.5)]),
    "binomial": (
        binomial,
        lambda n, e: [(n + e, 4 * n, 0.25), (3, n, 2 / n), (n - 2, n, 1 - 1 / n)],
    ),
    "nbinom": (
        negative_binomial,
        lambda n, e: [(3 * n + e, n, 0.25), (n, 2.5, 2 / n), (2, n, 1 - 1 / n)],
    ),
    "betabinom": (
        beta_binomial,
        lambda n, e: [
            (n, 3 * n, 2, 0.5),
            (n + e, 3 * n, n, 2 * n),
            (2, 7, n, n),
            (0, n, 2, n),
            (n, n, 2, 0.5),
        ],
    ),
    "hypergeometric": (hypergeometric, lambda n, e: [(n + e, 2 * n, 4 * n, 3 * n), (2, n, n, 5)]),
    "gamma": (gamma, lambda n, e: [(2 * (n + e), n, 2), (1, n, 1 / n)]),
    "invgamma": (lambda x, a, b: gamma(1 / x, a, 1 / b) - 2 * log(x), lambda n, e: [(1, n, n + e)]),
    "beta": (beta, lambda n, e: [(0.25, n + e, 3 * n), (1 / n, 2.5, n)]),
    "t": (student, lambda n, e: [(2, n, 0, 1)]),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_densities_and_their_gradients(name):
    truth, cases = FAMILIES[name]
    inputs = [at.dscalar() for _ in cases(1, 1)[0]]
    real = 0 if name == "hypergeometric" else 2 if name in ("nbinom", "betabinom") else 1
    density = law_of(getattr(at.random, name), inputs[1:]).log_density(inputs[0])
    wrt = inputs[1:3] if name in ("t", "gamma", "beta") else inputs[len(inputs) - real :]
    wrt = wrt[:1] if name == "t" else wrt
    found = compile_graph(inputs, [density, *gradient(density, wrt)], wait=False)
    for n in (8.0, 1e3, 4e4, 1e5, 1e9, 1e15):
        for case in cases(n, np.floor(n**0.5)):
            exact = dict(zip(inputs, map(mp.mpf, case)))
            value, *gradients = found(*(np.array(x, float) for x in case))
            assert_allclose(
                value, float(truth(*exact.values())), rtol=1e-13, atol=1e-13 * n**0.5 + 1e-9
            )
            for x, own in zip(wrt, gradients):
                step = truth(*(exact | {x: exact[x] * (1 + mp.mpf(1e-40))}).values())
                expected = float((step - truth(*exact.values())) * 1e40)
                assert_allclose(
                    own * float(exact[x]),
                    expected,
                    rtol=1e-5,
                    atol=1e-13 * n**0.5 + 1e-15 * n + 1e-8,
                    err_msg=str(case),
                )


def evidence(realized, **options):
    return sg.infer(realized=realized, seed=0, **options).log_evidence


@pytest.mark.parametrize("n", [10, 10**15])
def test_vectors(n):
    e, p = int(n**0.5), np.array([0.25, 0.75 - 2**-50, 2**-50])
    counts = [n + e, 3 * n - e, 0]
    truth = log_ways(*counts) + sum(k * log(share) for k, share in zip(counts, p))
    assert_allclose(evidence({at.random.multinomial(4 * n, p): counts}), float(truth), atol=1e-5)
    first = np.array([True, False, False])
    found = value_of(law_of(at.random.multinomial, [4 * n, p]).masked_log_density(counts, first))
    assert_allclose(found, float(binomial(n + e, 4 * n, mp.mpf(0.25))), atol=1e-5)
    shapes = [n + e, 3 * n, 2.5]
    truth = sum((a - 1) * log(x) for a, x in zip(shapes, p)) - log_beta(*map(mp.mpf, shapes))
    assert_allclose(evidence({at.random.dirichlet(shapes): p}), float(truth), atol=1e-5)
    found = value_of(law_of(at.random.dirichlet, [shapes]).masked_log_density(p, first))
    assert_allclose(found, float(beta(mp.mpf(0.25), n + e, 3 * n + mp.mpf(2.5))), atol=1e-5)


@pytest.mark.parametrize("n, a", [(10**15, 2.0), (10**15, 1e15), (4, 1e15)])
def test_conjugate_updates(n, a):
    srng, data, w = at.random.RandomStream(0), [n + int(n**0.5), n], mp.mpf(a)
    s = sum(data)
    rate, p, weights = srng.gamma(a, a / n), srng.beta(a, 2 * a), srng.dirichlet([a, 2 * a])
    drawn = sum(log_ways(k, 3 * n - k) for k in data) - log_beta(w, 2 * w)
    waited = sum(log_ways(n, k) + log(mp.mpf(n) / (n + k)) for k in (2 * data[0], 2 * n))
    cases = [
        (
            srng.poisson(rate, size=2),
            data,
            negative_binomial(s, w, w / (w + 2 * n)) + binomial(n, s, mp.mpf(0.5)),
        ),
        (srng.binomial(3 * n, p, size=2), data, drawn + log_beta(w + s, 2 * w + 6 * n - s)),
        (
            srng.multinomial(3 * n, weights, size=2),
            [[k, 3 * n - k] for k in data],
            drawn + log_beta(w + s, 2 * w + 6 * n - s),
        ),
        (
            srng.negative_binomial(n, p, size=2),
            2 * np.array(data),
            waited + log_beta(w + 2 * n, 2 * w + 2 * s) - log_beta(w, 2 * w),
        ),
    ]
    for variable, value, truth in cases:
        post = sg.infer(realized={variable: value})
        assert post.exact
        assert_allclose(post.log_evidence, float(truth), atol=1e-5)


def test_a_huge_count_under_a_vague_prior():
    x = at.random.normal(0, 30)
    post = sg.infer(realized={at.random.poisson(at.exp(x)): 10**15}, seed=0)
    truth = stats.norm.logpdf(np.log(1e15), 0, 30) - np.log(1e15)
    assert abs(post.log_evidence - truth) < 0.02
    assert_allclose(post[x].sd, 1e15**-0.5, rtol=0.05)


@pytest.mark.parametrize("n", [100_000, 10**15])
def test_censored_counts(n):
    for z in (-50, 0, 2):
        # Symmetric, so that the continuity correction leaves an error of the order of 1 / n.
        k = n + round(z * (n / 2) ** 0.5)
        truth = stats.norm.logcdf((k + 0.5 - n) / (n / 2) ** 0.5)
        found = evidence({at.maximum(at.random.binomial(2 * n, 0.5), k): k})
        assert_allclose(found, truth, rtol=(1 + z * z) / n + 1e-7, atol=1e-12)
        if n < 1e6:
            truth = float(log(mp.gammainc(k + 1, n, regularized=True)))
        else:
            truth = stats.norm.logcdf((k + 0.5 - n) / n**0.5)
        found = evidence({at.maximum(at.random.poisson(n), k): k})
        assert_allclose(found, truth, rtol=1e-6, atol=1e-12)


def test_the_tail_of_a_t_reaches_its_normal_limit():
    for z in (1, 8, 50):
        found = evidence({at.minimum(at.random.t(1e17, 0, 1), z): z})
        assert_allclose(found, stats.norm.logsf(z), rtol=1e-10)


def test_narrow_intervals():
    found = evidence({at.floor(at.random.cauchy(0, 1)): 10**13})
    assert_allclose(found, -np.log(np.pi * 1e26), rtol=1e-12)
    assert_allclose(evidence({sg.truncated(at.random.normal(), 0, 1e-15): 0}), np.log(1e15))


def test_totals_that_floats_cannot_split_are_refused():
    assert_allclose(evidence({at.random.binomial(2**60, 2.0**-60): 1}), -1)
    with pytest.raises(sg.ModelError, match=r"2\*\*53"):
        evidence({at.random.binomial(2**60, 1.0): 2**60 + 1})


def test_counts_that_floats_cannot_tell_apart_are_refused():
    srng = at.random.RandomStream(0)
    assert_allclose(evidence({srng.integers(0, 2**62): 5}), -62 * np.log(2))
    for variable, value in [
        (srng.poisson(1e25), 1e25),
        (srng.poisson(at.exp(srng.normal(60, 1, size=3))), [1e27] * 3),
        (srng.negative_binomial(1e25, 0.5), 1e25),
        (srng.integers(2**60, 2**60 + 1000), 2**60 + 3),
    ]:
        with pytest.raises(sg.ModelError, match=r"2\*\*53"):
            evidence({variable: value})


@pytest.mark.parametrize("scale", [1, 1e40])
def test_a_posterior_between_two_floats_is_refused(scale):
    huge = at.constant(1e40, dtype="float64")
    waiting = at.random.gamma(huge, at.exp(at.random.normal(0, 30)) / np.array(scale))
    with pytest.raises(sg.NotConverged, match="narrower"):
        evidence({waiting: 1e40})
