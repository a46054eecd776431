"""JAX forms of Aesara's Ops, where its own are missing, wrong, or refuse concrete shapes."""

from collections.abc import Callable
from functools import partial, singledispatch
from typing import Any

from aeppl_sigma.backend.jax_linker import jax_funcify
from aeppl_sigma.backend.numpy_ops import (
    Narrow,
    NodeFunction,
    for_node,
    named_function,
    numpy_function,
    scalar_functions,
)
from aeppl_sigma.ops.arrays_jax import erfcx

import aesara.scalar as aes
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from aesara.graph.basic import Apply
from aesara.graph.op import Op
from aesara.ifelse import IfElse
from aesara.tensor import basic, extra_ops, nlinalg, slinalg, subtensor
from aesara.tensor.elemwise import CAReduce, Elemwise
from aesara.tensor.math import Argmax, MaxAndArgmax, MulWithoutZeros
from aesara.tensor.shape import Reshape, SpecifyShape
from aesara.tensor.sort import ArgSortOp, SortOp
from aesara.tensor.xlogx import XlogX, XlogY0
from jax.scipy import special


@singledispatch
def jax_form(op: Op, node: Apply) -> NodeFunction:
    """The function that JAX traces for a node. Shapes and slices reach it as NumPy values."""
    try:
        return jax_funcify(op, node=node)
    except NotImplementedError:
        return _on_host(op, node)


def _on_host(op: Op, node: Apply) -> NodeFunction:
    """For what JAX lacks: a call back to NumPy, with shapes from a trial."""
    function = numpy_function(op, node)
    dtypes = [jax.dtypes.canonicalize_dtype(output.dtype) for output in node.outputs]

    def call(*values: Any) -> list[Any]:
        traced = {i: x for i, x in enumerate(values) if isinstance(x, jax.Array)}

        def run(arrays: dict[int, Any]) -> list[np.ndarray]:
            with np.errstate(all="ignore"):
                result = function(*(arrays.get(i, x) for i, x in enumerate(values)))
            return list(map(np.asarray, result if node.nout > 1 else [result], dtypes))

        def run_on_bytes(arrays: dict[int, Any]) -> list[Any]:
            results = run({i: _from_bytes(np.array(arrays[i]), x) for i, x in traced.items()})
            return list(map(_bytes, results))

        uniform = np.random.default_rng(0).random  # matrices have full rank, and indices are 0
        trial = run({i: np.asarray(uniform(x.shape), x.dtype) for i, x in traced.items()})
        # The callback may run in a thread without `enable_x64`, where JAX would round numbers.
        like, arrays = jax.tree.map(_bytes, (trial, traced))
        results = jax.pure_callback(run_on_bytes, like, arrays, vmap_method="sequential")
        return list(map(_from_bytes, results, trial))

    return for_node(call, node)


def _bytes(x: Any) -> Any:
    return x.ravel().view(np.uint8)


def _from_bytes(data: Any, like: Any) -> Any:
    return data.view(like.dtype).reshape(like.shape)


for _op in (extra_ops.RavelMultiIndex, extra_ops.UnravelIndex, nlinalg.Eig):
    jax_form.register(_op, _on_host)


def _simple(*ops: type) -> Callable[[Callable[..., Any]], None]:
    """Register ``function(op, *values)`` as the form of these Ops."""

    def register(function: Callable[..., Any]) -> None:
        for op in ops:
            jax_form.register(op, lambda op, node: partial(function, op))

    return register


# ---- Elementwise Ops and reductions


