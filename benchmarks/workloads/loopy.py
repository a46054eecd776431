"""100 damped sweeps of loopy belief propagation on a square grid, and its marginals."""

import numpy as np

from benchmarks.harness import Case, Work

SWEEPS, DAMPING, VARIANTS = 100, 0.5, 4


def ours(problem, device="cpu"):
    import aeppl_sigma as sg

    import aesara.tensor as at

    first, second, pairs, unaries = problem
    count, states = unaries[0].shape
    unary = at.matrix()
    graph = sg.FactorGraph()
    graph.add_variable("pixel", states, batch_shape=(count,))
    graph.add_factor(["pixel"], unary)
    graph.add_factor([("pixel", first), ("pixel", second)], pairs)
    method = sg.Loopy(damping=DAMPING, sweeps=SWEEPS)

    def run(i):
        inputs = {unary: unaries[i % VARIANTS]}
        post = sg.infer(graph, inputs=inputs, method=method, device=device, progress=False)
        return [post["pixel"].probs]

    return run


def pgmax(problem):
    import jax
    import jax.extend

    # PGMax works in float32, and still looks for JAX's back end under its old name.
    jax.config.update("jax_enable_x64", False)
    jax.lib.xla_bridge = jax.extend.backend
    from pgmax import fgraph, fgroup, infer, vgroup

    first, second, pairs, unaries = problem
    count, states = unaries[0].shape
    pixels = vgroup.NDVarArray(num_states=states, shape=(count,))
    graph = fgraph.FactorGraph(variable_groups=pixels)
    scopes = [[pixels[int(i)], pixels[int(j)]] for i, j in zip(first, second)]
    graph.add_factors(fgroup.PairwiseFactorGroup(scopes, log_potential_matrix=pairs))
    engine = infer.build_inferer(graph.bp_state, backend="bp")

    @jax.jit
    def marginals(unary):
        arrays = engine.init(evidence_updates={pixels: unary})
        arrays = engine.run(arrays, num_iters=SWEEPS, damping=DAMPING, temperature=1.0)
        return infer.get_marginals(engine.get_beliefs(arrays))[pixels]

    values = jax.device_put([unary.astype(np.float32) for unary in unaries])
    return lambda i: [marginals(values[i % VARIANTS]).block_until_ready()]


def grid(side, states, shared):
    rng = np.random.default_rng(0)
    index = np.arange(side * side).reshape(side, side)
    first = np.concatenate([index[:, :-1].ravel(), index[:-1].ravel()])
    second = np.concatenate([index[:, 1:].ravel(), index[1:].ravel()])
    pairs = 0.5 * rng.normal(size=(states, states) if shared else (len(first), states, states))
    return first, second, pairs, [rng.normal(size=(side * side, states)) for _ in range(VARIANTS)]


def cases():
    sizes = [(64, 2, False), (256, 2, True), (32, 16, False), (16, 2, True), (100, 3, False)]
    for side, states, shared in sizes:
        updates = SWEEPS * 2 * side * (side - 1)
        # A message between two states is one number, its log odds.
        values = 2 * updates * (1 if states == 2 else states)
        yield Case(
            f"{side} x {side}, {states} states, {'one table' if shared else 'a table each'}",
            grid(side, states, shared),
            ours,
            {"PGMax (float32)": pgmax},
            target=3,
            work=Work(exps=values, logs=values, multiply_adds=2 * updates * states**2),
            tolerance=1e-4,
        )
