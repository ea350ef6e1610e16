"""Phrases that the reports of `reduce` and `matmul` share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fpsim import limits
from fpsim.array.containers import to_bits
from fpsim.compute.bounds import Bound
from fpsim.compute.result import Result, operation_of
from fpsim.ieee.decimals import shortest
from fpsim.ieee.formats import Format
from fpsim.report.formatting import paragraph, plural
from fpsim.studies.ensembles import Ensemble
from fpsim.verify.backends.real_results import RealOutput

_EVIDENCE = {
    "hardware": "equals real output",
    "compiled-code": "equals the vendor's compiled code, interpreted",
    "source": "read from source",
    "model": "fpsim's own statement of this order",
}


@dataclass(frozen=True)
class Study:
    """One input under one or more orders and devices. `ensembles` has an entry, or None, for each result."""

    input: str
    results: Sequence[Result]
    ensembles: Sequence[Ensemble | None]
    real: Sequence[RealOutput]

    def labels(self) -> list[str]:
        """A name for each result, with its device where those differ."""
        several = len({result.settings["device"] for result in self.results}) > 1
        return [r.settings["order"] + (f" on {r.settings['device']}" if several else "") for r in self.results]

    def to_dict(self) -> dict[str, Any]:
        """The first result's JSON, with every result under "results" when there are several."""
        outputs = sum(np.size(result.value) for result in self.results)
        limits.check("outputs for --json", outputs, limits.JSON_OUTPUTS)
        documents = [
            {
                **result.to_dict(),
                "input": self.input,
                "real": {each.library.lower(): each.to_dict(result) for each in self.real if each.belongs_with(result)},
                "ensemble": None if runs is None else runs.to_dict(),
            }
            for result, runs in zip(self.results, self.ensembles, strict=True)
        ]
        return documents[0] if len(documents) == 1 else {**documents[0], "results": documents}


def value_and_bits(value: Any, fmt: Format) -> tuple[str, str]:
    bits = int(to_bits(np.asarray(value), fmt))
    return shortest(bits, fmt), fmt.hex(bits)


def on_gpu(result: Result) -> bool:
    return operation_of(result).settings.order.on_gpu


def device_phrase(result: Result) -> str:
    return f" on a simulated {result.settings['device']}" if on_gpu(result) else ""


def formats_phrase(result: Result) -> str:
    settings = operation_of(result).settings
    parts = [str(settings.arithmetic)]
    if settings.input_format != settings.arithmetic.format:
        parts.append(f"inputs in {settings.input_format}")
    if settings.result_format != settings.arithmetic.format:
        parts.append(f"result in {settings.result_format}")
    if "sum_order" in result.settings:
        parts.append(f"sums outside products {result.settings['sum_order']}")
    return ", ".join(parts + ["unfused"] * (result.settings.get("fma") is False))


def _order_phrase(result: Result) -> str:
    seed = f", seed {result.seed}" if operation_of(result).seeded else ""
    return f"order {result.settings['order']}{device_phrase(result)}{seed}"


def probabilistic_caveat(bound: Bound) -> str:
    return f"void: {bound.fails}" if bound.fails else "99% sure, if errors are independent with mean zero"


def real_label(output: RealOutput) -> str:
    place = output.gpu if output.threads is None else plural(output.threads, "thread")
    return f"{output.library} {output.version}" + (f" on {place}" if place else "")


def real_detail(output: RealOutput, result: Result) -> str:
    """The library, and its dtype if that is not the inputs' format."""
    same = output.values is None or output.format == operation_of(result).settings.input_format
    return real_label(output) + ("" if same else f" in {output.format}")


def evidence_rows(study: Study, compare: Callable[[RealOutput], str]) -> list[tuple[str, str]]:
    """A single result's evidence, then each real library. `compare` words an output beside the result."""
    result = study.results[0]
    rows = [("evidence", f"{result.evidence}: {_EVIDENCE[result.evidence]}")]
    for output in study.real:
        if output.values is not None:
            rows.append((f"real {output.library}", f"{compare(output)}  ({real_detail(output, result)})"))
        elif output.version is not None or output.threads is not None:
            rows.append((f"real {output.library}", f"not run: {output.reason}"))
    return rows


def _prediction_note(study: Study) -> list[str]:
    """One line saying that no GPU ran, if a figure stands for one."""
    missing = [output.reason for output in study.real if output.library == "CuPy" and output.values is None]
    if not study.real and any(map(on_gpu, study.results)):
        return ["", "No GPU ran: GPU figures are predictions."]
    if missing and any(map(on_gpu, study.results)):
        return ["", *paragraph(f"No GPU ran here ({missing[0]}): GPU figures are predictions.")]
    return []


def study_text(title: str, study: Study, body: list[str]) -> str:
    """A report: its title and settings, the body, and whether its figures are predictions."""
    first = study.results[0]
    settings = f"{formats_phrase(first)}; {_order_phrase(first) if len(study.results) == 1 else f'seed {first.seed}'}"
    return "\n".join([*paragraph(title), *paragraph(settings), "", *body, *_prediction_note(study)])
