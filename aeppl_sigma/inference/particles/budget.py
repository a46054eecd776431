"""How much work a run may do. It counts cells and not seconds, so that a seed fixes the result."""

import math

from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.estimates.weighted import DEFAULT_TOLERANCE
from aeppl_sigma.inference.particles import tuning


class Budget:
    """The work left to the densities of one run.

    Attributes
    ----------
    limit
        The work at which another engine would be cheaper, so that the run should give way.
    """

    def __init__(self, tolerance: float, limit: float | None = None) -> None:
        self._effort = min(max((DEFAULT_TOLERANCE / tolerance) ** 2, 1), 30)
        self.limit = limit or math.inf
        self._densities: list[Density] = []
        self._earlier = 0.0

    def charge(self, density: Density) -> None:
        """Count the work of a new density. Of the older ones, only the last may still be in use."""
        self._earlier += sum(old.work for old in self._densities[:-1])
        self._densities = [*self._densities[-1:], density]

    @property
    def _spent(self) -> float:
        return self._earlier + sum(each.work for each in self._densities)

    def rows(self, density: Density, overhead: float = 0) -> float:
        """How many of the density's rows it pays for, if each also takes `overhead` cells."""
        rows = self.left(density)[0] / (density.row_work + overhead)
        return min(rows, self._effort * tuning.MOST_ROWS)

    def left(self, density: Density) -> tuple[float, float]:
        """The work that remains of the whole budget, and below the `limit`."""
        total = self._effort * max(tuning.BUDGET_CELLS, tuning.LEAST_ROWS * density.row_work)
        return total - self._spent, self.limit - self._spent

    def allows(self, work: float) -> bool:
        """Whether so much `work` is within the `limit`, and a small part of the whole budget."""
        return work < min(self.limit, self._effort * tuning.BUDGET_CELLS / 4)

    def gives_way(self, density: Density, rows: float, overhead: float = 0) -> bool:
        """Whether so many more `rows` would take the run past its `limit`."""
        return self._spent + rows * (density.row_work + overhead) > self.limit
