"""Evaluating a model's expressions at every point of the lattice, and finding its plates."""

from aeppl_sigma.model.lifting.lifted import Entangled, Lifted, Numbering
from aeppl_sigma.model.lifting.lifter import Lifter
from aeppl_sigma.model.lifting.tabulate import factor_tables, tabulate

__all__ = ["Entangled", "Lifted", "Lifter", "Numbering", "factor_tables", "tabulate"]
