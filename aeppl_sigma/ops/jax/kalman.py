"""The JAX form of the Kalman Ops."""

from collections.abc import Callable
from typing import Any

from aeppl_sigma.ops import kalman_arrays
from aeppl_sigma.ops.jax.gaussian import JaxArrays
from aeppl_sigma.ops.kalman import KalmanGradient, KalmanLikelihood, KalmanOp

import jax
import jax.numpy as jnp


def _run(goal: kalman_arrays.Goal, *values: Any) -> list[Any]:
    return kalman_arrays.run(JaxArrays(), goal, *map(jnp.asarray, values))


def jax_form(op: KalmanOp, node: Any) -> Callable[..., Any]:
    """`op` as a JAX function. The likelihood has its own gradient, which allows singular noise."""
    plain = op.form(_run, node)
    if not isinstance(op, KalmanLikelihood):
        return plain
    gradient = KalmanGradient().form(_run, node)
    function = jax.custom_vjp(plain)
    function.defvjp(
        lambda *inputs: (plain(*inputs), inputs),
        lambda inputs, weights: (*gradient(*inputs, weights), None),
    )
    return function
