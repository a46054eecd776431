"""Forward-backward, filtering, draws and Viterbi on batches of chains, each as one Op."""

from aeppl_sigma.ops.chain.op import Chain
from aeppl_sigma.ops.chain.shape import ROLES, Shape

__all__ = ["ROLES", "Chain", "Shape"]
