"""Users' own Aesara code gives the same numbers on every NumPy."""

import copy

import aeppl_sigma  # noqa: F401

import aeppl
import aesara
import aesara.tensor as at
import numpy as np
import pytest
from aesara.compile.debugmode import DebugMode
from aesara.graph.basic import Apply
from aesara.link.c.op import COp
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

X = np.array([[0.3, -1.2, 2.0], [0.7, 0.1, -0.4]])
needs_compiler = pytest.mark.skipif(not aesara.config.cxx, reason="no compiler")


@pytest.mark.parametrize(
    ("literal", "dtype"),
    [(0.1, "float64"), (0.5, "float32"), (1e-60, "float64"), (1e30, "float64"), (300, "int16")],
)
def test_a_literal_keeps_its_value(literal, dtype):
    constant = at.as_tensor(literal)
    assert (constant.dtype, constant.data.item()) == (dtype, literal)


def test_python_forms_keep_their_precision_and_wrap_around():
    x, n = at.dvector(), at.lvector()
    outputs = [at.exp(0.5 * x + 3), abs(n) + 100, (-n).astype("uint8"), at.matmul(x, x)]
    with aesara.config.change_flags(cxx=""):
        fused = aesara.Mode("py", None).including("fusion")
        found = aesara.function([x, n], outputs, mode=fused)(X[0], [300])
    for result, truth in zip(found, [np.exp(0.5 * X[0] + 3), 400, 212, X[0] @ X[0]]):
        assert_allclose(result, truth, rtol=1e-15)


@needs_compiler
def test_ops_whose_c_uses_numpys_old_api_still_build():
    x, index = at.dmatrix(), at.vector(dtype="uint64")
    rows, complex_x = at.subtensor.advanced_subtensor1(x, index), x.astype("complex128")
    outputs = [x.cumsum(), x.argmax(), at.special.softmax(x, None), rows, abs(complex_x)]
    # This linker has no Python forms to fall back on.
    function = aesara.function([x, index], outputs, mode=aesara.Mode("c", None))
    expected = [X.cumsum(), X.argmax(), special.softmax(X), X[[1, 0]], abs(X)]
    for found, truth in zip(function(X, np.array([1, 0], "uint64")), expected):
        assert_allclose(found, truth, rtol=1e-14)


def test_gradients_through_indices_scans_and_inverse_functions():
    x = at.dvector()
    products, _ = aesara.scan(lambda x, total: total * x, x[[0, 0, 1]], np.float64(0.1))
    cost = products[-1] + at.arcsinh(x[1]) + aesara.gradient.zero_grad(x[0])
    assert_allclose(aesara.function([x], aesara.grad(cost, x))([2, 3]), [1.2, 0.4 + 0.1**0.5])


def test_joint_logprob():
    srng = at.random.RandomStream(0)
    scale = srng.exponential(0.7)
    logp, values = aeppl.joint_logprob(scale, srng.normal(0.1, scale))
    expected = stats.expon.logpdf(1.3, scale=0.7) + stats.norm.logpdf(0.2, 0.1, 1.3)
    assert_allclose(aesara.function(values, logp, mode="FAST_COMPILE")(1.3, 0.2), expected, 1e-14)


def test_a_draw_advances_its_generator_only_through_an_update():
    generator = np.random.default_rng(5)
    rng, expected = aesara.shared(generator), copy.deepcopy(generator).normal(0.1, 1, 2)
    draw = at.random.normal(0.1, 1, rng=rng)
    fixed = aesara.function([], draw, mode="FAST_COMPILE")
    assert fixed() == fixed() == expected[0]
    assert rng.type.values_eq(rng.get_value(), generator)
    moving = aesara.function([], draw, updates={rng: draw.owner.outputs[0]}, mode="FAST_COMPILE")
    assert_array_equal([moving(), moving()], expected)
    assert not rng.type.values_eq(rng.get_value(), generator)


@pytest.mark.filterwarnings("ignore:The RandomType SharedVariables")
def test_jax_mode_draws_from_the_state_of_a_generator():
    pytest.importorskip("jax")
    import aeppl_sigma.backend.jax_linker  # noqa: F401  (it leaves JAX's precision alone)

    def two_draws(seed):
        draw = at.random.RandomStream(seed).normal(dtype="float32")
        function = aesara.function([], draw, mode="JAX")
        return float(function()), float(function())

    first, second = two_draws(0)
    assert first != second and two_draws(0) == (first, second) != two_draws(1)


def test_debug_mode_updates_a_scalar_in_place():
    total = aesara.shared(np.array(0.1))
    step = aesara.function([], updates={total: total * 2}, mode=DebugMode(check_c_code=False))
    step(), step()
    assert total.get_value() == 0.4


def test_the_inverse_of_unique_is_flat():
    x = at.dmatrix()
    _, inverse = at.extra_ops.unique(x, return_inverse=True)
    found = aesara.function([x], inverse, mode="FAST_COMPILE")(X)
    assert_array_equal(found, X.argsort(None).argsort())


class Double(COp):
    """Its C needs a function that NumPy 2 has removed."""

    __props__ = ()

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = 2 * inputs[0]

    def c_code_cache_version(self):
        return (1,)

    def c_code(self, node, name, inputs, outputs, sub):
        (x,), (y,) = inputs, outputs
        return f"""
            (void)PyArray_GetCastFunc(PyArray_DESCR({x}), NPY_FLOAT);
            Py_XDECREF({y});
            {y} = (PyArrayObject*)PyNumber_Add((PyObject*){x}, (PyObject*){x});
        """


def test_an_op_whose_c_no_longer_builds_uses_its_python_form(capfd):
    x = at.dmatrix()
    doubled, products = aesara.function([x], [Double()(x), at.batched_dot(x, x)])(X)
    assert_array_equal(doubled, 2 * X)
    assert_allclose(products, (X * X).sum(1))
    assert capfd.readouterr() == ("", "")
