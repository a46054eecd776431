"""The truth by NumPyro's NUTS and bridge sampling. This runs in a process of its own."""

import math
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from numpyro import distributions as dist
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from numpyro.infer.hmc import hmc
from numpyro.infer.util import initialize_model
from scipy import special, stats

from benchmarks.calibration.language import Language, Problem
from benchmarks.calibration.truth import Answer

CHAINS, WARMUP = 4, 1000

_LAWS = {
    "bernoulli": dist.Bernoulli,
    "beta": dist.Beta,
    "binomial": dist.Binomial,
    "categorical": dist.Categorical,
    "cauchy": dist.Cauchy,
    "dirichlet": dist.Dirichlet,
    "gamma": dist.Gamma,
    "halfcauchy": lambda zero, scale: dist.HalfCauchy(scale),
    "halfnormal": lambda zero, scale: dist.HalfNormal(scale),
    "laplace": dist.Laplace,
    "logistic": dist.Logistic,
    "lognormal": dist.LogNormal,
    "normal": dist.Normal,
    "poisson": dist.Poisson,
    "t": dist.StudentT,
    "uniform": dist.Uniform,
}


def _law(name, parameters):
    return _LAWS[name](*map(jnp.asarray, parameters))


class NumPyroModel(Language):
    """Labels are summed out along a leading axis, and effects and chains are non-centred."""

    xp = jnp

    def __init__(self, problem):
        self.exchangeable, self.entries, self.weights = problem.exchangeable, {}, None
        problem.model(self)
        powers = [[self._entries(name, p) for name in self.entries] for p in (1, 2)]
        numpyro.deterministic("powers", jnp.stack([jnp.hstack(each) for each in powers]))

    def _entries(self, name, power):
        values = self.entries[name].ravel() ** power
        return jnp.full_like(values, values.mean()) if name in self.exchangeable else values

    def latent(self, name, law, *parameters, size=None):
        law = _law(law, parameters)
        if name in self.exchangeable[:1]:
            # One labelling stands for all of them, as `_entries` averages over the labels.
            ordered = dist.ImproperUniform(dist.constraints.ordered_vector, (), (size,))
            value = numpyro.sample(name, ordered)
            numpyro.factor(f"{name} prior", law.log_prob(value).sum() + math.lgamma(size + 1))
        else:
            value = numpyro.sample(name, law.expand(np.atleast_1d(size).tolist()) if size else law)
        self.entries[name] = value
        return value

    def effects(self, name, loc, scale, size):
        self.entries[name] = loc + scale * self.latent(name, "normal", 0.0, 1.0, size=size)
        return self.entries[name]

    def labels(self, weights, size):
        self.weights, self.units = weights, size
        return jnp.broadcast_to(jnp.arange(len(weights))[:, None], (len(weights), size))

    def chain(self, name, mean, scale, length):
        def step(previous, shock):
            return (mean(previous) + scale * shock,) * 2

        shocks = self.latent(name, "normal", 0.0, 1.0, size=length + 1)
        self.entries[name] = jax.lax.scan(step, shocks[0], shocks[1:])[1]
        return self.entries[name]

    def observe(self, law, *parameters, data, unit=None):
        terms = _law(law, parameters).log_prob(data)
        if self.weights is not None:
            terms = terms.T if unit is None else jax.ops.segment_sum(terms.T, unit, self.units)
            terms = jax.nn.logsumexp(terms + jnp.log(self.weights), 1)
        numpyro.factor("data", terms.sum())

    def sigmoid(self, x):
        return jax.nn.sigmoid(x)


def bridge(points: np.ndarray, log_density, rng: np.random.Generator) -> tuple[float, float]:
    """Meng and Wong's log evidence from ``(chains, draws, dimension)`` points, and its error.

    The first half of each chain fits the normal that the second half is bridged to.
    """
    fitting, kept = np.array_split(points, 2, axis=1)
    fitting = np.concatenate(fitting)
    # A full covariance from too few draws overlaps the posterior nowhere, and biases the result.
    covariances = [np.cov(fitting.T), fitting.var(0)][: 1 + (len(fitting) < 20 * fitting.shape[1])]
    normals = [stats.multivariate_normal(fitting.mean(0), each) for each in covariances]
    normal = max(normals, key=lambda each: each.logpdf(kept).mean())
    proposed = normal.rvs(kept.shape[:2], rng).reshape(kept.shape)
    own, other = (log_density(x) - normal.logpdf(x) for x in (kept, proposed))
    other = np.where(np.isnan(other), -np.inf, other)
    value = np.median(own)
    for _ in range(100):
        above, below = special.expit(other - value), special.expit(value - own)
        value += np.log(above.mean() / below.mean())
    variance = stats.variation(above, None) ** 2 / above.size
    variance += stats.variation(below, None) ** 2 / effective_sample_size(below)
    return value, np.sqrt(variance)


def sample(problem: Problem, draws: int) -> Answer:
    def model():
        NumPyroModel(problem)

    start, potential, constrain, _ = initialize_model(jax.random.key(0), model)
    first, unravel = ravel_pytree(start.z)
    begin, advance = hmc(lambda x: potential(unravel(x)))

    @jax.jit
    def chain(key):
        def step(state, _):
            state = advance(state)
            return state, (state.z, state.diverging)

        point = jax.random.uniform(key, first.shape, minval=-0.5, maxval=0.5)
        state = begin(
            point, WARMUP, dense_mass=len(first) < 20, target_accept_prob=0.9, rng_key=key
        )
        points, diverged = jax.lax.scan(step, state, length=WARMUP + draws // CHAINS)[1]
        return points[WARMUP:], diverged[WARMUP:]

    def batched(function):
        mapped = jax.jit(lambda x: jax.lax.map(lambda z: function(unravel(z)), x, batch_size=250))
        return lambda x: np.stack([mapped(each) for each in x])

    points, diverged = map(np.stack, zip(*map(chain, jax.random.split(jax.random.key(1), CHAINS))))
    values, squares = np.moveaxis(batched(lambda z: constrain(z)["powers"])(points), 2, 0)
    mean, mcse = values.mean((0, 1)), values.std((0, 1))
    # Exchangeable weights always average to the same number.
    varies = mcse > 1e-9 * abs(mean)
    values = values[..., varies]
    if (r_hat := split_gelman_rubin(values).max()) > 1.01 or diverged.mean() > 1e-3:
        sys.exit(f"NUTS is unreliable: R-hat {r_hat:.3f}, {diverged.sum()} divergences")
    mcse[varies] /= np.sqrt(effective_sample_size(values))
    evidence = bridge(points, batched(lambda z: -potential(z)), np.random.default_rng(0))
    return Answer(mean, mcse, np.sqrt(squares.mean((0, 1)) - mean**2), *evidence)


if __name__ == "__main__":
    np.savez(sys.argv[1], **vars(sample(*pickle.load(sys.stdin.buffer))))
