"""A draw that a marginal has taken in cannot also stand outside it."""

import aeppl_sigma as sg

import aeppl
import aesara
import aesara.tensor as at
import numpy as np
import pytest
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
