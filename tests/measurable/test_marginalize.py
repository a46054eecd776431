import itertools

import aeppl_sigma as sg
from aeppl_sigma.backend.evaluator import toposort

import aeppl
import aesara
import aesara.tensor as at
import numpy as np
import pytest
from aeppl import transforms
from aeppl.dists import discrete_markov_chain
from aesara.graph.basic import ancestors
from scipy import special, stats

from tests.measurable.helpers import (
    DATA,
    PYTHON,
    WEIGHTS,
    hmm_log_likelihood,
    mixture_log_likelihood,
    run,
)

MEANS = np.array([-1.0, 2.0])
TRANSITION = np.array([[0.9, 0.1], [0.3, 0.7]])
EMISSIONS = stats.norm(MEANS).logpdf(DATA[:, None])
PRIOR = stats.norm(0, 5).logpdf(MEANS).sum() + stats.halfnorm(0, 2).logpdf(1.5)


def score(values, **options):
    logp, variables = aeppl.joint_logprob(*values, **options)
    return run(logp, variables, values.values())


def test_a_mixture_with_its_parameters(mixture):
    before = [(node, node.op, list(node.inputs)) for node in toposort([mixture.y])]
    y = sg.marginalize(mixture.y, over=[mixture.z])
    assert {mixture.means, mixture.sd} <= set(y.owner.inputs) and y.name == "y"
    assert mixture.z not in ancestors([y])
    expected = mixture_log_likelihood(DATA, MEANS, 1.5) + PRIOR
    assert score({y: DATA, mixture.means: MEANS, mixture.sd: 1.5}) == pytest.approx(expected)
    assert before == [(node, node.op, node.inputs) for node in toposort([mixture.y])]


@pytest.mark.parametrize("mode", [None, "JAX"])
def test_a_compiled_gradient(mixture, mode):
    if mode:
        pytest.importorskip("jax")
    y = sg.marginalize(mixture.y, over=mixture.z)
    terms, values = aeppl.conditional_logprob(
        mixture.means, mixture.sd, realized={y: at.as_tensor(DATA)}
    )
    function = aesara.function(values, [terms[y], aesara.grad(terms[y], values[1])], mode=mode)
    ends = [mixture_log_likelihood(DATA, MEANS, 1.5 + h) for h in (0, 1e-6, -1e-6)]
    np.testing.assert_allclose(function(MEANS, 1.5), [ends[0], (ends[1] - ends[2]) / 2e-6], 1e-6)


def test_a_parent_without_a_value_is_refused(srng, mixture):
    with pytest.raises(sg.ModelError, match="needs a value for sd"):
        aeppl.joint_logprob(sg.marginalize(mixture.y, over=[mixture.z]), mixture.means)
    y = sg.marginalize(srng.poisson(srng.gamma(1, 1) + mixture.z), over=mixture.z)
    with pytest.raises(sg.ModelError, match="unnamed poisson needs a value for an unnamed gamma"):
        aeppl.joint_logprob(y)


@pytest.mark.parametrize("form", ["stack", "switch", "noise"])
def test_components_and_noise_belong_to_the_variable(srng, form):
    shift = srng.normal(name="shift")
    z = srng.bernoulli(WEIGHTS[1], size=4)
    parts = [srng.normal(mean + shift, 1, size=4) for mean in MEANS]
    y = {
        "stack": lambda: at.stack(parts)[z, np.arange(4)],
        "switch": lambda: at.switch(z, parts[1], parts[0]),
        "noise": lambda: at.as_tensor(MEANS)[z] + srng.normal(size=4) + shift,
    }[form]()
    expected = mixture_log_likelihood(DATA, MEANS + 0.5) + stats.norm.logpdf(0.5)
    assert score({sg.marginalize(y, over=[z]): DATA, shift: 0.5}) == pytest.approx(expected)


