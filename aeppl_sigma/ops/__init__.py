"""The contraction Ops, their planners, rewrites and kernels."""
