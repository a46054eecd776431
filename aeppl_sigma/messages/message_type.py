"""What a message holds."""

from enum import Enum


class MessageType(Enum):
    """The components of a message. ``a in b`` says that `b` has every component of `a`.

    Examples
    --------
    >>> MessageType.Parameter in MessageType.Both, MessageType.Both in MessageType.Particles
    (True, False)
    """

    Undefined = 0
    Parameter = 1
    Particles = 2
    Both = 3

    def __contains__(self, other: object) -> bool:
        return isinstance(other, MessageType) and other.value & self.value == other.value

    def __and__(self, other: "MessageType") -> "MessageType":
        return MessageType(self.value & other.value)

    def __or__(self, other: "MessageType") -> "MessageType":
        return MessageType(self.value | other.value)
