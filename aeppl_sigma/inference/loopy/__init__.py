"""Loopy belief propagation."""

from aeppl_sigma.inference.loopy.beliefs import Beliefs
from aeppl_sigma.inference.loopy.propagation import not_converged_text
from aeppl_sigma.inference.loopy.queries import infer_loopy
from aeppl_sigma.inference.loopy.tables import TablePropagation

__all__ = ["Beliefs", "TablePropagation", "infer_loopy", "not_converged_text"]
