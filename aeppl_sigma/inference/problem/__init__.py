"""A frozen `Problem`, and the front ends that read one from the arguments of a call."""

from aeppl_sigma.inference.problem.problem import ModelProblem, Problem, TableProblem
from aeppl_sigma.inference.problem.tables import Tables

__all__ = ["ModelProblem", "Problem", "TableProblem", "Tables"]
