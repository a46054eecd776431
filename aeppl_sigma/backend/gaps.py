"""Finds the missing entries that `np.asarray` would hide."""

import sys
from typing import Any

from aeppl_sigma.errors import ModelError

import numpy as np


def parts_of(value: Any) -> list[Any]:
    """What nested lists hold besides Python's own numbers. Anything else is its only part."""
    level, parts, plain = [value], [], {float, int, bool}
    while not set(map(type, level)) <= plain:
        parts += [x for x in level if not isinstance(x, (list, tuple)) and type(x) not in plain]
        level = [item for x in level if isinstance(x, (list, tuple)) for item in x]
    return parts


def is_gap(item: Any) -> bool:
    """Whether one entry is None, ``pd.NA`` or masked."""
    missing = getattr(sys.modules.get("pandas"), "NA", None)
    return item is None or item is missing or item is np.ma.masked


def has_gaps(value: Any) -> bool:
    """Whether any entry of a number, an array or nested lists is None, ``pd.NA`` or masked."""
    if type(value) is np.ndarray:
        return value.dtype.kind == "O" and any(map(is_gap, value.flat))
    return any(np.ma.is_masked(part) or has_gaps(_entries(part)) for part in parts_of(value))


def _entries(value: Any) -> np.ndarray:
    # pandas would turn the gaps of its nullable dtypes into NaN.
    nullable = hasattr(getattr(value, "dtype", None), "na_value")
    return np.asarray(value, object if nullable else None)


def require_no_gaps(name: Any, value: Any) -> None:
    """Raise `ModelError` if the `value` of the input `name` has gaps."""
    if has_gaps(value):
        raise ModelError(
            f"The value of {name} has missing entries, but only data in `realized` can be missing. "
            "Fill them in, drop their rows, or make it a random variable and observe that."
        )
