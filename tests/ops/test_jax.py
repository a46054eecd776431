"""The JAX path against the native one."""

import pickle
import re
import subprocess
import sys

from aeppl_sigma.backend.evaluator import evaluate
from aeppl_sigma.errors import ModelError
from aeppl_sigma.ops import compile_graph, log_contract, segment_sum, take
from aeppl_sigma.ops.map_rows import MapRows
from aeppl_sigma.ops.zeros import one_sided

import aesara
import aesara.tensor as at
import numpy as np
import pytest
from aeppl.logprob import ParameterValueError
from aesara.ifelse import ifelse
from aesara.raise_op import CheckAndRaise
from aesara.scan.utils import until
from aesara.tensor.slinalg import cholesky, solve_triangular

from tests.ops.test_fusion import gradients, lattice, random_graph

jax = pytest.importorskip("jax")

from aeppl_sigma.ops.arrays_jax import JaxArrays  # noqa: E402
from aeppl_sigma.ops.jax import jax_function  # noqa: E402

from jax import export  # noqa: E402

DEVICES = ["jax", pytest.param("cuda", marks=pytest.mark.gpu)]


def has_gpu():
    return any(device.platform == "gpu" for device in jax.devices())


@pytest.fixture(params=DEVICES)
def device(request):
    if request.param == "cuda" and not has_gpu():
        pytest.skip("JAX finds no CUDA device")
    return request.param


def assert_same(found, expected, rtol=1e-9):
    for a, b in zip(found, expected, strict=True):
        assert a.dtype == b.dtype and a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=rtol, atol=rtol)


