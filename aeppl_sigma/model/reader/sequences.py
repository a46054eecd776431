"""What the step of a scan reads from its sequences."""

from collections.abc import Iterable, Sequence
from typing import Any

from aeppl_sigma.backend.walks import arguments, is_rng, maker, postorder
from aeppl_sigma.model.reader.builder import Kind, Tensor
from aeppl_sigma.model.reader.draws import CARRIED, Draw, Draws
from aeppl_sigma.model.reader.flat import Loop, is_draw

import numpy as np
from aesara.graph.basic import Constant, Variable
from aesara.tensor.basic import Join
from aesara.tensor.elemwise import DimShuffle, Elemwise
from aesara.tensor.extra_ops import CumOp
from aesara.tensor.subtensor import Subtensor, indices_from_subtensor

Along = tuple[Tensor, int]
"""A tensor, and its axis along which the steps run."""


def first_steps(flat: Iterable[Variable]) -> dict[Variable, int]:
    """For each flat draw that a loop or a running sum reads as ``draw[k:]``, that k.

    Its first entries, which usually make the initial state, are best a draw of their own.
    """
    read = []
    for x in flat:
        if isinstance(op := maker(x), Loop):
            read += x.owner.inputs[1 : 1 + len(op.sequences)]
        elif isinstance(op, CumOp):
            read += x.owner.inputs

    def parents(x: Variable) -> list[Variable]:
        moves = x.owner and isinstance(x.owner.op, (Elemwise, Join, Subtensor))
        return x.owner.inputs if moves else []

    found: dict[Variable, int] = {}
    for x in postorder(read, parents):
        if isinstance(maker(x), Subtensor) and is_draw(draw := x.owner.inputs[0]):
            index = indices_from_subtensor(x.owner.inputs[1:], x.owner.op.idx_list)[0]
            if isinstance(getattr(index, "start", None), Constant) and index.step is None:
                found[draw] = max(int(index.start.data), found.get(draw, 0))
    return found


def read_by_entry(flat: Iterable[Variable]) -> set[Variable]:
    """The flat vector draws in the steps of loops that are only ever read as ``draw[i]``.

    Their entries are best draws of their own, so that each can be solved for.
    """
    loops = {op for x in flat if isinstance(op := maker(x), Loop)}
    found = {x for loop in loops for x in loop.results if is_draw(x) and x.ndim == 1}
    indexed = set()
    for x in postorder([result for loop in loops for result in loop.results], arguments):
        entry = isinstance(maker(x), Subtensor) and not x.ndim
        if entry and isinstance(x.owner.inputs[-1], Constant):
            indexed.add(x.owner.inputs[0])
        else:
            found.difference_update(arguments(x))
    return found & indexed


class Sequences:
    """Slices sequences for one step.

    Noise that was drawn beforehand, and comes in as a sequence, is offered to the step as a draw
    of its own. If a state is solved for it, the model is a chain like any other.

    Attributes
    ----------
    wholes
        For the placeholder of one step, the sequence.
    innovations
        Each draw that the step took over, its time axis, and its placeholder in the step.
    """

    def __init__(self, draws: Draws, length: int) -> None:
        self.draws, self.builder, self.length = draws, draws.builder, length
        self.wholes: dict[Tensor, Tensor] = {}
        self.innovations: list[tuple[Draw, int, Tensor]] = []
        self._offered = 0
        self._steps: dict[Along, Tensor] = {}

    def find_innovations(
        self, wholes: Sequence[Tensor], rest: Sequence[Any], exposed: bool
    ) -> None:
        """Offer the draws that reach the loop entry by entry, and in no other way."""
        draws = self.draws
        self._offered = draws.open
        items = postorder([(whole, 0) for whole in wholes], self._parts)
        ends = [item for item in items if not self._parts(item)]
        offered, others = 0, [x for x in rest if not is_rng(x)]
        for x, axis in ends:
            draw = draws.by_variable.get(x)
            plain = draw and not draw.group and (exposed or not draw.exposed)
            if draw and plain and axis < x.ndim - draw.law.event_ndim and not draw.bit & offered:
                offered |= draw.bit if draw.shape[axis] == self.length else 0
                others += draw.law.params
            else:
                others.append(x)
        self._offered &= offered & ~draws.read_by(*others)

    def step_of(self, whole: Tensor) -> Tensor:
        """One step of a tensor whose leading axis is time."""
        builder = self.builder
        for item in postorder([(whole, 0)], self._parts, self._steps):
            (x, axis), parts = item, [self._steps[part] for part in self._parts(item)]
            if not parts:
                draw = self.draws.by_variable.get(x)
                offered = draw is not None and draw.bit & self._offered
                self._steps[item] = (
                    self._take_over(draw, axis) if offered else self._sliced(x, axis)
                )
            elif x in self.draws.bindings.targets:
                self._steps[item] = parts[0]
            elif isinstance(x.owner.op, Elemwise):
                self._steps[item] = builder.scalar_op(x.owner.op.scalar_op, parts)[x.index]
            else:
                order = list(x.owner.op.new_order)
                time = order.pop(axis)
                order = [a if a == "x" else a - (a > time) for a in order]
                self._steps[item] = builder.shuffle(parts[0], order)
        return self._steps[whole, 0]

    def settle(self, step_draws: Sequence[Draw]) -> list[Draw]:
        """Hand back the offered draws that no state was solved for. Returns the other draws."""
        unused = {draw.variable for draw in step_draws}
        for draw, axis, step in self.innovations:
            if step in unused:
                self.wholes[step] = self._time_first(draw.variable, axis)
        self.innovations = [entry for entry in self.innovations if entry[2] not in unused]
        return [draw for draw in step_draws if draw.variable not in self.wholes]

    def _parts(self, item: Along) -> list[Along]:
        x, axis = item
        if x in self.draws.bindings.targets:
            return [(self.draws.bindings.targets[x], axis)]
        if x.owner is None or not self.draws.read_by(x) & self._offered:
            return []
        op = x.owner.op
        if isinstance(op, DimShuffle) and op.new_order[axis] != "x":
            return [(x.owner.inputs[0], op.new_order[axis])]
        return [(v, axis) for v in x.owner.inputs] if isinstance(op, Elemwise) else []

    def _time_first(self, x: Tensor, axis: int) -> Tensor:
        return self.builder.shuffle(x, [axis, *(a for a in range(x.ndim) if a != axis)])

    def _sliced(self, x: Tensor, axis: int) -> Tensor:
        builder, draws = self.builder, self.draws
        x = self._time_first(x, axis)
        if builder.shape(builder.core(x))[0] == 1:
            return draws.lookups.read(x, [np.asarray(0)])
        example = builder.examples.value(x)[0] if self.length else 0
        step = builder.placeholder(builder.shape(x)[1:], x.dtype, Kind.LATENT, example, x.name)
        draws.masks[step] = CARRIED if draws.read_by(x) & draws.continuous else 0
        if "float" not in x.dtype:
            draws.lookups.ranges.known[step] = draws.lookups.ranges(x)
        self.wholes[step] = x
        return step

    def _take_over(self, draw: Any, axis: int) -> Tensor:
        law = draw.law
        batch_ndim = len(draw.shape) - law.event_ndim
        params = [
            self._sliced(self.builder.pad(param, batch_ndim + ndim - param.ndim), axis)
            for param, ndim in zip(law.params, law.param_ndims)
        ]
        shape = draw.shape[:axis] + draw.shape[axis + 1 :]
        step = self.draws.add(draw.name, law.with_params(tuple(params)), shape, reused=True)
        self.innovations.append((draw, axis, step.variable))
        return step.variable
