"""Exact elimination: of a graph's tables for rows of evidence, and of a model's finite latents."""

from aeppl_sigma.inference.exact.method import Exact, sum_out
from aeppl_sigma.inference.exact.result import solve_tables

__all__ = ["Exact", "solve_tables", "sum_out"]
