"""`ResultSet`, which a report describes, and the lines that are alike for a single value and for an array of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from fpsim import limits
from fpsim.array.containers import Array, to_bits
from fpsim.compute.attribution import Attribution
from fpsim.compute.bounds import CONFIDENCE, Bound, Bounds
from fpsim.compute.result import Result, operation_of
from fpsim.ieee.decimals import shortest
from fpsim.ieee.formats import Format
from fpsim.report.formatting import combined_json, duration, number, plural
from fpsim.studies.ensembles import Ensemble
from fpsim.verify.backends.real_results import RealOutput

_EVIDENCE = {
    "hardware": "this order has given the same bits as the real library or GPU",
    "compiled-code": "this order gives the same bits as the vendor's compiled code, interpreted on a CPU",
    "source": "this order was read from source code or documentation",
    "approximate": "the GPU's steps, but its functions' last bits need tables (see docs/reference/cuda.md)",
    "model": "a typical way to compute this, and not a copy of any one library",
}


@dataclass(frozen=True)
class ResultSet:
    """One input under one or more orders and devices, with what the `real` libraries gave for it.

    `input` describes it in words. `ensembles` and `why` are empty, or have an entry for each result. `steps` asks for
    each result's additions, and `confidence` is that of the probabilistic bound.
    """

    input: str
    results: Sequence[Result]
    ensembles: Sequence[Ensemble] = ()
    real: Sequence[RealOutput] = ()
    why: Sequence[Attribution] = ()
    steps: bool = False
    confidence: float = CONFIDENCE

    def labels(self) -> list[str]:
        """A name for each result, with its device where those differ."""
        several = len({result.settings["device"] for result in self.results}) > 1
        return [r.settings["order"] + (f" on {r.settings['device']}" if several else "") for r in self.results]

    def to_dict(self) -> dict[str, Any]:
        outputs = sum(np.size(result.value) for result in self.results)
        limits.check("outputs for --json", outputs, limits.JSON_OUTPUTS)
        return combined_json([self._document(i, result) for i, result in enumerate(self.results)])

    def _document(self, index: int, result: Result) -> dict[str, Any]:
        return {
            **result.to_dict(),
            **({"bounds": result.bounds.to_dict(self.confidence)} if self.confidence != CONFIDENCE else {}),
            "input": self.input,
            "real": {each.library.lower(): each.to_dict(result) for each in self.real if each.belongs_with(result)},
            "ensemble": self.ensembles[index].to_dict() if self.ensembles else None,
            **({"why": self.why[index].to_dict()} if self.why else {}),
            **({"steps": result.steps.to_dict()} if self.steps else {}),
        }


def value_and_bits(value: Any, fmt: Format) -> tuple[str, str]:
    bits = int(to_bits(np.asarray(value), fmt))
    return shortest(bits, fmt), fmt.hex(bits)


def ulp_of(result: Result) -> Fraction | None:
    """The gap between neighbouring numbers at a single exact answer. Zero has none that means anything."""
    return result.format.ulp(result.exact) if isinstance(result.exact, Fraction) and result.exact else None


def spread_of(runs: Ensemble) -> tuple[Array, str]:
    """Each run's error, and its unit: ULPs, unless the exact answer is zero."""
    return (runs.values.astype(np.float64), "") if runs.first.exact == 0 else (runs.ulps, " ULPs")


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


def storage_rows(result: Result) -> list[tuple[str, str]]:
    """What rounding the inputs into storage cost, if anything."""
    moved = result.storage_error
    if not np.isfinite(moved).all():
        storage = result.settings["storage"]
        return [("storage", f"some inputs are beyond the range of {storage}, and overflowed: try --format fp64")]
    if not np.any(moved):
        return []
    size = f"up to {number(np.abs(moved).max())}" if np.ndim(moved) else number(moved, signed=True)
    return [("storage", f"the inputs had to be rounded to be stored, which moved the exact answer by {size}")]


def largest(bound: Bound) -> str:
    return number(np.max(bound.value, initial=0))


def bound_rows(bounds: Bounds, confidence: float) -> list[tuple[str, str]]:
    """The bounds on the error. For an array, each is the largest of any output."""
    worst, running, likely = bounds.worst_case, bounds.running, bounds.at_confidence(confidence)
    if worst.fails and running.fails:
        return [("bound", f"none, since {worst.fails}")]
    if bounds.depth is None:
        return [("bound", f"the error is at most {largest(worst)}, unless a sum overflows")]
    depth = f"no value goes through more than {plural(bounds.depth, 'rounding')}" if bounds.depth else "no sum rounds"
    rows = [("bounds", f"the error is at most {largest(worst)}, since {depth}")]
    if not likely.fails and (confidence != CONFIDENCE or largest(likely) != largest(worst)):
        cases = f"{100 * confidence:.12g}% of cases"
        rows.append(("", f"at most {largest(likely)} in {cases}, if roundings go up and down at random"))
    if running.assumes == worst.assumes and largest(running) != largest(worst):
        rows.append(("", f"at most {largest(running)} in this run, given the sums that it formed along the way"))
    return rows + [("", f"no bound from chance applies: {likely.fails}")] * bool(likely.fails)


def real_label(output: RealOutput) -> str:
    place = output.gpu if output.threads is None else plural(output.threads, "thread")
    return f"{output.library} {output.version}" + (f" on {place}" if place else "")


def real_detail(output: RealOutput, result: Result) -> str:
    """The library, and its dtype if that is not the inputs' format."""
    same = output.values is None or output.format == operation_of(result).settings.input_format
    return real_label(output) + ("" if same else f" in {output.format}")


def evidence_rows(results: Sequence[Result]) -> list[tuple[str, str]]:
    """What each kind of evidence among the results means."""
    kinds = dict.fromkeys(result.evidence for result in results)
    return [("" if i else "evidence", f"{kind}: {_EVIDENCE[kind]}") for i, kind in enumerate(kinds)]


def closing_rows(found: ResultSet, compare: Callable[[RealOutput], str]) -> list[tuple[str, str]]:
    """A lone result's time and evidence, then each real library's output, which `compare` puts in words."""
    result = found.results[0]
    seconds = result.simulated_seconds
    rows = [] if seconds is None else [("time", f"{duration(seconds)} as simulated, not measured")]
    rows += evidence_rows([result])
    for output in found.real:
        if output.values is not None:
            rows.append((f"real {output.library}", f"{compare(output)}  ({real_detail(output, result)})"))
        elif output.version is not None or output.threads is not None:
            rows.append((f"real {output.library}", f"not run: {output.reason}"))
    return rows
