from aeppl_sigma.backend.evaluator import value_of
from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.errors import MessageError
from aeppl_sigma.messages import Variable, VariableMetatype
from aeppl_sigma.messages import constraints as c

import numpy as np
import pytest

RANDOM = VariableMetatype.Random


def random(*constraints):
    return Variable("x", RANDOM, 1, constraints)


def test_variables_are_equal_when_all_fields_are():
    assert len({random(c.interval(0, 1), c.real), random(c.real, c.unit_interval)}) == 1
    others = [Variable("y", RANDOM, 1, [c.real]), Variable("x", RANDOM, 2, [c.real])]
    others += [random(c.positive), Variable("x", VariableMetatype.Indexing, 1)]
    assert len({random(c.real), *others}) == 5


@pytest.mark.parametrize(
    "build",
    [
        lambda: Variable("x", RANDOM, 1),
        lambda: Variable("x", VariableMetatype.Relational, 1, [c.real]),
        lambda: Variable(1, RANDOM, 1, [c.real]),
        lambda: Variable("x", 2, 1, [c.real]),
        lambda: Variable("x", RANDOM, 1.5, [c.real]),
        lambda: random("positive"),
        lambda: random(c.simplex, c.boolean).states,
        lambda: c.interval(1, 0),
        lambda: c.integer_interval(0, 2.5),
    ],
)
def test_misuse_raises(build):
    with pytest.raises(MessageError):
        build()


def test_constraints_select_states():
    assert random(c.boolean).states == range(2)
    assert random(c.positive, c.integer_interval(-2, 3)).states == range(1, 4)
    assert random(c.nonnegative_integer, c.interval(0.5, 2.5)).states == range(1, 3)
    assert random(c.real).states is random(c.positive_integer).states is None


@pytest.mark.parametrize(
    "constraints",
    [
        [c.positive],
        [c.less_than(-1)],
        [c.interval(2, 5)],
        [c.positive, c.less_than(1)],
        [c.simplex],
    ],
)
def test_constraints_select_a_transform_from_all_of_space(constraints):
    transform, free = random(*constraints).transform, np.linspace(-5, 5, 12).reshape(4, 3)
    values = transform.backward(as_float(free))
    assert all(constraint.check(value_of(values)).all() for constraint in constraints)
    np.testing.assert_allclose(value_of(transform.forward(values)), free)
