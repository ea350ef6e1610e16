"""Awkward cases beside their usual neighbours. None should cost ten times as much for each term.

python benchmarks/cliffs.py [WORD ...]    # only the rows whose names hold every word; exits 1 if one is past the limit
"""

import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import fpsim

LIMIT = 10
REPEATS = 3


class Work(NamedTuple):
    """A call, and how many terms, products or rows it handles."""

    call: Callable[[], object]
    terms: int


class Row(NamedTuple):
    """`build` makes the inputs, and returns the awkward work and then the usual work."""

    awkward: str
    usual: str
    build: Callable[[], tuple[Work, Work]]


ROWS: list[Row] = []


def row(awkward, usual):
    """Add the decorated function to the table as a row's `build`."""

    def add(build):
        ROWS.append(Row(awkward, usual, build))
        return build

    return add


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


# Sums and dot products


# Matrix products


# Scatters, readers and whole commands


@row("scatter_add, block, Zipf bins", "sequential")
def scatter_zipf():
    n = 200_000
    values = normal(n)
    bins = np.random.default_rng(0).zipf(1.3, n) % 10_000

    def work(order):
        return Work(lambda: fpsim.scatter_add(values, bins, size=10_000, order=order).value, n)

    return work("block"), work("sequential")


# Measuring


def nanoseconds(work):
    """CPU time for each term: the best of a few calls, so that compiling and first imports do not count."""
    best = float("inf")
    for _ in range(REPEATS):
        started = time.process_time()
        work.call()
        best = min(best, time.process_time() - started)
    return best * 1e9 / work.terms


def main(words):
    chosen = [row for row in ROWS if all(word.lower() in row.awkward.lower() for word in words)]
    if not chosen:
        sys.exit(f"no row's name holds {' and '.join(words)}")
    print("| Awkward case | ns a term | Usual case | ns a term | Ratio |\n|---|---:|---|---:|---:|")
    cliffs = 0
    for case in chosen:
        awkward, usual = map(nanoseconds, case.build())
        ratio = awkward / usual
        cliffs += ratio > LIMIT
        mark = " **cliff**" if ratio > LIMIT else ""
        print(f"| {case.awkward} | {awkward:,.1f} | {case.usual} | {usual:,.1f} | {ratio:.1f}{mark} |", flush=True)
    return 1 if cliffs else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
