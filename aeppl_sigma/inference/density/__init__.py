"""From a model to the `Density` of its global latents, with everything else summed out.

`core` simplifies the model, `planner` splits its continuous latents into global and local ones,
`layout` tabulates it for given states and particles, and `density` runs those tables on arrays.
`backends`, `loops` and `stages` let the loops of all engines run on the host or on a device.
"""
