"""All marginals of a Bayesian network, for new values of a tenth of its variables."""

import itertools

from benchmarks.harness import Case
from benchmarks.workloads import _networks


def _cycling(problem, answer):
    # A repeat of the last evidence would let pyAgrum answer from its cache.
    rows = [row for row, _ in itertools.groupby(_networks.as_dicts(problem))]
    rows = rows[:-1] if rows[0] == rows[-1] and len(rows) > 1 else rows
    return lambda i: answer(rows[i % len(rows)])


def ours(problem):
    import aeppl_sigma as sg

    with _networks.as_file(problem["text"]) as file:
        graph, names = sg.read_network(file.name), problem["names"]
    return _cycling(problem, _networks.our_engine(graph, names))


def with_pyagrum(problem):
    with _networks.pyagrum_file(problem) as file:
        return _cycling(problem, _networks.pyagrum_engine(file.name, problem["names"]))


def cases():
    for name, problem in _networks.problems(rows=500):
        peers = {"pyAgrum": with_pyagrum}
        yield Case(name, problem, ours, peers, target=3, tolerance=_networks.TOLERANCE, limit=200)
