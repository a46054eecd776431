"""A progress bar that appears only once work has become long."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

DELAY = 2.0
"""Seconds of work before a bar appears."""


@contextmanager
def progress(
    description: str, total: int | None = None, enabled: bool = True
) -> Iterator[Callable[..., None]]:
    """Gives ``advance(steps=1, **figures)``. Short work neither shows a bar nor imports tqdm.

    Examples
    --------
    >>> with progress("sweeps", total=3) as advance:
    ...     for sweep in range(3):
    ...         advance(residual=0.5**sweep)
    """
    start, done = time.monotonic(), 0
    bar: Any = None

    def advance(steps: int = 1, **figures: Any) -> None:
        nonlocal bar, done
        done += steps
        if bar is None and enabled and time.monotonic() - start >= DELAY:
            bar = _new_bar(desc=description, total=total, initial=done, leave=False)
        if bar is not None:
            bar.set_postfix(figures, refresh=False)
            bar.update(done - bar.n)

    try:
        yield advance
    finally:
        if bar is not None:
            bar.close()


def _new_bar(**options: Any) -> Any:
    # tqdm.auto warns in a notebook that has no widgets, and then falls back on text.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from tqdm.auto import tqdm

    return tqdm(**options)
