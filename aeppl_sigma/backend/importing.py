"""Import Aesara without its BLAS probe, which crashes beside current packaging tools."""

import configparser
import gc
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


def _drop_speed_notices(record: logging.LogRecord) -> bool:
    notices = ("NumPy C-API based implementation", "g++ not detected")
    return not any(notice in record.getMessage() for notice in notices)


def _blas_is_configured() -> bool:
    """Whether the user's ``.aesararc`` names a BLAS, which a flag of ours would override."""
    paths = os.environ.get("AESARARC", "~/.aesararc").split(os.pathsep)
    settings = configparser.RawConfigParser()
    settings.read(map(os.path.expanduser, paths))
    return settings.has_option("blas", "ldflags")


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


def import_aesara() -> None:
    """Import Aesara and aeppl quietly, and leave the environment as it was."""
    for name in ("aesara.tensor.blas", "aesara.configdefaults"):
        logging.getLogger(name).addFilter(_drop_speed_notices)
    if sys.version_info >= (3, 12):
        # Scan's C loop does not compile here. When it cannot be imported, Scan uses its Python one.
        sys.modules.setdefault("aesara.scan.scan_perform_ext", None)  # type: ignore[arg-type]
    flags = os.environ.get("AESARA_FLAGS")
    if "aesara" not in sys.modules and not _blas_is_configured():
        # Later flags win, so a user's own BLAS setting still applies.
        os.environ["AESARA_FLAGS"] = f"blas__ldflags=,{flags or ''}"
    try:
        with warnings.catch_warnings(), _without_collection():
            warnings.simplefilter("ignore")
            importlib.import_module("aesara.tensor")
            importlib.import_module("aeppl")
    finally:
        if flags is None:
            os.environ.pop("AESARA_FLAGS", None)
        else:
            os.environ["AESARA_FLAGS"] = flags
