"""A Gaussian HMM's log-likelihood and its gradient in all parameters, by `aesara.function`."""

import numpy as np

from benchmarks.harness import Case, Work

VARIANTS = 4
SIZES = [
    *((2, steps) for steps in (100, 10_000, 1_000_000)),
    *((8, steps) for steps in (100, 10_000, 1_000_000)),
    *((64, steps) for steps in (100, 10_000, 100_000, 1_000_000)),
]


def ours(problem):
    import aeppl_sigma as sg

    import aesara
    import aesara.tensor as at

    data, variants = problem
    parameters = start, transition, means, sds = at.dvector(), at.dmatrix(), *at.dvectors(2)
    srng = at.random.RandomStream(0)
    states = sg.markov_chain(
        lambda state: srng.categorical(transition[state]), srng.categorical(start), len(data)
    )
    evidence = sg.log_evidence(realized={srng.normal(means[states], sds[states]): data})
    function = aesara.function(parameters, [evidence, *aesara.grad(evidence, parameters)])
    return lambda i: function(*variants[i % VARIANTS])


def with_hmmlearn(problem):
    """Its compiled scaling recursions, called directly: the estimator's checks only add time."""
    from hmmlearn import _hmmc

    data, variants = problem

    def run(i):
        start, transition, means, sds = variants[i % VARIANTS]
        first = start @ transition
        scores = (data[:, None] - means) / sds
        squares = scores * scores
        frames = np.exp(-0.5 * squares) / (sds * np.sqrt(2 * np.pi))
        value, alphas, scaling = _hmmc.forward_scaling(first, transition, frames)
        betas = _hmmc.backward_scaling(first, transition, frames, scaling)
        pairs = _hmmc.compute_scaling_xi_sum(alphas, transition, betas, frames)
        beliefs = alphas * betas / scaling[:, None]
        opening = beliefs[0] / first
        slopes = [np.einsum("ts,ts->s", beliefs, x) / sds for x in (scores, squares - 1)]
        return [value, transition @ opening, pairs / transition + np.outer(start, opening), *slopes]

    return run


def with_dynamax(problem):
    import jax
    from dynamax.hidden_markov_model import hmm_filter

    def evidence(parameters, data):
        start, transition, means, sds = parameters
        logs = jax.scipy.stats.norm.logpdf(data[:, None], means, sds)
        return hmm_filter(start @ transition, transition, logs).marginal_loglik

    data, variants = jax.device_put(problem)
    function = jax.jit(jax.value_and_grad(evidence))

    def run(i):
        value, gradients = jax.block_until_ready(function(variants[i % VARIANTS], data))
        return [value, *gradients]

    return run


def _problem(rng, states, steps):
    means = np.arange(states, dtype=float)
    runs = np.repeat(rng.integers(states, size=steps // 10), 10)
    variants = [
        (
            rng.dirichlet(np.full(states, 5.0)),
            0.9 * np.eye(states) + 0.1 * rng.dirichlet(np.full(states, 5.0), states),
            means + rng.normal(0, 0.05, states),
            rng.uniform(0.8, 1.2, states) * max(1, states / 16),
        )
        for _ in range(VARIANTS)
    ]
    return rng.normal(means[runs]), variants


def cases():
    rng = np.random.default_rng(0)
    for states, steps in SIZES:
        yield Case(
            f"{states} states x {steps:,} steps",
            _problem(rng, states, steps),
            ours,
            {"hmmlearn": with_hmmlearn, "dynamax": with_dynamax},
            target=2,
            work=Work(exps=steps * states, multiply_adds=3 * steps * states**2),
            tolerance=1e-6,
        )
