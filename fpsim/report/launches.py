"""The text of a launch, its schedule and its statistics."""

from __future__ import annotations

import numpy as np

from fpsim.array.containers import Array
from fpsim.gpu.launching import Launch
from fpsim.gpu.machine.schedule import Schedule
from fpsim.gpu.machine.stats import Stats
from fpsim.report.formatting import duration, labelled, number, plural

# How many of an array's elements fit on a line.
_SHOWN = 6


def leading(values: Array) -> str:
    first = ", ".join(map(str, values.flat[:_SHOWN]))
    return first + (", ..." if values.size > _SHOWN else "")


def _grid(schedule: Schedule) -> str:
    return f"{plural(len(schedule.block_start), 'block')} of {plural(schedule.warps_per_block, 'warp')}"


def _finishing_rows(schedule: Schedule) -> list[tuple[str, str]]:
    return [("first blocks", leading(schedule.block_order)), ("first warps", leading(schedule.warp_order))]


def _stats_rows(stats: Stats) -> list[tuple[str, str]]:
    contention = f", at most {stats.atomic_contention:,} on one address" if stats.atomics else ""
    intensity = f"{number(stats.arithmetic_intensity)} flops a byte, where the ridge is at {number(stats.ridge)}"
    return [
        ("occupancy", f"{stats.occupancy:.1%} of the warp slots; {stats.lane_utilisation:.1%} of the lanes do work"),
        ("work", f"{plural(stats.flops, 'flop')} and {plural(stats.bytes, 'byte')}: {intensity}"),
        ("atomics", f"{stats.atomics:,}{contention}"),
        ("time", f"{duration(stats.seconds)} on the model's clock, limited by {stats.limited_by}"),
        *([("race", str(race)) for race in stats.races] or [("races", "none found")]),
    ]


def caveat_rows(launch: Launch) -> list[tuple[str, str]]:
    """The instructions that ran with no bit-exact model, and the launch's notes."""
    rows = [("approximate", str(approximation)) for approximation in launch.approximate]
    if rows:
        rows.append(("bits", "not exact: these instructions have no bit-exact model, so a GPU's results may differ"))
    return rows + [("note", note) for note in launch.notes]


def stats_text(stats: Stats) -> str:
    """What a launch did, and what it would cost."""
    return "\n".join(["statistics of a simulated launch", *labelled(_stats_rows(stats))])


def schedule_text(schedule: Schedule) -> str:
    """Which blocks and warps finished first."""
    rows = [
        *_finishing_rows(schedule),
        ("last warp", f"finishes at cycle {number(schedule.warp_end.max())} of the model's clock"),
        ("atomics", f"{plural(len(schedule.atomic_time), 'instruction')} on global memory"),
    ]
    sms = plural(len(np.unique(schedule.block_sm)), "SM")
    return "\n".join([f"simulated schedule of {_grid(schedule)} on {sms}, seed {schedule.seed}", *labelled(rows)])


def launch_text(launch: Launch) -> str:
    """A launch's outputs, its schedule and its cost."""
    schedule = launch.schedule
    title = f"launch of {_grid(schedule)} on a simulated {launch.device}, seed {schedule.seed} ({launch.engine})"
    outputs = [(f"outputs[{i}]", f"shape {out.shape}: {leading(out)}") for i, out in enumerate(launch.outputs)]
    rows = [*outputs, *caveat_rows(launch), *_finishing_rows(schedule), *_stats_rows(launch.stats)]
    return "\n".join([title, "", *labelled(rows)])
