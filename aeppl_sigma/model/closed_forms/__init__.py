"""Closed forms: Gaussian and conjugate latents, integrated out of a model exactly."""

from aeppl_sigma.model.closed_forms.collapsing import collapse

__all__ = ["collapse"]
