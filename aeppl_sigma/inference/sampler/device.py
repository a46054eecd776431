"""Runs a whole stage of the chains as one program on a device. Importing this imports JAX."""

import pickle
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from aeppl_sigma.inference.sampler.loops import Loops
from aeppl_sigma.ops.jax.devices import enable_x64, find_device
from aeppl_sigma.ops.jax.tracing import pure_function

import jax
import jax.numpy as jnp
import numpy as np


class TracedLoops(Loops):
    """Inside a trace, where counts and conditions are values of the running program."""

    xp, compile = jnp, staticmethod(pure_function)

    def __init__(self, key: Any) -> None:
        self._key = key
        self.normal = lambda shape: jax.random.normal(self._next_key(), shape)
        self.uniform = lambda shape: 1 - jax.random.uniform(self._next_key(), shape)

    def _next_key(self) -> Any:
        self._key, key = jax.random.split(self._key)
        return key

    def _branch(self, key: Any, change: Callable[[Any], Any], state: Any) -> Any:
        """``change(state)`` in the dtypes of `state`, with random numbers from its own `key`."""
        outer, self._key = self._key, key
        found, self._key = change(state), outer
        return jax.tree.map(lambda old, new: jnp.asarray(new, old.dtype), state, found)

    def repeat(self, count: Any, step: Callable[[Any, Any], Any], state: Any) -> Any:
        key = self._next_key()

        def body(i: Any, state: Any) -> Any:
            return self._branch(jax.random.fold_in(key, i), partial(step, i), state)

        return jax.lax.fori_loop(0, jnp.asarray(count, int), body, state)

    def only_if(self, condition: Any, change: Callable[[Any], Any], state: Any) -> Any:
        change = partial(self._branch, self._next_key(), change)
        return jax.lax.cond(condition, change, lambda same: same, state)

    def rows(self, wanted: Any) -> Any:
        return slice(None)


def launch(stage: Callable[..., Any], target: Any, seed: Any, *arguments: Any) -> Any:
    """As `Scores.launch`. A program is compiled once for each stage and set of shapes."""
    density = target.density
    inputs, tree = jax.tree.flatten((target.parameters, seed, arguments))
    inputs = list(map(np.asarray, inputs))

    def traced(values: Any, inputs: Any) -> Any:
        parameters, seed, arguments = jax.tree.unflatten(tree, inputs)
        loops = TracedLoops(jax.random.key(seed))
        return stage(target.traced(loops, values, parameters), loops, *arguments)

    def build() -> Any:
        # The data that the graphs hold become arguments too, and stay on the device.
        graph, shapes = jax.make_jaxpr(traced, return_shape=True)(density.values, inputs)
        run = wraps(stage, ["__name__"])(lambda *x: jax.core.eval_jaxpr(graph.jaxpr, *x))
        return partial(jax.jit(run), jax.device_put(graph.consts)), jax.tree.structure(shapes)

    shapes = tuple((x.shape, x.dtype) for x in [*density.values, *inputs])
    key = (stage, density.backend, tree, shapes, pickle.dumps(target.symmetry))
    with enable_x64(True), jax.default_device(find_device(density.backend.device)):
        program, results = density.layout.memo(key, build)
        found = jax.device_get(program(*density.values, *inputs))
    return jax.tree.unflatten(results, map(np.array, found))
