"""The public data sets, in the folder that AEPPL_SIGMA_DATA names."""

import os
from pathlib import Path

import numpy as np

from benchmarks.harness import Unavailable


def data_dir() -> Path:
    if not os.environ.get("AEPPL_SIGMA_DATA"):
        raise Unavailable("AEPPL_SIGMA_DATA does not name the folder of public data")
    return Path(os.environ["AEPPL_SIGMA_DATA"])


def read_table(name: str) -> np.ndarray:
    path = data_dir() / "tables" / f"{name}.csv"
    return np.genfromtxt(path, delimiter=",", names=True, dtype=None, encoding="utf-8")
