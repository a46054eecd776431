"""Variables, messages and links."""

from aeppl_sigma.messages import constraints
from aeppl_sigma.messages.link import LinkData, compatible_shape
from aeppl_sigma.messages.message import Message
from aeppl_sigma.messages.message_type import MessageType
from aeppl_sigma.messages.variable import Variable, VariableMetatype

__all__ = [
    "LinkData",
    "Message",
    "MessageType",
    "Variable",
    "VariableMetatype",
    "compatible_shape",
    "constraints",
]
