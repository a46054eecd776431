"""The loops and random numbers of chains, which run on NumPy or within a device's program."""

from collections.abc import Callable
from typing import Any

from aeppl_sigma.inference.density.backends import Backend, Host

import numpy as np


class Loops:
    """Within a program, counts and conditions are its values, and no cause to compile anew."""

    def __init__(self, rng: Any, backend: Backend | None = None) -> None:
        self.backend = backend or Host()
        self.xp, self.normal, self.uniform = self.backend.xp, rng.standard_normal, rng.random

    def exponential(self, shape: Any) -> Any:
        return -self.xp.log1p(-self.uniform(shape))

    def repeat(self, count: Any, step: Callable[[Any, Any], Any], state: Any) -> Any:
        """`state` after ``step(i, state)`` for each i below `count`."""
        start, loop = (np.int64(0) if self.backend.traced else 0, state), self.backend.loop_while
        return loop(lambda carry: carry[0] < count, lambda c: (c[0] + 1, step(*c)), start)[1]

    def only_if(self, condition: Any, change: Callable[[Any], Any], state: Any) -> Any:
        """``change(state) if condition else state``."""
        return self.repeat(condition, lambda _, old: change(old), state)

    def rows(self, wanted: Any) -> Any:
        """An index of the `wanted` rows, and perhaps of others."""
        return slice(None) if self.backend.traced else np.flatnonzero(wanted)
