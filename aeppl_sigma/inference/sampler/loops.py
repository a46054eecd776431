"""The loops and random numbers of chains, so that one text serves NumPy and a JAX trace."""

from collections.abc import Callable
from typing import Any

from aeppl_sigma.ops import compile_graph

import numpy as np


class Loops:
    """Runs step by step on NumPy arrays. `device.TracedLoops` has the same methods."""

    xp: Any = np
    compile: Any = staticmethod(compile_graph)

    def __init__(self, rng: np.random.Generator) -> None:
        self.normal: Any = rng.standard_normal
        self.uniform: Any = rng.random

    def exponential(self, shape: Any) -> Any:
        return -self.xp.log(self.uniform(shape))

    def repeat(self, count: Any, step: Callable[[Any, Any], Any], state: Any) -> Any:
        """`state` after ``step(i, state)`` for each i below `count`."""
        for i in range(int(count)):
            state = step(i, state)
        return state

    def only_if(self, condition: Any, change: Callable[[Any], Any], state: Any) -> Any:
        """``change(state) if condition else state``."""
        return change(state) if condition else state

    def rows(self, wanted: Any) -> Any:
        """An index of the `wanted` rows, and perhaps of others."""
        return np.flatnonzero(wanted)