def test_several_children_and_descendants_in_any_order(srng):
    z = srng.bernoulli(0.3, name="z")
    a = srng.normal(2.0 * z, 1, name="a")
    between = srng.normal(a, 1, name="between")
    b = srng.poisson(at.exp(between + z), name="b")
    apart = srng.normal(name="apart")
    new_b, new_between, new_a, same = sg.marginalize(b, between, a, apart, over=[z])
    assert same is apart and new_a in new_between.owner.inputs
    states = np.arange(2)
    first = stats.bernoulli(0.3).logpmf(states) + stats.norm(2 * states).logpdf(1.0)
    both = special.logsumexp(first + stats.poisson(np.exp(0.5 + states)).logpmf(3))
    values = {new_a: 1.0, new_between: 0.5, new_b: 3}
    for order in itertools.permutations(values):
        terms, variables = aeppl.conditional_logprob(*order)
        found = [run(terms[x], variables, [values[v] for v in order]) for x in (new_a, new_b)]
        assert found == pytest.approx([special.logsumexp(first), both - special.logsumexp(first)])
    with pytest.raises(sg.ModelError, match="needs a value for a"):
        aeppl.joint_logprob(new_b, new_between)


def test_an_impossible_earlier_child_gives_minus_infinity(srng):
    z = srng.bernoulli(0.5)
    a, b = sg.marginalize(srng.binomial(1 + z, 0.5), srng.normal(z), over=[z])
    assert score({a: 3, b: 0.0}) == -np.inf


def test_nested_calls(srng):
    regime = srng.bernoulli(0.4, name="regime")
    weights = np.array([WEIGHTS, [0.9, 0.1]])
    z = srng.categorical(at.as_tensor(weights)[regime], size=4)
    y = sg.marginalize(srng.normal(at.as_tensor(MEANS)[z]), over=[z])
    given = [mixture_log_likelihood(DATA, MEANS, weights=w) for w in weights]
    assert score({y: DATA, regime: 1}) == pytest.approx(given[1] + np.log(0.4))
    expected = special.logsumexp(given, b=[0.6, 0.4])
    assert score({sg.marginalize(y, over=[regime]): DATA}) == pytest.approx(expected)
    assert sg.infer(realized={y: DATA}).log_evidence == pytest.approx(expected)


def test_sizes_known_only_at_run_time(srng):
    n, weights, means = at.lscalar("n"), at.dvector("weights"), at.dvector("means")
    z = srng.categorical(weights, size=n)
    logp, (value,) = aeppl.joint_logprob(sg.marginalize(srng.normal(means[z]), over=[z]))
    for data, m, w in [(DATA, MEANS, WEIGHTS), (DATA[:1], [0, 1, 2], [0.2, 0.3, 0.5])]:
        found = run(logp, [value, n, means, weights], [data, len(data), m, w])
        assert found == pytest.approx(mixture_log_likelihood(data, m, weights=w))


def test_a_continuous_latent_on_a_fixed_lattice(srng):
    mean = srng.normal(0, 10, name="mean")
    x = srng.laplace(mean, 1, size=4)
    y = sg.marginalize(srng.normal(x, 0.5), over=[x])
    terms, variables = aeppl.conditional_logprob(y, mean)
    grid = np.linspace(-30, 60, 90001)
    for shift in (0, 30):
        joint = stats.laplace(shift).pdf(grid) * stats.norm(grid, 0.5).pdf(DATA[:, None] + shift)
        found = [run(terms[y], variables, [DATA + shift, shift]) for _ in range(2)]
        assert found[0] == found[1] == pytest.approx(np.log(joint.sum(1) / 1000).sum(), abs=0.05)


@pytest.mark.parametrize("explicit", [False, True])
def test_value_transforms_count_each_jacobian_once(srng, explicit):
    scale = srng.exponential(1, name="scale")
    values, data, expected = {}, np.abs(DATA), stats.expon.logpdf(2) + np.log(2)
    for shapes in ([1.0, 5.0], [2.0, 9.0]):
        z = srng.categorical(WEIGHTS, size=4)
        y = sg.marginalize(srng.gamma(at.as_tensor(shapes)[z], 1 / scale), over=[z])
        values[y] = np.log(data)
        expected += np.log(stats.gamma(shapes, scale=2).pdf(data[:, None]) @ WEIGHTS * data).sum()
    values[scale] = np.log(2)
    transform = transforms.LogTransform() if explicit else transforms.DEFAULT_TRANSFORM
    rewrite = transforms.TransformValuesRewrite(dict.fromkeys(values, transform))
    assert score(values, extra_rewrites=rewrite) == pytest.approx(expected)


