"""Copies of a user's graph in which every dependence is an edge."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property

from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.backend.walks import copy_node, is_rng, postorder, substitute
from aeppl_sigma.measurable.marginal_op import is_random
from aeppl_sigma.measurable.structure import generators
from aeppl_sigma.model.reader.flat import Flattener

from aesara.graph.basic import Apply, Constant, Variable
from aesara.scan.op import Scan
from aesara.tensor.random.op import RandomVariable

Changes = dict[Variable, Variable]
StandIn = Callable[[Apply], Sequence[Variable] | None]


def rewire(outputs: Iterable[Variable], stand_in: StandIn) -> Changes:
    """What becomes of each variable that changes when `stand_in(node)` replaces a node's outputs.

    The stand-ins are rewired in turn. Where `stand_in` gives None, the node stays.
    """
    stand_in = cache(stand_in)

    def parents(node: Apply) -> list[Apply]:
        return [x.owner for x in stand_in(node) or node.inputs if x.owner]

    changes: Changes = {}
    for node in postorder([x.owner for x in outputs if x.owner], parents):
        if others := stand_in(node):
            changes.update(zip(node.outputs, [changes.get(x, x) for x in others]))
        elif any(x in changes for x in node.inputs):
            copy_node(node, changes)
    return changes


def with_draws_merged(variables: Sequence[Variable], changes: Changes) -> Changes:
    """`changes`, followed by those that leave `variables` one node for all copies of a draw.

    Marginals from separate calls each hold a copy of what they share.
    """
    outputs = [changes.get(x, x) for x in variables]
    nodes = dict.fromkeys([*(x.owner for x in outputs if x.owner), *toposort(outputs)])
    uses = Counter(rng for node in nodes for rng in generators(node))
    first: dict[tuple[Variable, ...], Apply] = {}
    flatten, stand_ins = Flattener(), {}
    for node in nodes:
        if any(uses[rng] > 1 for rng in generators(node)):
            kept = first.setdefault(tuple(flatten(node.outputs)), node)
            stand_ins[node] = None if kept is node else kept.outputs
    merged = rewire([node.outputs[0] for node in nodes], stand_ins.get)
    return merged | {old: merged.get(new, new) for old, new in changes.items()}


class Closures:
    """The `StandIn` that hands a scan the random variables which its step closes over.

    Aesara clones those into the loop, so that the user's own are no ancestors of the scan.

    Parameters
    ----------
    known
        The clones become these variables, or ancestors of them, where they are the same draw.
    seek
        Whether to look for further originals behind their generators.
    """

    def __init__(self, known: Sequence[Variable] = (), seek: bool = False) -> None:
        self._known, self._seek, self._flatten = known, seek, Flattener()

    @cached_property
    def _originals(self) -> Changes:
        variables = [*self._known, *(x for node in toposort(self._known) for x in node.outputs)]
        return dict(zip(self._flatten(reversed(variables)), reversed(variables)))

    def _original(self, variable: Variable) -> Variable:
        (flat,) = self._flatten([variable])
        node = variable.owner
        if flat not in self._originals and self._seek and isinstance(node.op, RandomVariable):
            update = getattr(node.inputs[0], "default_update", None)
            drawn = update.owner.outputs if update is not None and update.owner else []
            self._originals.update(zip(self._flatten(drawn), drawn))
        found = self._originals.setdefault(flat, variable)
        return found if found.type == variable.type else variable

    def __call__(self, node: Apply) -> list[Variable] | None:
        op = node.op
        if not isinstance(op, Scan) or not any(map(is_rng, op.outer_non_seqs(node.inputs))):
            return None
        nested = rewire(op.inner_outputs, Closures())
        results = [nested.get(x, x) for x in op.inner_outputs]
        fixed = op.inner_non_seqs(op.inner_inputs)
        outside = dict(zip(fixed, op.outer_non_seqs(node.inputs)))
        slots: Changes = {}
        for inner in toposort(results):
            if not all(x in outside or isinstance(x, Constant) for x in inner.inputs):
                substitute([inner], slots)
                continue
            copy_node(inner, outside)
            outside.update({x: self._original(outside[x]) for x in inner.outputs})
            if is_random(inner) or any(x in slots for x in inner.inputs):
                slots.update({x: x.type() for x in inner.outputs})
        results = [slots.get(x, x) for x in results]
        used = {*results, *(x for inner in toposort(results) for x in inner.inputs)}
        extra = {slots.get(x, x): value for x, value in outside.items() if x in slots or x in fixed}
        extra = {slot: value for slot, value in extra.items() if slot in used}
        if list(extra) == list(fixed):
            return None
        return _with_non_sequences(node, results, extra)


def _with_non_sequences(node: Apply, results: list[Variable], extra: Changes) -> list[Variable]:
    op, dropped = node.op, node.op.info.n_non_seqs
    inner = [*op.inner_inputs[: len(op.inner_inputs) - dropped], *extra]
    info = dataclasses.replace(op.info, n_non_seqs=len(extra))
    scan = Scan(inner, results, info, op.mode, name=op.name, allow_gc=op.allow_gc, strict=False)
    scan.copy_of = getattr(op, "copy_of", op)
    inputs = [*node.inputs[: len(node.inputs) - dropped], *extra.values()]
    outputs = scan.make_node(*inputs).outputs
    for new, old in zip(outputs, node.outputs):
        new.name = old.name
    return outputs
