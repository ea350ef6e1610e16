"""The text and the JSON of `fpsim launch`."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from fpsim.diagnosis.findings import Diagnosis
from fpsim.files import plain_text
from fpsim.ieee.formats import format_of_dtype
from fpsim.report.diagnoses import diagnosis_text
from fpsim.report.formatting import duration, extents, labelled, number, paragraph, plural
from fpsim.report.launches import leading
from fpsim.strict_json import SCHEMA, json_number
from fpsim.studies.kernel_runs import KernelArgument, KernelRuns, Output

# How many of the seeds that give different results are named.
_SEEDS = 8


@dataclass(frozen=True)
class Comparison:
    """The diagnosis of one output as the result of an operation on some of the arguments."""

    op: str
    inputs: list[str]
    diagnosis: Diagnosis


@dataclass(frozen=True)
class KernelReport:
    """`settings` are the launch's. `result` is the output that stands for all of them, where one does."""

    runs: KernelRuns
    settings: dict[str, Any]
    result: Output | None
    comparison: Comparison | None

    def to_dict(self) -> dict[str, Any]:
        runs = self.runs
        outputs = [output.to_dict() for output in runs.outputs]
        result = {} if self.result is None else outputs[runs.outputs.index(self.result)]
        return {
            "schema": SCHEMA,
            "value": result.get("value"),
            "bits": result.get("bits"),
            "settings": {**self.settings, "result": result.get("name"), "engine": runs.first.engine},
            "arguments": [{"name": a.name, "dtype": a.dtype, "origin": a.origin} for a in runs.arguments],
            "outputs": outputs,
            "runs": runs.count,
            "distinct": len(runs.groups),
            "spread": json_number(runs.spread),
            "seeds": list(runs.groups.values()),
            "races": [{"seed": seed, **asdict(race)} for seed, race in runs.races.values()],
            "approximate": [instruction._asdict() for instruction in runs.approximate],
            "notes": runs.notes,
            "stats": runs.first.stats.to_dict(),
            "diagnosis": None if self.comparison is None else self.comparison.diagnosis.to_dict(),
        }


def _given(argument: KernelArgument) -> str:
    shape = extents(argument.value.shape) if argument.is_array else None
    return " ".join(filter(None, (shape, argument.dtype, argument.origin)))


def _values(output: Output) -> str:
    fmt = format_of_dtype(output.argument.dtype)
    text = leading(output.numbers)
    if fmt is not None and output.first.size == 1:
        text += "  " + fmt.hex(int(output.first.view(f"u{output.first.itemsize}").item()))
    return text + ("" if output.changed else "  (unchanged)")


def _runs_rows(runs: KernelRuns) -> list[tuple[str, str]]:
    if runs.count == 1:
        return []
    label = plural(runs.count, "run")
    if len(runs.groups) == 1:
        return [(label, "the same bits under every schedule tried")]
    seeds = ", ".join(str(group[0]) for group in list(runs.groups.values())[:_SEEDS])
    more = ", ..." if len(runs.groups) > _SEEDS else ""
    rows = [(label, f"not deterministic: {len(runs.groups):,} distinct results, from seeds {seeds}{more}")]
    for output in runs.outputs:
        if output.distinct > 1:
            rows.append(("spread", f"{number(output.spread)} in {output.argument.name}"))
    return rows


def _findings_rows(runs: KernelRuns) -> list[tuple[str, str]]:
    races = [("race", str(race) + f" (seed {seed})" * (runs.count > 1)) for seed, race in runs.races.values()]
    rows = races or [("races", "none found")]
    if not runs.approximate:
        return [*rows, ("approximate", "none: every instruction that ran has a bit-exact model")]
    rows += [("approximate" * (i == 0), str(each)) for i, each in enumerate(runs.approximate)]
    return [*rows, ("", "These are correctly rounded here, so a GPU's last bits may differ.")]


def kernel_text(report: KernelReport) -> str:
    """The arguments, the outputs, what varied or raced, and any diagnosis."""
    runs, settings = report.runs, report.settings
    shared = f", {plural(settings['shared'], 'byte')} of dynamic shared memory" if settings["shared"] else ""
    shape = f"grid {extents(settings['grid'])}, block {extents(settings['block'])}{shared}"
    stats = runs.first.stats
    written = [output for output in runs.outputs if output.changed or output.argument.blank]
    rows = [
        *([(output.argument.name, _values(output)) for output in written] or [("outputs", "no array changed")]),
        *_runs_rows(runs),
        *_findings_rows(runs),
        *(("note", note) for note in runs.notes),
        ("time", f"{duration(stats.seconds)} on the model's clock, limited by {stats.limited_by}"),
    ]
    lines = [
        *paragraph(f"{runs.kernel.name} in {plain_text(settings['file'])}"),
        *paragraph(f"{shape}; on a simulated {settings['device']}, seed {settings['seed']}"),
        "",
        *labelled((argument.name, _given(argument)) for argument in runs.arguments),
        *["", "after the launch"],
        *labelled(rows),
    ]
    if report.comparison is not None and report.result is not None:
        call = f"{report.comparison.op}({', '.join(report.comparison.inputs)})"
        lines += ["", f"{report.result.argument.name} against {call}", diagnosis_text(report.comparison.diagnosis)]
    return "\n".join([*lines, "", "No GPU ran here: these figures are predictions."])
