"""The picture of a launch: when each block ran, and on which SM. That of a sum also has its total and its error."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fpsim.array.containers import Array
from fpsim.compute.atomics import Atomics, atomics_of
from fpsim.compute.operations.array_sum import Sum
from fpsim.compute.result import Result, operation_of
from fpsim.compute.steps import QUICK_TERMS
from fpsim.gpu.machine.schedule import Schedule
from fpsim.orders.base import TreeOrder
from fpsim.report.formatting import number, plural
from fpsim.report.pictures.steps import sum_steps
from fpsim.report.pictures.styles import GREY, outline_of, plain_ticks
from fpsim.report.results.result_sets import value_and_bits

# Past this many blocks, only the first SMs are drawn, since the rest would merge into a smear.
_BLOCKS = 1500
_ATOMICS = 20_000


def _slots(schedule: Schedule, blocks: Array) -> Array:
    """For each of `blocks`, the first place on its SM that was free when it started."""
    free_at: dict[int, list[int]] = {}
    slots = np.zeros(len(schedule.block_sm))
    for block in blocks.tolist():
        places = free_at.setdefault(int(schedule.block_sm[block]), [])
        slot = next((i for i, time in enumerate(places) if time <= schedule.block_start[block]), len(places))
        places[slot : slot + 1] = [int(schedule.block_end[block])]
        slots[block] = slot
    return slots


def _draw_schedule(axes: Axes, schedule: Schedule) -> None:
    """SMs against time. A bar is a block, coloured by its id, and a tick is one warp's atomic."""
    total = len(schedule.block_sm)
    used = int(schedule.block_sm.max()) + 1
    sms = used if total <= 200 else max(min(used, 12, used * _BLOCKS // total), 1)
    blocks = np.flatnonzero(schedule.block_sm < sms)
    slots = _slots(schedule, blocks)
    height = 0.86 / (slots.max() + 1)
    middle = schedule.block_sm - 0.43 + (slots + 0.5) * height
    start = schedule.block_start
    end = schedule.block_end
    low = middle - 0.44 * height
    high = middle + 0.44 * height
    corners = np.array([(start, low), (end, low), (end, high), (start, high)]).transpose(2, 0, 1)[blocks]
    edge = 0.3 if total < 20_000 else 0
    bars = PolyCollection(list(corners), array=blocks, cmap="viridis", edgecolors="white", linewidths=edge)
    axes.add_collection(bars)
    owners = schedule.atomic_warp // schedule.warps_per_block
    shown = np.flatnonzero(schedule.block_sm[owners] < sms)[:_ATOMICS]
    if len(shown):
        lines = schedule.atomic_time[shown], low[owners[shown]], high[owners[shown]]
        axes.vlines(*lines, color="#FF3B1F", linewidth=1.2 if len(shown) < 1500 else 0.5, label="a warp's atomic")
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.99))
    axes.set(xlim=(0, max(int(end.max()), 1) * 1.02), xlabel="time, in simulated clock cycles")
    axes.set(ylim=(sms - 0.4, -0.6), ylabel="SM (one of the GPU's processors)")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    part = f", on the first {sms} of {used} SMs" if sms < used else ""
    axes.set_title(f"Simulated schedule of {plural(total, 'block')}, seed {schedule.seed}{part}", loc="left")
    if total > 1:
        axes.figure.colorbar(bars, ax=axes, label="block (a group of warps)", ticks=MaxNLocator(integer=True))


def timeline(figure: Figure, schedule: Schedule) -> None:
    figure.set_size_inches(9, 5.5)
    _draw_schedule(figure.subplots(), schedule)


def _landing_times(result: Result, atomics: Atomics, schedule: Schedule) -> Array:
    """When each atomic addition landed. A block's is made by its first warp."""
    owners = np.array([each.owner for each in result.steps.landings])
    warps = {"thread": atomics.warp_of(owners), "warp": owners, "block": owners * schedule.warps_per_block}
    times = np.zeros(len(schedule.warp_end))
    times[schedule.atomic_warp] = schedule.atomic_time
    return np.asarray(times[warps[atomics.unit]])


def gpu_sum(figure: Figure, result: Result) -> None:
    """The schedule, and on its clock the total and the error as atomics land. A single block shows its steps."""
    schedule, operation = result.schedule, operation_of(result)
    assert schedule is not None
    atomics = atomics_of(operation)
    traceable = (
        isinstance(operation, Sum) and isinstance(operation.settings.order, TreeOrder) and operation.n <= QUICK_TERMS
    )
    if traceable and len(schedule.block_sm) == 1:
        sum_steps(figure, [result.steps])
        return
    value = value_and_bits(result.value, result.format)[0]
    figure.suptitle(
        f"The {operation.name} is {value}, with an error of {number(result.error, signed=True)}", fontsize=11
    )
    if atomics is None or not traceable:
        timeline(figure, schedule)
        return
    figure.set_size_inches(9, 8)
    blocks, total, error = figure.subplots(3, sharex=True, height_ratios=[3, 1, 1])
    _draw_schedule(blocks, schedule)
    times = _landing_times(result, atomics, schedule)
    sums = np.array([each.after for each in result.steps.landings])
    for axes, path, label in ((total, sums, "the total"), (error, result.steps.errors_so_far, "rounding error so far")):
        places, heights = outline_of(path)
        axes.step(times[places], heights, where="post", color="black", linewidth=1)
        axes.set_ylabel(label)
        plain_ticks(axes)
    error.axhline(0, color=GREY, linestyle=":")
    error.set_xlabel(blocks.get_xlabel())
    blocks.set_xlabel("")
