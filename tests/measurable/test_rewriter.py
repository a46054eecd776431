import aeppl_sigma as sg
from aeppl_sigma.backend.evaluator import toposort

import aeppl
import aesara
import aesara.tensor as at
import numpy as np
import pytest
from aeppl import transforms
from scipy import stats

from tests.measurable.helpers import DATA, WEIGHTS, hmm_log_likelihood, mixture_log_likelihood, run

MEANS = np.array([-1.0, 2.0])


def score(values, **options):
    logp, variables = aeppl.joint_logprob(*values, ir_rewriter=sg.marginal_rewriter(), **options)
    return run(logp, variables, values.values())


def test_latents_without_a_value_are_summed_out(mixture):
    before = [(node, list(node.inputs)) for node in toposort([mixture.y])]
    prior = stats.norm(0, 5).logpdf(MEANS).sum() + stats.halfnorm(0, 2).logpdf(1.5)
    expected = mixture_log_likelihood(DATA, MEANS, 1.5) + prior
    assert score({mixture.y: DATA, mixture.means: MEANS, mixture.sd: 1.5}) == pytest.approx(
        expected
    )
    rewrite = transforms.TransformValuesRewrite({mixture.sd: transforms.DEFAULT_TRANSFORM})
    values = {mixture.sd: np.log(1.5), mixture.y: DATA, mixture.means: MEANS}
    assert score(values, extra_rewrites=rewrite) == pytest.approx(expected + np.log(1.5))
    assert before == [(node, node.inputs) for node in toposort([mixture.y])]


def test_a_latent_between_valued_variables(srng):
    top = srng.normal(name="top")
    weight = srng.beta(at.exp(top), 1, name="weight")
    z = srng.bernoulli(weight)
    a, b = srng.bernoulli(0.1 + 0.8 * z), srng.bernoulli(0.5 * z)
    expected = np.log(0.3 * 0.9 * 0.5 + 0.7 * 0.1) + stats.norm.logpdf(0)
    assert score({b: 0, top: 0.0, a: 1, weight: 0.3}) == pytest.approx(expected)


def test_it_gives_none_of_the_numbers_that_aeppl_gets_wrong(srng):
    assert score({srng.beta(100, 100): 0.5}) == pytest.approx(stats.beta(100, 100).logpdf(0.5))
    assert score({srng.logistic(0, 1): -900.0}) == pytest.approx(-900)
    assert score({srng.weibull(1): 0.0, srng.nbinom(2, 1): 0}) == 0
    z = srng.bernoulli(0.3)
    y = at.switch(z, srng.normal(5), srng.normal(0))
    assert score({y: 5.0, z: 1}) == pytest.approx(np.log(0.3) + stats.norm.logpdf(0))
    vector = 1 + srng.multivariate_normal(np.zeros(2), np.eye(2))
    assert score({vector: [1, 1]}) == pytest.approx(2 * stats.norm.logpdf(0))


def test_a_scan_that_closes_over_a_valued_variable(srng):
    transition = srng.dirichlet(np.ones((2, 2)))
    zs, _ = aesara.scan(
        lambda z: srng.categorical(transition[z]),
        outputs_info=[srng.categorical(WEIGHTS)],
        n_steps=4,
    )
    y = srng.normal(at.as_tensor(MEANS)[zs])
    p = np.array([[0.9, 0.1], [0.3, 0.7]])
    expected = hmm_log_likelihood(WEIGHTS @ p, p, stats.norm(MEANS).logpdf(DATA[:, None]))
    assert score({y: DATA, transition: p}) == pytest.approx(expected)


def test_a_transformed_parent_can_take_the_value(srng):
    sd, z = at.exp(srng.normal()), srng.categorical(WEIGHTS, size=4)
    y = srng.normal(at.as_tensor(MEANS)[z], 2 * sd)
    expected = mixture_log_likelihood(DATA, MEANS, 3) + stats.lognorm(1).logpdf(1.5)
    assert score({y: DATA, sd: 1.5}) == pytest.approx(expected)


def test_a_scan_can_be_a_parent_with_a_value(srng):
    xs = sg.markov_chain(lambda x: srng.normal(x), 0.0, 4)
    y = srng.normal(xs + at.as_tensor(MEANS)[srng.categorical(WEIGHTS, size=4)])
    expected = mixture_log_likelihood(DATA - 1, MEANS) + stats.norm.logpdf([1, 0, 0, 0]).sum()
    assert score({y: DATA, xs: np.ones(4)}) == pytest.approx(expected)


def test_a_concentrated_angle_keeps_its_density_and_its_circular_transform(srng):
    angle, expected = srng.vonmises(0, 900), stats.vonmises(900).logpdf(0.01)
    rewrite = transforms.TransformValuesRewrite({angle: transforms.DEFAULT_TRANSFORM})
    assert score({angle: 0.01}) == pytest.approx(expected)
    assert score({angle: 0.01 + 2 * np.pi}, extra_rewrites=rewrite) == pytest.approx(expected)
