"""The report that `reduce`, `matmul` and `evaluate` print, which is also what `print(result)` shows.

`report_text` writes the heading, and takes the body from `single_value.py` or `many_values.py`.
"""

from __future__ import annotations

import math
from contextlib import suppress

import numpy as np

from fpsim.compute.attribution import Attribution
from fpsim.compute.bounds import Bound, Bounds
from fpsim.compute.pytrees import PytreeResult
from fpsim.compute.result import Result, operation_of
from fpsim.gpu.launching import Launch
from fpsim.report.formatting import labelled, paragraph, plural
from fpsim.report.jax_functions import pytree_text
from fpsim.report.launches import caveat_rows, spread_rows
from fpsim.report.results import many_values, single_value
from fpsim.report.results.result_sets import ResultSet, device_phrase, formats_phrase, largest, on_gpu
from fpsim.report.results.why import why_lines
from fpsim.studies.ensembles import Ensemble, tally_of


def _prediction_note(found: ResultSet) -> list[str]:
    """One line saying that no GPU ran, if a figure stands for one."""
    missing = [output.reason for output in found.real if output.library == "CuPy" and output.values is None]
    if not any(map(on_gpu, found.results)) or (found.real and not missing):
        return []
    reason = f" here ({missing[0]})" if missing else ""
    return ["", *paragraph(f"No GPU ran{reason}: GPU figures are predictions.")]


def report_text(found: ResultSet) -> str:
    first = found.results[0]
    settings = first.settings
    along = "" if settings.get("axis") is None else f" along axis {settings['axis']}"
    how = f"seed {first.seed}"
    if len(found.results) == 1:
        how = f"order {settings['order']}{device_phrase(first)}" + (f", {how}" if operation_of(first).seeded else "")
    heading = paragraph(f"{settings['op']} of {found.input}{along}") + paragraph(
        f"each step rounds to {formats_phrase(first)}; {how}"
    )
    body = (many_values if np.ndim(first.value) else single_value).report_body(found)
    return "\n".join([*heading, "", *body, *_prediction_note(found)])


def result_text(result: Result, *ensembles: Ensemble) -> str:
    """A result's report. No real library is run for it."""
    n = operation_of(result).n
    each = " for each output" if np.ndim(result.value) else ""
    return report_text(ResultSet("the given input" if n is None else plural(n, "term") + each, [result], ensembles))


def ensemble_text(runs: Ensemble) -> str:
    """The first result's report and the spread, or for other members, which seeds agree."""
    if isinstance(runs.first, PytreeResult):
        return pytree_text(runs.first, runs)
    if isinstance(runs.first, Result):
        return result_text(runs.first, runs)
    with suppress(ValueError):  # From a member that is not even one array, such as a ragged list.
        tally = tally_of(runs)
        if not math.isnan(tally.spread):
            parts = [f"[{i}]" for i in range(len(tally.variations))] if isinstance(runs.values[0], tuple) else [""]
            rows = spread_rows(tally, [f"values[k]{part}" for part in parts])
            rows += caveat_rows(runs.first) if isinstance(runs.first, Launch) else []
            return "\n".join(["an ensemble, with one run for each seed", *labelled(rows)])
    return f"{plural(len(runs), 'run')}, whose results are in .values and are not arrays of one shape"


def bound_text(bound: Bound) -> str:
    """A bound, with what it assumes or why it does not apply."""
    size = largest(bound) + (" at most" if np.ndim(bound.value) else "")
    return f"{size}  (does not apply: {bound.fails})" if bound.fails else f"{size}  (assumes {bound.assumes})"


def bounds_text(bounds: Bounds) -> str:
    """The three bounds."""
    named = {
        "worst case": bounds.worst_case,
        "running, for this run": bounds.running,
        "probabilistic": bounds.probabilistic,
    }
    depth = "" if bounds.depth is None else f", where a value goes through up to {plural(bounds.depth, 'rounding')}"
    return "\n".join([f"bounds on |error|{depth}", *labelled((name, bound_text(b)) for name, b in named.items())])


def attribution_text(why: Attribution) -> str:
    """What `--why` prints."""
    return "\n".join(why_lines(why, "the error, traced to single additions")).lstrip()
