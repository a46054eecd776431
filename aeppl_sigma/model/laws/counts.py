"""Families on the whole numbers."""

from typing import Any

from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.model.laws.base import Check
from aeppl_sigma.model.laws.family import (
    ABOVE_ONE,
    CHANCE,
    COUNT,
    FAMILIES,
    NONNEGATIVE,
    POSITIVE,
    PROBABILITY,
    WHOLE,
    Family,
)
from aeppl_sigma.model.laws.patterns import log_argument, log_odds
from aeppl_sigma.model.laws.special import (
    all_of,
    log0,
    log_beta_cdf,
    log_choose,
    log_gamma_tail,
    log_rising,
    log_subtract,
    or_impossible,
    xlog1my,
    xlogy,
)

import aesara.tensor as at
import numpy as np
from aesara.tensor.var import TensorVariable as Tensor


class Bernoulli(Family):
    op = at.random.bernoulli
    domains = {"probability": PROBABILITY}

    def _bounds(self, p: Tensor) -> tuple[Any, Any]:
        return 0, 1

    def log_density(self, value: Tensor) -> Tensor:
        return self._log_density(as_float(value), *self.params)

    def _log_density(self, x: Tensor, p: Tensor) -> Tensor:
        inside = at.eq(x, 0) | at.eq(x, 1)
        odds = log_odds(p)
        if odds is not None:
            return or_impossible(-at.softplus(at.switch(x > 0, -1, 1) * odds), inside)
        valid = all_of([inside, PROBABILITY.test(p)])
        return log0(at.switch(valid, at.switch(x > 0, p, 1 - p), 0))

    def _log_tail(self, x: Tensor, upper: bool, p: Tensor) -> Tensor:
        return log0(p if upper else 1 - p)

    def _moments(self, p: Tensor) -> tuple[Any, Any]:
        return p, p * (1 - p)

    def _draw(self, rng: np.random.Generator, shape: tuple[int, ...], p: np.ndarray) -> Any:
        return rng.binomial(1, p, shape)


class Binomial(Family):
    op = at.random.binomial
    domains = {"number of trials": COUNT, "probability": PROBABILITY}

    def _bounds(self, n: Tensor, p: Tensor) -> tuple[Any, Any]:
        return 0, n

    def log_density(self, value: Tensor) -> Tensor:
        odds = log_odds(self.params[1])
        if odds is None:
            return super().log_density(value)
        n, p = self._guarded[1]
        inside, k = self._enclose(value, n, p)
        # In terms of the less likely outcome, so that infinite odds meet no 0 * inf.
        rare, against = at.switch(odds < 0, k, n - k), at.switch(odds < 0, odds, -odds)
        counted = at.switch(rare > 0, rare * against, 0)
        log_density = counted - n * at.softplus(against) + log_choose(n, k)
        return or_impossible(log_density, inside, COUNT.test(self.params[0]))

    def _log_density(self, k: Tensor, n: Tensor, p: Tensor) -> Tensor:
        return xlogy(k, p) + xlog1my(n - k, p) + log_choose(n, k)

    def _log_tail(self, k: Tensor, upper: bool, n: Tensor, p: Tensor) -> Tensor:
        rest = at.maximum(n - k, 1)
        return log_beta_cdf(k + 1, rest, p) if upper else log_beta_cdf(rest, k + 1, 1 - p)

    def _moments(self, n: Tensor, p: Tensor) -> tuple[Any, Any]:
        return n * p, n * p * (1 - p)


