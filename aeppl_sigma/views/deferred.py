"""An array for xarray that is computed when it is first read."""

from collections.abc import Callable
from typing import Any

from aeppl_sigma.backend.progress import Progress

import numpy as np
from xarray.core.indexing import NumpyIndexingAdapter


class DeferredArray(NumpyIndexingAdapter):
    """What `compute` gives, shaped and typed `like` another. Copies and pickles are NumPy's.

    Threads that read it, or others with the same `lock`, wait for each other.
    """

    shape: Any = None  # the base class would read these two off the values
    dtype: Any = None

    def __init__(self, compute: Callable[[], Any], like: Any, lock: Any, progress: bool) -> None:
        self._values: Any = compute  # its result replaces it, which lets go of the posterior
        self.shape, self.dtype, self._lock, self._progress = like.shape, like.dtype, lock, progress

    @property
    def array(self) -> np.ndarray:  # type: ignore[override]
        if callable(self._values):
            with self._lock, Progress("to_arviz", enabled=self._progress):
                if callable(self._values):
                    self._values = np.asarray(self._values(), self.dtype).reshape(self.shape)
        return self._values

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.array,)
