"""Data, inputs and draws in the forms that people have them."""

import itertools

import aeppl_sigma as sg

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

pd = pytest.importorskip("pandas")
srng = at.random.RandomStream(0)
GAPS = {
    "masked": np.ma.masked_equal([1.0, 2, -999], -999),
    "masked entry": [1.0, 2, np.ma.masked],
    "None": [1.0, 2, None],
    "NA": [1.0, 2, pd.NA],
    "nullable": pd.Series([1, 2, None], dtype="Int64"),
}


@pytest.mark.parametrize("value", GAPS.values(), ids=GAPS)
def test_gaps_in_inputs_are_missing_data_or_refused(value):
    z, x = srng.bernoulli(0.5, name="z"), at.dvector("x")
    realized = {srng.normal(z * (x > 0)): np.ones(3)}
    graph = sg.FactorGraph()
    graph.add_variable("a", 3)
    graph.add_factor(["a"], x)
    for call in (
        lambda: sg.infer(realized=realized, inputs={"x": value}),
        lambda: sg.log_density(realized, over=z, inputs={x: value}),
        lambda: sg.recover(z, realized=realized, draws={x: [value]}),
        lambda: sg.infer(graph, inputs={x: value}),
    ):
        with pytest.raises(sg.ModelError, match="missing entries"):
            call()
    expected = stats.norm.logpdf([1, 2]).sum()
    assert_allclose(
        sg.infer(realized={srng.normal(size=3): x}, inputs={x: value}).log_evidence, expected
    )
    filled = srng.normal(at.switch(at.isnan(x), 5, x))
    assert_allclose(sg.infer(filled, inputs={x: value})[filled].mean, [1, 2, 5])


def test_masks_in_constants_and_shared_variables():
    b, x = srng.normal(), aesara.shared(np.ones(3))
    x.set_value(GAPS["masked"])
    for covariate in x, GAPS["masked"]:
        with pytest.raises(sg.ModelError, match="missing entries"):
            sg.infer(realized={srng.normal(b * covariate): np.ones(3)})
        with pytest.raises(sg.ModelError, match="missing entries"):
            sg.infer(b)[b * covariate]
        with pytest.raises(sg.ModelError, match="missing entries"):
            sg.log_evidence(realized={srng.normal(covariate): np.ones(3)}).eval()
    realized, expected = {srng.normal(size=3): x}, stats.norm.logpdf([1, 2]).sum()
    assert_allclose(sg.infer(realized=realized).log_evidence, expected)
    assert_allclose(sg.log_evidence(realized=realized).eval(), expected)


def test_masks_deep_in_lists():
    post = sg.infer(realized={srng.normal(size=(1, 1, 3)): [[GAPS["masked"]]]})
    assert_allclose(post.log_evidence, stats.norm.logpdf([1, 2]).sum())


def test_labels_in_different_orders_are_refused():
    b, x = srng.normal(), at.dvector("x")
    y, other = srng.normal(b * x), srng.normal(b, size=3)
    column = pd.Series([1.0, 2, 3], list("pqr"))
    with pytest.raises(sg.ModelError, match="different orders"):
        sg.infer(realized={y: column}, inputs={x: column[::-1]})
    with pytest.raises(sg.ModelError, match="different orders"):
        sg.log_evidence(realized={y: column, srng.normal(y): column[::-1]})
    for unrelated in column.set_axis([7, 5, 6]), column[::-1]:
        post = sg.infer(realized={y: column, other: unrelated}, inputs={"x": column})
        assert_allclose(post[b].mean, 20 / 18)


def test_xarray_values_on_a_graph():
    xr, graph = pytest.importorskip("xarray"), sg.FactorGraph()
    for name in "ab":
        graph.add_variable(name, 2, batch_shape=(2,))
    a = xr.DataArray([[0, 1], [0, 0]], {"case": [*"pq"], "site": [*"uv"]})
    assert_allclose(sg.infer(graph, realized=xr.Dataset({"a": a, "b": a}))["b"].mean, a)
    for b in a[::-1], a[:, ::-1], a.T, a.T.drop_vars(["case", "site"]):
        with pytest.raises(sg.ModelError, match="'?a'? and '?b'? have"):
            sg.infer(graph, realized={"a": a, "b": b})


def test_recover_reads_dimension_names():
    xr = pytest.importorskip("xarray")
    theta, mu = srng.normal(size=(2, 2), name="theta"), srng.normal(name="mu")
    realized, total = {srng.normal(theta + mu): np.zeros((2, 2))}, theta + mu
    rng, dims = np.random.default_rng(0), ("chain", "draw", "theta_dim_0", "theta_dim_1")
    arrays = {"theta": (dims, rng.normal(size=(2,) * 4)), "mu": (dims[:2], rng.normal(size=(2, 2)))}
    draws = xr.Dataset(arrays, {dim: [0, 1] for dim in dims})
    expected = (draws["theta"] + draws["mu"]).values

    def recovered(draws, variable=total):
        return np.asarray(sg.recover(variable, realized=realized, draws=draws))

    for order in itertools.permutations(dims):
        assert_allclose(recovered(draws.transpose(*order)), expected)
    assert_allclose(recovered({theta: draws["theta"].T, "mu": draws["mu"]}), expected)
    assert_allclose(recovered(draws.isel(theta_dim_0=[1, 0])), expected)
    assert_allclose(recovered(draws.isel(chain=1).transpose()), expected[1])
    assert_allclose(recovered(draws["theta"].T, theta), draws["theta"])
    labelled = draws.rename(theta_dim_0="school", theta_dim_1="year")
    for name in "sample", "s":
        assert_allclose(recovered(labelled.stack({name: dims[:2]})), expected.reshape(4, 2, 2))
    with pytest.raises(sg.ModelError, match="dimensions"):
        recovered(draws.isel(theta_dim_0=0)[["theta"]])
    with pytest.raises(sg.ModelError, match="different orders"):
        recovered({theta: draws["theta"], mu: draws["mu"].isel(draw=[1, 0])})


def test_more_draws_than_fit_in_memory_are_refused():
    mu = srng.normal(name="mu")
    theta, graph = srng.normal(mu, size=10**5), sg.FactorGraph()
    graph.add_variable("a", 2)
    post, realized = sg.infer(mu), {srng.normal(theta): np.zeros(10**5)}
    for call in (
        lambda: sg.infer(realized=realized).sample(10**8),
        lambda: post.sample(10**400),
        lambda: post.sample(10**6)[mu * np.ones(10**7)],
        lambda: sg.infer(graph).sample(10**13),
        lambda: sg.infer(graph, method=sg.Loopy()).sample(10**13),
        lambda: sg.recover(theta, realized=realized, draws={mu: np.broadcast_to(0.0, 10**8)}),
    ):
        with pytest.raises(sg.TooLarge, match="fewer"):
            call()
