"""Patches with which Aesara computes on NumPy 2 what it does on NumPy 1.26.

The `numpy` module stays as it is: Aesara's modules get a copy that has the names they miss.
"""

import copy
import re
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

from aeppl_sigma.backend.patching import lending, patch

import numpy as np


def _scalar_type(dtype: Any) -> type | None:
    try:
        return np.dtype(dtype).type
    except TypeError:
        return None


def _unique(x: Any, **options: Any) -> Any:
    """NumPy 2 gives the inverse the shape of `x`."""
    found = np.unique(x, **options)
    return (found[0], *map(np.ravel, found[1:])) if isinstance(found, tuple) else found


def _wrapping(convert: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """NumPy 2 refuses a Python integer that does not fit, where Aesara wants it to wrap around."""

    def wrapped(x: Any, dtype: Any = None, **options: Any) -> np.ndarray:
        try:
            return convert(x, dtype, **options)
        except OverflowError:
            return convert(x, np.int64).astype(dtype)

    return wrapped


class _Casts:
    def __getitem__(self, dtype: Any) -> Any:
        if isinstance(getattr(dtype, "dtype", None), str):  # one of Aesara's types
            dtype = dtype.dtype
        return lambda x: np.asarray(x).astype(dtype)


_numpy1 = ModuleType("numpy")
vars(_numpy1).update(
    vars(np),
    AxisError=np.exceptions.AxisError,
    ComplexWarning=np.exceptions.ComplexWarning,
    MAXDIMS=64,
    array=_wrapping(np.array),
    asarray=_wrapping(np.asarray),
    cast=_Casts(),
    core=getattr(np, "_core", None),
    obj2sctype=_scalar_type,
    sctype2char=lambda dtype: np.dtype(dtype).char,
    unique=_unique,
)


@patch(
    "link.c.basic",
    "scalar.basic",
    *(f"tensor.{name}" for name in ("basic", "elemwise", "extra_ops", "slinalg", "special")),
    *(f"tensor.nnet.{name}" for name in ("abstract_conv", "batchnorm", "conv")),
    "tensor.rewriting.math",
    "tensor.type",
)
def _removed_names(module: Any) -> Iterator[None]:
    yield
    module.np = _numpy1


@patch("tensor.type")
def _types_made_at_import(module: Any) -> Iterator[None]:
    with lending(vars(np), {"obj2sctype": _scalar_type}):
        yield


@patch("gradient")
def _zero_gradients(module: Any) -> Iterator[None]:
    """These Ops pass a variable as a dtype, which NumPy no longer takes for one."""
    yield
    for op in (module.ZeroGrad, module.ConsiderConstant):
        op.grad = lambda self, inputs, gradients: [g.zeros_like() for g in gradients]


def _strong(x: Any) -> Any:
    """NumPy 2 narrows a Python number to the dtype beside it, so that 0.1 == float32(0.1)."""
    return np.asarray(x)[()] if type(x) in (int, float) else x


class _Literal(float):
    """Not narrowed either, but without a dtype, which Aesara would take for the user's choice."""

    def __eq__(self, other: Any) -> bool:
        return float(self) == float(other)


@patch("scalar.basic")
def _promotion(module: Any) -> Iterator[None]:
    """A literal gets the first dtype that equals it, and Python forms are given Python numbers."""
    yield
    autocast, fused = module.NumpyAutocaster.__call__, module.Composite.impl
    module.NumpyAutocaster.__call__ = lambda self, x: autocast(
        self, _Literal(x) if type(x) is float else x
    )
    module.Composite.impl = lambda self, *inputs: fused(self, *map(_strong, inputs))
    module.Cast.impl = lambda self, x: self.ctor(_strong(x))


@patch("tensor.random.op")
def _draws_leave_their_generator(module: Any) -> Iterator[None]:
    """The shallow copy of a generator now shares its state."""
    yield
    module.copy = copy.deepcopy


@patch("tensor.random.type")
def _generators_compare_by_state(module: Any) -> Iterator[None]:
    yield
    equal = module.RandomGeneratorType.values_eq
    module.RandomGeneratorType.values_eq = staticmethod(
        lambda *pair: equal(*(x if isinstance(x, dict) else x.bit_generator.state for x in pair))
    )


@patch("link.jax.dispatch.random")
def _generators_give_jax_their_state(module: Any) -> Iterator[None]:
    yield

    @module.jax_typify.register(np.random.Generator)
    def typify(generator: np.random.Generator, **options: Any) -> Any:
        as_before = SimpleNamespace(__getstate__=lambda: generator.bit_generator.state)
        return module.jax_typify_Generator(as_before, **options)


@patch("compile.debugmode")
def _no_itemset(module: Any) -> Iterator[None]:
    """DebugMode overwrites a 0-d array with this removed method. It replaces any other scalar."""
    yield
    module.isinstance = lambda x, kinds: (
        isinstance(x, kinds) and (kinds != (np.ndarray, np.memmap) or x.ndim > 0)
    )


# Aesara's C still speaks of Python 2, through a header that NumPy no longer fills.
_C_PREFIX = """
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define NPY_PY3K 1
#define PyInt_Check PyLong_Check
#define PyInt_AsLong PyLong_AsLong
#define PyInt_FromLong PyLong_FromLong
#define PyString_FromString PyUnicode_FromString
#define PyArray_MoveInto PyArray_CopyInto
"""
_C_CHANGES = {
    # ``axis=None`` has a new value.
    r"(PyArray_(?:Cum\w+|ArgMax|Max|Min)\(\s*\w+,\s*)(\w+)": (
        r"\1\2 == NPY_MAXDIMS ? NPY_RAVEL_AXIS : \2"
    ),
    # Complex numbers have lost their fields.
    **{
        rf"(struct aesara_complex{2 * bits}) : public \w+\s*{{": (
            rf"\1 {{ npy_float{bits} real, imag;"
            f"operator npy_complex{2 * bits}() const {{ return {{real, imag}}; }}"
        )
        for bits in (32, 64)
    },
}


@patch("link.c.cmodule")
def _c_api(module: Any) -> Iterator[None]:
    yield
    compile_str = module.GCC_compiler.compile_str

    def translated(module_name: str, src_code: str, *args: Any, **options: Any) -> Any:
        for old, new in _C_CHANGES.items():
            src_code = re.sub(old, new, src_code)
        return compile_str(module_name, _C_PREFIX + src_code, *args, **options)

    module.GCC_compiler.compile_str = staticmethod(translated)


@patch("tensor.subtensor")
def _no_map_iterator(module: Any) -> Iterator[None]:
    """This Op's C needs a part of NumPy's API that is gone."""
    yield

    def c_code(*arguments: Any) -> str:
        raise NotImplementedError

    module.AdvancedIncSubtensor1.c_code = c_code
