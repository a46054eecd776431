# ruff: noqa: SIM905
"""Expressions over the public functions of `aesara.tensor`, and their posteriors by enumeration."""

import itertools

import aeppl_sigma as sg

import aesara
import aesara.tensor as at
import numpy as np
from aesara.compile.mode import Mode
from aesara.ifelse import ifelse
from aesara.tensor import extra_ops, fft, nlinalg, slinalg, special
from aesara.tensor.sort import argtopk, topk
from aesara.tensor.xlogx import xlogx, xlogy0
from numpy.testing import assert_allclose
from scipy import stats

UNARY = """abs exp exp2 expm1 neg reciprocal log log2 log10 log1p sgn ceil floor trunc square sqrt
round_half_to_even round_half_away_from_zero iround deg2rad rad2deg cos arccos sin arcsin tan arctan
cosh sinh arcsinh tanh arctanh erf erfc erfcx erfinv erfcinv gamma gammaln psi tri_gamma j0 j1 i0 i1
sigmoid softplus isnan isinf real imag angle conj sort argsort cumsum cumprod diff max min argmax
argmin mean var std sum prod any all ptp logsumexp zeros_like ones_like""".split()
BINARY = """lt gt le ge eq neq arctan2 owens_t chi2sf gammainc gammaincc gammau gammal jv iv maximum
minimum add sub mul true_divide floor_divide mod pow logaddexp isclose allclose dot outer matmul
smallest largest""".split()
ARITHMETIC = """add sub mul maximum minimum and_ or_ xor eq lt dot outer matmul""".split()
DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 float16 float32 float64".split()


def _matrix(x, y):
    """Positive definite, with distinct eigenvalues."""
    return at.outer(x, x) + at.diag(y) + np.diag([1.0, 3, 6])


def _skew(x, y):
    return _matrix(x, y) + np.triu(np.full((3, 3), 0.3), 1)


def _unit(x):
    return at.arctan(x) / 4 + 0.5


def _rank(x):
    return (x * 7).astype("int64") % 3


