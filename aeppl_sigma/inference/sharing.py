"""Runs functions on the workers of a Dask client, and shares out the rows of compiled programs."""

import pickle
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

from aeppl_sigma.errors import ModelError

import numpy as np

PIECES = 16
"""Rows are cut into so many pieces whatever the number of workers, which so changes no result."""

_LEAST_WORK, _MANY_ROWS, _LEAST_OF_MANY = 1e7, 256, 2e5
"""A call goes to the workers from so many cells. One of many rows is rare, and so may be less."""

_CELLS_PER_NUMBER = 16
"""A row must be so much work for each number that travels."""

_current: ContextVar["Workers | None"] = ContextVar("workers", default=None)


class _Parcel:
    """An object that each worker unpacks once. What it caches there never travels."""

    def __init__(self, packed: bytes) -> None:
        self.packed = packed

    @cached_property
    def content(self) -> Any:
        return pickle.loads(self.packed)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Parcel, (self.packed,)


def _run(function: Callable, arguments: Callable, parcels: Any, *values: Any) -> Any:
    return function(*(x.content for x in parcels), *arguments(*values))


class Workers:
    """The workers of `client`. What is sent to them stays there until `release`.

    Attributes
    ----------
    widths
        For each program of `on_rows`, the numbers that it takes and gives for one row.
    """

    def __init__(self, client: Any) -> None:
        self.client, self._sent, self.widths = client, dict[Any, Any](), dict[Any, float]()

    def _send(self, x: Any) -> Any:
        # Unlike scattered data, the result of a task is made again if its worker dies.
        if (key := tuple(map(id, x if isinstance(x, list) else [x]))) not in self._sent:
            import cloudpickle

            self._sent[key] = x, self.client.submit(_Parcel, cloudpickle.dumps(x), pure=False)
        return self._sent[key][1]

    def map(self, function: Callable, common: Sequence[Any], tasks: Iterable[Any]) -> list[Any]:
        """``function(*common, *make(*futures))`` for each ``(make, *futures)`` of `tasks`."""
        futures, name = [], f"{function.__name__.strip('_')}-{uuid.uuid4().hex}"
        try:
            parcels = list(map(self._send, common))
            for i, (make, *more) in enumerate(tasks):
                task = partial(_run, function, make)
                futures.append(self.client.submit(task, parcels, *more, key=(name, i)))
            return self.client.gather(futures)
        except CancelledError as error:
            raise ModelError(
                f"The cluster lost data that it cannot compute again: {error}"
            ) from error
        finally:
            for future in futures:
                future.release()

    def release(self) -> None:
        """Free what was sent."""
        while self._sent:
            self._sent.popitem()[1][1].release()

    @contextmanager
    def sharing(self, device: str) -> Iterator[None]:
        """Within this block `on_rows` uses these workers, unless its loops stay on a `device`."""
        token = _current.set(self if device == "cpu" else None)
        try:
            yield
        finally:
            _current.reset(token)
            self.release()


def fan_out() -> int:
    """For how many pieces a call of `on_rows` should bring rows."""
    return PIECES if _current.get() else 1


def pieces(count: int, cells: float) -> int:
    """Into how many `on_rows` cuts so many rows: a power of two, and 1 if they are little work."""
    least = _LEAST_WORK if count < _MANY_ROWS else _LEAST_OF_MANY
    return min(1 << int(count * cells / least).bit_length(), fan_out())


def on_rows(program: Any, values: Any, rows: Any, rest: Any, cells: float) -> list[Any]:
    """``program(*values, *rows, *rest)``, on the workers if there are some and that pays.

    A row takes so many `cells`. Each result has all the rows, or one.
    """
    count, workers = len(rows[0]), _current.get()
    if not workers or (size := -(-count // pieces(count, cells))) == count:
        return program(*values, *rows, *rest)
    if program not in workers.widths:
        first = [x[:1] for x in rows]
        workers.widths[program] = sum(map(np.size, [*first, *program(*values, *first, *rest)]))
    parts = [[*(x[i : i + size] for x in rows), *rest] for i in range(0, count, size)]
    if cells > _CELLS_PER_NUMBER * workers.widths[program]:
        found = workers.map(_rows, [program, values], ((partial(tuple, x),) for x in parts))
    else:
        found = [_rows(program, values, *x) for x in parts]
    return [
        np.concatenate([np.broadcast_to(x, (len(p[0]), *x.shape[1:])) for x, p in zip(own, parts)])
        for own in zip(*found)
    ]


def _rows(program: Any, values: Any, *arguments: Any) -> list[Any]:
    return program(*values, *arguments)
