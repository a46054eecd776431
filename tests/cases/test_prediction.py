"""Lookups of new random variables, and `predict`, against closed forms and a fit that has them."""

import pickle

import aeppl_sigma as sg

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

srng = at.random.RandomStream(0)
rng = np.random.default_rng(0)
X, NEW = np.linspace(-1, 1, 6), np.array([0.5, 2.0, -3.0])
DATA = np.array([-1.2, -0.1, 0.4, 0.2, 1.9, 1.6])
FLIP = at.as_tensor(np.array([[0.9, 0.1], [0.3, 0.7]]))


def agree(found, mean, sd, error=0.0):
    assert np.shape(found.mean) == np.shape(mean)
    assert np.all(abs(found.mean - mean) <= 4 * np.hypot(found.mcse, error) + 1e-9)
    assert_allclose(found.sd, sd, rtol=0.08 if np.any(found.mcse + error) else 1e-8)


def slope(noise):
    """The posterior mean and variance of b ~ N(0, 1), in DATA ~ N(b X, `noise`)."""
    variance = 1 / (1 + X @ X / noise)
    return variance * X @ DATA / noise, variance


def regression():
    b, sigma = srng.normal(name="b"), srng.halfnormal(0, 1, name="sigma")
    return {srng.normal(b * X, sigma): DATA}, lambda: srng.normal(b * NEW, sigma)


def counts():
    mu, tau = srng.normal(name="mu"), srng.halfnormal(0, 0.3, name="tau")
    y = srng.poisson(at.exp(srng.normal(mu, tau, size=12)), size=(2, 12))
    data = np.tile([0, 1, 1, 2, 3, 5], (2, 2))
    return {y: data}, lambda: srng.poisson(at.exp(srng.normal(mu, tau, size=2)))


def conjugate():
    rate = srng.gamma(2, 1)
    return {srng.poisson(rate, size=3): [1, 4, 2]}, lambda: srng.poisson(2 * rate)


def hidden_chain():
    def step(z):
        return srng.categorical(FLIP[z])

    z = sg.markov_chain(step, 0, 6)
    return {srng.normal(z): DATA}, lambda: srng.normal(sg.markov_chain(step, z[-1], 3))


def walk():
    level = sg.markov_chain(lambda x: srng.normal(x, 0.5), 0.0, 6)

    def ahead():
        return aesara.scan(lambda x: srng.normal(x, 0.5), outputs_info=level[-1], n_steps=4)[0]

    return {srng.normal(level): DATA}, ahead


def autoregression():
    rho = srng.uniform(-1, 1)
    y = sg.markov_chain(lambda x: srng.normal(rho * x), 0.0, 6)
    return {y: DATA}, lambda: sg.markov_chain(lambda x: srng.normal(rho * x), y[-1], 3)


@pytest.mark.parametrize(
    ("build", "method"),
    [(f, None) for f in (regression, counts, conjugate, hidden_chain, walk, autoregression)]
    + [(counts, sg.Sampler()), (hidden_chain, sg.Loopy())],
)
def test_a_new_variable_is_as_if_it_had_been_reported(build, method):
    realized, make = build()
    post, new = sg.infer(realized=realized, method=method, seed=0), make()
    names, expected = post.names, sg.infer(new, realized=realized, seed=1)[new]
    agree(post[new], expected.mean, expected.sd, expected.mcse)
    draws = post.sample(4000, seed=0)[new]
    assert np.all(abs(draws.mean(0) - expected.mean) < 0.15 * expected.sd)
    assert new in post and post.names == names


def test_on_a_graph_with_loops():
    z = srng.bernoulli(0.4, size=3, name="z")
    realized = {srng.normal(z + z[[1, 2, 0]]): [0.2, 1.5, 2.0]}
    post = sg.infer(realized=realized, method=sg.Loopy())
    new = srng.bernoulli(0.1 + 0.5 * z)
    assert_allclose(post[new].mean, 0.1 + 0.5 * post[z].mean, atol=1e-5)
    with pytest.raises(sg.ModelError):
        post[srng.bernoulli(0.6 + 0.5 * z)]


def test_one_sample_is_joint():
    mu = srng.normal(name="mu")
    post = sg.infer(realized={srng.normal(mu): 1.0})
    group = srng.normal(mu, 1)
    first, second = srng.normal(group, 1e-6), group + 1e-6 * srng.normal()
    sample = post.sample(500, seed=0)
    assert_allclose(sample[first], sample[second], atol=1e-4)
    assert_allclose(sample[first], sample[group], atol=1e-4)
    assert_array_equal(sample[2 * first], 2 * sample[first])
    assert abs((sample[group] - sample[mu]).std() - 1) < 0.15
    assert_array_equal(post.sample(500, seed=0)[first], sample[first])
    assert post.sample(0)[first].shape == (0,)
    a, b = (srng.bernoulli(at.switch(mu > 0.5, 1, 0)) for _ in range(2))
    assert post.joint(a, b)[0, 1] == 0
    assert_allclose(pickle.loads(pickle.dumps(post[first])).mean, 0.5)


