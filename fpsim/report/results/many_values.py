"""The text for results with many outputs: `fpsim matmul`, and `fpsim reduce` along an axis."""

from __future__ import annotations

from typing import Any

import numpy as np

from fpsim.array.containers import Array, same_bits
from fpsim.compute.bounds import Bound
from fpsim.compute.result import Result, operation_of
from fpsim.report.formatting import duration, elided, labelled, number, paragraph, plural, table
from fpsim.report.results.result_sets import (
    Study,
    evidence_rows,
    probabilistic_caveat,
    real_detail,
    study_text,
    value_and_bits,
)
from fpsim.studies.ensembles import Ensemble
from fpsim.verify.backends.real_results import RealOutput


def _in_units(result: Result, relative: Any) -> Array:
    return np.asarray(relative / (float(operation_of(result).settings.arithmetic.format.epsilon) / 2))


def scaled_errors(result: Result) -> Array:
    """|error| in units of u x the sum of |terms|, where u is half the spacing of the arithmetic's format at 1."""
    return _in_units(result, result.backward_error)


def has_scale(result: Result) -> bool:
    """Whether the operation says what its errors are relative to, as a sum does. If not, they are shown in ULPs."""
    return operation_of(result).n is not None or not np.isnan(result.magnitude).all()


def error_unit(result: Result) -> str:
    """The unit of `scaled_errors`, such as u|A||B|."""
    scale = operation_of(result).scale_name.replace("sum of ", "sum")
    return f"u{scale}" if scale.startswith("|") else f"u {scale}"


def _median_and_max(values: Any) -> tuple[str, str]:
    sizes = np.abs(np.ravel(values))
    # Sorting puts NaN last, and keeps an infinity from spoiling the median.
    return (number(np.sort(sizes)[(sizes.size - 1) // 2]), number(sizes.max())) if sizes.size else ("-", "-")


def _reference_row(result: Result) -> tuple[str, str]:
    if result.reference_bits is None:
        return "exact", f"computed for every output  ({result.confirmation})"
    return "reference", f"{result.reference_bits} bits, not exact  ({result.confirmation})"


def _varying(runs: Ensemble) -> int:
    return int((~same_bits(runs.values, runs.values[0])).any(axis=0).sum())


def _scaled_rows(result: Result, unit: str) -> list[tuple[str, str]]:
    if not has_scale(result):
        return []
    median, largest = _median_and_max(scaled_errors(result))
    return [("", f"{median} {unit} at the median, {largest} at most")]


def _worst_case(bound: Bound) -> str:
    if bound.fails and np.isinf(bound.value).all():
        return f"none: {bound.fails}"
    return f"{_median_and_max(bound.value)[1]} worst case" + (f"  ({bound.fails})" if bound.fails else "")


def _scaled_cells(result: Result) -> list[str]:
    """The median error, the largest, and the largest bound, in the units of `scaled_errors`."""
    with np.errstate(all="ignore"):
        bounds = _in_units(result, np.where(result.magnitude, np.divide(result.bound, result.magnitude), 0))
    return [*_median_and_max(scaled_errors(result)), _median_and_max(bounds)[1]]


def _single(study: Study, unit: str) -> list[str]:
    result = study.results[0]
    runs = study.ensembles[0]
    values = np.asarray(result.value)
    bounds = result.bounds
    first = ", ".join(value_and_bits(value, result.format)[0] for value in values.ravel()[:4])
    likely = bounds.probabilistic
    rows = [
        ("result", f"shape {values.shape}: {first}{', ...' if values.size > 4 else ''}"),
        _reference_row(result),
        ("error", "{} ULPs at the median, {} at most".format(*_median_and_max(result.ulps))),
        *_scaled_rows(result, unit),
        ("", f"{_median_and_max(result.error)[1]} at most in absolute terms"),
        ("bound", _worst_case(bounds.worst_case)),
    ]
    if bounds.depth is not None:
        if bounds.running.assumes == bounds.worst_case.assumes:
            rows.append(("", f"{_median_and_max(bounds.running.value)[1]} running"))
        rows.append(("", f"{_median_and_max(likely.value)[1]} probabilistic  ({probabilistic_caveat(likely)})"))
    if np.any(result.storage_error):
        rows.append(
            (
                "storage",
                f"storing the inputs moved the exact answer by up to {_median_and_max(result.storage_error)[1]}",
            )
        )
    if result.simulated_seconds is not None:
        rows.append(("time", f"{duration(result.simulated_seconds)} on the model's clock"))

    def compare(output: RealOutput) -> str:
        equal = f"{output.equal(result):,} of {values.size:,} elements are equal"
        return f"{equal}; its median error is {_median_and_max(output.ulps)[0]} ULPs"

    rows += evidence_rows(study, compare)
    if runs is not None:
        varying = f"{_varying(runs):,} of {values.size:,} elements vary, by up to {number(runs.spread)}"
        rows.append((plural(len(runs), "run"), f"{plural(runs.distinct, 'distinct result')}; {varying}"))
    return labelled(rows)


def _threads_heading(output: RealOutput) -> str:
    return "" if output.threads is None else f"{output.threads}-thread"


def _several(study: Study, unit: str) -> list[str]:
    ran = [output for output in study.real if output.values is not None]
    first = study.results[0]
    repeated = study.ensembles[0] is not None
    columns = [("", "order"), ("ULPs", "median"), ("", "max")]
    if has_scale(first):
        columns += [(unit, "median"), ("", "max"), ("", "bound")]
    columns += [("equal to", "first"), *((_threads_heading(output), output.library) for output in ran)]
    columns += [("", "distinct"), ("", "spread")] * repeated + [("", "evidence")]
    rows = [list(heading) for heading in zip(*columns, strict=True)]
    for label, result, runs in zip(study.labels(), study.results, study.ensembles, strict=True):
        equal = [
            int(same_bits(np.asarray(result.value), np.asarray(first.value)).sum()),
            *(o.equal(result) for o in ran),
        ]
        spread = [] if runs is None else [f"{runs.distinct:,}/{len(runs):,}", number(runs.spread)]
        errors = [*_median_and_max(result.ulps), *(_scaled_cells(result) if has_scale(first) else [])]
        rows.append([elided(label, 40), *errors, *(f"{count:,}" for count in equal), *spread, result.evidence])
    real = "".join(f" {real_detail(output, first)} ran here." for output in ran)
    closely = "exactly " if first.reference_bits is None else f"in {first.reference_bits} bits and so not exact "
    note = f"{plural(np.size(first.value), 'output')}, each computed {closely}({first.confirmation}).{real}"
    return [*table(rows, "l" + "r" * (len(rows[0]) - 2)), "", *paragraph(note)]


def array_study_text(title: str, study: Study, unit: str) -> str:
    """A summary of the errors of every output. `unit` names u x the sum of |terms|."""
    return study_text(title, study, _single(study, unit) if len(study.results) == 1 else _several(study, unit))
