"""The arguments of the methods that sweep until no link is new, and the record of one run."""

import numbers
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from aeppl_sigma.inference.density.planner import Planning
from aeppl_sigma.inference.method import Method, is_positive, require

import numpy as np


class Sweeps(NamedTuple):
    """How a run went. `failure` says why it is no answer, if it is none."""

    residuals: np.ndarray
    epsilon: float
    converged: bool
    failure: str | None = None


@dataclass(frozen=True)
class Sweeping(Method):
    """A method with the arguments that `Loopy` documents."""

    damping: float = 0.5
    epsilon: float = 1e-6
    sweeps: int | None = None

    takes_families = True

    def __post_init__(self) -> None:
        super().__post_init__()
        holds = isinstance(self.damping, numbers.Real) and 0 <= self.damping < 1
        require(holds, "damping", "in [0, 1)", self.damping)
        require(is_positive(self.epsilon), "epsilon", "positive", self.epsilon)
        count = isinstance(self.sweeps, numbers.Integral) and self.sweeps >= 0
        require(self.sweeps is None or count, "sweeps", "a whole number", self.sweeps)

    @cached_property
    def planning(self) -> Planning:
        return Planning(self.memory, "local", closed_forms=False)
