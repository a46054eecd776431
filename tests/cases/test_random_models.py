"""Random small discrete models against the sum over all their joint states."""

import itertools

import aeppl_sigma as sg
from aeppl_sigma.ops import compile_graph

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from scipy import special, stats


class RandomModel:
    """Plates of finite latents that read earlier plates through gathers, and data with gaps.

    Each conditional is written twice: as Aesara variables, and as a SciPy log probability.
    """

    def __init__(self, seed):
        self.rng, self.srng = np.random.default_rng(seed), at.random.RandomStream(seed)
        self.weight = at.dscalar("weight")
        self.latents, self.sizes, self.counts, self.scores, self.realized = [], [], [], [], {}
        while len(self.latents) < 4 and self.joint_states() < 200:
            self.add_latent()
        for _ in range(self.rng.integers(1, 3)):
            self.add_data()

    def joint_states(self):
        return np.prod([size**count for size, count in zip(self.sizes, self.counts)])

    def parent(self, count):
        """A gather from an earlier plate, or zeros: the tensor, its states and its NumPy form."""
        if not self.latents or self.rng.random() < 0.15:
            return at.zeros(count, "int64"), 1, lambda states: np.zeros(count, int)
        which = self.rng.integers(len(self.latents))
        index = self.rng.integers(self.counts[which], size=count)
        return self.latents[which][index], self.sizes[which], lambda states: states[which][:, index]

    def add_latent(self):
        count, own = int(self.rng.integers(1, 3)), len(self.latents)
        (a, rows, read_a), (b, columns, read_b) = self.parent(count), self.parent(count)
        family = self.rng.choice(["categorical", "bernoulli", "binomial", "betabinom", "integers"])
        shift = self.rng.normal(size=(rows, columns))
        p = at.sigmoid(at.constant(shift)[a, b] * self.weight)
        table = self.rng.dirichlet(np.ones(3), (rows, columns))
        table[..., 0] *= self.rng.random((rows, columns)) < 0.6
        table /= table.sum(-1, keepdims=True)
        variable, size = {
            "categorical": lambda: (self.srng.categorical(at.constant(table)[a, b]), 3),
            "bernoulli": lambda: (self.srng.bernoulli(p), 2),
            "binomial": lambda: (self.srng.binomial(2, p), 3),
            "betabinom": lambda: (self.srng.betabinom(2, 3 * p, 1.5), 3),
            "integers": lambda: (self.srng.integers(0, 2, size=count), 2),
        }[family]()

        def score(states, weight):
            i, j, x = read_a(states), read_b(states), states[own]
            p = special.expit(shift[i, j] * weight)
            if family == "categorical":
                return special.xlogy(1, table[i, j, x])
            if family == "betabinom":
                return stats.betabinom.logpmf(x, 2, 3 * p, 1.5)
            return stats.binom.logpmf(x, size - 1, 0.5 if family == "integers" else p)

        self.latents.append(variable)
        self.sizes.append(size)
        self.counts.append(count)
        self.scores.append(score)

    def add_data(self):
        count = int(self.rng.integers(1, 6))
        (a, _, read_a), (b, _, read_b) = self.parent(count), self.parent(count)
        data = self.rng.poisson(2, count).astype(float)
        data[self.rng.random(count) < 0.25] = np.nan
        counted = self.rng.random() < 0.5
        mean = 1 + a * self.weight + b / 2
        self.realized[self.srng.poisson(mean) if counted else self.srng.laplace(mean, 1.3)] = data

        def score(states, weight):
            mean = 1 + read_a(states) * weight + read_b(states) / 2 + np.zeros((len(states[0]), 1))
            terms = (
                stats.poisson.logpmf(data, mean)
                if counted
                else stats.laplace.logpdf(data, mean, 1.3)
            )
            return np.where(np.isnan(data), 0, terms)

        self.scores.append(score)

    def enumerate(self, weight):
        ranges = [range(size) for size, count in zip(self.sizes, self.counts) for _ in range(count)]
        states = np.split(np.array([*itertools.product(*ranges)]), np.cumsum(self.counts)[:-1], 1)
        return states, sum(score(states, weight).sum(1) for score in self.scores)


@pytest.mark.parametrize("seed", range(30))
def test_evidence_marginals_draws_and_gradient(seed):
    model, weight = RandomModel(seed), 0.83
    states, log_joint = model.enumerate(weight)
    evidence = special.logsumexp(log_joint)
    probs = np.exp(log_joint - evidence)

    post = sg.infer(*model.latents, realized=model.realized, inputs={model.weight: weight})
    assert post.exact and post.log_evidence == pytest.approx(evidence, abs=1e-10)
    for variable, own, size in zip(model.latents, states, model.sizes):
        expected = np.einsum("n,nis->is", probs, own[..., None] == np.arange(size))
        np.testing.assert_allclose(post[variable].probs, expected, atol=1e-10)
    first, last = model.latents[0][0], model.latents[-1][-1]
    joint = np.zeros((model.sizes[0], model.sizes[-1]))
    np.add.at(joint, (states[0][:, 0], states[-1][:, -1]), probs)
    np.testing.assert_allclose(post.joint(first, last), joint, atol=1e-10)
    draws = post.sample(4000, seed=seed)
    seen = np.zeros_like(joint)
    np.add.at(seen, (draws[first], draws[last]), 1 / 4000)
    np.testing.assert_allclose(seen, joint, atol=0.035)

    logp = sg.log_evidence(*model.latents, realized=model.realized)
    slope = aesara.grad(logp, model.weight, disconnected_inputs="ignore")
    found = compile_graph([model.weight], [logp, slope])(np.array(weight))
    sides = [special.logsumexp(model.enumerate(weight + h)[1]) for h in (1e-6, -1e-6)]
    np.testing.assert_allclose(found, [evidence, (sides[0] - sides[1]) / 2e-6], atol=1e-6)
