"""Marginalised variables for aeppl pipelines, samplers and optimisers."""
