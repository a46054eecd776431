"""Marginalised models for aeppl pipelines, samplers and optimisers."""

from aeppl_sigma.measurable.marginals import marginalize
from aeppl_sigma.measurable.recovery import recover
from aeppl_sigma.measurable.rewriter import marginal_rewriter
from aeppl_sigma.measurable.sampling import LogDensity, log_density

__all__ = ["LogDensity", "log_density", "marginal_rewriter", "marginalize", "recover"]
