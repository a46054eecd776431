"""Steps from the message at the end of the data, against refits and against plain filters."""

import pickle

import aeppl_sigma as sg

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats


def state_space(rng, srng, n, x):
    d, k = rng.integers(1, 4, 2).tolist()
    move, design = at.as_tensor(0.5 * rng.normal(size=(d, d))), rng.normal(size=(d, k))
    z = sg.markov_chain(lambda z: srng.normal(move @ z, 1), srng.normal(0, 9, size=d), n)
    return z, srng.multivariate_normal(z @ design + x[:, None], np.eye(k) + 0.5)


def lagged(rng, srng, n, x):
    a, b = rng.uniform(-0.5, 0.5, 2)
    taps = {"initial": srng.normal(size=2), "taps": [-2, -1]}
    z, _ = aesara.scan(lambda u, p, q: srng.normal(a * p + b * q + u, 1), [x], [taps])
    return z, srng.normal(z + srng.normal() * at.cos(at.arange(n)), 1)


def panel(rng, srng, n, x):
    z = srng.normal(0, rng.uniform(0.5, 1, 2), size=(n, 2)).cumsum(0)
    return z, 2 * srng.normal(z, 1)


def hidden_markov(rng, srng, n, x):
    size = rng.integers(2, 8)
    logits = at.as_tensor(rng.normal(size=(size, size)))
    z, _ = aesara.scan(
        lambda u, z: srng.categorical(at.special.softmax(logits * u, axis=-1)[z]),
        [x],
        [srng.categorical(np.ones(size) / size)],
    )
    return z, srng.normal(at.as_tensor(rng.normal(size=size))[z], 1)


def coupled(rng, srng, n, x):
    p = at.as_tensor(rng.uniform(size=(2, 2)))

    def step(a, b):
        a = srng.bernoulli(p[a, b])
        return a, srng.bernoulli(p[b, a])

    a, z = sg.markov_chain(step, (np.zeros(3, int), np.ones(3, int)), n)
    return z, srng.normal(a + 2 * z, 1)


def switching_autoregression(rng, srng, n, x):
    p = at.as_tensor(rng.uniform(size=2))

    def step(z, y):
        z = srng.bernoulli(p[z])
        return z, srng.normal(z + 0.5 * y, 1)

    return sg.markov_chain(step, (0, 0.0), n)


def shared_switch(rng, srng, n, x):
    z = sg.markov_chain(lambda z: srng.bernoulli(0.2 + 0.5 * z), 0, n)
    return z, srng.normal(z + srng.bernoulli(rng.uniform()), 1)


def centred(rng, srng, n, x):
    z = sg.markov_chain(lambda z: srng.normal(z, 1), 0.0, n)
    return z, srng.normal(z + x - x.mean(), 1)


def counted(rng, srng, n, x):
    z, _ = sg.markov_chain(lambda z, t: (srng.bernoulli(1 / (2 + z + t)), t + 0.1), (0, 0.0), n)
    return z, srng.normal(z + x.cumsum(), 1)


def late(rng, srng, n, x):
    z = sg.markov_chain(lambda z: srng.bernoulli(0.2 + 0.5 * z), 0, n + 1)
    return z, srng.normal(z[:-1], 1)


STREAMED = [state_space, lagged, panel, hidden_markov, coupled, switching_autoregression]


