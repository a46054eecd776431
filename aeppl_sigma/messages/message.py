"""A batch of distributions, as a symbolic graph."""


class Message:
    """A batch of distributions."""
