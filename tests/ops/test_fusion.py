"""Fused graphs against the same graphs run node by node, and against closed forms."""

import _thread
import pickle
import threading
import tracemalloc

from aeppl_sigma.backend.evaluator import evaluate, toposort
from aeppl_sigma.backend.graphs import constant, placeholder
from aeppl_sigma.ops import compile_graph, cotangent, log_contract, take
from aeppl_sigma.ops.fusion.op import Fused
from aeppl_sigma.ops.fusion.rewrite import fuse
from aeppl_sigma.ops.zeros import one_sided

import aeppl
import aesara
import aesara.tensor as at
import numpy as np
import pytest
import scipy.special
import scipy.stats
from aeppl.logprob import ParameterValueError

UNARY = [
    at.tanh,
    at.sigmoid,
    at.softplus,
    at.erf,
    at.sin,
    lambda x: -x,
    lambda x: x**2 / 4,
    lambda x: at.log(at.sigmoid(x)),
    lambda x: at.log(1 - at.sigmoid(x)),
    lambda x: at.log(1 + at.exp(x)),
    lambda x: at.log(x**2 + 0.5),
    lambda x: at.gammaln(at.exp(at.tanh(x)) + 0.1),
    lambda x: at.log(at.erfc(at.tanh(x))),
    lambda x: at.arcsinh(x),  # has no instruction
    lambda x: at.clip(x, -1.0, 1.0),
]
BINARY = [
    at.add,
    at.add,
    at.sub,
    at.mul,
    at.logaddexp,
    lambda a, b: a / (1.5 + at.tanh(b)),
    lambda a, b: at.switch(at.gt(a, 0.1) & at.lt(b, 1.0), a, 2 * b),
    lambda a, b: at.sigmoid(a) ** at.tanh(b),
]


def random_graph(rng, lengths=(2, 3, 9)):
    """Inputs, their values, and a cost made of contractions that share their operands."""
    cells = rng.choice(lengths, 3)
    inputs, values, pool = [], [], []
    for _ in range(4):
        axes = [int(axis) for axis in rng.permutation(3)[: rng.choice([0, 1, 1, 1, 2, 3])]]
        inputs.append(placeholder([n if rng.random() < 0.3 else None for n in cells[axes]]))
        values.append(np.array(rng.normal(size=cells[axes])))
        pool.append(inputs[-1].dimshuffle([axes.index(a) if a in axes else "x" for a in range(3)]))
    for _ in range(rng.integers(2, 9)):
        a, b = (pool[i] for i in rng.integers(len(pool), size=2))
        axis, kind = int(rng.integers(3)), rng.random()
        if kind < 0.35:
            pool.append(rng.choice(UNARY)(a))
        elif kind < 0.85:
            pool.append(rng.choice(BINARY)(a, b))
        elif kind < 0.9:
            pool.append(rng.choice([at.special.softmax, at.special.log_softmax])(a, axis=axis))
        else:
            pool.append(rng.choice([at.mean, at.logsumexp])(a, axis=axis, keepdims=True))
    cost = 0
    for _ in range(rng.integers(1, 3)):
        operands = [pool[-1 - i % len(pool)] for i in rng.integers(5, size=rng.integers(1, 4))]
        roles = rng.choice(["kept", "summed", "plate"], 3, p=[0.4, 0.45, 0.15])
        axes, plates = (np.flatnonzero(roles == role) for role in ("summed", "plate"))
        result = log_contract(operands, axes, plate_axes=plates)
        cost += at.sin(result / 10).sum() + log_contract([result], range(result.ndim))
    return inputs, values, cost


def gradients(cost, inputs):
    return aesara.grad(cost, inputs, disconnected_inputs="ignore")


@pytest.mark.parametrize("seed", range(40))
def test_values_gradients_and_curvature_match_the_unfused_graph(seed):
    lengths = (2, 3, 9) if seed % 3 else (3, 17, 40, 70)  # the second takes several stages
    inputs, values, cost = random_graph(np.random.default_rng(seed), lengths)
    outputs = [cost, *gradients(cost, inputs)]
    if seed % 4 == 0:
        outputs += gradients(sum(at.tanh(g).sum() for g in outputs[1:]), inputs)
    expected = evaluate(outputs, dict(zip(inputs, values)))
    for found, wanted in zip(compile_graph(inputs, outputs)(*values), expected):
        assert found.shape == np.shape(wanted)
        np.testing.assert_allclose(found, wanted, rtol=1e-8, atol=1e-9)


