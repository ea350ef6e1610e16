"""What the kernel `warp_sum` of gpu_kernels.py does, worked out without running it. Tests compare the two.

In the kernel every lane adds at each step of the shuffle tree, though only lane 0's total is kept. That is five times
the additions that are needed.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fpsim.array.adders.base import Adder
from fpsim.array.containers import CHUNK, Array, pieces
from fpsim.gpu.machine import clock
from fpsim.gpu.machine.atomic_log import commit_order
from fpsim.gpu.machine.engines.lockstep import run_in_lockstep
from fpsim.gpu.machine.finished_run import Run
from fpsim.gpu.machine.job import Job
from fpsim.gpu.machine.memory import Buffer
from fpsim.gpu.machine.schedule import Schedule
from fpsim.gpu.machine.stats import Counters
from fpsim.orders.addition_patterns import halving_tree

# Enough to hide Python's overhead, and few enough to stay in cache.
BYTES_AT_ONCE = 2**20
# Neighbouring lanes that are moved as one.
RUN = 4


def _trees(adder: Adder, warps: Array) -> Array:
    """The halving tree of each row. Lanes are first put on the outer axis, so that every addition runs along memory."""
    if warps.ndim > 2:
        return halving_tree(adder, np.ascontiguousarray(warps.swapaxes(0, 1)))[0, ...]
    # NumPy moves a run of neighbours as fast as one item. The first steps keep such a run together.
    runs = np.ascontiguousarray(warps).view(f"V{RUN * warps.itemsize}")
    last_runs = halving_tree(adder, np.ascontiguousarray(runs.T).view(warps.dtype))
    return halving_tree(adder, np.ascontiguousarray(last_runs.reshape(-1, RUN).T))[0, ...]


def warp_totals(adder: Adder, items: Array, warp_size: int) -> Array:
    """The halving tree of each `warp_size` consecutive items. The last warp's idle lanes hold zero."""
    batch = items.shape[1:]
    whole, rest = divmod(len(items), warp_size)
    warps = items[: whole * warp_size].reshape(whole, warp_size, *batch)
    totals = adder.zeros((whole + bool(rest), *batch))
    if items.strides[0]:
        for some in pieces(whole, max(BYTES_AT_ONCE // max(warps[:1].nbytes, 1), 1)):
            totals[some] = _trees(adder, warps[some])
    elif whole:  # One item stands for all, as when the order's depth is measured.
        totals[:whole] = halving_tree(adder, warps[0])
    if rest:
        totals[-1] = halving_tree(adder, np.concatenate([items[-rest:], adder.zeros((warp_size - rest, *batch))]))[0]
    return totals


def _busy_warps(job: Job) -> int:
    """How many warps have data."""
    return -(-len(job.args[0]) // job.device.warp_size)


def _timed(job: Job, seed: int) -> tuple[Array, Array, Array]:
    """Each block's start and slot, and each warp's end. A warp with data makes one load, and ends with its atomic."""
    key, events = clock.latency_stream(seed), [clock.Event(clock.GLOBAL, None)] * 2
    ends = np.empty((job.grid, job.warps), dtype=np.int64)
    for some in pieces(job.grid, max(CHUNK // job.warps, 1)):
        clocks = clock.Clocks(job.device.scheduler, key, some.start, some.stop - some.start, job.warps)
        ends[some] = clocks.advance(events, len(events))
    ends.reshape(-1)[_busy_warps(job) :] = 0
    starts, slots = job.dispatch(seed, ends)
    ends += starts[:, None]
    return starts, slots, ends.reshape(-1)


def atomic_order(job: Job, seed: int) -> Array:
    """The warps that have data, in the order of their atomics."""
    return commit_order(_timed(job, seed)[-1][: _busy_warps(job)])


def timed_run(job: Job, seed: int) -> Run:
    """The launch of an `empty_job`. Only two blocks run, to be counted: the last, and one that stands for the rest."""
    x, out = job.args

    def counted(terms: int) -> Counters:
        part = Buffer(x.name, x.data[:, :terms], x.format)
        return run_in_lockstep(replace(job, args=(part, out), grid=1), seed).counters

    others = job.grid - 1
    counters = counted(len(x) - others * job.block)
    if others:
        counters.include(counted(job.block), times=others)
    starts, slots, ends = _timed(job, seed)
    busy = _busy_warps(job)
    schedule = Schedule(seed, job.warps, starts, slots % job.device.sms, ends, ends[:busy], np.arange(busy))
    return Run(job, [x.data, out.data], "lockstep", counters, busy, schedule)
