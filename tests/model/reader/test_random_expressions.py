"""Random expressions of small discrete draws, against enumeration of the user's own graph."""

import itertools

from aeppl_sigma.backend.evaluator import Evaluator

import aesara.tensor as at
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from tests.model.reader.densities import log_joint, read

# Each takes two vectors of length 2 and a binary one, and gives a vector of length 2.
OPERATIONS = [
    lambda a, b, z: a + b,
    lambda a, b, z: 1 - 2 * a,
    lambda a, b, z: a + a - b,
    lambda a, b, z: a * b,
    lambda a, b, z: a[::-1],
    lambda a, b, z: a[[1, 1]],
    lambda a, b, z: a + b[0],
    lambda a, b, z: abs(a - 1),
    lambda a, b, z: at.minimum(a, 1),
    lambda a, b, z: at.switch(z, a, b),
    lambda a, b, z: at.switch(z[0], a, 1),
    lambda a, b, z: at.switch(np.array([True, False]), a, b),
    lambda a, b, z: at.stack([a, b])[z, [0, 1]],
    lambda a, b, z: at.stack([a, b])[z[1]],
    lambda a, b, z: a[z],
    lambda a, b, z: z * a + (1 - z) * b,
    lambda a, b, z: z * a,
    lambda a, b, z: at.concatenate([a[1:], b[:1]]),
    lambda a, b, z: at.set_subtensor(a[0], b[1]),
    lambda a, b, z: at.stack([a, b]).T.ravel()[1:3],
    lambda a, b, z: a.cumsum(),
]


def random_problem(seed):
    rng, srng = np.random.default_rng(seed), at.random.RandomStream(0)
    chances = rng.uniform(0.2, 0.8, (3, 2))
    z, a = srng.bernoulli(chances[0]), srng.binomial(2, chances[1])
    b = srng.bernoulli(chances[2] * (1 + a) / 3 if seed % 3 == 0 else chances[2])
    pool = [a, b]
    for operation in rng.choice(OPERATIONS, rng.integers(1, 4)):
        pool.append(operation(pool[-1], pool[rng.integers(len(pool))], z))
    key, parent = pool[-1], pool[rng.integers(len(pool))]

    values = Evaluator([z, a, b], [key, parent, b.owner.inputs[3]])
    outcomes, weights = [], []
    for state in itertools.product(*[range(n) for n in (2, 2, 3, 3, 2, 2)]):
        state = np.reshape(state, (3, 2))
        outcome, mean, chance = values(*state)
        prior = stats.binom.logpmf(state, [[1], [2], [1]], [*chances[:2], chance])
        outcomes.append(outcome)
        weights.append(np.exp(prior.sum() + stats.norm.logpdf(0.7, mean).sum()))
    data = np.array(outcomes[rng.integers(len(outcomes))], float)
    data[rng.random(2) < 0.2] = np.nan
    matches = ((np.array(outcomes) == data) | np.isnan(data)).all(1)
    return {key: data, srng.normal(parent, 1): [0.7, 0.7]}, np.log(matches @ weights)


@pytest.mark.parametrize("seed", range(12))
def test_the_evidence_is_that_of_enumeration(seed):
    realized, truth = random_problem(seed)
    assert_allclose(log_joint(read(realized)), truth, atol=1e-10)
