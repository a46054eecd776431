"""Loopy belief propagation."""

from aeppl_sigma.inference.loopy.beliefs import Beliefs
from aeppl_sigma.inference.loopy.bethe import bethe_log_partition, loopy_log_evidence
from aeppl_sigma.inference.loopy.propagation import not_converged_text
from aeppl_sigma.inference.loopy.queries import infer_loopy
from aeppl_sigma.inference.loopy.tables import TablePropagation

__all__ = [
    "Beliefs",
    "TablePropagation",
    "bethe_log_partition",
    "infer_loopy",
    "loopy_log_evidence",
    "not_converged_text",
]
