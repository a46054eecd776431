"""What the lattice workloads share: reweight a message of two variables, and sum one out."""

import numpy as np

VARIANTS = 4
"""Calls cycle through this many sets of values."""


def marginal_weight(target, particles, log_densities, shape):
    """The graph for the weights that remain when the second variable is summed out."""
    import aeppl_sigma as sg

    message = sg.Message(
        sg.MessageType.Particles,
        batch_shape=shape[:1],
        sample_shape=shape[1:],
        event_shape=(1, 1),
        particles=[x[:, None] for x in particles],
        log_densities=log_densities,
    )
    return message.event_reweight(target).event_marginalize(1).weight


def jax_marginal_weight(target, first, second):
    import jax

    summed = jax.nn.logsumexp(target - second, axis=-1)
    return jax.nn.softmax(summed - first, axis=-1)


def cycling(function, variants):
    """The `Run` that calls `function` on each set of values in turn."""
    return lambda i: [function(*variants[i % len(variants)])]


def jitted(function, variants):
    """The same under JAX, with the values already on its device."""
    import jax

    compiled = jax.jit(function)
    return cycling(lambda *x: compiled(*x).block_until_ready(), jax.device_put(variants))


def proposal(rng, size):
    """Standard normal particles, and their log densities."""
    x = rng.normal(size=size)
    return x, -0.5 * x**2 - 0.5 * np.log(2 * np.pi)
