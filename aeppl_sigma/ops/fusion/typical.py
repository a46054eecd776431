"""A compiled function without the work that its typical arguments do not need.

Most of a density's gradient guards against invalid parameters, zeros and overflow. Where an
approximation will do, as for a trajectory's force, the guards that no sample trips are dropped.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

from aeppl_sigma.backend.evaluator import Evaluator, evaluate, leaf_value, toposort
from aeppl_sigma.backend.numpy_ops import NodeFunction, numpy_function
from aeppl_sigma.backend.shapes import Shape
from aeppl_sigma.backend.walks import twin
from aeppl_sigma.ops.fusion.algebra import ONE, ZERO
from aeppl_sigma.ops.fusion.op import Fused
from aeppl_sigma.ops.fusion.program import Program, needed
from aeppl_sigma.ops.fusion.speculation import folded, rewritten
from aeppl_sigma.ops.fusion.terms import Term, apply, number
from aeppl_sigma.ops.kernel_op import KernelOp

import numpy as np
from aesara.graph.basic import Apply, Constant, Variable
from aesara.graph.op import Op
from aesara.tensor.math import Dot

_TESTS = ("equal", "not_equal", "less", "less_equal")
_UNGUARDED = {"scale": "multiply", "shrink": "divide", "logadd": "add"}
_LANES = 16

Samples = Sequence[Sequence[Any]]
"""Several lists of arguments, all of the same shapes."""


def typical(function: Evaluator, samples: Samples) -> Evaluator:
    """A function of the same inputs that agrees with `function` on the `samples`, and near them.

    It takes only their shapes, and what is the same in all of them is a constant in it.
    """
    runs = [dict(zip(function.inputs, sample)) for sample in samples]
    for run in runs:
        evaluate(function.outputs, run)

    def values(x: Variable) -> list[Any]:
        return [run[x] if x in run else leaf_value(x) for run in runs]

    new: dict[Variable, Variable] = {}

    def fixed(x: Variable) -> Variable:
        if x not in new:
            first, *others = values(x)
            is_fixed = all(other is first or np.array_equal(first, other) for other in others)
            new[x] = x.type.make_constant(first) if is_fixed else x
        return new[x]

    # From the outputs back, so that nothing is kept for the sake of a guard that is dropped.
    wanted, nodes = set(map(fixed, function.outputs)), []
    for node in reversed(toposort(function.outputs, function.inputs)):
        if outputs := [x for x in node.outputs if x in wanted]:
            inputs = list(map(fixed, node.inputs))
            if isinstance(node.op, Fused):
                node = _lean(node, inputs, outputs, list(zip(*map(values, node.inputs))))
                inputs = node.inputs
            nodes.append((node, inputs, outputs if isinstance(node.op, Fused) else node.outputs))
            wanted.update(inputs)
    # Other kernels would only transpose their inputs back.
    dense = {x for node, inputs, _ in nodes if _is_other_kernel(node.op) for x in inputs}
    for node, inputs, outputs in reversed(nodes):
        node = twin(node, [new.get(x, x) for x in inputs])
        if isinstance(node.op, Fused) and dense.isdisjoint(outputs):
            new.update(zip(outputs, _longest_last(node, [np.shape(runs[0][x]) for x in outputs])))
        else:
            new.update(zip(outputs, node.outputs))
    return Evaluator(function.inputs, [new[x] for x in function.outputs])


def _is_other_kernel(op: Op) -> bool:
    return isinstance(op, KernelOp) and not isinstance(op, Fused)


def _ends_short(shape: Shape) -> bool:
    lengths = [n for n in shape if n > 1]
    return len(lengths) > 1 and lengths[-1] < _LANES


def _longest_last(node: Apply, shapes: Sequence[Shape]) -> list[Variable]:
    """The outputs of a fused `node`. Where a last axis fills no vector, they are transposed."""
    orders = [
        np.argsort(shape, kind="stable") if _ends_short(shape) else range(len(shape))
        for shape in shapes
    ]
    program, shapes = (
        node.op.fused,
        [tuple(x[i] for i in o) for x, o in zip(node.op.shapes, orders)],
    )
    outputs = tuple(
        x._replace(labels=tuple(x.labels[i] for i in order))
        for x, order in zip(program.outputs, orders)
    )
    stored = Fused(program._replace(outputs=outputs), shapes).make_node(*node.inputs).outputs
    return [
        x if isinstance(order, range) else x.dimshuffle(np.argsort(order).tolist())
        for x, order in zip(stored, orders)
    ]


def in_single_precision(function: Evaluator) -> Evaluator:
    """`function` with its fused nodes and matrix products in float32, which doubles their speed.

    Other kernels keep their precision. The results may have either.
    """
    new: dict[Variable, Variable] = {x: Cast("float32")(x) for x in function.inputs if _is_real(x)}

    def cast(x: Variable, dtype: str) -> Variable:
        if not _is_real(x):
            return x
        if isinstance(x, Constant):
            return x.type.clone(dtype).make_constant(x.data.astype(dtype))
        return Cast(dtype)(new.get(x, x))

    for node in toposort(function.outputs, function.inputs):
        inputs = [new.get(x, x) for x in node.inputs]
        if isinstance(node.op, Fused):
            pairs = zip(node.inputs, inputs)
            inputs = [cast(old, "float32") if isinstance(x, Constant) else x for old, x in pairs]
            op = Fused(node.op.fused._replace(dtype="float32"), node.op.shapes)
            new.update(zip(node.outputs, op.make_node(*inputs).outputs))
            continue
        if isinstance(node.op, Dot):
            inputs = [cast(x, "float32") for x in node.inputs]
        elif isinstance(node.op, KernelOp) and not hasattr(node.op, "takes_any_precision"):
            inputs = [cast(x, getattr(x, "dtype", "")) for x in node.inputs]
        new.update(zip(node.outputs, twin(node, inputs).outputs))
    return Evaluator(function.inputs, [new.get(x, x) for x in function.outputs])


def _is_real(x: Variable) -> bool:
    return getattr(x, "dtype", "").startswith("float")


class Cast(KernelOp):
    """A cast by the dtype of the value, which after `in_single_precision` its type may not tell."""

    __props__ = ("dtype",)

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    def fastest_form(self, node: Apply) -> NodeFunction:
        return partial(np.asarray, dtype=self.dtype)


def _lean(node: Apply, inputs: list[Variable], outputs: list[Variable], samples: Samples) -> Apply:
    """The fused `node` for these of its `outputs`, without the guards that `samples` can spare."""
    kept, known = [x.index for x in outputs], {}
    program = node.op.fused._replace(outputs=tuple(node.op.fused.outputs[i] for i in kept))
    for position, (name, *detail) in enumerate(program.code):
        x = inputs[detail[0]] if name == "input" else None
        if isinstance(x, Constant) and np.size(x.data) and np.min(x.data) == np.max(x.data):
            known[position] = number(np.min(x.data))
    probe, tests = _probe(program)
    counts = _sums(probe, node.inputs, samples)
    for position, true, false in zip(tests, counts[::2], counts[1::2]):
        if not (true and false):
            known[position] = ONE if true else ZERO
    lean = _assuming(program, tuple(known.items()), guarded=False)
    if np.isnan(_sums(lean, node.inputs, samples)).any():
        lean = _assuming(program, tuple(known.items()), guarded=True)
    read = {lean.code[p][:2] for p in needed(lean.code, [x.value for x in lean.outputs])}
    # An input that gives only a shape need not be computed.
    inputs = [
        x if ("input", i) in read else x.type.make_constant(samples[0][i])
        for i, x in enumerate(inputs)
    ]
    return Fused(lean, [node.op.shapes[i] for i in kept]).make_node(*inputs)


def _sums(program: Program, inputs: list[Variable], samples: Samples) -> list[float]:
    """The sum of each output over all its entries and all the `samples`."""
    if not program.outputs:
        return []
    node = Fused(program, [(None,) * len(x.labels) for x in program.outputs]).make_node(*inputs)
    function = numpy_function(node.op, node)
    results = [function(*x) if node.nout > 1 else [function(*x)] for x in samples]
    return [sum(x.sum() for x in own) for own in zip(*results)]


@lru_cache(maxsize=256)
def _probe(program: Program) -> tuple[Program, list[int]]:
    """The program that counts the cells where each test holds and fails, and their positions."""
    tests, counted = [], list[Term]()

    def step(position: int, name: str, *operands: Term) -> Term:
        term = apply(name, *operands)
        if name in _TESTS and term.value is None:
            tests.append(position)
            counted.extend([term, apply("equal", term, 0)])
        return term

    return rewritten(program._replace(outputs=()), step, counted), tests


@lru_cache(maxsize=256)
def _assuming(program: Program, known: tuple[tuple[int, Term], ...], guarded: bool) -> Program:
    """`program` with `known` values at some positions. Unless `guarded`, 0 times inf is NaN."""
    values, renamed = dict(known), {} if guarded else _UNGUARDED

    def step(position: int, name: str, *operands: Term) -> Term:
        if position in values:
            return values[position]
        operands = tuple(values.get(p, x) for p, x in zip(program.code[position][1:], operands))
        if name in ("multiply", "scale") and ZERO in operands:
            return ZERO
        return folded(renamed.get(name, name), *operands)

    return rewritten(program, step)
