import os
from pathlib import Path

import aeppl_sigma  # noqa: F401  (before any test imports Aesara)

import numpy as np
import pytest


@pytest.fixture(scope="session")
def data_dir():
    folder = os.environ.get("AEPPL_SIGMA_DATA")
    if not folder:
        pytest.skip("AEPPL_SIGMA_DATA does not name the folder of public data")
    return Path(folder)


@pytest.fixture(scope="session")
def table(data_dir):
    """Reads a public data set by name, as a record array."""

    def read(name):
        path = data_dir / "tables" / f"{name}.csv"
        return np.genfromtxt(path, delimiter=",", names=True, dtype=None, encoding="utf-8")

    return read
