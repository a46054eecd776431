"""Make ``import aesara`` and ``import aeppl`` import aeppl_sigma first, without which they crash.

A worker process may unpickle an Aesara variable before any of the user's imports has run. So
``setup.py`` installs this file as a module of its own, with a ``.pth`` file that runs `install`
when Python starts. Until Aesara is asked for, it imports nothing.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # importing `typing` would slow every start of Python
if TYPE_CHECKING:
    from typing import Any


class _Redirect:
    """A finder and loader, which gives the module that aeppl_sigma has imported."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in ("aesara", "aeppl") or "aeppl_sigma" in sys.modules:
            return None
        from importlib.machinery import PathFinder

        if spec := PathFinder.find_spec(name):
            spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: Any) -> Any:
        __import__("aeppl_sigma")
        spec.loader_state = sys.modules[spec.name].__spec__
        return sys.modules[spec.name]

    def exec_module(self, module: Any) -> None:
        module.__spec__ = module.__spec__.loader_state


def install() -> None:
    sys.meta_path.insert(0, _Redirect())
