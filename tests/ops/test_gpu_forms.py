"""The forms that a GPU takes, forced on any device and checked against the C kernels."""

import re
from functools import partial

from aeppl_sigma.backend.graphs import placeholder
from aeppl_sigma.ops import compile_graph, log_contract
from aeppl_sigma.ops.chain import Chain, Shape
from aeppl_sigma.ops.fusion.program import Output, Program
from aeppl_sigma.ops.kalman import op as kalman
from aeppl_sigma.ops.kalman.reference import StateSpace
from aeppl_sigma.ops.loopy import Group, LoopySweeps, Schedule

import aeppl
import aesara
import aesara.tensor as at
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.ops.test_chain import RandomChain
from tests.ops.test_kalman import random_chain
from tests.ops.test_loopy import controls

jax = pytest.importorskip("jax")

from aeppl_sigma.ops import arrays_gpu  # noqa: E402
from aeppl_sigma.ops.chain import parallel  # noqa: E402
from aeppl_sigma.ops.fusion import pallas  # noqa: E402
from aeppl_sigma.ops.jax import jax_function  # noqa: E402
from aeppl_sigma.ops.jax.devices import enable_x64  # noqa: E402

from jax import export  # noqa: E402


def agree(inputs, outputs, values, tolerance=1e-8, device="jax"):
    found, expected = (compile_graph(inputs, outputs, on)(*values) for on in (device, "cpu"))
    for i, (a, b) in enumerate(zip(found, expected, strict=True)):
        assert a.shape == b.shape and a.dtype == b.dtype
        assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False, err_msg=i)


def for_cuda(inputs, outputs):
    """The text of the program that a CUDA device would get."""
    with enable_x64(True):
        shapes = [jax.ShapeDtypeStruct(x.type.shape, x.dtype) for x in inputs]
        function = jax.jit(jax_function(inputs, outputs))
        return export.export(function, platforms=["cuda"])(*shapes).mlir_module()


def loop_lengths(text):
    """The bounds of the counted loops in a program."""
    lengths = []
    for function in text.split("func.func"):
        constants = dict(re.findall(r"(%\w+) = stablehlo.constant dense<(\d+)>", function))
        bounds = re.findall(r"cond \{\s+%\w+ = stablehlo.compare +LT, %\w+, (%\w+)", function)
        # The loop of a `cumsum` runs along one axis of its argument.
        axes = re.findall(r"get_dimension_size %\w+, dim = (\d+) : \(tensor<(\w+)>", function)
        lengths += [int(shape.split("x")[int(axis)]) for axis, shape in axes]
        lengths += [int(constants[name]) for name in bounds if not axes]
    return lengths


@pytest.fixture
def redone(monkeypatch):
    """For each fast path that has run, whether its guard made it run again in the safe way."""
    flags, if_needed = [], arrays_gpu.if_needed

    def watched(needed, *rest):
        jax.debug.callback(lambda x: flags.append(bool(x)), needed)
        return if_needed(needed, *rest)

    monkeypatch.setattr(arrays_gpu, "if_needed", watched)
    return flags


@pytest.mark.parametrize(("seed", "streamed"), [(6, False), (3, True)])
def test_chains_in_chunks(as_gpu, seed, streamed):
    RandomChain(seed, steps=110, streamed=streamed).agree("jax")


def hmm(states, steps, rows=1):
    shapes = (1, 1, states), (rows, steps, states), (1, 1, states, states)
    inputs = [placeholder(shape) for shape in shapes]
    linked = np.arange(steps - 1)[None] != 5
    chain = Chain(Shape(steps, states), *inputs[:2], at.log(inputs[2]), linked)
    cost = chain.log_partition @ np.linspace(1, -2, rows)
    return inputs, chain, [chain.log_partition, *aesara.grad(cost, inputs)]


