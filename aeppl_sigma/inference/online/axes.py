"""Which axes and sizes of a model grow together."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.backend.walks import arguments, maker, postorder
from aeppl_sigma.errors import ModelError
from aeppl_sigma.inference.problem import ModelProblem
from aeppl_sigma.model.indexing import READS
from aeppl_sigma.model.reader.flat import Loop

import aesara.scalar as aes
import numpy as np
from aesara.graph.basic import Apply, Constant, Variable
from aesara.tensor import basic, extra_ops, math, subtensor
from aesara.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from aesara.tensor.random.op import RandomVariable
from aesara.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape, Unbroadcast
from aesara.tensor.type import TensorType
from aesara.tensor.type_other import SliceType


class Axis(NamedTuple):
    """The length of an axis of a flat variable."""

    variable: Variable
    axis: int


class Size(NamedTuple):
    """An entry of an integer variable. Each `use` of a literal, a node's input, is on its own."""

    variable: Variable
    entry: int
    use: tuple[Apply, int] | None


class Axes:
    """The ties between the lengths in a model: tied ones grow by the same amount.

    An Op without a rule ties nothing, so that the longer model fails to read and is never wrong.

    Attributes
    ----------
    indexed
        Each axis that an array indexes, with that array.
    passed
        Each node with an axis or size of its inputs that it handles a few entries at a time.
    positions, counts
        The ranges that pick each row of an array in turn, and those whose values count.
    offsets
        For an axis, how far back along its node's input an entry may read.
    """

    def __init__(self, problem: ModelProblem, others: Sequence[Variable] = ()) -> None:
        self.problem, self.source, self._model = problem, problem.source, problem.model
        changes = self.source.resized.items()
        self._resized = {node.inputs[i]: x for node, own in changes for i, x in own.items()}
        self._ties: dict[Hashable, list[Hashable]] = defaultdict(list)
        self._literals: set[Variable] = set()
        self.indexed: list[tuple[Axis, Variable]] = []
        self.passed: set[tuple[Apply, Hashable]] = set()
        self.offsets: dict[Axis, int] = {}
        self.positions: set[Variable] = set()
        self.counts: set[Variable | None] = {*map(_range_of, self.source.roots)}
        self._shifts: list[tuple[Hashable, Hashable, int]] = []
        order = [*self.source.order, *postorder(others, arguments)]
        for node in dict.fromkeys(v.owner for v in order if arguments(v)):
            self._node = node
            is_fixed = all(map(self._is_literal, node.inputs))
            if is_fixed and not isinstance(node.op, (Shape, Shape_i)):
                self._literals.update(node.outputs)
            if not isinstance(node.op, (Loop, Shape, *READS)):
                self.counts.update(map(_range_of, node.inputs))
            elif isinstance(node.op, READS) and not isinstance(node.op, subtensor.Subtensor):
                self.counts.add(_range_of(node.inputs[0]))
            with suppress(ModelError):  # as in a branch of `ifelse`, whose shapes are not kept
                self._tie_shapes(node, node.op, node.inputs, node.outputs[-1])
                self._tie_sizes(node, maker(node.outputs[0]), node.outputs[0])

    def spread(self, seeds: Mapping[Any, int]) -> dict[Any, int]:
        """By how much each axis and size grows, if the `seeds` grow by these amounts."""
        growth: dict[Any, int] = {}
        origins: dict[Any, Axis] = {}
        for seed, amount in seeds.items():
            for item in postorder([seed], lambda x: self._ties.get(x, ())):
                first = origins.setdefault(item, seed)
                if growth.setdefault(item, amount) != amount:
                    a, b = (self.source.name_of(x.variable) for x in (first, seed))
                    raise ModelError(
                        f"{a!r} and {b!r} must grow together, but get {growth[item]} and {amount} "
                        "new entries. Give both equally many, with NaN for missing data."
                    )
        return growth

    def times(self, starts: Sequence[Axis]) -> dict[Any, int]:
        """For each axis that follows from `starts`, the last step that its first entry reads."""
        times: dict[Any, int] = dict.fromkeys(starts, 0)
        for given, made, shift in self._shifts:
            if given in times and isinstance(made, Axis):
                times[made] = max(times[given] + shift, times.get(made, times[given] + shift))
        return times

    def shape(self, x: Variable) -> tuple[int, ...]:
        """The present shape of a flat variable."""
        return self._model.examples.shape(
            self._resized[x] if x in self._resized else self._model.translate(x)
        )

    def value(self, node: Apply, position: int) -> np.ndarray:
        """The present value of an input of `node`."""
        x = self.source.resized.get(node, {}).get(position, node.inputs[position])
        if isinstance(x, Constant):
            return np.asarray(x.data)
        if isinstance(maker(x), basic.ScalarFromTensor):
            return self.value(x.owner, 0)
        if not isinstance(x.type, TensorType) or x in self.source.uncertain:
            raise ModelError(f"{x} is not a fixed size.")
        return np.asarray(self._model.examples.value(self._model.translate(x)))

    def _is_literal(self, x: Variable) -> bool:
        return isinstance(x, Constant) or x in self._literals

    def _size(self, position: int, entry: int = 0) -> Size:
        x = self._node.inputs[position]
        return Size(x, entry, (self._node, position) if self._is_literal(x) else None)

    def _tie(self, given: Hashable, made: Hashable, local: bool = True, shift: int = 0) -> None:
        self._shifts.append((given, made, shift))
        self._ties[given].append(made)
        self._ties[made].append(given)
        if local:
            self.passed.add((self._node, given))

    def _broadcast(self, x: Variable, out: Variable, core: int = 0, end: int = 0) -> None:
        """Tie the axes of `x` but its last `core` to those of `out` but its last `end`."""
        own, made = self.shape(x), self.shape(out)
        for i, j in zip(range(x.ndim - core)[::-1], range(out.ndim - end)[::-1]):
            if own[i] == made[j]:
                self._tie(Axis(x, i), Axis(out, j))

    def _tie_shapes(self, node: Apply, op: Any, inputs: list[Any], out: Any) -> None:
        x, order = inputs[0], list[Any]()
        if isinstance(op, RandomVariable):
            for entry in range(len(self.value(node, 1))):
                self._tie(self._size(1, entry), Axis(out, entry))
            for param, core in zip(inputs[3:], op.ndims_params):
                self._broadcast(param, out, core, op.ndim_supp)
                for back in range(core if op.name == "multivariate_normal" else 0):
                    self._tie(Axis(param, param.ndim - 1 - back), Axis(out, out.ndim - 1), False)
        elif isinstance(op, Loop):
            self._tie_loop(node, op)
        elif isinstance(op, (basic.Alloc, extra_ops.BroadcastTo, SpecifyShape)):
            self._broadcast(x, out)
            for axis in range(out.ndim):
                if isinstance(inputs[1 + axis].type, TensorType):
                    self._tie(self._size(1 + axis), Axis(out, axis))
        elif isinstance(op, basic.ARange) and self.value(node, 2) == 1:
            self._tie(self._size(1), Axis(out, 0))
        elif isinstance(op, basic.Eye):
            for axis in range(2):
                self._tie(self._size(axis), Axis(out, axis), False)
        elif isinstance(op, DimShuffle):
            order = list(op.new_order)
        elif isinstance(op, (CAReduce, math.MaxAndArgmax)):
            order = [a for a in range(x.ndim) if op.axis is not None and a not in op.axis]
        elif isinstance(op, math.Dot):
            order, y = list(range(x.ndim - 1)), inputs[1]
            self._tie(Axis(x, x.ndim - 1), Axis(y, 0), False)
            if y.ndim == 2:
                self._tie(Axis(y, 1), Axis(out, out.ndim - 1))
        elif isinstance(op, basic.Join):
            self._tie_join(int(self.value(node, 0)) % out.ndim, inputs[1:], out)
        elif isinstance(op, subtensor.Subtensor):
            self._tie_index(x, subtensor.indices_from_subtensor(inputs[1:], op.idx_list), out)
        elif isinstance(op, (subtensor.AdvancedSubtensor, subtensor.AdvancedSubtensor1)):
            self._tie_index(x, inputs[1:], out)
        elif isinstance(op, Reshape):
            if self.shape(x)[:1] == self.shape(out)[:1] != ():
                order = [0]
                if self.value(node, 1)[0] >= 0:
                    self._tie(self._size(1), Axis(out, 0))
        elif isinstance(op, Elemwise) or all(getattr(v, "ndim", 0) for v in (x, out)):
            # Other Ops that keep a shape, such as a softmax, may mix the entries along an axis.
            is_entrywise = isinstance(op, (Elemwise, Unbroadcast, extra_ops.CumOp))
            mixed = getattr(op, "axis", None)
            for each in inputs if isinstance(op, Elemwise) else [x]:
                for made in node.outputs if is_entrywise else ():
                    self._broadcast(each, made)
            if not is_entrywise and self.shape(x) == self.shape(out):
                for axis in range(x.ndim):
                    is_local = isinstance(mixed, int) and axis != mixed % x.ndim
                    self._tie(Axis(x, axis), Axis(out, axis), is_local)
        for new, old in enumerate(order):
            for made in node.outputs if old != "x" else ():
                self._tie(Axis(x, old), Axis(made, new))

    def _tie_loop(self, node: Apply, loop: Loop) -> None:
        time, wholes = Axis(node.outputs[0], 0), node.inputs[1 : 1 + len(loop.sequences)]
        for item in self._size(0), *(Axis(x, 0) for x in (*wholes, *node.outputs)):
            self._tie(item, time)
        self.offsets[time] = sum(max(taps) for taps in loop.taps)
        # What the step indexes by its own number is a sequence in all but name.
        step = toposort(loop.results, node.inputs)
        for clock, whole in zip(loop.sequences, wholes):
            own = {clock} | {
                n.out
                for n in step
                if n.inputs == [clock] and isinstance(n.op, basic.ScalarFromTensor)
            }
            uses = [n for n in step if own.intersection(n.inputs) and n.outputs[0] not in own]
            reads = [n for n in uses if _first_index(n) in own and n.inputs[0] in node.inputs]
            reads = [n for n in reads if self._runs_along(whole, Axis(n.inputs[0], 0))]
            for x in (n.inputs[0] for n in reads):
                self._tie(Axis(x, 0), time, all(n in reads for n in step if x in n.inputs))
            if reads != uses or clock in loop.results:
                self.counts.add(_range_of(whole))

    def _runs_along(self, index: Variable, axis: Axis) -> bool:
        """Whether `index` is a range of all the positions along `axis`. That is noted."""
        root, length = _range_of(index), self.shape(axis.variable)[axis.axis]
        if root is None or not self.shape(index) == self.shape(root) == (length,):
            return False
        if is_whole := (self.value(root.owner, 0), self.value(root.owner, 2)) == (0, 1):
            self.positions.add(root)
        return is_whole

    def _tie_join(self, along: int, parts: list[Variable], out: Variable) -> None:
        for part in parts:
            for axis in set(range(out.ndim)) - {along}:
                self._tie(Axis(part, axis), Axis(out, axis))
            self._ties[Axis(part, along)].append(Axis(out, along))
        # A first state or a few zeros stay as they are, beside the one part that can grow.
        stretchy = [x for x in parts if x.type.shape[along] != 1 and not isinstance(x, Constant)]
        stretchy = [x for x in stretchy if isinstance(maker(x), Loop)] or stretchy
        if len(stretchy) == 1:
            before = sum(self.shape(x)[along] for x in parts[: parts.index(stretchy[0])])
            self._tie(Axis(stretchy[0], along), Axis(out, along), stretchy[0] is parts[-1], -before)
            self.offsets[Axis(out, along)] = before

    def _tie_index(self, x: Variable, indices: Any, out: Variable) -> None:
        indices = [
            _as_slice(i) if isinstance(getattr(i, "type", 0), SliceType) else i for i in indices
        ]
        places = [axis for axis, index in enumerate(indices) if not isinstance(index, slice)]
        arrays = [indices[axis] for axis in places]
        if any(
            not str(getattr(index, "dtype", "")).lstrip("u").startswith("int") for index in arrays
        ):
            return
        depth = max((getattr(index, "ndim", 0) for index in arrays), default=0)
        if depth and places[-1] - places[0] >= len(places):
            return
        made = 0
        for axis, index in enumerate([*indices, *[slice(None)] * (x.ndim - len(indices))]):
            if isinstance(index, slice):
                self._tie_slice(Axis(x, axis), index, Axis(out, made))
                made += 1
            elif depth:
                made += depth * (axis == places[0])
                if index.ndim:
                    self._broadcast(index, out, 0, out.ndim - made)
                    if self._runs_along(index, Axis(x, axis)):
                        self._tie(Axis(x, axis), Axis(out, made - 1))
                    else:
                        self.indexed.append((Axis(x, axis), index))
                        self.counts.add(_range_of(index))

    def _tie_slice(self, whole: Axis, index: slice, part: Axis) -> None:
        node, ends = self._node, (index.start, index.stop, index.step)
        if any(isinstance(end, Variable) and end not in node.inputs for end in ends):
            return
        start, stop, step = (
            int(self.value(node, node.inputs.index(end))) if isinstance(end, Variable) else end
            for end in ends
        )
        if step not in (None, 1) or (start or 0) < 0:
            return
        length = self.shape(whole.variable)[whole.axis]
        self.offsets[part] = length - self.shape(part.variable)[part.axis]
        self._shifts.append((whole, part, start or 0))
        if stop is None or stop < 0:
            self._tie(whole, part, shift=start or 0)
        elif isinstance(index.stop, Variable):
            self._tie(self._size(node.inputs.index(index.stop)), part)
            if stop >= length - 1:  # but ``x[:3]`` stays as it is, whenever only `x` grows
                self._ties[part].append(whole)
                self.passed.add((node, whole))

    def _tie_sizes(self, node: Apply, op: Any, out: Any) -> None:
        if out in self._literals or "int" not in getattr(out, "dtype", "") or out.type.ndim > 1:
            return
        x, made = node.inputs[0], Size(out, 0, None)
        unknown = [i for i, each in enumerate(node.inputs) if not self._is_literal(each)]
        if isinstance(op, Shape):
            for axis in range(x.ndim):
                self._tie(Axis(x, axis), Size(out, axis, None))
        elif isinstance(op, Shape_i):
            self._tie(Axis(x, op.i), made)
        elif isinstance(op, basic.MakeVector):
            for entry in range(len(node.inputs)):
                self._tie(self._size(entry), Size(out, entry, None))
        elif isinstance(op, (aes.Cast, DimShuffle, SpecifyShape, basic.ScalarFromTensor)):
            for entry in range(self.shape(x)[0] if x.ndim and self.shape(x)[0] < 8 else 1):
                self._tie(self._size(0, entry), Size(out, entry, None))
        elif out.type.ndim or out in self.source.uncertain:
            return
        elif isinstance(op, subtensor.Subtensor) and isinstance(maker(x), Shape):
            self._tie(self._size(0, int(self.value(node, 1)) % self.shape(x)[0]), made)
        elif isinstance(op, aes.ScalarMinimum):
            values = [self.value(node, position) for position in range(2)]
            for position in np.flatnonzero(values == np.min(values)).tolist():
                self._tie(self._size(position), made)
        elif isinstance(op, aes.Add) and len(unknown) > 1:
            for position in unknown:
                self._ties[self._size(position)].append(made)
        elif isinstance(op, aes.Add) or (isinstance(op, aes.Sub) and unknown == [0]):
            self._tie(self._size(unknown[0]), made)


def _range_of(x: Variable) -> Variable | None:
    """The range that `x` is a slice of."""
    while isinstance(maker(x), subtensor.Subtensor) and x.ndim:
        x = x.owner.inputs[0]
    return x if isinstance(maker(x), basic.ARange) else None


def _first_index(node: Apply) -> Variable | None:
    op = node.op
    is_entry = isinstance(op, subtensor.Subtensor) and not isinstance(op.idx_list[0], slice)
    return node.inputs[1] if is_entry else None


def _as_slice(index: Any) -> slice:
    if isinstance(index, Constant):
        return index.data
    return slice(*(x.data if isinstance(x, Constant) else x for x in index.owner.inputs))
