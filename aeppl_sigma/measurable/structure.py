"""Which part of a model a marginal takes in, and what remains outside as its parents."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.backend.walks import age, is_rng, maker
from aeppl_sigma.errors import ModelError
from aeppl_sigma.measurable.marginal_op import is_random, label
from aeppl_sigma.model.indexing import READS

import aesara.scalar as aes
from aesara.graph.basic import Apply, Constant, Variable
from aesara.ifelse import IfElse
from aesara.tensor.basic import AllocEmpty, Join, MakeVector
from aesara.tensor.elemwise import DimShuffle, Elemwise
from aesara.tensor.random.op import RandomVariable
from aesara.tensor.shape import Shape, Shape_i, Unbroadcast
from aesara.tensor.subtensor import IncSubtensor
from aesara.tensor.type import TensorType


def data_inputs(node: Apply) -> list[Variable]:
    """The inputs whose values, and not just shapes, the outputs depend on."""
    return [] if isinstance(node.op, (Shape, Shape_i)) else node.inputs


def generators(node: Apply) -> list[Variable]:
    """What identifies a draw among its copies, which aeppl and `marginalize` make."""
    return list(filter(is_rng, node.inputs))


def downstream(order: Sequence[Apply], sources: Collection[Apply], stop: Collection) -> set[Apply]:
    """`sources`, and the nodes that read them other than through a variable in `stop`."""
    reached = set(sources)
    for node in order:
        if any(x.owner in reached and x not in stop for x in node.inputs):
            reached.add(node)
    return reached


class _Noise(NamedTuple):
    """Random nodes, in the order of their claim to be what makes a variable random."""

    reads_latents: bool
    whole: bool
    created: int
    nodes: tuple[Apply, ...]


def _is_broadcast(operand: Variable, node: Apply) -> bool:
    sizes = zip(getattr(operand.type, "shape", ()), node.outputs[0].type.shape)
    return isinstance(node.op, Elemwise) and any(a == 1 and b != 1 for a, b in sizes)


def _branches(node: Apply) -> list[Variable] | None:
    """The operands that `node` chooses among or strings together, if it is such a node."""
    if isinstance(node.op, MakeVector):
        return node.inputs
    switches = isinstance(maker(node.outputs[0]), aes.Switch)
    return node.inputs[1:] if switches or isinstance(node.op, (Join, IfElse)) else None


def own_noise(
    variables: Iterable[Variable], stop: Collection[Variable], latents: Collection[Apply] = ()
) -> set[Apply]:
    """The random nodes that are part of `variables`, as opposed to being their parents.

    A distribution is its own noise. A mixture owns all its components. Of a sum or a product, the
    noise is an operand of the full shape, and the one that was written last if there is a choice.
    """
    variables = list(variables)
    order = toposort(variables)
    reading = downstream(order, latents, stop)
    noise: dict[Apply, _Noise] = {}
    for node in order:
        if is_random(node):
            if node not in latents:
                noise[node] = _Noise(node in reading, True, age(node.outputs[0]), (node,))
            continue
        branches = _branches(node)
        operands = branches or (
            node.inputs[:1] if isinstance(node.op, READS) else data_inputs(node)
        )
        found = [
            noise[x.owner]
            for x in operands
            if x.owner in noise and x not in stop and not _is_broadcast(x, node)
        ]
        if found:
            best = max(found, key=lambda claim: claim[:3])
            if branches:
                best = best._replace(nodes=tuple(n for claim in found for n in claim.nodes))
            elif isinstance(node.op, READS) and isinstance(best.nodes[0].op, RandomVariable):
                best = best._replace(whole=len(best.nodes) > 1)
            noise[node] = best
    return {node for x in variables if x.owner in noise for node in noise[x.owner].nodes}


class Region:
    """The nodes from the summed-out `latents` down to those of `variables` that read them.

    Attributes
    ----------
    order
        All the nodes that compute `variables`, parents first.
    passed
        The set of `variables`.
    core
        Those of them that are in the region.
    children
        Those of `variables` that are in the region, parents first.
    """

    def __init__(self, variables: Sequence[Variable], latents: Collection[Apply]) -> None:
        self.order, self.passed = toposort(variables), set(variables)
        sources = set(latents)
        while True:
            self.core = downstream(self.order, sources, self.passed)
            children = [x for x in variables if x.owner in self.core]
            noise = own_noise(children, self.passed, latents)
            if noise <= sources:
                break
            sources |= noise
        self._require_no_other_draws(sources)
        rank = {node: position for position, node in enumerate(self.order)}
        self.children = sorted(dict.fromkeys(children), key=lambda x: rank[x.owner])
        self._random: set[Apply] = set()
        for node in self.order:
            if is_random(node) or any(x.owner in self._random for x in data_inputs(node)):
                self._random.add(node)

    def _require_no_other_draws(self, sources: Collection[Apply]) -> None:
        for node in self.order:
            if node in self.core and node not in sources and is_random(node):
                raise ModelError(
                    f"What is summed out has another child, {label(node)}. Pass it to "
                    "`marginalize` with the others, or add it to `over`."
                )

    def __contains__(self, variable: Variable) -> bool:
        """Whether the region would take `variable` as a parent.

        Any random expression may be the one that gets a value, so parents are the largest ones.
        Expressions of plain inputs stay inside, where sizes and indices can be read off them.
        """
        node = variable.owner
        if isinstance(variable, Constant) or not isinstance(variable.type, TensorType):
            return False
        if node is None or variable in self.passed:
            return True
        return node in self._random and node not in self.core and not _is_plumbing(node)

    def nodes_of(self, child: Variable) -> list[Apply]:
        """The nodes from the parents of `child` down to it."""
        return [*toposort(child.owner.inputs, self), child.owner]

    def parents_of(self, nodes: Iterable[Apply]) -> list[Variable]:
        return list(dict.fromkeys(x for node in nodes for x in node.inputs if x in self))

    def groups(self) -> list[list[Variable]]:
        """The children, split into sets that are independent given their parents."""
        import networkx as nx  # slow to import

        links = nx.Graph()
        for child in self.children:
            links.add_node(child)
            links.add_edges_from(
                (child, rng) for node in self.nodes_of(child) for rng in generators(node)
            )
        rank = {child: position for position, child in enumerate(self.children)}
        parts = nx.connected_components(links)
        return [sorted(part & rank.keys(), key=rank.__getitem__) for part in parts]


def _is_plumbing(node: Apply) -> bool:
    """Whether `node` only lines up axes, or writes the initial state into the storage of a scan."""
    if isinstance(node.op, (DimShuffle, Unbroadcast)):
        return True
    base = node.inputs[0].owner if isinstance(node.op, IncSubtensor) else None
    return base is not None and isinstance(base.op, AllocEmpty)
