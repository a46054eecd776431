"""`factor_graph` of Aesara models, and loopy propagation on them."""

import aeppl_sigma as sg
from aeppl_sigma.ops import compile_graph

import aesara.tensor as at
import numpy as np
import pytest
from scipy import stats

from tests.models import EFFECTS, assert_evidence, schools


def sprinkler():
    srng = at.random.RandomStream(0)
    cloudy = srng.bernoulli(0.5, name="c")
    on = srng.bernoulli(at.switch(cloudy, 0.1, 0.5), name="s")
    rain = srng.bernoulli(at.switch(cloudy, 0.8, 0.2), name="r")
    return srng.bernoulli(at.constant(np.array([[0, 0.9], [0.9, 0.99]]))[on, rain], name="w")


def test_loopy_only_when_asked_for():
    wet = sprinkler()
    for model in (wet, sg.factor_graph(wet)):
        assert sg.infer(model)["w"].probs[1] == pytest.approx(0.6471)
        loopy = sg.infer(model, method=sg.Loopy())
        assert loopy["w"].probs[1] == pytest.approx(0.5985, abs=1e-5)
        assert not loopy.exact and np.isnan(loopy["w"].mcse)


def test_a_graph_takes_names_and_further_factors():
    wet = sprinkler()
    graph = sg.factor_graph(wet)
    expected = sg.infer(realized={wet: 1})["r"].probs
    np.testing.assert_allclose(sg.infer(graph, realized={"w": 1})["r"].probs, expected)
    graph.add_factor(["w"], [-np.inf, 0])
    np.testing.assert_allclose(sg.infer(graph)["r"].probs, expected)


def test_tables_stay_symbolic():
    srng, p = at.random.RandomStream(0), at.dscalar("p")
    y = srng.normal(2.0 * srng.bernoulli(p, size=3, name="z"), 1)
    graph = sg.factor_graph(realized={y: [0.0, 1.0, 2.5]})
    graph.add_factor(["z"], [0.0, 0.0])
    (value,) = compile_graph([p], [sg.log_evidence(graph)])(np.array(0.3))
    assert value == pytest.approx(
        np.log(stats.norm.pdf([[0], [1], [2.5]], [0, 2]) @ [0.7, 0.3]).sum()
    )


def test_a_continuous_model_has_particles_and_is_still_refined():
    graph = sg.factor_graph(realized={schools(True)[0]: EFFECTS})
    assert graph.variable("tau").particles is not None
    assert {"mu", "tau"} <= {node.name for node in graph.to_networkx()}
    assert_evidence(sg.infer(graph, seed=0), -31.3113)


def test_crossed_plates_are_too_large_to_sum_but_not_to_propagate():
    rng, srng = np.random.default_rng(0), at.random.RandomStream(0)
    a, b = rng.integers(2, size=(2, 60))
    rows, columns = srng.bernoulli(0.5, size=60, name="rows"), srng.bernoulli(0.5, size=60)
    y = srng.normal(rows[:, None] + 2.0 * columns, 0.5)
    realized = {y: rng.normal(a[:, None] + 2.0 * b, 0.5)}
    with pytest.raises(sg.TooLarge):
        sg.infer(realized=realized)
    post = sg.infer(sg.factor_graph(realized=realized), method=sg.Loopy())
    assert np.array_equal(post[rows].probs.argmax(1), a)
    assert np.array_equal(post.mode()[columns], b)


def test_crossed_continuous_effects_get_the_gaussian_means():
    rng, srng = np.random.default_rng(0), at.random.RandomStream(0)
    rows, columns = srng.normal(0, 1, size=5), srng.normal(0, 1, size=4)
    realized = {srng.normal(rows[:, None] + columns, 2): rng.normal(1, 2, (5, 4))}
    loopy, exact = (sg.infer(realized=realized, method=m, seed=0) for m in (sg.Loopy(), None))
    np.testing.assert_allclose(loopy[rows].mean, exact[rows].mean, atol=1e-3)
