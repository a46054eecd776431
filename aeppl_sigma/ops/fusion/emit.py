"""Make nodes of the jobs that the fusion rewrite has found."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from aeppl_sigma.ops.fusion.lazy import Job, Piece
from aeppl_sigma.ops.fusion.op import Fused
from aeppl_sigma.ops.fusion.program import Labels, Output, Program
from aeppl_sigma.ops.fusion.terms import Term, ordered
from aeppl_sigma.ops.kernel_op import KernelOp

import numpy as np
from aesara.graph.basic import Apply, Variable
from aesara.tensor.type import TensorType

MAX_JOBS = 64
"""The most outputs that one kernel has."""


def in_order(leaves: Iterable[Term]) -> list[Term]:
    return sorted(leaves, key=lambda term: term.serial)


def sources(piece: Piece) -> list[Any]:
    """The variables and jobs that a piece is made of."""
    return [term.detail[0] for term in in_order(piece.frame | piece.extra)]


def related(jobs: Sequence[Job], small: Callable[[Job], bool]) -> list[list[Job]]:
    """Jobs, grouped so that shared terms are computed once, and `small` ones take one call."""
    groups: list[list[Job]] = []
    homes: dict[tuple[Term | None, str], list[Job]] = {}
    for job in jobs:
        terms = [term for term in ordered([job.piece.term]) if term.depth]
        keys = [(term, job.dtype) for term in ([None, *terms] if small(job) else terms)]
        known = (homes[key] for key in reversed(keys) if key in homes)
        group = next((group for group in known if len(group) < MAX_JOBS), None)
        if group is None:
            groups.append(group := [])
        group.append(job)
        homes.update(dict.fromkeys(keys, group))
    return groups


def fused(
    jobs: Sequence[Job], built: Mapping[Any, Variable], shapes: Mapping[Job, tuple]
) -> list[Variable]:
    """The outputs of one kernel that does `jobs`. `shapes` has the static shapes wanted of some."""
    pieces = [job.piece for job in jobs]
    witnesses = [term for piece in pieces for term in in_order(piece.frame | piece.extra)]
    terms = ordered([*(piece.term for piece in pieces), *witnesses])
    position = {term: index for index, term in enumerate(terms)}
    spanned = sorted(frozenset().union(*(piece.spanned for piece in pieces)), reverse=True)
    axes = {label: axis for axis, label in enumerate(spanned)}
    inputs: dict[Variable, int] = {}

    def instruction(term: Term) -> tuple[Any, ...]:
        if term.name != "input":
            return (term.name, *term.detail, *(position[x] for x in term.operands))
        source, labels = term.detail
        return "input", inputs.setdefault(built[source], len(inputs)), tuple(map(axes.get, labels))

    def positions(leaves: Iterable[Term]) -> tuple[int, ...]:
        return tuple(sorted(position[term] for term in leaves))

    def output(piece: Piece, reduction: str) -> Output:
        labels = tuple(map(axes.get, piece.labels))  # type: ignore[arg-type]
        like = None if piece.like is None else positions(piece.like)
        frame, extra = positions(piece.frame), positions(piece.extra)
        return Output(position[piece.term], reduction, labels, frame, like, extra)

    code = tuple(map(instruction, terms))
    outputs = tuple(output(job.piece, job.reduction) for job in jobs)
    static = [
        shapes.get(job, tuple(1 if label is None else None for label in job.piece.labels))
        for job in jobs
    ]
    program = Program(code, outputs, len(axes), jobs[0].dtype)
    return Fused(program, static).make_node(*inputs).outputs


def shape_of(outline: Piece, built: Mapping[Any, Variable]) -> Variable:
    """The shape of a piece, without its values."""
    leaves = [term.detail for term in in_order(outline.frame)]
    op = BroadcastShape(tuple(labels for _, labels in leaves), outline.labels)
    return op(*(built[source] for source, _ in leaves))


class BroadcastShape(KernelOp):
    """The lengths along `labels` of the broadcast of inputs that lie along `input_labels`."""

    __props__ = ("input_labels", "labels")

    def __init__(self, input_labels: tuple[Labels, ...], labels: Labels) -> None:
        self.input_labels, self.labels = input_labels, labels

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [TensorType("int64", (len(self.labels),))()])

    def compute(self, xp: Any, *values: Any) -> np.ndarray:
        axes = (pair for own, x in zip(self.input_labels, values) for pair in zip(own, x.shape))
        lengths = {label: n for label, n in axes if n != 1}
        return np.array([1 if x is None else lengths.get(x, 1) for x in self.labels], "int64")
