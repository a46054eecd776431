"""The JAX form of the sparse Gaussian Ops."""

from collections.abc import Callable
from functools import partial
from typing import Any

from aeppl_sigma.ops.gaussian import GaussianOp, LogIntegral
from aeppl_sigma.ops.gaussian_arrays import Arrays, Goal, Staged
from aeppl_sigma.ops.gaussian_plan import Placed, Plan

import jax
import jax.numpy as jnp

_CHUNK_CELLS = 1 << 24


class JaxArrays(Arrays):
    """The operations of `Arrays`, as JAX has them."""

    xp = jnp

    def put(self, target: Any, index: Any, values: Any) -> Any:
        return target.at[index].set(values)

    def sum_at(self, size: int, index: Any, values: Any) -> Any:
        return jax.ops.segment_sum(values, index, size)

    def loop(self, count: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
        return jax.lax.fori_loop(0, count, step, state) if count else state

    def until_none(self, step: Callable[[Any], Any], state: Any) -> Any:
        return jax.lax.while_loop(lambda state: state[0].any(), step, state)


def _solve(
    goal: Goal, plan: Plan, fixed: Any, probes: Placed, own: Any, varying: Any, given: Any
) -> Any:
    staged = Staged(plan, JaxArrays())
    run = partial(staged.solve, goal, jnp.asarray(fixed, float), probes, jnp.asarray(own, float))
    varying = jnp.asarray(varying, float)
    if len(varying) == 1:
        return run(varying.T, jnp.asarray(given, float).T).T
    return jax.lax.map(
        lambda row: run(row[0][:, None], row[1][:, None])[:, 0],
        (varying, jnp.asarray(given, float)),
        batch_size=min(len(varying), 1 + _CHUNK_CELLS // (staged.size + len(own))),
    )


def _plain_form(op: GaussianOp, dtype: str) -> Callable[..., Any]:
    return lambda *values: op.compute(_solve, JaxArrays(), *map(jnp.asarray, values)).astype(dtype)


def jax_form(op: GaussianOp, node: Any) -> Callable[..., Any]:
    """`op` as a JAX function. The integral has its own gradient, which holds at zeros too."""
    dtype = node.outputs[0].dtype
    plain = _plain_form(op, dtype)
    if not isinstance(op, LogIntegral):
        return plain
    gradients = [_plain_form(gradient, dtype) for gradient in op.gradients()]
    function = jax.custom_vjp(plain)
    function.defvjp(
        lambda *inputs: (plain(*inputs), inputs),
        lambda inputs, weights: tuple(gradient(*inputs, weights) for gradient in gradients),
    )
    return function
