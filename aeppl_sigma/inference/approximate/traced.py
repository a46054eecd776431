"""The loops of `loops` as one XLA program.

Each run is traced anew, and every array that it meets becomes an argument. So a program is
compiled once for all data with the same shapes and plans.
"""

from collections.abc import Callable, Sequence
from typing import Any

from aeppl_sigma.inference.caches import Recent
from aeppl_sigma.ops.arrays_jax import JAX
from aeppl_sigma.ops.jax.devices import enable_x64, find_device
from aeppl_sigma.ops.jax.tracing import pure_function

import jax
import jax.numpy as jnp
import numpy as np

_PROGRAMS: Recent[tuple[Any, Any]] = Recent(16)


def _map(function: Callable[..., Any], *nests: Any) -> Any:
    return jax.tree.map(function, *nests, is_leaf=lambda x: x is None)


def _strong(x: Any) -> Any:
    """A number as an array whose dtype no arithmetic changes."""
    return jax.lax.convert_element_type(x, jnp.result_type(x))


class Trace:
    """Records what is done to arrays, and to the attributes that are `moving` in the `holders`."""

    xp, arrays = jnp, JAX

    def __init__(self, holders: Sequence[Any]) -> None:
        self._failed: Any = -1  # the number of the first error
        self._errors: list[Exception] = []
        self._places = [(self, "_failed"), *((x, name) for x in holders for name in x.moving)]

    def _get(self) -> list[Any]:
        return [getattr(*place, None) for place in self._places]

    def _set(self, values: Sequence[Any]) -> None:
        for place, value in zip(self._places, values):
            setattr(*place, value)

    def _recorded(self, function: Callable[..., Any], *state: Any) -> tuple[Any, Any]:
        """The program from what is moving and the `state`, to the same; and its outputs' shapes."""

        def whole(moving: Any, *state: Any) -> Any:
            self._set(moving)
            result = function(*state)
            return jax.tree.map(_strong, (self._get(), result))

        before = self._get()
        try:
            return jax.make_jaxpr(whole, return_shape=True)(before, *state)
        finally:
            self._set(before)

    def _loop_body(self, function: Callable[[Any], Any], state: Any) -> tuple[Any, Any]:
        """`function` as a map of what is moving and the `state`; and those, with zeros for None."""
        self._set(jax.tree.map(_strong, self._get()))
        old = self._get(), jax.tree.map(_strong, state)
        program, shapes = self._recorded(function, old[1])

        def filled(x: Any, like: Any) -> Any:
            return jax.tree.map(lambda y: jnp.zeros(y.shape, y.dtype), like) if x is None else x

        def body(carry: Any) -> Any:
            read = jax.tree.leaves(_map(lambda x, y: None if x is None else y, old, carry))
            found = jax.core.eval_jaxpr(program.jaxpr, program.consts, *read)
            new = jax.tree.unflatten(jax.tree.structure(shapes), found)
            return jax.tree.map(lambda x, y: x.astype(y.dtype), new, carry)

        return body, _map(filled, old, shapes)

    def repeat(self, step: Callable[..., Any], state: Sequence[Any], start: Any) -> Any:
        body, carry = self._loop_body(lambda x: list(step(*x[1:])), [start, *state])
        moving, state = jax.lax.while_loop(lambda x: x[1][0] & (x[0][0] < 0), body, carry)
        self._set(moving)
        return state[1:]

    def when(self, condition: Any, action: Callable[[], Any], otherwise: Any) -> Any:
        body, carry = self._loop_body(lambda _: action(), otherwise)
        moving, result = jax.lax.cond(condition, body, lambda x: x, carry)
        self._set(moving)
        return result

    def require(self, holds: Any, error: Exception) -> None:
        self._failed = jnp.where(holds | (self._failed >= 0), self._failed, len(self._errors))
        self._errors.append(error)

    @staticmethod
    def compile(inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        function = pure_function(inputs, outputs)
        # JAX would write the value of a scalar into the program.
        return lambda *values: function(
            *(x if np.ndim(x) else jnp.asarray(x[None])[0] for x in values)
        )

    def run(self, name: str, function: Callable[[], Any]) -> Any:
        """Record `function`, compile it unless that has been done, and launch it once."""
        with enable_x64(True), jax.default_device(device := find_device(name)):
            program, shapes = self._recorded(function)

            def sweeps(constants: Any, moving: Any) -> Any:
                return jax.core.eval_jaxpr(program.jaxpr, constants, *moving)

            given = list(program.consts), jax.tree.leaves(self._get())
            lowered = jax.jit(sweeps).lower(*given)
            text = lowered.as_text()
            key = device, object() if "callback" in text else text  # which does not say whose
            _, launch = _PROGRAMS(lambda x: x[0] == key, lambda: (key, lowered.compile()))
            found = [np.array(x) for x in launch(*given)]
        moving, result = jax.tree.unflatten(jax.tree.structure(shapes), found)
        self._set(moving)
        if self._failed >= 0:
            raise self._errors[self._failed]
        return result
