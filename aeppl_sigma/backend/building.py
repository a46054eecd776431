"""Build large graphs without the bookkeeping that takes most of Aesara's time for each node."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from aesara import config

_QUIET = {"traceback__limit": 0, "compute_test_value": "off"}

_lock = threading.Lock()
_depth = 0
_saved: dict[str, Any] = {}


@contextmanager
def building() -> Iterator[None]:
    """No stack trace or test value for new nodes, and no garbage collection, which finds nothing.

    It nests, also across threads, and works as a decorator.
    """
    global _depth
    with _lock:
        if not _depth:
            _saved.update({name: getattr(config, name) for name in _QUIET}, gc=gc.isenabled())
            _apply(_QUIET | {"gc": False})
        _depth += 1
    try:
        yield
    finally:
        with _lock:
            _depth -= 1
            if not _depth:
                _apply(_saved)


def _apply(settings: dict[str, Any]) -> None:
    for name in _QUIET:
        setattr(config, name, settings[name])
    (gc.enable if settings["gc"] else gc.disable)()
