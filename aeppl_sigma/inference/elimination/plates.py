"""Summing out all entries of a block at once, where no factor ties two of them together."""

from collections.abc import Sequence

from aeppl_sigma import ops
from aeppl_sigma.backend.graphs import as_float, constant, float_dtype
from aeppl_sigma.backend.shapes import shuffled
from aeppl_sigma.graph.tables import Block, Slot
from aeppl_sigma.inference.elimination import lazy
from aeppl_sigma.inference.elimination.gathers import gather
from aeppl_sigma.inference.elimination.segments import Segments
from aeppl_sigma.inference.elimination.separator import Separator
from aeppl_sigma.inference.elimination.splits import Split, split_by_flaws
from aeppl_sigma.inference.elimination.steps import Applied, Beliefs, Scope, States, Step, Uniforms
from aeppl_sigma.ops.probabilities import probabilities_of

import aesara.tensor as at
import numpy as np
from aesara.tensor.var import TensorVariable


def plate_step(block: Block, scopes: Sequence[Scope]) -> "Plate | Split | None":
    """The step that sums out `block`, or that splits it into blocks which can be; or None."""
    senders = []
    for scope in scopes:
        own = [slot for slot in scope.slots if slot.block is block]
        if len(own) > 1:
            return None
        senders.append((scope, Segments(own[0].entries, block.count)))
    separator = Separator.find(senders, [block], block.count)
    if separator is None:
        return None
    plate = Plate(block, senders, separator)
    flaws = separator.flaws()
    return split_by_flaws(plate, flaws) if flaws else plate


def states_of(slots: Sequence[Slot], known: States) -> list[TensorVariable]:
    """The known states of each slot's variables: ``(n, count)``, or ``(n, 1)`` if they are one."""
    return [gather(known[slot.block], slot.entries, slot.block.count) for slot in slots]


class Plate(Step):
    """One contraction, in the frame ``(rows, entries, *separator, states)``."""

    how = "plate"

    def __init__(
        self, block: Block, senders: Sequence[tuple[Scope, Segments]], separator: Separator
    ) -> None:
        self.block, self.senders, self.separator = block, dict(senders), separator
        message = separator.scope()
        self.blocks, self.inputs, self.outputs = [block], list(self.senders), [message]
        self.cells = float(block.count) * message.width * block.size
        self.cells += sum(s.count * s.width for s, segments in senders if not segments.is_injective)
        self.stored = float(block.count) * (message.width + block.size)
        self.stored += sum(segments.stored(scope.width) for scope, segments in senders)
        self.ndim = 3 + len(message.slots)

    def axes(self, scope: Scope) -> list[int]:
        """Where the axes of a table lie in the frame."""
        outer = self.separator.axes
        slots = range(len(scope.slots))
        return [0, 1, *(2 + outer.get((scope, i), self.ndim - 3) for i in slots)]

    def apply(self, values: Sequence[TensorVariable], semiring: str) -> Applied:
        return _AppliedPlate(self, values, semiring)


class _AppliedPlate(Applied):
    def __init__(self, step: Plate, values: Sequence[TensorVariable], semiring: str) -> None:
        self.step = step
        self._marginals: dict[tuple[int, ...], TensorVariable] = {}
        self.operands = [
            lazy.place(segments.sum(x, scope.sizes), step.axes(scope), step.ndim)
            for x, (scope, segments) in zip(values, step.senders.items())
        ]
        if all(x.broadcastable[-1] for x in self.operands):
            self.operands.append(lazy.zeros([*[1] * (step.ndim - 1), step.block.size]))
        message = self._linear_message() if semiring == "sum" else None
        if message is None:
            message = ops.log_contract(self.operands, (step.ndim - 1,), semiring)
        self.messages = [message]

    def _linear_message(self) -> TensorVariable | None:
        """The message of two tables of probabilities, such as a start and a transition.

        As ``log(p)``, it passes the true derivative on through its zeros.
        """
        if len(self.operands) != 2 or not self.step.separator.slots or float_dtype() != "float64":
            return None
        first, second = map(probabilities_of, self.operands)
        return None if first is None or second is None else at.log((first * second).sum(-1))

    def _log_marginal(self, axes: Sequence[int], known: Beliefs) -> TensorVariable:
        step = self.step
        others = tuple(axis for axis in range(step.ndim) if axis not in axes)
        if others not in self._marginals:
            outside = lazy.log_ratio(known[step.outputs[0]], self.messages[0])
            operands = [*self.operands, at.shape_padright(outside)]
            self._marginals[others] = ops.log_contract(operands, others)
        return shuffled(self._marginals[others], [sorted(axes).index(axis) for axis in axes])

    def log_belief(self, block: Block, known: Beliefs) -> TensorVariable:
        return self._log_marginal([0, 1, self.step.ndim - 1], known)

    def belief(self, item: Block | Scope, known: Beliefs) -> TensorVariable:
        if isinstance(item, Block):
            return at.exp(self.log_belief(item, known))
        log_belief = self._log_marginal(self.step.axes(item), known)
        return self.step.senders[item].spread(at.exp(log_belief))

    def choose(self, rows: TensorVariable, known: States, uniforms: Uniforms) -> States:
        block = self.step.block
        indices = [rows[:, None], constant(np.arange(block.count)[None])]
        indices += states_of(self.step.separator.slots, known)
        scores = ops.log_contract([lazy.pick(x, indices) for x in self.operands], ())
        if uniforms is None:
            return {block: lazy.expand(at.argmax(scores, 2), [block.count])}
        cumulative = at.cumsum(at.exp(scores - at.max(scores, 2, keepdims=True)), 2)
        # A threshold in (0, total] selects no state of probability zero.
        threshold = (1 - uniforms[:, :, None]) * cumulative[:, :, -1, None]
        return {block: as_float(at.lt(cumulative, threshold)).sum(2).astype("int64")}
