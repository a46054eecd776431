"""The contraction Ops, their planners, rewrites and kernels."""

from aeppl_sigma.ops.compiling import check_device, compile_graph
from aeppl_sigma.ops.fusion.contract import cotangent, log_contract
from aeppl_sigma.ops.gather import segment_sum, take

__all__ = ["check_device", "compile_graph", "cotangent", "log_contract", "segment_sum", "take"]
