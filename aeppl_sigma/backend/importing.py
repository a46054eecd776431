"""Import Aesara beside today's packages, and leave the rest of the process as it was."""

import gc
import importlib
import logging
import shutil
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from aeppl_sigma.backend import compile_cache, frames  # noqa: F401  (their patches)
from aeppl_sigma.backend.patching import lending, patch

import numpy as np

_NUMPY_2 = np.lib.NumpyVersion(np.__version__).major >= 2


@patch("link.c.cmodule")
def _no_blas_probe(module: Any) -> Iterator[None]:
    """The search for a BLAS needs ``numpy.distutils``. A user's own setting still applies."""
    yield
    type(module.config).blas__ldflags._default = ""


@patch("configdefaults", "link.c.cmodule", "link.c.exceptions")
def _no_setuptools(module: Any) -> Iterator[None]:
    """Importing setuptools would change ``sys.path`` and replace ``distutils``."""
    parts = {
        "spawn": SimpleNamespace(find_executable=shutil.which),
        "errors": SimpleNamespace(CompileError=Exception),
        "sysconfig": SimpleNamespace(
            get_config_h_filename=sysconfig.get_config_h_filename,
            get_config_var=sysconfig.get_config_var,
            get_python_inc=lambda **options: sysconfig.get_path("include"),
            get_python_lib=lambda **options: sysconfig.get_path("stdlib"),
        ),
    }
    with lending(sys.modules, {f"setuptools._distutils.{k}": v for k, v in parts.items()}):
        yield


@patch("link.c.lazylinker_c", "link.c.cutils", "scan.scan_perform_ext")
def _private_extensions(module: Any) -> Iterator[None]:
    """PyTensor builds other extension modules under the same names."""

    def withdraw() -> dict[str, Any]:
        names = ("lazylinker_ext", "cutils_ext", "scan_perform")
        return {k: sys.modules.pop(k) for k in list(sys.modules) if k.partition(".")[0] in names}

    theirs, path = withdraw(), sys.path.copy()
    try:
        yield
    finally:
        withdraw()
        sys.modules.update(theirs)
        sys.path[:] = path


@patch("scan.scan_perform_ext")
def _python_scan(module: Any) -> Iterator[None]:
    if _NUMPY_2 or sys.version_info >= (3, 12):
        raise ImportError("Scan's C loop does not build here, so Scan uses its Python one.")
    yield


@patch("link.c.op")
def _python_form_where_c_fails(module: Any) -> Iterator[None]:
    """Users' own Ops may hold C for NumPy 1, and `BatchedDot` does not link without a BLAS."""
    yield
    from aesara.link.c import cmodule

    make_c_thunk = module.COp.make_c_thunk

    def tried(op: Any, *args: Any, **options: Any) -> Any:
        try:
            return make_c_thunk(op, *args, **options)
        except (cmodule.CompileError, ImportError) as error:
            if isinstance(op, (module._NoPythonCOp, module._NoPythonExternalCOp)):
                raise
            raise NotImplementedError(str(error)) from error

    def quiet_print(*parts: Any, **options: Any) -> None:
        if options or "You can find the C code" not in str(parts):
            print(*parts, **options)

    module.COp.make_c_thunk, cmodule.print = tried, quiet_print


@patch("tensor.random.op")
def _constant_shapes_are_static(module: Any) -> Iterator[None]:
    """Aesara rewrites even a constant shape, for half the time of making a random variable."""
    yield
    infer = module.infer_static_shape

    def quickly(shape: Any) -> Any:
        return (None, tuple(shape.data.tolist())) if hasattr(shape, "data") else infer(shape)

    module.infer_static_shape = quickly


@patch("link.utils")
def _others_excepthook(module: Any) -> Iterator[None]:
    hook = sys.excepthook
    yield
    if hook is not sys.__excepthook__:
        sys.excepthook = hook


def _drop_speed_notices(record: logging.LogRecord) -> bool:
    notices = ("NumPy C-API based implementation", "g++ not detected")
    return not any(notice in record.getMessage() for notice in notices)


@contextmanager
def _without_collection() -> Iterator[None]:
    """What an import creates lives on, so searching it for garbage only wastes time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            # Together these move every object to the oldest generation, without visiting it.
            gc.freeze()
            gc.unfreeze()
        if enabled:
            gc.enable()


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Unlike ``catch_warnings``, this keeps the filters that SciPy adds meanwhile."""
    warnings.filterwarnings("ignore", module=r"(.*\W)?ae(sara|ppl)\b")
    ours = warnings.filters[0]
    try:
        yield
    finally:
        warnings.filters.remove(ours)  # type: ignore[attr-defined]


def import_aesara() -> None:
    """Import Aesara and aeppl quietly."""
    if _NUMPY_2:
        importlib.import_module("aeppl_sigma.backend.numpy2")
    for name in ("aesara.tensor.blas", "aesara.configdefaults"):
        logging.getLogger(name).addFilter(_drop_speed_notices)
    with _without_warnings(), _without_collection():
        importlib.import_module("aesara.tensor")
        importlib.import_module("aeppl")
    # Reading this checks the cache, which must come before anything asks for the compiler.
    sys.modules["aesara"].config.compiledir  # noqa: B018
