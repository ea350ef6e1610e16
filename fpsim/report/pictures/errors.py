"""Pictures of results' errors: histograms over seeds, the error as a sum builds up, and maps of an array's errors."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fpsim.compute.result import Result, operation_of
from fpsim.errors import UnsupportedError
from fpsim.report.formatting import elided, number, paragraph, plural
from fpsim.report.pictures.styles import GREY, colour, outline_of, plain_ticks
from fpsim.report.results.many_values import has_scale, scaled_errors, unit_rows
from fpsim.report.results.result_sets import device_phrase, formats_phrase, spread_of
from fpsim.report.results.seeds import why_one_result
from fpsim.studies.ensembles import Ensemble

# Maps whose largest errors are further apart than this factor get a colour scale each.
_SHARED_SCALE = 10


def _label(result: Result) -> str:
    return elided(result.settings["order"], 40) + device_phrase(result)


def _ulps_label(result: Result) -> str:
    n = operation_of(result).n
    terms = "" if n is None else f"{n:,} terms, "
    unit = "error" if result.exact == 0 else f"error in ULPs, the gaps between neighbouring {result.format} numbers"
    return f"{unit}\nThe dotted line is the exact answer ({terms}{formats_phrase(result)})"


def _error_bars(figure: Figure, ensembles: Sequence[Ensemble]) -> None:
    """Where no seed changes a result, there is no spread to draw: a bar from the exact answer to each result."""
    figure.set_size_inches(8, 1.6 + 0.45 * len(ensembles))
    axes = figure.subplots()
    results = [runs.first for runs in ensembles]
    places = range(len(results))
    errors = [spread_of(runs)[0][0] for runs in ensembles]
    lengths = np.nan_to_num(errors, nan=0, posinf=0, neginf=0)
    bars = axes.barh(places, lengths, height=0.6, color=[colour(i) for i in places])
    axes.bar_label(bars, [number(error, signed=True) for error in errors], padding=4)
    axes.axvline(0, color=GREY, linestyle=":")
    # Room for a label at either end, and for at least the half ULP of a correctly rounded answer.
    low, high = lengths.min(initial=-0.5), lengths.max(initial=0.5)
    axes.set_xlim(low - (high - low) / 7, high + (high - low) / 7)
    axes.set_yticks(places, [_label(result) for result in results])
    axes.invert_yaxis()
    axes.set_title(f"One result each, over {plural(len(ensembles[0]), 'seed')}", loc="left")
    figure.supxlabel(_ulps_label(results[0]), fontsize=10)


def _mark_only_result(axes: Any, ulps: float, shade: str) -> None:
    """A point in place of a histogram, for an order that gave only one result."""
    axes.plot([0, ulps], [0, 0], color=shade, marker="o", markevery=[1])
    side, align = (-1, "right") if ulps < 0 else (1, "left")
    label = number(ulps, signed=True)
    axes.annotate(label, (ulps, 0), xytext=(7 * side, 0), textcoords="offset points", ha=align, va="center")
    axes.margins(x=0.12)
    axes.set(yticks=[], ylim=(-0.5, 1))
    axes.spines["left"].set_visible(False)


def histograms(figure: Figure, ensembles: Sequence[Ensemble]) -> None:
    """How often each error came up, a row for each ensemble on one scale."""
    if not all(isinstance(runs.first, Result) and runs.values.ndim == 1 for runs in ensembles):
        raise UnsupportedError("a histogram needs an ensemble of single results; plot its .first instead")
    if len(ensembles) > 1 and all(runs.distinct == 1 for runs in ensembles):
        _error_bars(figure, ensembles)
        return
    heights = [0.3 if runs.distinct == 1 else 1 for runs in ensembles]
    figure.set_size_inches(8, 1.8 + 0.3 * len(ensembles) + 1.1 * sum(heights))
    rows = figure.subplots(len(ensembles), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    finite = [errors[np.isfinite(errors)] for errors, _ in map(spread_of, ensembles)]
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
            axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.axvline(0, color=GREY, linestyle=":")
        counted = f"{plural(runs.distinct, 'result')} in {plural(len(runs), 'run')}"
        alone = len(ensembles) == runs.distinct == 1 < len(runs)
        reason = paragraph(why_one_result(operation_of(runs.first))) if alone else []
        axes.set_title("\n".join([f"{_label(runs.first)}: {counted}", *reason]), loc="left")
    rows[-1].set_xlabel(_ulps_label(ensembles[0].first))


def error_paths(figure: Figure, results: Sequence[Result]) -> None:
    """The error that has built up after each addition."""
    axes = figure.subplots()
    lines = []
    for i, result in enumerate(results):
        path = np.cumsum(np.nan_to_num(result.why.errors, nan=0, posinf=0, neginf=0))
        style = ".-" if len(path) < 60 else "-"
        lines += axes.plot(*outline_of(np.concatenate([[0], path])), style, color=colour(i), linewidth=1)
    axes.axhline(0, color=GREY, linestyle=":")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    plain_ticks(axes)
    axes.set(xlabel="additions", ylabel="rounding error so far", title=formats_phrase(results[0]))
    axes.legend(lines, [_label(result) for result in results])


def error_maps(figure: Figure, results: Sequence[Result]) -> None:
    """Each output's error, in units of u x the sum of |terms| or else in ULPs.

    The maps share a colour scale, unless that would leave one of them blank.
    """
    columns = min(len(results), 3)
    rows = -(-len(results) // columns)
    figure.set_size_inches(2.6 + 3.6 * columns, 1 + 3.4 * rows)
    scaled = all(map(has_scale, results))
    maps = [np.atleast_2d(scaled_errors(r) * np.sign(r.error) if scaled else r.ulps) for r in results]
    if not all(errors.size for errors in maps):
        raise UnsupportedError("an empty result has no picture")
    limits = [float(np.abs(errors[np.isfinite(errors)]).max(initial=0)) or 1.0 for errors in maps]
    shared = max(limits) <= _SHARED_SCALE * min(limits)
    grid = figure.subplots(rows, columns, squeeze=False).ravel()
    for axes, result, errors, own in zip(grid, results, maps, limits, strict=False):
        flat = errors.reshape(-1, errors.shape[-1])
        limit = max(limits) if shared else own
        image = axes.imshow(flat, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest")
        axes.set(xlabel="column", ylabel="row", title=f"{_label(result)}\nlargest {number(np.abs(flat).max())}")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        if not shared:
            figure.colorbar(image, ax=axes)
    for axes in grid[len(results) :]:
        axes.set_visible(False)
    if shared:
        figure.colorbar(image, ax=list(grid))
    unit, meaning = unit_rows(results[0])[scaled]
    note = "" if shared else "; each map has its own scale"
    figure.suptitle(
        f"Each output's error, in {f'units of {unit}' if scaled else 'ULPs'} ({formats_phrase(results[0])}){note}",
        fontsize=10,
    )
    figure.supxlabel(textwrap.fill(f"{unit}: {meaning}", 35 + 45 * columns), fontsize=9)
