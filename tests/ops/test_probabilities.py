from aeppl_sigma.backend.evaluator import value_of
from aeppl_sigma.model.laws.special import log0
from aeppl_sigma.ops.probabilities import probabilities_of

import aesara.tensor as at
import numpy as np
import pytest

p = at.dmatrix("p")
VALUE = np.array([[0.0, 1.0], [0.25, 0.75]])


@pytest.mark.parametrize(
    "logs",
    [
        at.log(p).T[None],
        at.log(p).reshape((4,))[[3, 0, 0]],
        at.stack([at.log(p), np.log([[0.5, 0.5], [0.1, 0.9]])]),
        at.stack([at.log(p[0, 0]), at.log(1 - p[0, 0])]),
        log0(p)[0],
    ],
)
def test_rearranged_logs_are_undone(logs):
    found = value_of(probabilities_of(logs), {p: VALUE})
    np.testing.assert_allclose(found, np.exp(value_of(logs, {p: VALUE})))


@pytest.mark.parametrize(
    "logs",
    [
        p,
        at.log(p) + p,
        at.log(p).sum(0),
        at.switch(p > 0.5, at.log(p), -np.inf),
        at.stack([at.log(p), np.full((2, 2), -2000.0)]),
    ],
)
def test_other_expressions_are_left(logs):
    assert probabilities_of(logs) is None
