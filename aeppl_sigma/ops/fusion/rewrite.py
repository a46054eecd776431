"""The fusion rewrite.

A pass from inputs to outputs describes each variable as a lazy tensor. A pass back finds what
must be stored, each by a job of a kernel or by its own node. Jobs that are ready at the same time
and share terms, as the gradients of one contraction do, become one kernel.
"""

import math
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from typing import Any

from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.backend.simplify import simplify, with_inputs
from aeppl_sigma.backend.walks import postorder
from aeppl_sigma.ops.fusion import emit
from aeppl_sigma.ops.fusion.contract import Belief, LogContract, SumLike
from aeppl_sigma.ops.fusion.lazy import Job, Lazy, Piece
from aeppl_sigma.ops.fusion.lowering import FLOATS, VIEWS, is_readable, lower, opaque
from aeppl_sigma.ops.fusion.program import Labels

import aesara.scalar as aes
import aesara.tensor as at
from aesara.compile.mode import optdb
from aesara.graph.basic import Apply, Variable
from aesara.graph.fg import FunctionGraph
from aesara.graph.rewriting.basic import GraphRewriter
from aesara.tensor.elemwise import DimShuffle, Elemwise
from aesara.tensor.math import All
from aesara.tensor.math import Any as AnyOf
from aesara.tensor.shape import Shape

_SMALL_RESULT = 4096
_OURS = (LogContract, Belief, SumLike)
_AS_QUICK_IN_NUMPY = (aes.Add, aes.Sub, aes.Mul, aes.Neg, aes.Cast)


