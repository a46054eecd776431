"""This machine's rates on all its threads, and from them the least time that work can take."""

from functools import cache
from pathlib import Path

from aeppl_sigma.backend.native import load_kernel

import numpy as np

from benchmarks.harness import Work, measure

EXP, LOG, MULTIPLY_ADD = range(3)


@cache
def seconds_each(kind: int, size: int = 1 << 17) -> float:
    """The time for one operation, on values that are read from an array of this size."""
    kernel = load_kernel(Path(__file__).with_suffix(".cpp"))
    if kernel is None:
        return np.nan
    values = np.linspace(0.5, 2, size)
    passes = (1 << 23) // size if size == 1 << 17 else 1
    _, taken = measure(lambda _: lambda _: [kernel.sweep(kind, values, passes)], None, 0.2)
    return taken / (size * passes)


def floor(work: Work) -> float:
    """Seconds. Bytes are read at the rate for an array of about their size, cached or not."""
    counts = {EXP: work.exps, LOG: work.logs, MULTIPLY_ADD: work.multiply_adds}
    arithmetic = sum(count * seconds_each(kind) for kind, count in counts.items() if count)
    size = 1 << int(np.clip(np.log2(work.bytes / 8 + 1), 17, 25))
    return max(arithmetic, work.bytes / 8 * seconds_each(MULTIPLY_ADD, size))
