"""Eight schools and radon, written for us and for NumPyro."""

import numpy as np

from benchmarks.data import read_table

SCHOOLS = {
    "y": np.array([28.0, 8, -3, 7, -1, 1, 18, 12]),
    "sigma": np.array([15.0, 10, 16, 11, 9, 11, 10, 18]),
}


def radon_data():
    table = read_table("radon_mn")
    return {
        "y": table["log_radon"],
        "county": table["county_idx"] - 1,
        "floor": table["floor_measure"],
    }


def our_model(data):
    """The observed variable, and the latents in the order in which they are compared."""
    import aeppl_sigma  # noqa: F401

    import aesara.tensor as at

    srng = at.random.RandomStream(0)
    if "sigma" in data:
        mu, tau = srng.normal(0, 5), srng.halfcauchy(0, 5)
        theta = srng.normal(mu, tau, size=8)
        return srng.normal(theta, data["sigma"]), [mu, tau, theta]
    mu, beta = srng.normal(0, 10), srng.normal(0, 10)
    tau, sigma = srng.halfnormal(0, 1), srng.halfnormal(0, 1)
    alpha = srng.normal(mu, tau, size=85)
    y = srng.normal(alpha[data["county"]] + beta * data["floor"], sigma)
    return y, [mu, tau, alpha, beta, sigma]


def numpyro_draws(data, key, y, draws, warmup=300):
    """NUTS on the non-centred model, which suits it best: ``(draws, latent entries)``."""
    import jax.numpy as jnp
    import numpyro
    from numpyro import distributions as dist
    from numpyro.infer import MCMC, NUTS

    schools = "sigma" in data

    def model():
        mu = numpyro.sample("mu", dist.Normal(0, 5 if schools else 10))
        tau = numpyro.sample("tau", dist.HalfCauchy(5) if schools else dist.HalfNormal(1))
        effects = mu + tau * numpyro.sample("eta", dist.Normal().expand([8 if schools else 85]))
        latents = [mu, tau, effects]
        if schools:
            law = dist.Normal(effects, data["sigma"])
        else:
            beta = numpyro.sample("beta", dist.Normal(0, 10))
            sigma = numpyro.sample("sigma", dist.HalfNormal(1))
            law = dist.Normal(effects[data["county"]] + beta * data["floor"], sigma)
            latents += [beta, sigma]
        numpyro.deterministic("all", jnp.hstack(latents))
        numpyro.sample("y", law, obs=y)

    mcmc = MCMC(NUTS(model), num_warmup=warmup, num_samples=draws, progress_bar=False)
    mcmc.run(key)
    return mcmc.get_samples()["all"]


def agree(ours, theirs):
    """Means within 0.15 sd: about four of the errors that both sides aim for."""
    (mean, sd), (other, _) = ours, theirs
    np.testing.assert_array_less(np.abs(mean - other), 0.15 * sd)
