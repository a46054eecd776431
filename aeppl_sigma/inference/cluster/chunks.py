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
        from distributed import futures_of

        rows = next(filter(is_chunked, arrays)).chunks[0]
        cut = partial(da.from_array, name=False)
        arrays = [x if is_chunked(x) else cut(x, (rows, *x.shape[1:])) for x in arrays]
        self._futures = futures_of(list(arrays))  # the optimised graphs may only name them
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
        self._tasks, kept = _loaders(self._arrays, self._futures, self._keys, self._workers.client)
        try:
            yield
        finally:
            self._tasks = []
            self._workers.release()
            for future in kept:
                future.release()

    def map(self, function: Callable, common: Any, **options: Any) -> list[Any]:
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


def _loaders(arrays: Any, futures: Any, chunks: Any, client: Any) -> tuple[list[Any], list[Any]]:
    """For the keys of each chunk, a function that gives them and its futures; and any new futures.

    The columns of a chunk are made in one task, and so never travel. What it cannot make is kept.
    """
    from dask.core import get_dependencies, istask

    held = {future.key: future for future in futures}
    graph = {key: x for own in arrays for key, x in own.__dask_graph__().items()} | held

    def needs(key: Any) -> Any:
        return () if key in held else sorted(get_dependencies(graph, key), key=str)

    made = {key: x for key, x in graph.items() if key not in held and (istask(x) or needs(key))}

    parts = []
    for keys in chunks:
        reached = postorder(keys, needs)
        own = {key: made[key] for key in reached if key in made}
        is_short = len(reached) <= _OWN_TASKS
        parts.append((own, [x for x in reached if x not in own]) if is_short else ({}, keys))
    new = list(dict.fromkeys(key for _, keys in parts for key in keys if key not in held))
    needed = {key: graph[key] for key in postorder(new, needs)}
    kept = client.get(needed, new, sync=False) if new else []
    held |= zip(new, kept)
    pairs = zip(parts, chunks)
    return [
        (partial(_load, own, x, given), *map(held.get, given)) for (own, given), x in pairs
    ], kept


def _load(graph: Any, keys: Any, given: Any, *values: Any) -> Any:
    from dask.core import get, literal

    return get(graph | {key: (literal(x),) for key, x in zip(given, values)}, keys)


def _arguments(load: Callable, function: Any, number: int, options: Any, *values: Any) -> Any:
    return partial(function, number=number, **options), load(*values)


def _on_chunk(common: Any, function: Callable, columns: Any) -> tuple[Any, Any]:
    arrays = [np.ma.getdata(x) for x in columns]
    sums = [int(x.view(f"u{x.itemsize}").sum()) for x in arrays if x.dtype != object]
    return function(common, columns), sums