@pytest.mark.parametrize(
    ("seed", "build"),
    list(enumerate([*STREAMED, state_space, shared_switch, centred, counted, late])),
)
def test_steps_equal_a_refit(build, seed):
    rng, x = np.random.default_rng(seed), at.dvector("x")
    covariate = rng.normal(size=24)
    (z, y), (w, v) = (
        build(np.random.default_rng(seed), at.random.RandomStream(0), n, x) for n in (18, 24)
    )
    refit = sg.infer(v, inputs={x: covariate})
    data = refit.sample(1, seed=seed)[v][0]
    if build is not switching_autoregression:
        data[[5, 17, 20]] = data.flat[-1] = np.nan
    refit = sg.infer(realized={v: data}, inputs={x: covariate})
    post = sg.infer(realized={y: data[:18]}, inputs={x: covariate[:18]})
    is_read = x in post._call.problem.source.free
    for part in slice(18, 19), slice(19, 22), slice(22, 24):
        inputs = {x: covariate[part]} if is_read else None
        post.extend({y: data[part] + 1}, inputs)
        post = post.extend({y: data[part]}, inputs)
        filtered = post.filtered(z)
    pairs = [(post[z[-1]], refit[w[-1]]), (filtered, refit.filtered(w))]
    assert_allclose(post.log_evidence, refit.log_evidence, rtol=1e-11)
    assert (build in STREAMED) == ("result" not in vars(post._call))
    pairs += [(post[y[-1]], refit[v[-1]]), (post[z], refit[w]), (post[z[3]], refit[w[3]])]
    for found, expected in pairs:
        assert_allclose(found.mean, expected.mean, atol=1e-9, rtol=1e-9)
        assert_allclose(found.sd, expected.sd, atol=1e-7, rtol=1e-9)
        assert_allclose(found.quantile(0.3), expected.quantile(0.3), atol=1e-6)


def cycle(srng, n):
    a, _ = sg.markov_chain(lambda a, b: (0.8 * a - 0.6 * b, 0.6 * a + 0.8 * b), (1.0, 0.0), n)
    return srng.normal(a, 1)


def fixed_entry(srng, n):
    z = sg.markov_chain(lambda z: at.stack([srng.normal(z.sum()), 0.9 * z[1]]), np.ones(2), n)
    return srng.normal(z[:, 0], 1)


def summed_coefficient(srng, n):
    z = sg.markov_chain(lambda z: srng.normal(z, 1), 0.0, n)
    return srng.normal(z + (srng.normal() * at.ones(n)).cumsum(), 1)


def longer_covariate(srng, n):
    z = sg.markov_chain(lambda z: srng.normal(z, 1), 0.0, n)
    return srng.normal(z + at.as_tensor(np.sin(np.arange(40)))[:n], 1)


@pytest.mark.parametrize("build", [cycle, fixed_entry, summed_coefficient, longer_covariate])
def test_what_the_message_does_not_hold_is_not_forgotten(build):
    srng, data = at.random.RandomStream(0), np.random.default_rng(0).normal(size=21)
    y, whole = build(srng, 20), build(srng, 21)
    post = sg.infer(realized={y: data[:20]}).extend({y: data[20]})
    assert_allclose(post.log_evidence, sg.infer(realized={whole: data}).log_evidence, rtol=1e-11)


def test_a_long_stream_with_branches_and_bad_data():
    srng, data = at.random.RandomStream(0), np.random.default_rng(0).poisson(2, 700)

    def model(n):
        z = sg.markov_chain(lambda z: srng.bernoulli(0.1 + 0.8 * z), 0, n, name="z")
        return z, srng.poisson(1 + 2 * z, name="y")

    (z, y), (w, v) = model(20), model(700)
    post, kept = sg.infer(realized={y: data[:20]}), {}
    for t in range(20, 700):
        if t % 97 == 0:
            kept[t] = post.extend({y: [9]}).filtered(z), post.filtered(z)
            for bad in -1, 0.5, np.inf:
                with pytest.raises((sg.ModelError, sg.ImpossibleEvidence)):
                    post.extend({y: bad})
            with pytest.raises(sg.ModelError, match="cannot be appended"):
                post.extend({y: np.ones((1, 1))})
            assert post.extend({y: np.nan}).log_evidence == pytest.approx(post.log_evidence)
        post = post.extend({y: data[t]})
    refit, copy = sg.infer(realized={v: data}), pickle.loads(pickle.dumps(post))
    assert_allclose(copy["z"].probs, refit[w].probs, atol=1e-12)
    assert_allclose(copy.extend({"y": [1]}).log_evidence, refit.extend({v: [1]}).log_evidence)
    for t, (branch, trunk) in kept.items():
        assert_allclose(trunk.probs, refit.filtered(w).probs[:t], atol=1e-12)
        assert_allclose(branch.probs[:-1], trunk.probs)
        assert branch.probs[-1, 1] > 0.99
    assert_allclose(post.filtered(z).probs, refit.filtered(w).probs, atol=1e-12)


