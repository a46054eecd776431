"""The truth by quadrature of SciPy's densities, for a few scalars and one plate of effects."""

import numpy as np
from scipy import special, stats

from benchmarks.calibration.language import Language, Problem
from benchmarks.calibration.truth import Answer
from benchmarks.harness import Unavailable

_LAWS = {
    "normal": stats.norm,
    "bernoulli": stats.bernoulli,
    "binomial": stats.binom,
    "gamma": lambda shape, rate: stats.gamma(shape, scale=1 / rate),
    "halfnormal": stats.halfnorm,
    "lognormal": lambda mean, sd: stats.lognorm(sd, scale=np.exp(mean)),
    "uniform": lambda low, high: stats.uniform(low, high - low),
}
_ROWS = 2048
_ACCURACY = 1e-4


def _law(name, parameters):
    return (_LAWS.get(name) or getattr(stats, name))(*parameters)


class _Integrand(Language):
    """The model at some nodes of the unit cube, on the axes (node, value of an effect, datum).

    Each side of the cube is stretched over a latent's range in the `box`, with a `margin` where
    the support allows. The i-th datum may depend on the i-th effect only.
    """

    xp = np

    def __init__(self, problem, nodes, margin, resolution):
        self.box, self.nodes, self.margin = problem.box, iter(nodes), margin
        self.standard = np.linspace(-7, 7, 2 * resolution)[:, None]
        self.values, self.prior, self.likelihood = [], 0.0, 0.0
        problem.model(self)

    def latent(self, name, law, *parameters, size=None):
        law, (low, high) = _law(law, parameters), self.box[name]
        margin = self.margin * (high - low)
        low, high = np.clip([low - margin, high + margin], *law.support())
        value = low + (high - low) * next(self.nodes)[:, None, None]
        self.prior = self.prior + law.logpdf(value) + np.log(high - low)
        self.values.append(value)
        return value

    def effects(self, name, loc, scale, size):
        self.likelihood = special.log_softmax(-(self.standard**2) / 2)
        self.values.append(loc + scale * self.standard)
        return self.values[-1]

    def observe(self, law, *parameters, data, unit=None):
        law = _law(law, parameters)
        score = law.logpmf if hasattr(law.dist, "pmf") else law.logpdf
        self.likelihood = self.likelihood + score(data)

    def sums(self):
        """For each node, the log density and the first two moments of each entry."""
        marginal = special.logsumexp(self.likelihood, 1, keepdims=True)
        with np.errstate(invalid="ignore"):
            weights = np.nan_to_num(np.exp(self.likelihood - marginal))
        moments = [
            np.hstack([(x**p * (weights if x.shape[1] > 1 else 1)).sum(1) for x in self.values])
            for p in (1, 2)
        ]
        return self.prior.ravel() + marginal.sum((1, 2)), *moments


def _rule(problem: Problem, resolution: int, margin: float) -> tuple[np.ndarray, np.ndarray, float]:
    """The means, sds and log evidence by a product of Gauss-Legendre rules."""
    roots, weights = special.roots_sh_legendre(resolution)
    index = np.indices([resolution] * len(problem.box)).reshape(len(problem.box), -1)
    chunks = np.array_split(roots[index], -(-index.shape[1] // _ROWS), axis=1)
    parts = [_Integrand(problem, chunk, margin, resolution).sums() for chunk in chunks]
    levels, first, second = map(np.concatenate, zip(*parts))
    levels += np.log(weights)[index].sum(0)
    shares = special.softmax(levels)
    mean = shares @ first
    return mean, np.sqrt(shares @ second - mean**2), special.logsumexp(levels)


def integrate(problem: Problem) -> Answer:
    """The error is what a finer rule over a wider box changes."""
    for resolution in (48, 96, 192, 384, 768):
        rough_mean, _, rough_evidence = _rule(problem, resolution, 0)
        mean, sd, evidence = _rule(problem, 3 * resolution // 2, 0.1)
        errors = abs(mean - rough_mean), abs(evidence - rough_evidence)
        if max(*errors[0] / sd, errors[1]) < _ACCURACY:
            return Answer(mean, errors[0], sd, evidence, errors[1])
    raise Unavailable("the quadrature does not settle")
