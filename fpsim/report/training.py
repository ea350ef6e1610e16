"""The text of `fpsim train`."""

from __future__ import annotations

import math

from fpsim.report.formatting import labelled, number, paragraph, table
from fpsim.studies.training import Training

# Two runs have diverged once their weights differ by more than this.
DIVERGED = 1e-2


def run_labels(training: Training) -> list[str]:
    """A name for each run, made of the settings in which the two differ."""
    runs = first, second = training.settings["runs"]
    differing = [key for key in first if first[key] != second[key]] or ["order"]
    return [", ".join(f"seed {run[key]}" if key == "seed" else str(run[key]) for key in differing) for run in runs]


def _outcome(training: Training) -> str:
    steps = list(enumerate(training.weight_gap, 1))
    if broken := next((step for step, gap in steps if not math.isfinite(gap)), None):
        return f"Training overflowed at step {broken:,}, so later figures mean nothing: try a smaller --lr."
    if passed := next((step for step, gap in steps if gap > DIVERGED), None):
        cause = "Rounding supplies the first difference, and the optimiser amplifies it."
        return f"The runs diverge: the gap passes {DIVERGED} at step {passed:,}. {cause}"
    if training.first_difference is not None:
        return "The runs stay close: this optimiser does not amplify the difference."
    first, second = training.settings["runs"]
    too_few = training.settings["samples"] <= 64 and first["order"].startswith(("random", "block"))
    hint = " With so few samples there are at most two partial sums, which commute: try --samples 256."
    return "The runs are identical, bit for bit." + (hint if too_few and first["seed"] != second["seed"] else "")


def training_text(training: Training, series: str | None = None) -> str:
    """How far two runs diverged. `series` says where the temperatures came from."""
    settings = training.settings
    if series is None:
        series = "a synthetic series" if settings["series"] == "synthetic" else "the given series"
    gaps = training.weight_gap
    labels = run_labels(training)
    first, second = settings["runs"]
    same = [key for key in ("order", "format", "rounding") if first[key] == second[key]]
    shared = ", ".join(f"order {first[key]}" if key == "order" else first[key] for key in same)
    batch = f"lr {settings['lr']}, {settings['samples']} samples"
    lines = paragraph(f"a 4-16-1 forecaster, trained twice on {series}")
    lines += paragraph(f"A is {labels[0]} and B is {labels[1]}; {shared}; {batch}")
    steps = sorted({1, *(math.ceil(len(gaps) * i / 10) for i in range(1, 11))} | ({10} if len(gaps) > 100 else set()))
    rows = [["step", "weight gap", "loss A", "loss B", "gradient error A", "gradient error B"]]
    for step in steps:
        losses = (number(x, 7) for x in training.loss[:, step - 1])
        errors = (number(x, 2) for x in training.gradient_error[:, step - 1])
        rows.append([f"{step:,}", number(gaps[step - 1], 2), *losses, *errors])
    summary = [
        ("first difference", "none" if training.first_difference is None else f"step {training.first_difference:,}"),
        ("largest weight gap", number(training.max_weight_gap)),
        ("forecast gap", f"up to {number(training.forecast_gap)} degrees"),
        ("gradient error", "the batch sum's largest rounding error, relative to the largest entry"),
    ]
    return "\n".join([*lines, "", *table(rows, "rrrrrr"), "", *labelled(summary), "", *paragraph(_outcome(training))])
