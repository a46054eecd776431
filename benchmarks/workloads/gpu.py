"""Large work on a CUDA device, beside our C path, hand-written JAX, PyTorch and NumPyro."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec

import numpy as np

from benchmarks.gallery import literature, posteriordb
from benchmarks.gallery.entry import NUMPYRO, Entry, errors
from benchmarks.harness import Unavailable, measure
from benchmarks.output import duration, show, show_header
from benchmarks.peers import Worker
from benchmarks.workloads import _on_device as own
from benchmarks.workloads import lattice, loopy, regressions

COLUMNS = ("Case", "First", "Warm", "Our C path", "Peers", "C path / ours", "Fastest peer / ours")

BUDGET = 480
"""The seconds for all rows. A contender that would spend more than `allowance` is given up on."""

SLOW_MODELS = ("disease_map", "horseshoe", "neural_network", "splines", "mixture5", "butterflies")
"""The models of the gallery that take our C path over a second."""

SMALL_MODELS = {"disease_map": ("Auto", 0.06, 24), "horseshoe": ("Sampler", 0.03, 1)}
"""With a method, a tolerance and a size: for Gaussian messages, and the chains of the other five.

More Gaussian draws would take batches of a second length, and so more programs to compile.
"""

CHAINS = 16
"""NumPyro's vectorised chains."""

# Or the first process would take most of the memory, which the others need too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _close(ours, theirs):
    return all(np.allclose(a, b, 1e-6, 1e-6) for a, b in zip(ours, theirs, strict=True))


@dataclass(frozen=True)
class Row:
    """Contenders that take the seconds to spend, and give an answer, a first and a warm time.

    Ours takes a device too. Each runs in another process, so that a crash costs only its cell.
    No earlier row may use the seconds of its `reserve`, which are mostly for compiling ours.
    """

    label: str
    ours: Callable
    peers: Mapping[str, Callable] = field(default_factory=dict)
    agree: Callable = _close
    reserve: float = 6


