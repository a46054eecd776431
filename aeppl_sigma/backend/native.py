"""Compile a C++ source once into an extension module, cached in Aesara's compile directory."""

import hashlib
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import threading
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from aeppl_sigma.backend.compile_cache import read_only_caches
from aeppl_sigma.backend.resources import blas_thread_counter, thread_count

import aesara
import numpy as np

SOURCES = Path(__file__).parent.parent / "ops" / "c"

_FLAGS = [
    "-std=c++17",
    "-O2",
    "-shared",
    "-fPIC",
    "-pthread",
    "-pipe",
    "-fvisibility=hidden",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-strict-aliasing",
    "-Wno-psabi",
    *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []),
]
# Compilers for Arm spell the first of these as the second, and some know neither.
_TARGETS = [["-march=native"], ["-mcpu=native"], []]

_modules: dict[tuple[str, str, str], ModuleType | None] = {}
_may_compile: ContextVar[bool] = ContextVar("may_compile", default=True)
_thread_pool: Any = None
_importing = threading.Lock()


@contextmanager
def compiling(allowed: bool) -> Iterator[None]:
    """Within this block, `load_kernel` may or may not wait for the compiler."""
    token = _may_compile.set(allowed and _may_compile.get())
    try:
        yield
    finally:
        _may_compile.reset(token)


def load_kernel(source: str | Path) -> ModuleType | None:
    """The extension module built from `source`, a file in ``ops/c`` or an absolute path.

    None means that the NumPy forms must serve: there is no compiler, it failed (which warns), or
    the module is not yet built and `compiling` forbids the wait.
    """
    key = (str(source), aesara.config.cxx, aesara.config.gcc__cxxflags)
    if key not in _modules:
        module = None
        if compiler := _compiler():
            path = SOURCES / source
            command = _command(compiler)
            library = _library_path(path, command)
            for folder in (library.parent, *read_only_caches):
                with suppress(ImportError):
                    module = module or _import(folder / library.name)
            if module is None and not _may_compile.get():
                return None
            try:
                module = module or _import(_build(path, command, library))
            except ImportError as error:
                warnings.warn(
                    f"{compiler} could not build {path.name}, so its slower NumPy form is used:\n"
                    + str(error)[:4000],
                    RuntimeWarning,
                    stacklevel=2,
                )
        _modules[key] = module
    return _modules[key]


def build_together(sources: Iterable[str]) -> None:
    """Build those of these kernels that are missing, all at once."""
    with compiling(False):
        missing = [source for source in set(sources) if load_kernel(source) is None]
    if len(missing) > 1 and _may_compile.get() and _compiler():
        with ThreadPoolExecutor(thread_count()) as pool:
            list(pool.map(load_kernel, missing))


def _compiler() -> str | None:
    return shutil.which(aesara.config.cxx) if aesara.config.cxx else None


def _command(compiler: str) -> list[str]:
    paths = sysconfig.get_paths()
    folders = [SOURCES, np.get_include(), paths["include"], paths["platinclude"]]
    # -ffast-math and -Ofast would break -inf and flush denormals for the whole process.
    own = [f for f in aesara.config.gcc__cxxflags.split() if re.match(r"-m|-[DUIL]", f)]
    return [compiler, *_FLAGS, *(f"-I{folder}" for folder in folders), *own]


@cache
def _processor() -> str:
    """What tells apart machines that share a cache but not an instruction set."""
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return line
    return platform.machine() + str(vars(np.__config__)["CONFIG"].get("SIMD Extensions"))


def _texts(source: Path) -> list[bytes]:
    """The contents of `source` and of the headers of ours that it includes."""
    paths, texts = [source], []
    for path in paths:
        texts.append(path.read_bytes())
        for name in re.findall(r'#include "(.+?)"', texts[-1].decode()):
            if SOURCES / name not in paths:
                paths.append(SOURCES / name)
    return texts


def _library_path(source: Path, command: list[str]) -> Path:
    options = [part for part in command if not part.startswith("-I")]
    setting = repr((options, _processor(), sys.version, np.__version__)).encode()
    digest = hashlib.sha256(b"\0".join([setting, *_texts(source)])).hexdigest()[:20]
    return Path(aesara.config.compiledir) / f"aeppl_sigma_{source.stem}_{digest}.so"


def _import(library: Path) -> ModuleType:
    global _thread_pool
    spec = importlib.util.spec_from_file_location(library.stem, library)
    if spec is None or not os.path.exists(library):
        raise ImportError(f"{library} is missing")
    module = importlib.util.module_from_spec(spec)
    with _importing:
        shared = [_thread_pool] if _thread_pool else [thread_count(), blas_thread_counter()]
        _thread_pool = module.share_threads(*shared)
    return module


def _build(source: Path, command: list[str], library: Path) -> Path:
    """Compile to a private name and rename, so that no process ever sees half a library."""
    handle, draft = tempfile.mkstemp(".part", library.stem, library.parent)
    os.close(handle)
    arguments = [f"-DSIGMA_NAME={library.stem}", "-x", "c++", str(source), "-o", draft]
    chosen = any(part.startswith(("-march", "-mcpu")) for part in command)
    try:
        for target in [[]] if chosen else _TARGETS:
            run = subprocess.run(command + target + arguments, capture_output=True)
            if run.returncode == 0:
                os.chmod(draft, 0o755)
                os.replace(draft, library)
                return library
            if b"native" not in run.stderr:
                break
    finally:
        Path(draft).unlink(missing_ok=True)
    raise ImportError(run.stderr.decode(errors="replace"))
