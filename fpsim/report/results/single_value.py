"""The text of `fpsim reduce`."""

from __future__ import annotations

import math

import numpy as np

from fpsim.compute.attribution import Addition, Attribution
from fpsim.compute.result import Result
from fpsim.ieee.decimals import approximate
from fpsim.report.formatting import duration, elided, labelled, number, paragraph, plural, table
from fpsim.report.results.many_values import array_study_text, error_unit
from fpsim.report.results.result_sets import (
    Study,
    evidence_rows,
    probabilistic_caveat,
    real_label,
    study_text,
    value_and_bits,
)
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
    if not math.isfinite(result.storage_error):
        storage = result.settings["storage"]
        rows.append(("storage", f"some inputs are beyond the range of {storage}, and overflowed: try --format fp64"))
    elif result.storage_error:
        rows.append(
            ("storage", f"storing the inputs moved the exact answer by {number(result.storage_error, signed=True)}")
        )
    return rows


def _bound_rows(result: Result) -> list[tuple[str, str]]:
    bounds = result.bounds
    worst = bounds.worst_case
    running = bounds.running
    likely = bounds.probabilistic
    if worst.fails and running.fails:
        return [("bound", f"none: {worst.fails}")]
    if bounds.depth is None:
        return [("bound", f"{number(worst.value)} guaranteed, barring overflow")]
    own = f"; {number(running.value)} running" if running.assumes == worst.assumes else ""
    return [
        ("bound", f"{number(worst.value)} worst case at depth {bounds.depth:,}{own}  (guaranteed, barring overflow)"),
        ("", f"{number(likely.value)} probabilistic  ({probabilistic_caveat(likely)})"),
    ]


def _single(study: Study) -> list[str]:
    result = study.results[0]
    exact = _exact_rows(result)
    rows = [
        ("result", "  ".join(value_and_bits(result.value, result.format))),
        exact[0],
        ("error", f"{number(result.error, signed=True)} = {number(result.ulps, signed=True)} ULPs"),
        *exact[1:],
        *_bound_rows(result),
    ]
    if (schedule := result.schedule) is not None:
        first = ", ".join(map(str, result.first_warps or ()))
        rows.append(("first warps", f"{first} finish first, of {len(schedule.warp_order):,}"))
        rows.append(("time", f"{duration(result.simulated_seconds)} on the model's clock"))

    def compare(output: RealOutput) -> str:
        same = "the same value" if output.equal(result) else "a different value"
        text = "  ".join(value_and_bits(output.values, output.format))
        return f"{text}  {number(output.ulps, signed=True)} ULPs, {same}"

    return labelled(rows + evidence_rows(study, compare))


def _several(study: Study) -> list[str]:
    rows = [["order", "result", "bits", "ULPs", "bound", "distinct", "time", "evidence"]]
    for label, result, runs in zip(study.labels(), study.results, study.ensembles, strict=True):
        distinct = "-" if runs is None else f"{runs.distinct:,}/{len(runs):,}"
        figures = (number(result.ulps, signed=True), number(result.bound), distinct, duration(result.simulated_seconds))
        rows.append([elided(label, 40), *value_and_bits(result.value, result.format), *figures, result.evidence])
    for output in study.real:
        if output.values is not None:
            figures = number(output.ulps, signed=True), "-", "-", "-"
            rows.append([real_label(output), *value_and_bits(output.values, output.format), *figures, "real, run here"])
    legend = (
        "distinct: how many results the seeds gave. time: the model's clock, with launches and waiting, not a "
        "measurement. bound: the guaranteed worst case."
    )
    return [*labelled(_exact_rows(study.results[0])), "", *table(rows, "lllrrrr"), "", *paragraph(legend)]


def histogram_lines(runs: Ensemble) -> list[str]:
    """A bar for each distinct result, or for each range of errors if there are many."""
    fmt = runs.first.format
    values = runs.values
    ulps = runs.ulps
    distinct, first, counts = np.unique(values, return_index=True, return_counts=True)
    if len(distinct) <= _BARS or not np.isfinite(ulps).all():
        labels = [
            [*value_and_bits(v, fmt), f"{number(ulps[i], signed=True)} ULPs"]
            for v, i in zip(distinct, first, strict=True)
        ]
        labels = labels[: 2 * _BARS]
        counts = counts[: 2 * _BARS]
    else:
        # A bin is a whole number of the smallest steps between results, so that none catches more by accident.
        step = float(np.diff(ulps[first]).min())
        width = step * math.ceil((np.ptp(ulps) / step + 1) / _BARS)
        counts = np.bincount(((ulps - ulps.min() + step / 2) / width).astype(np.int64))
        lows = ulps.min() + width * np.arange(len(counts))
        places = 1 if step >= 0.5 else 3
        labels = [[f"{low:+,.{places}f}", "to", f"{low + width - step:+,.{places}f} ULPs"] for low in lows]
    bars = ("#" * math.ceil(_BAR_WIDTH * count / counts.max()) for count in counts.tolist())
    return table(
        [[*label, f"{count:,}", bar] for label, count, bar in zip(labels, counts.tolist(), bars, strict=True)], "rlrr"
    )


