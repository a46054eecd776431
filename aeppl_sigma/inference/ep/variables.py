"""The variables' side of the links: they multiply what the factors send, and divide it out again.

Here a batch of messages is an array of its natural parameters, ``(links, P)``.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

from aeppl_sigma.backend.graphs import float_dtype, placeholder
from aeppl_sigma.errors import ImpossibleEvidence
from aeppl_sigma.inference.density.loops import Compiled, arrays, choose, require, xp
from aeppl_sigma.messages import Message
from aeppl_sigma.messages.families import get_family
from aeppl_sigma.messages.message import natural_message
from aeppl_sigma.ops.loopy import without_own

import aesara.tensor as at
import numpy as np

VAGUE = 1e-12
"""The precision, as a share of the belief's, that makes a flat cavity proper."""


class Rules(NamedTuple):
    """The compiled functions of one family.

    Attributes
    ----------
    project
        From the mean and variance of a tilted law, and its cavity, to the factor's message.
    normalise
        From natural parameters to their log normaliser, which is NaN if they are improper.
    place
        From free coordinates and a cavity to the values, and the cavity's log weight there.
    statistics
        From values to their sufficient statistics.
    """

    project: Callable[..., Any]
    normalise: Callable[..., Any]
    place: Any
    statistics: Callable[..., Any]


@lru_cache(64)
def rules_of(name: str, size: int, dtype: str) -> Rules:
    """Those of the family with this `name` and `size` natural parameters."""
    family, eta = get_family(name), placeholder((None, size))
    compiled = partial(Compiled, dtype=float)
    normaliser = at.switch(family.is_proper(eta), family.log_normalizer(eta), np.nan)
    normalise = compiled([eta], [normaliser])
    x = placeholder((None, None, None, family.event_size(size)))
    statistics = compiled([x], [family.statistics(x, size)])
    if family.kind.discrete or max(family.kind.statistic_ndims) > 1:
        return Rules(np.subtract, normalise, None, statistics)
    mean, variance = (placeholder((None, family.event_size(size))) for _ in range(2))
    moments = (x if family.kind.event_ndim else x[:, 0] for x in (mean, variance))
    tilted = natural_message(name, family.flattened(family.kind.match_moments(*moments)))
    message = tilted + natural_message(name, eta) * -1
    free = placeholder((None, None, mean.type.shape[1] - family.kind.event_ndim))
    value, log_jacobian = family.law(eta).support().constrain(free)
    log_weight = (family.statistics(value) * eta).sum(-1) + log_jacobian.sum(-1)
    project = compiled([mean, variance, eta], [message.parameter])
    return Rules(project, normalise, compiled([free, eta], [value, log_weight]), statistics)


class Port(NamedTuple):
    """The `links` that one position of a batch of factors has to some `variables`."""

    variables: "Variables"
    links: slice

    @property
    def memory(self) -> np.ndarray:
        """What the factors have sent."""
        return self.variables.memory[self.links]

    @property
    def belief(self) -> np.ndarray:
        """The product of all messages."""
        return self.variables.beliefs[self.links]

    @property
    def cavity(self) -> np.ndarray:
        """What the factors hear: the belief without their own messages."""
        return without_own(xp, self.belief, self.memory)


class Variables(ABC):
    """Variables of one family, with `size` natural parameters, and all links to them.

    Attributes
    ----------
    memory, beliefs
        For each link: the factor's last message, and the belief about what it reads.
    log_partition
        The log integral of the product of all messages.
    """

    beliefs: Any = None
    log_partition: Any = None

    def __init__(self, name: str, family: str, size: int) -> None:
        self.name, self.family, self.size = name, get_family(family), size
        self.memory = np.zeros((0, size))
        self.read: list[Any] = []

    @property
    def rules(self) -> Rules:
        return rules_of(self.family.name, self.size, float_dtype())

    def message(self, eta: np.ndarray) -> Message:
        """Natural parameters as a message."""
        return natural_message(self.family.name, eta.copy())

    def link(self, read: Any) -> Port:
        """New links, for factors that `read` these entries, or these rows of a `Field`."""
        start = len(self.memory)
        self.memory = np.concatenate([self.memory, np.zeros((read.shape[0], self.size))])
        self.read.append(read)
        return Port(self, slice(start, len(self.memory)))

    def level(self, port: Port) -> float:
        """What `log_partition` and `weigh` leave out of the log messages, lest digits cancel."""
        return 0

    @abstractmethod
    def multiply(self) -> Any:
        """Find the `beliefs` for the `memory`. False, and no change, if one is improper."""

    @abstractmethod
    def made_proper(self, port: Port, whole: bool = False) -> np.ndarray:
        """The cavity or the `whole` belief, changed as little as makes it a distribution."""

    @abstractmethod
    def weigh(self, port: Port, cavity: np.ndarray, free: np.ndarray) -> list[np.ndarray]:
        """The values at `free` coordinates, and the log of `cavity` over the belief's integral."""

    @abstractmethod
    def in_units(self, change: np.ndarray) -> np.ndarray:
        """A `change` in natural parameters, as about what it does to the `beliefs` in their sds."""


class Plate(Variables):
    """`count` independent entries. `totals` holds the belief about each."""

    moving = "memory", "totals", "beliefs", "normalisers", "log_partition"

    def __init__(self, name: str, family: str, size: int, count: int) -> None:
        super().__init__(name, family, size)
        self.count, self.totals, self.normalisers = count, self.memory, np.full(count, np.nan)

    @cached_property
    def entries(self) -> np.ndarray:
        """That of each link, once all are made."""
        return np.concatenate([np.zeros(0, int), *self.read])

    def multiply(self) -> Any:
        totals = arrays.sum_at(self.count, self.entries, self.memory)
        if self.family.kind.discrete:
            normalisers = arrays.special.logsumexp(totals, 1)
        else:
            (normalisers,) = self.rules.normalise(totals)
        is_proper = ~(xp.isnan(normalisers) & ~xp.isnan(self.normalisers)).any()
        new, old = (totals, normalisers), (self.totals, self.normalisers)
        self.totals, self.normalisers = choose(is_proper, new, old)
        self.beliefs, self.log_partition = self.totals[self.entries], self.normalisers.sum()
        error = ImpossibleEvidence(f"The messages leave {self.name!r} no possible state.")
        require(self.log_partition != -np.inf, error)
        return is_proper

    def made_proper(self, port: Port, whole: bool = False) -> np.ndarray:
        # A flat gamma cavity lacks only a rate. Flat beta and Dirichlet ones are proper.
        rate = np.array([0, -VAGUE * VAGUE]) if self.family.name == "gamma" else 0
        return (port.belief if whole else port.cavity) + rate

    def weigh(self, port: Port, cavity: np.ndarray, free: np.ndarray) -> list[np.ndarray]:
        own = xp.nan_to_num(self.normalisers[self.entries[port.links]])
        if self.family.kind.discrete:
            return [free, cavity.T[free[:, 0, 0]] - own]
        value, log_weight = self.rules.place(free, cavity)
        return [value, log_weight - own]

    def in_units(self, change: np.ndarray) -> np.ndarray:
        if self.family.kind.discrete:
            probs = arrays.special.softmax(self.beliefs, axis=1)
            change = xp.nan_to_num(change, posinf=1, neginf=-1)
            return xp.sqrt(probs) * (change - (probs * change).sum(1, keepdims=True))
        sizes = abs(self.beliefs) + abs(change)
        return change / (sizes + 1e-3 * sizes.max(1, keepdims=True) + VAGUE)
