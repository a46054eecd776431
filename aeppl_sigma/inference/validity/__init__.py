"""Parameters must be valid, and potentials defined, wherever the rest of the model has weight.

`screening` finds the checks that can fail at all, and the particles of the solved model show those
that it missed. For most models there are none. For each one found, `weighing` solves the model
without the densities that are undefined where it fails.
"""

from aeppl_sigma.inference.validity.checks import Validity, check_after, check_before

__all__ = ["Validity", "check_after", "check_before"]
