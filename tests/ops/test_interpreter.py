"""The native interpreter against the NumPy form of the same programs."""

from aeppl_sigma.backend.graphs import placeholder
from aeppl_sigma.backend.native import _processor, load_kernel
from aeppl_sigma.ops import compile_graph, segment_sum
from aeppl_sigma.ops.fusion import op as fusion_op
from aeppl_sigma.ops.fusion.arrays import functions
from aeppl_sigma.ops.fusion.op import Fused
from aeppl_sigma.ops.fusion.program import IDENTITIES, Output, Program
from aeppl_sigma.ops.fusion.staging import plan

import aesara
import aesara.tensor as at
import numpy as np
import pytest
import scipy.special

EXTREMES = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 2.0, -3.0, 0.5, 800.0, -800.0, 1e-30]
TOLERANCE = {"float64": 1e-12, "float32": 2e-5}
ARITY = {
    **dict.fromkeys(["switch", "share"], 3),
    **dict.fromkeys(["add", "subtract", "multiply", "divide", "power", "maximum", "minimum"], 2),
    **dict.fromkeys(["equal", "not_equal", "less", "less_equal", "logadd", "scale", "shrink"], 2),
}


@pytest.fixture(scope="module", params=["", "-mno-avx512f"])
def kernel(request):
    """The interpreter for this machine, and where that has AVX-512, the portable code too."""
    if request.param and "avx512f" not in _processor():
        pytest.skip("this machine's own build is the portable one")
    with aesara.config.change_flags(gcc__cxxflags=request.param):
        module = load_kernel("interpreter.cpp")
    if module is None:
        pytest.skip("no compiler")
    return module


def both_forms(kernel, program, arrays):
    op = Fused(program, [(None,) * len(output.labels) for output in program.outputs])
    node = op.make_node(*(placeholder([None] * x.ndim, x.dtype.name) for x in arrays))
    with np.errstate(all="ignore"):
        results = op.native_form(node, kernel)(*arrays), op.numpy_form(node)(*arrays)
    return zip(*results) if len(program.outputs) > 1 else [results]


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("name", functions(np, scipy.special))
def test_each_instruction(kernel, name, dtype):
    rng = np.random.default_rng(0)
    arity = ARITY.get(name, 1)
    scales = np.exp(rng.uniform(-12, 6, (arity, 3000)))
    grid = np.reshape(np.meshgrid(*[EXTREMES] * arity), (arity, -1))
    arrays = list(np.hstack([rng.normal(size=scales.shape) * scales, grid]).astype(dtype))
    if name == "share":
        arrays[2][:] = 0
    code = (*(("input", i, (0,)) for i in range(arity)), (name, *range(arity)))
    program = Program(code, (Output(arity, "sum", (0,), tuple(range(arity))),), 1, dtype)
    ((native, expected),) = both_forms(kernel, program, arrays)
    if name == "gammaln":
        expected[arrays[0] == -np.inf] = np.inf
    near_zeros = TOLERANCE[dtype] / 10 if name in ("gammaln", "digamma") else np.finfo(dtype).tiny
    np.testing.assert_allclose(native, expected, rtol=TOLERANCE[dtype], atol=near_zeros)


def scrambled(rng, values):
    """The same values, with their axes laid out in any order, with gaps or backwards."""
    order = rng.permutation(values.ndim)
    steps = rng.choice([1, 1, 1, 2, -1], values.ndim)
    room = np.zeros([values.shape[axis] * abs(steps[axis]) for axis in order], values.dtype)
    view = room.transpose(np.argsort(order))[(*(slice(None, None, s) for s in steps), ...)]
    view[...] = values
    return view


