"""Measure time and peak memory against native PyTorch, on one thread.

The ways take turns, and the best time of each counts. Each turn starts with a call that is not timed. Memory is the
peak resident size of a new process, as Linux reports it: the whole, and what is above its size after the imports.
The targets are for the way that a CPU takes, with float64: the times below, and 3 times the whole process's memory.
"""

import importlib
import multiprocessing
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.reproducible.common import DISTILGPT2, NATIVE, WAYS, WITH_FLOAT64, language_model, print_table
from examples import reproducible_forecaster as example

MEMORY_TARGET = 3


def matmul():
    return partial(torch.mm, torch.randn(1024, 1024), torch.randn(1024, 1024))


def distilgpt2():
    model, ids = language_model(DISTILGPT2, tokens=128)
    return torch.no_grad()(partial(model, ids))


def forecaster():
    model, optimizer, batches = example.build(example.load_windows(), width=128)
    return partial(example.train_step, model, optimizer, next(batches))


class Work(NamedTuple):
    """`prepare` returns the function to time. `imports` are the large modules that it would load on first use."""

    title: str
    prepare: Callable
    target: int
    imports: tuple[str, ...] = ()


WORKS = {
    "matmul": Work("1024³ matmul", matmul, 4),
    "distilgpt2": Work("distilgpt2 on 128 tokens", distilgpt2, 3, ("transformers.models.gpt2.modeling_gpt2",)),
    "forecaster": Work("Forecaster's training step, width 128", forecaster, 6),
}


def best_seconds(work, rounds):
    torch.manual_seed(0)
    call = WORKS[work].prepare()
    times = {way: [] for way in WAYS}
    for _ in range(rounds):
        for way, mode in WAYS.items():
            with mode():
                call()
                start = time.perf_counter()
                call()
                times[way].append(time.perf_counter() - start)
    return {way: min(seconds) for way, seconds in times.items()}


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def peak_megabytes(work, way):
    """This process's peak over two calls: the whole, and the part above its imports, which every way shares."""
    torch.set_num_threads(1)
    for module in ("torch._dynamo", "fpsim.torch.reproducing.mode", *WORKS[work].imports):
        importlib.import_module(module)
    imports = megabytes("VmRSS")
    torch.manual_seed(0)
    call = WORKS[work].prepare()
    with WAYS[way]():
        call()
        call()
    return megabytes("VmHWM"), megabytes("VmHWM") - imports


def row(title, measured, values, unit, target=None):
    ratios = {way: "" if way == NATIVE else f" ({value / values[NATIVE]:.1f}x)" for way, value in values.items()}
    cells = [f"{value:,.0f} {unit}{ratios[way]}" for way, value in values.items()]
    return [title, measured, *cells, f"{target}x" if target else ""]


def measure(options):
    rows, missed = [], []
    for work in options.works or WORKS:
        title, _, target, _ = WORKS[work]
        times = {way: 1000 * seconds for way, seconds in best_seconds(work, options.rounds).items()}
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            peaks = zip(*pool.map(partial(peak_megabytes, work), WAYS), strict=True)
        whole, above = (dict(zip(WAYS, each, strict=True)) for each in peaks)
        figures = [("time", times, "ms", target), ("peak memory", whole, "MB", MEMORY_TARGET)]
        for measured, values, unit, limit in figures:
            rows.append(row(title, measured, values, unit, limit))
            if values[WITH_FLOAT64] > limit * values[NATIVE]:
                missed.append(f"{title}, {measured}")
        rows.append(row(title, "peak above the imports", above, "MB"))
    print_table(["Work", "Measured", *map(str.capitalize, WAYS), "Target, with float64"], rows)
    return missed
