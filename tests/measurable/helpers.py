"""What the tests of measurable Ops share."""

from aeppl_sigma.backend.evaluator import evaluate, toposort
from aeppl_sigma.measurable.marginal_op import is_random

import aesara
import numpy as np
from scipy import special, stats

DATA = np.array([-1.2, 0.3, 2.5, 3.1])
WEIGHTS = np.array([0.3, 0.7])
PYTHON = aesara.Mode("py", "fast_compile")


def run(graph, variables=(), values=()):
    """The value of a log density, which must hold no random draw."""
    assert not any(map(is_random, toposort([graph])))
    given = {v: np.asarray(x, v.dtype) for v, x in zip(variables, values, strict=True)}
    return evaluate([graph], given)[0]


def mixture_log_likelihood(data, means, sd=1.0, weights=WEIGHTS):
    return special.logsumexp(stats.norm(means, sd).logpdf(data[:, None]), 1, weights).sum()


def hmm_log_likelihood(start, transition, log_emissions):
    """`start` is the law of the first state that emits."""
    forward = np.log(start) + log_emissions[0]
    for row in log_emissions[1:]:
        forward = special.logsumexp(forward[:, None] + np.log(transition), 0) + row
    return special.logsumexp(forward)
