"""The text of `--steps`: a sum's additions, with their values and errors. A long list shows its start and its end."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from fpsim.compute.atomics import Atomics
from fpsim.compute.rivals import other_seeds
from fpsim.compute.steps import QUICK_TERMS, Landing, Steps, sum_of
from fpsim.ieee.decimals import approximate
from fpsim.report.formatting import listed, number, paragraph, plural, table
from fpsim.report.results.result_sets import value_and_bits
from fpsim.report.results.seeds import in_turn, why_one_result
from fpsim.report.terms import digits_kept
from fpsim.trees.drawing import term_list

# A table of up to _WHOLE rows is shown whole. A longer one keeps its first _HEAD and its last _TAIL.
_WHOLE, _HEAD, _TAIL = 32, 8, 3
# Up to this many warps all show their trees, and show how another seed lands them. Of more, two show their trees.
_FEW = 4


def digits(steps: Steps, value: float) -> str:
    """A value with digits enough that a reader can check an addition, and see what it lost."""
    formats = [sum_of(steps).working.format, sum_of(steps).settings.storage, *set(steps.tree.wide.values())]
    return approximate(value, 17 if any(fmt.precision > 24 for fmt in formats) else 9)


def error_text(error: float) -> str:
    """An addition's error. That of an infinity or a NaN has no size."""
    return "-" if not math.isfinite(error) else number(error, signed=True) if error else "none"


def owner_name(steps: Steps, landing: Landing) -> str:
    assert steps.atomics is not None
    return f"{steps.atomics.unit} {landing.owner}"


def terms_of(steps: Steps, node: int) -> str:
    """The terms under a node, such as "x32 to x63"."""
    terms = steps.tree.leaves(node)
    return f"x{terms[0]} to x{terms[-1]}" if 2 < len(terms) == terms[-1] - terms[0] + 1 else term_list(terms)


def _table(heading: list[str], count: int, row: Callable[[int], list[str]], noun: str) -> list[str]:
    """Rows 0 to count - 1 under a heading, with a line in place of the middle ones if there are many."""
    shown = range(count) if count <= _WHOLE else [*range(_HEAD), *range(count - _TAIL, count)]
    lines = table([heading, *map(row, shown)], "r" * len(heading), "   ")
    if count > _WHOLE:
        lines.insert(1 + _HEAD, f"     ... {count - len(shown):,} more {noun} ...")
    return lines


def _sum_cells(steps: Steps, node: int) -> list[str]:
    """An addition as cells. One of many operands adds the rest to the first exactly, and one of one only rounds."""
    i = node - steps.tree.n
    count = len(steps.tree.nodes[i])
    left, second, result = (digits(steps, x) for x in (*steps.operands(node), steps.values[node]))
    right = {1: "nothing", 2: second}.get(count, f"{count - 1:,} more")
    return [left, "+", right, "=", result, error_text(steps.errors[i])]


def _each_addition(steps: Steps, nodes: Sequence[int]) -> list[str]:
    names = {node: f"s{k}" for k, node in enumerate(nodes, 1)}

    def row(k: int) -> list[str]:
        operands = [names.get(child, f"x{child}") for child in steps.tree.nodes[nodes[k] - steps.tree.n]]
        joined = " + ".join(operands if len(operands) < 4 else [operands[0], "...", operands[-1]])
        return [f"{names[nodes[k]]} = {joined}", *_sum_cells(steps, nodes[k])]

    return _table(["addition", "", "", "", "", "rounded sum", "error"], len(nodes), row, "additions")


def _each_level(steps: Steps, levels: Sequence[list[int]]) -> list[str]:
    with np.errstate(all="ignore"):
        order = np.concatenate(levels) - steps.tree.n
        so_far = np.cumsum(steps.errors[order])[np.cumsum([len(level) for level in levels]) - 1]
    chain = len(order) == len(levels)

    def row(k: int) -> list[str]:
        count = [] if chain else [f"{len(levels[k]):,}"]
        return [f"{k + 1:,}", *count, *_sum_cells(steps, levels[k][0]), error_text(so_far[k])]

    start = ["addition", "total so far"] if chain else ["level", "additions", "the first of them"]
    heading = [*start, "", "", "", "rounded sum", "its error", "all errors so far"]
    return _table(heading, len(levels), row, "additions" if chain else "levels")


def _tree_lines(steps: Steps, top: int, most: int) -> list[str]:
    """Each addition under `top` if there are at most `most`, and else one from each level."""
    levels = steps.levels(top)
    if not levels:
        return ["   nothing to add"]
    if sum(map(len, levels)) <= most:
        return _each_addition(steps, sorted(node for level in levels for node in level))
    return _each_level(steps, levels)


def _trees_lines(steps: Steps, atomics: Atomics) -> list[str]:
    unit, landings = atomics.unit, steps.landings
    size = atomics.threads if unit == "block" else atomics.warp_size
    strided = atomics.n > atomics.blocks * atomics.threads
    held = "adds up its share" if strided else "holds one"
    fixed = "" if sum_of(steps).working.stochastic else " No seed changes these trees."
    lines = paragraph(
        f"1. A GPU runs its threads in groups of {size}, called {unit}s. Each thread {held} of the values x0, x1, ... "
        f"A {unit} adds those in pairs, then the pairs' sums in pairs, and so on: a tree.{fixed}"
    )
    shown = landings if len(landings) <= _FEW else landings[:2]
    for each in shown:
        lines += ["", f"  {owner_name(steps, each)} adds {terms_of(steps, each.node)}"]
        lines += _tree_lines(steps, each.node, _WHOLE if len(landings) == 1 else _HEAD)
    if more := len(landings) - len(shown):
        lines += ["", f"  {plural(more, f'more {unit}')} do likewise. --json lists every addition."]
    return lines


