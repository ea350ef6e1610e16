"""Which thread counts, grids and rings of ranks are worth trying on a sum."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from fpsim.array.adders.calculator import Calculator, values_of
from fpsim.compute.operations.summation import Summation
from fpsim.diagnosis.observations import Observation
from fpsim.diagnosis.subjects.samples import selected, spread, varied
from fpsim.errors import UnsupportedError
from fpsim.ieee.formats import BINARY32
from fpsim.orders.base import Task
from fpsim.orders.libraries.all_reduce import Nccl
from fpsim.orders.libraries.torch_cpu import GRAIN, TorchCpu

# Every small count, and those of common servers.
THREAD_COUNTS = (*range(1, 17), 20, 24, 32, 48, 64)
# Idle threads add zeros, which changes the order only where it completes a group of cascades or a vector.
GROUP_SIZES = (4, 8, 16)
GRIDS = ((32, 256), (128, 256), (256, 256), (1024, 256))
# A kernel is slow to simulate if a thread loops more often than this, or on more terms in all.
LONGEST_LOOP = 128
MOST_GRID_TERMS = 2**22
# Two ranks have only one order. Axis 0 is unlikely to stand for ranks if it is much longer than this.
RANKS = range(3, 257)
CHANNEL_COUNTS = (2, 4, 8, 16, 32)
# Eight ranks make 5,040 rings. On fewer outputs than this, one of so many could match by chance.
MOST_SEARCHED_RANKS = 8
RING_OUTPUTS = 64
MOST_RINGS = 4


def _thread_counts(problem: Summation) -> list[int]:
    """Thread counts that give different orders. Of several that give the same order, the least stands for them all."""
    task, outputs = problem.task, math.prod(problem.batch)
    if task.n * outputs <= GRAIN:
        return [1]
    if outputs == 1:
        busy = -(-task.n // GRAIN)
        idle = [(busy // size + 1) * size for size in GROUP_SIZES]
        return sorted({*(count for count in THREAD_COUNTS if count < busy), *(c for c in (busy, *idle) if c <= 128)})
    try:
        TorchCpu().check(task)
    except UnsupportedError:
        return []
    least = {TorchCpu(count).cascaded_columns(task).tobytes(): count for count in reversed(THREAD_COUNTS)}
    return sorted(least.values())


def _may_be_ranks(task: Task) -> bool:
    return task.axis == 0 and task.n in RANKS and not task.averages


def parallel_orders(problem: Summation) -> Iterator[str]:
    """Orders for a sum that is shared among a CPU's threads, a fixed grid's, or ranks."""
    task = problem.task
    yield from (f"torch-cpu:threads={count}" for count in _thread_counts(problem))
    # Hand-written kernels add in binary32 or wider.
    if problem.working.format.holds(BINARY32) and task.n * math.prod(problem.batch) <= MOST_GRID_TERMS:
        for blocks, threads in GRIDS:
            if 1 < task.n / (blocks * threads) <= LONGEST_LOOP:
                yield f"grid-stride:blocks={blocks},threads={threads},deterministic=true"
    if _may_be_ranks(task):
        yield from ("gloo", "nccl", "nccl:algorithm=tree", "nccl:algorithm=tree,channels=2")
        yield from (f"nccl:channels={count}" for count in CHANNEL_COUNTS)


def searched_rings(problem: Summation, observation: Observation) -> Iterator[str]:
    """NCCL's orders, with any order of ranks in the ring, that give a sample of the outputs."""
    task, outputs = problem.task, math.prod(problem.batch)
    if not _may_be_ranks(task) or task.n > MOST_SEARCHED_RANKS or outputs < RING_OUTPUTS:
        return
    at = spread(outputs, RING_OUTPUTS)
    calculator = Calculator(problem.working)
    columns = calculator.leaves(np.asarray(selected(problem, at).operands(0)[0])).T
    every_ring = np.array([(0, *others) for others in itertools.permutations(range(1, task.n))])
    for channels in (1, *CHANNEL_COUNTS):
        try:
            varied(problem, order=Nccl(channels=channels))
        except UnsupportedError:
            continue
        rings = every_ring
        for index, column, owner in zip(at, columns, Nccl(channels=channels).owners(task, at), strict=True):
            sums = calculator.fold(column[np.roll(rings, -owner - 1, axis=1).T])
            rings = rings[observation.at(np.full(len(rings), index)).agrees(values_of(sums))]
            if not len(rings):
                break
        for ring in rings[:MOST_RINGS].tolist():
            yield f"nccl:ring={'-'.join(map(str, ring))}" + f",channels={channels}" * (channels > 1)
