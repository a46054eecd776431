"""From weighted rows of a `Density` to marginals, draws and predictions, with their errors.

`weighted` holds the rows, `expectations` averages over them, and `result` is their `Result`.
"""