def test_scaled_products_are_redone_only_where_mass_is_lost(as_gpu, redone, monkeypatch):
    steps = 75
    monkeypatch.setattr(parallel, "FEWEST_SCALED", 2)
    inputs, _, outputs = hmm(4, steps, rows=3)
    functions = [compile_graph(inputs, outputs, device) for device in ("jax", "cpu")]
    rng = np.random.default_rng(0)
    dense, noise = rng.random((1, 1, 4, 4)), rng.normal(size=(3, steps, 4))
    start, impossible = np.array([[[0, -np.inf, -np.inf, -np.inf]]]), noise.copy()
    impossible[1, 3] = -np.inf
    # The last state, which is never left, looks best by far until the end rules it out.
    late = noise + [0, 0, 0, 400]
    late[:, 4, 3] = -np.inf
    cases = [(900 * noise, dense, False), (impossible, np.triu(dense), False)]
    for unary, pair, is_lost in [*cases, (late, np.triu(dense), True)]:
        redone.clear()
        for a, b in zip(*(function(start, unary, pair) for function in functions)):
            assert_allclose(a[abs(b) < 1e250], b[abs(b) < 1e250], rtol=1e-9, atol=1e-9)
            assert not np.isnan(a).any() and (np.isinf(a) == np.isinf(b)).all()
        assert any(redone) == is_lost


def test_a_long_chain_has_no_long_loop_and_a_batch_multiplies_matrices():
    inputs, chain, outputs = hmm(8, 20_000)
    uniforms = placeholder((3, 20_000))
    draws = chain.trace(chain.filter()[0], [at.zeros(3, "int64")], uniforms)
    text = for_cuda([*inputs, uniforms], [*outputs, draws, *chain.filter("max")])
    assert 0 < max(loop_lengths(text)) < 20 and "custom_call" not in text
    assert for_cuda(*hmm(64, 1000, rows=1000)[::2]).count("dot_general") >= 3


def kalman_queries(chain, mask, rng):
    """Every Op, on a batch of two series of data."""
    values = [x[None] for x in (*chain, mask)]
    values[6] = np.stack([chain.data, chain.data[::-1]])
    steps, d = len(chain.data), len(chain.start_mean)
    values += [np.eye(d)[None, None], np.array([1.0, -2]), rng.normal(size=(2, steps, d))]
    *model, probes, weights, noise = inputs = [placeholder(x.shape, x.dtype.name) for x in values]
    outputs = [kalman.KalmanLikelihood()(*model), *kalman.KalmanMoments(True)(*model, probes)]
    outputs += kalman.KalmanGradient()(*model, weights)
    return inputs, outputs, values, kalman.KalmanDraws()(*model, noise)


def trend(steps, start, noise, data_noise):
    data = 5 + 0.3 * np.arange(steps) + 1e-4 * np.random.default_rng(0).normal(size=steps)
    moves = np.array([[[1.0, 1], [0, 1]]]), np.zeros((1, 2)), np.diag([0, noise])[None]
    looks = np.array([[[1.0, 0]]]), data[:, None], np.full((1, 1, 1), data_noise)
    return StateSpace(np.zeros(2), np.diag(start), *moves, *looks, np.eye(2), np.eye(2)[None])


def test_a_kalman_series_as_a_parallel_scan(as_gpu, redone):
    rng, steps = np.random.default_rng(0), 45
    mask = rng.random((steps, 1)) < 0.8
    plain, known = random_chain(rng, steps, 2, 1, False), trend(steps, [1.0, 0], 0.0, 1.0)
    cases = [
        (plain._replace(drift=plain.drift[:1]), False),
        (trend(steps, [1e8, 1e8], 1e-9, 1e-8), False),  # a vague start and precise data
        (known, False),  # singular covariances
        (trend(steps, [1.0, 1], 1.0, 0.0), True),  # data that the last state decides
        (known._replace(transition=np.diag([0.5, 1e20])[None]), True),  # stretches overflow
        (trend(steps, [1.0, 1], -1.0, 1.0), True),  # invalid
    ]
    inputs, outputs, *_ = kalman_queries(cases[0][0], mask, rng)
    functions = [compile_graph(inputs, outputs[:3], device) for device in ("jax", "cpu")]
    for chain, loops in cases:
        redone.clear()
        values = kalman_queries(chain, mask, rng)[2]
        for a, b in zip(*(function(*values) for function in functions)):
            assert_allclose(a, b, rtol=1e-7, atol=1e-14, equal_nan=False)
        assert any(redone) == loops


