"""The picture of `--steps`: trees of additions, the total that they land in, and the error as it builds up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from fpsim.compute.steps import Steps, sum_of
from fpsim.report.formatting import elided, plural
from fpsim.report.pictures.styles import GREY, colour, outline_of, plain_ticks
from fpsim.report.results.result_sets import value_and_bits
from fpsim.report.results.steps import digits, error_text, owner_name, terms_of

# The trees of this many warps are drawn, each with up to _ENDS values. With at most _LABELLED, every value is written.
_TREES, _ENDS, _LABELLED = 4, 32, 10
_MARKS = {
    "a value": ("s", GREY),
    "a sum of several": ("D", "black"),
    "exact addition": ("o", "#AAAAAA"),
    "rounded up": ("^", colour(1)),
    "rounded down": ("v", colour(0)),
    "infinite or NaN": ("X", colour(3)),
}
_BEHIND = {"facecolor": "white", "edgecolor": "none", "pad": 1, "alpha": 0.85}


def _kind(error: float) -> str:
    if not np.isfinite(error):
        return "infinite or NaN"
    return "rounded up" if error > 0 else "rounded down" if error else "exact addition"


def _lost(error: float) -> str:
    return f"\nerror {error_text(error)}" if error and np.isfinite(error) else ""


def _mark(axes: Axes, place: tuple[float, float], kind: str, size: float) -> None:
    marker, shade = _MARKS[kind]
    axes.plot(*place, marker, color=shade, markersize=size, label=kind, zorder=3)


def _write(axes: Axes, place: tuple[float, float], text: str, above: bool) -> None:
    style: Any = {"ha": "center", "va": "bottom" if above else "top", "fontsize": 8, "bbox": _BEHIND}
    axes.annotate(text, place, xytext=(0, 7 if above else -7), textcoords="offset points", **style)


def _opened(steps: Steps, top: int) -> tuple[list[int], list[int]]:
    """The additions nearest `top`, lowest first, and from left to right the _ENDS or fewer values that they join."""
    n, children = steps.tree.n, steps.tree.nodes
    ends, waiting, opened = [top], [top], []
    for node in waiting:
        if node >= n and len(ends) + len(children[node - n]) - 1 <= _ENDS:
            at = ends.index(node)
            ends[at : at + 1] = children[node - n]
            waiting += children[node - n]
            opened.append(node)
    return sorted(opened), ends


def _draw_tree(axes: Axes, steps: Steps, top: int, left: float, alone: bool) -> tuple[float, float]:
    """A tree in the unit square from `left`, with its values on top. Returns where its sum is."""
    n = steps.tree.n
    opened, ends = _opened(steps, top)
    xs = {end: left + 0.05 + 0.9 * (i + 0.5) / len(ends) for i, end in enumerate(ends)}
    levels = dict.fromkeys(ends, 0)
    for node in opened:
        children = steps.tree.nodes[node - n]
        xs[node] = float(np.mean([xs[child] for child in children]))
        levels[node] = 1 + max(levels[child] for child in children)
    places = {node: (xs[node], 1 - levels[node] / max(levels[top], 1)) for node in xs}
    size = 7 if alone or len(ends) <= _LABELLED else 4
    labelled = alone and len(ends) <= _LABELLED
    for node in opened:
        for child in steps.tree.nodes[node - n]:
            axes.plot(*zip(places[child], places[node], strict=True), color="#BBBBBB", linewidth=0.8)
        error = steps.errors[node - n]
        _mark(axes, places[node], _kind(error), size + 1)
        if labelled or node == top or (alone and levels[node] >= levels[top] - 2 and levels[top] <= _LABELLED):
            _write(axes, places[node], digits(steps, steps.values[node]) + _lost(error) * alone, above=False)
    for end in ends:
        _mark(axes, places[end], "a value" if end < n else "a sum of several", size - 1)
        if labelled or end == top:
            _write(axes, places[end], f"x{end}\n" * (labelled and end < n) + digits(steps, steps.values[end]), True)
    return places[top]


def _draw_landings(axes: Axes, steps: Steps) -> None:
    """The first trees to finish, side by side, over the total that each then joins."""
    shown = steps.landings[: _TREES + (len(steps.landings) == _TREES + 1)]
    arrow: Any = {"arrowstyle": "->", "color": GREY, "shrinkA": 24 if len(shown) == 1 else 18, "shrinkB": 7}
    row = -0.5
    for k, each in enumerate(shown):
        x, y = _draw_tree(axes, steps, each.node, k, alone=len(shown) == 1)
        axes.text(k + 0.5, 1.26, f"{owner_name(steps, each)}: {terms_of(steps, each.node)}", ha="center", fontsize=9)
        axes.annotate("", (x, row), (x, y), arrowprops=arrow)
        _mark(axes, (x, row), _kind(each.error), 10)
        _write(axes, (x, row), digits(steps, each.after) + _lost(each.error), above=False)
    more = len(steps.landings) - len(shown)
    end = len(shown) + 0.35 * bool(more)
    axes.annotate("", (end, row), (-0.1, row), arrowprops={"arrowstyle": "->", "color": GREY})
    axes.text(-0.1, row + 0.04, "the total, from 0", fontsize=9)
    if more:
        axes.text(end, row + 0.04, f"{more:,} more land", fontsize=9, ha="right")
    axes.set(xlim=(-0.12, end + 0.02), ylim=(-0.85, 1.4))


def _draw_additions(axes: Axes, steps: Steps) -> None:
    if steps.landings:
        _draw_landings(axes, steps)
    elif steps.tree.n:
        _draw_tree(axes, steps, steps.tree.root, 0, alone=True)
        axes.set(xlim=(0, 1), ylim=(-0.25, 1.2))
    axes.set_axis_off()
    used = {line.get_label() for line in axes.lines}
    keys = [
        Line2D([], [], ls="", marker=m, color=shade, label=kind) for kind, (m, shade) in _MARKS.items() if kind in used
    ]
    if keys:
        axes.legend(handles=keys, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=len(keys), fontsize=9)


def _result(steps: Steps) -> str:
    return value_and_bits(steps.value, sum_of(steps).settings.result_format)[0]


def _draw_paths(totals: Axes, errors: Axes, steps: Steps) -> None:
    """The total and its error after each step, beside those of a seed that ends elsewhere."""
    by_landing = len(steps.landings) > 1
    for i, run in enumerate(filter(None, (steps, steps.rival))):
        sums = np.array([each.after for each in run.landings]) if by_landing else run.values[run.tree.n :]
        with np.errstate(all="ignore"):
            so_far = run.errors_so_far if by_landing else np.cumsum(run.errors)
        for axes, path in ((totals, sums), (errors, so_far)):
            few = len(path) < 40
            style: Any = {"color": ("black", colour(2))[i], "linewidth": 1, "marker": "o" * few, "markersize": 4}
            axes.plot(*outline_of(np.concatenate([[0], path])), label=f"seed {run.seed} gives {_result(run)}", **style)
    unit = f"{steps.atomics.unit}s landed" if steps.atomics and by_landing else "additions"
    for axes in (totals, errors):  # A path stops at an infinity, and the axis does not.
        axes.update_datalim([(len(sums), 0)])
    errors.axhline(0, color=GREY, linestyle=":")
    totals.set(xlabel=unit, ylabel="the total" if by_landing else "each addition's sum")
    errors.set(xlabel=unit, ylabel="rounding error so far")
    for axes in (totals, errors):
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        plain_ticks(axes)
    if steps.rival is not None:
        totals.set_title("Another seed takes another path,", loc="left")
        errors.set_title("so other digits are rounded off", loc="left")
        totals.legend(fontsize=9)


def sum_steps(figure: Figure, runs: Sequence[Steps]) -> None:
    """For each sum, its additions above, and its total and its error below."""
    figure.set_size_inches(10, 7.5 * len(runs))
    grid = figure.add_gridspec(2 * len(runs), 2, height_ratios=[3, 2] * len(runs))
    for i, steps in enumerate(runs):
        settings = sum_of(steps).settings
        where = (
            f" on a simulated {settings.device}" * settings.order.on_gpu + f", seed {steps.seed}" * sum_of(steps).seeded
        )
        how = f"{elided(str(settings.order), 40)}{where}; {settings.arithmetic}"
        additions = figure.add_subplot(grid[2 * i, :])
        title = f"The {sum_of(steps).name} of {plural(steps.tree.n, 'value')} is {_result(steps)}  ({how})"
        additions.set_title(title, loc="left")
        _draw_additions(additions, steps)
        _draw_paths(figure.add_subplot(grid[2 * i + 1, 0]), figure.add_subplot(grid[2 * i + 1, 1]), steps)
