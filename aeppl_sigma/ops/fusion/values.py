"""The values of a program once its inputs' shapes are known, and where each is stored."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from aeppl_sigma.ops.fusion.program import Program, ProgramShapes, Shape, along
from aeppl_sigma.ops.fusion.tiling import View

import numpy as np

Signature = tuple[tuple[str, Shape, Shape], ...]
"""The type character, shape and strides of each input."""

SCRATCH, CONSTANTS, FIRST_INPUT = range(3)
"""The kernel's arrays. The outputs follow the inputs."""


class Values:
    """A program's code, which planning extends. Its positions name the values.

    Shapes have one more axis than the program's, the last, which runs over tasks.
    """

    def __init__(self, program: Program, signature: Signature) -> None:
        self.program_shapes = ProgramShapes(program, [shape for _, shape, _ in signature])
        self.dtype, self.itemsize = _element(program.dtype)
        self.ndim = program.ndim + 1
        self.largest_input = max([math.prod(shape) for _, shape, _ in signature], default=1)
        self.code: list[tuple[Any, ...]] = []
        self.shapes: list[Shape] = []
        self.stored: dict[int, View] = {}
        self.constants: list[float] = []
        self.scratch_bytes = 0
        for position, (name, *arguments) in enumerate(program.code):
            if name == "constant":
                self.constant(float.fromhex(arguments[0]))
            elif name == "input":
                char, _, strides = signature[arguments[0]]
                shape = (*self.program_shapes.inputs[position], 1)
                strides = along(arguments[1], strides, self.ndim, 0)
                strides = tuple([stride if n > 1 else 0 for n, stride in zip(shape, strides)])
                self.read(shape, View(FIRST_INPUT + arguments[0], 0, *_element(char), strides))
            else:
                self.apply(name, *arguments)

    def apply(self, name: str, *operands: int) -> int:
        shapes = [self.shapes[operand] for operand in operands]
        self.code.append((name, *operands))
        self.shapes.append(tuple(map(max, shapes[0], *shapes)))
        return len(self.code) - 1

    def read(self, shape: Shape, view: View) -> int:
        """Add a value that is in memory. Its shape is 1 along the axes where it repeats."""
        self.stored[len(self.code)] = view
        self.code.append(("input",))
        self.shapes.append(view.shape(shape))
        return len(self.code) - 1

    def constant(self, value: float) -> int:
        offset, shape = 8 * len(self.constants), (1,) * self.ndim
        self.constants.append(value)
        return self.read(shape, self.dense(CONSTANTS, offset, shape, ()))

    def size(self, position: int) -> int:
        return math.prod(self.shapes[position])

    def affordable(self, size: int, cells: int) -> bool:
        """Whether so many values are worth storing, to spare their recomputation in `cells`."""
        if size <= 1 << 17:
            return size * 2 <= cells
        return size * 16 <= cells and size <= max(1 << 21, self.largest_input)

    def dense(self, array: int, offset: int, shape: Shape, order: Sequence[int]) -> View:
        """A view without gaps, whose axes lie in this order, outermost first."""
        strides, stride = [0] * self.ndim, self.itemsize
        for axis in reversed(order):
            strides[axis] = stride if shape[axis] > 1 else 0
            stride *= shape[axis]
        return View(array, offset, self.dtype, self.itemsize, tuple(strides))

    def temporary(self, shape: Shape, inner: Sequence[int] = ()) -> View:
        """Room in the scratch area, with the axes `inner` last."""
        order = [axis for axis in range(self.ndim) if axis not in inner] + list(inner)
        offset = self.scratch_bytes
        self.scratch_bytes += -(-math.prod(shape) * self.itemsize // 64) * 64
        return self.dense(SCRATCH, offset, shape, order)


@lru_cache
def _element(code: str) -> tuple[str, int]:
    return np.dtype(code).name, np.dtype(code).itemsize
