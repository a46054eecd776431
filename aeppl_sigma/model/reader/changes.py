"""Changes of variables: a function of a draw, or a selection among draws, becomes the draw."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from aeppl_sigma.backend.graphs import float_dtype
from aeppl_sigma.backend.walks import maker
from aeppl_sigma.model.indexing import READS, placed
from aeppl_sigma.model.laws import Law, MvNormal, Normal, PointMass, mixture
from aeppl_sigma.model.reader.builder import Shape, Tensor
from aeppl_sigma.model.reader.draws import Draw, Draws, NoDensity
from aeppl_sigma.model.reader.lookups import Positions
from aeppl_sigma.model.reader.paths import Forks, Path, Tracer, broadcast_positions, laid_out
from aeppl_sigma.model.reader.steps import Inverse, Step, transform

import aesara.scalar as aes
import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Constant, Variable
from aesara.tensor.math import Dot
from aesara.tensor.nlinalg import matrix_inverse


def inverted(positions: np.ndarray, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """For each entry of `shape`: where `positions` lists it (else 0), and whether it does."""
    source = np.full(math.prod(shape), -1)
    source[positions.reshape(-1)] = np.arange(positions.size)
    return np.maximum(source, 0).reshape(shape), (source >= 0).reshape(shape)


@dataclass
class _Component:
    law: Law
    path: Path
    inverse: Inverse | None = None


class Changer:
    """Makes draws of the entries of expressions, and calls the new draws `name`."""

    def __init__(self, draws: Draws, name: str) -> None:
        self.draws, self.name = draws, name
        self.builder, self.lookups = draws.builder, draws.lookups
        self.tracer = Tracer(
            draws, lambda x, barred: self._mixes(x, barred) or self._rotates(x, barred)
        )

    def pieces(
        self, root: Tensor, barred: Callable[[], int], use: Callable[[Path], Any]
    ) -> Iterator[tuple[Positions, Any]]:
        """For each group of entries of `root` in turn: their positions, and what `use` makes of
        their path, or else the `NoDensity`."""
        pending: list[Positions] = [None]
        while pending:
            origin = pending.pop()
            try:
                yield origin, self.tracer.solve(root, origin, barred(), use)
            except NoDensity as failure:
                yield origin, failure
            except Forks as fork:
                labels = fork.labels.ravel()
                every = laid_out(origin, self.builder.shape(root)).ravel()
                order = np.argsort(labels, kind="stable")
                pending += np.split(every[order], np.flatnonzero(np.diff(labels[order])) + 1)[::-1]

    def straighten(self, path: Path) -> Path:
        """A path without steps for the same entries, which ends in a new draw if it had any."""
        draws, draw = self.draws, path.draw
        if draw is None or not path.steps:
            return path
        if draw.data is not None:
            raise NoDensity(f"{draw.name!r} has data of its own")
        if draw.independent and math.prod(path.layout) < math.prod(draw.shape):
            draw = self._split(draw, laid_out(path.positions, path.layout))
            path = replace(path, positions=None)
        source = None if path.positions is None else inverted(path.positions, draw.shape)[0]
        steps = self._steps(path, draw, source)
        law, inverse = transform(draws, draw.name, draw.law, steps, draw.shape)
        new = self._successor(draw, self.name, law)
        draws.bind(draw.variable, inverse(new.variable))

        # What reads the outermost result should read the new draw, not undo and redo the steps.
        _, top, at_top = path.steps[0]
        if math.prod(path.layout) == self.builder.size(top):
            wanted = path.positions
            if at_top is not None:
                order = inverted(at_top, self.builder.shape(top))[0]
                wanted = laid_out(wanted, path.layout).reshape(-1)[order]
            draws.bind(top, self.lookups.take(new.variable, new.shape, wanted))
        return Path(new.variable, path.positions, path.layout, new)

    def _steps(self, path: Path, draw: Draw, source: Positions) -> list[Step]:
        """The steps, innermost first, with their operands in the path's layout or at `source`."""
        steps = []
        for step, result, positions in reversed(path.steps):
            if self.draws.read_by(*step.others) & draw.bit:
                raise NoDensity(f"its Op `{step.op}` reads {draw.name!r} twice")
            if source is not None:
                positions = laid_out(positions, path.layout).reshape(-1)[source]
            shape = self.builder.shape(result)
            others = [self.lookups.take(other, shape, positions) for other in step.others]
            steps.append(replace(step, others=others))
        return steps

    def _successor(self, draw: Draw, name: str, law: Law, **traits: Any) -> Draw:
        return self.draws.add(
            name, law, draw.shape, time_axis=draw.time_axis, group=draw.group, **traits
        )

    def _split(self, draw: Draw, positions: np.ndarray) -> Draw:
        """The entries at `positions` as a draw of their own. The rest become another."""
        draws, builder = self.draws, self.builder
        others = np.flatnonzero(~inverted(positions, draw.shape)[1])
        part, rest = (
            draws.add(draw.name, draws.law_at(draw, own), own.shape, named=draw.named)
            for own in (positions, others)
        )
        both = builder.join(0, [builder.reshape(part.variable, (positions.size,)), rest.variable])
        order = inverted(np.concatenate([positions.ravel(), others]), draw.shape)[0]
        draws.bind(draw.variable, self.lookups.take(both, builder.shape(both), order))
        return part

    def _rotates(self, x: Tensor, barred: int) -> bool:
        """Make `x` an mvnormal draw, if it is a square matrix times normal vectors."""
        draws, builder = self.draws, self.builder
        if not isinstance(maker(x), Dot):
            return False
        vectors, matrix = x.owner.inputs
        if matrix.ndim == 1:  # as rows times a matrix
            vectors, matrix = matrix, builder.shuffle(vectors, range(vectors.ndim)[::-1])
        size = builder.shape(vectors)[-1]
        if builder.shape(matrix) != (size, size) or (
            isinstance(matrix, Constant) and np.linalg.matrix_rank(matrix.data) < size
        ):
            return False
        try:
            path = self.tracer.solve(vectors, None, barred | draws.read_by(matrix), self.straighten)
        except Forks:
            return False
        draw, matrix = path.draw, builder.cast(matrix, float_dtype())
        if not (draw and path.positions is None and draw.data is None and draw.independent):
            return False
        normal = draw.law
        if not isinstance(normal, Normal) or math.prod(builder.shape(normal.params[1])[:-1]) > 1:
            return False
        mean, scale = (at.atleast_1d(p) + at.zeros(size, p.dtype) for p in draw.law.params)
        root = scale.reshape((size, 1)) * matrix
        law = MvNormal(*map(draws.specialiser.adopt, (mean.dot(matrix), root.T.dot(root))))
        new = self._successor(draw, self.name, law, checked=[draw.law, law])
        draws.bind(draw.variable, new.variable.dot(matrix_inverse(matrix)))
        draws.bind(x, new.variable)
        return True

    def _mixes(self, x: Tensor, barred: int) -> bool:
        selection = self._selection(x)
        if selection is None:
            return False
        index, options = selection
        barred |= self.draws.read_by(index)
        components = []
        try:
            for root, positions in options:
                components.append(self.tracer.solve(root, positions, barred, self._component))
        except Forks as fork:
            raise NoDensity("one of its components joins several draws") from fork
        self._bind_mixture(x, index, components)
        return True

    def _selection(self, x: Tensor) -> tuple[Tensor, Iterator[tuple[Tensor, Positions]]] | None:
        """An index that is not constant, and what `x` is for each of its values in turn."""
        builder, op, shape = self.builder, maker(x), self.builder.shape(x)
        if isinstance(op, aes.Switch) and not isinstance(x.owner.inputs[0], Constant):
            condition, *branches = x.owner.inputs
            options = (
                (v, broadcast_positions(None, builder.shape(v), shape)) for v in branches[::-1]
            )
            return builder.cast(condition, "bool"), options
        if not isinstance(op, READS) or all(isinstance(v, Constant) for v in x.owner.inputs[1:]):
            return None
        base = x.owner.inputs[0]
        own = builder.shape(base)
        per_axis, _ = placed(self.lookups.indices(x.owner, x.owner.inputs), own)
        random = [axis for axis, (index, _) in enumerate(per_axis) if isinstance(index, Variable)]
        fixed, combined = np.zeros((), int), None
        for axis, (index, right) in enumerate(per_axis):
            if axis not in random:
                stride = math.prod(own[axis + 1 :])
                fixed = fixed + stride * (index % own[axis]).reshape(*index.shape, *[1] * right)
                continue
            if not self.lookups.ranges(index).within(0, math.inf):
                index = builder.elemwise(at.mod, index, own[axis])
            index = builder.pad(index, 0, right)
            if combined is not None:
                index = builder.elemwise(
                    at.add, builder.elemwise(at.mul, combined, own[axis]), index
                )
            combined = index
        offsets = (range(0, math.prod(own[a:]), math.prod(own[a + 1 :])) for a in random)
        spread = np.broadcast_to(fixed, shape)
        return combined, ((base, np.asarray(spread + sum(o))) for o in itertools.product(*offsets))

    def _component(self, path: Path) -> _Component:
        draws, draw = self.draws, path.draw
        if draw is None:
            point = self.lookups.take(path.end, self.builder.shape(path.end), path.positions)
            if "float" in point.dtype and draws.read_by(point) & draws.continuous:
                raise NoDensity("its index, or another key, reads one of its components")
            return _Component(PointMass(point), path)
        if draw.data is not None:
            raise NoDensity(f"{draw.name!r} has data of its own")
        steps, law = self._steps(path, draw, None), draws.law_at(draw, path.positions)
        law, inverse = transform(draws, draw.name, law, steps, path.layout)
        return _Component(law, path, inverse)

    def _bind_mixture(self, x: Tensor, index: Tensor, components: list[_Component]) -> None:
        """Make `x` a draw. A component is then `x` where it is selected, and else drawn anew.

        So a component may have other children, or appear in the parameters of another.
        """
        draws, builder, shape = self.draws, self.builder, self.builder.shape(x)
        used: dict[Draw, list[int]] = {}
        for number, component in enumerate(components):
            if component.path.draw is not None:
                used.setdefault(component.path.draw, []).append(number)
        if not used:
            raise NoDensity(f"of its Op `{maker(x)}`")
        if builder.size(index) > 1:
            for draw, numbers in used.items():
                _require_one_place(draw, [components[number].path for number in numbers])
        laws = [component.law for component in components]
        law = mixture(self._batch_index(index, max(own.event_ndim for own in laws)), laws)
        new = draws.add(self.name, law, shape, checked=laws)
        for draw, numbers in used.items():
            name = f"{draw.name} (unselected)"
            example = builder.examples.value(draw.variable)
            value = self._successor(draw, name, draw.law, example=example, checked=[]).variable
            for number in numbers:
                path, inverse = components[number].path, components[number].inverse
                assert inverse is not None
                chosen = builder.elemwise(at.eq, index, number)
                own = draws.specialiser.adopt(inverse(new.variable))
                if path.positions is not None:
                    source, listed = inverted(path.positions, draw.shape)
                    chosen, own = (self.lookups.take(v, shape, source) for v in (chosen, own))
                    chosen = chosen if listed.all() else builder.elemwise(at.and_, chosen, listed)
                value = builder.switch(chosen, own, value)
            draws.bind(draw.variable, value)
        draws.bind(x, new.variable)

    def _batch_index(self, index: Tensor, event_ndim: int) -> Tensor:
        if not event_ndim:
            return index
        index = self.builder.core(self.builder.pad(index, max(event_ndim - index.ndim, 0)))
        if math.prod(self.builder.shape(index)[-event_ndim:]) != 1:
            raise NoDensity("it takes the vectors of its components apart")
        return self.builder.shuffle(index, range(index.ndim - event_ndim))


def _require_one_place(draw: Draw, paths: list[Path]) -> None:
    """Two entries of a mixture must not be able to select the same entry of a draw."""
    if len(paths) == 1:
        return
    place = np.full(math.prod(draw.shape), -1)
    for path in paths:
        positions = laid_out(path.positions, path.layout).ravel()
        own = np.arange(positions.size)
        if ((place[positions] >= 0) & (place[positions] != own)).any():
            raise NoDensity(f"two of its entries can be the same draw of {draw.name!r}")
        place[positions] = own
