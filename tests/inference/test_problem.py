"""Readings are shared between calls and never changed. Plans are shared while they fit."""

import aeppl_sigma as sg
from aeppl_sigma.inference.density.planner import plan
from aeppl_sigma.inference.problem.front_ends import read_problem

import aesara.tensor as at
import numpy as np
import pytest
from scipy import stats


def test_planning_leaves_the_reading_alone():
    srng, trials = at.random.RandomStream(0), at.lscalar()
    realized = {srng.normal(srng.binomial(trials, 0.5), 1): 2.0}
    first, same, other = (read_problem([], realized, {trials: n}, []) for n in (3, 3, 9))
    guards, examples = list(first.model.guards), set(first.model.examples.values)
    designs = [plan(problem, sg.Auto().planning) for problem in (first, same, other)]
    assert first.model is other.model and designs[0] is designs[1] is not designs[2]
    assert first.model.guards == guards and set(first.model.examples.values) == examples
    with pytest.raises(AttributeError):
        first.model.sites = []


def test_a_lookup_uses_its_own_inputs_on_a_plan_that_another_call_made():
    srng, trials = at.random.RandomStream(0), at.lscalar()
    z = srng.bernoulli(0.5)
    realized, predicted = {srng.normal(z, 1): 0.5}, srng.binomial(trials, 0.2 + 0.4 * z)
    posts = {n: sg.infer(predicted, realized=realized, inputs={trials: n}) for n in (3, 9, 6)}
    for n in (9, 3, 6):
        expected = stats.binom.pmf(np.arange(n + 1)[:, None], n, [0.2, 0.6]).mean(1)
        np.testing.assert_allclose(posts[n][predicted].probs, expected)
