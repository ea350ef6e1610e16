"""The pictures of `fpsim sweep`, error against size, and of `fpsim train`, two runs step by step."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fpsim.array.containers import Array
from fpsim.report.pictures.styles import GREY, MARKERS, colour, logarithmic
from fpsim.report.sweeps import fixed_settings, has_backward_error, series_label
from fpsim.report.training import run_labels
from fpsim.studies.sweeps import Sweep, root_mean_square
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


def _draw_bounds(axes: Axes, sweep: Sweep) -> None:
    """Each series' bounds, over the errors already drawn. One too large to say anything is cut off."""
    errors = np.concatenate([line.get_ydata() for line in axes.lines])
    ceiling = _HEADROOM * np.fmax.reduce(errors, initial=_VACUOUS)
    shown = [errors]
    for i, rows in enumerate(sweep.series.values()):
        for column, (style, _) in _BOUNDS.items():
            sizes, bounds = root_mean_square(rows, column, per="magnitude")
            axes.plot(sizes, _drawable(bounds), style, color=colour(i), linewidth=0.9)
            shown.append(_drawable(bounds))
    heights = np.concatenate(shown)
    if (heights > ceiling).any():
        axes.set_ylim(min(np.nanmin(heights), _VACUOUS) / _HEADROOM, ceiling)


def growth(figure: Figure, sweep: Sweep) -> None:
    """Errors against n, with the fitted exponents. Sums have a backward error, which is drawn under its bounds."""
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
            sizes, errors = root_mean_square(rows, column)
            line = axes.plot(sizes, _drawable(errors), color=colour(i), marker=marker, markersize=4)[0]
        handles.append(line)
        slope = getattr(fit, fitted)
        labels.append(series_label(fit.label, rows, 44) + ("" if slope is None else f" ({fitted} slope {slope:.2f})"))
    if of_sums:
        _draw_bounds(panels[1], sweep)
        for style, label in _BOUNDS.values():
            handles.append(Line2D([], [], color=GREY, linestyle=style, linewidth=0.9))
            labels.append(label)
    for axes, column in zip(panels, columns, strict=True):
        axes.set(xlabel="number of terms, n", ylabel=_ERRORS[column])
        drawn = any(np.isfinite(np.asarray(line.get_ydata(), dtype=float)).any() for line in axes.lines)
        logarithmic(axes, "xy" if drawn else "")
    fixed = fixed_settings(sweep)
    figure.suptitle(f"{fixed}; root mean square of {sweep.settings['runs']} seed(s)", fontsize=10)
    across = min(3, 130 // (max(map(len, labels)) + 8))
    legend = figure.legend(handles, ["-"] * len(labels), loc="outside lower center", ncols=across)
    # Named afterwards, since matplotlib before 3.10 drops an entry whose label starts with an underscore.
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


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
    loss.legend(lines, run_labels(training))
    error.set_xlabel("step")
    synthetic = ", synthetic series" if training.settings["series"] == "synthetic" else ""
    gap.set_title(f"Two runs from the same weights, learning rate {training.settings['lr']}{synthetic}", loc="left")
