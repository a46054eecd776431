from aeppl_sigma.backend.graphs import placeholder
from aeppl_sigma.backend.native import load_kernel
from aeppl_sigma.ops.loopy import Group, LoopySweeps, Schedule

import numpy as np
import pytest


def random_problem(seed, dtype="float64", scale=1.0, zeros=0.0, per_size=12):
    """A schedule of mixed arities and sizes with its arrays. State 0 is always possible."""
    rng = np.random.default_rng(seed)
    sizes = np.repeat([1, 2, 3, 7], per_size)
    shapes = [(2, 2), (2, 2), (7, 3), (3, 1), (2, 3, 2), (3, 2, 1, 7, 2)]
    groups, tables = [], []
    for shape in shapes:
        rows = []
        for _ in range(rng.integers(1, 20)):
            pools = {n: list(rng.permutation(np.flatnonzero(sizes == n))) for n in set(shape)}
            rows.append([pools[n].pop() for n in shape])
        groups.append(Group(shape, np.array(rows), has_one_table=bool(rng.integers(2))))
        table = scale * rng.normal(size=groups[-1].table_shape).reshape(-1, np.prod(shape))
        table[:, 1:][rng.random(table[:, 1:].shape) < zeros] = -np.inf
        tables.append(table.ravel())
    schedule = Schedule(np.cumsum([0, *sizes]), tuple(groups))
    prior = scale * rng.normal(size=sizes.sum())
    prior[rng.random(len(prior)) < zeros] = -np.inf
    prior[schedule.starts[:-1]] = 0
    arrays = prior, np.concatenate(tables), np.zeros(schedule.n_memories)
    return schedule, [array.astype(dtype) for array in arrays]


def node_of(schedule, maximise, dtype="float64"):
    inputs = [placeholder(shape, dtype) for shape in [(None,)] * 3 + [()] * 2]
    return LoopySweeps(schedule, maximise).make_node(*inputs, placeholder((), "int64"))


def controls(damping, epsilon, limit, dtype="float64"):
    return np.array(damping, dtype), np.array(epsilon, dtype), np.array(limit)


def oracle(node, *values):
    storage = [[None] for _ in node.outputs]
    node.op.perform(node, values, storage)
    return [cell[0] for cell in storage]


def native(node):
    kernel = load_kernel(node.op.source)
    if kernel is None:
        pytest.skip("no compiler")
    return node.op.native_form(node, kernel)


@pytest.mark.parametrize("maximise", [False, True])
@pytest.mark.parametrize("dtype, tolerance", [("float64", 1e-10), ("float32", 1e-3)])
@pytest.mark.parametrize("scale, zeros", [(1, 0), (1, 0.2), (30, 0.1), (900, 0), (900, 0.2)])
def test_kernel_matches_numpy(maximise, dtype, tolerance, scale, zeros):
    for seed in range(4):
        schedule, arrays = random_problem(seed, dtype, scale, zeros)
        node = node_of(schedule, maximise, dtype)
        values = *arrays, *controls(0.3 * (seed % 2), -1, 4, dtype)
        for got, expected in zip(native(node)(*values), oracle(node, *values)):
            assert got.dtype == dtype
            np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance * scale)
        assert np.isfinite(got)
        assert not arrays[2].any()


def test_sweeps_stop_at_the_first_small_residual():
    schedule, arrays = random_problem(0, scale=0.3)
    node = node_of(schedule, False)
    values = *arrays, *controls(0.5, 1e-5, 200)
    for results in native(node)(*values), oracle(node, *values):
        residuals = results[2][~np.isnan(results[2])]
        assert residuals[-1] <= 1e-5 < residuals[:-1].min()


def test_a_table_of_zeros_gives_no_nan():
    schedule, arrays = random_problem(1)
    schedule.tables(arrays[1])[0][:] = -np.inf
    node = node_of(schedule, False)
    values = *arrays, *controls(0.5, -1, 9)
    for memories, totals, _, log_partition in native(node)(*values), oracle(node, *values):
        assert log_partition == -np.inf
        assert not np.isnan(memories).any() and not np.isnan(totals).any()


def test_kernel_refuses_arrays_of_the_wrong_length():
    schedule, (prior, tables, memories) = random_problem(0)
    with pytest.raises(ValueError, match="do not fit"):
        native(node_of(schedule, False))(prior, tables[1:], memories, *controls(0, 0, 1))


@pytest.mark.parametrize("maximise", [False, True])
def test_jax_matches_numpy(maximise):
    jax = pytest.importorskip("jax")
    schedule, arrays = random_problem(2, scale=300, zeros=0.1)
    node = node_of(schedule, maximise)
    values = *arrays, *controls(0.5, -1, 3)
    with pytest.importorskip("aeppl_sigma.ops.jax.devices").enable_x64(True):
        found = jax.jit(node.op.jax_form(node))(*values)
    for got, expected in zip(found, oracle(node, *values)):
        np.testing.assert_allclose(got, expected, rtol=1e-10, atol=1e-8)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_lowers_for_cuda_as_one_loop(dtype):
    jax = pytest.importorskip("jax")
    schedule, arrays = random_problem(0, dtype)
    node = node_of(schedule, False, dtype)
    exporter = pytest.importorskip("jax.export").export(
        jax.jit(node.op.jax_form(node)), platforms=["cuda"]
    )
    with pytest.importorskip("aeppl_sigma.ops.jax.devices").enable_x64(True):
        exported = exporter(*arrays, *controls(0.5, 1e-6, 100, dtype))
    assert all(output.dtype == dtype for output in exported.out_avals)
    assert exported.mlir_module().count("stablehlo.while") == 1
    assert "callback" not in exported.mlir_module()
