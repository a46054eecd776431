"""Loops of compiled functions that run natively, with groups of rows in separate threads.

One pass is recorded on arrays that then stay in place, so views cost nothing. A node that has no
native step is called from Python, between the stretches of those that have.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from aeppl_sigma.backend.evaluator import Evaluator, leaf_value, toposort
from aeppl_sigma.backend.native import load_kernel
from aeppl_sigma.backend.numpy_ops import basic_index, numpy_function
from aeppl_sigma.ops.fusion.assembler import ELEMENTS
from aeppl_sigma.ops.fusion.emit import BroadcastShape
from aeppl_sigma.ops.fusion.op import Fused
from aeppl_sigma.ops.fusion.program import Output, Program
from aeppl_sigma.ops.fusion.staging import plan
from aeppl_sigma.ops.fusion.typical import Cast
from aeppl_sigma.ops.gather import SegmentSum, Take
from aeppl_sigma.ops.kernel_op import KernelOp, PassThrough
from aeppl_sigma.ops.pick import Pick, PickGradient
from aeppl_sigma.ops.reshaping import CheckedReshape

import aesara.scalar as aes
import numpy as np
from aesara.graph.basic import Apply
from aesara.graph.op import HasInnerGraph, Op
from aesara.tensor.basic import Alloc, Join, Split
from aesara.tensor.elemwise import Elemwise
from aesara.tensor.math import Dot
from aesara.tensor.shape import Reshape, Shape, Shape_i
from aesara.tensor.subtensor import AdvancedSubtensor, IncSubtensor

_STAGES, _PRODUCT, _COPY, _ADD = 0, 2, 4, 8
"""Positions in ``step_functions`` of ``c/tape.h``. Those for float32 follow."""

_TIME_SLICE, _REST = 2e-3, 20
"""Threads that lose so many seconds had to queue for a core. They rest so many times as long."""

_MOVES = (Join, Split, Alloc, Reshape, Take, AdvancedSubtensor)
_ARITHMETIC = {aes.Add: "add", aes.Sub: "subtract", aes.Mul: "multiply", aes.Neg: "negative"}


def splits_well(op: Op) -> bool:
    """Whether `op` is native or cheap. Other kernels and loops are better given all their rows."""
    is_light = isinstance(op, (Fused, SegmentSum, Take, Pick, PickGradient, BroadcastShape))
    is_light |= isinstance(op, (CheckedReshape, PassThrough))
    return is_light or not isinstance(op, (KernelOp, HasInnerGraph))


class Loop:
    """Repeats ``state = step(call, *arrays)``, in which ``call(function, *arguments)`` computes.

    The state is the first few `arrays`. `step` itself may only pass arrays on, and none from one
    place in the state to another. The first `by_row` have independent rows, which are cut into so
    many `groups`. Calls may not overlap, and all need the same shapes. One raises
    `NotImplementedError` if those of any results change.
    """

    _busy_until = 0.0
    """Until then the caller runs all groups, as on a busy machine it would wait for the others."""

    def __init__(self, step: Callable, arrays: Sequence[Any], by_row: int, groups: int) -> None:
        self._arrays, self._tapes = [np.array(x, order="C") for x in arrays], []
        for i in range(groups):
            own = [np.split(x, groups)[i] for x in self._arrays[:by_row]] + self._arrays[by_row:]
            self._tapes.append(tape := _Tape(own))
            with np.errstate(all="ignore"):
                state = step(tape.call, *own)
            for old, new in zip(own, state):
                tape.move(_addresses(new), new.dtype, old)
        self._state, self._fastest = self._arrays[: len(state)], np.inf
        self._shared, self._alone = list[Callable](), list[Callable]()
        columns = zip(*(own.steps for own in self._tapes), strict=True)
        for is_python, part in groupby(columns, lambda steps: callable(steps[0])):
            if is_python:
                self._shared += (functions := sum(part, ()))
                self._alone += functions
            else:
                steps = np.stack(list(part), 1)
                self._shared.append(partial(tape.kernel.replay, steps, float(steps[..., 2].sum())))
                self._alone.append(partial(tape.kernel.replay, steps, 0))

    def __call__(self, count: int, *arrays: Any) -> list[np.ndarray]:
        """The state after `count` steps."""
        for own, x in zip(self._arrays, arrays):
            own[...] = x
        # Threads wait for each other only where Python has a turn.
        rounds, length = (1, count) if len(self._shared) == 1 else (count, 1)
        is_shared = (start := time.perf_counter()) > Loop._busy_until
        with np.errstate(all="ignore"):
            for stretch in (self._shared if is_shared else self._alone) * rounds:
                stretch(length)
        seconds = time.perf_counter() - start
        self._fastest = min(self._fastest, seconds / count)
        if is_shared and (lost := seconds - 2 * self._fastest * count) > _TIME_SLICE:
            Loop._busy_until = start + min(_REST * lost, 1)
        return [x.copy() for x in self._state]


class _Tape:
    """`steps`, each a Python function or a ``Step``, from the values of some arrays."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self.kernel: Any = load_kernel(Fused.source)
        self.steps, self._kept, self._varying = list[Any](), [*arrays], set(map(id, arrays))

    def _add(self, function: int, words: Any, ns: float, *kept: Any) -> None:
        self._kept += [words := np.array(words, "int64"), *kept]
        self.steps.append((function, _address(words), int(ns) + 100))
        self.kernel.replay([self.steps[-1:]], 0, 1)

    def _are_fixed(self, values: Sequence[Any]) -> bool:
        return self._varying.isdisjoint(map(id, values))

    def call(self, function: Evaluator, *arguments: Any) -> list[np.ndarray]:
        """The arrays in which each pass leaves the results of `function`."""
        values = dict(zip(function.inputs, arguments))

        def value(x: Any) -> Any:
            found = values[x] if x in values else leaf_value(x)
            self._kept.append(found := np.asarray(found) if np.isscalar(found) else found)
            return found

        for node in toposort(function.outputs, function.inputs):
            inputs = list(map(value, node.inputs))
            if self._are_fixed(inputs) or isinstance(node.op, (Shape, Shape_i, BroadcastShape)):
                outputs = _listing(node)(*inputs)
            else:
                outputs = self._computed(node, inputs) or self._moved(node, inputs)
                self._kept += outputs
                self._varying.update(map(id, outputs))
            values.update(zip(node.outputs, outputs))
        return list(map(value, function.outputs))

    def _computed(self, node: Apply, inputs: list[Any]) -> list[np.ndarray] | None:
        """The outputs of `node`, if it computes and has a native step."""
        op, (x, *others) = node.op, inputs
        if isinstance(op, Fused) and all(own.dtype.name in ELEMENTS for own in inputs):
            return self._program(op.fused, inputs)
        if not _are_real([x]):
            return None
        if isinstance(op, Cast):
            return [x if x.dtype == op.dtype else self._dense(x, op.dtype)]
        if isinstance(op, SegmentSum) and self._are_fixed(others):
            out = self._copy(np.zeros((*x.shape[: op.axis], others[1], *x.shape[op.axis + 1 :])))
            self.move(_addresses(x), x.dtype, out, (*[slice(None)] * op.axis, others[0]), True)
            return [out]
        if isinstance(op, IncSubtensor) and self._are_fixed(others[1:]) and _are_real(others[:1]):
            y, index = others[0], basic_index(op, *others[1:])
            is_blank = self._are_fixed([x]) and not x.any()
            out = self._copy(x, y.dtype if is_blank else np.result_type(x, y))
            self.move(_addresses(y), y.dtype, out, index, not op.set_instead_of_inc)
            return [out]
        if node.nin > 2 or not _are_real(others):
            return None
        dtype, axes, own = np.result_type(*inputs), tuple(range(x.ndim)), tuple(range(node.nin))
        if isinstance(op, Elemwise) and (name := _ARITHMETIC.get(type(op.scalar_op))):
            code = (*(("input", i, axes) for i in own), (name, *own))
            output = Output(node.nin, "sum", axes, own)
            return self._program(Program(code, (output,), x.ndim, dtype.name), inputs)
        if isinstance(op, Dot) and x.ndim == 2:
            x, y = (self._dense(each, dtype) for each in inputs)
            out = np.empty((len(x), *y.shape[1:]), dtype)
            words = *map(_address, (x, y, out)), *x.shape, y[0].size
            self._add(_PRODUCT + (dtype == "f"), words, out.size * len(y) / 50, x, y)
            return [out]
        return None

    def _moved(self, node: Apply, inputs: list[Any]) -> list[np.ndarray]:
        """The outputs of a `node` that gives a view, moves entries about, or else is called."""
        op, function, split = node.op, _listing(node), (inputs[:1], inputs[1:])
        outputs, (data, indices) = function(*inputs), split[::-1] if isinstance(op, Join) else split
        if self._are_fixed(indices):
            if getattr(op, "view_map", None) and np.may_share_memory(outputs[0], data[0]):
                return outputs
            if isinstance(op, _MOVES) and _are_real(data) and node.outputs[0].dtype == "float64":
                # The node moves the addresses. Their lowest bit marks entries that are float32.
                marked = {id(x): _addresses(x) + float(x.dtype == "f") for x in data}
                outputs = [np.empty(x.shape, np.result_type(*data)) for x in outputs]
                for sources, out in zip(function(*(marked.get(id(x), x) for x in inputs)), outputs):
                    for bit in sorted({x.dtype == "f" for x in data}):
                        own = sources.astype(int) & 1 == bit
                        self.move(sources[own].astype(int) - bit, np.dtype("df"[bit]), out, own)
                return outputs
        outputs = [np.array(x) for x in outputs]

        def refill(_: int) -> None:
            for own, x in zip(outputs, function(*inputs)):
                if getattr(x, "shape", None) != own.shape:
                    raise NotImplementedError(f"{op} gives no array of a fixed shape.")
                own[...] = x

        refill(1)
        self.steps.append(refill)
        return outputs

    def _program(self, program: Program, inputs: list[np.ndarray]) -> list[np.ndarray]:
        packed = plan(
            program, tuple((x.dtype.char, x.shape, x.strides) for x in inputs), self.kernel
        )
        words, outputs = np.frombuffer(packed, "int64"), self.kernel.run((packed,), tuple(inputs))
        outputs = list(outputs) if len(program.outputs) > 1 else [outputs]
        is_single, _, _, constants, stages, size, ns = words[:7].tolist()
        signature = sum(2 + 2 * x.ndim for x in inputs) + sum(1 + x.ndim for x in outputs)
        first, scratch = words[7 + constants + signature :], np.empty(size + 128, "uint8")
        arrays = scratch[-_address(scratch) % 64 :], words[7:], *inputs, *outputs
        self._add(
            _STAGES + is_single, [_address(first), stages, *map(_address, arrays)], ns, arrays
        )
        return outputs

    def move(
        self, sources: Any, dtype: Any, out: Any, index: Any = ..., adds: bool = False
    ) -> None:
        """Copy or add the values of `dtype` at the addresses `sources` to ``out[index]``."""
        ends = np.reshape(np.broadcast_arrays(sources, _addresses(out)[index]), (2, -1))
        jumps = np.diff(ends, prepend=0) != [[dtype.itemsize], [out.itemsize]]
        runs = np.zeros((len(starts := np.flatnonzero(jumps.any(0))) + 1, 3), "int64")
        runs[:-1, :2], runs[:-1, 2] = ends.T[starts], np.diff(starts, append=ends.shape[1])
        function = (_ADD if adds else _COPY) + 2 * (dtype == "f") + (out.dtype == "f")
        self._add(function, runs, len(runs) + ends.size / 16, out)

    def _copy(self, x: np.ndarray, dtype: Any = float) -> np.ndarray:
        self._kept.append(x)
        self.move(_addresses(x), x.dtype, out := np.empty(x.shape, dtype))
        return out

    def _dense(self, x: np.ndarray, dtype: Any) -> np.ndarray:
        if self._are_fixed([x]) or (x.dtype == dtype and x.flags.c_contiguous):
            return np.asarray(x, dtype, order="C")
        return self._copy(x, dtype)


def _listing(node: Apply) -> Callable[..., list[Any]]:
    function = numpy_function(node.op, node)
    return lambda *inputs: list(function(*inputs)) if node.nout > 1 else [function(*inputs)]


def _are_real(values: Sequence[Any]) -> bool:
    return all(isinstance(x, np.ndarray) and x.dtype.char in "df" and x.size for x in values)


def _address(x: np.ndarray) -> int:
    return x.__array_interface__["data"][0]


def _addresses(x: np.ndarray) -> np.ndarray:
    """That of each entry."""
    offsets = map(np.multiply, np.indices(x.shape, sparse=True), x.strides)
    return np.asarray(sum(offsets, _address(x)))
