"""Solve every UAI instance in AEPPL_SIGMA_DATA, and compare with the competition's solutions.

Run it as ``python -m benchmarks.check_uai``. It fails if an answer differs in six digits.
"""

import resource
import sys
import time
from pathlib import Path

import aeppl_sigma as sg

import numpy as np

from benchmarks.data import data_dir


def check(path: Path) -> bool:
    start = time.perf_counter()
    post = sg.infer(sg.read_network(path), realized=sg.read_evidence(f"{path}.evid"))
    taken = time.perf_counter() - start
    expected = np.array(Path(f"{path}.MAR").read_text().split()[2:], float)
    found = np.concatenate([[len(post[name].probs), *post[name].probs] for name in post])
    log10, published = post.log_evidence / np.log(10), Path(f"{path}.PR").read_text().split()[1]
    gap = np.abs(found - expected).max()
    cells = [path.stem, f"{taken:.2f} s", post.plan.cost, f"{log10:.6g}", published, f"{gap:.0e}"]
    print("| " + " | ".join(cells) + " |", flush=True)
    return gap < 1e-6 and np.isclose(log10, float(published), rtol=5e-6)


if __name__ == "__main__":
    print("| Instance | Read, plan and solve | Plan | log10 Z | Published | Worst marginal |")
    print("|---" * 6 + "|")
    agreed = [check(path) for path in sorted((data_dir() / "uai").glob("*.uai"))]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"\nPeak memory: {peak / (1e6 if sys.platform == 'darwin' else 1e3):.0f} MB")
    sys.exit(not all(agreed))
