"""Importing the packages that only some views need."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """The module, or an `ImportError` that says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f'This needs {package}. Run `pip install ".[{extra}]"` in a clone of aeppl_sigma, '
            f"or `pip install {package}`.",
            name=package,
        ) from error
