"""The body of the report where a result is an array, such as a matmul: a summary of its elements' errors."""

from __future__ import annotations

from itertools import zip_longest
from typing import Any

import numpy as np

from fpsim.array.containers import Array, same_bits
from fpsim.compute.result import Result, operation_of
from fpsim.report.formatting import elided, labelled, number, paragraph, plural, table
from fpsim.report.results.result_sets import (
    ResultSet,
    bound_rows,
    closing_rows,
    evidence_rows,
    real_detail,
    storage_rows,
    value_and_bits,
)
from fpsim.verify.backends.real_results import RealOutput


def _in_units(result: Result, relative: Any) -> Array:
    return np.asarray(relative / (float(operation_of(result).settings.arithmetic.format.epsilon) / 2))


def scaled_errors(result: Result) -> Array:
    """|error| in units of u x the sum of |terms|, where u is half the spacing of the arithmetic's format at 1."""
    return _in_units(result, result.backward_error)


def has_scale(result: Result) -> bool:
    """Whether the operation says what its errors are relative to, as a sum does. If not, they are shown in ULPs."""
    return operation_of(result).n is not None or not np.isnan(result.magnitude).all()


def _error_unit(result: Result) -> str:
    """The unit of `scaled_errors`, such as u|A||B|."""
    scale = operation_of(result).scale_name.replace("sum of ", "sum")
    return f"u{scale}" if scale.startswith("|") else f"u {scale}"


def unit_rows(result: Result) -> list[tuple[str, str]]:
    """What the units of the errors mean."""
    rows = [("ULP", f"the gap between neighbouring {result.format} numbers, at an output's exact value")]
    if not has_scale(result):
        return rows
    operation = operation_of(result)
    u = number(operation.settings.arithmetic.format.epsilon / 2)
    return [*rows, (_error_unit(result), f"one rounding's relative error (u = {u}), times the sum of the terms' sizes")]


def median_and_max(values: Any) -> tuple[str, str]:
    sizes = np.abs(np.ravel(values))
    # Sorting puts NaN last, and keeps an infinity from spoiling the median.
    return (number(np.sort(sizes)[(sizes.size - 1) // 2]), number(sizes.max())) if sizes.size else ("-", "-")


def _scaled_cells(result: Result) -> list[str]:
    """The median error, the largest, and the largest bound, in the units of `scaled_errors`."""
    with np.errstate(all="ignore"):
        bounds = _in_units(result, np.where(result.magnitude, np.divide(result.bound, result.magnitude), 0))
    return [*median_and_max(scaled_errors(result)), median_and_max(bounds)[1]]


def _one_result(found: ResultSet) -> list[str]:
    result = found.results[0]
    values = np.asarray(result.value)
    first = ", ".join(value_and_bits(value, result.format)[0] for value in values.ravel()[:4])
    rows = [("result", f"shape {values.shape}: {first}{', ...' if values.size > 4 else ''}")]
    if result.reference_bits is None:
        rows.append(("exact", f"computed for every output  ({result.confirmation})"))
    else:
        rows.append(("reference", f"{result.reference_bits} bits, not exact  ({result.confirmation})"))
    rows.append(("error", "{} ULPs at the median, {} at most".format(*median_and_max(result.ulps))))
    if has_scale(result):
        median, most = median_and_max(scaled_errors(result))
        rows.append(("", f"{median} {_error_unit(result)} at the median, {most} at most"))
    rows.append(("", f"{median_and_max(result.error)[1]} at most in absolute terms"))
    rows += storage_rows(result) + bound_rows(result.bounds, found.confidence)

    def compare(output: RealOutput) -> str:
        equal = f"{output.equal(result):,} of {values.size:,} elements are equal"
        return f"{equal}; its median error is {median_and_max(output.ulps)[0]} ULPs"

    rows += closing_rows(found, compare)
    for runs in found.ensembles:
        count = (~same_bits(runs.values, runs.values[0])).any(axis=0).sum()
        varying = f"{count:,} of {values.size:,} elements vary, by up to {number(runs.spread)}"
        rows.append((plural(len(runs), "run"), f"{plural(runs.distinct, 'distinct result')}; {varying}"))
    return [*labelled(rows), "", *labelled(unit_rows(result))]


def _table(found: ResultSet) -> list[str]:
    ran = [output for output in found.real if output.values is not None]
    first = found.results[0]
    columns = [("", "order"), ("ULPs", "median"), ("", "max")]
    if has_scale(first):
        columns += [(_error_unit(first), "median"), ("", "max"), ("", "bound")]
    columns.append(("equal to", "first"))
    columns += [(f"{output.threads}-thread" if output.threads else "", output.library) for output in ran]
    columns += [("", "distinct"), ("", "spread")] * bool(found.ensembles) + [("", "evidence")]
    rows = [list(heading) for heading in zip(*columns, strict=True)]
    for label, result, runs in zip_longest(found.labels(), found.results, found.ensembles):
        equal = [same_bits(result.value, first.value).sum(), *(output.equal(result) for output in ran)]
        spread = [] if runs is None else [f"{runs.distinct:,}/{len(runs):,}", number(runs.spread)]
        errors = [*median_and_max(result.ulps), *(_scaled_cells(result) if has_scale(first) else [])]
        rows.append([elided(label, 40), *errors, *(f"{count:,}" for count in equal), *spread, result.evidence])
    real = "".join(f" {real_detail(output, first)} ran here." for output in ran)
    closely = "exactly " if first.reference_bits is None else f"in {first.reference_bits} bits and so not exact "
    note = f"{plural(np.size(first.value), 'output')}, each computed {closely}({first.confirmation}).{real}"
    legend = labelled(unit_rows(first) + evidence_rows(found.results))
    return [*table(rows, "l" + "r" * (len(rows[0]) - 2)), "", *paragraph(note), *legend]


def report_body(found: ResultSet) -> list[str]:
    return _table(found) if len(found.results) > 1 else _one_result(found)
