"""`Recurrence` against a Python loop, with its gradients, rows and JAX form."""

from aeppl_sigma.backend.evaluator import Evaluator
from aeppl_sigma.backend.graphs import placeholder
from aeppl_sigma.model import recurrence  # noqa: F401  (registers the batch rule)
from aeppl_sigma.model.ir import Examples
from aeppl_sigma.model.vectorize import vectorize
from aeppl_sigma.ops.recurrence import Recurrence

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import approx_fprime

POINT = np.random.default_rng(0).normal(size=8)


def by_hand(point):
    a, b, total = point[:2], 0.5, 0.0
    for u in point[3:]:
        a = np.tanh(a * point[2] + u * b)
        b = a.sum()
        total += (a**2).sum()
    return total


def graph():
    point = placeholder([8])
    a, b, w, u = placeholder([2]), placeholder([]), placeholder([]), placeholder([])
    new = at.tanh(a * w + u * b)
    op = Recurrence(5, [a, b], [w, u], [new, new.sum()])
    path, _ = op(point[:2], at.as_tensor(np.float64(0.5)), point[2][None], point[3:])
    return point, (path**2).sum()


def test_values_and_two_orders_of_gradients():
    point, total = graph()
    gradient = aesara.grad(total, point)
    run = Evaluator([point], [total, gradient, aesara.grad(gradient[2], point)])
    value, first, second = run(POINT)
    assert_allclose(value, by_hand(POINT))
    assert_allclose(first, approx_fprime(POINT, by_hand), atol=1e-5)
    assert_allclose(second, approx_fprime(POINT, lambda x: run(x)[1][2]), atol=1e-5)


def batched():
    point, total = graph()
    rows = placeholder([None, 8])
    (totals,) = vectorize([total], {point: rows}, Examples({point: POINT}).shape)
    return [rows], [totals, aesara.grad(totals.sum(), rows)]


def test_rows():
    points = np.stack([POINT, -POINT, POINT / 2])
    totals, gradients = Evaluator(*batched())(points)
    assert_allclose(totals, [by_hand(row) for row in points])
    assert_allclose(gradients, [approx_fprime(row, by_hand) for row in points], atol=1e-5)


def test_jax_form():
    pytest.importorskip("jax")
    from aeppl_sigma.ops.jax import jax_function

    points = np.stack([POINT, -POINT])
    for got, expected in zip(jax_function(*batched())(points), Evaluator(*batched())(points)):
        assert_allclose(got, expected, atol=1e-12)
