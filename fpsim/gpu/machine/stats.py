"""What a launch did and what it would cost. Nothing here affects a result's bits."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from fpsim.gpu.devices import Device
from fpsim.gpu.machine.races.reports import Race
from fpsim.gpu.machine.schedule import Schedule
from fpsim.printing import prints_as
from fpsim.strict_json import json_number

# Round figures of the right size, not measurements.
LAUNCH_SECONDS = 3e-6
ATOMIC_CYCLES = 2


@dataclass
class Counters:
    """Totals that grow as a kernel runs. `issued` counts an instruction once a warp, and `lanes` once a lane.

    `noted` is for whatever a front end wants to tell of the run.
    """

    issued: int = 0
    lanes: int = 0
    flops: int = 0
    bytes: float = 0
    atomics: int = 0
    noted: set[Hashable] = field(default_factory=set)

    def issue(self, instructions: int, flops: int, lanes: int, warps: int) -> None:
        """Count `instructions`, worth `flops` in each lane, that served `lanes` lanes of `warps` warps."""
        self.issued += instructions * warps
        self.lanes += instructions * lanes
        self.flops += flops * lanes

    def include(self, other: Counters, times: int) -> None:
        """Add the totals of other work that is done this many times."""
        for name in ("issued", "lanes", "flops", "bytes", "atomics"):
            setattr(self, name, getattr(self, name) + times * getattr(other, name))


@prints_as("launches.stats_text")
@dataclass(frozen=True)
class Stats:
    """Counts from a launch, and its time on a model's clock, which is no GPU measurement.

    `occupancy` is the share of the device's warp slots in use when most blocks are resident.
    `lane_utilisation` is the share of lanes whose work is kept, over memory and floating-point instructions.
    `atomic_contention` is the most atomics on one address. `cycles` includes the launch itself, and
    `waiting_cycles` is the part spent on atomics that queue or wait their turn.
    """

    occupancy: float
    lane_utilisation: float
    atomics: int
    atomic_contention: int
    cycles: int
    waiting_cycles: int
    seconds: float
    flops: int
    bytes: int
    arithmetic_intensity: float
    ridge: float
    limited_by: str
    races: tuple[Race, ...]

    def to_dict(self) -> dict[str, Any]:
        """The statistics as strict JSON."""
        intensity = json_number(self.arithmetic_intensity)
        return {**asdict(self), "arithmetic_intensity": intensity, "races": [asdict(r) for r in self.races]}


def summarise(
    counters: Counters, free: Schedule, schedule: Schedule, device: Device, contention: int, races: tuple[Race, ...]
) -> Stats:
    """The statistics of a finished launch. `free` is its schedule had no warp waited for a turn."""
    warps = schedule.warps_per_block
    resident = min(len(schedule.block_start), device.resident_blocks(warps * device.warp_size))
    running = max(
        int(free.warp_end.max()),
        math.ceil(counters.bytes / device.bandwidth * device.clock),
        math.ceil(counters.flops / device.peak_flops * device.clock),
    )
    # Atomics on one address are served one at a time. The busiest is taken to get an even share of each instruction.
    arrivals = np.sort(schedule.atomic_time)
    backlog = np.arange(len(arrivals), 0, -1) * (ATOMIC_CYCLES * contention / max(len(arrivals), 1))
    finished = max(int((arrivals + backlog).max(initial=0)), int(schedule.warp_end.max()))
    cycles = max(running, finished) + round(LAUNCH_SECONDS * device.clock)
    intensity = counters.flops / counters.bytes if counters.bytes else (math.inf if counters.flops else 0.0)
    return Stats(
        occupancy=resident * warps / (device.sms * device.warps_per_sm),
        lane_utilisation=counters.lanes / (counters.issued * device.warp_size) if counters.issued else 1.0,
        atomics=counters.atomics,
        atomic_contention=contention,
        cycles=cycles,
        waiting_cycles=max(finished - running, 0),
        seconds=cycles / device.clock,
        flops=counters.flops,
        bytes=round(counters.bytes),
        arithmetic_intensity=intensity,
        ridge=device.ridge,
        limited_by="memory" if intensity < device.ridge else "compute",
        races=races,
    )
