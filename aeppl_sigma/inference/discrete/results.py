"""From the probabilities and indices of a graph variable's states to what users are given."""

from aeppl_sigma.graph import GraphVariable
from aeppl_sigma.inference.marginal import FiniteMarginal, Marginal, read_only, state_values

import numpy as np


class _ParticleMarginal(Marginal):
    """A continuous variable's weighted particles. The error that they leave is not known."""

    def __init__(self, variable: GraphVariable, probs: np.ndarray) -> None:
        events = len(variable.event_shape)
        self.name = variable.name
        values = np.moveaxis(np.asarray(variable.particles), -1 - events, -1)
        weights = probs.reshape(*probs.shape[:-1], *[1] * events, variable.size)
        self._values, self._weights = map(read_only, np.broadcast_arrays(values, weights))
        self.mean = read_only((self._values * self._weights).sum(-1))
        deviations = self._values - np.asarray(self.mean)[..., None]
        self.sd = read_only(np.sqrt((self._weights * deviations**2).sum(-1)))
        self.mcse = read_only(np.full(np.shape(self.mean), np.nan)[()])

    def particles(self) -> tuple[np.ndarray, np.ndarray]:
        return self._values, self._weights

    def _quantiles(self, levels: np.ndarray) -> np.ndarray:
        order = np.argsort(self._values, -1)
        below = np.cumsum(np.take_along_axis(self._weights, order, -1), -1)
        ranks = [((below < level * below[..., -1:]) | (below == 0)).sum(-1) for level in levels]
        chosen = np.take_along_axis(order, np.stack(ranks, -1), -1)
        return np.moveaxis(np.take_along_axis(self._values, chosen, -1), -1, 0)


def marginal_of(variable: GraphVariable, probs: np.ndarray) -> Marginal:
    """The marginal with these `probs`: any leading axes, the batch shape, and the states."""
    if variable.particles is None:
        return FiniteMarginal(variable.name, variable.states, read_only(probs))
    return _ParticleMarginal(variable, probs)


def values_of(variable: GraphVariable, states: np.ndarray) -> np.ndarray:
    """The values at these indices, whose last axes are the batch shape.

    They are particles, or labels that are numbers. For other labels they are the indices
    themselves, which is also what a marginal's `mean` averages.
    """
    if variable.particles is not None:
        shared = variable.particles.ndim == 1 + len(variable.event_shape)
        entries = () if shared else np.indices(variable.batch_shape, sparse=True)
        return variable.particles[(*entries, states)]
    if isinstance(variable.states, range):
        return states.copy()[()]
    return state_values(variable.states)[states]
