"""Families that shift and stretch a standard shape."""

import math
from abc import abstractmethod
from typing import Any

from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.errors import ModelError
from aeppl_sigma.model.laws.base import Check
from aeppl_sigma.model.laws.exponential import ExponentialFamily, Parts
from aeppl_sigma.model.laws.family import NONNEGATIVE, POSITIVE, REAL, Conjugacy, Family
from aeppl_sigma.model.laws.gammas import log_beta_cdf, log_rising
from aeppl_sigma.model.laws.patterns import is_scalar, log_argument
from aeppl_sigma.model.laws.special import (
    LOG_2,
    LOG_ROOT_2PI,
    log0,
    log_normal_cdf,
    log_sigmoid,
    log_subtract,
    precision,
)

import aesara.tensor as at
import numpy as np
from aesara.tensor.var import TensorVariable as Tensor

LOG_PI = math.log(math.pi)


class LocationScale(Family):
    """The law of ``location + scale * z``. Any parameters before those two shape z."""

    domains = {"location": REAL, "scale": POSITIVE}
    log_constant = 0.0
    standard_moments = (0.0, 1.0)

    @abstractmethod
    def _kernel(self, z: Tensor, *shape: Any, **_: Any) -> Tensor:
        """The part of z's log density that depends on z."""

    def _log_constant(self, *shape: Any, **_: Any) -> Any:
        return self.log_constant

    def _standard_cdf(self, z: Tensor, *shape: Any, **_: Any) -> Tensor:
        raise NotImplementedError

    def _standard_tail(self, z: Tensor, upper: bool, *shape: Any, **_: Any) -> Any:
        return self._standard_cdf(-z if upper else z, *shape)

    def _log_density(self, x: Tensor, *params: Any) -> Tensor:
        *shape, location, scale = params
        # The scale seldom varies from cell to cell: a reciprocal spares each a division.
        z = (x if is_scalar(location, 0) else x - location) * at.reciprocal(scale)
        log_scale = log_argument(self.params[-1])
        log_scale = at.log(scale) if log_scale is None else log_scale
        return self._kernel(z, *shape) + (self._log_constant(*shape) - log_scale)

    def _log_tail(self, x: Tensor, upper: bool, *params: Any) -> Tensor:
        *shape, location, scale = params
        return self._standard_tail((x - location) / scale, upper, *shape)

    def _standard_moments(self, *shape: Any, **_: Any) -> tuple[Any, Any]:
        return self.standard_moments

    def _moments(self, *params: Any) -> tuple[Any, Any]:
        *shape, location, scale = params
        mean, variance = self._standard_moments(*shape)
        return location + scale * mean, at.square(scale) * variance

    def _guess(self, *params: Any) -> tuple[Any, Any]:
        return params[-2], params[-1]


class Normal(LocationScale, ExponentialFamily):
    op = at.random.normal
    name, standard_names = "normal", ("loc", "scale")
    domains = {"mean": REAL, "sd": POSITIVE}
    log_constant = -LOG_ROOT_2PI
    conjugacy = Conjugacy("gamma", 1, -0.5)

    def _kernel(self, z: Tensor) -> Tensor:
        return -0.5 * at.square(z)

    def _standard_cdf(self, z: Tensor) -> Tensor:
        return log_normal_cdf(z)

    def checks(self) -> list[Check]:
        mean, sd = self.params
        demands = [
            (REAL.test(mean), "the mean must be finite", False),
            (NONNEGATIVE.test(sd), "the sd must be positive and finite", False),
            (POSITIVE.test(sd), "the sd must be positive and finite", True),
        ]
        return [Check(*demand) for demand in demands if demand[0] is not None]

    def likelihood(self, value: Tensor) -> tuple[Any, ...]:
        mean, sd = self.params
        return 0.5, self._kernel((value - mean) / sd)

    def natural(self) -> Parts:
        mean, sd = self.params
        return self.match_moments(mean, sd * abs(sd))

    @classmethod
    def from_natural(cls, linear: Tensor, quadratic: Tensor) -> "Normal":
        variance = -0.5 / quadratic
        return cls(linear * variance, at.sqrt(variance))

    @classmethod
    def statistics(cls, x: Tensor) -> Parts:
        return x, at.square(x)

    @classmethod
    def match_moments(cls, mean: Tensor, variance: Tensor) -> Parts:
        return mean / variance, -0.5 / variance


class Noiseless(Normal):
    """A function of other variables, as a normal whose sd is zero. Only closed forms take it."""

    def checks(self) -> list[Check]:
        return []

    def log_density(self, value: Any) -> Tensor:
        raise ModelError(
            "An observed variable combines several draws, so it has a density only once its normal "
            "latents are integrated out in closed form. `Lattice`, `Loopy` and `factor_graph` use "
            "no closed forms: use `Auto` or `Exact`, or add noise to it."
        )


class Laplace(LocationScale):
    op = at.random.laplace
    log_constant = -LOG_2
    standard_moments = (0.0, 2.0)

    def _kernel(self, z: Tensor) -> Tensor:
        return -abs(z)

    def _standard_cdf(self, z: Tensor) -> Tensor:
        right = at.log1p(-0.5 * at.exp(-at.switch(z < 0, 0, z)))
        return at.switch(z < 0, z - LOG_2, right)


