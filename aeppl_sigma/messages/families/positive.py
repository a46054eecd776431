"""The families over positive numbers and over the simplex."""

from aeppl_sigma.backend.graphs import as_float, sum_of_others
from aeppl_sigma.messages.families.base import Family, Tensor, is_finite, stack, weighted_moments

import aesara.tensor as at
import numpy as np

_LARGE = 1000  # from here on, two terms of Stirling's series are enough


def _log_power(exponent: Tensor, x: Tensor) -> Tensor:
    """``exponent * log(x)``, with 0 to the power 0 being 1 and ``-inf`` for a negative `x`."""
    at_zero = at.switch(at.eq(exponent, 0), as_float(0), -at.sgn(exponent) * as_float(np.inf))
    inside = exponent * at.log(at.switch(x > 0, x, as_float(1)))
    return at.switch(x > 0, inside, at.switch(at.eq(x, 0), at_zero, as_float(-np.inf)))


def _of_log(shape: Tensor, x: Tensor) -> Tensor:
    """The log density of ``log(x)`` for a standard gamma x, which holds for huge shapes."""
    ratio = at.log(x / shape)
    peak = 0.5 * at.log(shape / (2 * np.pi)) - (1 / 12) / shape
    direct = shape * at.log(x) - x - at.gammaln(shape)
    return at.switch(shape > _LARGE, shape * (ratio - at.expm1(ratio)) + peak, direct)


def _inside(draws: np.ndarray, like: np.ndarray, upper: float) -> np.ndarray:
    """Draws that rounded onto a bound, where the density is 0 or infinite, moved just inside."""
    limits = np.finfo(like.dtype)
    return np.clip(draws, limits.tiny, upper * (1 - limits.epsneg)).astype(like.dtype)


class Gamma(Family):
    """``eta = (shape - 1, -rate)`` for the statistics ``(log x, x)``."""

    name, parameter_names, parameter_ndims = "gamma", ("shape", "rate"), (0, 0)

    def event_size(self, size: int | None) -> int:
        return int(size in (2, None))

    def natural(self, *parameters: Tensor) -> Tensor:
        shape, rate = parameters
        return stack(shape - 1, -rate)

    def parameters(self, eta: Tensor) -> tuple[Tensor, Tensor]:
        return eta[..., 0] + 1, -eta[..., 1]

    def is_proper(self, eta: Tensor) -> Tensor:
        shape, rate = self.parameters(eta)
        return (shape > 0) & (rate > 0) & is_finite(shape + rate)

    def log_normalizer(self, eta: Tensor) -> Tensor:
        shape, rate = self.parameters(eta)
        return at.gammaln(shape) - shape * at.log(rate)

    def statistics(self, x: Tensor, size: int | None = None) -> Tensor:
        return stack(at.log(x[..., 0]), x[..., 0])

    def log_density(self, eta: Tensor, x: Tensor) -> Tensor:
        x, (shape, rate) = x[..., 0], self.parameters(eta)
        direct = _log_power(eta[..., 0], x) + eta[..., 1] * x - self.log_normalizer(eta)
        large = (shape > _LARGE) & (x > 0)
        x = at.switch(large, x, 1)
        return at.switch(large, _of_log(shape, rate * x) - at.log(x), direct)

    def moments(self, eta: Tensor) -> tuple[Tensor, Tensor]:
        shape, rate = (value[..., None] for value in self.parameters(eta))
        return shape / rate, shape / at.square(rate)

    def match(self, x: Tensor, weight: Tensor, size: int | None = None) -> Tensor:
        mean, variance = (moment[..., 0] for moment in weighted_moments(x, weight))
        return self.natural(at.square(mean) / variance, mean / variance)

    def draw(self, rng: np.random.Generator, n: int, *parameters: np.ndarray) -> np.ndarray:
        shape, rate = parameters
        return _inside(rng.gamma(shape, 1 / rate, (n, *shape.shape)), shape, np.inf)[..., None]


