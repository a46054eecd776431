"""What the workloads on Bayesian networks share: the files, evidence for them, and pyAgrum."""

import gzip
import re
import resource
import tempfile

import numpy as np

from benchmarks.data import data_dir

# pyAgrum reads probabilities in single precision, and does not renormalise rounded rows.
TOLERANCE = 1e-5
PEER_MEMORY = 8 << 30


def problems(rows, keep=lambda name, variables: True):
    """Each network's name, and its text and `rows` possible values of a tenth of its variables."""
    import aeppl_sigma as sg

    for path in sorted((data_dir() / "bif").glob("*.bif.gz")):
        name, graph = path.name.split(".")[0], sg.read_network(path)
        names, rng = list(graph.variables), np.random.default_rng(0)
        if keep(name, names):
            observed = rng.choice(names, max(1, len(names) // 10), replace=False).tolist()
            draws = sg.infer(graph).sample(rows, seed=0)
            states = np.stack([draws[variable] for variable in observed], 1)
            text = gzip.decompress(path.read_bytes()).decode()
            yield name, {"text": text, "names": names, "observed": observed, "states": states}


def as_dicts(problem):
    return [dict(zip(problem["observed"], row)) for row in problem["states"].tolist()]


def as_file(text):
    """An uncompressed file, which lasts as long as the returned object."""
    file = tempfile.NamedTemporaryFile("w", suffix=".bif")  # noqa: SIM115
    file.write(text)
    file.flush()
    return file


def our_engine(graph, names):
    """A function from evidence to all marginals."""
    import aeppl_sigma as sg

    def answer(realized):
        post = sg.infer(graph, realized=realized)
        return [post[name].probs for name in names]

    return answer


def pyagrum_file(problem):
    """pyAgrum's grammar has no room for labels such as ``<5``, so these get plain names."""
    resource.setrlimit(resource.RLIMIT_AS, (PEER_MEMORY, resource.getrlimit(resource.RLIMIT_AS)[1]))
    text = problem["text"]
    if "<" in text:
        lists = r"(?<=\] \{)[^}]*|(?<=\n  \()[^)]*"
        plain = lambda label: "s" + label[0].encode().hex()  # noqa: E731
        text = re.sub(lists, lambda labels: re.sub(r"[^\s,]+", plain, labels[0]), text)
    return as_file(text)


def pyagrum_engine(path, names):
    """A function from evidence to all marginals, which keeps its junction tree between calls."""
    import pyagrum

    network = pyagrum.loadBN(path)
    engine, nodes = pyagrum.LazyPropagation(network), [network.idFromName(n) for n in names]

    def answer(realized):
        engine.updateEvidence(realized)
        engine.makeInference()
        return [engine.posterior(node).toarray() for node in nodes]

    return answer
