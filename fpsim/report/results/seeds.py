"""What the seed does to one sum, in words: which warps finish first, and why that changes the result or cannot."""

from __future__ import annotations

from collections.abc import Iterable

from fpsim.compute.atomics import Atomics, atomics_of
from fpsim.compute.operations.base import Operation
from fpsim.compute.operations.summation import Summation
from fpsim.compute.reductions import REDUCTIONS
from fpsim.compute.result import Result, operation_of
from fpsim.compute.rivals import other_seeds, rival_of
from fpsim.compute.steps import QUICK_TERMS
from fpsim.limits import TREE_LEAVES
from fpsim.report.formatting import paragraph, plural, table
from fpsim.report.results.result_sets import value_and_bits
from fpsim.report.terms import digits_kept

_FIRST = 5


def in_turn(owners: Iterable[int], count: int) -> str:
    """The first few of `count` warps or blocks, such as "23, 26, 37, ..."."""
    return ", ".join(map(str, list(owners)[:_FIRST])) + (", ..." if count > _FIRST else "")


def _warps(atomics: Atomics) -> int:
    return int(atomics.warp_of(atomics.n - 1)) + 1


def no_race(operation: Operation) -> str | None:
    """Why no seed can change an atomic order's result, where it has too few terms for that; and what to try."""
    atomics = atomics_of(operation)
    if atomics is None or not operation.settings.order.seeded or operation.settings.arithmetic.stochastic:
        return None
    unit, size = ("block", atomics.threads) if atomics.unit == "block" else ("warp", atomics.warp_size)
    count = _warps(atomics) if atomics.unit == "thread" else atomics.count
    if count == 1:
        reason = f"One {unit} holds all the values, and one {unit} has one order."
    elif count == 2 and atomics.unit != "thread" and getattr(operation, "start", None) is None:
        reason = f"Two {unit}s hold all the values, and their two sums give the same total either way round."
    else:
        return None
    if atomics.n > atomics.blocks * atomics.threads:
        return f"{reason} Try three blocks or more."
    most = size * (1 if atomics.unit == "thread" else 2)
    return f"{reason} Try more than {most:,} values, or --order shuffle, which mixes the values themselves."


def why_one_result(operation: Operation) -> str:
    """Why several seeds all gave the same bits."""
    order = operation.settings.order
    if not operation.seeded:
        few = (operation.n or 0) <= 2 * operation.settings.device.warp_size
        return f"Order {order} does the same arithmetic on every run. Try --order {'shuffle' if few else 'random'}."
    if order.seeded:
        return no_race(operation) or (
            "The seed picks the order of the additions, but these seeds gave the same total. That happens where few "
            "additions round, or few can change places."
        )
    return "The seed picks which way each addition rounds, but these seeds gave the same total."


def _finishers(result: Result) -> tuple[str, int, int, str]:
    """What finishes in turn, which is "warp" or "block"; its threads; how many hold data; and the first few."""
    operation, schedule = operation_of(result), result.schedule
    assert schedule is not None
    atomics = atomics_of(operation)
    if atomics is not None and atomics.unit == "block":
        unit, size, turns = "block", atomics.threads, schedule.block_order[schedule.block_order < atomics.count]
    else:
        unit, size, turns = "warp", operation.settings.device.warp_size, schedule.warp_order
        turns = operation.warps_with_data(turns) if atomics is None else turns[turns < _warps(atomics)]
    return unit, size, len(turns), in_turn(turns[:_FIRST].tolist(), len(turns))


def schedule_rows(result: Result, brief: bool) -> list[tuple[str, str]]:
    """How the simulated GPU shared out the work, and who finished first. Unless `brief`, also why none can race."""
    if result.schedule is None:
        return []
    operation = operation_of(result)
    unit, size, count, first = _finishers(result)
    text = f"{plural(count, 'group')} of {size} threads"
    if reason := no_race(operation):
        return [(f"{unit}s", text if brief else f"{text}. {reason}")]
    if not operation.settings.order.seeded:
        return [(f"{unit}s", f"{text}; which finishes first cannot change this result")]
    return [(f"{unit}s", f"{text} add to the total as they finish: {first}")]


def two_seeds_lines(result: Result) -> list[str]:
    """Why the seed changes a sum that ends in atomic additions. A short sum is run under another seed, to show it."""
    operation = operation_of(result)
    atomics = atomics_of(operation)
    if atomics is None or result.schedule is None or not operation.settings.order.seeded or no_race(operation):
        return []
    assert isinstance(operation, Summation)
    unit, fmt = _finishers(result)[0], operation.working.format
    text = (
        f"A GPU shares the values among {unit}s, which work at the same time. Each adds to the total when it finishes, "
        f"and the seed picks who finishes first. {fmt} keeps {digits_kept(fmt)}, so an addition may round, and what "
        "it loses depends on the total so far."
    )
    if operation.settings.arithmetic.stochastic:
        text += " The seed also picks which way it rounds."
    if operation.name in REDUCTIONS and atomics.n <= TREE_LEAVES:
        text += " Watch with --steps."
    lines = ["", "Why another seed can give another sum", *paragraph(text, "  ")]
    if atomics.n > QUICK_TERMS:
        return lines
    if (rival := rival_of(operation, result.seed, result.item())) is None:
        seeds = other_seeds(operation, result.seed)
        return [*lines, f"  With these values, seeds {seeds[0]} to {seeds[-1]} all give this result too."]
    rows = [
        [f"seed {each.seed}", f"{unit}s {_finishers(each)[3]}", f"give {value_and_bits(each.value, each.format)[0]}"]
        for each in (result, rival)
    ]
    return [*lines, *table(rows, indent="    ")]
