"""Runs a stage, which is a function written for NumPy and JAX alike, as one program on a device.

Every array that it meets becomes an argument, so that a program serves all data of the same shapes.
Importing this module imports JAX.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from typing import Any

from aeppl_sigma.inference.caches import Memo, Recent
from aeppl_sigma.inference.density.backends import Arrays, Host, OnDevice, Staged
from aeppl_sigma.inference.density.loops import TRACE
from aeppl_sigma.ops.arrays_jax import JAX
from aeppl_sigma.ops.fusion.rewrite import fuse
from aeppl_sigma.ops.jax.devices import find_device, settings
from aeppl_sigma.ops.jax.tracing import Checks, pure_function, trace

import jax
import jax.numpy as jnp
import numpy as np

_programs: Recent[tuple[Any, Any]] = Recent(16)
"""Each with its device and its text."""

_copies: dict[tuple[int, Any], Any] = {}
"""On each device, those of the arrays that objects still hold."""


class Trace:
    """The `loops` of the stage that is being recorded. Each carries the attributes at `places`.

    Among them are the random `key`, and the position in `errors` of the first check that `failed`.
    """

    xp, arrays = jnp, JAX

    def __init__(self) -> None:
        self.failed: Any = np.int64(-1)
        self.errors: list[Exception] = []
        self.places: list[tuple[Any, str]] = [(self, "failed"), (self, "key")]

    def _carried(self, function: Callable[[Any], Any], state: Any) -> tuple[Any, Any]:
        """`function` as a map of those attributes and the `state`; and both, with 0 for None."""

        def whole(moving: Any, state: Any) -> Any:
            _set(self.places, moving)
            result = function(state)
            return jax.tree.map(_strong, (_get(self.places), result))

        def filled(x: Any, like: Any) -> Any:
            return jax.tree.map(lambda y: jnp.zeros(y.shape, y.dtype), like) if x is None else x

        def body(carry: Any) -> Any:
            read = jax.tree.leaves(_map(lambda x, y: None if x is None else y, old, carry))
            found = jax.core.eval_jaxpr(program.jaxpr, program.consts, *read)
            new = jax.tree.unflatten(jax.tree.structure(shapes), found)
            return jax.tree.map(lambda x, y: x.astype(y.dtype), new, carry)

        old = jax.tree.map(_strong, (_get(self.places), state))
        program, shapes = jax.make_jaxpr(whole, return_shape=True)(*old)
        return body, _map(filled, old, shapes)

    def repeat(self, step: Callable[..., Any], state: Sequence[Any], start: Any) -> Any:
        body, carry = self._carried(lambda x: list(step(*x[1:])), [start, *state])
        moving, state = jax.lax.while_loop(lambda x: x[1][0] & (x[0][0] < 0), body, carry)
        _set(self.places, moving)
        return state[1:]

    def loop_while(self, holds: Callable, step: Callable, state: Any) -> Any:
        """As `repeat`, but on one `state` that may hold whatever a stage takes."""
        start: Arrays = []
        form = _form(state, start)

        def advance(*old: Any) -> Arrays:
            new: Arrays = []
            _form(step(_filled(form, iter(old))), new)
            return [holds(_filled(form, iter(new))), *new]

        return _filled(form, iter(self.repeat(advance, start, holds(state))))

    def when(self, condition: Any, action: Callable[[], Any], otherwise: Any) -> Any:
        body, carry = self._carried(lambda _: action(), otherwise)
        moving, result = jax.lax.cond(condition, body, lambda x: x, carry)
        _set(self.places, moving)
        return result

    def require(self, holds: Any, error: Exception) -> None:
        self.failed = jnp.where(holds | (self.failed >= 0), self.failed, len(self.errors))
        self.errors.append(error)

    @staticmethod
    def compile(inputs: Sequence[Any], outputs: Sequence[Any], raises: bool) -> Any:
        """The graph as a function for any stage. A check that fails `raises`, or else gives NaN."""
        if not raises:
            unchecked = pure_function(inputs, outputs)
            return lambda *values: unchecked(*map(_argument, values, inputs))
        fused = fuse(inputs, outputs)

        def function(*values: Any) -> Arrays:
            checks: Checks = []
            known = {v: _argument(x, v) for v, x in zip(inputs, values, strict=True)}
            results = trace(fused, known, checks)
            for op, holds in checks:
                TRACE.get().require(holds, op.exc_type(op.msg))
            return list(map(jnp.asarray, results))

        return function


def _argument(x: Any, variable: Any) -> Any:
    if isinstance(x, jax.Array) or np.ndim(x):
        return jnp.asarray(x, variable.dtype)
    return jnp.asarray(np.array([x], variable.dtype))[0]  # or JAX writes it into the program


def _strong(x: Any) -> Any:
    """A number as an array whose dtype no arithmetic changes."""
    return jax.lax.convert_element_type(x, jnp.result_type(x))


def _map(function: Callable[..., Any], *nests: Any) -> Any:
    return jax.tree.map(function, *nests, is_leaf=lambda x: x is None)


def _get(places: Sequence[tuple[Any, str]]) -> list[Any]:
    return [getattr(*place, None) for place in places]


def _set(places: Sequence[tuple[Any, str]], values: Sequence[Any]) -> None:
    for place, value in zip(places, values):
        setattr(*place, value)


class _Generator:
    """What takes the place of NumPy's generator within a stage."""

    def __init__(self, seeds: Arrays) -> None:
        TRACE.get().key = jax.random.PRNGKey(*seeds)

    def _key(self) -> Any:
        TRACE.get().key, key = jax.random.split(TRACE.get().key)
        return key

    def random(self, shape: Any) -> Any:
        return jax.random.uniform(self._key(), shape)

    def standard_normal(self, shape: Any) -> Any:
        return jax.random.normal(self._key(), shape)