def test_strangers_and_invalid_parameters_are_refused():
    mu, sigma = srng.normal(name="mu"), srng.halfnormal(name="sigma")
    post = sg.infer(realized={srng.normal(mu, sigma): 1.0}, seed=0)
    rebuilt = srng.normal(name="mu")
    for key in rebuilt, srng.normal(rebuilt, sigma), srng.normal():
        with pytest.raises(sg.ModelError, match="not part of the model"):
            post[key]
        assert key not in post.sample(2)
    for lookup in post, post.sample(100, seed=0):
        with pytest.raises(sg.ModelError, match="'bad'"):
            lookup[srng.normal(0, mu, name="bad")]


@pytest.mark.parametrize("form", ["implied", "symbolic", "fixed", "added", "shared"])
@pytest.mark.parametrize("new", [NEW, 2 * X, NEW[:1]])
def test_effects_of_single_rows_are_drawn_afresh(form, new):
    x = aesara.shared(X, "x") if form == "shared" else at.dvector("x")
    size = x.shape[0] if form in ("symbolic", "shared") else 6
    mean = srng.normal(name="b") * x
    own = srng.normal(mean, 2) if form == "implied" else mean + srng.normal(0, 2, size=size)
    y = own + srng.normal(size=size) if form == "added" else srng.normal(own)
    post = sg.infer(realized={y: DATA}, inputs={x: X})
    b, variance = slope(5)
    agree(post.predict(y, {"x": new}), b * new, np.sqrt(variance * new**2 + 5))
    agree(post.predict(mean, {x: new}), b * new, np.sqrt(variance * new**2))
    total = b * new.sum(), np.sqrt(variance * new.sum() ** 2 + 5 * len(new))
    agree(post.predict(y.sum(), {x: new}), *total)
    assert post.predict(y, {x: new}, draws=7).shape == (7, len(new))
    agree(post.predict(y), post[own].mean, np.hypot(post[own].sd, 1))


@pytest.mark.parametrize("groups", [[0, 0, 1, 1, 2, 2], range(6)])
def test_groups_and_coefficients_stay(groups):
    g, design = at.lvector("g"), at.dmatrix("design")
    a, b = srng.normal(size=g.max() + 1), srng.normal(size=design.shape[1])
    y = srng.normal(a[g] + design @ b, name="y")
    inputs = {g: np.array(groups), design: rng.normal(size=(6, 6))}
    post = sg.infer(realized={y: DATA}, inputs=inputs)
    for index in [1, 0], [1, 1, 0, 0, 1, 0]:
        rows = rng.normal(size=(len(index), 6))
        mean = post[a[np.array(index)] + at.dot(rows, b)]
        agree(post.predict("y", {g: index, design: rows}), mean.mean, np.hypot(mean.sd, 1))
    with pytest.raises(sg.ModelError):
        post.predict(y, {g: [9], design: rows[:1]})


@pytest.mark.parametrize("is_stacked", [False, True])
def test_new_rows_of_a_mixture(is_stacked):
    x, slopes = at.dvector("x"), at.as_tensor([-1.0, 2.0])
    z, parts = srng.bernoulli(0.25, size=x.shape), [srng.normal(-x), srng.normal(2 * x)]
    y = at.stack(parts)[z, at.arange(x.shape[0])] if is_stacked else srng.normal(slopes[z] * x)
    post = sg.infer(realized={y: DATA}, inputs={x: X})
    agree(post.predict(y, {x: X}), -0.25 * X, np.sqrt(1 + 27 / 16 * X**2))
    draws = post.predict(y, {x: [10.0]}, draws=2000, seed=0)
    assert stats.binomtest(int((draws > 5).sum()), 2000, 0.25).pvalue > 1e-3


def test_inputs_that_are_sizes_settings_or_new():
    n, dose, other = at.lscalar("n"), at.dscalar("dose"), at.dvector("other")
    own = srng.normal(mu := srng.normal(), 1, size=n)
    y = srng.normal(own + dose)
    post = sg.infer(realized={y: DATA}, inputs={n: 6, dose: 0.0})
    agree(post.predict(y, {dose: 1.0}), post[own].mean + 1, np.hypot(post[own].sd, 1))
    agree(post.predict(y, {n: 2}), np.full(2, post[mu].mean), np.hypot(post[mu].sd, 2**0.5))
    found = post.predict(srng.normal(mu * other), {other: NEW})
    agree(found, post[mu].mean * NEW, np.hypot(post[mu].sd * NEW, 1))
    with pytest.raises(sg.ModelError, match="no input"):
        post.predict(y, {other: NEW})


