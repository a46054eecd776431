"""All marginals for each of 10,000 rows of evidence, given as a DataFrame of labels with gaps."""

import numpy as np

from benchmarks.harness import Case
from benchmarks.workloads import _networks

ROWS = 10_000


def ours(problem):
    import aeppl_sigma as sg

    import pandas as pd

    with _networks.as_file(problem["text"]) as file:
        graph = sg.read_network(file.name)
    columns = zip(problem["observed"], problem["states"].T)
    labels = {name: np.array([*graph.variables[name].states, None])[s] for name, s in columns}
    frames = [pd.DataFrame(labels), pd.DataFrame(labels)[::-1]]
    return lambda i: _networks.our_engine(graph, problem["names"])(frames[i % 2])


def with_pyagrum(problem):
    import pyagrum

    with _networks.pyagrum_file(problem) as file:
        network = pyagrum.loadBN(file.name)
    engine = pyagrum.LazyPropagation(network)
    rows = [{k: v for k, v in row.items() if v >= 0} for row in _networks.as_dicts(problem)]

    def answer(realized):
        engine.setEvidence(realized)
        engine.makeInference()
        return [engine.posterior(name).toarray() for name in problem["names"]]

    return lambda i: list(zip(*map(answer, rows)))


def cases():
    for name, problem in _networks.problems(ROWS, keep=lambda name, _: name in ("alarm", "hepar2")):
        states = problem["states"]
        states[np.random.default_rng(0).random(states.shape) < 0.1] = -1
        peers = {"pyAgrum in a loop": with_pyagrum}
        yield Case(name, problem, ours, peers, target=30, tolerance=_networks.TOLERANCE)
