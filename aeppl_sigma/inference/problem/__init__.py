"""The front ends: from the arguments of a call to a frozen `Problem`."""

from aeppl_sigma.inference.problem.problem import ModelProblem, Problem, TableProblem
from aeppl_sigma.inference.problem.tables import Tables

__all__ = ["ModelProblem", "Problem", "TableProblem", "Tables"]
