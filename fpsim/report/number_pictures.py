"""Pictures of single values and of errors."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np

from fpsim.compute.result import Result, operation_of
from fpsim.errors import UnsupportedError
from fpsim.explaining.blame import costliest_step
from fpsim.explaining.explanation import Explanation
from fpsim.ieee.decimals import apart, decimal_digits, distinguishing
from fpsim.ieee.formats import Format, binade
from fpsim.report.arrays import has_scale, scaled_errors
from fpsim.report.layout import elided, number, plural
from fpsim.report.results import device_phrase, formats_phrase
from fpsim.report.styles import GREY, colour
from fpsim.studies.ensembles import Ensemble

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# How many ULPs a number line shows on each side.
_EDGE = Fraction(13, 5)


def _label(result: Result) -> str:
    return elided(result.settings["order"], 40) + device_phrase(result)


def _number_line(axes: Any, fmt: Format, stored: int, exact: Fraction | None, title: str) -> None:
    sign = 0 if stored == fmt.nan_bits else stored & fmt.sign_bit
    patterns = [stored if fmt.classify(stored) not in ("nan", "infinite") else fmt.max_finite_bits | sign]
    for _ in range(2):
        reach = fmt.next_down(patterns[0]), *patterns, fmt.next_up(patterns[-1])
        patterns = [bits for bits in reach if bits is not None and fmt.classify(bits) != "infinite"]
    values = [Fraction(fmt.decode(bits)) for bits in patterns]
    centre = values[len(values) // 2]
    unit = fmt.ulp(centre)
    places = [float((value - centre) / unit) for value in values]
    axes.plot(places, [0] * len(places), "|", color=GREY, markersize=18)
    if stored in patterns:
        axes.plot(places[patterns.index(stored)], 0, "o", color=colour(0), markersize=9, label="stored")
    if exact is not None:
        offset = (exact - centre) / unit
        beyond = "" if abs(offset) <= _EDGE else f", {number(abs(offset))} ULPs off the scale"
        axes.plot(
            float(max(min(offset, _EDGE), -_EDGE)), 0.35, "v", color=colour(1), markersize=9, label=f"exact{beyond}"
        )
    axes.axhline(0, color=GREY, linewidth=1, zorder=0)
    labels = [f"{elided(distinguishing(bits, fmt, exact), 26)}\n{fmt.hex(bits)[:20]}" for bits in patterns]
    # Below a power of two the ticks are twice as close, so every other long label drops down.
    if fmt.width > 32 and np.diff(places).min() < 1:
        labels[1::2] = [f"\n\n{label}" for label in labels[1::2]]
    axes.set_xticks(places, labels, fontsize=8 if fmt.width <= 32 else 7)
    axes.set(xlim=(-2.8, 2.8), ylim=(-0.4, 1.2), yticks=[])
    axes.spines[["left", "bottom"]].set_visible(False)
    axes.tick_params(length=0)
    axes.set_title(f"{title}; spacing {number(unit)} = 2^{binade(unit)}", loc="left", fontsize=10)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="upper right", ncols=2)


def _draw_explanation(axes: Any, explanation: Explanation) -> None:
    """A number among its neighbours. For an expression, that of the step whose rounding cost the most."""
    fmt = explanation.arithmetic.format
    steps = explanation.steps
    value = elided(distinguishing(explanation.bits, fmt, explanation.exact), 26)
    title = f"{elided(steps[-1].text if steps else explanation.input, 40)} is {value} in {fmt}"
    step = costliest_step(steps) if len(steps) > 1 else None
    if step is None:
        _number_line(axes, fmt, explanation.bits, explanation.exact, title)
        return
    if explanation.exact is not None and explanation.error:
        title += (
            f", and {elided(apart(explanation.exact, explanation.value, decimal_digits(fmt)), 26)} with no rounding"
        )
    stored = elided(distinguishing(step.bits, step.format, step.unrounded), 26)
    error = "" if step.error is None else f" (error {number(step.error, signed=True)})"
    title += f"\nThe costliest rounding: {elided(step.text, 30)} becomes {stored}{error}"
    _number_line(axes, step.format, step.bits, step.unrounded, title)


def number_lines(figure: Figure, explanations: Sequence[Explanation]) -> None:
    """A stored value among its neighbours, and the exact one between them. A comparison has a line for each side."""
    sides = []
    for explanation in explanations:
        sides.append(explanation)
        if explanation.comparison is not None:
            sides.append(explanation.comparison.right)
    figure.set_size_inches(10, 0.3 + 1.8 * len(sides))
    for axes, side in zip(figure.subplots(len(sides), squeeze=False)[:, 0], sides, strict=True):
        _draw_explanation(axes, side)


def _ulps_label(result: Result) -> str:
    n = operation_of(result).n
    terms = "" if n is None else f"{n:,} terms, "
    return f"error in ULPs; the dotted line is the exact answer ({terms}{formats_phrase(result)})"


def _error_bars(figure: Figure, ensembles: Sequence[Ensemble]) -> None:
    """Where no seed changes a result, there is no spread to draw: a bar from the exact answer to each result."""
    figure.set_size_inches(8, 1.6 + 0.45 * len(ensembles))
    axes = figure.subplots()
    results = [runs.first for runs in ensembles]
    places = range(len(results))
    lengths = np.nan_to_num([result.ulps for result in results], nan=0, posinf=0, neginf=0)
    bars = axes.barh(places, lengths, height=0.6, color=[colour(i) for i in places])
    axes.bar_label(bars, [number(result.ulps, signed=True) for result in results], padding=4)
    axes.axvline(0, color=GREY, linestyle=":")
    # Room for a label at either end, and for at least the half ULP of a correctly rounded answer.
    low, high = lengths.min(initial=-0.5), lengths.max(initial=0.5)
    axes.set_xlim(low - (high - low) / 7, high + (high - low) / 7)
    axes.set_yticks(places, [_label(result) for result in results])
    axes.invert_yaxis()
    axes.set_title(f"One result each, over {plural(len(ensembles[0]), 'seed')}", loc="left")
    figure.supxlabel(_ulps_label(results[0]), fontsize=10)


def _mark_only_result(axes: Any, ulps: float, shade: str) -> None:
    """A point at the one error of an order that stands among others that vary."""
    axes.plot([0, ulps], [0, 0], color=shade, marker="o", markevery=[1])
    axes.annotate(number(ulps, signed=True), (ulps, 0), xytext=(0, 6), textcoords="offset points", ha="center")
    axes.set(yticks=[], ylim=(-0.5, 1))
    axes.spines["left"].set_visible(False)


def histograms(figure: Figure, ensembles: Sequence[Ensemble]) -> None:
    """How often each error came up, a row for each ensemble on one scale."""
    if not all(isinstance(runs.first, Result) and runs.values.ndim == 1 for runs in ensembles):
        raise UnsupportedError("a histogram needs an ensemble of single results; plot its .first instead")
    if all(runs.distinct == 1 for runs in ensembles):
        _error_bars(figure, ensembles)
        return
    heights = [0.3 if runs.distinct == 1 else 1 for runs in ensembles]
    figure.set_size_inches(8, 1.8 + 0.3 * len(ensembles) + 1.1 * sum(heights))
    rows = figure.subplots(len(ensembles), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    finite = [runs.ulps[np.isfinite(runs.ulps)] for runs in ensembles]
    span = float(np.ptp(np.concatenate([[0], *finite]))) or 1.0
    for i, (axes, runs, ulps) in enumerate(zip(rows, ensembles, finite, strict=True)):
        places, counts = np.unique(ulps, return_counts=True)
        step = float(np.diff(places).min()) if len(places) > 1 else 1.0
        width = step * np.ceil(span / 90 / step)
        if width > step and len(places) > 1:
            counts = np.bincount(((ulps - places[0] + step / 2) / width).astype(np.int64))
            places = places[0] - step / 2 + width * (np.arange(len(counts)) + 0.5)
        if len(places) == 1:
            _mark_only_result(axes, places[0], colour(i))
        else:
            axes.bar(places, counts, width=0.85 * min(width, max(span / 20, 0.1)), color=colour(i))
            axes.set_ylabel("runs")
        axes.axvline(0, color=GREY, linestyle=":")
        axes.set_title(
            f"{_label(runs.first)}: {plural(runs.distinct, 'result')} in {plural(len(runs), 'run')}", loc="left"
        )
    rows[-1].set_xlabel(_ulps_label(ensembles[0].first))


def error_paths(figure: Figure, results: Sequence[Result]) -> None:
    """The error that has built up after each addition."""
    axes = figure.subplots()
    lines = []
    for i, result in enumerate(results):
        path = np.cumsum(np.nan_to_num(result.why.errors, nan=0, posinf=0, neginf=0))
        every = max(len(path) // 5000, 1)
        lines += axes.plot(
            np.arange(len(path))[::every] + 1,
            path[::every],
            ".-" if len(path) < 60 else "-",
            color=colour(i),
            linewidth=1,
        )
    axes.axhline(0, color=GREY, linestyle=":")
    axes.set(xlabel="additions", ylabel="rounding error so far", title=formats_phrase(results[0]))
    axes.legend(lines, [_label(result) for result in results])


def error_maps(figure: Figure, results: Sequence[Result]) -> None:
    """Each output's error, in units of u x the sum of |terms| or else in ULPs, with one colour scale for all."""
    columns = min(len(results), 3)
    rows = -(-len(results) // columns)
    figure.set_size_inches(1.8 + 3.6 * columns, 0.6 + 3.4 * rows)
    scaled = all(map(has_scale, results))
    maps = [np.atleast_2d(scaled_errors(r) * np.sign(r.error) if scaled else r.ulps) for r in results]
    if not all(errors.size for errors in maps):
        raise UnsupportedError("an empty result has no picture")
    limit = max(float(np.abs(errors[np.isfinite(errors)]).max(initial=0)) for errors in maps) or 1.0
    grid = figure.subplots(rows, columns, squeeze=False).ravel()
    for axes, result, errors in zip(grid, results, maps, strict=False):
        flat = errors.reshape(-1, errors.shape[-1])
        image = axes.imshow(flat, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest")
        axes.set(xlabel="column", ylabel="row", title=f"{_label(result)}\nlargest {number(np.abs(flat).max())}")
    for axes in grid[len(results) :]:
        axes.set_visible(False)
    unit = operation_of(results[0]).scale_name
    figure.colorbar(image, ax=list(grid), label=f"error / (u \u00d7 {unit})" if scaled else "error in ULPs")
    figure.suptitle(formats_phrase(results[0]), fontsize=10)
