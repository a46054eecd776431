from aeppl_sigma.backend.graphs import placeholder
from aeppl_sigma.errors import MessageError
from aeppl_sigma.ops.normalize import Normalize

import numpy as np
import pytest
from scipy.special import log_softmax, softmax


def forms(n_batch, log, x):
    op = Normalize(n_batch, log)
    node = op.make_node(placeholder(x.shape, x.dtype.name))
    return op.numpy_form(node), op.fastest_form(node)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("shape", [(0, 3), (3, 1), (5, 7, 3), (2, 16), (9000, 2), (1, 300_001)])
def test_matches_scipy(dtype, log, shape):
    rng = np.random.default_rng(0)
    x = (3 * rng.normal(size=shape[::-1]) + rng.choice([-800, 800], shape[0])).astype(dtype).T
    x[:, 1::5] = -np.inf
    expected = (log_softmax if log else softmax)(x.astype(float), tuple(range(1, x.ndim)))
    tolerance = 100 * np.finfo(dtype).eps
    for form in forms(1, log, x):
        np.testing.assert_allclose(form(x), expected, tolerance, tolerance * log)


@pytest.mark.parametrize("row", [[-np.inf] * 3, [0, np.nan, 0], [0, np.inf, 0], []])
def test_rows_that_cannot_be_normalised_raise(row):
    x = np.array([np.zeros(len(row)), row])
    for form in forms(1, True, x):
        with pytest.raises(MessageError), np.errstate(all="ignore"):
            form(x)
