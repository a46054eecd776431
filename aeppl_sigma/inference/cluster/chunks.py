"""Dask arrays with the same chunks of rows, and passes over those on their workers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from aeppl_sigma.backend.progress import Progress
from aeppl_sigma.backend.walks import postorder
from aeppl_sigma.errors import ModelError
from aeppl_sigma.inference.problem.inputs import as_mapping
from aeppl_sigma.inference.sharing import Workers

import numpy as np

_OWN_TASKS = 32
"""A chunk that takes no more tasks than these, such as reading a file, is made where it is used."""


def is_chunked(value: Any) -> bool:
    """Whether `value` is a Dask array, Series or DataFrame."""
    return hasattr(value, "__dask_graph__") and hasattr(value, "npartitions")


def as_arrays(given: Any, argument: str) -> dict[Any, Any]:
    """A mapping, with Dask's Series and DataFrames as its arrays."""
    pairs = as_mapping(given, argument).items()
    return {key: x.to_dask_array() if hasattr(x, "to_dask_array") else x for key, x in pairs}


def with_lengths(arrays: Sequence[Any], client: Any) -> list[Any]:
    """Dask arrays of known shape, with all the chunks of rows that the largest of `arrays` has."""
    if not all(x.ndim and x.dtype.kind in "biufO" for x in arrays):
        raise ModelError("A Dask array must hold numbers, with a leading axis of rows.")
    with client.as_current():
        arrays = [x.copy().compute_chunk_sizes() if np.isnan(x.size) else x for x in arrays]
    if len(lengths := {len(x) for x in arrays}) > 1 or min(lengths) < 2:
        raise ModelError(
            f"The Dask arrays must all have the same rows, at least 2, but have {sorted(lengths)}. "
            "Give any other data as NumPy arrays."
        )
    rows = max(arrays, key=lambda x: (x.numblocks[0], x.nbytes)).chunks[0]
    return [x.rechunk((rows, *x.shape[1:])) for x in arrays]


class Chunks:
    """`arrays` of equal length: Dask's, from `with_lengths`, and NumPy's. A pickle leaves them out.

    Attributes
    ----------
    lengths
        Those of the chunks that have rows.
    """

    def __init__(self, arrays: Sequence[Any], client: Any) -> None:
        import dask
        import dask.array as da

        rows = next(filter(is_chunked, arrays)).chunks[0]
        cut = partial(da.from_array, name=False)
        arrays = [x if is_chunked(x) else cut(x, (rows, *x.shape[1:])) for x in arrays]
        self._arrays = arrays = dask.optimize(*arrays)
        self._keys = [
            [(x.name, i, *[0] * (x.ndim - 1)) for x in arrays]
            for i in np.flatnonzero(rows).tolist()
        ]
        self.lengths, self._workers = [n for n in rows if n], Workers(client)
        self._tasks: list[Any] = []
        self._sums: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return {"lengths": self.lengths, "_workers": None}

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Passes within this block share what they need on the cluster. Then it is all freed."""
        if self._workers is None or self._workers.client.status != "running":
            raise ModelError("This takes another pass over the chunks, but their client is gone.")
        if self._tasks:
            yield
            return
        from dask.core import get_dependencies
        from dask.task_spec import Task

        graph = {key: x for array in self._arrays for key, x in array.__dask_graph__().items()}

        def needs(key: Any) -> Any:
            return sorted(get_dependencies(graph, key), key=str) if is_task(key) else ()

        def is_task(key: Any) -> bool:
            own = graph.get(key)
            return isinstance(own, (Task, tuple)) or getattr(own, "target", key) != key

        # The columns of a chunk then meet on one worker without travelling. The rest is kept.
        parts = []
        for keys in self._keys:
            reached = postorder(keys, needs)
            own = {key: graph[key] for key in reached if is_task(key)}
            is_short = len(reached) <= _OWN_TASKS
            parts.append((own, [x for x in reached if x not in own]) if is_short else ({}, keys))
        kept = list(dict.fromkeys(key for _, keys in parts for key in keys))
        needed = {key: graph[key] for key in postorder(kept, needs) if key in graph}
        futures = dict(
            zip(kept, self._workers.client.get(needed, kept, sync=False) if kept else ())
        )
        for (own, given), keys in zip(parts, self._keys):
            self._tasks.append((partial(_load, own, keys, given), *map(futures.get, given)))
        try:
            yield
        finally:
            self._tasks = []
            self._workers.release()
            for future in futures.values():
                future.release()

    def map(self, function: Callable, common: Any, each: Any = None, **options: Any) -> list[Any]:
        """``function(common, columns, number, **options)`` for each chunk, in their order."""
        with self.opened(), Progress("chunks"):
            tasks = (
                (partial(_arguments, load, function, number, options), *futures)
                for number, (load, *futures) in enumerate(self._tasks)
            )
            found, sums = zip(*self._workers.map(_on_chunk, [common], tasks))
        self._sums = self._sums or list(sums)
        if list(sums) != self._sums:
            raise ModelError(
                "The Dask arrays gave other values than in the first pass over them. Their files "
                "have changed, or their tasks are random: `persist` them before the fit."
            )
        return list(found)


def _load(graph: Any, keys: Any, given: Any, *values: Any) -> Any:
    from dask.core import get
    from dask.task_spec import DataNode

    return get(graph | {key: DataNode(key, x) for key, x in zip(given, values)}, keys)


def _arguments(load: Callable, function: Any, number: int, options: Any, *values: Any) -> Any:
    return partial(function, number=number, **options), load(*values)


def _on_chunk(common: Any, function: Callable, columns: Any) -> tuple[Any, Any]:
    arrays = [np.ma.getdata(x) for x in columns]
    sums = [int(x.view(f"u{x.itemsize}").sum()) for x in arrays if x.dtype != object]
    return function(common, columns), sums
