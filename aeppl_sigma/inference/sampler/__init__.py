"""Gradient chains on what the exact sums leave: many at once, as the rows of one `Density`.

`chains` runs Hamiltonian Monte Carlo on a `recentred` density, under a `metric` that it adapts.
`sampling` goes on until the errors are small enough, and `evidence` anneals from the fitted normal.
"""

from aeppl_sigma.inference.sampler.method import Sampler

__all__ = ["Sampler"]
