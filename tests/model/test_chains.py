"""`markov_chain` draws what its step says under plain Aesara."""

from aeppl_sigma import ModelError, markov_chain

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from aesara.compile.mode import Mode
from numpy.testing import assert_allclose, assert_array_equal


def sampler(outputs):
    with aesara.config.change_flags(cxx=""):
        return aesara.function([], outputs, mode=Mode("py", None))


@pytest.mark.parametrize("source", [at.random.RandomStream(0), at.random])
def test_each_step_and_each_call_draws_anew(source):
    drift = at.random.RandomStream(1).normal(0, 5)
    x = markov_chain(lambda x: x + drift + source.normal(0, 2), 0, 500, name="x")
    draw = sampler([x, drift])
    (first, shift), (second, other) = draw(), draw()
    steps = np.diff(first, prepend=0) - shift
    assert x.name == "x" and abs(steps.mean()) < 0.6 and abs(steps.std() - 2) < 0.4
    assert not np.allclose(steps, np.diff(second, prepend=0) - other)


def test_a_chain_inside_a_step():
    x = markov_chain(lambda m: markov_chain(lambda x: at.random.normal(x, 1), m, 4)[-1], 0, 400)
    assert abs(np.diff(sampler(x)()).std() - 2) < 0.4


@pytest.mark.parametrize("step", [lambda a, b: (b, a + b), lambda s: (s[1], s[0] + s[1])])
def test_tuples_of_states(step):
    a, b = markov_chain(step, (100, 100), 4, name="f")
    assert (a.name, b.name) == ("f_0", "f_1")
    assert_array_equal(sampler([a, b])(), [[100, 200, 300, 500], [200, 300, 500, 800]])


def test_the_number_of_the_step_and_vector_states():
    x = markov_chain(lambda x, t: x / 2 + t, [4], 3)
    assert_allclose(sampler(x)(), [[2], [2], [3]])


@pytest.mark.parametrize(
    "step, init, n_steps, message",
    [
        (lambda x: x, 0, 0, "at least 1"),
        (lambda x: x, 0, 2.5, "whole number"),
        (lambda x: x + np.ones(2), 0, 3, "shape of a state"),
        (lambda x: (x, x), 0, 3, "must return 1"),
    ],
)
def test_misuse(step, init, n_steps, message):
    with pytest.raises(ModelError, match=message):
        markov_chain(step, init, n_steps)
