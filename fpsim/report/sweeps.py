"""The text of `fpsim sweep`."""

from __future__ import annotations

import math
import re

from fpsim.report.formatting import elided, number, paragraph, plural, table
from fpsim.studies.own_functions import NOT_A_SUM
from fpsim.studies.sweep_rows import UNIDENTIFIED, SweepRow, not_a_sum_note
from fpsim.studies.sweeps import Sweep, root_mean_square

# The columns of a sweep's rows that its table shows, and their headings.
_SUM_COLUMNS = {
    "error": "|error|",
    "running_bound": "running",
    "probabilistic_bound": "99%",
    "bound": "worst case",
    "condition": "condition",
}
_OTHER_COLUMNS = {"error": "|error|", "forward_error": "forward"}
_LEGEND = (
    "Error grows like n^p, fitted to the root mean square over seeds of each run's worst output. Forward error is "
    "relative to the largest exact output. "
)
_ONE_SIZE_LEGEND = (
    "Each figure is a root mean square over seeds. Forward error is relative to the largest exact output. "
)
_SUM_LEGEND = (
    "Backward error is relative to the sum of the terms' sizes. The running and worst-case bounds assume no overflow; "
    "the 99% bound assumes independent errors with mean zero."
)
_BLOCK_LEGEND = (
    ' "Quantizing" is how far the block format moved the exact answer, relative to the largest output. The other '
    "errors come on top of that."
)


def fixed_settings(sweep: Sweep) -> str:
    """The operation, and the formats, rounding and data where every series has the same."""
    settings = sweep.settings
    parts = [settings[name][0] for name in ("format", "rounding", "data") if len(settings[name]) == 1]
    if len(settings["storage"]) == 1 and settings["storage"] != settings["format"]:
        parts.append(f"inputs in {settings['storage'][0]}")
    return ", ".join([settings["op"], *settings.get("options", ()), *parts])


def has_backward_error(sweep: Sweep) -> bool:
    """Whether each output is one sum, and so has a backward error, a condition number and bounds."""
    return sweep.rows[0]["magnitude"] is not None


def series_label(label: str, rows: list[SweepRow], width: int) -> str:
    """A series' label, cut to `width`, and flagged if its errors are not a sum's."""
    return elided(label, width) + (f" ({NOT_A_SUM})" if not_a_sum_note(rows) else "")


def _series_notes(label: str, rows: list[SweepRow]) -> list[str]:
    notes = []
    failed = [row["bound_notes"] for row in rows if row["bound_notes"]]
    if note := not_a_sum_note(rows):
        notes += paragraph(f"{label} is {note}.")
    elif failed:
        # A reason that several bounds share is given once.
        reasons = re.sub(r": ([^;]+); (?=\w+: \1(;|$))", ", ", failed[-1])
        notes += paragraph(f"{label}, in {len(failed):,} of {plural(len(rows), 'run')}: {reasons}.")
    if UNIDENTIFIED in rows[0]["variant"]:
        notes += paragraph(f"{label} uses something that fpsim cannot inspect, so its saved rows are never reused.")
    return notes


def sweep_text(sweep: Sweep) -> str:
    """Each series at its largest size, and the fitted exponents."""
    sizes = sweep.settings["n"]
    fixed = fixed_settings(sweep)
    resumed = f", {sweep.resumed:,} of them resumed" if sweep.resumed else ""
    span = f"{len(sizes):,} sizes from {min(sizes):,} to {max(sizes):,}" if sizes[1:] else f"n = {sizes[0]:,}"
    title = f"{plural(len(sweep.rows), 'run')}{resumed}: {span}; {fixed}"
    of_sums = has_backward_error(sweep)
    fits: tuple[str, ...] = ("absolute", "forward", "backward") if of_sums else ("absolute", "forward")
    columns = _SUM_COLUMNS if of_sums else _OTHER_COLUMNS
    if len(sizes) == 1:  # Nothing can be fitted, so the errors themselves take the exponents' place.
        fits = ()
        columns = _OTHER_COLUMNS | ({"backward_error": "backward", **_SUM_COLUMNS} if of_sums else {})
    quantized = any(row["quantization_error"] is not None for row in sweep.rows)
    if quantized:
        columns = {"quantization_error": "quantizing", **columns}
    above = ["", "exponent p", *[""] * (len(fits) - 1), f"n = {max(sizes):,}", *[""] * (len(columns) - 1)]
    rows = [above] * bool(fits) + [["series", *fits, *columns.values()]]
    notes = []
    for fit, (label, members) in zip(sweep.growth, sweep.series.items(), strict=True):
        exponents = ("-" if (p := getattr(fit, name)) is None else f"{p:.2f}" for name in fits)
        last = (root_mean_square(members, column)[1][-1] for column in columns)
        figures = ("-" if math.isnan(x) else number(x, 2) for x in last)
        rows.append([series_label(label, members, 36), *exponents, *figures])
        notes += _series_notes(label, members)
    legend = (_LEGEND if fits else _ONE_SIZE_LEGEND) + (
        _SUM_LEGEND if of_sums else "Only sums and products have a backward error and bounds."
    )
    if fits and not all(math.isfinite(row["error"]) for row in sweep.rows):
        legend += " A size whose error is not finite is left out of the fit."
    if quantized:
        legend += _BLOCK_LEGEND
    lines = table(rows, "l" + "r" * (len(rows[0]) - 1))
    return "\n".join([*paragraph(title), "", *lines, "", *paragraph(legend), *notes])