def run(device: str, memo: Memo, function: Callable[..., Any], arguments: Any) -> Any:
    """``function(*arguments)``, recorded once for their form. Its arrays stay on the device."""
    arrays: Arrays = []
    with settings(where := find_device(device)):
        form = _form(arguments, arrays, where)
        arrays = jax.device_put(arrays, where)  # or each mix of host and device would compile anew
        key = function, where, form, *((x.shape, x.dtype) for x in arrays)
        return memo(key, lambda: _recorded(function, where, form, arrays))(arrays)


def run_on(device: str, holders: Sequence[Any], function: Callable[[], Any]) -> Any:
    """``function()``, which is recorded anew and may change what is `moving` in the `holders`."""
    places = [(holder, name) for holder in holders for name in holder.moving]

    def sweeps(*moving: Any) -> Any:
        TRACE.get().places += places
        _set(places, moving)
        return function(), _get(places)

    moving = jax.tree.map(np.asarray, _get(places))
    try:
        result, moving = fetched(run(device, Memo(), sweeps, moving))
    finally:
        _set(places, moving)
    return result


def _recorded(function: Callable[..., Any], device: Any, form: Any, examples: Arrays) -> Any:
    """The function that launches its program, which is compiled unless a recent one is the same."""
    forms: list[Any] = []
    errors: list[Exception] = []

    def flat(*arrays: Any) -> Arrays:
        results: Arrays = []
        token = TRACE.set(own := Trace())
        try:
            forms.append(_form(function(*_filled(form, iter(arrays))), results))
        finally:
            TRACE.reset(token)
        errors.extend(own.errors)
        return [own.failed, *results]

    closed = jax.make_jaxpr(flat)(*examples)
    jaxpr, constants = closed.jaxpr, jax.device_put(list(closed.consts))

    def stage(constants: Arrays, arrays: Arrays) -> Arrays:
        return jax.core.eval_jaxpr(jaxpr, constants, *arrays)

    stage.__name__ = function.__name__
    # The text must show which argument is which. It does not show whose a callback is.
    new = jax.jit(stage, keep_unused=True)
    text = new.lower(constants, examples).as_text()
    key = device, len(constants), object() if "callback" in text else text
    _, program = _programs(lambda x: x[0] == key, lambda: (key, new))

    def launch(arrays: Arrays) -> Any:
        failed, *results = jax.block_until_ready(program(constants, arrays))
        if errors and failed.item() >= 0:
            raise copy(errors[failed.item()])
        return _filled(forms[0], iter(results))

    return launch


def fetched(x: Any) -> Any:
    """`x`, with its arrays on the host."""
    arrays: Arrays = []
    return _filled(_form(x, arrays), map(np.array, arrays))


def _form(x: Any, arrays: Arrays, device: Any = None, is_held: bool = False) -> tuple[Any, Any]:
    """What is left of `x` once its arrays and floats have gone to `arrays`."""
    if isinstance(x, (np.ndarray, np.generic, jax.Array, float)):
        is_kept = is_held and device and isinstance(x, np.ndarray)
        arrays.append(_copy(x, device) if is_kept else np.float64(x) if isinstance(x, float) else x)
        return np.ndarray, None
    if isinstance(x, np.random.Generator):
        return _Generator, (_form(x.integers(1 << 62), arrays),)
    if isinstance(x, (Staged, dict)):
        parts = x.items() if isinstance(x, dict) else x.staged().items()
        return type(x), tuple(_form(part, arrays, device, True) for part in parts)
    if isinstance(x, (list, tuple)):
        return type(x), tuple(_form(part, arrays, device, is_held) for part in x)
    return None, OnDevice() if isinstance(x, Host) else x


def _filled(form: tuple[Any, Any], arrays: Iterator[Any]) -> Any:
    kind, parts = form
    if kind in (None, np.ndarray):
        return next(arrays) if kind else parts
    parts = [_filled(part, arrays) for part in parts]
    if issubclass(kind, Staged):
        vars(found := object.__new__(kind)).update(parts)
        return found
    return getattr(kind, "_make", kind)(parts)


def _copy(x: Any, device: Any) -> Any:
    if (key := (id(x), device)) not in _copies:
        _copies[key] = jax.device_put(x.copy())  # on a CPU it may share the memory that it gets
        weakref.finalize(x, _copies.pop, key, None)
    return _copies[key]
