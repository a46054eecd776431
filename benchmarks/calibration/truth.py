"""Answers that owe nothing to aeppl_sigma, each with an error of its own."""

import hashlib
import inspect
import pickle
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.calibration.language import Problem
from benchmarks.harness import Unavailable
from benchmarks.peers import ROOT, peer_environment

CACHE = ROOT / ".calibration_cache"


@dataclass(frozen=True)
class Answer:
    """Moments of the entries of all latents, end to end in the order of the model."""

    mean: np.ndarray
    mcse: np.ndarray
    sd: np.ndarray
    log_evidence: float
    log_evidence_se: float


def truth_of(problem: Problem, draws: int) -> Answer:
    """By quadrature where the problem has a box, and else from about `draws` of NUTS."""
    function = getattr(problem.model, "func", problem.model)
    source = Path(__file__).with_name("quadrature.py" if problem.box else "nuts.py")
    job = pickle.dumps((problem, draws))
    text = inspect.getsource(function) + source.read_text()
    path = CACHE / f"{hashlib.sha256(job + text.encode()).hexdigest()[:20]}.npz"
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            result = Path(folder, "answer.npz")
            _compute(problem, job, result)
            result.replace(path)
    with np.load(path) as saved:
        return Answer(**saved)


def _compute(problem: Problem, job: bytes, result: Path) -> None:
    if problem.box:
        from benchmarks.calibration.quadrature import integrate

        return np.savez(result, **vars(integrate(problem)))
    command = [sys.executable, "-m", "benchmarks.calibration.nuts", str(result)]
    run = subprocess.run(command, input=job, capture_output=True, cwd=ROOT, env=peer_environment())
    if run.returncode:
        raise Unavailable((run.stderr.decode().strip() or "NUTS failed").splitlines()[-1])
