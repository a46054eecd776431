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

SIZES = (10**4, 8), (10**5, 8), (3 * 10**5, 8), (10**6, 80), (10**7, 80)
"""Rows and files. The first few are also fitted on one machine."""
ALONE, SMALL = 3, 2
NEAR = 0.12
"""By how many sds two fits may differ: four times the default tolerance."""
TRUTH = np.linspace(-1, 1, 12)
COLUMNS = [f"x{i}" for i in range(len(TRUTH))]
MEMORY, AIM = 750e6, 1.6
"""The cap of each worker in bytes, and how many times quicker two should be than one."""


def _write(folder, rows, files):
    import pandas as pd

    folder.mkdir()
    for number in range(files):
        rng = np.random.default_rng(number)
        design = rng.normal(size=(rows // files, len(TRUTH)))
        frame = pd.DataFrame(design, columns=COLUMNS)
        frame["y"] = rng.logistic(size=len(design)) < design @ TRUTH
        frame.to_parquet(folder / f"{number:04}.parquet", compression=None, use_dictionary=False)
    return folder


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


def _on_workers(count, first, folders):
    """For each folder: the seconds, the marginal, the bytes sent, and the workers' peak memory."""
    import psutil
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": MEMORY}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=count, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        _fit(first, client)
        for folder in folders:
            before = psutil.net_io_counters().bytes_sent
            seconds, found = _fit(folder, client)
            sent = psutil.net_io_counters().bytes_sent - before
            yield seconds, found, sent, max(client.run(_peak_memory).values())


def _peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def report(options):
    if not all(map(importlib.util.find_spec, ("distributed", "pyarrow"))):
        raise Unavailable("it needs the extra `dask`, and pyarrow")
    sizes, agreed = SIZES[:SMALL] if "small" in options.matches else SIZES, True
    with tempfile.TemporaryDirectory() as name:
        folders = [_write(Path(name) / str(i), *size) for i, size in enumerate(sizes)]
        two = list(_on_workers(2, folders[0], folders))
        ((one, same, _, _),) = _on_workers(1, folders[0], folders[-1:])
        show_header(
            "Rows (chunks)", "Data", "One machine", "Two workers", "Bytes sent", "A worker's peak"
        )
        _fit(folders[0])
        for (rows, files), folder, (seconds, found, sent, peak) in zip(sizes, folders, two):
            alone = ""
            if folder in folders[:ALONE]:
                taken, other = _fit(folder)
                is_near = abs(found.mean - other.mean) < NEAR * found.sd
                alone, agreed = duration(taken), agreed and is_near.all()
            data, *rest = (f"{x / 1e6:.3g} MB" for x in (8 * rows * len(TRUTH), sent, peak))
            show(f"{rows:,} ({files})", data, alone, duration(seconds), *rest)
    agreed = agreed and np.array_equal(same.mean, found.mean)
    agreed = agreed and (abs(found.mean - TRUTH) < 5 * found.sd).all()
    print(
        f"\nOn {rows:,} rows, with a cap of {MEMORY / 1e6:g} MB for each worker, one takes "
        f"{duration(one)}: {one / seconds:.2f} times as long as two (aim {AIM})."
        + ("" if agreed else " ANSWERS DIFFER.")
    )
    return bool(agreed)
