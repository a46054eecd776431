"""Elementwise expressions and their reductions, fused into one loop.

`contract` has the Ops of contraction in log space. `rewrite` joins them with the expressions that
they read, by way of `lazy` tensors and scalar `terms`. The result is a `program`, which is data for
the Op in `op`: `arrays` runs it on NumPy or JAX, `pallas` in a GPU kernel, and `tiling` lays it
out for the interpreter in ``c/interpreter.cpp``. `steps` gives a recurrence the same instructions.
"""
