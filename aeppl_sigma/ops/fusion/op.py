"""The Ops that run a program."""

from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any

from aeppl_sigma.backend.numpy_ops import NodeFunction, for_node
from aeppl_sigma.ops.arrays import NUMPY
from aeppl_sigma.ops.fusion.arrays import ArrayRunner
from aeppl_sigma.ops.fusion.assembler import ELEMENTS
from aeppl_sigma.ops.fusion.program import Program
from aeppl_sigma.ops.fusion.speculation import speculating
from aeppl_sigma.ops.fusion.staging import plan
from aeppl_sigma.ops.kernel_op import KernelOp

import numpy as np
from aesara.graph.basic import Apply, Variable
from aesara.tensor.type import TensorType

KEPT_PLANS = 16
"""The kernel picks among a node's latest plans, so switching between their shapes is free."""


class ProgramOp(KernelOp):
    """An Op whose three forms all follow from one `Program`."""

    source = "interpreter.cpp"

    def program(self, node: Apply) -> Program:
        raise NotImplementedError

    def numpy_form(self, node: Apply) -> NodeFunction:
        def runner(program: Program) -> NodeFunction:
            run = ArrayRunner(program, NUMPY)
            return run if len(program.outputs) > node.nout else for_node(run, node)

        return speculating(self.program(node), runner)

    def native_form(self, node: Apply, kernel: ModuleType) -> NodeFunction:
        return speculating(self.program(node), partial(_planned, kernel=kernel))

    def jax_form(self, node: Apply) -> NodeFunction:
        from aeppl_sigma.ops.fusion.pallas import PallasRunner

        return for_node(PallasRunner(self.program(node)), node)


def _planned(program: Program, kernel: ModuleType) -> NodeFunction:
    run = kernel.run
    plans: tuple[bytes, ...] = ()

    def call(*values: Any) -> Any:
        nonlocal plans
        if (result := run(plans, values)) is not None:
            return result
        arrays = tuple([_readable(value, program.dtype) for value in values])
        if (result := run(plans, arrays)) is not None:
            return result
        signature = tuple([(x.dtype.char, x.shape, x.strides) for x in arrays])
        plans = with_new = (plan(program, signature, kernel), *plans[: KEPT_PLANS - 1])
        return run(with_new, arrays)

    return call


_READABLE = {np.dtype(name) for name in ELEMENTS}


def _readable(value: Any, dtype: str) -> np.ndarray:
    array = np.asarray(value)
    return array if array.dtype in _READABLE and array.flags.aligned else array.astype(dtype)


class Fused(ProgramOp):
    """What the fusion rewrite leaves: any program, with outputs of these static shapes."""

    __props__ = ("fused", "shapes")

    def __init__(self, fused: Program, shapes: Sequence[tuple[int | None, ...]]) -> None:
        self.fused, self.shapes = fused, tuple(shapes)

    def make_node(self, *inputs: Variable) -> Apply:
        types = [TensorType(self.fused.dtype, shape) for shape in self.shapes]
        return Apply(self, inputs, [output.make_variable() for output in types])

    def program(self, node: Apply) -> Program:
        return self.fused

    def __str__(self) -> str:
        names = dict.fromkeys(instruction[0] for instruction in self.fused.code)
        steps = ", ".join(name for name in names if name not in ("input", "constant"))
        reductions = dict.fromkeys(output.reduction for output in self.fused.outputs)
        return f"Fused{{{steps} -> {', '.join(reductions)}}}"
