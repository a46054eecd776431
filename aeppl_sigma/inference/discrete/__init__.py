"""Exact inference on a `FactorGraph`."""

from aeppl_sigma.inference.discrete.queries import graph_log_evidence, infer_graph

__all__ = ["graph_log_evidence", "infer_graph"]
