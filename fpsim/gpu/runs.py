"""A finished launch, as either driver returns it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from fpsim.array.containers import Array
from fpsim.gpu.devices import Device
from fpsim.gpu.races import Race
from fpsim.gpu.schedule import Schedule
from fpsim.gpu.stats import Counters, Stats, summarise


@dataclass(frozen=True)
class Run:
    """The final cells of each buffer. The schedule and statistics are worked out only if asked for."""

    outputs: list[Array]
    engine: str
    device: Device
    counters: Counters
    in_launch_order: bool
    contention: int
    find_schedule: Callable[[], Schedule]
    races: tuple[Race, ...] = ()

    @cached_property
    def schedule(self) -> Schedule:
        return self.find_schedule()

    @cached_property
    def stats(self) -> Stats:
        return summarise(self.counters, self.schedule, self.device, self.contention, self.in_launch_order, self.races)