def lattice(density):
    x, mu, w, sigma = at.vector(), at.vector(), at.vector(), at.scalar()
    table = aeppl.logprob(density(mu[None, :], sigma), x[:, None])
    return [x, mu, w, sigma], table, log_contract([table, w[None, :]], [1])


def test_plain_function_fuses_the_density_its_check_and_its_gradient():
    inputs, _, result = lattice(at.random.normal)
    function = aesara.function(inputs, [result, *aesara.grad(result.sum(), inputs)])
    rng = np.random.default_rng(0)
    x, mu, w = rng.normal(size=(3, 3000))
    function(x, mu, w, 0.7)
    tracemalloc.start()
    value, dx, dmu, dw, _ = function(x, mu, w, 0.7)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 3000**2 / 10
    cells = scipy.stats.norm.logpdf(x[:, None], mu, 0.7) + w
    belief = scipy.special.softmax(cells, 1)
    np.testing.assert_allclose(value, scipy.special.logsumexp(cells, 1), rtol=1e-12)
    np.testing.assert_allclose(dw, belief.sum(0), rtol=1e-10)
    score = belief * (x[:, None] - mu) / 0.49
    np.testing.assert_allclose([dx, dmu], [-score.sum(1), score.sum(0)], atol=1e-10)
    with pytest.raises(ParameterValueError):
        function(x, mu, w, -1.0)


def largest_stored(inputs, outputs, values):
    known = dict(zip(inputs, values))
    evaluate(fuse(inputs, outputs), known)
    return max(np.size(value) for value in known.values())


@pytest.mark.parametrize(
    "density",
    [
        at.random.normal,
        lambda m, s: at.random.t(4.0, m, s),
        lambda m, s: at.random.gamma(s, at.exp(m)),
        lambda m, s: at.random.laplace(m, s),
    ],
)
def test_no_lattice_is_stored_for_a_batch_or_for_two_contractions(density):
    inputs, table, first = lattice(density)
    batch = at.matrix()
    second = log_contract([table[None] + batch[:, :, None]], [1])
    cost = first.mean() + second.mean() + table.shape[0]
    values = [*np.random.default_rng(0).random((3, 50)), np.array(1.5), np.ones((2, 50))]
    inputs.append(batch)
    assert largest_stored(inputs, [cost, *aesara.grad(cost, inputs)], values) == 100


@pytest.mark.parametrize("short", range(4))
def test_a_density_that_is_broadcast_only_at_run_time(short):
    x, mu, table = at.vector(), at.vector(), at.matrix()
    cost = log_contract([-((x[:, None] - mu) ** 2), table], [1]).sum()
    inputs, outputs = [x, mu, table], aesara.grad(cost, [x, mu, table])
    shapes = [[1, 6, (5, 6)], [5, 1, (5, 6)], [1, 1, (5, 6)], [5, 6, (1, 1)]][short]
    values = [np.random.default_rng(0).normal(size=shape) for shape in shapes]
    expected = evaluate(outputs, dict(zip(inputs, values)))
    for found, wanted in zip(compile_graph(inputs, outputs)(*values), expected):
        assert found.shape == wanted.shape
        np.testing.assert_allclose(found, wanted, atol=1e-12)


def test_a_check_on_a_whole_lattice_stores_none():
    x, y = at.vector(), at.vector()
    table = aeppl.logprob(at.random.normal(0.0, x[:, None] + y[None, :]), x[:, None])
    result, values = log_contract([table], [0]), [np.ones(30), np.ones(30)]
    assert largest_stored([x, y], [result], values) == 30
    values[1][7] = -1
    with pytest.raises(ParameterValueError):
        compile_graph([x, y], [result])(*values)


def test_gradients_share_one_kernel():
    inputs, _, result = lattice(at.random.normal)
    nodes = toposort(fuse(inputs, aesara.grad(None, inputs, known_grads={result: at.vector()})))
    programs = [node.op.fused for node in nodes if isinstance(node.op, Fused)]
    assert sum(step[0] == "share" for program in programs for step in program.code) == 1


def value_and_gradient(cost, x, at_point):
    return compile_graph([x], [cost, aesara.grad(one_sided(cost), x)])(np.asarray(at_point, float))


