"""Times each of weightcast's features against a reference, such as the same work done without it.

The two take turns in one run. A time is the median of the rounds, and a ratio is the median of the
rounds' ratios. Each module of bench/cases runs in a process of its own.
"""

import argparse
import importlib
import multiprocessing
import pkgutil
import statistics
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import cases
from tables import table
from turns import ratio

MODULES = [module.name for module in pkgutil.iter_modules(cases.__path__)]
HEAD = ["Case", "Reference", "Time", "Of the reference", "Ratio", "Target"]


def duration(times: Sequence[float]) -> str:
    seconds = statistics.median(times)
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def cells_of(row: cases.Row) -> list[str]:
    share = ratio(row.times, row.reference_times)
    target = "" if row.target is None else f"{row.target:g}" + ", missed" * (share > row.target)
    times = map(duration, (row.times, row.reference_times))
    return [row.case, row.reference, *times, f"{share:.2f}", target]


def run(module: str, rounds: int) -> list[list[str]]:
    return list(map(cells_of, importlib.import_module(f"cases.{module}").rows(rounds)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODULES, default=MODULES)
    parser.add_argument("--rounds", type=int, default=31)
    options = parser.parse_args()
    lines = []
    for module in options.only:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            lines += process.submit(run, module, options.rounds).result()
    print(table(HEAD, lines, labels=2))


if __name__ == "__main__":
    main()