class Logistic(LocationScale):
    op = at.random.logistic
    standard_moments = (0.0, math.pi**2 / 3)

    def _kernel(self, z: Tensor) -> Tensor:
        return z - 2 * at.softplus(z)

    def _standard_cdf(self, z: Tensor) -> Tensor:
        return log_sigmoid(z)


class Gumbel(LocationScale):
    op = at.random.gumbel
    standard_moments = (np.euler_gamma, math.pi**2 / 6)

    def _kernel(self, z: Tensor) -> Tensor:
        return -z - at.exp(-z)

    def _standard_tail(self, z: Tensor, upper: bool) -> Tensor:
        log_cdf = -at.exp(-z)
        return at.switch(z > 40, -z, log_subtract(0, log_cdf)) if upper else log_cdf


class Cauchy(LocationScale):
    op = at.random.cauchy
    log_constant = -LOG_PI
    standard_moments = (np.nan, np.nan)

    def _kernel(self, z: Tensor) -> Tensor:
        return -at.log1p(at.square(z))

    def _standard_cdf(self, z: Tensor) -> Tensor:
        return at.log(at.arctan2(as_float(1), -z)) - LOG_PI


class StudentT(LocationScale):
    op = at.random.t
    domains = {"degrees of freedom": POSITIVE, **LocationScale.domains}

    def _kernel(self, z: Tensor, df: Tensor) -> Tensor:
        return (-0.5 * (df + 1)) * at.log1p(at.square(z) * at.reciprocal(df))

    def _log_constant(self, df: Tensor) -> Tensor:
        return log_rising(df / 2, 0.5) - 0.5 * (at.log(df) + LOG_PI)

    def _standard_cdf(self, z: Tensor, df: Tensor) -> Tensor:
        # The beta form has no derivative at the centre, where the function is a straight line.
        central = abs(z) < float(precision().eps) ** 0.25
        line = at.log(0.5 + at.switch(central, z, 0) * at.exp(self._log_constant(df)))
        ratio = at.square(at.switch(central, 1, z)) / df
        tail = log_beta_cdf(df / 2, as_float(0.5), 1 / (1 + ratio), -at.log1p(ratio)) - LOG_2
        return at.switch(central, line, at.switch(z < 0, tail, log_subtract(0, tail)))

    def _standard_moments(self, df: Tensor) -> tuple[Any, Any]:
        heavy = at.switch(df > 1, np.inf, np.nan)
        return at.switch(df > 1, 0, np.nan), at.switch(df > 2, df / (df - 2), heavy)


SYMMETRIC = (Normal, Laplace, Logistic, Cauchy, StudentT)


class Half(LocationScale):
    """A standard shape on the positive numbers."""

    def _bounds(self, *params: Any) -> tuple[Any, Any]:
        return params[-2], None

    def _guess(self, *params: Any) -> tuple[Any, Any]:
        return at.log(params[-1]), 1.5


class HalfNormal(Half):
    op = at.random.halfnormal
    log_constant = LOG_2 - LOG_ROOT_2PI
    standard_moments = (math.sqrt(2 / math.pi), 1 - 2 / math.pi)
    _kernel = Normal._kernel

    def _standard_tail(self, z: Tensor, upper: bool) -> Tensor:
        return LOG_2 + log_normal_cdf(-z) if upper else log0(at.erf(z * math.sqrt(0.5)))


class HalfCauchy(Half):
    op = at.random.halfcauchy
    log_constant = LOG_2 - LOG_PI
    standard_moments = (np.inf, np.inf)
    _kernel = Cauchy._kernel

    def _standard_tail(self, z: Tensor, upper: bool) -> Tensor:
        return log0(at.arctan(1 / z if upper else z)) + self.log_constant


class TruncatedExponential(LocationScale):
    op = at.random.truncexpon
    domains = {"cut-off": POSITIVE, **LocationScale.domains}

    def _kernel(self, z: Tensor, cut: Tensor) -> Tensor:
        return -z

    def _log_constant(self, cut: Tensor) -> Tensor:
        return -log_subtract(0, -cut)

    def _standard_tail(self, z: Tensor, upper: bool, cut: Tensor) -> Any:
        return (log_subtract(-z, -cut) if upper else log_subtract(0, -z)) + self._log_constant(cut)

    def _standard_moments(self, cut: Tensor) -> tuple[Any, Any]:
        mean, variance = 1 - cut / at.expm1(cut), 1 - at.square(0.5 * cut / at.sinh(0.5 * cut))
        flat = cut < 1e-3  # where those differences cancel, and their series are exact
        return (
            at.switch(flat, cut / 2 - cut**2 / 12 + cut**4 / 720, mean),
            at.switch(flat, cut**2 / 12 - cut**4 / 240, variance),
        )

    def _bounds(self, cut: Any, location: Any, scale: Any) -> tuple[Any, Any]:
        return location, location + scale * cut

    def _guess(self, cut: Any, location: Any, scale: Any) -> tuple[Any, Any]:
        return -at.log1p(cut), 1.8
