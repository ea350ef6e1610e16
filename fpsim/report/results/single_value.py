"""The body of the report where a result is one number, such as a sum, with its histogram for --runs."""

from __future__ import annotations

import math
from itertools import zip_longest
from typing import Any

import numpy as np

from fpsim.compute.result import Result, operation_of
from fpsim.ieee.decimals import approximate
from fpsim.report.formatting import duration, elided, labelled, number, paragraph, plural, table
from fpsim.report.results.result_sets import (
    ResultSet,
    bound_rows,
    closing_rows,
    evidence_rows,
    real_label,
    spread_of,
    storage_rows,
    ulp_of,
    value_and_bits,
)
from fpsim.report.results.seeds import schedule_rows, two_seeds_lines, why_one_result
from fpsim.report.results.steps import steps_lines
from fpsim.report.results.why import why_lines
from fpsim.studies.ensembles import Ensemble
from fpsim.verify.backends.real_results import RealOutput

_BARS = 12
_BAR_WIDTH = 40


def _exact_rows(result: Result) -> list[tuple[str, str]]:
    digits = approximate(result.exact, 24 if result.format.precision > 24 else 17)
    if result.reference_bits is None:
        what = "of the inputs as stored" if storage_rows(result) else "with no rounding"
        rows = [("exact", f"{digits}  ({what}; {result.confirmation})")]
    else:
        rows = [("reference", f"{digits}  ({result.reference_bits} bits, not exact; {result.confirmation})")]
    if not math.isnan(result.condition):
        meaning = "how much the values cancel: their sizes add up to this many times the sum"
        rows.append(("condition", f"{number(result.condition)}  ({meaning})"))
    return rows + storage_rows(result)


def _ulp_meaning(result: Result) -> str:
    return f"a ULP is the gap between {result.format} numbers here, {number(ulp_of(result))}"


def _error(result: Result) -> str:
    error = number(result.error, signed=True)
    if not result.error or ulp_of(result) is None or not math.isfinite(result.error):
        return error if result.error else "none"
    if abs(result.error) >= abs(result.exact):
        return f"{error}  (no smaller than the exact answer, so no digit is right)"
    return f"{error} = {number(result.ulps, signed=True)} ULPs  ({_ulp_meaning(result)})"


def _one_result(found: ResultSet) -> list[str]:
    result = found.results[0]
    exact = _exact_rows(result)
    brief = found.steps or bool(found.ensembles)  # Each has its own account of what the seed does.
    rows = [
        ("result", "{}  {}  (its bits, in hexadecimal)".format(*value_and_bits(result.value, result.format))),
        exact[0],
        ("error", _error(result)),
        *exact[1:],
        *bound_rows(result.bounds, found.confidence),
        *schedule_rows(result, brief),
    ]

    def compare(output: RealOutput) -> str:
        text = "  ".join(value_and_bits(output.values, output.format))
        if output.equal(result):
            return f"{text}, the same value"
        far = ulp_of(result) is None or not np.abs(np.asarray(output.ulps)) < 2**output.format.precision
        error = "" if far else f", with an error of {number(output.ulps, signed=True)} ULPs"
        return f"{text}, a different value{error}"

    return labelled(rows + closing_rows(found, compare)) + ([] if brief else two_seeds_lines(result))


def _table(found: ResultSet) -> list[str]:
    first = found.results[0]
    in_ulps = first.exact != 0

    def error(value: Any, ulps: Any) -> str:
        return number(ulps if in_ulps else value, signed=True)

    rows = [["order", "result", "bits", "ULPs" if in_ulps else "error", "bound", "distinct", "time", "evidence"]]
    for label, result, runs in zip_longest(found.labels(), found.results, found.ensembles):
        distinct = "-" if runs is None else f"{runs.distinct:,}/{len(runs):,}"
        figures = error(result.value, result.ulps), number(result.bound), distinct, duration(result.simulated_seconds)
        rows.append([elided(label, 40), *value_and_bits(result.value, result.format), *figures, result.evidence])
    for output in found.real:
        if output.values is not None:
            figures = error(output.values, output.ulps), "-", "-", "-"
            rows.append([real_label(output), *value_and_bits(output.values, output.format), *figures, "real, run here"])
    legend = [] if ulp_of(first) is None else [("ULPs", f"the error; {_ulp_meaning(first)}")]
    legend += [
        ("bound", "the largest that the error could be, unless a sum overflows"),
        ("distinct", "how many different results there were, out of how many seeds"),
        ("time", "as simulated, with launches and waiting, and not measured"),
        *evidence_rows(found.results),
    ]
    return [*labelled(_exact_rows(first)), "", *table(rows, "lllrrrr"), "", *labelled(legend)]


def _histogram(runs: Ensemble) -> list[str]:
    """A bar for each distinct result, or for each range of errors if there are many."""
    errors, unit = spread_of(runs)
    distinct, first, counts = np.unique(runs.values, return_index=True, return_counts=True)
    if len(distinct) <= _BARS or not np.isfinite(errors).all():
        first, counts = first[: 2 * _BARS], counts[: 2 * _BARS]
        fmt = runs.first.format
        labels = [[*value_and_bits(runs.values[i], fmt), number(errors[i], signed=True) + unit] for i in first]
    else:
        # A bin is a whole number of the smallest steps between results, so that none catches more by accident.
        step = float(np.diff(errors[first]).min())
        width = step * math.ceil((np.ptp(errors) / step + 1) / _BARS)
        counts = np.bincount(((errors - errors.min() + step / 2) / width).astype(np.int64))
        lows = errors.min() + width * np.arange(len(counts))
        style = "+.3g" if not unit or np.abs(errors).max() > 1e9 else "+,.1f" if step >= 0.5 else "+,.3f"
        labels = [[f"{low:{style}}", "to", f"{low + width - step:{style}}{unit}"] for low in lows]
    bars = ([f"{count:,}", "#" * math.ceil(_BAR_WIDTH * count / counts.max())] for count in counts.tolist())
    rows = [label + bar for label, bar in zip(labels, bars, strict=True)]
    return table([["", "", "error", "runs", ""], *rows], "rlrr")


def _ensemble_lines(runs: Ensemble) -> list[str]:
    seeds = f"seeds {runs.seeds[0]} to {runs.seeds[-1]}"
    title = f"{plural(len(runs), 'run')}, {seeds}: {plural(runs.distinct, 'distinct result')}"
    if runs.distinct == 1:
        return ["", title, *(paragraph(why_one_result(operation_of(runs.first)), "  ") if len(runs) > 1 else [])]
    low, high = (runs.seeds.index(seed or 0) for seed in (runs.lowest_seed, runs.highest_seed))
    rows = [
        (name, f"{'  '.join(value_and_bits(runs.values[k], runs.first.format))}  --seed {runs.seeds[k]}")
        for name, k in (("lowest", low), ("highest", high))
    ]
    errors, unit = spread_of(runs)
    in_ulps = f" = {number(float(errors[high]) - float(errors[low]))}{unit}" if unit else ""
    rows.append(("spread", number(runs.spread) + in_ulps))
    return ["", title, *labelled(rows), "", *_histogram(runs)]


def report_body(found: ResultSet) -> list[str]:
    if len(found.results) > 1:
        lines = _table(found)
    else:
        lines = _one_result(found) + (_ensemble_lines(found.ensembles[0]) if found.ensembles else [])
    for label, why in zip(found.labels(), found.why, strict=False):
        lines += why_lines(why, label)
    if found.steps:
        for label, result in zip(found.labels(), found.results, strict=True):
            lines += steps_lines(result.steps, label)
    return lines
