"""The body of the report where a result is one number, such as a sum, with its histogram for --runs."""

from __future__ import annotations

import math
from itertools import zip_longest

import numpy as np

from fpsim.compute.result import Result
from fpsim.ieee.decimals import approximate
from fpsim.report.formatting import duration, elided, labelled, number, paragraph, plural, table
from fpsim.report.results.result_sets import (
    ResultSet,
    bound_rows,
    closing_rows,
    real_label,
    storage_rows,
    value_and_bits,
)
from fpsim.report.results.why import why_lines
from fpsim.studies.ensembles import Ensemble
from fpsim.verify.backends.real_results import RealOutput

_BARS = 12
_BAR_WIDTH = 40


def _exact_rows(result: Result) -> list[tuple[str, str]]:
    digits = approximate(result.exact, 24 if result.format.precision > 24 else 17)
    if result.reference_bits is None:
        rows = [("exact", f"{digits}  ({result.confirmation})")]
    else:
        rows = [("reference", f"{digits}  ({result.reference_bits} bits, not exact; {result.confirmation})")]
    if not math.isnan(result.condition):
        rows.append(("condition", f"{number(result.condition)}  (the sum of |x| over |the sum|)"))
    return rows + storage_rows(result)


def _one_result(found: ResultSet) -> list[str]:
    result = found.results[0]
    exact = _exact_rows(result)
    rows = [
        ("result", "  ".join(value_and_bits(result.value, result.format))),
        exact[0],
        ("error", f"{number(result.error, signed=True)} = {number(result.ulps, signed=True)} ULPs"),
        *exact[1:],
        *bound_rows(result.bounds),
    ]
    if (schedule := result.schedule) is not None:
        first = ", ".join(map(str, result.first_warps or ()))
        rows.append(("first warps", f"{first} finish first, of {len(schedule.warp_order):,}"))

    def compare(output: RealOutput) -> str:
        same = "the same value" if output.equal(result) else "a different value"
        text = "  ".join(value_and_bits(output.values, output.format))
        return f"{text}  {number(output.ulps, signed=True)} ULPs, {same}"

    return labelled(rows + closing_rows(found, compare))


def _table(found: ResultSet) -> list[str]:
    rows = [["order", "result", "bits", "ULPs", "bound", "distinct", "time", "evidence"]]
    for label, result, runs in zip_longest(found.labels(), found.results, found.ensembles):
        distinct = "-" if runs is None else f"{runs.distinct:,}/{len(runs):,}"
        figures = (number(result.ulps, signed=True), number(result.bound), distinct, duration(result.simulated_seconds))
        rows.append([elided(label, 40), *value_and_bits(result.value, result.format), *figures, result.evidence])
    for output in found.real:
        if output.values is not None:
            figures = number(output.ulps, signed=True), "-", "-", "-"
            rows.append([real_label(output), *value_and_bits(output.values, output.format), *figures, "real, run here"])
    legend = (
        "distinct: how many results the seeds gave. time: the model's clock, with launches and waiting, not a "
        "measurement. bound: the guaranteed worst case."
    )
    return [*labelled(_exact_rows(found.results[0])), "", *table(rows, "lllrrrr"), "", *paragraph(legend)]


def _histogram(runs: Ensemble) -> list[str]:
    """A bar for each distinct result, or for each range of errors if there are many."""
    ulps = runs.ulps
    distinct, first, counts = np.unique(runs.values, return_index=True, return_counts=True)
    if len(distinct) <= _BARS or not np.isfinite(ulps).all():
        first, counts = first[: 2 * _BARS], counts[: 2 * _BARS]
        fmt = runs.first.format
        labels = [[*value_and_bits(runs.values[i], fmt), f"{number(ulps[i], signed=True)} ULPs"] for i in first]
    else:
        # A bin is a whole number of the smallest steps between results, so that none catches more by accident.
        step = float(np.diff(ulps[first]).min())
        width = step * math.ceil((np.ptp(ulps) / step + 1) / _BARS)
        counts = np.bincount(((ulps - ulps.min() + step / 2) / width).astype(np.int64))
        lows = ulps.min() + width * np.arange(len(counts))
        places = 1 if step >= 0.5 else 3
        labels = [[f"{low:+,.{places}f}", "to", f"{low + width - step:+,.{places}f} ULPs"] for low in lows]
    bars = ([f"{count:,}", "#" * math.ceil(_BAR_WIDTH * count / counts.max())] for count in counts.tolist())
    return table([label + bar for label, bar in zip(labels, bars, strict=True)], "rlrr")


def _ensemble_lines(runs: Ensemble) -> list[str]:
    seeds = f"seeds {runs.seeds[0]} to {runs.seeds[-1]}"
    title = f"{plural(len(runs), 'run')}, {seeds}: {plural(runs.distinct, 'distinct result')}"
    if runs.distinct == 1:
        return ["", title]
    low, high = (runs.seeds.index(seed or 0) for seed in (runs.lowest_seed, runs.highest_seed))
    rows = [
        (name, f"{'  '.join(value_and_bits(runs.values[k], runs.first.format))}  --seed {runs.seeds[k]}")
        for name, k in (("lowest", low), ("highest", high))
    ]
    rows.append(("spread", f"{number(runs.spread)} = {number(float(runs.ulps[high]) - float(runs.ulps[low]))} ULPs"))
    return ["", title, *labelled(rows), "", *_histogram(runs)]


def report_body(found: ResultSet) -> list[str]:
    if len(found.results) > 1:
        lines = _table(found)
    else:
        lines = _one_result(found) + (_ensemble_lines(found.ensembles[0]) if found.ensembles else [])
    for label, why in zip(found.labels(), found.why, strict=False):
        lines += why_lines(why, label)
    return lines
