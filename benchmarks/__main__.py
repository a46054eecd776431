"""Time aeppl_sigma beside its peers, and print a Markdown table for each workload.

The extra "bench" holds the peers. A time is reported only once the answers agree.
"""

import argparse
import importlib
import pkgutil
import statistics
import sys
from functools import partial

from benchmarks import workloads
from benchmarks.floors import floor
from benchmarks.harness import Case, Unavailable, measure
from benchmarks.peers import measure_peer

COLUMNS = ("Case", "Ours", "Floor", "Peers", "Fastest peer / ours", "Aim")


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def show(*cells: str) -> None:
    print("| " + " | ".join(cell.replace("|", "/") for cell in cells) + " |", flush=True)


def run_case(case: Case, seconds: float, with_peers: bool) -> tuple[float | None, bool]:
    """Prints the row. Gives the ratio, if a peer answered, and whether all answers agreed."""
    answer, ours = measure(case.ours, case.problem, seconds)
    notes, times, agreed = [], [], True
    for name, other in {**(case.peers if with_peers else {}), **case.also}.items():
        timer = measure if name in case.also else partial(measure_peer, limit=case.limit)
        try:
            theirs, taken = timer(other, case.problem, seconds)
            case.check(answer, theirs)
        except Unavailable as reason:
            notes.append(f"{name}: failed ({str(reason)[:80]})")
        except AssertionError as difference:
            print(f"{case.label}, {name}: {difference}", file=sys.stderr)
            notes.append(f"{name}: ANSWERS DIFFER")
            agreed = False
        else:
            notes.append(f"{name}: {duration(taken)}")
            times += [taken] * (name in case.peers)
    ratio = min(times) / ours if times else None
    missed = ratio is not None and case.target is not None and ratio < case.target
    show(
        case.label,
        duration(ours),
        duration(floor(case.work)) if case.work else "",
        "; ".join(notes),
        f"{ratio:.1f}" if ratio else "",
        f"{case.target:g}{' (missed)' * missed}" if case.target else "",
    )
    return ratio, agreed


def run_workload(name: str, options: argparse.Namespace) -> bool:
    module = importlib.import_module(f"{workloads.__name__}.{name}")
    print(f"\n### {name}\n\n{(module.__doc__ or '').splitlines()[0]}\n")
    results = []
    try:
        for case in module.cases():
            if options.match not in case.label:
                continue
            if not results:
                show(*COLUMNS)
                show(*["---"] * len(COLUMNS))
            results.append(run_case(case, options.seconds, not options.no_peers))
    except Unavailable as reason:
        print(f"Skipped: {reason}.")
    if ratios := [ratio for ratio, _ in results if ratio]:
        print(f"\nGeometric mean of the ratios: {statistics.geometric_mean(ratios):.1f}")
    return all(agreed for _, agreed in results)


def main() -> int:
    names = [found.name for found in pkgutil.iter_modules(workloads.__path__)]
    names = [name for name in names if not name.startswith("_")]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(names)} (default: all)")
    parser.add_argument("-k", dest="match", default="", help="only cases with this in their label")
    parser.add_argument("--seconds", type=float, default=1.0, help="to spend on each timing")
    parser.add_argument("--no-peers", action="store_true", help="time aeppl_sigma alone")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"no workload is called {', '.join(sorted(unknown))}")
    agreed = [run_workload(name, options) for name in options.names or names]
    return not all(agreed)


if __name__ == "__main__":
    sys.exit(main())
