"""Run a graph on one of JAX's devices."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from aeppl_sigma.backend.evaluator import leaf_value
from aeppl_sigma.backend.gradients import is_real
from aeppl_sigma.backend.graphs import leaves
from aeppl_sigma.errors import ModelError
from aeppl_sigma.ops.arrays_jax import enable_x64
from aeppl_sigma.ops.jax.tracing import Checks, trace

import jax
import jax.numpy as jnp
import numpy as np
from aesara.compile.sharedvalue import SharedVariable
from aesara.graph.basic import Constant, Variable
from aesara.raise_op import CheckAndRaise

LARGE_CONSTANT = 1024
"""Constants with more entries are arguments, as XLA is slow to compile them into a program."""


def find_device(name: str) -> Any:
    """The device called "jax" (JAX's default), "cuda" or "cuda:N"."""
    if name == "jax":
        return jax.config.jax_default_device or jax.devices()[0]
    try:
        devices = jax.devices("cuda")
    except RuntimeError as error:
        raise ModelError(
            f"The device {name!r} was asked for, but JAX finds no CUDA device. Check the driver "
            "and run `pip install \".[cuda]\"` in a clone of aeppl_sigma, or use device='cpu'."
        ) from error
    index = int(name.partition(":")[2] or 0)
    if index >= len(devices):
        raise ModelError(f"There is no device {name!r}: the last is 'cuda:{len(devices) - 1}'.")
    return devices[index]


@contextmanager
def settings(device: Any) -> Iterator[None]:
    """Work on `device` in each array's own precision. A GPU would cut that of float32 products."""
    with enable_x64(True), jax.default_device(device), jax.default_matmul_precision("highest"):
        yield


def put_on(name: str, arrays: Sequence[Any]) -> list[Any]:
    """`arrays` on the device of this name, in their own dtypes."""
    # Arrays that are not committed to their device take the same programs as those of NumPy.
    with enable_x64(True), jax.default_device(device := find_device(name)):
        return jax.device_put(list(arrays), None if device == jax.devices()[0] else device)


def jit_on(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as one program on the device of this name, which keeps its arguments' dtypes."""
    device, compiled = find_device(name), jax.jit(function)

    def call(*values: Any) -> Any:
        with settings(device):
            return compiled(*values)

    return call


MANY_ROWS = 1 << 14
"""With fewer, fetching a whole result once is quicker than fetching a few of its columns."""

SMALL_SIZE = 1 << 15
"""Arrays up to this size travel together, as a transfer takes longer than a copy of one."""


@jax.tree_util.register_dataclass
@dataclass
class _Parcel:
    """Arrays on their way to or from a device, with the small ones of each dtype joined."""

    layout: tuple = field(metadata={"static": True})
    buffers: list[Any]

    @classmethod
    def of(cls, arrays: Sequence[Any], xp: Any, joins: bool) -> "_Parcel":
        """The parcel of `arrays`, which are joined only if they are those of the library `xp`."""
        groups: dict[Any, list[int]] = {}
        for i, x in enumerate(arrays):
            is_small = joins and isinstance(x, xp.ndarray) and x.size <= SMALL_SIZE
            groups.setdefault(x.dtype.char if is_small else i, []).append(i)
        layout, buffers = [], []
        for first, *rest in groups.values():
            layout.append(tuple((i, arrays[i].shape if rest else None) for i in (first, *rest)))
            flat = [arrays[i].ravel() for i in (first, *rest) if rest]
            buffers.append(xp.concatenate(flat) if rest else arrays[first])
        return cls(tuple(layout), buffers)

    def open(self) -> list[Any]:
        arrays = {}
        for members, buffer in zip(self.layout, self.buffers):
            end = 0
            for i, shape in members:
                start, end = end, end + math.prod(shape or ())
                arrays[i] = buffer if shape is None else buffer[start:end].reshape(shape)
        return [arrays[i] for i in range(len(arrays))]


class Unfetched:
    """A result that stays on its device. An index fetches that part, and pickling all of it."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: Any) -> np.ndarray:
        if len(self) < MANY_ROWS:
            return np.asarray(self)[index]
        with enable_x64(True):
            return np.asarray(self.array[index])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return (np.array if copy else np.asarray)(self.array, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (np.asarray(self),)


@jax.tree_util.register_static
class _CheckOps(tuple[CheckAndRaise, ...]):
    """Passes out of a jitted function as it is."""


class DeviceFunction:
    """A fused graph, jitted. Its checks are evaluated on the device and raised on the host."""

    def __init__(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], device: str, fetch: bool
    ) -> None:
        self._definition = (list(inputs), list(outputs), device, fetch)
        self._fetch = fetch
        given = set(inputs)
        others = [variable for variable in leaves(outputs, given) if variable not in given]
        self._shared = [variable for variable in others if isinstance(variable, SharedVariable)]
        large = [
            v
            for v in others
            if isinstance(v, Constant) and is_real(v) and np.size(v.data) > LARGE_CONSTANT
        ]
        self._constants = put_on(device, [np.asarray(v.data) for v in large])
        arguments = [*inputs, *self._shared, *large]

        def run(given: _Parcel, constants: list[Any]) -> tuple[_Parcel, _CheckOps]:
            checks: Checks = []
            values = dict(zip(arguments, [*given.open(), *constants], strict=True))
            results = list(map(jnp.asarray, trace(outputs, values, checks)))
            if checks:  # in a dtype with which they travel for nothing
                dtype = results[0].dtype if results else bool
                results.append(jnp.array([holds for _, holds in checks], dtype))
            return _Parcel.of(results, jnp, fetch), _CheckOps(op for op, _ in checks)

        self._run = jit_on(device, run)

    def __call__(self, *values: Any) -> list[Any]:
        # Results that stay come back as arguments, which must not take a second compilation.
        given = _Parcel.of([*values, *map(leaf_value, self._shared)], np, self._fetch)
        parcel, checks = self._run(given, self._constants)
        if self._fetch:
            for buffer in parcel.buffers[1:]:
                buffer.copy_to_host_async()
            parcel.buffers = list(map(np.array, parcel.buffers))
        results = parcel.open()
        if checks and not (holds := np.asarray(results.pop())).all():
            failed = checks[holds.argmin()]
            raise failed.exc_type(failed.msg)
        return results

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._definition
