"""Nodes and links for the records of a `FactorGraph`, built when someone first asks for them."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from aeppl_sigma.errors import ModelError
from aeppl_sigma.graph.nodes import FactorNode
from aeppl_sigma.graph.plates import PlateNode, Ports, TableNode
from aeppl_sigma.graph.records import Factor, GraphVariable
from aeppl_sigma.messages import LinkData

import numpy as np

if TYPE_CHECKING:
    import networkx as nx

EPSILON = 1e-6
"""A link is new when a normalised log weight has changed by more than this."""


class Nodes:
    """The nodes of one graph. Each is built once, so that its links keep their memories."""

    def __init__(self, variables: Mapping[str, GraphVariable]) -> None:
        self._variables = variables
        self._plates: dict[str, PlateNode] = {}
        self._factors: dict[Factor, FactorNode] = {}

    def of_variable(self, name: str) -> PlateNode:
        """The node of a variable."""
        if name not in self._plates:
            self._plates[name] = PlateNode(self._variables[name])
        return self._plates[name]

    def of_factor(self, factor: Factor) -> FactorNode:
        """The node of a batch of factors, linked both ways to each variable of its scope."""
        if factor not in self._factors:
            node = TableNode(factor) if factor.node is None else _unused(factor.node)
            positions = defaultdict(list)
            for position, name in enumerate(factor.scope):
                positions[name].append(position)
            neighbours: dict[int, PlateNode] = {}
            for name, own in positions.items():
                plate = self.of_variable(name)
                seen = [plate] if len(own) == 1 else [copy.copy(plate) for _ in own]
                entries = np.concatenate([factor.slots[position].entries for position in own])
                _link(plate, node, Ports(tuple(seen), entries))
                neighbours.update(zip(own, seen))
            node.neighbours = [neighbours[position] for position in sorted(neighbours)]
            self._factors[factor] = node
        return self._factors[factor]

    def to_networkx(self, factors: Iterable[Factor]) -> "nx.DiGraph":
        """All variable nodes and then the nodes of `factors`, with the links as edges."""
        import networkx as nx

        graph = nx.DiGraph()
        graph.add_nodes_from(map(self.of_variable, self._variables))
        for node in map(self.of_factor, factors):
            graph.add_node(node)
            graph.add_edges_from((link.vn, node, {"data": link}) for link in node.in_links)
            graph.add_edges_from((node, link.vn, {"data": link}) for link in node.out_links)
        return graph


def _unused(node: FactorNode) -> FactorNode:
    if node.in_links or node.out_links:
        raise ModelError(f"{node!r} already has links. Create a new node for each `add_factor`.")
    return node


def _link(plate: PlateNode, node: FactorNode, ports: Ports) -> None:
    count = len(ports.entries)
    inward, outward = (
        LinkData(plate, node, to_fn, plate.shape(count), EPSILON, worst_case=True, ports=ports)
        for to_fn in (True, False)
    )
    # Propagation starts from uniform messages, which give every factor something new to read.
    inward.write(plate.message(np.zeros((count, plate.size)), ports.entries))
    plate.out_links.append(inward)
    node.in_links.append(inward)
    node.out_links.append(outward)
    plate.in_links.append(outward)
