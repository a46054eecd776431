"""The problems of the GPU workload: ours on any device, and as one would write them by hand.

The peers keep their inputs on their device, fetch their results, and ignore underflow.
"""

from functools import partial

import numpy as np

from benchmarks.workloads import _messages, _networks, lattice, loopy


def _fetching(function, variants):
    import jax

    compiled, variants = jax.jit(function), jax.device_put(variants)
    return lambda i: jax.device_get(compiled(*variants[i % len(variants)]))


def our_lattice(family, device, variants):
    inputs, weight = lattice.graph(family, len(variants[0][0]))
    from aeppl_sigma.ops import compile_graph

    function = compile_graph(inputs, [weight], device)
    return lambda i: function(*variants[i % len(variants)])


def jax_lattice(family, variants):
    run = lattice.with_jax(family, variants)
    return lambda i: list(map(np.asarray, run(i)))


def torch_lattice(family, variants):
    import torch
    from torch.distributions import Normal, StudentT

    law = Normal if family == "normal" else partial(StudentT, lattice.DEGREES)

    @torch.compile
    def weight(x, first, y, second, scale):
        target = law(lattice.SLOPE * x[:, None], scale, validate_args=False).log_prob(y[None, :])
        return torch.softmax(torch.logsumexp(target[None] - second, -1) - first, -1)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    resident = [[torch.as_tensor(x, device=device) for x in values] for values in variants]
    return _messages.cycling(lambda *values: weight(*values).cpu().numpy(), resident)


def hmm_problem(states, steps, sequences):
    rng, means = np.random.default_rng(0), np.linspace(0, 8, states)
    moves = [0.9 * np.eye(states) + 0.1 * rng.dirichlet([5] * states, states) for _ in range(2)]
    variants = [(x, means + rng.normal(0, 0.05, states)) for x in moves]
    return rng.normal(4, 2, (steps, sequences)), variants


def our_hmm(device, problem):
    import aeppl_sigma as sg
    from aeppl_sigma.ops import compile_graph

    import aesara
    import aesara.tensor as at

    data, variants = problem
    count, srng = len(variants[0][1]), at.random.RandomStream(0)
    parameters = moves, means = at.dmatrix(), at.dvector()
    shaped = at.specify_shape(moves, (count, count))
    start = srng.categorical(np.full(count, 1 / count), size=data.shape[1])
    states = sg.markov_chain(lambda state: srng.categorical(shaped[state]), start, len(data))
    y = srng.normal(at.specify_shape(means, (count,))[states], 1.0)
    evidence = sg.log_evidence(realized={y: data})
    function = compile_graph(parameters, [evidence, *aesara.grad(evidence, parameters)], device)
    return lambda i: function(*variants[i % len(variants)])


def jax_hmm(problem):
    import jax
    import jax.numpy as jnp

    def evidence(moves, means, data):
        def step(probs, frame):
            joint = probs @ moves * frame
            total = joint.sum(1, keepdims=True)
            return joint / total, jnp.log(total).sum()

        frames = jax.scipy.stats.norm.pdf(data[..., None], means)
        return jax.lax.scan(step, jnp.full(frames.shape[1:], 1 / len(means)), frames)[1].sum()

    function = jax.value_and_grad(evidence, (0, 1))
    variants = [(*values, problem[0]) for values in problem[1]]
    return _fetching(lambda *values: jax.tree.leaves(function(*values)), variants)


def our_grid(device, problem):
    return loopy.ours(problem, device)


def jax_grid(problem):
    import jax
    import jax.numpy as jnp

    def marginals(unary, first, second, pairs):
        def totals(messages):
            return unary.at[first].add(messages[0]).at[second].add(messages[1])

        def sweep(_, messages):
            beliefs = totals(messages)
            to_first = jax.nn.softmax(beliefs[second] - messages[1]) @ jnp.exp(pairs).T
            to_second = jax.nn.softmax(beliefs[first] - messages[0]) @ jnp.exp(pairs)
            fresh = jnp.log(jnp.stack([to_first, to_second]))
            return loopy.DAMPING * messages + (1 - loopy.DAMPING) * fresh

        start = jnp.zeros((2, len(first), len(pairs)))
        return [jax.nn.softmax(totals(jax.lax.fori_loop(0, loopy.SWEEPS, sweep, start)))]

    return _fetching(marginals, [(unary, *problem[:3]) for unary in problem[3]])


def network_problem(name, rows):
    return next(_networks.problems(rows, keep=lambda own, _: own == name))[1]


def our_network(device, problem):
    import aeppl_sigma as sg

    with _networks.as_file(problem["text"]) as file:
        graph = sg.read_network(file.name)
    variants = [dict(zip(problem["observed"], problem["states"][::way].T)) for way in (1, -1)]

    def run(i):
        post = sg.infer(graph, realized=variants[i % 2], device=device, progress=False)
        return [post[name].probs for name in problem["names"]]

    return run


MOVE, MOVE_SD, START_SD = np.array([[0.9, 0.3], [-0.3, 0.9]]), 0.5, 3.0


def kalman_problem(steps, series):
    rng = np.random.default_rng(0)
    return [(np.array(1 + i / 10), rng.normal(size=(steps, series))) for i in range(2)]


def our_kalman(device, problem):
    """Two states, of which the first is seen."""
    import aeppl_sigma as sg

    import aesara.tensor as at

    (steps, series), srng, sd = problem[0][1].shape, at.random.RandomStream(0), at.dscalar()
    start = srng.normal(0, START_SD, size=(series, 2))
    states = sg.markov_chain(lambda x: srng.normal(at.dot(x, MOVE.T), MOVE_SD), start, steps)
    y = srng.normal(states[..., 0], sd)

    def run(i):
        value, data = problem[i % len(problem)]
        post = sg.infer(realized={y: data}, inputs={sd: value}, device=device, progress=False)
        return [post.log_evidence, post[states].mean, post[states].sd]

    return run


def jax_kalman(problem):
    """The covariance filter and the smoother of Rauch, Tung and Striebel."""
    import jax
    import jax.numpy as jnp

    def predict(mean, covariance):
        return MOVE @ mean, MOVE @ covariance @ MOVE.T + MOVE_SD**2 * np.eye(2)

    def smooth(sd, data):
        def forwards(state, datum):
            mean, covariance = predict(*state)
            variance = covariance[0, 0] + sd**2
            gain = covariance[0] / variance
            state = mean + gain * (datum - mean[0]), covariance - jnp.outer(gain, covariance[0])
            return state, (state, jax.scipy.stats.norm.logpdf(datum, mean[0], variance**0.5))

        def backwards(later, state):
            mean, covariance = predict(*state)
            gain = jnp.linalg.solve(covariance, MOVE @ state[1]).T
            change = gain @ (later[0] - mean), gain @ (later[1] - covariance) @ gain.T
            return (state[0] + change[0], state[1] + change[1]), later

        start = jnp.zeros(2), START_SD**2 * jnp.eye(2)
        last, (states, logs) = jax.lax.scan(forwards, start, data)
        earlier = [jnp.roll(x, 1, 0) for x in states]
        means, covariances = jax.lax.scan(backwards, last, earlier, reverse=True)[1]
        return logs, means, jnp.sqrt(covariances.diagonal(0, 1, 2))

    def all_series(sd, data):
        logs, *moments = jax.vmap(smooth, (None, 1), 1)(sd, data)
        return [logs.sum(), *moments]

    return _fetching(all_series, problem)