def _timed(contender, problem, seconds, *device):
    problem, began = problem(), time.perf_counter()
    run = contender(*device, problem)
    run(1)
    first = time.perf_counter() - began
    answer, warm = measure(lambda _: run, None, seconds)
    # Some ten thousand numbers of each array are enough to compare.
    return [x.ravel()[:: 1 + x.size // 10_007] for x in answer], first, warm


def _row(label, problem, ours, by_hand=None, torch=None):
    peers = {"JAX": by_hand, "torch.compile": find_spec("torch") and torch}
    peers = {name: partial(_timed, peer, problem) for name, peer in peers.items() if peer}
    return Row(label, partial(_timed, ours, problem), peers)


def _fitted(entry, seconds, device):
    from benchmarks.gallery import with_aesara

    fit = with_aesara.fit(entry, seconds, device)
    return fit.answers[0], fit.first, fit.warm


def _sampled(entry, seconds):
    from benchmarks.gallery import with_numpyro

    began = time.perf_counter()
    run = with_numpyro.sampler(entry, CHAINS)(0)
    return run.moments, time.perf_counter() - began, run.seconds


def _model_row(entry):
    peers = {NUMPYRO: partial(_sampled, entry)} if find_spec("numpyro") else {}
    # Both sides have errors of their own, and NUTS has few effective draws for some entries.
    agree = lambda *x: max(errors(*x)) < 0.35  # noqa: E731
    reserve = 90 if entry.name == "disease_map" else 30  # each of its stages has a sparse solver
    return Row(entry.name, partial(_fitted, entry), peers, agree, reserve)


def rows(small=False):
    """Every row, or with `small` one of each kind at a size that a CPU runs at once."""

    def sizes(tiny, *large):
        return [tiny] if small else large

    normal = [("normal", size) for size in (1024, 4096, 16384)]
    for family, size in sizes(("Student-t", 40), *normal, ("Student-t", 16384)):
        ways = (partial(x, family) for x in (own.our_lattice, own.jax_lattice, own.torch_lattice))
        yield _row(f"{family} lattice, K = {size:,}", partial(lattice.problem, size), *ways)
    for size in sizes((3, 20, 2), (8, 20_000, 1), (64, 1000, 1000), (512, 2000, 1)):
        label = "HMM and gradient, {:,} states x {:,} steps x {:,} sequences".format(*size)
        yield _row(label, partial(own.hmm_problem, *size), own.our_hmm, own.jax_hmm)
    for side, states in sizes((4, 3), (1000, 2), (256, 16)):
        label = f"{loopy.SWEEPS} loopy sweeps, {side:,} x {side:,}, {states} states"
        yield _row(label, partial(loopy.grid, side, states, True), own.our_grid, own.jax_grid)
    for size in sizes(("asia", 20), ("alarm", 200_000), ("barley", 200)):
        label = "{}, {:,} rows".format(*size)
        yield _row(label, partial(own.network_problem, *size), own.our_network)
    for size in sizes((40, 2), (20_000, 1), (500, 5000)):
        label = "Kalman smoother, {:,} steps x {:,} series".format(*size)
        yield _row(label, partial(own.kalman_problem, *size), own.our_kalman, own.jax_kalman)
    for count in sizes(500, 2_000_000):
        model = partial(regressions.logistic, rows=count)
        yield _model_row(Entry(f"logistic, {count:,} rows", model, NUMPYRO, False, shortening=4))
    gallery = posteriordb.ENTRIES | literature.ENTRIES
    yield from (_model_row(gallery[name]) for name in SLOW_MODELS if not small)
    for name, (method, tolerance, size) in SMALL_MODELS.items() if small else ():
        model, options = partial(gallery[name].model, size=size), {"tolerance": tolerance}
        yield _model_row(replace(gallery[name], model=model, method=method, options=options))


def compare(row, call, device, seconds, with_peers=True):
    """Prints the row, and gives whether ours answered and all answers agreed.

    ``call(side, function, *arguments)`` runs a contender of "ours" or of the "peers".
    """
    try:
        answer, first, warm = call("ours", row.ours, seconds, device)
    except Unavailable as reason:
        show(row.label, f"NO ANSWER ({str(reason)[:100]})", *[""] * (len(COLUMNS) - 2))
        return False
    others = {"": ("ours", row.ours, seconds, "cpu")}
    others |= {name: ("peers", peer, seconds) for name, peer in row.peers.items() if with_peers}
    notes, times = {}, {}
    for name, contender in others.items():
        try:
            theirs, their_first, taken = call(*contender)
        except Unavailable as reason:
            notes[name] = f"failed ({str(reason)[:80]})"
            continue
        notes[name] = "ANSWERS DIFFER"
        if row.agree(answer, theirs):
            notes[name], times[name] = f"{duration(taken)} (first {duration(their_first)})", taken
    ratios = times.pop("", None), min(times.values(), default=None)
    peers = "; ".join(f"{name}: {note}" for name, note in notes.items() if name)
    cells = (f"{taken / warm:.1f}" if taken else "" for taken in ratios)
    show(row.label, duration(first), duration(warm), notes[""], peers, *cells)
    return "ANSWERS DIFFER" not in notes.values()


def allowance(left, rows, is_judged):
    """Of the seconds `left`, those for a contender in the first of `rows`. Ours `is_judged`."""
    spare, share = left - sum(row.reserve for row in rows[1:]), 1.5 * left / len(rows)
    return min(spare, max(share, 3 * rows[0].reserve * is_judged))


def _card():
    import jax

    return f"{jax.devices('cuda')[0].device_kind}, with JAX {jax.__version__}"


def report(options):
    chosen = [row for row in rows() if options.selects(row.label)]
    end, agreed = time.perf_counter() + BUDGET, []
    with closing(Worker()) as ours, closing(Worker()) as peers:
        try:
            cards = [worker.call(_card, limit=60) for worker in (ours, peers)]
        except Unavailable:
            raise Unavailable("JAX is missing, or finds no CUDA device") from None

        def call(side, *arguments):
            limit = allowance(end - time.perf_counter(), chosen[len(agreed) :], "cuda" in arguments)
            if limit < 1:
                raise Unavailable("no time left")
            return (ours if side == "ours" else peers).call(*arguments, limit=int(limit))

        print(f"On one {cards[0]}.\n")
        show_header(*COLUMNS)
        for row in chosen:
            agreed.append(compare(row, call, "cuda", options.seconds / 4, options.peers))
    return all(agreed)
