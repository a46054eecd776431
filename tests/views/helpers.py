"""Marginals and posteriors with known contents, for the views to show."""

from aeppl_sigma.errors import ModelError
from aeppl_sigma.inference.posterior import Posterior
from aeppl_sigma.inference.results.marginal import FiniteMarginal, Marginal
from aeppl_sigma.inference.results.plan import Plan, Step
from aeppl_sigma.inference.results.result import Result, Values

import numpy as np
from scipy import stats

HOSTILE = "<script>alert('$\\frac$')</script> & \"x\"\x00"


class NormalMarginal(Marginal):
    def __init__(self, name, mean, sd=1.0, time_axis=None):
        self.name, self.time_axis = name, time_axis
        self.mean, self.sd, self.mcse = np.broadcast_arrays(np.asarray(mean, float), sd, 0.01)

    def particles(self):
        values = np.moveaxis(self._quantiles((np.arange(200) + 0.5) / 200), 0, -1)
        return values, np.full(values.shape, 1 / 200)

    def _quantiles(self, levels):
        return self.mean + np.multiply.outer(stats.norm.ppf(levels), self.sd)


def finite(name, states, shape=(), time_axis=None):
    probs = np.random.default_rng(0).dirichlet(np.ones(len(states)), shape)
    marginal = FiniteMarginal(name, states, probs)
    marginal.time_axis = time_axis
    return marginal


class Independent(Result):
    """A result of independent marginals."""

    log_evidence = -12.5
    names = plan = mode = joint = None

    def __init__(self, marginals):
        self.marginals = {marginal.name: marginal for marginal in marginals}
        self.names = list(self.marginals)
        self.plan = Plan((Step(tuple(self.names), "on their own", True),), 10, 80)

    def marginal(self, key):
        if key not in self.marginals:
            raise ModelError(f"No variable {key!r}.")
        return self.marginals[key]

    def sample(self, n, rng):
        draws = {k: rng.normal(m.mean, m.sd, (n, *m.mean.shape)) for k, m in self.marginals.items()}
        return Values(self.names, draws.__getitem__)


def independent(*marginals):
    """A posterior of independent marginals."""
    return Posterior(Independent(marginals))