def _ensemble_lines(runs: Ensemble) -> list[str]:
    seeds = f"seeds {runs.seeds[0]} to {runs.seeds[-1]}"
    title = f"{plural(len(runs), 'run')}, {seeds}: {plural(runs.distinct, 'distinct result')}"
    if runs.distinct == 1:
        return ["", title]
    ends = [
        (name, runs.seeds.index(seed or 0))
        for name, seed in (("lowest", runs.lowest_seed), ("highest", runs.highest_seed))
    ]
    rows = [
        (name, f"{'  '.join(value_and_bits(runs.values[k], runs.first.format))}  --seed {runs.seeds[k]}")
        for name, k in ends
    ]
    rows.append(
        (
            "spread",
            f"{number(runs.spread)} = {number(float(runs.ulps[ends[1][1]]) - float(runs.ulps[ends[0][1]]))} ULPs",
        )
    )
    return ["", title, *labelled(rows), "", *histogram_lines(runs)]


def _addition_row(item: Addition, note: str) -> list[str]:
    return [note, f"{number(item.left, 8)} + {number(item.right, 8)}", item.terms]


def _direction(why: Attribution) -> str:
    counts = f"{why.rounded_up:,} rounded up and {why.rounded_down:,} down"
    if why.one_sided:
        return f"{counts}; one-sided: the errors pile up"
    if why.mostly_cancel:
        return f"{counts}; not one-sided: the errors mostly cancel"
    if why.rounded_up and why.rounded_down:
        return f"{counts}; not clearly one-sided, but the largest errors do not cancel"
    return counts if why.rounded_up or why.rounded_down else "no addition rounded"


def why_lines(why: Attribution, label: str) -> list[str]:
    """Where a sum's error came from."""
    rows = []
    if why.overflow is not None:
        rows.append(
            ("overflow", f"first at {why.overflow.terms}: {number(why.overflow.left)} + {number(why.overflow.right)}")
        )
    if why.total is not None:
        parts = (
            ("the additions", why.adding),
            ("converting the inputs", why.reading),
            ("the last rounding", why.finishing),
        )
        shown = ", ".join(f"{number(part, 6, True)} from {name}" for name, part in parts if part or name == parts[0][0])
        rows.append(("total", f"{number(why.total, 6, True)}, which is exactly {shown}"))
    rows.append(("direction", _direction(why)))
    first = ", ".join(f"x{i}" for i in why.absorbed[:4].tolist()) + (", ..." if len(why.absorbed) > 4 else "")
    absorbed = f"{plural(len(why.absorbed), 'input')} lost whole, worth {number(why.absorbed_sum)}: {first}"
    rows.append(("absorbed", absorbed if len(why.absorbed) else "no input was lost whole"))
    lines = ["", f"Why ({label})", *labelled(rows)]
    if why.worst:
        lines += [
            "  worst additions",
            *table([_addition_row(a, number(a.error, signed=True)) for a in why.worst], "r", "    "),
        ]
    if why.cancellations:
        cancellations = [_addition_row(a, f"{a.cancelled_bits} bits") for a in why.cancellations]
        lines += ["  deepest cancellations, which magnify earlier errors", *table(cancellations, "r", "    ")]
    return lines


def reduction_text(study: Study, why: bool = False) -> str:
    """The report for a sum or a mean."""
    first = study.results[0]
    along = "" if first.settings.get("axis") is None else f" along axis {first.settings['axis']}"
    title = f"{first.settings['op']} of {study.input}{along}"
    if np.ndim(first.value):
        return array_study_text(title, study, error_unit(first))
    single = len(study.results) == 1
    lines = _single(study) if single else _several(study)
    if single and study.ensembles[0] is not None:
        lines += _ensemble_lines(study.ensembles[0])
    for label, result in zip(study.labels(), study.results, strict=True) if why else ():
        lines += why_lines(result.why, label)
    return study_text(title, study, lines)
