"""The families over finitely many states."""

from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.errors import MessageError
from aeppl_sigma.messages.families.base import Family, Tensor, is_finite, weighted_moments
from aeppl_sigma.messages.weights import log_of
from aeppl_sigma.ops import log_contract

import aesara.tensor as at
import numpy as np


def _count(size: int | None) -> int:
    if size is None:
        raise MessageError("Expected the number of a categorical's states, got None.")
    return size


class Categorical(Family):
    """The states 0, ..., P - 1. `eta` holds log probabilities, up to a constant."""

    name, parameter_names, parameter_ndims = "categorical", ("p",), (1,)

    def event_size(self, size: int | None) -> int:
        return min(_count(size), 1)

    def states(self, size: int | None) -> range:
        return range(_count(size))

    def natural(self, *parameters: Tensor) -> Tensor:
        return log_of(*parameters)

    def parameters(self, eta: Tensor) -> tuple[Tensor]:
        return (at.exp(eta - self.log_normalizer(eta)[..., None]),)

    def is_proper(self, eta: Tensor) -> Tensor:
        return is_finite(self.log_normalizer(eta))

    def log_normalizer(self, eta: Tensor) -> Tensor:
        return log_contract([eta], (eta.ndim - 1,))

    def statistics(self, x: Tensor, size: int | None = None) -> Tensor:
        return as_float(at.eq(x, as_float(self.states(size))))

    def log_density(self, eta: Tensor, x: Tensor) -> Tensor:
        chosen = at.switch(self.statistics(x, eta.type.shape[-1]), eta, as_float(-np.inf))
        return self.log_normalizer(chosen) - self.log_normalizer(eta)

    def moments(self, eta: Tensor) -> tuple[Tensor, Tensor]:
        states = as_float(self.states(eta.type.shape[-1]))
        return weighted_moments(states[:, None], *self.parameters(eta))

    def match(self, x: Tensor, weight: Tensor, size: int | None = None) -> Tensor:
        return self.natural((weight[..., None] * self.statistics(x, size)).sum(-2))

    def draw(self, rng: np.random.Generator, n: int, *parameters: np.ndarray) -> np.ndarray:
        below = np.cumsum(parameters[0], -1)
        levels = rng.random((n, *below.shape[:-1], 1)) * below[..., -1:]
        draws = np.zeros(levels.shape, np.int64)
        for state in range(below.shape[-1] - 1):
            draws += levels >= below[..., state, None]
        return draws


class Bernoulli(Family):
    """The states 0 and 1. `eta` is the log odds of 1."""

    name, parameter_names, parameter_ndims = "bernoulli", ("p",), (0,)

    def event_size(self, size: int | None) -> int:
        return int(size in (1, None))

    def states(self, size: int | None) -> range:
        return range(2)

    def natural(self, *parameters: Tensor) -> Tensor:
        (p,) = parameters
        return (log_of(p) - log_of(1 - p))[..., None]

    def parameters(self, eta: Tensor) -> tuple[Tensor]:
        return (at.sigmoid(eta[..., 0]),)

    def is_proper(self, eta: Tensor) -> Tensor:
        return at.le(eta[..., 0], np.inf)

    def log_normalizer(self, eta: Tensor) -> Tensor:
        return at.softplus(eta[..., 0])

    def statistics(self, x: Tensor, size: int | None = None) -> Tensor:
        return as_float(x)

    def log_density(self, eta: Tensor, x: Tensor) -> Tensor:
        eta, x = eta[..., 0], x[..., 0]
        value = -at.softplus(at.switch(at.eq(x, 1), -eta, eta))
        return at.switch(at.eq(x, 0) | at.eq(x, 1), value, as_float(-np.inf))

    def moments(self, eta: Tensor) -> tuple[Tensor, Tensor]:
        return at.sigmoid(eta), at.sigmoid(eta) * at.sigmoid(-eta)

    def match(self, x: Tensor, weight: Tensor, size: int | None = None) -> Tensor:
        logits = Categorical().match(x, weight, 2)
        return logits[..., 1:] - logits[..., :1]

    def draw(self, rng: np.random.Generator, n: int, *parameters: np.ndarray) -> np.ndarray:
        (p,) = parameters
        return (rng.random((n, *p.shape)) < p).astype(np.int64)[..., None]
