"""Import Aesara without its BLAS probe, which crashes beside current packaging tools."""

import importlib
import logging
import os
import sys
import warnings


def _drop_speed_notices(record: logging.LogRecord) -> bool:
    notices = ("NumPy C-API based implementation", "g++ not detected")
    return not any(notice in record.getMessage() for notice in notices)


def import_aesara() -> None:
    """Import Aesara and aeppl quietly, and leave the environment as it was."""
    for name in ("aesara.tensor.blas", "aesara.configdefaults"):
        logging.getLogger(name).addFilter(_drop_speed_notices)
    flags = os.environ.get("AESARA_FLAGS")
    if "aesara" not in sys.modules:
        # Later flags win, so a user's own BLAS setting still applies.
        os.environ["AESARA_FLAGS"] = f"blas__ldflags=,{flags or ''}"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            importlib.import_module("aesara.tensor")
            importlib.import_module("aeppl")
    finally:
        if flags is None:
            os.environ.pop("AESARA_FLAGS", None)
        else:
            os.environ["AESARA_FLAGS"] = flags
