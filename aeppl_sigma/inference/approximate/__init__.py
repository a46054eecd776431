"""What the methods that pass ``Parameter`` messages share: their arguments, and their result.

`sweeps` has the arguments, `beliefs` the parts of an approximation, and `result` the answers that
follow from those.
"""
