"""The log evidence as a differentiable tensor: `op` is its Op, and `integral` computes it."""
