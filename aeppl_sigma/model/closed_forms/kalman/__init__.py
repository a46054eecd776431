"""Gaussian chains: `timeline` and `chain_form` find them, and `state_space` fills their arrays."""

from aeppl_sigma.model.closed_forms.kalman.conditional import kalman_conditional

__all__ = ["kalman_conditional"]