def test_the_gradient_and_draws_of_a_parallel_kalman_scan(as_gpu, redone):
    rng, steps, d = np.random.default_rng(1), 33, 2
    chain, mask = random_chain(rng, steps, d, 3, True, rank=1), rng.random((steps, 3)) < 0.7
    inputs, outputs, values, _ = kalman_queries(chain, mask, rng)
    agree(inputs, outputs[3:], values)
    # Roots differ by rotations from form to form, so it is the draws' law that must agree.
    values = [*(x[None] for x in (*chain, mask)), np.eye(steps * d + 1, steps * d)]
    values[-1] = values[-1].reshape(-1, steps, d)
    inputs = [placeholder(x.shape, x.dtype.name) for x in values]
    laws = []
    for device in ("jax", "cpu"):
        (draws,) = compile_graph(inputs, [kalman.KalmanDraws()(*inputs)], device)(*values)
        spread = (draws - draws[-1]).reshape(len(draws), -1)
        laws.append(np.vstack([draws[-1].ravel(), spread.T @ spread]))
    assert_allclose(*laws, atol=1e-9)
    assert redone and not any(redone)


def test_a_long_kalman_series_loops_only_where_its_guard_fails(monkeypatch):
    monkeypatch.setattr(arrays_gpu, "if_needed", lambda needed, redo, arguments, result: result)
    rng = np.random.default_rng(0)
    chain = random_chain(rng, 20_000, 2, 1, False)
    inputs, outputs, _, draws = kalman_queries(chain, np.ones((1, 1), bool), rng)
    assert 0 < max(loop_lengths(for_cuda(inputs, [*outputs[1:], draws]))) < 20


@pytest.mark.parametrize(("scale", "zeros", "is_lost"), [(1, 0.2, False), (900, 0.1, True)])
def test_sweeps_as_products_of_matrices(as_gpu, redone, scale, zeros, is_lost):
    rng = np.random.default_rng(0)
    pairs, triples = [[i, (i + 1) % 7] for i in range(7)], [[0, 2, 4], [1, 3, 6]]
    groups = Group((4, 4), np.array(pairs), True), Group((4, 4, 4), np.array(triples), True)
    schedule = Schedule(4 * np.arange(8), groups)
    prior, tables = (scale * rng.normal(size=n) for n in (28, schedule.n_table_cells))
    tables[rng.random(len(tables)) < zeros], tables[:4], prior[5] = -np.inf, -np.inf, -np.inf
    values = [prior, tables, np.zeros(schedule.n_memories), *controls(0.3, -1, 6)]
    inputs = [placeholder(x.shape, x.dtype.name) for x in values]
    memories, totals, residuals, estimate = LoopySweeps(schedule)(*inputs)
    agree(inputs, [memories, totals, residuals[:6], estimate], values)
    assert len(redone) == 6 and any(redone) == is_lost


def test_a_scan_and_its_gradient_lower_without_scatters_or_empty_arrays():
    x, start = placeholder((7, 2)), placeholder((3, 2))
    taps = {"initial": start, "taps": [-3, -1]}
    path, _ = aesara.scan(lambda now, older, old: at.tanh(now * old - older), x, [taps])
    text = for_cuda([x, start], [path, *aesara.grad(at.cos(path).sum(), [x, start])])
    assert "while" in text and not re.search(r"stablehlo.scatter|tensor<(\d+x)*0x", text)


def test_blocks_are_written_in_every_direction():
    x, value = placeholder((4, 5)), np.arange(20.0).reshape(4, 5)
    places = [np.s_[:], np.s_[::-1], np.s_[-1], np.s_[2, 3], np.s_[2:2], np.s_[3:0:-1, -2]]
    places += [np.s_[::2, 1:], np.s_[1:, :0:-1]]
    writes = at.set_subtensor, at.inc_subtensor
    agree([x], [f(x[i], y) for i in places for f in writes for y in (7, at.sin(x[i]))], [value])


@pytest.fixture
def kernels(monkeypatch):
    """Small lattices go to Pallas too. The list gains an entry for each kernel that is traced."""
    if jax.__version_info__ < (0, 12):
        pytest.skip("the kernel needs JAX 0.12")
    traced, log_sum = [], pallas.PallasRunner._log_sum
    watched = lambda *values: traced.append(1) or log_sum(*values)  # noqa: E731
    monkeypatch.setattr(pallas.PallasRunner, "_log_sum", watched)
    monkeypatch.setattr(pallas, "is_usable", lambda: True)
    monkeypatch.setattr(pallas, "FEWEST_CELLS", 0)
    monkeypatch.setattr(pallas, "FEWEST_STEPS", 8)
    return traced


@pytest.fixture
def interpreted(as_gpu, kernels, monkeypatch):
    from jax.experimental.pallas import mosaic_gpu

    kernel = partial(mosaic_gpu.kernel, interpret=mosaic_gpu.InterpretGPUParams())
    monkeypatch.setattr(mosaic_gpu, "kernel", kernel)
    # The interpreter calls back into JAX from threads of its own.
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield kernels
    jax.config.update("jax_enable_x64", before)


