"""Run a peer in a process of its own, so that its threads, settings and crashes stay there."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Contender, Unavailable, measure

ROOT = Path(__file__).parent.parent


def peer_environment() -> dict[str, str]:
    """Our environment, without the settings that would hold a peer's BLAS back."""
    dropped = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONPATH")
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    return kept | {"JAX_ENABLE_X64": "1"}


def measure_peer(
    contender: Contender, problem: Any, seconds: float, limit: float
) -> tuple[list[np.ndarray], float]:
    """As `measure`. Raises `Unavailable` if the peer fails, or is not done within `limit`."""
    with tempfile.TemporaryDirectory() as folder:
        job, result = Path(folder, "job.pickle"), Path(folder, "result.npz")
        job.write_bytes(pickle.dumps((contender, problem, seconds)))
        command = [sys.executable, "-m", __name__, job, result]
        options: dict[str, Any] = {"cwd": ROOT, "env": peer_environment(), "timeout": limit}
        try:
            run = subprocess.run(command, capture_output=True, text=True, **options)
        except subprocess.TimeoutExpired:
            raise Unavailable(f"no answer in {limit:g} s") from None
        if run.returncode:
            raise Unavailable((run.stderr.strip() or f"exit {run.returncode}").splitlines()[-1])
        with np.load(result) as saved:
            *answer, taken = (saved[f"arr_{i}"] for i in range(len(saved.files)))
    return answer, float(taken)


if __name__ == "__main__":
    answer, taken = measure(*pickle.loads(Path(sys.argv[1]).read_bytes()))
    np.savez(sys.argv[2], *answer, taken)
