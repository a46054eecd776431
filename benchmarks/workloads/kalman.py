"""A linear state-space model's log-likelihood and smoothed means and sds, by `infer`."""

import numpy as np

from benchmarks.harness import Case, Work

VARIANTS = 3
SIZES = [(size, steps) for size in (1, 4, 16) for steps in (100, 3_000, 100_000)]
START_VARIANCE = 10.0


def ours(problem):
    import aeppl_sigma as sg

    import aesara.tensor as at

    steps, size = problem[0][-1].shape
    matrices = transition, noise, design, data_noise = at.dmatrices(4)
    srng = at.random.RandomStream(0)
    start = srng.normal(0, np.sqrt(START_VARIANCE), size=size)
    states = sg.markov_chain(
        lambda state: srng.multivariate_normal(at.dot(transition, state), noise), start, steps
    )
    y = srng.multivariate_normal(at.dot(states, design.T), data_noise)

    def run(i):
        *values, data = problem[i % VARIANTS]
        post = sg.infer(realized={y: data}, inputs=dict(zip(matrices, values)))
        smoothed = post[states]
        return [post.log_evidence, smoothed.mean, smoothed.sd]

    return run


def _first_covariance(transition, noise):
    return START_VARIANCE * transition @ transition.T + noise


def with_statsmodels(problem):
    """Its compiled smoother, asked for the states and their covariances alone."""
    from statsmodels.tsa.statespace import kalman_smoother as ks

    size = problem[0][-1].shape[1]
    wanted = ks.SMOOTHER_STATE | ks.SMOOTHER_STATE_COV
    models = [ks.KalmanSmoother(size, size, smoother_output=wanted) for _ in problem]
    for model, variant in zip(models, problem):
        model.bind(variant[-1])
        model["selection"] = np.eye(size)

    def run(i):
        model, (transition, noise, design, data_noise, _) = (
            models[i % VARIANTS],
            problem[i % VARIANTS],
        )
        model["transition"], model["state_cov"] = transition, noise
        model["design"], model["obs_cov"] = design, data_noise
        model.initialize_known(np.zeros(size), _first_covariance(transition, noise))
        result = model.smooth()
        return [result.llf, result.smoothed_state.T, np.sqrt(result.smoothed_state_cov.diagonal())]

    return run


def with_dynamax(problem):
    import jax
    import jax.numpy as jnp
    from dynamax.linear_gaussian_ssm import inference

    @jax.jit
    def smooth(transition, noise, design, data_noise, data):
        start = jnp.zeros(len(noise)), _first_covariance(transition, noise)
        parameters = inference.make_lgssm_params(*start, transition, noise, design, data_noise)
        result = inference.lgssm_smoother(parameters, data)
        variances = jnp.diagonal(result.smoothed_covariances, axis1=1, axis2=2)
        return [result.marginal_loglik, result.smoothed_means, jnp.sqrt(variances)]

    variants = jax.device_put(problem)
    return lambda i: jax.block_until_ready(smooth(*variants[i % VARIANTS]))


def _variant(rng, size, steps):
    def covariance():
        root = rng.normal(size=(size, 2 * size))
        return root @ root.T / (2 * size) + 0.1 * np.eye(size)

    rotation = np.linalg.qr(rng.normal(size=(size, size)))[0]
    design = np.eye(size) + 0.3 * rng.normal(size=(size, size)) / np.sqrt(size)
    return 0.95 * rotation, covariance(), design, covariance(), rng.normal(size=(steps, size))


def cases():
    rng = np.random.default_rng(0)
    for size, steps in SIZES:
        yield Case(
            f"{size} dimensions x {steps:,} steps",
            [_variant(rng, size, steps) for _ in range(VARIANTS)],
            ours,
            {"statsmodels": with_statsmodels, "dynamax": with_dynamax},
            target=2,
            work=Work(multiply_adds=4 * steps * size**2, bytes=24 * steps * size),
            tolerance=1e-6,
        )
