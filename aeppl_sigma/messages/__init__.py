"""Variables, messages and links."""

from aeppl_sigma.messages.message import Message
from aeppl_sigma.messages.message_type import MessageType

__all__ = ["Message", "MessageType"]
