"""Exact elimination: of a graph's tables for rows of evidence, and of a model's finite latents."""

from aeppl_sigma.inference.exact.method import Exact, sum_out

__all__ = ["Exact", "sum_out"]
