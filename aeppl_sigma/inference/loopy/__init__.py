"""Loopy belief propagation: on a graph's tables, and on those of a model's lattice.

`packing` lays the tables out for the kernel, `propagation` sweeps, and `beliefs` is the result.
"""

from aeppl_sigma.inference.loopy.method import Loopy

__all__ = ["Loopy"]
