"""Follows the entries of an expression back to the entries of one draw that they are made of."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from aeppl_sigma.backend.evaluator import value_of
from aeppl_sigma.backend.graphs import constant
from aeppl_sigma.backend.walks import arguments, maker, postorder
from aeppl_sigma.model.indexing import copied_inputs
from aeppl_sigma.model.laws.patterns import is_same, is_scalar
from aeppl_sigma.model.reader.builder import Shape, Tensor
from aeppl_sigma.model.reader.draws import Draw, Draws, NoDensity
from aeppl_sigma.model.reader.lookups import Positions, is_identity
from aeppl_sigma.model.reader.steps import Step

import aesara.scalar as aes
import numpy as np
from aesara.graph.basic import Constant, Variable
from aesara.tensor.basic import MakeVector
from aesara.tensor.elemwise import DimShuffle, Elemwise


@dataclass
class Path:
    """From some entries of a root to the entries of `end` at `positions`.

    Attributes
    ----------
    draw
        The draw whose placeholder `end` is. None if those entries read no draw that is on offer.
    steps
        Outermost first: each elementwise step, its result, and the positions in that result.
    """

    end: Tensor
    positions: Positions
    layout: Shape
    draw: Draw | None = None
    steps: list[tuple[Step, Tensor, Positions]] = field(default_factory=list)


class Forks(Exception):
    """The entries lead to different places: `labels` says which go together."""

    def __init__(self, labels: np.ndarray) -> None:
        self.labels = labels


def laid_out(positions: Positions, layout: Shape) -> np.ndarray:
    """`positions` as an array, also where they are None."""
    return np.arange(math.prod(layout)).reshape(layout) if positions is None else positions


def broadcast_positions(positions: Positions, own: Shape, shape: Shape) -> Positions:
    """Positions in a tensor of `shape`, as positions in one of shape `own` that it broadcasts."""
    if own == shape:
        return positions
    spread = np.broadcast_to(laid_out(None, own), shape)
    return spread if positions is None else spread[np.unravel_index(positions, shape)]


class Tracer:
    """Finds paths.

    Parameters
    ----------
    composes
        Called with a variable and the draws to leave alone. If the variable has a law as a whole,
        as a mixture has, it binds it to a new draw and returns True.
    """

    def __init__(self, draws: Draws, composes: Callable[[Tensor, int], bool]) -> None:
        self.draws, self.builder, self._composes = draws, draws.builder, composes
        self._sources: dict[Variable, tuple[list[Tensor], np.ndarray, np.ndarray]] = {}

    def solve(
        self, root: Tensor, positions: Positions, barred: int, use: Callable[[Path], Any]
    ) -> Any:
        """What `use` returns for the best path that it accepts, by not raising `NoDensity`."""
        failure = None
        while True:
            pivots: list[Draw] = []
            try:
                with self.draws.attempt():
                    path = self._trace(root, positions, barred, pivots)
                    if path.draw is None and failure is not None:
                        raise failure
                    return use(path)
            except NoDensity as error:
                failure = failure or error
                fresh = [pivot for pivot in pivots if pivot.variable in self.draws.by_variable]
                if not fresh:
                    raise failure from None
                barred |= fresh[-1].bit

    def _trace(self, x: Tensor, positions: Positions, barred: int, pivots: list[Draw]) -> Path:
        draws, shape_of = self.draws, self.builder.shape
        path = Path(x, positions, shape_of(x) if positions is None else positions.shape)
        count = math.prod(path.layout)
        while True:
            x = path.end = draws.bindings.follow(path.end)
            if x in self._sources and self._move(path):
                continue  # a long stack is passed once for each of its parts, so this must be quick
            offered = draws.read_by(x) & draws.open & ~barred
            if not offered:
                if path.steps:
                    raise NoDensity(f"of its Op `{path.steps[-1][0].op}`")
                return path
            if x in draws.by_variable:
                path.draw = draws.by_variable[x]
                _require_distinct(path)
                return path
            if self._as_clip(x) or self._composes(x, barred) or self._move(path):
                continue
            if not isinstance(x.owner.op, Elemwise):
                raise NoDensity(f"of its Op `{x.owner.op}`")
            if not pivots or not pivots[-1].bit & offered:
                pivots.append(max(draws.members(offered), key=lambda d: self._merit(d, count)))
            self._step(path, pivots[-1])

    def _merit(self, draw: Draw, count: int) -> tuple[Any, ...]:
        """Any draw that can be solved for gives the right density. Plain noise gives the best."""
        support = draw.template.support
        size = math.prod(draw.shape)
        return (
            not draw.law.discrete,
            draw.data is None and size >= count,
            size == count,
            not draw.group,
            not draw.reused,
            (support.lower is None) + (support.upper is None),
            not draw.named,
            draw.bit,
        )

    def _step(self, path: Path, pivot: Draw) -> None:
        x, op = path.end, maker(path.end)
        inputs = x.owner.inputs
        reading = [i for i, v in enumerate(inputs) if self.draws.read_by(v) & pivot.bit]
        if not reading:  # a change of variables has taken the pivot out of `x`
            raise NoDensity(f"of its Op `{op}`")
        if (switch := self._as_switch(x, reading)) is not None:
            self.draws.bind(x, switch)
            return
        if len(reading) == 1:
            base = inputs[reading[0]]
            steps = [Step(op, reading[0], inputs[: reading[0]] + inputs[reading[0] + 1 :])]
        elif isinstance(op, aes.Mul) and len(inputs) == 2 and inputs[0] is inputs[1]:
            base, steps = inputs[0], [Step(aes.square, 0, [])]
        else:
            base, scale, offset = self._affine(x, pivot)
            steps = [Step(aes.add, 0, [offset]), Step(aes.mul, 0, [scale])]
        path.steps += [(step, x, path.positions) for step in steps]
        own, shape = self.builder.shape(base), self.builder.shape(x)
        if math.prod(own) < math.prod(path.layout):
            raise _repeated(pivot)
        path.end, path.positions = base, broadcast_positions(path.positions, own, shape)

    def _affine(self, x: Tensor, pivot: Draw) -> tuple[Tensor, Tensor, Tensor]:
        """`x`, which reads `pivot` more than once, as a base times a scale plus an offset."""
        follow, apply = self.draws.bindings.follow, self.builder.elemwise

        def parts(v: Variable) -> list[Tensor]:
            reading = [follow(a) for a in arguments(v) if self.draws.read_by(a) & pivot.bit]
            op = maker(v)
            scales = isinstance(op, aes.Mul) or (
                isinstance(op, aes.TrueDivide) and reading[0] is follow(v.owner.inputs[0])
            )
            linear = isinstance(op, (aes.Add, aes.Sub, aes.Neg)) or (scales and len(reading) == 1)
            return reading if linear else []

        order = postorder([x], parts)
        bases = [v for v in order if not parts(v)]
        if len(bases) != 1 or bases[0] is x:
            raise NoDensity(f"its Op `{maker(x)}` reads {pivot.name!r} twice")
        one, zero = self.builder.constant(1), self.builder.constant(0)
        lines = {bases[0]: (one, zero)}
        for v in order[1:]:
            operands = [follow(a) for a in v.owner.inputs]
            adds = not isinstance(maker(v), (aes.Mul, aes.TrueDivide))
            pairs = [lines.get(a, (zero if adds else a, a)) for a in operands]
            factors, offsets = zip(*pairs)
            lines[v] = apply(maker(v), *factors), apply(maker(v), *offsets)
        return bases[0], *lines[x]

    def _as_clip(self, x: Tensor) -> bool:
        """Bind ``switch(a > b, a, b)`` and its like to the maximum or the minimum."""
        if not isinstance(maker(x), aes.Switch):
            return False
        condition, then, otherwise = x.owner.inputs
        rising = isinstance(maker(condition), (aes.GT, aes.GE))
        if not rising and not isinstance(maker(condition), (aes.LT, aes.LE)):
            return False
        high, low = condition.owner.inputs[:: 1 if rising else -1]
        for op, pair in ((aes.scalar_maximum, (high, low)), (aes.scalar_minimum, (low, high))):
            if all(map(is_same, pair, (then, otherwise))):
                self.draws.bind(x, self.builder.elemwise(op, then, otherwise))
                return True
        return False

    def _as_switch(self, x: Tensor, reading: list[int]) -> Tensor | None:
        """``z * a`` and ``z * a + (1 - z) * b`` for a binary z, as the switches that they are."""
        if isinstance(maker(x), aes.Mul):
            gated = self._gated(x, reading)
            return None if gated is None else self.builder.switch(gated[0], gated[1], 0)
        if not isinstance(maker(x), aes.Add) or len(x.owner.inputs) != 2:
            return None
        first, second = (self._gated(term, []) for term in x.owner.inputs)
        if first and second and self._complementary(first[0], second[0]):
            return self.builder.switch(first[0], first[1], second[1])
        return None

    def _gated(self, x: Tensor, kept: list[int]) -> tuple[Tensor, Tensor] | None:
        factors = x.owner.inputs if isinstance(maker(x), aes.Mul) else []
        for position, factor in enumerate(factors if len(factors) == 2 else []):
            if position not in kept and self._is_binary(factor):
                return factor, factors[1 - position]
        return None

    def _is_binary(self, x: Tensor) -> bool:
        base, _ = _polarity(x)
        if isinstance(base, Constant):
            return base.data.size > 1 and bool(np.isin(base.data, (0, 1)).all())
        return "float" not in base.dtype and self.draws.lookups.ranges(base).within(0, 1)

    def _complementary(self, a: Tensor, b: Tensor) -> bool:
        if isinstance(a, Constant) and isinstance(b, Constant):
            return bool(np.all(a.data != b.data))
        (base, negated), (other, other_negated) = _polarity(a), _polarity(b)
        return base is other and negated != other_negated and a.type.shape == b.type.shape

    def _move(self, path: Path) -> bool:
        """Follow the path through an Op that only moves entries, if that is what comes next."""
        x = path.end
        if x not in self._sources:
            moved = copied_inputs(x)
            rest = (v for position, v in enumerate(x.owner.inputs) if position not in moved)
            if not moved or not all(isinstance(v, Constant) for v in rest):
                return False
            self._sources[x] = self._origins(x, moved)
        inputs, starts, origins = self._sources[x]
        positions = origins if path.positions is None else origins.reshape(-1)[path.positions]
        ends = (positions.min(), positions.max()) if positions.size else (0, 0)
        first, last = np.searchsorted(starts, ends, "right") - 1
        if first != last:
            raise Forks(np.searchsorted(starts, positions, "right"))
        path.end, positions = inputs[first], np.asarray(positions - starts[first])
        own = self.builder.shape(path.end)
        path.positions = None if own == path.layout and is_identity(positions, own) else positions
        return True

    def _origins(self, x: Tensor, moved: range) -> tuple[list[Tensor], np.ndarray, np.ndarray]:
        """The moved inputs, where each starts if all are numbered in a row, and `x` in numbers."""
        node, builder = x.owner, self.builder
        inputs = [node.inputs[position] for position in moved]
        starts = np.cumsum([0, *map(builder.size, inputs)])
        numbered = list(node.inputs)
        for position, v, start in zip(moved, inputs, starts):
            numbered[position] = constant(start + laid_out(None, builder.shape(v)))
        op = MakeVector("int64") if isinstance(node.op, MakeVector) else node.op
        origins = value_of(op.make_node(*numbered).out)
        return inputs, starts[:-1], np.broadcast_to(origins, builder.shape(x))


def _polarity(x: Tensor) -> tuple[Tensor, bool]:
    """What `x` is a copy of, or else the complement of, and which."""
    negated = False
    while True:
        op = maker(x)
        pads = isinstance(op, DimShuffle) and list(op.shuffle) == sorted(op.shuffle)
        if pads or (isinstance(op, aes.Cast) and "float" in x.dtype):
            x = x.owner.inputs[0]
        elif (isinstance(op, aes.Invert) and x.dtype == "bool") or (
            isinstance(op, aes.Sub) and is_scalar(x.owner.inputs[0], 1)
        ):
            x, negated = x.owner.inputs[-1], not negated
        else:
            return x, negated


def _repeated(draw: Draw) -> NoDensity:
    return NoDensity(
        f"one draw of {draw.name!r} fills several of its entries (for independent entries, give "
        f"{draw.name!r} a `size=`, and index a stack of such components with `[z, arange(n)]`)"
    )


def _require_distinct(path: Path) -> None:
    assert path.draw is not None
    if path.positions is not None:
        hit = np.zeros(math.prod(path.draw.shape), bool)
        hit[path.positions] = True
        if np.count_nonzero(hit) < path.positions.size:
            raise _repeated(path.draw)
