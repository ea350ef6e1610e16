"""The pictures of `fpsim sweep`, error against size or condition, and of `fpsim train`, two runs step by step."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fpsim.array.containers import Array
from fpsim.report.formatting import plural
from fpsim.report.pictures.styles import GREY, MARKERS, colour, logarithmic
from fpsim.report.sweeps import fixed_settings, has_backward_error, series_label
from fpsim.report.training import run_labels
from fpsim.studies.sweep_rows import SweepRow
from fpsim.studies.sweeps import Sweep, root_mean_square, series_of
from fpsim.studies.training import Training

_BOUNDS: dict[str, tuple[Any, str]] = {
    "bound": ("--", "worst-case bound"),
    "probabilistic_bound": (":", "probabilistic bound"),
}
_ERRORS = {
    "error": "|error|",
    "forward_error": "forward error, |error| / |exact|",
    "backward_error": "backward error, |error| / sum of |terms|",
}
# Returning zero has a backward error of at most this, so a larger bound says nothing.
_VACUOUS = 1.0
_HEADROOM = 3


def _drawable(values: Array) -> Array:
    """Only positive finite values have a place on a log scale."""
    return np.where(np.isfinite(values) & (values > 0), values, np.nan)


def _draw_bounds(axes: Axes, sweep: Sweep) -> list[str]:
    """Each series' bounds, over the errors already drawn. One too large to say anything is cut off.

    Returns the columns of those that can be seen.
    """
    errors = np.concatenate([line.get_ydata() for line in axes.lines])
    ceiling = _HEADROOM * np.fmax.reduce(errors, initial=_VACUOUS)
    shown, seen = [errors], set()
    for i, rows in enumerate(sweep.series.values()):
        for column, (style, _) in _BOUNDS.items():
            sizes, bounds = root_mean_square(rows, column, per="magnitude")
            if len(sizes) == 1:  # A line needs two ends.
                sizes, bounds = sizes * np.array([0.9, 1.1]), bounds.repeat(2)
            axes.plot(sizes, _drawable(bounds), linestyle=style, color=colour(i), linewidth=0.9)
            shown.append(_drawable(bounds))
            seen.update([column] * bool((shown[-1] <= ceiling).any()))
    heights = np.concatenate(shown)
    if (heights > ceiling).any():
        axes.set_ylim(min(np.nanmin(heights), _VACUOUS) / _HEADROOM, ceiling)
    return [column for column in _BOUNDS if column in seen]


def _legend(figure: Figure, handles: list[Any], labels: list[str], bounds: list[str]) -> None:
    """The series, and then the kinds of bound that were drawn."""
    handles = handles + [Line2D([], [], color=GREY, linestyle=_BOUNDS[each][0], linewidth=0.9) for each in bounds]
    labels = labels + [_BOUNDS[each][1] for each in bounds]
    across = max(min(3, 130 // (max(map(len, labels)) + 8)), 1)
    legend = figure.legend(handles, ["-"] * len(labels), loc="outside lower center", ncols=across)
    # Named afterwards, since matplotlib before 3.10 drops an entry whose label starts with an underscore.
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def _column(rows: list[SweepRow], name: str) -> Array:
    return np.array([row[name] for row in rows], dtype=float)


def _against_condition(figure: Figure, sweep: Sweep) -> None:
    """Each run's forward error at the condition that its data really has, under the worst-case bound."""
    series = series_of(sweep.rows, apart_from="data")
    figure.set_size_inches(8, 5 + 0.1 * len(series))
    axes = figure.subplots()
    handles, labels, bounded = [], [], False
    errors = _drawable(_column(sweep.rows, "forward_error"))
    ceiling = 10 * _HEADROOM * np.fmax.reduce(errors, initial=_VACUOUS)
    for i, (label, members) in enumerate(series.items()):
        rows = sorted(members, key=lambda row: np.nan_to_num(row["condition"], nan=np.inf))
        conditions = _drawable(_column(rows, "condition"))
        style: Any = {"color": colour(i), "marker": MARKERS[i % len(MARKERS)], "markersize": 5, "fillstyle": "none"}
        handles += axes.plot(conditions, _drawable(_column(rows, "forward_error")), linestyle="", **style)
        exact = sum(row["error"] == 0 for row in rows)
        labels.append(series_label(label, rows, 44) + (f" (not drawn: {exact} with no error)" if exact else ""))
        with np.errstate(all="ignore"):
            bounds = _drawable(_column(rows, "bound") / _column(rows, "magnitude") * conditions)
        # The bound is proportional to the condition. It runs on a little, so that one condition also gives a line.
        ends, reach = [0, *range(len(rows)), -1], np.array([0.8, *[1] * len(rows), 1.25])
        axes.plot(conditions[ends] * reach, bounds[ends] * reach, _BOUNDS["bound"][0], color=colour(i), linewidth=0.9)
        bounded |= bool((bounds <= ceiling).any())
    axes.axhline(_VACUOUS, color=GREY, linewidth=0.6)
    axes.text(
        0.01,
        _VACUOUS,
        "above here, no digit is right",
        color=GREY,
        fontsize=8,
        va="bottom",
        transform=axes.get_yaxis_transform(),
    )
    axes.set_ylim(np.fmin.reduce(errors, initial=_VACUOUS) / _HEADROOM, ceiling)
    axes.set(xlabel="condition: the sum of |terms|, over |the exact answer|", ylabel=_ERRORS["forward_error"])
    reached = _drawable(_column(sweep.rows, "condition"))
    low, high = np.nan_to_num([np.fmin.reduce(reached), np.fmax.reduce(reached)], nan=1)
    axes.set_xlim(low / _HEADROOM, high * _HEADROOM)
    logarithmic(axes, "xy")
    axes.set_title(f"{fixed_settings(sweep)}; n = {sweep.settings['n'][0]:,}; a point for each run", loc="left")
    _legend(figure, handles, labels, ["bound"] * bounded)


