"""Runs a stage, which is any function of `Staged` objects and arrays, as one program on a device.

The function is written for NumPy and JAX alike. While it is traced, its objects have `OnDevice` in
place of their `Host`. Importing this module imports JAX.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from aeppl_sigma.inference.caches import Memo
from aeppl_sigma.inference.density.backends import Arrays, Host, Staged, Traced
from aeppl_sigma.ops.fusion.rewrite import fuse
from aeppl_sigma.ops.jax.devices import enable_x64, find_device
from aeppl_sigma.ops.jax.tracing import Checks, trace

import jax
import jax.numpy as jnp
import numpy as np
from aesara.graph.basic import Variable

_tracing = threading.local()
"""Of the stage that is traced: its `checks`, the position of any that `failed`, and its `key`."""

_copies: dict[tuple[int, Any], Any] = {}
"""On each device, those of the arrays that objects still hold."""


@dataclass(frozen=True)
class OnDevice(Traced):
    """Loops inside a stage. A check of a graph that fails is raised when the stage has ended."""

    def compile(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Any:
        fused = fuse(inputs, outputs)

        def function(*values: Any) -> Arrays:
            checks: Checks = []
            known = {v: jnp.asarray(x, v.dtype) for v, x in zip(inputs, values, strict=True)}
            results = trace(fused, known, checks)
            for op, holds in checks:
                is_first = ~holds & (_tracing.failed < 0)
                _tracing.failed = jnp.where(is_first, len(_tracing.checks), _tracing.failed)
                _tracing.checks.append(op)
            return list(map(jnp.asarray, results))

        return function

    def loop_while(self, holds: Callable, step: Callable, state: Any) -> Any:
        start: Arrays = []
        form = _form(state, start)

        def advance(carry: Any) -> Any:
            _tracing.failed, _tracing.key, arrays = carry
            new: Arrays = []
            _form(step(_filled(form, iter(arrays))), new)
            return _tracing.failed, _tracing.key, [x.astype(y.dtype) for x, y in zip(new, arrays)]

        _tracing.failed, _tracing.key, found = jax.lax.while_loop(
            lambda carry: holds(_filled(form, iter(carry[2]))),
            advance,
            (_tracing.failed, _tracing.key, start),
        )
        return _filled(form, iter(found))


class _Generator:
    """What takes the place of NumPy's generator within a stage."""

    def __init__(self, seeds: Arrays) -> None:
        _tracing.key = jax.random.key(*seeds)

    def _key(self) -> Any:
        _tracing.key, key = jax.random.split(_tracing.key)
        return key

    def random(self, shape: Any) -> Any:
        return jax.random.uniform(self._key(), shape)

    def standard_normal(self, shape: Any) -> Any:
        return jax.random.normal(self._key(), shape)


def run(device: str, memo: Memo, function: Callable[..., Any], arguments: Any) -> Any:
    """``function(*arguments)``, compiled once for their form. Its arrays stay on the device."""
    arrays: Arrays = []
    with enable_x64(True), jax.default_device(where := find_device(device)):
        form = _form(arguments, arrays, where)
        arrays = jax.device_put(arrays, where)  # or each mix of host and device would compile anew
        key = function, where, form, *((x.shape, x.dtype) for x in arrays)
        return memo(key, lambda: _compiled(function, form, arrays))(arrays)


def _compiled(function: Callable[..., Any], form: Any, examples: Arrays) -> Callable[[Arrays], Any]:
    forms: list[Any] = []
    checks: list[Any] = []

    def flat(*arrays: Any) -> Arrays:
        _tracing.checks, _tracing.failed, _tracing.key = checks, jnp.int64(-1), None
        results: Arrays = []
        forms.append(_form(function(*_filled(form, iter(arrays))), results))
        return [_tracing.failed, *results]

    # Data that the graphs hold as constants become arguments too, which XLA does not compile.
    closed = jax.make_jaxpr(flat)(*examples)
    jaxpr, constants = closed.jaxpr, jax.device_put(list(closed.consts))

    def stage(constants: Arrays, arrays: Arrays) -> Arrays:
        return jax.core.eval_jaxpr(jaxpr, constants, *arrays)

    stage.__name__ = function.__name__
    program = jax.jit(stage)

    def launch(arrays: Arrays) -> Any:
        failed, *results = jax.block_until_ready(program(constants, arrays))
        if checks and failed.item() >= 0:
            raise checks[failed.item()].exc_type(checks[failed.item()].msg)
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
