"""How much work a run may do. It counts cells and not seconds, so that a seed fixes the result."""

from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.estimates.weighted import DEFAULT_TOLERANCE
from aeppl_sigma.inference.particles import tuning


class Budget:
    """The work left to the densities of one run."""

    def __init__(self, tolerance: float) -> None:
        self._effort = min(max((DEFAULT_TOLERANCE / tolerance) ** 2, 1), 30)
        self._densities: list[Density] = []
        self._spent = 0.0

    def charge(self, density: Density) -> None:
        """Count the work of a new density. Of the older ones, only the last may still be in use."""
        self._spent += sum(old.work for old in self._densities[:-1])
        self._densities = [*self._densities[-1:], density]

    def rows(self, density: Density, overhead: float = 0) -> float:
        """How many of the density's rows it pays for, if each also takes `overhead` cells."""
        cells = density.layout.cells * (4 if density.layout.locals else 1)
        spent = self._spent + sum(each.work for each in self._densities)
        total = self._effort * max(tuning.BUDGET_CELLS, tuning.LEAST_ROWS * cells)
        return min((total - spent) / (cells + overhead), self._effort * tuning.MOST_ROWS)
