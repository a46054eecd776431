"""The rows of ``python -m benchmarks gpu``, small, in a GPU's forms on any device."""

import pytest

from benchmarks.workloads import gpu

jax = pytest.importorskip("jax")


@pytest.mark.parametrize("row", list(gpu.rows(small=True)), ids=lambda row: row.label)
def test_a_row_agrees_with_the_c_path_and_with_jax_by_hand(row, as_gpu, request, capsys):
    from aeppl_sigma.ops.jax.devices import enable_x64

    if row.label.startswith(("asia", *gpu.SMALL_MODELS)):
        request.getfixturevalue("data_dir")

    def call(side, function, *arguments):
        with enable_x64(side == "peers" or jax.config.jax_enable_x64):
            return function(*arguments)

    # NumPyro and PyTorch change settings of the whole process, and are slow to compile.
    assert gpu.compare(row, call, "jax", seconds=0, with_peers=list(row.peers) == ["JAX"])
    assert row.label in capsys.readouterr().out


def test_contenders_that_never_end_leave_each_row_its_time_and_keep_the_budget():
    rows, left = list(gpu.rows()), gpu.BUDGET
    for i, row in enumerate(rows):
        assert gpu.allowance(left, rows[i:], True) > row.reserve - 1e-9
        for is_judged in True, False, False, False:
            left -= gpu.allowance(left, rows[i:], is_judged)
    assert left > -1e-9