# Each takes two vectors of length 3 with entries between 0 and 1.
FUNCTIONS = {
    **{name: lambda x, y, name=name: getattr(at, name)(x) for name in UNARY},
    **{name: getattr(at, name) for name in BINARY},
    "arccosh": lambda x, y: at.arccosh(1 + x),
    "log1mexp": lambda x, y: at.log1mexp(-x),
    "betainc": lambda x, y: at.betainc(x, x + y, y),
    "hyp2f1": lambda x, y: at.hyp2f1(x, y, x + 1, -3 * y),
    "complex": lambda x, y: at.angle(at.complex(x, y)) + abs(at.complex_from_polar(x, y)),
    "clip": lambda x, y: at.clip(x, y, y[::-1]),
    "xlogx": lambda x, y: xlogx(x) + xlogy0(x, y),
    "poch": lambda x, y: special.poch(x, y) + special.factorial(x),
    "softmax": lambda x, y: special.softmax(_skew(x, y), 0) + special.log_softmax(x[None], None),
    "cov": lambda x, y: at.cov(at.stack([x, y])),
    "tensordot": lambda x, y: at.tensordot(_skew(x, y), _skew(y, x), [[0], [1]]),
    "batched_dot": lambda x, y: at.batched_dot(_skew(x, y), _skew(y, x)),
    "mul_without_zeros": lambda x, y: at.math.ProdWithoutZeros()(x * _rank(y)),
    "whole": lambda x, y: at.stack(at.divmod(_rank(x) - 4, 1 + _rank(y))) ** _rank(y),
    "ceil_intdiv": lambda x, y: at.ceil_intdiv(_rank(x) + 3, 1 + _rank(y)),
    "searchsorted": lambda x, y: extra_ops.searchsorted(at.sort(x), y, side="right"),
    "sorter": lambda x, y: extra_ops.searchsorted(x, y, sorter=at.argsort(x)),
    "cumsum_2d": lambda x, y: at.cumsum(_skew(x, y)) + at.cumprod(_skew(x, y), -2).ravel(),
    "sort_2d": lambda x, y: at.sort(_skew(x, y), None) + at.sort(_skew(x, y), 0).ravel(),
    "repeat": lambda x, y: at.repeat(x, [2, 0, 1]) + at.tile(y, 2)[2:5] + at.roll(x, 1),
    "compress": lambda x, y: at.compress([1, 0, 1], x),
    "fill_diagonal": lambda x, y: extra_ops.fill_diagonal(_skew(x, y), y[0]),
    "fill_offset": lambda x, y: extra_ops.fill_diagonal_offset(_skew(x, y), y[0], 1),
    "to_one_hot": lambda x, y: extra_ops.to_one_hot(_rank(x), 3),
    "unravel_index": lambda x, y: at.stack(at.unravel_index(_rank(x) + _rank(y), (2, 3))),
    "ravel_index": lambda x, y: at.ravel_multi_index((_rank(x), _rank(y)), (3, 3)),
    "linspace": lambda x, y: at.linspace(x[0], y[1], 3) + at.logspace(x[0], y[1], 3),
    "triangles": lambda x, y: at.tril(_skew(x, y)) + at.triu(_skew(y, x), 1),
    "permute": lambda x, y: at.permute_row_elements(x, at.argsort(y)),
    "inverse_permutation": lambda x, y: at.inverse_permutation(at.argsort(x)),
    "choose": lambda x, y: at.choose(_rank(x), _skew(x, y)) + at.choose(_rank(x) + 2, y, "wrap"),
    "take": lambda x, y: at.take(x, _rank(y) - 2) + at.take_along_axis(x, _rank(y)),
    "inc": lambda x, y: at.inc_subtensor(x[_rank(y)], y),
    "topk": lambda x, y: at.sort(topk(x, 2, sorted=False)),
    "argtopk": lambda x, y: argtopk(x + np.arange(3) / 99, -2, sorted=False).sum(),
    "ifelse": lambda x, y: ifelse(x[0] > y[1], x[_rank(y)], at.log(y)),
    "fft": lambda x, y: fft.irfft(fft.rfft(at.stack([x, y])) ** 2, is_odd=True),
    "det": lambda x, y: nlinalg.det(_skew(x, y)) + nlinalg.trace(_skew(x, y)),
    "inverse": lambda x, y: nlinalg.matrix_inverse(_skew(x, y)) + nlinalg.inv(_skew(y, x)),
    "pinv": lambda x, y: nlinalg.pinv(_skew(x, y)[:2]),
    "eig": lambda x, y: at.sort(nlinalg.eig(_matrix(x, y))[0]),
    "eigh": lambda x, y: (e := nlinalg.eigh(_skew(x, y)))[0] + e[1] ** 2,
    "eigh_upper": lambda x, y: nlinalg.eigh(_skew(x, y), "U")[0],
    "eigvalsh": lambda x, y: slinalg.eigvalsh(_matrix(x, y), _matrix(y, x)),
    "qr": lambda x, y: at.add(*nlinalg.qr(_skew(x, y))),
    "svd": lambda x, y: nlinalg.svd(_skew(x, y), compute_uv=False) + nlinalg.svd(_skew(y, x))[1],
    "lstsq": lambda x, y: nlinalg.lstsq(_skew(x, y)[:, :2], y[:, None], np.float64(-1))[0],
    "matrix_power": lambda x, y: nlinalg.matrix_power(_skew(x, y), -3),
    "norm": lambda x, y: nlinalg.norm(x, 1) + nlinalg.norm(_skew(x, y), "fro") + y.norm(3),
    "tensorinv": lambda x, y: nlinalg.tensorinv(_skew(x, y), 1),
    "cholesky": lambda x, y: slinalg.cholesky(_skew(x, y)) + slinalg.Cholesky(False)(_skew(x, y)),
    "cho_solve": lambda x, y: slinalg.cho_solve((_skew(x, y), False), y),
    "solve": lambda x, y: slinalg.solve(_skew(x, y), y),
    "solve_sym": lambda x, y: slinalg.solve(_skew(x, y), y, assume_a="sym"),
    "solve_pos": lambda x, y: slinalg.solve(_skew(x, y), y, assume_a="pos", lower=True),
    "triangular": lambda x, y: slinalg.solve_triangular(_skew(x, y), y, trans=1, lower=True),
    "kron": lambda x, y: slinalg.kron(_skew(x, y), _skew(y, x)[:2]),
    "expm": lambda x, y: slinalg.expm(_skew(x, y) / 4),
    "lyapunov": lambda x, y: slinalg.solve_continuous_lyapunov(_skew(x, y), _matrix(y, x)),
    "stein": lambda x, y: slinalg.solve_discrete_lyapunov(_skew(x, y) / 20, _matrix(y, x)),
}


