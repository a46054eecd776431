"""Small factor graphs, and their answers by enumeration."""

import itertools

import aeppl_sigma as sg

import numpy as np
from scipy.special import logsumexp


class Enumerated:
    """The log weight of every joint state, with an axis for each entry of each variable."""

    def __init__(self, graph, realized=None):
        self.axes = {}
        sizes = []
        for name, variable in graph.variables.items():
            self.axes[name] = len(sizes) + np.arange(variable.block.count)
            sizes += [variable.size] * variable.block.count
        grid = np.indices(sizes)
        self.log_weights = np.zeros(sizes)
        for factor in graph.factors:
            for member in range(factor.count):
                index = [grid[self.axes[s.block.name][s.entries[member]]] for s in factor.slots]
                self.log_weights += factor.log_values[member % len(factor.log_values)][tuple(index)]
        for name, state in (realized or {}).items():
            self.log_weights[grid[self.axes[name][0]] != state] = -np.inf
        with np.errstate(all="ignore"):
            self.log_evidence = logsumexp(self.log_weights)
            self.probs = np.exp(self.log_weights - self.log_evidence)

    def marginal(self, name):
        every = range(self.probs.ndim)
        parts = [self.probs.sum(tuple(a for a in every if a != axis)) for axis in self.axes[name]]
        return np.array(parts)

    def score(self, states):
        index = itertools.chain.from_iterable(np.ravel(states[name]) for name in self.axes)
        return self.log_weights[tuple(index)]


def random_tree(seed, scale=1.0, zeros=0.0, whole=False):
    """A forest with factors of up to three variables. `whole` log values give many ties."""
    rng = np.random.default_rng(seed)
    graph, names = sg.FactorGraph(), []

    def add_variable():
        names.append(f"v{len(names)}")
        graph.add_variable(names[-1], int(rng.integers(1, 4)))
        return names[-1]

    def add_factor(scope):
        shape = [graph.variables[name].size for name in scope]
        values = rng.integers(0, 2, shape) if whole else rng.normal(size=shape)
        graph.add_factor(scope, np.where(rng.random(shape) < zeros, -np.inf, scale * values))

    while len(names) < 7:
        old = [str(rng.choice(names))] if names and rng.random() < 0.9 else []
        scope = old + [add_variable() for _ in range(rng.integers(1, 3))]
        add_factor([str(name) for name in rng.permutation(scope)])
    for name in rng.choice(names, 3):
        add_factor([str(name)])
    add_factor([])
    return graph


def grid_edges(height, width):
    index = np.arange(height * width).reshape(height, width)
    first = np.concatenate([index[:, :-1].ravel(), index[:-1].ravel()])
    return first, np.concatenate([index[:, 1:].ravel(), index[1:].ravel()])


def grid(height, width, unary, pairs):
    graph = sg.FactorGraph()
    graph.add_variable("pixel", np.shape(unary)[-1], batch_shape=(height * width,))
    first, second = grid_edges(height, width)
    graph.add_factor(["pixel"], unary)
    graph.add_factor([("pixel", first), ("pixel", second)], pairs)
    return graph


class Pairwise(sg.FactorNode):
    """The sum-product rule of a symmetric table, as a user would write it."""

    def __init__(self, name, log_table):
        super().__init__(name)
        self.log_table = np.asarray(log_table)

    def message_to(self, target, incoming):
        (message,) = incoming.values()
        joint = sg.Message(
            sg.MessageType.Particles,
            batch_shape=message.b_shape,
            sample_shape=message.s_shape * 2,
            event_shape=(1, 1),
            particles=message.particles * 2,
            log_weight=message.log_weight[:, :, None] + self.log_table,
            log_densities=message.log_densities * 2,
        )
        return joint.event_marginalize(0)


def step_to_rest(graph):
    """Compute node after node until no link is new, and return the variables' nodes by name."""
    nodes = list(graph.to_networkx())
    for _ in range(100):
        for node in nodes:
            if not node.quiescent:
                node.compute()
    assert all(node.quiescent for node in nodes)
    return {node.name: node for node in nodes if isinstance(node, sg.VariableNode)}