def test_aeppl_may_not_spread_the_joint_density_over_entries(mixture):
    y = sg.marginalize(mixture.y, over=[mixture.z])
    with pytest.raises(sg.ModelError, match="finished variable"):
        aeppl.joint_logprob(at.exp(y), mixture.means, mixture.sd)
    y = sg.marginalize(at.exp(mixture.y), over=[mixture.z])
    expected = mixture_log_likelihood(DATA, MEANS, 1.5) + PRIOR - DATA.sum()
    assert score({y: np.exp(DATA), mixture.means: MEANS, mixture.sd: 1.5}) == pytest.approx(
        expected
    )


def test_forward_draws_are_joint_and_fresh(srng):
    z = srng.bernoulli(0.3, size=2000)
    pair = sg.marginalize(srng.normal(10.0 * z, 0.1), srng.normal(-10.0 * z, 0.1), over=[z])
    draw = aesara.function([], pair, mode=PYTHON)
    (a, b), (again, _) = draw(), draw()
    assert np.abs(a + b).max() < 1 and a.mean() == pytest.approx(3, abs=0.4)
    assert abs(np.corrcoef(a, again)[0, 1]) < 0.1


@pytest.mark.parametrize("closes_over", [True, False])
@pytest.mark.parametrize("emits_inside", [True, False])
def test_a_scan_with_random_parameters(srng, closes_over, emits_inside):
    transition = srng.dirichlet(np.ones((2, 2)), name="transition")
    means = srng.normal(0, 5, size=2, name="means")
    first = srng.categorical(WEIGHTS, name="first")

    def step(previous, p=transition, m=means):
        state = srng.categorical(p[previous])
        return [state, srng.normal(m[state])]

    given = [] if closes_over else [transition, means]
    (zs, ys), _ = aesara.scan(step, outputs_info=[first, None], non_sequences=given, n_steps=4)
    if not emits_inside:
        zs, _ = aesara.scan(
            lambda z, p=transition: srng.categorical(p[z]), None, [first], given[:1], n_steps=4
        )
        ys = srng.normal(means[zs])
    y = sg.marginalize(ys, over=[zs, first])
    expected = hmm_log_likelihood(WEIGHTS @ TRANSITION, TRANSITION, EMISSIONS)
    expected += stats.norm(0, 5).logpdf(MEANS).sum()
    assert score({y: DATA, transition: TRANSITION, means: MEANS}) == pytest.approx(expected)
    if closes_over and emits_inside:
        assert aesara.function([], y, mode=PYTHON)().shape == (4,)


def test_a_scan_that_closes_over_the_latent(srng):
    z = srng.categorical(WEIGHTS)
    ys, _ = aesara.scan(lambda: srng.normal(at.as_tensor(MEANS)[z]), n_steps=4)
    expected = special.logsumexp(EMISSIONS.sum(0), b=WEIGHTS)
    assert score({sg.marginalize(ys, over=[z]): DATA}) == pytest.approx(expected)


def test_a_discrete_markov_chain(srng):
    transition = srng.dirichlet(np.ones((2, 2)), name="transition")
    steps = at.broadcast_to(transition, (4, 2, 2))
    zs, _ = discrete_markov_chain(steps, WEIGHTS, srng=srng)
    y = sg.marginalize(srng.normal(at.as_tensor(MEANS)[zs]), over=[zs])
    expected = hmm_log_likelihood(WEIGHTS @ TRANSITION, TRANSITION, EMISSIONS)
    assert score({y: DATA, transition: TRANSITION}) == pytest.approx(expected)


def test_misuse_names_the_variable(srng, mixture):
    with pytest.raises(sg.ModelError, match="stranger"):
        sg.marginalize(mixture.y, over=[srng.normal(name="stranger")])
    with pytest.raises(sg.ModelError, match="another child, y"):
        sg.marginalize(srng.normal(mixture.y), over=[mixture.z])
    with pytest.raises(sg.ModelError, match="both kept"):
        sg.marginalize(mixture.y, mixture.z, over=[mixture.z])
    with pytest.raises(sg.ModelError, match="'z'"):
        sg.marginalize(mixture.y, over="z")
