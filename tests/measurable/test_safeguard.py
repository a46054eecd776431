import aeppl_sigma as sg
from aeppl_sigma.backend.evaluator import toposort

import aeppl
import aesara
import aesara.tensor as at
import numpy as np
import pytest
from aeppl.transforms import DEFAULT_TRANSFORM, TransformValuesRewrite
from scipy import stats

from tests.measurable.helpers import DATA, WEIGHTS, mixture_log_likelihood, run


@pytest.fixture(params=[None, sg.marginal_rewriter()], ids=["stock", "rewriter"])
def score(request):
    return lambda *variables: aeppl.joint_logprob(*variables, ir_rewriter=request.param)


@pytest.fixture
def z(srng):
    return srng.categorical(WEIGHTS, size=4, name="z")


def test_either_term_of_a_sum_can_have_a_value_but_not_both(srng, score, z):
    a, b = srng.normal(0, 2, size=4, name="a"), srng.normal(0, 3, size=4, name="b")
    y = z + a + b
    with pytest.raises(sg.ModelError, match="holds b,"):
        score(sg.marginalize(y, over=z), a, b)
    for pair, given, noise in [
        ((sg.marginalize(y, over=z), a), 2, 3),
        (sg.marginalize(y, b, over=z), 3, 2),
    ]:
        expected = mixture_log_likelihood(DATA, [1, 2], noise) + 4 * stats.norm(0, given).logpdf(1)
        assert run(*score(*pair), [DATA, np.ones(4)]) == pytest.approx(expected)


def test_a_component_cannot_have_a_value(srng, score, z):
    a, b = srng.normal(size=4, name="a"), srng.normal(size=4)
    with pytest.raises(sg.ModelError, match="holds a,"):
        score(sg.marginalize(at.switch(z, a, b), over=z), a)


def test_a_sibling_or_a_descendant_that_was_left_behind(srng, score, z):
    y = srng.normal(z, name="y")
    for other, name in [(srng.normal(z), "z"), (srng.normal(y), "[yz]")]:
        with pytest.raises(sg.ModelError, match=f"holds {name},"):
            score(sg.marginalize(y, over=z), other)


def test_the_other_output_of_a_summed_out_scan(srng, score):
    def step(previous):
        state = srng.bernoulli(0.2 + 0.6 * previous)
        return state, srng.normal(state)

    (zs, ys), _ = aesara.scan(step, outputs_info=[np.int64(0), None], n_steps=4)
    with pytest.raises(sg.ModelError, match="also uses"):
        score(sg.marginalize(srng.normal(zs), over=zs), ys)


def test_a_shape_is_no_use_of_a_draw(srng):
    n = at.lscalar()
    z = srng.categorical(WEIGHTS, size=n)
    pair = sg.marginalize(srng.normal(z), over=z), srng.normal(size=z.shape)
    logp, values = aeppl.joint_logprob(*pair)
    expected = mixture_log_likelihood(DATA, [0, 1]) + stats.norm.logpdf(DATA).sum()
    assert run(logp, [*values, n], [DATA, DATA, 4]) == pytest.approx(expected)


def test_scoring_siblings_under_a_hierarchy_changes_no_graph(srng, z):
    k, top = srng.categorical(WEIGHTS), srng.exponential(1)
    sd = srng.gamma(2, top)
    mean = srng.normal(0, sd)
    originals = srng.lognormal(z + mean + k, 2 * sd), srng.normal(z * mean, sd)
    a, b = sg.marginalize(*originals, over=z)
    before = [(node, node.op, list(node.inputs)) for node in toposort([*originals, a, b])]

    x, states = DATA[:, None], np.arange(2)
    joint = stats.norm(states + 1.5, 6).pdf(x) * stats.norm(states * 0.5, 3).pdf(x)
    expected = np.log(joint @ WEIGHTS).sum() + np.log(0.7) + stats.norm(0, 3).logpdf(0.5)
    expected += stats.expon.logpdf(2) + stats.gamma(2, scale=0.5).logpdf(3) + np.log(2 * 3)
    values = {a: DATA, b: DATA, k: 1, top: np.log(2), sd: np.log(3), mean: 0.5}
    for order in (list(values), list(values)[::-1]):
        rewrite = TransformValuesRewrite(dict.fromkeys([a, top, sd], DEFAULT_TRANSFORM))
        logp, variables = aeppl.joint_logprob(*order, extra_rewrites=rewrite)
        assert run(logp, variables, [values[x] for x in order]) == pytest.approx(expected)
    assert before == [(node, node.op, node.inputs) for node in toposort([*originals, a, b])]


def test_one_constant_cannot_be_the_value_of_two_variables(srng, z):
    pair, data = (srng.normal(z), srng.normal(z)), at.as_tensor(DATA)
    for keys, rewriter in [(sg.marginalize(*pair, over=z), None), (pair, sg.marginal_rewriter())]:
        with pytest.raises(sg.ModelError, match="same constant"):
            aeppl.joint_logprob(realized=dict.fromkeys(keys, data), ir_rewriter=rewriter)


