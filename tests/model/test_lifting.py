import itertools

from aeppl_sigma.backend.evaluator import value_of
from aeppl_sigma.backend.graphs import constant, placeholder
from aeppl_sigma.graph.tables import Block
from aeppl_sigma.model.ir import Examples, Model
from aeppl_sigma.model.lifting import Entangled, Lifted, Lifter, factor_tables, tabulate
from aeppl_sigma.model.lifting.lifted import Axis

import aesara.tensor as at
import numpy as np
import pytest

from tests.graphs import EXPRESSIONS

PARTICLES = np.random.default_rng(0).normal(size=(2, 2, 3, 4))


def lifter_for(x_on_lattice):
    """`z` has three states. `x` has two particles in each of two rows, or is the rows alone."""
    x, z = placeholder((3, 4)), placeholder((3,), "int64")
    examples = Examples({x: PARTICLES[0, 0], z: np.zeros(3, int)})
    lifter = Lifter(Model([], [], [], examples), 1e7)
    ids = lifter.numbering.add(Block("z", (3,), 3))
    lifter.bind(z, Lifted(constant(np.arange(3).reshape(1, 3, 1)), (3,), (Axis(3, ids),)))
    if x_on_lattice:
        given = placeholder((None, 2, 3, 4))
        axis = Axis(2, lifter.numbering.add(Block("x", (3, 4), 2)))
        lifter.bind(x, Lifted(given, (3, 4), (axis,)))
        return lifter, x, z, {given: PARTICLES}
    given = placeholder((None, 3, 4))
    lifter.bind(x, Lifted(given, (3, 4)))
    return lifter, x, z, {given: PARTICLES[:, 0]}


def read(table, values, row, states):
    full = (2, table.count, *(slot.block.size for slot in table.slots))
    picks = [states[slot.block.name].ravel()[slot.entries] for slot in table.slots]
    return np.broadcast_to(values, full)[(row, np.arange(table.count), *picks)]


@pytest.mark.parametrize("x_on_lattice", [False, True])
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_tables_hold_the_expression_at_every_point(name, x_on_lattice):
    lifter, x, z, values = lifter_for(x_on_lattice)
    output = EXPRESSIONS[name](x, z)
    lifted = lifter(output)
    groups = [
        (at_, t, value_of(t.log_values, values)) for at_, t in tabulate(lifted, lifter.numbering)
    ]
    factors = [(t, value_of(t.log_values, values)) for t in factor_tables(lifted, lifter.numbering)]
    rng = np.random.default_rng(1)
    for row, _ in itertools.product(range(2), range(8)):
        states = {"z": rng.integers(3, size=3), "x": rng.integers(1 + x_on_lattice, size=(3, 4))}
        chosen = np.take_along_axis(PARTICLES[row], states["x"][None], 0)[0]
        expected = value_of(output, {x: chosen, z: states["z"]}).ravel()
        found = np.full(len(expected), np.nan)
        for positions, table, numbers in groups:
            found[positions] = read(table, numbers, row, states)
        np.testing.assert_allclose(found, expected, atol=1e-12)
        total = sum(read(table, numbers, row, states).sum() for table, numbers in factors)
        np.testing.assert_allclose(total, expected.sum(), atol=1e-12)


def test_plates_gathers_and_shifts_stay_narrow():
    lifter, x, z, _ = lifter_for(True)
    assert len(lifter(at.exp(x)[np.array([0, 0, 2])] * 2).axes) == 1
    assert len(lifter(z[1:] - z[:-1]).axes) == 2
    assert len(lifter(at.dot(np.eye(3), z)).axes) == 1


def test_a_known_first_state_keeps_one_transition_table():
    lifter, _, z, _ = lifter_for(False)
    previous = at.concatenate([np.array([1]), z])[:-1]
    assert lifter(at.constant(np.eye(3))[previous, z]).cells == 9


def test_too_many_entries_at_once_are_refused_by_name():
    lifter, x, _, _ = lifter_for(True)
    lifter.limits.max_cells = 100
    with pytest.raises(Entangled, match="'x'"):
        lifter(x.sum())
