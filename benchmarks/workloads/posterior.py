"""All posterior means to 0.03 sd through `infer`, beside 1,100 effective draws of jitted NUTS."""

import numpy as np

from benchmarks.harness import Case
from benchmarks.workloads import _hierarchical as models

EFFECTIVE_DRAWS = 1100


def fresh(data, i):
    return data["y"] * (1 + 1e-3 * (i % 7))


def ours(data):
    import aeppl_sigma as sg

    y, latents = models.our_model(data)

    def run(i):
        post = sg.infer(realized={y: fresh(data, i)}, seed=i)
        return [np.hstack([getattr(post[x], name) for x in latents]) for name in ("mean", "sd")]

    return run


def with_numpyro(data):
    import jax
    from numpyro.diagnostics import effective_sample_size

    pilot = np.asarray(models.numpyro_draws(data, jax.random.key(0), data["y"], 4000))
    count = int(EFFECTIVE_DRAWS * len(pilot) / effective_sample_size(pilot[None]).min())

    @jax.jit
    def moments(key, y):
        draws = models.numpyro_draws(data, key, y, count)
        return draws.mean(0), draws.std(0)

    return lambda i: jax.block_until_ready(moments(jax.random.key(i), fresh(data, i)))


def cases():
    for label, data in [("eight schools", lambda: models.SCHOOLS), ("radon", models.radon_data)]:
        yield Case(label, data(), ours, {"NumPyro": with_numpyro}, target=5, agree=models.agree)
