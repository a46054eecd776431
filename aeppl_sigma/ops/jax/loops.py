"""Loops over an inner graph. Each gives its outputs, and the flags of all its steps, stacked."""

from collections.abc import Callable, Sequence
from typing import Any

from aeppl_sigma.ops.arrays_jax import JAX
from aeppl_sigma.ops.map_rows import MapRows

import jax
import jax.numpy as jnp
from aesara.scan.op import Scan

Step = Callable[..., tuple[list[Any], Any]]
"""From the inner inputs to the inner outputs, and an array of flags."""


def map_rows(op: MapRows, arguments: Sequence[Any], step: Step) -> tuple[list[Any], Any]:
    """`MapRows` as ``jax.vmap``."""
    pairs = list(zip(arguments, op.batched))
    (rows,) = jnp.broadcast_shapes(*(x.shape[:1] for x, batched in pairs if batched))

    def one_row(row: Any) -> tuple[list[Any], Any]:
        return step(*(jnp.asarray(x)[row % len(x)] if batched else x for x, batched in pairs))

    return jax.vmap(one_row)(jnp.arange(rows))


def scan(op: Scan, arguments: Sequence[Any], step: Step) -> tuple[list[Any], Any]:
    """Aesara's `Scan` as ``lax.scan``, for loops that draw nothing and for their gradients.

    As in Aesara, a recurrent output is a buffer that starts with its initial states. Each step
    reads and writes it at offsets from a moving position, and XLA updates it in place.
    """
    info, n_steps = op.info, arguments[0]
    if info.as_while or isinstance(n_steps, jax.Array):
        raise NotImplementedError(
            "JAX needs the length of a scan when it traces. Take `n_steps` from a constant or a "
            "shape, and use no `until`."
        )
    reads = [*info.mit_mot_in_slices, *info.mit_sot_in_slices, *info.sit_sot_in_slices]
    writes = [*info.mit_mot_out_slices, *[(0,)] * (len(reads) - info.n_mit_mot)]
    rest = iter(arguments[1:])
    sequences, buffers, shared, lengths = (
        [next(rest) for _ in range(count)]
        for count in (info.n_seqs, len(reads), info.n_shared_outs, info.n_nit_sot)
    )
    constants = list(rest)
    if any(len(x) < n_steps for x in sequences):
        raise ValueError(f"A sequence is shorter than the {n_steps} steps of its scan.")

    def advance(state: Any, t: Any) -> Any:
        buffers, shared = list(state[0]), state[1]
        now = [t - min(taps) for taps in reads]
        past = [x[(at + tap) % len(x)] for x, at, taps in zip(buffers, now, reads) for tap in taps]
        results, flags = step(*(jnp.asarray(x)[t] for x in sequences), *past, *shared, *constants)
        new = iter(results)
        for i, taps in enumerate(writes):
            for tap in taps:
                value = jnp.broadcast_to(next(new), (1, *buffers[i].shape[1:]))
                buffers[i] = JAX.insert(buffers[i], value, 0, (now[i] + tap) % len(buffers[i]))
        emitted = [next(new) for _ in lengths]
        return (buffers, list(new)), (emitted, flags)

    start = [*map(jnp.asarray, buffers)], [*map(jnp.asarray, shared)]
    (buffers, shared), (emitted, flags) = jax.lax.scan(advance, start, jnp.arange(n_steps))
    for i in range(info.n_mit_mot, len(reads)):
        # A buffer that is shorter than the path has wrapped around, and holds its end.
        if (shift := len(buffers[i]) + min(reads[i]) - n_steps) < 0:
            buffers[i] = jnp.roll(buffers[i], shift, 0)
    emitted = [_with_length(path, int(length)) for path, length in zip(emitted, lengths)]
    return [*buffers, *emitted, *shared], flags


def _with_length(path: Any, length: int) -> Any:
    """The last steps of `path`, or all of them followed by zeros."""
    if length <= len(path):
        return path[len(path) - length :]
    return jnp.pad(path, [(0, length - len(path))] + [(0, 0)] * (path.ndim - 1))
