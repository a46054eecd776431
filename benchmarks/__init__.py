"""Times aeppl_sigma beside its peers. Run ``python -m benchmarks --help``."""
