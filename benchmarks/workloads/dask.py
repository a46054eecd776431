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

FILE_ROWS, MOST_ALONE = 125_000, 2_500_000
ROWS, SMALL_ROWS = (250_000, 1_000_000, 2_500_000, 10_000_000), (1_000_000,)
TRUTH = np.linspace(-1, 1, 12)
COLUMNS = [f"x{i}" for i in range(len(TRUTH))]
MEMORY, AIM = 800e6, 1.6
"""The cap of each worker in bytes, and how many times quicker two should be than one."""


def _write(folder, rows):
    import pandas as pd

    for number, start in enumerate(range(0, rows, FILE_ROWS)):
        rng = np.random.default_rng(number)
        design = rng.normal(size=(min(FILE_ROWS, rows - start), len(TRUTH)))
        frame = pd.DataFrame(design, columns=COLUMNS)
        frame["y"] = rng.logistic(size=len(design)) < design @ TRUTH
        frame.to_parquet(folder / f"{number:04}.parquet", compression=None, use_dictionary=False)


def _files(folder, rows):
    return sorted(map(str, folder.iterdir()))[: -(-rows // FILE_ROWS)]


def _fit(files, client=None, tolerance=0.03):
    """The seconds, and the marginal of the coefficients."""
    import aeppl_sigma as sg

    import aesara.tensor as at
    import dask.dataframe as dd
    import pandas as pd

    start, srng, x = time.perf_counter(), at.random.RandomStream(0), at.dmatrix("x")
    beta = srng.normal(0, 2.5, size=len(TRUTH))
    y = srng.bernoulli(at.sigmoid(x @ beta))
    frame = (dd if client else pd).read_parquet(files)
    data = {"realized": {y: frame["y"].values}, "inputs": {x: frame[COLUMNS].values}}
    found = sg.infer(**data, method=sg.Auto(tolerance), client=client, seed=0, progress=False)[beta]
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
        _fit(_files(folder, 2 * FILE_ROWS), client, tolerance=0.3)
        for rows in sizes:
            before = psutil.net_io_counters().bytes_sent
            seconds, found = _fit(_files(folder, rows), client)
            sent = psutil.net_io_counters().bytes_sent - before
            yield seconds, found, sent, max(client.run(_peak_memory).values())


def _peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def report(options):
    if not all(map(importlib.util.find_spec, ("distributed", "pyarrow"))):
        raise Unavailable("it needs the extra `dask`, and pyarrow")
    sizes, agreed = SMALL_ROWS if "small" in options.matches else ROWS, True
    with tempfile.TemporaryDirectory() as name:
        _write(folder := Path(name), sizes[-1])
        two = list(_on_workers(2, folder, sizes))
        ((one, same, _, _),) = _on_workers(1, folder, sizes[-1:])
        show_header("Rows", "Data", "One machine", "Two workers", "Bytes sent", "A worker's peak")
        _fit(_files(folder, 1), tolerance=0.3)
        for rows, (seconds, found, sent, peak) in zip(sizes, two):
            alone = ""
            if rows <= MOST_ALONE:
                taken, other = _fit(_files(folder, rows))
                is_near = abs(found.mean - other.mean) < 4 * np.hypot(found.mcse, other.mcse)
                alone, agreed = duration(taken), agreed and is_near.all()
            sizes_in_mb = (f"{x / 1e6:.3g} MB" for x in (8 * rows * len(TRUTH), sent, peak))
            data, *rest = sizes_in_mb
            show(f"{rows:,}", data, alone, duration(seconds), *rest)
    agreed = agreed and np.array_equal(same.mean, found.mean)
    agreed = agreed and (abs(found.mean - TRUTH) < 5 * found.sd).all()
    print(
        f"\nOn {rows:,} rows, with a cap of {MEMORY / 1e6:g} MB for each worker, one takes "
        f"{duration(one)}: {one / seconds:.2f} times as long as two (aim {AIM})."
        + ("" if agreed else " ANSWERS DIFFER.")
    )
    return bool(agreed)
