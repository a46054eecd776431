from aeppl_sigma.backend.evaluator import evaluate, toposort
from aeppl_sigma.backend.graphs import placeholder
from aeppl_sigma.model.vectorize import vectorize

import aesara.tensor as at
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from tests.model.closed_forms.harness import Collapsed, log_joint

RNG = np.random.default_rng(0)
MATRIX, OTHER = RNG.normal(size=(5, 4)), RNG.normal(size=(2, 3, 4))
COVARIANCE = np.array([[2.0, 0.5, -0.3], [0.5, 1, 0.2], [-0.3, 0.2, 0.7]])


@pytest.fixture
def srng():
    return at.random.RandomStream(0)


# Each takes a vector of 4, a matrix of 3 by 4, a scalar, and a positive latent that remains.
MEANS = {
    "arithmetic": lambda v, m, s, r: (2 * v - s) / r + -m * MATRIX[:3] + 1 + v,
    "matrix times vector": lambda v, m, s, r: at.dot(MATRIX, r * v + s + 1),
    "vector times matrix": lambda v, m, s, r: at.dot(at.dot(v, MATRIX.T * r), MATRIX),
    "matrix products": lambda v, m, s, r: at.dot(MATRIX[:2, :3], at.dot(m + v, MATRIX.T)),
    "inner product": lambda v, m, s, r: at.dot(v, MATRIX[0]) + s,
    "batched product": lambda v, m, s, r: at.batched_dot(OTHER, m[:2]),
    "stacked products": lambda v, m, s, r: at.matmul(at.as_tensor(OTHER), m.T),
    "tensordot": lambda v, m, s, r: at.tensordot(OTHER, m, 2),
    "gathers": lambda v, m, s, r: (
        (r * v * MATRIX[0])[[0, 0, 3, -1]] + m[[0, 2, 2, 1], [1, 1, 0, 3]]
    ),
    "slices": lambda v, m, s, r: m[::-1, 1:] - v[:3] + m[0, 0] * r,
    "reshape": lambda v, m, s, r: (m * r + 1).T.reshape((2, 6)) + m.flatten()[:6],
    "join": lambda v, m, s, r: at.concatenate([v * r, at.ones(2), m[0] + s, at.stack([s, 2.0, r])]),
    "stack": lambda v, m, s, r: at.stack([m[:, 0] + m[:, 1], r * m[:, 1], MATRIX[:3, 0]], 1),
    "set": lambda v, m, s, r: at.set_subtensor((m + 1)[1:, [0, 2]], v[:2] * r + 2),
    "increment": lambda v, m, s, r: at.inc_subtensor(v[[0, 0, 2]], m[:, 0] + r),
    "sums": lambda v, m, s, r: (m * r + 1).sum(0) + m.mean() + (v + at.zeros((2, 1))).sum(),
    "switch": lambda v, m, s, r: at.switch(MATRIX[:3] > r - 1, m + 1, v * r - s),
    "repeat": lambda v, m, s, r: at.repeat(v, 2) + at.tile(m[0], 2) + at.diff(m, axis=1).sum(),
    "cumsum": lambda v, m, s, r: s + at.cumsum(r * v + s + 1),
    "cumsum of rows": lambda v, m, s, r: at.cumsum(m + v, 0) + at.cumsum(m, 1),
    "cumsum from zero": lambda v, m, s, r: at.cumsum(at.concatenate([at.zeros(1), v])),
    "cumsum twice": lambda v, m, s, r: at.cumsum(at.cumsum(v) + m[0]) + v,
    "cumsum of gathers": lambda v, m, s, r: at.cumsum(v[[0, 0, 1]]) + at.cumsum(m)[:3],
}


@pytest.mark.parametrize("name", MEANS)
def test_affine_means(name, srng):
    r, sd = srng.gamma(2, 1, name="r"), srng.gamma(2, 1, name="sd")
    s = srng.normal(0.5, 2, name="s")
    v = srng.normal(s, sd * r, size=4, name="v")
    m = srng.normal(v, [[1], [2], [3]], name="m")
    mean = MEANS[name](v, m, s, r)
    y, last = srng.normal(mean, sd, name="y"), srng.normal(m[2, 3], 1, name="last")
    shape = evaluate([mean], {v: np.ones(4), m: np.ones((3, 4)), s: np.ones(()), r: np.ones(())})
    data = np.random.default_rng(1).normal(size=shape[0].shape)
    found = Collapsed({y: data, last: 0.3}, {r: 1.3, sd: 0.7})
    assert set(found.remaining) == {"r", "sd"}
    found.assert_exact(mean, at.cumsum(m[1]), r * 2)


@pytest.mark.parametrize("seed", range(6))
def test_random_networks_of_normals(seed, srng):
    rng = np.random.default_rng(seed)
    scale, shift = at.dscalar("scale"), at.dvector("shift")
    nodes, realized = [srng.normal(shift, 2, name="root")], {}
    for number in range(5):
        a, b = (nodes[i] for i in rng.integers(len(nodes), size=2))
        mean = at.dot(rng.normal(size=(3, 3)), a) + scale * b[rng.integers(3, size=3)]
        if rng.random() < 0.5:
            nodes.append(srng.multivariate_normal(mean, COVARIANCE * scale, name=f"x{number}"))
        else:
            nodes.append(srng.normal(mean, scale * rng.uniform(1, 2, 3), name=f"x{number}"))
    for node in (nodes[2], nodes[-1]):
        realized[node] = np.where(np.arange(3) == rng.integers(5), np.nan, rng.normal(size=3))
    realized[srng.normal(sum(nodes), 1, name="y")] = rng.normal(size=3)
    found = Collapsed(realized, {scale: 0.8, shift: [1.0, 0, -1]})
    assert not found.remaining
    found.assert_exact(nodes[1] - nodes[0])


