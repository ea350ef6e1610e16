"""Awkward cases beside their usual neighbours. None should cost ten times as much for each term.

python benchmarks/cliffs.py [WORD ...]    # only the rows whose names hold every word; exits 1 if one is past the limit
python benchmarks/cliffs.py --plain       # with no loop compiled, as without the fast extra
"""

import io
import math
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import fpsim
from fpsim.array.compiled.loader import forced
from fpsim.data.read_file import read_stream
from fpsim.data.read_options import ReadOptions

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

TERMS = 200_000


def summed(order, fmt, rounding="nearest-even", *, shape=(TERMS,), scale=1.0):
    values = normal(*shape, dtype=np.float64) * scale
    values = fpsim.quantize(values, arithmetic=fmt)
    arithmetic = fpsim.Arithmetic(fmt, rounding)
    return Work(lambda: fpsim.reduce(values, axis=0, order=order, arithmetic=arithmetic).value, values.size)


def dotted(rounding="nearest-even", *, scale=1.0):
    a, b = (normal(TERMS, dtype=np.float64, seed=seed) * scale for seed in (0, 1))
    return Work(lambda: fpsim.dot(a, b, arithmetic=fpsim.Arithmetic("binary64", rounding)).value, TERMS)


def evaluated(name, shape, **options):
    values = normal(*shape, dtype=np.float64)
    return Work(lambda: fpsim.evaluate(name, values, **options).value, values.size)


@row("binary64 dot, half the factors zero", "none zero")
def dot_of_zeros():
    return dotted(scale=np.arange(TERMS) % 2), dotted()


@row("binary64 dot, factors near 1e-160", "near 1")
def dot_of_tiny_values():
    return dotted(scale=1e-160), dotted()


@row("binary64 dot, toward zero", "nearest-even")
def directed_dot():
    return dotted("toward-zero"), dotted()


@row("binary64 sum, sequential, toward zero", "binary32")
def directed_wide_sum():
    return summed("sequential", "binary64", "toward-zero"), summed("sequential", "binary32", "toward-zero")


@row("binary64 sum, kahan, toward zero", "binary32")
def directed_wide_kahan():
    return summed("kahan", "binary64", "toward-zero"), summed("kahan", "binary32", "toward-zero")


@row("binary64 sum, pairwise, toward zero, subnormals", "near 1")
def directed_tiny_sum():
    return summed("pairwise", "binary64", "toward-zero", scale=1e-310), summed("pairwise", "binary64", "toward-zero")


@row("binary32 sum, sequential, toward zero", "nearest-even")
def directed_sum():
    return summed("sequential", "binary32", "toward-zero"), summed("sequential", "binary32")


@row("binary32 sum, kahan, short", "neumaier")
def short_kahan():
    return summed("kahan", "binary32", shape=(5000,)), summed("neumaier", "binary32", shape=(5000,))


@row("binary32 sum, kahan, along an axis", "neumaier")
def kahan_along_an_axis():
    return summed("kahan", "binary32", shape=(10_000, 20)), summed("neumaier", "binary32", shape=(10_000, 20))


@row("bfloat16 sum, sequential, 50 columns", "5,000 columns")
def few_columns():
    return summed("sequential", "bfloat16", shape=(4000, 50)), summed("sequential", "bfloat16", shape=(40, 5000))


@row("cumsum, pairwise", "sequential")
def pairwise_cumsum():
    return evaluated("cumsum", (TERMS,), order="pairwise"), evaluated("cumsum", (TERMS,))


@row("binary64 softmax, toward zero", "nearest-even")
def directed_softmax():
    cut = fpsim.Arithmetic("binary64", "toward-zero")
    return evaluated("softmax", (200, 1000), arithmetic=cut), evaluated("softmax", (200, 1000))


# Matrix products


def matmul(rows, depth, columns, scale=1, dtype=np.float32, kept=-np.inf, **options):
    a, b = normal(rows, depth, dtype=dtype), normal(depth, columns, dtype=dtype, seed=1)
    a, b = np.where(a > kept, a, 0) * dtype(scale), b * dtype(scale)
    return Work(lambda: fpsim.matmul(a, b, **options).value, rows * depth * columns)


