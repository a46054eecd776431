"""Inference on an Aesara model: its latents on a lattice of states and particles.

Continuous latents that the whole model shares are *global*: one joint particle of theirs makes a
row of every table. Those in plates and chains are *local*: each entry gets its own particles,
fitted anew for each row. Finite latents get their states.
"""
