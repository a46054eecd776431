"""Run a graph on one of JAX's devices."""

from collections.abc import Sequence
from typing import Any

from aeppl_sigma.backend.evaluator import leaf_value
from aeppl_sigma.backend.gradients import is_real
from aeppl_sigma.backend.graphs import leaves
from aeppl_sigma.errors import ModelError
from aeppl_sigma.ops.jax.tracing import Checks, trace

import jax
import numpy as np
from aesara.compile.sharedvalue import SharedVariable
from aesara.graph.basic import Constant, Variable
from aesara.raise_op import CheckAndRaise

try:
    from jax import enable_x64
except ImportError:  # before JAX 0.8
    from jax.experimental import enable_x64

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


def put_on(name: str, arrays: Sequence[Any]) -> list[Any]:
    """`arrays` on the device of this name, in their own dtypes."""
    with enable_x64(True):
        return jax.device_put(list(arrays), find_device(name))


@jax.tree_util.register_static
class _CheckOps(tuple[CheckAndRaise, ...]):
    """Passes out of a jitted function as it is."""


class DeviceFunction:
    """A fused graph, jitted. Its checks are evaluated on the device and raised on the host."""

    def __init__(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], device: str, fetch: bool
    ) -> None:
        self._definition = (list(inputs), list(outputs), device, fetch)
        self._device, self._fetch = find_device(device), fetch
        given = set(inputs)
        others = [variable for variable in leaves(outputs, given) if variable not in given]
        self._shared = [variable for variable in others if isinstance(variable, SharedVariable)]
        large = [
            v
            for v in others
            if isinstance(v, Constant) and is_real(v) and np.size(v.data) > LARGE_CONSTANT
        ]
        with enable_x64(True):
            self._constants = jax.device_put([np.asarray(v.data) for v in large], self._device)
        arguments = [*inputs, *self._shared, *large]

        def run(*values: Any) -> tuple[list[Any], _CheckOps, Any]:
            checks: Checks = []
            results = trace(outputs, dict(zip(arguments, values, strict=True)), checks)
            flags = jax.numpy.array([holds for _, holds in checks]) if checks else None
            return results, _CheckOps(op for op, _ in checks), flags

        self._run = jax.jit(run)

    def __call__(self, *values: Any) -> list[Any]:
        with enable_x64(True), jax.default_device(self._device):
            shared = map(leaf_value, self._shared)
            results, checks, flags = self._run(*values, *shared, *self._constants)
        if checks and not (holds := np.asarray(flags)).all():
            failed = checks[holds.argmin()]
            raise failed.exc_type(failed.msg)
        return [np.array(result) for result in results] if self._fetch else results

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._definition
