from aeppl_sigma.backend.evaluator import Evaluator, toposort
from aeppl_sigma.backend.graphs import constant, placeholder
from aeppl_sigma.backend.simplify import simplify

import aesara.tensor as at
import numpy as np
import pytest
from aesara.raise_op import CheckAndRaise


def test_equal_nodes_merge_and_known_things_fold():
    x = placeholder([3])
    outputs = [at.exp(x + at.log(constant(2.0)) * x.shape[0]) for _ in range(2)]
    before = toposort(outputs)
    first, second = simplify([x], outputs)
    assert first is second and len(toposort([first])) == 2 and toposort(outputs) == before
    np.testing.assert_allclose(Evaluator([x], [first])(np.zeros(3))[0], 8)


def test_a_lattice_of_constants_is_not_folded():
    points = constant(np.arange(100.0))
    (table,) = simplify([], [points[:, None] - points[None, :]])
    assert len(toposort([table])) == 1


def test_a_check_that_must_fail_does_so_when_run():
    check = CheckAndRaise(ValueError, "negative")
    x = placeholder([])
    kept, dropped = simplify([x], [check(x, constant(value) > 0) for value in (-1.0, 1.0)])
    assert dropped is x
    with pytest.raises(ValueError, match="negative"):
        Evaluator([x], [kept])(np.array(0.0))


def test_moves_that_move_nothing_are_dropped():
    x, rows = placeholder([2, 3]), placeholder([None, 3])
    whole = [x[0:2:1, :], x.reshape((2, 3)), at.specify_shape(x, (2, None))]
    assert simplify([x], whole) == [x] * 3
    assert simplify([rows], [rows.shape[1]])[0].data == 3
    others = [x[::-1], x[:1], at.inc_subtensor(x[:], 1.0), at.set_subtensor(x[1, ::2], x[0, 0])]
    value = np.arange(6.0).reshape(2, 3)
    expected = [value[::-1], value[:1], value + 1, [[0, 1, 2], [0, 4, 0]]]
    for found, wanted in zip(Evaluator([x], simplify([x], others))(value), expected):
        np.testing.assert_array_equal(found, wanted)