@pytest.mark.parametrize("emit", ["normal", "poisson"])
@pytest.mark.parametrize("is_gaussian", [False, True])
def test_a_forecast_needs_no_smoothing(emit, is_gaussian):
    srng, data = at.random.RandomStream(0), [1, 2, 0, 3, 4, 2, 1, 3, *[np.nan] * 3]

    def model(n):
        move = (
            (lambda z: srng.normal(z, 0.3))
            if is_gaussian
            else lambda z: srng.bernoulli(0.2 + z / 2)
        )
        z = sg.markov_chain(move, 0, n)
        return srng.normal(z, 1) if emit == "normal" else srng.poisson(at.exp(z))

    y, v = model(7), model(11)
    post = sg.infer(realized={y: data[:7]}, seed=0).extend({y: data[7:8]}).extend({y: data[8:]})
    found, expected = post[y[-3:]], sg.infer(realized={v: data}, seed=0)[v[-3:]]
    assert np.all(abs(found.mean - expected.mean) <= 1e-9 + 4 * np.hypot(found.mcse, expected.mcse))
    assert_allclose(found.quantile(0.5), expected.quantile(0.5), atol=1e-6)
    assert "result" not in vars(post._call)


def test_invalid_inputs_are_refused_in_a_stream():
    srng, p = at.random.RandomStream(0), at.dvector("p")
    z, _ = aesara.scan(lambda p, z: srng.bernoulli(p * (1 + z) / 2), [p], [np.int64(0)])
    y = srng.normal(z, 1)
    post = sg.infer(realized={y: np.zeros(9)}, inputs={p: np.full(9, 0.5)})
    post = post.extend({y: 0}, {p: 0.4})
    for bad in 1.5, -0.1, np.nan:
        with pytest.raises(sg.ModelError):
            post.extend({y: 0}, {p: bad})


def on_a_grid(data, log_prior, start, moves, emission, values):
    """For a grid of parameters and one of states: the evidence, and the filtered moments."""
    log_weights, probs, found = log_prior - special.logsumexp(log_prior), start, []
    for datum in data:
        probs = (probs[:, None] @ moves)[:, 0] * emission(datum)
        log_weights = log_weights + np.log(probs.sum(1))
        probs = probs / probs.sum(1, keepdims=True)
        marginal = special.softmax(log_weights) @ probs
        mean = marginal @ values
        found.append((mean, np.sqrt(marginal @ (values - mean) ** 2)))
    return log_weights, *np.transpose(found)


def assert_honest(marginal, mean, sd):
    assert np.mean(abs(marginal.mean - mean) < 3 * marginal.mcse) >= 0.95
    assert np.all(marginal.mcse < 0.031 * sd)
    assert_allclose(marginal.sd, sd, rtol=0.1)


def test_an_unknown_rate_of_a_hidden_markov_model():
    srng, rng = at.random.RandomStream(0), np.random.default_rng(1)
    data = rng.poisson(np.where(np.arange(300) % 20 < 8, 1, np.repeat([3, 6], 150)))
    rate = srng.lognormal(1, 0.5, name="rate")
    z = sg.markov_chain(lambda z: srng.bernoulli(0.1 + 0.8 * z), 0, 30)
    y = srng.poisson(at.switch(z, rate, 1))
    logs = np.linspace(-2, 4, 2000)
    rates = np.stack([np.ones(2000), np.exp(logs)], 1)
    moves, prior = np.array([[0.9, 0.1], [0.1, 0.9]]), stats.norm.logpdf(logs, 1, 0.5)
    log_weights, mean, sd = on_a_grid(
        data, prior, np.eye(2)[:1], moves, lambda y: stats.poisson.pmf(y, rates), np.arange(2)
    )
    post = sg.infer(realized={y: data[:30]}, seed=0)
    assert_honest(post.filtered(z), mean[:30], sd[:30])
    for datum in data[30:]:
        post = post.extend({y: datum})
    assert pickle.loads(pickle.dumps(post))["rate"].mean == post[rate].mean
    weights = special.softmax(log_weights)
    expected = weights @ rates[:, 1]
    assert_honest(post[rate], expected, np.sqrt(weights @ (rates[:, 1] - expected) ** 2))
    assert abs(post.log_evidence - special.logsumexp(log_weights)) < 3 * post.log_evidence_se


