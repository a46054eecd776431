"""The memory of one directed link between a variable node and a factor node."""

import numbers
from collections.abc import Iterable
from typing import Any, Protocol

from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.errors import MessageError
from aeppl_sigma.messages.arithmetic import average, difference, require_message
from aeppl_sigma.messages.booleans import Truth, any_of, decide, negation
from aeppl_sigma.messages.contents import PARTICLE_FIELDS
from aeppl_sigma.messages.message import Message
from aeppl_sigma.messages.message_type import MessageType
from aeppl_sigma.messages.sizes import Shape, as_shape, may_agree
from aeppl_sigma.messages.weights import LogWeights

import aesara.tensor as at
from aesara.tensor.var import TensorVariable

MessageShape = tuple[Shape, ...]


class Node(Protocol):
    """What a link needs to know of its ends."""

    name: str


def compatible_shape(first: MessageShape, second: MessageShape) -> bool:
    """Whether each of the four shapes is equal, or empty on either side. None fits any size."""
    return all(not a or not b or may_agree(a, b) for a, b in zip(first, second))


class LinkData:
    """The last message on a directed link, and whether it is new.

    Parameters
    ----------
    vn, fn : VariableNode, FactorNode
        The ends of the link.
    to_fn : bool
        Whether the link points to the factor node.
    msg_shape : tuple
        ``(batch_shape, param_shape, sample_shape, event_shape)``. An empty shape allows any.
    epsilon : float
        The largest change that does not count.
    worst_case : bool
        Always store a message, and judge it by the largest change of any normalised log weight
        or parameter. The default compares averages, and drops a message that has not changed.
    **kwargs
        Kept in `attr`.

    Attributes
    ----------
    memory : Message or None
    new : bool or symbolic boolean
        Whether a changed message has been written since the last `read`. It is symbolic, and
        refuses truth-testing, where that depends on symbolic or shared inputs.
    pretty_log : dict
        Free for notes to display with the link.

    Examples
    --------
    >>> link = LinkData(None, None, True, ((1,), (2,), (), ()))
    >>> link.write(Message.from_family("normal", 0, 1))
    >>> link.new, link.read(), link.new
    (True, Message(Parameter, batch_shape=(1,), param_shape=(2,)), False)
    >>> link.write(Message.from_family("normal", 1e-6, 1))
    >>> link.new
    False
    """

    def __init__(
        self,
        vn: Node,
        fn: Node,
        to_fn: bool,
        msg_shape: Iterable[Iterable[int | None]],
        epsilon: float = 1e-4,
        *,
        worst_case: bool = False,
        **kwargs: Any,
    ) -> None:
        if to_fn not in (True, False):
            raise MessageError(f"Expected True or False for to_fn, got {to_fn!r}.")
        if not (isinstance(epsilon, numbers.Real) and float(epsilon) >= 0):
            raise MessageError(f"Expected a non-negative number for epsilon, got {epsilon!r}.")
        self.vn: Node = vn
        self.fn: Node = fn
        self.to_fn: bool = bool(to_fn)
        self.epsilon: float = epsilon
        self.worst_case: bool = worst_case
        self.attr: dict[str, Any] = kwargs
        self.pretty_log: dict[str, Any] = {}
        self.reset_shape(msg_shape)

    def reset_shape(self, msg_shape: Iterable[Iterable[int | None]]) -> None:
        """Allow messages of another shape, and clear the memory."""
        shapes = tuple(msg_shape) if isinstance(msg_shape, Iterable) else ()
        if len(shapes) != 4:
            raise MessageError(
                "Expected (batch_shape, param_shape, sample_shape, event_shape) for msg_shape, "
                f"got {msg_shape!r}."
            )
        self.msg_shape: MessageShape = tuple(as_shape(shape, "msg_shape") for shape in shapes)
        self.memory: Message | None = None
        self.new: Truth = False

    def write(self, new_msg: Message, check_diff: bool = True, clone: bool = False) -> None:
        """Store `new_msg` and become new, unless it is the same as the memory within `epsilon`.

        Where that cannot be decided yet, the memory becomes a switch between the two.

        Parameters
        ----------
        new_msg : Message
        check_diff : bool
            If False, the message is taken without comparing it.
        clone : bool
            Whether to store a clone.
        """
        require_message(new_msg, "write")
        if not compatible_shape(self.msg_shape, new_msg.shape):
            raise MessageError(
                f"Expected a message of shape {self.msg_shape} on {self}, got {new_msg.shape}."
            )
        message = new_msg.clone() if clone else new_msg
        if self.memory is None or not check_diff:
            self.memory, self.new = message, True
            return
        changed = _differs(self.memory, message, self.epsilon, self.worst_case)
        self.memory = message if self.worst_case else _either(changed, message, self.memory)
        self.new = any_of([self.new, changed])

    def read(self, clone: bool = False) -> Message | None:
        """The memory, or a clone of it. The link is then no longer new."""
        self.new = False
        return self.memory.clone() if clone and self.memory is not None else self.memory

    @property
    def ends(self) -> tuple[str, str]:
        """The names of the node that writes and of the node that reads."""
        variable, factor = (str(getattr(node, "name", node)) for node in (self.vn, self.fn))
        return (variable, factor) if self.to_fn else (factor, variable)

    def _repr_html_(self) -> str:
        from aeppl_sigma.views.notebook import link_html

        return link_html(self)

    def __repr__(self) -> str:
        return f"LinkData({' -> '.join(map(repr, self.ends))})"


