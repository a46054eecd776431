from aeppl_sigma.backend.evaluator import value_of
from aeppl_sigma.backend.graphs import placeholder
from aeppl_sigma.model.ir import Examples
from aeppl_sigma.model.vectorize import vectorize

import aesara
import numpy as np
import pytest

from tests.graphs import EXPRESSIONS


@pytest.mark.parametrize("which", ["x", "z", "xz"])
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_rows_and_gradients_match_a_loop(name, which):
    rng = np.random.default_rng(0)
    leaves = {"x": placeholder((3, 4)), "z": placeholder((3,), "int64")}
    rows = {"x": rng.normal(size=(5, 3, 4)), "z": rng.integers(3, size=(5, 3))}
    output = EXPRESSIONS[name](**leaves)
    first = {leaves[k]: rows[k][0] for k in leaves}
    changes = {leaves[k]: placeholder((None, *rows[k].shape[1:]), leaves[k].dtype) for k in which}
    (result,) = vectorize([output], changes, Examples(first).shape)
    values = first | {changes[leaves[k]]: rows[k] for k in which}
    singles = [first | {leaves[k]: rows[k][i] for k in which} for i in range(5)]

    expected = np.array([value_of(output, single) for single in singles])
    np.testing.assert_allclose(np.broadcast_to(value_of(result, values), expected.shape), expected)
    if "x" in which and "float" in output.dtype:
        x = leaves["x"]
        slope = aesara.grad((output**2).sum(), x, disconnected_inputs="ignore")
        slopes = aesara.grad((result**2).sum(), changes[x], disconnected_inputs="ignore")
        np.testing.assert_allclose(value_of(slopes, values), [value_of(slope, s) for s in singles])
