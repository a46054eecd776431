"""Factor graphs and their nodes."""

from aeppl_sigma.graph.factor_graph import FactorGraph
from aeppl_sigma.graph.nodes import FactorNode, VariableNode
from aeppl_sigma.graph.records import Factor, GraphVariable

__all__ = ["Factor", "FactorGraph", "FactorNode", "GraphVariable", "VariableNode"]