def fuse(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> list[Variable]:
    """An equal graph, simplified, in which all elementwise expressions and their sums are fused."""
    outputs = simplify(inputs, outputs)
    built = _Fusion(inputs, outputs, everything=True).build()
    return [built[output] for output in outputs]


def _view(x: Variable, labels: Labels, wanted: Labels) -> Apply:
    """The node that moves the axes of `x` from `labels` to `wanted`."""
    pattern = ["x" if label is None else labels.index(label) for label in wanted]
    return DimShuffle(x.broadcastable, pattern).make_node(x)


class _Fusion:
    """Unless `everything` is wanted, only contractions and their cotangents become kernels."""

    def __init__(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], everything: bool
    ) -> None:
        self.inputs, self.outputs, self.everything = set(inputs), outputs, everything
        self.lazy: dict[Variable, Lazy | None] = {}
        self.lowered: set[Variable] = set()
        self.recipes: dict[Variable, Job | Piece | Apply | None] = {}
        for node in toposort(outputs, self.inputs):
            self._describe(node)

    def _lazy(self, variable: Variable) -> Lazy | None:
        if variable not in self.lazy:
            self.lazy[variable] = opaque(variable)
        return self.lazy[variable]

    def _describe(self, node: Apply) -> None:
        inputs = [self._lazy(variable) for variable in node.inputs]
        wanted = inputs[:1] if isinstance(node.op, VIEWS) else inputs
        if node.nout == 1 and all(wanted) and is_readable(node.outputs[0]):
            result = lower(node.op, node, [x for x in wanted if x])
            if result is not None:
                self.lazy[node.outputs[0]] = result
                self.lowered.add(node.outputs[0])
                return
        # What is gathered, scattered or reshaped from a cotangent is one too.
        cotangent = not isinstance(node.op, Elemwise) and any(x and x.cotangent for x in inputs)
        for output in node.outputs:
            if output not in self.inputs:
                self.lazy[output] = opaque(output, cotangent)

    def _recipe(self, variable: Variable) -> Job | Piece | Apply | None:
        """How to store a variable: by a job, as the shape of a piece, by its node, or as it is."""
        node = variable.owner
        if node is None or variable in self.inputs:
            return None
        if isinstance(node.op, Shape) and node.inputs[0] in self.lowered:
            x = self.lazy[node.inputs[0]]
            if x and x.computed and (self.everything or x.lattice or x.cotangent):
                return x.pieces[0].outline()
        x = self.lazy.get(variable)
        if not x or variable not in self.lowered or not self._worth_a_kernel(node, x):
            return node
        piece = x.pieces[0] if len(x.pieces) == 1 else x.plain()
        if piece.term.name == "input" and not x._replace(pieces=(piece,)).computed:
            source, labels = piece.term.detail
            if isinstance(source, Job) and labels == piece.labels:
                return source
            if not isinstance(source, Job) and source.dtype == variable.dtype:
                return _view(source, labels, piece.labels)
        return Job(piece, "sum", x.dtype or "float64")

    def _worth_a_kernel(self, node: Apply, x: Lazy) -> bool:
        if isinstance(node.op, _OURS):
            return True
        inputs = [lazy for lazy in map(self.lazy.get, node.inputs) if lazy]
        if isinstance(node.op, (All, AnyOf)) and inputs[0].lattice:
            return True
        if self.everything and node.outputs[0].dtype == "bool" and not isinstance(node.op, VIEWS):
            return x.pieces[0].term.depth > 1
        if isinstance(node.op, DimShuffle) and any(piece.pending for piece in x.pieces):
            return True
        if isinstance(node.op, VIEWS) or node.outputs[0].dtype not in FLOATS:
            return False
        if x.cotangent or not self.everything:
            return x.cotangent
        simple = isinstance(getattr(node.op, "scalar_op", None), _AS_QUICK_IN_NUMPY)
        alone = not any(lazy.computed for lazy in inputs)
        return not (isinstance(node.op, Elemwise) and simple and alone and node.nin <= 2)

    def _needs(self, item: Variable | Job) -> list[Any]:
        if isinstance(item, Job):
            return emit.sources(item.piece)
        recipe = self.recipes[item] = self._recipe(item)
        if isinstance(recipe, Piece):
            return emit.sources(recipe)
        return [] if recipe is None else [recipe] if isinstance(recipe, Job) else recipe.inputs

    def _levels(self) -> dict[Any, int]:
        """What must be stored, in order, with the number of kernels that lead up to each."""
        levels: dict[Any, int] = {}
        needs = cache(self._needs)
        for item in postorder(self.outputs, needs):
            levels[item] = max([levels[x] for x in needs(item)], default=0) + isinstance(item, Job)
        return levels

    def build(self) -> dict[Any, Variable]:
        """The new variable for each old one that is still stored, in topological order."""
        levels = self._levels()
        shapes = {job: v.type.shape for v, job in self.recipes.items() if isinstance(job, Job)}
        built: dict[Any, Variable] = {}
        copies: dict[Apply, list[Variable]] = {}

        def small(job: Job) -> bool:
            shape = shapes.get(job, [1 if label is None else None for label in job.piece.labels])
            return self.everything and None not in shape and math.prod(shape) <= _SMALL_RESULT

        def turn(item: Any) -> tuple[int, bool]:
            return levels[item], not isinstance(item, Job)

        for (_, variables), items in groupby(sorted(levels, key=turn), turn):
            if variables:
                for variable in items:
                    built[variable] = self._variable(variable, built, copies)
            else:
                for jobs in emit.related(list(items), small):
                    built.update(zip(jobs, emit.fused(jobs, built, shapes)))
        return built

    def _variable(self, old: Variable, built: dict, copies: dict) -> Variable:
        recipe = self.recipes[old]
        if recipe is None:
            return old
        if isinstance(recipe, Piece):
            return emit.shape_of(recipe, built)
        if isinstance(recipe, Job):
            new = built[recipe]
        else:
            if recipe not in copies:
                copies[recipe] = with_inputs(recipe, [built[x] for x in recipe.inputs])
            new = copies[recipe][old.index if recipe is old.owner else 0]
        return new if new.type == old.type else old.type.filter_variable(at.cast(new, old.dtype))


class FuseContractions(GraphRewriter):
    """Inline elementwise densities into the contractions that use them, and into gradients.

    It runs early, on the graph as it was written, and leaves all else to Aesara.
    """

    def apply(self, fgraph: FunctionGraph) -> None:
        if not any(isinstance(node.op, _OURS) for node in fgraph.apply_nodes):
            return
        built = _Fusion(fgraph.inputs, fgraph.outputs, everything=False).build()
        for index, old in enumerate(list(fgraph.outputs)):
            fgraph.change_node_input("output", index, built[old], reason="fuse_contractions")


optdb.register("fuse_contractions", FuseContractions(), "fast_run", "fast_compile", position=0.01)
