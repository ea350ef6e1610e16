"""How well the scheduler fits the recorded V100, and how race tracking grows with the number of threads.

python benchmarks/scheduler.py
"""

import time
import tracemalloc

import numpy as np

import fpsim
from fpsim.gpu.machine.schedule import RECORDED_V100, completion_statistics

RECORDED_FIRST_HUNDRED = 378
LABELS = {
    "correlation": "Correlation with launch order",
    "mean": "Displacement: mean",
    "median": "Displacement: median",
    "p99": "Displacement: 99th percentile",
    "change": "Mean change of a block's position between two runs",
    "first": "Highest id among the first 100 to finish (median run)",
}


def fit():
    x = np.zeros(500_000, np.float32)
    runs = (fpsim.reduce(x, order="block:threads=64", device="v100", seed=seed) for seed in range(100))
    orders = np.array([run.schedule.block_order for run in runs])
    return completion_statistics(orders) | {"first": np.median(orders[:, :100].max(axis=1))}


def tickets(w, bins, counts, out):
    w.store(out, w.global_id, w.atomic_fetch_add(counts, w.load(bins, w.global_id), 1))


def race_tracking(n):
    """CPU seconds and peak megabytes of `atomic_fetch_add` into n/4 random bins."""
    arguments = np.random.default_rng(0).integers(0, n // 4, n), np.zeros(n // 4, np.int32), np.zeros(n, np.int32)
    started = time.process_time()
    fpsim.launch(tickets, *arguments, grid=n // 256, block=256)
    seconds = time.process_time() - started
    tracemalloc.start()
    fpsim.launch(tickets, *arguments, grid=n // 256, block=256)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / 1e6


def main():
    columns = [RECORDED_V100 | {"first": RECORDED_FIRST_HUNDRED}, fit()]
    print("| | Recorded | Simulated |\n|---|---:|---:|")
    for key, label in LABELS.items():
        print(f"| {label} | {' | '.join(format(c[key], '.3f' if key == 'correlation' else ',.0f') for c in columns)} |")
    print("\n| Threads | Seconds | MB | µs a thread | Bytes a thread |\n|---:|---:|---:|---:|---:|")
    for n in (2048, 8192, 32_768, 131_072):
        seconds, megabytes = race_tracking(n)
        print(f"| {n:,} | {seconds:.2f} | {megabytes:.0f} | {seconds / n * 1e6:.0f} | {megabytes * 1e6 / n:,.0f} |")


if __name__ == "__main__":
    main()