class BetaBinomial(Family):
    op = at.random.betabinom
    domains = {"number of trials": COUNT, "alpha": POSITIVE, "beta": POSITIVE}

    def _bounds(self, n: Tensor, a: Tensor, b: Tensor) -> tuple[Any, Any]:
        return 0, n

    def _log_density(self, k: Tensor, n: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return log_rising(a, k) + log_rising(b, n - k) - log_rising(a + b, n) + log_choose(n, k)

    def _moments(self, n: Tensor, a: Tensor, b: Tensor) -> tuple[Any, Any]:
        p = a / (a + b)
        return n * p, n * p * (1 - p) * (a + b + n) / (a + b + 1)


class Poisson(Family):
    op = at.random.poisson
    domains = {"rate": NONNEGATIVE}

    def _bounds(self, rate: Tensor) -> tuple[Any, Any]:
        return 0, None

    def log_density(self, value: Tensor) -> Tensor:
        (rate,) = self.params
        log_rate = log_argument(rate)
        if log_rate is None:
            return super().log_density(value)
        inside, k = self._enclose(value, rate)
        counted = at.switch(k > 0, k * log_rate, 0)  # the log rate may be -inf
        return or_impossible(counted - rate - at.gammaln(k + 1), inside)

    def _log_density(self, k: Tensor, rate: Tensor) -> Tensor:
        return xlogy(k, rate) - rate - at.gammaln(k + 1)

    def _log_tail(self, k: Tensor, upper: bool, rate: Tensor) -> Tensor:
        return log_gamma_tail(k + 1, rate, not upper)

    def _moments(self, rate: Tensor) -> tuple[Any, Any]:
        return rate, rate


class NegativeBinomial(Family):
    op = at.random.nbinom
    domains = {"number of successes": POSITIVE, "probability": CHANCE}

    def _bounds(self, n: Tensor, p: Tensor) -> tuple[Any, Any]:
        return 0, None

    def _log_density(self, k: Tensor, n: Tensor, p: Tensor) -> Tensor:
        return n * at.log(p) + xlog1my(k, p) + (log_rising(n, k) - at.gammaln(k + 1))

    def _log_tail(self, k: Tensor, upper: bool, n: Tensor, p: Tensor) -> Tensor:
        return log_beta_cdf(k + 1, n, 1 - p) if upper else log_beta_cdf(n, k + 1, p)

    def _moments(self, n: Tensor, p: Tensor) -> tuple[Any, Any]:
        return n * (1 - p) / p, n * (1 - p) / at.square(p)


class Geometric(Family):
    op = at.random.geometric
    domains = {"probability": CHANCE}

    def _bounds(self, p: Tensor) -> tuple[Any, Any]:
        return 1, None

    def _log_density(self, k: Tensor, p: Tensor) -> Tensor:
        return at.log(p) + xlog1my(k - 1, p)

    def _log_tail(self, k: Tensor, upper: bool, p: Tensor) -> Tensor:
        return xlog1my(k, p) if upper else log_subtract(0, xlog1my(k, p))

    def _moments(self, p: Tensor) -> tuple[Any, Any]:
        return 1 / p, (1 - p) / at.square(p)


class Hypergeometric(Family):
    op = at.random.hypergeometric
    domains = {"number of good items": COUNT, "number of bad items": COUNT, "sample size": COUNT}

    def _relations(self, good: Tensor, bad: Tensor, n: Tensor) -> list[Check]:
        return [Check(n <= good + bad, "the sample cannot exceed the population")]

    def _bounds(self, good: Tensor, bad: Tensor, n: Tensor) -> tuple[Any, Any]:
        return at.maximum(n - bad, 0), at.minimum(good, n)

    def _log_density(self, k: Tensor, good: Tensor, bad: Tensor, n: Tensor) -> Tensor:
        return log_choose(good, k) + log_choose(bad, n - k) - log_choose(good + bad, n)

    def _moments(self, good: Tensor, bad: Tensor, n: Tensor) -> tuple[Any, Any]:
        total = at.maximum(good + bad, 1)
        mean = n * good / total
        return mean, mean * bad / total * (total - n) / at.maximum(total - 1, 1)


class Integers(Family):
    """Uniform on `low`, ..., `high` - 1."""

    op = at.random.integers
    domains = {"lower bound": WHOLE, "upper bound": WHOLE}

    def _relations(self, low: Tensor, high: Tensor) -> list[Check]:
        return [Check(low < high, "the lower bound must be below the upper bound")]

    def _bounds(self, low: Tensor, high: Tensor) -> tuple[Any, Any]:
        return low, high - 1

    def _log_density(self, k: Tensor, low: Tensor, high: Tensor) -> Tensor:
        return -log0(high - low)

    def _log_tail(self, k: Tensor, upper: bool, low: Tensor, high: Tensor) -> Tensor:
        return log0(high - 1 - k if upper else k + 1 - low) - log0(high - low)

    def _moments(self, low: Tensor, high: Tensor) -> tuple[Any, Any]:
        return (low + high - 1) / 2, (at.square(high - low) - 1) / 12


FAMILIES[type(at.random.randint)] = Integers


def _zeta_from(start: Any, s: Tensor) -> Tensor:
    """The sum of k ** -s from `start` on: twelve terms, and Euler-Maclaurin for the rest."""
    end = start + 12
    step = 1 / at.square(end)
    third = (s + 1) * (s + 2) * step * (1 / 720 - (s + 3) * (s + 4) * step / 30240)
    rest = end**-s * (end / (s - 1) + 0.5 + s / end * (1 / 12 - third))
    return at.add(rest, *((start + k) ** -s for k in range(12)))


class Zipf(Family):
    op = at.random.zipf
    domains = {"exponent": ABOVE_ONE}

    def _bounds(self, s: Tensor) -> tuple[Any, Any]:
        return 1, None

    def _log_density(self, k: Tensor, s: Tensor) -> Tensor:
        return -s * at.log(k) - at.log(_zeta_from(as_float(1), s))

    def _log_tail(self, k: Tensor, upper: bool, s: Tensor) -> Tensor:
        log_survival = log0(_zeta_from(k + 1, s) / _zeta_from(as_float(1), s))
        return log_survival if upper else log_subtract(0, log_survival)

    def _guess(self, s: Tensor) -> tuple[Any, Any]:
        return 1, 1 + 3 / (s - 1)
