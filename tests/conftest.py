import os
import signal
from pathlib import Path

import aeppl_sigma as sg
from aeppl_sigma.ops import check_device

import numpy as np
import pytest

from tests.device_counts import counter


def pytest_configure(config):
    # A shell starts background jobs with Ctrl-C ignored, and the tests of it would never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            check_device("cuda")
        except sg.ModelError:
            pytest.skip("JAX finds no CUDA device")


@pytest.fixture
def count_device(monkeypatch):
    """``with count_device() as counts`` counts XLA's compilations, launches and transfers."""
    pytest.importorskip("jax")
    yield from counter(monkeypatch)


@pytest.fixture
def as_gpu(monkeypatch):
    """What is traced during the test takes the forms of a GPU, on any device."""
    jax = pytest.importorskip("jax")
    choose = jax.lax.platform_dependent

    def forced(*values, **branches):
        is_ours = getattr(branches.get("cuda"), "__module__", "").startswith("aeppl_sigma")
        return branches["cuda"](*values) if is_ours else choose(*values, **branches)

    monkeypatch.setattr(jax.lax, "platform_dependent", forced)
    # These programs are large and run once, so compiling them is most of the time.
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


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


@pytest.fixture
def quick_compiler():
    """XLA without most of its optimisations, for tests that spend their time compiling."""
    jax = pytest.importorskip("jax")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