def _landing_lines(steps: Steps) -> list[str]:
    def row(k: int) -> list[str]:
        each = steps.landings[k]
        before, added, after = (digits(steps, x) for x in (each.before, each.added, each.after))
        errors = map(error_text, (each.error, steps.errors_so_far[k]))
        return [owner_name(steps, each), before, "+", added, "=", after, *errors]

    heading = ["", "total so far", "", "it adds", "", "rounded sum", "its error", "all errors so far"]
    return _table(heading, len(steps.landings), row, "atomic additions")


def _atomic_lines(steps: Steps, atomics: Atomics) -> list[str]:
    if atomics.unit == "thread":
        lines = []
        start = (
            f"A GPU runs its threads in groups of {atomics.warp_size}, called warps. Each thread adds one value to the "
            "total, when its warp finishes."
        )
    else:
        lines = [*_trees_lines(steps, atomics), ""]
        when = "as it finishes" if sum_of(steps).settings.order.seeded else "in turn"
        start = f"2. Each {atomics.unit} adds its sum to the total, {when}."
    fmt = sum_of(steps).working.format
    atomic = f"These additions are atomic: they land one at a time. {fmt} keeps {digits_kept(fmt)}, so each may round."
    if atomics.unit != "thread":
        atomic += " The last column also counts the errors in the trees."
    return [*lines, *paragraph(f"{start} {atomic}"), "", *_landing_lines(steps)]


def _preface(steps: Steps) -> str:
    """How to read the table of an order that has no atomic additions."""
    count, operation = len(steps.tree.nodes), sum_of(steps)
    if count <= _WHOLE:
        text = "The values are x0, x1 and so on, and the sums along the way are s1, s2 and so on."
    elif count == steps.tree.depth:
        text = "The values join one running total, one at a time."
    else:
        text = "The additions form a tree, in which each level adds sums from the levels before. --json lists them all."
    wider = {operation.working.format, *steps.tree.wide.values()} - {operation.settings.arithmetic.format}
    return text + "".join(f" This order keeps sums in {fmt}." for fmt in wider)


def _result(steps: Steps) -> str:
    fmt = sum_of(steps).settings.result_format
    return "{} ({})".format(*value_and_bits(steps.value, fmt))


def _closing(steps: Steps) -> str:
    """How the last addition becomes the result, and the errors become its error."""
    why, count = steps.why, sum_of(steps).task.divisor
    divided = f"Divided by {count:,}, the" if sum_of(steps).averages else "The"
    if why.total is None:
        return f"{divided} result is {_result(steps)}. A value is infinite or NaN, so the errors have no total."
    parts = {"converting the inputs": why.reading, "the additions": why.adding, "the last rounding": why.finishing}
    shares = [f"{number(part, signed=True)} from {name}" for name, part in parts.items() if part]
    if not shares:
        return f"{divided} result is {_result(steps)}, which is exact."
    return f"{divided} result is {_result(steps)}. Its error is {listed(shares)}."


def _rival_lines(steps: Steps) -> list[str]:
    """Why another seed gives another sum, or why none does."""
    if (rival := steps.rival) is None:
        seeds = other_seeds(sum_of(steps), steps.seed)
        same = f"Seeds {seeds[0]} to {seeds[-1]} give this result too. " if seeds else ""
        return paragraph(same + why_one_result(sum_of(steps)))
    atomics, order = steps.atomics, sum_of(steps).settings.order
    if not order.seeded:
        change = "the order is the same, but stochastic rounding goes other ways"
    elif atomics is None:
        change = "the values are added in another order"
    elif atomics.n > QUICK_TERMS:
        change = f"the {atomics.unit}s land in another order"
    else:
        turns = in_turn((each.owner for each in rival.landings[: _WHOLE + 1]), atomics.count)
        change = f"the {atomics.unit}s land in the order {turns}"
    text = f"With --seed {rival.seed}, {change}{'' if change.endswith('.') else '.'}"
    if order.seeded:
        text += " The totals along the way differ, so other digits are rounded off."
    lines = paragraph(f"{text} That result is {_result(rival)}.")
    return [*lines, "", *_landing_lines(rival)] if atomics and atomics.count <= _FEW else lines


def steps_lines(steps: Steps, label: str) -> list[str]:
    """The additions in order, the result that they give, and what another seed changes."""
    if (atomics := steps.atomics) is not None:
        body = _atomic_lines(steps, atomics)
    else:
        body = [*paragraph(_preface(steps)), "", *_tree_lines(steps, steps.tree.root, _WHOLE)]
    return ["", f"Step by step ({label})", "", *body, "", *paragraph(_closing(steps)), *_rival_lines(steps)]


def steps_text(steps: Steps) -> str:
    """What `--steps` prints."""
    settings = sum_of(steps).settings
    device = f" on a simulated {settings.device}" if settings.order.on_gpu else ""
    return "\n".join(steps_lines(steps, f"{settings.order}{device}, seed {steps.seed}")).lstrip()
