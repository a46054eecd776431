"""The messages of a finished run, as links between nodes that can be looked at."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

from aeppl_sigma.graph import Factor
from aeppl_sigma.graph.links import Nodes
from aeppl_sigma.graph.nodes import ports_of
from aeppl_sigma.inference.loopy.prepared import Query
from aeppl_sigma.inference.loopy.propagation import Run
from aeppl_sigma.ops.loopy import without_own

import numpy as np

if TYPE_CHECKING:
    import networkx as nx


def links_of(query: Query, run: Run) -> "nx.DiGraph":
    """Nodes for the graph of `query`, apart from the user's, with the messages of `run`."""
    layout, nodes, factors = query.graph.layout, Nodes(query.graph.variables), []
    for factor, sent in _sent(query, run):
        node = nodes.of_factor(factor)
        with np.errstate(invalid="ignore"):
            totals = [run.totals[layout.cells_of(slot)] for slot in factor.slots]
            received = [without_own(np, *pair) for pair in zip(totals, sent)]
        for links, weights in (node.out_links, sent), (node.in_links, received):
            by_neighbour = dict(zip(node.neighbours, weights))
            for link in links:
                ports = ports_of(link)
                joined = np.concatenate([by_neighbour[neighbour] for neighbour in ports.neighbours])
                link.write(ports.neighbours[0].message(joined, ports.entries), check_diff=False)
                link.new = not run.converged
        factors.append(factor)
    return nodes.to_networkx(factors)


def _sent(query: Query, run: Run) -> Iterator[tuple[Factor, list[np.ndarray]]]:
    """Each factor, with the ``(count, size)`` log messages that it sends to its slots."""
    layout = query.graph.layout
    memories = layout.schedule.memories(run.memories[0])
    for number, (factor, values) in enumerate(zip(query.graph.factors, query.log_values)):
        if number in layout.places:
            group, rows = layout.places[number]
            sent = layout.schedule.groups[group].by_slot(memories[group][rows])
        elif len(factor.slots) == 1:
            sent = [np.broadcast_to(values, (factor.count, values.shape[1]))]
        else:
            sent = [np.zeros((0, slot.block.size)) for slot in factor.slots]
        yield dataclasses.replace(factor, log_values=values), sent
    remaining = iter(run.memories[1:])
    for rule in query.graph.rules:
        node = copy.copy(rule.node)
        node.in_links, node.out_links = [], []
        yield dataclasses.replace(rule, node=node), [next(remaining) for _ in rule.slots]
