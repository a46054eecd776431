"""Importing, evaluating and compiling with Aesara: the only package that works around it."""

from aeppl_sigma.backend.importing import import_aesara

import_aesara()
