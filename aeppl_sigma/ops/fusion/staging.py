"""Plan a program for the native interpreter, given the shapes and strides of its inputs.

A plan is a list of stages, each one pass over some cells. Values that vary along few axes are
computed by earlier, smaller stages, and the partial results of tasks are joined by later ones.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from types import ModuleType
from typing import Any

from aeppl_sigma.ops.fusion import assembler, tiling
from aeppl_sigma.ops.fusion.assembler import Store
from aeppl_sigma.ops.fusion.program import IDENTITIES, Layout, Program, Shape, along, needed
from aeppl_sigma.ops.fusion.tiling import Tiling, View

import numpy as np

Signature = tuple[tuple[str, Shape, Shape], ...]
"""The type character, shape and strides of each input."""

_SCRATCH, _CONSTANTS, _FIRST_INPUT = range(3)
_NS_PER_CYCLE = 0.3


@lru_cache(maxsize=1024)
def plan(program: Program, signature: Signature, kernel: ModuleType) -> bytes:
    """What ``kernel.run`` needs to run `program` on inputs of this signature."""
    return _Planner(program, signature, kernel).words()


@lru_cache
def _machine(kernel: ModuleType) -> tuple[dict[str, int], int]:
    names, vector_bytes = kernel.describe()
    return {name: opcode for opcode, name in enumerate(names.split())}, vector_bytes


class _Planner:
    """Its shapes have one more axis than the program's, the last, which runs over tasks."""

    def __init__(self, program: Program, signature: Signature, kernel: ModuleType) -> None:
        self.program, self.signature = program, signature
        self.layout = Layout(program, [shape for _, shape, _ in signature])
        self.ndim = program.ndim + 1
        self.itemsize = np.dtype(program.dtype).itemsize
        self.opcodes, vector_bytes = _machine(kernel)
        self.lanes = vector_bytes // self.itemsize
        self.largest_input = max([math.prod(shape) for _, shape, _ in signature], default=1)
        self.code: list[tuple[Any, ...]] = []
        self.shapes: list[Shape] = []
        self.stored: dict[int, View] = {}
        self.constants: list[float] = []
        self.stages: list[list[int]] = []
        self.scratch_bytes = 0
        self.total_ns = 0.0

    def words(self) -> bytes:
        for instruction in self.program.code:
            self._declare(instruction)
        for cells, indices in self.layout.groups().items():
            self._outputs((*cells, 1), indices)
        constants = np.zeros(len(self.constants), "int64")
        constants.view(self.program.dtype)[:: 8 // self.itemsize] = self.constants
        words = [self.itemsize == 4, len(self.signature), len(self.program.outputs), len(constants)]
        words += [len(self.stages), self.scratch_bytes, int(self.total_ns), *constants.tolist()]
        for char, shape, strides in self.signature:
            words += [np.dtype(char).num, len(shape), *shape, *strides]
        for index in range(len(self.program.outputs)):
            words += [len(self.layout.shape(index)), *self.layout.shape(index)]
        for stage in self.stages:
            words += stage
        return np.array(words, "int64").tobytes()

    def _declare(self, instruction: tuple[Any, ...]) -> int:
        position, (name, *arguments) = len(self.code), instruction
        if name == "constant":
            offset, shape = 8 * len(self.constants), (1,) * self.ndim
            self.constants.append(float.fromhex(arguments[0]))
            return self._value(shape, self._dense(_CONSTANTS, offset, shape, ()))
        if name == "input":
            char, _, strides = self.signature[arguments[0]]
            shape = (*self.layout.inputs[position], 1)
            strides = along(arguments[1], strides, self.ndim, 0)
            strides = tuple([stride if n > 1 else 0 for n, stride in zip(shape, strides)])
            view = View(_FIRST_INPUT + arguments[0], 0, *_element(char), strides)
            return self._value(shape, view)
        self.code.append(instruction)
        shapes = [self.shapes[argument] for argument in arguments]
        self.shapes.append(tuple(map(max, shapes[0], *shapes)))
        return position

    def _value(self, shape: Shape, view: View) -> int:
        """Add a value that is already in memory."""
        self.stored[len(self.code)] = view
        self.code.append(("input",))
        self.shapes.append(shape)
        return len(self.code) - 1

    def _dense(self, array: int, offset: int, shape: Shape, order: Sequence[int]) -> View:
        strides, stride = [0] * self.ndim, self.itemsize
        for axis in reversed(order):
            strides[axis] = stride if shape[axis] > 1 else 0
            stride *= shape[axis]
        return View(array, offset, self.program.dtype, self.itemsize, tuple(strides))

    def _temporary(self, shape: Shape, order: Sequence[int]) -> View:
        offset = self.scratch_bytes
        self.scratch_bytes += -(-math.prod(shape) * self.itemsize // 64) * 64
        return self._dense(_SCRATCH, offset, shape, order)

    def _outputs(self, cells: Shape, indices: list[int]) -> None:
        together = []
        for index in indices:
            output, shape = self.program.outputs[index], (*self.layout.results[index], 1)
            order = [label for label in output.labels if label is not None]
            view = self._dense(_FIRST_INPUT + len(self.signature) + index, 0, shape, order)
            if 0 in shape:
                continue
            if 0 in cells:
                fill = self._declare(("constant", IDENTITIES[output.reduction].hex()))
                self._stage(shape, [Store(fill, "sum", view)])
            elif shape == cells:
                together.append(Store(output.value, "sum", view))
            elif output.reduction == "logsumexp":
                self._stage(cells, [Store(output.value, output.reduction, view)])
            else:
                together.append(Store(output.value, output.reduction, view))
        if together:
            self._stage(cells, together)

    def _reused(self, position: int, cells: int) -> bool:
        """Whether a value is small enough, beside `cells`, to be worth a stage of its own."""
        size = math.prod(self.shapes[position])
        if cells < 1024 or size * 2 > cells:
            return False
        return size <= 1 << 17 or (size * 16 <= cells and size <= max(1 << 21, self.largest_input))

    def _stage(self, cells: Shape, stores: list[Store]) -> None:
        size, roots = math.prod(cells), [store.value for store in stores]
        reused = {p for p in needed(self.code, roots, self.stored) if self._reused(p, size)}
        order = needed(self.code, roots, reused | self.stored.keys())
        steps = {p: self.code[p] for p in order if p not in reused and p not in self.stored}
        sources = [position for position in order if position not in steps]
        steps = assembler.compound(steps, roots, self.shapes)
        work = assembler.cycles(steps, stores)
        targets = [store.view for store in stores]

        # Reused values are laid out to suit this stage, so they have no say in its loops.
        views = [
            self.stored.get(p) or self._dense(0, 0, self.shapes[p], range(self.ndim))
            for p in sources
        ]
        fixed = [view for position, view in zip(sources, views) if position not in reused]
        loops = tiling.merged_loops(cells, views + targets)
        inner = tiling.best_column(loops, fixed, targets, work, self.lanes).axes
        self._hoist([position for position in sources if position in reused], inner)
        loads = {position: self.stored[position] for position in sources}
        views = [*loads.values(), *targets]
        loops = tiling.merged_loops(cells, views)
        column = next((loop for loop in loops if inner and inner[-1] in loop.axes), loops[-1])

        registers = assembler.allocate(sources, steps, roots)
        busy = max(registers.values()) + 2 - sum(math.prod(self.shapes[p]) == 1 for p in sources)
        repeats = [self.shapes[position] for position in steps]
        loops, row, at = tiling.tile(
            loops, column, views, repeats, busy, (self.lanes, self.itemsize)
        )
        total_ns = (work + len(sources)) * _NS_PER_CYCLE * size / min(self.lanes, column.extent)
        chosen = tiling.schedule(loops, row, at, targets, cells, total_ns)
        parts = [self._per_task(store, cells, chosen) for store in stores]
        self.total_ns += total_ns
        self.stages.append(
            assembler.stage_words(chosen, loads, steps, parts, registers, self.opcodes, total_ns)
        )
        for store, part in zip(stores, parts):
            if part is not store:
                shape = (*_varying(cells, store.view)[:-1], chosen.tasks)
                view = part.view._replace(strides=(*part.view.strides[:-1], part.task_step))
                self._stage(shape, [store._replace(value=self._value(shape, view))])

    def _hoist(self, positions: list[int], inner: tuple[int, ...]) -> None:
        """Make sure these values are in memory, and are dense along the axes `inner`."""
        order = [axis for axis in range(self.ndim) if axis not in inner] + list(inner)
        groups: dict[Shape, list[int]] = {}
        for position in positions:
            view = self.stored.get(position)
            if view is None or (view.strides[inner[-1]] and not self._is_direct(view, inner[-1])):
                groups.setdefault(self.shapes[position], []).append(position)
        for shape in sorted(groups, key=math.prod):
            stores = [Store(p, "sum", self._temporary(shape, order)) for p in groups[shape]]
            self._stage(shape, stores)
            self.stored.update({store.value: store.view for store in stores})

    def _is_direct(self, view: View, axis: int) -> bool:
        return view.dtype == self.program.dtype and not view.scattered(axis)

    def _per_task(self, store: Store, cells: Shape, chosen: Tiling) -> Store:
        """`store`; or, if tasks would share its results, a store to a temporary for each task."""
        if chosen.tasks == 1 or chosen.loops[chosen.split].stride(store.view):
            return store
        shape = _varying(cells, store.view)
        order = sorted(range(self.ndim - 1), key=lambda axis: -store.view.strides[axis])
        view = self._temporary((*shape[:-1], chosen.tasks), [self.ndim - 1, *order])
        own = view._replace(strides=(*view.strides[:-1], 0))
        return Store(store.value, store.reduction, own, view.strides[-1])


@lru_cache
def _element(char: str) -> tuple[str, int]:
    return np.dtype(char).name, np.dtype(char).itemsize


def _varying(cells: Shape, view: View) -> Shape:
    return tuple(n if stride else 1 for n, stride in zip(cells, view.strides))
