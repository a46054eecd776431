"""Loops that are written once, and run step by step on NumPy or within a stage on a device.

Such code uses `xp` and `arrays`, and branches on values only by `repeat`, `when`, `choose` and
`require`. Under `Host.run_on` it may assign to the attributes that its objects list as `moving`.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

from aeppl_sigma.backend.progress import Progress
from aeppl_sigma.inference.caches import Memo
from aeppl_sigma.ops import compile_graph
from aeppl_sigma.ops.arrays import NUMPY

import numpy as np

TRACE: ContextVar[Any] = ContextVar("trace", default=None)
"""The `Trace` of the stage that is being recorded, if one is."""


class _Current:
    """Stands for an object on the host, and for its namesake in a `Trace` during one."""

    def __init__(self, name: str, host: Any) -> None:
        self.__name, self.__host = name, host

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(TRACE.get(), self.__name, self.__host), name)


xp: Any = _Current("xp", np)
arrays: Any = _Current("arrays", NUMPY)


def repeat(step: Callable[..., Any], *state: Any, start: Any = True) -> Sequence[Any]:
    """The last `state`, where `step` gives whether to go on and then the next state.

    A part that `step` does not read may begin as None. Without `start` no step is taken.
    """
    if trace := TRACE.get():
        return trace.repeat(step, state, start)
    while start:
        start, *state = step(*state)  # type: ignore[assignment]
    return state


def when(condition: Any, action: Callable[[], Any], otherwise: Any = None) -> Any:
    """The result of `action`, which runs only on this `condition`."""
    if trace := TRACE.get():
        return trace.when(condition, action, otherwise)
    return action() if condition else otherwise


def choose(condition: Any, first: Any, second: Any) -> Any:
    """One of two arrays, or of two like nests of them."""
    if TRACE.get():
        return mapped(lambda x, y: xp.where(condition, x, y), first, second)
    return first if condition else second


def require(holds: Any, error: Exception) -> None:
    """Raise `error` unless this `holds`. A device leaves its loops first."""
    if trace := TRACE.get():
        trace.require(holds, error)
    elif not holds:
        raise error


def advance(progress: Progress, **figures: Any) -> None:
    """Count a step. A device does not report, so its bar shows the time alone."""
    if not TRACE.get():
        progress.advance(**figures)


def mapped(function: Callable[..., Any], *nests: Any) -> Any:
    """`function` of the arrays at each place in like `nests` of lists and tuples."""
    if not isinstance(nests[0], (list, tuple)):
        return function(*nests)
    return getattr(nests[0], "_make", type(nests[0]))(
        mapped(function, *parts) for parts in zip(*nests)
    )


class Compiled:
    """A graph as a function of arrays, on the host and within a stage.

    With a `dtype` it converts its arguments, and gives results of that type. Unless it `raises`, a
    check that fails within a stage makes them NaN.
    """

    def __init__(
        self, inputs: Sequence[Any], outputs: Sequence[Any], dtype: Any = None, raises: bool = True
    ) -> None:
        self.inputs, self.outputs, self._dtype, self._raises = inputs, outputs, dtype, raises
        self._forms = Memo()

    def __call__(self, *values: Any) -> list[Any]:
        trace = TRACE.get()
        compile = partial(trace.compile, raises=self._raises) if trace else compile_graph
        function = self._forms(bool(trace), lambda: compile(self.inputs, self.outputs))
        if self._dtype is None:
            return function(*values)
        found = function(*(xp.asarray(x, v.dtype) for x, v in zip(values, self.inputs)))
        return [xp.asarray(x, self._dtype) for x in found]


class Sparse:
    """A SciPy `matrix` that multiplies arrays on a device too."""

    def __init__(self, matrix: Any) -> None:
        self.matrix = matrix

    @cached_property
    def T(self) -> "Sparse":
        return Sparse(self.matrix.T)

    @cached_property
    def _entries(self) -> Any:
        is_dense = 4 * self.matrix.nnz > np.prod(self.matrix.shape) > 1e4
        return self.matrix.toarray() if is_dense else self.matrix.tocoo()

    def __matmul__(self, x: Any) -> Any:
        if not TRACE.get():
            return self.matrix @ x
        if isinstance(own := self._entries, np.ndarray):
            return xp.matmul(own, x)
        return arrays.sum_at(own.shape[0], own.row, (xp.asarray(x)[own.col].T * own.data).T)
