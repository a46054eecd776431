"""Import Aesara without its BLAS probe, which crashes beside current packaging tools."""

import importlib
import logging
import os
import sys
import warnings


def _drop_blas_notice(record: logging.LogRecord) -> bool:
    return "NumPy C-API based implementation" not in record.getMessage()


def import_aesara() -> None:
    """Import Aesara and aeppl quietly, and leave the environment as it was."""
    logging.getLogger("aesara.tensor.blas").addFilter(_drop_blas_notice)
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
