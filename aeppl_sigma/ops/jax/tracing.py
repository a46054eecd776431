"""An Aesara graph as a function that JAX can trace."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from aeppl_sigma.backend.evaluator import leaf_value, toposort
from aeppl_sigma.backend.gradients import gradient, is_real
from aeppl_sigma.backend.jax_linker import match_precision
from aeppl_sigma.backend.numpy_ops import numpy_function
from aeppl_sigma.ops.fusion.rewrite import fuse
from aeppl_sigma.ops.jax.loops import map_rows, scan
from aeppl_sigma.ops.jax.stock import jax_form
from aeppl_sigma.ops.kernel_op import KernelOp
from aeppl_sigma.ops.map_rows import MapRows

import aesara
import jax
import jax.numpy as jnp
import numpy as np
from aesara.compile.builders import OpFromGraph
from aesara.graph.basic import Apply, Variable
from aesara.raise_op import CheckAndRaise
from aesara.scan.op import Scan
from aesara.tensor.type import TensorType
from jax.custom_derivatives import SymbolicZero

Checks = list[tuple[CheckAndRaise, Any]]
"""Each check of a graph whose outcome is known only at run time, and whether it holds."""


def _is_concrete(value: Any) -> bool:
    return not isinstance(value, jax.Array)


def unfolded(value: Any) -> Any:
    """`value`, hidden from XLA's constant folding if it is a table of constants.

    In jaxlib 0.7.1 the folding scrambles what is computed from a gather along an inner axis.
    """
    is_table = isinstance(value, np.ndarray) and value.ndim > 1 and value.dtype != bool
    return jax.lax.optimization_barrier(jnp.asarray(value)) if is_table else value


def _typed(value: Any, variable: Variable) -> Any:
    if not isinstance(variable.type, TensorType):
        return value
    if _is_concrete(value):
        return np.asarray(value, variable.dtype)
    return value.astype(jax.dtypes.canonicalize_dtype(variable.dtype))


def trace(outputs: Sequence[Variable], values: dict[Variable, Any], checks: Checks) -> list[Any]:
    """The values of `outputs`, from those in `values`. Adds to `checks`."""

    def value_of(variable: Variable) -> Any:
        return values[variable] if variable in values else leaf_value(variable)

    for node in toposort(outputs, values):
        results = _run(node, [value_of(variable) for variable in node.inputs], checks)
        for variable, result in zip(node.outputs, results):
            values.setdefault(variable, _typed(result, variable))
    return [value_of(variable) for variable in outputs]


def _run(node: Apply, arguments: list[Any], checks: Checks) -> Sequence[Any]:
    op, concrete = node.op, list(map(_is_concrete, arguments))
    if isinstance(op, OpFromGraph):
        return trace(op.inner_outputs, dict(zip(op.inner_inputs, arguments)), checks)
    if isinstance(op, (Scan, MapRows)):
        return _run_loop(op, arguments, checks)
    if isinstance(op, CheckAndRaise):
        if not all(concrete[1:]):
            checks.append((op, jnp.array([jnp.all(x) for x in arguments[1:]]).all()))
        elif not all(np.all(x) for x in arguments[1:]):
            raise op.exc_type(op.msg)
        return arguments[:1]
    if all(concrete) and not isinstance(op, KernelOp) and not any(map(_is_bulk, node.outputs)):
        # JAX needs shapes and slices as numbers, and would trace even arithmetic on constants.
        with np.errstate(all="ignore"):
            result = numpy_function(op, node)(*arguments)
    else:
        # Those of our Ops that are no kernel may plan with the values of their constants.
        plans = isinstance(op, KernelOp) and op.source is None
        result = jax_form(op, node)(*(arguments if plans else map(unfolded, arguments)))
        if all(concrete) and any(map(_is_bulk, node.outputs)):
            result = jax.lax.optimization_barrier(result)
    return result if node.nout > 1 else [result]


def _run_loop(op: Scan | MapRows, arguments: list[Any], checks: Checks) -> list[Any]:
    if isinstance(op, Scan):
        loop, inputs, outputs = partial(scan, op), op.inner_inputs, op.inner_outputs
    else:
        loop, inputs, outputs = partial(map_rows, op), op.inputs, op.outputs
    fused = fuse(inputs, outputs)
    inner: Checks = []

    def step(*values: Any) -> tuple[list[Any], Any]:
        inner.clear()  # JAX may trace a step twice
        results = trace(fused, dict(zip(inputs, values, strict=True)), inner)
        return results, jnp.array([holds for _, holds in inner], bool)

    results, flags = loop(list(map(unfolded, arguments)), step)
    checks += [(check, flags[:, i].all()) for i, (check, _) in enumerate(inner)]
    return results


def _is_bulk(variable: Variable) -> bool:
    return is_real(variable) and getattr(variable.type, "ndim", 0) > 0


def _as_inputs(inputs: Sequence[Variable], values: Sequence[Any]) -> list[Any]:
    return [_typed(jnp.asarray(unfolded(x)), v) for v, x in zip(inputs, values, strict=True)]


def pure_function(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Callable[..., list]:
    """The graph as a JAX function, whose real results are all NaN if a check fails."""
    fused = fuse(inputs, outputs)

    def function(*values: Any) -> list[Any]:
        if not jax.config.jax_enable_x64 and aesara.config.floatX == "float64":
            raise RuntimeError(
                "The graph is in float64, but JAX has been set to float32. Call "
                "jax.config.update('jax_enable_x64', True), or set Aesara's floatX to float32."
            )
        checks: Checks = []
        known = dict(zip(inputs, _as_inputs(inputs, values)))
        with jax.default_matmul_precision("highest"):  # as in `devices.settings`
            results = [jnp.asarray(result) for result in trace(fused, known, checks)]
        if not checks:
            return results
        valid = jnp.array([holds for _, holds in checks]).all()
        return [jnp.where(valid, x, jnp.nan) if is_real(v) else x for x, v in zip(results, outputs)]

    return function


def jax_function(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Callable[..., list]:
    """A pure JAX function from the values of `inputs` to a list of the values of `outputs`.

    It can be jitted, mapped and differentiated in reverse mode. Its gradient is Aesara's, fused,
    so it stores no lattice. So are higher ones, which raise `NoDerivative` where an Op has none.
    Where a check of the graph fails, its results are NaN. Shared variables are read when it is
    traced.
    """
    match_precision()
    forward = pure_function(inputs, outputs)
    varying = [variable for variable in inputs if is_real(variable)]

    @cache
    def backward(used: tuple[int, ...]) -> Callable[..., list]:
        # Copies keep apart outputs that are the same variable.
        ends, seeds = [outputs[i].copy() for i in used], [outputs[i].type() for i in used]
        gradients = gradient(dict(zip(ends, seeds)), varying, stop=set(inputs))
        return in_any_mode(jax_function([*inputs, *seeds], gradients))

    def run_and_keep(*primals: Any) -> tuple[list, tuple]:
        values = tuple(primal.value for primal in primals)
        return in_any_mode(differentiable)(*values), values

    def pull_back(values: tuple, cotangents: list) -> tuple:
        # An output that is not used may have no derivative.
        seeds = {i: x for i, x in enumerate(cotangents) if not isinstance(x, SymbolicZero)}
        gradients = dict(zip(varying, backward(tuple(seeds))(*values, *seeds.values())))
        return tuple(
            gradients[v].astype(x.dtype) if v in gradients else None for v, x in zip(inputs, values)
        )

    differentiable = jax.custom_vjp(lambda *values: forward(*values))
    differentiable.defvjp(run_and_keep, pull_back, symbolic_zeros=True)
    return lambda *values: differentiable(*_as_inputs(inputs, values))


def in_any_mode(function: Callable[..., list]) -> Callable[..., list]:
    """A `jax_function` that forward mode can pass too, at the cost of its whole Jacobian.

    Left to itself JAX would differentiate the inside of our gradients, and miss what their guards
    for zeros hide.
    """

    def push_forward(values: tuple, tangents: tuple) -> tuple[list, list]:
        moving = [i for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero)]
        results = wrapped(*values)
        real = [i for i, x in enumerate(results) if jnp.issubdtype(x.dtype, jnp.floating)]
        rows = jax.jacrev(lambda *xs: list(map(function(*xs).__getitem__, real)), moving)(*values)
        changes = [np.zeros(x.shape, jax.dtypes.float0) for x in results]
        for i, row in zip(real, rows):
            terms = (jnp.tensordot(x, tangents[j], tangents[j].ndim) for j, x in zip(moving, row))
            changes[i] = sum(terms, jnp.zeros_like(results[i])).astype(results[i].dtype)
        return results, changes

    wrapped = jax.custom_jvp(lambda *values: function(*values))
    wrapped.defjvp(push_forward, symbolic_zeros=True)
    return wrapped
