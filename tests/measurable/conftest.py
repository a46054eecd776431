from types import SimpleNamespace

import aesara.tensor as at
import pytest

from tests.measurable.helpers import DATA, WEIGHTS


@pytest.fixture(autouse=True)
def no_rewrite_fails(caplog):
    """Aesara only logs a rewrite that raises."""
    yield
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


@pytest.fixture
def srng():
    return at.random.RandomStream(0)


@pytest.fixture
def mixture(srng):
    means = srng.normal(0, 5, size=2, name="means")
    sd = srng.halfnormal(0, 2, name="sd")
    z = srng.categorical(WEIGHTS, size=len(DATA), name="z")
    return SimpleNamespace(means=means, sd=sd, z=z, y=srng.normal(means[z], sd, name="y"))
