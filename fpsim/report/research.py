"""The text of `fpsim sweep` and `fpsim train`."""

from __future__ import annotations

import math

from fpsim.report.layout import elided, labelled, number, paragraph, plural, table
from fpsim.studies.own_orders import NOT_A_SUM
from fpsim.studies.sweep_rows import UNIDENTIFIED, SweepRow, not_a_sum_note
from fpsim.studies.sweeps import Sweep, root_mean_square
from fpsim.studies.training import Training

DIVERGED = 1e-2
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
        notes += paragraph(f"{label}, in {len(failed):,} of {plural(len(rows), 'run')}: {failed[-1]}.")
    if UNIDENTIFIED in rows[0]["variant"]:
        notes += paragraph(f"{label} uses something that fpsim cannot inspect, so its saved rows are never reused.")
    return notes


def sweep_text(sweep: Sweep) -> str:
    """Each series at its largest size, and the fitted exponents."""
    sizes = sweep.settings["n"]
    fixed = fixed_settings(sweep)
    resumed = f", {sweep.resumed:,} of them resumed" if sweep.resumed else ""
    span = f"{plural(len(sizes), 'size')} from {min(sizes):,} to {max(sizes):,}"
    title = f"{plural(len(sweep.rows), 'run')}{resumed}: {span}; {fixed}"
    of_sums = has_backward_error(sweep)
    fits = ("absolute", "forward", "backward") if of_sums else ("absolute", "forward")
    columns = _SUM_COLUMNS if of_sums else _OTHER_COLUMNS
    quantized = any(row["quantization_error"] is not None for row in sweep.rows)
    if quantized:
        columns = {"quantization_error": "quantizing", **columns}
    rows = [
        ["", "exponent p", *[""] * (len(fits) - 1), f"n = {max(sizes):,}", *[""] * (len(columns) - 1)],
        ["series", *fits, *columns.values()],
    ]
    notes = []
    for fit, (label, members) in zip(sweep.growth, sweep.series.items(), strict=True):
        exponents = ("-" if (p := getattr(fit, name)) is None else f"{p:.2f}" for name in fits)
        last = (root_mean_square(members, column)[1][-1] for column in columns)
        figures = ("-" if math.isnan(x) else number(x, 2) for x in last)
        rows.append([series_label(label, members, 36), *exponents, *figures])
        notes += _series_notes(label, members)
    legend = _LEGEND + (_SUM_LEGEND if of_sums else "Only sums and products have a backward error and bounds.")
    if quantized:
        legend += _BLOCK_LEGEND
    return "\n".join(
        [*paragraph(title), "", *table(rows, "l" + "r" * (len(rows[0]) - 1)), "", *paragraph(legend), *notes]
    )


def run_labels(training: Training) -> list[str]:
    """A name for each run, made of the settings in which the two differ."""
    first, second = training.settings["runs"]
    differing = [key for key in first if first[key] != second[key]]
    shown = differing or ["order"]
    return [
        ", ".join(f"seed {run[key]}" if key == "seed" else str(run[key]) for key in shown) for run in (first, second)
    ]


def training_text(training: Training, series: str | None = None) -> str:
    """How two runs drew apart. `series` says where the temperatures came from."""
    settings = training.settings
    if series is None:
        series = "a synthetic series" if settings["series"] == "synthetic" else "the given series"
    gaps = training.weight_gap
    labels = run_labels(training)
    first, second = settings["runs"]
    shared = ", ".join(
        f"order {first[key]}" if key == "order" else first[key]
        for key in ("order", "format", "rounding")
        if first[key] == second[key]
    )
    lines = paragraph(f"a 4-16-1 forecaster, trained twice on {series}")
    lines += paragraph(
        f"A is {labels[0]} and B is {labels[1]}; {shared}; lr {settings['lr']}, {settings['samples']} samples"
    )
    steps = sorted({1, *(math.ceil(len(gaps) * i / 10) for i in range(1, 11))} | ({10} if len(gaps) > 100 else set()))
    rows = [["step", "weight gap", "loss A", "loss B", "gradient error A", "gradient error B"]]
    for step in steps:
        losses = training.loss[:, step - 1]
        errors = training.gradient_error[:, step - 1]
        rows.append(
            [f"{step:,}", number(gaps[step - 1], 2), *(number(x, 7) for x in losses), *(number(x, 2) for x in errors)]
        )
    passed = next((step for step, gap in enumerate(gaps, 1) if gap > DIVERGED), None)
    broken = next((step for step, gap in enumerate(gaps, 1) if not math.isfinite(gap)), None)
    if broken is not None:
        outcome = f"Training overflowed at step {broken:,}, so later figures mean nothing: try a smaller --lr."
    elif training.first_difference is None:
        outcome = "The runs are identical, bit for bit."
        if (
            first["seed"] != second["seed"]
            and settings["samples"] <= 64
            and first["order"].startswith(("random", "block"))
        ):
            outcome += " With so few samples there are at most two partial sums, which commute: try --samples 256."
    elif passed is None:
        outcome = "The runs stay close: this optimiser does not amplify the difference."
    else:
        outcome = f"The runs diverge: the gap passes {DIVERGED} at step {passed:,}. "
        outcome += "Rounding supplies the first difference, and the optimiser amplifies it."
    summary = [
        ("first difference", "none" if training.first_difference is None else f"step {training.first_difference:,}"),
        ("largest weight gap", number(training.max_weight_gap)),
        ("forecast gap", f"up to {number(training.forecast_gap)} degrees"),
        ("gradient error", "the batch sum's largest rounding error, relative to the largest entry"),
    ]
    return "\n".join([*lines, "", *table(rows, "rrrrrr"), "", *labelled(summary), "", *paragraph(outcome)])
