from aeppl_sigma.backend.graphs import placeholder
from aeppl_sigma.ops import compile_graph, log_contract, segment_sum, take

import aesara
import aesara.tensor as at
import numpy as np
import pytest

from tests.ops.test_fusion import largest_stored
from tests.ops.test_interpreter import scrambled


@pytest.mark.parametrize("index", [[2, 0, 0, -1], slice(1, None), slice(None, None, -2)])
@pytest.mark.parametrize("axis", [0, 1])
def test_take_equals_indexing_and_keeps_a_lattice_lazy(index, axis):
    x, y = placeholder([6]), placeholder([7])
    a, b = np.arange(6.0), np.arange(7.0)
    taken = take(at.sin(x[:, None] * y[None, :]), index, axis)
    expected = np.sin(np.outer(a, b))[(slice(None),) * axis + (index,)]
    assert taken.type.shape == expected.shape
    np.testing.assert_allclose(compile_graph([x, y], [taken])(a, b)[0], expected)
    assert largest_stored([x, y], [log_contract([taken], [0])], [a, b]) == 7


@pytest.mark.parametrize("compiler", [True, False])
@pytest.mark.parametrize("seed", range(12))
def test_segment_sum_and_take_are_a_matrix_and_its_transpose(seed, compiler):
    rng = np.random.default_rng(seed)
    shape, axis, count = rng.choice([1, 3, 20, 70], 3), seed % 3, 5
    dtype = "float32" if seed % 4 == 0 else "float64"
    segments = rng.integers(count, size=shape[axis])
    matrix = np.eye(count)[segments]
    x = placeholder([None] * 3, dtype)
    value = scrambled(rng, rng.normal(size=shape).astype(dtype))
    total = segment_sum(x, segments, count, axis)
    with aesara.config.change_flags(cxx=aesara.config.cxx * compiler):
        found, gradient = compile_graph([x], [total, aesara.grad((total**2).sum() / 2, x)])(value)
    expected = np.moveaxis(value, axis, -1) @ matrix
    tolerance = 1000 * np.finfo(dtype).eps
    np.testing.assert_allclose(np.moveaxis(found, axis, -1), expected, atol=tolerance)
    np.testing.assert_allclose(np.moveaxis(gradient, axis, -1), expected @ matrix.T, atol=tolerance)


@pytest.mark.parametrize("rows", [1, 4, 7, 300])
def test_segment_sums_along_the_last_axis(rows):
    rng, x = np.random.default_rng(rows), at.dmatrix()
    segments, value = rng.integers(-5, 5, size=30), rng.normal(size=(rows, 30))
    (found,) = compile_graph([x], [segment_sum(x, segments, 5, 1)])(value)
    np.testing.assert_allclose(found, value @ np.eye(5)[segments], atol=1e-13)


def test_segments_may_be_empty_and_one_value_may_stand_for_all():
    x = placeholder([1])
    total = segment_sum(x, [0, 2, 2], 4, 0)
    found, gradient = compile_graph([x], [total, aesara.grad(total.sum(), x)])(np.array([1.5]))
    assert list(found) == [1.5, 0, 3, 0] and list(gradient) == [3]
    with pytest.raises(IndexError):
        compile_graph([x], [segment_sum(x, [4], 4, 0)])(np.ones(1))


@pytest.mark.parametrize("compiler", [True, False])
def test_a_long_float32_segment_sum_keeps_its_precision(compiler):
    x, values = at.fvector(), np.full(1_000_000, 0.1, "float32")
    with aesara.config.change_flags(cxx=aesara.config.cxx if compiler else ""):
        function = compile_graph([x], [segment_sum(x, np.zeros(len(values), int), 1, 0)])
    (total,) = function(values)
    assert total.dtype == "float32"
    np.testing.assert_allclose(total, 1e5, rtol=1e-6)
