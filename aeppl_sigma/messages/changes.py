"""Whether a link's message has changed, and which message it then keeps."""

from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.messages.arithmetic import average, difference
from aeppl_sigma.messages.booleans import Truth, any_of, decide, negation
from aeppl_sigma.messages.contents import PARTICLE_FIELDS
from aeppl_sigma.messages.message import Message
from aeppl_sigma.messages.message_type import MessageType
from aeppl_sigma.messages.sizes import may_agree
from aeppl_sigma.messages.weights import LogWeights

import aesara.tensor as at
from aesara.tensor.var import TensorVariable


def differs(old: Message, new: Message, epsilon: float, worst_case: bool) -> Truth:
    """Whether `new` counts as another message than `old`."""
    if old.type is not new.type or new.type is MessageType.Undefined:
        return True
    if old is new:
        return False
    if not (old.isid or new.isid or _comparable(old, new)):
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


def _comparable(old: Message, new: Message) -> bool:
    parameters = old._parameter is None or new._parameter is None
    return may_agree(old.b_shape, new.b_shape) and (
        parameters or may_agree(old.p_shape, new.p_shape)
    )


def _cosine(first: TensorVariable, second: TensorVariable, n_batch: int) -> TensorVariable:
    """The batch average of 1 minus the cosine similarity of two weights."""
    axes = list(range(n_batch, first.ndim))
    units = [w / at.sqrt((w * w).sum(axes, keepdims=True)) for w in (first, second)]
    # Half the squared distance of unit vectors is the same, and is exactly 0 for equal ones.
    return average(at.square(units[0] - units[1]).sum(axes)) / 2


def either(condition: Truth, new: Message, old: Message) -> Message:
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