def _differs(old: Message, new: Message, epsilon: float, worst_case: bool) -> Truth:
    """Whether `new` counts as another message than `old`."""
    if old.type is not new.type or new.type is MessageType.Undefined:
        return True
    if old is new:
        return False
    shapes = [m.shape[:1] if m._parameter is None else m.shape[:2] for m in (old, new)]
    if not (old.isid or new.isid or all(map(may_agree, *shapes))):
        return True
    moved = MessageType.Particles in new.type and negation(old.same_particles_as(new))
    if moved is True:
        return True
    changes = []
    if old._parameter is not None or new._parameter is not None:
        changes.append(at.abs(old._parameter_change(new)) if worst_case else old.diff_param(new))
    # By default the parameters decide, where there are any.
    if (old._weights or new._weights) and (worst_case or not changes):
        pair = old._weight_pair(new, log=worst_case)
        n_batch = len((new if new._weights else old).b_shape)
        changes.append(at.abs(difference(*pair)) if worst_case else _cosine(*pair, n_batch))
    # Written so that NaN counts as a change.
    within = (decide(at.all(change <= as_float(epsilon))) for change in changes)
    return any_of([moved, *map(negation, within)])


def _cosine(first: TensorVariable, second: TensorVariable, n_batch: int) -> TensorVariable:
    """The batch average of 1 minus the cosine similarity of two weights."""
    axes = list(range(n_batch, first.ndim))
    units = [w / at.sqrt((w * w).sum(axes, keepdims=True)) for w in (first, second)]
    # Half the squared distance of unit vectors is the same, and is exactly 0 for equal ones.
    return average(at.square(units[0] - units[1]).sum(axes)) / 2


def _either(condition: Truth, new: Message, old: Message) -> Message:
    """`new` if `condition` holds and otherwise `old`, tensor by tensor if it is symbolic."""
    if isinstance(condition, bool):
        return new if condition else old

    def switch(first: TensorVariable | None, second: TensorVariable | None) -> TensorVariable:
        if first is second:
            return first
        return at.switch(condition, *(as_float(0) if x is None else x for x in (first, second)))

    # An identity takes the shapes and the particles of the other message.
    fields = (new if new._weights or not old._weights else old)._fields(PARTICLE_FIELDS)
    if new._weights and old._weights:
        fields["_particles"] = tuple(map(switch, new._particles, old._particles))
        fields["_densities"] = tuple(map(switch, new._densities, old._densities))
    if new._weights or old._weights:
        totals = (m._weights.total if m._weights else None for m in (new, old))
        fields["_weights"] = LogWeights((switch(*totals),))
    return new._replace(
        _batch=(old if new.isid else new)._batch,
        _param=(old if new._parameter is None else new)._param,
        _parameter=switch(new._parameter, old._parameter),
        **fields,
    )
