"""A whole process on eight schools, from starting Python to printing the posterior means."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Case
from benchmarks.workloads import _hierarchical as models

OURS = """
import aeppl_sigma as sg
y, latents = models.our_model(models.SCHOOLS)
post = sg.infer(realized={y: models.SCHOOLS["y"]}, seed=0)
moments = [np.hstack([getattr(post[x], name) for x in latents]) for name in ("mean", "sd")]
"""

NUMPYRO = """
import jax
data = models.SCHOOLS
draws = np.asarray(models.numpyro_draws(data, jax.random.key(0), data["y"], 2000))
moments = [draws.mean(0), draws.std(0)]
"""


def process(program, **variables):
    lines = ["import numpy as np", "from benchmarks.workloads import _hierarchical as models"]
    source = "\n".join([*lines, program, "print([x.tolist() for x in moments])"])
    root, environment = Path(__file__).parents[2], os.environ | variables
    output = subprocess.check_output([sys.executable, "-c", source], cwd=root, env=environment)
    return np.array(json.loads(output))


def ours(cold, _):
    def run(i):
        if not cold:
            return process(OURS)
        with tempfile.TemporaryDirectory() as cache:
            return process(OURS, AESARA_FLAGS=f"base_compiledir={cache}")

    return run


def with_numpyro(_):
    return lambda i: process(NUMPYRO)


def cases():
    for label, cold, target in [("empty compile cache", True, 1), ("warm compile cache", False, 3)]:
        peers = {"NumPyro": with_numpyro}
        yield Case(label, None, partial(ours, cold), peers, target=target, agree=models.agree)
