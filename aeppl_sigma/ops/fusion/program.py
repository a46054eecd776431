"""A scalar program over broadcast inputs, with reductions of its values."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from aeppl_sigma.backend.shapes import Shape, broadcast_shapes

Labels = tuple[int | None, ...]
"""For each axis of an array, the program's axis that it runs along, or None if its length is 1."""

IDENTITIES = {"sum": 0.0, "logadd": 0.0, "max": -float("inf"), "logsumexp": -float("inf")}
"""The reductions, and their results on no cells. In "logadd", a sum, -inf absorbs +inf."""


class Output(NamedTuple):
    """A value of the program, reduced over every axis that is not among `labels`.

    `frame`, `like` and `extra` are positions of "input" instructions, which give shapes only.
    The cells are the broadcast of `frame`. With `like`, the result is also reduced along the axes
    on which all of those have length 1, and is then broadcast with `extra`.
    """

    value: int
    reduction: str
    labels: Labels
    frame: tuple[int, ...]
    like: tuple[int, ...] | None = None
    extra: tuple[int, ...] = ()


class Program(NamedTuple):
    """Straight-line code, all in the floating type `dtype`, over `ndim` axes.

    An instruction is ``("input", position, labels)``, ``("constant", float.hex(value))``, or the
    name of a function in `arrays.functions` followed by the positions of earlier instructions.
    """

    code: tuple[tuple[Any, ...], ...]
    outputs: tuple[Output, ...]
    ndim: int
    dtype: str


def operands(instruction: tuple[Any, ...]) -> tuple[int, ...]:
    """The positions of the instructions that this one reads."""
    return () if instruction[0] in ("input", "constant") else instruction[1:]


def needed(code: Sequence[tuple[Any, ...]], roots: Iterable[int], stop: Any = ()) -> list[int]:
    """The positions that `roots` depend on, in order, looking no further than those in `stop`."""
    found = set(roots)
    stack = list(found)
    while stack:
        position = stack.pop()
        if position not in stop:
            new = set(operands(code[position])) - found
            found |= new
            stack.extend(new)
    return sorted(found)


def along(labels: Labels, values: Sequence[int], ndim: int, fill: int) -> Shape:
    """An array's lengths or strides, moved to the program's axes."""
    moved = [fill] * ndim
    for label, value in zip(labels, values):
        if label is not None:
            moved[label] = value
    return tuple(moved)


class ProgramShapes:
    """The shapes in a program, along its own axes, for inputs of given shapes.

    Attributes
    ----------
    inputs : dict
        The shape of each "input" instruction, by position.
    cells, results : list of shapes
        For each output, before and after its reduction.
    """

    def __init__(self, program: Program, shapes: Sequence[Shape]) -> None:
        self.program = program
        self.inputs = {
            position: along(instruction[2], shapes[instruction[1]], program.ndim, 1)
            for position, instruction in enumerate(program.code)
            if instruction[0] == "input"
        }
        self.cells = [self._span(output.frame + output.extra) for output in program.outputs]
        self.results = [self._result(*pair) for pair in zip(program.outputs, self.cells)]

    def _span(self, positions: Iterable[int]) -> Any:
        return broadcast_shapes({(1,) * self.program.ndim, *(self.inputs[p] for p in positions)})

    def _result(self, output: Output, cells: Shape) -> Shape:
        if output.like is not None:
            spans = zip(*map(self._span, (output.frame, output.like, output.extra)))
            if any(like == 1 and frame != 1 and extra != 1 for frame, like, extra in spans):
                raise ValueError(
                    "A gradient is broadcast along an axis that has length 1 only at run time. "
                    "Declare that length, for example with at.specify_shape."
                )
            cells = self._span(output.like + output.extra)
        return tuple(n if axis in output.labels else 1 for axis, n in enumerate(cells))

    def shape(self, index: int) -> Shape:
        """The shape of the array that is returned for an output."""
        labels = self.program.outputs[index].labels
        return tuple(1 if label is None else self.results[index][label] for label in labels)

    def groups(self) -> dict[Shape, list[int]]:
        """The outputs that have the same cells, and so can share one pass."""
        groups: dict[Shape, list[int]] = {}
        for index, cells in enumerate(self.cells):
            groups.setdefault(cells, []).append(index)
        return groups