def test_the_derivative_at_a_zero_probability_is_the_product_of_the_other_factors():
    p, a = at.vector(), np.array([[0.5, -1.0, 2.0], [0.0, 3.0, -np.inf]])
    point = np.array([0.4, 0.0, 0.6])
    expected = (np.exp(a) / (np.exp(a) @ point)[:, None]).sum(0)
    for operands in ([at.log(p)[None], a], [at.log(p) + a], [take(at.log(p), [0, 1, 2], 0) + a]):
        _, gradient = value_and_gradient(log_contract(operands, [1]).sum(), p, point)
        np.testing.assert_allclose(gradient, expected)


@pytest.mark.parametrize("p_value", [0.0, 0.3])
def test_a_probability_that_one_state_multiplies_by_zero(p_value):
    p, z, y = at.scalar(), np.array([0.0, 1.0]), np.array([[1], [0]])
    chance = z * p
    table = at.switch(y, at.log(chance), at.log(1 - chance))
    # P(y = 1) = 0.75 p, and the sum over both y is 1.
    cost = log_contract([table, np.log([[0.25, 0.75]]), np.log([[3.0], [1.0]])], [0, 1])
    value, gradient = value_and_gradient(cost, p, p_value)
    expected = [np.log1p(1.5 * p_value), 1.5 / (1 + 1.5 * p_value)]
    np.testing.assert_allclose([value, gradient], expected, atol=1e-15)


def test_impossible_cells_and_results_add_nothing_to_a_gradient():
    s, x = at.scalar(), np.array([[4.0, -1.0], [-1.0, -2.0]])
    table = at.switch(x > 0, s * at.sqrt(x) + at.log(s * x), -np.inf)
    for plates in ([], [0]):
        cost = log_contract([table], [1], plate_axes=plates).sum()
        assert value_and_gradient(cost, s, 0.5) == [-np.inf, 0.0 if plates else 4.0]
    marked = aesara.grad(None, s, known_grads={table: cotangent(constant(1.0 * (x > 0)))})
    assert compile_graph([s], [marked])(np.array(0.5)) == [4.0]


@pytest.mark.parametrize(
    ("expression", "value", "slope"),
    [
        (lambda x: at.log(at.sigmoid(-x)), -900, -1),
        (lambda x: at.log(1 - at.sigmoid(x)), -900, -1),
        (lambda x: at.log1p(-at.sigmoid(x)), -900, -1),
        (lambda x: at.log(1 + at.exp(x)), 900, 1),
        (lambda x: at.log(at.exp(-x)), -900, -1),
        (lambda x: at.logaddexp(x, x - 1), 900 + np.log1p(np.exp(-1)), 1),
        (lambda x: at.logsumexp(x * np.array([1.0, 2.0])), 1800, 2),
        (lambda x: at.log(at.special.softmax(x * np.array([[1.0, 2.0]]), axis=1)).sum(), -900, -1),
    ],
)
def test_expressions_that_overflow_as_written(expression, value, slope):
    x = at.scalar()
    found = value_and_gradient(log_contract([expression(x)[None]], [0]), x, 900.0)
    np.testing.assert_allclose(found, [value, slope])


def test_integers_too_large_for_floats_stay_exact():
    t = at.lvector()
    (found,) = compile_graph([t], [at.exp(1.0 * (t - t[0]))])(2**60 + np.arange(3))
    np.testing.assert_allclose(found, np.exp([0, 1, 2]))


def test_a_very_deep_graph():
    x = y = placeholder([3])
    expected = np.arange(3.0)
    for _ in range(1500):
        y, expected = at.tanh(y) + x, np.tanh(expected) + np.arange(3.0)
    np.testing.assert_allclose(compile_graph([x], [y])(np.arange(3.0))[0], expected)


def test_ctrl_c_stops_a_contraction_that_would_take_hours():
    x = at.vector()
    cells = at.tanh(x[:, None, None] * x[:, None] * x)
    function = compile_graph([x], [log_contract([cells], [0, 1, 2])])
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, _thread.interrupt_main).start()
        function(np.ones(30_000 if aesara.config.cxx else 2000))
    np.testing.assert_allclose(function(np.zeros(2)), np.log(8))


def test_a_compiled_graph_pickles():
    x = at.vector()
    function = pickle.loads(pickle.dumps(compile_graph([x], [log_contract([x * x], [0])])))
    np.testing.assert_allclose(function(np.zeros(3)), np.log(3))
