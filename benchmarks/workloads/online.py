"""One more observation for a fitted model, with the new evidence and a latent's mean."""

from functools import partial

import numpy as np

from benchmarks.harness import Case

LENGTHS = 1_000, 1_000_000
NEW = 64
ROWS, GROUP = (1_000, 100_000), 5
LEVEL_SD, START_SD = 0.3, 3.0
MOVES = np.array([[0.9, 0.05, 0.05], [0.1, 0.8, 0.1], [0.2, 0.1, 0.7]])


def _chain(kind, srng, steps):
    import aeppl_sigma as sg

    import aesara.tensor as at

    if kind == "local level":
        return sg.markov_chain(lambda x: srng.normal(x, LEVEL_SD), srng.normal(0, START_SD), steps)
    moves = at.as_tensor(MOVES)
    return sg.markov_chain(lambda z: srng.categorical(moves[z]), 0, steps)


def ours(problem):
    import aeppl_sigma as sg

    import aesara.tensor as at

    kind, old, new = problem
    srng = at.random.RandomStream(0)
    states = _chain(kind, srng, len(old))
    y, last = srng.normal(states, 1), states[-1]
    post = sg.infer(realized={y: old})

    def run(i):
        nonlocal post
        before, post = post.log_evidence, post.extend({y: new[i % NEW, None]})
        return [post.log_evidence - before, post[last].mean]

    return run


def with_statsmodels(problem):
    """Its `extend`, on results that were filtered and not smoothed."""
    from statsmodels.tsa.statespace.mlemodel import MLEModel

    class LocalLevel(MLEModel):
        def __init__(self, endog):
            super().__init__(endog, k_states=1)
            self["design"] = self["transition"] = self["selection"] = self["obs_cov"] = np.eye(1)
            self["state_cov"] = LEVEL_SD**2 * np.eye(1)
            self.initialize_known(np.zeros(1), (START_SD**2 + LEVEL_SD**2) * np.eye(1))

        def clone(self, endog, **_):
            return LocalLevel(endog)

    _, old, new = problem
    result = LocalLevel(old).filter([], cov_type="none")

    def run(i):
        nonlocal result
        result = result.extend(new[i % NEW, None])
        return [result.llf, result.filtered_state[0, -1]]

    return run


def _check_by_forward_pass(problem, found, _):
    """statsmodels cannot extend a hidden Markov model, so there its local level is only the mark.

    The chain forgets its start, so the last thousand steps give the same answer as all.
    """
    _, old, new = problem
    probs = np.eye(3)[0]
    for datum in [*old[-1000:], new[0]]:
        probs = probs @ MOVES * np.exp(-((datum - np.arange(3)) ** 2) / 2) / np.sqrt(2 * np.pi)
        gain, probs = np.log(probs.sum()), probs / probs.sum()
    np.testing.assert_allclose(found, [gain, probs @ np.arange(3)], atol=1e-6)


def _rows(kind, srng, rows):
    """A parameter, the data's variable, and the function from row numbers to its inputs."""
    import aesara.tensor as at

    x, group = at.dmatrix("x"), at.lvector("group")
    if kind == "conjugate rate":
        rate = srng.gamma(2, 1)
        return rate, srng.poisson(rate, size=rows), lambda rows: None
    if kind == "new groups":
        mean = srng.normal(0, 3)
        y = srng.normal(srng.normal(mean, 1, size=-(-rows // GROUP))[group], 1)
        return mean, y, lambda rows: {group: rows // GROUP}
    weights = srng.normal(0, 3, size=5)
    y = srng.normal(x @ weights, 1 if kind == "regression" else srng.halfnormal(0, 2))
    return weights, y, lambda rows: {x: np.cos(np.outer(rows, np.arange(5)))}


def more_rows(problem, refit=False):
    """One more row; for groups, one more group. A `refit` is on a model that is planned already."""
    import aeppl_sigma as sg

    import aesara.tensor as at

    kind, old, new = problem
    count = GROUP if kind == "new groups" else 1
    rows = len(old) + count * refit
    latent, y, inputs = _rows(kind, at.random.RandomStream(0), rows)
    data, given = np.r_[old, new][:rows], inputs(np.arange(rows))
    post = sg.infer(realized={y: data}, inputs=given, seed=0)

    def run(i):
        nonlocal post
        if refit:
            post = sg.infer(realized={y: data}, inputs=given, seed=0)
        else:
            added = count * i + np.arange(count)
            post = post.extend({y: new[added % NEW]}, inputs(len(old) + added))
        return [post.log_evidence, post[latent].mean]

    return run


def more_variables(problem):
    import aeppl_sigma as sg

    import aesara.tensor as at

    srng, (old, new) = at.random.RandomStream(0), problem
    rate = srng.gamma(2, 1)
    post = sg.infer(realized={srng.poisson(rate): old[0]})
    for count in old[1:]:
        post = post.update({srng.poisson(rate): count})

    def run(i):
        nonlocal post
        post = post.update({srng.poisson(rate): new[i % NEW]})
        return [post.log_evidence, post[rate].mean]

    return run


def volatility(problem):
    """Steps of a series with three unknown parameters, or its whole `filtered` marginal."""
    import aeppl_sigma as sg

    import aesara.tensor as at

    srng, (old, new) = at.random.RandomStream(0), problem
    memory, scale = srng.beta(20, 1.5), srng.halfnormal(0, 0.5)
    z = sg.markov_chain(lambda z: srng.normal(memory * z, scale), srng.normal(0, 1), len(old))
    y, last = srng.normal(0, at.exp((srng.normal(0, 2) + z) / 2)), z[-1]
    if new is None:
        return lambda i: [sg.infer(realized={y: old}, seed=i, progress=False).filtered(z).mean]
    post = sg.infer(realized={y: old}, seed=0, progress=False)

    def run(i):
        nonlocal post
        post = post.extend({y: new[i % len(new)]})
        return [post.log_evidence, post[last].mean]

    return run


def cases():
    rng = np.random.default_rng(0)
    for kind in "local level", "hidden Markov, 3 states":
        for steps in LENGTHS:
            problem = kind, rng.normal(1, 1, steps), rng.normal(1, 1, NEW)
            yield Case(
                f"{kind}, after {steps:,} steps",
                problem,
                ours,
                {"statsmodels (local level)": with_statsmodels},
                target=5,
                tolerance=1e-6,
                agree=None if kind == "local level" else partial(_check_by_forward_pass, problem),
            )
    for kind in "conjugate rate", "regression", "regression with unknown noise", "new groups":
        for rows in ROWS:
            yield Case(
                f"{kind}, after {rows:,} rows",
                (kind, rng.poisson(2, rows), rng.poisson(2, NEW)),
                more_rows,
                also={"a fit whose plan is cached": partial(more_rows, refit=True)},
                tolerance=0.01 if "unknown" in kind else 1e-8,
            )
    for count in 10, 100:
        problem = rng.poisson(2, count), rng.poisson(2, NEW)
        yield Case(f"update, after {count} variables", problem, more_variables)
    level = np.convolve(rng.normal(0, 0.25, 1_000), 0.95 ** np.arange(200))[:1_000]
    returns = rng.normal(0, np.exp(level / 2))
    yield Case("volatility, after 500 steps", (returns[:500], returns[500:]), volatility)
    yield Case("volatility, filtered over 16 steps", (returns[:16], None), volatility)
