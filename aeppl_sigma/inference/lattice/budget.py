"""How much work a run may do. It counts cells and not seconds, so that a seed fixes the result."""

from aeppl_sigma.inference.lattice.target import Target
from aeppl_sigma.inference.methods import Auto

DEFAULT_TOLERANCE = Auto().tolerance

CELLS = 4e10
"""What refinement may visit at the default tolerance, unless that would pay for too few rows."""

_LEAST_ROWS = 6000
_MOST_ROWS = 1 << 19


class Budget:
    """The work left to the targets of one run."""

    def __init__(self, tolerance: float) -> None:
        self._effort = min(max((DEFAULT_TOLERANCE / tolerance) ** 2, 1), 30)
        self._targets: list[Target] = []
        self._spent = 0.0

    def charge(self, target: Target) -> None:
        """Count the work of a new target. Of the older ones, only the last may still be in use."""
        self._spent += sum(old.work for old in self._targets[:-1])
        self._targets = [*self._targets[-1:], target]

    def rows(self, target: Target, overhead: float = 0) -> float:
        """The number of the target's rows that it pays for, if each also takes `overhead` cells."""
        cells = target.layout.cells * (4 if target.layout.locals else 1)
        spent = self._spent + sum(each.work for each in self._targets)
        total = self._effort * max(CELLS, _LEAST_ROWS * cells)
        return min((total - spent) / (cells + overhead), self._effort * _MOST_ROWS)
