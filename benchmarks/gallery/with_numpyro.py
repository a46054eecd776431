"""A model for NumPyro, and its NUTS jitted whole."""

import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions as dist
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, init_to_value

from benchmarks.gallery.entry import Entry
from benchmarks.gallery.language import SamplerLanguage
from benchmarks.gallery.timing import Run
from benchmarks.peers import ROOT

WARMUP, DRAWS = 500, 1000

_LAWS = {
    "beta": dist.Beta,
    "binomial": dist.Binomial,
    "categorical": dist.Categorical,
    "cauchy": dist.Cauchy,
    "dirichlet": dist.Dirichlet,
    "exponential": lambda scale: dist.Exponential(1 / scale),
    "gamma": dist.Gamma,
    "half_t": lambda df, scale: dist.FoldedDistribution(dist.StudentT(df, 0.0, scale)),
    "halfcauchy": lambda zero, scale: dist.HalfCauchy(scale),
    "halfnormal": lambda zero, scale: dist.HalfNormal(scale),
    "lognormal": dist.LogNormal,
    "multivariate_normal": dist.MultivariateNormal,
    "normal": dist.Normal,
    "poisson": dist.Poisson,
    "positive_normal": lambda loc, scale: dist.TruncatedNormal(loc, scale, low=0.0),
    "t": dist.StudentT,
    "uniform": dist.Uniform,
}


class NumPyroModel(SamplerLanguage):
    """Makes NumPyro's statements, and holds the `starts` of the latents."""

    xp = jnp
    sigmoid, logsumexp = staticmethod(jax.nn.sigmoid), staticmethod(jax.nn.logsumexp)
    cholesky = staticmethod(jnp.linalg.cholesky)

    def __init__(self, entry: Entry):
        super().__init__()
        self.starts, self.terms = {}, 0
        entry.model(self)

    def keep(self, name, x):
        return super().keep(name, numpyro.deterministic(name, x))

    def latent(self, name, law, *parameters, size=None, start=None):
        law = _LAWS[law](*[jnp.asarray(x, float) for x in parameters])
        if size is not None:
            law = law.expand(np.atleast_1d(size).tolist())
        if start is not None:
            self.starts[name] = np.asarray(start)
        return super().keep(name, numpyro.sample(name, law))

    def log_density(self, law, *parameters, data):
        return _LAWS[law](*parameters).log_prob(data)

    def observe(self, law, *parameters, data):
        self.potential(self.log_density(law, *parameters, data=data).sum())

    def logistic(self, logit, data):
        self.potential(dist.Bernoulli(logits=logit).log_prob(data).sum())

    def potential(self, term):
        self.terms += 1
        numpyro.factor(f"_term{self.terms}", term)

    def loop(self, step, sequence, first):
        def advance(state, x):
            return (step(x, state),) * 2

        return jax.lax.scan(advance, jnp.asarray(first), jnp.asarray(sequence))[1]


def sampler(entry: Entry, chains: int = 1) -> Callable[[int], Run]:
    """Compiles the whole run, and returns a function from a seed to its outcome."""
    numpyro.enable_x64()
    numpyro.enable_validation(False)
    jax.config.update("jax_compilation_cache_dir", str(ROOT / ".jax_cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    traced = numpyro.handlers.seed(NumPyroModel, 0)(entry)
    warmup, length = WARMUP // entry.shortening, DRAWS // entry.shortening

    def sample(key):
        kernel = NUTS(
            lambda: NumPyroModel(entry), init_strategy=init_to_value(values=traced.starts)
        )
        options = {"chain_method": "vectorized", "progress_bar": False}
        mcmc = MCMC(kernel, num_warmup=warmup, num_samples=length, num_chains=chains, **options)
        mcmc.run(key)
        draws = mcmc.get_samples(group_by_chain=True)
        return {name: draws[name] for name in traced.kept}

    compiled = jax.jit(sample).lower(jax.random.PRNGKey(0)).compile()

    def run(seed):
        key = jax.random.PRNGKey(seed)
        start = time.perf_counter()
        draws = jax.block_until_ready(compiled(key))
        taken = time.perf_counter() - start
        draws = {name: np.asarray(x) for name, x in draws.items()}
        effective = min(np.min(effective_sample_size(x)) for x in draws.values())
        return Run.of(draws, float(effective), taken, warmup)

    return run
