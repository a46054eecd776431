"""Nothing that is done to an array or a name afterwards changes a posterior."""

import copy
import pickle
from contextlib import suppress

import aeppl_sigma as sg

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

srng = at.random.RandomStream(0)


def regression(x):
    b = srng.normal(0, 2, name="b")
    return srng.normal(b * x, np.exp(0.1) * np.ones(len(x))), ()


def noise_levels(x):
    return srng.normal(srng.bernoulli(0.4, name="b"), x), ()


def in_a_scan(x):
    b = srng.bernoulli(0.4, name="b")
    return sg.markov_chain(lambda y: srng.normal(0.5 * y + b * at.mean(x)), 0.0, len(x)), ()


def in_a_potential(x):
    b = srng.bernoulli(0.4, name="b")
    return srng.normal(b, size=len(x)), [-0.1 * b * x, at.as_tensor(x)]


def answers(post):
    b = post["b"]
    return [post.log_evidence, b.mean, b.sd, b.quantile(0.3), post.sample(9, seed=0)["b"].sum()]


@pytest.mark.parametrize(
    ("build", "n"), [(regression, 40), (noise_levels, 3), (in_a_scan, 20), (in_a_potential, 3)]
)
def test_a_posterior_keeps_the_old_values_and_the_next_call_sees_the_new(build, n):
    rng = np.random.default_rng(n)
    x, data = rng.uniform(1, 2, n), rng.normal(size=n)

    def fit(y, potentials):
        return sg.infer(realized={y: data}, potentials=potentials, seed=0)

    before, model = answers(fit(*build(x.copy()))), build(x)
    post, evidence = fit(*model), sg.log_evidence(realized={model[0]: data}, potentials=model[1])
    x *= rng.uniform(1, 3, n)
    assert_allclose(answers(fit(*model)), answers(fit(*build(x.copy()))))
    data += 1
    assert_allclose(answers(post), before)
    assert_allclose(evidence.eval(), before[0])


@pytest.mark.parametrize("wrap", [at.as_tensor, lambda x: aesara.shared(x, borrow=True)])
def test_an_expression_made_after_the_fit(wrap):
    b, x = srng.normal(), np.arange(1.0, 4)
    realized = {srng.normal(b): 2.0}
    post, line = sg.infer(realized=realized), at.exp(b) * wrap(x)
    marginal, draws, old = post[line], post.sample(5, seed=0), x.copy()
    x *= 10
    assert_allclose(marginal.quantile(0.5), np.e * old, rtol=0.03)
    assert_allclose(draws[line], np.exp(draws[b])[:, None] * old)
    assert_array_equal(post[line].mean, marginal.mean)
    assert_allclose(sg.infer(realized=realized)[line].mean, np.exp(1.25) * x, rtol=0.03)


def test_a_log_density_keeps_its_values():
    x = np.arange(1.0, 4)
    y = regression(x)[0]
    target, twin = (sg.log_density({key: np.ones(3)}) for key in (y, regression(x.copy())[0]))
    x *= 2
    assert target([0.3]) == twin([0.3]) != sg.log_density({y: np.ones(3)})([0.3])


def test_renaming():
    z, x = srng.bernoulli(0.3, name="a"), at.dscalar("x")
    realized = {srng.normal(z * x): 0.5}
    old = sg.infer(realized=realized, inputs={"x": 1})
    z.name, x.name = "b", "w"
    new = sg.infer(realized=realized, inputs={"w": 1})
    assert (old.names, new.names) == (["a"], ["b"])
    assert_allclose([old["a"].mean, old[z].mean, new["b"].mean, new[z].mean], 0.3)


def graph_query(loops):
    graph, rng = sg.FactorGraph(), np.random.default_rng(0)
    for name in "abc":
        graph.add_variable(name, [2, 5] if name == "b" else 2, 2)
    for scope in ["ab", "bc", "ca"][: 2 + loops]:
        graph.add_factor(list(scope), rng.normal(size=(2, 2)))
    return [graph], {"c": np.array([[0, 1], [1, 1]])}


def model_query(discrete):
    if discrete:
        a = srng.bernoulli(0.3, size=2, name="a")
        b = srng.bernoulli(0.2 + 0.5 * a, name="b")
    else:
        a = srng.gamma(2, 1, name="a")
        b = sg.markov_chain(lambda x: srng.normal(x), 0.0, 2)
        b.name = "b"
        return [], {srng.normal(b): np.ones(2), srng.poisson(a): 3}
    return [], {srng.normal(a + b + b[::-1]): np.ones(2)}


def handed_out(post):
    arrays = [post.log_evidence, post.names, getattr(post, "residuals", None)]
    for marginal in post["a"], post["b"]:
        arrays += [getattr(marginal, x, None) for x in ("mean", "sd", "mcse", "probs", "states")]
        arrays += [*marginal.particles(), marginal.quantile([0.2, 0.7])]
    summary = post.summary()
    arrays += [summary["mean"], summary["b"]["sd"], summary.values]
    for ask in post.mode, lambda: post.sample(3, 0), lambda: {"joint": post.joint("a", "b")}:
        with suppress(sg.ModelError):
            arrays += ask().values()
    return arrays


@pytest.mark.parametrize("method", [sg.Auto(), sg.Loopy()], ids=["auto", "loopy"])
@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("query", [graph_query, model_query])
def test_editing_a_result_changes_nothing(query, flag, method):
    model, realized = query(flag)
    post = sg.infer(*model, realized=realized, method=method, seed=0)
    expected = copy.deepcopy(handed_out(post))
    for each in post, pickle.loads(pickle.dumps(post)):
        for array in [*handed_out(each), *realized.values()]:
            with suppress(ValueError, TypeError):
                array[:] = [] if isinstance(array, list) else 0
        np.testing.assert_equal(handed_out(each), expected)
