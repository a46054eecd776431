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

_OWN_TASKS, _OWN_BYTES = 32, 1 << 15
"""A chunk that takes no more tasks than these, such as reading a file, is made where it is used.

But tasks of more bytes than these, and than it has rows, are taken to hold it, and are run once.
"""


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
        self._numbers = np.flatnonzero(rows).tolist()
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
        self._tasks, kept = self._loaders()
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

    def _loaders(self) -> tuple[list[Any], list[Any]]:
        """For each chunk, a function that gives its columns, with its futures; and the new futures.

        The columns are made in one task, and so never travel. What that cannot make is kept.
        """
        import cloudpickle
        from dask.core import get_dependencies, istask

        held = {future.key: future for future in self._futures}
        graph = {k: x for own in self._arrays for k, x in own.__dask_graph__().items()} | held

        def needs(key: Any) -> Any:
            return () if key in held else sorted(get_dependencies(graph, key), key=str)

        parts = []
        for number, length in zip(self._numbers, self.lengths):
            keys = [(x.name, number, *[0] * (x.ndim - 1)) for x in self._arrays]
            reached = postorder(keys, needs)
            own = {k: graph[k] for k in reached if k not in held and (istask(graph[k]) or needs(k))}
            if len(reached) > _OWN_TASKS or len(cloudpickle.dumps(own)) > max(_OWN_BYTES, length):
                own, reached = {}, keys
            parts.append((own, keys, [key for key in reached if key not in own]))
        new = list(dict.fromkeys(key for *_, given in parts for key in given if key not in held))
        needed = {key: graph[key] for key in postorder(new, needs)}
        kept = self._workers.client.get(needed, new, sync=False) if new else []
        held |= zip(new, kept)
        return [(partial(_load, *part), *map(held.get, part[-1])) for part in parts], kept


def _load(graph: Any, keys: Any, given: Any, *values: Any) -> Any:
    from dask.core import get, literal

    return get(graph | {key: (literal(x),) for key, x in zip(given, values)}, keys)


def _arguments(load: Callable, function: Any, number: int, options: Any, *values: Any) -> Any:
    return partial(function, number=number, **options), load(*values)


def _on_chunk(common: Any, function: Callable, columns: Any) -> tuple[Any, Any]:
    arrays = [np.ma.getdata(x) for x in columns]
    sums = [int(x.view(f"u{x.itemsize}").sum()) for x in arrays if x.dtype != object]
    return function(common, columns), sums
