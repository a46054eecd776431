"""A stand-in for a compile cache that cannot be written, or whose files may not be run."""

import atexit
import importlib
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from shutil import rmtree
from typing import Any

from aeppl_sigma.backend.patching import lending, patch

read_only_caches: list[Path] = []
"""The configured cache, if it cannot be written. Kernels that it already holds still serve."""


@patch("configdefaults")
def _own_check(module: Any) -> Iterator[None]:
    """Aesara's check of ``compiledir`` would raise, even while it is imported."""
    config = importlib.import_module("aesara.configparser")._config
    add = config.add

    def add_checked(name: str, doc: str, parameter: Any, in_c_key: bool = True) -> None:
        if name == "compiledir":
            parameter._apply = _usable
        add(name, doc, parameter, in_c_key)

    with lending(vars(config), {"add": add_checked}):
        yield


def _fault(folder: Path) -> str | None:
    try:
        folder.mkdir(0o770, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return "cannot be written"
    if hasattr(os, "ST_NOEXEC") and os.statvfs(folder).f_flag & os.ST_NOEXEC:
        return "is mounted noexec"
    return None


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        rmtree(folder, ignore_errors=True)


def _usable(path: str) -> str:
    cache = Path(path).expanduser().resolve()
    if not (fault := _fault(cache)):
        return str(cache)
    read_only_caches.append(cache)
    folder, remedy = cache, "each process compiles in a temporary folder"
    with suppress(OSError):
        folder = Path(tempfile.mkdtemp(prefix="aeppl_sigma_"))
        atexit.register(_remove, folder, os.getpid())
    if _fault(folder):
        sys.modules["aesara.configparser"]._config.cxx = ""
        remedy = "nothing is compiled and the slower NumPy forms serve"
    logging.getLogger("aeppl_sigma").warning(
        f"aeppl_sigma: the compile cache {cache} {fault}, so {remedy}. The answers are the same. "
        "To name another cache, set AESARA_FLAGS=base_compiledir=FOLDER."
    )
    return str(folder)