@pytest.mark.parametrize("seed", range(6))
def test_random_contractions_and_gradients(device, seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(JaxArrays, "block_cells", 7)
    inputs, values, cost = random_graph(np.random.default_rng(seed))
    outputs = [cost, *gradients(cost, inputs)]
    found = compile_graph(inputs, outputs, device)(*values)
    assert_same(found, compile_graph(inputs, outputs)(*values))


def test_stock_ops_with_shapes_known_only_when_traced(device):
    x = at.matrix()
    n = x.shape[0]
    root = cholesky(x @ x.T + at.eye(n))
    smooth = [
        x[: n - 1, n // 2 :].reshape((-1, n - 1)),
        at.concatenate([x, x[::-1] * at.arange(x.shape[1])], axis=1),
        at.set_subtensor(x[1:, [0, 2]], 1.0),
        at.sort(x, axis=1).cumsum(0).max(0),
        at.repeat(x, 2, axis=0).prod(1),
        solve_triangular(root, x, lower=True),
        ifelse(x[0, 0] > 0, at.erfcx(x * x * 30), at.gammaln(x * x)),
        segment_sum(take(x, [2, 0, 0], 0), [1, 1, 0], 3, 0),
        log_contract([x], [1], "max"),
    ]
    outputs = [*smooth, aesara.grad(sum(at.sin(y).sum() for y in smooth), x)]
    outputs += [at.argmax(x), at.argsort(x, axis=0), at.log(at.cast(x > 0, "int64") + 1), n]
    value = np.random.default_rng(0).normal(size=(3, 4))
    expected = map(np.asarray, evaluate(outputs, {x: value}))
    assert_same(compile_graph([x], outputs, device)(value), expected)


def lattice_values(size, sigma=0.7):
    return [*np.random.default_rng(0).normal(size=(3, size)), np.array(sigma)]


def test_checks_raise_on_the_host_and_the_function_pickles(device):
    inputs, _, result = lattice(at.random.normal)
    function = pickle.loads(pickle.dumps(compile_graph(inputs, [result], device)))
    assert_same(function(*lattice_values(5)), compile_graph(inputs, [result])(*lattice_values(5)))
    with pytest.raises(ParameterValueError, match="sigma > 0"):
        function(*lattice_values(5, -1.0))


def test_float32_and_shared_variables_and_results_left_on_the_device(device):
    x, shift = at.fvector(), aesara.shared(np.float32(0))
    function = compile_graph([x], [log_contract([x + shift], [0])], device, fetch=False)
    shift.set_value(np.float32(2))
    (result,) = function(np.zeros(4, "float32"))
    assert isinstance(result, jax.Array) and result.dtype == "float32"
    np.testing.assert_allclose(result, 2 + np.log(4), rtol=1e-6)


def test_jax_mode():
    inputs, _, result = lattice(at.random.normal)
    cost = (result * at.arange(result.shape[0])).sum()
    outputs = [cost, *aesara.grad(cost, inputs)]
    function = aesara.function(inputs, outputs, mode="JAX")
    assert_same(function(*lattice_values(9)), compile_graph(inputs, outputs)(*lattice_values(9)))
    assert np.isnan(function(*lattice_values(9, -1.0))[0])


def test_scans_and_their_gradients(device):
    x, start, rate = at.matrix(), at.matrix(), at.scalar()

    def step(now, before, older, old, total, rate):
        new = at.tanh(rate * old - 0.3 * older + now * before)
        return new, total + log_contract([new], [0]), at.sin(new) * total

    paths, _ = aesara.scan(
        step,
        sequences=[{"input": x, "taps": [0, -1]}],
        outputs_info=[{"initial": start, "taps": [-3, -1]}, at.as_tensor(np.float64(0)), None],
        non_sequences=[rate],
    )
    backwards, _ = aesara.scan(lambda a, b: a + b / 2, x, start[0], go_backwards=True)
    outputs, inputs = [*paths, backwards], [x, start, rate]
    written = aesara.dprint(outputs, file="str")
    outputs += aesara.grad(sum(at.cos(y).sum() for y in outputs), inputs)
    rng = np.random.default_rng(0)
    values = [rng.normal(size=(7, 2)), rng.normal(size=(3, 2)), np.array(0.6)]
    with aesara.config.change_flags(cxx=""):
        expected = evaluate(outputs, dict(zip(inputs, values)))
    assert aesara.dprint(outputs[:4], file="str") == written
    assert_same(compile_graph(inputs, outputs, device)(*values), expected)


def test_jax_mode_finds_our_ops_and_their_checks_inside_a_scan():
    x, positive = at.matrix(), CheckAndRaise(ModelError, "not positive")
    totals, _ = aesara.scan(lambda row: log_contract([positive(row, row[0] > 0)], [0]), x)
    function, value = aesara.function([x], totals, mode="JAX"), np.array([[1.0, 2], [3, -4]])
    np.testing.assert_allclose(function(value), np.logaddexp(*value.T))
    assert np.isnan(function(value[:, ::-1])).all()
    with pytest.raises(ModelError, match="not positive"):
        compile_graph([x], [totals], "jax")(value[:, ::-1])


def test_a_graph_that_is_batched_by_a_loop(device):
    row, shift, scale, x = at.vector(), at.scalar(), at.scalar(), at.matrix()
    op = MapRows([row, shift, scale], [at.sort(row + shift)[1:] * scale], [True, True, False])
    result = op(x, x[0, 0][None], x.sum())
    outputs, value = [result, aesara.grad(at.sin(result).sum(), x)], np.cos(np.arange(12.0))
    value = value.reshape(3, 4)
    assert_same(compile_graph([x], outputs, device)(value), compile_graph([x], outputs)(value))


def test_a_scan_whose_length_depends_on_values_is_refused():
    x = at.scalar()
    path, _ = aesara.scan(lambda y: (2 * y, until(y > 9)), outputs_info=x, n_steps=20)
    with pytest.raises(NotImplementedError, match="length of a scan"):
        compile_graph([x], [path], "jax")(np.array(1.0))


def test_gathers_from_constants_are_not_scrambled_by_folding(device):
    x, table, index = at.scalar(), np.arange(120.0).reshape(3, 40), np.array([0, 1, 1, 3, 2])
    for source in (at.as_tensor(table), at.tile(at.as_tensor(table[0]), (3, 1)).cumsum(0)):
        outputs = [(source[:, index] + 1) * x, (take(source, index, 1) + 1) * x]
        expected = evaluate(outputs, {x: np.array(2.0)})
        assert_same(compile_graph([x], outputs, device)(np.array(2.0)), expected)


def test_jax_differentiates_through_our_gradient():
    p, a = at.vector(), np.array([0.5, -1.0, 2.0])
    function = jax_function([p], [one_sided(log_contract([at.log(p), a], [0]))])
    points = np.array([[0.4, 0.0, 0.6], [0.2, 0.3, 0.5]])
    gradient = jax.jit(jax.vmap(jax.grad(lambda x: function(x)[0])))(points)
    expected = np.exp(a) / (points @ np.exp(a))[:, None]
    np.testing.assert_allclose(gradient, expected)
    curvature = jax.hessian(lambda x: function(x)[0])(points[1])
    np.testing.assert_allclose(curvature, -np.outer(expected[1], expected[1]))


def test_a_large_lattice_lowers_for_cuda_without_a_table_or_a_callback():
    inputs, _, result = lattice(at.random.normal)
    function = jax.jit(jax_function(inputs, [result, *aesara.grad(result.sum(), inputs)]))
    size = 20_000
    text = export.export(function, platforms=["cuda"])(*lattice_values(size)).mlir_module()
    assert "custom_call" not in text
    shapes = re.findall(r"tensor<([\dx]+)xf64>", text)
    assert size < max(np.prod([int(n) for n in s.split("x")]) for s in shapes) < size**2 / 50


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "cuda:x", None])
def test_a_device_that_is_not_there(name):
    with pytest.raises(ModelError, match="device"):
        compile_graph([], [at.constant(0.0)], name)


def test_jax_is_neither_imported_nor_needed_until_asked_for():
    script = """
import sys
from aeppl_sigma.ops import check_device
assert "jax" not in sys.modules
sys.modules["jax"] = None
check_device("cuda")
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'needs JAX. Run `pip install ".[cuda]"` in a clone' in run.stderr