class Dirichlet(Family):
    """``eta = alpha - 1`` for the statistics ``log x``."""

    name, parameter_names, parameter_ndims = "dirichlet", ("alpha",), (1,)

    def event_size(self, size: int | None) -> int | None:
        return size

    def natural(self, *parameters: Tensor) -> Tensor:
        return parameters[0] - 1

    def parameters(self, eta: Tensor) -> tuple[Tensor]:
        return (eta + 1,)

    def is_proper(self, eta: Tensor) -> Tensor:
        return at.all((eta > -1) & is_finite(eta), -1)

    def log_normalizer(self, eta: Tensor) -> Tensor:
        return at.gammaln(eta + 1).sum(-1) - at.gammaln((eta + 1).sum(-1))

    def statistics(self, x: Tensor, size: int | None = None) -> Tensor:
        return at.log(x)

    def log_density(self, eta: Tensor, x: Tensor) -> Tensor:
        on_simplex = at.all(x >= 0, -1) & (at.abs(x.sum(-1) - 1) < 1e-6)
        value = _log_power(eta, x).sum(-1) - self.log_normalizer(eta)
        total = (eta + 1).sum(-1)
        large = (total > _LARGE) & at.all(x > 0, -1)
        x = at.switch(large[..., None], x, 1)
        parts = _of_log(eta + 1, total[..., None] * x) - at.log(x)
        value = at.switch(large, parts.sum(-1) - _of_log(total, total), value)
        return at.switch(on_simplex, value, as_float(-np.inf))

    def moments(self, eta: Tensor) -> tuple[Tensor, Tensor]:
        total = (eta + 1).sum(-1)[..., None]
        mean = (eta + 1) / total
        return mean, mean * (sum_of_others(eta + 1) / total) / (total + 1)

    def match(self, x: Tensor, weight: Tensor, size: int | None = None) -> Tensor:
        mean, variance = weighted_moments(x, weight)
        total = (mean * (1 - mean)).sum(-1) / variance.sum(-1) - 1
        return self.natural(mean * total[..., None])

    def draw(self, rng: np.random.Generator, n: int, *parameters: np.ndarray) -> np.ndarray:
        (alpha,) = parameters
        size = (n, *alpha.shape)
        # Gamma(a) is Gamma(a + 1) times U^(1/a). In logs, a small `alpha` cannot give 0/0.
        logs = np.log(rng.gamma(alpha + 1, size=size)) - rng.exponential(size=size) / alpha
        draws = np.exp(logs - logs.max(-1, keepdims=True))
        return _inside(draws / draws.sum(-1, keepdims=True), alpha, 1)


def _pair(x: Tensor) -> Tensor:
    return stack(x[..., 0], 1 - x[..., 0])


class Beta(Family):
    """``eta = (alpha - 1, beta - 1)`` for the statistics ``(log x, log(1 - x))``."""

    name, parameter_names, parameter_ndims = "beta", ("alpha", "beta"), (0, 0)
    _pairs = Dirichlet()

    def event_size(self, size: int | None) -> int:
        return int(size in (2, None))

    def natural(self, *parameters: Tensor) -> Tensor:
        return stack(*parameters) - 1

    def parameters(self, eta: Tensor) -> tuple[Tensor, Tensor]:
        return eta[..., 0] + 1, eta[..., 1] + 1

    def is_proper(self, eta: Tensor) -> Tensor:
        return self._pairs.is_proper(eta)

    def log_normalizer(self, eta: Tensor) -> Tensor:
        return self._pairs.log_normalizer(eta)

    def statistics(self, x: Tensor, size: int | None = None) -> Tensor:
        return stack(at.log(x[..., 0]), at.log1p(-x[..., 0]))

    def log_density(self, eta: Tensor, x: Tensor) -> Tensor:
        return self._pairs.log_density(eta, _pair(x))

    def moments(self, eta: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = self._pairs.moments(eta)
        return mean[..., :1], variance[..., :1]

    def match(self, x: Tensor, weight: Tensor, size: int | None = None) -> Tensor:
        return self._pairs.match(_pair(x), weight)

    def draw(self, rng: np.random.Generator, n: int, *parameters: np.ndarray) -> np.ndarray:
        return self._pairs.draw(rng, n, np.stack(parameters, -1))[..., :1]
