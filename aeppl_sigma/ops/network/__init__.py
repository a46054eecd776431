"""Exact inference on a network of tables, by one Op whose schedule is data."""

from aeppl_sigma.ops.network.op import Network

__all__ = ["Network"]
