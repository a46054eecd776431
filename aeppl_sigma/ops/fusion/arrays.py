"""Run a program on whole arrays, a block at a time, with NumPy or a library like it."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from aeppl_sigma.backend.numpy_ops import scalar_functions
from aeppl_sigma.ops.arrays import Arrays
from aeppl_sigma.ops.fusion.program import (
    IDENTITIES,
    Labels,
    Program,
    ProgramShapes,
    Shape,
    needed,
    operands,
)

import aesara.scalar as aes
import numpy as np

_ARITHMETIC = ("add", "subtract", "multiply", "divide", "negative", "abs", "sign", "floor", "power")
_ELEMENTARY = ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "arctan")
_ORDER = ("maximum", "minimum", "equal", "not_equal", "less", "less_equal")
_SPECIAL = ("gammaln", "digamma", "erf", "erfc", "erfcx", "expit")


def functions(xp: Any, special: Any) -> dict[str, Callable[..., Any]]:
    """The meaning of each instruction, in the array library `xp`."""

    def logadd(a: Any, b: Any) -> Any:
        return xp.where(a == -b, xp.where(xp.isinf(a), -xp.inf, a + b), a + b)

    scalar = scalar_functions(xp, special)
    return {
        **{name: getattr(xp, name) for name in _ARITHMETIC + _ELEMENTARY + _ORDER},
        **{name: getattr(special, name) for name in _SPECIAL},
        "logadd": logadd,
        "log1mexp": scalar[aes.Log1mexp],
        "softplus": scalar[aes.Softplus],
        "switch": lambda condition, a, b: xp.where(condition != 0, a, b),
        # For cotangents, in which 0 times anything, and 0 over anything, is 0.
        "scale": lambda a, b: xp.where((a == 0) | (b == 0), 0.0, a * b),
        "shrink": lambda a, b: xp.where(a == 0, 0.0, a / b),
        # The share of exp(part) in exp(whole), with a cap on its log.
        "share": lambda part, whole, cap: xp.where(
            whole == -xp.inf, 0.0, xp.exp(xp.minimum(part - whole, cap))
        ),
    }


def log_sum(x: Any, axes: Any, xp: Any = np, keepdims: bool = False) -> Any:
    """The logsumexp of a NumPy or JAX array, which is -inf for a sum of zeros."""
    peak = x.max(axes, keepdims=True)
    peak = xp.where(xp.isfinite(peak), peak, 0)
    total = xp.log(xp.exp(x - peak).sum(axes, keepdims=True)) + peak
    return total if keepdims else total.squeeze(axes)


def choose(logs: Any, uniforms: Any, xp: Any = np) -> Any:
    """Along the last axis: the index that each uniform falls on, or without any, the largest."""
    if uniforms is None:
        return logs.argmax(-1)
    sums = xp.cumsum(xp.exp(logs - logs.max(-1, keepdims=True)), -1)
    total = sums[..., -1:]
    return ((sums <= uniforms[..., None] * total) & (sums < total)).sum(-1)


class ArrayRunner:
    """Runs a program. Even under XLA, which may store what is read twice, it goes in blocks."""

    def __init__(self, program: Program, arrays: Arrays) -> None:
        self.program, self.arrays, self.xp = program, arrays, arrays.xp
        self.functions = functions(self.xp, arrays.special)
        self.joins = {"sum": operator.add, "max": self.xp.maximum, "logsumexp": self.xp.logaddexp}
        self.joins["logadd"] = self.functions["logadd"]

    def __call__(self, *values: Any) -> list[Any]:
        program, xp = self.program, self.xp
        shapes = ProgramShapes(program, [xp.shape(value) for value in values])
        inputs = {
            position: self._aligned(values[program.code[position][1]], program.code[position][2])
            for position in needed(program.code, [output.value for output in program.outputs])
            if position in shapes.inputs
        }
        results: list[Any] = [None] * len(program.outputs)
        for cells, indices in shapes.groups().items():
            for index, result in zip(indices, self._group(shapes, cells, indices, inputs)):
                kept = [label for label in program.outputs[index].labels if label is not None]
                rest = [axis for axis in range(program.ndim) if axis not in kept]
                results[index] = xp.transpose(result, kept + rest).reshape(shapes.shape(index))
        return results

    def _aligned(self, value: Any, labels: Labels) -> Any:
        """An input, with the program's axes."""
        value = self.xp.asarray(value)
        lengths = dict(zip(labels, value.shape))
        order = sorted(range(len(labels)), key=lambda axis: labels[axis] or 0)
        return value.transpose(order).reshape([lengths.get(a, 1) for a in range(self.program.ndim)])

    def _group(
        self, shapes: ProgramShapes, cells: Shape, indices: list[int], inputs: dict
    ) -> list[Any]:
        outputs = [self.program.outputs[index] for index in indices]
        targets = [shapes.results[index] for index in indices]
        size = math.prod(cells)
        if size == 0:
            fills = [IDENTITIES[output.reduction] for output in outputs]
            return [self.xp.full(s, fill, self.program.dtype) for s, fill in zip(targets, fills)]
        order = needed(self.program.code, [output.value for output in outputs])
        used = {position: inputs[position] for position in order if position in inputs}

        def reduced(arrays: dict[int, Any], cells: Shape) -> list[Any]:
            values = self._values(order, arrays, {output.value for output in outputs})
            return [
                self.reduce(output.reduction, self.xp.broadcast_to(values[output.value], cells), s)
                for output, s in zip(outputs, targets)
            ]

        if size <= self.arrays.block_cells:
            return reduced(used, cells)
        axis = cells.index(max(cells))
        varying = {position: x for position, x in used.items() if x.shape[axis] > 1}

        def merge(index: Any, results: list[Any], length: int) -> list[Any]:
            start = index * step
            block = {i: self.arrays.slice(x, axis, start, length) for i, x in varying.items()}
            parts = reduced(used | block, (*cells[:axis], length, *cells[axis + 1 :]))
            return [
                self.arrays.insert(result, part, axis, start)
                if shape[axis] > 1
                else self.joins[output.reduction](result, part)
                for output, shape, result, part in zip(outputs, targets, results, parts)
            ]

        step = max(1, self.arrays.block_cells * cells[axis] // size)
        results = [
            self.xp.full(shape, IDENTITIES[output.reduction], self.program.dtype)
            for output, shape in zip(outputs, targets)
        ]
        whole, rest = divmod(cells[axis], step)
        results = self.arrays.loop(whole, partial(merge, length=step), results)
        return merge(whole, results, rest) if rest else results

    def _values(self, order: Sequence[int], inputs: dict[int, Any], roots: set[int]) -> dict:
        code, values = self.program.code, dict[int, Any]()
        last_use = {x: i for i in order if i not in inputs for x in operands(code[i])}
        for position in order:
            name, *arguments = code[position]
            if position in inputs:
                value = inputs[position]
            elif name == "constant":
                value = float.fromhex(arguments[0])
            else:
                value = self.functions[name](*(values[argument] for argument in arguments))
            values[position] = self.xp.asarray(value, self.program.dtype)
            for operand in set(operands(code[position])) - roots:
                if last_use.get(operand) == position:
                    del values[operand]
        return values

    def reduce(self, reduction: str, x: Any, shape: Shape) -> Any:
        """A new array: `x` reduced along the axes on which `shape` is 1."""
        xp = self.xp
        axes = tuple(axis for axis, n in enumerate(shape) if n == 1 and x.shape[axis] != 1)
        if not axes:
            return xp.array(x)
        if reduction == "max":
            return x.max(axes, keepdims=True)
        if reduction == "logsumexp":
            return log_sum(x, axes, xp, keepdims=True)
        total = x.sum(axes, keepdims=True)
        if reduction == "logadd":
            return xp.where(x.min(axes, keepdims=True) == -xp.inf, -xp.inf, total)
        return total
