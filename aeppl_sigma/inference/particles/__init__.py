"""Particles for continuous latents: joint ones for the global latents, and grids for the local.

`solver` refines the lattice. For each lattice, `adaptive` finds `modes`, and fits a `proposal`.
"""

from aeppl_sigma.inference.particles.method import Lattice, fit_particles

__all__ = ["Lattice", "fit_particles"]
