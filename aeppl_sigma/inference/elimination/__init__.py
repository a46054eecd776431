"""Summing blocks out of a product of tables: plate by plate, along chains, and as a network."""

from aeppl_sigma.inference.elimination.sums import Elimination, eliminate

__all__ = ["Elimination", "eliminate"]
