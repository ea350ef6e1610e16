"""The picture of a launch: when each block ran, and on which SM."""

from __future__ import annotations

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fpsim.array.containers import Array
from fpsim.gpu.machine.schedule import Schedule
from fpsim.report.formatting import plural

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


def timeline(figure: Figure, schedule: Schedule) -> None:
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
    figure.set_size_inches(9, 5.5)
    axes = figure.subplots()
    edge = 0.3 if total < 20_000 else 0
    bars = PolyCollection(list(corners), array=blocks, cmap="viridis", edgecolors="white", linewidths=edge)
    axes.add_collection(bars)
    owners = schedule.atomic_warp // schedule.warps_per_block
    shown = np.flatnonzero(schedule.block_sm[owners] < sms)[:_ATOMICS]
    if len(shown):
        lines = schedule.atomic_time[shown], low[owners[shown]], high[owners[shown]]
        axes.vlines(*lines, color="#FF3B1F", linewidth=1.2 if len(shown) < 1500 else 0.5, label="a warp's atomic")
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.99))
    axes.set(xlim=(0, max(int(end[blocks].max()), 1) * 1.02), xlabel="cycles on the model's clock")
    axes.set(ylim=(sms - 0.4, -0.6), ylabel="SM")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    part = f", on the first {sms} of {used} SMs" if sms < used else ""
    axes.set_title(f"Simulated schedule of {plural(total, 'block')}, seed {schedule.seed}{part}", loc="left")
    figure.colorbar(bars, ax=axes, label="block", ticks=MaxNLocator(integer=True))
