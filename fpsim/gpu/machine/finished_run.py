"""`Run`, which either engine returns: the final memory, schedule and statistics. A user's `Launch` wraps one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from fpsim.array.containers import Array
from fpsim.gpu.devices import Device
from fpsim.gpu.machine.interface import Job
from fpsim.gpu.machine.races.detector import Race
from fpsim.gpu.machine.schedule import Schedule, taking_turns
from fpsim.gpu.machine.stats import Counters, Stats, summarise


@dataclass(frozen=True)
class Run:
    """The final cells of each buffer. The schedule and statistics are worked out only if asked for.

    `written` says which of them a store or an atomic reached, or for a buffer that keeps a mask, which cells.
    `free` is the schedule with no warp waiting for a turn, or a way to get it.
    """

    outputs: list[Array]
    written: list[bool | Array]
    engine: str
    device: Device
    counters: Counters
    in_launch_order: bool
    contention: int
    free: Schedule | Callable[[], Schedule]
    races: tuple[Race, ...]

    @classmethod
    def of(
        cls,
        job: Job,
        outputs: list[Array],
        engine: str,
        counters: Counters,
        contention: int,
        free: Schedule | Callable[[], Schedule],
        races: tuple[Race, ...] = (),
    ) -> Run:
        """A job's run, which does not keep the job alive."""
        written = [
            data is not buffer.initial and (True if buffer.written is None else buffer.written)
            for data, buffer in zip(outputs, job.buffers, strict=True)
        ]
        return cls(outputs, written, engine, job.device, counters, job.in_launch_order, contention, free, races)

    @cached_property
    def _free_schedule(self) -> Schedule:
        return self.free() if callable(self.free) else self.free

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "free": self._free_schedule}

    @cached_property
    def schedule(self) -> Schedule:
        free = self._free_schedule
        if not self.in_launch_order:
            return free
        return taking_turns(free, self.device.resident_blocks(free.warps_per_block * self.device.warp_size))

    @cached_property
    def stats(self) -> Stats:
        return summarise(self.counters, self._free_schedule, self.schedule, self.device, self.contention, self.races)


class DeferredRun(Run):
    """A launch that is made only if one of its fields is read."""

    _launch: Callable[[], Run]

    def __init__(self, launch: Callable[[], Run]) -> None:
        vars(self)["_launch"] = launch

    def __getattr__(self, name: str) -> object:
        if name not in self.__dataclass_fields__:
            raise AttributeError(name)
        vars(self).update(vars(self._launch()))
        return vars(self)[name]

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_launch": None} if "engine" in vars(self) else vars(self)
