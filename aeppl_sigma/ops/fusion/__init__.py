"""Elementwise expressions and their reductions, fused into one loop.

`rewrite` finds them in a graph, by way of `lazy` tensors and scalar `terms`. The result is a
`program`, which is data for the Op in `op`: `arrays` runs it on NumPy or JAX, and `tiling` lays
it out for the interpreter in ``c/interpreter.cpp``.
"""