def _floor_divide(x: Any, y: Any) -> Any:
    return jnp.where(y == 0, 0, x // y) if x.dtype.kind == "i" else x // y


_SCALAR_FUNCTIONS: dict[type, NodeFunction | None] = {
    **scalar_functions(jnp, special),
    aes.Erfcx: erfcx,
    aes.Erfcinv: lambda x: -special.ndtri(x / 2) / np.sqrt(2),
    aes.Psi: special.digamma,
    aes.GammaInc: lambda a, x: jnp.where((a == 0) & (x > 0), 1, special.gammainc(a, x)),
    aes.math.GammaIncDer: jax.lax.igamma_grad_a,
    aes.math.GammaIncCDer: lambda a, x: -jax.lax.igamma_grad_a(a, x),
    aes.RoundHalfAwayFromZero: jax.lax.round,
    aes.FloorDivide: _floor_divide,
    aes.math.Hyp2F1: None,  # JAX's series diverges below -1
    aes.Iv: None,  # JAX's takes only a constant, whole order
    aes.Jv: None,
    XlogX: lambda x: special.xlogy(x, x),
    XlogY0: special.xlogy,
}


def _scalar_function(op: aes.ScalarOp) -> NodeFunction | None:
    if type(op) in _SCALAR_FUNCTIONS:
        return _SCALAR_FUNCTIONS[type(op)]
    if isinstance(op, Narrow):  # without the barrier, XLA may skip a rounding
        return lambda x: jax.lax.optimization_barrier(x.astype(op.dtype)).astype(x.dtype)
    return named_function(op, jnp, special)


@jax_form.register
def _elemwise(op: Elemwise, node: Apply) -> NodeFunction:
    function, dtype = _scalar_function(op.scalar_op), node.outputs[0].dtype
    if function is None:
        return _on_host(op, node)
    if isinstance(op.scalar_op, (aes.Switch, aes.Second)):
        return function
    # JAX would take the log of an int8 in float32.
    wide = jax.dtypes.canonicalize_dtype(np.result_type(dtype, *(x.dtype for x in node.inputs)))
    return lambda *values: function(*jnp.broadcast_arrays(*(jnp.asarray(x, wide) for x in values)))


_REDUCTIONS: dict[type, Callable[..., Any]] = {
    aes.Add: jnp.sum,
    aes.Mul: jnp.prod,
    aes.AND: jnp.all,
    aes.OR: jnp.any,
    aes.ScalarMaximum: jnp.max,
    aes.ScalarMinimum: jnp.min,
    MulWithoutZeros: lambda x, axis: jnp.prod(jnp.where(x == 0, 1, x), axis) * jnp.any(x, axis),
}


@_simple(CAReduce)
def _reduce(op: CAReduce, x: Any) -> Any:
    return _REDUCTIONS[type(op.scalar_op)](x, None if op.axis is None else tuple(op.axis))


@_simple(Argmax, MaxAndArgmax)
def _argmax(op: Argmax | MaxAndArgmax, x: Any) -> Any:
    axes = tuple(range(x.ndim)) if op.axis is None else tuple(map(int, op.axis))
    moved = jnp.moveaxis(x, axes, range(len(axes)))
    flat = moved.reshape(-1, *moved.shape[len(axes) :])
    return flat.argmax(0) if isinstance(op, Argmax) else (flat.max(0), flat.argmax(0))


# ---- Shapes


for _op in (Reshape, SpecifyShape):
    jax_form.register(_op, numpy_function)  # which calls only methods that JAX's arrays have


@_simple(basic.MakeVector)
def _make_vector(op: basic.MakeVector, *entries: Any) -> Any:
    return jnp.array(entries)


@_simple(basic.Split)
def _split(op: basic.Split, x: Any, axis: Any, lengths: Any) -> Any:
    parts = jnp.split(x, np.cumsum(lengths)[:-1], int(axis))
    return parts if len(parts) > 1 else parts[0]


@_simple(basic.ARange)
def _arange(op: basic.ARange, *bounds: Any) -> Any:
    return np.arange(*bounds, dtype=op.dtype)


@_simple(basic.Eye, basic.Tri)
def _band(op: Op, *sizes: Any) -> Any:
    return (jnp.eye if isinstance(op, basic.Eye) else jnp.tri)(*map(int, sizes))


# ---- Indexing


def _index(op: Op, parts: Any) -> tuple[Any, ...]:
    return tuple(subtensor.indices_from_subtensor(parts, getattr(op, "idx_list", None)))


@_simple(subtensor.Subtensor, subtensor.AdvancedSubtensor, subtensor.AdvancedSubtensor1)
def _get(op: Op, x: Any, *parts: Any) -> Any:
    return jnp.asarray(x)[_index(op, parts)]


@_simple(subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor, subtensor.AdvancedIncSubtensor1)
def _put(op: Op, x: Any, y: Any, *parts: Any) -> Any:
    x, y, index = jnp.asarray(x), jnp.asarray(y, x.dtype), _index(op, parts)
    if not isinstance(op, subtensor.IncSubtensor) or any(isinstance(i, jax.Array) for i in parts):
        return x.at[index].set(y) if op.set_instead_of_inc else x.at[index].add(y)
    spans = [range(n)[i] for n, i in zip(x.shape, index + (slice(None),) * x.ndim)]
    spans = [range(i, i + 1) if isinstance(i, int) else i for i in spans]
    new = jnp.broadcast_to(y, x[index].shape) if op.set_instead_of_inc else x[index] + y
    if not new.size or any(abs(span.step) > 1 for span in spans):
        return x.at[index].set(new) if new.size else x
    # A block needs no scatter. One of a whole array would have no indices at all.
    backwards = [axis for axis, span in enumerate(spans) if span.step < 0]
    new = jnp.flip(new.reshape(list(map(len, spans))), backwards)
    return jax.lax.dynamic_update_slice(x, new, [min(span[0], span[-1]) for span in spans])


@_simple(SortOp, ArgSortOp)
def _sort(op: Op, x: Any, axis: Any) -> Any:
    return (jnp.sort if isinstance(op, SortOp) else jnp.argsort)(x, int(axis))


@_simple(extra_ops.SearchsortedOp)
def _search(op: extra_ops.SearchsortedOp, x: Any, values: Any, *sorter: Any) -> Any:
    return jnp.searchsorted(x, values, op.side, *sorter)


@_simple(IfElse)
def _if_else(op: IfElse, condition: Any, *values: Any) -> Any:
    chosen = [jnp.where(condition, a, b) for a, b in zip(values, values[op.n_outs :])]
    return chosen if op.n_outs > 1 else chosen[0]


@_simple(slinalg.CholeskySolve)
def _cholesky_solve(op: slinalg.CholeskySolve, factor: Any, b: Any) -> Any:
    return jax.scipy.linalg.cho_solve((factor, op.lower), b)


@_simple(nlinalg.Eigh)
def _eigh(op: nlinalg.Eigh, x: Any) -> Any:
    return jnp.linalg.eigh(x, op.UPLO, symmetrize_input=False)


@_simple(slinalg.Solve)
def _solve(op: slinalg.Solve, a: Any, b: Any) -> Any:
    if op.assume_a == "pos":
        return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(a, op.lower), b)
    if op.assume_a != "gen":  # only one triangle is read
        a = jnp.where(np.tri(len(a), dtype=bool) == op.lower, a, a.T)
    return jnp.linalg.solve(a, b)