def random_case(rng, dtype):
    ndim = rng.integers(0, 5)
    cells = rng.choice([0, 1, 2, 3, 8, 17, 64, 300, 1500], ndim, p=[0.02, 0.08, *[0.9 / 7] * 7])
    while np.prod(cells) > 300_000:
        cells[cells.argmax()] //= 3
    arrays, code = [], []
    for i in range(rng.integers(1, 5)):
        labels = [int(axis) for axis in rng.permutation(ndim) if rng.random() < 0.65]
        values = np.array(rng.normal(size=cells[labels]) * rng.choice([1, 30]))
        element = rng.choice([dtype] * 6 + ["float32", "int64", "int32", "int16", "int8", "bool"])
        if element == dtype and rng.random() < 0.4:
            chosen = rng.random(values.shape) < rng.choice([0.001, 0.5])
            values[chosen] = rng.choice([-np.inf, -np.inf, -np.inf, np.inf, np.nan])
        arrays.append(scrambled(rng, values.astype(element)))
        code.append(("input", i, tuple(labels)))
    frame = tuple(range(len(code)))
    for _ in range(rng.integers(0, 7)):
        name = rng.choice(["logadd", "logadd", "add", "subtract", "maximum", "switch", "tanh"])
        code.append((name, *rng.integers(0, len(code), ARITY.get(name, 1)).tolist()))
    outputs = tuple(
        Output(
            int(rng.integers(max(0, len(code) - 3), len(code))),
            rng.choice([*IDENTITIES, "logsumexp"]),
            tuple(int(axis) for axis in rng.permutation(ndim) if rng.random() < 0.5),
            frame,
        )
        for _ in range(rng.integers(1, 4))
    )
    return Program(tuple(code), outputs, ndim, dtype), arrays, np.prod(cells)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_random_shapes_strides_and_extremes(kernel, dtype):
    rng = np.random.default_rng(1)
    for _ in range(400):
        program, arrays, size = random_case(rng, dtype)
        # The NumPy form in doubles is the truth for floats too.
        _, truth = zip(*both_forms(kernel, program._replace(dtype="float64"), arrays))
        for (native, _), expected in zip(both_forms(kernel, program, arrays), truth):
            assert native.dtype == dtype and native.shape == expected.shape
            tolerance = TOLERANCE[dtype] * 10
            terms = max(size / max(native.size, 1), 1)
            np.testing.assert_allclose(native, expected, rtol=tolerance, atol=tolerance * terms)


def test_switching_between_shapes_and_dtypes_plans_each_once(kernel, monkeypatch):
    planned = []
    monkeypatch.setattr(fusion_op, "plan", lambda *key: planned.append(key) or plan(*key))
    program = Program((("input", 0, (0,)),), (Output(0, "sum", (), (0,)),), 1, "float64")
    op = Fused(program, [()])
    function = op.native_form(op.make_node(placeholder([None])), kernel)
    arrays = [np.arange(3.0), np.arange(5.0), np.arange(10.0)[::2], np.arange(4, dtype="int16")]
    for array in arrays * 3:
        assert function(array) == array.sum()
    assert len(planned) == len(arrays)


def test_large_results_that_reuse_memory_never_share_it():
    x = placeholder([None])
    index = np.zeros(1, "int64")
    outputs = [at.exp(x), segment_sum(x[:1], index, 50_000, 0)]
    function, kept = compile_graph([x], outputs), []
    for turn in range(40):
        results = function(np.full(50_000, turn + 1.0))
        assert results[1].sum() == turn + 1
        kept += [(turn, results[0])] * (turn % 3 == 0)
    for turn, result in kept:
        np.testing.assert_allclose(result, np.exp(turn + 1), rtol=1e-14)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("seed", range(12))
def test_a_large_total_with_branches_extremes_and_far_terms(kernel, seed, dtype):
    """The planner drops branches that no cell takes, and the kernel skips negligible terms."""
    rng = np.random.default_rng(seed)
    shape = (70, rng.integers(520, 1400))
    arrays = [rng.normal(size=shape[i % 2]).astype(dtype) for i in range(8)]
    arrays[0] *= rng.choice([1, 100])
    for x in (x for x in arrays if seed % 3 and rng.random() < 0.25):
        x[rng.integers(len(x))] = rng.choice([0, np.inf, -np.inf, np.nan])
    code = [("input", i, (i % 2,)) for i in range(8)]
    code += [("constant", "-inf"), ("multiply", 0, 1), ("multiply", 2, 3), ("switch", 4, 9, 6)]
    code += [("add", 11, 10), ("subtract", 12, 6), ("equal", 5, 5), ("equal", 14, 8)]
    code += [("switch", 15, 8, 13), ("switch", 5, 16, 8), ("less_equal", 2, 3)]
    code += [("less_equal", 3, 4), ("multiply", 18, 19), ("switch", 20, 17, 8)]
    code += [("logadd", 17, 7), ("logadd", 21, 7)]
    outputs = [
        Output(root, "logsumexp", (axis,), tuple(range(8))) for root in (22, 23) for axis in (0, 1)
    ]
    program = Program(tuple(code), tuple(outputs), 2, dtype)
    for native, expected in both_forms(kernel, program, arrays):
        tolerance = 100 * TOLERANCE[dtype]
        np.testing.assert_allclose(native, expected, rtol=tolerance, atol=tolerance)
