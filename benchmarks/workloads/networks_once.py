"""Read a Bayesian network of over 100 variables, plan, and give all marginals once."""

from benchmarks.harness import Case
from benchmarks.workloads import _networks


def ours(problem):
    import aeppl_sigma as sg

    file, rows = _networks.as_file(problem["text"]), _networks.as_dicts(problem)
    names = problem["names"]
    return lambda i: _networks.our_engine(sg.read_network(file.name), names)(rows[i % len(rows)])


def with_pyagrum(problem):
    file, rows = _networks.pyagrum_file(problem), _networks.as_dicts(problem)
    return lambda i: _networks.pyagrum_engine(file.name, problem["names"])(rows[i % len(rows)])


def cases():
    for name, problem in _networks.problems(rows=20, keep=lambda _, names: len(names) > 100):
        peers = {"pyAgrum": with_pyagrum}
        yield Case(name, problem, ours, peers, target=1, tolerance=_networks.TOLERANCE, limit=200)