def test_the_pallas_kernel_in_interpret_mode(interpreted):
    rng = np.random.default_rng(0)
    values = [rng.normal(size=s) for s in [(1, 131, 1), (1, 1, 11), (2, 1, 11), (1, 131, 1)]]
    values[0][0, :3, 0] = 4e3, 1e-9, 1e200  # far tails, and an overflow to -inf
    values[1][..., 1], values[2][0, 0, :9], values[3][0, 7] = 0, -np.inf, -np.inf
    x, y, weights, own = inputs = [placeholder(value.shape) for value in values]
    terms = [-at.log1p((x - y) ** 2) - at.softplus(x * y), at.gammaln(y**2 + 1), weights, own]
    total = log_contract([-((x - y) ** 2), *terms], [2])
    agree(inputs, [total, aesara.grad(total[1, 8:].sum(), weights)], values, 1e-12)
    assert interpreted


def test_the_trial_of_the_pallas_kernel_passes_in_interpret_mode(interpreted):
    assert pallas._passes_trial()


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_every_instruction_of_the_pallas_kernel_lowers_for_cuda(kernels, dtype):
    code = [("input", 0, (0,)), ("input", 1, (1,)), ("constant", float.hex(2.0)), ("add", 0, 1)]
    binary = "add subtract multiply divide maximum minimum equal not_equal less less_equal"
    arities = dict.fromkeys([*binary.split(), "logadd", "scale", "shrink"], 2)
    for name in sorted(pallas._FUNCTIONS.keys() - pallas.UNSUPPORTED):
        arity = 3 if name in ("switch", "share") else arities.get(name, 1)
        code.append((name, *[len(code) - 1, 1, 2][:arity]))
    outputs = (Output(len(code) - 1, "logsumexp", (0,), (0, 1)),)
    run = jax.jit(pallas.PallasRunner(Program(tuple(code), outputs, 2, dtype)))
    with enable_x64(True):
        shapes = [jax.ShapeDtypeStruct((n,), dtype) for n in (3000, 5000)]
        text = export.export(run, platforms=["cuda"])(*shapes).mlir_module()
    assert "mosaic_gpu" in text and "3000x5000" not in text


@pytest.mark.parametrize("law", [at.random.normal, partial(at.random.t, np.array(4.0))])
def test_lattices_take_the_kernel_on_cuda_alone_also_in_a_batch(kernels, law):
    inputs = x, y, scale = [placeholder(shape) for shape in [(300,), (200,), ()]]
    total = log_contract([aeppl.logprob(law(x[:, None], scale), y[None])], [1])
    assert "mosaic_gpu" in for_cuda(inputs, [total, *aesara.grad(total.sum(), inputs)])
    agree(inputs, [total], [np.sin(np.arange(300.0)), np.cos(np.arange(200.0)), np.array(0.5)])
    with enable_x64(True):
        batched = jax.jit(jax.vmap(jax_function(inputs, [total]), (None, None, 0)))
        export.export(batched, platforms=["cuda"])(np.ones(300), np.ones(200), np.ones(3))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(8, 20_000, 1), (32, 5000, 1), (64, 100, 300)])
def test_chains_on_a_gpu(size):
    inputs, _, outputs = hmm(*size)
    rng = np.random.default_rng(0)
    agree(inputs, outputs, [rng.random(x.type.shape) for x in inputs], device="cuda")


@pytest.mark.gpu
def test_a_kalman_series_on_a_gpu():
    rng = np.random.default_rng(0)
    chain, mask = random_chain(rng, 5000, 3, 2, False), rng.random((5000, 2)) < 0.9
    agree(*kalman_queries(chain, mask, rng)[:3], device="cuda")


@pytest.mark.gpu
def test_the_pallas_kernel_on_a_gpu():
    is_recent = float(jax.devices("cuda")[0].compute_capability) >= 9
    assert pallas.is_usable() or not is_recent or jax.__version_info__ < (0, 12)
    inputs = x, y = [placeholder((n,)) for n in (3001, 5003)]
    total = log_contract([-at.log1p((x[:, None] - y) ** 2), y[None]], [1])
    agree(inputs, [total], [np.sin(np.arange(float(n))) for n in (3001, 5003)], device="cuda")
