from aeppl_sigma.backend.evaluator import evaluate
from aeppl_sigma.backend.graphs import placeholder
from aeppl_sigma.ops import compile_graph, log_contract

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from scipy.special import logsumexp, softmax


@pytest.fixture(params=["fused", "node by node", "no compiler"])
def run(request):
    def run(inputs, outputs, *values):
        if request.param == "node by node":
            return evaluate(outputs, dict(zip(inputs, values)))
        with aesara.config.change_flags(cxx=aesara.config.cxx * (request.param == "fused")):
            return compile_graph(inputs, outputs)(*values)

    return run


@pytest.mark.parametrize("seed", range(25))
def test_value_and_gradient_with_lengths_known_only_at_run_time(run, seed):
    rng = np.random.default_rng(seed)
    cells = rng.choice([1, 2, 5, 40], 3)
    values = [rng.normal(size=np.where(rng.random(3) < 0.3, 1, cells)) for _ in range(3)]
    inputs = [placeholder([None] * 3) for _ in values]
    roles = rng.choice(["kept", "summed", "plate"], 3)
    axes, plates = (tuple(np.flatnonzero(roles == role)) for role in ("summed", "plate"))
    result = log_contract(inputs, axes, plate_axes=plates)
    found, *gradients = run(inputs, [result, *aesara.grad(result.sum(), inputs)], *values)

    total = sum(values).sum(plates, keepdims=True)
    np.testing.assert_allclose(found, logsumexp(total, axes + plates), atol=1e-12)
    belief = np.broadcast_to(softmax(total, axes), sum(values).shape)
    for value, gradient in zip(values, gradients):
        repeated = tuple(np.flatnonzero(np.equal(value.shape, 1)))
        np.testing.assert_allclose(gradient, belief.sum(repeated, keepdims=True), atol=1e-10)


def test_the_hessian_is_the_covariance_of_the_belief(run):
    x, offset = at.vector(), np.array([0.3, -np.inf, 1.0, -2.0])
    gradient = aesara.grad(log_contract([2 * x, offset], [0]), x)
    rows = run([x], [aesara.grad(gradient[i], x) for i in range(4)], np.ones(4))
    p = softmax(offset)
    np.testing.assert_allclose(rows, 4 * (np.diag(p) - np.outer(p, p)), atol=1e-14)


def test_max_marks_one_best_cell_and_none_where_all_are_impossible(run):
    x = at.matrix()
    best = log_contract([x], [-1], "max")
    table = np.array([[0.0, 2.0, 2.0], [-np.inf] * 3])
    value, gradient = run([x], [best, aesara.grad(best.sum(), x)], table)
    np.testing.assert_array_equal(value, [2, -np.inf])
    np.testing.assert_array_equal(gradient, [[0, 1, 0], [0, 0, 0]])


def test_minus_infinity_absorbs_all_but_nan(run):
    a, b = at.matrix(), at.matrix()
    values = np.array([[np.inf, 0], [np.nan, 0], [np.inf, np.inf]]), np.array([[-np.inf, 1.0]])
    outputs = [log_contract([a, b], [1]), log_contract([a, b], [], plate_axes=[1])]
    summed, plated = run([a, b], outputs, *values)
    np.testing.assert_array_equal(summed, [1, np.nan, np.inf])
    np.testing.assert_array_equal(plated, [-np.inf, np.nan, -np.inf])


def test_an_empty_sum_is_zero_and_an_empty_plate_is_one(run):
    x = at.matrix()
    outputs = [
        log_contract([x], [1]),
        log_contract([x], [], plate_axes=[1]),
        log_contract([x], [0]),
    ]
    found = run([x], outputs, np.zeros((2, 0)))
    assert [list(result) for result in found] == [[-np.inf] * 2, [0, 0], []]


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("kind", ["mild", "peaks apart", "zeros", "an empty row", "nan"])
def test_a_product_of_two_tables_loses_no_mass(run, kind, dtype):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(45, 37, 1)), rng.normal(size=(1, 37, 50))
    if kind == "peaks apart":
        a[7, 1:], b[0, :-1, 3] = -800, -800
    elif kind == "zeros":
        a[a < 1], b[b < 1] = -np.inf, -np.inf
    elif kind != "mild":
        a[5], b[0, 2, 2] = -np.inf, np.nan if kind == "nan" else 0
    inputs = [placeholder([None, None, 1], dtype), placeholder([1, None, None], dtype)]
    (found,) = run(inputs, [log_contract(inputs, [1])], a.astype(dtype), b.astype(dtype))
    with np.errstate(all="ignore"):
        expected = logsumexp(a + b, 1)
    tolerance = 100 * np.finfo(dtype).eps
    assert found.dtype == dtype
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def test_misuse_is_named(run):
    x, y = at.matrix(), at.matrix()
    for arguments, complaint in [
        (([x, at.vector()], [0]), "equally many axes"),
        (([x], [2]), "out of range"),
        (([x], [0], "min"), "semiring"),
        (([x], [0], "sum", [-2]), "overlap"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            log_contract(*arguments)
    with pytest.raises(ValueError, match="do not broadcast"):
        run([x, y], [log_contract([x, y], [0])], np.ones((2, 3)), np.ones((2, 4)))
