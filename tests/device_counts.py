"""Counts what JAX asks of a device. The counts are the same on a CPU as on a GPU."""

import sys
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Counts:
    """What happened inside one ``with count_device() as counts`` block.

    An operation on a JAX array outside `jit` is a program of its own, and counts as one.
    """

    compilations: int = 0
    launches: int = 0
    uploads: int = 0
    """Arrays that went from the host to the device."""
    uploaded_bytes: int = 0
    fetches: int = 0
    """Arrays that the host read. Before Python 3.12, `np.asarray` of a CPU's array is missed."""
    fetched_bytes: int = 0
    programs: list[str] = field(default_factory=list)
    """The name of each program that was launched."""


def counter(monkeypatch):
    """Watch JAX until `monkeypatch` is undone, and return the context manager that counts."""
    import jax
    from jax._src import array, compiler, pjit
    from jax._src.interpreters import pxla

    blocks, fetched = [], {}

    def add(**amounts):
        for counts in blocks:
            for name, amount in amounts.items():
                setattr(counts, name, getattr(counts, name) + amount)

    def watched(function, note):
        def call(*args, **kwargs):
            note(*args)
            return function(*args, **kwargs)

        return call

    def watch(owner, name, note):
        monkeypatch.setattr(owner, name, watched(getattr(owner, name), note))

    def upload(aval, sharding, parts, *_):
        if not isinstance(parts[0], jax.Array):
            add(uploads=1, uploaded_bytes=np.asarray(parts[0]).nbytes)

    def fetch(x, *_):
        if blocks and id(x) not in fetched:  # JAX keeps the host's copy
            fetched[id(x)] = x
            add(fetches=1, fetched_bytes=x.nbytes)

    # Without its fast path in C++, every call of a jitted function passes through Python.
    monkeypatch.setattr(pjit, "_get_fastpath_data", lambda *args, **kwargs: None)
    pjit._cpp_pjit_cache_fun_only.clear()
    pjit._cpp_pjit_cache_explicit_attributes.clear()
    watch(compiler, "compile_or_get_cached", lambda *_: add(compilations=1))
    watch(pxla.ExecuteReplicated, "__call__", lambda f, *_: add(launches=1, programs=[f.name]))
    watch(pxla, "batched_device_put", upload)
    # The fast path also sends a program's own constants only once.
    if send := getattr(pxla.MeshExecutable, "shard_const_args", None):
        sent = {}
        once = lambda f, arrays: sent[f] if f in sent else sent.setdefault(f, send(f, arrays))  # noqa: E731
        monkeypatch.setattr(pxla.MeshExecutable, "shard_const_args", once)
    value = property(watched(array.ArrayImpl._value.fget, fetch))
    monkeypatch.setattr(array.ArrayImpl, "_value", value)
    if sys.version_info >= (3, 12):
        watch(array.ArrayImpl, "__buffer__", fetch)

    @contextmanager
    def count():
        blocks.append(counts := Counts())
        try:
            yield counts
        finally:
            blocks.pop()

    yield count
    # These caches now remember that no function has a fast path.
    pjit._cpp_pjit_cache_fun_only.clear()
    pjit._cpp_pjit_cache_explicit_attributes.clear()
