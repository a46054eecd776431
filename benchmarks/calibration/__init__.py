"""Checks the errors that `infer` states. Run ``python -m benchmarks.calibration --help``."""