@pytest.mark.parametrize("new", [NEW, 2 * X, NEW[:1]])
@pytest.mark.parametrize(
    "form", ["walk", "sum", "process", "whitened", "pairs", "prior", "potential"]
)
def test_what_is_ambiguous_is_refused_by_name(form, new):
    x = at.dvector("x")
    kernel = at.exp(-((x[:, None] - x) ** 2)) + 0.1 * at.eye(x.shape[0])
    mean = {
        "walk": lambda: x + sg.markov_chain(srng.normal, 0.0, 6, name="f"),
        "sum": lambda: srng.normal(size=x.shape, name="f").cumsum(),
        "process": lambda: srng.multivariate_normal(at.zeros(x.shape), kernel, name="f"),
        "whitened": lambda: at.slinalg.cholesky(kernel) @ srng.normal(size=6, name="f"),
        "pairs": lambda: x + srng.normal(size=x.shape // 2, name="f").repeat(2),
        "prior": lambda: x * srng.normal(0, x.std(), name="f"),
        "potential": lambda: srng.normal(x, name="f"),
    }[form]()
    y, terms = srng.normal(mean), [-(mean**2)] * (form == "potential")
    with pytest.raises(sg.ModelError, match="'f' .* unclear"):
        sg.infer(realized={y: DATA}, inputs={x: X}, potentials=terms).predict(y, {x: new})


@pytest.mark.parametrize("new", [NEW, 2 * X])
def test_sums_and_parts_of_new_rows_have_new_effects(new):
    x, b = at.dvector("x"), srng.normal(name="b")
    own = b * x + srng.normal(0, 2, size=x.shape)
    post, (mean, variance) = sg.infer(realized={srng.normal(own): DATA}, inputs={x: X}), slope(5)
    spread = np.sqrt(variance * new.mean() ** 2 + 4 / len(new))
    agree(post.predict(own.mean(), {x: new}), mean * new.mean(), spread)
    agree(post.predict(own[0], {x: new}), mean * new[0], np.sqrt(variance * new[0] ** 2 + 4))
    with pytest.raises(sg.ModelError, match="'b' would come from its prior"):
        post.predict(b, {x: new})


def test_a_mean_never_divides_by_the_old_number_of_rows():
    x = at.dvector("x")
    y = srng.normal(srng.normal() * x, size=6, name="y")
    post = sg.infer(realized={y: DATA}, inputs={x: X})
    assert_allclose(post.predict(y.mean(), {x: X + 1}).mean, slope(1)[0])
    (mean, variance), new = slope(1), np.asarray(NEW)
    spread = np.sqrt(variance * new.mean() ** 2 + 1 / len(new))
    agree(post.predict(y.mean(), {x: NEW}), mean * new.mean(), spread)
    with pytest.raises(sg.ModelError, match="literal size 6 of 'y'"):
        post.predict(y[0] / y.shape[0], {x: NEW})


def test_an_observed_chain_starts_again():
    x, b = at.dvector("x"), srng.normal()
    y = aesara.scan(lambda u, last: srng.normal(last / 2 + b * u), [x], [at.zeros(())])[0]
    post = sg.infer(realized={y: DATA}, inputs={x: X})
    assert_allclose(post.predict(y, {x: NEW}).mean, post[b].mean * np.array([0.5, 2.25, -1.875]))


def test_an_observed_parent_stays_in_the_old_rows():
    first = srng.normal(size=6)
    second = 2 * first + srng.normal(size=6)
    agree(sg.infer(realized={first: X, second: DATA}).predict(second), 2 * X, 1)


def test_a_key_without_a_law_gets_new_noise():
    y = srng.bernoulli(0.5, size=3) + srng.bernoulli(0.2, size=3)
    assert_allclose(sg.infer(realized={y: [0, 2, 1]}).predict(y).mean, 0.7)
    e = srng.normal(size=4)
    average = e[1:] + 0.5 * e[:-1]
    with pytest.raises(sg.ModelError, match="share their noise"):
        sg.infer(realized={average: NEW}).predict(average)


@pytest.mark.parametrize("as_inputs", [False, True])
def test_saved_draws_predict_in_another_build_of_the_model(as_inputs):
    pytest.importorskip("arviz")
    old = pytest.importorskip("pandas").Series(list("aabbcc"), name="g")
    new = old[[5, 2]].reset_index(drop=True)

    def build():
        a = srng.normal(size=3, name="a")
        mean = a[at.lvector("g") if as_inputs else old]
        mean.name = "mean"
        return a, srng.normal(mean, name="y"), {"g": old} if as_inputs else {}

    a, y, inputs = build()
    saved = sg.infer(realized={y: DATA}, inputs=inputs).to_arviz(5)
    expected = saved.posterior["a"].values[..., [2, 1]]
    for has_data in True, False:
        a, y, inputs = build()
        realized = {y: DATA} if has_data else {}
        found = sg.recover(
            srng.normal(a[new], 1e-9),
            realized=realized,
            inputs=inputs if has_data else {},
            draws=saved,
        )
        assert_allclose(found, expected, atol=1e-7)
    if as_inputs:
        mean = y.owner.inputs[3]
        assert_allclose(sg.recover(mean, realized={}, inputs={"g": new}, draws=saved), expected)