def test_covariances_that_differ_by_row(srng):
    covariances = at.dtensor3("covariances")
    x = srng.normal(0, 1, size=3, name="x")
    y = srng.multivariate_normal(x, covariances, name="y")
    data = [[0.1, 0.2, 1], [2, -1, 0]]
    Collapsed({y: data}, {covariances: [COVARIANCE, COVARIANCE @ COVARIANCE]}).assert_exact()


def test_lognormal_data(srng):
    x = srng.normal(0, 1, size=4, name="x")
    y = srng.lognormal(at.dot(MATRIX, x), 0.5, name="y")
    Collapsed({y: [0.5, 1, np.nan, 4, 2]}).assert_exact()


def test_of_a_product_the_larger_factor_goes(srng):
    a, b = srng.normal(1, 1, name="a"), srng.normal(0, 1, size=3, name="b")
    found = Collapsed({srng.normal(a * b + b[0], 1, name="y"): [1.0, 2, 3]}, {a: 0.6})
    assert found.remaining == ["a"]
    found.assert_exact()


def test_a_few_finite_latents_may_choose_among_the_means(srng):
    z, means = srng.categorical([0.2, 0.3, 0.5], name="z"), srng.normal(0, 2, size=3, name="means")
    y = srng.normal(means[z] + means[0], 1, size=4, name="y")
    found = Collapsed({y: [1.0, 2, 3, 2]}, {z: 2})
    assert found.remaining == ["z"]
    found.assert_exact()


def test_no_term_couples_a_plate(srng):
    means, z = srng.normal(0, 5, size=2, name="means"), srng.bernoulli(0.4, size=30, name="z")
    centre = srng.normal(0, 1, name="centre")
    rates = srng.normal(centre, 1, size=8, name="rates")
    realized = {
        srng.normal(means[z], 1, name="y"): np.zeros(30),
        srng.poisson(at.exp(rates), name="counts"): np.ones(8),
    }
    assert not Collapsed(realized).conditionals


def test_a_skipped_latent_remains(srng):
    a = srng.normal(0, 1, name="a")
    b = srng.normal(a, 1, size=2, name="b")
    found = Collapsed({srng.normal(b, 1, name="y"): [1.0, 2]}, {b: [0.5, 0.2]}, skip=["b"])
    assert found.remaining == ["b"]
    found.assert_exact()


def test_gaussians_local_to_a_plate(srng):
    z, sd = srng.bernoulli(0.4, size=12, name="z"), srng.gamma(2, 1, name="sd")
    x = srng.normal(at.as_tensor([-1.0, 2.0])[z], sd, name="x")
    groups = np.array([0, 0, 3, 5, 5, 5])
    rng = np.random.default_rng(0)
    repeated = rng.normal(size=(2, 12))
    repeated[:, 1] = repeated[0, 2] = np.nan
    realized = {
        srng.normal(2 * x + sd, 1 + z, size=(2, 12), name="y"): repeated,
        srng.normal(x[groups] * np.arange(6), sd, name="w"): rng.normal(size=6),
    }
    found = Collapsed(realized, {z: rng.integers(2, size=12), sd: 0.8})
    assert found.methods == ["Gaussian elimination, entry by entry"]
    assert all(term.log_values.ndim for term in found.result.terms)
    found.assert_exact(3 * x[:4] + x[4:8] + 1)


def test_rows_of_extreme_scales(srng):
    sigma, data = np.array([15.0, 10, 16, 11]), np.array([28.0, 8, -3, 7])
    tau = srng.halfcauchy(0, 5, name="tau")
    theta = srng.normal(srng.normal(0, 5, name="mu"), tau, size=4, name="theta")
    found = Collapsed({srng.normal(theta, sigma, name="y"): data})
    (term,), rows = found.result.terms, placeholder((None,))
    latent = found.model.translate(tau)
    (values,) = vectorize([term.log_values], {latent: rows}, found.model.examples.shape)
    scales = np.array([1e-120, 1e-12, 1e-5, 1, 1e8, 1e100, 1e-200, 0, -1, np.inf, np.nan])
    (values,) = evaluate([values], {**found.values, rows: scales})
    expected = [
        stats.multivariate_normal(np.zeros(4), 25 + np.diag(sigma**2 + scale**2)).logpdf(data)
        for scale in scales[:7]
    ]
    assert_allclose(values[:7], expected, rtol=1e-12)
    assert np.all(values[7:] == -np.inf)


def test_a_vague_prior_with_precise_data_far_from_zero(srng):
    data = 1e6 + 1e-3 * np.random.default_rng(0).normal(size=10_000)
    mu = srng.normal(0, 1e8, name="mu")
    found = Collapsed({srng.normal(mu, 1e-3, size=len(data), name="y"): data})
    error = 1e-3 / np.sqrt(len(data))
    expected = stats.norm(data.mean(), 1e-3).logpdf(data).sum() + np.log(2 * np.pi * error**2) / 2
    assert_allclose(found.log_evidence(), expected + stats.norm(0, 1e8).logpdf(1e6), rtol=1e-8)
    assert_allclose(found.moments(mu), [data.mean(), error**2], rtol=1e-13)


def test_the_graph_does_not_grow_with_the_groups(srng):
    def nodes(count):
        tau = srng.halfnormal(0, 1, name="tau")
        effects = srng.normal(srng.normal(0, 1, name="mu"), tau, size=count, name="effects")
        y = srng.normal(effects[np.arange(3 * count) % count], tau, name="y")
        return len(toposort([log_joint(Collapsed({y: np.zeros(3 * count)}).result)]))

    assert nodes(10) == nodes(5000)
