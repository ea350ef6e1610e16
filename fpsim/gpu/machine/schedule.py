"""`Schedule`, the record of when each block and warp of a launch ran. It is `clock.py` that decides those times."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fpsim.array.containers import Array, freeze_arrays, read_only
from fpsim.printing import prints_as

# 100 runs of a block reduction on a V100, with 7,813 blocks of 64 threads (Shanmugavelu et al.).
RECORDED_V100 = {"correlation": 0.992, "mean": 225.0, "median": 177.0, "p99": 803.0, "change": 309.0}
# Handing the turn to the next warp takes a trip to the L2 cache and back. It affects time, never bits.
TURN_CYCLES = 200


@prints_as("launches.schedule_text")
@dataclass(frozen=True, eq=False)
class Schedule:
    """One simulated run, in cycles of the model's clock.

    Warps are numbered across the grid: warp i of block b is b x warps_per_block + i. `atomic_time` and
    `atomic_warp` list each warp's atomic instructions on global memory.
    """

    seed: int
    warps_per_block: int
    block_start: Array = field(repr=False)
    block_sm: Array = field(repr=False)
    warp_end: Array = field(repr=False)
    atomic_time: Array = field(repr=False)
    atomic_warp: Array = field(repr=False)

    def __post_init__(self) -> None:
        freeze_arrays(self)

    @cached_property
    def block_end(self) -> Array:
        """When each block's last warp finished."""
        return read_only(self.warp_end.reshape(-1, self.warps_per_block).max(axis=1))

    @cached_property
    def block_order(self) -> Array:
        """Block ids in order of completion."""
        return read_only(np.argsort(self.block_end, kind="stable"))

    @cached_property
    def warp_order(self) -> Array:
        """Warp ids in order of completion."""
        return read_only(np.argsort(self.warp_end, kind="stable"))


def taking_turns(free: Schedule, slots: int) -> Schedule:
    """The schedule of a launch whose atomics go in launch order, from the `free` one in which no warp waits for that.

    Each warp's atomic waits for the warp before it. Blocks then finish in order, so block b takes the slot of block b -
    `slots`.
    """
    per_block, blocks = free.warps_per_block, len(free.block_start)
    own = free.warp_end - np.repeat(free.block_start, per_block)
    turns = np.bincount(free.atomic_warp, minlength=len(own)) * TURN_CYCLES
    starts, ends = free.block_start.copy(), np.empty_like(own)
    for first in range(0, blocks, slots):
        wave = slice(first, first + slots)
        warps = slice(first * per_block, (first + slots) * per_block)
        if first:
            block_ends = ends[per_block - 1 :: per_block]
            starts[wave] = block_ends[first - slots : first][: len(starts[wave])]
        ready = np.repeat(starts[wave], per_block) + own[warps]
        if first:
            ready[0] = max(ready[0], ends[warps.start - 1])
        # end[i] = max(ready[i], end[i - 1]) + turns[i], which is a running maximum once the turns are taken out.
        spent = np.cumsum(turns[warps])
        ends[warps] = np.maximum.accumulate(ready - spent + turns[warps]) + spent
    sms = free.block_sm[np.arange(blocks) % slots]
    return Schedule(free.seed, per_block, starts, sms, ends, ends[free.atomic_warp], free.atomic_warp)


def completion_statistics(orders: Array) -> dict[str, float]:
    """The statistics of RECORDED_V100, for two or more runs' block ids in order of completion."""
    positions = np.argsort(orders, axis=1, kind="stable")
    launch_order = np.arange(positions.shape[1])
    displacement = np.abs(positions - launch_order)
    return {
        "correlation": float(np.mean([np.corrcoef(run, launch_order)[0, 1] for run in positions])),
        "mean": float(displacement.mean()),
        "median": float(np.median(displacement)),
        "p99": float(np.percentile(displacement, 99)),
        "change": float(np.abs(np.diff(positions, axis=0)).mean()),
    }
