"""Logistic regression on Parquet files that exceed the workers' memory, and beside one machine.

Each worker is a process with one thread. A time is that of one `infer`, from the files to the
posterior, on workers that have fitted a small model before. The bytes sent are those of all the
machine's sockets. `-k small` makes a quick trial.
"""

import importlib.util
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import Unavailable
from benchmarks.output import duration, show, show_header

ROWS, SMALL_ROWS = (10**4, 10**5, 10**6, 10**7), (10**4, 10**5)
FILE_ROWS, MOST_ALONE = 125_000, 10**6
TRUTH = np.linspace(-1, 1, 12)
COLUMNS = [f"x{i}" for i in range(len(TRUTH))]
MEMORY, AIM = 750e6, 1.6
"""The cap of each worker in bytes, and how many times quicker two should be than one."""


def _write(folder, rows):
    import pandas as pd

    size = min(FILE_ROWS, rows // 8)
    folder.mkdir()
    for number in range(rows // size):
        rng = np.random.default_rng(number)
        design = rng.normal(size=(size, len(TRUTH)))
        frame = pd.DataFrame(design, columns=COLUMNS)
        frame["y"] = rng.logistic(size=len(design)) < design @ TRUTH
        frame.to_parquet(folder / f"{number:04}.parquet", compression=None, use_dictionary=False)


def _fit(folder, client=None):
    """The seconds, and the marginal of the coefficients."""
    import aeppl_sigma as sg

    import aesara.tensor as at
    import dask.dataframe as dd
    import pandas as pd

    start, srng, x = time.perf_counter(), at.random.RandomStream(0), at.dmatrix("x")
    beta = srng.normal(0, 2.5, size=len(TRUTH))
    y = srng.bernoulli(at.sigmoid(x @ beta))
    frame = (dd if client else pd).read_parquet(folder)
    data = {"realized": {y: frame["y"].values}, "inputs": {x: frame[COLUMNS].values}}
    found = sg.infer(**data, client=client, seed=0, progress=False)[beta]
    return time.perf_counter() - start, found


def _on_workers(count, folder, sizes):
    """For each size: the seconds, the marginal, the bytes sent, and the workers' peak memory."""
    import psutil
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": MEMORY}
    with (
        LocalCluster(n_workers=count, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        _fit(folder / str(ROWS[0]), client)
        for rows in sizes:
            before = psutil.net_io_counters().bytes_sent
            seconds, found = _fit(folder / str(rows), client)
            sent = psutil.net_io_counters().bytes_sent - before
            yield seconds, found, sent, max(client.run(_peak_memory).values())


def _peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def report(options):
    if not all(map(importlib.util.find_spec, ("distributed", "pyarrow"))):
        raise Unavailable("it needs the extra `dask`, and pyarrow")
    sizes, agreed = SMALL_ROWS if "small" in options.matches else ROWS, True
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for rows in sizes:
            _write(folder / str(rows), rows)
        two = list(_on_workers(2, folder, sizes))
        ((one, same, _, _),) = _on_workers(1, folder, sizes[-1:])
        show_header(
            "Rows (chunks)", "Data", "One machine", "Two workers", "Bytes sent", "A worker's peak"
        )
        _fit(folder / str(ROWS[0]))
        for rows, (seconds, found, sent, peak) in zip(sizes, two):
            alone = ""
            if rows <= MOST_ALONE:
                taken, other = _fit(folder / str(rows))
                is_near = abs(found.mean - other.mean) < 4 * np.hypot(found.mcse, other.mcse)
                alone, agreed = duration(taken), agreed and is_near.all()
            data, *rest = (f"{x / 1e6:.3g} MB" for x in (8 * rows * len(TRUTH), sent, peak))
            show(f"{rows:,} ({max(rows // FILE_ROWS, 8)})", data, alone, duration(seconds), *rest)
    agreed = agreed and np.array_equal(same.mean, found.mean)
    agreed = agreed and (abs(found.mean - TRUTH) < 5 * found.sd).all()
    print(
        f"\nOn {rows:,} rows, with a cap of {MEMORY / 1e6:g} MB for each worker, one takes "
        f"{duration(one)}: {one / seconds:.2f} times as long as two (aim {AIM})."
        + ("" if agreed else " ANSWERS DIFFER.")
    )
    return bool(agreed)