@pytest.mark.parametrize("counts", [False, True])
def test_filtered_with_an_unknown_scale_never_sees_the_future(counts):
    srng, rng = at.random.RandomStream(0), np.random.default_rng(2)
    data, trend = rng.poisson(np.repeat([2, 6], 9)), np.linspace(0, 0.5, 18)
    scale = srng.lognormal(-1, 0.3)
    z = sg.markov_chain(lambda z: srng.normal(0.9 * z, scale), srng.normal(0, 1), 18)
    y = srng.poisson(at.exp(z + trend)) if counts else srng.normal(z + trend, 1)
    logs, x = np.linspace(-2.5, 1, 50), np.linspace(-7, 14, 340)
    moves = stats.norm.pdf(x, 0.9 * x[:, None], np.exp(logs)[:, None, None]) * (x[1] - x[0])

    def emission(row):
        return (
            stats.poisson.pmf(row[0], np.exp(x + row[1]))
            if counts
            else stats.norm.pdf(row[0], x + row[1])
        )

    start, prior = special.softmax(-(x[None] ** 2) / 2), stats.norm.logpdf(logs, -1, 0.3)
    _, mean, sd = on_a_grid(zip(data, trend), prior, start, moves, emission, x)
    filtered = sg.infer(realized={y: data}, seed=0).filtered(z)
    assert_honest(filtered, mean, sd)
    assert np.all(abs(filtered.quantile(0.84) - mean - sd) < 0.15 * sd)
    with pytest.raises(sg.ModelError, match="not a chain"):
        sg.infer(realized={y: data}, seed=0).filtered(scale)


def test_filtered_counts_are_not_drawn_to_later_ones():
    srng, data = at.random.RandomStream(0), [0, 0, 0, 0, 1, 2, 3, 5, 8, 9, 12]
    z = sg.markov_chain(lambda z: srng.normal(z, 0.2), srng.normal(0, 3), len(data))
    x = np.linspace(-14, 12, 600)
    moves = stats.norm.pdf(x, x[:, None], 0.2)[None] * (x[1] - x[0])
    start = special.softmax(-(x[None] ** 2) / 18)
    _, mean, sd = on_a_grid(
        data, np.zeros(1), start, moves, lambda y: stats.poisson.pmf(y, np.exp(x)), x
    )
    filtered = sg.infer(realized={srng.poisson(at.exp(z)): data}, seed=0).filtered(z)
    assert_honest(filtered, mean, sd)
    assert np.all(abs(filtered.quantile(0.5) - mean) < 0.3 * sd)


def test_a_series_keeps_its_dates():
    pd = pytest.importorskip("pandas")
    srng = at.random.RandomStream(0)
    data = pd.Series(np.arange(14.0), pd.date_range("2020-01-01", periods=14))
    z = sg.markov_chain(lambda z: srng.normal(z, 1), 0.0, 9)
    y = srng.normal(z, 1)
    post = sg.infer(realized={y: data[:9]}).extend({y: data[9:11]}).extend({y: data[11:12]})
    post = post.extend({y: [np.nan] * 2})
    assert post.filtered(z).to_pandas().index.equals(data.index)
    assert "result" not in vars(post._call)
    assert post[y].to_pandas().index.equals(data.index)


def test_filtered_steps_line_up_with_their_data():
    data, found = np.random.default_rng(3).normal(0, 2, 9), []
    srng = at.random.RandomStream(0)
    for scale in 0.7, srng.uniform(0.6999, 0.7001):
        first = srng.normal()
        z = sg.markov_chain(lambda z, scale=scale: srng.normal(z, scale), first, 8)
        y = srng.normal(at.concatenate([first[None], z]), 1)
        found.append(sg.infer(realized={y: data}, seed=0).filtered(z).mean)
    assert_allclose(*found, atol=1e-5)