def test_scans_with_values_above_and_below_a_marginal(srng, z):
    drift = srng.normal()
    xs, _ = aesara.scan(lambda x, d: srng.normal(x + d), None, [np.float64(0)], [drift], n_steps=4)
    y = sg.marginalize(srng.normal(z + xs[np.array([0, 0, 1, 3])]), over=z)
    ws, _ = aesara.scan(srng.normal, sequences=[y])
    expected = mixture_log_likelihood(DATA - [1, 1, 2, 4], [0, 1]) + stats.norm.logpdf(1)
    expected += 8 * stats.norm.logpdf(0)
    found = run(*aeppl.joint_logprob(ws, y, xs, drift), [DATA, DATA, [1, 2, 3, 4], 1])
    assert found == pytest.approx(expected)


def test_a_summed_out_latent_cannot_have_a_value(srng, score, z):
    y = srng.normal(z, name="y")
    for others in [(z,), (z, y), (z, srng.normal(z))]:
        with pytest.raises(sg.ModelError, match="holds [yz],"):
            score(sg.marginalize(y, over=z), *others)


def separate_calls(srng, form):
    """Two marginals that share a draw, a latent of theirs, and their joint log density at 0, 10."""
    top = srng.bernoulli(0.5, name="top")
    z, w = srng.bernoulli(1.0 * top, name="z"), srng.bernoulli(1.0 * top, name="w")
    a, b = srng.normal(10.0 * z, name="a"), srng.normal(10.0 * z, name="b")
    expected = stats.norm.logpdf([0, 10]).sum()
    if form == "same latents":
        pair = sg.marginalize(a, over=[z, top]), sg.marginalize(b, over=[z, top])
    elif form == "shared ancestor":
        b = srng.normal(10.0 * w, name="b")
        pair = sg.marginalize(a, over=[z, top]), sg.marginalize(b, over=[w, top])
    elif form == "nested":
        pair = [sg.marginalize(sg.marginalize(x, over=z), over=top) for x in (a, b)]
    elif form == "scan":
        zs, _ = aesara.scan(lambda x: srng.bernoulli(1.0 * x), outputs_info=[top], n_steps=2)
        pair = [sg.marginalize(srng.normal(10.0 * zs[i]), over=[zs, top]) for i in range(2)]
    elif form == "shared noise":
        noise = srng.normal(0, 4, name="noise")
        first, second = srng.normal(noise, 3), srng.normal(noise + 0 * top, 3)
        pair = sg.marginalize(first, over=noise), sg.marginalize(second, over=[noise, top])
        expected = stats.multivariate_normal(cov=[[25, 16], [16, 25]]).logpdf([0, 10])
    return pair, top, expected


@pytest.mark.parametrize(
    "form", ["same latents", "shared ancestor", "nested", "scan", "shared noise"]
)
def test_separate_calls_that_share_a_draw_are_scored_jointly_or_refused(srng, form):
    pair, top, expected = separate_calls(srng, form)
    for stock in (aeppl.joint_logprob, aeppl.conditional_logprob):
        with pytest.raises(sg.ModelError, match="separate calls that both hold"):
            stock(*pair)
    realized = dict(zip(pair, [0.0, 10.0]))
    found = [
        run(*aeppl.joint_logprob(*pair, ir_rewriter=sg.marginal_rewriter()), [0, 10]),
        run(*aeppl.joint_logprob(*sg.marginalize(*pair, over=[])), [0, 10]),
        run(sg.log_evidence(realized=realized)),
        sg.infer(realized=realized).log_evidence,
    ]
    assert found == pytest.approx([expected] * 4)
    assert sg.infer(realized=realized)[top].mean == pytest.approx(0.5)


def test_a_variable_that_one_call_keeps_and_another_sums_out(srng):
    z = srng.bernoulli(0.5)
    k = srng.bernoulli(0.2 + 0.6 * z)
    u = srng.bernoulli(0.1 + 0.8 * k)
    a, b = srng.normal(3.0 * u), srng.normal(3.0 * u)
    three = *sg.marginalize(k, a, over=[z, u]), sg.marginalize(b, over=[z, k, u])
    expected = np.log(0.5 * np.array([0.1, 0.9]) @ stats.norm([0, 3]).pdf([[0], [2]]).prod(0))
    for graph in (
        aeppl.joint_logprob(*three, ir_rewriter=sg.marginal_rewriter()),
        aeppl.joint_logprob(*sg.marginalize(*three, over=[])),
        aeppl.joint_logprob(*sg.marginalize(k, a, three[2], over=[])),
    ):
        assert run(*graph, [1, 0, 2]) == pytest.approx(expected)


def test_a_marginal_beside_its_original_is_refused():
    srng = at.random.RandomStream(0)
    z = srng.bernoulli(0.3)
    y = srng.normal(z, name="y")
    with pytest.raises(sg.ModelError, match="y is passed twice"):
        sg.marginalize(sg.marginalize(y, over=z), y, over=z)