def matmul_row(awkward, usual, build):
    """A row with Numba, and one without it."""
    for compiling, how in ((True, "compiled"), (False, "NumPy")):

        def both(compiling=compiling):
            return [work._replace(call=forced(compiling)(work.call)) for work in build()]

        row(f"matmul, {awkward}, {how}", usual)(both)


USUAL = (32, 256, 256)
CORES = {"order": "tensor-core", "storage": "bfloat16"}
matmul_row("binary64 near 1e-160", "near 1", lambda: [matmul(*USUAL, s, np.float64) for s in (1e-160, 1)])
matmul_row("binary32 near 1e-21", "near 1", lambda: [matmul(*USUAL, s) for s in (1e-21, 1)])
matmul_row("tensor cores near 1e-21", "near 1", lambda: [matmul(*USUAL, s, **CORES) for s in (1e-21, 1)])
matmul_row("tensor cores after ReLU", "no zeros", lambda: [matmul(*USUAL, kept=k, **CORES) for k in (0, -np.inf)])
matmul_row("`tiled`", "`sequential`", lambda: [matmul(*USUAL, order=o) for o in ("tiled", "sequential")])
matmul_row("`split-k`", "`sequential`", lambda: [matmul(*USUAL, order=o) for o in ("split-k", "sequential")])
for name in ("sliced", "gemv"):
    matmul_row(f"`{name}`", "`sequential`", lambda name=name: [matmul(*USUAL, order=o) for o in (name, "sequential")])
# A thin product must still read or write 600,000 to 1,000,000 numbers, so its neighbour has about as many.
for thin in ((1, 768, 768), (768, 768, 1), (1000, 1, 1000)):
    matmul_row(" x ".join(map(str, thin)), "8 x 768 x 768", lambda thin=thin: [matmul(*thin), matmul(8, 768, 768)])


def ordered_dot(order):
    a, b = (normal(20_000, seed=seed) for seed in (0, 1))
    return Work(lambda: fpsim.dot(a, b, order=order).value, len(a))


for name in ("tiled", "split-k"):
    row(f"dot, `{name}`", "`sequential`")(lambda name=name: (ordered_dot(name), ordered_dot("sequential")))


# Scatters, readers and whole commands


@row("scatter_add, block, Zipf bins", "sequential")
def scatter_zipf():
    n = 200_000
    values = normal(n)
    bins = np.random.default_rng(0).zipf(1.3, n) % 10_000

    def work(order):
        return Work(lambda: fpsim.scatter_add(values, bins, size=10_000, order=order).value, n)

    return work("block"), work("sequential")


@row("scatter_add, grid-stride, short bins", "two-pass")
def scatter_short_bins():
    n = 20_000
    values, bins = normal(n), np.arange(n) // 4

    def work(order):
        return Work(lambda: fpsim.scatter_add(values, bins, size=n // 4, order=order).value, n)

    return work("grid-stride"), work("two-pass")


@row("errors and bounds of a 1000 x 1 x 1000 product, an output", "of a 500 x 64 x 500 one")
def thin_report():
    def work(side, depth):
        a, b = normal(side, depth), normal(depth, side, seed=1)
        return Work(lambda: fpsim.matmul(a, b).bounds.probabilistic, side * side)

    return work(1000, 1), work(500, 64)


@row("errors of 200,000 sums of two, a sum", "math.fsum of each")
def short_sums():
    x = normal(200_000, 2)
    usual = Work(lambda: list(map(math.fsum, x.tolist())), len(x))
    return Work(lambda: fpsim.reduce(x, axis=1).ulps, len(x)), usual


@row("a CSV of three columns, a row", "one number a line")
def csv_rows():
    numbers = normal(200_000, dtype=np.float64).tolist()
    table = "id,name,value\n" + "".join(f"{i},item{i % 97},{x}\n" for i, x in enumerate(numbers))
    column = "".join(f"{x}\n" for x in numbers)

    def work(text, cells, **options):
        return Work(lambda: read_stream(io.BytesIO(text.encode()), ReadOptions(**options)), cells)

    return work(table, len(numbers), column="value"), work(column, len(numbers))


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
    with forced("--plain" not in sys.argv):
        sys.exit(main([word for word in sys.argv[1:] if word != "--plain"]))
