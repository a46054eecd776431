"""Arrays are paired by position, so their pandas or xarray labels must not say otherwise."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from aeppl_sigma.errors import ModelError


class Axis(NamedTuple):
    """An axis of the value of `key`. pandas gives it no `name`; xarray may give no `labels`."""

    key: Any
    name: Any
    labels: Any


def axes_of(key: Any, value: Any) -> list[Axis]:
    """All the axes of a pandas or xarray value, and none of any other."""
    if hasattr(value, "iloc"):
        return [Axis(key, None, labels) for labels in value.axes]
    return [Axis(key, name, value.indexes.get(name)) for name in getattr(value, "dims", ())]


def require_same_order(
    axes: Iterable[Axis], are_paired: Callable[[Any, Any, int], bool] = lambda *_: True
) -> None:
    """Refuse the same labels in two orders, on keys that `are_paired` along axes of that length."""
    for a, b in itertools.combinations([axis for axis in axes if axis.labels is not None], 2):
        if a.key is b.key or len(a.labels) != len(b.labels) or len({a.name, b.name} - {None}) > 1:
            continue
        reordered = not a.labels.equals(b.labels) and Counter(a.labels) == Counter(b.labels)
        if reordered and are_paired(a.key, b.key, len(a.labels)):
            raise ModelError(
                f"The values of {a.key} and {b.key} have the same labels in different orders, but "
                "their entries are paired by position. Put them in one order with `reindex`, or "
                "pass plain arrays if their positions are right."
            )
