"""The error classes."""

from typing import Any


class SigmaError(Exception):
    """Base class of every error that this package raises."""


class MessageError(SigmaError, AssertionError, ValueError):
    """A message, variable or link was given something it cannot take."""


class ModelError(SigmaError, ValueError):
    """Invalid parameters or data, an unknown name or state, or a construct without a density."""


class ImpossibleEvidence(SigmaError):
    """The evidence has probability zero, so there is no posterior."""


class TooLarge(SigmaError):
    """The plan needs more memory than it may use."""


class NotConverged(SigmaError):
    """The tolerance was not reached.

    Attributes
    ----------
    posterior : Posterior or None
        The last estimate, if there is one.
    """

    def __init__(self, message: str, posterior: Any = None) -> None:
        super().__init__(message)
        self.posterior = posterior


class FormatError(SigmaError, ValueError):
    """A file cannot be read."""
