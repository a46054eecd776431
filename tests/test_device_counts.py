import sys

import numpy as np
import pytest

jax = pytest.importorskip("jax")


def test_it_counts_compilations_launches_and_transfers(count_device):
    double, x = jax.jit(lambda x: 2 * x), np.ones(5, "float32")
    with count_device() as first:
        y = double(x)
    assert (first.compilations, first.launches, first.uploads, first.fetches) == (1, 1, 1, 0)
    with count_device() as later:
        for _ in range(3):
            y = double(y)
        jax.device_put([x, x])
        assert y.tolist() == [16] * 5
    assert (later.compilations, later.launches, later.uploads, later.fetches) == (0, 3, 2, 1)
    assert (later.uploaded_bytes, later.fetched_bytes) == (40, 20)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the buffer protocol cannot be watched")
@pytest.mark.parametrize("read", [np.asarray, np.array, float, bool, jax.device_get])
def test_it_sees_each_way_to_read_an_array(count_device, read):
    y = jax.device_put(np.float32(1))
    with count_device() as counts:
        read(y)
    assert counts.fetches == 1
