"""Factor graphs and their nodes."""

from aeppl_sigma.graph.factor_graph import FactorGraph
from aeppl_sigma.graph.records import Factor, GraphVariable

__all__ = ["Factor", "FactorGraph", "GraphVariable"]
