"""An array for xarray that is computed when it is first read."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from aeppl_sigma.backend.progress import Progress

import numpy as np
from xarray.core.indexing import NumpyIndexingAdapter


class DeferredArray(NumpyIndexingAdapter):
    """The values that `compute` gives. Its slices, copies and pickles are NumPy's arrays."""

    shape: Any = None  # the base class would read these two off the values
    dtype: Any = None

    def __init__(self, compute: Callable[[], Any], shape: Any, dtype: Any, progress: bool) -> None:
        self._compute, self.shape, self.dtype, self._progress = compute, shape, dtype, progress

    @cached_property
    def array(self) -> np.ndarray:  # type: ignore[override]
        with Progress("to_arviz", enabled=self._progress):
            values = np.asarray(self._compute(), self.dtype).reshape(self.shape)
        self._compute = lambda: values  # which lets go of the posterior
        return values

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.array,)
