"""Proves from the graph that the entries along an axis are independent given all else."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from aeppl_sigma.backend.evaluator import evaluate, toposort
from aeppl_sigma.backend.walks import maker
from aeppl_sigma.inference.cluster.outline import Outline, blank
from aeppl_sigma.inference.online.axes import Axis, Size
from aeppl_sigma.model.reader.flat import Loop, is_draw
from aeppl_sigma.model.reader.translate import is_random

import numpy as np
from aesara.graph.basic import Apply, Variable
from aesara.tensor.basic import ARange
from aesara.tensor.extra_ops import CumOp
from aesara.tensor.shape import Shape, Shape_i


class Plate:
    """All the axes and sizes that are tied to the `seeds`, such as the rows of the data.

    Attributes
    ----------
    axes
        For each variable that runs along it, the axis that does.
    reads
        The nodes that pick its entries, each with the position of the index among its inputs.
    """

    def __init__(self, outline: Outline, seeds: Collection[Axis]) -> None:
        self.items = list(outline.spread(dict.fromkeys(seeds, 0)))
        self.axes = {x.variable: x.axis for x in self.items if isinstance(x, Axis)}
        self.sizes = [x for x in self.items if isinstance(x, Size)]
        self.length = next(outline.shape(x)[axis] for x, axis in seeds)
        self.reads = [
            (node, position)
            for axis, index in outline.indexed
            for node in (outline.nodes if axis in self.items else ())
            for position, x in enumerate(node.inputs)
            if position and x is index and node.inputs[0] is axis.variable
        ]

    def ties(self, outline: Outline, lengths: Iterable[int], indexed: bool) -> Iterator[str]:
        """What would change if it were cut into parts of these `lengths`. It may be `indexed`."""
        scored = outline.source.flatten([*outline.source.observed, *outline.source.potentials])
        moving, derived = self._moving(outline, lengths)
        allowed = {node for node, _ in self.reads} if indexed else set()
        for node in _with_steps(scored):
            op, name = node.op, _described(outline, node)
            read = [Axis(x, self.axes[x]) for x in node.inputs if x in self.axes]
            made = [x for x in node.outputs if x in self.axes]
            if node in derived or node in allowed:
                continue
            sizes = [Size(x, entry, None) for x in node.inputs for entry in moving.get(x, ())]
            is_size = all(x in self.items and (node, x) in outline.passed for x in sizes)
            if not (is_size or isinstance(op, Loop)):  # whose step has nodes of its own
                yield f"{name} reads the number of rows"
            is_running = isinstance(op, CumOp) and made and op.axis in _along(made[0], self.axes)
            is_moved = node in dict(self.reads) or any(
                (node, x) not in outline.passed for x in read
            )
            if is_running or is_moved or (read and not made):
                yield f"{name} combines or moves different rows"
            for x in made:
                axis, is_range = self.axes[x], isinstance(op, ARange)
                if is_range and (x not in outline.positions or x in outline.counts):
                    yield f"{name} counts the rows"
                is_passed = any((node, item) in outline.passed for item in self.items)
                is_event = is_draw(x) and axis >= x.ndim - op.ndim_supp
                is_twice = sum(Axis(x, a) in self.items for a in range(x.ndim)) > 1
                is_other = outline.shape(x)[axis] != self.length
                if not is_passed or is_event or is_twice or is_other:
                    yield f"{name} does not take the rows one by one"
                if isinstance(op, Loop) and not axis:
                    yield f"{name} steps from row to row"
            for x in op.results if made and isinstance(op, Loop) else ():
                if is_random(x) and x not in self.axes and x not in node.inputs:
                    yield f"{name} draws a value in each step that all rows share"

    def _moving(self, outline: Outline, lengths: Iterable[int]) -> tuple[Any, set[Apply]]:
        """The entries of sizes that differ at these `lengths`, and the nodes that compute sizes."""
        starts = [x for x in self.sizes if x.variable.owner is None and not x.use]
        found: dict[Variable, set[int]] = {x.variable: {x.entry} for x in starts}
        derived = set()
        for node in outline.nodes:
            is_shape = isinstance(node.op, (Shape, Shape_i)) and node.inputs[0] in self.axes
            is_size = all(x not in outline.blanks and x not in self.axes for x in node.outputs)
            if is_shape or (is_size and not found.keys().isdisjoint(node.inputs)):
                derived.add(node)
                found |= {x: set() for x in node.outputs}
        for length in set(lengths):
            values = {x: value for x, value in outline.values.items() if x not in found}
            for x, axis in self.axes.items():
                shape = list(outline.shape(x))
                values[x] = blank([*shape[:axis], length, *shape[axis + 1 :]], x.dtype)
            for x, entry, _ in starts:
                values.setdefault(x, np.array(outline.values[x])).flat[entry] = length
            for x, new in zip(found, evaluate(list(found), values)):
                old = outline.values[x]
                found[x].update(np.flatnonzero(np.shape(new) != np.shape(old) or new != old))
        return found, derived


def _along(x: Variable, axes: Any) -> tuple[Any, ...]:
    """The ways to write the axis of `x` that runs along a plate."""
    return None, axes[x], axes[x] - x.ndim


def _with_steps(outputs: Iterable[Variable], known: Any = ()) -> Iterator[Apply]:
    for node in toposort(outputs, known):
        if isinstance(node.op, Loop):
            yield from _with_steps(node.op.results, node.inputs)
        yield node


def _described(outline: Outline, node: Apply) -> str:
    names = (outline.source.names.get(x) or x.name for x in (*node.outputs, *node.inputs))
    op, name = maker(node.outputs[0]), next(filter(None, names), None)
    kind = getattr(op, "name", None) or str(op).partition("{")[0]
    return f"`{kind}`" + (f" (at {name!r})" if name else "")