def of_floats(names):
    """The sum of these functions, each of two vectors of floats that the latents select."""

    def build(a, b):
        x = at.as_tensor(np.array([0.13, 0.47, 0.82]))[a] * np.array([1, 0.9, 0.8])
        y = 0.21 + 0.53 * b + np.array([0.0, 0.06, 0.11])
        return [FUNCTIONS[name](x, y) for name in names]

    return build


def at_random(seed):
    """A few functions in a row, among them casts and arithmetic in narrow dtypes."""
    rng = np.random.default_rng(seed)

    def narrow(x, dtype):
        whole = x.astype("int64") if "int" in dtype else x  # C leaves the other overflows open
        return whole.astype(dtype)

    def build(a, b):
        pool = [a * np.array([100, -1, 77]), (a + b[::-1] - 1) * np.array([1, 130, -40])]
        for _ in range(3):
            x, y = (pool[i] for i in rng.integers(len(pool), size=2))
            first = str(rng.choice(DTYPES))
            second = first if rng.random() < 0.7 else str(rng.choice(DTYPES[:8]))
            name = rng.choice([*ARITHMETIC, "neg", "abs", "square", "invert", "sum", "prod", "max"])
            x, y = narrow(x / np.float64(3), first), narrow(y, second)
            if "float" in first and name in ("sum", "prod", "dot", "matmul"):
                x = x.astype("float64")  # else the order of the terms decides the rounding
            try:
                result = getattr(at, name)(*([x, y] if name in ARITHMETIC else [x]))
            except TypeError:  # such as the negative of a boolean
                result = x
            pool.append(at.clip(result.astype("float64").ravel(), -6e4, 6e4)[-3:] + np.zeros(3))
        x, y = (_unit(v / np.float64(50)) for v in pool[-2:])
        return [*pool[2:], FUNCTIONS[rng.choice(SMOOTH)](x, y)]

    return build


SMOOTH = "exp log1p sin erfinv gammaln i0 cumprod std chi2sf betainc softmax det solve fft".split()


def compare(build, device="cpu"):
    """Check the posterior means of ``build(a, b)``, which the data depend on too."""
    srng, chances = at.random.RandomStream(0), np.array([0.2, 0.5, 0.3])
    a, b = srng.categorical(chances), srng.bernoulli([0.3, 0.6, 0.5])
    x = at.concatenate([part.astype("float64").ravel() for part in build(a, b)])
    mean = at.arctan(x).mean()
    run = aesara.function([a, b], [mean, x], Mode("py", None), on_unused_input="ignore")
    states = [(i, np.array(j)) for i in range(3) for j in itertools.product((0, 1), repeat=3)]
    with np.errstate(all="ignore"):
        means, values = map(np.array, zip(*(run(*state) for state in states)))
    prior = [chances[i] * stats.bernoulli.pmf(j, [0.3, 0.6, 0.5]).prod() for i, j in states]
    weights = prior * stats.norm.pdf(0.4, means)
    post = sg.infer(x, realized={srng.normal(mean, 1): 0.4}, device=device)
    assert_allclose(post.log_evidence, np.log(weights.sum()), rtol=1e-9)
    assert_allclose(post[x].mean, weights @ values / weights.sum(), rtol=1e-8, atol=1e-9)