def growth(figure: Figure, sweep: Sweep) -> None:
    """Errors against n, with the fitted exponents. Sums have a backward error, which is drawn under its bounds.

    At a single size, data that was made to differ in condition is drawn against that instead.
    """
    conditioned = any(data.startswith(("conditioned", "cancelling")) for data in sweep.settings["data"])
    if len(sweep.settings["n"]) == 1 and conditioned and has_backward_error(sweep):
        _against_condition(figure, sweep)
        return
    figure.set_size_inches(9, 4.4 + 0.1 * len(sweep.series))
    of_sums = has_backward_error(sweep)
    fitted = "backward" if of_sums else "forward"
    columns = ("forward_error", "backward_error") if of_sums else ("error", "forward_error")
    panels = figure.subplots(1, 2)
    handles = []
    labels = []
    for i, (fit, rows) in enumerate(zip(sweep.growth, sweep.series.values(), strict=True)):
        marker = MARKERS[i % len(MARKERS)]
        for axes, column in zip(panels, columns, strict=True):
            places, errors = root_mean_square(rows, column)
            line = axes.plot(places, _drawable(errors), color=colour(i), marker=marker, markersize=4)[0]
        handles.append(line)
        slope = getattr(fit, fitted)
        labels.append(series_label(fit.label, rows, 44) + ("" if slope is None else f" ({fitted} slope {slope:.2f})"))
    bounds = _draw_bounds(panels[1], sweep) if of_sums else []
    for axes, column in zip(panels, columns, strict=True):
        axes.set(xlabel="number of terms, n", ylabel=_ERRORS[column])
        drawn = any(np.isfinite(np.asarray(line.get_ydata(), dtype=float)).any() for line in axes.lines)
        logarithmic(axes, "xy" if drawn else "")
        if len(sizes := sweep.settings["n"]) == 1:
            axes.set_xticks(sizes, [f"{sizes[0]:,}"])
            axes.set_xticks([], minor=True)
    fixed = fixed_settings(sweep)
    figure.suptitle(f"{fixed}; root mean square of {plural(sweep.settings['runs'], 'seed')}", fontsize=10)
    _legend(figure, handles, labels, bounds)


def divergence(figure: Figure, training: Training) -> None:
    """The weight gap, both losses and the gradient's rounding error, step by step."""
    figure.set_size_inches(8, 7)
    gap, loss, error = figure.subplots(3, sharex=True)
    steps = np.arange(len(training.weight_gap)) + 1
    gap.plot(steps, _drawable(training.weight_gap), color="black", linewidth=1.2)
    if training.first_difference is None:
        gap.text(0.5, 0.5, "the runs are identical, bit for bit", transform=gap.transAxes, ha="center")
    lines = []
    for i in range(2):
        style = "--" if i else "-"
        lines += loss.plot(steps, _drawable(training.loss[i]), color=colour(i), linewidth=1, linestyle=style)
        error.plot(steps, _drawable(training.gradient_error[i]), color=colour(i), linewidth=0.5, alpha=0.8)
    panels = (
        (gap, "largest weight gap", training.weight_gap),
        (loss, "loss", training.loss),
        (error, "gradient's rounding error", training.gradient_error),
    )
    for axes, label, values in panels:
        axes.set_ylabel(label)
        logarithmic(axes, "y" if np.isfinite(_drawable(values)).any() else "")
    loss.legend(lines, run_labels(training), loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0)
    error.set_xlabel("step")
    synthetic = ", synthetic series" if training.settings["series"] == "synthetic" else ""
    gap.set_title(f"Two runs from the same weights, learning rate {training.settings['lr']}{synthetic}", loc="left")
