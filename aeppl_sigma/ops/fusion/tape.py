"""Loops of compiled functions that run natively, with groups of rows in separate threads.

One pass is recorded on arrays that then stay in place, so views cost nothing. A node that has no
native step is called from Python, between the stretches that have.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from types import ModuleType
from typing import Any

from aeppl_sigma.backend.evaluator import Evaluator, leaf_value, toposort
from aeppl_sigma.backend.native import load_kernel
from aeppl_sigma.backend.numpy_ops import basic_index, numpy_function
from aeppl_sigma.ops.fusion.assembler import ELEMENTS
from aeppl_sigma.ops.fusion.op import Fused
from aeppl_sigma.ops.fusion.program import Output, Program
from aeppl_sigma.ops.fusion.staging import plan
from aeppl_sigma.ops.fusion.typical import Cast
from aeppl_sigma.ops.gather import SegmentSum, Take

import aesara.scalar as aes
import numpy as np
from aesara.graph.basic import Apply, Constant
from aesara.tensor import subtensor
from aesara.tensor.basic import Alloc, Join, Split
from aesara.tensor.math import Dot
from aesara.tensor.shape import Reshape

_STAGES, _PRODUCT, _COPY, _ADD = 0, 2, 4, 8
"""Positions in ``step_functions`` of ``c/tape.h``. Those for float32 follow."""

_MOVES = (Join, Split, Alloc, Reshape, Take, subtensor.AdvancedSubtensor)
_ARITHMETIC = {aes.Add: "add", aes.Sub: "subtract", aes.Mul: "multiply", aes.Neg: "negative"}


def can_tape() -> bool:
    """Whether the kernel is there."""
    return load_kernel(Fused.source) is not None


def is_native(function: Evaluator) -> bool:
    """Whether `function` is free of other kernels, which are better given all rows at once."""
    ops = (node.op for node in toposort(function.outputs, function.inputs))
    return all(isinstance(op, (Fused, SegmentSum)) or not getattr(op, "source", 0) for op in ops)


class Loop:
    """Repeats ``state = step(call, *state, *fixed)``, where ``call(function, *arrays)`` computes.

    `step` may only pass arrays on. Rows are independent, and are cut into so many `groups`. The
    arrays from position `by_row` on belong to all rows. Later calls must have the same shapes.
    """

    def __init__(self, step: Callable, arrays: Sequence[Any], by_row: int, groups: int) -> None:
        kernel: Any = load_kernel(Fused.source)
        self._arrays, self._replay = [np.array(x, order="C") for x in arrays], kernel.replay
        self._tapes, self._stretches = [_Tape(kernel) for _ in range(groups)], []
        for i, tape in enumerate(self._tapes):
            own = [np.split(x, groups)[i] for x in self._arrays[:by_row]]
            for old, new in zip(own, state := step(tape.call, *own, *self._arrays[by_row:])):
                tape.move(_addresses(new), new.dtype, old)
        self._size, self._ns = len(state), groups * tape.ns
        columns = zip(*(tape.steps for tape in self._tapes), strict=True)
        for is_python, part in groupby(columns, lambda steps: callable(steps[0])):
            self._stretches.append(sum(part, ()) if is_python else np.stack(list(part), 1))

    def __call__(self, count: int, *arrays: Any) -> list[np.ndarray]:
        """The state after `count` steps."""
        for own, x in zip(self._arrays, arrays):
            own[...] = x
        # Threads wait for each other only where Python has a turn.
        rounds, count = (1, count) if len(self._stretches) == 1 else (count, 1)
        with np.errstate(all="ignore"):
            for stretch in self._stretches * rounds:
                if isinstance(stretch, tuple):
                    for function in stretch:
                        function()
                else:
                    self._replay(stretch, count, self._ns * stretch.shape[1] / self._length)
        return [x.copy() for x in self._arrays[: self._size]]

    @property
    def _length(self) -> int:
        return len(self._tapes[0].steps)


def _address(x: np.ndarray) -> int:
    return x.__array_interface__["data"][0]


def _addresses(x: np.ndarray) -> np.ndarray:
    """That of each entry."""
    offsets = (i * stride for i, stride in zip(np.indices(x.shape, sparse=True), x.strides))
    return np.asarray(sum(offsets, _address(x)))


def _is_real(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.char in "df" and x.size > 0


class _Tape:
    """`steps` are native ones or Python functions. They take about so many `ns`."""

    def __init__(self, kernel: ModuleType) -> None:
        self.kernel, self.ns, self.steps, self._kept = kernel, 0.0, list[Any](), list[Any]()

    def _add(self, function: int, words: Any, ns: float, *kept: Any) -> None:
        words = np.array(words, "int64")
        self._kept += [words, *kept]
        self.steps.append((function, _address(words)))
        self.ns += ns + 100
        self.kernel.replay([self.steps[-1:]], 1, 0)

    def call(self, function: Evaluator, *arrays: Any) -> list[np.ndarray]:
        """The arrays in which each pass leaves the results of `function`."""
        values = dict(zip(function.inputs, arrays))

        def value(x: Any) -> Any:
            found = values[x] if x in values else leaf_value(x)
            return np.asarray(found) if isinstance(found, np.generic) else found

        for node in toposort(function.outputs, function.inputs):
            inputs = list(map(value, node.inputs))
            values.update(zip(node.outputs, self._native(node, inputs) or self._other(node, inputs)))
            self._kept += inputs
        self._kept += (results := list(map(value, function.outputs)))
        return results

    def _native(self, node: Apply, inputs: list[Any]) -> list[np.ndarray] | None:
        """The outputs of `node`, if it is one that computes and has a native step."""
        op, first = node.op, inputs[0]
        if isinstance(op, Fused) and all(x.dtype.name in ELEMENTS for x in inputs):
            return self._program(op.fused, inputs)
        if not _is_real(first):
            return None
        if isinstance(op, Cast):
            return [first if first.dtype == op.dtype else self._dense(first, op.dtype)]
        if all(map(_is_real, inputs)):
            dtype, axes = np.result_type(*inputs), range(first.ndim)
            if (name := _ARITHMETIC.get(type(getattr(op, "scalar_op", 0)))) and _is_map(node):
                code = [("input", i, tuple(axes)) for i in range(node.nin)]
                output = Output(node.nin, "sum", tuple(axes), own := tuple(range(node.nin)))
                return self._program(Program((*code, (name, *own)), (output,), len(axes), dtype.name), inputs)
            if isinstance(op, Dot) and first.ndim == 2:
                left, right = (
                    np.array(x, dtype, order="C") if _are_fixed([own]) else self._dense(x, dtype)
                    for own, x in zip(node.inputs, inputs)
                )
                out = np.empty((len(left), *right.shape[1:]), dtype)
                words = *map(_address, (left, right, out)), *left.shape, right[0].size
                self._add(_PRODUCT + (dtype == "f"), words, out.size * len(right) / 50, left, right)
                return [out]
        if isinstance(op, SegmentSum) and _are_fixed(node.inputs[1:]):
            shape = (*first.shape[: op.axis], int(inputs[2]), *first.shape[op.axis + 1 :])
            start, index = np.zeros(shape, first.dtype), (*[slice(None)] * op.axis, inputs[1])
            return [self._incremented(start, first, index, True)]
        if isinstance(op, subtensor.IncSubtensor) and _are_fixed(node.inputs[2:]) and _is_real(inputs[1]):
            index = basic_index(op, *inputs[2:])
            return [self._incremented(first, inputs[1], index, not op.set_instead_of_inc)]
        return None

    def _other(self, node: Apply, inputs: list[Any]) -> list[Any]:
        """The outputs of a `node` that gives views, moves entries about, or must be called."""
        function = numpy_function(node.op, node)

        def results(values: Sequence[Any]) -> list[Any]:
            with np.errstate(all="ignore"):
                return list(function(*values)) if node.nout > 1 else [function(*values)]

        outputs, data = results(inputs), inputs[1:] if isinstance(node.op, Join) else inputs[:1]
        is_fixed = isinstance(node.inputs[0], Constant) if isinstance(node.op, Join) else _are_fixed(node.inputs[1:])
        if is_fixed and getattr(node.op, "view_map", 0) and np.may_share_memory(outputs[0], data[0]):
            return outputs
        if is_fixed and isinstance(node.op, _MOVES) and all(map(_is_real, data)):
            if node.outputs[0].dtype == "float64":  # which holds an address exactly
                # The lowest bit marks the entries that are float32.
                marked = {id(x): _addresses(x) + 1.0 * (x.dtype == "f") for x in data}
                sources = [x.astype(int) for x in results([marked.get(id(x), x) for x in inputs])]
                outputs = [np.empty(x.shape, np.result_type(*data)) for x in sources]
                for source, out in zip(sources, outputs):
                    for bit in {x.dtype == "f" for x in data}:
                        own = source % 2 == bit
                        self.move(source[own] - bit, np.dtype("df"[bit]), out, own)
                return outputs
        outputs = [np.array(x) for x in outputs]
        self.steps.append(partial(_refill, outputs, results, inputs))
        return outputs

    def _program(self, program: Program, inputs: list[np.ndarray]) -> list[np.ndarray]:
        signature = tuple((x.dtype.char, x.shape, x.strides) for x in inputs)
        words = np.frombuffer(packed := plan(program, signature, self.kernel), "int64")
        outputs = self.kernel.run((packed,), tuple(inputs))
        outputs = list(outputs) if len(program.outputs) > 1 else [outputs]
        single, _, _, constants, stages, size, ns = words[:7].tolist()
        header = 7 + constants + sum(2 + 2 * x.ndim for x in inputs) + sum(1 + x.ndim for x in outputs)
        scratch = np.empty(size + 128, "uint8")
        arrays = scratch[-_address(scratch) % 64 :], words[7:], *inputs, *outputs
        own = _address(words[header:]), stages, *map(_address, arrays)
        self._add(_STAGES + single, own, ns, arrays)
        return outputs

    def move(self, sources: Any, dtype: Any, out: np.ndarray, index: Any = ..., adds: bool = False) -> None:
        """Copy or add the values of `dtype` at the addresses `sources` to ``out[index]``."""
        sources, targets = (x.ravel() for x in np.broadcast_arrays(sources, _addresses(out)[index]))
        jumps = (np.diff(sources, prepend=0) != dtype.itemsize) | (np.diff(targets, prepend=0) != out.itemsize)
        runs = np.zeros((len(starts := np.flatnonzero(jumps)) + 1, 3), "int64")
        runs[:-1].T[:] = sources[starts], targets[starts], np.diff(starts, append=len(sources))
        function = (_ADD if adds else _COPY) + 2 * (dtype == "f") + (out.dtype == "f")
        self._add(function, runs, len(runs) + len(sources) / 8, out)

    def _dense(self, x: np.ndarray, dtype: Any, copy: bool = False) -> np.ndarray:
        """`x` in C order."""
        if copy or x.dtype != dtype or not x.flags.c_contiguous:
            self._kept.append(x)
            self.move(_addresses(x), x.dtype, x := np.empty(x.shape, dtype))
        return x

    def _incremented(self, x: np.ndarray, y: np.ndarray, index: Any, adds: bool) -> np.ndarray:
        self.move(_addresses(y), y.dtype, out := self._dense(x, y.dtype, True), index, adds)
        return out


def _is_map(node: Apply) -> bool:
    return node.nin <= 2 and not hasattr(node.op, "axis")


def _are_fixed(variables: Sequence[Any]) -> bool:
    return all(isinstance(x, Constant) for x in variables)


def _refill(outputs: list[np.ndarray], results: Callable, inputs: list[Any]) -> None:
    for own, x in zip(outputs, results(inputs)):
        own[...] = x
